//! `mesh cp`. The members share this machine's disk, so most tests copy to one of them.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::process::Command;

use crate::fleet::Fleet;
use crate::jobs::{fleet, under_limit};
use crate::process::{Ended, run};

fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

impl Fleet {
    #[track_caller]
    fn copy(&self, arguments: &str) -> Ended {
        let ended = run(&mut self.call(&format!("cp {arguments}")));
        assert_eq!(ended.code, Some(0), "{ended:?}");
        ended
    }

    #[track_caller]
    fn assert_same(&self, first: &str, second: &str) {
        run(Command::new("diff")
            .args(["-r", "--no-dereference", first, second])
            .current_dir(self.work()))
        .success();
    }
}

#[test]
fn a_tree_arrives_whole_through_a_chain_and_only_what_changed_is_sent_again() {
    let fleet = fleet(3);
    fs::create_dir_all(fleet.work().join("model/empty")).unwrap();
    for (name, len) in
        [("none", 0), ("small", 64 << 10), ("large", (64 << 10) + 1), ("huge", 3 << 20)]
    {
        fleet.write(&format!("model/{name}"), noise(len, 1));
        fleet.write(&format!("model/{name} again"), noise(len, 1));
    }
    (0..4200).for_each(|seed| fleet.write(&format!("model/{seed}"), noise(100, seed)));
    symlink("huge", fleet.work().join("model/link")).unwrap();
    assert!(fleet.copy("model deep/copy").stderr.contains("on 3 members"));
    fleet.assert_same("model", "deep/copy");
    let [source, copy] =
        ["model/huge", "deep/copy/huge"].map(|it| fleet.work().join(it).metadata().unwrap());
    assert_eq!(
        (source.mode(), source.modified().unwrap()),
        (copy.mode(), copy.modified().unwrap())
    );

    fleet.write("model/huge", noise(3 << 20, 1));
    fleet.write("model/7", "changed");
    assert!(fleet.copy("model deep/copy --hosts 2").stderr.contains("; 7 B had to be sent"));
    fleet.assert_same("model", "deep/copy");
    fleet.copy("model/small elsewhere/ --hosts 1");
    fleet.copy("model/large elsewhere/renamed --hosts 1");
    fleet.assert_same("model/small", "elsewhere/small");
    fleet.assert_same("model/large", "elsewhere/renamed");
}

/// Each is drafted as a whole. One is cut by the end of a batch, and one has only repeated contents.
#[test]
fn new_directories_of_small_files_arrive_whole_on_members_that_share_a_disk() {
    let fleet = fleet(3);
    for (directory, files, seeds) in [("a", 4000, 0), ("b", 200, 5000), ("c/d", 9, 0)] {
        fs::create_dir_all(fleet.work().join("data").join(directory)).unwrap();
        for file in 0..files {
            fleet.write(&format!("data/{directory}/{file}"), noise(100, seeds + file));
        }
    }
    fs::set_permissions(fleet.work().join("data/b"), fs::Permissions::from_mode(0o700)).unwrap();
    for (copy, flags) in [("alone", "--hosts 1"), ("together", "")] {
        fleet.copy(&format!("data {copy} {flags}"));
        fleet.assert_same("data", copy);
        assert_eq!(fleet.work().join(copy).join("b").metadata().unwrap().mode() & 0o777, 0o700);
    }
}

