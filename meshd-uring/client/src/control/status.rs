//! What `mesh status --json` prints.

use anyhow::{Context, Result};
use mesh_core::status::{TailRecord, WAIT_BUCKETS, unpad};
use mesh_core::{Capabilities, MemberId, MemberSet};
use meshd_base::hosts::{self, DEFAULT_PORT, Host, same_machine};
use serde::{Deserialize, Serialize};

use crate::port::{Counts, Shape};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub id: usize,
    pub pid: u32,
    /// 0 without one.
    pub view: u64,
    pub quorum: bool,
    pub waiting_for: Option<usize>,
    pub plain_rounds: bool,
    #[serde(default)]
    pub io: IoInUse,
    /// Why that is epoll although io_uring was wanted, with the remedy.
    #[serde(default)]
    pub io_uring_refusal: Option<String>,
    pub slots: u32,
    pub members: Vec<MemberStatus>,
    pub groups: Vec<GroupStatus>,
    pub ports: Vec<PortStatus>,
    /// `None` from a daemon that has no groups of ranks yet.
    #[serde(default)]
    pub ranks: Option<Vec<RankGroupStatus>>,
    /// These two come from the status block, and only where they are asked for.
    pub tails: Vec<TailStatus>,
    pub worst_stall_us: f64,
    /// Why links do not form.
    pub problems: Vec<String>,
}

/// A daemon that does not say is from before there was a choice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum IoInUse {
    #[default]
    IoUring,
    Epoll,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TransportInUse {
    #[default]
    Tcp,
    Shm,
}

