//! What commands and other members ask of a program's agent, and how they reach it.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Result, ensure};
use meshd_client::control::call::Call;
use meshd_client::control::protocol::ListNames;
use meshd_client::control::{Daemon, Presence, frame};
use meshd_client::impl_call;
use serde::{Deserialize, Serialize};

use super::backend::field::FieldOutput;
use super::backend::{Copies, Outcome, Wanted};
use super::protocol::{Brief, Debugging, Shape};
use super::recipe::Change;

/// For a reply that takes no work.
pub(super) const TIMEOUT: Duration = Duration::from_secs(5);

/// To a helper: every program on its member.
#[derive(Serialize)]
pub(crate) struct ListPrograms;
impl_call!(ListPrograms as "Survey" => Vec<Summary>);

/// To a helper: pass the stream on to the agent of this group, which then takes one [`Request`].
#[derive(Serialize, Deserialize)]
pub(crate) struct ReachAgent(pub String);
impl_call!(ReachAgent as "Visit" => Presence);

#[derive(Serialize)]
pub(super) struct GetSummary;
impl_call!(GetSummary as "Summary" => Summary);

/// The reply has the steps, and the shape of the values that follow.
#[derive(Serialize)]
pub(super) struct GetOutput;
impl_call!(GetOutput as "Output" => (u64, Shape));

/// As [`GetOutput`], with a say in which step it is from. The values follow if they are wanted, and
/// then the state if that is.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Capture {
    pub wanted: Wanted,
    pub has_values: bool,
}
impl_call!(Capture as "Capture" => Captured);

#[derive(Serialize, Deserialize)]
pub(super) struct Captured {
    pub steps: u64,
    /// `None` once the program has finished, and from a build of the first release.
    pub digest: Option<u64>,
    pub shape: Shape,
    pub state_len: Option<usize>,
    pub field: Option<FieldOutput>,
}

/// The reply is the agent's brief, and its input follows.
#[derive(Serialize)]
pub(super) struct GetInput;
impl_call!(GetInput as "Input" => Brief);

/// Requests for bytes of a field's pieces follow, in place of a reply.
#[derive(Serialize)]
struct ServePieces;
impl_call!(ServePieces as "Pieces" => ());

/// The reply comes once the change is loaded. It is dropped if the visitor then hangs up.
#[derive(Serialize, Deserialize)]
pub(super) struct LoadChange {
    pub from: u64,
    pub to: u64,
    pub change: Change,
}
impl_call!(LoadChange as "Change" => ());

/// After [`LoadChange`]. The reply is the version that is then in force, once it has run for a
/// moment.
#[derive(Serialize)]
pub(super) struct HoldBallot;
impl_call!(HoldBallot => u32);

/// To an agent whose program has failed: go on from before the last change. With an edition, only if
/// that change brought it. The reply is `None` if no such state is kept there.
#[derive(Serialize, Deserialize)]
pub(super) struct FallBack(pub Option<u64>);
impl_call!(FallBack as "FallBack" => Option<Resumed>);

#[derive(Serialize, Deserialize)]
pub(super) struct Resumed {
    pub version: u32,
    pub steps: u64,
    /// Why it has yet to run, or has failed too.
    pub trouble: Option<String>,
}

/// Each reply is whole lines of what the program has printed.
#[derive(Serialize, Deserialize)]
pub(super) struct GetLog {
    pub follows: bool,
}
impl_call!(GetLog as "Log" => Option<String>);

/// The stream ends as the agent does.
#[derive(Serialize)]
pub(super) struct Stop;
impl_call!(Stop as "Stop" => ());

/// In place of a reply comes the bare recipe.
#[derive(Serialize)]
pub(super) struct GetRecipe;
impl_call!(GetRecipe as "Recipe" => ());

