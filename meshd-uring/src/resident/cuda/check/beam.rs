//! `beamform` from a port that is filled beforehand, in paced rounds.

use std::time::Duration;

use anyhow::{Result, ensure};
use zerocopy::IntoBytes;

use super::{FOREVER, lone_daemon};
use crate::port::{Ring, Spec};
use crate::resident::{self, End, Package, Placement, Residence};
use crate::table::Table;

/// Each ring wraps several times.
const RECORDS: u32 = 40;
const PORTS: [&str; 2] = ["in:samples:600:8", "out:beam:200:8"];
const SENSORS: [f64; 12] = [0.0, 0.0, 0.0, 0.5, 0.0, 1.0, 3.25, -1.0, 0.0, 2.0, 77.5, 2.0];
const PERIOD: Duration = Duration::from_millis(1);

/// The bytes of the whole beam.
pub(super) fn run(placement: &Placement) -> Result<Vec<u8>> {
    let specs = PORTS.iter().map(|text| text.parse()).collect::<Result<Vec<Spec>>>()?;
    let rings = specs.iter().map(|spec| Ok(Ring::create(spec.shape)?.0));
    let rings = rings.collect::<Result<Vec<_>>>()?;
    let input = Table { rows: 3, columns: 4, values: SENSORS.into() };
    let settings = [("records", RECORDS), ("lossless", 1)];
    let settings = Vec::from(settings.map(|(key, value)| (key.into(), value.to_string())));
    let plan =
        resident::plan(&Package::built_in("beamform"), input.view(), &specs, &settings.into())?;

    let (room, residence) = (plan.room(), Residence::new(placement.clone(), input.view(), &rings)?);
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
