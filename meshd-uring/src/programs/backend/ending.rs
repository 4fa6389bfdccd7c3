//! Why a loop could not go on, in words.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Error, anyhow};
use mesh_core::mailbox::{Reply, ReplyKind};
use mesh_core::{MemberId, MemberSet, Operation};
use meshd_client::mailbox::{Client, offset};

use super::control::Control;
use super::records::Ending;
use super::{DaemonStopped, Plan};
use crate::supervise::CALL_TIMEOUT;

/// The members' states differ, so the program fails on all of them.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Diverged(pub String);

pub(super) fn explain(
    plan: &Plan,
    ending: Option<Ending>,
    control: &Control,
    client: &Client,
) -> Error {
    let name = &plan.program.name;
    match ending {
        Some(Ending::Parked) => DaemonStopped { program: name.clone() }.into(),
        Some(Ending::Failed) => {
            anyhow!("{name} cannot go on: {}", explain_reply(&client.latest_reply()))
        }
        Some(Ending::Overran) => anyhow!(
            "{name} met a longer part or result than its mesh_plan allows for: raise part_bytes or result_bytes"
        ),
        Some(Ending::Unseated) => anyhow!(
            "{name} could not get its blocks onto the chosen SMs: stop what else holds the GPU"
        ),
        Some(Ending::Diverged) => explain_divergence(control, client).into(),
        _ => anyhow!("{name} left its loop without saying why"),
    }
}

/// If we left at once, a slow member could complete our last round without us. It would then miss the
/// cause and give its output, or lack our digest. Once one more round has ended, all have completed this one.
pub(super) fn let_all_see_cause(ending: Option<Ending>, control: &Control, client: &Client) {
    let reply = client.latest_reply();
    let is_common = match ending {
        Some(Ending::Diverged) => true,
        Some(Ending::Failed) => {
            [ReplyKind::Mismatch, ReplyKind::TooLarge].iter().any(|&kind| reply.kind == kind as u32)
        }
        // If the loop has taken the reply, it is our own part that is too long, and the others go on.
        Some(Ending::Overran) => control.taken.load(Relaxed) != u64::from(reply.sequence) + 1,
        _ => false,
    };
    if is_common {
        client.request(Operation::Barrier.code(), 0);
        let _ = client.await_reply(CALL_TIMEOUT);
    }
}

fn explain_divergence(control: &Control, client: &Client) -> Diverged {
    let (reply, result) = (client.latest_reply(), offset(client.header().result_offset));
    let members = MemberSet::from_bits(reply.participants).iter().take(offset(reply.len) / 8);
    let digests =
        members.enumerate().map(|(at, member)| (member, client.memory().load(result + 8 * at)));
    let (steps, states) = (control.pulse(None).steps, describe_states(digests));
    let states = states.map(|states| format!(" ({states})")).unwrap_or_default();
    const REMEDY: &str = "make the state, with any padding, from nothing that is a member's own";
    Diverged(match steps.checked_sub(1) {
        _ if control.checks.load(Relaxed) == 0 => format!(
            "its state differs between members after {steps} steps{states}; --check finds the first step that differs"
        ),
        Some(step) => format!(
            "its state first differs between members at step {step}, after mesh_apply{states}; {REMEDY}"
        ),
        None => format!(
            "its state differs between members before step 0, after mesh_init{states}; {REMEDY}"
        ),
    })
}

/// Says who has the same state, unless all have.
pub(crate) fn describe_states(
    digests: impl IntoIterator<Item = (MemberId, u64)>,
) -> Option<String> {
    let mut states: Vec<(u64, MemberSet)> = Vec::new();
    for (member, digest) in digests {
        match states.iter_mut().find(|(known, _)| *known == digest) {
            Some((_, members)) => members.insert(member),
            None => states.push((digest, MemberSet::EMPTY.with(member))),
        }
    }
    let all: MemberSet = states.iter().flat_map(|(_, members)| members.iter()).collect();
    let holders = |(_, members): &(_, MemberSet)| {
        format!("member{} {members}", if members.len() > 1 { "s" } else { "" })
    };
    match states.len() {
        0 | 1 => None,
        count if count > 2 && count == all.len() => {
            Some(format!("members {all} each have their own"))
        }
        _ => Some(format!(
            "one on {}",
            states.iter().map(holders).collect::<Vec<_>>().join(", another on ")
        )),
    }
}

fn explain_reply(reply: &Reply) -> String {
    let culprits = MemberSet::from_bits(reply.culprits);
    match ReplyKind::ALL.get(reply.kind as usize) {
        Some(ReplyKind::Mismatch) => format!(
            "members {culprits} publish another length or operation, or run another program: \
             an all-reduce needs one length from all, and --check finds where states come apart"
        ),
        Some(ReplyKind::Refused) => format!(
            "members {culprits} have planned other sizes: make mesh_plan depend on the input and \
             the settings alone"
        ),
        Some(ReplyKind::RootLost) => "the root of its broadcast has left".into(),
        Some(ReplyKind::TooLarge) => "a round's result is over the limit: use less data".into(),
        Some(ReplyKind::Invalid) => {
            "its operation is not valid, or its part is no whole number of elements: check mesh_contribute".into()
        }
        _ => format!("the daemon answered with code {}: run one version of mesh", reply.kind),
    }
}
