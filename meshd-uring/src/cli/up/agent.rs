//! The part of `mesh up` that runs on each host. It reads an [`Order`], and prints the answer.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use mesh_core::MemberSet;
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

use super::shell::MARK;
use crate::cli::daemon::{own_state_dir, usual_state_dir};
use crate::control::{Daemon, Status};
use crate::hosts::{self, Host};
use crate::worker::glance::Glance;
use crate::{Key, process, run_dir};

/// In the daemon's directory.
const RECORD: &str = "up.json";
const START: Duration = Duration::from_secs(60);
const VIEW: Duration = Duration::from_secs(15);
const HANDOVER: Duration = Duration::from_secs(240);

/// What must be the same on all.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Plan {
    pub hostfile: String,
    pub key: [u8; 32],
    pub flags: Vec<String>,
    pub dir: Option<OsString>,
    pub state_dir: Option<OsString>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    pub plan: Plan,
    pub id: usize,
    pub step: Step,
    /// Slurm ends a step's processes with its first, so that lives as long as the daemon.
    pub stays: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Step {
    /// Answered with a [`Finding`].
    Inspect,
    Start {
        build: String,
    },
    Stop,
    /// With the members that are no longer in the hostfile.
    StopFleet,
    /// Answered with the status once those members are up, or have had their time. The programs of
    /// those groups must then run here.
    Settle {
        members: u64,
        programs: Vec<String>,
    },
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Finding {
    pub is_running: bool,
    /// It was started by this very plan.
    pub has_plan: bool,
    pub build: String,
    /// What a restart would end, beside the programs.
    pub work: Vec<String>,
    pub programs: Vec<Program>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Program {
    pub name: String,
    pub group: String,
}

/// Of the daemon that was last started in a directory.
#[derive(Default, Serialize, Deserialize)]
struct Record {
    address: String,
    pid: u32,
    plan: String,
    build: String,
}

struct Agent {
    order: Order,
    host: Host,
    daemon: Daemon,
    /// Among those that share the usual directory, all but the first have one below it.
    suffix: PathBuf,
    child: Option<Child>,
}

pub(in crate::cli) fn main() -> Result<()> {
    let order: Order =
        serde_json::from_reader(io::stdin().lock()).context("only `mesh up` starts this")?;
    let (stays, mut child) = (order.stays, None);
    let answer =
        Agent::new(order).and_then(|mut agent| agent.obey().inspect(|_| child = agent.child));
    writeln!(
        io::stdout(),
        "\n{MARK}{}",
        serde_json::to_string(&answer.map_err(|error| format!("{error:#}")))?
    )?;
    Ok(child.iter_mut().filter(|_| stays).try_for_each(|daemon| daemon.wait().map(drop))?)
}

fn record(dir: &Path) -> Record {
    fs::read(dir.join(RECORD))
        .ok()
        .and_then(|json| serde_json::from_slice(&json).ok())
        .unwrap_or_default()
}

/// Gives up, with `None`, after `patience`.
fn poll<T>(patience: Duration, mut look: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
    let start = Instant::now();
    loop {
        match look()? {
            None if start.elapsed() < patience => std::thread::sleep(Duration::from_millis(10)),
            found => return Ok(found),
        }
    }
}

impl Agent {
    fn new(order: Order) -> Result<Self> {
        let hosts = hosts::parse_file(&order.plan.hostfile)?;
        let host = hosts.get(order.id).context("the member is not in the roster")?.clone();
        let top = order.plan.dir.clone().map_or_else(run_dir::usual_path, PathBuf::from);
        run_dir::open_own(&top)?;
        let lock = File::create(top.join("up.lock"))?;
        lock.lock()?;
        let (first, own) = (record(&top), host.to_string());
        let below = PathBuf::from(format!("member-at-{own}"));
        let is_taken =
            first.address != own && hosts.iter().any(|other| other.to_string() == first.address);
        let suffix =
            if is_taken || run_dir::is_locked(&top.join(&below)) { below } else { PathBuf::new() };
        if suffix.as_os_str().is_empty() && first.address != own {
            fs::write(top.join(RECORD), serde_json::to_vec(&Record { address: own, ..first })?)?;
        }
        Ok(Self {
            order,
            host,
            daemon: Daemon { dir: top.join(&suffix).components().collect() },
            suffix,
            child: None,
        })
    }

    fn fingerprint(&self) -> Result<String> {
        let plan = serde_json::to_vec(&(&self.order.plan, self.order.id))?;
        Ok(hex::encode(ring::digest::digest(&ring::digest::SHA256, &plan)))
    }

    fn obey(&mut self) -> Result<serde_json::Value> {
        Ok(match &self.order.step {
            Step::Inspect => serde_json::to_value(self.inspect()?)?,
            Step::Start { build } => self.start(build.clone())?.into(),
            Step::Stop => self
                .stop(|status| {
                    Ok(kill_process(
                        Pid::from_raw(status.pid.cast_signed()).context("it has no pid")?,
                        Signal::TERM,
                    )?)
                })?
                .into(),
            Step::StopFleet => self.stop(|_| self.daemon.down())?.into(),
            Step::Settle { members, programs } => {
                serde_json::to_value(self.settle(MemberSet::from_bits(*members), programs)?)?
            }
        })
    }

    fn inspect(&self) -> Result<Finding> {
        if !self.daemon.is_alive() {
            return Ok(Finding::default());
        }
        let (status, Record { pid, plan, build, .. }) =
            (self.daemon.status()?, record(&self.daemon.dir));
        let glance = Glance::take(&self.daemon)?;
        let counts = [(glance.ranks, "ranks"), (glance.tasks, "tasks, which run again")];
        let work = glance.jobs.iter().map(|job| format!("job {}", job.name));
        let work = work.chain(
            counts.iter().filter(|it| it.0 > 0).map(|(count, what)| format!("{count} {what}")),
        );
        let is_attached =
            |group: &&String| glance.programs.iter().all(|program| program.group != **group);
        let groups = status.groups.iter().map(|group| &group.name).filter(is_attached);
        let programs = glance.programs.iter().filter(|it| it.takes_part);
        Ok(Finding {
            is_running: true,
            has_plan: pid == status.pid && plan == self.fingerprint()?,
            build,
            work: work.chain(groups.map(|name| format!("a participant of {name}"))).collect(),
            programs: programs
                .map(|it| Program { name: it.name.clone(), group: it.group.clone() })
                .collect(),
        })
    }

    /// Another member's goodbye may have stopped it already.
    fn stop(&self, ask: impl Fn(Status) -> Result<()>) -> Result<()> {
        let asked = self.daemon.status().and_then(ask);
        let ended = poll(VIEW, || Ok((!self.daemon.is_alive()).then_some(())))?;
        ended.map_or_else(
            || asked.and_then(|()| bail!("its daemon does not stop; see whether it is paused")),
            Ok,
        )
    }

    fn start(&mut self, build: String) -> Result<()> {
        let Order { plan, id, .. } = &self.order;
        let own =
            plan.state_dir.as_ref().map(|place| Path::new(place).join(format!("member-{id}")));
        let state = own.unwrap_or_else(|| own_state_dir(&self.host).join(&self.suffix));
        let [key, hostfile, log] =
            ["fleet.key", "hosts", "daemon.log"].map(|name| state.join(name));
        run_dir::make_private(&state)?;
        let _ = fs::remove_file(&key);
        Key::from(plan.key).write(&key)?;
        // So that `mesh up` works from here too. One that is there stays.
        let _ = Key::from(plan.key).write(usual_state_dir().join("key"));
        fs::write(&hostfile, &plan.hostfile)?;
        let _ = fs::rename(&log, log.with_extension("log.old"));
        let link = std::env::current_exe()?.with_file_name("mesh");
        let _ = fs::remove_file(&link);
        let _ = std::os::unix::fs::symlink(&build, &link);

        let mut daemon = process::command(process::DAEMON);
        daemon.args(&plan.flags).arg(format!("--id={id}"));
        for (flag, path) in [
            ("--hostfile", &hostfile),
            ("--key", &key),
            ("--dir", &self.daemon.dir),
            ("--state-dir", &state),
        ] {
            daemon.arg(flag).arg(path);
        }
        daemon
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(File::create(&log)?)
            .current_dir("/");
        let mut child = daemon.process_group(0).spawn().context("cannot start the daemon")?;
        let answers = poll(START, || {
            if let Some(exit) = child.try_wait()? {
                let last =
                    fs::read_to_string(&log)?.lines().last().map_or(exit.to_string(), String::from);
                bail!("its daemon did not start: {}", last.trim_start_matches("meshd-uring: "));
            }
            Ok(self.daemon.status().ok().filter(|status| status.pid == child.id()))
        })?;
        ensure!(answers.is_some(), "its daemon does not answer; see {log:?} there");
        let record = Record {
            address: self.host.to_string(),
            pid: child.id(),
            plan: self.fingerprint()?,
            build,
        };
        self.child = Some(child);
        Ok(fs::write(self.daemon.dir.join(RECORD), serde_json::to_vec(&record)?)?)
    }

    fn settle(&self, members: MemberSet, programs: &[String]) -> Result<Status> {
        poll(VIEW, || {
            let status = self.daemon.status()?;
            let is_up = |id: mesh_core::MemberId| status.members[id.index()].state == "up";
            Ok((status.quorum && members.iter().all(is_up)).then_some(()))
        })?;
        let mut late = None;
        poll(HANDOVER, || {
            let glance = Glance::take(&self.daemon)?;
            late = programs.iter().find(|group| {
                !glance
                    .programs
                    .iter()
                    .any(|it| it.group == **group && (it.takes_part || it.is_done))
            });
            Ok(late.is_none().then_some(()))
        })?;
        late.map_or_else(
            || self.daemon.status(),
            |group| bail!("program {group} has not come back; see `mesh program list`"),
        )
    }
}
