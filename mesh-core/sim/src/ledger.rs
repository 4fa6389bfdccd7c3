//! What all members have seen, and the contracts that tie one member's history to another's.

use std::collections::BTreeMap;

use mesh_core::{Epoch, Incarnation, MemberSet, Quorum, Round, ViewId};

use crate::Coverage;

#[derive(Default)]
pub(crate) struct Ledger {
    /// A restarted proposer may use a number again, so its incarnation is part of the key.
    views: BTreeMap<(ViewId, u64), MemberSet>,
    /// The participants' state after each stable round. It digests every result before it.
    stable: BTreeMap<(Epoch, Round), u64>,
    /// Under `Quorum::Any` the sides of a partition each have a history.
    splits_allowed: bool,
    pub evictions: usize,
    pub coverage: Coverage,
}

impl Ledger {
    pub(crate) fn new(quorum: Quorum) -> Self {
        Self { splits_allowed: quorum == Quorum::Any, ..Self::default() }
    }

    pub(crate) fn installed(&mut self, id: ViewId, proposer: Incarnation, members: MemberSet) {
        let agreed = *self.views.entry((id, proposer.0)).or_insert(members);
        assert_eq!(agreed, members, "two sets for {id:?}");
    }

    pub(crate) fn stable(&mut self, epoch: Epoch, round: Round, state: u64) {
        let agreed = *self.stable.entry((epoch, round)).or_insert(state);
        assert!(agreed == state || self.splits_allowed, "two histories to {round:?} of {epoch:?}");
    }

    pub(crate) fn view_count(&self) -> usize {
        self.views.len()
    }
}
