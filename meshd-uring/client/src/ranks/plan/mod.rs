//! A call as a list of steps, which one rank takes one after another. No I/O.
//!
//! A long call is cut into pieces, and the list is made a piece at a time. A rank sends a piece before it
//! receives the one before, so the fifos stay busy. What two ranks have outstanding always fits in the fifo
//! between them, so no send waits for a rank that is itself stuck in one.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use super::peers::HEAD_LEN;
use super::{Operation, Span};

/// About what one piece puts in one fifo. Up to three are there at once, beside what the reader has consumed
/// and not yet told of. It is nearly the fifo's step of notice, so that a notice goes with the next piece.
/// Both ends must cut a call alike, so this is part of the protocol.
const PIECE: usize = 508 << 10;
/// Up to this many bytes from all the others, each rank reduces everything itself, which saves a hop.
const SHORT: usize = 64 << 10;
/// Of a piece, so that no element is split.
const ALIGNMENT: usize = 64;

/// Which of a group's ranks share a member.
#[derive(Debug)]
pub(super) struct Layout {
    me: usize,
    /// The ranks of each member that has any. Both ascend, and reductions run in this order.
    members: Vec<Vec<usize>>,
    /// By rank: its member's position in that list, and its own there.
    positions: Vec<(usize, usize)>,
}

impl Layout {
    pub(super) fn new(me: usize, member_of_each: &[u8]) -> Self {
        let mut ids = member_of_each.to_vec();
        ids.sort_unstable();
        ids.dedup();
        let mut members = vec![Vec::new(); ids.len()];
        let place = |(rank, id)| {
            let member = ids.binary_search(id).expect("it is listed");
            members[member].push(rank);
            (member, members[member].len() - 1)
        };
        let positions = member_of_each.iter().enumerate().map(place).collect();
        Self { me, members, positions }
    }

    pub(super) fn me(&self) -> usize {
        self.me
    }

    pub(super) fn spans_members(&self) -> bool {
        self.members.len() > 1
    }

    fn size(&self) -> usize {
        self.positions.len()
    }

    fn home(&self) -> usize {
        self.positions[self.me].0
    }

    fn neighbours(&self) -> impl Iterator<Item = usize> + Clone {
        self.members[self.home()].iter().copied()
    }

    /// Who on `member` exchanges that member's data with `rank`. On its own member that is itself.
    fn delegate(&self, rank: usize, member: usize) -> usize {
        let ranks = &self.members[member];
        ranks[self.positions[rank].1 % ranks.len()]
    }

    /// Ours on each member, in order.
    fn delegates(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.members.len()).map(|member| self.delegate(self.me, member))
    }

    fn is_delegate_of(&self, rank: usize) -> bool {
        self.delegate(rank, self.home()) == self.me
    }
}

/// `total` is a length that both ends know, so that they find out if they differ.
#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Send {
        to: usize,
        bytes: Span,
        total: usize,
    },
    Receive {
        from: usize,
        into: Span,
        total: usize,
        reduces: bool,
    },
    /// A message of any length that fits.
    ReceiveMessage(Span),
    Copy {
        from: Span,
        into: Span,
    },
    Reduce {
        from: Span,
        into: Span,
    },
    /// Every rank's part is in it.
    Complete(Span),
}

/// A part of the data, whose result one rank makes or has.
struct Shard {
    owner: usize,
    input: Span,
    output: Span,
}

enum Pattern {
    /// If it `reduces`, each shard is reduced at its delegates, and then at its owner. If it `spreads`, it
    /// then goes back the same way.
    Sharded { shards: Vec<Shard>, reduces: bool, spreads: bool },
    /// Each rank reduces all of its member's parts, and then all members' results.
    Whole { input: Span, output: Span },
    /// Spans go straight from rank to rank.
    Direct { sends: Vec<(usize, Span)>, receives: Vec<(usize, Span)> },
    /// All its steps were known from the start.
    Message,
}

pub(super) struct Plan {
    pattern: Pattern,
    piece_len: usize,
    /// Of the longest span.
    len: usize,
    /// The piece that the next steps begin with.
    piece: usize,
    /// Room for two pieces. Only its capacity is used.
    scratch: Vec<u8>,
    pub steps: VecDeque<Step>,
}

