//! A ring of records in shared memory, with one writer and one reader.
//!
//! A record starts on a cache line. It is the length of a frame as a `u32`, the frame, and from the next
//! line on the frame's trailer. The reader watches that length, so a short record costs it one miss.
//! For that, the writer clears the length of the next record before it sets the length of this one.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use mesh_core::Malformed;
use meshd_base::adaptive_copy::AdaptiveCopy;
use meshd_base::memory::Shared;

const LINE: usize = 64;
const LENGTH_LEN: usize = 4;
/// In place of a length: the next record is at the ring's start.
const WRAP: u32 = u32::MAX;
/// The room for a frame and its trailer. The reader copies one piece while the writer copies the next.
const PIECE: usize = (32 << 10) + LINE;
/// What a record may take beyond that room, with a reference before it and the next record's length.
const SLACK: usize = 4 * LINE;
/// While their readers keep up, a member's short records use about this much together, which stays in the cache.
const WARM: usize = 16 << 10;
/// Each wrap costs both ends a miss, so no ring wraps before most of its first page is used. That has 60
/// lines, of which the last are for a record that begins here, and for what is prefetched behind it.
const LEAST_WARM: usize = 54 * LINE;
/// Records with such a trailer go round the whole ring. A write to lines that are still in the reader's cache
/// takes several times as long as one to lines that have left it.
const LONG_TRAILER: usize = 1024;

/// Where a ring lies in the mapping.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub start: usize,
    /// A power of two.
    pub len: usize,
    /// Of the `u64` in which the reader counts the bytes that it is done with.
    pub cursor: usize,
    /// Of the `u32` in which the reader says that it sleeps.
    pub sleeper: usize,
}

impl Place {
    /// How far into the ring a count of bytes leads.
    fn wrapped(&self, count: usize) -> usize {
        count & (self.len - 1)
    }

    /// In place of [`PIECE`] between far cores, where each record costs both ends some slow misses.
    pub(super) fn longest_piece(&self) -> usize {
        PIECE.max(self.len / 4 + LINE)
    }
}

pub(super) struct Writer {
    pub place: Place,
    /// Its share of [`WARM`].
    warm: usize,
    /// A record has had a long trailer since the last wrap.
    has_long: bool,
    written: usize,
    /// The reader's count, when we last looked.
    read: usize,
    pub copier: AdaptiveCopy,
}

impl Writer {
    pub(super) fn new(place: Place, peers: usize) -> Self {
        let (warm, copier) = ((WARM / peers).max(LEAST_WARM), AdaptiveCopy::default());
        Self { place, warm, has_long: false, written: 0, read: 0, copier }
    }

    /// Bytes that it has written.
    pub(super) fn count(&self) -> usize {
        self.written
    }

    fn free(&self) -> usize {
        self.place.len - (self.written - self.read)
    }

    fn left_before_end(&self) -> usize {
        self.place.len - self.place.wrapped(self.written)
    }

    fn look(&mut self, memory: &Shared) {
        let read = memory.long_words(self.place.cursor, 1)[0].load(Acquire);
        self.read = usize::try_from(read).unwrap_or(0).clamp(self.read, self.written);
    }

    /// Goes back to the start, unless the reader is still there.
    fn wrap(&mut self, memory: &Shared) -> bool {
        let at = self.place.wrapped(self.written);
        let may_wrap = self.free() >= self.left_before_end() + LINE;
        if may_wrap {
            memory.word(self.place.start).store(0, Relaxed);
            memory.word(self.place.start + at).store(WRAP, Release);
            self.written += self.left_before_end();
            self.has_long = false;
        }
        may_wrap
    }

    /// Before a burst of records. Until the reader has seen a wrap, there is only the room before it. A long
    /// part would wait for that.
    pub(super) fn keep_warm(&mut self, memory: &Shared) {
        if self.place.wrapped(self.written) >= self.warm && !self.has_long {
            self.look(memory);
            if self.written - self.read < self.warm / 2 {
                self.wrap(memory);
            }
        }
    }

    /// The lines of a short record, and that of the next record's length.
    #[inline]
    pub(super) fn prefetch(&self, memory: &Shared) {
        let start = self.place.start + self.place.wrapped(self.written);
        (0..3).for_each(|line| memory.prefetch_for_writing(start + line * LINE));
    }

    /// The most that the next frame and its trailer may have.
    pub(super) fn room(&mut self, memory: &Shared) -> usize {
        let piece = if self.copier.is_non_temporal() { self.place.longest_piece() } else { PIECE };
        if self.free() < 2 * (piece + SLACK) {
            self.look(memory);
        }
        if self.left_before_end() < PIECE + SLACK && !self.wrap(memory) {
            return 0;
        }
        self.free().min(self.left_before_end()).saturating_sub(SLACK).min(piece)
    }

