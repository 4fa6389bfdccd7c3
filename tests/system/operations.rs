//! `mesh up` with a roster, `mesh doctor`, the metrics and systemd. tests/acceptance
//! has the real sshd, Slurm, tmux and promtool.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::fleet::{Fleet, Port, roster};
use crate::own_code::COUNTER;
use crate::process::{PATIENCE, after, children, eventually, is_running, run, signal};

fn finding(all: &str, check: &str) -> String {
    let all: Vec<Value> = serde_json::from_str(all).unwrap();
    all.iter().find(|it| it["check"] == check).unwrap().to_string()
}

#[test]
fn the_doctor_finds_a_sound_fleet_sound_and_each_fault_with_its_remedy() {
    let mut fleet = Fleet::up(3, &[]);
    let key = fleet.root.path().join("key");
    let sound = run(fleet.call("doctor --json --key").arg(&key)).success();
    assert!(finding(&sound, "member 2").contains("both ways"), "{sound}");
    assert_eq!(fleet.json("status")["problems"], serde_json::json!([]));

    fleet.signal(2, Signal::KILL);
    fleet.await_states(0, &["up", "up", "absent"]);
    fs::set_permissions(&key, Permissions::from_mode(0o644)).unwrap();
    let ended = run(fleet.call("doctor --json --key").arg(&key).env("CC", "no-such-cc"));
    assert_eq!(ended.code, Some(1));
    for (check, grade, remedy) in [
        ("member 2", "failure", "start"),
        ("key", "failure", "chmod 600"),
        ("C compiler", "warning", "install"),
    ] {
        let found: Value = serde_json::from_str(&finding(&ended.stdout, check)).unwrap();
        assert!(
            found["grade"] == grade && found["remedy"].as_str().unwrap().contains(remedy),
            "{found}"
        );
    }
}

fn metrics(port: &Port) -> Option<String> {
    let mut scraper = TcpStream::connect(port.address).unwrap();
    scraper.set_read_timeout(Some(PATIENCE)).unwrap();
    scraper.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    let mut page = String::new();
    scraper.read_to_string(&mut page).ok()?;
    Some(page).filter(|page| page.contains("\nmesh_quorum 1\n"))
}

/// Two members, of which the first serves metrics.
fn with_metrics() -> (Fleet, Port) {
    let (mut fleet, port) = (Fleet::new(2), Port::reserve());
    fleet.start(0, &[&format!("--metrics={}", port.address)]);
    fleet.start(1, &[]);
    (0..2).for_each(|id| drop(fleet.await_states(id, &["up"; 2])));
    (fleet, port)
}

/// The value of the first sample that starts so and has `label`.
fn sample(port: &Port, name: &str, label: &str) -> Option<f64> {
    let page = metrics(port)?;
    let line = page.lines().find(|line| line.starts_with(name) && line.contains(label))?;
    line.rsplit(' ').next()?.parse().ok()
}

#[test]
fn a_failed_program_shows_in_the_events_and_the_metrics_and_closes_its_port() {
    let (fleet, port) = with_metrics();
    let start =
        ["start", COUNTER, "-DWITH_PORT", "--port=out:silence:8", "--sms=1", "--period=10ms"];
    fleet.program(0, &[&start[..], &["--set=fault=2", "--set=fault_step=200"]].concat()).success();
    run(&mut fleet.call("port read silence")).late_refusal(1, &["its program failed"]);
    let events = run(&mut fleet.call("events")).success();
    assert!(events.contains("failed counter-") && events.contains("at step 200"), "{events}");
    eventually("the metric", || {
        sample(&port, "mesh_program_failed", "counter").filter(|&it| it == 1.0)
    });
}

#[test]
fn a_member_that_misses_a_deadline_is_shown_as_late_as_it_was() {
    let (fleet, port) = with_metrics();
    let late = ["--set=late_on=1", "--set=late_step=50", "--set=late_us=900000"];
    let start = ["start", COUNTER, "--sms=1", "--period=5ms", "--deadline=100ms"];
    fleet.program(0, &[&start[..], &late].concat()).success();
    let is_long = |status: &Value| {
        let tails = status["tails"].as_array().unwrap();
        tails.iter().any(|tail| tail["member"] == 1 && tail["worst_us"].as_f64() > Some(600_000.0))
    };
    (0..2).for_each(|id| drop(fleet.await_status(id, "the whole wait", is_long)));
    assert!(sample(&port, "mesh_deadlines_missed_total", "member=\"1\"") > Some(0.0));
}

#[test]
fn metrics_keep_names_as_text_and_outlive_their_helper() {
    let (mut fleet, port) = (Fleet::new(1), Port::reserve());
    fleet.start(0, &[&format!("--metrics={}", port.address)]);
    fleet.await_states(0, &["up"]);
    run(fleet.call("run --detach -n 1 --name").args(["a\"} 1\nb\\", "sleep", "600"])).success();
    let scrape = || metrics(&port);
    let page = scrape().unwrap();
    assert!(
        page.contains(r#"name="a\"} 1\nb\\",state="running"} 1"#)
            && page.contains("\nmesh_ranks 1\n"),
        "{page}"
    );
    let is_helper = |pid: &u64| {
        fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"mesh-metrics\n")
    };
    signal(children(fleet.process(0).pid()).into_iter().find(is_helper).unwrap(), Signal::KILL);
    eventually("another helper", scrape);
    run(fleet.call("kill").arg("a\"} 1\nb\\")).success();

    let second = Fleet::new(1);
    run(&mut second.daemon(0, &[&format!("--metrics={}", port.address)]))
        .refusal(1, &["--metrics"]);
}

