//! Fleets whose members all run on this machine, over loopback.

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use mesh_core::limits::MAX_MEMBERS;
use meshd_base::hosts::Host;
use meshd_base::run_dir;
use meshd_client::control::{Daemon, Status};
use meshd_node::{Key, links};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process};

use super::daemon::usual_state_dir;
use super::daemon::{BackendChoice, IoChoice, PollChoice, QuorumChoice, dead_time, socket_address};
use super::{note, shares};
use crate::jobs::folder::Folder;
use crate::process;
use crate::programs::backend::{self, Backend};
use crate::programs::probe::{Question, Survey};

/// Of the directory that holds a private fleet's.
const PRIVATE_PREFIX: &str = "mesh-local-";
const KEY: &str = "local.key";
const LOG: &str = "local.log";
const TIMEOUT: Duration = Duration::from_secs(30);

// What `mesh up` passes on to the daemons. A doc comment would replace that command's help.
#[derive(Clone, Default, clap::Args)]
pub(super) struct Settings {
    /// How long a member may be silent before it leaves the view [default: 1s]
    #[arg(long, value_name = "TIME", value_parser = dead_time)]
    dead_time: Option<Duration>,
    /// Which sets of members may form a view
    #[arg(long, default_value = "majority")]
    pub quorum: QuorumChoice,
    /// How the members wait
    #[arg(long, default_value = "adaptive")]
    poll: PollChoice,
    /// How the members do input and output
    #[arg(long, default_value = "auto")]
    io: IoChoice,
    /// What programs run on
    #[arg(long, default_value = "auto")]
    backend: BackendChoice,
    /// Send the parts of rounds unprotected
    #[arg(long)]
    plain_rounds: bool,
    /// How many ranks and tasks each member takes [default: its GPUs, or the machine's cores]
    #[arg(long, value_name = "N")]
    slots: Option<u32>,
    /// Holds what must outlive a reboot [default: below ~/.local/state/mesh]
    #[arg(long)]
    pub state_dir: Option<PathBuf>,
    /// Where each member serves Prometheus's metrics, such as 0.0.0.0:9701
    #[arg(long, value_name = "ADDRESS:PORT", value_parser = socket_address)]
    metrics: Option<String>,
}

/// Daemons that end when this is dropped, or with this process.
pub(super) struct PrivateFleet {
    members: Option<Members>,
    dir: PathBuf,
}

impl PrivateFleet {
    pub(super) fn start(count: usize, plain_rounds: bool) -> Result<(Self, Vec<Daemon>)> {
        // The daemons make it, so there is never a directory with nobody to remove it.
        let dir =
            format!("/dev/shm/{PRIVATE_PREFIX}{}", hex::encode(meshd_base::random::bytes::<8>()));
        let mut fleet = Self { members: None, dir: dir.into() };
        let daemons: Vec<_> = (0..count).map(|id| member(&fleet.dir, id)).collect();
        let (key, settings) = (Key::generate(), Settings { plain_rounds, ..Settings::default() });
        let members = Members::start(&daemons, &settings, |_, command| {
            // The key never touches a file.
            let (reader, writer) = std::io::pipe()?;
            key.write_to(writer)?;
            command
                .args(["--private", &std::process::id().to_string(), "--key", "/dev/stdin"])
                .stdin(reader);
            Ok(memfd_create("mesh-log", MemfdFlags::CLOEXEC)?.into())
        })?;
        fleet.members = Some(members);
        Ok((fleet, daemons))
    }
}

impl Drop for PrivateFleet {
    fn drop(&mut self) {
        self.members = None;
        let _ = fs::remove_dir_all(&self.dir);
    }
}

fn member(dir: &Path, id: usize) -> Daemon {
    Daemon { dir: dir.join(format!("member-{id}")) }
}

/// The daemon in `dir`, and then those that `up` started beside it.
pub(super) fn lasting(dir: &Path) -> Vec<Daemon> {
    let others = (1..MAX_MEMBERS).map(|id| member(dir, id));
    let others = others.take_while(|daemon| daemon.dir.join(LOG).exists());
    [Daemon { dir: dir.into() }].into_iter().chain(others).collect()
}