#[test]
fn a_broken_transfer_is_resumed_and_a_damaged_start_is_sent_afresh() {
    let fleet = fleet(2);
    let bytes = noise(4 << 20, 2);
    fleet.write("weights", &bytes);
    // The hash of a file that has only just been written is not remembered.
    File::open(fleet.work().join("weights"))
        .unwrap()
        .set_modified(std::time::UNIX_EPOCH + std::time::Duration::from_secs(7))
        .unwrap();
    let nanos = 7_000_000_000u64;
    // A first transfer begins before the hash is known, and names the file by its path, length and date.
    let mut stand_in = *blake3::hash(
        &[&b"weights"[..], &(4u64 << 20).to_le_bytes(), &nanos.to_le_bytes()].concat(),
    )
    .as_bytes();
    stand_in[..16].copy_from_slice(b"follows the file");
    let names = [hex::encode(stand_in), blake3::hash(&bytes).to_string()];
    let (sound, damaged) = (&bytes[..3 << 20], &noise(3 << 20, 3)[..]);
    for (name, start, sent) in [
        (0, sound, "1.0 MiB"),
        (0, sound, "1.0 MiB"),
        (1, sound, "1.0 MiB"),
        (0, damaged, "4.0 MiB"),
    ] {
        let _ = fs::remove_dir_all(fleet.work().join("to"));
        fs::create_dir(fleet.work().join("to")).unwrap();
        fleet.write(&format!("to/.mesh-part-{}.0", names[name]), start);
        let said = fleet.copy("weights to/ --hosts 1").stderr;
        assert!(said.contains(&format!("{sent} had to be sent")), "{said}");
        fleet.assert_same("weights", "to/weights");
        assert_eq!(fs::read_dir(fleet.work().join("to")).unwrap().count(), 1);
    }
}

#[test]
fn a_disk_that_takes_no_more_is_named_and_keeps_the_old_file() {
    let fleet = under_limit("-f 4096", &[]);
    fleet.write("weights", noise(8 << 20, 4));
    fs::create_dir(fleet.work().join("to")).unwrap();
    fleet.write("to/weights", "old");
    let ended = run(&mut fleet.call("cp weights to/"));
    assert!(ended.code == Some(1) && ended.stderr.contains("File too large"), "{ended:?}");
    assert_eq!(fs::read(fleet.work().join("to/weights")).unwrap(), b"old");
    assert_eq!(fs::read_dir(fleet.work().join("to")).unwrap().count(), 1);
}

#[test]
fn nothing_is_written_through_a_link_in_the_destination() {
    let fleet = fleet(1);
    for directory in ["from/sub", "to", "outside"] {
        fs::create_dir_all(fleet.work().join(directory)).unwrap();
    }
    for name in ["from/sub/a", "from/b"] {
        fleet.write(name, "new");
    }
    File::create(fleet.work().join("outside/b")).unwrap();
    symlink("../outside", fleet.work().join("to/sub")).unwrap();
    symlink("../outside/b", fleet.work().join("to/b")).unwrap();
    let ended = run(&mut fleet.call("cp from to"));
    assert!(ended.code == Some(1) && ended.stderr.contains("a link or a file here"), "{ended:?}");
    fs::remove_file(fleet.work().join("to/sub")).unwrap();
    fleet.copy("from to");
    fleet.assert_same("from", "to");
    assert_eq!(fleet.lines("-n 1", "wc -c outside/*"), ["0 outside/b"]);
}

#[test]
fn an_absent_member_fails_the_command_and_the_others_get_their_copy() {
    let mut fleet = fleet(3);
    fleet.signal(1, rustix::process::Signal::KILL);
    fleet.write("a", "a");
    let ended = run(&mut fleet.call("cp a b --hosts 1,2"));
    assert!(ended.code == Some(1) && ended.stderr.contains("whole on 1 member of 2"), "{ended:?}");
    fleet.assert_same("a", "b");
}

#[test]
fn a_source_that_is_its_own_destination_is_left_alone() {
    let fleet = fleet(2);
    fs::create_dir(fleet.work().join("data")).unwrap();
    fleet.write("data/log", noise(1 << 20, 5));
    let inode = || fleet.work().join("data/log").metadata().unwrap().ino();
    let (before, mut logger) = (inode(), Command::new("sh"));
    logger.args(["-c", "while :; do echo >> data/log; done"]).current_dir(fleet.work());
    let _logger = crate::process::Process::start(&mut logger);
    assert!(fleet.copy("data data").stderr.contains("; 0 B had to be sent"));
    assert_eq!(inode(), before);
}
