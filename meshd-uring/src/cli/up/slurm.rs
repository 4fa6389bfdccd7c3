//! The nodes of the Slurm allocation that we are in, and a step that has all of one.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use meshd_base::hosts::{self, DEFAULT_PORT, Host};

/// What `srun` needs to find the job. The rest of its variables describe the job's own tasks.
const KEPT_VARIABLES: [&str; 6] = [
    "SLURM_CLUSTER",
    "SLURM_CONF",
    "SLURM_JOB_ID",
    "SLURM_JWT",
    "SLURM_SACK",
    "SLURM_WORKING_CLUSTER",
];

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Node {
    pub name: String,
    /// That the job has there.
    gpus: u32,
}

/// The roster, and its nodes. `None` outside an allocation.
pub(super) fn allocation() -> Option<Result<(Vec<Host>, Vec<Node>)>> {
    let list = std::env::var("SLURM_JOB_NODELIST").ok()?;
    Some(nodes(&list).context("cannot find the nodes of this Slurm allocation"))
}

fn ask(program: &str, arguments: &[&str]) -> Result<String> {
    let said = Command::new(program).args(arguments).output();
    let said = said.with_context(|| format!("{program} does not start"))?;
    ensure!(said.status.success(), "{}", String::from_utf8_lossy(&said.stderr).trim());
    Ok(String::from_utf8_lossy(&said.stdout).into())
}

fn nodes(list: &str) -> Result<(Vec<Host>, Vec<Node>)> {
    let mut hosts = hosts::parse_list(list)?;
    let job = std::env::var("SLURM_JOB_ID").context("SLURM_JOB_ID is not set")?;
    let details = ask("scontrol", &["--details", "show", "job", &job])?;
    let node = |host: &Host| Node { name: host.name.clone(), gpus: gpus_on(&host.name, &details) };
    let nodes: Vec<_> = hosts.iter().map(node).collect();
    // A node's name need not resolve.
    let said = ask("sinfo", &["--all", "--noheader", "--Node", "--format=%N %o", "--nodes", list])?;
    for (index, Node { name, .. }) in nodes.iter().enumerate() {
        let address = said.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        hosts[index].name = address.unwrap_or(name).trim().into();
        // Several nodes may be one machine.
        let earlier = hosts[..index].iter().filter(|host| host.name == hosts[index].name).count();
        hosts[index].port = Some(DEFAULT_PORT + u16::try_from(earlier)?);
    }
    Ok((hosts, nodes))
}

/// From lines like `Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:a100:2(IDX:0,3),nic:1`.
fn gpus_on(node: &str, details: &str) -> u32 {
    let resources = details.lines().find_map(|line| {
        let (list, rest) = line.trim().strip_prefix("Nodes=")?.split_once(' ')?;
        let has_node = hosts::parse_list(list).ok()?.iter().any(|host| host.name == node);
        rest.split_once("GRES=").filter(|_| has_node).map(|(_, resources)| resources)
    });
    let count = |resource: &str| -> Option<u32> {
        resource.strip_prefix("gpu:")?.split('(').next()?.rsplit(':').next()?.parse().ok()
    };
    resources.unwrap_or_default().split(',').filter_map(count).sum()
}

impl Node {
    /// One task, with every core and GPU that the job has there.
    pub(super) fn step(&self) -> Command {
        let mut srun = Command::new("srun");
        srun.args("--quiet --overlap --whole --nodes=1 --ntasks=1 --export=ALL".split(' '));
        srun.args(["--cpu-bind=none", "--mpi=none", "--job-name=mesh", "--nodelist", &self.name]);
        // A step that names none takes the job's own request, which may be for each task or for all.
        srun.args((self.gpus > 0).then(|| format!("--gpus={}", self.gpus)));
        for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
            let is_kept = KEPT_VARIABLES.iter().any(|kept| name.starts_with(kept));
            if (name.starts_with("SLURM_") || name.starts_with("SRUN_")) && !is_kept {
                srun.env_remove(name);
            }
        }
        srun
    }
}

#[test]
fn a_nodes_gpus_are_summed_over_their_types() {
    let details = "   NodeList=n[1-4]\n  Nodes=n[1,3] CPU_IDs=0 Mem=0 GRES=gpu:2(IDX:0,2)\n\
        Nodes=n2 CPU_IDs=0,1 Mem=0 GRES=gpu:a100:1(IDX:0),gpu:1g.5gb:3(IDX:1-3),nic:9\n\
        Nodes=n4 CPU_IDs=0 Mem=0 GRES=\n";
    assert_eq!(["n1", "n2", "n3", "n4"].map(|node| gpus_on(node, details)), [2, 4, 2, 0]);
}
