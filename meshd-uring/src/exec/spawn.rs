//! Starting a process. `std` would copy our page tables for each to set it up as we need.

#![allow(unsafe_code)]

use std::convert::Infallible;
use std::ffi::CString;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr;

use anyhow::Result;
use nix::errno::Errno;
use nix::libc;
use nix::sched::{self, CloneFlags};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{self, SigHandler, SigSet, Signal};
use nix::sys::wait::waitpid;
use nix::unistd::{self, Pid};

use super::invocation::{Invocation, Parts};
use super::limits::Allowance;
use super::oom::OomScore;

/// Above the numbers that shell scripts take for themselves.
pub(crate) const EXTRA_FD: i32 = 47;
const STACK: usize = 128 << 10;

pub(crate) struct Start<'a> {
    pub invocation: &'a Invocation,
    /// Its standard input, output and error. None of them has such a number here.
    pub standard: [BorrowedFd<'a>; 3],
    /// It gets this one as [`EXTRA_FD`].
    pub extra: Option<BorrowedFd<'a>>,
    pub core: Option<u32>,
    pub oom_score: Option<&'a OomScore>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot start {program:?}: {}; {}", errno.desc(), remedy(*errno))]
pub(super) struct SpawnError {
    program: CString,
    errno: Errno,
}

impl SpawnError {
    /// Whether it may pass once another process has ended.
    pub(super) fn is_shortage(&self) -> bool {
        matches!(self.errno, Errno::EAGAIN | Errno::ENOMEM)
    }
}

pub(super) struct Spawner {
    stack: Vec<u8>,
    /// What we came with.
    allowance: Allowance,
}

impl Spawner {
    /// It takes as many descriptors for this process as it may have.
    pub(super) fn new() -> Result<Self> {
        let allowance = Allowance::of_this_process();
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        Ok(Self { stack: vec![0; STACK], allowance })
    }

    /// The child leads a process group, and is killed if the calling thread ends.
    pub(super) fn spawn(&mut self, start: Start<'_>) -> Result<Pid> {
        let Parts { program, directory, limits, arguments, variables } =
            start.invocation.parts()?;
        let [arguments, environment] = [arguments, variables].map(|words| {
            words.iter().map(|word| word.as_ptr()).chain([ptr::null()]).collect::<Vec<_>>()
        });
        let (parent, allowance) = (unistd::getpid(), &self.allowance);

        let become_it = || -> nix::Result<Infallible> {
            unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            if unistd::getppid() != parent {
                return Err(Errno::ESRCH);
            }
            for (number, file) in
                (0..).zip(start.standard).chain(start.extra.map(|it| (EXTRA_FD, it)))
            {
                // SAFETY: the child has its own table of descriptors, and closes none that we own.
                unsafe {
                    Errno::result(libc::dup2(file.as_raw_fd(), number))?;
                    // It may have had that number already.
                    libc::fcntl(number, libc::F_SETFD, 0);
                }
            }
            start.core.map_or(Ok(()), |core| crate::process::pin(&[core]))?;
            // Before the limits, under which it might open no file.
            if let Some(score) = start.oom_score {
                score.apply();
            }
            limits.apply(allowance)?;
            SigSet::empty().thread_set_mask()?;
            // SAFETY: no handler is installed, and the strings and lists end as C wants them to.
            unsafe {
                signal::signal(Signal::SIGPIPE, SigHandler::SigDfl)?;
                signal::signal(Signal::SIGXFSZ, SigHandler::SigDfl)?;
                Errno::result(libc::chdir(directory.as_ptr()))?;
                libc::execve(program.as_ptr(), arguments.as_ptr(), environment.as_ptr());
            }
            Err(Errno::last())
        };
        let mut failure = None;
        let child = Box::new(|| {
            failure = become_it().err();
            127
        });
        let shares = CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK;
        // SAFETY: this thread sleeps until the child has left our memory. Until then the child only
        // makes system calls, on a stack of its own: it takes no lock and allocates nothing.
        let started = unsafe { sched::clone(child, &mut self.stack, shares, Some(libc::SIGCHLD)) };
        let started = started.and_then(|pid| match failure {
            Some(errno) => waitpid(pid, None).and(Err(errno)),
            None => Ok(pid),
        });
        Ok(started.map_err(|errno| SpawnError { program: program.into(), errno })?)
    }
}

fn remedy(errno: Errno) -> &'static str {
    match errno {
        Errno::ENOENT => "check its #! line, for a carriage return too, and the working directory",
        Errno::ENOEXEC => "give a script a #! line, or build the program for this processor",
        Errno::EAGAIN => "raise the daemon's `ulimit -u`",
        Errno::EBADF | Errno::EMFILE => "raise the daemon's hard `ulimit -n`",
        Errno::ENOMEM => "free some memory, or raise `ulimit -v`",
        Errno::E2BIG => "pass long arguments and variables in a file, or raise `ulimit -s`",
        _ => "try it on that machine",
    }
}
