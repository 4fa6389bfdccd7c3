//! What a rank asks of its group.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr;

use meshd_base::Error;

use super::{Element, Reduction};

/// Some of the caller's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub start: *mut u8,
    pub len: usize,
}

// SAFETY: it is only an address. Whoever makes a `Call` of it vouches for the memory, on any thread.
unsafe impl Send for Span {}
// SAFETY: likewise.
unsafe impl Sync for Span {}

impl Span {
    pub(super) const EMPTY: Self = Self { start: ptr::dangling_mut(), len: 0 };

    pub(super) fn of(bytes: &[u8]) -> Self {
        Self { start: bytes.as_ptr().cast_mut(), len: bytes.len() }
    }

    pub(super) fn of_mut(bytes: &mut [u8]) -> Self {
        Self { start: bytes.as_mut_ptr(), len: bytes.len() }
    }

    /// Up to `len` bytes from `at` on.
    pub(super) fn part(self, at: usize, len: usize) -> Self {
        let at = at.min(self.len);
        Self { start: self.start.wrapping_add(at), len: len.min(self.len - at) }
    }

    pub(super) fn overlaps(self, other: Self) -> bool {
        let end = |span: Self| span.start.addr() + span.len;
        self.start.addr().max(other.start.addr()) < end(self).min(end(other))
    }

    /// An empty one may have come with a null pointer.
    pub(super) fn bytes(self) -> *mut [u8] {
        let Self { start, len } = if self.len == 0 { Self::EMPTY } else { self };
        ptr::slice_from_raw_parts_mut(start, len)
    }
}

/// A call's kind. Where a rank is named, it is one of the group's own, from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Barrier,
    AllReduce(Reduction, Element),
    Reduce(Reduction, Element, u32),
    ReduceScatter(Reduction, Element),
    Broadcast(u32),
    AllGather,
    Gather(u32),
    Scatter(u32),
    AllToAll,
    Send { to: u32, tag: u64 },
    Receive { from: Option<u32>, tag: u64 },
}

impl Operation {
    /// From the numbers that the C header and the Python package have. Each ignores what it does not use.
    pub fn from_codes(
        kind: u32,
        (reduction, element): (u32, u32),
        rank: Option<u32>,
        tag: u64,
    ) -> Result<Self, Error> {
        let arithmetic =
            Reduction::ALL.get(reduction as usize).zip(Element::ALL.get(element as usize));
        let (&how, &of) = arithmetic
            .ok_or(Error::Misuse("there is no such reduction or element; use the named ones"))?;
        let named = rank.unwrap_or(u32::MAX);
        Ok(match kind {
            0 => Self::Barrier,
            1 => Self::AllReduce(how, of),
            2 => Self::Reduce(how, of, named),
            3 => Self::ReduceScatter(how, of),
            4 => Self::Broadcast(named),
            5 => Self::AllGather,
            6 => Self::Gather(named),
            7 => Self::Scatter(named),
            8 => Self::AllToAll,
            9 => Self::Send { to: named, tag },
            10 => Self::Receive { from: rank, tag },
            _ => return Err(Error::Misuse("there is no such operation; use the named ones")),
        })
    }
}

/// How many spans an operation takes on one side.
#[derive(Clone, Copy)]
enum Count {
    Unused,
    One,
    ForEachRank,
}

/// An operation with its memory. All ranks of a group make the same calls in the same order, but for
/// sends and receives.
#[derive(Debug)]
#[must_use = "it does nothing until a group runs it"]
pub struct Call<'a> {
    pub(super) operation: Operation,
    pub(super) inputs: Vec<Span>,
    pub(super) outputs: Vec<Span>,
    memory: PhantomData<&'a mut [u8]>,
}

impl<'a> Call<'a> {
    /// Where an operation takes a span for each rank, a single one is cut into equal parts.
    ///
    /// # Safety
    /// For `'a`, nobody else writes the inputs, or reads or writes the outputs.
    #[doc(hidden)]
    pub unsafe fn from_spans(operation: Operation, inputs: Vec<Span>, outputs: Vec<Span>) -> Self {
        Self { operation, inputs, outputs, memory: PhantomData }
    }

    fn new(operation: Operation, input: &'a [u8], output: &'a mut [u8]) -> Self {
        // SAFETY: both are borrowed for `'a`.
        unsafe { Self::from_spans(operation, vec![Span::of(input)], vec![Span::of_mut(output)]) }
    }

    fn in_place(operation: Operation, data: &'a mut [u8]) -> Self {
        let span = Span::of_mut(data);
        // SAFETY: it is borrowed for `'a`.
        unsafe { Self::from_spans(operation, vec![span], vec![span]) }
    }

    /// Ends once every rank has begun it.
    pub fn barrier() -> Self {
        Self::new(Operation::Barrier, &[], &mut [])
    }

    /// Replaces `data` with the reduction of all ranks' `data`.
    pub fn all_reduce(data: &'a mut [u8], reduction: Reduction, element: Element) -> Self {
        Self::in_place(Operation::AllReduce(reduction, element), data)
    }

    /// As [`all_reduce`](Self::all_reduce), but only `root`'s data changes.
    pub fn reduce(data: &'a mut [u8], reduction: Reduction, element: Element, root: u32) -> Self {
        Self::in_place(Operation::Reduce(reduction, element, root), data)
    }

