//! The arithmetic of ranks' reductions.
//!
//! Each gives the same bits whichever operand comes first, and on every processor. So a rank may add
//! what came before it to its own part, in place.

use mesh_core::{Bf16, F16};
use meshd_base::Error;

/// How a reduction among ranks combines their elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Integers wrap. Of booleans it is the "or".
    Sum = 0,
    /// The least, or NaN if any is.
    Min = 1,
    /// The greatest, or NaN if any is.
    Max = 2,
    /// The sum, divided by the number of ranks. Integers round toward zero. Not for booleans.
    Average = 3,
    /// Integers wrap.
    Product = 4,
    /// Bitwise, for integers and booleans.
    And = 5,
    /// Likewise.
    Or = 6,
    /// Likewise.
    Xor = 7,
}

/// The little-endian elements of a reduction among ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Element {
    /// `i32`
    I32 = 0,
    /// `i64`
    I64 = 1,
    /// `f32`
    F32 = 2,
    /// `f64`
    F64 = 3,
    /// IEEE 754's binary16
    F16 = 4,
    /// bfloat16
    Bf16 = 5,
    /// `i8`
    I8 = 6,
    /// `u8`
    U8 = 7,
    /// `i16`
    I16 = 8,
    /// `u16`
    U16 = 9,
    /// A byte that is 0 or 1
    Bool = 10,
}

impl Reduction {
    /// Every reduction, in the order of their codes.
    pub const ALL: &[Self] = &[
        Self::Sum,
        Self::Min,
        Self::Max,
        Self::Average,
        Self::Product,
        Self::And,
        Self::Or,
        Self::Xor,
    ];

    pub(super) fn check(self, element: Element) -> Result<(), Error> {
        use Element::{Bf16, Bool, F16, F32, F64};
        match (self, element) {
            (Self::And | Self::Or | Self::Xor, F16 | Bf16 | F32 | F64) => {
                Err(Error::Misuse("a bitwise reduction takes no floats; use integers or booleans"))
            }
            (Self::Average, Bool) => Err(Error::Misuse("booleans have no average; use numbers")),
            _ => Ok(()),
        }
    }
}

impl Element {
    /// Every element, in the order of their codes.
    pub const ALL: &[Self] = &[
        Self::I32,
        Self::I64,
        Self::F32,
        Self::F64,
        Self::F16,
        Self::Bf16,
        Self::I8,
        Self::U8,
        Self::I16,
        Self::U16,
        Self::Bool,
    ];

    /// In bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::Bool => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }
}

/// Combines `part` into `total`, which is as long. An average is a sum until it is [divided](divide).
pub(super) fn combine(reduction: Reduction, element: Element, total: &mut [u8], part: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if matches!(reduction, Reduction::Sum | Reduction::Average) && is_x86_feature_detected!("avx2")
    {
        /// Only sums are hot enough to be built twice. The vectors' width changes no bit.
        #[target_feature(enable = "avx2")]
        fn sum_with_avx2(element: Element, total: &mut [u8], part: &[u8]) {
            combine_as(Reduction::Sum, element, total, part);
        }
        // SAFETY: the processor has AVX2.
        #[expect(unsafe_code)]
        return unsafe { sum_with_avx2(element, total, part) };
    }
    combine_as(reduction, element, total, part);
}

#[inline(always)]
fn combine_as(reduction: Reduction, element: Element, total: &mut [u8], part: &[u8]) {
    use Reduction::{And, Average, Max, Min, Or, Product, Sum, Xor};

    macro_rules! integers {
        ($type:ty) => {{
            let coding = (<$type>::from_le_bytes, <$type>::to_le_bytes);
            match reduction {
                Min => fold(total, part, coding, Ord::min),
                Max => fold(total, part, coding, Ord::max),
                Product => fold(total, part, coding, <$type>::wrapping_mul),
                _ => fold(total, part, coding, <$type>::wrapping_add),
            }
        }};
    }
    macro_rules! floats {
        ($type:ty, $coding:expr) => {{
            // Of two equal numbers only zeros can differ, and the negative one is the lesser.
            let tie = |a: $type, b: $type, bits| {
                if a == b { <$type>::from_bits(bits) } else { <$type>::NAN }
            };
            let least = |a: $type, b: $type| {
                if a < b {
                    a
                } else if b < a {
                    b
                } else {
                    tie(a, b, a.to_bits() | b.to_bits())
                }
            };
            let greatest = |a: $type, b: $type| {
                if a > b {
                    a
                } else if b > a {
                    b
                } else {
                    tie(a, b, a.to_bits() & b.to_bits())
                }
            };
            match reduction {
                Min => fold(total, part, $coding, least),
                Max => fold(total, part, $coding, greatest),
                Product => fold(total, part, $coding, |a, b| a * b),
                _ => fold(total, part, $coding, |a, b| a + b),
            }
        }};
    }
    let bytes = (u8::from_le_bytes, u8::to_le_bytes);
    match (reduction, element) {
        (And, _) | (Min | Product, Element::Bool) => fold(total, part, bytes, |a, b| a & b),
        (Or, _) | (Sum | Max | Average, Element::Bool) => fold(total, part, bytes, |a, b| a | b),
        (Xor, _) => fold(total, part, bytes, |a, b| a ^ b),
        (_, Element::I8) => integers!(i8),
        (_, Element::U8) => integers!(u8),
        (_, Element::I16) => integers!(i16),
        (_, Element::U16) => integers!(u16),
        (_, Element::I32) => integers!(i32),
        (_, Element::I64) => integers!(i64),
        (_, Element::F16) => floats!(f32, (read_f16, write_f16)),
        (_, Element::Bf16) => floats!(f32, (read_bf16, write_bf16)),
        (_, Element::F32) => floats!(f32, (f32::from_le_bytes, write_f32)),
        (_, Element::F64) => floats!(f64, (f64::from_le_bytes, write_f64)),
    }
}

