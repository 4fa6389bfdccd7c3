//! Fleets whose members all run on this machine, over loopback.

mod members;
mod private;

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mesh_core::limits::MAX_MEMBERS;
use meshd_base::run_dir;
use meshd_client::control::{Daemon, Status};
use meshd_node::Key;
use serde::{Deserialize, Serialize};

use super::daemon::usual_state_dir;
use super::note;
use super::settings::Settings;
use crate::jobs::folder::Folder;
use crate::process;
use members::{Layout, Members};
pub(super) use private::{PrivateDir, PrivateFleet};

const KEY: &str = "local.key";
const LOG: &str = "local.log";
const RECORD: &str = "local.json";
/// For another `mesh up` or `mesh down` in the same directory.
const TURN_TIMEOUT: Duration = Duration::from_secs(60);

/// How a lasting fleet was started, so that it can be repaired.
#[derive(Serialize, Deserialize)]
struct Record {
    /// What the user gave.
    flags: Vec<String>,
    /// By member.
    arguments: Vec<Vec<OsString>>,
}

impl Record {
    fn read(dir: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(dir.join(RECORD)).ok()?).ok()
    }
}

fn member(dir: &Path, id: usize) -> Daemon {
    Daemon { dir: dir.join(format!("member-{id}")) }
}

/// The daemon in `dir`, and then those that `up` started beside it.
pub(super) fn lasting(dir: &Path) -> Vec<Daemon> {
    let id =
        |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("member-")?.parse().ok();
    // A daemon makes its directory again if that is removed, but not its log.
    let is_ours = |id: &usize| {
        *id < MAX_MEMBERS
            && (member(dir, *id).dir.join(LOG).exists() || member(dir, *id).is_alive())
    };
    let last =
        fs::read_dir(dir).into_iter().flatten().flatten().filter_map(id).filter(is_ours).max();
    let others = (1..=last.unwrap_or(0)).map(|id| member(dir, id));
    [Daemon { dir: dir.into() }].into_iter().chain(others).collect()
}

/// The only `mesh up` or `mesh down` in `dir`, until it is dropped.
fn take_turn(dir: &Path) -> Result<impl Sized + use<>> {
    let name = process::take_name(&dir.canonicalize().unwrap_or(dir.into()), "up", TURN_TIMEOUT)?;
    name.with_context(|| format!("another `mesh up` or `mesh down` is at work in {dir:?}; end it"))
}

pub(super) fn up(dir: &Path, count: usize, settings: &Settings) -> Result<Status> {
    let dir = &std::path::absolute(dir)?;
    run_dir::open_own(dir)?;
    let _turn = take_turn(dir)?;
    let daemons: Vec<_> = [Daemon { dir: dir.into() }]
        .into_iter()
        .chain((1..count).map(|id| member(dir, id)))
        .collect();
    let chosen = settings.state_dir.as_deref().map(std::path::absolute).transpose()?;
    let mut flags = settings.flags();
    flags.extend(chosen.iter().map(|place| format!("--state-dir={}", place.display())));
    if lasting(dir).iter().any(Daemon::stays_alive) {
        repair(dir, &daemons, &flags)?;
    } else {
        tidy(dir);
        let usual = (*dir == run_dir::usual_path()).then(|| usual_state_dir().join("local"));
        let settings = Settings { state_dir: chosen.or(usual), ..settings.clone() };
        start(dir, &daemons, &settings, flags).inspect_err(|_| tidy(dir))?;
    }
    daemons[0].status()
}