/// The member's record, and its entry in the roster.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MemberStatus {
    pub id: usize,
    pub state: String,
    pub cc: u32,
    pub sms: u32,
    pub sms_total: u32,
    pub blocks_per_sm: u32,
    pub rtt_us: f32,
    pub wait_us: f32,
    pub rounds: u32,
    pub round: u64,
    pub gpu: String,
    pub arch: String,
    pub host: String,
    /// `None` until the member has been met.
    pub backend: Option<String>,
    pub address: String,
    pub fast: Option<String>,
    /// As bits.
    #[serde(default)]
    pub capabilities: u64,
    /// These two are of our round link to it, if there is one.
    #[serde(default)]
    pub transport: Option<TransportInUse>,
    #[serde(default)]
    pub cipher: Option<String>,
    #[serde(default)]
    pub is_nonvoter: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupStatus {
    pub name: String,
    /// In hex, which a reader that holds numbers as doubles cannot round.
    pub epoch: String,
    pub round: u64,
    pub participants: Vec<usize>,
    /// Who owes the next round.
    pub owing: Vec<usize>,
    pub waited_us: u64,
    pub period_us: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankGroupStatus {
    pub group: String,
    pub size: usize,
    /// How many are in it now.
    pub present: usize,
    /// The first few of each.
    pub lost: Vec<RankStatus>,
    pub late: Vec<RankStatus>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankStatus {
    pub rank: u32,
    /// `None` if it has not joined.
    pub member: Option<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PortStatus {
    pub name: String,
    /// As its maker sees it.
    pub direction: String,
    /// Whether a process has the other end.
    pub connected: bool,
    #[serde(flatten)]
    pub shape: Shape,
    #[serde(flatten)]
    pub counts: Counts,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TailStatus {
    pub group: String,
    pub member: u32,
    pub ended: bool,
    pub rounds: u64,
    pub missed: u64,
    /// Bounds, from the histogram.
    pub p50_us: f64,
    pub p99_us: f64,
    pub p9999_us: f64,
    pub worst_us: f64,
    pub worst_round: u64,
    pub worst_computing_us: f64,
    /// Means.
    pub computing_us: f64,
    pub transit_us: f64,
    pub histogram: Vec<u64>,
}

impl From<&TailRecord> for TailStatus {
    fn from(tail: &TailRecord) -> Self {
        let micros = |nanoseconds: u64| nanoseconds as f64 / 1e3;
        Self {
            group: unpad(&tail.group).into(),
            member: tail.member,
            ended: tail.ended != 0,
            rounds: tail.rounds,
            missed: tail.missed,
            p50_us: percentile_us(tail, 5000),
            p99_us: percentile_us(tail, 9900),
            p9999_us: percentile_us(tail, 9999),
            worst_us: micros(tail.worst_ns),
            worst_round: tail.worst_round,
            worst_computing_us: micros(tail.worst_computing_ns),
            computing_us: micros(tail.computing_ns / tail.rounds.max(1)),
            transit_us: micros(tail.transit_ns / tail.rounds.max(1)),
            histogram: tail.histogram.into(),
        }
    }
}

impl Status {
    /// The members in the view that run programs.
    pub fn runners(&self) -> MemberSet {
        let runs = |member: &&MemberStatus| {
            matches!(member.state.as_str(), "up" | "suspect") && member.sms > 0
        };
        self.members.iter().filter(runs).filter_map(|member| MemberId::new(member.id)).collect()
    }

    /// Whether a stream can reach it. That takes no view.
    pub fn is_present(&self, member: &MemberStatus) -> bool {
        member.state != "absent" || member.id == self.id
    }

    /// The members that are present and no witnesses.
    pub fn present(&self) -> MemberSet {
        let works = |member: &&MemberStatus| self.is_present(member) && member.sms > 0;
        self.members.iter().filter(works).map(MemberStatus::member).collect()
    }

    /// The members that a user means: by their entry in the roster, their id or their hostname.
    pub fn named(&self, host: &Host) -> Result<Vec<&MemberStatus>> {
        let is_at = |address: &str| {
            hosts::parse_list(address).unwrap_or_default().iter().any(|it| {
                same_machine(&it.name, &host.name) && host.port.is_none_or(|_| it.port == host.port)
            })
        };
        let is_bare = host.port.is_none();
        let ways: [&dyn Fn(&MemberStatus) -> bool; 4] = [
            &|it| is_bare && host.name == it.id.to_string(),
            &|it| is_at(&it.address) || it.fast.as_deref().is_some_and(is_at),
            &|it| is_bare && same_machine(&it.host, &host.name),
            &|it| is_bare && host.name == "localhost" && it.id == self.id,
        ];
        let found = ways.map(|way| self.members.iter().filter(|it| way(it)).collect::<Vec<_>>());
        found.into_iter().find(|members| !members.is_empty()).with_context(|| {
            format!(
                "{host} is no member of the fleet; give a host, address or id from `mesh status`"
            )
        })
    }
}

impl MemberStatus {
    pub fn member(&self) -> MemberId {
        MemberId::new(self.id).expect("a daemon has no other ids")
    }

    pub fn has(&self, wanted: Capabilities) -> bool {
        Capabilities::from_bits(self.capabilities).covers(wanted)
    }

    /// Without the usual port.
    pub fn short_address(&self) -> String {
        let bare = self.address.strip_suffix(&format!(":{DEFAULT_PORT}"));
        bare.map_or(&*self.address, |name| name.trim_matches(['[', ']'])).into()
    }

    /// For messages.
    pub fn label(&self) -> String {
        let (Self { id, host, .. }, address) = (self, self.short_address());
        if host.is_empty() || same_machine(host, &address) {
            format!("{address} (member {id})")
        } else {
            format!("{host} (member {id}, {address})")
        }
    }
}

/// A bound on the waits of so many in 10,000: the end of a bucket, or else the worst.
fn percentile_us(tail: &TailRecord, per_myriad: u64) -> f64 {
    let (rank, mut seen) = (tail.rounds.saturating_mul(per_myriad).div_ceil(10_000), 0);
    let bounded = &tail.histogram[..WAIT_BUCKETS - 1];
    let bucket = bounded.iter().position(|count| {
        seen += count;
        seen >= rank
    });
    bucket.map_or(f64::MAX, |bucket| f64::from(1 << bucket)).min(tail.worst_ns as f64 / 1e3)
}

#[test]
fn a_percentile_is_the_end_of_its_bucket_and_no_more_than_the_worst() {
    use zerocopy::FromZeros;

    let mut tail = TailRecord { rounds: 1000, worst_ns: 5_000_000, ..TailRecord::new_zeroed() };
    for (bucket, count) in [(0, 500), (1, 490), (6, 9), (13, 1)] {
        tail.histogram[bucket] = count;
    }
    let bounds = [5000, 5001, 9990, 9999].map(|share| percentile_us(&tail, share));
    assert_eq!(bounds, [1.0, 2.0, 64.0, 5000.0]);
}