pub(super) fn up(dir: &Path, count: usize, settings: &Settings) -> Result<Status> {
    let dir = &std::path::absolute(dir)?;
    ensure!(
        !lasting(dir).iter().any(Daemon::is_alive),
        "a fleet is running in {dir:?}; stop it with `mesh down`, or use another --dir"
    );
    run_dir::open_own(dir)?;
    tidy(dir);
    let daemons: Vec<_> = [Daemon { dir: dir.into() }]
        .into_iter()
        .chain((1..count).map(|id| member(dir, id)))
        .collect();
    let usual = (*dir == run_dir::usual_path()).then(|| usual_state_dir().join("local"));
    let state_dir = settings.state_dir.as_deref().map(std::path::absolute).transpose()?.or(usual);
    let settings = &Settings { state_dir, ..settings.clone() };
    let started = Members::start(&daemons, settings, |daemon, command| {
        run_dir::open_own(&daemon.dir)?;
        command.arg("--key").arg(dir.join(KEY)).stdin(Stdio::null()).current_dir("/");
        let log = File::create_new(daemon.dir.join(LOG))?;
        // After the log, which marks the files here as ours.
        if daemon.dir == *dir {
            Key::generate().write(dir.join(KEY))?;
        }
        Ok(log)
    });
    started.inspect_err(|_| tidy(dir))?.0.clear();
    daemons[0].status()
}

pub(super) fn down(dir: &Path) -> Result<()> {
    let daemons = lasting(dir);
    let status = daemons[0].status();
    // One would tell the rest, but only a daemon that is asked says when it has ended.
    let stopped: Vec<_> = daemons.iter().map(Daemon::down).collect();
    let ours = [KEY, LOG].iter().all(|name| dir.join(name).exists());
    if ours {
        for daemon in &daemons {
            run_dir::RunDir::claim(&daemon.dir).ok().with_context(|| {
                format!("the daemon in {:?} does not stop; see whether it is paused", daemon.dir)
            })?;
        }
        tidy(dir);
    } else if let Ok(status) = status {
        for member in status.members.iter().filter(|it| !status.is_present(it)) {
            note(&format!(
                "mesh: there is no link to {}; if it runs, stop it there",
                member.label()
            ));
        }
    }
    stopped.into_iter().find(Result::is_err).filter(|_| !ours).unwrap_or(Ok(()))
}

/// Removes what `up` and its daemons made, and nothing else. No daemon may be running.
fn tidy(dir: &Path) {
    if dir.join(LOG).exists() {
        let _ = fs::remove_file(dir.join(KEY));
    }
    for daemon in lasting(dir) {
        if fs::remove_file(daemon.dir.join(LOG)).is_ok() {
            for name in [run_dir::STATUS, run_dir::CONTROL, run_dir::QUEUE_AGENTS] {
                let _ = fs::remove_file(daemon.dir.join(name));
            }
            Folder::remove_all_in(&daemon.dir);
        }
        if daemon.dir != dir {
            let _ = fs::remove_dir(&daemon.dir);
        }
    }
}

/// Each daemon, with its log.
struct Members(Vec<(Child, File)>);

