//! `mesh up` in an allocation of a real Slurm.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use mesh_rack::shell::{self, limited};
use mesh_rack::{Process, eventually};

use crate::expect::outcome;
use crate::harness::{Setup, isolated};
use crate::site::Site;

/// Three nodes with four GPUs each, and a controller on this machine, with their files in `place`.
fn configuration(place: &str) -> Result<String> {
    let hostname = shell::read(&mut limited(10, "hostname"))?;
    let controller = hostname.trim().split('.').next().unwrap_or_default();
    Ok(format!(
        "ClusterName=check
SlurmctldHost={controller}(10.77.0.254)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
GresTypes=gpu
SlurmdParameters=config_overrides
StateSaveLocation={place}
SlurmdSpoolDir={place}/%n
SlurmdPidFile={place}/%n.pid
SlurmctldPidFile={place}/pid
NodeName=host[0-2] NodeAddr=10.77.0.[1-3] CPUs=2 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES
"
    ))
}

struct Cluster {
    _servers: Vec<Process>,
    site: Site,
    mesh: PathBuf,
}

impl Cluster {
    fn new(setup: &Setup) -> Result<Self> {
        let site = Site::new(setup, 3)?;
        let settings = site.path("slurm.conf");
        fs::write(&settings, configuration(&site.path(""))?)?;
        // It uses none, and would look for them all the same.
        fs::write(site.path("cgroup.conf"), "CgroupPlugin=cgroup/v1\n")?;
        for gpu in 0..4 {
            // Slurm only looks at the numbers, which are those of /dev/null and the next ones.
            let file = site.path(format!("gpu{gpu}"));
            shell::run(limited(10, "mknod").args([&file, "c", "1", &(3 + gpu).to_string()]))?;
        }
        fs::write(site.path("gres.conf"), format!("Name=gpu File={}\n", site.path("gpu[0-3]")))?;
        let mut controller = Command::new("/usr/sbin/slurmctld");
        controller.arg("-D").env("SLURM_CONF", &settings).stderr(Stdio::null());
        let mut servers = vec![Process::start(&mut controller)?];
        for id in 0..3 {
            fs::create_dir(site.path(format!("host{id}")))?;
            servers.push(site.host(
                id,
                "/usr/sbin/slurmd",
                &format!("-D -f {settings} -N host{id}"),
            )?);
        }
        let cluster = Self { _servers: servers, site, mesh: setup.programs.join("mesh") };
        cluster.await_idle()?;
        Ok(cluster)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = limited(240, program);
        command.env("SLURM_CONF", self.site.path("slurm.conf")).current_dir(self.site.path(""));
        command
    }

    fn await_idle(&self) -> Result<()> {
        let states = || outcome(self.command("sinfo").args(["-h", "-o", "%D %t"]));
        eventually("idle nodes", || Ok((states()?.1.trim() == "3 idle").then_some(())))
            .with_context(|| self.site.log(0))
    }

    /// What a job on two nodes prints, in which a rank on each runs `script`.
    fn batch(&self, flags: &str, script: &str) -> Result<String> {
        let (mesh, home, said) = (&self.mesh, self.site.path(""), self.site.path("said"));
        let lines = format!(
            "#!/bin/sh\nexport HOME={home:?}; unset XDG_STATE_HOME MESH_DIR OMP_NUM_THREADS\n\
             {mesh:?} up --dead-time 10s && {mesh:?} run --per-node 1 --tag sh -c '{script}'\n"
        );
        fs::write(self.site.path("job"), lines)?;
        let mut submit = self.command("sbatch");
        submit.args(["--wait", "--nodes=2", "--nodelist=host[1-2]", "--output", &said]);
        let (code, complaint) = outcome(submit.args(flags.split_whitespace()).arg("job"))?;
        let said = fs::read_to_string(said).unwrap_or(complaint);
        ensure!(code == Some(0), "with {flags:?}: {said}");
        Ok(said)
    }
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn a_fleet_runs_in_a_batch_job_and_ends_with_it() -> Result<()> {
    isolated(|setup| {
        let cluster = Cluster::new(setup)?;
        let said = cluster.batch("", "hostname")?;
        ensure!(
            ["2 of 2 up", "[0] host1", "[1] host2"].iter().all(|word| said.contains(word)),
            "{said}"
        );
        cluster.await_idle()?;
        ensure!(
            outcome(limited(10, "pgrep").args(["-x", "meshd-uring"]))?.0 == Some(1),
            "a daemon outlives the allocation"
        );
        Ok(())
    })
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn each_daemon_has_its_nodes_whole_allocation_however_that_was_asked_for() -> Result<()> {
    isolated(|setup| {
        let cluster = Cluster::new(setup)?;
        for (flags, [first, second]) in [
            ("--ntasks-per-node=2 --gpus-per-task=1", ["2 cores, GPUs 0,1."; 2]),
            ("--gpus=6", ["1 cores, GPUs 0,1,2,3.", "1 cores, GPUs 0,1."]),
            ("--ntasks-per-node=2 --cpus-per-task=1", ["2 cores, GPUs ."; 2]),
            ("--export=NONE --gpus-per-node=3", ["1 cores, GPUs 0,1,2."; 2]),
            ("--exclusive", ["2 cores, GPUs 0,1,2,3."; 2]),
        ] {
            // CUDA sees none of those, so a rank is left what its daemon was given.
            let said = cluster.batch(flags, "echo $(nproc) cores, GPUs $CUDA_VISIBLE_DEVICES.")?;
            let lines = [format!("[0] {first}"), format!("[1] {second}")];
            ensure!(lines.iter().all(|line| said.contains(line)), "with {flags}: {said}");
        }
        Ok(())
    })
}
