//! Flow-controlled byte streams between members, over the bulk link. No I/O.
//!
//! Streams belong to a pair of incarnations. A sender keeps its bytes until the other end has
//! consumed them, so a new link resumes where the old one broke. A frame for a stream that is not
//! there is answered with a reset, which is how both ends come to agree on what is over.

mod stream;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use mesh_core::limits::{MAX_FRAME, MIN_FRAME};
use mesh_core::{Incarnation, Instant, Malformed, MemberId, MemberSet};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub use stream::Stream;

/// How long streams outlast their link.
const GRACE: Duration = Duration::from_secs(30);
/// Streams open at once between a pair of members.
pub const MAX_STREAMS: usize = 256;

/// In [`Head::flags`]: the frame's sender opened the stream.
const OPENER: u8 = 1;
/// In [`Head::flags`]: the stream is over.
const RESET: u8 = 2;
/// In [`Head::flags`]: no silence ends the stream.
const PATIENT: u8 = 4;

/// The front of a frame on a bulk link.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    /// Its own, so that it can grow at the end.
    len: u8,
    flags: u8,
    number: U32,
    /// Of the payload in the stream.
    offset: U64,
    /// Of the other direction.
    consumed: U64,
}

const HEAD_LEN: usize = size_of::<Head>();

/// Each end numbers the streams that it opens, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Name {
    ours: bool,
    number: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamId {
    peer: MemberId,
    incarnation: Incarnation,
    name: Name,
}

#[derive(Default)]
struct Peer {
    incarnation: Incarnation,
    unlinked_at: Option<Instant>,
    /// It will never have a bulk link.
    forgone: bool,
    streams: BTreeMap<Name, Stream>,
    last_opened: u32,
    last_accepted: u32,
    resets_due: Vec<Name>,
    /// Whose bytes went last, so that streams take turns.
    last_served: Option<Name>,
}

pub struct Streams {
    peers: Vec<Peer>,
    due: MemberSet,
    /// Streams that peers opened, if we take any.
    arrivals: Option<VecDeque<StreamId>>,
}

impl Streams {
    pub fn new(roster_size: usize) -> Self {
        let peers = (0..roster_size).map(|_| Peer::default()).collect();
        Self { peers, due: MemberSet::EMPTY, arrivals: None }
    }

    /// The round link to `peer` is up.
    pub fn meet(&mut self, now: Instant, peer: MemberId, incarnation: Incarnation) {
        let peer = &mut self.peers[peer.index()];
        if peer.incarnation != incarnation {
            *peer = Peer { incarnation, ..Peer::default() };
        }
        peer.unlinked_at = Some(now);
    }

    /// This incarnation of `peer` has no bulk link, so a stream to it is over as soon as it is opened.
    pub(crate) fn forgo(&mut self, peer: MemberId) {
        self.peers[peer.index()].forgone = true;
    }

    pub fn link_up(&mut self, peer: MemberId) {
        self.due.insert(peer);
        let peer = &mut self.peers[peer.index()];
        peer.unlinked_at = None;
        peer.streams.values_mut().for_each(Stream::rewind);
    }

    pub fn link_down(&mut self, now: Instant, peer: MemberId) {
        self.due.take(peer);
        self.peers[peer.index()].unlinked_at.get_or_insert(now);
    }

    /// Ends every stream to `peer`.
    pub fn abandon(&mut self, peer: MemberId) {
        self.peers[peer.index()].streams.clear();
    }

    /// `peer` refuses connections, which a firewall may do for a member that lives.
    pub fn doubt(&mut self, peer: MemberId) {
        self.peers[peer.index()].streams.retain(|_, stream| stream.awaits_last_word);
    }

    /// Ends one stream, with no word to its other end.
    pub fn end(&mut self, id: StreamId) {
        let peer = &mut self.peers[id.peer.index()];
        if peer.incarnation == id.incarnation {
            peer.streams.remove(&id.name);
        }
    }

    pub fn expire(&mut self, now: Instant) {
        for peer in &mut self.peers {
            if peer.unlinked_at.is_some_and(|at| now - at >= GRACE) {
                peer.streams.retain(|_, stream| stream.outlasts_silence());
            }
        }
    }

