//! The library's long-lived workers.

use std::time::Duration;

use meshd_uring::Error;
use meshd_uring::queue::Worker;
use rustix::process::Signal;

use crate::fleet::Fleet;
use crate::jobs::fleet;
use crate::process::{PATIENCE, eventually, signal};

fn open(fleet: &Fleet) -> Worker {
    Worker::open(fleet.dir(0), "ours").unwrap()
}

/// The task's number and attempt.
#[track_caller]
fn reserve(worker: &mut Worker) -> (u64, u32) {
    worker.reserve(Some(PATIENCE)).map(|task| (task.number, task.attempt)).unwrap()
}

#[test]
fn workers_share_a_batch_and_each_task_has_one_result() {
    let fleet = fleet(1);
    let lines: String = (0..20_000)
        .map(|index| format!("{index} {}\n", "x".repeat(if index % 999 == 0 { 5000 } else { 3 })))
        .collect();
    fleet.write("lines", &lines);
    let batch = fleet.queue("submit --app ours --each-line lines");
    fleet.queue("submit --app theirs --array 1-9");
    let done = std::sync::atomic::AtomicUsize::new(0);
    std::thread::scope(|scope| {
        for mut worker in [(); 3].map(|()| open(&fleet)) {
            let done = &done;
            scope.spawn(move || {
                eventually("all tasks", || {
                    while let Ok(task) = worker.reserve(Some(Duration::ZERO)) {
                        let output = [task.input, b"\n"].concat();
                        worker.complete(0, &output).unwrap();
                        done.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
                    }
                    (done.load(std::sync::atomic::Ordering::Relaxed) >= 20_000).then_some(())
                });
            });
        }
    });
    fleet.queue(&format!("wait {batch}"));
    assert!(done.into_inner() == 20_000 && fleet.queue(&format!("output {batch}")) == lines);
}

#[test]
fn the_task_of_a_worker_that_is_gone_is_restored_and_no_other() {
    let fleet = fleet(1);
    let batch = fleet.queue("submit --app ours --array 1-2");
    // The two have one pid, as two lives of one pid would.
    let [mut leaver, mut stayer] = [(); 2].map(|()| open(&fleet));
    assert_eq!([reserve(&mut leaver), reserve(&mut stayer)], [(1, 1), (2, 1)]);
    assert!(matches!(stayer.reserve(None), Err(Error::Misuse(_))));
    assert_eq!(fleet.json("queue slots")["slots"][1]["pid"], std::process::id());
    drop(leaver);
    let mut third = open(&fleet);
    assert_eq!(reserve(&mut third), (1, 2));
    third.complete(0, b"").unwrap();
    assert!(matches!(third.reserve(Some(Duration::ZERO)), Err(Error::TimedOut)));
    stayer.complete(7, b"").unwrap();
    fleet.await_batch(batch.trim(), |it| it["state"] == "failed");
    assert_eq!(fleet.column(&batch, "exit_code"), [0, 7]);
}

#[test]
fn a_late_result_loses_to_the_one_that_took_its_place() {
    let fleet = fleet(1);
    let batch = fleet.queue("submit --app ours --deadline 2s");
    let [mut slow, mut quick] = [(); 2].map(|()| open(&fleet));
    assert_eq!([reserve(&mut slow), reserve(&mut quick)], [(1, 1), (1, 2)]);
    slow.complete(0, b"slow").unwrap();
    quick.complete(0, b"quick").unwrap();
    fleet.queue(&format!("wait {batch}"));
    assert_eq!(fleet.queue(&format!("output {batch}")), "quick");
}

#[test]
fn a_worker_goes_on_with_the_next_server() {
    let mut fleet = fleet(1);
    let batch = fleet.queue("submit --app ours");
    let mut worker = open(&fleet);
    reserve(&mut worker);
    let server = fleet.server_of(0);
    signal(server, Signal::KILL);
    eventually("its end", || (!crate::process::is_running(server)).then_some(()));
    worker.complete(0, b"lost").unwrap();
    assert_eq!(reserve(&mut worker).0, 1);
    worker.complete(0, b"kept").unwrap();
    fleet.queue(&format!("wait {batch}"));
    assert_eq!(fleet.queue(&format!("output {batch}")), "kept");
    fleet.signal(0, Signal::TERM);
    fleet.process(0).wait_for_code();
    assert!(matches!(worker.reserve(Some(PATIENCE)), Err(Error::NoDaemon(_))));
}

#[test]
fn a_batch_with_its_own_command_keeps_that_whatever_its_app_gets() {
    let fleet = Fleet::up(1, &["--slots=1"]);
    let mut worker = open(&fleet);
    let batch = fleet.submit("--app ours --array 1-3", &format!("{}; echo own", super::GATED));
    fleet.await_lines("started", 1);
    assert!(matches!(worker.reserve(Some(Duration::ZERO)), Err(Error::TimedOut)));
    fleet.queue("app add ours -- echo other");
    fleet.write("go", "");
    fleet.queue(&format!("wait {batch}"));
    assert_eq!(fleet.queue(&format!("output {batch}")), "own\n".repeat(3));
}
