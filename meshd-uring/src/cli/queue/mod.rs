//! `mesh queue`.

mod apps;
mod list;
mod slots;
mod submit;
pub(super) mod syncing;
mod tasks;
mod wait;

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result, ensure};
use mesh_core::MemberId;
use meshd_base::user_text::plural;
use meshd_client::control::{Daemons, frame};

use super::fleet::Target;
use super::{NO_STDOUT, note};
use crate::exec::{LineWriter, Stream};
pub(super) use crate::queue::recipe::BatchId;
use crate::queue::requests::{Cancel, GetOutput, Piece, Remove, Retry};
use crate::queue::visit::{Unreachable, Visit};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub(super) enum Command {
    /// Add a batch of tasks to the queue, and print its id once it is on disk
    Submit(Box<submit::Arguments>),
    /// Wait for a batch. It exits with 0 only if every task succeeded
    Wait {
        /// As `submit` printed it
        batch: BatchId,
    },
    /// List the batches, or the tasks of one batch
    List {
        /// As `submit` printed it
        batch: Option<BatchId>,
        /// Only the tasks that failed
        #[arg(long, requires = "batch")]
        failed: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print what a batch's tasks, or one of them, have written
    Output {
        /// As `submit` printed it
        batch: BatchId,
        /// Its index in the array, or its position from 1
        task: Option<u64>,
        /// Go on until they have ended
        #[arg(short, long)]
        follow: bool,
        /// Start each line with its task
        #[arg(long)]
        tag: bool,
    },
    /// Kill a batch's running tasks, and start no more
    Cancel {
        /// As `submit` printed it
        batch: BatchId,
    },
    /// Run a batch's failed and cancelled tasks again
    Retry {
        /// As `submit` printed it
        batch: BatchId,
        /// First take its --sync directory anew, as it is now
        #[arg(long)]
        resync: bool,
        /// Then wait for it
        #[arg(long)]
        wait: bool,
    },
    /// Delete a batch that has ended, with its output
    Remove {
        /// As `submit` printed it
        batch: BatchId,
    },
    /// Print this member's shared segment
    Slots {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// The queue's apps
    #[command(subcommand)]
    App(apps::Command),
}

/// The member that takes a submission.
fn home(daemons: &Daemons) -> Result<MemberId> {
    MemberId::new(daemons.status()?.id).context("no such member")
}

pub(super) fn main(target: &Target, command: Command) -> Result<()> {
    if let Command::Submit(arguments) = command {
        return submit::main(target, &arguments);
    }
    let fleet = target.reach()?;
    let daemons = &fleet.daemons;
    match command {
        Command::Submit(_) => unreachable!("it is dealt with above"),
        Command::Wait { batch } => wait::main(daemons, batch),
        Command::List { batch: Some(batch), failed, json } => {
            list::tasks(daemons, batch, failed, json)
        }
        Command::List { json, .. } => list::batches(daemons, json),
        Command::Output { batch, task, follow, tag } => output(
            Visit::about(
                daemons,
                batch,
                &GetOutput { batch: batch.number, task, follows: follow },
            )?
            .warning(),
            tag,
        ),
        Command::Cancel { batch } => {
            let count = Visit::about(daemons, batch, &Cancel(batch.number))?.reply()?;
            note(&format!("batch {batch}: {} cancelled", plural(count, "task")));
            Ok(())
        }
        Command::Retry { batch, resync, wait } => {
            if resync {
                syncing::resync(&fleet, batch)?;
            }
            let count = Visit::about(daemons, batch, &Retry(batch.number))?.reply()?;
            note(&format!("batch {batch}: {} to run again", plural(count, "task")));
            if wait { wait::main(daemons, batch) } else { Ok(()) }
        }
        Command::Remove { batch } => {
            let mut visit = Visit::about(daemons, batch, &Remove(batch.number))?;
            visit.reply()?;
            for line in frame::read::<Vec<String>>(visit.stream).unwrap_or_default() {
                note(&format!("batch {batch}: {line}"));
            }
            Ok(())
        }
        Command::Slots { json } => slots::main(daemons, json),
        Command::App(command) => apps::main(daemons, command),
    }
}

fn output(mut visit: Visit<GetOutput>, tags: bool) -> Result<()> {
    let (mut writers, mut stdout) =
        ([LineWriter::default(), LineWriter::default()], BufWriter::new(io::stdout().lock()));
    while let Some((Piece { task, stream }, bytes)) = visit.piece()? {
        let writer = &mut writers[stream as usize];
        match stream {
            Stream::Out => {
                writer.write(Some(task), tags, &bytes, &mut stdout).context(NO_STDOUT)?
            }
            Stream::Err => stdout
                .flush()
                .and_then(|()| writer.write(Some(task), tags, &bytes, io::stderr()))?,
        }
        if visit.stream.buffer().is_empty() {
            stdout.flush().context(NO_STDOUT)?;
        }
    }
    stdout.flush().context(NO_STDOUT)
}

/// The word that `--json` has for a state.
fn word(state: impl serde::Serialize) -> String {
    serde_json::to_string(&state).unwrap_or_default().trim_matches('"').into()
}

fn app_name(name: &str) -> Result<String> {
    meshd_client::queue::server::check_app_name(name)?;
    ensure!(!name.starts_with('-'), "an app's name does not start with -");
    Ok(name.into())
}