    /// `input` has an equal part for each rank, and `output` gets the reduction of all parts for ours.
    pub fn reduce_scatter(
        input: &'a [u8],
        output: &'a mut [u8],
        reduction: Reduction,
        element: Element,
    ) -> Self {
        Self::new(Operation::ReduceScatter(reduction, element), input, output)
    }

    /// Replaces `data` with `root`'s.
    pub fn broadcast(data: &'a mut [u8], root: u32) -> Self {
        Self::new(Operation::Broadcast(root), &[], data)
    }

    /// `output` gets every rank's `input`, in the order of the ranks.
    pub fn all_gather(input: &'a [u8], output: &'a mut [u8]) -> Self {
        Self::new(Operation::AllGather, input, output)
    }

    /// As [`all_gather`](Self::all_gather), but only `root`'s output is used.
    pub fn gather(input: &'a [u8], output: &'a mut [u8], root: u32) -> Self {
        Self::new(Operation::Gather(root), input, output)
    }

    /// `root`'s input has an equal part for each rank, and `output` gets ours.
    pub fn scatter(input: &'a [u8], output: &'a mut [u8], root: u32) -> Self {
        Self::new(Operation::Scatter(root), input, output)
    }

    /// Each rank gets the input that is meant for it, and each output is filled by one rank. There is one
    /// of each for every rank, and their lengths may differ.
    pub fn all_to_all(
        inputs: impl IntoIterator<Item = &'a [u8]>,
        outputs: impl IntoIterator<Item = &'a mut [u8]>,
    ) -> Self {
        let inputs = inputs.into_iter().map(Span::of).collect();
        let outputs = outputs.into_iter().map(Span::of_mut).collect();
        // SAFETY: all are borrowed for `'a`.
        unsafe { Self::from_spans(Operation::AllToAll, inputs, outputs) }
    }

    /// Messages with one tag from one rank to another keep their order.
    pub fn send(input: &'a [u8], to: u32, tag: u64) -> Self {
        Self::new(Operation::Send { to, tag }, input, &mut [])
    }

    /// Takes the next message with this tag, from any rank if `from` is `None`. It may be shorter than
    /// `output`.
    pub fn receive(output: &'a mut [u8], from: Option<u32>, tag: u64) -> Self {
        Self::new(Operation::Receive { from, tag }, &[], output)
    }

    /// Checks it for rank `me` of `size`, and leaves exactly the spans that it uses.
    pub(super) fn prepare(&mut self, me: usize, size: usize) -> Result<(), Error> {
        use Count::{ForEachRank, One, Unused};
        use Operation as O;

        let at_root = |root: u32, count| if root as usize == me { count } else { Unused };
        let (inputs, outputs, named, arithmetic) = match self.operation {
            O::Barrier => (Unused, Unused, None, None),
            O::AllReduce(how, of) => (One, One, None, Some((how, of))),
            O::Reduce(how, of, root) => (One, at_root(root, One), Some(root), Some((how, of))),
            O::ReduceScatter(how, of) => (ForEachRank, One, None, Some((how, of))),
            O::Broadcast(root) => (Unused, One, Some(root), None),
            O::AllGather => (One, ForEachRank, None, None),
            O::Gather(root) => (One, at_root(root, ForEachRank), Some(root), None),
            O::Scatter(root) => (at_root(root, ForEachRank), One, Some(root), None),
            O::AllToAll => (ForEachRank, ForEachRank, None, None),
            O::Send { to, .. } => (One, Unused, Some(to), None),
            O::Receive { from, .. } => (Unused, One, from, None),
        };
        if named.is_some_and(|rank| rank as usize >= size) {
            return Err(Error::Misuse("the group has no such rank; give one below its size"));
        }
        divide(&mut self.inputs, inputs, size)?;
        divide(&mut self.outputs, outputs, size)?;
        let own = |spans: &[Span]| spans.get(me).or(spans.first()).map(|span| span.len);
        if own(&self.inputs).zip(own(&self.outputs)).is_some_and(|(input, output)| input != output)
        {
            return Err(Error::Misuse(
                "this rank's own part has one length in the input and another in the output; make them fit",
            ));
        }
        let Some((reduction, element)) = arithmetic else { return Ok(()) };
        if self.inputs.iter().any(|span| !span.len.is_multiple_of(element.size())) {
            return Err(Error::Misuse("a part is not a whole number of elements; check its type"));
        }
        reduction.check(element)
    }
}

fn divide(spans: &mut Vec<Span>, count: Count, size: usize) -> Result<(), Error> {
    match (count, &spans[..]) {
        (Count::Unused, _) => spans.clear(),
        (Count::One, [_]) => {}
        (Count::One, _) => return Err(Error::Misuse("the call takes one buffer there; give one")),
        (Count::ForEachRank, all) if all.len() == size => {}
        (Count::ForEachRank, &[whole]) if whole.len.is_multiple_of(size) => {
            let len = whole.len / size;
            *spans = (0..size).map(|rank| whole.part(rank * len, len)).collect();
        }
        (Count::ForEachRank, _) => {
            return Err(Error::Misuse(
                "the call takes a part for each rank; give so many, or one buffer that divides evenly",
            ));
        }
    }
    Ok(())
}
