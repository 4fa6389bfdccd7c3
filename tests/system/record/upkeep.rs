//! Losing the majority, changing the roster, and members that bring something of their own.

use std::fs;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use super::FLAGS;
use crate::fleet::{Fleet, Port};
use crate::process::{after, children, eventually, run};

#[test]
fn looking_founds_no_record_and_starts_no_server() {
    let mut fleet = Fleet::up(2, FLAGS);
    for command in ["jobs", "queue list", "record", "run -n 1 true"] {
        fleet.at(1, command).success();
    }
    for id in 0..2 {
        assert!(!fleet.state_dir(id).join("record.db").exists());
        eventually("no helper", || children(fleet.process(id).pid()).is_empty().then_some(()));
    }
}

#[test]
fn with_no_majority_reads_say_so_and_writes_are_refused_until_it_is_recovered() {
    let mut fleet = Fleet::up(3, FLAGS);
    let batch = fleet.submit("--wait", "echo kept");
    fleet.at(2, "record recover").refusal(1, &["needs no recovery"]);
    fleet.await_copy(2, &batch);
    for id in [0, 1] {
        fleet.wipe(id);
    }
    fleet.await_status(2, "no quorum", |it| it["quorum"] == false);
    let read = fleet.at(2, &format!("queue output {batch}"));
    assert!(read.stderr.contains("may be old") && read.stdout == "kept\n", "{read:?}");
    fleet.at(2, "queue submit -- true").refusal(1, &["no quorum"]);

    (0..2).for_each(|id| fleet.start(id, FLAGS));
    (0..3).for_each(|id| drop(fleet.await_states(id, &["up"; 3])));
    fleet.at(0, "queue submit -- true").refusal(1, &["mesh record recover"]);
    fleet.at(0, "run -n 3 true").success();
    assert!(fleet.at(0, "record recover").stderr.contains("member 2"));
    fleet.await_voters(&[0, 1, 2]);
    fleet.wipe(2);
    assert_eq!(fleet.queue(&format!("output {batch}")), "kept\n");
    assert_eq!(fleet.submit("--wait", "true"), "0-2");
}

#[test]
fn half_of_four_go_on_if_the_lowest_is_among_them() {
    let mut fleet = Fleet::up(4, FLAGS);
    fleet.submit("--wait", "true");
    fleet.await_voters(&[0, 1, 2, 3]);
    for id in [1, 2] {
        fleet.signal(id, Signal::KILL);
    }
    fleet.kill_server(0);
    fleet.submit("--wait", "true");
}

#[test]
fn a_member_that_does_not_vote_reaches_the_record_and_takes_the_seat_of_one_that_stays_away() {
    let mut fleet = Fleet::up(6, FLAGS);
    let batch = fleet.at(5, "queue submit --wait -- echo far").success();
    assert_eq!(fleet.await_voters(&[0, 1, 2, 3, 4]), 0);
    fleet.wipe(0);
    fleet.await_voters(&[1, 2, 3, 4, 5]);
    assert_eq!(fleet.at(5, &format!("queue output {batch}")).success(), "far\n");
}

#[test]
fn the_record_follows_a_roster_that_shrinks_past_its_majority_and_grows_again() {
    let mut fleet = Fleet::up(3, FLAGS);
    let first = fleet.submit("--wait", "echo first");
    fleet.stop_all(3);
    let others: Vec<Port> = fleet.ports.split_off(1);
    fleet.start_all(1, FLAGS);
    let second = fleet.submit("--wait", "echo second");
    fleet.stop_all(1);
    fleet.ports.extend(others);
    fleet.start_all(3, FLAGS);
    fleet.await_voters(&[0, 1, 2]);
    assert_eq!(fleet.json_at(2, "record")["set_aside"].as_array().unwrap().len(), 1);
    fleet.wipe(0);
    for (batch, output) in [(first, "first\n"), (second, "second\n")] {
        assert_eq!(fleet.at(2, &format!("queue output {batch}")).success(), output);
    }
}

impl Fleet {
    /// Three members that are down, and the batch that their record has.
    fn with_old_record(script: &str) -> (Self, String) {
        let mut fleet = Self::up(3, FLAGS);
        let batch = fleet.submit("--wait", script);
        fleet.await_voters(&[0, 1, 2]);
        (0..3).for_each(|id| fleet.await_copy(id, &batch));
        fleet.stop_all(3);
        (fleet, batch)
    }

