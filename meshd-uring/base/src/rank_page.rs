//! The words by which a rank, its daemon and the ranks beside it wake each other.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::time::Duration;

use mesh_core::{MemberId, MemberSet};
use nix::libc;
use rustix::thread::futex::{self, Flags, OWNER_DIED, Timespec, WAITERS};

use crate::memory::Shared;

/// A count of wake-ups, times two. It is odd while a thread of the rank wants the next.
const DOORBELL: usize = 0;
/// The members to which the rank has new bytes or room to report.
const NEWS: usize = 64;
/// The core on which the rank last had news, plus one.
const CORE: usize = 72;
const DAEMON_ASLEEP: usize = 128;
/// A robust futex, which the kernel marks as the rank begins to die.
const LIFE: usize = 192;
const LEN: usize = 256;

const EVERYONE: u32 = i32::MAX.cast_unsigned();

pub struct RankPage(Shared);

impl RankPage {
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        Shared::create("mesh-rank", LEN).map(|(memory, file)| (Self(memory), file))
    }

    pub fn map(file: &OwnedFd) -> io::Result<Self> {
        Shared::map(file, LEN).map(Self)
    }

    /// Asks for the next wake-up. The caller looks for work once more, and then [sleeps](Self::sleep).
    pub fn arm(&self) -> u32 {
        let armed = self.0.word(DOORBELL).fetch_or(1, SeqCst) | 1;
        fence(SeqCst);
        armed
    }

    pub fn sleep(&self, armed: u32, longest: Duration) {
        let longest = Timespec::try_from(longest).ok();
        let _ = futex::wait(self.0.word(DOORBELL), Flags::empty(), armed, longest.as_ref());
    }

    /// Wakes the rank's threads that sleep.
    #[inline]
    pub fn ring(&self) {
        fence(SeqCst);
        let word = self.0.word(DOORBELL);
        let seen = word.load(Relaxed);
        if seen & 1 == 1
            && word.compare_exchange(seen, seen.wrapping_add(1), SeqCst, Relaxed).is_ok()
        {
            let _ = futex::wake(word, Flags::empty(), EVERYONE);
        }
    }

    fn news(&self) -> &AtomicU64 {
        &self.0.long_words(NEWS, 1)[0]
    }

    /// Has the daemon look at the fifos with `member`. Says whether the caller must wake it.
    #[inline]
    pub fn post_news(&self, member: MemberId) -> bool {
        // On Arm, only the C library knows it without a system call.
        let core = nix::sched::sched_getcpu().ok().and_then(|core| (core + 1).try_into().ok());
        let core = core.unwrap_or(0);
        self.0.word(CORE).store(core, Relaxed);
        self.news().fetch_or(1 << member.index(), SeqCst);
        let asleep = self.0.word(DAEMON_ASLEEP);
        asleep.load(SeqCst) != 0 && asleep.swap(0, Relaxed) != 0
    }

    #[inline]
    pub fn take_news(&self) -> MemberSet {
        let has_any = self.news().load(Relaxed) != 0;
        MemberSet::from_bits(if has_any { self.news().swap(0, SeqCst) } else { 0 })
    }

    /// Where the rank last had news, as it claims.
    #[inline]
    pub fn core(&self) -> Option<usize> {
        (self.0.word(CORE).load(Relaxed) as usize).checked_sub(1)
    }

    /// Whether the daemon has yet to take some.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.news().load(Relaxed) != 0
    }

    /// Says whether there is news already.
    pub fn set_daemon_asleep(&self, asleep: bool) -> bool {
        self.0.word(DAEMON_ASLEEP).store(asleep.into(), SeqCst);
        self.news().load(SeqCst) != 0
    }

    /// Runs `work` on a thread that holds no robust mutex, and ends the rank's life if that thread dies.
    ///
    /// A killed process closes its sockets only after it has freed its memory, which can take a second.
    /// The kernel marks a robust futex before that.
    pub fn live_while(&self, work: impl FnOnce()) {
        /// `struct robust_list_head`, followed by its one entry.
        #[repr(C)]
        struct List {
            first: *const (),
            futex_offset: isize,
            pending: *const (),
            entry: *const (),
        }
        let word = self.0.word(LIFE);
        let null = ptr::null();
        let mut list = List { first: null, futex_offset: 0, pending: null, entry: null };
        (list.first, list.entry) = ((&raw const list.entry).cast(), (&raw const list).cast());
        list.futex_offset = word.as_ptr().addr().wrapping_sub(list.first.addr()).cast_signed();
        word.fetch_or(nix::unistd::gettid().as_raw().cast_unsigned() | WAITERS, SeqCst);
        // SAFETY: the kernel only reads the list, and is told before it goes.
        let register = |list: *const List| unsafe {
            libc::syscall(libc::SYS_set_robust_list, list, std::mem::offset_of!(List, entry))
        };
        register(&raw const list);
        work();
        register(ptr::null());
    }

    pub fn await_end_of_life(&self) {
        let word = self.0.word(LIFE);
        while let seen = word.load(Acquire)
            && seen & OWNER_DIED == 0
        {
            let _ = futex::wait(word, Flags::empty(), seen, None);
        }
    }

    pub fn end_life(&self) {
        self.0.word(LIFE).fetch_or(OWNER_DIED, SeqCst);
        let _ = futex::wake(self.0.word(LIFE), Flags::empty(), EVERYONE);
    }
}

#[test]
fn the_kernel_ends_the_life_of_a_process_that_is_killed() {
    use nix::sys::signal::{Signal, raise};
    use nix::unistd::{ForkResult, fork};

    let (page, _file) = RankPage::create().unwrap();
    // SAFETY: the child makes only system calls, and never returns.
    let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
        page.live_while(|| _ = raise(Signal::SIGKILL));
        std::process::abort();
    };
    nix::sys::wait::waitpid(child, None).unwrap();
    assert_ne!(page.0.word(LIFE).load(Acquire) & OWNER_DIED, 0);
    page.await_end_of_life();
}
