//! Starting the daemons of a local fleet.

use std::ffi::OsString;
use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use meshd_base::hosts::Host;
use meshd_base::remedy;
use meshd_client::control::{Daemon, Status};
use meshd_node::links;
use rustix::process::{Pid, Signal, kill_process};

use crate::cli::daemon::BackendChoice;
use crate::cli::settings::Settings;
use crate::cli::{note, shares};
use crate::process;
use crate::programs::backend::{self, Backend};
use crate::programs::probe::{Question, Survey};

const TIMEOUT: Duration = Duration::from_secs(30);

/// How a new fleet's daemons are to start.
pub(super) struct Layout {
    /// By member, without the key and the directory.
    pub arguments: Vec<Vec<OsString>>,
    /// Bound and not listening, these keep the ports for the daemons.
    _reserved: Vec<OwnedFd>,
}

impl Layout {
    pub(super) fn new(daemons: &[Daemon], settings: &Settings) -> Result<Self> {
        let loopback = Host { name: "127.0.0.1".into(), ..Host::default() };
        let reserved = daemons.iter().map(|_| links::bind(&loopback, 0));
        let reserved =
            reserved.collect::<Result<Vec<_>, _>>().context("cannot listen on 127.0.0.1")?;
        let address =
            |socket| Ok(SocketAddr::try_from(rustix::net::getsockname(socket)?)?.to_string());
        let roster = reserved.iter().map(address).collect::<Result<Vec<_>>>()?.join(",");
        let must_be_free = matches!(settings.backend, BackendChoice::Auto);
        let survey = Survey::take(Question { only: None, must_be_free }, Duration::ZERO)?;
        let gpus: Vec<_> =
            survey.gpus().unwrap_or_default().iter().map(|gpu| gpu.ordinal).collect();
        let (backend, cores) = (settings.backend.into(), backend::probe(Backend::Cpu, 0)?.sms);
        let usable = survey.usable(backend)?;
        if backend == Some(Backend::Cuda) && daemons.len() > usable.len() {
            note(
                "mesh: members that share a GPU take turns on it, so a round lasts milliseconds; leave out --backend to put the rest on the CPU",
            );
        }
        let shares = shares::divide(backend, &usable, &cores, daemons.len());

        let mut arguments = Vec::new();
        for (id, (daemon, share)) in daemons.iter().zip(shares).enumerate() {
            let backend =
                if share.gpu.is_some() { BackendChoice::Cuda } else { BackendChoice::Cpu };
            // They cannot all have its port.
            let metrics = settings.metrics.clone().filter(|_| id == 0);
            let own_gpus = if gpus.is_empty() {
                "none".into()
            } else {
                shares::run_of(&gpus, id, daemons.len())
            };
            let own = [
                "--members",
                &roster,
                "--id",
                &id.to_string(),
                "--sms",
                &share.sms,
                "--gpus",
                &own_gpus,
            ];
            let mut words: Vec<OsString> = own.map(OsString::from).into();
            words.extend(share.gpu.map(|gpu| format!("--device={gpu}").into()));
            words.extend(
                Settings { backend, metrics, ..settings.clone() }
                    .flags()
                    .into_iter()
                    .map(OsString::from),
            );
            let state_dir = match &settings.state_dir {
                Some(place) => place.join(format!("member-{id}")),
                None => daemon.dir.join("state"),
            };
            words.extend(["--state-dir".into(), state_dir.into()]);
            arguments.push(words);
        }
        Ok(Self { arguments, _reserved: reserved })
    }
}

/// The daemons that we started, each with its id and its log. They end when this is dropped.
pub(super) struct Members(Vec<(usize, Child, Log)>);

impl Members {
    /// Starts those that do not run, and returns once all are in one view. `prepare` gives a daemon
    /// its key, and returns its log.
    pub(super) fn start(
        daemons: &[Daemon],
        arguments: &[Vec<OsString>],
        prepare: impl Fn(&Daemon, &mut Command) -> Result<File>,
    ) -> Result<Self> {
        let mut members = Self(Vec::new());
        for (id, daemon) in daemons.iter().enumerate().filter(|(_, daemon)| !daemon.stays_alive()) {
            let mut command = process::command(process::DAEMON);
            command.args(&arguments[id]).arg("--dir").arg(&daemon.dir);
            let log = prepare(daemon, &mut command)?;
            // In a group of its own, a daemon gets no signal from our terminal.
            command.stdout(Stdio::null()).stderr(log.try_clone()?).process_group(0);
            let log = Log { start: log.metadata()?.len(), file: log };
            members.0.push((
                id,
                command.spawn().context("cannot start a daemon; raise `ulimit -u`")?,
                log,
            ));
        }
        members.await_view(daemons)?;
        members.spread(daemons.len())?;
        Ok(members)
    }

