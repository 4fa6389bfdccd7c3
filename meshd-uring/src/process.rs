//! One binary plays every part. The name that it is started under says which.

use std::ffi::CString;
use std::fmt::Display;
use std::os::fd::RawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use meshd_client::control::Daemon;
use nix::libc;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::signal::{self, SigSet};
use nix::unistd::{ForkResult, Pid};
use rustix::mm::{MlockAllFlags, mlockall};
use rustix::process::{self, Signal};

pub(crate) const DAEMON: &str = "meshd-uring";
pub(crate) const HELPER: &str = "mesh-worker";
pub(crate) const RUNNER: &str = "mesh-runner";
pub(crate) const QUEUE_SERVER: &str = "mesh-feeder";
pub(crate) const COORDINATOR: &str = "mesh-job";
pub(crate) const METRICS: &str = "mesh-metrics";
pub(crate) const TASK_PARENT: &str = "mesh-task";
pub(crate) const KEEP: &str = "mesh-keep";
pub(crate) const RANKS: &str = "mesh-ranks";
pub(crate) const PROBE: &str = "mesh-probe";

/// Why a helper has to end. A signal tells it, and the number goes into an agent's last message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Stop {
    #[error("the fleet was stopped by `mesh down`")]
    Fleet = 1,
    #[error("its daemon was stopped")]
    Daemon = 2,
    #[error("its daemon was killed, or has crashed")]
    DaemonKilled = 3,
    #[error("mesh's own process for that work was killed")]
    Killed = 4,
    /// No signal tells this one.
    #[error("its processes were gone when the record's next leader came for them")]
    Unattended = 5,
}

impl Stop {
    /// Those that have a signal.
    pub(crate) const ALL: [Self; 4] = [Self::Fleet, Self::Daemon, Self::DaemonKilled, Self::Killed];

    pub(crate) fn from_number(number: u8) -> Option<Self> {
        Self::ALL.into_iter().chain([Self::Unattended]).find(|&stop| stop as u8 == number)
    }

    /// Each ends a process that does not catch it.
    pub(crate) fn signal(self) -> signal::Signal {
        match self {
            Self::Fleet => signal::SIGUSR1,
            Self::Daemon => signal::SIGUSR2,
            Self::DaemonKilled => signal::SIGPWR,
            Self::Killed | Self::Unattended => signal::SIGTERM,
        }
    }
}

/// Of every process that we can see.
pub(crate) fn all_pids() -> impl Iterator<Item = u32> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// What follows the name in `/proc/PID/stat`.
pub(crate) struct Stat(String);

impl Stat {
    pub(crate) fn of(pid: impl Display) -> Option<Self> {
        let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        let after_name = stat.rsplit(|&byte| byte == b')').next()?;
        Some(Self(str::from_utf8(after_name).ok()?.into()))
    }

    /// By its number in proc(5), from 3 up.
    pub(crate) fn field(&self, number: usize) -> Option<u64> {
        self.0.split_whitespace().nth(number - 3)?.parse().ok()
    }
}

pub(crate) fn stat_field(pid: impl Display, number: usize) -> Option<u64> {
    Stat::of(pid)?.field(number)
}

/// If it holds, it goes on holding, since nobody is there to start another.
fn ensure_one_thread() -> Result<()> {
    // A directory has two links, and one for each directory in it. Here each of those is a thread.
    let links = rustix::fs::stat("/proc/self/task")
        .context("cannot read /proc/self; mount /proc")?
        .st_nlink;
    ensure!(links <= 3, "a library has started a thread in mesh; take it out of LD_PRELOAD");
    Ok(())
}

/// The child gets `None`. It fails if there is another thread.
#[expect(unsafe_code)]
pub(crate) fn fork() -> Result<Option<Pid>> {
    ensure_one_thread()?;
    // SAFETY: with one thread, the child finds no lock held.
    let forked = unsafe { nix::unistd::fork() }.map_err(std::io::Error::from);
    Ok(match forked.context("cannot start a process; raise `ulimit -u`")? {
        ForkResult::Parent { child } => Some(child),
        ForkResult::Child => None,
    })
}

/// For libraries that take their settings from nowhere else. It fails if there is another thread.
#[expect(unsafe_code)]
pub(crate) fn set_variables(variables: &[(&str, &str)]) -> Result<()> {
    ensure_one_thread()?;
    for (name, value) in variables {
        // SAFETY: no other thread can be reading the environment.
        unsafe { std::env::set_var(name, value) };
    }
    Ok(())
}

/// This very program as `part`, even if its file has been replaced since.
pub(crate) fn command(part: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(part);
    command
}

/// The part that [`command`] gave this process, which then goes by that name in `ps`.
pub(crate) fn assume_part() -> Option<&'static str> {
    let name = std::env::args_os().next()?;
    let part = [
        DAEMON,
        HELPER,
        RUNNER,
        QUEUE_SERVER,
        COORDINATOR,
        METRICS,
        TASK_PARENT,
        KEEP,
        RANKS,
        PROBE,
    ]
    .into_iter()
    .find(|&part| name == part)?;
    let _ = rustix::thread::set_name(&CString::new(part).ok()?);
    Some(part)
}

/// Asks for `signal` when the parent ends, and undoes the parent's blocking of signals.
pub(crate) fn end_with_parent(signal: Signal) -> Result<()> {
    SigSet::empty().thread_set_mask()?;
    Ok(process::set_parent_process_death_signal(Some(signal))?)
}

