//! What other processes ask of the steward.

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use meshd_client::control::call::{Call, CallError, Cause};
use meshd_client::control::{Daemon, frame};
use meshd_client::impl_call;
use serde::{Deserialize, Serialize};

use super::Waiter;
use super::table::Table;
use crate::exec::AttributeList;
use crate::jobs::coordinator::custody::Submission;
use crate::jobs::record::{Record, Summary};
use crate::record::InDoubt;
use crate::record::requests::Place;
use crate::record::route::{self, Connection};

/// `mesh down` goes on without the steward after this.
const HALT_TIMEOUT: Duration = Duration::from_secs(5);
/// How many leaders a request may outlast.
const TRIES: usize = 5;

/// The submission and the attributes follow as blocks. After the reply come lines for the user, until
/// the job runs, waits or has ended.
#[derive(Serialize, Deserialize)]
pub(crate) struct Submit {
    pub(super) member: usize,
}
impl_call!(Submit as "Jobs" / "Submit" => (), InDoubt);

#[derive(Serialize)]
pub(crate) struct List;
impl_call!(List as "Jobs" / "List" => long Vec<Summary>);

#[derive(Serialize, Deserialize)]
pub(crate) struct Show(pub String);
impl_call!(Show as "Jobs" / "Show" => long Record);

/// For a signal that ends the job, the reply comes once it has ended.
#[derive(Serialize, Deserialize)]
pub(crate) struct SendSignal {
    pub job: String,
    pub number: u8,
}
impl_call!(SendSignal as "Jobs" / "Signal" => ());

#[derive(Serialize, Deserialize)]
pub(crate) struct Remove(pub String);
impl_call!(Remove as "Jobs" / "Remove" => ());

/// Of that host. The reply is `None` if it was never said.
#[derive(Serialize, Deserialize)]
pub(crate) struct GetDrain(pub String);
impl_call!(GetDrain as "Jobs" / "GetDrain" => Option<bool>);

#[derive(Serialize, Deserialize)]
pub(crate) struct SetDrain(pub String, pub bool);
impl_call!(SetDrain as "Jobs" / "SetDrain" => ());

#[derive(Serialize)]
pub(crate) struct Halt;
impl_call!(Halt as "Jobs" / "Halt" => ());

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Wait(Waiter),
    Submit(Submit),
    List,
    Show(Show),
    Signal(SendSignal),
    Remove(Remove),
    Halt,
    GetDrain(GetDrain),
    SetDrain(SetDrain),
}

/// With why the reply may be old, if it may. `None` if this member knows of no record.
pub(crate) fn ask<C: Call<Kind = Infallible>>(
    daemon: &Daemon,
    request: &C,
) -> Result<Option<(C::Reply, Option<String>)>> {
    let mut tries = 1..=TRIES;
    while route::is_known(daemon)? {
        let connection = route::connect(daemon)?;
        let staleness =
            if let Place::Nowhere(why) = &connection.place { Some(why.clone()) } else { None };
        match request.call(&connection.stream) {
            Err(CallError { cause: Cause::Closed, .. }) if tries.next().is_some() => {}
            reply => return Ok(Some((reply?, staleness))),
        }
    }
    Ok(None)
}

/// To where a detached job is submitted. `None` if this member keeps such jobs itself.
pub(crate) fn connect(daemon: &Daemon) -> Result<Option<Connection>> {
    let is_alone = !route::is_known(daemon)? && daemon.status()?.members.len() == 1;
    if is_alone || !route::is_possible(daemon)? {
        return Ok(None);
    }
    let connection = route::connect(daemon)?;
    match &connection.place {
        Place::Alone => Ok(None),
        Place::Nowhere(why) => anyhow::bail!("{why}"),
        Place::Here | Place::At(_) => Ok(Some(connection)),
    }
}

/// Returns once the record has the job. `member` is ours.
pub(crate) fn submit(
    to: &Connection,
    member: usize,
    submission: &Submission,
    attributes: &AttributeList,
) -> Result<(), CallError<InDoubt>> {
    let stream = &*to.stream;
    // If it has hung up, the reply says why.
    let _ = Submit { member }.send(stream);
    let _ = frame::write_block(stream, &frame::to_json(submission));
    let _ = frame::write_block(stream, &attributes.0);
    Submit::read_reply(stream)
}

/// Before the fleet is stopped. A fleet in trouble must still stop, so it gives up soon.
pub(crate) fn halt(daemon: &Daemon) {
    let (daemon, (done, wait)) = (daemon.clone(), std::sync::mpsc::channel());
    let _ = meshd_base::threads::spawn(move || done.send(ask(&daemon, &Halt).is_ok()));
    let _ = wait.recv_timeout(HALT_TIMEOUT);
}

/// Those that have not ended, by this member's own copy of the record.
pub(crate) fn open_jobs(state_dir: &Path) -> Result<Vec<Summary>> {
    Table::peek(state_dir).and_then(|table| table.summaries(true)).context("cannot read the record")
}
