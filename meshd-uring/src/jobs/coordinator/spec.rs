//! What a user asks for.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use mesh_core::job::{Attribute, JobId, JobState, MapBy, Owner, Rank};
use meshd_base::hosts::Host;
use meshd_client::control::{MemberStatus, Status};
use serde::{Deserialize, Serialize};

use super::Caller;
use crate::after::Prerequisite;
use crate::exec::AttributeList;
use crate::files::kept::Kept;
use crate::files::listing::Selection;
use crate::jobs::record::Summary;
use crate::supervise::line::find_host;

pub(crate) struct Spec {
    pub id: JobId,
    pub attributes: AttributeList,
    pub requirements: Requirements,
    pub caller: Option<Caller>,
    pub sync: Option<Selection>,
    pub kept: Kept,
    pub after: Vec<Prerequisite>,
    /// Where those are copied at the end, unless the job is detached.
    pub home: Option<PathBuf>,
    /// It is printed once the job has its members, so that a refusal stays one line.
    pub warning: Option<String>,
    pub kill_after: Duration,
    pub init_timeout: Duration,
    pub restart_ranks: u32,
}

/// Where its ranks may go.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Requirements {
    /// Of each program. Without them, the one program has a rank for each slot.
    pub sizes: Option<Vec<u32>>,
    /// They are sent as [`Listed`].
    #[serde(skip)]
    pub hosts: Option<Vec<Host>>,
    #[serde(with = "MapByFields")]
    pub map_by: MapBy,
    pub per_node: Option<u32>,
    pub oversubscribes: bool,
    pub binds: bool,
    /// For each rank. Without it, one each while a member's last.
    pub gpus: Option<u32>,
    pub gpu_memory: u64,
    pub min_nodes: Option<usize>,
    /// A rank or a task has started it, so some slot is never free.
    pub is_nested: bool,
    /// The member on which it may use that one's slot.
    pub loan: Option<usize>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "MapBy")]
enum MapByFields {
    Slot,
    Node,
}

/// Requirements for another process, or for a later roster.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Portable {
    requirements: Requirements,
    hosts: Option<Vec<Listed>>,
}

/// One of the job's own list of hosts.
#[derive(Clone, Serialize, Deserialize)]
struct Listed {
    member: usize,
    /// Its entry in the roster.
    host: String,
    slots: Option<u32>,
    setup: Option<String>,
}

impl Portable {
    pub(in crate::jobs) fn new(requirements: &Requirements, status: &Status) -> Result<Self> {
        let listed = |(member, host): (&MemberStatus, Option<Host>)| {
            let Host { slots, setup, .. } = host.unwrap_or_default();
            Listed { member: member.id, host: member.address.clone(), slots, setup }
        };
        let hosts = requirements.chosen(status)?.into_iter().map(listed).collect();
        Ok(Self {
            requirements: requirements.clone(),
            hosts: requirements.hosts.is_some().then_some(hosts),
        })
    }

    /// A host that has left the roster keeps its entry, so that the refusal names it.
    pub(in crate::jobs) fn among(&self, status: &Status) -> Requirements {
        let roster: Vec<_> = status.members.iter().map(|it| it.address.clone()).collect();
        let host = |it: &Listed| Host {
            name: find_host(&roster, it.member, &it.host)
                .map_or(it.host.clone(), |it| it.to_string()),
            slots: it.slots,
            setup: it.setup.clone(),
            ..Host::default()
        };
        Requirements {
            hosts: self.hosts.as_ref().map(|all| all.iter().map(host).collect()),
            ..self.requirements.clone()
        }
    }
}

impl Requirements {
    /// The members that the job may use, in its order.
    pub(in crate::jobs) fn chosen<'a>(
        &self,
        status: &'a Status,
    ) -> Result<Vec<(&'a MemberStatus, Option<Host>)>> {
        let Some(hosts) = &self.hosts else {
            return Ok(status.members.iter().map(|member| (member, None)).collect());
        };
        let mut chosen: Vec<(&MemberStatus, _)> = Vec::new();
        for host in hosts {
            for member in status.named(host)? {
                if chosen.iter().all(|(earlier, _)| earlier.id != member.id) {
                    chosen.push((member, Some(host.clone())));
                }
            }
        }
        Ok(chosen)
    }
}

/// The value of the first attribute of a kind.
macro_rules! value {
    ($list:expr, $kind:ident) => {
        $list.find(|it| if let Attribute::$kind(value) = it { Some(value) } else { None })
    };
}

impl Spec {
    /// How long it can hold its slots, if there is a limit.
    pub(in crate::jobs) fn longest_run(&self) -> Option<Duration> {
        self.timeout().map(|timeout| timeout + self.kill_after)
    }

    /// As it is before it has any member.
    pub(in crate::jobs) fn summary(&self) -> Summary {
        Summary {
            id: self.id.to_string(),
            name: self.name().into(),
            state: JobState::default().name().into(),
            command: self.attributes.command(Owner::App(0)),
            started: meshd_base::user_text::timestamp(),
            kept: self.kept.paths().map(|path| path.display().to_string()).collect(),
            after: self.after.iter().map(|it| it.id.clone()).collect(),
            ..Summary::default()
        }
    }

    pub(super) fn name(&self) -> &str {
        value!(self.attributes, Name).unwrap_or_default()
    }

    pub(in crate::jobs) fn timeout(&self) -> Option<Duration> {
        value!(self.attributes, Timeout)
    }

    pub(in crate::jobs) fn grace(&self) -> Duration {
        value!(self.attributes, Grace).expect("the command gives one")
    }

    pub(super) fn restarts(&self) -> u32 {
        value!(self.attributes, Restarts).unwrap_or(0)
    }

    /// Who reads standard input.
    pub(super) fn reader(&self) -> Rank {
        let reader =
            self.attributes.entries().find_map(|entry| match (entry.owner, entry.attribute) {
                (Owner::Rank(rank), Attribute::Input) => Some(rank),
                _ => None,
            });
        reader.unwrap_or(Rank::INVALID)
    }
}
