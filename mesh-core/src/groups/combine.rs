//! The rules of a round: who disagrees, and the arithmetic. The order is that of the members' ids.

pub(crate) mod halves;

use halves::{Bf16, F16, rank};

use crate::{ElementType, MemberId, MemberSet, Operation, Reduction, RoundError};

/// `asked` gives each member's operation and the length of its part.
pub(super) fn agreed_operation(
    participants: MemberSet,
    asked: impl Fn(MemberId) -> (Option<Operation>, usize),
) -> Result<Operation, RoundError> {
    let request = |member| match asked(member) {
        (operation @ Some(Operation::AllReduce(..)), len) => (operation, len),
        (operation, _) => (operation, 0),
    };
    let like = |member| participants.filter(|other| request(other) == request(member));
    let first = participants.lowest().ok_or(RoundError::Empty)?;
    if like(first) == participants {
        return request(first).0.ok_or(RoundError::Empty);
    }
    let camps = participants.iter().map(like);
    let fewest_dissenters = camps.map(|camp| participants - camp).min_by_key(|set| set.len());
    Err(RoundError::Mismatch(fewest_dissenters.unwrap_or_default()))
}

/// Folds parts of the length of `total` into it.
pub(super) fn reduce<'a>(
    reduction: Reduction,
    element: ElementType,
    parts: impl Iterator<Item = &'a [u8]> + Clone,
    total: &mut [u8],
) {
    /// Stays in the first-level cache while every part passes over it.
    const BLOCK: usize = 4096;
    let fold_in = widest_fold();
    for (start, block) in (0..).step_by(BLOCK).zip(total.chunks_mut(BLOCK)) {
        let range = start..start + block.len();
        let mut pieces = parts.clone().map(|part| &part[range.clone()]);
        let first = pieces.next().expect("a round with no part is an error");
        match pieces.next() {
            Some(second) => fold_in(reduction, element, block, Some(first), second),
            None => block.copy_from_slice(first),
        }
        pieces.for_each(|piece| fold_in(reduction, element, block, None, piece));
    }
}

/// Adds `part` to `total`. Unlike the least and the greatest, a sum of two has the same bits in either order.
pub(super) fn add(element: ElementType, total: &mut [u8], part: &[u8]) {
    widest_fold()(Reduction::Sum, element, total, None, part);
}

type Fold = fn(Reduction, ElementType, &mut [u8], Option<&[u8]>, &[u8]);

/// [`fold_in`] with this processor's vectors. Their width changes no bit of a result.
#[allow(unsafe_code)]
fn widest_fold() -> Fold {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2")]
        fn with_avx2(r: Reduction, e: ElementType, to: &mut [u8], a: Option<&[u8]>, b: &[u8]) {
            fold_in(r, e, to, a, b);
        }
        cpufeatures::new!(avx2, "avx2");
        if avx2::get() {
            // SAFETY: the processor has AVX2, and its system saves those registers.
            return |r, e, to, a, b| unsafe { with_avx2(r, e, to, a, b) };
        }
    }
    fold_in
}

/// Combines `part` with `first`, or without that with what `total` holds.
#[inline(always)]
fn fold_in(
    reduction: Reduction,
    element: ElementType,
    total: &mut [u8],
    first: Option<&[u8]>,
    part: &[u8],
) {
    match element {
        ElementType::I32 => reduce_as::<4, i32>(reduction, total, first, part),
        ElementType::I64 => reduce_as::<8, i64>(reduction, total, first, part),
        ElementType::F32 => reduce_as::<4, f32>(reduction, total, first, part),
        ElementType::F64 => reduce_as::<8, f64>(reduction, total, first, part),
        ElementType::F16 => reduce_as::<2, F16>(reduction, total, first, part),
        ElementType::Bf16 => reduce_as::<2, Bf16>(reduction, total, first, part),
    }
}

