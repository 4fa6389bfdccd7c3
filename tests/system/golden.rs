//! What version 1 of each format wrote, which every release must read. The frames are in mesh-core.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use meshd_uring::harness::Mailbox;
use meshd_uring::status::{Block, unpad};
use meshd_uring::{ElementType, GroupSpec, MemberSet, Operation, Reduction};

use crate::fleet::Fleet;

fn sample(name: &str) -> Vec<u8> {
    fs::read(format!("{}/../tests/data/golden/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// From a dump whose lines are an offset and its bytes, in hex. All other bytes are zeros.
fn undump(name: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    for line in String::from_utf8(sample(name)).unwrap().lines() {
        let (offset, row) = line.split_once(' ').unwrap();
        bytes.resize(usize::from_str_radix(offset, 16).unwrap(), 0);
        bytes.extend(hex::decode(row).unwrap());
    }
    bytes
}

#[test]
fn a_status_block_of_version_1_is_read() {
    const GROUP: &str = "counter-ad0ce1f2";
    let dir = tempfile::tempdir().unwrap();
    let block = File::create(dir.path().join("status")).unwrap();
    block.write_all_at(&undump("status-1.txt"), 0).unwrap();
    // An endless dead time and an old heartbeat, as if its daemon lived.
    block.write_all_at(&u64::MAX.to_le_bytes(), 0x28).unwrap();
    block.write_all_at(&0u64.to_le_bytes(), 0x20).unwrap();
    let lock = File::open(dir.path()).unwrap();
    lock.lock().unwrap();

    let status = Block::open(dir.path()).unwrap().read().unwrap();
    let (view, members) = status.view.unwrap();
    assert_eq!((status.id.index(), status.quorum, view.number, members.bits()), (1, true, 1, 0b11));
    let states: Vec<_> = status
        .members
        .iter()
        .map(|it| (it.state, it.sms, unpad(&it.host), unpad(&it.arch)))
        .collect();
    assert_eq!(states, [(2, 2, "gpu01", "x86_64"), (2, 2, "gpu01", "x86_64"), (0, 0, "", "")]);
    let group = status.groups[0];
    assert_eq!(
        (unpad(&group.name), group.participants, group.round, group.period_ns),
        (GROUP, 0b11, 99, 10_000_000)
    );
    assert_eq!(
        status.tails.iter().map(|it| (unpad(&it.group), it.member)).collect::<Vec<_>>(),
        [(GROUP, 0), (GROUP, 1)]
    );
}

/// The epoch is random, and the daemon may be asleep or not.
#[test]
fn a_mailbox_looks_as_in_version_1_after_the_same_requests() {
    const VARYING: [std::ops::Range<usize>; 2] = [0x90..0x98, 0xc0..0xc4];
    let fleet = Fleet::up(1, &[]);
    let mailbox = Mailbox::attach(
        &fleet.dir(0),
        &GroupSpec::new("golden", MemberSet::first(1), 24).with_state(8),
    )
    .unwrap();
    mailbox.call(mesh_core::mailbox::ENTER, &[]).unwrap();
    mailbox.call(Operation::AllGather.code(), b"gathered").unwrap();
    mailbox.call(Operation::AllReduce(Reduction::Max, ElementType::F32).code(), b"four").unwrap();
    let mut bytes = vec![0; 0x2c8];
    mailbox.read(0, &mut bytes);
    VARYING.into_iter().for_each(|range| bytes[range].fill(0));
    assert_eq!(hex::encode(bytes), hex::encode(undump("mailbox-1.txt")));
}

#[test]
fn a_queue_of_version_1_opens_whole_and_goes_on() {
    let mut fleet = Fleet::new(1);
    fs::create_dir(fleet.state_dir(0)).unwrap();
    fs::write(fleet.state_dir(0).join("queue.db"), sample("queue-1.db")).unwrap();
    fleet.start(0, &[]);
    fleet.await_states(0, &["up"]);
    assert_eq!(fleet.column("0-1", "exit_code"), [0, 3, 0]);
    assert_eq!(fleet.queue("output 0-1"), "a 1\na 2\na 3\n");
    assert_eq!(fleet.json("queue app list")[1]["weight"], 2.5);
    fleet.queue("wait 0-2");
    assert_eq!(fleet.queue("output 0-2"), "greeted first line hello\ngreeted second hello\n");
    assert_eq!(fleet.json("queue list")[2]["state"], "cancelled");
}
