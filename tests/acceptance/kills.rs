//! Work gives the right results while the processes that do it are killed again and again.

use std::fmt::Write;
use std::fs::{self, File};
use std::process::Stdio;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;
use mesh_rack::{Process, Rack, children, eventually, shell};
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::isolated;

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn kmeans_gives_the_same_output_while_members_restart() -> Result<()> {
    isolated(|setup| {
        let mut rack = Rack::up(&setup.programs, 3, None, "")?;
        // Evenly spaced points, with every centroid starting at one end, take thousands of steps.
        let (mut table, input) = (String::new(), rack.path("line.csv"));
        (0..200_000).try_for_each(|row| writeln!(table, "{row}.25,{}", row % 7))?;
        fs::write(&input, table)?;
        let run = format!(
            "program run kmeans --set k=60 --set iterations=4000 --input {}",
            input.display()
        );
        let undisturbed = shell::read(&mut rack.mesh(1, &run))?;

        let (output, progress) = (rack.path("output"), rack.path("progress"));
        let mut command = rack.mesh(1, &run);
        let mut disturbed = Process::start(
            command.stdout(File::create(&output)?).stderr(File::create(&progress)?),
        )?;
        let mut kills = 0;
        for victim in [0, 2].into_iter().cycle() {
            let has_all = |id| -> Result<bool> {
                let status: serde_json::Value = serde_json::from_str(&shell::read(
                    &mut rack.mesh(id, "status --json --no-usage"),
                )?)?;
                Ok(status["groups"][0]["participants"].as_array().is_some_and(|ids| ids.len() == 3))
            };
            let is_over = eventually("all three in the run", || {
                Ok(if disturbed.0.try_wait()?.is_some() {
                    Some(true)
                } else {
                    has_all(1)?.then_some(false)
                })
            })?;
            if is_over {
                break;
            }
            rack.start(victim)?;
            rack.await_view(rack.everyone())?;
            kills += 1;
        }
        let progress = fs::read_to_string(progress)?;
        ensure!(
            kills > 0 && !progress.contains("starts again"),
            "the run did not outlive its members:\n{progress}"
        );
        ensure!(fs::read_to_string(output)? == undisturbed, "the output differs:\n{progress}");
        eprintln!("{kills} members were killed and restarted");
        Ok(())
    })
}

#[derive(Clone, Copy, Debug)]
enum Victim {
    Worker,
    QueueServer,
    Agent,
    Daemon,
}

const VICTIMS: [Victim; 4] = [Victim::Worker, Victim::QueueServer, Victim::Agent, Victim::Daemon];

impl Victim {
    /// Returns whether there was one to kill.
    fn kill(self, rack: &mut Rack, rng: &mut Rng) -> Result<bool> {
        let kill = |pid: u32| {
            Pid::from_raw(pid.cast_signed())
                .is_some_and(|pid| kill_process(pid, Signal::KILL).is_ok())
        };
        Ok(match self {
            Self::Worker => {
                // It is killed while it starts or takes its first tasks, before it has taken all.
                let _worker = rack.start_worker(0)?;
                sleep(Duration::from_micros(rng.u64(0..3000)));
                true
            }
            Self::QueueServer => rack.queue_server(0).is_ok_and(kill),
            Self::Agent => {
                // An agent forks, and the child is the one that runs tasks.
                let helpers = children(rack.daemon(rng.usize(..3))?.0.id());
                helpers.into_iter().flat_map(children).next().is_some_and(kill)
            }
            Self::Daemon => {
                rack.start(rng.usize(..3))?;
                true
            }
        })
    }
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn each_queued_task_has_exactly_one_result() -> Result<()> {
    isolated(|setup| {
        let mut rack = Rack::up(&setup.programs, 3, None, "--slots=2")?;
        let count = if setup.is_long { 10_000 } else { 100 };
        let mut rng = Rng::with_seed(setup.seed);
        let mut kills = [0; VICTIMS.len()];
        // Each task's output is its number, whether a process or a worker takes it.
        shell::read(rack.mesh(0, "queue app add echo -- sh -c").arg("sleep 0.005; echo {}"))?;
        // A short batch can end before every kind of process has been killed.
        eventually("a kill of each kind", || {
            let submit = format!("queue submit --app echo --array 1-{count} --grace 2s");
            let batch = shell::read(&mut rack.mesh(0, &submit))?;
            let mut wait = rack.mesh(0, &format!("queue wait {batch}"));
            let mut waiter = Process::start(wait.stdout(Stdio::null()).stderr(Stdio::null()))?;
            while waiter.0.try_wait()?.is_none() {
                sleep(Duration::from_millis(rng.u64(0..200)));
                let kind = rng.usize(..VICTIMS.len());
                kills[kind] += usize::from(VICTIMS[kind].kill(&mut rack, &mut rng)?);
            }
            ensure!(waiter.finish()?.success(), "tasks failed\n{}", rack.logs());
            rack.await_view(rack.everyone())?;
            let output = shell::read(&mut rack.mesh(0, &format!("queue output {batch}")))?;
            let numbers = (1..=count).map(|number| number.to_string());
            ensure!(output.lines().eq(numbers), "results are lost or repeated");
            ensure!(rack.latest_batch()?["succeeded"] == count, "the count of results is wrong");
            Ok((!kills.contains(&0)).then_some(()))
        })?;
        eprintln!("batches of {count} tasks; kills of {VICTIMS:?}: {kills:?}");
        Ok(())
    })
}
