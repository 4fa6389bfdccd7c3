//! The two commands: their arguments, their output and their exit codes.

mod bench;
pub(crate) mod daemon;
mod doctor;
mod events;
mod exec_flags;
mod files;
mod fleet;
mod gc;
mod jobs;
mod local;
mod math;
mod memory;
mod mesh;
mod port;
mod program;
mod queue;
mod record;
mod run;
mod settings;
mod shares;
mod spellings;
mod status;
mod top;
mod trace;
mod unused;
mod up;
mod usage;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::CommandFactory;
use clap::error::ErrorKind;
use mesh_core::job::Exit;
use mesh_core::limits::MAX_PERIOD;
use meshd_base::user_text::note;
use nix::sys::signal::{SigSet, Signal, raise};

use crate::programs::probe;
use crate::{helper, process};

pub use memory::Allocator;

/// The `main` of `mesh`.
pub fn mesh_main() -> ExitCode {
    play(mesh::main, "mesh")
}

/// The `main` of `meshd-uring`.
pub fn daemon_main() -> ExitCode {
    play(daemon::main, process::DAEMON)
}

/// Both, for their man pages and completions.
pub fn commands() -> [clap::Command; 2] {
    [mesh::Arguments::command(), daemon::Flags::command()]
}

/// An error in how the command was called, which exits with 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct WrongCall(String);

fn wrong_call(cause: impl std::fmt::Display) -> anyhow::Error {
    WrongCall(format!("{cause:#}")).into()
}

/// An end of which all has been said.
#[derive(Debug, thiserror::Error)]
#[error("{0:?}")]
struct Ended(Exit);

fn end_with(exit: Exit) -> Result<()> {
    if exit == Exit::Code(0) { Ok(()) } else { Err(Ended(exit).into()) }
}

fn play(usual: fn() -> Result<()>, usual_name: &str) -> ExitCode {
    process::survive_file_size_limit();
    memory::explain_panics_for_want_of_memory();
    let part = process::assume_part();
    let main = match part {
        Some(process::DAEMON) => daemon::main,
        Some(process::HELPER) => helper::main,
        Some(process::RUNNER) => crate::programs::runner::main,
        Some(process::QUEUE_SERVER) => helper::server::main,
        Some(process::COORDINATOR) => crate::jobs::coordinator::custody::main,
        Some(process::METRICS) => crate::helper::metrics::main,
        Some(process::TASK_PARENT) => crate::exec::parent::main,
        Some(process::KEEP) => || end_with(crate::queue::agent::keep::main()?),
        Some(process::RANKS) => queue::ranks::main,
        Some(process::PROBE) => probe::main,
        _ => usual,
    };
    let is_daemon = part.unwrap_or(usual_name) == process::DAEMON;
    let checked = memory::check_stack(is_daemon);
    let Err(error) = checked.and_then(|()| main()) else { return ExitCode::SUCCESS };
    if let Some(&Ended(exit)) = error.downcast_ref() {
        if let Exit::Signal(number) = exit
            && let Ok(signal) = Signal::try_from(i32::from(number))
        {
            let _ = SigSet::from(signal).thread_unblock().and_then(|()| raise(signal));
        }
        return exit.code().into();
    }
    // As in `mesh hosts ... | head`: the reader has what it wanted.
    if error
        .downcast_ref()
        .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::FAILURE;
    }
    note(&format!("{}: {error:#}", part.unwrap_or(usual_name)));
    if error.is::<WrongCall>() { ExitCode::from(2) } else { ExitCode::FAILURE }
}

const NO_STDOUT: &str = "cannot write to standard output, so send it elsewhere";

fn warn(lines: impl IntoIterator<Item = String>) {
    for line in lines {
        note(&format!("mesh: {line}"));
    }
}

/// A result, on standard output.
fn print(text: &str) -> Result<()> {
    writeln!(io::stdout(), "{text}").context(NO_STDOUT)
}

/// Prints help and exits if that was asked for. Otherwise makes one line of clap's complaint.
fn complaint(error: clap::Error) -> String {
    use ErrorKind::{DisplayHelp, DisplayHelpOnMissingArgumentOrSubcommand, DisplayVersion};
    if let DisplayHelp | DisplayHelpOnMissingArgumentOrSubcommand | DisplayVersion = error.kind() {
        error.exit();
    }
    let text = error.to_string();
    let ends = |line: &&str| line.starts_with("Usage:") || line.starts_with("For more");
    let lines = text.lines().take_while(|line| !ends(line)).flat_map(str::split_whitespace);
    lines.skip(1).collect::<Vec<_>>().join(" ")
}

fn wrong_arguments(error: clap::Error) -> anyhow::Error {
    wrong_call(format!("{}; see --help", complaint(error)))
}

fn period(text: &str) -> Result<Duration> {
    let time = humantime::parse_duration(text)?;
    ensure!(
        (Duration::from_micros(1)..=MAX_PERIOD).contains(&time),
        "choose one from 1us to 1h (MAX_PERIOD)"
    );
    Ok(time)
}

/// A name that no other run's group has.
fn group_name(purpose: &str) -> String {
    format!("{purpose}-{}", hex::encode(meshd_base::random::bytes::<4>()))
}

#[cfg(test)]
mod tests {
    fn summaries(command: &clap::Command) -> Vec<String> {
        let listed = command.get_subcommands().filter(|listed| listed.get_name() != "help");
        listed.map(|listed| format!("{}: {:?}", listed.get_name(), listed.get_about())).collect()
    }

    #[test]
    fn a_subcommand_says_of_itself_what_the_list_says() {
        let [mut mesh, _] = super::commands();
        let listed = summaries(&mesh);
        mesh.build();
        assert_eq!(summaries(&mesh), listed);
    }
}
