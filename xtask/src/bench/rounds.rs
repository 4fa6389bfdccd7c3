//! Round times beside the peers: over TCP on loopback and across a veth pair, and in shared memory.

use std::collections::BTreeMap;

use anyhow::Result;
use mesh_rack::{Network, Rack};

use super::cipher::Cipher;
use super::contenders::Contender::*;
use super::contenders::{Case, Contender, Contenders};
use super::report::Report;
use super::spread::Spread;
use super::{Bench, plot};

/// A name, the bytes of each part, and the rounds in a run.
pub(super) const SIZES: [(&str, usize, usize); 4] = [
    ("64 B", 64, 8000),
    ("8 KiB", 8 << 10, 6000),
    ("64 KiB", 64 << 10, 2000),
    ("1 MiB", 1 << 20, 250),
];
const OPERATIONS: [&str; 2] = ["allgather", "allreduce"];

/// Each contender's p50 and p99, turn by turn.
struct Race(BTreeMap<Contender, Vec<[f64; 2]>>);

const P50: usize = 0;
const P99: usize = 1;

impl Race {
    fn run(
        bench: &Bench,
        contenders: &Contenders,
        runners: &[Contender],
        mut case: Case,
    ) -> Result<Self> {
        case.rounds = bench.scaled(case.rounds);
        let mut turns = BTreeMap::<_, Vec<_>>::new();
        for &contender in runners.iter().cycle().take(runners.len() * bench.turns) {
            turns.entry(contender).or_default().push(contenders.time(contender, case)?);
        }
        Ok(Self(turns))
    }

    fn spread(&self, contender: Contender, figure: usize) -> Spread {
        self.0[&contender].iter().map(|turn| turn[figure]).collect()
    }

    fn cells(&self, contenders: &[Contender]) -> String {
        let cell = |&who| {
            if self.0.contains_key(&who) {
                self.spread(who, P50).to_string()
            } else {
                String::new()
            }
        };
        contenders.iter().map(cell).collect::<Vec<_>>().join(" | ")
    }

    /// The median ratio within a turn, to whichever of `peers` has the lowest median. The machine's
    /// speed drifts, so only runs that are close in time compare.
    fn ratio(&self, ours: Contender, peers: &[Contender], figure: usize) -> f64 {
        let median = |&&peer: &&Contender| self.spread(peer, figure).median();
        let peer =
            peers.iter().min_by(|a, b| median(a).total_cmp(&median(b))).expect("there is a peer");
        let turns = self.0[&ours].iter().zip(&self.0[peer]);
        turns.map(|(ours, theirs)| ours[figure] / theirs[figure]).collect::<Spread>().median()
    }
}

const MPI: [Contender; 2] = [OpenMpi, Mpich];

pub(super) fn loopback(bench: &Bench, report: &mut Report) -> Result<()> {
    const ALL: [Contender; 8] = [
        BareSockets,
        BareUring,
        MeshInPlace,
        MeshPlain,
        OpenMpi,
        Mpich,
        MeshEncrypted,
        MeshAttached,
    ];
    let contenders = Contenders::build(&bench.programs, None)?;
    let (mut ratios, mut bars, mut products) = (Vec::new(), Vec::new(), [1.0; 2]);
    report.table("round, µs | bare sockets | bare io_uring | mesh, in place | mesh, plain | Open MPI | MPICH | mesh, encrypted | attached, encrypted");
    for op in OPERATIONS {
        for (size, bytes, rounds) in SIZES {
            let runners = if op == "allgather" { &ALL[..] } else { &ALL[2..] };
            let race =
                Race::run(bench, &contenders, runners, Case { op, members: 2, bytes, rounds })?;
            report.row(format!("{op} {size} | {}", race.cells(&ALL)));

            let [plain, encrypted, attached] =
                [MeshPlain, MeshEncrypted, MeshAttached].map(|ours| race.ratio(ours, &MPI, P50));
            let bare = (op == "allgather").then(|| race.ratio(MeshPlain, &[BareUring], P50));
            let in_place = bare.map(|_| race.ratio(MeshInPlace, &[BareUring], P50));
            let cell = |ratio: Option<f64>| ratio.map(|it| format!("{it:.2}")).unwrap_or_default();
            let cipher = (0..bench.turns)
                .map(|_| Ok(Cipher::fastest(bytes)?.1))
                .collect::<Result<Spread>>()?
                .median();
            let mpi = MPI.map(|peer| race.spread(peer, P50).median());
            let floor = 1.0 + cipher / mpi[0].min(mpi[1]);
            ratios.push(format!(
                "{op} {size} | {plain:.2} | {:.2} | {} | {} | {encrypted:.2} | {attached:.2} | {cipher:.1} | {floor:.2}",
race.ratio(MeshPlain, &MPI, P99),
                cell(bare),
                cell(in_place),
            ));
            bars.push((
                format!("{op} {size}"),
                [bare.map(|bare| plain / bare), Some(1.0), Some(plain), Some(encrypted)],
            ));
            products = [products[0] * plain, products[1] * encrypted];
        }
    }
    report.table("ratio | plain / MPI | the same at p99 | plain / bare io_uring | in place / bare io_uring | encrypted / MPI | attached / MPI | the cipher alone, µs | (MPI + cipher) / MPI");
    ratios.iter().for_each(|row| report.row(row));
    let [plain, encrypted] = products.map(|product| product.powf(1.0 / ratios.len() as f64));
    report.line(format!(
        "\nThe geometric mean of plain / MPI is {plain:.2}, and of encrypted / MPI {encrypted:.2}."
    ));
    if bench.record {
        let series = ["bare io_uring", "the faster MPI", "mesh, plain", "mesh, encrypted"];
        let svg = plot::ratios(
            "A round of two members, as a ratio to the faster MPI. Shorter is faster.",
            series,
            &bars,
        );
        std::fs::write(crate::root().join("docs/rounds.svg"), svg)?;
    }
    Ok(())
}

