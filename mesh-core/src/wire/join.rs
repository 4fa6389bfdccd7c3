//! JOIN, the first frame each way on a link.

use core::time::Duration;

use super::codec::{Codec, Reader};
use super::{Head, JOIN, Malformed, Transmit, VERSION, split};
use crate::limits::MAX_MEMBERS;
use crate::{Capabilities, Config, Incarnation, MemberId, MemberSet, Profile, Quorum};

/// A member's introduction of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Join {
    /// How the sender is set up.
    pub config: Config,
    /// The version of the wire format that it speaks.
    pub version: u32,
    /// Which start of the sender this is.
    pub incarnation: Incarnation,
    /// Whom it takes the receiver for.
    pub to: Option<MemberId>,
    /// Set in an answer, if the sender will not have the link.
    pub refusal: Option<Refusal>,
}

/// Why two members that share a key do not link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// They speak different versions of the wire format.
    #[error("the wire versions differ; run one release of mesh on both")]
    Version = 1,
    /// Their rosters differ in length.
    #[error("the roster sizes differ; give every member the same list of hosts")]
    RosterSize = 2,
    /// They count a quorum differently.
    #[error("the voters or quorum rules differ; give every member the same roles and --quorum")]
    Rules = 3,
    /// Another running member has the caller's id.
    #[error("two daemons claim one id; stop one, or give it another --id")]
    IdTaken = 4,
    /// The address belongs to another member than the caller's roster says.
    #[error("another member answers at that address; list the hosts in one order everywhere")]
    WrongMember = 5,
}

impl Refusal {
    fn from_code(code: u8) -> Option<Self> {
        let known = [Self::RosterSize, Self::Rules, Self::IdTaken, Self::WrongMember];
        let named = known.into_iter().find(|&refusal| refusal as u8 == code);
        (code != 0).then_some(named.unwrap_or(Self::Version))
    }
}

impl Join {
    pub(crate) fn new(config: Config, incarnation: Incarnation, to: MemberId) -> Self {
        Self { config, version: VERSION, incarnation, to: Some(to), refusal: None }
    }

    /// Reads the first frame of a link.
    pub fn parse(frame: &[u8]) -> Result<Self, Malformed> {
        match split(frame)? {
            (JOIN, head, _) => Reader::new(head, MemberSet::first(MAX_MEMBERS)).take(),
            _ => None,
        }
        .ok_or(Malformed)
    }

    /// The frame to send.
    pub fn frame(&self) -> Transmit<'static> {
        Transmit::new(JOIN, self, &[])
    }
}

impl Codec for Join {
    fn put(&self, head: &mut Head) {
        let Config { id, roster_size, nonvoters, quorum, dead_time, profile, .. } = self.config;
        let Profile { cc, sms, sms_total, blocks_per_sm, backend, gpu, arch, host } = profile;
        id.put(head);
        self.version.put(head);
        roster_size.put(head);
        for word in [cc, sms, sms_total, blocks_per_sm, backend] {
            word.put(head);
        }
        gpu.put(head);
        arch.put(head);
        host.put(head);
        nonvoters.put(head);
        (quorum == Quorum::Any).put(head);
        dead_time.put(head);
        self.incarnation.put(head);
        self.to.put(head);
        self.refusal.map_or(0, |refusal| refusal as u8).put(head);
        self.config.max_frame.put(head);
        self.config.rounds_only.put(head);
        self.config.capabilities.bits().put(head);
    }

    fn take(reader: &mut Reader<'_>) -> Option<Self> {
        let (id, version, roster_size) = (reader.take()?, reader.take()?, reader.take()?);
        let profile = Profile {
            cc: reader.take()?,
            sms: reader.take()?,
            sms_total: reader.take()?,
            blocks_per_sm: reader.take()?,
            backend: reader.take()?,
            gpu: reader.take()?,
            arch: reader.take()?,
            host: reader.take()?,
        };
        let mut config = Config { profile, ..Config::new(id, roster_size) };
        config.nonvoters = reader.take()?;
        config.quorum = if reader.take()? { Quorum::Any } else { Quorum::Majority };
        let dead_time: Duration = reader.take()?;
        if !dead_time.is_zero() {
            config.dead_time = dead_time;
        }
        let (incarnation, to) = (reader.take()?, reader.take()?);
        let refusal = Refusal::from_code(reader.take()?);
        let max_frame = reader.take()?;
        if max_frame != 0 {
            config.max_frame = max_frame;
        }
        config.rounds_only = reader.take()?;
        config.capabilities = Capabilities::from_bits(reader.take()?);
        Some(Self { config, version, incarnation, to, refusal })
    }
}
