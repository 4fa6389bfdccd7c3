//! Carries ranks' fifos over the bulk link: from a fifo that a rank writes here, to one that a rank reads
//! on another member. No I/O.
//!
//! Bytes stay in the writer's fifo until the reader has consumed them. So they are sealed straight from
//! there, the other fifo always has room for them, and a new link resumes where the old one broke.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use mesh_core::limits::{MAX_FRAME, MIN_FRAME};
use mesh_core::{Incarnation, Malformed, MemberId, MemberSet};
use meshd_base::fifo::{self, NOTICE_STEP, Reader, Writer};
use meshd_base::rank_page::RankPage;
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// In [`Head::flags`]. A stream's frame never has it.
const FIFO: u8 = 8;
/// In [`Head::flags`]: the frame is from the reader's side.
const ACKNOWLEDGES: u8 = 16;
/// In [`Head::flags`]: the writer has no more, or from the reader's side that all of it has arrived.
const LAST: u8 = 32;
/// From this length on, a payload's own tag costs less than its copy.
const WORTH_A_TRAILER: usize = 4096;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    /// Its own, so that it can grow at the end.
    len: u8,
    flags: u8,
    from: U64,
    to: U64,
    /// The payload's offset, or in an acknowledgement the bytes consumed.
    count: U64,
    /// The payload's length, if it trails the frame.
    trailing: U16,
}

impl Head {
    fn ends(&self) -> Ends {
        Ends { from: self.from.get(), to: self.to.get() }
    }
}

const HEAD_LEN: usize = size_of::<Head>();

/// The ids of the two ranks, which their daemons chose at random.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ends {
    pub from: u64,
    pub to: u64,
}

struct Outgoing {
    reader: Reader,
    /// Of the unconsumed bytes, those that have gone over this link.
    sent: usize,
    end: End,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Open,
    Due,
    Sent,
}

struct Incoming {
    writer: Writer,
    /// `None` if it has to be said again.
    acknowledged: Option<u64>,
    is_whole: bool,
}

#[derive(Default)]
struct Peer {
    incarnation: Incarnation,
    outgoing: BTreeMap<Ends, Outgoing>,
    incoming: BTreeMap<Ends, Incoming>,
    /// Whose bytes went last, so that fifos take turns.
    last_served: Option<Ends>,
    /// The frame whose trailer comes next.
    trailed: Option<Head>,
}

pub struct Fifos {
    peers: Vec<Peer>,
    /// Of the ranks on this member.
    pages: BTreeMap<u64, Arc<RankPage>>,
    due: MemberSet,
    /// The fifos that were made for bytes from other members, for their readers to map.
    pub arrivals: Vec<(Ends, io::Result<OwnedFd>)>,
    /// Whether any payload has come or gone since the caller last took this.
    pub has_moved: bool,
    /// The ranks that have new bytes or room, and are yet to be woken.
    to_wake: Vec<u64>,
}

/// Whether a frame on the bulk link is for the fifos, rather than the streams.
pub(crate) fn claims(frame: &[u8]) -> bool {
    frame.get(1).is_some_and(|flags| flags & FIFO != 0)
}

impl Fifos {
    pub(crate) fn new(roster_size: usize) -> Self {
        Self {
            peers: (0..roster_size).map(|_| Peer::default()).collect(),
            pages: BTreeMap::new(),
            due: MemberSet::EMPTY,
            arrivals: Vec::new(),
            has_moved: false,
            to_wake: Vec::new(),
        }
    }

    /// The round link to `member` is up.
    pub(crate) fn meet(&mut self, member: MemberId, incarnation: Incarnation) {
        let peer = &mut self.peers[member.index()];
        if peer.incarnation != incarnation {
            *peer = Peer { incarnation, ..Peer::default() };
        }
    }

    pub(crate) fn link_up(&mut self, member: MemberId) {
        let peer = &mut self.peers[member.index()];
        peer.trailed = None;
        for outgoing in peer.outgoing.values_mut() {
            outgoing.sent = 0;
            outgoing.end = if outgoing.end == End::Open { End::Open } else { End::Due };
        }
        peer.incoming.values_mut().for_each(|incoming| incoming.acknowledged = None);
        self.due.insert(member);
    }

    /// From now on, bytes for the rank `id` are taken.
    pub fn add_rank(&mut self, id: u64, page: Arc<RankPage>) {
        self.pages.insert(id, page);
    }

