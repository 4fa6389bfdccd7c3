//! The check of the CUDA backend on a real GPU. It needs a driver, and no daemon, file or io_uring.

mod beam;
mod command;
pub(in crate::programs::backend) mod lone_daemon;
mod running;
mod speed;

use std::io::Write;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use running::Running;
use zerocopy::IntoBytes;

use super::gpu::{Code, Gpu};
use super::{jit, seating};
use crate::programs::backend::program::ROLL_CALL;
use crate::programs::backend::{self, Backend, Device, Package, Placement, Plan};
use crate::programs::table::Table;
pub use command::gpu_check_main;

/// A daemon's lifetime that no run reaches.
const FOREVER: usize = usize::MAX;
/// The most rounds that `roll_call` takes.
const ENDLESS: u32 = 1_000_000_000;

type Stage = (&'static str, fn(&Check) -> Result<String>);

const STAGES: [Stage; 11] = [
    ("device", Check::describe),
    ("seats", Check::seats),
    ("kmeans", Check::kmeans),
    ("nbody", Check::nbody),
    ("ports", Check::ports),
    ("pair", Check::pair),
    ("eight", Check::eight),
    ("upgrade", Check::upgrade),
    ("park", Check::park),
    ("timing", Check::timing),
    ("speed", Check::speed),
];

/// Runs every stage on GPU `ordinal` in this process, and writes a line for each. Timings take
/// `samples` each. The error is the first stage's that failed.
pub fn gpu_check(ordinal: u32, samples: u32, report: &mut impl Write) -> Result<()> {
    ensure!(samples > 0, "a timing needs at least one sample");
    STAGES.map(|stage| run_stage(stage, ordinal, samples, report)).into_iter().collect()
}

fn run_stage(
    (name, run): Stage,
    ordinal: u32,
    samples: u32,
    report: &mut impl Write,
) -> Result<()> {
    let outcome = super::probe(ordinal).and_then(|device| run(&Check { ordinal, samples, device }));
    match &outcome {
        Ok(found) => writeln!(report, "ok {name:7} {found}")?,
        Err(error) => writeln!(report, "FAILED {name}: {error:#}")?,
    }
    outcome.map(drop).context(name)
}

struct Check {
    ordinal: u32,
    samples: u32,
    device: Device,
}

impl Check {
    fn on(&self, sms: &[u32], blocks_per_sm: u32) -> Placement {
        Placement {
            backend: Backend::Cuda,
            device: self.ordinal,
            sms: sms.into(),
            blocks_per_sm,
            tuning: Default::default(),
        }
    }

    fn describe(&self) -> Result<String> {
        let Device { name, cc, sms, .. } = &self.device;
        Ok(format!("{name}, sm_{cc}, {} SMs", sms.len()))
    }

    /// The SMs' ids, and how many blocks each holds.
    fn census(&self) -> Result<(Vec<u32>, u32)> {
        let gpu = Gpu::open(self.ordinal)?;
        let code = Code::load(&jit::compile(&gpu, ROLL_CALL.ptx)?)?;
        Ok((seating::census(&gpu, &code)?, code.kernel("mesh_resident")?.blocks_per_sm))
    }

    fn seats(&self) -> Result<String> {
        let (ids, most) = self.census()?;
        let all = &self.device.sms;
        let alternate: Vec<_> = all.iter().copied().step_by(2).collect();
        let placements = [
            self.on(&all[..1], 1),
            self.on(&all[all.len() - 1..], most),
            self.on(&alternate, most.min(2)),
            self.on(all, 1),
            self.on(all, most),
        ];
        for placement in &placements {
            let wanted = placement.sms.iter().map(|&sm| f64::from(ids[sm as usize]));
            let mut wanted: Vec<_> =
                wanted.flat_map(|id| vec![[id, id]; placement.blocks_per_sm as usize]).collect();
            // One row more than there are seats, which no block may answer for.
            wanted.push([-1.0; 2]);
            let (plan, input) = roll_call(10, wanted.len())?;
            let output = lone_daemon::run(placement, &plan, &input, FOREVER)?.0.output;
            let found: Vec<_> = output.values.chunks(3).map(|row| [row[0], row[1]]).collect();
            ensure!(found == wanted, "blocks began and ended on SMs {found:?}, not {wanted:?}");
        }
        let (count, first, last) = (placements.len(), ids[0], ids[ids.len() - 1]);
        Ok(format!("exact in {count} placements, up to {most} blocks an SM; ids {first} to {last}"))
    }

    fn on_cpu(&self) -> Result<Placement> {
        let core = backend::probe(Backend::Cpu, 0)?.sms[0];
        Ok(Placement { backend: Backend::Cpu, ..self.on(&[core], 1) })
    }

    fn one_and_all(&self) -> [Placement; 2] {
        [self.on(&[0], 2), self.on(&self.device.sms, 0)]
    }

    fn matches_cpu(
        &self,
        program: &str,
        input: &Table,
        setting: [&str; 2],
        placements: &[Placement],
    ) -> Result<()> {
        let plan = built_in(program, input, &[setting])?;
        let expected = lone_daemon::run(&self.on_cpu()?, &plan, input, FOREVER)?.0;
        for placement in placements {
            let found = lone_daemon::run(placement, &plan, input, FOREVER)?.0;
            ensure!(
                found.steps == expected.steps
                    && found.output.values.as_bytes() == expected.output.values.as_bytes(),
                "on {} SMs, the result differs from the CPU backend's",
                placement.sms.len()
            );
        }
        Ok(())
    }

    fn kmeans(&self) -> Result<String> {
        let scales = [1.0, 1e-300, 1e300];
        for scale in scales {
            self.matches_cpu(
                "kmeans",
                &scattered_points(3001, 7, scale),
                ["k", "13"],
                &self.one_and_all(),
            )
            .with_context(|| format!("at scale {scale:e}"))?;
        }
        Ok(format!("the CPU backend's bits, on one SM and on all, at scales {scales:?}"))
    }

    fn nbody(&self) -> Result<String> {
        self.matches_cpu(
            "nbody",
            &scattered_points(301, 7, 1.0),
            ["steps", "10"],
            &self.one_and_all(),
        )?;
        Ok("the CPU backend's bits, on one SM and on all".into())
    }

    fn ports(&self) -> Result<String> {
        let expected = beam::run(&self.on_cpu()?)?;
        for placement in self.one_and_all() {
            ensure!(beam::run(&placement)? == expected, "the beam differs from the CPU backend's");
        }
        Ok("beamform gives the CPU backend's bits through its ports, and waits for each start"
            .into())
    }

    fn pair(&self) -> Result<String> {
        let ids = self.census()?.0;
        let (low, high) = self.device.sms.split_at(self.device.sms.len() / 2);
        let runs_on = |it: &Running, sms: &[u32], number| -> Result<()> {
            let output = it.output(number)?.output;
            let found: Vec<_> = output.values.chunks(3).map(|row| [row[0], row[1]]).collect();
            let wanted: Vec<_> = sms.iter().map(|&sm| [f64::from(ids[sm as usize]); 2]).collect();
            ensure!(found == wanted, "blocks began and went on on SMs {found:?}, not {wanted:?}");
            Ok(())
        };
        let (.., arrivals) =
            running::steer(&self.on(low, 1), &roll_call(ENDLESS, low.len())?, |first| {
                runs_on(first, low, 1)?;
                running::steer(&self.on(high, 1), &roll_call(ENDLESS, high.len())?, |second| {
                    runs_on(second, high, 1)?;
                    runs_on(first, low, 2)?;
                    runs_on(second, high, 2)
                })?;
                let bodies = scattered_points(301, 7, 1.0);
                self.matches_cpu("nbody", &bodies, ["steps", "10"], &[self.on(high, 0)])?;
                runs_on(first, low, 3)
            })?;
        let pause = longest_gap_ms(&arrivals);
        Ok(format!(
            "programs of one kind and of two kept to their SMs; the first paused for up to {pause:.1} ms"
        ))
    }

    /// Each fills SMs of its own, so every start has to seat all that run once more.
    fn eight(&self) -> Result<String> {
        let (ids, all) = (self.census()?.0, &self.device.sms);
        let count = all.len().min(8);
        let shares: Vec<_> =
            (0..count).map(|k| &all[k * all.len() / count..(k + 1) * all.len() / count]).collect();
        self.pile_up(&ids, &shares, &[])?;
        Ok(format!("{count} programs ran at once, and kept to their SMs"))
    }

    /// Starts a program on each of the `shares` after those that are `running`, and hears from all.
    fn pile_up(&self, ids: &[u32], shares: &[&[u32]], running: &[&Running]) -> Result<()> {
        let Some(share) = shares.get(running.len()) else {
            for (it, share) in running.iter().zip(shares) {
                let (found, wanted) = (it.output(1)?.output.values[1], ids[share[0] as usize]);
                ensure!(found == f64::from(wanted), "a block was on SM {found}, not {wanted}");
            }
            return Ok(());
        };
        let steer = |next: &Running| {
            next.await_pulse(|pulse| pulse.steps > 0)?;
            self.pile_up(ids, shares, &[running, &[next]].concat())
        };
        running::steer(&self.on(share, 0), &roll_call(ENDLESS, 1)?, steer).map(drop)
    }

    fn upgrade(&self) -> Result<String> {
        let program = roll_call(ENDLESS, 1)?;
        let (.., arrivals) = running::steer(&self.on(&self.device.sms, 1), &program, |it| {
            let before = it.await_pulse(|pulse| pulse.steps > 0)?;
            it.residence.offer(2, roll_call(ENDLESS, 2)?.0)?;
            it.residence.want_ballot(1);
            let edition = it.await_pulse(|pulse| pulse.ballot == 1)?.edition;
            let after = it.output(1)?;
            ensure!(edition == 2 && after.output.rows == 2, "the old edition runs on");
            // It counts one for each step.
            let (count, steps) = (after.output.values[2], after.steps);
            ensure!(
                steps >= before.steps && count == steps as f64,
                "it counted {count} of {steps} steps"
            );
            Ok(())
        })?;
        let pause = longest_gap_ms(&arrivals);
        Ok(format!("a new module took the state over; it paused for up to {pause:.1} ms"))
    }

    fn park(&self) -> Result<String> {
        let (plan, input) = roll_call(100, 1)?;
        match lone_daemon::run(&self.on(&self.device.sms, 1), &plan, &input, 5) {
            Err(error) if error.is::<backend::DaemonStopped>() => {
                Ok("the kernel leaves when its daemon dies".into())
            }
            Err(error) => Err(error),
            Ok(_) => bail!("the program finished without its daemon"),
        }
    }
}

fn built_in(program: &str, input: &Table, settings: &[[&str; 2]]) -> Result<Arc<Plan>> {
    let settings: Vec<_> =
        settings.iter().map(|&[key, value]| (key.into(), value.into())).collect();
    Ok(backend::plan(&Package::built_in(program), input.borrowed(), &[], &settings.into())?.into())
}

fn roll_call(rounds: u32, blocks: usize) -> Result<(Arc<Plan>, Table)> {
    let input = Table { rows: 1, columns: 1, values: vec![0.0] };
    let settings = [("rounds".into(), rounds.to_string()), ("blocks".into(), blocks.to_string())];
    Ok((Plan::new(&ROLL_CALL, input.borrowed(), &[], &Vec::from(settings).into())?.into(), input))
}

/// Points with full mantissas and no clusters, so that many are near a boundary.
fn scattered_points(rows: usize, columns: usize, scale: f64) -> Table {
    let values = (0..rows * columns).map(|i| ((i * i) as f64).sin() * scale).collect();
    Table { rows, columns, values }
}

fn longest_gap_ms(times: &[Instant]) -> f64 {
    times.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or_default().as_secs_f64() * 1e3
}
