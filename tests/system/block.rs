//! The status block, read with nothing but the offsets in the manual, and through the library.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use meshd_uring::attached::Participant;
use meshd_uring::status::{self, unpad};
use meshd_uring::{Error, GroupSpec, MemberSet};
use rustix::process::Signal;
use rustix::time::{ClockId, clock_gettime};

use crate::fleet::Fleet;
use crate::process::{Process, eventually, run};

pub const ABSENT: u32 = 0;
pub const UP: u32 = 2;
pub const SUSPECT: u32 = 3;

pub struct Block(File);

/// A consistent copy of the header or of a record.
pub struct Bytes([u8; 0x80]);

impl Block {
    pub fn open(dir: &Path) -> Self {
        Self(File::open(dir.join("status")).unwrap())
    }

    fn copy(&self, offset: u64, sequence_at: usize) -> Bytes {
        let read = || {
            let mut bytes = Bytes([0; 0x80]);
            self.0.read_exact_at(&mut bytes.0, offset).unwrap();
            bytes
        };
        eventually("a quiet moment", || {
            let (before, bytes, after) = (read().u32(sequence_at), read(), read().u32(sequence_at));
            (before == after && before % 2 == 0).then_some(bytes)
        })
    }

    pub fn header(&self) -> Bytes {
        self.copy(0, 0x14)
    }

    pub fn member(&self, id: u64) -> Bytes {
        self.copy(0x240 + 0x80 * id, 0x7c)
    }

    pub fn is_live(&self) -> bool {
        let (header, now) = (self.header(), clock_gettime(ClockId::Monotonic));
        let now = u64::try_from(now.tv_sec * 1_000_000_000 + now.tv_nsec).unwrap();
        header.u32(0x0c) == 1 && now - header.u64(0x20) < header.u64(0x28)
    }
}

impl Bytes {
    pub fn u32(&self, at: usize) -> u32 {
        u32::from_le_bytes(*self.0[at..].first_chunk().unwrap())
    }

    pub fn u64(&self, at: usize) -> u64 {
        u64::from_le_bytes(*self.0[at..].first_chunk().unwrap())
    }

    fn f32(&self, at: usize) -> f32 {
        f32::from_bits(self.u32(at))
    }

    fn text(&self, at: usize, len: usize) -> &str {
        std::str::from_utf8(&self.0[at..at + len]).unwrap().trim_end_matches('\0')
    }
}

#[test]
fn all_thirteen_fields_are_right_while_rounds_run() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let core = (0..).find(|&core| allowed.is_set(core)).unwrap();
    let mut fleet = Fleet::up(3, &["--blocks-per-sm=3", &format!("--sms={core}")]);
    let paced = ["bench", "rounds", "--mode=attached", "--period=5ms", "--rounds=100000"];
    let _rounds = Process::start(fleet.mesh(0).args(paced));
    let block = Block::open(&fleet.dir(1));

    let header = block.header();
    assert_eq!((header.text(0, 8), header.u32(0x08), header.u32(0x18)), ("MESHSTAT", 1, 1));
    assert_eq!(u64::from(header.u32(0x10)), block.0.metadata().unwrap().len());
    assert_eq!(u64::from(header.u32(0x1c)), fleet.process(1).pid());
    assert_eq!([0x50, 0x54, 0x58, 0x5c].map(|at| header.u32(at)), [0x240, 0x80, 64, 3]);
    assert!(block.is_live());

    let names = rustix::system::uname();
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap();
    for id in 0..3 {
        // One round in 5 ms is 200 in the last second, however many there have been.
        let record = eventually("steady figures", || {
            let record = block.member(id);
            (record.u64(0x20) > 400 && (170..=230).contains(&record.u32(0x1c))).then_some(record)
        });
        let words = [0x00, 0x04, 0x08, 0x0c, 0x10, 0x78].map(|at| record.u32(at));
        assert_eq!(words, [UP, 0, 1, allowed.count(), 3, 3]);
        let device = record.text(0x28, 32);
        assert!(!device.is_empty() && (device == "CPU" || cpuinfo.contains(device)), "{device}");
        assert_eq!(record.text(0x48, 16), std::env::consts::ARCH);
        let host = names.nodename().to_str().unwrap();
        assert_eq!(record.text(0x58, 32), &host[..host.len().min(32)]);
        let (rtt, wait) = (record.f32(0x14), record.f32(0x18));
        assert!(if id == 1 { (rtt, wait) == (0.0, 0.0) } else { rtt > 1.0 && wait >= 0.0 });
        eventually("its round counter", || {
            (block.member(id).u64(0x20) > record.u64(0x20)).then_some(())
        });
    }
}

