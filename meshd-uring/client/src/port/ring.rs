//! A port's memory. `mesh_core::port` has the layout, and kernels/runtime/port.h a program's end.

use std::mem::offset_of;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use anyhow::{Context, Result, ensure};
use mesh_core::port::{self, Header, PROGRESS_OFFSET, Progress, Stamp};
use meshd_base::memory::Shared;
use zerocopy::IntoBytes;

use super::{Counts, Record, Shape};

/// In place of the 1 of a port that has closed.
const FAILED: u32 = 2;

pub struct Ring {
    memory: Shared,
    /// Our own copy: the other end can overwrite the shared one.
    shape: Shape,
}

impl Ring {
    /// Also gives the descriptor by which others map it.
    pub fn create(shape: Shape) -> Result<(Self, OwnedFd)> {
        let (memory, file) = Shared::create("mesh-port", shape.memory_len()?)
            .context("cannot make a port; raise `ulimit -n` or `ulimit -v`")?;
        let header = Header {
            magic: port::MAGIC,
            version: port::VERSION,
            record_len: shape.record_len.try_into()?,
            stride: shape.stride().try_into()?,
            slots: shape.slots.try_into()?,
        };
        memory.write(0, header.as_bytes());
        Ok((Self { memory, shape }, file))
    }

    pub fn map(file: &OwnedFd) -> Result<Self> {
        let memory = Shared::map_whole(file).context("cannot map the port; raise `ulimit -v`")?;
        let mut header = Header::default();
        memory.read(0, header.as_mut_bytes());
        let shape = Shape { record_len: header.record_len as usize, slots: header.slots as usize };
        ensure!(
            (header.magic, header.version) == (port::MAGIC, port::VERSION)
                && shape.memory_len().is_ok_and(|len| len == memory.len()),
            "the port is of another version; use a daemon and a library of one release"
        );
        Ok(Self { memory, shape })
    }

