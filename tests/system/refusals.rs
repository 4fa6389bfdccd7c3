//! What cannot work gets one line, with its cause and a remedy.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use crate::fleet::Fleet;
use crate::process::{mesh, meshd, run};
use crate::programs::DIGITS;

#[test]
fn a_port_or_a_directory_in_use() {
    let fleet = Fleet::new(2);
    let _squatter = TcpListener::bind(fleet.ports[0].address).unwrap();
    let address = fleet.ports[0].address.to_string();
    run(&mut fleet.daemon(0, &[])).refusal(1, &[&address, "in use", "stop what uses the port"]);

    let fleet = Fleet::up(1, &[]);
    run(&mut fleet.daemon(0, &[])).refusal(1, &["is running", "--dir"]);
    fleet.await_states(0, &["up"]);
}

#[test]
fn a_key_that_is_missing_or_open_to_others() {
    let fleet = Fleet::new(2);
    let key = fleet.root.path().join("key");
    run(mesh().arg("keygen").arg(&key)).refusal(1, &["exists"]);
    fs::set_permissions(&key, Permissions::from_mode(0o644)).unwrap();
    run(&mut fleet.daemon(0, &[])).refusal(1, &["644", "chmod 600"]);
    fs::remove_file(&key).unwrap();
    run(&mut fleet.daemon(0, &[])).refusal(1, &["no such file", "mesh keygen"]);
}

#[test]
fn a_table_with_a_fault() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("out.csv"), "precious").unwrap();
    for (last_row, words) in [
        ("5", &["line 3"][..]),
        ("5,six", &["line 3", "column 2"]),
        ("NaN,6", &["line 3", "column 1"]),
    ] {
        fs::write(dir.path().join("in.csv"), format!("1,2\n3,4\n{last_row}\n")).unwrap();
        let arguments =
            ["--local=1", "program", "run", "kmeans", "--input=in.csv", "--output=out.csv"];
        run(mesh().args(arguments).current_dir(&dir)).refusal(1, words);
    }
    assert_eq!(fs::read_to_string(dir.path().join("out.csv")).unwrap(), "precious");
}

#[test]
fn a_wrong_call() {
    let kmeans = ["--local=1", "program", "run", "kmeans", "--input", DIGITS];
    for (arguments, words) in [
        (&["--local=65", "status"][..], "65"),
        (&["statsu"], "status"),
        (&["up"], "--local"),
        (&["hosts", "n[1-"], "n[1-"),
        (&["program", "run", "kmean", "--input", DIGITS], "choose from kmeans"),
        (&["program", "run", "kmeans"], "--input"),
        (&[&kmeans[..], &["--set=k=0"]].concat(), "from 1 to 1797"),
        (&[&kmeans[..], &["--set=k"]].concat(), "KEY=VALUE"),
        (&["--local=2", "bench", "rounds", "--bytes=129MiB"], "MAX_RESULT"),
    ] {
        run(mesh().args(arguments)).refusal(2, &[words]);
    }
    let fleet = Fleet::new(2);
    for (flag, words) in [("--id=2", "from 0 to 1"), ("--dead-time=1", "1s"), ("--sms=2-1", "0-7")]
    {
        run(&mut fleet.daemon(0, &[flag])).refusal(2, &[words]);
    }
}

#[test]
fn a_fault_in_the_daemons_file() {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("mesh.toml");
    for (text, words) in [
        ("id = 0\ndead-time = 1s", "line 2"),
        ("deadtime = '1s'", "deadtime"),
        ("poll = 'fast'", "adaptive, spin, sleep"),
        ("mlock = 'yes'", "true or false"),
        ("members = 'a'\nhostfile = 'b'", "cannot be used with"),
    ] {
        fs::write(&file, text).unwrap();
        run(meshd().arg("--config").arg(&file)).refusal(1, &["mesh.toml", words]);
    }
}
