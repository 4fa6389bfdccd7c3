//! How the fields of a frame's head become bytes: little-endian, in order, with no padding.

use core::time::Duration;

use super::Head;
use crate::ids::nanos;
use crate::{Epoch, Incarnation, Instant, MemberId, MemberSet, Operation, Round, ViewId};

/// Reads a head. Past its end it reads zeros, which is how an older peer's shorter head looks.
pub(crate) struct Reader<'a> {
    rest: &'a [u8],
    /// Ids outside it are malformed, so a parsed id is a safe index.
    roster: MemberSet,
}

impl<'a> Reader<'a> {
    pub(super) fn new(head: &'a [u8], roster: MemberSet) -> Self {
        Self { rest: head, roster }
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) fn take<T: Codec>(&mut self) -> Option<T> {
        T::take(self)
    }
}

pub(crate) trait Codec: Sized {
    fn put(&self, head: &mut Head);
    fn take(reader: &mut Reader<'_>) -> Option<Self>;
}

impl<const N: usize> Codec for [u8; N] {
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn put(&self, head: &mut Head) {
        head.extend_from_slice(self).expect("every head fits its length byte");
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn take(reader: &mut Reader<'_>) -> Option<Self> {
        if let Some((field, rest)) = reader.rest.split_first_chunk() {
            reader.rest = rest;
            return Some(*field);
        }
        let mut field = [0; N];
        field[..reader.rest.len()].copy_from_slice(reader.rest);
        reader.rest = &[];
        Some(field)
    }
}

/// A type that travels as another: `$into` converts, and `$from` converts back or refuses.
macro_rules! travels_as {
    ($type:ty as $wire:ty, $into:expr, $from:expr) => {
        impl Codec for $type {
            #[cfg_attr(not(target_os = "none"), inline(always))]
            fn put(&self, head: &mut Head) {
                let into: fn($type) -> $wire = $into;
                into(*self).put(head);
            }

            #[cfg_attr(not(target_os = "none"), inline(always))]
            fn take(reader: &mut Reader<'_>) -> Option<Self> {
                let from: fn($wire) -> Option<$type> = $from;
                from(reader.take()?)
            }
        }
    };
}
pub(super) use travels_as;

/// A struct that travels as its fields, in the order given here. New ones go at the end.
macro_rules! fields {
    ($type:ty: $($field:ident),*) => {
        impl Codec for $type {
            #[cfg_attr(not(target_os = "none"), inline(always))]
            fn put(&self, head: &mut Head) {
                $(self.$field.put(head);)*
            }

            #[cfg_attr(not(target_os = "none"), inline(always))]
            fn take(reader: &mut Reader<'_>) -> Option<Self> {
                Some(Self { $($field: reader.take()?),* })
            }
        }
    };
}
pub(super) use fields;

travels_as!(u8 as [u8; 1], u8::to_le_bytes, |bytes| Some(u8::from_le_bytes(bytes)));
travels_as!(u16 as [u8; 2], u16::to_le_bytes, |bytes| Some(u16::from_le_bytes(bytes)));
travels_as!(u32 as [u8; 4], u32::to_le_bytes, |bytes| Some(u32::from_le_bytes(bytes)));
travels_as!(u64 as [u8; 8], u64::to_le_bytes, |bytes| Some(u64::from_le_bytes(bytes)));
travels_as!(bool as u8, u8::from, |byte| Some(byte != 0));
travels_as!(usize as u32, |len| len.try_into().unwrap_or(u32::MAX), |len| len.try_into().ok());
travels_as!(Duration as u64, nanos, |ns| Some(Duration::from_nanos(ns)));
travels_as!(Instant as u64, |instant| instant.0, |ns| Some(Instant(ns)));
travels_as!(Incarnation as u64, |incarnation| incarnation.0, |word| Some(Incarnation(word)));
travels_as!(Round as u64, |round| round.0, |number| Some(Round(number)));
travels_as!(Epoch as u64, |epoch| epoch.0, |word| Some(Epoch(word)));
fields!(ViewId: number, proposer);

/// A length whose first field, a `u32`, may be too short. That one stays for the first release.
#[derive(Clone, Copy)]
pub(super) struct Long(pub usize);
travels_as!(Long as u64, |long| long.0 as u64, |len| Some(Long(
    len.try_into().unwrap_or(usize::MAX)
)));

/// [`Operation::code`] in 16 bits: 4 of the kind, 6 of the next byte and 6 of the third. 0 is none.
impl Codec for Option<Operation> {
    #[inline]
    fn put(&self, head: &mut Head) {
        let [kind, second, third, _] = self.map_or(0, Operation::code).to_le_bytes().map(u16::from);
        (kind | second << 4 | third << 10).put(head);
    }

    #[inline]
    fn take(reader: &mut Reader<'_>) -> Option<Self> {
        match u32::from(reader.take::<u16>()?) {
            0 => Some(None),
            bits => Operation::from_code(bits & 15 | (bits >> 4 & 63) << 8 | (bits >> 10) << 16)
                .map(Some),
        }
    }
}

impl Codec for MemberSet {
    fn put(&self, head: &mut Head) {
        self.bits().put(head);
    }

    fn take(reader: &mut Reader<'_>) -> Option<Self> {
        Some(Self::from_bits(reader.take()?)).filter(|&set| reader.roster.covers(set))
    }
}

impl Codec for MemberId {
    fn put(&self, head: &mut Head) {
        u32::from(*self).put(head);
    }

    fn take(reader: &mut Reader<'_>) -> Option<Self> {
        Self::new(reader.take()?).filter(|&id| reader.roster.contains(id))
    }
}

/// As a set of one or none, so that zeros mean none.
impl Codec for Option<MemberId> {
    fn put(&self, head: &mut Head) {
        self.iter().copied().collect::<MemberSet>().put(head);
    }

    fn take(reader: &mut Reader<'_>) -> Option<Self> {
        reader.take().map(MemberSet::lowest)
    }
}
