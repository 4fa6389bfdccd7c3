//! `beamform` from a port that the check fills, in paced rounds or timed ones.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use meshd_client::port::{Ring, Spec};
use zerocopy::IntoBytes;

use super::{FOREVER, lone_daemon};
use crate::programs::backend::{self, End, Package, Placement, Plan, Residence};
use crate::programs::table::Table;

/// Each ring wraps several times.
const RECORDS: u32 = 40;
const PORTS: [&str; 2] = ["in:samples:600:8", "out:beam:200:8"];
const SENSORS: [f64; 12] = [0.0, 0.0, 0.0, 0.5, 0.0, 1.0, 3.25, -1.0, 0.0, 2.0, 77.5, 2.0];
const PERIOD: Duration = Duration::from_millis(1);

pub(super) const TIMED_FRAMES: usize = 1024;

fn set_up(
    ports: [&str; 2],
    input: &Table,
    settings: [(&str, u32); 2],
) -> Result<(Plan, Vec<Ring>)> {
    let specs = ports.iter().map(|text| text.parse()).collect::<Result<Vec<Spec>>>()?;
    let rings = specs.iter().map(|spec| Ok(Ring::create(spec.shape)?.0));
    let settings = Vec::from(settings.map(|(key, value)| (key.into(), value.to_string())));
    let plan =
        backend::plan(&Package::built_in("beamform"), input.borrowed(), &specs, &settings.into())?;
    Ok((plan, rings.collect::<Result<_>>()?))
}

/// When each request came, with a sensor on each channel. A record is written as each is used.
pub(super) fn time(placement: &Placement, channels: usize) -> Result<Vec<Instant>> {
    let sensor = |channel: usize| [0.0, channel as f64, channel as f64 * 1.25, 1.0];
    let input =
        Table { rows: channels, columns: 4, values: (0..channels).flat_map(sensor).collect() };
    let samples = vec![1_f32; channels * TIMED_FRAMES];
    let ports = [
        format!("in:samples:{}:4", samples.as_bytes().len()),
        format!("out:beam:{}:{RECORDS}", 4 * TIMED_FRAMES),
    ];
    let settings = [("records", RECORDS), ("batch", 1)];
    let (plan, rings) = set_up(ports.each_ref().map(|port| &**port), &input, settings)?;
    let (room, residence) =
        (plan.room(), Residence::new(placement.clone(), input.borrowed(), &rings, Duration::ZERO)?);
    residence.offer(1, plan.into())?;
    let has_ended = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            for round in 0..RECORDS {
                while !rings[0].has_room() && !has_ended.load(Ordering::Relaxed) {
                    thread::yield_now();
                }
                rings[0].write(round.into(), samples.as_bytes());
            }
        });
        let take_part = |client| residence.run(&client, true, drop);
        let served = lone_daemon::serve(room, (FOREVER, Duration::ZERO), take_part);
        has_ended.store(true, Ordering::Relaxed);
        Ok(served?.1)
    })
}

/// The bytes of the whole beam.
pub(super) fn run(placement: &Placement) -> Result<Vec<u8>> {
    let input = Table { rows: 3, columns: 4, values: SENSORS.into() };
    let (plan, rings) = set_up(PORTS, &input, [("records", RECORDS), ("lossless", 1)])?;
    let (room, residence) =
        (plan.room(), Residence::new(placement.clone(), input.borrowed(), &rings, Duration::ZERO)?);
    residence.offer(1, plan.into())?;
    let (mut beam, mut record, mut fed) = (Vec::new(), [0; 200], 0);
    let mut pump = || {
        while fed < RECORDS && rings[0].has_room() {
            let samples: Vec<_> = (0..150).map(|at| ((150 * fed + at) as f32).sin()).collect();
            rings[0].write(fed.into(), samples.as_bytes());
            fed += 1;
        }
        while rings[1].read(false, &mut record).is_some() {
            beam.extend(record);
        }
    };
    let take_part = |client| residence.run(&client, true, |_| pump());
    let (end, _) = lone_daemon::serve(room, (FOREVER, PERIOD), take_part)?;
    let is_whole = matches!(end, End::Finished(_)) && beam.len() == 200 * RECORDS as usize;
    ensure!(is_whole, "the beam has {} of {RECORDS} records", beam.len() / 200);
    Ok(beam)
}
