//! The results that a late participant has yet to take, the oldest first.

use std::collections::VecDeque;

use mesh_core::mailbox::Reply;

/// In bytes. A participant that falls further behind is dropped.
const MAX_BACKLOG: usize = 32 << 20;
/// What a round counts for beside its result, so that empty ones add up too.
const OVERHEAD: usize = 512;

pub(super) struct Missed {
    pub reply: Reply,
    pub lengths: Vec<u32>,
    pub result: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Backlog {
    rounds: VecDeque<Missed>,
    bytes: usize,
}

impl Backlog {
    pub(super) fn is_empty(&self) -> bool {
        self.rounds.is_empty()
    }

    pub(super) fn has_room_for(&self, result: &[u8]) -> bool {
        self.bytes + OVERHEAD + result.len() <= MAX_BACKLOG
    }

    pub(super) fn push(&mut self, missed: Missed) {
        self.bytes += OVERHEAD + missed.result.len();
        self.rounds.push_back(missed);
    }

    pub(super) fn pop(&mut self) -> Option<Missed> {
        self.rounds.pop_front().inspect(|missed| self.bytes -= OVERHEAD + missed.result.len())
    }
}
