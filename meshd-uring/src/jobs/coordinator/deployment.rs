//! Who is in one attempt at a job, and how each stands.

use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use mesh_core::job::{
    Attribute, Entry, NodeState, Owner, Packed, Rank, RankState, Scope, Standing,
};
use mesh_core::limits::MAX_RANKS;
use meshd_client::control::Grant;

use super::Spec;
use super::agent_handle::AgentHandle;
use crate::exec::{AttributeList, ErrorTail};
use crate::jobs::protocol::{Launch, Node};
use crate::jobs::record::{AppRecord, AttributeRecord, NodeRecord, RankRecord, Record, Summary};
use crate::jobs::{Namespace, list_ranks};

pub(super) struct Deployment {
    pub launch: Launch,
    pub namespace: Namespace,
    /// These three by node. A node that was replaced is on another host than the namespace says.
    pub nodes: Vec<NodeState>,
    pub grants: Vec<Grant>,
    pub hosts: Vec<Node>,
    /// These four by rank.
    pub ranks: Vec<Standing>,
    pub pids: Vec<Option<i32>>,
    pub error_tail: Vec<ErrorTail>,
    pub restarts: Vec<u32>,
    /// Whether each has begun PMI or PMIx.
    pub has_connected: Vec<bool>,
}

impl Deployment {
    pub(super) fn new(
        spec: &Spec,
        attempt: u32,
        universe_size: u32,
        agents: &[AgentHandle],
        shares: &[u32],
    ) -> Result<Self> {
        let size = shares.iter().map(|&share| share as usize).sum::<usize>();
        ensure!(size <= MAX_RANKS, mesh_core::job::Unsound::Ranks);
        let map: Vec<_> = spec.requirements.map_by.deal(shares).collect();
        let first = agents[0].reservation.as_ref();
        let launch = Launch {
            job: spec.id.0,
            attempt,
            universe_size,
            nodes: agents.iter().map(AgentHandle::node).collect(),
            app_sizes: spec
                .requirements
                .sizes
                .clone()
                .filter(|sizes| sizes.len() > 1)
                .unwrap_or(vec![size.try_into()?]),
            packed_map: Packed(map.iter().copied()).to_string(),
            master: first.map_or((Ipv4Addr::LOCALHOST.into(), 0), |reservation| {
                (reservation.address, reservation.port)
            }),
            setup: None,
            root: None,
            terminal_size: (0, 0),
            restart_ranks: spec.restart_ranks,
            replaces: None,
            spools: false,
        };
        let reader = spec.reader();
        ensure!(
            !reader.is_one() || reader.index() < size || attempt > 0,
            "--stdin names rank {reader}, and the job has {size}"
        );
        let grant = |it: &AgentHandle| {
            it.reservation.as_ref().map(|reservation| reservation.grant.clone()).unwrap_or_default()
        };
        Self::of(launch.clone(), launch.nodes, agents.iter().map(grant).collect())
    }

    /// As it is before any rank has started.
    pub(super) fn of(launch: Launch, hosts: Vec<Node>, grants: Vec<Grant>) -> Result<Self> {
        let namespace = launch.namespace()?;
        let size = namespace.size() as usize;
        let ranks = namespace.processes().map(|it| {
            let node_rank = grants[it.node.index()].node_ranks.get(it.local_rank as usize).copied();
            Standing { node_rank: node_rank.unwrap_or(it.local_rank), ..Standing::default() }
        });
        Ok(Self {
            nodes: vec![NodeState::default(); hosts.len()],
            ranks: ranks.collect(),
            pids: vec![None; size],
            error_tail: vec![ErrorTail::default(); size],
            has_connected: vec![false; size],
            restarts: vec![0; size],
            hosts,
            launch,
            namespace,
            grants,
        })
    }

    /// The ranks that others wait for in `MPI_Init`.
    pub(super) fn unconnected(&self) -> impl Iterator<Item = Rank> {
        let any_waits = self.ranks.iter().any(|rank| rank.state == RankState::Connected);
        (0..)
            .zip(&self.has_connected)
            .filter(move |(_, has)| any_waits && !**has)
            .map(|(rank, _)| Rank(rank))
    }

    pub(super) fn stragglers(&self) -> Option<String> {
        self.unconnected().next()?;
        Some(format!(
            "waiting for {} to call MPI_Init",
            self.locate(&self.unconnected().collect::<Vec<_>>())
        ))
    }

    /// Such as `ranks 2-3 on gpu02`.
    pub(super) fn locate(&self, ranks: &[Rank]) -> String {
        let members = self.namespace.members_of(ranks.iter().copied());
        let nodes = members.iter().filter_map(|member| self.namespace.node_on(member));
        let hosts: Vec<_> = nodes.map(|node| node.host.as_str()).collect();
        format!("{} on {}", list_ranks(ranks.iter().copied()), hosts.join(","))
    }

    pub(super) fn record(
        deployment: Option<&Self>,
        summary: Summary,
        attributes: &AttributeList,
    ) -> Record {
        let mut shown: Vec<_> = attributes.entries().filter_map(AttributeRecord::of).collect();
        let Some(deployment) = deployment else {
            return Record { summary, attributes: shown, ..Record::default() };
        };
        let job = &deployment.namespace;
        let nodes = job.nodes().iter().map(|node| NodeRecord {
            id: node.id.0,
            member: deployment.hosts[node.id.index()].member,
            host: deployment.hosts[node.id.index()].host.clone(),
            state: deployment.nodes[node.id.index()].name().into(),
            tasks: node.tasks,
            gpus: deployment.grants[node.id.index()]
                .gpus
                .iter()
                .map(|gpu| gpu.id.clone())
                .collect(),
        });
        let apps = job.apps().iter().map(|app| AppRecord {
            index: app.index,
            size: app.size,
            offset: app.offset,
            leader: app.leader().0,
            command: attributes.command(Owner::App(app.index)),
        });
        let ranks = job.processes().map(|it| {
            let (rank, node) = (it.name.rank, &deployment.hosts[it.node.index()]);
            let standing = deployment.ranks[rank.index()];
            RankRecord {
                name: it.name.to_string(),
                rank: rank.0,
                node: it.node.0,
                member: node.member,
                host: node.host.clone(),
                local_rank: it.local_rank,
                node_rank: standing.node_rank,
                app: it.app.index,
                state: standing.state.name().into(),
                pid: deployment.pids[rank.index()],
                exit_code: standing.exit.map(|exit| exit.code()),
            }
        });
        shown.extend(job.processes().filter_map(|it| {
            let core = *deployment.grants[it.node.index()].cores.get(it.local_rank as usize)?;
            AttributeRecord::of(Entry {
                owner: Owner::Rank(it.name.rank),
                scope: Scope::Local,
                attribute: Attribute::Core(core),
            })
        }));
        let hostlist = deployment.hosts.iter().map(|node| node.host.clone()).collect();
        Record {
            summary: Summary { size: job.size(), hostlist, ..summary },
            universe_size: job.universe_size(),
            node_count: job.nodes().len(),
            tasks_per_node: job.nodes().iter().map(|node| node.tasks).collect(),
            packed_map: deployment.launch.packed_map.clone(),
            nodes: nodes.collect(),
            apps: apps.collect(),
            ranks: ranks.collect(),
            attributes: shown,
            spoolers: None,
        }
    }
}
