//! `mesh run`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{IsTerminal, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, ValueEnum, value_parser};
use mesh_core::job::{Attribute, JobId, JobState, MapBy, Owner, Rank, Scope, Unsound};
use mesh_core::limits::{MAX_APPS, MAX_RANKS};
use meshd_base::{hosts, remedy};
use meshd_client::control::call::{CallError, Cause};
use meshd_client::control::{Daemons, Status};

use super::exec_flags::{self, Assignment, ExecFlags};
use super::fleet::Target;
use super::{complaint, end_with, jobs, print, unused, warn, wrong_call};
use crate::exec::{AttributeList, Stream};
use crate::jobs::coordinator::custody::Submission;
use crate::jobs::coordinator::{Coordinator, Requirements, Spec};
use crate::jobs::folder::Folder;
use crate::jobs::record::Record;
use crate::jobs::steward::client as steward;
use crate::process;

#[derive(clap::Args)]
#[command(override_usage = "mesh run [OPTIONS] COMMAND... [: -n RANKS COMMAND...]...")]
pub(super) struct Arguments {
    /// How many ranks [default: one for each slot]
    #[arg(short = 'n', long = "np", value_name = "RANKS", value_parser = rank_count)]
    ranks: Option<u32>,
    /// The members to use, by name, address or id, such as gpu[01-02] or a:4,b:2 [default: all that are up]
    #[arg(long, value_name = "LIST")]
    hosts: Option<String>,
    /// The same, from a file
    #[arg(long, value_name = "FILE", conflicts_with = "hosts")]
    hostfile: Option<PathBuf>,
    /// Whether ranks fill one member after another, or go round them
    #[arg(long, default_value = "slot")]
    map_by: MapChoice,
    /// Ranks on each member
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    per_node: Option<u32>,
    /// Allow more ranks than there are free slots
    #[arg(long)]
    oversubscribe: bool,
    /// Whether each rank is bound to a core
    #[arg(long, default_value = "none")]
    bind: BindChoice,
    #[command(flatten)]
    exec: ExecFlags,
    /// Start each line of output with its rank
    #[arg(long)]
    tag: bool,
    /// Who reads standard input
    #[arg(long, value_name = "RANK|all|none", default_value = "0", value_parser = reader)]
    stdin: Rank,
    /// Print the job's id, and leave it running with its output kept
    #[arg(long)]
    detach: bool,
    /// What the other commands may call the job [default: its program's name]
    #[arg(long)]
    name: Option<String>,
    /// End the job once it has run this long, or waited this long to start
    #[arg(long, value_name = "TIME", value_parser = exec_flags::time)]
    timeout: Option<Duration>,
    /// How long the ranks have between a signal that ends the job and SIGKILL
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = exec_flags::time)]
    kill_after: Duration,
    /// How long after the first rank the last may call MPI_Init
    #[arg(long, value_name = "TIME", default_value = "5min", value_parser = exec_flags::time)]
    init_timeout: Duration,
    /// After a failure, start again this many times on the members that are up
    #[arg(long, value_name = "N", default_value_t = 0)]
    restarts: u32,
    /// Start a failed rank again alone while the others live on, this many times in all
    #[arg(long, value_name = "N", default_value_t = 0)]
    restart_ranks: u32,
    /// The fewest members to make do with [default: all of --hosts at first, and 1 for a restart]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=64))]
    min_nodes: Option<u8>,
    /// Let the other ranks live on when one fails
    #[arg(long)]
    keep_going: bool,
    /// Print where the ranks would go, and start none
    #[arg(long, conflicts_with = "detach")]
    dry_run: bool,
    /// Print the dry run as JSON
    #[arg(long, requires = "dry_run")]
    json: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    /// A task's words are all one command, and its submission has had the warnings.
    #[arg(skip)]
    pub is_of_task: bool,
}