    pub fn memory(&self) -> &Shared {
        &self.memory
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    pub fn close(&self) {
        self.memory.word(port::CLOSED_OFFSET).fetch_max(1, Release);
    }

    /// It is closed for as long as its program has failed.
    pub fn set_failed(&self, has_failed: bool) {
        self.memory.word(port::CLOSED_OFFSET).store(if has_failed { FAILED } else { 0 }, Release);
    }

    pub(super) fn has_failed(&self) -> bool {
        self.memory.word(port::CLOSED_OFFSET).load(Acquire) == FAILED
    }

    pub(super) fn is_closed(&self) -> bool {
        self.memory.word(port::CLOSED_OFFSET).load(Acquire) != 0
    }

    fn written(&self) -> &AtomicU32 {
        self.memory.word(PROGRESS_OFFSET + offset_of!(Progress, written))
    }

    fn settled(&self) -> &AtomicU32 {
        self.memory.word(PROGRESS_OFFSET + offset_of!(Progress, settled))
    }

    fn consumed(&self) -> &AtomicU32 {
        self.memory.word(port::READ_OFFSET)
    }

    fn counter(&self, field: usize) -> &AtomicU64 {
        &self.memory.long_words(PROGRESS_OFFSET + field, 1)[0]
    }

    /// Returns the count before. Only the writer counts, so it takes no locked instruction.
    fn count(&self, field: usize) -> u64 {
        let before = self.counter(field).load(Relaxed);
        self.counter(field).store(before.wrapping_add(1), Relaxed);
        before
    }

    fn slot(&self, cursor: u32) -> usize {
        port::SLOTS_OFFSET + (cursor as usize & (self.shape.slots - 1)) * self.shape.stride()
    }

    fn unread(&self) -> u32 {
        let consumed = self.consumed().load(Acquire);
        self.written().load(Acquire).wrapping_sub(consumed)
    }

    /// The cursor that follows is loaded first, or it could pass our copy of the one that leads.
    fn unsettled(&self) -> u32 {
        let settled = self.settled().load(Acquire);
        self.written().load(Acquire).wrapping_sub(settled)
    }

    pub fn counts(&self) -> Counts {
        // What is not stable at the close never will be.
        let stranded = if self.is_closed() { self.unsettled() } else { 0 };
        Counts {
            unread: self.unread().saturating_sub(stranded).into(),
            offered: self.counter(offset_of!(Progress, offered)).load(Relaxed),
            overruns: self.counter(offset_of!(Progress, overruns)).load(Relaxed),
            voided: self.counter(offset_of!(Progress, voided)).load(Relaxed) + u64::from(stranded),
        }
    }

    /// At most its first pages, which take a few microseconds.
    pub fn prefetch_newest(&self) {
        let newest = self.slot(self.written().load(Relaxed).wrapping_sub(1));
        self.memory.prefetch_range(newest, self.shape.stride().min(8 << 10));
    }

    pub fn has_room(&self) -> bool {
        (self.unread() as usize) < self.shape.slots
    }

    /// The record is stable at once. False for an overrun.
    pub fn write(&self, round: u64, record: &[u8]) -> bool {
        let sequence = self.count(offset_of!(Progress, offered));
        if !self.has_room() {
            self.count(offset_of!(Progress, overruns));
            return false;
        }
        let cursor = self.written().load(Relaxed);
        self.memory
            .write(self.slot(cursor), Stamp { sequence, round, ..Stamp::default() }.as_bytes());
        self.memory.write(self.slot(cursor) + size_of::<Stamp>(), record);
        self.written().store(cursor.wrapping_add(1), Release);
        self.settled().store(cursor.wrapping_add(1), Release);
        true
    }

    /// Passes over void records to the next that may be read, and gives its cursor.
    pub(super) fn peek(&self, provisional: bool) -> Option<(u32, Record)> {
        let limit = if provisional { self.written() } else { self.settled() }.load(Acquire);
        let mut cursor = self.consumed().load(Relaxed);
        // An earlier reader may have gone past what is settled.
        while limit.wrapping_sub(cursor).cast_signed() > 0 {
            let mut stamp = Stamp::default();
            self.memory.read(self.slot(cursor), stamp.as_mut_bytes());
            if stamp.is_void == 0 {
                return Some((cursor, Record { sequence: stamp.sequence, round: stamp.round }));
            }
            cursor = cursor.wrapping_add(1);
            self.consumed().store(cursor, Release);
        }
        None
    }

    pub fn read(&self, provisional: bool, into: &mut [u8]) -> Option<Record> {
        let (cursor, record) = self.peek(provisional)?;
        self.memory.read(self.slot(cursor) + size_of::<Stamp>(), into);
        self.consumed().store(cursor.wrapping_add(1), Release);
        Some(record)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_record_arrives_in_order_or_is_counted_even_as_the_cursors_wrap() {
        const RECORDS: u64 = 200_000;
        let (writer, file) = Ring::create(Shape::new(8).with_slots(64)).unwrap();
        let reader = Ring::map(&file).unwrap();
        for cursor in [writer.written(), writer.settled(), writer.consumed()] {
            cursor.store(u32::MAX - 30, Relaxed);
        }
        let (mut next, mut gaps, mut bytes) = (0, 0, [0; 8]);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                (0..RECORDS).for_each(|number| _ = writer.write(3 * number, &number.to_le_bytes()));
                writer.close();
            });
            while !reader.is_closed() || reader.peek(false).is_some() {
                let Some(Record { sequence, round }) = reader.read(false, &mut bytes) else {
                    continue;
                };
                assert_eq!((u64::from_le_bytes(bytes), round), (sequence, 3 * sequence));
                gaps += sequence.checked_sub(next).expect("it is in order");
                next = sequence + 1;
            }
        });
        let counts =
            Counts { offered: RECORDS, overruns: gaps + RECORDS - next, voided: 0, unread: 0 };
        assert_eq!(reader.counts(), counts);
    }

    #[test]
    fn a_writer_that_has_yet_to_see_the_close_makes_no_count_wrap() {
        const RECORDS: usize = 1 << 17;
        let (writer, file) = Ring::create(Shape::new(8).with_slots(RECORDS)).unwrap();
        let reader = Ring::map(&file).unwrap();
        reader.close();
        std::thread::scope(|scope| {
            let writing = scope.spawn(|| (0..RECORDS).all(|_| writer.write(0, &[0; 8])));
            while !writing.is_finished() {
                let counts = reader.counts();
                assert!(counts.voided <= RECORDS as u64, "{counts:?}");
            }
        });
    }
}
