//! What a user asks for.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use mesh_core::job::{Attribute, JobId, MapBy, Owner, Rank};
use meshd_base::hosts::Host;
use meshd_client::control::{MemberStatus, Status};

use super::Caller;
use crate::exec::AttributeList;
use crate::files::kept::Kept;
use crate::files::listing::Selection;

pub(crate) struct Spec {
    pub id: JobId,
    pub attributes: AttributeList,
    pub requirements: Requirements,
    pub caller: Option<Caller>,
    pub sync: Option<Selection>,
    pub kept: Kept,
    /// Where those are copied at the end, unless the job is detached.
    pub home: Option<PathBuf>,
    /// It is printed once the job has its members, so that a refusal stays one line.
    pub warning: Option<String>,
    pub kill_after: Duration,
    pub init_timeout: Duration,
    pub restart_ranks: u32,
}

/// Where its ranks may go.
#[derive(Clone, Debug, Default)]
pub(crate) struct Requirements {
    /// Of each program. Without them, the one program has a rank for each slot.
    pub sizes: Option<Vec<u32>>,
    pub hosts: Option<Vec<Host>>,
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

impl Requirements {
    /// The members that the job may use, in its order.
    pub(super) fn chosen<'a>(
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
    pub(super) fn name(&self) -> &str {
        value!(self.attributes, Name).unwrap_or_default()
    }

    pub(super) fn timeout(&self) -> Option<Duration> {
        value!(self.attributes, Timeout)
    }

    pub(super) fn grace(&self) -> Duration {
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
