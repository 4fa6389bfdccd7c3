//! What a coordinator and an agent say to each other.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::time::Duration;

use mesh_core::{Capabilities, MemberSet};
use meshd_client::control::{MemberStatus, Status, Timing};
use meshd_client::impl_call;
use meshd_client::port::Spec;
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

use super::arrays::{Array, Layout};
use super::backend::field::FieldOutput;
use super::backend::{Diverged, Spoiled};
use super::table::{MAX_VALUES, Table};

/// Makes a helper an agent, whose reports are the replies. Once it reports [`Report::Accepted`], a
/// recipe and the input follow.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Brief {
    pub name: String,
    /// No other program has it.
    pub group: String,
    pub input: Shape,
    pub sms: Option<u32>,
    pub ports: Vec<Spec>,
    pub timing: Timing,
    /// The longest that a step may take.
    pub step_limit: Duration,
    /// Set for one that joins a lasting program. Any other ends with its stream, until released.
    pub lasting: Option<Lasting>,
    /// The command is later than the first release, and so takes [`Report::Printed`] and all since.
    #[serde(default)]
    pub shows_log: bool,
    #[serde(default)]
    pub options: Options,
}
impl_call!(Brief as "Program" => Report);

/// What only a member with [`Capabilities::PROGRAM_OPTIONS`] knows.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Options {
    pub arrays: Vec<Array>,
    /// They come before the table's values.
    pub array_bytes: usize,
    /// The members that may take part, if not all.
    pub hosts: Option<u64>,
    /// Compare the states after every step.
    pub checks: bool,
    /// The start and the end, among those bytes, of the state that it goes on from.
    pub saved_state: Option<[usize; 2]>,
    /// And behind that, its field.
    pub saved_field: Option<(Layout, [usize; 2])>,
    /// The member that is recorded, and the file there.
    pub record: Option<(usize, String)>,
}

/// What new code for a program has to be built for.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Debugging {
    pub checks: bool,
    pub records: bool,
}

impl Options {
    pub(crate) fn debugging(&self) -> Debugging {
        Debugging { checks: self.checks, records: self.record.is_some() }
    }
}

impl Brief {
    /// The members that are up and wanted.
    pub(crate) fn hosts(&self, status: &Status) -> MemberSet {
        status.runners() & MemberSet::from_bits(self.options.hosts.unwrap_or(u64::MAX))
    }

    /// Those of them that would not pass over a part of this in silence.
    pub(crate) fn takers(&self, status: &Status) -> MemberSet {
        let is_plain = self.options == Options::default() && !self.timing.skips_overruns;
        let understands =
            |member: &&MemberStatus| is_plain || member.has(Capabilities::PROGRAM_OPTIONS);
        self.hosts(status)
            & status.members.iter().filter(understands).map(MemberStatus::member).collect()
    }
}

/// Sent to an agent after its [`Start`], this makes the program outlive the command.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Lasting {
    /// How many SMs each founder took, and so takes again when it returns.
    pub sms: BTreeMap<usize, u32>,
}

/// Who founds the group. Any other member enters it under way.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Start {
    pub members: u64,
    pub view: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Report {
    /// It holds this many SMs.
    Accepted {
        sms: u32,
    },
    /// It waits for a [`Start`].
    Ready,
    Progress {
        steps: u64,
        busy: Duration,
    },
    /// The output follows it.
    Done {
        steps: u64,
        output: Shape,
        /// Who took part in the last round.
        finishers: u64,
        /// A line for each port here that lost records.
        losses: Vec<String>,
        #[serde(default)]
        field: Option<FieldOutput>,
    },
    /// Whole lines.
    Printed(String),
    Released,
    Stopped,
    Failed(Failure),
}

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
pub(crate) enum Failure {
    /// The settings or the input do not suit the program, on any member.
    #[error("{0}")]
    Refused(String),
    #[error("it is CUDA-only, and this member has no GPU")]
    Unfit,
    /// The runner has gone, through no known fault of this program.
    #[error("{0}")]
    Lost(String),
    #[error("{0}")]
    Fatal(String),
    /// On every member. A command of the first release is told that it is fatal.
    #[error("{0}")]
    Diverged(String),
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        if let Some(failure) = error.downcast_ref::<Self>() {
            return failure.clone();
        } else if let Some(Diverged(cause)) = error.downcast_ref() {
            return Self::Diverged(cause.clone());
        }
        match error.downcast_ref::<Spoiled>() {
            Some(spoiled) if !spoiled.is_our_doing => Self::Lost(format!("{error:#}")),
            _ => Self::Fatal(format!("{error:#}")),
        }
    }
}

/// Of a table whose values travel raw.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Shape {
    pub rows: usize,
    pub columns: usize,
}

impl Shape {
    pub(crate) fn of(table: &Table) -> Self {
        Self { rows: table.rows, columns: table.columns }
    }

    pub(super) fn values(self) -> io::Result<usize> {
        let count = self.rows.checked_mul(self.columns).filter(|&count| count <= MAX_VALUES);
        Ok(count.ok_or(io::ErrorKind::InvalidData)?)
    }

    pub(crate) fn read_table(self, mut from: impl Read) -> io::Result<Table> {
        let mut values = vec![0.0; self.values()?];
        from.read_exact(values.as_mut_bytes())?;
        Ok(Table { rows: self.rows, columns: self.columns, values })
    }
}

pub(crate) fn write_values(mut to: impl Write, table: &Table) -> io::Result<()> {
    to.write_all(table.values.as_bytes())
}
