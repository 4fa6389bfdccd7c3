//! What a restart or a stop would end, and asking whether it may.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use meshd_base::user_text::plural;
use meshd_client::control::call::Call;
use meshd_client::control::{Daemons, MemberStatus, Status, each};
use rustix::termios::tcgetpgrp;
use serde::{Deserialize, Serialize};

use crate::cli::note;
use crate::helper::overview::{Overview, Program, Watch};

const SURVEY_TIMEOUT: Duration = Duration::from_secs(3);

/// On one member.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::cli) struct Losses {
    label: String,
    /// What ends with this member alone.
    work: Vec<String>,
    /// These end only if all members stop at once.
    pub programs: Vec<Program>,
}

impl Losses {
    pub(super) fn new(status: &Status, member: &MemberStatus, overview: Overview) -> Self {
        let own = overview.jobs.iter().filter(|job| !job.in_record).map(|job| &job.name);
        let mut work: Vec<_> =
            own.chain(&overview.guests).map(|name| format!("job {name}")).collect();
        work.extend((overview.ranks > 0).then(|| plural(overview.ranks, "rank")));
        work.extend(
            (overview.tasks > 0).then(|| plural(overview.tasks, "task") + ", to be run again"),
        );
        for group in status.groups.iter().filter(|it| it.participants.contains(&member.id)) {
            let is_attached = overview.programs.iter().all(|it| it.group != group.name);
            work.extend(is_attached.then(|| format!("a participant of {}", group.name)));
        }
        let (done, programs): (Vec<_>, _) =
            overview.programs.into_iter().partition(|it| it.is_done);
        work.extend(done.iter().map(|it| format!("the output of program {}", it.name)));
        Self { label: member.label(), work, programs }
    }

    pub(super) fn ask(
        daemons: &Daemons,
        status: &Status,
        member: &MemberStatus,
        timeout: Duration,
    ) -> Result<Self> {
        let ask =
            || -> Result<_> { Ok(Watch.call_within(timeout, &daemons.open(member.member())?)?) };
        let overview =
            ask().with_context(|| format!("cannot ask {} what it runs", member.label()))?;
        Ok(Self::new(status, member, overview))
    }

    /// Of the members that answer in time. A fleet in trouble must still stop.
    pub(in crate::cli) fn of_fleet(daemons: &Daemons) -> Vec<Self> {
        let Ok(status) = daemons.status() else { return Vec::new() };
        let present = status.members.iter().filter(|it| status.is_present(it));
        let ask = |member: &MemberStatus| {
            Self::ask(daemons, &status, member, SURVEY_TIMEOUT).unwrap_or_else(|_| Self {
                label: member.label(),
                work: vec!["whatever it runs, since it does not say".into()],
                programs: Vec::new(),
            })
        };
        each(present, ask)
    }

    /// `None` if there are none.
    pub(super) fn line(&self, with_programs: bool) -> Option<String> {
        let programs = self.programs.iter().filter(|_| with_programs);
        let programs = programs.map(|it| format!("program {}", it.name));
        let all: Vec<_> = self.work.iter().cloned().chain(programs).collect();
        (!all.is_empty()).then(|| format!("  on {}: {}", self.label, all.join(", ")))
    }
}

pub(super) fn confirm(reason: &str, lines: &[String], yes: bool) -> Result<()> {
    let list = if lines.is_empty() { " nothing." } else { ":" };
    note(&format!("mesh: {reason}. That interrupts{list}"));
    lines.iter().for_each(|line| note(line));
    ensure!(yes || agrees()?, "nothing was restarted; answer y, or give --yes");
    Ok(())
}

/// Asks on a terminal, and elsewhere only tells.
pub(in crate::cli) fn confirm_stop(losses: &[Losses], yes: bool) -> Result<()> {
    let lines: Vec<_> = losses.iter().filter_map(|it| it.line(true)).collect();
    if lines.is_empty() {
        return Ok(());
    }
    note("mesh: stopping the fleet ends:");
    lines.iter().for_each(|line| note(line));
    ensure!(yes || !has_terminal() || agrees()?, "nothing was stopped; answer y, or give --yes");
    Ok(())
}

/// One in the background would be stopped as it read, and an unseen question looks like a hang.
fn has_terminal() -> bool {
    let is_behind = tcgetpgrp(io::stdin()).is_ok_and(|front| front != rustix::process::getpgrp());
    io::stdin().is_terminal() && io::stderr().is_terminal() && !is_behind
}

fn agrees() -> Result<bool> {
    let mut answer = String::new();
    if has_terminal() {
        write!(io::stderr(), "Go on? [y/N] ")?;
        io::stdin().read_line(&mut answer)?;
    }
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}
