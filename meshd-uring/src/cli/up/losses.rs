//! What a restart would end, and asking whether it may.

use std::io::{self, IsTerminal, Write};

use anyhow::{Result, bail};
use meshd_base::user_text::plural;
use meshd_client::control::{MemberStatus, Status};
use serde::{Deserialize, Serialize};

use crate::cli::note;
use crate::helper::overview::{Overview, Program};

/// On one member.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Losses {
    label: String,
    /// What ends with this member alone.
    work: Vec<String>,
    /// These end only if all members stop at once.
    pub programs: Vec<Program>,
}

impl Losses {
    pub(super) fn new(status: &Status, member: &MemberStatus, overview: Overview) -> Self {
        let mut work: Vec<_> =
            overview.jobs.iter().map(|job| format!("job {}", job.name)).collect();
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
    if yes {
        return Ok(());
    }
    let mut answer = String::new();
    if io::stdin().is_terminal() {
        write!(io::stderr(), "Go on? [y/N] ")?;
        io::stdin().read_line(&mut answer)?;
    }
    if !matches!(answer.trim().to_lowercase().as_str(), "y" | "yes") {
        bail!("nothing was restarted; answer y, or give --yes");
    }
    Ok(())
}
