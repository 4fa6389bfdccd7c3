//! The order in which waiting jobs start.

use super::FLAGS;
use crate::fleet::Fleet;
use crate::process::{Process, eventually};

#[test]
fn waiting_jobs_start_in_the_order_of_their_submission() {
    for size in [1, 3] {
        let mut fleet = Fleet::up(size, FLAGS);
        fleet.detach(0, "--name first", &fleet.gate("go"));
        let mut attached = Vec::new();
        for number in 0..6 {
            let script = format!("[ $MESH_RANK != 0 ] || echo {number} >> order");
            // A small one would fit as soon as any rank has ended.
            let flags = if number % 2 == 0 { "" } else { "-n 1 --hosts 0" };
            if number % 3 == 1 {
                attached.push(Process::start(&mut fleet.script(flags, &script)));
                eventually("a reason", || attached.last()?.stderr().find("waiting"));
            } else {
                fleet.detach(number % size, flags, &script);
            }
        }
        fleet.open_gate("go");
        assert_eq!(fleet.await_lines("order", 6), ["0", "1", "2", "3", "4", "5"]);
        attached.iter_mut().for_each(|job| drop(job.wait().success()));
        fleet.stop_all(size);
    }
}

#[test]
fn the_line_outlives_its_leader_and_a_job_in_it_can_be_ended() {
    let mut fleet = Fleet::up(3, FLAGS);
    fleet.detach(0, "--name first --hosts 2", &fleet.gate("go"));
    // The timeout counts from the submission, which must be over by then even on a busy machine.
    for name in ["a", "killed", "late --timeout 3s", "b"] {
        fleet.detach(1, &format!("--hosts 2 --name {name}"), &format!("echo {name} >> order"));
    }
    fleet.at(2, "kill killed").success();
    assert_eq!(fleet.at(1, "wait late").code, Some(124));
    let leader = fleet.await_voters(&[0, 1, 2]);
    fleet.kill_server(leader);
    eventually("a reason", || fleet.json_at(1, "jobs b")["cause"].as_str()?.find("earlier jobs"));
    fleet.open_gate("go");
    fleet.at(2, "wait b").success();
    assert_eq!(fleet.await_lines("order", 2), ["a", "b"]);
}

#[test]
fn a_job_passes_on_other_members_or_if_its_timeout_delays_nobody() {
    let fleet = Fleet::up(3, FLAGS);
    fleet.detach(0, "--name first --hosts 0 --timeout 1h", &fleet.gate("go"));
    fleet.detach(0, "--name large --hosts 0,1", "true");
    fleet.detach(0, "--name small --hosts 1", "true");
    assert_eq!(fleet.lines("-n 1", "echo $MESH_MEMBER"), ["2"]);
    assert_eq!(fleet.lines("--hosts 1 --timeout 10m", "echo $MESH_MEMBER"), ["1"]);
    assert_eq!(fleet.json("jobs small")["state"], "waiting");
    fleet.open_gate("go");
    fleet.at(0, "wait small").success();
}
