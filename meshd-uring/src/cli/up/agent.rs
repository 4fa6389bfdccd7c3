//! The part of `mesh up` that runs on each host. It reads an [`Order`], and prints the answer.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use mesh_core::MemberSet;
use meshd_base::hosts::{self, Host};
use meshd_base::run_dir;
use meshd_client::control::{Daemon, MemberStatus, Status, each};
use meshd_node::{Key, Roster};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

use super::losses::Losses;
use super::plan::{HOSTFILE, KEY, Plan, Record, Terms};
use super::shell::MARK;
use crate::cli::daemon::{own_state_name, rehearse, usual_state_dir};
use crate::helper::overview::Overview;
use crate::process;
use crate::supervise::CALL_TIMEOUT;

const START: Duration = Duration::from_secs(60);
const VIEW: Duration = Duration::from_secs(15);
const HANDOVER: Duration = Duration::from_secs(240);

#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    pub plan: Plan,
    pub id: usize,
    pub step: Step,
    /// Slurm ends a step's processes with its first, so that lives as long as the daemon.
    pub stays: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Step {
    /// Answered with what is [`Running`], if anything. It fails if the plan cannot work here.
    Inspect,
    /// Answered with the [`Losses`] of the members at other addresses than those.
    SurveyOthers {
        known: Vec<String>,
    },
    /// Answered with the [`Losses`] of the whole fleet, as far as its members answer.
    Survey,
    /// Answered with whether a daemon runs here.
    Find,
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

#[derive(Serialize, Deserialize)]
pub(super) struct Running {
    /// How the plan differs from the one that started it.
    pub changes: Vec<String>,
    pub build: String,
    pub losses: Losses,
}

struct Agent {
    order: Order,
    hosts: Vec<Host>,
    daemon: Daemon,
    child: Option<Child>,
}

pub(in crate::cli) fn main() -> Result<()> {
    process::withhold_inherited_descriptors();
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

/// Gives up, with `None`, after `timeout`.
fn poll<T>(timeout: Duration, mut look: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
    let start = Instant::now();
    loop {
        match look()? {
            None if start.elapsed() < timeout => std::thread::sleep(Duration::from_millis(10)),
            found => return Ok(found),
        }
    }
}

impl Agent {
    fn new(order: Order) -> Result<Self> {
        let hosts = hosts::parse_file(&order.plan.hostfile)?;
        let own = hosts.get(order.id).context("the member is not in the roster")?.to_string();
        let top = order.plan.dir.clone().map_or_else(run_dir::usual_path, PathBuf::from);
        run_dir::open_own(&top)?;
        let lock = File::create(top.join("up.lock"))?;
        lock.lock()?;
        // Of the members that share a directory, all but the first have one below it.
        let (first, below) = (Record::read(&top), top.join(format!("member-at-{own}")));
        let is_taken =
            first.address != own && hosts.iter().any(|other| other.to_string() == first.address);
        let dir = if is_taken || run_dir::is_locked(&below) { below } else { top.clone() };
        if dir == top && first.address != own {
            Record { address: own, ..first }.write(&top)?;
        }
        Ok(Self { order, hosts, daemon: Daemon { dir }, child: None })
    }

    fn terms(&self) -> Terms {
        Terms::new(&self.order.plan, &self.hosts)
    }

    fn obey(&mut self) -> Result<serde_json::Value> {
        Ok(match &self.order.step {
            Step::Inspect => serde_json::to_value(self.inspect()?)?,
            Step::SurveyOthers { known } => serde_json::to_value(self.survey_others(known)?)?,
            Step::Survey => serde_json::to_value(Losses::of_fleet(&self.daemon.clone().into()))?,
            Step::Find => self.daemon.stays_alive().into(),
            Step::Start { build } => self.start(build.clone())?.into(),
            Step::Stop => self
                .stop(|status| {
                    Ok(kill_process(
                        Pid::from_raw(status.pid.cast_signed()).context("it has no pid")?,
                        Signal::TERM,
                    )?)
                })?
                .into(),
            Step::StopFleet => {
                crate::jobs::steward::client::halt(&self.daemon);
                self.stop(|_| self.daemon.down().map(drop))?.into()
            }
            Step::Settle { members, programs } => {
                serde_json::to_value(self.settle(MemberSet::from_bits(*members), programs)?)?
            }
        })
    }

    fn inspect(&self) -> Result<Option<Running>> {
        let flags = &self.order.plan.flags;
        if !self.daemon.stays_alive() {
            return rehearse(flags, false).map(|()| None);
        }
        let (status, record) = (self.daemon.status()?, Record::read(&self.daemon.dir));
        let changes = if record.pid == status.pid {
            self.terms().changes_from(&record.terms)
        } else {
            vec!["`mesh up` did not start it".into()]
        };
        if !changes.is_empty() {
            let had_metrics = record.terms.flags.iter().any(|flag| flag.starts_with("--metrics"));
            rehearse(flags, had_metrics || record.pid != status.pid)?;
        }
        let losses =
            Losses::new(&status, &status.members[status.id], Overview::take(&self.daemon)?);
        Ok(Some(Running { changes, build: record.build, losses }))
    }

    fn survey_others(&self, known: &[String]) -> Result<Vec<Losses>> {
        let status = self.daemon.status()?;
        let is_other = |it: &&MemberStatus| it.id != status.id && !known.contains(&it.address);
        let others = status.members.iter().filter(|it| status.is_present(it)).filter(is_other);
        let daemons = self.daemon.clone().into();
        each(others, |it| Losses::ask(&daemons, &status, it, CALL_TIMEOUT)).into_iter().collect()
    }

    /// It goes by the host and not by its id, so that a queue stays with its host.
    fn state_dir(&self) -> Result<PathBuf> {
        let (roster, host) = (Roster::new(self.hosts.clone())?, &self.hosts[self.order.id]);
        let place = self.order.plan.state_dir.clone().map_or_else(usual_state_dir, PathBuf::from);
        let (state, here) = (place.join(own_state_name(host)), roster.with_a_local_address());
        let is_shared = here.filter(|id| roster.host(id).port == host.port).len() > 1;
        Ok(if is_shared { state.join(&host.name) } else { state })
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
        let state = self.state_dir()?;
        let [key, hostfile, log] = [KEY, HOSTFILE, "daemon.log"].map(|name| state.join(name));
        run_dir::make_private(&state)?;
        let _ = fs::remove_file(&key);
        Key::from(plan.key).write(&key)?;
        // So that `mesh up` works from here too, whatever the key becomes. One that is there stays.
        let _ = std::os::unix::fs::symlink(&key, usual_state_dir().join("key"));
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
            address: self.hosts[*id].to_string(),
            pid: child.id(),
            terms: self.terms(),
            build,
            state_dir: Some(state.into()),
        };
        self.child = Some(child);
        record.write(&self.daemon.dir)
    }

    fn settle(&self, members: MemberSet, programs: &[String]) -> Result<Status> {
        poll(VIEW, || {
            let status = self.daemon.status()?;
            let is_up = |id: mesh_core::MemberId| status.members[id.index()].state == "up";
            Ok((status.quorum && members.iter().all(is_up)).then_some(()))
        })?;
        let mut late = None;
        poll(HANDOVER, || {
            let overview = Overview::take(&self.daemon)?;
            late = programs.iter().find(|group| {
                !overview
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
