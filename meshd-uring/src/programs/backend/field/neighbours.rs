//! The groups of two in which a share's halos travel. They last as long as one sharing of the field.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, ensure};
use mesh_core::mailbox::{ENTER, Reply};
use mesh_core::{MemberId, MemberSet, Notice};
use meshd_client::control::{Attachment, Extensions, Timing};
use meshd_client::mailbox::Client;

use super::holding::Snapshot;
use super::{FieldPlan, Members};
use crate::programs::backend::control::Control;
use crate::programs::backend::cuda;

/// Both have asked to enter by then, so only a death takes longer than a roll call.
const ENTRY_TIMEOUT: Duration = Duration::from_secs(3);

/// The one above, and the one below.
pub(super) struct Neighbours([Option<Pair>; 2]);

/// The fields are in the order in which they must be dropped.
struct Pair {
    mapped: Option<cuda::MappedMailbox>,
    client: Client,
    members: MemberSet,
}

impl Neighbours {
    /// Asks to enter both groups.
    pub(super) fn join(
        me: MemberId,
        sharing: Snapshot,
        plan: &FieldPlan,
        members: &Members<'_>,
        gpu: Option<&cuda::GpuProgram>,
    ) -> Result<Self> {
        let owners = MemberSet::from_bits(if plan.halo == 0 { 0 } else { sharing.owners });
        let join = |neighbour: MemberId| -> Result<Pair> {
            let pair = MemberSet::EMPTY.with(me).with(neighbour);
            // The end of a group's name is what makes it unique.
            let program = &members.group
                [members.group.ceil_char_boundary(members.group.len().saturating_sub(24))..];
            let client = (members.attach)(Attachment {
                group: format!("{program} halos {pair} {}", sharing.round),
                participants: pair.bits(),
                declared_in_view: None,
                part_capacity: plan.halo * plan.layout.row_bytes(),
                state_len: 0,
                timing: Timing::default(),
                extensions: Extensions::default(),
            })?;
            client.request(ENTER, 0);
            // SAFETY: a pair drops it before the client.
            let mapped = gpu.map(|gpu| unsafe { gpu.map(client.memory()) }).transpose()?;
            Ok(Pair { mapped, client, members: pair })
        };
        let sides = [owners.iter().filter(|&it| it < me).last(), owners.iter().find(|&it| it > me)];
        let [above, below] =
            sides.map(|side| side.filter(|_| owners.contains(me)).map(join).transpose());
        Ok(Self([above?, below?]))
    }

    /// Fails if a neighbour has gone instead.
    pub(super) fn await_entry(&self) -> Result<()> {
        for Pair { client, members, .. } in
            self.0.iter().flatten().filter(|pair| pair.client.requested() == 1)
        {
            let reply = client.await_reply(ENTRY_TIMEOUT)?.then(|| client.latest_reply());
            ensure!(
                matches!(reply.as_ref().and_then(Reply::notice), Some(Notice::Entered(entry)) if entry.participants == *members),
                "members {members} cannot form a group for their halos; see `mesh status`"
            );
        }
        Ok(())
    }

    /// Tells the next loop where their mailboxes are.
    pub(super) fn announce(this: Option<&Self>, control: &Control) {
        let address = |pair: &Pair| {
            pair.mapped
                .as_ref()
                .map_or(pair.client.memory().base().expose_provenance(), |it| it.address())
        };
        for (side, word) in [&control.above, &control.below].into_iter().enumerate() {
            word.store(this.and_then(|this| this.0[side].as_ref()).map_or(0, address), Relaxed);
        }
    }
}
