//! Which rows are a member's. kernels/runtime/share.h has the same rule.

use std::ops::Range;

use mesh_core::{MemberId, MemberSet};

/// Sharers take equal runs of rows in the order of their ids. Anyone else takes none.
pub(crate) fn share_of(member: MemberId, sharers: MemberSet, rows: usize) -> Range<usize> {
    let (rank, count) = (sharers.iter().position(|it| it == member), sharers.len());
    rank.map_or(0..0, |rank| rows * rank / count..rows * (rank + 1) / count)
}
