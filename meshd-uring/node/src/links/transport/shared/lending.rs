//! A part that is lent is not copied into the ring. The peer maps the group's memory, and reads the part there.
//!
//! A member writes over a part two rounds later, when every participant has it. A peer that was left out
//! may still have a reference to it in its ring. So the member first marks those references as void, and the
//! peer checks that mark after each copy. To drop such a piece is safe: on a broken link it would be lost too.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use mesh_core::limits::MAX_GROUPS;
use mesh_core::{GroupId, Malformed, MemberId, MemberSet};
use meshd_base::memory::{Loan, Pages, ReadOnly, Shared};
use rustix::fs::OFlags;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::offer::Offer;

const GROUP_MEMORY: &str = "mesh-group";
/// A shorter piece is as quickly copied.
const LONG_PIECE: usize = 4096;

/// In the link's memory, for each side: a `u32` for each slot, which is the serial of the loan that it has mapped.
const MAPPED_OFFSET: usize = 0;
/// Likewise, a `u64` for each place: its references before this count of the ring are void.
const VOID_OFFSET: usize = MAPPED_OFFSET + 2 * MAX_GROUPS * size_of::<u32>();

/// The head of a LEND frame. A serial of 0 only ends the slot's last loan.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Lend {
    slot: u8,
    serial: U32,
    offer: Offer,
}

/// The head of a REFER frame, which says where the trailer of the next frame lies.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Reference {
    /// Twice the group's slot, and one more for the second of its places.
    place: u8,
    offset: U64,
}

/// One of the two places in which our parts lie by turns.
#[derive(Default)]
struct PartPlace {
    addresses: Range<usize>,
    /// Whether its present part is to be read here, and not go through the rings.
    is_lent: bool,
    /// Those that were sent a reference to its present part.
    readers: MemberSet,
    /// Whether the last part that was lent here before it had any.
    was_read: bool,
}

struct Lent {
    group: GroupId,
    serial: u32,
    offer: Offer,
    _file: OwnedFd,
    base: usize,
    places: [PartPlace; 2],
}

/// The groups of this member whose memory its peers may read.
#[derive(Default)]
pub(in crate::links) struct Lender {
    loans: Vec<Lent>,
    /// It grows when a loan begins or ends.
    changes: u32,
}

/// A group's memory that is yet to be [lent](Lender::lend).
pub(crate) struct Lendable {
    offer: Offer,
    file: OwnedFd,
    base: usize,
}

impl Lendable {
    /// With the memory, and a descriptor by which a participant can read it too.
    pub(crate) fn new(len: usize) -> io::Result<(Self, Pages, Loan, OwnedFd)> {
        let create =
            |name: &str| Loan::new(name, len).map(|(loan, pages, file)| ((loan, pages), file));
        let (offer, (loan, pages), file) = Offer::make(GROUP_MEMORY, create)?;
        let copy = file.try_clone()?;
        Ok((Self { offer, file, base: pages.base().addr() }, pages, loan, copy))
    }
}

impl Lender {
    pub(in crate::links) fn lend(
        &mut self,
        group: GroupId,
        Lendable { offer, file, base }: Lendable,
    ) {
        self.changes = self.changes.wrapping_add(1).max(1);
        let (serial, places) = (self.changes, Default::default());
        self.loans.push(Lent { group, serial, offer, _file: file, base, places });
    }

    /// Nothing may be written to that memory afterwards.
    pub(in crate::links) fn end(&mut self, group: GroupId) {
        self.loans.retain(|lent| lent.group != group);
        self.changes = self.changes.wrapping_add(1);
    }

    /// Our next part will be written to `place`. Returns its number, and the peers whose references to it
    /// must be made void first.
    #[inline]
    pub(in crate::links) fn reclaim(
        &mut self,
        group: GroupId,
        place: &[u8],
        is_lent: bool,
    ) -> Option<(usize, MemberSet)> {
        let lent = self.loans.iter_mut().find(|lent| lent.group == group)?;
        let addresses = addresses_of(place);
        let is_it = |known: &PartPlace| known.addresses == addresses || known.addresses.is_empty();
        let which = lent.places.iter().position(is_it).expect("a group has two places");
        let before = &lent.places[which];
        let readers = before.readers;
        let was_read = if before.is_lent { !readers.is_empty() } else { before.was_read };
        lent.places[which] = PartPlace { addresses, is_lent, readers: MemberSet::EMPTY, was_read };
        Some((2 * group.index() + which, readers))
    }

