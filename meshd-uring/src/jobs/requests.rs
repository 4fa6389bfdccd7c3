//! What commands ask about the jobs that were launched from a member, and the helper that replies.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use meshd_base::run_dir;
use meshd_client::control::call::Call;
use meshd_client::control::{Daemon, Stock, each};
use meshd_client::impl_call;
use rustix::process::{PidfdFlags, pidfd_open};
use serde::{Deserialize, Serialize};

use super::ENDINGS;
use super::folder::{self, Folder};
use super::record::{Record, Summary};
use crate::exec::{self, Stream};
use crate::supervise::channel::{self, readable};

const FOLLOW_PERIOD: Duration = Duration::from_millis(50);

#[derive(Serialize)]
pub(crate) struct List;
impl_call!(List as "Jobs" / "List" => long JobList);

#[derive(Serialize, Deserialize)]
pub(crate) struct Show(pub String);
impl_call!(Show as "Jobs" / "Show" => long Record);

/// The reply comes once the coordinator has ended.
#[derive(Serialize, Deserialize)]
pub(crate) struct Kill(pub String);
impl_call!(Kill as "Jobs" / "Kill" => long ());

/// For a signal that ends the job, the reply comes as for [`Kill`].
#[derive(Serialize, Deserialize)]
pub(crate) struct SendSignal {
    pub job: String,
    pub number: u8,
}
impl_call!(SendSignal as "Jobs" / "Signal" => long ());

/// Each reply is the stream and the length of a piece, whose bytes follow.
#[derive(Serialize, Deserialize)]
pub(crate) struct Logs {
    pub job: String,
    pub follows: bool,
}
impl_call!(Logs as "Jobs" / "Logs" => Option<(Stream, usize)>);

/// The reply is how many ranks and tasks still run there.
#[derive(Serialize, Deserialize)]
pub(crate) struct Drain(pub bool);
impl_call!(Drain as "Jobs" / "Drain" => long u32);

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    List,
    Show(Show),
    Kill(Kill),
    Logs(Logs),
    Drain(Drain),
    Signal(SendSignal),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct JobList {
    pub jobs: Vec<Summary>,
    pub is_drained: bool,
}

pub(crate) fn serve(daemon: &Daemon, request: Request, to: &UnixStream) -> Result<()> {
    let stock = daemon.stock()?;
    let folders = folder::all(daemon, &stock);
    let find = |job: &str| {
        let folder = folders.iter().find(|folder| folder.is_of(job));
        folder.with_context(|| format!("the record of job {job} is gone"))
    };
    match request {
        Request::List => {
            let is_drained = exec::drain_mark(&stock).exists();
            List::reply(to, &JobList { jobs: summaries(&folders), is_drained })?
        }
        Request::Show(Show(job)) => Show::reply(to, &find(&job)?.read()?)?,
        Request::Kill(Kill(job)) => Kill::reply(to, &find(&job)?.kill(None)?)?,
        Request::Signal(SendSignal { job, number }) => {
            let (folder, ends) = (find(&job)?, ENDINGS.contains(&i32::from(number).try_into()?));
            if ends { folder.kill(Some(number)) } else { folder.signal(number) }?;
            SendSignal::reply(to, &())?
        }
        Request::Logs(Logs { job, follows }) => send_logs(find(&job)?, follows, to)?,
        Request::Drain(Drain(drains)) => {
            set_drained(&stock, drains)?;
            Drain::reply(to, &(stock.ranks + stock.tasks))?
        }
    }
    Ok(())
}

fn summaries(folders: &[Folder]) -> Vec<Summary> {
    let (living, over): (Vec<_>, Vec<_>) = folders.iter().partition(|it| it.connect().is_ok());
    // Each coordinator may take its time.
    let mut records = each(living.into_iter(), Folder::read);
    records.extend(over.into_iter().map(Folder::read));
    records.into_iter().filter_map(|record| Some(record.ok()?.summary)).collect()
}

fn set_drained(stock: &Stock, drains: bool) -> Result<()> {
    let mark = exec::drain_mark(stock);
    if drains {
        run_dir::make_private(stock.state_dir.as_ref())?;
        fs::write(&mark, "").with_context(|| format!("cannot write {mark:?}"))?;
    } else if mark.exists() {
        fs::remove_file(&mark).with_context(|| format!("cannot remove {mark:?}"))?;
    }
    Ok(())
}

fn send_logs(folder: &Folder, follows: bool, mut to: &UnixStream) -> Result<()> {
    let open = |stream| File::open(folder.log(stream)).map(|file| (stream, file));
    let (mut logs, mut bytes) = ([open(Stream::Out)?, open(Stream::Err)?], vec![0; 64 << 10]);
    // Each connection wakes the coordinator, so its end is watched instead.
    let coordinator = folder.connect().ok().filter(|_| follows).and_then(|visit| {
        pidfd_open(rustix::net::sockopt::socket_peercred(&visit).ok()?.pid, PidfdFlags::empty())
            .ok()
    });
    loop {
        let coordinator =
            coordinator.as_ref().filter(|coordinator| !channel::is_readable(coordinator));
        for (stream, file) in &mut logs {
            let mut written =
                file.metadata()?.len().saturating_sub(io::Seek::stream_position(file)?);
            while written > 0
                && let len @ 1.. = file.read(&mut bytes)?
            {
                Logs::reply(to, &Some((*stream, len)))?;
                to.write_all(&bytes[..len])?;
                written = written.saturating_sub(len as u64);
            }
        }
        let Some(coordinator) = coordinator.filter(|_| !channel::is_readable(to)) else {
            return Ok(Logs::reply(to, &None)?);
        };
        channel::wait(
            &mut [readable(coordinator), readable(to)],
            Some(Instant::now() + FOLLOW_PERIOD),
        )?;
    }
}
