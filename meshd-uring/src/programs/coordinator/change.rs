//! `mesh program set`, `upgrade` and `rollback`: all members load the change, and then vote on it.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, anyhow, bail};
use mesh_core::MemberId;
use meshd_base::user_text::note;
use meshd_client::control::call::Call;
use meshd_client::control::{Daemons, each};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::survey::{Program, Programs};
use crate::programs::backend::Package;
use crate::programs::recipe::{Change, Recipe};
use crate::programs::requests::{FallBack, HoldBallot, LoadChange, Phase, Summary};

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
    match (&program.lead().phase, change) {
        (Phase::Running, _) => {}
        (Phase::Failed(_) | Phase::Lost(_), Change::Rollback) => {
            note(&format!("{name}: {}", fall_back(&program)?));
            return Ok(());
        }
        _ => bail!("{name} is not running; see `mesh program list`"),
    }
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
            Ok((member, stream))
        });
        loaded.with_context(|| format!("{name} is unchanged, because of member {member}"))
    };
    let running = program.agents.iter().filter(|(_, summary)| summary.phase == Phase::Running);
    let mut agents = Vec::new();
    let failures = each(running, load)
        .into_iter()
        .filter_map(|loaded| loaded.map(|agent| agents.push(agent)).err());
    if let Some(failure) = failures.reduce(|first, _| first) {
        each(agents.iter(), |(_, agent)| withdraw(agent));
        return Err(failure);
    }

    let outcomes = each(agents.iter(), |(member, agent)| {
        HoldBallot.call(agent).map_err(|error| format!("on member {member}, {error}"))
    });
    // One member's switch is that of all who are in the group.
    let Some(&version) = outcomes.iter().flatten().next() else {
        let cause = outcomes.into_iter().find_map(Result::err).unwrap_or_default();
        let program = Programs::survey(daemons)?.find(&program.lead().group)?;
        if matches!(program.lead().phase, Phase::Running | Phase::Done) {
            bail!("cannot change {name}: {cause}");
        }
        let sequel = fall_back(&program).unwrap_or_else(|error| format!("{error:#}"));
        bail!("the change made {name} fail on every member, so {sequel}: {cause}");
    };
    for failure in outcomes.into_iter().filter_map(Result::err) {
        note(&format!("{name}: {failure}"));
    }
    note(&match change {
        Change::Set(_) => format!("{name}: the settings are in force"),
        _ => format!("{name}: version {version} is running"),
    });
    Ok(())
}

/// One member resumes, and then brings the others in. Returns what has become of the program.
fn fall_back(program: &Program) -> Result<String> {
    let mut failure = anyhow!("no member has it");
    for &(member, _) in &program.agents {
        match program.reach(member).and_then(|agent| Ok(FallBack.call(&agent)?)) {
            Ok((version, steps)) => {
                return Ok(format!(
                    "version {version} goes on as it was before the change, from step {steps}"
                ));
            }
            Err(error) => failure = error,
        }
    }
    bail!("it cannot go back ({failure:#}); stop it, and start it anew")
}

/// Returns once the agent is free for another change.
fn withdraw(agent: &UnixStream) {
    let _ = agent.shutdown(Shutdown::Write);
    let _ = HoldBallot::read_reply(agent);
}