    /// Adds a record that the [`room`](Self::room) allows.
    pub(super) fn write(&mut self, memory: &Shared, frame: [&[u8]; 2], trailer: &[u8]) {
        self.add(memory, frame, trailer.len(), |copier, at| copier.write(memory, at, trailer));
    }

    /// Likewise, and copies the trailer to `place` too.
    pub(super) fn write_and_keep(
        &mut self,
        memory: &Shared,
        head: &[u8],
        trailer: &[u8],
        place: &mut [u8],
    ) {
        self.add(memory, [head, &[]], trailer.len(), |copier, at| {
            copier.write_and_keep(memory, at, trailer, place);
        });
    }

    /// Likewise, with room for a trailer of `gap` bytes, which stays untouched.
    pub(super) fn write_with_gap(&mut self, memory: &Shared, head: &[u8], gap: usize) {
        self.add(memory, [head, &[]], gap, |_, _| ());
    }

    #[inline]
    fn add(
        &mut self,
        memory: &Shared,
        [head, payload]: [&[u8]; 2],
        trailer_len: usize,
        write_trailer: impl FnOnce(&mut AdaptiveCopy, usize),
    ) {
        let start = self.place.start + self.place.wrapped(self.written);
        let len = head.len() + payload.len();
        let trailer_at = (start + LENGTH_LEN + len).next_multiple_of(LINE);
        let end = (trailer_at + trailer_len).next_multiple_of(LINE);
        memory.word(end).store(0, Relaxed);
        write_trailer(&mut self.copier, trailer_at);
        // The line that the reader watches is written last, so that it changes hands only once.
        memory.write(start + LENGTH_LEN + head.len(), payload);
        memory.write(start + LENGTH_LEN, head);
        memory.word(start).store(u32::try_from(len).expect("a frame is short"), Release);
        self.written += end - start;
        self.has_long |= trailer_len >= LONG_TRAILER;
    }
}

/// It trusts nothing that it reads.
pub(super) struct Reader {
    pub place: Place,
    read: usize,
}

impl Reader {
    pub(super) fn new(place: Place) -> Self {
        Self { place, read: 0 }
    }

    /// Bytes that it is done with.
    pub(super) fn count(&self) -> usize {
        self.read
    }

    fn next_length(&self, memory: &Shared) -> u32 {
        memory.word(self.place.start + self.place.wrapped(self.read)).load(Acquire)
    }

    #[inline]
    pub(super) fn has_record(&self, memory: &Shared) -> bool {
        let has_record = self.next_length(memory) != 0;
        if has_record {
            // A short trailer and the next record's length, so that their misses overlap.
            memory
                .prefetch_range(self.place.start + self.place.wrapped(self.read) + LINE, 2 * LINE);
        }
        has_record
    }

    /// Copies the next frame out, if there is one. [`finish`](Self::finish) follows.
    pub(super) fn frame(
        &mut self,
        memory: &Shared,
        frame: &mut Vec<u8>,
    ) -> Result<bool, Malformed> {
        let mut len = self.next_length(memory);
        if len == WRAP {
            self.advance(memory, self.place.len - self.place.wrapped(self.read));
            len = self.next_length(memory);
        }
        if len != 0 {
            let at = self.span(LENGTH_LEN, len as usize)?;
            frame.resize(len as usize, 0);
            memory.read(at, frame);
        }
        Ok(len != 0)
    }

    /// Lets `take` copy the trailer of that frame from its offset in the mapping, and frees the record.
    pub(super) fn finish(
        &mut self,
        memory: &Shared,
        (frame_len, trailer_len): (usize, usize),
        take: impl FnOnce(usize),
    ) -> Result<(), Malformed> {
        let before = (LENGTH_LEN + frame_len).next_multiple_of(LINE);
        take(self.span(before, trailer_len)?);
        self.advance(memory, (before + trailer_len).next_multiple_of(LINE));
        Ok(())
    }

    /// Where some bytes of the next record are, if they can be.
    fn span(&self, offset: usize, len: usize) -> Result<usize, Malformed> {
        let at = self.place.wrapped(self.read) + offset;
        (len <= self.place.longest_piece() && at + len <= self.place.len)
            .then_some(self.place.start + at)
            .ok_or(Malformed)
    }

