//! Counts to 10,000 with the others. In each round, every participant adds 1 to the total.

use meshd_uring::attached::Participant;
use meshd_uring::{ElementType, Error, GroupSpec, MemberSet, Operation, Reduction, status};

fn number(bytes: &[u8]) -> i64 {
    i64::from_le_bytes(bytes.try_into().expect("it has 8 bytes"))
}

fn count(participant: &mut Participant) -> Result<(), Error> {
    participant.enter()?;
    while number(participant.state()?) < 10_000 {
        let operation = Operation::AllReduce(Reduction::Sum, ElementType::I64);
        let sum = participant.round(operation, &1i64.to_le_bytes())?;
        let total = number(sum.state) + number(sum.bytes);
        sum.state.copy_from_slice(&total.to_le_bytes());
    }
    participant.close()
}

fn main() -> Result<(), Error> {
    let dir = meshd_uring::default_dir();
    let everyone = MemberSet::first(status::Block::open(&dir)?.read()?.members.len());
    let spec = GroupSpec::new("total", everyone, 8).with_state(8);
    let mut participant = Participant::join(dir, &spec)?;
    while let Err(error) = count(&mut participant) {
        let Error::Evicted = error else { return Err(error) };
    }
    println!("{}", number(participant.state()?));
    Ok(())
}