impl Arguments {
    /// From the words that follow `mesh run`, which may not include the flags of `mesh` itself.
    pub(super) fn parse(words: impl IntoIterator<Item = OsString>) -> Result<Self, clap::Error> {
        let command =
            <Self as clap::Args>::augment_args(clap::Command::new("run").no_binary_name(true));
        clap::FromArgMatches::from_arg_matches_mut(&mut command.try_get_matches_from(words)?)
    }
}

/// A further program of the job
#[derive(Parser)]
#[command(no_binary_name = true, name = ":")]
struct Further {
    /// How many ranks
    #[arg(short = 'n', long = "np", value_parser = value_parser!(u32).range(1..))]
    ranks: u32,
    /// A variable for these ranks only
    #[arg(short = 'x', value_parser = exec_flags::assignment())]
    variables: Vec<Assignment>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, ValueEnum)]
enum MapChoice {
    Slot,
    Node,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum BindChoice {
    Core,
    None,
}

pub(super) fn rank_count(text: &str) -> Result<u32> {
    ensure!(text != "p", "write -n or --np for mpirun's -np");
    text.parse().ok().filter(|&count| count > 0).context("give 1 or more")
}

fn reader(text: &str) -> Result<Rank> {
    Ok(match text {
        "all" => Rank::WILDCARD,
        "none" => Rank::INVALID,
        rank => Rank(rank.parse::<u16>().ok().context("give a rank, all or none")?.into()),
    })
}

pub(super) fn main(target: &Target, arguments: &Arguments) -> Result<()> {
    if arguments.detach && target.local.is_some() {
        return Err(wrong_call(
            "--local ends its fleet with the command; for --detach use `mesh up --local N`",
        ));
    }
    let mut spec = arguments.spec()?;
    spec.caller = target.caller().filter(|_| !arguments.detach);
    spec.requirements.is_nested = spec.caller.is_some();
    spec.caller.iter_mut().for_each(|it| it.is_requeued = arguments.is_of_task);
    let fleet = target.reach()?;
    let daemons = fleet.daemons.clone();
    if let Some(selection) = &mut spec.sync {
        selection.own = fleet.own_directories()?;
    }
    if let Some(hosts) = &spec.requirements.hosts {
        let status: Status = daemons.working_status()?;
        hosts.iter().try_for_each(|host| status.named(host).map(drop)).map_err(wrong_call)?;
        warn(unused::of_hosts(hosts, &status));
    }
    warn(arguments.warnings().into_iter().filter(|_| !arguments.is_of_task));
    spec.after = arguments.exec.prerequisites(&daemons)?;
    if spec.caller.is_some() && arguments.ranks.is_none() {
        warn([
            "a job that a rank or a task starts takes only the slots that are free now; give -n"
                .into(),
        ]);
    }
    spec.warning = arguments.exec.unused_gpu_choice(&daemons).filter(|_| !arguments.is_of_task);
    if arguments.dry_run {
        let record = Coordinator::new(spec, daemons, None, None)?.rehearse()?;
        return print(&if arguments.json {
            serde_json::to_string_pretty(&record)?
        } else {
            jobs::map(&record)
        });
    }
    if arguments.detach
        && let Some(job) = submit(&spec, &daemons)?
    {
        return report_start(job);
    }
    let folder = daemons.ask(|daemon| Folder::new(daemon, spec.id, arguments.detach))?;
    if arguments.detach {
        return detach(spec, daemons, folder);
    }
    end_with(Coordinator::new(spec, daemons, Some(folder), None)?.run()?)
}

/// To the fleet's record, unless this member keeps its jobs itself. Returns once the job runs, waits or
/// has ended.
fn submit(spec: &Spec, daemons: &Daemons) -> Result<Option<Record>> {
    if daemons.ask(steward::connect)?.is_none() {
        return Ok(None);
    }
    let (member, submission) = (daemons.status()?.id, Submission::new(daemons, spec, super::note)?);
    // The leader may have changed while the snapshot was taken.
    let connection = daemons.ask(steward::connect).and_then(|it| it.context("the record has gone"));
    let connection = connection.inspect_err(|_| submission.release(daemons))?;
    let in_doubt = match steward::submit(&connection, member, &submission, &spec.attributes) {
        Err(error @ CallError { cause: Cause::Refused(_), .. }) => {
            if matches!(error.cause, Cause::Refused(None)) {
                submission.release(daemons);
            }
            return Err(error.into());
        }
        submitted => submitted.is_err(),
    };
    let _ = std::io::copy(&mut &*connection.stream, &mut std::io::stderr());
    let shown = daemons.ask(|daemon| steward::ask(daemon, &steward::Show(spec.id.to_string())));
    let shown =
        shown.and_then(|it| it.context("the record has gone")).map(|(record, _)| Some(record));
    shown.with_context(|| match in_doubt {
        true => format!(
            "the record's leader was lost as job {} was submitted; see `mesh jobs`",
            spec.id
        ),
        false => format!("job {} is submitted, but cannot be shown", spec.id),
    })
}

/// The same with a coordinator that is forked here.
fn detach(spec: Spec, daemons: Daemons, folder: Folder) -> Result<()> {
    let [output, errors] = folder.open_logs()?;
    let (mut started, mut starter) = std::io::pipe()?;
    if process::fork()?.is_none() {
        rustix::process::setsid()?;
        process::close_inherited_descriptors();
        rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
        rustix::stdio::dup2_stdout(output)?;
        rustix::stdio::dup2_stderr(errors)?;
        let coordinator = Coordinator::new(
            spec,
            daemons,
            Some(folder),
            Some(OwnedFd::from(starter.try_clone()?).into()),
        );
        let coordinator = coordinator.and_then(|mut it| it.spool().map(|()| it));
        // The log may be on the very disk that is full.
        let coordinator = coordinator.inspect_err(|error| {
            _ = writeln!(starter, "mesh: {}", remedy::corrected(&format!("{error:#}")))
        })?;
        drop(starter);
        return end_with(coordinator.run()?);
    }
    drop(starter);
    std::io::copy(&mut started, &mut std::io::stderr())?;
    let record = folder.read().ok().with_context(|| {
        format!("the job did not start; see above, or {:?}", folder.log(Stream::Err))
    })?;
    report_start(record)
}

fn report_start(record: Record) -> Result<()> {
    let (summary, never_ran) = (record.summary, record.ranks.iter().any(|rank| rank.pid.is_none()));
    match summary.cause {
        Some(cause)
            if summary.state == JobState::Failed.name() && (never_ran || summary.size == 0) =>
        {
            bail!(cause)
        }
        Some(why) if summary.state == JobState::Waiting.name() => {
            super::note(&format!("mesh: the job is {why}"))
        }
        _ => {}
    }
    print(&summary.id)
}

impl Arguments {
    fn spec(&self) -> Result<Spec> {
        let mut commands = self.command.split(|word| word == ":" && !self.is_of_task);
        let first = commands.next().unwrap_or_default();
        let further = commands
            .map(Further::try_parse_from)
            .collect::<Result<Vec<_>, _>>()
            .map_err(|error| wrong_call(format!("a lone `:` starts another program, and there {}; join a `:` that is an argument to its flag", complaint(error))))?;
        let sizes = self.sizes(first, &further).map_err(wrong_call)?;

        let mut attributes = AttributeList::default();
        let sync = self.exec.describe(&mut attributes)?;
        self.describe(first, &mut attributes);
        for (index, app) in (1..).zip(&further) {
            exec_flags::assign(&app.variables, Owner::App(index), &mut attributes)?;
        }
        for (index, command) in
            (0..).zip([first].into_iter().chain(further.iter().map(|app| &*app.command)))
        {
            for word in command {
                attributes.add(
                    Owner::App(index),
                    Scope::Sent,
                    Attribute::Argument(word.as_bytes()),
                );
            }
        }
        let hosts = match (&self.hosts, &self.hostfile) {
            (Some(list), _) => Some(hosts::parse_with_slots(list).map_err(wrong_call)?),
            (_, path) => path.as_deref().map(hosts::read_file).transpose()?,
        };
        let (gpus, gpu_memory) = self.exec.gpus()?;
        let requirements = Requirements {
            sizes,
            hosts,
            map_by: if matches!(self.map_by, MapChoice::Node) { MapBy::Node } else { MapBy::Slot },
            per_node: self.per_node,
            oversubscribes: self.oversubscribe,
            binds: self.bind == BindChoice::Core,
            gpus,
            gpu_memory,
            min_nodes: self.min_nodes.map(usize::from),
            is_nested: false,
            loan: None,
        };
        let directory = attributes.directory();
        let counterpart =
            sync.as_ref().filter(|_| directory.is_relative()).map(|it| it.root.join(directory));
        let home = (!self.detach).then(|| counterpart.unwrap_or(".".into()));
        let id = JobId(u32::from_le_bytes(meshd_base::random::bytes()) % JobId::WILDCARD.0);
        Ok(Spec {
            id,
            attributes,
            requirements,
            caller: None,
            sync,
            kept: self.exec.kept()?,
            after: Vec::new(),
            home,
            warning: None,
            kill_after: self.kill_after,
            init_timeout: self.init_timeout,
            restart_ranks: self.restart_ranks,
        })
    }