    /// Whether `piece` is of a part that is lent, and lies where a peer has read the one before.
    #[inline]
    pub(in crate::links) fn is_read_in_place(&mut self, piece: &[u8]) -> bool {
        self.find(piece).is_some_and(|(lent, which)| lent.places[which].was_read)
    }

    /// The loan and the number of the place in which a long `piece` lies, if that is lent.
    #[inline]
    fn find(&mut self, piece: &[u8]) -> Option<(&mut Lent, usize)> {
        if piece.len() < LONG_PIECE {
            return None;
        }
        let address = piece.as_ptr().addr();
        self.loans.iter_mut().find_map(|lent| {
            let which =
                lent.places.iter().position(|it| it.is_lent && it.addresses.contains(&address))?;
            Some((lent, which))
        })
    }
}

fn addresses_of(bytes: &[u8]) -> Range<usize> {
    bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len()
}

fn mapped(memory: &Shared, borrower: usize, slot: usize) -> &AtomicU32 {
    memory.word(MAPPED_OFFSET + 4 * (borrower * MAX_GROUPS + slot))
}

fn void(memory: &Shared, lender: usize, place: usize) -> &AtomicU64 {
    &memory.long_words(VOID_OFFSET, 4 * MAX_GROUPS)[2 * lender * MAX_GROUPS + place]
}

/// What one peer has been lent.
pub(super) struct Outgoing {
    /// Ours in the link.
    side: usize,
    /// By slot: the serial that it was sent, and the one that it should be.
    told: [u32; MAX_GROUPS],
    wanted: [u32; MAX_GROUPS],
    /// The lender's count of changes, while those two agree.
    settled_at: Option<u32>,
}

impl Outgoing {
    pub(super) fn new(side: usize) -> Self {
        Self { side, told: [0; MAX_GROUPS], wanted: [0; MAX_GROUPS], settled_at: None }
    }

    /// The next news of a loan.
    #[inline]
    pub(super) fn poll(&mut self, lender: &Lender) -> Option<Lend> {
        if self.settled_at == Some(lender.changes) { None } else { self.next_change(lender) }
    }

    fn next_change(&mut self, lender: &Lender) -> Option<Lend> {
        for (slot, (told, &wanted)) in (0..).zip(self.told.iter_mut().zip(&self.wanted)) {
            let lent = lender.loans.iter().find(|lent| lent.serial == wanted);
            let (serial, offer) = lent.map_or((0, Offer::new_zeroed()), |it| (it.serial, it.offer));
            if std::mem::replace(told, serial) != serial {
                return Some(Lend { slot, serial: serial.into(), offer });
            }
        }
        self.settled_at = Some(lender.changes);
        None
    }

    /// If `piece` is of a part that the peer can read in its place. A peer is offered a group's memory
    /// only once it gets a long part of that group.
    #[inline]
    pub(super) fn refer(
        &mut self,
        memory: &Shared,
        lender: &mut Lender,
        peer: MemberId,
        piece: &[u8],
    ) -> Option<Reference> {
        let (lent, which) = lender.find(piece)?;
        let slot = lent.group.index();
        if mapped(memory, 1 - self.side, slot).load(Relaxed) != lent.serial {
            (self.wanted[slot], self.settled_at) = (lent.serial, None);
            return None;
        }
        lent.places[which].readers.insert(peer);
        let place = (2 * slot + which).try_into().expect("there are few slots");
        Some(Reference { place, offset: ((piece.as_ptr().addr() - lent.base) as u64).into() })
    }

    /// Voids the references to `place` in the first `written` bytes of the ring.
    pub(super) fn void(&self, memory: &Shared, place: usize, written: usize) {
        void(memory, self.side, place).store(written as u64, Relaxed);
        // Pairs with the fence in `Incoming::copy`. A weaker one would not order a large copy's streaming stores.
        fence(SeqCst);
    }
}

/// What one peer has lent us. It trusts nothing that the peer says.
pub(super) struct Incoming {
    /// Ours in the link.
    side: usize,
    groups: [Option<ReadOnly>; MAX_GROUPS],
}

impl Incoming {
    pub(super) fn new(side: usize) -> Self {
        Self { side, groups: [const { None }; MAX_GROUPS] }
    }

