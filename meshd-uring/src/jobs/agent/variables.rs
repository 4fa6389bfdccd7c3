//! What a rank is told: by mesh, and as `torchrun` and the two `mpirun`s would tell it.

use mesh_core::job::{Attribute, Entry, Process};

use super::LocalJob;
use crate::exec::{EXTRA_FD, Environment};

/// They start processes of their own, with ranks of their own.
const LAUNCHERS: [&str; 5] =
    ["accelerate", "deepspeed", "torch.distributed.launch", "torch.distributed.run", "torchrun"];
/// They start the program that follows them.
const WRAPPERS: [&str; 9] = ["bash", "env", "exec", "nice", "nohup", "run", "sh", "time", "uv"];

/// Those processes would inherit these, which DeepSpeed believes over its launcher's. No MPI library
/// needs them.
pub(super) const MPI_RANK_VARIABLES: [&str; 5] = [
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "OMPI_COMM_WORLD_NODE_RANK",
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
];

/// Also as one of the commands of `sh -c`.
pub(super) fn starts_a_launcher(arguments: &[Vec<u8>]) -> bool {
    let line = String::from_utf8_lossy(&arguments.join(&b' ')).into_owned();
    line.split([';', '&', '|', '(', '\n']).any(|command| {
        let words =
            command.split_whitespace().filter(|it| !it.starts_with('-') && !it.contains('='));
        let mut names = words.filter_map(|word| word.trim_matches(['"', '\'']).rsplit('/').next());
        let program = names.find(|name| !WRAPPERS.contains(name) && !name.starts_with("python"));
        program.is_some_and(|name| LAUNCHERS.contains(&name))
    })
}

impl LocalJob<'_> {
    pub(super) fn local_size(&self) -> u32 {
        self.namespace.nodes()[self.node.index()].tasks
    }

    /// What is the same for all ranks here.
    pub(super) fn describe_job(&self, to: &mut Environment) {
        let (job, launch) = (&self.namespace, &self.launch);
        to.place(&self.daemon_dir, &self.stock, &self.grant);
        to.set_path("TMPDIR", &self.temporary);
        launch.root.iter().for_each(|root| to.set_path("MESH_SYNC", root));
        let members: Vec<_> = job.nodes().iter().map(|node| node.member.to_string()).collect();
        to.set("MESH_MEMBERS", members.join(","));
        let restarts = self.attributes.clone().find_map(|entry| match entry.attribute {
            Attribute::Restarts(count) => Some(count),
            _ => None,
        });
        let told: [(&[&str], &dyn ToString); 12] = [
            (&["MESH_JOB", "TORCHELASTIC_RUN_ID"], &job.job()),
            (
                &["MESH_SIZE", "WORLD_SIZE", "ROLE_WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"],
                &job.size(),
            ),
            (
                &[
                    "MESH_LOCAL_SIZE",
                    "LOCAL_WORLD_SIZE",
                    "MPI_LOCALNRANKS",
                    "OMPI_COMM_WORLD_LOCAL_SIZE",
                ],
                &self.local_size(),
            ),
            (&["MESH_NODE", "GROUP_RANK"], &self.node.0),
            (&["GROUP_WORLD_SIZE"], &job.nodes().len()),
            (&["MESH_RESTART", "TORCHELASTIC_RESTART_COUNT"], &launch.attempt),
            (&["TORCHELASTIC_MAX_RESTARTS"], &restarts.unwrap_or(0)),
            (&["MASTER_ADDR"], &launch.master.0),
            (&["MASTER_PORT"], &launch.master.1),
            (&["ROLE_NAME"], &"default"),
            (&["PMI_FD"], &EXTRA_FD),
            // Open MPI 4 would otherwise run each rank as a job of its own.
            (&["OMPI_MCA_schizo"], &"ompi"),
        ];
        for (names, value) in told {
            names.iter().for_each(|name| to.set(name, value.to_string()));
        }
        to.remove(&["MESH_RANK_RESTART", "MESH_FINISHED_RANKS"]);
        to.set("MESH_RESTART_RANKS", launch.restart_ranks);
        // Two members on one machine would otherwise take each other's files.
        to.set_path("OMPI_MCA_btl_vader_backing_directory", &self.shared_memory);
        to.set_path("OMPI_MCA_btl_sm_backing_directory", &self.shared_memory);

        to.suggest("GLOO_SOCKET_IFNAME", &self.interface);
        // Without the sign, NCCL would take eth10 for eth1 too.
        to.suggest("NCCL_SOCKET_IFNAME", format!("={}", self.interface));
        // MPICH 5 aborts if it finds the variables of both protocols and is not told which to speak.
        to.suggest("MPIR_CVAR_PMI_VERSION", 1);
        to.suggest("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1);
        // It would try a `docker0` that has one address on every host. It refuses to be told both.
        if job.nodes().len() > 1 && !self.is_set_by_user(to, "OMPI_MCA_btl_tcp_if_exclude") {
            to.suggest("OMPI_MCA_btl_tcp_if_include", &self.interface);
        }
        // Open MPI 5 takes loopback between two nodes only with this.
        if self.interface == "lo" && job.nodes().len() > 1 {
            to.suggest("OMPI_MCA_reachable", "weighted");
        }
        if self.local_size() > 1 {
            to.suggest("OMP_NUM_THREADS", 1);
        }
        if self.local_size() as usize > self.stock.cores {
            to.suggest("OMPI_MCA_mpi_yield_when_idle", 1);
        }
    }

    fn is_set_by_user(&self, inherited: &Environment, name: &str) -> bool {
        let sets_it = |entry: Entry<'_>| matches!(entry.attribute, Attribute::Variable(_, it, _) if it == name.as_bytes());
        inherited.get(name).is_some() || self.all_attributes.clone().any(sets_it)
    }

    pub(super) fn describe_rank(&self, process: Process, to: &mut Environment) {
        let rank = process.name.rank;
        for name in
            ["MESH_RANK", "RANK", "ROLE_RANK", "PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"]
        {
            to.set(name, rank);
        }
        for name in
            ["MESH_LOCAL_RANK", "LOCAL_RANK", "MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK"]
        {
            to.set(name, process.local_rank);
        }
        to.set("OMPI_COMM_WORLD_NODE_RANK", self.grant.node_ranks[process.local_rank as usize]);
        to.set("MESH_APP", process.app.index);
        to.set_path("TORCHELASTIC_ERROR_FILE", self.temporary.join(format!("error-{rank}.json")));
    }

    /// The value of `{name}` in an argument.
    pub(super) fn placeholder(&self, name: &[u8]) -> Option<String> {
        Some(match name {
            b"node_rank" => self.node.0.to_string(),
            b"nnodes" => self.namespace.nodes().len().to_string(),
            b"master_addr" => self.launch.master.0.to_string(),
            b"master_port" => self.launch.master.1.to_string(),
            _ => return None,
        })
    }
}
