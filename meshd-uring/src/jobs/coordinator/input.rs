//! The coordinator's standard input, read one piece ahead of the slowest rank that takes it.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use mesh_core::MemberSet;
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::stdio::stdin;

/// Under what the allocator maps anew for each.
const PIECE: usize = 120 << 10;
const BACKGROUND_PERIOD: Duration = Duration::from_millis(200);

pub(super) struct Input {
    /// The members that want more, and those of them that have yet to pass the last piece on.
    pub readers: MemberSet,
    pub busy: MemberSet,
}

impl Input {
    fn is_wanted(&self) -> bool {
        !self.readers.is_empty() && self.busy.is_empty()
    }

    /// Reading a terminal from there would stop the coordinator.
    fn is_in_background() -> bool {
        rustix::termios::tcgetpgrp(stdin()).is_ok_and(|group| group != rustix::process::getpgrp())
    }

    pub(super) fn file(&self) -> Option<BorrowedFd<'static>> {
        (self.is_wanted() && !Self::is_in_background()).then(stdin)
    }

    /// No signal tells a running process that it was brought to the foreground.
    pub(super) fn due_at(&self) -> Option<Instant> {
        (self.is_wanted() && Self::is_in_background()).then(|| Instant::now() + BACKGROUND_PERIOD)
    }

    /// The next piece, which is empty at the end, and who gets it.
    pub(super) fn read(&mut self) -> Option<(MemberSet, Result<Vec<u8>, Errno>)> {
        let (file, mut piece) = (
            self.file().filter(crate::supervise::channel::is_readable)?,
            Vec::with_capacity(PIECE),
        );
        let read = rustix::io::read(file, spare_capacity(&mut piece));
        if let Err(Errno::AGAIN | Errno::INTR) = read {
            return None;
        }
        self.busy = self.readers;
        Some((self.readers, read.map(|_| piece)))
    }

    pub(super) fn taken(&mut self, member: mesh_core::MemberId, wants_more: bool) {
        self.busy.take(member);
        if !wants_more {
            self.readers.take(member);
        }
    }
}
