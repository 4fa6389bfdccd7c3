//! Copies that another core is to read, with whichever kind of store gets them there sooner.
//!
//! An ordinary store first takes its line back from the reader's cache. Between *far* cores, which share no
//! cache, that takes several times as long as a non-temporal store, after which the reader finds the line in memory.
//! A *trial* times both now and then, since threads move, and a virtual machine's topology is made up.

#![allow(unsafe_code)]

use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use crate::clock;
use crate::copy::{
    Source, copy, copy_non_temporal, copy_slice, copy_twice, has_non_temporal_stores,
};
use crate::memory::Shared;

/// A shorter copy is always ordinary: it is too short to time, or to make up for a fence.
const SHORTEST: usize = 8 << 10;
/// The most that a trial copies in each way.
const SAMPLE: usize = 16 << 10;
/// So the slower way gets under 1% of the bytes.
const BYTES_PER_TRIAL: usize = 2 << 20;
const MOST_VOTES: u8 = 3;

/// For the copies into one buffer, whose readers stay the same.
#[derive(Default)]
pub struct AdaptiveCopy {
    since_trial: usize,
    /// For non-temporal stores. It saturates, so that one disturbed trial does not turn a settled choice.
    votes: u8,
}

impl AdaptiveCopy {
    /// As `copy_from_slice`.
    #[inline]
    pub fn copy_slice(&mut self, to: &mut [u8], from: &[u8]) {
        assert_eq!(to.len(), from.len());
        // SAFETY: both are that long, and apart.
        unsafe { self.copy(to.as_mut_ptr(), from.as_ptr(), from.len()) }
    }

    /// As [`Shared::write`].
    #[inline]
    pub fn write(&mut self, memory: &Shared, offset: usize, bytes: &[u8]) {
        let to = memory.region(offset, bytes.len()).cast();
        // SAFETY: both are that long, and bytes that are borrowed are not among those that are written.
        unsafe { self.copy(to, bytes.as_ptr(), bytes.len()) }
    }

    /// Likewise, with an ordinary copy in `kept`. The two are equal even if another process writes to `bytes`.
    pub fn write_and_keep(
        &mut self,
        memory: &Shared,
        offset: usize,
        bytes: &[u8],
        kept: &mut [u8],
    ) {
        let mut done = 0;
        if self.is_non_temporal() && bytes.len() >= SHORTEST {
            let is_trial_due = self.since_trial + bytes.len() >= BYTES_PER_TRIAL;
            done = bytes.len().saturating_sub(if is_trial_due { 2 * SAMPLE } else { 0 });
            self.count(done);
            let to = memory.region(offset, done).cast();
            // SAFETY: as in `write`.
            unsafe { copy_twice(to, &mut kept[..done], &bytes[..done]) }
        }
        copy_slice(&mut kept[done..], &bytes[done..]);
        self.write(memory, offset + done, &kept[done..]);
    }

    /// # Safety
    /// As for [`copy_non_temporal`].
    #[inline]
    pub unsafe fn copy(&mut self, to: *mut u8, from: *const u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { if len < SHORTEST { copy(to, from, len) } else { self.copy_long(to, from, len) } }
    }

    /// # Safety
    /// As for [`copy_non_temporal`].
    unsafe fn copy_long(&mut self, to: *mut u8, from: *const u8, len: usize) {
        // SAFETY: each range below is within the caller's.
        let copy_range = |is_non_temporal, at, len| unsafe {
            if is_non_temporal {
                copy_non_temporal(to.add(at), from.add(at), len, Source::Kept);
            } else {
                copy(to.add(at), from.add(at), len);
            }
        };
        self.count(len);
        if self.since_trial < BYTES_PER_TRIAL {
            return copy_range(self.is_non_temporal(), 0, len);
        }
        // The samples come last, since the start of a copy is slower either way.
        let sample = SAMPLE.min(len / 2);
        copy_range(self.is_non_temporal(), 0, len - 2 * sample);
        let ordinary = time(|| copy_range(false, len - 2 * sample, sample));
        let non_temporal = time(|| copy_range(true, len - sample, sample));
        self.vote(looks_far(ordinary, non_temporal));
        self.since_trial = 0;
    }

    /// With only one kind of store, no trial is ever due.
    fn count(&mut self, len: usize) {
        self.since_trial += if has_non_temporal_stores() { len } else { 0 };
    }