/// The visitor has a state of this edition to hand over. If the reply is true, it sends its recipe.
#[derive(Serialize, Deserialize)]
pub(super) struct Rejoin(pub u64);
impl_call!(Rejoin as "Rejoin" => bool);

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Summary,
    Output,
    Change(LoadChange),
    Stop,
    Recipe,
    Rejoin(Rejoin),
    Log(GetLog),
    FallBack(FallBack),
    Capture(Capture),
    Input,
    Pieces,
    /// The real visitor's socket comes with it.
    #[serde(rename = "Ushered")]
    Forwarded,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Phase {
    Starting,
    /// For SMs.
    Waiting(String),
    Running,
    Done,
    /// A CUDA-only program on the CPU backend.
    Unfit,
    Lost(String),
    Failed(String),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Summary {
    pub name: String,
    pub group: String,
    pub phase: Phase,
    pub edition: u64,
    pub version: u32,
    /// The name of the version's code.
    pub source: String,
    pub settings: Vec<(String, String)>,
    pub sms: Vec<u32>,
    pub round: u64,
    pub steps: u64,
    pub rate: f64,
    pub busy: Duration,
    /// `None` from an agent of the first release, which takes no [`Capture`].
    #[serde(default)]
    pub debugging: Option<Debugging>,
    /// The steps that its recording lacks.
    #[serde(default)]
    pub unrecorded: u64,
    #[serde(default)]
    pub copies: Copies,
}

/// An agent's name at its daemon.
pub(super) fn registered_name(group: &str) -> String {
    format!("program {group}")
}

/// Makes a stream to a new helper one to the program's agent, if that member has one.
pub(super) fn visit(helper: UnixStream, group: &str) -> Result<(Presence, UnixStream)> {
    Ok((ReachAgent(group.into()).call_within(TIMEOUT, &helper)?, helper))
}

pub(super) fn reach_pieces(helper: UnixStream, group: &str) -> Result<UnixStream> {
    let (presence, agent) = visit(helper, group)?;
    ensure!(presence == Presence::Here, "the program has ended there");
    ServePieces.send(&agent)?;
    Ok(agent)
}

/// The helper's side of [`visit`].
pub(crate) fn forward(daemon: &Daemon, stream: &UnixStream, group: &str) -> Result<()> {
    let (presence, agent) = daemon.visit(&registered_name(group))?;
    ReachAgent::reply(stream, &presence)?;
    if presence == Presence::Here {
        frame::send(agent, &Request::Forwarded, Some(&stream.try_clone()?.into()))?;
    }
    Ok(())
}

/// The programs on this member. An agent that ends meanwhile is left out.
pub(crate) fn list(daemon: &Daemon) -> Result<Vec<Summary>> {
    let summary = |name: &String| -> Result<Summary> {
        Ok(GetSummary.call_within(TIMEOUT / 2, &daemon.visit(name)?.1)?)
    };
    let names = daemon.call(&ListNames)?;
    let programs = names.iter().filter(|name| name.starts_with(&registered_name("")));
    Ok(programs.filter_map(|name| summary(name).ok()).collect())
}

/// That of a member where the program has finished, if one answers.
pub(super) fn final_output(daemon: &Daemon, group: &str) -> Option<Outcome> {
    let agent = |member| -> Result<UnixStream> { Ok(visit(daemon.open(member)?, group)?.1) };
    let fetch = |member| -> Result<Outcome> {
        let summary = GetSummary.call(&agent(member)?)?;
        ensure!(summary.phase == Phase::Done);
        fetch_output(&agent(member)?, &summary)
    };
    daemon.status().ok()?.runners().iter().find_map(|member| fetch(member).ok())
}

/// With no comparison of states.
pub(super) fn fetch_output(agent: &UnixStream, summary: &Summary) -> Result<Outcome> {
    let (steps, shape, field) = if summary.debugging.is_some() {
        let Captured { steps, shape, field, .. } =
            Capture { wanted: Wanted::default(), has_values: true }.call(agent)?;
        (steps, shape, field)
    } else {
        let (steps, shape) = GetOutput.call(agent)?;
        (steps, shape, None)
    };
    Ok(Outcome { output: shape.read_table(agent)?, steps, digest: None, field })
}
