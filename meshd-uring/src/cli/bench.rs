//! `mesh bench rounds`.

use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use mesh_core::limits::MAX_RESULT;
use mesh_core::{Capabilities, MemberId, MemberSet};
use meshd_client::control::call::{Call, CallError, Cause};
use meshd_client::control::{Daemons, TransportInUse};
use meshd_node::Key;

use super::daemon::TransportChoice;
use super::fleet::Target;
use super::settings::Settings;
use super::{group_name, period, wrong_call};
use crate::helper::bench::{Benchmark, Collective, Mode, Report, Start, Timings};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// What each round does
    #[arg(long, default_value = "allgather")]
    op: Collective,
    /// Each member's part, such as 64 or 8KiB
    #[arg(long, default_value = "64", value_name = "SIZE")]
    bytes: ByteSize,
    /// Rounds to time, after a tenth as many to warm up [default: 20000, or fewer if large or paced]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    rounds: Option<u32>,
    /// How to take part
    #[arg(long, default_value = "embedded")]
    mode: Mode,
    /// Start a round this often, rather than right after the last
    #[arg(long, value_name = "TIME", value_parser = period)]
    period: Option<Duration>,
    /// Send the parts unprotected
    #[arg(long)]
    plain_rounds: bool,
    /// How the rounds may travel
    #[arg(long, default_value = "auto")]
    transport: TransportChoice,
    /// Write each part where mesh reads it, and read each result where mesh makes it
    #[arg(long)]
    in_place: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Arguments {
    fn part_len(&self, members: usize) -> Result<usize> {
        let bytes = usize::try_from(self.bytes.as_u64())?;
        let parts = if self.op == Collective::Allgather { members } else { 1 };
        ensure!(
            bytes.saturating_mul(parts) <= MAX_RESULT,
            "a round's result is at most 256MiB (MAX_RESULT); give fewer --bytes"
        );
        ensure!(
            self.op == Collective::Allgather && self.mode != Mode::Resident
                || bytes.is_multiple_of(4),
            "these parts are made of f32; give --bytes a multiple of 4"
        );
        Ok(bytes)
    }

    /// By default, about a second's worth.
    fn rounds(&self, bytes: usize) -> usize {
        let by_size = (1 << 30) / bytes.max(1);
        let by_pace =
            self.period.and_then(|period| (1_000_000_000 / period.as_nanos()).try_into().ok());
        let usual = by_size.min(by_pace.unwrap_or(usize::MAX)).clamp(5, 20_000);
        self.rounds.map_or(usual, |rounds| rounds as usize)
    }
}

