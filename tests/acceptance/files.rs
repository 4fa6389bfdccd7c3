//! Kept directories and transfers, on members that have disks of their own.

use std::fs::{self, File};
use std::io::Write;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mesh_rack::shell::{self, limited};
use mesh_rack::{Network, Process, Rack, eventually};

use crate::expect::{expect, outcome};
use crate::harness::{isolated, source};
use crate::power::Machines;

/// `mesh` at member 0, in a project that has only `file`.
fn mesh(rack: &Rack, file: &str, arguments: &str) -> Result<Command> {
    let project = rack.path("project");
    fs::create_dir_all(&project)?;
    fs::copy(source(&format!("tests/jobs/{file}")), project.join(file))?;
    let mut mesh = limited(1700, rack.program("mesh"));
    mesh.arg("--dir").arg(rack.path(0)).args(arguments.split(' ')).current_dir(project);
    Ok(mesh)
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn after_each_power_cut_the_ranks_find_a_whole_checkpoint() -> Result<()> {
    isolated(|setup| {
        let (cuts, mut rng) =
            (if setup.is_long { 200 } else { 4 }, fastrand::Rng::with_seed(setup.seed));
        let mut machines = Machines::up(setup, 4, 2048)?;
        let shared = machines.rack.path("shared");
        fs::create_dir(&shared)?;
        fs::write(shared.join("newest"), "0\n")?;
        let flags = "run --hosts 1,2,3 --per-node 1 --grace 2s --restarts 9999 --sync . --keep out";
        let mut job = mesh(
            &machines.rack,
            "shards.sh",
            &format!("{flags} sh shards.sh {} 0.5", shared.display()),
        )?;
        let log = machines.rack.path("job.log");
        let mut job = Process::start(job.stderr(File::create(&log)?))?;
        // Gives the first attempt from that one on that has saved a checkpoint.
        let mut await_attempt = |first: usize| {
            eventually("a checkpoint", || {
                ensure!(job.0.try_wait()?.is_none(), "the job has ended");
                Ok((first..first + 20).rfind(|it| shared.join(format!("{it}.saved")).exists()))
            })
            .with_context(|| fs::read_to_string(&log).unwrap_or_default())
        };
        let mut attempt = await_attempt(0)?;
        for _ in 0..cuts {
            // Any moment of two checkpoints' periods.
            std::thread::sleep(Duration::from_millis(rng.u64(..1200)));
            let record: serde_json::Value =
                serde_json::from_str(&shell::read(&mut machines.rack.mesh(0, "jobs sh --json"))?)?;
            let nodes = record["nodes"].as_array().context("the job has no nodes")?;
            let victim = rng
                .choice(nodes)
                .and_then(|it| it["member"].as_u64())
                .context("no member")?
                .try_into()?;
            machines.cut_power(victim)?;
            // Either the next attempt does without it, or it is back with what its disk has kept.
            let stays_off = rng.bool();
            if !stays_off {
                machines.power_on(victim)?;
            }
            attempt = await_attempt(attempt + 1)?;
            if stays_off {
                machines.power_on(victim)?;
            }
        }
        let (found, mut behind, mut last) = (fs::read_to_string(shared.join("found"))?, [0; 3], 0);
        for line in found.lines() {
            let [_, verdict, step, newest] = line.split(' ').collect::<Vec<_>>()[..] else {
                anyhow::bail!("{line}")
            };
            let (step, newest): (usize, usize) = (step.parse()?, newest.parse()?);
            ensure!(
                verdict == "whole" && step >= last,
                "{line}, in\n{found}{}",
                fs::read_to_string(&log)?
            );
            behind[newest.saturating_sub(step).min(2)] += 1;
            last = step;
        }
        eprintln!(
            "{cuts} power cuts; ranks that were 0, 1 and more checkpoints behind: {behind:?}"
        );
        // How far a cut lags depends on the machine, so only the release build is held to it.
        ensure!(!setup.is_long || last > 0 && behind[2] == 0, "{found}");
        Ok(())
    })
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn a_distributed_checkpoint_outlives_a_rank_and_then_the_member_of_rank_0() -> Result<()> {
    isolated(|setup| {
        let mut machines = Machines::up(setup, 4, 256)?;
        let flags =
            "run --detach --name train -n 2 --hosts 1,2,3 --per-node 1 --grace 2s --restarts 2";
        let command =
            format!("{flags} --sync . --keep out {} checkpoint_torch.py", setup.torch.display());
        shell::read(&mut mesh(&machines.rack, "checkpoint_torch.py", &command)?)?;
        let fetched = machines.rack.path("fetched");
        let fetch = format!("fetch train {}", fetched.display());
        eventually("the cut of step 4", || {
            std::thread::sleep(Duration::from_millis(200));
            outcome(&mut machines.rack.mesh(0, &fetch))?;
            Ok(fetched.join("out/4/.metadata").exists().then_some(()))
        })
        .with_context(|| {
            outcome(&mut machines.rack.mesh(0, "logs train")).map(|it| it.1).unwrap_or_default()
        })?;
        let starts = ["0 starts at 0 with [0.0]", "1 starts at 2 with [2.0]"];
        expect(&mut machines.rack.mesh(0, "logs train"), 0, &starts)?;
        machines.cut_power(1)?;
        expect(
            &mut machines.rack.mesh(0, "logs -f train"),
            0,
            &["2 starts at 4 with [4.0]", "member 1"],
        )?;
        expect(&mut machines.rack.mesh(0, "wait train"), 0, &[])?;
        expect(&mut machines.rack.mesh(2, &fetch), 0, &[])?;
        ensure!(fetched.join("out/6/__1_0.distcp").exists());
        Ok(())
    })
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn a_copy_passes_a_full_disk_and_a_lost_member_and_is_resumed() -> Result<()> {
    isolated(|setup| {
        let mut machines = Machines::up(setup, 4, 256)?;
        // The same path on each member, which leads to its own disk.
        let mount = |machines: &Machines, id| {
            let mut mount = limited(30, "nsenter");
            mount.args([
                "-m",
                "-t",
                &machines.rack.daemon(id)?.0.id().to_string(),
                "mount",
                "--bind",
            ]);
            shell::run(mount.arg(machines.disk(id)).arg("/mnt"))
        };
        (1..4).try_for_each(|id| mount(&machines, id))?;
        let (weights, mut bytes) = (machines.rack.path("weights"), vec![0; 48 << 20]);
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        fs::write(&weights, &bytes)?;
        shell::run(limited(30, "fallocate").arg("-l200M").arg(machines.disk(1).join("filler")))?;
        let network: &Network = machines.rack.network.as_ref().context("it has a network")?;
        network.shape(0, "200mbit")?;

        let copy = format!("cp {} /mnt/to/ --hosts 1,2,3", weights.display());
        let log = machines.rack.path("cp.log");
        let mut first = Process::start(machines.rack.mesh(0, &copy).stderr(File::create(&log)?))?;
        eventually("the copy to be under way", || {
            let parts = fs::read_dir(machines.disk(2).join("to")).into_iter().flatten().flatten();
            Ok(parts.flat_map(|it| it.metadata()).any(|it| it.len() > 4 << 20).then_some(()))
        })?;
        machines.cut_power(2)?;
        let (status, said) = (first.finish()?, fs::read_to_string(&log)?);
        let named = ["No space left", "(member 2", "whole on 1 member of 3"];
        ensure!(status.code() == Some(1) && named.iter().all(|it| said.contains(it)), "{said}");
        let copies = |machines: &Machines| {
            [1, 2, 3]
                .map(|id| fs::read(machines.disk(id).join("to/weights")).ok().map(|it| it == bytes))
        };
        ensure!(matches!(copies(&machines), [None, None | Some(true), Some(true)]));

        fs::remove_file(machines.disk(1).join("filler"))?;
        machines.power_on(2)?;
        mount(&machines, 2)?;
        expect(&mut machines.rack.mesh(0, &copy), 0, &["on 3 members"])?;
        ensure!(copies(&machines) == [Some(true); 3]);
        Ok(())
    })
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn gc_frees_a_full_disk() -> Result<()> {
    isolated(|setup| {
        let machines = Machines::up(setup, 2, 64)?;
        let (rack, mut bytes) = (&machines.rack, vec![0; 8 << 20]);
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        fs::create_dir(rack.path("project"))?;
        fs::write(rack.path("project/weights"), &bytes)?;
        let job = || {
            let mut job = rack.mesh(0, "run --sync . --per-node 1 true");
            job.current_dir(rack.path("project"));
            job
        };
        expect(&mut job(), 0, &[])?;
        let filler = machines.disk(1).join("filler");
        let fill = || {
            let mut filler = File::options().create(true).append(true).open(&filler)?;
            let before = filler.metadata()?.len();
            while filler.write_all(&bytes[..1024]).is_ok() {}
            anyhow::Ok(filler.metadata()?.len() - before)
        };
        fill()?;
        expect(&mut job(), 1, &["is full", "mesh gc"])?;
        expect(&mut rack.mesh(0, "gc"), 0, &["freed"])?;
        let freed = fill()?;
        ensure!(freed >= 16 << 20, "only {freed} bytes were freed");
        Ok(())
    })
}
