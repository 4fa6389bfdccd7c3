//! A member of a fleet on a Cortex-M4, with no allocator. In each round of the group `tally` every
//! participant adds its id plus one to a running total. docs/firmware.md says how to run it.

#![no_std]
#![no_main]

mod board;
mod modem;
mod packet;
mod settings;

use core::mem::MaybeUninit;
use core::panic::PanicInfo;
use core::time::Duration;

use mesh_core::{Completion, ElementType, Event, GroupId, GroupSpec, Instant, MemberSet};
use mesh_core::{Notice, Operation, Reduction};
use mesh_endpoint::Output;
use semihosting::{eprintln, println, process};

use board::Board;
use modem::Modem;
use settings::{Settings, fail};

const MEMBERS: usize = 8;
const PAUSE: Duration = Duration::from_millis(100);
const NEVER: Instant = Instant(u64::MAX);

type Endpoint<'a> = mesh_endpoint::Endpoint<&'a mut [u8], MEMBERS, 1>;

#[cortex_m_rt::entry]
fn main() -> ! {
    let Settings { config, key, entropy } = Settings::read();
    let (mut board, mut memory, mut total) = (Board::take(), [0; 320], [0; 8]);
    let mut place = MaybeUninit::uninit();
    let endpoint = Endpoint::new_in(&mut place, config, &key, &entropy, board.now());
    let group = join(endpoint, board.now(), &mut memory, &mut total);
    take_part(&mut Modem::new(board), endpoint, group)
}

/// A debugger's backtrace shows where it was. To print that would take 15 KiB of flash, and more in
/// a directory with a longer name.
#[panic_handler]
fn panic(_: &PanicInfo<'_>) -> ! {
    eprintln!("panicked");
    process::abort()
}

// Neither of these is inlined, so that their locals take turns on the stack.

#[inline(never)]
fn join<'a>(
    endpoint: &mut Endpoint<'a>,
    now: Instant,
    memory: &'a mut [u8],
    total: &'a mut [u8],
) -> GroupId {
    // Waiting for nobody, it founds the group or enters it under way.
    let spec = GroupSpec::new("tally", MemberSet::EMPTY, 8).with_state(8);
    endpoint.join(now, &spec, memory, total).unwrap_or_else(|_| fail("too little memory"))
}

#[inline(never)]
fn take_part(modem: &mut Modem, endpoint: &mut Endpoint<'_>, group: GroupId) -> ! {
    let part = i64::from(u32::from(endpoint.core().config().id)) + 1;
    let mut publish_at = NEVER;
    loop {
        let now = modem.board.now();
        while let Some(output) = endpoint.poll(now) {
            match output {
                Output::Dial(connection, member) => modem.dial(connection, member),
                Output::Close(connection) => modem.close(connection),
                Output::Notice(_, Notice::Entered(_)) => publish_at = now,
                Output::Notice(_, Notice::Completed(round)) => {
                    add_up(endpoint, group, round);
                    publish_at = now + PAUSE;
                }
                Output::Notice(_, Notice::Evicted) => publish_at = NEVER,
                Output::Notice(_, Notice::Refused(_)) => {
                    eprintln!("others joined `tally` with another part capacity or state length");
                    process::exit(1)
                }
                Output::Problem(member, why) => eprintln!("no link with member {member}: {why}"),
                Output::Event(Event::Halt(_)) => halt(),
                _ => {}
            }
        }
        if now >= publish_at {
            let sum = Operation::AllReduce(Reduction::Sum, ElementType::I64);
            assert!(endpoint.publish(now, group, sum, &part.to_le_bytes()).is_ok());
            publish_at = NEVER;
        }
        modem.transmit(endpoint);
        let deadline = endpoint.poll_at().min(publish_at);
        modem.receive(endpoint, deadline);
    }
}

fn add_up(endpoint: &mut Endpoint<'_>, group: GroupId, round: Completion) {
    let number = |bytes: &[u8]| bytes.try_into().map_or(0, i64::from_le_bytes);
    let total = number(endpoint.core().result(group)) + number(endpoint.state_mut(group));
    endpoint.state_mut(group).copy_from_slice(&total.to_le_bytes());
    println!("round {} members {:x} total {total}", round.round.0, round.participants.bits());
}

fn halt() -> ! {
    let (statics, stack) = board::ram_used();
    eprintln!("RAM: {statics} bytes of statics, and at most {stack} of stack");
    process::exit(0)
}
