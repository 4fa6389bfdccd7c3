//! A socket's bytes on their way in or out.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;

use meshd_base::memory::Pages;

/// Several frames, and no more than stays in a core's cache between the kernel and the cipher.
pub const BATCH: usize = (256 + 4) << 10;
/// Two of a round's longest pieces, with their heads.
const INBOX: usize = (512 + 4) << 10;
/// A whole step of a round with its head, since every send ends in a short packet. Little of it is
/// ever touched: what the socket takes at once is not copied here.
const OUTBOX: usize = (1024 + 4) << 10;

/// The bytes in `start..end` are filled. The kernel may hold either them or the room behind them,
/// so no slice ever spans both.
pub(super) struct Buffer {
    pages: Pages,
    capacity: usize,
    start: usize,
    end: usize,
    /// How far it has ever been filled.
    touched: usize,
}

impl Buffer {
    pub(super) fn new(capacity: usize) -> io::Result<Self> {
        Ok(Self { pages: Pages::new(capacity)?, capacity, start: 0, end: 0, touched: 0 })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.start == self.end
    }

    pub(super) fn filled_for_kernel(&self) -> (*mut u8, u32) {
        self.for_kernel(self.start..self.end)
    }

    pub(super) fn room_for_kernel(&self) -> (*mut u8, u32) {
        self.for_kernel(self.end..self.capacity)
    }

    fn for_kernel(&self, range: Range<usize>) -> (*mut u8, u32) {
        let len = u32::try_from(range.len()).expect("a buffer is small");
        (self.pages.base().wrapping_add(range.start), len)
    }

    /// Only for a buffer that the kernel fills, or holds none of.
    pub(super) fn filled(&mut self) -> &mut [u8] {
        let (first, len) = self.filled_for_kernel();
        // SAFETY: in bounds, and a receive in flight writes only behind these bytes.
        unsafe { std::slice::from_raw_parts_mut(first, len as usize) }
    }

    /// Only for a buffer that the kernel drains.
    pub(super) fn room(&mut self) -> &mut [u8] {
        let (first, len) = self.room_for_kernel();
        // SAFETY: in bounds, and a send in flight reads only before these bytes.
        unsafe { std::slice::from_raw_parts_mut(first, len as usize) }
    }

    pub(super) fn fill(&mut self, len: usize) {
        assert!(len <= self.capacity - self.end);
        self.end += len;
        self.touched = self.touched.max(self.end);
    }

    pub(super) fn drain(&mut self, len: usize) {
        assert!(len <= self.end - self.start);
        self.start += len;
    }

    /// Only while the kernel holds none of it.
    pub(super) fn clear(&mut self) {
        (self.start, self.end) = (0, 0);
    }

    /// Moves what is left to the front, once that frees half the buffer or costs nothing. Only
    /// while the kernel holds none of it.
    pub(super) fn make_room(&mut self) {
        if self.is_empty() {
            self.clear();
        } else if self.start >= self.capacity / 2 {
            self.pages.as_mut().copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
    }
}

/// The buffers of closed sockets. Mapping and unmapping them takes longer than a control request.
#[derive(Default)]
pub(super) struct Spares(Vec<[Buffer; 2]>);

impl Spares {
    const MOST: usize = 2;
    /// One that was filled further would keep too much memory.
    const MOST_TOUCHED: usize = 16 << 10;

    /// An inbox and an outbox.
    pub(super) fn take(&mut self) -> io::Result<[Buffer; 2]> {
        self.0.pop().map_or_else(|| Ok([Buffer::new(INBOX)?, Buffer::new(OUTBOX)?]), Ok)
    }

    /// After this, the next [`take`](Self::take) succeeds.
    pub(super) fn reserve(&mut self) -> io::Result<()> {
        self.take().map(|buffers| self.0.push(buffers))
    }

    /// Only once the kernel holds none of them.
    pub(super) fn keep(&mut self, mut buffers: [Buffer; 2]) {
        if self.0.len() < Self::MOST && buffers.iter().all(|it| it.touched <= Self::MOST_TOUCHED) {
            buffers.iter_mut().for_each(Buffer::clear);
            self.0.push(buffers);
        }
    }
}
