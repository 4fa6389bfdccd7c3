//! The core's notices, as a mailbox's replies.

use mesh_core::mailbox::{Reply, ReplyKind};
use mesh_core::{MemberSet, Notice, Operation, RoundError};

/// `len` is that of the result, if there is one.
pub(super) fn describe(notice: Notice, len: usize) -> Reply {
    let naming = |culprits: MemberSet, kind| Reply { culprits: culprits.bits(), ..reply(kind) };
    match notice {
        Notice::Entered(entry) => {
            let kind = if entry.handed_over { ReplyKind::HandedOver } else { ReplyKind::Entered };
            let (round, epoch) = (entry.round.0, entry.epoch.0);
            Reply { round, epoch, participants: entry.participants.bits(), ..reply(kind) }
        }
        Notice::Completed(completion) => {
            let operation = completion.operation.map_or(0, Operation::code);
            let outcome = match completion.error {
                None => Reply { len: len as u64, operation, ..reply(ReplyKind::Result) },
                Some(RoundError::Mismatch(culprits)) => naming(culprits, ReplyKind::Mismatch),
                Some(RoundError::RootLost) => reply(ReplyKind::RootLost),
                Some(RoundError::Empty) => reply(ReplyKind::Empty),
                Some(_) => reply(ReplyKind::TooLarge),
            };
            let (round, epoch) = (completion.round.0, completion.epoch.0);
            Reply { round, epoch, participants: completion.participants.bits(), ..outcome }
        }
        Notice::Refused(culprits) => naming(culprits, ReplyKind::Refused),
        _ => reply(ReplyKind::Evicted),
    }
}

pub(super) fn reply(kind: ReplyKind) -> Reply {
    Reply { kind: kind as u32, ..Reply::default() }
}
