//! What a benchmark publishes, and what it must get back.

use anyhow::{Result, ensure};
use mesh_core::{ElementType, MemberId, MemberSet, Operation, Reduction};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Collective {
    Allgather,
    /// A sum of f32
    Allreduce,
}

impl Collective {
    pub(crate) fn operation(self) -> Operation {
        match self {
            Self::Allgather => Operation::AllGather,
            Self::Allreduce => Operation::AllReduce(Reduction::Sum, ElementType::F32),
        }
    }
}

/// Parts are small whole numbers as `f32`, so sums are exact. The first changes with each round.
pub(super) struct Workload {
    collective: Collective,
    me: MemberId,
    members: MemberSet,
    pub part: Vec<u8>,
    expected: Vec<u8>,
}

fn element(member: MemberId, index: usize) -> f32 {
    f32::from(u16::try_from(member.index() + 1 + index % 1021).expect("it is small"))
}

impl Workload {
    pub(super) fn new(
        collective: Collective,
        me: MemberId,
        members: MemberSet,
        bytes: usize,
    ) -> Self {
        let sum = |members: MemberSet| {
            let column = move |index| members.iter().map(|member| element(member, index)).sum();
            (0..).map(column).flat_map(f32::to_le_bytes).take(bytes)
        };
        let part = |member| sum(MemberSet::EMPTY.with(member));
        let expected = match collective {
            Collective::Allgather => members.iter().flat_map(part).collect(),
            Collective::Allreduce => sum(members).collect(),
        };
        Self { collective, me, members, part: part(me).collect(), expected }
    }

    pub(super) fn prepare(&mut self, round: usize) {
        let len = self.part.len();
        if len < size_of::<f32>() {
            return;
        }
        let stamp = |bytes: &mut [u8], value: f32| bytes[..4].copy_from_slice(&value.to_le_bytes());
        stamp(&mut self.part, element(self.me, round));
        let stamps = self.members.iter().map(|member| element(member, round));
        match self.collective {
            Collective::Allgather => {
                self.expected
                    .chunks_mut(len)
                    .zip(stamps)
                    .for_each(|(part, value)| stamp(part, value));
            }
            Collective::Allreduce => stamp(&mut self.expected, stamps.sum()),
        }
    }

    /// The start of the part, which is all that changes.
    pub(super) fn stamp(&self) -> &[u8] {
        &self.part[..self.part.len().min(size_of::<f32>())]
    }

    pub(super) fn result_len(&self) -> usize {
        self.expected.len()
    }

    pub(super) fn check(&self, participants: MemberSet, result: &[u8]) -> Result<()> {
        let lost = self.members - participants;
        ensure!(lost.is_empty(), "members {lost} left during the benchmark; run it again");
        ensure!(result == self.expected, "a round's result was wrong; please report this");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_result_of_another_round_fails_the_check() {
        let pair = MemberSet::first(2);
        let mut workload = Workload::new(Collective::Allreduce, MemberId::FIRST, pair, 8);
        let floats = |values: [f32; 2]| values.map(f32::to_le_bytes).concat();
        workload.prepare(10);
        assert_eq!(workload.part, floats([11.0, 2.0]));
        assert!(workload.check(pair, &floats([23.0, 5.0])).is_ok());
        workload.prepare(11);
        assert!(workload.check(pair, &floats([23.0, 5.0])).is_err());
    }
}