    fn warnings(&self) -> Vec<String> {
        let mut lines = unused::of_job(&self.command, &self.exec.verbatim());
        let replaced = ["MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE"]
            .into_iter()
            .filter(|it| self.exec.drops(it));
        lines.extend(
            replaced.map(|name| format!("mesh sets {name} itself; give -x {name} to keep yours")),
        );
        if self.keep_going && self.restarts > 0 {
            lines.push("with --keep-going and --restarts, a failed rank makes the whole job run again once the others have finished".into());
        }
        if self.detach && self.stdin != Rank(0) && self.stdin != Rank::INVALID {
            lines.push("--stdin has no effect, since a detached job has no input".into());
        }
        lines
    }

    fn sizes(&self, first: &[OsString], further: &[Further]) -> Result<Option<Vec<u32>>> {
        ensure!(!first.is_empty(), "give a command before the `:`");
        ensure!(further.len() < MAX_APPS, Unsound::Apps);
        ensure!(self.ranks.is_some() || further.is_empty(), "give -n for the first program too");
        let sizes: Vec<_> =
            self.ranks.into_iter().chain(further.iter().map(|app| app.ranks)).collect();
        let size = sizes.iter().map(|&size| size as usize).sum::<usize>();
        ensure!(size.max(self.per_node.unwrap_or(0) as usize) <= MAX_RANKS, Unsound::Ranks);
        Ok(self.ranks.map(|_| sizes))
    }

    fn describe(&self, command: &[OsString], attributes: &mut AttributeList) {
        let program = Path::new(&command[0]).file_name().unwrap_or_default().to_string_lossy();
        let local = [
            Some(Attribute::Name(self.name.as_deref().unwrap_or(&program))),
            self.timeout.map(Attribute::Timeout),
            self.keep_going.then_some(Attribute::KeepGoing),
        ];
        local.into_iter().flatten().for_each(|it| attributes.add(Owner::Job, Scope::Local, it));
        let sent = [
            Some(Attribute::Restarts(self.restarts)),
            self.tag.then_some(Attribute::WholeLines),
            (std::io::stdout().is_terminal() && !self.detach).then_some(Attribute::Terminal),
        ];
        sent.into_iter().flatten().for_each(|it| attributes.add(Owner::Job, Scope::Sent, it));
        if self.stdin != Rank::INVALID && !self.detach {
            attributes.add(Owner::Rank(self.stdin), Scope::Sent, Attribute::Input);
        }
    }
}
