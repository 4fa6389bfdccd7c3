//! A queue of bytes in shared memory, with one writer and one reader.
//!
//! Each end keeps its own count, and trusts the other's only as far as it is possible. So an end that
//! scribbles spoils the bytes, and nothing else.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::adaptive_copy::AdaptiveCopy;
use crate::memory::{self, Shared};

pub const CAPACITY: usize = 2 << 20;
/// A reader tells the writer each time that it has consumed this much, and may keep the rest to itself.
pub const NOTICE_STEP: u64 = CAPACITY as u64 / 4;

/// It holds the two counts, and is a whole page on any machine.
const HEAD: usize = 64 << 10;
const WRITTEN: usize = 0;
const CONSUMED: usize = 128;

/// The descriptor that both ends map.
pub fn create() -> io::Result<OwnedFd> {
    memory::unshrinkable("mesh-fifo", HEAD + CAPACITY)
}

#[inline]
fn place(count: u64) -> usize {
    HEAD + distance(0, count % CAPACITY as u64)
}

#[inline]
fn distance(from: u64, to: u64) -> usize {
    usize::try_from(to - from).expect("the counts are within a capacity")
}

pub struct Writer {
    memory: Shared,
    written: u64,
    /// As last seen, since each look costs a cache miss.
    consumed: u64,
    copier: AdaptiveCopy,
}

impl Writer {
    pub fn map(file: &OwnedFd) -> io::Result<Self> {
        let memory = Shared::map_ring(file, HEAD, CAPACITY)?;
        Ok(Self { memory, written: 0, consumed: 0, copier: AdaptiveCopy::default() })
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    #[inline]
    pub fn consumed(&mut self) -> u64 {
        let claimed = self.memory.long_words(CONSUMED, 1)[0].load(Acquire);
        self.consumed = claimed.clamp(self.consumed, self.written);
        self.consumed
    }

    #[inline]
    pub fn has_room(&mut self, len: usize) -> bool {
        let end = self.written + len as u64;
        end - self.consumed <= CAPACITY as u64 || end - self.consumed() <= CAPACITY as u64
    }

    /// Puts `bytes` in the room, `at` bytes past what is committed.
    #[inline]
    pub fn write(&mut self, at: usize, bytes: &[u8]) {
        self.copier.write(&self.memory, place(self.written) + at, bytes);
    }

    /// The first `len` bytes of the room. An honest reader leaves them alone.
    #[inline]
    pub fn room(&mut self, len: usize) -> Option<*mut [u8]> {
        self.has_room(len).then(|| self.memory.region(place(self.written), len))
    }

    /// Shows the reader `len` more bytes.
    #[inline]
    pub fn commit(&mut self, len: usize) {
        self.written += len as u64;
        self.memory.long_words(WRITTEN, 1)[0].store(self.written, Release);
    }
}

pub struct Reader {
    memory: Shared,
    /// As last seen.
    written: u64,
    consumed: u64,
}

impl Reader {
    pub fn map(file: &OwnedFd) -> io::Result<Self> {
        Ok(Self { memory: Shared::map_ring(file, HEAD, CAPACITY)?, written: 0, consumed: 0 })
    }

    pub fn consumed(&self) -> u64 {
        self.consumed
    }

    /// What is committed and not yet consumed. An honest writer leaves it alone until then.
    #[inline]
    pub fn bytes(&mut self) -> *const [u8] {
        let claimed = self.memory.long_words(WRITTEN, 1)[0].load(Acquire);
        self.written = claimed.clamp(self.written, self.consumed + CAPACITY as u64);
        self.memory.region(place(self.consumed), distance(self.consumed, self.written))
    }

    /// Frees the first `len` of the [`bytes`](Self::bytes). Says whether to tell the writer.
    #[inline]
    pub fn consume(&mut self, len: usize) -> bool {
        assert!(len <= distance(self.consumed, self.written), "consumed more than was written");
        let before = self.consumed;
        self.consumed += len as u64;
        self.memory.long_words(CONSUMED, 1)[0].store(self.consumed, Release);
        before / NOTICE_STEP != self.consumed / NOTICE_STEP
    }
}

#[cfg(test)]
#[expect(unsafe_code)]
mod tests {
    use super::*;

    #[test]
    fn bytes_that_wrap_around_are_read_in_one_piece() {
        let file = create().unwrap();
        let (mut writer, mut reader) = (Writer::map(&file).unwrap(), Reader::map(&file).unwrap());
        for lap in 1..8 {
            let bytes: Vec<u8> = (0..=250).cycle().skip(lap).take(CAPACITY * 2 / 3).collect();
            assert!(writer.has_room(bytes.len()));
            writer.write(0, &bytes);
            assert!(reader.bytes().is_empty());
            writer.commit(bytes.len());
            assert!(!writer.has_room(bytes.len()));
            // SAFETY: the writer is idle.
            assert!(unsafe { &*reader.bytes() } == bytes);
            assert!(reader.consume(bytes.len()));
        }
    }

    #[test]
    fn a_false_count_stays_within_the_queue() {
        let file = create().unwrap();
        let (mut writer, mut reader) = (Writer::map(&file).unwrap(), Reader::map(&file).unwrap());
        Shared::map_whole(&file).unwrap().write(0, &[0xff; 256]);
        assert_eq!((reader.bytes().len(), writer.consumed()), (CAPACITY, 0));
    }
}
