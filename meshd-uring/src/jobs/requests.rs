//! What commands ask of a member about jobs, and the helper that replies. It knows the jobs whose folders
//! are on that member, and asks the steward about any other.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use meshd_client::control::call::Call;
use meshd_client::control::{Daemon, each};
use meshd_client::impl_call;
use nix::sys::signal::Signal;
use rustix::process::{PidfdFlags, pidfd_open};
use serde::{Deserialize, Serialize};

use super::folder::{self, Folder};
use super::logs::{self, ReadSpools, Selection};
use super::record::{Record, Summary};
use super::steward::client as steward;
use super::{ENDINGS, drain, spool};
use crate::exec::{self, Stream};
use crate::supervise::channel::{self, readable};

const FOLLOW_PERIOD: Duration = Duration::from_millis(50);

#[derive(Serialize)]
pub(crate) struct List;
impl_call!(List as "Jobs" / "List" => long JobList);

/// The same without the record's jobs.
#[derive(Serialize)]
pub(crate) struct ListOwn;
impl_call!(ListOwn as "Jobs" / "ListOwn" => long JobList);

/// Removes what the member has of a job that has ended: its output and its folder.
#[derive(Serialize, Deserialize)]
pub(crate) struct Forget(pub String);
impl_call!(Forget as "Jobs" / "Forget" => ());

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
    ListOwn,
    Spools(ReadSpools),
    Forget(Forget),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct JobList {
    pub jobs: Vec<Summary>,
    pub is_drained: bool,
    /// What is wrong with the list of the record's jobs.
    #[serde(default)]
    pub warning: Option<String>,
}

pub(crate) fn serve(daemon: &Daemon, request: Request, to: &UnixStream) -> Result<()> {
    let stock = daemon.stock()?;
    let folders = folder::all(daemon, &stock);
    let find = |job: &str| folders.iter().find(|folder| folder.is_of(job));
    let gone = |job: &str| format!("the record of job {job} is gone");
    let show = |job: &str| match find(job) {
        Some(folder) => folder.read(),
        None => Ok(steward::ask(daemon, &steward::Show(job.into()))?.with_context(|| gone(job))?.0),
    };
    let signal_recorded = |job: String, number| -> Result<()> {
        let sent = steward::ask(daemon, &steward::SendSignal { job: job.clone(), number })?;
        sent.map(drop).with_context(|| gone(&job))
    };
    let own = || JobList {
        jobs: summaries(&folders),
        is_drained: exec::drain_mark(&stock).exists(),
        warning: None,
    };
    match request {
        Request::List => List::reply(to, &with_recorded(daemon, own()))?,
        Request::ListOwn => ListOwn::reply(to, &own())?,
        Request::Show(Show(job)) => Show::reply(to, &show(&job)?)?,
        Request::Kill(Kill(job)) => match find(&job) {
            Some(folder) => Kill::reply(to, &folder.kill(None)?)?,
            None => Kill::reply(to, &signal_recorded(job, Signal::SIGTERM as u8)?)?,
        },
        Request::Signal(SendSignal { job, number }) => {
            match find(&job) {
                Some(folder) if ENDINGS.contains(&i32::from(number).try_into()?) => {
                    folder.kill(Some(number))
                }
                Some(folder) => folder.signal(number),
                None => signal_recorded(job, number),
            }?;
            SendSignal::reply(to, &())?
        }
        Request::Logs(Logs { job, follows }) => match (show(&job)?, find(&job)) {
            (Record { spoolers: None, .. }, Some(folder)) => send_logs(folder, follows, to)?,
            (record, _) => send_merged(daemon, (record, &|| show(&job)), follows, to)?,
        },
        Request::Spools(request) => logs::send(stock.state_dir.as_ref(), &request, to)?,
        Request::Forget(Forget(job)) => {
            ensure!(super::is_id(&job), "{job:?} is no job's id");
            find(&job).filter(|it| it.connect().is_err()).into_iter().for_each(Folder::remove);
            let _ = fs::remove_dir_all(spool::directory(stock.state_dir.as_ref(), &job));
            Forget::reply(to, &())?
        }
        Request::Drain(Drain(drains)) => {
            drain::set(daemon, drains)?;
            Drain::reply(to, &(stock.ranks + stock.tasks))?
        }
    }
    Ok(())
}

fn with_recorded(daemon: &Daemon, mut list: JobList) -> JobList {
    match steward::ask(daemon, &steward::List) {
        Ok(Some((jobs, staleness))) => {
            list.jobs.extend(jobs);
            list.warning =
                staleness.map(|why| format!("the detached jobs may be old, since {why}"));
        }
        Ok(None) => {}
        Err(error) => list.warning = Some(format!("the detached jobs are left out: {error:#}")),
    }
    list
}

/// For a `mesh` of the first release, which asks one member for all.
fn send_merged(
    daemon: &Daemon,
    job: (Record, &dyn Fn() -> Result<Record>),
    follows: bool,
    to: &UnixStream,
) -> Result<()> {
    let send = |stream, bytes: &[u8]| -> Result<()> {
        Logs::reply(to, &Some((stream, bytes.len())))?;
        Ok((&*to).write_all(bytes)?)
    };
    let refresh = || {
        ensure!(!channel::is_readable(to), "the command has gone");
        job.1()
    };
    let (selection, mut warn) = (Selection { follows, ..Selection::default() }, |line| {
        _ = send(Stream::Err, format!("mesh: {line}\n").as_bytes())
    });
    logs::merge(
        &daemon.clone().into(),
        (job.0, &refresh),
        selection,
        &mut |stream, bytes| send(stream, bytes),
        &mut warn,
    )?;
    Ok(Logs::reply(to, &None)?)
}

fn summaries(folders: &[Folder]) -> Vec<Summary> {
    let (living, over): (Vec<_>, Vec<_>) = folders.iter().partition(|it| it.connect().is_ok());
    // Each coordinator may take its time.
    let mut records = each(living.into_iter(), Folder::read);
    records.extend(over.into_iter().map(Folder::read));
    records.into_iter().filter_map(|record| Some(record.ok()?.summary)).collect()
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
