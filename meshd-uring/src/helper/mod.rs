//! A helper process of the daemon. It does one task for whoever opened a stream to it.

pub(crate) mod bench;
pub(crate) mod metrics;
pub(crate) mod overview;

use std::io::{BufReader, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use mesh_core::MemberId;
use meshd_base::memory::Shared;
use meshd_client::control::protocol::Lease;
use meshd_client::control::{Daemon, frame};
use meshd_node::timeline::Recording;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::daemon::protocol::NextRecorder;
use crate::files::sync;
use crate::jobs::{agent, folder};
use crate::programs::backend::Placement;
use crate::queue::server;
use crate::{process, programs, queue};

/// How long a helper may take over a simple question.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(10);

/// The first message to a helper.
#[derive(Serialize, Deserialize)]
pub(crate) enum Task {
    /// Be a program's agent.
    Program(programs::Brief),
    /// Run the programs of this member's GPU.
    GpuRunner,
    /// Hand the stream to the agent of this group.
    Visit(String),
    /// Report on every program here.
    Survey,
    /// Send the recordings of the groups whose names begin so.
    Trace(String),
    Bench(bench::Task),
    /// Be a job's agent.
    #[serde(rename = "Shepherd")]
    JobAgent {
        grace: Duration,
    },
    /// Take a directory into the copy of this name.
    Sync(String),
    Jobs(folder::Inquiry),
    /// Report an overview of this member, again and again.
    Watch,
    /// See whether this address takes a connection from here.
    Dial(String),
    /// Hand the stream to the queue server. Unless it `makes` a queue, only if there is one.
    Queue {
        makes: bool,
    },
    /// Start a queue's tasks.
    #[serde(rename = "Foreman")]
    QueueAgent {
        grace: Duration,
    },
}

/// The other end gets a `Result` whose error is a line of text.
pub(crate) struct Helper {
    pub daemon: Daemon,
    pub stream: UnixStream,
}

/// A helper's first steps, from the arguments that its daemon gave it.
pub(crate) fn settle_in() -> Result<Daemon> {
    process::end_with_parent(rustix::process::Signal::KILL)?;
    let mut arguments = std::env::args_os().skip(1);
    let (dir, cores) =
        arguments.next().zip(arguments.next()).context("only a daemon starts this")?;
    process::pin(&serde_json::from_slice::<Vec<u32>>(cores.as_encoded_bytes())?)?;
    Ok(Daemon { dir: dir.into() })
}

pub(crate) fn main() -> Result<()> {
    let stream = std::io::stdin().as_fd().try_clone_to_owned()?.into();
    let helper = Helper { daemon: settle_in()?, stream };

    let task = frame::read(&helper.stream).context("its task is unknown; run one release of mesh");
    let done = task.and_then(|task| match task {
        Task::Program(brief) => programs::keep(&helper, brief),
        Task::GpuRunner => programs::run_for_visitors(&helper),
        Task::Visit(group) => programs::forward(&helper, &group),
        Task::Survey => helper.report(programs::survey(&helper.daemon)?),
        Task::Trace(prefix) => helper.send_recordings(&prefix),
        Task::Bench(task) => bench::run(&helper, &task),
        Task::JobAgent { grace } => {
            agent::serve(&helper.daemon, helper.stream.try_clone()?, grace);
            Ok(())
        }
        Task::Sync(name) => {
            let place = sync::place(helper.daemon.stock()?.state_dir.as_ref(), &name);
            helper.report(sync::receive(&place, &helper.stream)?)
        }
        Task::Queue { makes } => server::forward(&helper.daemon, &helper.stream, makes),
        Task::QueueAgent { grace } => {
            queue::agent::serve(&helper.daemon, helper.stream.try_clone()?, grace);
            Ok(())
        }
        Task::Watch => loop {
            helper.report(overview::Overview::take(&helper.daemon)?.abridge())?;
            std::thread::sleep(overview::PERIOD);
        },
        Task::Dial(address) => helper.report(dial(&address)?),
        Task::Jobs(inquiry) => folder::answer(&helper.daemon, inquiry, &helper.stream),
    });
    // The loss of a member is no failure of the task: the others go on.
    if let Err(error) = done
        && helper.daemon.status().is_ok()
    {
        let _ = frame::write(&helper.stream, &Err::<(), _>(format!("{error:#}")));
    }
    Ok(())
}

fn dial(address: &str) -> Result<()> {
    let resolved = address
        .to_socket_addrs()
        .ok()
        .context("its name does not resolve; put it in /etc/hosts, or its address in the roster")?;
    let mut tries = resolved
        .take(3)
        .map(|address| TcpStream::connect_timeout(&address, Duration::from_secs(2)));
    let first = tries.next().context("its name has no address; put one in the roster")?;
    first.or_else(|error| tries.find_map(Result::ok).ok_or(error)).map(drop).map_err(|error| match error.kind() {
        ErrorKind::ConnectionRefused => anyhow!("nothing listens on {address}; start its daemon, with `mesh up` for one"),
        _ => anyhow!("{address}: {error}; see that the machine is on, and that firewalls let that port through"),
    })
}

/// Reads what [`Helper::report`] wrote, or the helper's error.
pub(crate) fn read_report<T: DeserializeOwned>(from: impl Read) -> Result<T> {
    let report: Result<T, String> = frame::read(from).map_err(|error| match error.kind() {
        ErrorKind::WouldBlock => anyhow!("it does not answer; see `mesh status`"),
        _ => anyhow!("its helper has gone; see `mesh status`"),
    })?;
    report.map_err(anyhow::Error::msg)
}

/// A helper's last report, which may be longer than a message.
pub(crate) fn write_long(mut to: &UnixStream, report: &impl Serialize) -> Result<()> {
    frame::write(to, &Ok::<_, ()>(()))?;
    Ok(to.write_all(&serde_json::to_vec(report)?)?)
}

pub(crate) fn read_long<T: DeserializeOwned>(from: &UnixStream) -> Result<T> {
    read_report::<()>(from)?;
    serde_json::from_reader(BufReader::new(from))
        .ok()
        .context("its helper has gone; see `mesh status`")
}

/// For what a process that has just ended may hold for a moment more.
pub(crate) fn retry_briefly<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < Duration::from_secs(1) => {
                std::thread::sleep(Duration::from_millis(10));
            }
            outcome => return outcome,
        }
    }
}