impl Plan {
    /// For a call that has been prepared.
    pub(super) fn new(
        layout: &Layout,
        operation: Operation,
        inputs: &[Span],
        outputs: &[Span],
    ) -> Self {
        let (me, size) = (layout.me, layout.size());
        let only = |spans: &[Span]| spans.first().copied().unwrap_or(Span::EMPTY);
        let (input, output) = (only(inputs), only(outputs));
        let sharded = |shards, reduces, spreads| Pattern::Sharded { shards, reduces, spreads };
        let by_rank = |spans: &[Span]| spans.iter().copied().enumerate().collect();
        let mut steps = VecDeque::new();
        let pattern = match operation {
            Operation::Barrier => Pattern::Whole { input, output },
            Operation::AllReduce(..) if size <= 2 || input.len <= SHORT / (size - 1) => {
                Pattern::Whole { input, output }
            }
            Operation::AllReduce(..) => {
                let len = input.len.div_ceil(size).next_multiple_of(ALIGNMENT);
                let shard = |owner| {
                    let [input, output] = [input, output].map(|it| it.part(owner * len, len));
                    Shard { owner, input, output }
                };
                sharded((0..size).map(shard).collect(), true, true)
            }
            Operation::Reduce(.., root) => {
                sharded(vec![Shard { owner: root as usize, input, output }], true, false)
            }
            Operation::ReduceScatter(..) => {
                let shard = |(owner, &input)| Shard { owner, input, output };
                sharded(inputs.iter().enumerate().map(shard).collect(), true, false)
            }
            Operation::Broadcast(root) => {
                sharded(vec![Shard { owner: root as usize, input: output, output }], false, true)
            }
            Operation::AllGather => {
                let shard = |(owner, &output)| Shard {
                    owner,
                    input: if owner == me { input } else { output },
                    output,
                };
                sharded(outputs.iter().enumerate().map(shard).collect(), false, true)
            }
            Operation::Gather(root) => {
                Pattern::Direct { sends: vec![(root as usize, input)], receives: by_rank(outputs) }
            }
            Operation::Scatter(root) => {
                Pattern::Direct { sends: by_rank(inputs), receives: vec![(root as usize, output)] }
            }
            Operation::AllToAll => {
                Pattern::Direct { sends: by_rank(inputs), receives: by_rank(outputs) }
            }
            Operation::Send { to, .. } => {
                steps.push_back(Step::Send { to: to as usize, bytes: input, total: input.len });
                Pattern::Message
            }
            Operation::Receive { .. } => {
                steps.push_back(Step::ReceiveMessage(output));
                Pattern::Message
            }
        };
        let (mut piece_len, mut len) = (PIECE, inputs.iter().chain(outputs).map(|it| it.len).max());
        if let Pattern::Sharded { shards, .. } = &pattern {
            // A rank sends a neighbour a piece of every shard for which that is the delegate.
            let crowded = layout.members.iter().map(Vec::len).filter(|&ranks| ranks > 1);
            let most = crowded.map(|ranks| most_shards_of_a_delegate(layout, shards, ranks)).max();
            piece_len = shard_piece_len(most.unwrap_or(1));
            len = shards.iter().map(|shard| shard.input.len).max();
        }
        let len = len.unwrap_or(0);
        let scratch = Vec::with_capacity(if size > 2 { 2 * len.min(piece_len) } else { 0 });
        Self { pattern, piece_len, len, piece: 0, scratch, steps }
    }

    pub(super) fn is_long(&self) -> bool {
        self.len > SHORT
    }

    /// Adds the next piece's steps, which may be none. Says whether there was a next piece.
    pub(super) fn extend(&mut self, layout: &Layout) -> bool {
        // The last piece takes two more turns to come back.
        if matches!(self.pattern, Pattern::Message)
            || self.piece == self.len.div_ceil(self.piece_len).max(1) + 2
        {
            return false;
        }
        let scratch = Span { start: self.scratch.as_mut_ptr(), len: self.scratch.capacity() };
        let half = scratch.len / 2;
        let mut turn = Turn {
            layout,
            steps: &mut self.steps,
            piece: self.piece,
            piece_len: self.piece_len,
            earlier: scratch.part(0, half),
            partial: scratch.part(half, half),
        };
        match &self.pattern {
            Pattern::Sharded { shards, reduces, spreads } => {
                turn.sharded(shards, *reduces, *spreads)
            }
            Pattern::Whole { input, output } => turn.whole(*input, *output),
            Pattern::Direct { sends, receives } => turn.direct(sends, receives),
            Pattern::Message => {}
        }
        self.piece += 1;
        true
    }
}

/// Where a piece of each of so many `shards` goes into one fifo, each with a head of its own.
fn shard_piece_len(shards: usize) -> usize {
    ((PIECE / shards).saturating_sub(HEAD_LEN) / ALIGNMENT).max(1) * ALIGNMENT
}

fn most_shards_of_a_delegate(layout: &Layout, shards: &[Shard], ranks: usize) -> usize {
    let mut counts = vec![0; ranks];
    for shard in shards {
        counts[layout.positions[shard.owner].1 % ranks] += 1;
    }
    counts.into_iter().max().unwrap_or(1)
}

/// Makes the steps that begin with one piece, and carry on with the two before it.
struct Turn<'a> {
    layout: &'a Layout,
    steps: &'a mut VecDeque<Step>,
    piece: usize,
    piece_len: usize,
    /// Room for the reduction of the parts that come before ours.
    earlier: Span,
    /// Room for our member's part of another's shard.
    partial: Span,
}

