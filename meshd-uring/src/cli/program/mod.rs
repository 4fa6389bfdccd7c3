//! `mesh program`: its arguments, and the commands that bring code to the fleet.

mod input;
mod launch;
mod list;
mod progress;
mod replay;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use launch::Launch;
use mesh_core::MemberId;
use meshd_client::control::Daemons;

use super::fleet::Target;
use super::{note, status, wrong_call};
use crate::programs::backend::{self, Package};
use crate::programs::compile::{self, Flags, Platforms, Source};
use crate::programs::coordinator::survey::Programs;
use crate::programs::coordinator::{self, Goal};
use crate::programs::output::Output;
use crate::programs::protocol::{Debugging, Failure};
use crate::programs::recipe::Change;
use crate::programs::table;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub(super) enum Command {
    /// Run a program on every member, and wait for its output
    Run {
        #[command(flatten)]
        launch: Launch,
        #[command(flatten)]
        output: Destination,
    },
    /// Start a program on every member, and leave it running
    Start(Launch),
    /// Show each program's SMs, version, round and rate
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Write a program's latest stable output
    Output {
        name: String,
        /// Take it from this member, even if the members' states differ
        #[arg(long, value_name = "ID", value_parser = member)]
        member: Option<MemberId>,
        #[command(flatten)]
        output: Destination,
    },
    /// Write a running program's stable state, with its code, settings and inputs, for --from
    Save { name: String, file: PathBuf },
    /// Take the steps in a recording again, on this machine alone, and write their output
    Replay(replay::Arguments),
    /// Print what a program has printed on each member
    Logs {
        name: String,
        /// Go on until the program ends
        #[arg(short, long)]
        follow: bool,
    },
    /// Change settings of a running program, on all members in the same round
    Set {
        name: String,
        #[arg(value_name = "KEY=VALUE", value_parser = setting, required = true)]
        settings: Vec<(String, String)>,
    },
    /// Swap a running program's code between two rounds, and keep its state
    Upgrade {
        name: String,
        /// A built-in program, a .cu file, or what `build` made of one
        program: PathBuf,
        #[command(flatten)]
        code: Code,
    },
    /// Return a running program to the version before
    Rollback { name: String },
    /// End a program on every member
    Stop { name: String },
    /// Build a program into a file that runs where there is no compiler
    Build {
        /// A .cu file
        file: PathBuf,
        #[command(flatten)]
        flags: Flags,
        /// A processor architecture of the members, such as aarch64 [default: this machine's]
        #[arg(long, value_name = "ARCH", value_delimiter = ',')]
        host_arch: Vec<String>,
        /// [default: the source's name with .mesh, in this directory]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
}

#[derive(clap::Args)]
pub(super) struct Code {
    /// One of the program's settings
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = setting)]
    settings: Vec<(String, String)>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(clap::Args)]