/// A helper's first steps, from the arguments that its daemon gave it.
#[expect(unsafe_code)]
pub(crate) fn become_helper() -> Result<Daemon> {
    end_with_parent(Signal::KILL)?;
    // The daemon may have been started with some ignored, as by `perf record`.
    for stop in Stop::ALL {
        // SAFETY: no handler is installed.
        unsafe { signal::signal(stop.signal(), signal::SigHandler::SigDfl) }?;
    }
    let mut arguments = std::env::args_os().skip(1);
    let (dir, cores) =
        arguments.next().zip(arguments.next()).context("only a daemon starts this")?;
    pin(&serde_json::from_slice::<Vec<u32>>(cores.as_encoded_bytes())?)?;
    Ok(Daemon { dir: dir.into() })
}

/// Whether we were started with `signal` ignored, as by `nohup`.
pub(crate) fn ignores(signal: signal::Signal) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal as i32 - 1) & 1 == 1)
}

/// Waits until no other process has `name` for that daemon's directory, and takes it. `None` after
/// `timeout`. It is an abstract socket's, which no removal of a file frees, and no death leaves taken.
pub(crate) fn take_name(dir: &Path, name: &str, timeout: Duration) -> Result<Option<UnixDatagram>> {
    let whose = [dir.as_os_str().as_encoded_bytes(), name.as_bytes()].join(&0);
    let address =
        SocketAddr::from_abstract_name(ring::digest::digest(&ring::digest::SHA256, &whose))?;
    let start = Instant::now();
    loop {
        match UnixDatagram::bind_addr(&address) {
            Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => {}
            bound => return bound.map(Some).context("cannot open a socket"),
        }
        if start.elapsed() >= timeout {
            return Ok(None);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// What our caller left open beyond the standard three, such as the lock of `flock`. All that we
/// open ourselves closes on `exec`.
#[expect(unsafe_code)]
fn inherited_descriptors() -> Vec<RawFd> {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    // SAFETY: it only reads the flags, and fails for a number that is not open.
    numbers.filter(|&fd| fd > 2 && unsafe { libc::fcntl(fd, libc::F_GETFD) } == 0).collect()
}

/// So that no process that we start gets them.
#[expect(unsafe_code)]
pub(crate) fn withhold_inherited_descriptors() {
    for fd in inherited_descriptors() {
        // SAFETY: it stays open here.
        unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
}

/// For a fork that outlives its command.
#[expect(unsafe_code)]
pub(crate) fn close_inherited_descriptors() {
    for fd in inherited_descriptors() {
        // SAFETY: nothing in this process owns it.
        unsafe { libc::close(fd) };
    }
}

/// A write past `ulimit -f` then fails with an error, where it would kill us without a word.
#[expect(unsafe_code)]
pub(crate) fn survive_file_size_limit() {
    // SAFETY: no handler is installed.
    let _ = unsafe { signal::signal(signal::SIGXFSZ, signal::SigHandler::SigIgn) };
}

/// Ends the process without the exit handlers, in which CUDA would wait for a resident kernel.
pub(crate) fn vanish() -> ! {
    let _ = process::kill_process(process::getpid(), Signal::KILL);
    std::process::abort()
}

/// For a process that works only briefly whenever it wakes. From Linux 6.12 on, a short time slice
/// lets it run at once on a busy core. Its children get the usual slice.
#[expect(unsafe_code)]
pub(crate) fn ask_for_short_slices() {
    const SIZE: usize = size_of::<libc::sched_attr>();
    // SAFETY: zeros are valid attributes, and each call touches only `SIZE` bytes of them.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let is_known = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, SIZE, 0) == 0;
        // The reset would also take a raised priority from the children.
        if is_known
            && attributes.sched_policy == libc::SCHED_OTHER as u32
            && attributes.sched_nice >= 0
        {
            attributes.sched_runtime = 100_000;
            attributes.sched_flags = libc::SCHED_FLAG_RESET_ON_FORK as u64;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

/// For the calling thread alone. Helpers must not inherit it: they compute without pause.
#[expect(unsafe_code)]
pub(crate) fn set_priority(priority: u8) -> Result<()> {
    let policy = libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK;
    let parameters = libc::sched_param { sched_priority: priority.into() };
    // SAFETY: the call only reads the parameters, which outlive it.
    let result = unsafe { libc::sched_setscheduler(0, policy, &parameters) };
    let error = std::io::Error::last_os_error();
    ensure!(result == 0, "cannot take real-time priority {priority}: {error}; raise `ulimit -r`");
    Ok(())
}

/// Keeps every page out of swap once it has been touched.
pub(crate) fn lock_memory() -> Result<()> {
    mlockall(MlockAllFlags::CURRENT | MlockAllFlags::FUTURE | MlockAllFlags::ONFAULT)
        .map_err(|error| anyhow!("cannot lock memory: {error}; set `ulimit -l unlimited`"))
}

/// Confines the calling thread, and those that it starts, to `cores`.
pub(crate) fn pin(cores: &[u32]) -> nix::Result<()> {
    pin_thread(Pid::from_raw(0), cores)
}

/// The same for any thread. A process's id stands for its first.
pub(crate) fn pin_thread(thread: Pid, cores: &[u32]) -> nix::Result<()> {
    let mut set = CpuSet::new();
    cores.iter().try_for_each(|&core| set.set(core as usize))?;
    sched_setaffinity(thread, &set)
}

#[test]
fn beside_another_thread_nothing_is_forked_and_no_variable_is_set() {
    let beside_this_one =
        std::thread::spawn(|| (fork().is_err(), set_variables(&[("A", "b")]).is_err()));
    assert_eq!(beside_this_one.join().unwrap(), (true, true));
}