    /// Runs that member as a fleet of one, which recovers the record. Returns the new record's id.
    fn recover_alone(&mut self, id: usize) -> Value {
        self.start(id, &[&format!("--members={}", self.ports[id].address), "--id=0", FLAGS[0]]);
        self.await_states(id, &["up"]);
        self.at(id, "queue submit --wait -- echo alone").success();
        let record = self.json_at(id, "record")["id"].take();
        self.at(id, "down").success();
        self.process(id).wait();
        record
    }

    fn copies_set_aside(&self, id: usize) -> usize {
        self.json_at(id, "record")["set_aside"].as_array().unwrap().len()
    }
}

#[test]
fn a_recovered_record_wins_over_the_one_that_it_replaces_although_that_has_a_leader() {
    let (mut fleet, first) = Fleet::with_old_record("echo first");
    let recovered = fleet.recover_alone(0);
    (1..3).for_each(|id| fleet.start(id, FLAGS));
    fleet.await_states(1, &["absent", "up", "up"]);
    eventually("a leader of the old record", || fleet.json_at(1, "record")["leader"].as_u64());

    fleet.start(0, FLAGS);
    fleet.await_states(0, &["up"; 3]);
    let leader = fleet.await_voters(&[0, 1, 2]);
    assert_eq!(fleet.json_at(leader, "record")["id"], recovered);
    for (batch, output) in [(&*first, "first\n"), ("0-2", "alone\n")] {
        assert_eq!(fleet.at(2, &format!("queue output {batch}")).success(), output);
    }
}

#[test]
fn two_recovered_records_take_no_work_until_a_quorum_holds_one() {
    let (mut fleet, first) = Fleet::with_old_record("echo first");
    (0..2).for_each(|id| drop(fleet.recover_alone(id)));
    (0..2).for_each(|id| fleet.start(id, FLAGS));
    fleet.await_states(0, &["up", "up", "absent"]);
    for id in 0..2 {
        let submit = || fleet.at(id, "queue submit -- true");
        eventually("a refusal", || submit().stderr.find("lead different records"));
    }

    fs::remove_dir_all(fleet.state_dir(2)).unwrap();
    fleet.start(2, FLAGS);
    fleet.await_states(2, &["up"; 3]);
    fleet.await_voters(&[0, 1, 2]);
    assert_eq!(fleet.copies_set_aside(0) + fleet.copies_set_aside(1), 1);
    assert_eq!(fleet.at(2, &format!("queue output {first}")).success(), "first\n");
    eventually("new work", || fleet.at(2, "queue submit -- true").code.filter(|&it| it == 0));
}

#[test]
fn no_copy_is_set_aside_for_a_record_of_which_none_is_left() {
    let (mut fleet, first) = Fleet::with_old_record("head -c 900000 /dev/zero");
    let recovered = fleet.recover_alone(0);
    // Member 1 learns of the recovered record, and has no room for it.
    fs::remove_dir_all(fleet.state_dir(1)).unwrap();
    fleet.start(0, FLAGS);
    fleet.start_as(1, &mut after("ulimit -f 512", &fleet.daemon(1, FLAGS)));
    fleet.await_states(1, &["up", "up", "absent"]);
    eventually("its word of it", || (fleet.json_at(1, "record")["id"] == recovered).then_some(()));
    fleet.wipe(0);

    fleet.start_all(3, FLAGS);
    fleet.at(2, "queue submit -- true").refusal(1, &["no majority", "record recover"]);
    fleet.at(2, "record recover").success();
    assert_eq!(fleet.queue(&format!("output {first}")).len(), 900_000);
    assert_eq!(fleet.copies_set_aside(2), 0);
}

#[test]
fn members_own_queues_join_once_with_their_ids_and_their_files_stay() {
    let mut fleet = Fleet::up(2, &["--slots=1", "--quorum=any"]);
    for id in 0..2 {
        fleet.at(id, &format!("queue app add say -- echo app of {id}")).success();
        assert_eq!(fleet.at(id, "queue submit --wait --app say").success(), format!("{id}-1\n"));
    }
    fleet.at(0, "drain 0,1").success();
    fleet.write("lines", "a\nb\n");
    fleet.at(1, "queue submit --app say --each-line lines -- {}").success();
    fleet.stop_all(2);
    let files = || [0, 1].map(|id| fs::read(fleet.state_dir(id).join("queue.db")).unwrap());
    let before = files();

    for _ in 0..2 {
        fleet.start_all(2, FLAGS);
        fleet.at(0, "drain 0,1 --undo").success();
        fleet.queue("wait 1-2");
        let outputs = ["0-1", "1-1", "1-2"].map(|batch| fleet.queue(&format!("output {batch}")));
        assert_eq!(outputs, ["app of 0\n", "app of 1\n", "app of 1 a\napp of 1 b\n"]);
        assert_eq!(fleet.json_at(1, "queue list").as_array().unwrap().len(), 3);
        fleet.stop_all(2);
    }
    assert!([0, 1].map(|id| fs::read(fleet.state_dir(id).join("queue.db")).unwrap()) == before);
}