#[inline(always)]
fn reduce_as<const N: usize, T: Element<N>>(
    reduction: Reduction,
    total: &mut [u8],
    first: Option<&[u8]>,
    part: &[u8],
) {
    match reduction {
        Reduction::Sum => fold(total, first, part, T::sum),
        Reduction::Min => fold(total, first, part, T::least),
        Reduction::Max => fold(total, first, part, T::greatest),
    }
}

#[inline(always)]
fn fold<const N: usize, T: Element<N>>(
    total: &mut [u8],
    first: Option<&[u8]>,
    part: &[u8],
    step: impl Fn(T, T) -> T,
) {
    let pairs = total.as_chunks_mut().0.iter_mut().zip(part.as_chunks().0);
    match first {
        Some(first) => {
            for ((total, part), first) in pairs.zip(first.as_chunks().0) {
                *total = step(T::read(*first), T::read(*part)).write();
            }
        }
        None => {
            for (total, part) in pairs {
                *total = step(T::read(*total), T::read(*part)).write();
            }
        }
    }
}

trait Element<const N: usize>: Copy {
    fn read(bytes: [u8; N]) -> Self;
    fn write(self) -> [u8; N];
    fn sum(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
}

macro_rules! element {
    ($type:ty, $size:literal, |$a:ident, $b:ident| $sum:expr, $least:expr, $greatest:expr) => {
        impl Element<$size> for $type {
            fn read(bytes: [u8; $size]) -> Self {
                Self::from_le_bytes(bytes)
            }
            fn write(self) -> [u8; $size] {
                self.to_le_bytes()
            }
            #[inline(always)]
            fn sum(self, $b: Self) -> Self {
                let $a = self;
                $sum
            }
            #[inline(always)]
            fn least(self, $b: Self) -> Self {
                let $a = self;
                $least
            }
            #[inline(always)]
            fn greatest(self, $b: Self) -> Self {
                let $a = self;
                $greatest
            }
        }
    };
}

macro_rules! float {
    ($type:ty, $size:literal, $nan:literal) => {
        element!(
            $type,
            $size,
            // Processors differ in the NaN that an addition makes, so every one becomes the same.
            |a, b| Some(a + b).filter(|sum| !sum.is_nan()).unwrap_or(Self::from_bits($nan)),
            if b < a || b.is_nan() { b } else { a },
            if b > a || b.is_nan() { b } else { a }
        );
    };
}

macro_rules! half {
    ($type:ident, $infinity:literal) => {
        impl $type {
            fn from_le_bytes(bytes: [u8; 2]) -> Self {
                Self(u16::from_le_bytes(bytes))
            }
            fn to_le_bytes(self) -> [u8; 2] {
                self.0.to_le_bytes()
            }
            fn is_nan(self) -> bool {
                self.0 & 0x7fff > $infinity
            }
        }
        element!(
            $type,
            2,
            |a, b| Self::narrow(a.widen() + b.widen()),
            if (rank(b.0) < rank(a.0)) & !a.is_nan() | b.is_nan() { b } else { a },
            if (rank(b.0) > rank(a.0)) & !a.is_nan() | b.is_nan() { b } else { a }
        );
    };
}

element!(i32, 4, |a, b| a.wrapping_add(b), a.min(b), a.max(b));
element!(i64, 8, |a, b| a.wrapping_add(b), a.min(b), a.max(b));
float!(f32, 4, 0x7fc0_0000);
float!(f64, 8, 0x7ff8_0000_0000_0000);
half!(F16, 0x7c00);
half!(Bf16, 0x7f80);

#[cfg(test)]
mod tests {
    use super::*;

    fn reduced<const N: usize, T: Element<N>>(element: ElementType, values: &[T]) -> [Vec<u8>; 3] {
        let bytes: Vec<_> = values.iter().map(|value| value.write()).collect();
        [Reduction::Sum, Reduction::Min, Reduction::Max].map(|reduction| {
            let mut total = vec![0; N];
            reduce(reduction, element, bytes.iter().map(|part| &part[..]), &mut total);
            total
        })
    }