    fn advance(&mut self, memory: &Shared, len: usize) {
        self.read += len;
        memory.long_words(self.place.cursor, 1)[0].store(self.read as u64, Release);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const PLACE: Place = Place { start: LINE, len: 128 << 10, cursor: 0, sleeper: 8 };

    fn memory(place: Place) -> Shared {
        Shared::create("test", place.start + place.len).unwrap().0
    }

    #[test]
    fn records_come_out_whole_and_in_order_however_far_the_reader_lags() {
        for len in [PLACE.len, 4 * PLACE.len] {
            write_and_read_at_random(Place { len, ..PLACE });
        }
    }

    fn write_and_read_at_random(place: Place) {
        let memory = memory(place);
        let (mut writer, mut reader) = (Writer::new(place, 1), Reader::new(place));
        let (mut on_the_way, mut frame) = (VecDeque::new(), Vec::new());
        let (mut rng, mut longest_written) = (fastrand::Rng::with_seed(1), 0);
        for turn in 0..20_000 {
            let (eagerness, longest) = (turn / 500 % 3 + 1, [100, usize::MAX][turn / 1500 % 2]);
            if rng.usize(..4) < eagerness {
                writer.copier.vote(rng.bool());
                if rng.bool() {
                    writer.keep_warm(&memory);
                }
                let room = writer.room(&memory);
                if room == 0 {
                    assert!(reader.has_record(&memory), "it waits for a reader that is done");
                    continue;
                }
                let len = if rng.bool() { rng.usize(1..=room) } else { room }.min(longest);
                let (bytes, cut) = (vec![rng.u8(1..); len], rng.usize(1..=len));
                writer.write(&memory, [&bytes[..1], &bytes[1..cut]], &bytes[cut..]);
                on_the_way.push_back((bytes, cut));
                longest_written = len.max(longest_written);
            } else if reader.frame(&memory, &mut frame).unwrap() {
                let (bytes, cut) = on_the_way.pop_front().unwrap();
                let mut trailer = vec![0; bytes.len() - cut];
                let lengths = (frame.len(), trailer.len());
                reader.finish(&memory, lengths, |at| memory.read(at, &mut trailer)).unwrap();
                assert!(frame == bytes[..cut] && trailer == bytes[cut..]);
            } else {
                assert!(on_the_way.is_empty());
            }
        }
        assert!(reader.count() > 100 * place.len);
        assert_eq!(longest_written, place.longest_piece());
    }

    #[test]
    fn only_short_records_wrap_the_ring_early() {
        for (trailer, gap, wraps) in [(LINE, 0, true), (LONG_TRAILER, 0, false), (0, WARM, false)] {
            let (memory, mut frame) = (memory(PLACE), Vec::new());
            let (mut writer, mut reader) = (Writer::new(PLACE, 1), Reader::new(PLACE));
            while writer.count() < WARM {
                match gap {
                    0 => writer.write(&memory, [&[1], &[]], &vec![0; trailer]),
                    _ => writer.write_with_gap(&memory, &[1], gap),
                }
                assert!(reader.frame(&memory, &mut frame).unwrap());
                reader.finish(&memory, (1, trailer + gap), |_| {}).unwrap();
            }
            writer.keep_warm(&memory);
            assert_eq!(writer.count() == PLACE.len, wraps);
            assert_eq!(writer.room(&memory) == PIECE, !wraps);
        }
    }

    #[test]
    fn a_ring_that_is_written_over_leads_neither_end_outside_it() {
        for len in [PLACE.len, 4 * PLACE.len] {
            write_over_at_random(Place { len, ..PLACE });
        }
    }

    fn write_over_at_random(place: Place) {
        let (memory, mut rng) = (memory(place), fastrand::Rng::with_seed(2));
        let too_long = place.longest_piece() * 5 / 4;
        let (mut writer, mut reader) = (Writer::new(place, 1), Reader::new(place));
        let (mut frame, mut refused) = (Vec::new(), 0);
        for _ in 0..20_000 {
            let lengths = [WRAP, rng.u32(..), rng.u32(..u32::try_from(too_long).unwrap())];
            let next = place.start + place.wrapped(reader.count());
            memory.word(next).store(lengths[rng.usize(..3)], Relaxed);
            let read = reader.frame(&memory, &mut frame).and_then(|_| {
                let mut trailer = vec![0; rng.usize(..too_long)];
                let lengths = (frame.len(), trailer.len());
                reader.finish(&memory, lengths, |at| memory.read(at, &mut trailer))
            });
            refused += usize::from(read.is_err());

            memory.long_words(place.cursor, 1)[0].store(rng.u64(..) >> rng.u32(..64), Relaxed);
            writer.copier.vote(rng.bool());
            let room = writer.room(&memory);
            if room > 0 {
                writer.write(&memory, [&[1], &[]], &vec![0; room - 1]);
            }
        }
        assert!((1..20_000).contains(&refused));
    }
}
