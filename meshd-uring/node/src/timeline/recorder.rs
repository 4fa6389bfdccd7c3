//! The flight recorder: a row of times for each of a group's latest rounds.
//!
//! It lies in shared memory, so a helper copies it with no help from the loop. A row's first word
//! is its round, and is 0 while the rest is written.

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::time::SystemTime;

use mesh_core::limits::MAX_MEMBERS;
use mesh_core::{Completion, Instant, MemberId, MemberSet};
use meshd_base::clock;
use meshd_base::memory::Shared;
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

/// The latest rounds. After them comes a row for each member: the round of the worst wait for it.
const RECORDED_ROUNDS: usize = 4096;
/// The round, its epoch, its start, its end and who is in its result. The arrivals follow.
const FIXED_WORDS: usize = 5;

/// Which recorder it is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Label {
    /// Ascends at each member.
    pub number: u64,
    pub group: String,
    pub roster_size: usize,
}

impl Label {
    fn width(&self) -> usize {
        FIXED_WORDS + self.roster_size.min(MAX_MEMBERS)
    }

    fn rows(&self) -> usize {
        RECORDED_ROUNDS + self.roster_size.min(MAX_MEMBERS)
    }

    fn row<'a>(&self, memory: &'a Shared, index: usize) -> &'a [AtomicU64] {
        memory.long_words(8 * index * self.width(), self.width())
    }
}

pub struct Recorder {
    pub label: Label,
    pub file: OwnedFd,
    memory: Shared,
    next: usize,
}

pub(super) struct OpenRow<'a> {
    words: &'a [AtomicU64],
    round: u64,
    index: usize,
}

impl Recorder {
    pub(super) fn new(number: u64, group: &str, roster_size: usize) -> io::Result<Self> {
        let label = Label { number, group: group.into(), roster_size };
        let (memory, file) = Shared::create("mesh-recorder", 8 * label.rows() * label.width())?;
        Ok(Self { label, file, memory, next: 0 })
    }

    pub(super) fn open(&mut self, round: &Completion, start: Instant, end: Instant) -> OpenRow<'_> {
        let index = self.next;
        self.next = (index + 1) % RECORDED_ROUNDS;
        let fixed = [round.epoch.0, start.0, end.0, round.participants.bits()];
        self.fill(index, round.round.0, fixed.into_iter().chain(std::iter::repeat(0)))
    }

    fn fill(&self, index: usize, round: u64, values: impl Iterator<Item = u64>) -> OpenRow<'_> {
        let words = self.label.row(&self.memory, index);
        words[0].store(0, Relaxed);
        fence(Release);
        words[1..].iter().zip(values).for_each(|(word, value)| word.store(value, Relaxed));
        OpenRow { words, round, index }
    }

    /// Keeps a row past its turn, as the worst of `member`.
    pub(super) fn pin(&self, index: usize, member: MemberId) {
        let mut values = self.label.row(&self.memory, index).iter().map(|word| word.load(Relaxed));
        let round = values.next().unwrap_or_default();
        self.fill(RECORDED_ROUNDS + member.index(), round, values).close();
    }

    pub fn copy(&self, member: MemberId) -> Recording {
        Recording::of(member, self.label.clone(), &self.memory)
    }
}

impl OpenRow<'_> {
    pub(super) fn set_arrival(&mut self, member: MemberId, at: Instant) {
        self.words[FIXED_WORDS + member.index()].store(at.0, Relaxed);
    }

    /// Returns its index.
    pub(super) fn close(self) -> usize {
        self.words[0].store(self.round, Release);
        self.index
    }
}

/// A copy of one member's recorder of one group.
#[derive(Serialize, Deserialize)]
pub struct Recording {
    pub member: usize,
    pub label: Label,
    /// That member's wall clock less its monotonic one.
    pub wall_ahead_ns: i64,
    #[serde(skip)]
    words: Vec<u64>,
}

/// One round at one member, in nanoseconds on that member's clock.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub round: u64,
    pub epoch: u64,
    pub start: i64,
    pub end: i64,
    pub participants: MemberSet,
    arrivals: &'a [u64],
}

impl Row<'_> {
    pub(super) fn arrival(&self, member: usize) -> Option<i64> {
        self.arrivals.get(member).filter(|&&at| at != 0).map(|at| at.cast_signed())
    }

    pub(super) fn arrivals(&self) -> impl Iterator<Item = (usize, i64)> {
        (0..self.arrivals.len()).filter_map(|member| Some((member, self.arrival(member)?)))
    }
}

impl Recording {
    /// A row that is written meanwhile is left blank.
    pub fn of(member: MemberId, label: Label, memory: &Shared) -> Self {
        let mut words = vec![0; label.rows() * label.width()];
        for (index, copy) in words.chunks_mut(label.width()).enumerate() {
            let row = label.row(memory, index);
            let round = row[0].load(Acquire);
            copy.iter_mut().zip(row).for_each(|(copy, word)| *copy = word.load(Relaxed));
            fence(Acquire);
            copy[0] = if row[0].load(Relaxed) == round { round } else { 0 };
        }
        let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let wall_ahead_ns = i64::try_from(wall).unwrap_or(0) - clock::now().0.cast_signed();
        Self { member: member.index(), label, wall_ahead_ns, words }
    }

    /// In no order, and a pinned one may come twice.
    pub(super) fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        self.words.chunks(self.label.width()).filter_map(|words| {
            let (&[round, epoch, start, end, participants], arrivals) =
                words.split_first_chunk()?;
            let (start, end) = (start.cast_signed(), end.cast_signed());
            let participants = MemberSet::from_bits(participants);
            (round != 0).then_some(Row { round, epoch, start, end, participants, arrivals })
        })
    }

    /// They are not in its JSON, and follow that raw.
    pub fn write_rows(&self, mut to: impl Write) -> io::Result<()> {
        to.write_all(self.words.as_bytes())
    }

    pub fn read_rows(mut self, mut from: impl Read) -> io::Result<Self> {
        self.words = vec![0; self.label.rows() * self.label.width()];
        from.read_exact(self.words.as_mut_bytes()).map(|()| self)
    }

    #[cfg(test)]
    pub(super) fn with_rows(member: usize, rows: impl Iterator<Item = [u64; 7]>) -> Self {
        let label = Label { number: 1, group: "g".into(), roster_size: 2 };
        Self { member, label, wall_ahead_ns: 0, words: rows.flatten().collect() }
    }
}
