//! Asking every member what it has in use, for `mesh status --json`.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::Result;
use mesh_core::{Capabilities, MemberSet};
use meshd_client::control::call::Call;
use meshd_client::control::{Daemons, MemberStatus, Status};

use super::note;
use crate::helper::usage::{GetUsage, TIMEOUT, Usage};

const LOOK_PERIOD: Duration = Duration::from_millis(50);

/// By member. It does not wait for one that has become suspect, since that is when people ask.
pub(super) fn of_all(daemons: &Daemons) -> Result<Vec<Option<Usage>>> {
    let (status, began) = (daemons.status()?, Instant::now());
    let mut all = vec![None; status.members.len()];
    let (mut awaited, (answer, answers)) = (responsive(&status), mpsc::channel());
    let note_gap = |member: &MemberStatus, cause: String| {
        note(&format!("mesh: the usage of {} is left out: {cause}", member.label()))
    };
    for member in awaited.iter() {
        let (daemons, answer) = (daemons.clone(), answer.clone());
        let ask = move || -> Result<_> { Ok(GetUsage.call(&daemons.open(member)?)?) };
        if let Err(error) = meshd_base::threads::spawn(move || _ = answer.send((member, ask()))) {
            note_gap(&status.members[member.index()], format!("{error:#}"));
            awaited.take(member);
        }
    }
    while !awaited.is_empty() && began.elapsed() < TIMEOUT {
        let Ok((member, usage)) = answers.recv_timeout(LOOK_PERIOD) else {
            awaited = awaited & responsive(&daemons.status()?);
            continue;
        };
        awaited.take(member);
        match usage {
            Ok(usage) => all[member.index()] = Some(usage),
            Err(error) => note_gap(&status.members[member.index()], format!("{error:#}")),
        }
    }
    for member in awaited.iter() {
        note_gap(&status.members[member.index()], "it does not answer".into());
    }
    Ok(all)
}

fn responsive(status: &Status) -> MemberSet {
    let answers = |it: &&MemberStatus| {
        it.has(Capabilities::USAGE) && status.is_present(it) && it.state != "suspect"
    };
    status.members.iter().filter(answers).map(MemberStatus::member).collect()
}
