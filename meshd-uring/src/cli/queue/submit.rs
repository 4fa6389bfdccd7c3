//! `mesh queue submit`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mesh_core::job::{Attribute, Owner, Scope, Unsound};
use mesh_core::limits::MAX_RANKS;
use mesh_core::{Capabilities, MemberId, MemberSet};
use meshd_base::hosts;
use meshd_client::control::{Daemons, frame};

use super::tasks::{self, Array};
use super::{BatchId, Visit, app_name, home, syncing, wait};
use crate::cli::exec_flags::{self, ExecFlags};
use crate::cli::fleet::Target;
use crate::cli::{note, print, run, unused, warn, wrong_call};
use crate::exec::AttributeList;
use crate::files::kept::Kept;
use crate::files::listing::Selection;
use crate::queue::recipe::{
    DEFAULT_APP, MAX_TASK_LINE, MAX_TASKS, Recipe, Run, Tasks, around_escapes,
};
use crate::queue::requests::{BatchListing, Submit};

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    /// Its app. If that has a command, COMMAND goes after it. With neither, workers take the tasks
    #[arg(long, value_name = "NAME", value_parser = app_name)]
    app: Option<String>,
    /// A task for each index, which stands for {}
    #[arg(long, value_name = "1-1000", group = "tasks", value_parser = tasks::array)]
    array: Option<Array>,
    /// A task for each line, which stands for {}. - is standard input
    #[arg(long, value_name = "FILE", group = "tasks")]
    each_line: Option<PathBuf>,
    /// A task for each combination of values, which stand for {NAME}
    #[arg(long, value_name = "NAME=A,B,C", group = "tasks", num_args = 1.., value_parser = tasks::axis)]
    grid: Vec<(String, Vec<String>)>,
    /// Run each task as a job of this many ranks
    #[arg(short = 'n', long = "np", value_name = "RANKS", value_parser = run::rank_count)]
    ranks: Option<u32>,
    /// What the other commands may call the batch
    #[arg(long, value_parser = name)]
    name: Option<String>,
    /// Higher goes first
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
    priority: i32,
    /// A task that has run this long is killed, and runs again elsewhere
    #[arg(long, value_name = "TIME", value_parser = deadline)]
    deadline: Option<Duration>,
    /// How long a task is expected to take. Long ones lean to fast members [default: the mean so far]
    #[arg(long, value_name = "TIME", value_parser = exec_flags::time)]
    estimate: Option<Duration>,
    /// How often a failed task runs again [default: 0, and 2 past the deadline]
    #[arg(long, value_name = "N")]
    retries: Option<u32>,
    /// Use only members with a good recent record, while there are any
    #[arg(long)]
    reliable: bool,
    /// Use only these members
    #[arg(long, value_name = "HOSTS")]
    on: Option<String>,
    #[command(flatten)]
    exec: ExecFlags,
    /// Then wait for the batch, showing its progress
    #[arg(long)]
    wait: bool,
    /// The program and its arguments
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn name(text: &str) -> Result<String> {
    ensure!((1..=200).contains(&text.len()), "choose 1 to 200 bytes");
    ensure!(text.parse::<BatchId>().is_err(), "it looks like an id; choose another");
    Ok(text.into())
}

fn deadline(text: &str) -> Result<Duration> {
    Some(exec_flags::time(text)?).filter(|time| !time.is_zero()).context("choose more than 0")
}

pub(super) fn main(target: &Target, arguments: &Arguments) -> Result<()> {
    let mut recipe = arguments.recipe(target).map_err(wrong_call)?;
    let mut attributes = AttributeList::default();
    let sync = arguments.exec.describe(&mut attributes)?;
    for word in &arguments.command {
        attributes.add(Owner::Job, Scope::Sent, Attribute::Argument(word.as_bytes()));
    }
    let lines = arguments
        .each_line
        .as_deref()
        .map(|path| open(path).map(|file| (path, file)))
        .transpose()?;

    let fleet = target.reach()?;
    let (daemons, member) = (&fleet.daemons, home(&fleet.daemons)?);
    recipe.on = arguments
        .on
        .as_deref()
        .map(|list| members(daemons, list).map_err(wrong_call))
        .transpose()?;
    check_escapes(daemons, &arguments.command)?;
    recipe.after = arguments.exec.prerequisites(daemons)?;
    if recipe.name.is_some() || recipe.ranks.is_some() {
        ensure!(
            daemons.status()?.members[member.index()].has(Capabilities::ADOPTION),
            "this member's daemon is too old for -n and --name; upgrade it"
        );
    }
    let is_many = arguments.array.is_some() || !matches!(recipe.tasks, Tasks::Array(_));
    let (tasks, flags) = (is_many.then_some(&recipe.tasks), arguments.exec.verbatim());
    let warnings = unused::of_batch(tasks, &arguments.command, &flags, arguments.app.is_some());
    recipe.kept = arguments.exec.kept()?;
    if !recipe.kept.is_empty() && (sync.is_none() || attributes.directory().is_absolute()) {
        return Err(wrong_call(
            "--keep needs a directory for each task, so give --sync and run in its copy",
        ));
    }
    if let Some(selection) = sync {
        syncing::take(
            &fleet,
            Selection { own: fleet.own_directories()?, ..selection },
            &mut recipe,
        )?;
    }
    let synced = recipe.synced.clone();
    let submitted = submit(daemons, member, recipe, &attributes, lines);
    let batch = submitted
        .inspect_err(|error| syncing::release_unless_in_doubt(daemons, synced.as_ref(), error))?;
    warn(warnings.into_iter().chain(arguments.exec.unused_gpu_choice(daemons)));
    print(&batch.id)?;
    if arguments.wait {
        return wait::main(daemons, batch.id.parse()?);
    }
    batch.why.iter().for_each(|why| note(&format!("mesh: the batch waits: {why}")));
    Ok(())
}

