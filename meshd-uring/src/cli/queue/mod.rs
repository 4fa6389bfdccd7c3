//! `mesh queue`.

mod apps;
pub(super) mod list;
pub(super) mod ranks;
mod slots;
mod submit;
pub(super) mod syncing;
mod tasks;
mod wait;

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result, ensure};
use mesh_core::MemberId;
use meshd_base::user_text::{excerpt, plural};
use meshd_client::control::{Daemons, frame};

use super::fleet::Target;
use super::{NO_STDOUT, note, wrong_call};
use crate::exec::{LineWriter, Stream};
pub(super) use crate::queue::recipe::BatchId;
use crate::queue::requests::{Cancel, CancelTasks, GetOutput, Piece, Remove, Retry, RetryTasks};
use crate::queue::visit::{Unreachable, Visit};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub(super) enum Command {
    /// Add a batch of tasks to the queue, and print its id once it is on disk
    Submit(Box<submit::Arguments>),
    /// Wait for a batch. It exits with 0 only if every task succeeded
    Wait {
        /// Its id, or its name
        batch: String,
    },
    /// List the batches, or the tasks of one batch
    List {
        /// Its id, or its name
        batch: Option<String>,
        /// Only the tasks that failed
        #[arg(long, requires = "batch")]
        failed: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print what a batch's tasks, or one of them, have written
    Output {
        /// Its id, or its name
        batch: String,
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
        /// Its id, or its name
        batch: String,
        /// Only these tasks
        tasks: Vec<u64>,
    },
    /// Run a batch's failed and cancelled tasks again
    Retry {
        /// Its id, or its name
        batch: String,
        /// Only these tasks
        tasks: Vec<u64>,
        /// First take its --sync directory anew, as it is now
        #[arg(long)]
        resync: bool,
        /// Then wait for it
        #[arg(long)]
        wait: bool,
    },
    /// Delete a batch that has ended, with its output
    Remove {
        /// Its id, or its name
        batch: String,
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

/// Tasks that one command names. A message has to hold them.
const MAX_NAMED: usize = 2000;

fn within_limit(tasks: Vec<u64>) -> Result<Vec<u64>> {
    ensure!(tasks.len() <= MAX_NAMED, "name at most {MAX_NAMED} tasks at a time");
    Ok(tasks)
}

fn find(daemons: &Daemons, name: &str) -> Result<BatchId> {
    let unknown = || {
        wrong_call(format!(
            "no batch is called {}, and a batch's id is like 0-17; see `mesh queue list`",
            excerpt(name)
        ))
    };
    name.parse().or_else(|_| list::look_up(daemons, name)?.ok_or_else(unknown)?.id.parse())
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
    let find = |name: &str| find(daemons, name);
    match command {
        Command::Submit(_) => unreachable!("it is dealt with above"),
        Command::Wait { batch } => wait::main(daemons, find(&batch)?),
        Command::List { batch: Some(batch), failed, json } => {
            list::tasks(daemons, find(&batch)?, failed, json)
        }
        Command::List { json, .. } => list::batches(daemons, json),
        Command::Output { batch, task, follow, tag } => {
            let batch = find(&batch)?;
            let request = GetOutput { batch: batch.number, task, follows: follow };
            output(Visit::about(daemons, batch, &request)?.warning(), tag)
        }
        Command::Cancel { batch, tasks } => {
            let batch = find(&batch)?;
            let count = match tasks.is_empty() {
                true => Visit::about(daemons, batch, &Cancel(batch.number))?.reply()?,
                false => {
                    Visit::about(daemons, batch, &CancelTasks(batch.number, within_limit(tasks)?))?
                        .reply()?
                }
            };
            note(&format!("batch {batch}: {} cancelled", plural(count, "task")));
            Ok(())
        }
        Command::Retry { batch, tasks, resync, wait } => {
            let batch = find(&batch)?;
            if resync {
                syncing::resync(&fleet, batch)?;
            }
            let count = match tasks.is_empty() {
                true => Visit::about(daemons, batch, &Retry(batch.number))?.reply()?,
                false => {
                    Visit::about(daemons, batch, &RetryTasks(batch.number, within_limit(tasks)?))?
                        .reply()?
                }
            };
            note(&format!("batch {batch}: {} to run again", plural(count, "task")));
            if wait { wait::main(daemons, batch) } else { Ok(()) }
        }
        Command::Remove { batch } => {
            let batch = find(&batch)?;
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
