//! Rounds on epoll, beside the same on io_uring.

use anyhow::{Result, ensure};
use mesh_rack::Rack;

use super::Bench;
use super::contenders::json_line;
use super::report::Report;
use super::rounds::SIZES;
use super::spread::Spread;
use crate::shell::limited;

pub(super) fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    report.table("all-gather, encrypted, µs | io_uring | epoll | epoll / io_uring");
    let embedded = SIZES.map(|size| ("embedded", size));
    for (mode, (size, bytes, rounds)) in embedded.into_iter().chain([("attached", SIZES[0])]) {
        let time = |io: &str| -> Result<f64> {
            let rack = Rack::up(&bench.programs, 2, None, &format!("--io={io} --transport=tcp"))?;
            let mut mesh = limited(120, bench.programs.join("mesh"));
            mesh.arg("--dir").arg(rack.path(0)).args(["bench", "rounds", "--json", "--mode", mode]);
            mesh.arg("--transport=tcp");
            mesh.args([format!("--bytes={bytes}"), format!("--rounds={}", bench.scaled(rounds))]);
            let figures = json_line(&mut mesh, 2)?;
            ensure!(figures["io"] == io, "these rounds were not on {io}: {figures}");
            Ok(serde_json::from_value(figures["p50_us"].clone())?)
        };
        let [mut uring, mut epoll, mut ratio] = [(); 3].map(|()| Spread::default());
        for _ in 0..bench.turns {
            let (on_uring, on_epoll) = (time("io-uring")?, time("epoll")?);
            uring.add(on_uring);
            epoll.add(on_epoll);
            ratio.add(on_epoll / on_uring);
        }
        report.row(format!("{mode}, {size} | {uring} | {epoll} | {:.2}", ratio.median()));
    }
    Ok(())
}
