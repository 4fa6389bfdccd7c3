//! Frames go through shared memory, between two members on one host.
//!
//! The TCP connection keeps the heartbeats, and wakes a peer that sleeps. Its end is the end of the
//! link.

mod lending;
mod offer;
mod pipe;

use std::sync::atomic::Ordering::Relaxed;

use mesh_core::limits::MIN_FRAME;
use mesh_core::{Instant, Malformed, MemberId, Trailer, Transmit};
use meshd_base::adaptive_copy::AdaptiveCopy;
use meshd_base::memory::Shared;
use zerocopy::{FromBytes, IntoBytes};

use super::{Context, Core, Link, Ring};
pub(crate) use lending::Lendable;
pub(in crate::links) use lending::Lender;
use lending::{Incoming, Outgoing, Reference};
pub(super) use offer::Negotiation;
use pipe::{Place, Reader, Writer};

// Kinds of frame, which the core passes over.
const OFFER: u8 = 128;
const ANSWER: u8 = 129;
const WAKE: u8 = 130;
const LEND: u8 = 131;
const REFER: u8 = 132;

const PAGE: usize = 4096;
/// Each of a reader's words has two cache lines, since some processors fetch them in pairs.
const SPACING: usize = 128;

// In a sleeper's word: what it is to be woken for.
const FOR_FRAMES: u32 = 1;
const FOR_ROOM: u32 = 2;

/// A member has a ring to each peer and one from it, so those of a large roster are smaller. A pair's are
/// as large as a core's cache, which a line has then left by the time that it is written again.
pub(in crate::links) fn ring_len(roster_size: usize) -> usize {
    match roster_size {
        ..=2 => 1 << 20,
        3..=16 => 512 << 10,
        _ => 128 << 10,
    }
}

fn memory_len(roster_size: usize) -> usize {
    PAGE + 2 * (PAGE + ring_len(roster_size))
}

/// Of the ring that `side` writes. The first page is for loans. A ring begins right behind its reader's two
/// words, so that in a large roster short records touch only one page in each direction.
fn place(side: usize, roster_size: usize) -> Place {
    let len = ring_len(roster_size);
    let page = PAGE + side * (PAGE + len);
    Place { sleeper: page, cursor: page + SPACING, start: page + 2 * SPACING, len }
}

/// What comes before the head of a frame.
fn prefix(kind: u8, head: &[u8]) -> [u8; 4] {
    let len = u8::try_from(head.len()).expect("a head is short");
    [len + 4, 0, kind, len]
}

fn frame(kind: u8, head: &[u8]) -> Vec<u8> {
    [&prefix(kind, head), head].concat()
}

fn head_of(frame: &[u8], kind: u8) -> Result<&[u8], Malformed> {
    frame.get(4..).filter(|_| frame[2] == kind).ok_or(Malformed)
}

fn parse<T: FromBytes>(frame: &[u8], kind: u8) -> Result<T, Malformed> {
    Ok(T::read_from_prefix(head_of(frame, kind)?).map_err(|_| Malformed)?.0)
}

pub(in crate::links) struct SharedMemory {
    memory: Shared,
    writer: Writer,
    reader: Reader,
    /// The core has a frame for which the ring had no room.
    is_blocked: bool,
    /// The peer may have to be woken, for these reasons.
    wakes_for: u32,
    /// For the next frame, with its own count in the ring.
    reference: Option<(Reference, usize)>,
    lent: Outgoing,
    borrowed: Box<Incoming>,
}

impl SharedMemory {
    fn new(memory: Shared, is_lower: bool, roster_size: usize) -> Self {
        let side = usize::from(!is_lower);
        Self {
            memory,
            writer: Writer::new(place(side, roster_size), roster_size - 1),
            reader: Reader::new(place(1 - side, roster_size)),
            is_blocked: false,
            wakes_for: 0,
            reference: None,
            lent: Outgoing::new(side),
            borrowed: Box::new(Incoming::new(side)),
        }
    }

    /// After a [`transmit`](Self::transmit) or a [`poll`](Self::poll), and then a fence.
    #[inline]
    pub(in crate::links) fn wake_peer(&mut self, link: &mut Link, ring: &mut Ring) {
        let reason = std::mem::take(&mut self.wakes_for);
        let sleeper = self.memory.word(self.writer.place.sleeper);
        // With no room, the peer has enough on its way to wake it.
        if sleeper.load(Relaxed) & reason != 0
            && sleeper.swap(0, Relaxed) != 0
            && link.room(ring) >= MIN_FRAME
        {
            link.put(ring, &[4, 0, WAKE, 0], &[]);
            link.flush(ring);
        }
    }

    #[inline]
    pub(in crate::links) fn has_frames(&self) -> bool {
        self.reader.has_record(&self.memory)
    }

    /// Before a [`transmit`](Self::transmit).
    #[inline]
    pub(in crate::links) fn prefetch(&self) {
        self.writer.prefetch(&self.memory);
    }

    /// For all that we write for this peer to read.
    #[inline]
    pub(in crate::links) fn copier(&mut self) -> &mut AdaptiveCopy {
        &mut self.writer.copier
    }

    /// Our part in `place` is about to be written over.
    pub(in crate::links) fn void(&self, place: usize) {
        self.lent.void(&self.memory, place, self.writer.count());
    }

