//! What `mesh status --json` prints.

use anyhow::{Context, Result};
use mesh_core::status::{BACKEND_CUDA, STATE_NAMES, TailRecord, unpad};
use mesh_core::{GroupId, Instant, MemberId, MemberSet};
use serde::{Deserialize, Serialize};

use crate::Roster;
use crate::hosts::{self, DEFAULT_PORT, Host};
use crate::links::{Core, Links};
use crate::port::{Counts, Shape};
use crate::roster::same_machine;
use crate::timeline::percentile_us;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Status {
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
    /// These two come from the status block, and only where they are asked for.
    pub tails: Vec<TailStatus>,
    pub worst_stall_us: f64,
    /// Why links do not form.
    pub problems: Vec<String>,
}

/// A daemon that does not say is from before there was a choice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum IoInUse {
    #[default]
    IoUring,
    Epoll,
}

/// The member's record, and its entry in the roster.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct MemberStatus {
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
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct GroupStatus {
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
pub(crate) struct PortStatus {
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
pub(crate) struct TailStatus {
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
    pub(crate) fn new(now: Instant, links: &Links, roster: &Roster, slots: u32) -> Self {
        let core = &links.core;
        let member = |id| MemberStatus::new(now, core, roster, id);
        Self {
            id: core.config().id.index(),
            pid: std::process::id(),
            view: core.view().map_or(0, |(view, _)| view.number),
            quorum: core.has_quorum(),
            waiting_for: core.waiting_for(now).map(MemberId::index),
            plain_rounds: links.plain_rounds(),
            io: if links.ring.is_epoll() { IoInUse::Epoll } else { IoInUse::IoUring },
            io_uring_refusal: links.ring.refusal().map(String::from),
            slots,
            members: roster.members().iter().map(member).collect(),
            groups: core.groups().map(|id| GroupStatus::new(now, core, id)).collect(),
            ports: Vec::new(),
            tails: Vec::new(),
            worst_stall_us: 0.0,
            problems: links.problems.current(now).map(String::from).collect(),
        }
    }

    /// The members in the view that run programs.
    pub(crate) fn runners(&self) -> MemberSet {
        let runs = |member: &&MemberStatus| {
            matches!(member.state.as_str(), "up" | "suspect") && member.sms > 0
        };
        self.members.iter().filter(runs).filter_map(|member| MemberId::new(member.id)).collect()
    }

    /// Whether a stream can reach it. That takes no view.
    pub(crate) fn is_present(&self, member: &MemberStatus) -> bool {
        member.state != "absent" || member.id == self.id
    }

    /// The members that are present and no witnesses.
    pub(crate) fn present(&self) -> MemberSet {
        let works = |member: &&MemberStatus| self.is_present(member) && member.sms > 0;
        self.members.iter().filter(works).map(MemberStatus::member).collect()
    }

    /// The members that a user means: by their entry in the roster, their id or their hostname.
    pub(crate) fn named(&self, host: &Host) -> Result<Vec<&MemberStatus>> {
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
    pub(crate) fn member(&self) -> MemberId {
        MemberId::new(self.id).expect("a daemon has no other ids")
    }

    /// Without the usual port.
    pub(crate) fn short_address(&self) -> String {
        let bare = self.address.strip_suffix(&format!(":{DEFAULT_PORT}"));
        bare.map_or(&*self.address, |name| name.trim_matches(['[', ']'])).into()
    }

    /// For messages.
    pub(crate) fn label(&self) -> String {
        let (Self { id, host, .. }, address) = (self, self.short_address());
        if host.is_empty() || same_machine(host, &address) {
            format!("{address} (member {id})")
        } else {
            format!("{host} (member {id}, {address})")
        }
    }

    fn new(now: Instant, core: &Core, roster: &Roster, id: MemberId) -> Self {
        let (record, host) = (core.member_record(now, id), roster.host(id));
        let backend = if record.backend & 0xff == BACKEND_CUDA { "cuda" } else { "cpu" };
        Self {
            id: id.index(),
            state: STATE_NAMES[record.state as usize].into(),
            cc: record.cc,
            sms: record.sms,
            sms_total: record.sms_total,
            blocks_per_sm: record.blocks_per_sm,
            rtt_us: record.rtt_us,
            wait_us: record.wait_us,
            rounds: record.rounds,
            round: record.round,
            gpu: unpad(&record.gpu).into(),
            arch: unpad(&record.arch).into(),
            host: unpad(&record.host).into(),
            backend: (core.incarnation(id).0 != 0).then(|| backend.into()),
            address: host.to_string(),
            fast: host.fast.clone(),
        }
    }
}

impl GroupStatus {
    fn new(now: Instant, core: &Core, id: GroupId) -> Self {
        let record = core.group_record(now, id);
        let list = |bits| MemberSet::from_bits(bits).iter().map(MemberId::index).collect();
        Self {
            name: unpad(&record.name).into(),
            epoch: format!("{:016x}", record.epoch),
            round: record.round,
            participants: list(record.participants),
            owing: list(record.owing),
            waited_us: record.waited_ns / 1000,
            period_us: (record.period_ns > 0).then(|| record.period_ns as f64 / 1e3),
        }
    }
}
