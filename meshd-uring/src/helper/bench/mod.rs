//! Timing rounds on this member.

mod workload;

use std::io::Read;
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mesh_core::{GroupSpec, MemberId, MemberSet};
use meshd_base::hosts::{self, Host};
use meshd_client::attached::Participant;
use meshd_client::control::{Daemon, IoInUse, TransportInUse, frame};
use meshd_node::{Config, Io, Node, Roster, Transport, links};
use serde::{Deserialize, Serialize};

use crate::process;
use crate::programs::backend::{self, Backend, Placement};
use crate::programs::table::Table;
use crate::supervise::retry_briefly;
use meshd_client::control::call::Call;
use meshd_client::control::protocol::Lease;
use meshd_client::impl_call;
pub(crate) use workload::Collective;
use workload::Workload;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Mode {
    /// A node of its own on each member
    Embedded,
    /// A process on each member, through its daemon's mailbox
    Attached,
    /// A resident program on one SM or core of each member
    Resident,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Benchmark {
    pub mode: Mode,
    pub op: Collective,
    pub bytes: usize,
    pub rounds: usize,
    pub period: Option<Duration>,
    pub plain_rounds: bool,
    #[serde(default)]
    pub is_tcp_only: bool,
    pub in_place: bool,
    pub group: String,
    pub members: u64,
}

impl_call!(Benchmark as "Bench" => Report);

impl Benchmark {
    fn warm_up(&self) -> usize {
        self.rounds / 10 + 1
    }

    fn spec(&self, members: MemberSet, part_capacity: usize) -> GroupSpec<'_> {
        let mut spec = GroupSpec::new(&self.group, members, part_capacity);
        spec.period = self.period;
        spec
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Report {
    /// Where an embedded node would listen.
    Ready { address: String, fast: Option<String> },
    /// For an embedded node, also what its tails and recorder take of a round.
    Done(Timings, Option<Duration>),
}

/// The fleet that embedded nodes form.
#[derive(Serialize, Deserialize)]
pub(crate) struct Start {
    pub addresses: Vec<(String, Option<String>)>,
    pub key: [u8; 32],
}

impl_call!(Start => Report);

/// From the call that publishes to its return with the result.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Timings {
    pub mean_us: f64,
    pub p50_us: f64,
    pub p99_us: f64,
    pub p999_us: f64,
    pub p9999_us: f64,
    pub max_us: f64,
    /// Shared memory only if that is the way to every other member.
    #[serde(default)]
    pub transport: TransportInUse,
}

impl Timings {
    fn of(mut samples: Vec<Duration>, transport: TransportInUse) -> Self {
        samples.sort_unstable();
        let micros = |span: Duration| span.as_nanos() as f64 / 1000.0;
        let at =
            |per_myriad: usize| micros(samples[(samples.len() * per_myriad).div_ceil(10_000) - 1]);
        let mean_us = micros(samples.iter().sum()) / samples.len() as f64;
        Self {
            mean_us,
            p50_us: at(5000),
            p99_us: at(9900),
            p999_us: at(9990),
            p9999_us: at(9999),
            max_us: at(10_000),
            transport,
        }
    }
}

pub(super) fn run(daemon: &Daemon, stream: &UnixStream, benchmark: &Benchmark) -> Result<()> {
    backend::prepare_for_cuda()?;
    let status = daemon.status()?;
    let (members, own) = (MemberSet::from_bits(benchmark.members), &status.members[status.id]);
    let rank = members.iter().take_while(|member| member.index() < status.id).count();
    let host = Host { fast: own.fast.clone(), ..single_host(&own.address)? };
    // Bound and not listening, it keeps the port for the node.
    let reserved = links::bind(&host, 0)?;
    let port = Some(SocketAddr::try_from(rustix::net::getsockname(&reserved)?)?.port());
    let fast = host.fast.as_deref().map(single_host).transpose()?;
    let [address, fast] =
        [Some(host), fast].map(|host| host.map(|host| Host { port, ..host }.to_string()));

    let (mut placement, _lease) = retry_briefly(|| Ok(daemon.hold(&Lease { sms: None })?))?;
    Benchmark::reply(stream, &Report::Ready { address: address.unwrap_or_default(), fast })?;
    let start = await_start(stream)?;
    // Members that share a machine and its cores then take different ones.
    placement.sms = vec![placement.sms[rank % placement.sms.len()]];
    if placement.backend == Backend::Cpu {
        process::pin(&placement.sms)?;
    }
    let is_shared = |id: usize| status.members[id].transport == Some(TransportInUse::Shm);
    let transport =
        transport(members, |member| member.index() == status.id || is_shared(member.index()));
    let (timings, recording) = match benchmark.mode {
        Mode::Embedded => {
            let dir = daemon.dir.join("bench");
            let timed = embedded(benchmark, start, rank, &dir, status.io);
            let _ = std::fs::remove_dir(dir);
            timed.map(|(timings, recording)| (timings, Some(recording)))?
        }
        Mode::Resident => (Timings::of(resident(daemon, benchmark, &placement)?, transport), None),
        Mode::Attached => (Timings::of(attached(daemon, benchmark)?, transport), None),
    };
    Ok(Start::reply(stream, &Report::Done(timings, recording))?)
}

fn transport(members: MemberSet, is_near: impl Fn(MemberId) -> bool) -> TransportInUse {
    if members.iter().all(is_near) { TransportInUse::Shm } else { TransportInUse::Tcp }
}

/// After it, the end of the stream ends the process.
fn await_start(stream: &UnixStream) -> Result<Start> {
    let (start, mut stream) = (frame::read(stream)?, stream.try_clone()?);
    meshd_base::threads::spawn(move || {
        let _ = stream.read(&mut [0]);
        process::vanish();
    })?;
    Ok(start)
}

fn single_host(address: &str) -> Result<Host> {
    hosts::parse_list(address)?.pop().context("no host")
}

/// Calls `round` for each round. It returns how long the round took.
fn sample(
    benchmark: &Benchmark,
    workload: &mut Workload,
    mut round: impl FnMut(&Workload) -> Result<Duration>,
) -> Result<Vec<Duration>> {
    let warm_up = benchmark.warm_up();
    // Filled now, so that no round pays for a page of it.
    let mut samples = vec![Duration::MAX; warm_up + benchmark.rounds];
    for (index, sample) in samples.iter_mut().enumerate() {
        workload.prepare(index);
        *sample = round(workload)?;
    }
    samples.drain(..warm_up);
    Ok(samples)
}

fn embedded(
    benchmark: &Benchmark,
    start: Start,
    rank: usize,
    dir: &Path,
    io: IoInUse,
) -> Result<(Timings, Duration)> {
    let host = |(address, fast): (String, _)| Ok(Host { fast, ..single_host(&address)? });
    let roster = Roster::new(start.addresses.into_iter().map(host).collect::<Result<_>>()?)?;
    let everyone = roster.members();
    let mut config = Config::new(roster, rank, start.key.into());
    // A member that is timed keeps its status block like any other.
    (config.plain_rounds, config.dir) = (benchmark.plain_rounds, Some(dir.into()));
    config.io = match io {
        IoInUse::IoUring => Io::Uring,
        IoInUse::Epoll => Io::Epoll,
    };
    config.transport = if benchmark.is_tcp_only { Transport::Tcp } else { Transport::Auto };
    let me = MemberId::new(rank).context("no such rank")?;
    let mut workload = Workload::new(benchmark.op, me, everyone, benchmark.bytes);

    let mut node = Node::start(&config)?;
    let mut group = node.join(&benchmark.spec(everyone, benchmark.bytes))?;
    node.set_timeout(Some(Duration::from_secs(10)));
    node.enter(&mut group).context(
        "the nodes did not link; let the members reach each other's high ports, or use --mode attached",
    )?;
    node.set_timeout(Some(Duration::from_secs(60)));
    let (operation, mut places_filled) = (benchmark.op.operation(), 0);
    let samples = sample(benchmark, &mut workload, |workload| {
        node.await_start(&group)?;
        let began = Instant::now();
        let outcome = if benchmark.in_place {
            let changed = if places_filled < 2 { &workload.part } else { workload.stamp() };
            places_filled += 1;
            let write = |place: &mut [u8]| place[..changed.len()].copy_from_slice(changed);
            node.round_in_place(&mut group, operation, benchmark.bytes, write)?
        } else {
            node.round(&mut group, operation, &workload.part)?
        };
        let took = began.elapsed();
        workload.check(outcome.participants, outcome.bytes).map(|()| took)
    })?;
    let recording = node.time_recording(&group);
    let transport = transport(everyone.without(me), |peer| node.sharing().contains(peer));
    node.close(&mut group)?;
    Ok((Timings::of(samples, transport), recording))
}

fn attached(daemon: &Daemon, benchmark: &Benchmark) -> Result<Vec<Duration>> {
    let members = MemberSet::from_bits(benchmark.members);
    let mut participant =
        Participant::join(&daemon.dir, &benchmark.spec(members, benchmark.bytes))?;
    let mut workload = Workload::new(benchmark.op, participant.id(), members, benchmark.bytes);
    participant.enter()?;
    let (operation, mut result) = (benchmark.op.operation(), vec![0; workload.result_len()]);
    let mut is_place_filled = false;
    let samples = sample(benchmark, &mut workload, |workload| {
        participant.await_start()?;
        let began = Instant::now();
        if benchmark.in_place {
            let changed = if is_place_filled { workload.stamp() } else { &workload.part };
            is_place_filled = true;
            let write = |place: &mut [u8]| place[..changed.len()].copy_from_slice(changed);
            participant.start_in_place(operation, benchmark.bytes, write)?;
        } else {
            participant.start(operation, &workload.part)?;
        }
        let outcome = participant.wait().context("a round failed; run the benchmark again")?;
        let bytes = if benchmark.in_place {
            outcome.bytes
        } else {
            // MPI, which this is timed beside, also delivers into the caller's memory.
            outcome.bytes.clone_into(&mut result);
            &result
        };
        let took = began.elapsed();
        workload.check(outcome.participants, bytes).map(|()| took)
    })?;
    participant.close()?;
    Ok(samples)
}

fn resident(
    daemon: &Daemon,
    benchmark: &Benchmark,
    placement: &Placement,
) -> Result<Vec<Duration>> {
    let settings = [
        ("reduces", u8::from(benchmark.op == Collective::Allreduce).to_string()),
        ("floats", (benchmark.bytes / size_of::<f32>()).to_string()),
        ("members", benchmark.members.count_ones().to_string()),
        ("rounds", (benchmark.warm_up() + benchmark.rounds).to_string()),
    ];
    let input = Table { rows: 1, columns: 1, values: vec![0.0] };
    let plan = backend::plan_stopwatch(&input, &settings.map(|(key, value)| (key.into(), value)))?;
    let spec = benchmark.spec(MemberSet::from_bits(benchmark.members), plan.part_capacity);
    let attach = || daemon.attach((&spec.with_state(plan.state_len)).into());
    let laps = backend::run(placement, &plan, &input, attach, drop)?.output.values;
    let laps = laps.iter().map(|nanoseconds| Duration::try_from_secs_f64(nanoseconds / 1e9));
    let mut samples = laps
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .context("a round's result was wrong, as when a member leaves; run the benchmark again")?;
    samples.drain(..benchmark.warm_up());
    Ok(samples)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let transport = TransportInUse::Tcp;
        let timings = Timings::of((1..=200).rev().map(Duration::from_micros).collect(), transport);
        let expected = Timings {
            mean_us: 100.5,
            p50_us: 100.0,
            p99_us: 198.0,
            p999_us: 200.0,
            p9999_us: 200.0,
            max_us: 200.0,
            transport,
        };
        assert_eq!(timings, expected);
    }
}
