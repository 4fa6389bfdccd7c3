//! The 16-bit floats, to and from `f32`. A library's conversions branch, which keeps a loop of them
//! from being vectorised and makes it ten times slower.

/// IEEE 754 binary16.
#[derive(Clone, Copy)]
pub struct F16(pub u16);

/// The upper half of an `f32`.
#[derive(Clone, Copy)]
pub struct Bf16(pub u16);

/// The bits of mantissa that `f32` has beyond binary16.
const EXTRA: u32 = 13;
/// The difference of their exponents' biases, in its place in an `f32`.
const REBIAS: u32 = (127 - 15) << 23;
const LEAST_NORMAL: f32 = 1.0 / 16384.0;

/// Drops the last `bits` of `word`, rounding to nearest and ties to even.
#[inline(always)]
fn round_off(word: u32, bits: u32) -> u32 {
    word.wrapping_add((1 << (bits - 1)) - 1 + (word >> bits & 1)) >> bits
}

#[inline(always)]
fn low_half(word: u32) -> u16 {
    (word & 0xffff) as u16
}

/// Orders the numbers of either type as their values are ordered.
#[inline(always)]
pub(super) fn rank(bits: u16) -> i16 {
    let size = (bits & 0x7fff).cast_signed();
    if bits < 0x8000 { size } else { -size }
}

impl F16 {
    /// Exactly.
    #[inline(always)]
    pub fn widen(self) -> f32 {
        let (sign, size) = (u32::from(self.0 & 0x8000), u32::from(self.0 & 0x7fff));
        let normal = (size << EXTRA) + REBIAS;
        // With the least exponent it has a leading one too many, which the subtraction takes off.
        let subnormal = (f32::from_bits(normal + (1 << 23)) - LEAST_NORMAL).to_bits();
        let finite = if size < 0x0400 { subnormal } else { normal };
        f32::from_bits(sign << 16 | if size < 0x7c00 { finite } else { normal + REBIAS })
    }

    /// To the nearest, and ties to even.
    #[inline(always)]
    pub fn narrow(value: f32) -> Self {
        let (sign, size) = (value.to_bits() >> 16 & 0x8000, value.abs());
        let normal = round_off(size.to_bits().wrapping_sub(REBIAS), EXTRA);
        // The last place of a half is that of a subnormal, so the addition does the rounding.
        let subnormal = (size + 0.5).to_bits();
        let finite = if size < LEAST_NORMAL { subnormal & 0x07ff } else { normal };
        let number = sign | if size < 65536.0 { finite } else { 0x7c00 };
        Self(low_half(if value.is_nan() { 0x7e00 } else { number }))
    }
}

impl Bf16 {
    /// Exactly.
    #[inline(always)]
    pub fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }

    /// To the nearest, and ties to even.
    #[inline(always)]
    pub fn narrow(value: f32) -> Self {
        Self(low_half(if value.is_nan() { 0x7fc0 } else { round_off(value.to_bits(), 16) }))
    }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    #[test]
    fn every_value_widens_as_the_half_crate_has_it() {
        let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
        for bits in 0..=u16::MAX {
            assert!(same(F16(bits).widen(), f16::from_bits(bits).to_f32()), "{bits:#x}");
            assert!(same(Bf16(bits).widen(), bf16::from_bits(bits).to_f32()), "{bits:#x}");
        }
    }

    #[test]
    fn values_around_every_tie_narrow_as_the_half_crate_has_it() {
        let ties = (0..=u32::MAX).step_by(1 << (EXTRA - 1));
        for bits in ties.flat_map(|tie| [tie.wrapping_sub(1), tie, tie + 1]) {
            let value = f32::from_bits(bits);
            let expected = match value.is_nan() {
                true => (0x7e00, 0x7fc0),
                false => (f16::from_f32(value).to_bits(), bf16::from_f32(value).to_bits()),
            };
            assert_eq!((F16::narrow(value).0, Bf16::narrow(value).0), expected, "{bits:#x}");
        }
    }
}