impl Helper {
    pub(crate) fn report(&self, report: impl Serialize) -> Result<()> {
        Ok(frame::write(&self.stream, &Ok::<_, ()>(report))?)
    }

    /// The last message. After it, the end of the stream ends the process.
    fn await_start<T: DeserializeOwned>(&self) -> Result<T> {
        let start = frame::read(&self.stream)?;
        let mut stream = self.stream.try_clone()?;
        std::thread::Builder::new().spawn(move || {
            let _ = stream.read(&mut [0]);
            process::vanish();
        })?;
        Ok(start)
    }

    fn send_recordings(&self, prefix: &str) -> Result<()> {
        let (me, mut after) = (MemberId::new(self.daemon.status()?.id).context("no such id")?, 0);
        while let (Some(label), file, _) = self.daemon.hold_with_file(&NextRecorder { after })? {
            let file = file.context("a recorder did not arrive; raise `ulimit -n`")?;
            after = label.number;
            if label.group.starts_with(prefix) {
                let recording = Recording::of(me, label, &Shared::map_whole(&file)?);
                self.report(Some(&recording))?;
                recording.write_rows(&self.stream)?;
            }
        }
        self.report(None::<Recording>)
    }

    pub(crate) fn lease(&self, sms: Option<u32>) -> Result<(Placement, UnixStream)> {
        retry_briefly(|| Ok(self.daemon.hold(&Lease { sms })?))
    }
}

#[test]
fn the_messages_are_as_released() {
    golden::check(
        "helpers.txt",
        &[
            ("task", golden::message::<Task>),
            ("overview", golden::message::<overview::Overview>),
            ("recording", golden::message::<Option<Recording>>),
            ("start of a benchmark", golden::message::<bench::Start>),
            ("report of a benchmark", golden::message::<bench::Report>),
        ],
    );
}
