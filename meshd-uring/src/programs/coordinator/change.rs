//! `mesh program set`, `upgrade` and `rollback`: all members load the change, and then vote on it.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use mesh_core::MemberId;
use meshd_base::user_text::note;
use meshd_client::control::call::Call;
use meshd_client::control::{Daemons, each};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::survey::{Program, Programs};
use crate::programs::backend::Package;
use crate::programs::recipe::{Change, Recipe};
use crate::programs::requests::{FallBack, HoldBallot, LoadChange, Phase, Resumed, Summary};

/// A member that takes longer than this to load is worth a mention.
const SLOW: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };

/// For the other members, after one has resumed. The program runs meanwhile.
const RETURN_TIMEOUT: Duration = Duration::from_secs(3);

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
            let resumed = fall_back(daemons, &program, None).with_context(|| {
        format!("{name} has failed, and no state from before a change is kept; stop it, and start it anew")
    })?;
            ensure!(resumed.trouble.is_none(), "{name}: {}", describe(&resumed));
            note(&format!("{name}: {}", describe(&resumed)));
            return Ok(());
        }
        (Phase::Failed(cause) | Phase::Lost(cause), _) => bail!(has_failed(name, cause)),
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
    let failures: Vec<_> = outcomes.iter().filter_map(|it| it.as_ref().err()).collect();
    if let Some(first) = failures.first() {
        // An agent of the first release replies before it has tried the new edition.
        let program = Programs::survey(daemons)?.find(&program.lead().group)?;
        if let Phase::Failed(cause) | Phase::Lost(cause) = &program.lead().phase {
            let Some(resumed) = fall_back(daemons, &program, Some(request.to)) else {
                bail!(has_failed(name, cause));
            };
            bail!(
                "the change made {name} fail on every member, so {}: {first}",
                describe(&resumed)
            );
        }
    }
    // One member's switch is that of all who are in the group.
    let Some(version) = outcomes.iter().flatten().next() else {
        bail!("cannot change {name}: {}", failures[0]);
    };
    for failure in failures {
        note(&format!("{name}: {failure}"));
    }
    note(&match change {
        Change::Set(_) => format!("{name}: the settings are in force"),
        _ => format!("{name}: version {version} is running"),
    });
    Ok(())
}

fn has_failed(name: &str, cause: &str) -> String {
    format!(
        "{name} has failed on every member ({cause}); `mesh program rollback` goes back to before its last change"
    )
}

/// One member resumes, and brings the others in. `None` if none has the state for it.
fn fall_back(daemons: &Daemons, program: &Program, edition: Option<u64>) -> Option<Resumed> {
    let ask =
        |&(member, _): &(MemberId, _)| FallBack(edition).call(&program.reach(member).ok()?).ok()?;
    let resumed = program.agents.iter().find_map(ask)?;
    let is_whole = || {
        let found = Programs::survey(daemons).and_then(|it| it.find(&program.lead().group));
        let is_out =
            |phase: &Phase| matches!(phase, Phase::Starting | Phase::Failed(_) | Phase::Lost(_));
        !found.is_ok_and(|it| it.agents.iter().any(|(_, summary)| is_out(&summary.phase)))
    };
    let began = Instant::now();
    while resumed.trouble.is_none() && began.elapsed() < RETURN_TIMEOUT && !is_whole() {
        std::thread::sleep(Duration::from_millis(100));
    }
    Some(resumed)
}

fn describe(Resumed { version, steps, trouble }: &Resumed) -> String {
    let but = trouble.as_ref().map(|trouble| format!(", but {trouble}")).unwrap_or_default();
    format!("version {version} goes on as it was before the change, from step {steps}{but}")
}

/// Returns once the agent is free for another change.
fn withdraw(agent: &UnixStream) {
    let _ = agent.shutdown(Shutdown::Write);
    let _ = HoldBallot::read_reply(agent);
}