#[test]
fn systemd_hears_that_the_daemon_is_ready_and_then_that_it_lives() {
    let mut fleet = Fleet::new(1);
    let path = fleet.root.path().join("notify");
    let manager = UnixDatagram::bind(&path).unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    let hear = || {
        let mut bytes = [0; 64];
        manager
            .recv(&mut bytes)
            .map(|len| String::from_utf8_lossy(&bytes[..len]).into_owned())
            .unwrap()
    };
    fleet.start_as(0, fleet.daemon(0, &[]).env("NOTIFY_SOCKET", &path));
    assert_eq!(hear(), "READY=1");
    run(&mut fleet.call("status")).success();
    assert_eq!([hear(), hear()], ["WATCHDOG=1"; 2]);
}

/// Stops the fleet that `mesh up` has made.
struct Lasting(Fleet);

impl Drop for Lasting {
    fn drop(&mut self) {
        run(&mut self.0.call("down"));
    }
}

#[test]
fn up_starts_repairs_and_rolls_the_members_that_are_this_machine() {
    let Lasting(fleet) = &Lasting(Fleet::new(3));
    let up = |more: &str| {
        let mut command =
            fleet.call(&format!("up --dead-time 60s --members {} {more}", roster(&fleet.ports)));
        run(command.env("HOME", fleet.root.path()).env_remove("XDG_STATE_HOME"))
    };
    let pid = || fleet.json("status")["pid"].as_u64().unwrap();
    assert!(up("").success().contains("3 of 3 up"));
    let first = pid();
    up("").success();
    assert_eq!(pid(), first);
    signal(first, Signal::KILL);
    assert!(
        eventually("a repair", || Some(up("")).filter(|it| it.code == Some(0)))
            .stdout
            .contains("3 of 3 up")
    );

    fleet.program(0, &["start", COUNTER, "--sms=1", "--period=5ms"]).success();
    let (second, steps) = (pid(), fleet.await_mark(0, 1000.0));
    let epoch = fleet.json("status")["groups"][0]["epoch"].clone();
    let refused = up("--slots 1");
    assert!(refused.stderr.contains("program counter"), "{refused:?}");
    refused.late_refusal(1, &["--yes"]);
    up("--rolling --slots 1").refusal(1, &["--slots=1 is new", "--rolling"]);
    up("--metrics 9701 --yes").refusal(2, &["0.0.0.0:9701"]);
    up("--metrics 240.0.0.1:9701 --yes").late_refusal(1, &["no member came up"]);
    assert_eq!(pid(), second);
    run(&mut fleet.call("up")).refusal(2, &["--hostfile \"", "--dead-time=1m"]);
    up("--rolling").success();
    assert!(pid() != second && fleet.await_mark(0, 1000.0) > steps);
    assert_eq!(fleet.json("status")["groups"][0]["epoch"], epoch);
    up("--slots 1 --yes").success();
    assert_eq!(fleet.json("status")["slots"], 1);
}

#[test]
fn up_stops_no_fleet_for_a_roster_that_cannot_work_and_keeps_each_queue_with_its_host() {
    let Lasting(fleet) = &Lasting(Fleet::new(2));
    let call = |verb: &str, hosts: &str| {
        let mut command = fleet.call(&format!("{verb} --ssh false --members {hosts}"));
        run(command.env("HOME", fleet.root.path()).env_remove("XDG_STATE_HOME"))
    };
    let state = fleet.root.path().join("kept");
    let up = |hosts: &str| {
        call(&format!("up --yes --dead-time 60s --state-dir {}", state.display()), hosts)
    };
    let [first, second] = [0, 1].map(|id| fleet.ports[id].address);
    up(&format!("{first},{second}")).success();
    run(&mut fleet.call("queue submit --wait --app kept -- true")).success();

    up(&format!("{first},240.0.0.1")).refusal(2, &["127.0.0.1 is itself"]);
    up(&format!("{first},{first}")).refusal(2, &["twice"]);
    // The wildcard is an address of this machine, and no loopback.
    up("0.0.0.0,240.0.0.[1-2]").late_refusal(1, &["no quorum", "nothing was restarted"]);
    let swapped = up(&format!("{second},{first}"));
    assert!(swapped.stderr.contains("other ids"), "{swapped:?}");
    swapped.success();
    assert!(run(&mut fleet.call("queue list")).success().contains("kept"));

    call("down", &format!("{first},{second}")).success();
    run(&mut fleet.call("status")).refusal(1, &["no daemon"]);
}

#[test]
fn a_helper_heeds_a_stop_signal_that_its_daemon_was_started_to_ignore() {
    let mut fleet = Fleet::new(1);
    fleet.start_as(0, &mut after("trap '' USR2", &fleet.daemon(0, &[])));
    fleet.await_states(0, &["up"]);
    fleet.program(0, &["start", COUNTER, "--sms=1"]).success();
    let helpers = children(fleet.process(0).pid());
    assert!(!helpers.is_empty());
    for helper in helpers {
        // One that only answered the command may have ended already.
        let _ = kill_process(Pid::from_raw(helper.try_into().unwrap()).unwrap(), Signal::USR2);
        eventually("the helper's end", || (!is_running(helper)).then_some(()));
    }
}
