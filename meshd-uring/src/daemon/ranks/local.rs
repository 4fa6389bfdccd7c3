//! The daemon's end of one rank on its member.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use mesh_core::Instant;
use meshd_base::rank_page::RankPage;
use meshd_client::control::frame;
use meshd_client::ranks::protocol::{Awaited, Blame, Decision, Notice, Seated};
use rustix::net::{Shutdown, shutdown};

/// Of one notice, so that a socket takes it whole.
const RANKS_IN_A_NOTICE: usize = 128;

#[derive(Clone, Copy)]
pub(super) struct Vote {
    pub generation: u64,
    pub is_done: bool,
    pub admits: bool,
}

pub(super) struct Local {
    pub rank: u32,
    pub progress: u64,
    pub page: Arc<RankPage>,
    pub page_file: Arc<OwnedFd>,
    pub arrived_at: Instant,
    pub vote: Option<Vote>,
    pub waits_for: Option<Awaited>,
    /// It has said so, and its hanging up is no loss.
    pub is_leaving: bool,
    /// It has been told that it is out, and has no seat to keep.
    pub is_dismissed: bool,
    socket: Arc<OwnedFd>,
    unsent: VecDeque<(Notice, Vec<Arc<OwnedFd>>)>,
    told_ranks: Arc<[Seated]>,
    told_blame: Option<Blame>,
}

impl Local {
    pub(super) fn new(
        now: Instant,
        rank: u32,
        progress: u64,
        socket: BorrowedFd<'_>,
    ) -> io::Result<Self> {
        let (page, page_file) = RankPage::create()?;
        let (page, socket) = (Arc::new(page), Arc::new(socket.try_clone_to_owned()?));
        let watched = (page.clone(), socket.clone());
        // Without this thread, a kill is only noticed later.
        let _ = meshd_base::threads::spawn(move || {
            watched.0.await_end_of_life();
            shutdown(&watched.1, Shutdown::Read)
        });
        Ok(Self {
            rank,
            progress,
            page,
            page_file: page_file.into(),
            arrived_at: now,
            vote: None,
            waits_for: None,
            is_leaving: false,
            is_dismissed: false,
            socket,
            unsent: VecDeque::new(),
            told_ranks: Arc::default(),
            told_blame: None,
        })
    }

    pub(super) fn tell(&mut self, notice: Notice, files: Vec<Arc<OwnedFd>>) {
        if !self.is_dismissed {
            self.unsent.push_back((notice, files));
        }
    }

    pub(super) fn tell_decision(&mut self, decision: Decision, ranks: &Arc<[Seated]>) {
        if std::mem::replace(&mut self.told_ranks, ranks.clone()) != *ranks {
            for some in ranks.chunks(RANKS_IN_A_NOTICE) {
                self.tell(Notice::Ranks(some.into()), Vec::new());
            }
        }
        self.tell(Notice::Decided(decision), Vec::new());
    }

    /// `None` is for a rank that does not wait, and has forgotten the last.
    pub(super) fn tell_blame(&mut self, blame: Option<Blame>) {
        if let Some(blame) = blame.clone().filter(|_| blame != self.told_blame) {
            self.tell(Notice::Blame(blame), Vec::new());
        }
        self.told_blame = blame;
    }

    pub(super) fn dismiss(&mut self, notice: Notice) {
        self.tell(notice, Vec::new());
        self.is_dismissed = true;
    }

    pub(super) fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Sends what the socket takes.
    pub(super) fn flush(&mut self) {
        while let Some((notice, files)) = self.unsent.front() {
            let files: Vec<_> = files.iter().map(AsFd::as_fd).collect();
            match frame::send_with_files(&self.socket, notice, &files) {
                // The rank has gone, and the next receive will say so.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => self.unsent.clear(),
                Err(_) => break,
                Ok(()) => _ = self.unsent.pop_front(),
            }
        }
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        self.page.end_life();
    }
}
