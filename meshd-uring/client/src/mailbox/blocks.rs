//! A long all-reduce's result in 32 blocks, so that a participant can take each as soon as it is made.

use std::ops::Range;

/// A set of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Blocks(pub(super) u32);

impl Blocks {
    pub const ALL: Self = Self(u32::MAX);

    /// Those of a result of `len` bytes that lie within `ranges`, which ascend.
    pub fn within(ranges: impl Iterator<Item = Range<usize>>, len: usize) -> Self {
        let (mut blocks, mut run) = (0, 0..0);
        for range in ranges {
            run = if range.start == run.end { run.start..range.end } else { range };
            let end = if run.end == len { u32::BITS as usize } else { run.end / block_len(len) };
            (run.start.div_ceil(block_len(len))..end).for_each(|index| blocks |= 1 << index);
        }
        Self(blocks)
    }

    pub fn and(self, others: Self) -> Self {
        Self(self.0 & others.0)
    }

    pub fn without(self, others: Self) -> Self {
        Self(self.0 & !others.0)
    }

    /// In a result of `len` bytes.
    pub fn ranges(self, len: usize) -> impl Iterator<Item = Range<usize>> {
        let bound = move |index: usize| len.min(index * block_len(len));
        let indices = (0..u32::BITS as usize).filter(move |index| self.0 & 1 << index != 0);
        indices.map(move |index| bound(index)..bound(index + 1))
    }
}

fn block_len(len: usize) -> usize {
    len.div_ceil(u32::BITS as usize).next_multiple_of(64).max(64)
}

#[test]
fn a_block_is_there_once_all_its_bytes_are() {
    let len = 30 * 128 + 8;
    let there = |ranges: &[Range<usize>]| {
        let ranges = Blocks::within(ranges.iter().cloned(), len).ranges(len);
        ranges.filter(|range| !range.is_empty()).collect::<Vec<_>>()
    };
    assert_eq!(there(&[0..127, 192..383]), []);
    assert_eq!(there(&[0..192, 192..300, 3776..len]), [0..128, 128..256, 3840..len]);
    assert_eq!(Blocks::within([0..1920, 1920..len].into_iter(), len), Blocks::ALL);
    assert_eq!(Blocks::ALL.ranges(len).map(|range| range.len()).sum::<usize>(), len);
}
