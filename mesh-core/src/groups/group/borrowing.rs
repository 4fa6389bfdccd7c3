//! Our part in the round in flight, while it is read where the host has it.

use super::Group;
use crate::wire::Part;
use crate::{IS_HOSTED, Instant, Operation, PublishError};

impl<M: AsRef<[u8]> + AsMut<[u8]>, const MEMBERS: usize> Group<M, MEMBERS> {
    /// Whether each peer would get only its shard of such a part.
    pub(crate) fn scatters(&self, operation: Operation, len: usize) -> bool {
        self.layout.scatters(&Part::whole(self.ticket, self.round(), Some(operation), len))
    }

    /// As [`publish`](Self::publish), for a part that is read where it is.
    pub(crate) fn publish_borrowed(
        &mut self,
        now: Instant,
        operation: Operation,
        part: M,
    ) -> Result<bool, PublishError> {
        let len = part.as_ref().len();
        assert!(IS_HOSTED && self.scatters(operation, len), "peers could get different bytes");
        let is_whole = self.publish(now, Some(operation), len, |_, _| ())?;
        self.borrowed = Some(part);
        Ok(is_whole)
    }

    /// Copies a borrowed part to its own place.
    pub(crate) fn stop_borrowing(&mut self) {
        if let Some(part) = self.borrowed.take() {
            let (place, part) = (self.layout.part(self.me, self.round()), part.as_ref());
            self.memory.as_mut()[place..][..part.len()].copy_from_slice(part);
        }
    }
}
