//! Starting and reaping the daemon's helpers. A thread does it, since `exec` may wait for a disk.
//!
//! A helper's parent is that thread, and the helper is killed when the thread ends.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use meshd_client::control::call::{self, Call};
use meshd_client::control::protocol::Open;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::exec::Scratch;
use crate::process::{self, Stop};

/// How long a kept helper that has ended stays down, unless somebody asks for it.
const RESTART_PAUSE: Duration = Duration::from_secs(1);
/// By then the second process of an agent that was killed has gone too, if it was killed with it.
const SWEEP_DELAY: Duration = Duration::from_millis(500);
/// How long helpers have to end their work once the daemon stops.
const STOP_TIMEOUT: Duration = Duration::from_secs(3);

enum Order {
    /// The stream is its standard input. A local client waits on it for the reply to its `Open`.
    Start {
        stream: UnixStream,
        is_local: bool,
    },
    Keep {
        part: &'static str,
        input: Option<OwnedFd>,
    },
    Reap,
    Stop(Stop),
}

/// The loop's end. None of its calls waits.
pub(super) struct Helpers {
    orders: Sender<Order>,
    problems: Receiver<String>,
    thread: Option<JoinHandle<()>>,
}

impl Helpers {
    /// The thread takes on the caller's blocked signals.
    pub(super) fn new(dir: PathBuf, cores: Vec<u32>) -> Result<Self> {
        let ((orders, inbox), (outbox, problems)) = (mpsc::channel(), mpsc::channel());
        let starter =
            Starter { dir, cores, children: Vec::new(), kept: Vec::new(), problems: outbox };
        let thread =
            thread::Builder::new().name("helpers".into()).spawn(move || starter.run(&inbox));
        let thread = thread.with_context(meshd_base::threads::shortage)?;
        Ok(Self { orders, problems, thread: Some(thread) })
    }

    fn send(&self, order: Order) {
        self.orders.send(order).expect("the thread runs until we stop it");
    }

    /// The reply to the client's `Open` comes once the helper has started.
    pub(super) fn start_for_client(&self, stream: UnixStream) {
        self.send(Order::Start { stream, is_local: true });
    }

    pub(super) fn start_for_peer(&self, stream: UnixStream) {
        self.send(Order::Start { stream, is_local: false });
    }

    /// Starts it unless it runs, and from then on whenever it has ended.
    pub(super) fn keep(&self, part: &'static str, input: Option<OwnedFd>) {
        self.send(Order::Keep { part, input });
    }

    pub(super) fn reap(&self) {
        self.send(Order::Reap);
    }

    /// Returns once all have ended.
    pub(super) fn stop(self, cause: Stop) {
        self.send(Order::Stop(cause));
    }

    /// The failures that no client was told of.
    pub(super) fn problems(&self) -> impl Iterator<Item = String> {
        self.problems.try_iter()
    }
}

impl Drop for Helpers {
    fn drop(&mut self) {
        let _ = self.orders.send(Order::Stop(Stop::Daemon));
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Kept {
    part: &'static str,
    input: Option<OwnedFd>,
    /// While it lives.
    pid: Option<u32>,
}

struct Starter {
    dir: PathBuf,
    cores: Vec<u32>,
    children: Vec<Child>,
    kept: Vec<Kept>,
    problems: Sender<String>,
}

impl Starter {
    fn run(mut self, orders: &Receiver<Order>) {
        // Otherwise it would share the one core that the loop may be pinned to.
        let _ = process::pin(&self.cores);
        sweep_after(Duration::ZERO);
        let mut restart_at = None;
        loop {
            let left = restart_at
                .map_or(Duration::MAX, |at: Instant| at.saturating_duration_since(Instant::now()));
            match orders.recv_timeout(left) {
                Ok(Order::Start { stream, is_local }) => self.serve(&stream, is_local),
                Ok(Order::Keep { part, input }) => {
                    if self.kept.iter().all(|kept| kept.part != part) {
                        self.kept.push(Kept { part, input, pid: None });
                    }
                    self.reap();
                    self.start_kept();
                }
                Ok(Order::Reap) => self.reap(),
                Err(RecvTimeoutError::Timeout) => {}
                Ok(Order::Stop(cause)) => return self.stop(cause),
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if restart_at.take_if(|at| Instant::now() >= *at).is_some() {
                self.start_kept();
            }
            if self.kept.iter().any(|kept| kept.pid.is_none()) {
                restart_at.get_or_insert(Instant::now() + RESTART_PAUSE);
            }
        }
    }

    /// Those that outstay it are killed as this is dropped.
    fn stop(mut self, cause: Stop) {
        for child in &self.children {
            for signal in [cause.signal(), Signal::SIGCONT] {
                let _ = kill(Pid::from_raw(child.id().cast_signed()), signal);
            }
        }
        let deadline = Instant::now() + STOP_TIMEOUT;
        while !self.children.is_empty() && Instant::now() < deadline {
            thread::sleep(Duration::from_micros(200));
            self.reap();
        }
    }

    fn serve(&mut self, stream: &UnixStream, is_local: bool) {
        let input = stream.try_clone().map(|copy| OwnedFd::from(copy).into());
        // Nothing has been sent on the stream, so it has room.
        match self.start(process::HELPER, input) {
            Ok(_) if is_local => _ = Open::reply(stream, &()),
            Ok(_) => {}
            Err(error) if is_local => _ = call::refuse(stream, error),
            Err(error) => {
                _ = self.problems.send(format!("cannot serve a peer's request: {error:#}"))
            }
        }
    }

    fn start_kept(&mut self) {
        for index in 0..self.kept.len() {
            let Kept { part, input, pid: None } = &self.kept[index] else { continue };
            let input =
                input.as_ref().map_or(Ok(Stdio::null()), |it| it.try_clone().map(Stdio::from));
            match self.start(part, input) {
                Ok(pid) => self.kept[index].pid = Some(pid),
                Err(error) => _ = self.problems.send(format!("{error:#}")),
            }
        }
    }

    fn start(&mut self, part: &str, input: std::io::Result<Stdio>) -> Result<u32> {
        let mut helper = process::command(part);
        helper.arg(&self.dir).arg(serde_json::to_string(&self.cores)?).stdout(Stdio::null());
        helper.stdin(input.context("cannot start a process; raise the daemon's `ulimit -n`")?);
        let child =
            helper.spawn().context("cannot start a process; raise the daemon's `ulimit -u`")?;
        Ok(self.children.push_mut(child).id())
    }

    fn reap(&mut self) {
        let mut was_killed = false;
        self.children.retain_mut(|child| {
            let end = child.try_wait();
            was_killed |= matches!(end, Ok(Some(status)) if status.code().is_none());
            matches!(end, Ok(None))
        });
        if was_killed {
            sweep_after(SWEEP_DELAY);
        }
        for kept in &mut self.kept {
            kept.pid.take_if(|pid| self.children.iter().all(|child| child.id() != *pid));
        }
    }
}

/// On a thread of its own, since a large tree takes long to remove.
fn sweep_after(delay: Duration) {
    let _ = meshd_base::threads::spawn(move || {
        thread::sleep(delay);
        Scratch::remove_abandoned();
    });
}

impl Drop for Starter {
    fn drop(&mut self) {
        for child in &mut self.children {
            let _ = child.kill();
        }
        for child in &mut self.children {
            let _ = child.wait();
        }
    }
}
