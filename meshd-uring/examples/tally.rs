//! Keeps the firmware examples company, through the daemon on this machine. In each round of the
//! group `tally` every participant adds its id plus one to a running total.

use meshd_uring::attached::Participant;
use meshd_uring::{ElementType, Error, GroupSpec, MemberSet, Operation, Reduction};

fn main() -> Result<(), Error> {
    let spec = GroupSpec::new("tally", MemberSet::EMPTY, 8).with_state(8);
    let mut participant = Participant::join(meshd_uring::default_dir(), &spec)?;
    let part = i64::from(u32::from(participant.id())) + 1;
    let number = |bytes: &[u8]| i64::from_le_bytes(bytes.try_into().expect("eight bytes"));

    participant.enter()?;
    loop {
        let sum = Operation::AllReduce(Reduction::Sum, ElementType::I64);
        match participant.round(sum, &part.to_le_bytes()) {
            Ok(outcome) => {
                let total = number(outcome.state) + number(outcome.bytes);
                outcome.state.copy_from_slice(&total.to_le_bytes());
                let (round, members) = (outcome.round.0, outcome.participants.bits());
                println!("round {round} members {members:x} total {total}");
                std::thread::sleep(std::time::Duration::from_millis(100));
            }
            Err(Error::Evicted) => drop(participant.enter()?),
            Err(error) => return Err(error),
        }
    }
}