impl Turn<'_> {
    /// Of the piece `lag` before this turn's. An empty span has one piece, so that its length is checked.
    fn cut(&self, span: Span, lag: usize) -> Option<Span> {
        let at = self.piece.checked_sub(lag)? * self.piece_len;
        (at < span.len || at == 0).then(|| span.part(at, self.piece_len))
    }

    fn send(&mut self, to: impl IntoIterator<Item = usize>, bytes: Span, total: usize) {
        let others = to.into_iter().filter(|&to| to != self.layout.me);
        self.steps.extend(others.map(|to| Step::Send { to, bytes, total }));
    }

    fn receive(&mut self, from: usize, into: Span, total: usize, reduces: bool) {
        self.steps.push_back(Step::Receive { from, into, total, reduces });
    }

    fn copy(&mut self, from: Span, into: Span) {
        if from.start != into.start {
            self.steps.push_back(Step::Copy { from, into });
        }
    }

    /// Reduces the parts of `ranks` in their order. Ours is in `into` already.
    fn fold(&mut self, ranks: impl Iterator<Item = usize> + Clone, into: Span, total: usize) {
        let before = ranks.clone().take_while(|&rank| rank != self.layout.me).count();
        let earlier = self.earlier.part(0, into.len);
        for (position, rank) in ranks.enumerate() {
            if position > before || position < before && before == 1 {
                self.receive(rank, into, total, true);
            } else if position < before {
                self.receive(rank, earlier, total, position > 0);
            } else if before > 1 {
                self.steps.push_back(Step::Reduce { from: earlier, into });
            }
        }
    }

    fn whole(&mut self, input: Span, output: Span) {
        let (layout, total) = (self.layout, input.len);
        if let Some(piece) = self.cut(input, 0) {
            self.send(layout.neighbours(), piece, total);
        }
        if let Some((own, piece)) = self.cut(input, 1).zip(self.cut(output, 1)) {
            self.copy(own, piece);
            self.fold(layout.neighbours(), piece, total);
            self.send((0..layout.size()).filter(|&rank| layout.is_delegate_of(rank)), piece, total);
        }
        if let Some(piece) = self.cut(output, 2) {
            self.fold(layout.delegates(), piece, total);
            self.steps.push_back(Step::Complete(piece));
        }
    }

    fn sharded(&mut self, shards: &[Shard], reduces: bool, spreads: bool) {
        let layout = self.layout;
        if reduces {
            self.reduce_on_this_member(shards);
        }
        if let Some(&Shard { input, output, .. }) = shards.iter().find(|it| it.owner == layout.me)
            && let Some((own, piece)) = self.cut(input, 1).zip(self.cut(output, 1))
        {
            if reduces {
                self.fold(layout.delegates(), piece, input.len);
                self.steps.push_back(Step::Complete(piece));
            } else {
                self.copy(own, piece);
            }
            if spreads {
                self.send(layout.delegates(), piece, input.len);
            }
        }
        if spreads {
            self.spread_on_this_member(shards);
        }
    }

    /// Each delegate reduces its shards over this member's ranks, and sends them to their owners.
    fn reduce_on_this_member(&mut self, shards: &[Shard]) {
        let layout = self.layout;
        for shard in shards {
            if let Some(piece) = self.cut(shard.input, 0) {
                self.send([layout.delegate(shard.owner, layout.home())], piece, shard.input.len);
            }
        }
        let is_alone = layout.neighbours().count() == 1;
        for shard in shards.iter().filter(|shard| layout.is_delegate_of(shard.owner)) {
            let Some(own) = self.cut(shard.input, 0) else { continue };
            let partial = if shard.owner == layout.me {
                shard.output.part(self.piece * self.piece_len, own.len)
            } else if is_alone {
                own
            } else {
                self.partial.part(0, own.len)
            };
            self.copy(own, partial);
            self.fold(layout.neighbours(), partial, shard.input.len);
            self.send([shard.owner], partial, shard.input.len);
        }
    }

    /// Each delegate takes its shards from their owners, and gives them to this member's ranks.
    fn spread_on_this_member(&mut self, shards: &[Shard]) {
        let layout = self.layout;
        for shard in shards.iter().filter(|shard| layout.is_delegate_of(shard.owner)) {
            let Some(piece) = self.cut(shard.output, 2) else { continue };
            if shard.owner != layout.me {
                self.receive(shard.owner, piece, shard.output.len, false);
            }
            self.send(layout.neighbours(), piece, shard.output.len);
        }
        for shard in shards.iter().filter(|shard| !layout.is_delegate_of(shard.owner)) {
            if let Some(piece) = self.cut(shard.output, 2) {
                let delegate = layout.delegate(shard.owner, layout.home());
                self.receive(delegate, piece, shard.output.len, false);
            }
        }
    }

    fn direct(&mut self, sends: &[(usize, Span)], receives: &[(usize, Span)]) {
        for &(to, span) in sends {
            if let Some(piece) = self.cut(span, 0) {
                self.send([to], piece, span.len);
            }
        }
        for &(from, span) in receives {
            let Some(piece) = self.cut(span, 1) else { continue };
            if from != self.layout.me {
                self.receive(from, piece, span.len, false);
            } else if let Some(&(_, own)) = sends.iter().find(|&&(to, _)| to == from) {
                self.copy(self.cut(own, 1).expect("it is as long"), piece);
            }
        }
    }
}