    /// `None` past [`MAX_STREAMS`].
    pub fn open(&mut self, member: MemberId, is_patient: bool) -> Option<StreamId> {
        let peer = &mut self.peers[member.index()];
        let number =
            peer.last_opened.checked_add(1).filter(|_| peer.streams.len() < MAX_STREAMS)?;
        peer.last_opened = number;
        let name = Name { ours: true, number };
        if !peer.forgone {
            peer.streams.insert(name, Stream::new(is_patient));
            self.due.insert(member);
        }
        Some(StreamId { peer: member, incarnation: peer.incarnation, name })
    }

    /// The next stream that a peer opened. Until the first call, all are turned away.
    pub fn accept(&mut self) -> Option<StreamId> {
        self.arrivals.get_or_insert_default().pop_front()
    }

    /// Lends the stream to `work`. `None` once it is over.
    pub fn with<T>(&mut self, id: StreamId, work: impl FnOnce(&mut Stream) -> T) -> Option<T> {
        let peer = &mut self.peers[id.peer.index()];
        let stream =
            peer.streams.get_mut(&id.name).filter(|_| peer.incarnation == id.incarnation)?;
        let result = work(stream);
        if stream.has_news() || stream.has_unsent() || stream.is_done() {
            self.due.insert(id.peer);
        }
        Some(result)
    }

    pub fn handle_frame(&mut self, from: MemberId, frame: &[u8]) -> Result<(), Malformed> {
        let (head, _) = Head::read_from_prefix(frame).map_err(|_| Malformed)?;
        let payload = frame.get(usize::from(head.len).max(HEAD_LEN)..).ok_or(Malformed)?;
        let name = Name { ours: head.flags & OPENER == 0, number: head.number.get() };
        let peer = &mut self.peers[from.index()];
        if head.flags & RESET != 0 {
            peer.streams.remove(&name);
            return Ok(());
        }
        self.due.insert(from);
        if !name.ours && name.number > peer.last_accepted {
            peer.last_accepted = name.number;
            if let (Some(arrivals), ..MAX_STREAMS) = (&mut self.arrivals, peer.streams.len()) {
                peer.streams.insert(name, Stream::new(head.flags & PATIENT != 0));
                arrivals.push_back(StreamId { peer: from, incarnation: peer.incarnation, name });
            }
        }
        match peer.streams.get_mut(&name) {
            Some(stream) => stream.receive(head.offset.get(), payload, head.consumed.get()),
            None if peer.resets_due.contains(&name) => Ok(()),
            None if peer.resets_due.len() > 2 * MAX_STREAMS => Err(Malformed),
            None => {
                peer.resets_due.push(name);
                Ok(())
            }
        }
    }

    pub fn due(&self) -> MemberSet {
        self.due
    }

    /// The next frame for `to`, of at most `room` bytes: its head and its payload.
    pub fn poll_transmit(&mut self, to: MemberId, room: usize) -> Option<([u8; HEAD_LEN], &[u8])> {
        if room < MIN_FRAME {
            return None;
        }
        let peer = &mut self.peers[to.index()];
        let done = peer.streams.extract_if(.., |_, stream| stream.is_done());
        peer.resets_due.extend(done.map(|(name, _)| name));
        if let Some(name) = peer.resets_due.pop() {
            return Some((zerocopy::transmute!(head(name, RESET)), &[]));
        }
        // News goes in the order of the names, because a peer accepts only ascending numbers.
        let news = peer.streams.iter().find(|(_, stream)| stream.has_news());
        let unsent = peer.streams.iter().filter(|(_, stream)| stream.has_unsent());
        let next = || unsent.min_by_key(|&(&name, _)| (Some(name) <= peer.last_served, name));
        let Some((&name, _)) = news.or_else(next) else {
            self.due.take(to);
            return None;
        };
        peer.last_served = Some(name);
        let stream = peer.streams.get_mut(&name)?;
        let flags = if stream.is_patient { PATIENT } else { 0 };
        let (offset, consumed, payload) = stream.transmit(room.min(MAX_FRAME) - HEAD_LEN);
        let head = Head { offset: offset.into(), consumed: consumed.into(), ..head(name, flags) };
        Some((zerocopy::transmute!(head), payload))
    }
}

fn head(name: Name, flags: u8) -> Head {
    let len = u8::try_from(HEAD_LEN).expect("a head is short");
    let flags = flags | if name.ours { OPENER } else { 0 };
    Head { len, flags, number: name.number.into(), ..Head::new_zeroed() }
}

#[cfg(test)]
mod tests;
