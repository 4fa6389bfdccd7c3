//! `mesh`: its subcommands, and those too small for a file.

use std::path::PathBuf;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use meshd_base::{hosts, run_dir};
use meshd_client::control::protocol::ResetTails;
use meshd_node::Key;
use nix::sys::signal::Signal;

use super::fleet::Target;
use super::{bench, doctor, events, jobs, local, port, print, program, queue, run, status, top};
use super::{files, gc, record, spellings, trace, up, wrong_arguments, wrong_call};
use crate::jobs::logs::Selection;

/// Make a rack of Linux machines act as one
#[derive(Parser)]
#[command(name = "mesh", version)]
pub(super) struct Arguments {
    /// The daemon's directory [default: MESH_DIR, or /dev/shm/mesh-UID]
    #[arg(long, global = true)]
    dir: Option<PathBuf>,
    /// Run the command on a private fleet of N members on this machine. With `up`, that fleet stays
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=64))]
    local: Option<u8>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Write a new fleet key
    Keygen {
        /// It must not exist yet
        file: PathBuf,
    },
    /// Start or repair a lasting fleet: over ssh, in a Slurm allocation, or with --local N here
    Up(up::Arguments),
    #[command(hide = true)]
    UpAgent,
    /// Stop every member of the fleet: from one of them, or with a roster over ssh
    Down {
        #[command(flatten)]
        hosts: up::Hosts,
        /// Do not ask before ending any work
        #[arg(short, long)]
        yes: bool,
    },
    /// Print the hosts of a list or a hostfile, one a line
    Hosts {
        /// Such as gpu[01-04],login:7702
        #[arg(required_unless_present = "hostfile")]
        list: Option<String>,
        /// A file with a host on each line
        #[arg(long, value_name = "FILE", conflicts_with = "list")]
        hostfile: Option<PathBuf>,
    },
    /// Show the members, the groups, and who is being waited for
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Leave out of the JSON what each member has in use, and so ask no other member
        #[arg(long, requires = "json")]
        no_usage: bool,
        /// Start the tails and the worst stall afresh, after showing them
        #[arg(long)]
        reset: bool,
    },
    /// Watch the members, who waits for whom, the work, the events, and what is in use
    Top,
    /// Check this machine and its links, with a remedy for each finding
    Doctor {
        /// The key to check [default: ~/.local/state/mesh/key]
        #[arg(long, value_name = "FILE")]
        key: Option<PathBuf>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Write the latest rounds of all members as a timeline for Perfetto
    Trace(trace::Arguments),
    /// List the latest view changes, stalls and failures of programs, each with its member, cause and duration
    Events {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Launch a job, as mpirun or torchrun would
    Run(Box<run::Arguments>),
    /// List the jobs, or show one with its ranks
    Jobs {
        /// An id or a name
        job: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the output of a detached job
    Logs {
        /// An id or a name
        job: String,
        /// Go on until the job ends
        #[arg(short, long)]
        follow: bool,
        /// Only what this rank wrote
        #[arg(long, value_name = "N")]
        rank: Option<u32>,
        /// Only the last N lines
        #[arg(long, value_name = "N")]
        tail: Option<usize>,
        /// Start each line with the time at which it was written
        #[arg(long)]
        timestamps: bool,
    },
    /// Wait for a job to end, and exit with its code
    Wait {
        /// An id or a name
        job: String,
    },
    /// End a job, and wait until nothing of it is left
    Kill {
        /// An id or a name
        job: String,
        /// Give its ranks this signal. Only INT, TERM, HUP, QUIT and KILL end the job
        #[arg(short, long, value_name = "NAME", value_parser = jobs::signal)]
        signal: Option<Signal>,
    },
    /// Copy a job's or a batch's kept directories to this machine
    Fetch {
        /// A job's or a batch's id or name
        work: String,
        /// The directory to put them in
        #[arg(default_value = ".")]
        dest: PathBuf,
    },
    /// Copy a file or a directory to the members
    Cp {
        /// On this machine
        source: PathBuf,
        /// The path that it gets on each member. End it with / to put a file into that directory
        dest: PathBuf,
        /// The members, by name, address or id [default: all]
        #[arg(long, value_name = "LIST")]
        hosts: Option<String>,
    },
    /// Show what takes the room on each member, and free what nothing needs
    Gc {
        /// Also remove what these jobs, batches or listed folders hold, even its only copy. A job's record and output go too
        names: Vec<String>,
        /// Only show it
        #[arg(long)]
        dry_run: bool,
    },
    /// Start no more ranks or tasks on a member
    Drain {
        /// Its name, address or id, or a list of those
        host: String,
        /// Take work again
        #[arg(long)]
        undo: bool,
    },
    /// Show who keeps the fleet's record of jobs and batches
    #[command(args_conflicts_with_subcommands = true)]
    Record {
        #[command(subcommand)]
        command: Option<record::Command>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    // With the attribute on the variant, clap would build these for every other command too.
    /// The durable work queue
    Queue {
        #[command(subcommand)]
        command: queue::Command,
    },
    /// Resident programs
    Program {
        #[command(subcommand)]
        command: Box<program::Command>,
    },
    /// Live records, into and out of programs
    Port {
        #[command(subcommand)]
        command: port::Command,
    },
    /// Benchmarks
    Bench {
        #[command(subcommand)]
        command: Bench,
    },
}

#[derive(Subcommand)]
#[command(defer = true)]
enum Bench {
    /// Time rounds among the members
    Rounds(bench::Arguments),
}

fn parse() -> Result<Arguments, clap::Error> {
    let mut words = std::env::args_os().skip(1);
    // Listing all the commands would take 3% of a small launch.
    if words.next().is_some_and(|it| it == "run")
        && let Ok(arguments) = run::Arguments::parse(words)
    {
        return Ok(Arguments { dir: None, local: None, command: Command::Run(arguments.into()) });
    }
    Arguments::try_parse()
}

pub(super) fn main() -> Result<()> {
    let Arguments { dir, local, command } = parse().map_err(|error| {
        let spelling = spellings::check(&Arguments::command(), std::env::args_os().skip(1));
        spelling.map_or_else(|| wrong_arguments(error), wrong_call)
    })?;
    let named = dir.or_else(run_dir::from_environment);
    let dir = named.clone().unwrap_or_else(run_dir::usual_path);
    let target = Target { dir, local: local.map(usize::from) };
    match command {
        Command::Keygen { file } => Ok(Key::generate().write(file)?),
        Command::Up(arguments) => up::main(named, target.local, &arguments),
        Command::UpAgent => up::agent_main(),
        Command::Top => top::main(&target),
        Command::Doctor { key, json } => doctor::main(&target, key, json),
        Command::Down { .. } if local.is_some() => {
            Err(wrong_call("leave out --local: just `mesh down`"))
        }
        Command::Down { hosts, yes } if hosts.are_named() => up::down(named, &hosts, yes),
        Command::Down { yes, .. } => {
            up::confirm_stop(&up::Losses::of_fleet(&target.reach()?.daemons), yes)?;
            local::down(&target.dir)
        }
        Command::Hosts { list, hostfile } => {
            let hosts = match hostfile {
                Some(path) => hosts::read_file(&path)?,
                None => hosts::parse_list(&list.unwrap_or_default()).map_err(wrong_call)?,
            };
            print(&hosts.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"))
        }
        Command::Status { json, no_usage, reset } => {
            let fleet = target.reach()?;
            status::show(&fleet.daemons, json, !no_usage)?;
            if reset { fleet.daemons.call(&ResetTails) } else { Ok(()) }
        }
        Command::Trace(arguments) => trace::run(&target, arguments),
        Command::Port { command } => port::main(&target, command),
        Command::Events { json } => events::show(&events::fetch(&target.reach()?.daemons)?, json),
        Command::Run(arguments) => run::main(&target, &arguments),
        Command::Jobs { job, json } => jobs::show(&target, job.as_deref(), json),
        Command::Logs { job, follow, rank, tail, timestamps } => {
            jobs::logs(&target, &job, Selection { follows: follow, rank, tail, timestamps })
        }
        Command::Wait { job } => jobs::wait(&target, &job),
        Command::Fetch { work, dest } => files::fetch(&target, &work, &dest),
        Command::Cp { source, dest, hosts } => {
            files::copy(&target, &source, &dest, hosts.as_deref())
        }
        Command::Gc { names, dry_run } => gc::main(&target, &names, dry_run),
        Command::Kill { job, signal } => jobs::kill(&target, &job, signal),
        Command::Drain { host, undo } => jobs::drain(&target, &host, undo),
        Command::Record { command, json } => record::main(&target, command, json),
        Command::Queue { command } => queue::main(&target, command),
        Command::Program { command } => program::main(&target, *command),
        Command::Bench { command: Bench::Rounds(arguments) } => bench::run(&target, &arguments),
    }
}
