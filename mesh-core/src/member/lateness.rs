//! Rounds in time: when one starts, when its parts came, and what to do for a late participant.

use super::Core;
use crate::{Arrival, GroupId, Instant, PublishError};

impl<M: AsRef<[u8]> + AsMut<[u8]>, const MEMBERS: usize, const GROUPS: usize>
    Core<M, MEMBERS, GROUPS>
{
    /// When the round after the latest notice starts. Without a [period](crate::GroupSpec::period)
    /// that is at once. With one, the host does not publish before it.
    pub fn round_start(&self, group: GroupId) -> Instant {
        self.groups.get(group).start
    }

    /// Makes a group that has fallen behind its period give the missed starts up, where it would run
    /// those rounds back to back. It counts while this member keeps the group's time, so all ask for it.
    pub fn skip_overruns(&mut self, group: GroupId) {
        self.groups.get_mut(group).schedule.skips_overruns = true;
    }

    /// After [`Notice::Completed`](crate::Notice::Completed): when that round started here, and
    /// its parts. Some are missing if the result was handed over.
    pub fn arrivals(&self, group: GroupId) -> (Instant, impl Iterator<Item = Arrival> + Clone) {
        self.groups.get(group).arrivals()
    }

    /// Since when the others have waited for our part. A deadline counts from this.
    pub fn owed_since(&self, group: GroupId) -> Option<Instant> {
        self.groups.get(group).owed_since()
    }

    /// Publishes nothing in place of our part. The round completes without it, here too.
    pub fn skip(&mut self, now: Instant, group: GroupId) -> Result<(), PublishError> {
        self.groups.publish(now, group, None, 0, |_, _| ()).map(drop)
    }

    /// Takes our participant out of its group until [`readmit`](Self::readmit). If it was in, its
    /// next notice is an eviction.
    pub fn withdraw(&mut self, group: GroupId) {
        if self.groups.set_away(group, true) {
            self.groups.evict(group);
            self.groups.call_roll(&self.membership);
        }
    }

    /// Lets a participant that was withdrawn enter again.
    pub fn readmit(&mut self, group: GroupId) {
        if self.groups.set_away(group, false) {
            self.groups.call_roll(&self.membership);
        }
    }
}
