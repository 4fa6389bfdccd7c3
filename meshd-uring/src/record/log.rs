//! The log's recent entries, in memory. So Raft never waits for the disk, which follows behind.

use std::collections::VecDeque;

use raft::eraftpb::{Entry, HardState, Snapshot, SnapshotMetadata};
use raft::{GetEntriesContext, RaftState, Storage, StorageError};

/// What an entry takes beyond its data.
const OVERHEAD: usize = size_of::<Entry>();

pub(super) struct Log {
    /// The index and the term of the entry before the first.
    base: (u64, u64),
    entries: VecDeque<Entry>,
    bytes: usize,
    hard_state: HardState,
    /// Where the database is, once the disk has done all that it was given.
    pub applied: SnapshotMetadata,
}

impl Log {
    /// `entries` follow each other, and may begin before `applied`.
    pub(super) fn new(
        mut hard_state: HardState,
        applied: SnapshotMetadata,
        entries: &[Entry],
    ) -> Self {
        let (base, entries) = match entries {
            [first, rest @ ..] if first.index <= applied.index => ((first.index, first.term), rest),
            _ => ((applied.index, applied.term), entries),
        };
        hard_state.commit = hard_state.commit.max(applied.index);
        let mut this = Self { base, entries: VecDeque::new(), bytes: 0, hard_state, applied };
        this.append(entries);
        this
    }

    /// Whether it is still as its record was founded.
    pub(super) fn is_blank(&self) -> bool {
        self.entries.is_empty() && self.base.0 <= 1
    }

    /// They replace any with their indices, and all after those.
    pub(super) fn append(&mut self, entries: &[Entry]) {
        let Some(first) = entries.first() else { return };
        while let Some(old) = self.entries.pop_back_if(|last| last.index >= first.index) {
            self.bytes -= old.data.len() + OVERHEAD;
        }
        self.bytes += entries.iter().map(|it| it.data.len() + OVERHEAD).sum::<usize>();
        self.entries.extend(entries.iter().cloned());
    }

    pub(super) fn reset(&mut self, snapshot: SnapshotMetadata) {
        *self = Self::new(HardState::default(), snapshot, &[]);
    }

    /// Drops entries up to `index` for as long as it has over `bytes`. Gives the last that went.
    pub(super) fn compact(&mut self, index: u64, bytes: usize) -> Option<u64> {
        let before = self.base;
        while self.bytes > bytes
            && let Some(old) = self.entries.pop_front_if(|first| first.index <= index)
        {
            self.bytes -= old.data.len() + OVERHEAD;
            self.base = (old.index, old.term);
        }
        (self.base != before).then_some(self.base.0)
    }

    fn position(&self, index: u64) -> raft::Result<usize> {
        let position = index.checked_sub(self.base.0 + 1).ok_or(StorageError::Compacted)?;
        Ok(usize::try_from(position).map_err(|_| StorageError::Unavailable)?)
    }
}

impl Storage for Log {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(RaftState::new(self.hard_state.clone(), self.applied.get_conf_state().clone()))
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        let (most, mut size) = (max_size.into().unwrap_or(u64::MAX), 0);
        let fits = |entry: &&Entry| {
            let is_first = size == 0;
            size += (entry.data.len() + OVERHEAD) as u64;
            is_first || size <= most
        };
        let all = self.entries.range(self.position(low)?..self.position(high)?);
        Ok(all.take_while(fits).cloned().collect())
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        if index == self.base.0 {
            return Ok(self.base.1);
        }
        Ok(self.entries.get(self.position(index)?).ok_or(StorageError::Unavailable)?.term)
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.base.0 + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.base.0 + self.entries.len() as u64)
    }

    /// Only its place in the log. The database goes by a stream of its own.
    fn snapshot(&self, _: u64, _: u64) -> raft::Result<Snapshot> {
        Ok(Snapshot { metadata: Some(self.applied.clone()).into(), ..Snapshot::default() })
    }
}
