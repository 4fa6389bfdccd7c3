//! Links that break, and links that must not form.

use std::fs;

use serde_json::{Value, json};

use crate::fleet::{Fleet, Port, roster};
use crate::process::{Process, eventually, mesh, run};
use crate::programs::{slow_kmeans, undisturbed_output};
use crate::proxy::Proxy;

fn await_problem(fleet: &Fleet, id: usize, words: &str) {
    let is_it = |problem: &Value| problem.as_str().unwrap().contains(words);
    fleet
        .await_status(id, words, |status| status["problems"].as_array().unwrap().iter().any(is_it));
}

#[test]
fn cut_connections_cost_no_view_no_round_and_no_stream() {
    let mut fleet = Fleet::new(2);
    let proxies: Vec<_> = fleet.ports.iter().map(|port| Proxy::to(port.address)).collect();
    let (own, proxied) = (|id: usize| fleet.ports[id].address, |id: usize| proxies[id].address);
    let rosters = [(own(0), proxied(1)), (proxied(0), own(1))];
    for (id, (first, second)) in rosters.into_iter().enumerate() {
        fleet.start(id, &[&format!("--members={first},{second}")]);
    }
    let view = fleet.await_states(0, &["up"; 2])["view"].clone();

    let mut kmeans = Process::start(slow_kmeans(&mut fleet.mesh(0), fleet.root.path()));
    fleet.await_rounds(0, 2);
    for _ in 0..10 {
        eventually("a connection", || (proxies[0].cut() + proxies[1].cut() > 0).then_some(()));
    }
    assert_eq!(kmeans.wait().success(), *undisturbed_output());
    assert_eq!(fleet.await_states(0, &["up"; 2])["view"], view);
}

#[test]
fn members_on_one_host_share_memory_unless_either_is_told_not_to() {
    let mut fleet = Fleet::new(3);
    for (id, transport) in ["auto", "auto", "tcp"].iter().enumerate() {
        fleet.start(id, &[&format!("--transport={transport}")]);
    }
    for (id, expected) in
        [json!([null, "shm", "tcp"]), json!(["shm", null, "tcp"]), json!(["tcp", "tcp", null])]
            .iter()
            .enumerate()
    {
        let members = fleet.await_states(id, &["up"; 3])["members"].take();
        let column =
            |key| Value::from_iter(members.as_array().unwrap().iter().map(|it| it[key].clone()));
        assert_eq!(column("transport"), *expected);
        assert_eq!(column("cipher")[(id + 1) % 3], "aegis-128l");
    }
    let bench = |flags: &str| {
        let words = format!("bench rounds --json --rounds=3 --op=allreduce --bytes=3MiB {flags}");
        run(fleet.mesh(0).args(words.split_whitespace()))
    };
    for (flags, transport) in [("", "shm"), ("--transport=tcp", "tcp"), ("--mode=attached", "tcp")]
    {
        let figures: Value = serde_json::from_str(&bench(flags).success()).unwrap();
        assert_eq!(figures["transport"], transport);
    }
    bench("--mode=attached --transport=tcp").refusal(2, &["start those with --transport tcp"]);
}

#[test]
fn both_ends_say_that_the_keys_differ_and_log_it_once() {
    let mut fleet = Fleet::new(2);
    let other = fleet.root.path().join("other key");
    run(mesh().arg("keygen").arg(&other)).success();
    fleet.start(0, &[]);
    fleet.start(1, &[&format!("--key={}", other.display())]);
    for (id, peer) in [(0, 1), (1, 0)] {
        let words = format!("no link with member {peer}: the keys differ");
        await_problem(&fleet, id, &words);
        let log = eventually("the log", || {
            Some(fleet.process(id).stderr()).filter(|log| log.contains(&words))
        });
        assert_eq!(log.matches(&words).count(), 1);
        assert!(!log.contains(fs::read_to_string(&other).unwrap().trim()));
    }
}

#[test]
fn both_ends_say_that_the_rosters_differ() {
    let (mut fleet, third) = (Fleet::new(2), Port::reserve());
    fleet.start(0, &[]);
    fleet.start(1, &[&format!("--members={},{}", roster(&fleet.ports), third.address)]);
    (0..2).for_each(|id| await_problem(&fleet, id, "the roster sizes differ"));
}

#[test]
fn an_incumbent_keeps_its_id() {
    let (fleet, mut rival) = (Fleet::up(2, &[]), Fleet::new(2));
    let view = fleet.await_states(0, &["up"; 2])["view"].clone();
    let members = format!("--members={},{}", fleet.ports[0].address, rival.ports[1].address);
    rival.start(1, &[&members, &format!("--key={}", fleet.root.path().join("key").display())]);
    await_problem(&rival, 1, "two daemons claim one id");
    await_problem(&fleet, 0, "two daemons claim one id");
    assert_eq!(fleet.await_states(0, &["up"; 2])["view"], view);
}

#[test]
fn names_and_a_witness_come_from_a_hostfile() {
    let fleet = Fleet::new(2);
    let [first, second] = [0, 1].map(|id| fleet.ports[id].address.port());
    let hostfile = fleet.root.path().join("hosts");
    fs::write(&hostfile, format!("localhost:{first}\r\nlocalhost:{second} role=witness\r\n"))
        .unwrap();
    fs::write(fleet.root.path().join("mesh.toml"), "hostfile = 'hosts'\nkey = 'key'\nid = 0\n")
        .unwrap();
    let _daemons = [0, 1].map(|id| {
        let mut daemon = crate::process::meshd();
        daemon.arg("--config").arg(fleet.root.path().join("mesh.toml"));
        Process::start(daemon.arg(format!("--id={id}")).arg("--dir").arg(fleet.dir(id)))
    });
    let status = fleet.await_states(0, &["up"; 2]);
    assert_eq!(status["members"][1]["sms"], 0);
}
