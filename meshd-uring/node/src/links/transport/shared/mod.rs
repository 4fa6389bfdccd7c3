//! Frames go through shared memory, between two members on one host.
//!
//! The TCP connection keeps the heartbeats, and wakes a peer that sleeps. Its end is the end of the
//! link. As on any link, every frame is a sign of life.

mod offer;
mod pipe;

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, fence};

use mesh_core::Malformed;
use mesh_core::limits::MIN_FRAME;
use meshd_base::memory::Shared;

use super::{Context, Fault, Link, Ring, Transport};
pub(super) use offer::Negotiation;
use pipe::{Place, Reader, Writer};

// Kinds of frame, which the core passes over.
const OFFER: u8 = 128;
const ANSWER: u8 = 129;
const WAKE: u8 = 130;

/// Each word before the rings has two cache lines, since some processors fetch them in pairs.
const SPACING: usize = 128;
const RINGS_OFFSET: usize = 4096;

// In a sleeper's word: what it is to be woken for.
const FOR_FRAMES: u32 = 1;
const FOR_ROOM: u32 = 2;

/// A member has a ring to each peer and one from it, so those of a large roster are smaller.
fn memory_len(roster_size: usize) -> usize {
    RINGS_OFFSET + 2 * if roster_size <= 16 { 512 << 10 } else { 128 << 10 }
}

fn frame(kind: u8, head: &[u8]) -> Vec<u8> {
    let len = u8::try_from(head.len()).expect("a head is short");
    [&[len + 4, 0, kind, len], head].concat()
}

fn head_of(frame: &[u8], kind: u8) -> Result<&[u8], Malformed> {
    frame.get(4..).filter(|_| frame[2] == kind).ok_or(Malformed)
}

pub(in crate::links) struct SharedMemory {
    memory: Shared,
    /// 0 at the lower id, and 1 at the higher.
    side: usize,
    writer: Writer,
    reader: Reader,
    /// The core has a frame for which the ring had no room.
    is_blocked: bool,
    /// A frame is parsed only once it is out of the peer's reach.
    frame: Vec<u8>,
}

impl SharedMemory {
    fn new(memory: Shared, is_lower: bool) -> Self {
        let (side, len) = (usize::from(!is_lower), (memory.len() - RINGS_OFFSET) / 2);
        let from =
            |side| Place { start: RINGS_OFFSET + side * len, len, cursor: (2 + side) * SPACING };
        let (writer, reader) = (Writer::new(from(side)), Reader::new(from(1 - side)));
        Self { memory, side, writer, reader, is_blocked: false, frame: Vec::new() }
    }

    fn sleeper(&self, side: usize) -> &AtomicU32 {
        self.memory.word(side * SPACING)
    }

    fn wake_peer(&self, reason: u32, link: &mut Link, ring: &mut Ring) {
        // Pairs with the fence in `Links::wait`: one of us sees the other's store.
        fence(SeqCst);
        let sleeper = self.sleeper(1 - self.side);
        // With no room, the peer has enough on its way to wake it.
        if sleeper.load(Relaxed) & reason != 0
            && sleeper.swap(0, Relaxed) != 0
            && link.room(ring) >= MIN_FRAME
        {
            link.put(ring, &[4, 0, WAKE, 0], &[]);
            link.flush(ring);
        }
    }

    /// Gives the core what is in the ring, and says whether there was anything.
    #[inline]
    pub(in crate::links) fn poll(&mut self, context: Context<'_>) -> Result<bool, Fault> {
        if self.reader.is_empty(&self.memory) {
            return Ok(false);
        }
        self.drain(context).map(|()| true).map_err(|Malformed| Fault::Malformed)
    }

    fn drain(&mut self, context: Context<'_>) -> Result<(), Malformed> {
        let Context { link, ring, core, peer, now } = context;
        let Self { memory, reader, frame, .. } = self;
        let bound = reader.count() + memory.len() / 2;
        while reader.count() < bound && reader.frame(memory, frame)? {
            let trailer = core.handle_frame_plain(now, peer, frame)?;
            let len = trailer.map_or(0, |it| it.remaining());
            reader.finish(memory, (frame.len(), len), |at| {
                let Some(mut trailer) = trailer else { return };
                core.handle_trailer(now, &mut trailer, |place| {
                    if let Some(place) = place {
                        memory.read(at, place);
                    }
                    len
                });
            })?;
        }
        self.wake_peer(FOR_ROOM, link, ring);
        Ok(())
    }

    pub(in crate::links) fn set_asleep(&self, asleep: bool) {
        let reasons = if self.is_blocked { FOR_FRAMES | FOR_ROOM } else { FOR_FRAMES };
        self.sleeper(self.side).store(if asleep { reasons } else { 0 }, Relaxed);
    }

    /// Whether the peer has done something for which it may not wake us.
    pub(in crate::links) fn has_news(&mut self) -> bool {
        !self.reader.is_empty(&self.memory)
            || self.is_blocked && self.writer.room(&self.memory) >= MIN_FRAME
    }
}

impl Transport for SharedMemory {
    fn transmit(&mut self, Context { link, ring, core, peer, now }: Context<'_>) -> bool {
        self.writer.keep_warm(&self.memory);
        let (mut budget, mut has_written) = (self.memory.len() / 2, false);
        loop {
            let room = self.writer.room(&self.memory);
            self.is_blocked = room < MIN_FRAME;
            let room = room.min(budget).min(link.room(ring));
            let Some(frame) = core.poll_transmit_plain(now, peer, room) else { break };
            let (head, payload) = (frame.head(), frame.payload());
            if frame.is_heartbeat() {
                link.put(ring, head, payload);
                link.flush(ring);
                continue;
            } else if frame.payload_trails() {
                self.writer.write(&self.memory, [head, &[]], payload);
            } else {
                self.writer.write(&self.memory, [head, payload], &[]);
            }
            (budget, has_written) = (budget - head.len() - payload.len(), true);
        }
        // A ring that has only wrapped needs its reader too.
        if has_written || self.is_blocked {
            self.wake_peer(FOR_FRAMES, link, ring);
        }
        self.is_blocked &= core.due().contains(peer);
        budget < MIN_FRAME
    }

    fn receive(&mut self, context: Context<'_>) -> Result<(), Fault> {
        Transport::receive(&mut super::Sealed, context)
    }

    fn shared_memory(&mut self) -> Option<&mut SharedMemory> {
        Some(self)
    }
}
