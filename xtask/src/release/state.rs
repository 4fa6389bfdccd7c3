//! New daemons take over the state directories that released ones left.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mesh_rack::eventually;
use serde_json::Value;

use super::builds::Builds;
use super::fleet::{Client, Fleet, expect_exit, expect_lines};
use crate::shell;

pub(super) fn check(Builds { released, present }: &Builds) -> Result<()> {
    let project = tempfile::tempdir()?;
    Fleet::with(&[released; 2], |fleet| {
        let before = fleet.client(released, 0);
        leave_batches(&before, project.path())?;
        leave_jobs(&before, project.path())?;
        let shown = show_all(&before)?;
        before.read("down")?;
        for daemon in fleet.rack.daemons.iter_mut().flatten() {
            daemon.finish()?;
        }

        fleet.start(&[present; 2])?;
        let after = fleet.client(present, 0);
        for ((command, old), (_, new)) in shown.iter().zip(show_all(&after)?) {
            ensure!(keeps(&new, old), "`mesh {command}` showed\n{old}\nand now shows\n{new}");
        }
        // The copy of the batch that waits must not follow the project.
        fs::write(project.path().join("edited"), "second\n")?;
        fs::remove_file(project.path().join("removed"))?;
        go_on_with_batches(&after)?;
        go_on_with_copies(&after, project.path())
    })
}

/// 0-1 has results and a failure, 0-2 is cancelled, and 0-3 waits for the drained member 1.
fn leave_batches(client: &Client<'_>, project: &Path) -> Result<()> {
    fs::write(project.join("edited"), "first\n")?;
    fs::write(project.join("lines"), "one\ntwo words\n")?;
    let submit = |arguments: &str, script: &str| {
        let mut mesh = client.mesh(&format!("queue submit {arguments} -- sh -c"));
        shell::read(mesh.arg(script).current_dir(project))
    };
    client.read("queue app add sweep --weight 2.5")?;
    let fails_once = format!("[ {{n}} = 1 ] || [ -e {:?} ]", client.rack.path("mended"));
    submit("--app sweep --grid n=1,2", &format!("echo point {{n}}; {fails_once}"))?;
    expect_exit(&mut client.mesh("queue wait 0-1"), 1)?;

    client.read("drain 1")?;
    submit("--on 1 --array 1-2", "echo index {}")?;
    client.read("queue cancel 0-2")?;
    submit("--on 1 --each-line lines --sync . -x WORD=kept", "echo {} $WORD $(cat edited)")?;
    Ok(())
}

/// The job `good` leaves a synced copy on member 0, with changes of its own in it.
fn leave_jobs(client: &Client<'_>, project: &Path) -> Result<()> {
    for name in ["untouched", "removed"] {
        fs::write(project.join(name), "from the project\n")?;
    }
    let jobs = [
        ("good", "echo from a rank | tee untouched made", "succeeded"),
        ("bad", "echo about to fail; exit 3", "failed"),
    ];
    for (name, script, end) in jobs {
        let mut mesh = client.mesh(&format!("run --detach --name {name} -n 1 --sync . sh -c"));
        shell::read(mesh.arg(script).current_dir(project))?;
        eventually(&format!("the job {name} to have {end}"), || {
            Ok((client.json(&format!("jobs {name}"))?["state"] == end).then_some(()))
        })?;
    }
    Ok(())
}

/// Each command that shows stored things, and what it prints.
fn show_all(client: &Client<'_>) -> Result<Vec<(&'static str, Value)>> {
    let mut shown = Vec::new();
    for command in [
        "queue list",
        "queue list 0-1",
        "queue list 0-2",
        "queue list 0-3",
        "queue app list",
        "jobs",
        "jobs good",
        "jobs bad",
    ] {
        shown.push((command, client.json(command)?));
    }
    for command in ["queue output 0-1", "logs good", "logs bad"] {
        shown.push((command, client.read(command)?.into()));
    }
    Ok(shown)
}

/// Whether `new` is `old`, but for keys that it has gained.
fn keeps(new: &Value, old: &Value) -> bool {
    match (new, old) {
        // Why a batch waits is not stored, but found out a moment after each start.
        (Value::Object(new), Value::Object(old)) => old
            .iter()
            .all(|(key, old)| key == "why" || new.get(key).is_some_and(|new| keeps(new, old))),
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| keeps(new, old))
        }
        _ => new == old,
    }
}

fn go_on_with_batches(client: &Client<'_>) -> Result<()> {
    let mut members = client.mesh("run --per-node 1 printenv MESH_MEMBER");
    expect_lines(&mut members, &["0"]).context("member 1 is no longer drained")?;
    client.read("drain 1 --undo")?;
    fs::write(client.rack.path("mended"), "")?;

    for (command, batch, lines) in [
        ("retry --wait", "0-1", ["point 1", "point 2"]),
        ("retry --wait", "0-2", ["index 1", "index 2"]),
        ("wait", "0-3", ["one kept first", "two words kept first"]),
    ] {
        client.read(&format!("queue {command} {batch}"))?;
        expect_lines(&mut client.mesh(&format!("queue output {batch}")), &lines)?;
    }
    expect_lines(&mut client.mesh("queue submit --wait -- true"), &["0-4"])
}

/// Only the list that the release stored can tell which files the project has changed or removed.
fn go_on_with_copies(client: &Client<'_>, project: &Path) -> Result<()> {
    let mut mesh = client.mesh("run -n 1 --hosts 0 --sync . sh -c");
    mesh.arg("grep -s '' edited made removed untouched; true").current_dir(project);
    expect_lines(&mut mesh, &["edited:second", "made:from a rank", "untouched:from the project"])?;
    let mut set_aside = client.mesh("run -n 1 --hosts 0 sh -c");
    set_aside.arg(format!("cat {:?}/0/replaced/*/*", client.rack.state.path()));
    expect_lines(&mut set_aside, &["from a rank"])
}
