//! The fifos to and from the other ranks, and the fragments in them.
//!
//! All calls between two ranks share one fifo each way. A fragment waits there until its call takes it, so
//! that it is copied only once. It is set aside only if it is in the way of another.

#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use mesh_core::MemberId;
use meshd_base::fifo::{Reader, Writer};
use meshd_base::rank_page::RankPage;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::protocol::{Request, Seated};
use crate::control::{Uninherited, frame};

/// Short enough to stay in the cache from its writer to its reader.
pub(super) const MAX_PAYLOAD: usize = 32 << 10;
const BATCH: usize = 16 * MAX_PAYLOAD;
/// Of heads and payloads.
const ALIGNMENT: usize = 64;
pub(super) const HEAD_LEN: usize = size_of::<Head>();

/// Fragments with one key from one rank keep their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Key {
    pub generation: u64,
    /// Of the group. It is odd for messages, and even for collectives.
    pub context: u64,
    /// A message's tag, or a collective's number.
    pub tag: u64,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Head {
    pub key: Key,
    /// Of the call's operation.
    pub signature: u64,
    pub total: usize,
    /// Within its step.
    pub offset: usize,
    pub len: usize,
    pub reserved: u64,
}

const _: () = assert!(HEAD_LEN == ALIGNMENT);

#[derive(Default)]
struct Peer {
    outgoing: Option<Writer>,
    has_asked_for_outgoing: bool,
    incoming: Option<Reader>,
    /// If it is on this member.
    page: Option<RankPage>,
    aside: BTreeMap<Key, VecDeque<(Head, Vec<u8>)>>,
    has_left: bool,
}

/// Why a fragment is not to be had.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Miss {
    NotYet,
    /// Another is first in the fifo.
    Behind,
    /// The rank has left.
    Never,
}

pub(super) struct Peers {
    /// By the ranks' ids.
    all: BTreeMap<u64, Peer>,
    page: Arc<RankPage>,
    socket: Arc<Uninherited>,
}

impl Peers {
    pub(super) fn new(page: Arc<RankPage>, socket: Arc<Uninherited>) -> Self {
        Self { all: BTreeMap::new(), page, socket }
    }

    /// A daemon that has died is noticed by the thread that listens to it.
    pub(super) fn ask_daemon(&self, request: &Request) {
        let _ = frame::write(&**self.socket, request);
    }

    /// `files` are the fifo and perhaps the rank's page.
    pub(super) fn add_fifo(
        &mut self,
        id: u64,
        is_outgoing: bool,
        files: &[OwnedFd],
    ) -> io::Result<()> {
        let peer = self.all.entry(id).or_default();
        if let Some(page) = files.get(1).filter(|_| peer.page.is_none()) {
            peer.page = Some(RankPage::map(page)?);
        }
        if is_outgoing {
            peer.outgoing = Some(Writer::map(&files[0])?);
        } else {
            peer.incoming = Some(Reader::map(&files[0])?);
        }
        Ok(())
    }

    pub(super) fn note_left(&mut self, id: u64) {
        self.all.entry(id).or_default().has_left = true;
    }

    /// Drops all that is from before `generation`, whose ranks are those that `is_in` accepts.
    pub(super) fn begin_generation(&mut self, generation: u64, is_in: impl Fn(u64) -> bool) {
        self.all.retain(|&id, _| is_in(id));
        for peer in self.all.values_mut() {
            peer.aside.retain(|key, _| key.generation >= generation);
        }
    }

    /// `is_last` is of its step.
    pub(super) fn send(
        &mut self,
        to: &Seated,
        head: &Head,
        payload: &[u8],
        is_last: bool,
    ) -> Result<(), Miss> {
        let peer = self.all.entry(to.id).or_default();
        let len = HEAD_LEN + payload.len().next_multiple_of(ALIGNMENT);
        let Some(writer) = peer.outgoing.as_mut().filter(|_| !peer.has_left) else {
            if peer.has_left {
                return Err(Miss::Never);
            } else if !std::mem::replace(&mut peer.has_asked_for_outgoing, true) {
                self.ask_daemon(&Request::Open(to.id));
            }
            return Err(Miss::NotYet);
        };
        if !writer.has_room(len) {
            return Err(Miss::Behind);
        }
        writer.write(0, head.as_bytes());
        writer.write(HEAD_LEN, payload);
        writer.commit(len);
        // A daemon that wakes may take our core, so it gets a batch.
        if is_last || peer.page.is_some() || (head.offset + head.len).is_multiple_of(BATCH) {
            self.wake(to);
        }
        Ok(())
    }

    fn wake(&self, rank: &Seated) {
        let member = MemberId::new(rank.member.into()).expect("a daemon has no other ids");
        match self.all.get(&rank.id).and_then(|peer| peer.page.as_ref()) {
            Some(page) => page.ring(),
            None if self.page.post_news(member) => self.ask_daemon(&Request::Wake),
            None => {}
        }
    }

    /// Gives `take` the next fragment with `key`, if that is at `offset` in its step.
    pub(super) fn receive<T>(
        &mut self,
        from: &Seated,
        (key, offset): (Key, usize),
        take: impl FnOnce(&Head, &[u8]) -> T,
    ) -> Result<T, Miss> {
        let peer = self.all.get_mut(&from.id).ok_or(Miss::NotYet)?;
        if let Some(fragments) = peer.aside.get_mut(&key) {
            let (head, payload) =
                fragments.pop_front_if(|(head, _)| head.offset == offset).ok_or(Miss::NotYet)?;
            if fragments.is_empty() {
                peer.aside.remove(&key);
            }
            return Ok(take(&head, &payload));
        }
        let empty = if peer.has_left { Miss::Never } else { Miss::NotYet };
        let reader = peer.incoming.as_mut().ok_or(empty)?;
        let (head, payload, len) = first_fragment(reader).ok_or(empty)?;
        if (head.key, head.offset) != (key, offset) {
            return Err(Miss::Behind);
        }
        let taken = take(&head, payload);
        if reader.consume(len) {
            self.wake(from);
        }
        Ok(taken)
    }

    /// Takes the first fragment out of a rank's fifo, and keeps it unless it is from before `generation`.
    /// Says whether there was one.
    pub(super) fn set_aside(&mut self, from: &Seated, generation: u64) -> bool {
        let Some(Peer { incoming: Some(reader), aside, .. }) = self.all.get_mut(&from.id) else {
            return false;
        };
        let Some((head, payload, len)) = first_fragment(reader) else { return false };
        if head.key.generation >= generation {
            aside.entry(head.key).or_default().push_back((head, payload.into()));
        }
        if reader.consume(len) {
            self.wake(from);
        }
        true
    }
}

/// If it is there whole: its head, its payload, and the room that it takes.
fn first_fragment(reader: &mut Reader) -> Option<(Head, &[u8], usize)> {
    // SAFETY: the writer is a rank of our group or our daemon, and leaves the bytes alone until they are
    // consumed, which takes the reader back.
    let bytes = unsafe { &*reader.bytes() };
    let (head, rest) = Head::read_from_prefix(bytes).ok()?;
    let padded = head.len.checked_next_multiple_of(ALIGNMENT).filter(|&len| len <= rest.len())?;
    Some((head, &rest[..head.len], HEAD_LEN + padded))
}
