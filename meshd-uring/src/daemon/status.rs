//! The daemon's status, as it replies with it.

use mesh_core::status::{BACKEND_CUDA, STATE_NAMES, unpad};
use mesh_core::{GroupId, Instant, MemberId, MemberSet};
use meshd_client::control::{GroupStatus, IoInUse, MemberStatus, Status, TransportInUse};
use meshd_node::Roster;
use meshd_node::links::{Core, Links};

/// Without the ports and the ranks.
pub(super) fn describe(now: Instant, links: &Links, roster: &Roster, slots: u32) -> Status {
    let core = &links.core;
    Status {
        id: core.config().id.index(),
        pid: std::process::id(),
        view: core.view().map_or(0, |(view, _)| view.number),
        quorum: core.has_quorum(),
        waiting_for: core.waiting_for(now).map(MemberId::index),
        plain_rounds: links.plain_rounds(),
        io: if links.ring.is_epoll() { IoInUse::Epoll } else { IoInUse::IoUring },
        io_uring_refusal: links.ring.refusal().map(String::from),
        slots,
        members: roster.members().iter().map(|id| member(now, links, roster, id)).collect(),
        groups: core.groups().map(|id| group(now, core, id)).collect(),
        ports: Vec::new(),
        ranks: None,
        tails: Vec::new(),
        worst_stall_us: 0.0,
        problems: links.problems.current(now).map(String::from).collect(),
    }
}

fn member(now: Instant, links: &Links, roster: &Roster, id: MemberId) -> MemberStatus {
    let (core, cipher) = (&links.core, links.cipher(id));
    let is_shared = links.sharing().contains(id);
    let (record, host) = (core.member_record(now, id), roster.host(id));
    let backend = if record.backend & 0xff == BACKEND_CUDA { "cuda" } else { "cpu" };
    MemberStatus {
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
        capabilities: core.capabilities(id).bits(),
        transport: cipher
            .map(|_| if is_shared { TransportInUse::Shm } else { TransportInUse::Tcp }),
        cipher: cipher.map(String::from),
        is_nonvoter: core.config().nonvoters.contains(id),
    }
}

fn group(now: Instant, core: &Core, id: GroupId) -> GroupStatus {
    let record = core.group_record(now, id);
    let list = |bits| MemberSet::from_bits(bits).iter().map(MemberId::index).collect();
    GroupStatus {
        name: unpad(&record.name).into(),
        epoch: format!("{:016x}", record.epoch),
        round: record.round,
        participants: list(record.participants),
        owing: list(record.owing),
        waited_us: record.waited_ns / 1000,
        period_us: (record.period_ns > 0).then(|| record.period_ns as f64 / 1e3),
    }
}