    /// Drops every fifo of a rank, here or elsewhere. What has arrived can still be read.
    pub fn remove_rank(&mut self, id: u64) {
        self.pages.remove(&id);
        for peer in &mut self.peers {
            peer.outgoing.retain(|ends, _| ends.from != id && ends.to != id);
            peer.incoming.retain(|ends, _| ends.from != id && ends.to != id);
        }
    }

    /// Makes a fifo toward a rank on `member`, for its writer to map.
    pub fn open(&mut self, member: MemberId, ends: Ends) -> io::Result<OwnedFd> {
        let file = fifo::create()?;
        let outgoing = Outgoing { reader: Reader::map(&file)?, sent: 0, end: End::Open };
        self.peers[member.index()].outgoing.insert(ends, outgoing);
        Ok(file)
    }

    /// The rank `id` writes no more. Says whether all that it wrote has arrived.
    pub fn finish(&mut self, id: u64) -> bool {
        let mut has_arrived = true;
        for (member, peer) in MemberSet::first(self.peers.len()).iter().zip(&mut self.peers) {
            for (_, outgoing) in peer.outgoing.iter_mut().filter(|(ends, _)| ends.from == id) {
                has_arrived = false;
                if outgoing.end == End::Open {
                    outgoing.end = End::Due;
                    self.due.insert(member);
                }
            }
        }
        has_arrived
    }

    /// A rank has written to these members, or consumed what came from them.
    pub fn look_at(&mut self, members: MemberSet) {
        self.due = self.due | (members & MemberSet::first(self.peers.len()));
    }

    pub(crate) fn due(&self) -> MemberSet {
        self.due
    }

    pub(crate) fn handle_frame(&mut self, from: MemberId, frame: &[u8]) -> Result<(), Malformed> {
        let (head, _) = Head::read_from_prefix(frame).map_err(|_| Malformed)?;
        let payload = frame.get(usize::from(head.len).max(HEAD_LEN)..).ok_or(Malformed)?;
        if head.trailing.get() > 0 {
            self.peers[from.index()].trailed = Some(head);
            return Ok(());
        }
        self.take(from, head, payload)
    }

    /// The length of the trailer that comes before the next frame.
    pub(crate) fn awaited_trailer(&self, from: MemberId) -> Option<usize> {
        self.peers[from.index()].trailed.map(|head| head.trailing.get().into())
    }

    /// Where that trailer belongs, if all of it is new. [`placed`](Self::placed) follows.
    pub(crate) fn place(&mut self, from: MemberId) -> Option<&mut [u8]> {
        let peer = &mut self.peers[from.index()];
        let head = peer.trailed.filter(|head| head.flags == FIFO)?;
        let writer = &mut peer.incoming.get_mut(&head.ends())?.writer;
        let room = writer.room(head.trailing.get().into())?;
        // SAFETY: the bytes are only written, so a rank that scribbles spoils its own at worst.
        (writer.written() == head.count.get()).then(|| unsafe { &mut *room })
    }

    pub(crate) fn placed(&mut self, from: MemberId) {
        let peer = &mut self.peers[from.index()];
        let head = peer.trailed.take().expect("it had a place");
        let len = head.trailing.get().into();
        peer.incoming.get_mut(&head.ends()).expect("it had a place").writer.commit(len);
        self.has_moved = true;
        self.to_wake.push(head.to.get());
    }

    /// Takes a trailer that has no [`place`](Self::place).
    pub(crate) fn handle_trailer(
        &mut self,
        from: MemberId,
        payload: &[u8],
    ) -> Result<(), Malformed> {
        let head = self.peers[from.index()].trailed.take().ok_or(Malformed)?;
        self.take(from, head, payload)
    }

    fn take(&mut self, from: MemberId, head: Head, payload: &[u8]) -> Result<(), Malformed> {
        let (count, is_last) = (head.count.get(), head.flags & LAST != 0);
        self.has_moved |= !payload.is_empty();
        if head.flags & ACKNOWLEDGES == 0 {
            self.take_bytes(from, head.ends(), count, payload, is_last)
        } else {
            self.take_acknowledgement(from, head.ends(), count, is_last)
        }
    }

