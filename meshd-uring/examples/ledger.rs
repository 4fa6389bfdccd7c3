//! The participant of the fault benchmarks. It runs rounds for ever, through any daemon that is in
//! its directory, and prints a line for each entry and each stable round:
//!
//! ```text
//! entered EPOCH ROUND
//! stable EPOCH ROUND HASH PARTICIPANTS COMPLETED_NS TOOK_NS
//! ```
//!
//! The hash is the group's state, and digests every result so far.

use std::hash::{DefaultHasher, Hasher};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Parser;
use meshd_uring::attached::Participant;
use meshd_uring::{ElementType, Error, GroupSpec, MemberSet, Operation, Reduction};
use rustix::time::{ClockId, clock_gettime};

#[derive(Parser)]
struct Options {
    dir: PathBuf,
    members: usize,
    /// Between two rounds
    #[arg(value_parser = humantime::parse_duration)]
    pause: Duration,
    /// Of every sixteenth round's part
    large: usize,
}

fn main() {
    let options = Options::parse();
    loop {
        if let Err(error @ (Error::Round(_) | Error::Refused(_) | Error::Publish(_))) =
            take_part(&options)
        {
            println!("failed {error:?}");
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A mix of small and large all-gathers and all-reduces, whose parts follow from the state.
fn request(options: &Options, hash: u64, member: u32) -> (Operation, Vec<u8>) {
    let sum = Operation::AllReduce(Reduction::Sum, ElementType::I64);
    let operation = if hash & 1 == 0 { sum } else { Operation::AllGather };
    let words = if hash & 0x1e == 0 { options.large / 8 } else { 1 };
    (operation, hash.rotate_left(member).to_le_bytes().repeat(words))
}

fn take_part(options: &Options) -> Result<(), Error> {
    let spec = GroupSpec::new("ledger", MemberSet::first(options.members), options.large.max(8));
    let mut participant = Participant::join(&options.dir, &spec.with_state(8))?;
    loop {
        let entry = participant.enter()?;
        println!("entered {} {}", entry.epoch.0, entry.round.0);
        match run_rounds(options, &mut participant) {
            Err(Error::Evicted) => {}
            ended => return ended,
        }
    }
}

fn run_rounds(options: &Options, participant: &mut Participant) -> Result<(), Error> {
    let mut hash = u64::from_le_bytes(*participant.state()?.first_chunk().expect("it has 8 bytes"));
    let mut provisional = None;
    loop {
        let (operation, part) = request(options, hash, participant.id().into());
        let began = Instant::now();
        let outcome = participant.round(operation, &part)?;
        let (now, took) = (clock_gettime(ClockId::Monotonic), began.elapsed().as_nanos());
        let (epoch, round, members) =
            (outcome.epoch.0, outcome.round.0, outcome.participants.bits());
        let mut hasher = DefaultHasher::new();
        for bytes in [&*outcome.state, &members.to_le_bytes()[..], outcome.bytes] {
            hasher.write(bytes);
        }
        hash = hasher.finish();
        outcome.state.copy_from_slice(&hash.to_le_bytes());
        let now = now.tv_sec * 1_000_000_000 + now.tv_nsec;
        let line = format!("stable {epoch} {round} {hash} {members} {now} {took}");
        provisional.replace(line).into_iter().for_each(|stable| println!("{stable}"));
        std::thread::sleep(options.pause);
    }
}