#[test]
fn a_damaged_copy_is_named_and_left_as_it_is_and_the_others_go_on() {
    let mut fleet = Fleet::up(3, FLAGS);
    let batch = fleet.submit("--wait --array 1-4", "head -c 900000 /dev/zero");
    fleet.stop_all(3);
    let path = fleet.state_dir(0).join("record.db");
    fs::write(&path, "not a database at all").unwrap();
    fleet.start_all(3, FLAGS);
    assert_eq!(fleet.queue(&format!("output {batch}")).len(), 4 * 900_000);
    assert!(run(&mut fleet.call("record")).success().contains("record.db\" is damaged"));
    assert_eq!(fs::read(&path).unwrap(), b"not a database at all");
}

#[test]
fn a_voter_with_no_room_for_a_whole_copy_is_named_and_catches_up_when_it_has() {
    for loses_leader in [false, true] {
        let mut fleet = Fleet::up(3, FLAGS);
        fleet.submit("--wait", "true");
        let leader = fleet.await_voters(&[0, 1, 2]);
        let [other, lagging] = [1, 2].map(|step| (leader + step) % 3);
        fleet.signal(lagging, Signal::TERM);
        fleet.process(lagging).wait().success();
        // More than the log keeps.
        let submit = format!("queue submit --wait --array 1-4 --on {leader} -- head -c 900000");
        let batch = fleet.at(leader, &format!("{submit} /dev/zero")).success();
        fleet.start_as(lagging, &mut after("ulimit -Sf 1024", &fleet.daemon(lagging, FLAGS)));
        let trouble = |fleet: &Fleet, at| fleet.json_at(at, "record")["troubles"].get(0).cloned();
        let first = eventually("the cause", || trouble(&fleet, leader));
        assert!(first[0] == lagging && first[1].as_str().unwrap().contains("ulimit -f"), "{first}");

        let [lost, left] = if loses_leader { [leader, other] } else { [other, leader] };
        fleet.signal(lost, Signal::KILL);
        eventually("a refusal with the cause", || {
            let ended = fleet.at(left, "queue submit -- true");
            (ended.code == Some(1) && ended.stderr.contains("ulimit -f")).then_some(())
        });

        // Only the server's limit, so that no process starts afresh.
        let server = format!("--pid={}", fleet.server_of(lagging));
        run(Command::new("prlimit").args([&server, "--fsize=unlimited:"])).success();
        fleet.await_copy(lagging, batch.trim());
        eventually("no trouble", || trouble(&fleet, left).is_none().then_some(()));
        eventually("new work", || {
            fleet.at(left, "queue submit -- true").code.filter(|&it| it == 0)
        });
    }
}

impl Fleet {
    /// Waits until that member's own copy has the end of the batch.
    fn await_copy(&self, id: usize, batch: &str) {
        let number: u32 = batch.split('-').nth(1).unwrap().parse().unwrap();
        eventually("its copy", || {
            let copy = rusqlite::Connection::open(self.state_dir(id).join("record.db")).ok()?;
            copy.query_row(
                "SELECT 1 FROM batches WHERE id = ? AND succeeded = tasks",
                [number],
                |_| Ok(()),
            )
            .ok()
        })
    }
}

#[test]
fn members_that_do_not_vote_found_no_second_record_while_the_voters_are_away() {
    let mut fleet = Fleet::up(11, FLAGS);
    fleet.at(0, "queue submit --wait --on 0 -- true").success();
    fleet.await_voters(&[0, 1, 2, 3, 4]);
    let has_copy = |id| fleet.state_dir(id).join("record.db").exists();
    eventually("word of it", || (5..11).all(has_copy).then_some(()));
    (5..11).for_each(|id| drop(fleet.at(id, "queue list").success()));
    (0..5).for_each(|id| fleet.signal(id, Signal::KILL));
    fleet.await_states(5, &[["absent"; 5].as_slice(), &["up"; 6]].concat());
    fleet.at(5, "queue submit -- true").refusal(1, &["no majority"]);
    (0..5).for_each(|id| fleet.start(id, FLAGS));
    (0..11).for_each(|id| drop(fleet.await_states(id, &["up"; 11])));
    eventually("the batch", || fleet.at(5, "queue list").stdout.find("succeeded"));
}
