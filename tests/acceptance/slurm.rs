//! `mesh up` in an allocation of a real Slurm.

use std::fs;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use mesh_rack::shell::{self, limited};
use mesh_rack::{Process, eventually};

use crate::expect::outcome;
use crate::harness::isolated;
use crate::site::Site;

/// Three nodes and a controller on this machine, with their files in `place`.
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
SlurmdParameters=config_overrides
StateSaveLocation={place}
SlurmdSpoolDir={place}/%n
SlurmdPidFile={place}/%n.pid
SlurmctldPidFile={place}/pid
NodeName=host[0-2] NodeAddr=10.77.0.[1-3] CPUs=2
PartitionName=all Nodes=ALL Default=YES
"
    ))
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn a_fleet_runs_in_a_batch_job_and_ends_with_it() -> Result<()> {
    isolated(|setup| {
        let site = Site::new(setup, 3)?;
        let place = site.path("");
        let settings = site.path("slurm.conf");
        fs::write(&settings, configuration(&place)?)?;
        // It uses none, and would look for them all the same.
        fs::write(site.path("cgroup.conf"), "CgroupPlugin=cgroup/v1\n")?;
        (0..3).try_for_each(|id| fs::create_dir(site.path(format!("host{id}"))))?;
        let slurm = |program: &str| {
            let mut command = limited(240, program);
            command
                .env("SLURM_CONF", &settings)
                .env("HOME", &place)
                .env_remove("XDG_STATE_HOME")
                .env_remove("MESH_DIR");
            command
        };
        let mut controller = Command::new("/usr/sbin/slurmctld");
        let _controller = Process::start(
            controller.arg("-D").env("SLURM_CONF", &settings).stderr(Stdio::null()),
        )?;
        let nodes = (0..3)
            .map(|id| site.host(id, "/usr/sbin/slurmd", &format!("-D -f {settings} -N host{id}")));
        let _nodes = nodes.collect::<Result<Vec<_>>>()?;
        let idle = || {
            Ok((outcome(slurm("sinfo").args(["-h", "-o", "%D %t"]))?.1.trim() == "3 idle")
                .then_some(()))
        };
        eventually("Slurm's nodes", idle).with_context(|| site.log(0))?;

        let mesh = setup.programs.join("mesh");
        let script =
            format!("{mesh:?} up --dead-time 10s && {mesh:?} run --per-node 1 --tag hostname");
        fs::write(site.path("job"), format!("#!/bin/sh\n{script}\n"))?;
        let mut submit = slurm("sbatch");
        submit
            .args([
                "--wait",
                "--nodelist=host[1-2]",
                "--output",
                &site.path("said"),
                &site.path("job"),
            ])
            .current_dir(&place);
        let (code, _) = outcome(&mut submit)?;
        let said = fs::read_to_string(site.path("said"))?;
        ensure!(
            code == Some(0)
                && ["2 of 2 up", "[0] host1", "[1] host2"].iter().all(|word| said.contains(word)),
            "{said}"
        );
        eventually("the allocation's end", idle)?;
        ensure!(
            outcome(limited(10, "pgrep").args(["-x", "meshd-uring"]))?.0 == Some(1),
            "a daemon outlives the allocation"
        );
        Ok(())
    })
}