fn start(dir: &Path, daemons: &[Daemon], settings: &Settings, flags: Vec<String>) -> Result<()> {
    let layout = Layout::new(daemons, settings)?;
    let write = |name, bytes: &[u8]| {
        let path = dir.join(name);
        fs::write(&path, bytes)
            .with_context(|| format!("cannot write {path:?}; choose another --dir"))
    };
    ensure!(
        !dir.join(RECORD).exists(),
        "{:?} is not mesh's; move it away, or choose another --dir",
        dir.join(RECORD)
    );
    // It marks the files here as ours, so a key that was there before must fail first.
    Key::generate().write(dir.join(KEY))?;
    write(LOG, &[]).inspect_err(|_| _ = fs::remove_file(dir.join(KEY)))?;
    write(RECORD, &serde_json::to_vec(&Record { flags, arguments: layout.arguments.clone() })?)?;
    Members::start(daemons, &layout.arguments, |daemon, command| prepare(dir, daemon, command))
        .map(Members::leave_running)
}

/// Starts the members that are down, as they were started before.
fn repair(dir: &Path, daemons: &[Daemon], flags: &[String]) -> Result<()> {
    const REMEDY: &str = "stop it with `mesh down`, or use another --dir";

    let Record { flags: before, arguments } =
        Record::read(dir).with_context(|| format!("a fleet is running in {dir:?}; {REMEDY}"))?;
    ensure!(
        arguments.len() == daemons.len() && (flags.is_empty() || flags == before),
        "a fleet is running in {dir:?} with only `{}`; give just that to repair it, {REMEDY}",
        [vec![format!("--local {}", arguments.len())], before].concat().join(" ")
    );
    Members::start(daemons, &arguments, |daemon, command| prepare(dir, daemon, command))
        .map(Members::leave_running)
}

/// Returns the daemon's log.
fn prepare(dir: &Path, daemon: &Daemon, command: &mut Command) -> Result<File> {
    run_dir::open_own(&daemon.dir)?;
    command.arg("--key").arg(dir.join(KEY)).stdin(Stdio::null()).current_dir("/");
    let path = daemon.dir.join(LOG);
    let log = File::options().read(true).append(true).create(true).open(&path);
    log.with_context(|| format!("cannot write {path:?}; choose another --dir"))
}

pub(super) fn down(dir: &Path) -> Result<()> {
    let _turn = take_turn(dir)?;
    let daemons = lasting(dir);
    let status = daemons[0].status();
    daemons
        .iter()
        .find(|it| it.is_alive())
        .into_iter()
        .for_each(crate::jobs::steward::client::halt);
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
    } else {
        if let Ok(status) = &status {
            for member in status.members.iter().filter(|it| !status.is_present(it)) {
                let member = member.label();
                note(&format!("mesh: there is no link to {member}; if it runs, stop it there"));
            }
        }
        for id in stopped.iter().flatten().flat_map(|unconfirmed| unconfirmed.iter()) {
            let member = match &status {
                Ok(status) => status.members[id.index()].label(),
                Err(_) => format!("member {id}"),
            };
            note(&format!("mesh: {member} did not confirm the stop; if it runs, stop it there"));
        }
    }
    let is_down =
        ours || stopped.iter().any(Result::is_ok) && !daemons.iter().any(Daemon::stays_alive);
    stopped.into_iter().find_map(Result::err).filter(|_| !is_down).map_or(Ok(()), Err)
}

/// Removes what `up` and its daemons made, and nothing else. No daemon may be running.
fn tidy(dir: &Path) {
    // The first release's `mesh down` leaves it.
    if Record::read(dir).is_some() {
        let _ = fs::remove_file(dir.join(RECORD));
    }
    if dir.join(LOG).exists() {
        for name in [KEY, RECORD] {
            let _ = fs::remove_file(dir.join(name));
        }
    }
    for daemon in lasting(dir) {
        if fs::remove_file(daemon.dir.join(LOG)).is_ok() {
            for name in [run_dir::STATUS, run_dir::CONTROL] {
                let _ = fs::remove_file(daemon.dir.join(name));
            }
            Folder::remove_all_in(&daemon.dir);
        }
        if daemon.dir != dir {
            let _ = fs::remove_dir(&daemon.dir);
        }
    }
}
