//! The fleet's record, on members that lose their power, their disks and their links.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mesh_rack::shell::{self, limited};
use mesh_rack::{Rack, eventually};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::attempts::{Attempts, SCRIPT};
use crate::expect::{expect, expect_lines};
use crate::harness::isolated;
use crate::power::Machines;

const FLAGS: &str = "--dead-time=500ms --slots=8";
/// Longer than a power cut takes, in which stopped processes still hold their locks.
const GRACE: &str = "--grace 3s";
const MEMBERS: usize = 5;
/// Longer than a successor waits before it replaces a silent attempt.
const LONG: Duration = Duration::from_secs(9);

/// Renames the files of attempts that ended long ago, since each new attempt looks at all the others'.
const TIDY: &str = r#"for file in $(find . -maxdepth 1 -name '*.attempt-*' ! -name '*-old.*' -mmin +0.3); do
    flock --nonblock $file mv $file ${file%.attempt-*}-old.${file##*.} || true
done"#;

/// `script` runs in the rack's directory, where it finds [`SCRIPT`] as `script`.
fn start(rack: &Rack, id: usize, flags: &str, script: &str) -> Result<()> {
    fs::write(rack.path("script"), SCRIPT)?;
    let mut mesh = rack.mesh(id, &format!("{flags} -- sh -c"));
    shell::read(mesh.arg(script).current_dir(rack.path(""))).map(drop)
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn work_outlives_the_power_and_the_disk_of_each_member_in_turn() -> Result<()> {
    isolated(|setup| {
        let mut machines = Machines::with(setup, 0..3, 64, FLAGS)?;
        let (project, gate) = (machines.rack.path("project"), machines.rack.path("gate"));
        fs::create_dir(&project)?;
        fs::write(
            project.join("wait.sh"),
            format!("until [ -e {}$1 ]; do sleep 0.05; done", gate.display()),
        )?;
        for lost in 0..3 {
            let (rack, other) = (&machines.rack, (lost + 1) % 3);
            let hosts = format!("--per-node 1 --hosts {other},{}", (lost + 2) % 3);
            let job = format!("run --detach --name job{lost} {hosts} --sync . sh wait.sh {lost}");
            shell::read(rack.mesh(lost, &job).current_dir(&project))?;
            let task = format!(r#"sh -c "$(cat script)" task-{lost}-{{}} $$ 0.3; echo {{}}"#);
            start(
                rack,
                lost,
                &format!("queue submit --name batch{lost} {GRACE} --array 10-39"),
                &task,
            )?;
            rack.await_voters()?;
            let ranks = |rack: &Rack| {
                eventually("the job", || {
                    let job = rack.json(other, &format!("jobs job{lost}")).unwrap_or_default();
                    Ok((job["state"] == "running").then(|| job["ranks"].clone()))
                })
            };
            let before = ranks(rack)?;
            machines.cut_power(lost)?;
            machines.wipe(lost)?;

            let rack = &machines.rack;
            expect(
                &mut rack.mesh(other, &format!("queue wait batch{lost}")),
                0,
                &["30 tasks succeeded"],
            )?;
            expect_lines(
                &mut rack.mesh(other, &format!("queue output batch{lost}")),
                (10..40).map(|it| it.to_string()),
            )?;
            ensure!(ranks(rack)? == before, "the ranks were {before}, and are {}", ranks(rack)?);
            fs::write(format!("{}{lost}", gate.display()), "")?;
            expect(&mut rack.mesh(other, &format!("wait job{lost}")), 0, &[])?;
            machines.power_on(lost)?;
            machines.rack.await_voters()?;
        }
        Attempts::check(&machines.rack).map(drop)
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    KillServer,
    Wipe,
    Pause,
    Partition,
    FullDisk,
    PowerCut,
    /// Its server and its agents run on, and hear of no change of view.
    FrozenLeader,
    /// Together with another member, and for longer than the grace.
    LeaderCutOff,
    /// Cut off while its server is stopped, so that its coordinators run on.
    StalledLeader,
}

impl Fault {
    /// Each kind once, and then the short ones more often.
    fn pick(number: usize, rng: &mut fastrand::Rng) -> Self {
        use Fault::*;
        let all = [
            Kill,
            KillServer,
            Wipe,
            Pause,
            Partition,
            FullDisk,
            PowerCut,
            FrozenLeader,
            LeaderCutOff,
            StalledLeader,
        ];
        let kinds = if rng.u8(..6) == 0 { all.len() } else { all.len() - 3 };
        all.get(number).copied().unwrap_or_else(|| all[rng.usize(..kinds)])
    }

    /// Returns once it is over.
    fn strike(self, machines: &mut Machines, leader: usize, rng: &mut fastrand::Rng) -> Result<()> {
        let is_long = matches!(self, Self::FrozenLeader | Self::LeaderCutOff | Self::StalledLeader);
        let victim = if is_long || rng.bool() { leader } else { rng.usize(..MEMBERS) };
        let time = if is_long { LONG } else { Duration::from_millis(rng.u64(..800)) };
        let rack = &mut machines.rack;
        if is_long {
            await_long_work(rack, leader)?;
        }
        if self == Self::StalledLeader {
            start_lone_job(rack, leader)?;
        }
        match self {
            Self::Kill => rack.start(victim)?,
            Self::KillServer => kill_process(server(rack, victim)?, Signal::KILL)?,
            Self::Wipe => {
                machines.cut_power(victim)?;
                machines.wipe(victim)?;
                machines.power_on(victim)?;
            }
            Self::Pause | Self::FrozenLeader => {
                rack.daemon(victim)?.signal(Signal::STOP)?;
                std::thread::sleep(time);
                rack.daemon(victim)?.signal(Signal::CONT)?;
            }
            Self::Partition | Self::LeaderCutOff | Self::StalledLeader => {
                let stalled =
                    (self == Self::StalledLeader).then(|| server(rack, victim)).transpose()?;
                stalled.map_or(Ok(()), |it| kill_process(it, Signal::STOP))?;
                let network = rack.network.as_ref().context("the rack has a network")?;
                let few = [victim, (victim + rng.usize(usize::from(is_long)..MEMBERS)) % MEMBERS];
                for to in 0..MEMBERS {
                    network.block(
                        (0..MEMBERS).filter(|from| few.contains(from) != few.contains(&to)),
                        to,
                    )?;
                }
                std::thread::sleep(time);
                network.heal()?;
                stalled.map_or(Ok(()), |it| kill_process(it, Signal::CONT))?;
            }
            Self::FullDisk => {
                let filler = machines.disk(victim).join("filler");
                // It takes what there is, and then fails.
                limited(60, "fallocate").args(["-l", "1G"]).arg(&filler).output()?;
                std::thread::sleep(time);
                fs::remove_file(filler)?;
            }
            Self::PowerCut => {
                machines.cut_power_of(&Vec::from_iter(0..MEMBERS))?;
                (0..MEMBERS).try_for_each(|id| machines.rack.start(id))?;
            }
        }
        let rack = &machines.rack;
        rack.await_view(rack.everyone())?;
        if self == Self::StalledLeader {
            eventually("the lone job's end", || {
                Ok(shell::read(&mut rack.mesh(leader, "kill lone")).ok())
            })?;
        }
        Ok(())
    }
}

fn server(rack: &Rack, id: usize) -> Result<Pid> {
    Pid::from_raw(rack.queue_server(id)?.cast_signed()).context("a pid is positive")
}

/// Its one rank is on the leader. Its coordinator there loses no agent, so only the lease ends it.
fn start_lone_job(rack: &Rack, leader: usize) -> Result<()> {
    let hosts: Vec<_> = (leader..leader + MEMBERS).map(|it| (it % MEMBERS).to_string()).collect();
    let flags =
        format!("run --detach {GRACE} --name lone -n 1 --restarts 100 --hosts {}", hosts.join(","));
    start(rack, leader, &flags, r#"exec sh -c "$(cat script)" lone$MESH_JOB $MESH_RESTART 3600"#)?;
    // It stores the rank's pid a second later. A fault before that would block it, and so silence it anyway.
    std::thread::sleep(Duration::from_secs(2));
    Ok(())
}

/// So that the next fault has attempts to strike.
fn await_long_work(rack: &Rack, at: usize) -> Result<()> {
    eventually("the long job and the long tasks", || {
        // A task fails once it has lost twenty members.
        rack.mesh(at, "queue retry long").output()?;
        let [job, tasks] =
            ["jobs sh", "queue list long"].map(|it| rack.json(at, it).unwrap_or_default());
        let all_run =
            tasks.as_array().is_some_and(|all| all.iter().all(|it| it["state"] == "running"));
        Ok((job["state"] == "running" && all_run).then_some(()))
    })
}

/// Submits jobs and batches that write their names to `ran`. Gives the names that were acknowledged.
fn submit_until(is_over: &AtomicBool, mesh: &Path, root: &Path, client: u64) -> Vec<String> {
    let (mut rng, mut acknowledged) = (fastrand::Rng::with_seed(client), Vec::new());
    for number in (0..).take_while(|_| !is_over.load(Relaxed)) {
        let name = format!("c{client}n{number}");
        let kind = if rng.bool() { "run --detach -n 1 --restarts 1000" } else { "queue submit" };
        let mut command = limited(60, mesh);
        command.arg("--dir").arg(root.join(rng.usize(..MEMBERS).to_string())).args(kind.split(' '));
        command.args([
            "--grace=1s",
            "--name",
            &name,
            "--",
            "sh",
            "-c",
            "echo $0 >> ran; echo $0",
            &name,
        ]);
        if command.current_dir(root).output().is_ok_and(|it| it.status.success()) {
            acknowledged.push(name);
        }
        std::thread::sleep(Duration::from_millis(rng.u64(..400)));
    }
    acknowledged
}

/// Each is in the record once, has succeeded, and has run no more often than the record says.
fn check(rack: &Rack, acknowledged: &[String]) -> Result<()> {
    let is_ours = |work: &Value| work["name"].as_str().is_some_and(|it| it.starts_with('c'));
    let all = eventually("the end of all work", || {
        let lists = [rack.json(0, "jobs")?, rack.json(0, "queue list")?];
        let all: Vec<_> = lists
            .iter()
            .filter_map(Value::as_array)
            .flatten()
            .filter(|it| is_ours(it))
            .cloned()
            .collect();
        let is_over = |it: &Value| it["state"] == "succeeded" || it["state"] == "failed";
        Ok(all.iter().all(is_over).then_some(all))
    })?;
    let (ran, mut runs, mut known) =
        (fs::read_to_string(rack.path("ran"))?, HashMap::new(), HashMap::new());
    ran.lines().for_each(|name| *runs.entry(name).or_insert(0) += 1);
    for work in &all {
        let name = work["name"].as_str().context("it has a name")?;
        ensure!(known.insert(name, work).is_none(), "{name} is doubled");
        ensure!(work["state"] == "succeeded", "{name} has failed: {work}");
        let most = work["restarts"].as_u64().map_or(u64::MAX, |restarts| restarts + 1);
        ensure!(
            runs.get(name).is_some_and(|&it| it <= most),
            "{name} ran {:?} times: {work}",
            runs.get(name)
        );
    }
    let lost: Vec<_> =
        acknowledged.iter().filter(|name| !known.contains_key(name.as_str())).collect();
    ensure!(lost.is_empty(), "these were acknowledged, and are lost: {lost:?}");
    Ok(())
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn under_random_faults_nothing_acknowledged_is_lost_and_no_attempts_overlap() -> Result<()> {
    isolated(|setup| {
        let (count, mut rng) =
            (if setup.is_long { 1000 } else { 10 }, fastrand::Rng::with_seed(setup.seed));
        let mut machines = Machines::with(setup, 0..MEMBERS, 256, FLAGS)?;
        let rack = &machines.rack;
        let rank = r#"exec sh -c "$(cat script)" job $MESH_RESTART 3600"#;
        start(rack, 0, &format!("run --detach {GRACE} --per-node 1 --restarts 100000"), rank)?;
        let task = r#"exec sh -c "$(cat script)" task-{} $$ 3600"#;
        start(rack, 0, &format!("queue submit {GRACE} --name long --array 1-5"), task)?;

        let (is_over, mesh, root) = (AtomicBool::new(false), rack.program("mesh"), rack.path(""));
        let mut faults = BTreeMap::<Fault, usize>::new();
        let acknowledged = std::thread::scope(|scope| {
            let (is_over, mesh, root) = (&is_over, &mesh, &root);
            let clients =
                [1, 2].map(|client| scope.spawn(move || submit_until(is_over, mesh, root, client)));
            let struck = (0..count).try_for_each(|number| {
                let fault = Fault::pick(number, &mut rng);
                *faults.entry(fault).or_default() += 1;
                let mut strike = || {
                    let leader = machines.rack.await_voters()?;
                    shell::run(
                        limited(60, "flock").args(["probing", "sh", "-c", TIDY]).current_dir(root),
                    )?;
                    std::thread::sleep(Duration::from_millis(rng.u64(..500)));
                    fault.strike(&mut machines, leader, &mut rng)?;
                    Attempts::check(&machines.rack).map(drop)
                };
                strike().with_context(|| format!("at fault {number}, {fault:?}"))
            });
            is_over.store(true, Relaxed);
            let names = clients.into_iter().flat_map(|it| it.join().expect("nobody panics"));
            struck.map(|()| names.collect::<Vec<_>>())
        });
        let rack = &machines.rack;
        let acknowledged = acknowledged.with_context(|| rack.logs())?;
        rack.await_voters()?;
        check(rack, &acknowledged)?;
        ensure!(!acknowledged.is_empty(), "no submission was acknowledged");
        let (jobs, tasks) = eventually("further attempts", || {
            Ok(Some(Attempts::check(rack)?).filter(|it| it.0 > 0 && it.1 > 0))
        })?;
        eprintln!(
            "{faults:?}; {} acknowledged; {jobs} attempts of the job and {tasks} of tasks followed another",
            acknowledged.len()
        );
        Ok(())
    })
}
