//! `mesh program set`, `upgrade` and `rollback`: all members load the change, and then vote on it.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use mesh_core::MemberId;
use meshd_base::user_text::note;
use meshd_client::control::call::Call;
use meshd_client::control::{Daemons, each};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::survey::Programs;
use crate::programs::backend::Package;
use crate::programs::recipe::{Change, Recipe};
use crate::programs::requests::{HoldBallot, LoadChange, Phase, Summary};

/// A member that takes longer than this to load is worth a mention.
const SLOW: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };

pub(crate) fn make(
    daemons: &Daemons,
    name: &str,
    change: &Change,
    package: Option<&Package>,
) -> Result<()> {
    daemons.working_status()?;
    let program = Programs::survey(daemons)?.find(name)?;
    ensure!(
        program.lead().phase == Phase::Running,
        "{name} is not running; see `mesh program list`"
    );
    let request = LoadChange {
        from: program.lead().edition,
        to: Recipe::fresh_edition(),
        change: change.clone(),
    };
    let load = |&(member, _): &(MemberId, Summary)| {
        let loaded = program.reach(member).and_then(|stream| {
            request.send(&stream)?;
            // An agent that refuses at once may not read it, and its answer says why.
            let _ = package.map(|package| package.write(&stream));
            if poll(&mut [PollFd::new(&stream, PollFlags::IN)], Some(&SLOW)) == Ok(0) {
                note(&format!("{name}: waiting for member {member} to load the change"));
            }
            LoadChange::read_reply(&stream)?;
            Ok(stream)
        });
        loaded.with_context(|| format!("{name} is unchanged, because of member {member}"))
    };
    let running = program.agents.iter().filter(|(_, summary)| summary.phase == Phase::Running);
    let mut agents = Vec::new();
    let failures = each(running, load)
        .into_iter()
        .filter_map(|loaded| loaded.map(|agent| agents.push(agent)).err());
    if let Some(failure) = failures.reduce(|first, _| first) {
        each(agents.iter(), withdraw);
        return Err(failure);
    }

    let vote = |agent: &UnixStream| -> Result<u32> { Ok(HoldBallot.call(agent)?) };
    // One member's switch is that of all who are in the group.
    let outcome = each(agents.iter(), vote).into_iter().reduce(Result::or);
    let version =
        outcome.expect("it is running").with_context(|| format!("cannot change {name}"))?;
    note(&match change {
        Change::Set(_) => format!("{name}: the settings are in force"),
        _ => format!("{name}: version {version} is running"),
    });
    Ok(())
}

/// Returns once the agent is free for another change.
fn withdraw(agent: &UnixStream) {
    let _ = agent.shutdown(Shutdown::Write);
    let _ = HoldBallot::read_reply(agent);
}