fn submit(
    daemons: &Daemons,
    member: MemberId,
    recipe: Recipe,
    attributes: &AttributeList,
    lines: Option<(&Path, Box<dyn Read>)>,
) -> Result<BatchListing> {
    let mut visit = Visit::making(daemons, member, &Submit(recipe.into()))?;
    let mut is_heard = true;
    let mut send = |block: &[u8]| {
        is_heard = frame::write_block(visit.stream.get_ref(), block).is_ok();
        is_heard.then_some(()).context("the queue has hung up")
    };
    let sent = send(&attributes.0).and_then(|()| {
        let Some((path, file)) = lines else { return Ok(()) };
        let count =
            tasks::read_lines(file, &mut send).with_context(|| format!("cannot read {path:?}"))?;
        ensure!(count > 0, "{path:?} has no line; put a task on each");
        send(&[])
    });
    // A server that has hung up has said why.
    sent.or_else(|error| if is_heard { Err(error) } else { Ok(()) })?;
    visit.reply()
}

fn open(path: &Path) -> Result<Box<dyn Read>> {
    if path == "-" {
        return Ok(Box::new(io::stdin()));
    }
    Ok(Box::new(File::open(path).with_context(|| format!("cannot read {path:?}"))?))
}

fn check_escapes(daemons: &Daemons, command: &[OsString]) -> Result<()> {
    if command.iter().any(|word| around_escapes(word.as_bytes()).count() > 1) {
        let status = daemons.status()?;
        for member in status.members.iter().filter(|it| status.present().contains(it.member())) {
            ensure!(
                member.has(Capabilities::BRACE_ESCAPE),
                "{} does not know {{{{}}}}; upgrade it",
                member.label()
            );
        }
    }
    Ok(())
}

fn members(daemons: &Daemons, list: &str) -> Result<u64> {
    let (status, mut members) = (daemons.status()?, MemberSet::EMPTY);
    for host in hosts::parse_list(list)? {
        status.named(&host)?.iter().for_each(|it| members.insert(it.member()));
    }
    Ok(members.bits())
}

impl Arguments {
    fn recipe(&self, target: &Target) -> Result<Recipe> {
        ensure!(
            self.app.is_some() || !self.command.is_empty(),
            "give a command after --, or an --app"
        );
        ensure!(
            self.wait || target.local.is_none(),
            "--local ends its fleet with the command; give --wait, or use `mesh up --local N`"
        );
        for (index, (name, _)) in self.grid.iter().enumerate() {
            ensure!(
                self.grid[..index].iter().all(|(other, _)| other != name),
                "--grid names {name} twice; give all its values once"
            );
        }
        let size = self
            .grid
            .iter()
            .flat_map(|(name, values)| values.iter().chain([name]))
            .map(String::len)
            .sum::<usize>();
        ensure!(
            size <= MAX_TASK_LINE / 2,
            "--grid is over {} bytes; use --each-line",
            MAX_TASK_LINE / 2
        );
        let tasks = match (&self.array, &self.each_line) {
            (Some(Array(runs)), _) => Tasks::Array(runs.clone()),
            (_, Some(_)) => Tasks::Lines,
            _ if self.grid.is_empty() => Tasks::Array(vec![Run { first: 1, step: 1, count: 1 }]),
            _ => Tasks::Grid(self.grid.clone()),
        };
        ensure!(
            tasks.count() <= MAX_TASKS.into(),
            "a batch has at most {MAX_TASKS} tasks (MAX_TASKS); submit several"
        );
        ensure!(self.ranks.is_none_or(|it| it as usize <= MAX_RANKS), Unsound::Ranks);
        let (gpus, gpu_memory) = self.exec.gpus()?;
        Ok(Recipe {
            tasks,
            app: self.app.clone().unwrap_or(DEFAULT_APP.into()),
            priority: self.priority,
            deadline: self.deadline,
            estimate: self.estimate,
            retries: self.retries,
            is_reliable: self.reliable,
            on: None,
            on_hosts: Vec::new(),
            gpus,
            gpu_memory,
            grace: self.exec.grace,
            snapshot: None,
            synced: None,
            kept: Kept::default(),
            stands_alone: false,
            member: None,
            number: None,
            joined_as: None,
            name: self.name.clone(),
            ranks: self.ranks,
            after: Vec::new(),
            verdict: None,
            cancelled: 0,
        })
    }
}
