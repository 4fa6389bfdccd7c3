//! A participant on each member that logs its stable rounds, and the comparison of those logs.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use mesh_core::MemberSet;

use super::{Process, Rack, eventually, monotonic_ns};

/// A process of the `ledger` example on each member, and the logs that they write.
pub struct Ledgers {
    /// By member, while they run.
    pub participants: Vec<Option<Process>>,
    arguments: [String; 3],
    logs: Vec<(BufReader<File>, String)>,
    audit: Audit,
}

/// What the logs have said so far.
#[derive(Default)]
struct Audit {
    /// By epoch and round.
    hashes: BTreeMap<(u64, u64), u64>,
    /// By member: the epoch and round that it must log next.
    expected: BTreeMap<usize, (u64, u64)>,
    /// By member: its latest participants, and when the first and the last such round completed.
    spells: BTreeMap<usize, (u64, u64, u64)>,
    /// When each round completed at any member, and how long it took there.
    times: Vec<(u64, u64)>,
}

impl Audit {
    fn take(&mut self, member: usize, line: &str) -> Result<()> {
        let numbers: Vec<u64> =
            line.split_whitespace().filter_map(|word| word.parse().ok()).collect();
        match numbers[..] {
            [epoch, round] => drop(self.expected.insert(member, (epoch, round))),
            [epoch, round, hash, participants, at, took] => {
                self.times.push((at, took));
                let expected = self.expected.insert(member, (epoch, round + 1));
                ensure!(expected == Some((epoch, round)), "a round was lost or repeated");
                ensure!(
                    *self.hashes.entry((epoch, round)).or_insert(hash) == hash,
                    "a round differs"
                );
                let same = self.spells.get(&member).filter(|spell| spell.0 == participants);
                self.spells.insert(member, (participants, same.map_or(at, |spell| spell.1), at));
            }
            _ => bail!("a round failed"),
        }
        Ok(())
    }
}

impl Ledgers {
    /// They pause that long between rounds, and every sixteenth part has `large` bytes.
    pub fn start(rack: &Rack, pause: &str, large: usize) -> Result<Self> {
        let size = rack.daemons.len();
        let arguments = [size.to_string(), pause.into(), large.to_string()];
        let participants = (0..size).map(|_| None).collect();
        let mut ledgers =
            Self { participants, arguments, logs: Vec::new(), audit: Audit::default() };
        for id in 0..size {
            ledgers.restart(rack, id)?;
            let log = File::open(rack.path(format!("{id}.ledger")))?;
            ledgers.logs.push((BufReader::new(log), String::new()));
        }
        ledgers.await_rounds(rack.everyone())?;
        Ok(ledgers)
    }

    /// In place of any participant that the member has.
    pub fn restart(&mut self, rack: &Rack, id: usize) -> Result<()> {
        self.participants[id] = None;
        let log =
            File::options().create(true).append(true).open(rack.path(format!("{id}.ledger")))?;
        let mut ledger = Command::new(rack.programs.join("examples/ledger"));
        ledger.arg(rack.path(id)).args(&self.arguments).stdout(log);
        self.participants[id] = Some(Process::start(&mut ledger)?);
        Ok(())
    }

    /// Checks the lines that are new.
    pub fn audit(&mut self) -> Result<()> {
        for (member, (log, line)) in self.logs.iter_mut().enumerate() {
            while log.read_line(line)? > 0 && line.ends_with('\n') {
                self.audit
                    .take(member, line)
                    .with_context(|| format!("member {member} logged {line}"))?;
                line.clear();
            }
        }
        Ok(())
    }

    /// Waits until each of `members` completes a round of just them. Returns when the last of them
    /// first did.
    pub fn await_rounds(&mut self, members: MemberSet) -> Result<u64> {
        let since = monotonic_ns();
        eventually(&format!("rounds among {members}"), || {
            self.audit()?;
            let began = members.iter().map(|member| {
                let &(participants, first, last) = self.audit.spells.get(&member.index())?;
                (participants == members.bits() && last > since).then_some(first)
            });
            Ok(began.collect::<Option<Vec<_>>>().and_then(|times| times.into_iter().max()))
        })
    }

    /// Of the rounds that completed within `span`.
    pub fn p99_us(&self, span: &std::ops::Range<u64>) -> f64 {
        let within = self.audit.times.iter().filter(|(at, _)| span.contains(at));
        let mut times: Vec<_> = within.map(|&(_, took)| took).collect();
        times.sort_unstable();
        times.get(times.len() * 99 / 100).map_or(f64::NAN, |&ns| ns as f64 / 1e3)
    }

    /// The stable rounds that were compared, and their epochs.
    pub fn tally(&self) -> (usize, usize) {
        let epochs: BTreeSet<_> = self.audit.hashes.keys().map(|(epoch, _)| epoch).collect();
        (self.audit.hashes.len(), epochs.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_audit_finds_a_differing_lost_or_repeated_round() {
        let audit = |last: &str| {
            let mut audit = Audit::default();
            for (member, line) in
                [(0, "entered 7 1"), (0, "stable 7 1 11 3 0 0"), (0, "stable 7 2 22 3 0 0")]
            {
                audit.take(member, line)?;
            }
            ["entered 7 1", "stable 7 1 11 3 0 0", last]
                .iter()
                .try_for_each(|line| audit.take(1, line))
        };
        assert!(audit("stable 7 2 22 3 0 0").is_ok());
        for wrong in
            ["stable 7 2 23 3 0 0", "stable 7 3 33 3 0 0", "stable 7 1 11 3 0 0", "failed Mismatch"]
        {
            assert!(audit(wrong).is_err(), "{wrong}");
        }
    }
}
