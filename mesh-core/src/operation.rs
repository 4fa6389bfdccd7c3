//! What a round computes, and the word that names it on the wire and in a mailbox.

use crate::MemberId;

/// What a round does with its participants' parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// Waits for everyone. Parts and result are empty.
    Barrier,
    /// Joins the parts in member order. Their lengths may differ.
    AllGather,
    /// Folds parts of one length element by element, in member order.
    AllReduce(Reduction, ElementType),
    /// Gives everyone this member's part. The others' parts are ignored.
    Broadcast(MemberId),
}

/// How an all-reduce combines two elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// Integers wrap.
    Sum = 0,
    /// The lesser, or NaN if either is.
    Min = 1,
    /// The greater, or NaN if either is.
    Max = 2,
}

impl Reduction {
    /// Every reduction, in the order of their codes.
    pub const ALL: &[Self] = &[Self::Sum, Self::Min, Self::Max];
}

/// The little-endian elements of an all-reduce.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ElementType {
    /// `i32`
    I32 = 0,
    /// `i64`
    I64 = 1,
    /// `f32`
    F32 = 2,
    /// `f64`
    F64 = 3,
    /// IEEE 754 binary16.
    F16 = 4,
    /// bfloat16.
    Bf16 = 5,
}

impl ElementType {
    /// Every type, in the order of their codes.
    pub const ALL: &[Self] = &[Self::I32, Self::I64, Self::F32, Self::F64, Self::F16, Self::Bf16];

    /// Bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }
}

impl Operation {
    /// The operation as a word. Byte 0 is the kind (1 barrier, 2 all-gather, 3 all-reduce,
    /// 4 broadcast), byte 1 the reduction or the root, and byte 2 the element type.
    #[inline]
    pub fn code(self) -> u32 {
        match self {
            Self::Barrier => 1,
            Self::AllGather => 2,
            Self::AllReduce(reduction, element) => {
                3 | (reduction as u32) << 8 | (element as u32) << 16
            }
            Self::Broadcast(root) => 4 | u32::from(root) << 8,
        }
    }

    /// The reverse of [`code`](Self::code).
    #[inline]
    pub fn from_code(code: u32) -> Option<Self> {
        match code.to_le_bytes().map(usize::from) {
            [1, 0, 0, 0] => Some(Self::Barrier),
            [2, 0, 0, 0] => Some(Self::AllGather),
            [3, reduction, element, 0] => Some(Self::AllReduce(
                *Reduction::ALL.get(reduction)?,
                *ElementType::ALL.get(element)?,
            )),
            [4, root, 0, 0] => MemberId::new(root).map(Self::Broadcast),
            _ => None,
        }
    }
}