    /// Keeps each daemon's loop on cores of its own, if there are enough. Beside programs that keep every
    /// core busy, the kernel may leave two loops on one, and a round then takes over twice as long. It comes
    /// after their start, so that ranks and helpers still get all cores.
    fn spread(&self, count: usize) -> Result<()> {
        let cores = backend::probe(Backend::Cpu, 0)?.sms;
        for (id, child, _) in self.0.iter().filter(|_| count <= cores.len()) {
            let thread = nix::unistd::Pid::from_raw(child.id().cast_signed());
            let _ = process::pin_thread(thread, shares::run(&cores, *id, count));
        }
        Ok(())
    }

    pub(super) fn leave_running(mut self) {
        self.0.clear();
    }

    /// Returns once all have ended, and so have written their logs.
    pub(super) fn stop(&mut self) {
        for (_, child, _) in &mut self.0 {
            if let Ok(None) = child.try_wait() {
                for signal in [Signal::TERM, Signal::CONT] {
                    let _ = kill_process(Pid::from_child(child), signal);
                }
            }
        }
        for (_, child, _) in &mut self.0 {
            let _ = child.wait();
        }
    }

    /// A command sees only that its connection has closed.
    pub(super) fn limit_met(&self) -> Option<String> {
        self.0.iter().find_map(|(id, _, log)| Some(format!("on member {id}, {}", log.limit_met()?)))
    }

    fn await_view(&mut self, daemons: &[Daemon]) -> Result<()> {
        let start = Instant::now();
        let sees_all = |status: Status| status.quorum && status.runners().len() == daemons.len();
        while !daemons.iter().all(|daemon| daemon.status().is_ok_and(sees_all)) {
            for (id, child, log) in &mut self.0 {
                if let Some(exit) = child.try_wait()? {
                    let text = log.end();
                    let silence = || {
                        format!(
                            "it ended with {exit} and left no log; see `ulimit -f`, and the room in its directory"
                        )
                    };
                    let last = text.lines().last().map_or_else(silence, String::from);
                    bail!(
                        "member {id} did not start: {}",
                        last.trim_start_matches("meshd-uring: ")
                    );
                }
            }
            // One that ends of it says so above.
            if let Some(limit) = self.limit_met().filter(|_| start.elapsed().as_secs() >= 1) {
                bail!(limit);
            }
            if start.elapsed() >= TIMEOUT {
                let problem = |daemon: &Daemon| {
                    daemon
                        .status()
                        .map_or_else(|error| Some(format!("{error:#}")), |mut it| it.problems.pop())
                };
                let cause = daemons.iter().find_map(problem);
                bail!(
                    "the members did not link in {TIMEOUT:?}: {}",
                    cause.unwrap_or("see that loopback is up and unfiltered".into())
                );
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }
}

struct Log {
    file: File,
    /// What comes before is an earlier daemon's.
    start: u64,
}

impl Log {
    fn end(&self) -> String {
        let mut bytes = [0; 4096];
        let len = self.file.metadata().map_or(0, |it| it.len());
        let start = self.start.max(len.saturating_sub(bytes.len() as u64));
        let read = self.file.read_at(&mut bytes, start);
        String::from_utf8_lossy(&bytes[..read.unwrap_or(0)]).into()
    }

    fn limit_met(&self) -> Option<String> {
        let text = self.end();
        let line = text.lines().find(|line| remedy::tells_of_a_limit(line))?;
        Some(
            line.split_once(" WARN ")
                .or(line.split_once("mesh: "))
                .map_or(line, |(_, rest)| rest)
                .into(),
        )
    }
}

impl Drop for Members {
    fn drop(&mut self) {
        self.stop();
    }
}