pub(super) fn run(target: &Target, arguments: &Arguments) -> Result<()> {
    let Arguments { op, mode, period, in_place, transport, .. } = *arguments;
    if in_place && mode == Mode::Resident {
        return Err(wrong_call("a resident program always works in place; leave out --in-place"));
    }
    arguments.part_len(target.local.unwrap_or(1)).map_err(wrong_call)?;
    let settings =
        Settings { plain_rounds: arguments.plain_rounds, transport, ..Settings::default() };
    let fleet = target.reach_with(&settings)?;
    let status = fleet.daemons.working_status()?;
    let members = status.runners();
    let bytes = arguments.part_len(members.len()).map_err(wrong_call)?;
    let plain_rounds =
        if mode == Mode::Embedded { arguments.plain_rounds } else { status.plain_rounds };
    if arguments.plain_rounds && !plain_rounds {
        return Err(wrong_call(
            "these rounds use the daemons' links; start those with --plain-rounds",
        ));
    }
    let is_tcp_only = transport == TransportChoice::Tcp;
    let is_sharing = status.members.iter().any(|it| it.transport == Some(TransportInUse::Shm));
    if is_tcp_only && is_sharing && mode != Mode::Embedded {
        return Err(wrong_call(
            "these rounds use the daemons' links; start those with --transport tcp",
        ));
    }
    if in_place && mode == Mode::Attached {
        // The first release would copy all the same. It is known by a capability that came with the next.
        for member in status.members.iter().filter(|it| members.contains(it.member())) {
            ensure!(
                member.has(Capabilities::PROGRAM_OPTIONS),
                "{} is too old for attached rounds in place; upgrade it, or leave out --in-place",
                member.label()
            );
        }
    }
    let (rounds, group) = (arguments.rounds(bytes), group_name("bench"));
    let benchmark = Benchmark {
        mode,
        op,
        bytes,
        rounds,
        period,
        plain_rounds,
        is_tcp_only,
        in_place,
        group,
        members: members.bits(),
    };

    let (timings, recording) = time(&fleet.daemons, &benchmark)?;

    let Timings { mean_us, p50_us, p99_us, p999_us, p9999_us, max_us, transport } = timings;
    let figures = serde_json::json!({
        "op": op, "mode": mode, "members": members.len(), "bytes": bytes, "rounds": rounds,
        "plain_rounds": plain_rounds, "in_place": in_place, "io": status.io, "transport": transport,
        "mean_us": mean_us, "p50_us": p50_us, "p99_us": p99_us, "p999_us": p999_us,
        "p9999_us": p9999_us, "max_us": max_us,
        "recording_us": recording.map(|time| time.as_secs_f64() * 1e6),
    });
    let text = if arguments.json {
        figures.to_string()
    } else {
        let protection = match (transport, plain_rounds) {
            (TransportInUse::Shm, _) => "in shared memory",
            (TransportInUse::Tcp, true) => "plain",
            (TransportInUse::Tcp, false) => "encrypted",
        };
        let what = format!("{mode:?} {op:?}").to_lowercase();
        format!(
            "{what} of {bytes} bytes each, {protection}, on members {members}: {rounds} rounds\n\
             p50 {p50_us:.1} us  p99 {p99_us:.1} us  p99.99 {p9999_us:.1} us  max {max_us:.1} us"
        )
    };
    super::print(&text)
}

/// Starts the helpers together, and returns the first member's timings once all have theirs.
fn time(daemons: &Daemons, benchmark: &Benchmark) -> Result<(Timings, Option<Duration>)> {
    let (mut helpers, mut start) =
        (Vec::new(), Start { addresses: Vec::new(), key: Key::generate().0 });
    // One at a time, so that two commands never hold some of the members each.
    for member in MemberSet::from_bits(benchmark.members).iter() {
        let stream = daemons.open(member)?;
        let report = benchmark.call(&stream).map_err(|error| explain(member, error))?;
        let Report::Ready { address, fast } = report else { bail!(OUT_OF_TURN) };
        start.addresses.push((address, fast));
        helpers.push((member, stream));
    }
    let (first, (sender, reports)) = (helpers[0].0, mpsc::channel());
    for (member, stream) in helpers {
        start.send(&stream).map_err(|error| explain(member, error))?;
        let sender = sender.clone();
        // One's failure leaves the others waiting, so all are listened to at once.
        meshd_base::threads::spawn(move || sender.send((member, Start::read_reply(&stream))))?;
    }
    drop(sender);
    let mut kept = None;
    for (member, report) in reports {
        let report = report.map_err(|error| explain(member, error))?;
        let Report::Done(timings, recording) = report else { bail!(OUT_OF_TURN) };
        kept = kept.or((member == first).then_some((timings, recording)));
    }
    kept.context(OUT_OF_TURN)
}

const OUT_OF_TURN: &str = "a helper spoke out of turn; run one release of mesh on all members";

fn explain(member: MemberId, error: CallError) -> anyhow::Error {
    match error.cause {
        Cause::Refused(_) => anyhow!("member {member}: {error}"),
        _ => anyhow!("lost the benchmark on member {member}; see `mesh status`, and run it again"),
    }
}