#[test]
fn a_killed_daemons_block_goes_stale_and_a_new_daemon_starts_over_it() {
    let mut fleet = Fleet::up(1, &["--dead-time=300ms"]);
    let old = Block::open(&fleet.dir(0));
    fleet.signal(0, Signal::KILL);
    eventually("a stale block", || (!old.is_live()).then_some(()));
    run(fleet.mesh(0).arg("status")).refusal(1, &["is dead", "start it again"]);
    fleet.start(0, &[]);
    fleet.await_states(0, &["up"]);
    assert!(Block::open(&fleet.dir(0)).is_live() && !old.is_live());
}

#[test]
fn a_live_daemon_puts_back_its_removed_files() {
    let fleet = Fleet::up(1, &[]);
    let old = Block::open(&fleet.dir(0));
    eventually("the removal", || fs::remove_dir_all(fleet.dir(0)).ok());
    fleet.await_states(0, &["up"]);
    eventually("the block", || fleet.dir(0).join("status").exists().then_some(()));
    assert!(Block::open(&fleet.dir(0)).is_live() && !old.is_live());
}

#[test]
fn the_librarys_reader_names_the_members_the_groups_and_who_is_late() {
    let mut fleet = Fleet::up(2, &[]);
    let _early = Participant::join(fleet.dir(1), &GroupSpec::new("pair", MemberSet::first(2), 0));
    let mut block = status::Block::open(fleet.dir(1)).unwrap();
    let status = eventually("a stall", || block.read().ok().filter(|it| it.waiting_for.is_some()));
    assert_eq!((status.id.index(), status.waiting_for.unwrap().index()), (1, 0));
    assert_eq!((u64::from(status.pid), status.quorum), (fleet.process(1).pid(), true));
    assert_eq!(status.view.unwrap().1, MemberSet::first(2));
    let members = status.members.iter().map(|member| (member.state, unpad(&member.arch)));
    assert!(members.eq([(UP, std::env::consts::ARCH); 2]));
    assert!(status.groups.iter().map(|group| (unpad(&group.name), group.owing)).eq([("pair", 1)]));
}

#[test]
fn the_librarys_reader_tells_a_dead_or_stopped_daemon_and_finds_the_next() {
    let is_gone = |block: &mut status::Block| matches!(block.read(), Err(Error::NoDaemon(_)));
    // Longer than the test's patience, so the heartbeat alone would not tell.
    let mut fleet = Fleet::up(1, &["--dead-time=1h"]);
    let mut block = status::Block::open(fleet.dir(0)).unwrap();
    assert!(!is_gone(&mut block));
    fleet.signal(0, Signal::KILL);
    eventually("the death", || is_gone(&mut block).then_some(()));
    assert!(matches!(status::Block::open(fleet.dir(0)), Err(Error::NoDaemon(_))));

    fleet.start(0, &["--dead-time=300ms"]);
    let pid = eventually("the next daemon", || block.read().ok()).pid;
    assert_eq!(u64::from(pid), fleet.process(0).pid());
    fleet.signal(0, Signal::STOP);
    eventually("the stop", || is_gone(&mut block).then_some(()));
    fleet.signal(0, Signal::CONT);
    eventually("its return", || block.read().ok());
}

#[test]
fn the_librarys_reader_refuses_a_damaged_block() {
    let mut fleet = Fleet::up(1, &["--dead-time=1h"]);
    let sound = eventually("a copy between updates", || {
        let [first, second] = [(); 2].map(|()| fs::read(fleet.dir(0).join("status")).unwrap());
        (first == second && first[0x14] % 2 == 0 && first[0x2bc] % 2 == 0).then_some(first)
    });
    fleet.signal(0, Signal::KILL);
    let dir = tempfile::tempdir().unwrap();
    let held = File::open(&dir).unwrap();
    held.lock().unwrap();
    let read = |bytes: &[u8]| {
        fs::write(dir.path().join("status"), bytes).unwrap();
        status::Block::open(&dir).and_then(|mut block| block.read())
    };
    assert_eq!(read(&sound).unwrap().members.len(), 1);
    for len in [0, 100, 0x240] {
        assert!(read(&sound[..len]).unwrap_err().to_string().contains("not a status block"));
    }
    for (at, word, complaint) in [
        (0x00, 0, "not a status block"),
        (0x08, 2, "of version 2"),
        (0x0c, 0, "stopped updating"),
        (0x18, 1, "not a status block"),
        (0x4c, 1, "not a status block"),
        (0x50, u32::MAX - 3, "not a status block"),
        (0x50, 0x241, "not a status block"),
        (0x54, 0, "not a status block"),
        (0x5c, 65, "not a status block"),
        (0x2bc, 1, "stopped updating"),
    ] {
        let mut damaged = sound.clone();
        damaged[at..at + 4].copy_from_slice(&word.to_le_bytes());
        assert!(read(&damaged).unwrap_err().to_string().contains(complaint), "at {at:#x}");
    }
}
