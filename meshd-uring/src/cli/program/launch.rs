//! `mesh program run` and `start`: from their arguments to a program on the members.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mesh_core::MemberSet;
use meshd_base::hosts;
use meshd_client::control::{Status, Timing};
use meshd_client::port::Spec;

use super::Code;
use super::input::InputFlags;
use super::progress::Progress;
use crate::cli::fleet::{Fleet, Target};
use crate::cli::{group_name, note, period, wrong_call};
use crate::programs::backend::{self, MAX_PORTS, Package, Settings};
use crate::programs::compile::{Platforms, Source};
use crate::programs::coordinator::survey::Programs;
use crate::programs::coordinator::{self, Goal};
use crate::programs::input::Input;
use crate::programs::output::Output;
use crate::programs::protocol::{Brief, Options, Shape};
use crate::programs::recipe::Recipe;
use crate::programs::save::Save;
use crate::programs::{recording, table};

/// It leaves room in a group's name for what makes that unique.
const MAX_NAME: usize = 48;
const MIN_PERIOD: Duration = Duration::from_micros(1);

#[derive(clap::Args)]
pub(in crate::cli) struct Launch {
    /// beamform, heat, kmeans, nbody, a .cu file, or what `build` made of one
    #[arg(required_unless_present = "from")]
    program: Option<PathBuf>,
    #[command(flatten)]
    code: Code,
    /// Go on from what `save` wrote, with its code, settings and inputs
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
    /// Compare the members' states after every step, and on the CPU guard the program's memory
    #[arg(long)]
    check: bool,
    /// Write down all that the steps on this member see, for `replay`
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    #[command(flatten)]
    input: InputFlags,
    /// The members to run on, by host, address or id [default: all]
    #[arg(long, value_name = "LIST")]
    hosts: Option<String>,
    /// What the other commands call it [default: the file's name, less its ending]
    #[arg(long, value_parser = name)]
    name: Option<String>,
    /// SMs or cores to take on each member [default: all that are free]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    sms: Option<u32>,
    /// How long one step may take before the program counts as hung
    #[arg(long, value_name = "TIME", default_value = "1min", value_parser = step_limit)]
    step_limit: Duration,
    /// A ring of records of SIZE bytes on each member, into or out of the program
    #[arg(long = "port", value_name = "in|out:NAME:SIZE[:RECORDS]")]
    ports: Vec<Spec>,
    /// Start a round this often, rather than right after the last
    #[arg(long, value_name = "TIME", value_parser = period)]
    period: Option<Duration>,
    /// How long the others wait for a member's part
    #[arg(long, value_name = "TIME", value_parser = period)]
    deadline: Option<Duration>,
    /// What becomes of a member that misses the deadline
    #[arg(long, default_value = "skip", requires = "deadline")]
    on_late: OnLate,
    /// What becomes of the starts that a stall has made it miss
    #[arg(long, default_value = "catch-up", requires = "period")]
    on_overrun: OnOverrun,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum OnLate {
    /// Rounds go on without its part until it has caught up
    Skip,
    /// It is taken out, and then enters again
    Drop,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum OnOverrun {
    /// Those rounds run back to back, for up to a second's worth
    CatchUp,
    /// They are given up
    Skip,
}

fn name(text: &str) -> Result<String> {
    ensure!(
        (1..=MAX_NAME).contains(&text.len()) && !text.contains(char::is_control),
        "a program's name is 1 to {MAX_NAME} bytes of text (MAX_NAME): give one with --name"
    );
    Ok(text.into())
}

fn step_limit(text: &str) -> Result<Duration> {
    let limit = humantime::parse_duration(text)?;
    ensure!(limit >= Duration::from_secs(1), "give 1s or more");
    Ok(limit)
}

fn check_ports(ports: &[Spec]) -> Result<()> {
    ensure!(
        ports.len() <= MAX_PORTS,
        "a program has at most {MAX_PORTS} ports (MAX_PORTS); join some"
    );
    for (index, Spec { name, .. }) in ports.iter().enumerate() {
        ensure!(
            ports[..index].iter().all(|port| port.name != *name),
            "two ports are called {name}; rename one"
        );
    }
    Ok(())
}

fn members_named(list: &str, status: &Status) -> Result<u64> {
    let mut members = MemberSet::EMPTY;
    for host in hosts::parse_list(list)? {
        status.named(&host)?.iter().for_each(|member| members.insert(member.member()));
    }
    let idle = members - status.runners();
    ensure!(idle != members, "no member in --hosts is up and runs programs; see `mesh status`");
    if !idle.is_empty() {
        note(&format!("members {idle} are not up or run no programs, so it starts without them"));
    }
    Ok(members.bits())
}

/// As an agent can use it.
fn whole_path(path: &Path) -> Result<String> {
    ensure!(
        path.is_file() || !path.exists(),
        "{path:?} is no plain file, and a recording needs one; choose another path"
    );
    table::check_output(path)?;
    let whole = std::path::absolute(path)?;
    Ok(whole
        .to_str()
        .with_context(|| format!("{whole:?} is not UTF-8; choose another path"))?
        .into())
}

impl Launch {
    pub(super) fn start(self, target: &Target, goal: Goal) -> Result<(Fleet, Option<Output>)> {
        check_ports(&self.ports).map_err(wrong_call)?;
        let save = self.from.as_deref().map(Save::read).transpose()?;
        let source = match (&self.program, &save) {
            (Some(program), _) => Source::find(program)?,
            (None, save) => {
                Source::Built(save.as_ref().expect("clap requires one").package.clone())
            }
        };
        let name = name(&self.name.clone().unwrap_or_else(|| source.name())).map_err(wrong_call)?;
        let inherited = save.as_ref().map_or(Vec::new(), |save| save.settings.clone());
        let settings = Settings { given: self.code.settings.clone(), inherited };
        let read_input = || -> Result<_> {
            let (input, options) = self.read_input(&name, &source, save)?;
            // A user's own plan runs on the members only, where a crash can be reported.
            if let Source::Built(package) = &source
                && package.is_built_in()
            {
                backend::plan(package, input.borrowed(), &self.ports, &settings)
                    .map_err(wrong_call)?;
            }
            Ok((input, options))
        };
        // A private fleet starts meanwhile, from this thread, since its daemons end with that.
        let ((input, options), fleet) = std::thread::scope(|scope| -> Result<_> {
            let reading = meshd_base::threads::spawn_in(scope, read_input)?;
            let fleet = target.reach();
            Ok((reading.join().expect("nobody panics")?, fleet?))
        })?;
        let status = fleet.daemons.working_status()?;
        if goal == Goal::Start {
            Programs::survey(&fleet.daemons)?.check_free(&name)?;
        }
        let brief = self.brief(name, &input, options, &status)?;
        if self.check && matches!(&source, Source::Built(package) if !package.is_built_in()) {
            note(&format!(
                "{} is built already, so --check adds no guards; give its source for those",
                brief.name
            ));
        }
        let platforms = Platforms::of(&status, brief.options.debugging());
        let recipe = Recipe::new(source.package(&self.code.flags, &platforms)?, settings);
        if let Some(path) = &self.record {
            // A new file, in case an earlier program still writes to the old one.
            table::write_file(path, |file| recording::begin(&brief, &input, file))?;
        }
        let mut progress = Progress::new(&brief.name);
        let launch = coordinator::Launch { brief, recipe, input };
        let output = coordinator::run(&fleet.daemons, goal, launch, &mut progress)?;
        Ok((fleet, output))
    }

    /// With the options that say what is in it.
    fn read_input(
        &self,
        name: &str,
        source: &Source,
        save: Option<Save>,
    ) -> Result<(Input, Options)> {
        // Its one input needs no name, and is converted as a table is.
        let is_heat =
            matches!(source, Source::Built(package) if *package == Package::built_in("heat"));
        let mut given = self.input.read(is_heat.then_some("grid"))?;
        if is_heat {
            given.arrays.widen();
        }
        let Some(save) = save else {
            let options = given.options();
            return Ok((given, options));
        };
        if !self.input.is_empty() && given != save.input {
            return Err(wrong_call(
                "the save was made with other inputs, and holds them; leave --input out",
            ));
        }
        note(&format!("{name}: going on from step {}", save.steps()));
        let Save { mut input, state, field, .. } = save;
        let saved_state = Some(input.arrays.append(&state));
        let saved_field = field.map(|(layout, bytes)| (layout, input.arrays.append(&bytes)));
        let options = Options { saved_state, saved_field, ..input.options() };
        Ok((input, options))
    }

    fn brief(
        &self,
        name: String,
        input: &Input,
        options: Options,
        status: &Status,
    ) -> Result<Brief> {
        let hosts = self.hosts.as_ref().map(|list| members_named(list, status));
        let options = Options {
            hosts: hosts.transpose().map_err(wrong_call)?,
            checks: self.check,
            record: self
                .record
                .as_deref()
                .map(|path| anyhow::Ok((status.id, whole_path(path)?)))
                .transpose()?,
            ..options
        };
        let timing = Timing {
            // A checked step takes two rounds.
            period: self
                .period
                .map(|period| if self.check { MIN_PERIOD.max(period / 2) } else { period }),
            deadline: self.deadline,
            drops: self.on_late == OnLate::Drop,
            skips_overruns: self.on_overrun == OnOverrun::Skip,
        };
        let brief = Brief {
            group: group_name(&name),
            name,
            input: Shape::of(&input.table),
            sms: self.sms,
            ports: self.ports.clone(),
            timing,
            step_limit: self.step_limit,
            lasting: None,
            shows_log: true,
            options,
        };
        let old = brief.hosts(status) - brief.takers(status);
        ensure!(
            old.is_empty(),
            "members {old} run a release that lacks some of these options; upgrade them, or leave them out of --hosts"
        );
        ensure!(
            self.record.is_none() || brief.takers(status).iter().any(|it| it.index() == status.id),
            "--record is for this machine's member, which takes no part; give the command on one that does"
        );
        Ok(brief)
    }
}