    fn take_bytes(
        &mut self,
        from: MemberId,
        ends: Ends,
        offset: u64,
        payload: &[u8],
        is_last: bool,
    ) -> Result<(), Malformed> {
        // The writer's member will hear that the reader has gone.
        if !self.pages.contains_key(&ends.to) {
            return Ok(());
        }
        let known = &mut self.peers[from.index()].incoming;
        if offset == 0 && !known.contains_key(&ends) {
            let file = fifo::create().and_then(|file| {
                let writer = Writer::map(&file)?;
                known.insert(ends, Incoming { writer, acknowledged: Some(0), is_whole: false });
                Ok(file)
            });
            self.arrivals.push((ends, file));
        }
        let Some(incoming) = known.get_mut(&ends) else { return Ok(()) };
        let repeated = incoming.writer.written().checked_sub(offset).ok_or(Malformed)?;
        let fresh = payload.get(repeated.try_into().unwrap_or(usize::MAX)..).unwrap_or_default();
        if !incoming.writer.has_room(fresh.len()) {
            return Err(Malformed);
        }
        incoming.writer.write(0, fresh);
        incoming.writer.commit(fresh.len());
        self.to_wake.push(ends.to);
        if is_last {
            (incoming.is_whole, incoming.acknowledged) = (true, None);
            self.due.insert(from);
        }
        Ok(())
    }

    fn take_acknowledgement(
        &mut self,
        from: MemberId,
        ends: Ends,
        consumed: u64,
        is_last: bool,
    ) -> Result<(), Malformed> {
        let known = &mut self.peers[from.index()].outgoing;
        if is_last {
            known.remove(&ends);
        }
        let Some(Outgoing { reader, sent, .. }) = known.get_mut(&ends) else { return Ok(()) };
        let freed = consumed.checked_sub(reader.consumed()).and_then(|it| it.try_into().ok());
        let freed = freed.filter(|&freed| freed <= reader.bytes().len()).ok_or(Malformed)?;
        reader.consume(freed);
        *sent = sent.saturating_sub(freed);
        self.to_wake.push(ends.from);
        Ok(())
    }

    /// Only after a whole batch of frames, since a rank that wakes may take our core.
    /// Says whether any had news.
    pub fn wake_ranks(&mut self) -> bool {
        let has_news = !self.to_wake.is_empty();
        self.to_wake.sort_unstable();
        self.to_wake.dedup();
        for page in self.to_wake.drain(..).filter_map(|id| self.pages.get(&id)) {
            page.ring();
        }
        has_news
    }

    /// The next frame for `to`, of at most `room` bytes.
    pub(crate) fn poll_transmit(
        &mut self,
        to: MemberId,
        room: usize,
        may_trail: bool,
    ) -> Option<Transmit<'_>> {
        if room < MIN_FRAME {
            return None;
        }
        let peer = &mut self.peers[to.index()];
        for (&ends, incoming) in &mut peer.incoming {
            let consumed = incoming.writer.consumed();
            if incoming.acknowledged.is_none_or(|it| it / NOTICE_STEP != consumed / NOTICE_STEP) {
                incoming.acknowledged = Some(consumed);
                let head = head(ends, ACKNOWLEDGES, consumed, incoming.is_whole);
                return Some(Transmit::new(head, &[], false));
            }
        }
        let ready = peer.outgoing.iter_mut().filter_map(|(&ends, outgoing)| {
            let has_unsent = outgoing.sent < outgoing.reader.bytes().len();
            (has_unsent || outgoing.end == End::Due).then_some((ends, outgoing))
        });
        let last_served = peer.last_served;
        let Some((ends, outgoing)) =
            ready.min_by_key(|&(ends, _)| (Some(ends) <= last_served, ends))
        else {
            self.due.take(to);
            return None;
        };
        peer.last_served = Some(ends);
        // SAFETY: the bytes are only copied or sealed, so a rank that scribbles spoils its own at worst.
        let unsent = &unsafe { &*outgoing.reader.bytes() }[outgoing.sent..];
        // Whole cache lines, so that the next piece starts on one too.
        let payload = &unsent[..unsent.len().min((room.min(MAX_FRAME) - HEAD_LEN) & !63)];
        let offset = outgoing.reader.consumed() + outgoing.sent as u64;
        outgoing.sent += payload.len();
        self.has_moved |= !payload.is_empty();
        let is_last = outgoing.end == End::Due && payload.len() == unsent.len();
        if is_last {
            outgoing.end = End::Sent;
        }
        Some(Transmit::new(head(ends, 0, offset, is_last), payload, may_trail))
    }
}

