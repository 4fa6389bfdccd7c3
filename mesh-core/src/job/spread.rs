//! Sharing a job's ranks out among nodes.

use super::NodeId;

/// Which node gets the next rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MapBy {
    /// The same, until it is full.
    #[default]
    Slot,
    /// The next that has room.
    Node,
}

impl MapBy {
    /// Turns each node's room into its share of `ranks`. Those that no room holds are spread evenly.
    pub fn share(self, ranks: u32, rooms: &mut [u32]) {
        let total = rooms.iter().fold(0, |sum: u32, &room| sum.saturating_add(room));
        if let Some(extra) = ranks.checked_sub(total) {
            for (_, node) in (0..extra).zip((0..rooms.len()).cycle()) {
                rooms[node] += 1;
            }
            return;
        }
        let mut left = ranks;
        if self == Self::Slot {
            for room in rooms {
                *room = left.min(*room);
                left -= *room;
            }
            return;
        }
        let mut whole_turns = 0;
        let takers = |turn| rooms.iter().map(|&room| u32::from(room > turn)).sum::<u32>();
        while let Some(rest) = left.checked_sub(takers(whole_turns)) {
            (left, whole_turns) = (rest, whole_turns + 1);
        }
        for room in rooms {
            let one_more = u32::from(*room > whole_turns).min(left);
            *room = whole_turns.min(*room) + one_more;
            left -= one_more;
        }
    }

    /// The node of each rank in turn, given each node's share.
    pub fn deal(self, shares: &[u32]) -> impl Iterator<Item = NodeId> {
        let turns = match self {
            Self::Slot => 1,
            Self::Node => shares.iter().copied().max().unwrap_or(0),
        };
        (0..turns).flat_map(move |turn| {
            shares.iter().zip(0..=u8::MAX).flat_map(move |(&share, node)| {
                let count = if self == Self::Slot { share } else { u32::from(share > turn) };
                (0..count).map(move |_| NodeId(node))
            })
        })
    }
}