    fn check<const N: usize, T: Element<N>>(element: ElementType, parts: &[T], expected: [T; 3]) {
        assert_eq!(reduced(element, parts), expected.map(|value| value.write().to_vec()));
    }

    #[test]
    fn every_type_has_a_sum_a_least_and_a_greatest() {
        check(ElementType::I32, &[i32::MAX, -5, 6], [i32::MIN, -5, i32::MAX]);
        check(ElementType::I64, &[1_i64 << 40, -5, 6], [(1 << 40) + 1, -5, 1 << 40]);
        check(ElementType::F32, &[1.5_f32, -2.0, 4.0], [3.5, -2.0, 4.0]);
        check(ElementType::F64, &[1.5_f64, -2.0, 4.0], [3.5, -2.0, 4.0]);
        let (parts, expected) = ([1.5, -2.0, 4.0], [3.5, -2.0, 4.0]);
        check(ElementType::F16, &parts.map(F16::narrow), expected.map(F16::narrow));
        check(ElementType::Bf16, &parts.map(Bf16::narrow), expected.map(Bf16::narrow));
    }

    #[test]
    fn wide_vectors_give_the_same_bits() {
        let noise =
            |seed| (0..1000).flat_map(move |at| crate::ids::digest([seed, at]).to_le_bytes());
        let (first, part): (Vec<_>, Vec<_>) = (noise(1).collect(), noise(2).collect());
        for &element in ElementType::ALL {
            for &reduction in Reduction::ALL {
                let [narrow, wide] = [fold_in, widest_fold()].map(|fold| {
                    let mut total = vec![0; part.len()];
                    fold(reduction, element, &mut total, Some(&first), &part);
                    total
                });
                assert!(narrow == wide, "{reduction:?} of {element:?}");
            }
        }
    }

    #[test]
    fn sums_are_taken_in_member_order() {
        check(ElementType::F32, &[1e8_f32, 1.0, -1e8], [0.0, -1e8, 1e8]);
        check(ElementType::F32, &[1e8_f32, -1e8, 1.0], [1.0, -1e8, 1e8]);
    }

    #[test]
    fn a_nan_spreads_and_has_the_same_bits_on_any_processor() {
        let nan = f32::from_bits(0x7fc0_0000);
        check(ElementType::F32, &[1.0, nan, 2.0], [nan; 3]);
        check(ElementType::F32, &[nan, 1.0], [nan; 3]);
        check(ElementType::F16, &[1.0, nan, -2.0].map(F16::narrow), [F16(0x7e00); 3]);
        check(ElementType::Bf16, &[1.0, nan, -2.0].map(Bf16::narrow), [Bf16(0x7fc0); 3]);
        let (low, high) = (f32::NEG_INFINITY, f32::INFINITY);
        check(ElementType::F32, &[high, low], [nan, low, high]);
    }

    #[test]
    fn a_mismatch_names_those_who_differ_from_the_most() {
        let sum = Operation::AllReduce(Reduction::Sum, ElementType::I32);
        let named = |bits| Err(RoundError::Mismatch(MemberSet::from_bits(bits)));
        let agreed = |asked: &[(Operation, usize)]| {
            let request = |id: MemberId| (Some(asked[id.index()].0), asked[id.index()].1);
            agreed_operation(MemberSet::first(asked.len()), request)
        };
        assert_eq!(agreed(&[]), Err(RoundError::Empty));
        assert_eq!(agreed(&[(sum, 8), (sum, 4), (sum, 4)]), named(0b001));
        assert_eq!(agreed(&[(sum, 4), (Operation::Barrier, 0)]), named(0b10));
        assert_eq!(
            agreed(&[(Operation::AllGather, 4), (Operation::AllGather, 0)]),
            Ok(Operation::AllGather)
        );
    }
}