    /// Takes a trial's outcome. Tests make up their own.
    pub fn vote(&mut self, is_for_non_temporal: bool) {
        self.votes = if is_for_non_temporal {
            MOST_VOTES.min(self.votes + 1)
        } else {
            self.votes.saturating_sub(1)
        };
    }

    /// Whether long copies go that way now.
    #[inline]
    pub fn is_non_temporal(&self) -> bool {
        self.votes > MOST_VOTES / 2
    }
}

/// There is no margin: when memory is busy, non-temporal stores win only narrowly even for a far reader.
fn looks_far(ordinary: Duration, non_temporal: Duration) -> bool {
    non_temporal < ordinary
}

/// From when the earlier stores have taken effect until those of `work` have.
fn time(work: impl FnOnce()) -> Duration {
    fence(Ordering::SeqCst);
    let began = clock::now();
    work();
    fence(Ordering::SeqCst);
    clock::now() - began
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_writes_just_its_range_with_either_store_and_during_a_trial() {
        let from: Vec<u8> = (1..=251).cycle().take(3 * SAMPLE).collect();
        let (memory, _file) = Shared::create("test", 4 * SAMPLE).unwrap();
        let lengths = [0, SHORTEST - 1, SHORTEST, SHORTEST + 33, 2 * SAMPLE, 3 * SAMPLE - 1];
        let states = [(0, 0), (0, MOST_VOTES), (BYTES_PER_TRIAL, 0), (BYTES_PER_TRIAL, MOST_VOTES)];
        for (len, (since_trial, votes)) in
            lengths.iter().flat_map(|&len| states.map(|it| (len, it)))
        {
            for (offset, keeps) in [(64, false), (64, true), (65, false), (65, true)] {
                let mut copier = AdaptiveCopy { since_trial, votes };
                let (mut found, mut kept) = (vec![0; memory.len()], vec![0; len]);
                memory.write(0, &found);
                if keeps {
                    copier.write_and_keep(&memory, offset, &from[1..=len], &mut kept);
                    assert!(kept == from[1..=len]);
                } else {
                    copier.write(&memory, offset, &from[1..=len]);
                }
                memory.read(0, &mut found);
                let after = vec![0; memory.len() - offset - len];
                assert!(
                    found == [&vec![0; offset], &from[1..=len], &after].concat(),
                    "{len} bytes"
                );
            }
        }
    }

    #[test]
    fn trials_go_on_whichever_way_the_bytes_are_copied() {
        let (memory, _file) = Shared::create("test", SAMPLE).unwrap();
        for (votes, keeps) in [(0, false), (0, true), (MOST_VOTES, false), (MOST_VOTES, true)] {
            let mut copier = AdaptiveCopy { since_trial: 0, votes };
            for _ in 0..=BYTES_PER_TRIAL / SAMPLE {
                match keeps {
                    true => copier.write_and_keep(&memory, 0, &[1; SAMPLE], &mut [0; SAMPLE]),
                    false => copier.write(&memory, 0, &[1; SAMPLE]),
                }
            }
            assert_eq!(copier.since_trial, if has_non_temporal_stores() { SAMPLE } else { 0 });
        }
    }

    /// Times of 16 KiB on a Zen 3.
    #[test]
    fn a_far_reader_looks_far_and_a_near_one_only_once_the_lines_have_left_the_cache() {
        let looks_far = |times: [u64; 2]| {
            let [ordinary, non_temporal] = times.map(Duration::from_nanos);
            looks_far(ordinary, non_temporal)
        };
        let (far, far_and_busy) = ([2405, 1132], [2315, 2024]);
        let (near, near_and_uncached) = ([431, 1002], [1890, 1470]);
        assert_eq!([far, far_and_busy].map(looks_far), [true, true]);
        assert_eq!([near, near_and_uncached].map(looks_far), [false, true]);
    }

    #[test]
    fn it_takes_two_trials_to_turn_a_settled_choice() {
        let mut copier = AdaptiveCopy::default();
        let choices = [1, 0, 1, 1, 1, 1, 0, 1, 0, 0].map(|outcome| {
            copier.vote(outcome == 1);
            u8::from(copier.is_non_temporal())
        });
        assert_eq!(choices, [0, 0, 0, 1, 1, 1, 1, 1, 1, 0]);
    }
}
