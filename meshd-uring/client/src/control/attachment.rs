//! A [`GroupSpec`] as it travels between our processes.

use std::time::Duration;

use mesh_core::{GroupSpec, MemberSet, OnLate};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attachment {
    pub group: String,
    pub participants: u64,
    pub declared_in_view: Option<u64>,
    pub part_capacity: usize,
    pub state_len: usize,
    pub timing: Timing,
    #[serde(default, skip_serializing_if = "Extensions::is_none")]
    pub extensions: Extensions,
}

/// What a participant can do with its mailbox beyond the first release. The mailbox says which of those
/// its daemon has agreed to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Extensions {
    /// Keep its state elsewhere until it is asked for it.
    pub keeps_state: bool,
    /// Make a request before its part is whole.
    pub writes_in_steps: bool,
    /// Read results where the daemon makes them.
    pub borrows: bool,
}

impl Extensions {
    fn is_none(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Timing {
    pub period: Option<Duration>,
    pub deadline: Option<Duration>,
    /// Rather than skip.
    pub drops: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub skips_overruns: bool,
}

impl From<&GroupSpec<'_>> for Attachment {
    fn from(spec: &GroupSpec<'_>) -> Self {
        let (deadline, on_late) = spec.deadline.unzip();
        Self {
            group: spec.name.into(),
            participants: spec.participants.bits(),
            declared_in_view: spec.declared_in_view,
            part_capacity: spec.part_capacity,
            state_len: spec.state_len,
            timing: Timing {
                period: spec.period,
                deadline,
                drops: on_late == Some(OnLate::Drop),
                skips_overruns: false,
            },
            extensions: Extensions::default(),
        }
    }
}

impl Attachment {
    pub fn spec(&self) -> GroupSpec<'_> {
        let (participants, timing) = (MemberSet::from_bits(self.participants), self.timing);
        let on_late = if timing.drops { OnLate::Drop } else { OnLate::Skip };
        let mut spec = GroupSpec::new(&self.group, participants, self.part_capacity);
        (spec.declared_in_view, spec.period) = (self.declared_in_view, timing.period);
        spec.deadline = timing.deadline.map(|deadline| (deadline, on_late));
        spec.with_state(self.state_len)
    }
}