pub(super) struct Destination {
    /// Where the output goes, as CSV or .npy [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

fn setting(text: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').context("write it as KEY=VALUE, such as k=10")?;
    Ok((key.trim().into(), value.into()))
}

fn member(text: &str) -> Result<MemberId> {
    text.parse().ok().and_then(MemberId::new).context("give an id from `mesh status`")
}

pub(super) fn main(target: &Target, command: Command) -> Result<()> {
    carry_out(target, command).map_err(|error| match error.downcast_ref() {
        Some(Failure::Refused(_)) => wrong_call(error),
        _ => error,
    })
}

fn carry_out(target: &Target, command: Command) -> Result<()> {
    let lasting = || -> Result<Daemons> {
        if target.local.is_some() {
            return Err(wrong_call(
                "a private fleet ends with its command: use `mesh up --local N` first, and leave out --local here",
            ));
        }
        Ok(target.reach()?.daemons)
    };
    match command {
        Command::Run { launch, output } => run(target, launch, &output),
        Command::Start(launch) => {
            lasting().and_then(|_| launch.start(target, Goal::Start)).map(drop)
        }
        Command::List { json } => list::print(&Programs::survey(&target.reach()?.daemons)?, json),
        Command::Output { name, member, output } => {
            output.check()?;
            let (steps, outcome) = Programs::survey(&lasting()?)?.find(&name)?.output(member)?;
            note(&format!("{name}: the output after {steps} steps"));
            output.write(&outcome)
        }
        Command::Save { name, file } => {
            table::check_output(&file)?;
            let program = Programs::survey(&lasting()?)?.find(&name)?;
            let save = program.save().with_context(|| format!("cannot save {name}"))?;
            save.write(&file)?;
            note(&format!("{name}: saved after {} steps", save.steps()));
            Ok(())
        }
        Command::Replay(arguments) => arguments.run(),
        Command::Logs { name, follow } => {
            Programs::survey(&lasting()?)?.find(&name)?.read_logs(follow, |member, lines| {
                io::stdout()
                    .write_all(progress::tagged(member, lines).as_bytes())
                    .context(super::NO_STDOUT)
            })
        }
        Command::Set { name, settings } => {
            coordinator::change::make(&lasting()?, &name, &Change::Set(settings), None)
        }
        Command::Upgrade { name, program, code } => {
            let (source, daemons) = (Source::find(&program)?, lasting()?);
            let debugging = Programs::survey(&daemons)?.find(&name)?.lead().debugging;
            let platforms = Platforms::of(&daemons.status()?, debugging.unwrap_or_default());
            let package = source.package(&code.flags, &platforms)?;
            coordinator::change::make(
                &daemons,
                &name,
                &Change::Upgrade(code.settings),
                Some(&package),
            )
        }
        Command::Rollback { name } => {
            coordinator::change::make(&lasting()?, &name, &Change::Rollback, None)
        }
        Command::Stop { name } => Programs::survey(&lasting()?)?.find(&name)?.stop(),
        Command::Build { file, flags, host_arch, output } => {
            build(&file, &flags, host_arch, output)
        }
    }
}

fn run(target: &Target, arguments: Launch, output: &Destination) -> Result<()> {
    output.check()?;
    let (fleet, result) = arguments.start(target, Goal::Finish)?;
    output.write(&result.expect("it has finished"))?;
    // The run has succeeded whether or not a daemon is left to describe it.
    let Ok(mut status) = fleet.daemons.status() else { return Ok(()) };
    // It would still name whoever was last in the run's rounds.
    status.waiting_for = None;
    let table = status::render(&status);
    if output.output.as_ref().is_some_and(|path| path != Path::new("/dev/stdout")) {
        super::print(&table)
    } else {
        Ok(writeln!(io::stderr(), "{table}")?)
    }
}

fn build(file: &Path, flags: &Flags, hosts: Vec<String>, output: Option<PathBuf>) -> Result<()> {
    let source @ Source::Text(_) = Source::find(file)? else {
        return Err(wrong_call(format!("{file:?} is built already; give a .cu file")));
    };
    let output = output.unwrap_or_else(|| format!("{}.mesh", source.name()).into());
    if output.canonicalize().ok() == Some(file.canonicalize()?) {
        return Err(wrong_call("the output would replace the source; choose another"));
    }
    table::check_output(&output)?;
    let hosts = if hosts.is_empty() { vec![std::env::consts::ARCH.into()] } else { hosts };
    let platforms = Platforms {
        cuda: !flags.arch.is_empty() || compile::has_cuda_compiler(),
        hosts: hosts.into_iter().collect(),
        gpus: flags.arch.iter().map(|arch| arch.cc).collect(),
        debugging: Debugging::default(),
    };
    let package: Package = source.package(flags, &platforms)?;
    table::write_file(&output, |file| Ok(package.write(file)?))?;

    let gpus = package.builds.iter().filter_map(|(target, _)| match target {
        backend::Target::Ptx(arch) => Some(format!("sm_{arch}")),
        _ => None,
    });
    let built = platforms.hosts.iter().cloned().chain(gpus).collect::<Vec<_>>().join(", ");
    let lack = if platforms.cuda { "" } else { ", and for no GPU: there is no nvcc on the PATH" };
    note(&format!("built {} for {built}{lack}", output.display()));
    Ok(())
}

impl Destination {
    fn check(&self) -> Result<()> {
        self.output.as_deref().map_or(Ok(()), table::check_output)
    }

    fn write(&self, output: &Output) -> Result<()> {
        match &self.output {
            Some(path) => output.write(path),
            None => output.write_csv(io::stdout().lock()).context(super::NO_STDOUT),
        }
    }
}