pub(crate) struct Transmit<'a> {
    pub head: [u8; HEAD_LEN],
    pub payload: &'a [u8],
    pub payload_trails: bool,
}

impl<'a> Transmit<'a> {
    fn new(mut head: Head, payload: &'a [u8], may_trail: bool) -> Self {
        let payload_trails = may_trail && payload.len() >= WORTH_A_TRAILER;
        if payload_trails {
            head.trailing = u16::try_from(payload.len()).expect("it is within MAX_FRAME").into();
        }
        Self { head: zerocopy::transmute!(head), payload, payload_trails }
    }
}

fn head(Ends { from, to }: Ends, flags: u8, count: u64, is_last: bool) -> Head {
    Head {
        len: u8::try_from(HEAD_LEN).expect("a head is short"),
        flags: FIFO | flags | if is_last { LAST } else { 0 },
        from: from.into(),
        to: to.into(),
        count: count.into(),
        trailing: 0.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENDS: Ends = Ends { from: 1, to: 2 };

    /// Each turn, one of the four parties does a little, or the link breaks with frames in flight.
    #[test]
    fn every_byte_arrives_once_through_broken_links_and_then_the_writer_is_finished() {
        for seed in 0..4 {
            let mut random = fastrand::Rng::with_seed(seed);
            let ids = [0, 1].map(|id| MemberId::new(id).unwrap());
            let mut sides = [ENDS.from, ENDS.to].map(|rank| {
                let mut side = Fifos::new(2);
                side.add_rank(rank, Arc::new(RankPage::create().unwrap().0));
                side
            });
            let mut writer = Writer::map(&sides[0].open(ids[1], ENDS).unwrap()).unwrap();
            let whole: Vec<u8> = (0..=250).cycle().take(3 * fifo::CAPACITY).collect();
            let (mut unwritten, mut read, mut reader) = (&whole[..], Vec::new(), None);
            let mut wires = [0, 1].map(|_| std::collections::VecDeque::<Vec<u8>>::new());
            while !(unwritten.is_empty() && sides[0].finish(ENDS.from)) {
                let (from, len) = (random.usize(..2), random.usize(..100_000));
                match random.u8(..100) {
                    0 => {
                        wires = Default::default();
                        sides[0].link_up(ids[1]);
                        sides[1].link_up(ids[0]);
                    }
                    1..20 if writer.has_room(len) => {
                        let piece = unwritten.split_off(..len.min(unwritten.len())).unwrap();
                        writer.write(0, piece);
                        writer.commit(piece.len());
                    }
                    20..30 => read_some(&mut sides[1], &mut reader, len, &mut read),
                    30..60 => {
                        let may_trail = random.bool();
                        if let Some(frame) =
                            sides[from].poll_transmit(ids[1 - from], len, may_trail)
                        {
                            let pieces = [frame.head.to_vec(), frame.payload.to_vec()];
                            wires[from].extend(if frame.payload_trails {
                                pieces.into()
                            } else {
                                vec![pieces.concat()]
                            });
                        }
                    }
                    _ if let Some(bytes) = wires[from].pop_front() => {
                        deliver(&mut sides[1 - from], ids[from], &bytes);
                    }
                    _ => {}
                }
            }
            sides[1].remove_rank(ENDS.from);
            read_some(&mut sides[1], &mut reader, usize::MAX, &mut read);
            assert!(read == whole, "seed {seed}");
        }
    }

    fn deliver(side: &mut Fifos, from: MemberId, bytes: &[u8]) {
        if side.awaited_trailer(from).is_none() {
            assert!(claims(bytes));
            side.handle_frame(from, bytes).unwrap();
        } else if let Some(place) = side.place(from) {
            place.copy_from_slice(bytes);
            side.placed(from);
        } else {
            side.handle_trailer(from, bytes).unwrap();
        }
    }

    fn read_some(side: &mut Fifos, reader: &mut Option<Reader>, most: usize, to: &mut Vec<u8>) {
        if let Some((_, file)) = side.arrivals.pop() {
            assert!(reader.replace(Reader::map(&file.unwrap()).unwrap()).is_none());
        }
        let Some(reader) = reader else { return };
        // SAFETY: the writer is idle.
        let bytes = unsafe { &*reader.bytes() };
        to.extend(&bytes[..most.min(bytes.len())]);
        reader.consume(most.min(bytes.len()));
    }
}
