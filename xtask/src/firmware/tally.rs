//! What the participants of the examples' group print, and whether it adds up.

use anyhow::{Context, Result, ensure};
use mesh_core::MemberSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Line {
    pub round: u64,
    pub members: MemberSet,
    total: usize,
}

fn parse(line: &str) -> Option<Line> {
    let words: Vec<_> = line.split_whitespace().collect();
    let ["round", round, "members", members, "total", total] = words[..] else { return None };
    let members = MemberSet::from_bits(u64::from_str_radix(members, 16).ok()?);
    Some(Line { round: round.parse().ok()?, members, total: total.parse().ok()? })
}

/// The whole lines of one participant, which must be unbroken rounds with the right sums.
pub(super) fn read(log: &str) -> Result<Vec<Line>> {
    let whole = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    let lines = whole.map(|line| parse(line).with_context(|| format!("it printed {line}")));
    let lines = lines.collect::<Result<Vec<_>>>()?;
    for [before, after] in lines.array_windows() {
        let sum: usize = after.members.iter().map(|member| member.index() + 1).sum();
        let follows = (after.round, after.total) == (before.round + 1, before.total + sum);
        ensure!(follows, "{after:?} does not follow from {before:?}");
    }
    Ok(lines)
}

/// Two participants must agree on each round that both have.
pub(super) fn compare(ours: &[Line], theirs: &[Line]) -> Result<()> {
    for line in ours {
        let other = theirs.iter().find(|other| other.round == line.round);
        ensure!(other.is_none_or(|other| other == line), "{line:?} differs from {other:?}");
    }
    Ok(())
}

#[test]
fn a_lost_wrong_or_differing_round_is_found() {
    let after = |last: &str| read(&format!("round 4 members 3 total 10\n{last}\nround"));
    let right = after("round 5 members 5 total 14").unwrap();
    assert!(after("round 6 members 5 total 14").is_err());
    assert!(after("round 5 members 5 total 13").is_err());
    assert!(after("panicked").is_err());
    assert!(compare(&right, &right[1..]).is_ok());
    assert!(compare(&right, &after("round 5 members 3 total 13").unwrap()).is_err());
}
