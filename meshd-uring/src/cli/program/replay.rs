//! `mesh program replay`. The steps run in a second process, so that a crash can be explained or debugged.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::signal::{SigSet, Signal};

use super::Destination;
use crate::cli::note;
use crate::programs::backend::{self, Package, ReplayPage};
use crate::programs::compile::{self, Flags, HEADERS_PLACE, Platforms, Source};
use crate::programs::output::Output;
use crate::programs::protocol::Debugging;
use crate::programs::replay::{self, Replay, Replayed};

/// Tells the second process the path of its page.
const PAGE_VARIABLE: &str = "MESH_REPLAY_PAGE";

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    /// What --record wrote
    file: PathBuf,
    /// Run it under gdb, which stops at each call of a step
    #[arg(long)]
    debug: bool,
    /// The step at which gdb first stops [default: the first]
    #[arg(long, value_name = "N", requires = "debug")]
    step: Option<u64>,
    /// Other code to take the steps, such as the source with a printf added
    #[arg(long, value_name = "FILE")]
    program: Option<PathBuf>,
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    output: Destination,
}

impl Arguments {
    pub(super) fn run(&self) -> Result<()> {
        self.output.check()?;
        let replayed = match std::env::var_os(PAGE_VARIABLE) {
            Some(page) => self.take_steps(File::options().read(true).write(true).open(page)?),
            None => self.supervise(),
        };
        replayed.with_context(|| format!("cannot replay {:?}", self.file))
    }

    fn supervise(&self) -> Result<()> {
        let (page, sources) = (ReplayPage::create()?, compile::unpack_sources()?);
        let mut command = Command::new(std::env::current_exe()?);
        if self.debug {
            command = Command::new("gdb");
            command.args([
                "-quiet",
                "-ex",
                &format!("set substitute-path {HEADERS_PLACE} {}", sources.path().display()),
            ]);
            let steps = ["mesh_init", "mesh_share", "mesh_contribute", "mesh_apply"]
                .map(|step| format!("break {step}"));
            let orders = ["set breakpoint pending on", "run"]
                .into_iter()
                .chain(steps.iter().map(String::as_str));
            command.args(orders.chain(["continue"]).flat_map(|order| ["-ex", order]));
            command.arg("--args").arg(std::env::current_exe()?);
        }
        let path = format!(
            "/proc/{}/fd/{}",
            std::fs::read_link("/proc/self")?.display(),
            page.as_raw_fd()
        );
        command.args(std::env::args_os().skip(1)).env(PAGE_VARIABLE, path);
        let mut child = command.spawn().map_err(|error| {
            anyhow!("cannot run {:?}: {error}; install it", command.get_program())
        })?;
        if self.debug {
            // Ctrl-C is for gdb.
            SigSet::from(Signal::SIGINT).thread_block()?;
        }
        let status = child.wait()?;
        drop(sources);
        match status.code() {
            Some(0) => Ok(()),
            // It has said why.
            Some(code) => std::process::exit(code),
            None => {
                bail!(replay::explain_crash(&self.file, status, page, &|package| self.code(package)))
            }
        }
    }

    fn take_steps(&self, page: File) -> Result<()> {
        let page = ReplayPage::map(page.into())?;
        crate::process::end_with_parent(rustix::process::Signal::KILL)?;
        backend::trace_crashes()?;
        let stop_at = self.debug.then(|| self.step.unwrap_or(0));
        let replay = Replay { page: &page, code: &|package| self.code(package), stop_at };
        let Replayed { steps, span, editions, lost, first_other_part, output } =
            page.traced(|| replay.run(&self.file))?;
        let span = span
            .map(|(first, end)| format!(", from step {first} to step {}", end - 1))
            .unwrap_or_default();
        let changes = match editions {
            ..=1 => String::new(),
            2 => ", through 1 change".into(),
            _ => format!(", through {} changes", editions - 1),
        };
        note(&format!("replayed {steps} steps{span}{changes}: every state is as recorded"));
        if lost > 0 {
            note(&format!("{lost} more steps had found no room in the recording"));
        }
        if let Some(step) = first_other_part {
            note(&format!(
                "mesh_contribute makes another part here than it did there, first at step {step}"
            ));
        }
        ensure!(
            output.is_some() || self.output.output.is_none(),
            "it has only one share of its field, and so no output; leave --output out"
        );
        output.map_or(Ok(()), |table| self.output.write(&Output::Table(table)))
    }

    fn code(&self, recorded: Package) -> Result<Package> {
        let source = match &self.program {
            Some(path) => Source::find(path)?,
            None => Source::Built(recorded),
        };
        let source = match source {
            Source::Built(package) if self.debug && package.is_built_in() => {
                Source::BuiltInText(package.name)
            }
            source => source,
        };
        let platforms = Platforms {
            hosts: [std::env::consts::ARCH.into()].into(),
            cuda: false,
            gpus: [].into(),
            debugging: Debugging { checks: false, records: self.debug },
        };
        let package = source.package(&self.flags, &platforms)?;
        if !self.debug {
            return Ok(package);
        }
        Ok(package.for_debugger().unwrap_or_else(|| {
            note("this build is optimised, and so hard to step through; give its source with --program");
            package
        }))
    }
}
