//! A rank-to-node map as PMI writes it: `(vector,(first node,nodes,ranks on each),...)`. The blocks
//! repeat for as long as there are ranks.

use core::fmt;

use super::NodeId;
use crate::limits::MAX_MEMBERS;

#[derive(Clone, Copy)]
struct Block {
    first: u8,
    nodes: u8,
    each: u32,
}

impl Block {
    fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.splitn(3, ',');
        let (first, nodes) = (numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?);
        let block = Self { first, nodes, each: numbers.next()?.parse().ok()? };
        first.checked_add(nodes).filter(|_| nodes > 0 && block.each > 0).map(|_| block)
    }

    fn unpack(self) -> impl Iterator<Item = NodeId> + Clone {
        let nodes = self.first..self.first + self.nodes;
        nodes.flat_map(move |node| (0..self.each).map(move |_| NodeId(node)))
    }
}

/// It displays the map that its iterator gives.
#[derive(Clone, Copy, Debug)]
pub struct Packed<Map>(pub Map);

impl Packed<()> {
    /// The node of each rank in turn, without end.
    pub fn unpack(text: &str) -> Option<impl Iterator<Item = NodeId> + Clone> {
        let blocks = text.strip_prefix("(vector,(")?.strip_suffix("))")?.split("),(");
        let blocks = blocks.map(Block::parse);
        let is_sound = blocks.clone().all(|block| block.is_some());
        is_sound.then(|| blocks.flatten().flat_map(Block::unpack).cycle())
    }
}

impl<Map: Iterator<Item = NodeId> + Clone> Packed<Map> {
    fn blocks(&self) -> impl Iterator<Item = Block> + Clone {
        let mut map = self.0.clone().peekable();
        let runs = core::iter::from_fn(move || {
            let (node, mut len) = (map.next()?, 1);
            while map.next_if_eq(&node).is_some() {
                len += 1;
            }
            Some((node.0, len))
        });
        let mut runs = runs.peekable();
        core::iter::from_fn(move || {
            let ((first, each), mut nodes) = (runs.next()?, 1);
            while runs.next_if_eq(&(first + nodes, each)).is_some() {
                nodes += 1;
            }
            Some(Block { first, nodes, each })
        })
    }
}

impl<Map: Iterator<Item = NodeId> + Clone> fmt::Display for Packed<Map> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_period = |&count: &usize| {
            let repeated = self.blocks().take(count).flat_map(Block::unpack).cycle();
            self.0.clone().zip(repeated).all(|(node, guess)| node == guess)
        };
        f.write_str("(vector")?;
        for block in self.blocks().take((1..MAX_MEMBERS).find(is_period).unwrap_or(usize::MAX)) {
            write!(f, ",({},{},{})", block.first, block.nodes, block.each)?;
        }
        f.write_str(")")
    }
}