pub(super) fn floors(bench: &Bench, report: &mut Report) -> Result<()> {
    const ALL: [Contender; 9] = [
        OpenMpi,
        Mpich,
        BareSealed,
        MeshEncrypted,
        MeshAttachedInPlace,
        BareRelayed,
        MeshAttached,
        BareKeeping,
        BareGuarded,
    ];
    let contenders = Contenders::build(&bench.programs, None)?;
    report.table("round | the faster MPI, µs | bare, sealed / MPI | mesh, encrypted / MPI | attached, in place / MPI | bare, relayed / MPI | attached / MPI | bare, keeping / MPI | bare, guarded / MPI");
    for (op, mib, rounds) in [("allgather", 1, 100), ("allreduce", 1, 100), ("allreduce", 25, 6)] {
        let bytes = bench.scaled(mib << 20).next_multiple_of(256 << 10);
        let runners = if op == "allgather" { &ALL[..] } else { &ALL[..7] };
        let race = Race::run(bench, &contenders, runners, Case { op, members: 2, bytes, rounds })?;
        let [first, second] = MPI.map(|peer| race.spread(peer, P50).median());
        let mut ratios: Vec<_> =
            runners[2..].iter().map(|&it| format!("{:.2}", race.ratio(it, &MPI, P50))).collect();
        ratios.resize(ALL.len() - 2, String::new());
        report.row(format!("{op} {mib} MiB | {:.0} | {}", first.min(second), ratios.join(" | ")));
    }
    Ok(())
}

pub(super) fn veth(bench: &Bench, report: &mut Report) -> Result<()> {
    const ALL: [Contender; 4] = [MeshPlain, OpenMpi, Mpich, MeshEncrypted];
    let rack = Rack::up(&bench.programs, 2, Some(Network::new(2)?), "")?;
    let contenders = Contenders::build(&bench.programs, Some(&rack))?;
    report.table("round, µs | mesh, plain | Open MPI | MPICH | mesh, encrypted | plain / MPI");
    for op in OPERATIONS {
        for (size, bytes, rounds) in SIZES {
            let race = Race::run(
                bench,
                &contenders,
                &ALL,
                Case { op, members: 2, bytes, rounds: rounds / 2 },
            )?;
            report.row(format!(
                "{op} {size} | {} | {:.2}",
                race.cells(&ALL),
                race.ratio(MeshPlain, &MPI, P50)
            ));
        }
    }
    Ok(())
}

pub(super) fn shared(bench: &Bench, report: &mut Report) -> Result<()> {
    const ALL: [Contender; 3] = [MeshShared, OpenMpiShared, BareShared];
    let contenders = Contenders::build(&bench.programs, None)?;
    report.table("round, µs | mesh | Open MPI | bare | mesh / Open MPI | bare / Open MPI");
    for op in OPERATIONS {
        for (size, bytes, rounds) in SIZES {
            let runners = if op == "allgather" { &ALL[..] } else { &ALL[..2] };
            let race =
                Race::run(bench, &contenders, runners, Case { op, members: 2, bytes, rounds })?;
            let ratio = |who| format!("{:.2}", race.ratio(who, &[OpenMpiShared], P50));
            let bare =
                if runners.contains(&BareShared) { ratio(BareShared) } else { String::new() };
            report.row(format!(
                "{op} {size} | {} | {} | {bare}",
                race.cells(&ALL),
                ratio(MeshShared)
            ));
        }
    }
    Ok(())
}

pub(super) fn growth(bench: &Bench, report: &mut Report) -> Result<()> {
    let contenders = Contenders::build(&bench.programs, None)?;
    report.table("members | round, µs | mesh | Open MPI, yielding | ratio");
    let embedded = [4_usize, 8, 16].map(|members| (MeshShared, members));
    for (ours, members) in [(MeshSharedAttached, 2_usize)].into_iter().chain(embedded) {
        for (op, size, bytes, rounds) in
            [("allgather", "64 B", 64, 8000), ("allreduce", "1 MiB", 1 << 20, 200)]
        {
            let runners = [ours, OpenMpiYielding];
            // With fewer, the warm-up would end before each link has touched all its memory.
            let rounds = usize::max(50, 2 * rounds / members / members.ilog2() as usize);
            let race =
                Race::run(bench, &contenders, &runners, Case { op, members, bytes, rounds })?;
            let how = if ours == MeshSharedAttached { "attached" } else { "embedded" };
            let ratio = race.ratio(ours, &[OpenMpiYielding], P50);
            report.row(format!(
                "{members}, {how} | {op} {size} | {} | {ratio:.2}",
                race.cells(&runners)
            ));
        }
    }
    Ok(())
}