impl Members {
    /// Returns once all are in one view. `prepare` gives a daemon its key, and returns its log.
    fn start(
        daemons: &[Daemon],
        settings: &Settings,
        prepare: impl Fn(&Daemon, &mut Command) -> Result<File>,
    ) -> Result<Self> {
        // Bound and not listening, these keep the ports for the daemons.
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

        let mut members = Self(Vec::new());
        for (id, (daemon, share)) in daemons.iter().zip(shares).enumerate() {
            let mut command = process::command(process::DAEMON);
            command
                .args(["--members", &roster, "--id", &id.to_string()])
                .arg("--dir")
                .arg(&daemon.dir);
            command
                .args(["--sms", &share.sms])
                .args(share.gpu.map(|gpu| format!("--device={gpu}")));
            let backend =
                if share.gpu.is_some() { BackendChoice::Cuda } else { BackendChoice::Cpu };
            // They cannot all have its port.
            let metrics = settings.metrics.clone().filter(|_| id == 0);
            let own_gpus = if gpus.is_empty() {
                "none".into()
            } else {
                shares::run_of(&gpus, id, daemons.len())
            };
            command
                .args(["--gpus", &own_gpus])
                .args(Settings { backend, metrics, ..settings.clone() }.flags());
            command.arg("--state-dir").arg(match &settings.state_dir {
                Some(place) => place.join(format!("member-{id}")),
                None => daemon.dir.join("state"),
            });
            let log = prepare(daemon, &mut command)?;
            // In a group of its own, a daemon gets no signal from our terminal.
            command.stdout(Stdio::null()).stderr(log.try_clone()?).process_group(0);
            members.0.push((command.spawn().context("cannot start a daemon")?, log));
        }
        members.await_view(daemons)?;
        Ok(members)
    }

    fn await_view(&mut self, daemons: &[Daemon]) -> Result<()> {
        let start = Instant::now();
        let sees_all = |status: Status| status.quorum && status.runners().len() == daemons.len();
        while !daemons.iter().all(|daemon| daemon.status().is_ok_and(sees_all)) {
            for (id, (child, log)) in self.0.iter_mut().enumerate() {
                if let Some(exit) = child.try_wait()? {
                    let mut text = String::new();
                    log.rewind().and_then(|()| log.read_to_string(&mut text))?;
                    let last = text.lines().last().map_or(exit.to_string(), String::from);
                    bail!(
                        "member {id} did not start: {}",
                        last.trim_start_matches("meshd-uring: ")
                    );
                }
            }
            ensure!(
                start.elapsed() < TIMEOUT,
                "the members did not link in {TIMEOUT:?}; check that loopback is up and unfiltered"
            );
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }
}

impl Drop for Members {
    fn drop(&mut self) {
        self.0.retain_mut(|(child, _)| matches!(child.try_wait(), Ok(None)));
        for (child, _) in &self.0 {
            for signal in [Signal::TERM, Signal::CONT] {
                let _ = kill_process(Pid::from_child(child), signal);
            }
        }
        for (child, _) in &mut self.0 {
            let _ = child.wait();
        }
    }
}

impl Settings {
    pub(super) fn flags(&self) -> Vec<String> {
        // The defaults are left out, so that what `mesh up` shows of them is what the user typed.
        fn choice<T: ValueEnum + Default>(flag: &str, value: T) -> Option<String> {
            let value = value
                .to_possible_value()
                .filter(|it| Some(it) != T::default().to_possible_value().as_ref());
            Some(format!("--{flag}={}", value?.get_name()))
        }
        let choices = [
            choice("quorum", self.quorum),
            choice("poll", self.poll),
            choice("io", self.io),
            choice("backend", self.backend),
        ];
        let time = self.dead_time.map(|time| humantime::format_duration(time).to_string());
        let dead_time = time.map(|time| format!("--dead-time={}", time.replace(' ', "")));
        let plain = self.plain_rounds.then(|| "--plain-rounds".into());
        let metrics = self.metrics.as_ref().map(|address| format!("--metrics={address}"));
        let slots = self.slots.map(|slots| format!("--slots={slots}"));
        choices.into_iter().chain([dead_time, plain, slots, metrics]).flatten().collect()
    }
}

/// The last of a private fleet's daemons to end removes its directory, in case the parent was killed.
pub(super) fn remove_private(dir: &Path) {
    let is_private = |top: &PathBuf| {
        top.file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(PRIVATE_PREFIX.as_bytes()))
    };
    if let Some(top) = dir.parent().map(PathBuf::from).filter(is_private) {
        let members = fs::read_dir(&top).into_iter().flatten().flatten();
        if !members.into_iter().any(|member| run_dir::is_locked(&member.path())) {
            let _ = fs::remove_dir_all(top);
        }
    }
}
