//! Why links do not form, which the host is told once.

use mesh_core::{MemberId, MemberSet};

use crate::{Output, Problem};

pub(crate) struct Problems<const MEMBERS: usize> {
    latest: [Option<Problem>; MEMBERS],
    untold: MemberSet,
}

impl<const MEMBERS: usize> Problems<MEMBERS> {
    pub(crate) const fn new() -> Self {
        Self { latest: [None; MEMBERS], untold: MemberSet::EMPTY }
    }

    pub(crate) fn report(&mut self, peer: MemberId, problem: Problem) {
        if self.latest[peer.index()].replace(problem) != Some(problem) {
            self.untold.insert(peer);
        }
    }

    pub(crate) fn clear(&mut self, peer: MemberId) {
        self.latest[peer.index()] = None;
        self.untold.take(peer);
    }

    pub(crate) fn next_untold(&mut self) -> Option<Output> {
        let peer = self.untold.lowest()?;
        self.untold.take(peer);
        Some(Output::Problem(peer, self.latest[peer.index()]?))
    }
}