    /// Gives the core what is in the ring. Each frame is first copied to `frame`, out of the peer's reach.
    pub(in crate::links) fn poll(
        &mut self,
        context: Context<'_>,
        frame: &mut Vec<u8>,
    ) -> Result<(), Malformed> {
        let Context { core, peer, now, .. } = context;
        let bound = self.reader.count() + self.memory.len() / 2;
        self.wakes_for |= FOR_ROOM;
        while self.reader.count() < bound && self.reader.frame(&self.memory, frame)? {
            let mut trailer = None;
            match frame.get(2) {
                Some(&LEND) => self.borrowed.take(&self.memory, parse(frame, LEND)?)?,
                Some(&REFER) => self.reference = Some((parse(frame, REFER)?, self.reader.count())),
                _ => trailer = core.handle_frame_plain(now, peer, frame)?,
            }
            let len = trailer.map_or(0, |it| it.remaining());
            if let Some(reference) = self.reference.take_if(|_| trailer.is_some())
                && let Some(trailer) = trailer.take()
            {
                self.take_referred(core, now, reference, trailer)?;
            }
            self.reader.finish(&self.memory, (frame.len(), len), |at| {
                let Some(mut trailer) = trailer else { return };
                core.handle_trailer(now, &mut trailer, |place| {
                    if let Some(place) = place {
                        self.memory.read(at, place);
                    }
                    len
                });
            })?;
        }
        Ok(())
    }

    fn take_referred(
        &self,
        core: &mut Core,
        now: Instant,
        reference: (Reference, usize),
        mut trailer: Trailer,
    ) -> Result<(), Malformed> {
        if trailer.remaining() > self.reader.place.longest_piece() {
            return Err(Malformed);
        }
        let copy = |into: &mut [u8]| self.borrowed.copy(&self.memory, reference, into);
        let (is_repeat, mut is_valid) = (core.is_repeat(&trailer), Ok(false));
        core.handle_trailer(now, &mut trailer, |place| {
            let Some(place) = place else { return 0 };
            if is_repeat {
                // Some of the place is in use, so void bytes must not reach it.
                let mut bytes = vec![0; place.len()];
                is_valid = copy(&mut bytes);
                if is_valid == Ok(true) {
                    place.copy_from_slice(&bytes);
                }
            } else {
                is_valid = copy(place);
            }
            if is_valid == Ok(true) { place.len() } else { 0 }
        });
        is_valid.map(drop)
    }

    fn write_own(&mut self, kind: u8, head: &[u8]) {
        self.writer.write(&self.memory, [&prefix(kind, head), head], &[]);
    }

    /// `place` is where the core wants a copy of the trailer.
    #[inline]
    fn write_frame(
        &mut self,
        lender: &mut Lender,
        peer: MemberId,
        frame: &Transmit<'_>,
        place: Option<&mut [u8]>,
    ) {
        let (head, payload) = (frame.head(), frame.payload());
        if !frame.payload_trails() {
            self.writer.write(&self.memory, [head, payload], &[]);
        } else if let Some(place) = place {
            self.writer.write_and_keep(&self.memory, head, payload, place);
        } else if let Some(reference) = self.lent.refer(&self.memory, lender, peer, payload) {
            self.write_own(REFER, reference.as_bytes());
            // It takes its room all the same, so that a peer never lags by more than it reads in one call.
            self.writer.write_with_gap(&self.memory, head, payload.len());
        } else {
            self.writer.write(&self.memory, [head, &[]], payload);
        }
    }

    pub(in crate::links) fn set_asleep(&self, asleep: bool) {
        let reasons = if self.is_blocked { FOR_FRAMES | FOR_ROOM } else { FOR_FRAMES };
        let sleeper = self.memory.word(self.reader.place.sleeper);
        sleeper.store(if asleep { reasons } else { 0 }, Relaxed);
    }

    /// Whether the peer has done something for which it may not wake us.
    pub(in crate::links) fn has_news(&mut self) -> bool {
        self.has_frames() || self.is_blocked && self.writer.room(&self.memory) >= MIN_FRAME
    }

    /// As [`Transport::transmit`](super::Transport::transmit).
    pub(super) fn transmit(&mut self, context: Context<'_>) -> bool {
        let Context { link, ring, core, lender, peer, now } = context;
        self.writer.keep_warm(&self.memory);
        let (mut budget, mut has_written) = (self.memory.len() / 2, false);
        while core.due().contains(peer) {
            let room = self.writer.room(&self.memory);
            self.is_blocked = room < MIN_FRAME;
            if !self.is_blocked
                && let Some(lend) = self.lent.poll(lender)
            {
                self.write_own(LEND, lend.as_bytes());
                has_written = true;
                continue;
            }
            // A heartbeat goes over TCP, so the frame must fit the outbox too. It does if that is empty, and to
            // ask costs two cache misses.
            let link_room = if ring.is_sending() { link.room(ring) } else { room };
            let room = room.min(budget).min(link_room);
            let is_far = self.writer.copier.is_non_temporal();
            // Each arm keeps its frame where it was made: to move one costs 5% of a short round among 8.
            let mut put = |frame: &Transmit<'_>, place| {
                if frame.is_heartbeat() {
                    link.put(ring, frame.head(), frame.payload());
                    link.flush(ring);
                } else {
                    self.write_frame(lender, peer, frame, place);
                    budget -= frame.head().len() + frame.payload().len();
                    has_written = true;
                }
            };
            if is_far {
                let Some((frame, place)) = core.poll_transmit_long_trailing(now, peer, room) else {
                    break;
                };
                put(&frame, place);
            } else {
                let Some(frame) = &core.poll_transmit_plain(now, peer, room) else { break };
                put(frame, None);
            }
        }
        // A ring that has only wrapped needs its reader too.
        if has_written || self.is_blocked {
            self.wakes_for |= FOR_FRAMES;
        }
        self.is_blocked &= core.due().contains(peer);
        budget < MIN_FRAME
    }
}
