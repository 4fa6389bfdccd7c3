//! The process that stands over a task of a batch with `--keep`.
//!
//! It takes a tree for the task alone, restores the task's newest cut there, and makes cuts while the
//! task runs. It ends as the task did, once the last cut is committed.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use mesh_core::MemberId;
use mesh_core::job::Exit;
use meshd_base::user_text::note;
use meshd_client::control::{Daemon, Daemons};
use serde::{Deserialize, Serialize};

use crate::after;
use crate::exec::{self, Environment};
use crate::files::kept::{Cuts, Cutting};
use crate::files::snapshot::{Address, Snapshot};
use crate::files::trees::Tenant;
use crate::queue::protocol::Keeping;
use crate::queue::shared::lock;

/// Its first argument, as JSON. The task's command follows.
#[derive(Serialize, Deserialize)]
pub(super) struct Orders {
    pub daemon_dir: OsString,
    pub batch: String,
    pub task: u64,
    pub attempt: u32,
    /// Relative to the tree.
    pub directory: OsString,
    pub keeping: Keeping,
}

fn tell(cuts: &mut Cuts) {
    cuts.remarks.drain(..).for_each(|remark| note(&format!("mesh: --keep: {remark}")));
}

pub(crate) fn main() -> Result<Exit> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [orders, name, arguments @ ..] = &arguments[..] else {
        anyhow::bail!("only an agent starts this")
    };
    let Orders { daemon_dir, batch, task, attempt, directory, keeping } =
        serde_json::from_slice(orders.as_bytes())?;
    let daemons = Daemons::from(Daemon { dir: daemon_dir.into() });
    let member = MemberId::new(daemons.status()?.id).context("there is no such member")?;

    let holders = [member].into_iter().chain(MemberId::new(keeping.home)).collect();
    let mut snapshot = Snapshot::load(&daemons, &keeping.owner, keeping.snapshot, holders)?;
    let address =
        Address { place: keeping.place, source: format!("batch {batch}"), tenant: Tenant::Task };
    let tree = snapshot.deliver(&daemons, &[member], &address)?.remove(0);
    let _occupied = crate::files::trees::occupy(tree.root.as_ref())?;
    tree.remark.iter().for_each(|remark| note(&format!("mesh: --sync: {remark}")));
    let at = Path::new(&tree.root).join(&directory);

    let mut cuts = Cuts::new(&daemons, format!("{batch}/{task}"), keeping.kept);
    cuts.start_from(&snapshot, directory.as_ref(), member);
    if attempt > 1 {
        cuts.take_over()?;
    }
    cuts.watch(member, at.clone().into(), true);
    // What the task has kept is newer than what earlier work has, and its snapshot older.
    let give = || after::give_kept(&daemons, &keeping.after, &[(member, at.clone().into())]);
    match cuts.newest_at() {
        Some(_) => give().and_then(|()| cuts.restore())?,
        None => cuts.restore().and_then(|()| give())?,
    }
    let cuts = Arc::new(Mutex::new(cuts));
    let cutting = Cutting::start(cuts.clone(), tell)?;

    let program = match name == crate::process::RANKS {
        true => c"/proc/self/exe".into(),
        false => exec::find_program(name.as_bytes(), &Environment::of_this_process(), &at)?,
    };
    let mut command = Command::new(OsStr::from_bytes(program.as_bytes()));
    command
        .arg0(name)
        .args(arguments)
        .current_dir(&at)
        .env("PWD", &at)
        .env("MESH_SYNC", &tree.root);
    let status = command.status().with_context(|| format!("cannot start {program:?}"))?;

    drop(cutting);
    let mut cuts = lock(&cuts);
    cuts.settle()?.map_or(Ok(()), Err).context("cannot save what the task wrote")?;
    // What stays is moved aside for the next task.
    let _ = cuts.empty();
    tell(&mut cuts);
    tree.leave();
    let byte = |number: i32| number.to_le_bytes()[0];
    Ok(status
        .signal()
        .map_or(Exit::Code(byte(status.code().unwrap_or(1))), |it| Exit::Signal(byte(it))))
}
