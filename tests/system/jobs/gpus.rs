//! Jobs and GPUs, with a stand-in for the driver.

#![cfg(feature = "cuda")]

use std::process::Command;

use crate::fleet::Fleet;
use crate::process::{Process, eventually, run};

const SEEN: &str = "echo $MESH_MEMBER:$CUDA_VISIBLE_DEVICES";

/// Member 0 has one GPU, and member 1 has three.
pub fn fleet() -> Fleet {
    let mut fleet = Fleet::new(2);
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/system/jobs/gpus.c");
    let mut cc = Command::new("cc");
    run(cc.args(["-shared", "-fPIC", source, "-o"]).arg(fleet.root.path().join("libcuda.so.1")))
        .success();
    for (id, visible) in ["3", "0,2,GPU-abc"].into_iter().enumerate() {
        let mut daemon = fleet.daemon(id, &[]);
        fleet.start_as(
            id,
            daemon.env("LD_LIBRARY_PATH", fleet.root.path()).env("CUDA_VISIBLE_DEVICES", visible),
        );
    }
    fleet.await_states(0, &["up", "up"]);
    fleet
}

#[test]
fn ranks_see_all_their_jobs_gpus_and_no_others() {
    let fleet = fleet();
    assert_eq!(fleet.lines("", SEEN), ["0:3", "1:0,2,GPU-abc", "1:0,2,GPU-abc", "1:0,2,GPU-abc"]);
    assert_eq!(fleet.lines("--gpus 2", SEEN), ["1:0,2"]);
    assert_eq!(fleet.lines("-n 1 --gpus 0", SEEN), ["0:"]);
    assert_eq!(fleet.lines("--gpu-mem 25GiB", SEEN), ["1:GPU-abc"]);
    run(&mut fleet.call("run --gpu-mem 1TiB true")).refusal(1, &["3 GPUs of up to 30.0 GiB"]);

    let _holder = fleet.linger(1, "--gpus 2 --name holder");
    assert_eq!(fleet.lines("--hosts 1 -n 2 --oversubscribe", SEEN), ["1:GPU-abc"; 2]);
    let mut waiter = Process::start(&mut fleet.script("-n 1 --gpus 2", SEEN));
    eventually("a reason", || waiter.stderr().contains("waiting for GPUs").then_some(()));
    run(&mut fleet.call("kill holder")).success();
    assert_eq!(waiter.wait().success(), "1:0,2\n");
}
