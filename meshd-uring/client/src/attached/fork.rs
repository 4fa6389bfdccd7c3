//! Keeps a participant out of forked children.
//!
//! The daemon learns of a participant's death from its socket. A child that held a copy, such as a
//! data loader's worker, would keep the dead one in its group and stall everyone.

use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU32};

use mesh_core::limits::{MAX_GROUPS, MAX_MEMBERS};
use meshd_base::Error;
use nix::libc;

const VACANT: RawFd = -1;

/// Room for every place in a fleet. A child's handler can take no lock, so these are atomics.
static SOCKETS: [AtomicI32; MAX_MEMBERS * MAX_GROUPS] = [const { AtomicI32::new(VACANT) }; _];
/// How many forks lie between the first process and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// While it lives, children lose their copy of a socket. It must be dropped before the socket.
pub struct Uninherited {
    slot: &'static AtomicI32,
    generation: u32,
}

impl Uninherited {
    pub fn new(socket: &UnixStream) -> Result<Self, Error> {
        static REGISTERED: OnceLock<bool> = OnceLock::new();
        // SAFETY: the handler makes only calls that are safe between fork and exec.
        let register = || unsafe { libc::pthread_atfork(None, None, Some(in_child)) } == 0;
        let claim = |slot: &&AtomicI32| {
            slot.compare_exchange(VACANT, socket.as_raw_fd(), Relaxed, Relaxed).is_ok()
        };
        let slot = REGISTERED.get_or_init(register).then(|| SOCKETS.iter().find(claim));
        let slot = slot.flatten().ok_or_else(|| {
            Error::Setup(
                "this process has no room for another group or port; leave one first".into(),
            )
        })?;
        Ok(Self { slot, generation: GENERATION.load(Relaxed) })
    }

    pub fn check(&self) -> Result<(), Error> {
        let is_ours = self.generation == GENERATION.load(Relaxed);
        is_ours.then_some(()).ok_or(Error::Misuse(
            "it belongs to the process that this one was forked from; open or join after the fork",
        ))
    }
}

impl Drop for Uninherited {
    fn drop(&mut self) {
        if self.check().is_ok() {
            self.slot.store(VACANT, Relaxed);
        }
    }
}

extern "C" fn in_child() {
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