    /// If the memory cannot be mapped, the peer goes on copying its parts.
    pub(super) fn take(
        &mut self,
        memory: &Shared,
        Lend { slot, serial, offer }: Lend,
    ) -> Result<(), Malformed> {
        let group = self.groups.get_mut(usize::from(slot)).ok_or(Malformed)?;
        if let Some(last) = group.take() {
            last.release_aside();
        }
        let file = offer.open(GROUP_MEMORY, OFlags::RDONLY);
        *group = file.and_then(|file| ReadOnly::map_whole(&file)).ok();
        if group.is_some() {
            mapped(memory, self.side, slot.into()).store(serial.get(), Relaxed);
        }
        Ok(())
    }

    /// Copies what a reference at `count` in the ring names. Says whether the bytes are still the part's.
    #[inline]
    pub(super) fn copy(
        &self,
        memory: &Shared,
        (reference, count): (Reference, usize),
        into: &mut [u8],
    ) -> Result<bool, Malformed> {
        let place = usize::from(reference.place);
        let group = self.groups.get(place / 2).and_then(Option::as_ref).ok_or(Malformed)?;
        let room = group.bytes().len().checked_sub(into.len()).ok_or(Malformed)?;
        let offset = usize::try_from(reference.offset.get()).ok().filter(|&it| it <= room);
        group.read(offset.ok_or(Malformed)?, into);
        fence(Acquire);
        Ok(void(memory, 1 - self.side, place).load(Relaxed) <= count as u64)
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        // The peer may have died, and then the last mapping frees its memory.
        for group in self.groups.iter_mut().filter_map(Option::take) {
            group.release_aside();
        }
    }
}

#[test]
fn a_reference_holds_until_its_place_is_reclaimed() {
    use mesh_core::{Config, Core, GroupSpec, Incarnation, Instant};

    let (peer, now) = (MemberId::FIRST, Instant::default());
    let spec = GroupSpec::new("g", MemberSet::first(1), 8);
    let mut core = Core::<_, 1, 1>::new(Config::new(peer, 1), Incarnation(1), now);
    let group = core.join(now, &spec, vec![0; spec.memory_len(1).unwrap()]).unwrap();

    let (link, _file) = Shared::create("test", 4096).unwrap();
    let (lendable, mut pages, ..) = Lendable::new(2 * LONG_PIECE).unwrap();
    let (mut lender, mut outgoing, mut incoming) =
        (Lender::default(), Outgoing::new(0), Incoming::new(1));
    lender.lend(group, lendable);
    pages.as_mut().fill(7);
    let places: Vec<_> = pages.as_ref().chunks(LONG_PIECE).collect();
    for place in &places {
        assert!(lender.reclaim(group, place, true).unwrap().1.is_empty());
    }
    assert!(outgoing.refer(&link, &mut lender, peer, places[0]).is_none());
    incoming.take(&link, outgoing.poll(&lender).unwrap()).unwrap();
    let [first, second] =
        [0, 1].map(|at| outgoing.refer(&link, &mut lender, peer, places[at]).unwrap());

    let (place, readers) = lender.reclaim(group, places[0], false).unwrap();
    assert_eq!(readers, MemberSet::EMPTY.with(peer));
    assert!(outgoing.refer(&link, &mut lender, peer, places[0]).is_none());
    outgoing.void(&link, place, 128);
    let mut bytes = vec![0; LONG_PIECE];
    let beyond = Reference { offset: (second.offset.get() + 1).into(), ..second };
    let copied = [(first, 64), (first, 128), (second, 64), (beyond, 64)]
        .map(|reference| incoming.copy(&link, reference, &mut bytes));
    assert_eq!(copied, [Ok(false), Ok(true), Ok(true), Err(Malformed)]);
    assert_eq!(bytes, places[1]);

    assert!(!lender.is_read_in_place(places[1]));
    lender.reclaim(group, places[1], true).unwrap();
    assert_eq!([0, 1].map(|at| lender.is_read_in_place(places[at])), [false, true]);
    // A part that was not lent has come between.
    lender.reclaim(group, places[0], true).unwrap();
    assert!(lender.is_read_in_place(places[0]));
    lender.reclaim(group, places[0], true).unwrap();
    assert!(!lender.is_read_in_place(places[0]));
}
