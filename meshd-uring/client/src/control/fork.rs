//! Keeps a participant out of forked children.
//!
//! The daemon learns of a participant's death from its socket. A child that held a copy, such as a
//! data loader's worker, would keep the dead one in its group and stall everyone.

#![allow(unsafe_code)]

use std::io;
use std::ops::Deref;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicU32};

use mesh_core::limits::{MAX_GROUPS, MAX_MEMBERS};
use meshd_base::Error;
use nix::libc;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

const VACANT: RawFd = -1;

/// Room for every place in a fleet. A child's handler can take no lock, so these are atomics.
static SOCKETS: [AtomicI32; MAX_MEMBERS * MAX_GROUPS] = [const { AtomicI32::new(VACANT) }; _];
/// How many forks lie between the first process and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);
/// This process's forks. While the two differ, one is under way.
static FORKS_BEGUN: AtomicU32 = AtomicU32::new(0);
static FORKS_ENDED: AtomicU32 = AtomicU32::new(0);

/// A Unix socket of which no forked child has a copy.
pub struct Uninherited {
    socket: UnixStream,
    slot: &'static AtomicI32,
    generation: u32,
}

impl Uninherited {
    /// It is not yet connected.
    pub(super) fn new() -> io::Result<Self> {
        watch_forks()?;
        loop {
            let forks = FORKS_ENDED.load(SeqCst);
            let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
            let this =
                Self::adopt(net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?.into())?;
            // Otherwise another thread may have forked before the socket had its slot.
            if FORKS_BEGUN.load(SeqCst) == forks {
                return Ok(this);
            }
            std::thread::yield_now();
        }
    }

    /// Only the children that are forked from now on go without it.
    pub fn adopt(socket: UnixStream) -> io::Result<Self> {
        watch_forks()?;
        let claim = |slot: &&AtomicI32| {
            slot.compare_exchange(VACANT, socket.as_raw_fd(), SeqCst, Relaxed).is_ok()
        };
        let no_room = "this process has no room for another group or port; leave one first";
        let slot = SOCKETS.iter().find(claim).ok_or_else(|| io::Error::other(no_room))?;
        Ok(Self { socket, slot, generation: GENERATION.load(Relaxed) })
    }

    #[inline]
    pub fn check(&self) -> Result<(), Error> {
        let is_ours = self.generation == GENERATION.load(Relaxed);
        is_ours.then_some(()).ok_or(Error::Misuse(
            "it belongs to the process that this one was forked from; open or join after the fork",
        ))
    }
}

impl Deref for Uninherited {
    type Target = UnixStream;

    fn deref(&self) -> &UnixStream {
        &self.socket
    }
}

impl Drop for Uninherited {
    fn drop(&mut self) {
        if self.check().is_ok() {
            self.slot.store(VACANT, Relaxed);
        }
    }
}

fn watch_forks() -> io::Result<()> {
    static OUTCOME: OnceLock<i32> = OnceLock::new();
    // SAFETY: the handlers make only calls that are safe between fork and exec.
    let register =
        || unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    match *OUTCOME.get_or_init(register) {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}

extern "C" fn before() {
    FORKS_BEGUN.fetch_add(1, SeqCst);
}

extern "C" fn in_parent() {
    FORKS_ENDED.fetch_add(1, SeqCst);
}

extern "C" fn in_child() {
    FORKS_ENDED.store(FORKS_BEGUN.load(Relaxed), Relaxed);
    GENERATION.fetch_add(1, Relaxed);
    for slot in SOCKETS.iter().filter(|slot| slot.load(Relaxed) != VACANT) {
        // SAFETY: the socket's owner is alive, and is left an open descriptor to close.
        unsafe {
            let blank = libc::open(c"/".as_ptr(), libc::O_PATH | libc::O_CLOEXEC);
            libc::dup3(blank, slot.swap(VACANT, Relaxed), libc::O_CLOEXEC);
            libc::close(blank);
        }
    }
}

#[test]
fn a_child_that_is_forked_in_the_middle_of_a_join_gets_no_copy() {
    use std::io::Read;
    use std::os::unix::net::UnixListener;

    use mesh_core::{GroupSpec, MemberSet};
    use nix::unistd::{ForkResult, fork};

    let dir = tempfile::tempdir().unwrap();
    let listener = UnixListener::bind(dir.path().join(meshd_base::run_dir::CONTROL)).unwrap();
    let spec = GroupSpec::new("group", MemberSet::first(1), 8);
    let joiner = std::thread::spawn(move || crate::attached::Participant::join(&dir, &spec).err());
    let (mut daemon, _) = listener.accept().unwrap();
    // SAFETY: the child only sleeps until it is killed.
    let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
        // SAFETY: neither call takes a lock.
        unsafe { libc::_exit(libc::sleep(600).cast_signed()) }
    };
    super::call::refuse(&daemon, "not now").unwrap();
    daemon.shutdown(std::net::Shutdown::Write).unwrap();
    let refusal = joiner.join();
    daemon.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    let end = daemon.read_to_end(&mut Vec::new());
    nix::sys::signal::kill(child, nix::sys::signal::SIGKILL).unwrap();
    nix::sys::wait::waitpid(child, None).unwrap();
    assert!(refusal.unwrap().is_some() && end.is_ok(), "{end:?}");
}