pub(super) fn divide(element: Element, sums: &mut [u8], count: u16) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(element: Element, sums: &mut [u8], count: u16) {
            divide_as(element, sums, count);
        }
        // SAFETY: the processor has AVX2.
        #[expect(unsafe_code)]
        return unsafe { with_avx2(element, sums, count) };
    }
    divide_as(element, sums, count);
}

#[inline(always)]
fn divide_as(element: Element, sums: &mut [u8], count: u16) {
    macro_rules! integers {
        ($type:ty) => {
            map(sums, |bytes| {
                let mean = i64::from(<$type>::from_le_bytes(bytes)) / i64::from(count);
                <$type>::try_from(mean).expect("a mean is nearer to zero").to_le_bytes()
            })
        };
    }
    let ranks = f32::from(count);
    match element {
        Element::I8 => integers!(i8),
        Element::U8 | Element::Bool => integers!(u8),
        Element::I16 => integers!(i16),
        Element::U16 => integers!(u16),
        Element::I32 => integers!(i32),
        Element::I64 => map(sums, |sum| (i64::from_le_bytes(sum) / i64::from(count)).to_le_bytes()),
        Element::F16 => map(sums, |sum| write_f16(read_f16(sum) / ranks)),
        Element::Bf16 => map(sums, |sum| write_bf16(read_bf16(sum) / ranks)),
        Element::F32 => map(sums, |sum| write_f32(f32::from_le_bytes(sum) / ranks)),
        Element::F64 => map(sums, |sum| write_f64(f64::from_le_bytes(sum) / f64::from(count))),
    }
}

#[inline(always)]
fn fold<const N: usize, T>(
    total: &mut [u8],
    part: &[u8],
    (read, write): (impl Fn([u8; N]) -> T, impl Fn(T) -> [u8; N]),
    step: impl Fn(T, T) -> T,
) {
    for (total, part) in total.as_chunks_mut().0.iter_mut().zip(part.as_chunks().0) {
        *total = write(step(read(*total), read(*part)));
    }
}

#[inline(always)]
fn map<const N: usize>(elements: &mut [u8], change: impl Fn([u8; N]) -> [u8; N]) {
    for element in elements.as_chunks_mut().0 {
        *element = change(*element);
    }
}

// Processors differ in the NaN that they make, so every one is written as the same.

#[inline(always)]
fn write_f32(value: f32) -> [u8; 4] {
    if value.is_nan() { 0x7fc0_0000 } else { value.to_bits() }.to_le_bytes()
}

#[inline(always)]
fn write_f64(value: f64) -> [u8; 8] {
    if value.is_nan() { 0x7ff8_0000_0000_0000 } else { value.to_bits() }.to_le_bytes()
}

#[inline(always)]
fn read_f16(bytes: [u8; 2]) -> f32 {
    F16(u16::from_le_bytes(bytes)).widen()
}

#[inline(always)]
fn write_f16(value: f32) -> [u8; 2] {
    F16::narrow(value).0.to_le_bytes()
}

#[inline(always)]
fn read_bf16(bytes: [u8; 2]) -> f32 {
    Bf16(u16::from_le_bytes(bytes)).widen()
}

#[inline(always)]
fn write_bf16(value: f32) -> [u8; 2] {
    Bf16::narrow(value).0.to_le_bytes()
}

#[test]
fn the_order_of_two_operands_changes_no_bit() {
    let edges = [0.0, -0.0, 1.5, f32::INFINITY, f32::NAN, -f32::NAN].map(f32::to_le_bytes);
    let mut random = fastrand::Rng::with_seed(1);
    let [mut a, mut b] = [(); 2].map(|()| (0..4000).map(|_| random.u8(..)).collect::<Vec<_>>());
    for (first, second) in edges.iter().flat_map(|first| edges.map(|second| (first, second))) {
        a.extend(first);
        b.extend(second);
    }
    for &element in Element::ALL {
        for &reduction in Reduction::ALL.iter().filter(|it| it.check(element).is_ok()) {
            let (mut ab, mut ba) = (a.clone(), b.clone());
            combine(reduction, element, &mut ab, &b);
            combine(reduction, element, &mut ba, &a);
            assert!(ab == ba && ab != a, "{reduction:?} of {element:?}");
        }
    }
}
