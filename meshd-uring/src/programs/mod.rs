//! Resident programs on this member.
//!
//! Each has an agent, which holds its SMs, its input and its code, and answers for it. The user's
//! code runs in a runner, so that a crash or a hang leaves the agent to report it. On the CPU a
//! program has a runner to itself. On a GPU all share one, since processes there take turns.

pub(crate) mod agent;
pub(crate) mod backend;
pub(crate) mod compile;
pub(crate) mod coordinator;
pub(crate) mod probe;
mod recipe;
mod runner;
pub(crate) mod table;

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::time::Duration;

use meshd_client::control::Timing;
use meshd_client::port::Spec;
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

pub(super) use agent::keep;
pub(super) use agent::visits::{forward, survey};
pub(crate) use recipe::{Change, Recipe};
pub(super) use runner::run_for_visitors;
pub(crate) use runner::runner_main;
use table::{MAX_VALUES, Table};

/// What an agent is first told. Once it reports [`Report::Accepted`], a [`Recipe`] and the input
/// follow.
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
}

/// Sent to an agent after its [`Start`], this makes the program outlive the command.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Lasting {
    /// How many SMs each founder took, and so takes again when it returns.
    pub sms: BTreeMap<usize, u32>,
}

/// Who founds the group. Any other member enters it under way.
#[derive(Clone, Copy, Serialize, Deserialize)]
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
    },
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
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        if let Some(failure) = error.downcast_ref::<Self>() {
            return failure.clone();
        }
        match error.downcast_ref::<crate::programs::backend::Spoiled>() {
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

    fn values(self) -> io::Result<usize> {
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

fn service_name(group: &str) -> String {
    format!("program {group}")
}

#[test]
fn the_messages_are_as_released() {
    golden::check(
        "programs.txt",
        &[
            ("recipe", golden::message::<Recipe>),
            ("target of a build", golden::message::<crate::programs::backend::Target>),
            ("start", golden::message::<Start>),
            ("lasting", golden::message::<Lasting>),
            ("report of an agent", golden::message::<Report>),
            ("question to an agent", golden::message::<agent::visits::Ask>),
            ("summary", golden::message::<agent::visits::Summary>),
            ("output", golden::message::<(u64, Shape)>),
            ("first message to a runner", golden::message::<runner::RunnerBrief>),
            ("order to a runner", golden::message::<runner::Order>),
            ("report of a runner", golden::message::<runner::RunnerReport>),
        ],
    );
}
