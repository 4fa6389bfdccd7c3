//! The stages that time steps.

#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Check, FOREVER, beam, built_in, lone_daemon, roll_call, scattered_points};
use crate::programs::backend::cuda::gpu::{Code, Gpu};
use crate::programs::backend::cuda::jit;
use crate::programs::backend::program::ROLL_CALL;

impl Check {
    pub(super) fn timing(&self) -> Result<String> {
        let round_trip = |sms: &[u32], blocks_per_sm| -> Result<f64> {
            let (plan, input) = roll_call(self.samples, 1)?;
            let placement = self.on(sms, blocks_per_sm);
            Ok(median_gap_us(&lone_daemon::run(&placement, &plan, &input, FOREVER)?.1))
        };
        let all = &self.device.sms;
        let [lone, spread, full] = [round_trip(&[0], 1)?, round_trip(all, 1)?, round_trip(all, 0)?];

        let gpu = Gpu::open(self.ordinal)?;
        let code = Code::load(&jit::compile(&gpu, ROLL_CALL.ptx)?)?;
        let kernel = code.kernel("do_nothing")?;
        let mut ends = vec![Instant::now()];
        for _ in 0..self.samples {
            // SAFETY: it has no parameters.
            unsafe { code.launch(&kernel, 1, &[]) }?;
            code.synchronize()?;
            ends.push(Instant::now());
        }
        Ok(format!(
            "median µs: a small step {lone:.1} with one block, {spread:.1} with one on each SM and \
             {full:.1} with all that fit; launch and synchronise {:.1}",
            median_gap_us(&ends)
        ))
    }

    /// The sizes grow with the GPU.
    pub(super) fn speed(&self) -> Result<String> {
        let (all, sms) = (self.on(&self.device.sms, 0), self.device.sms.len());
        let step_us = |program, input, settings: &[[&str; 2]]| -> Result<f64> {
            let plan = built_in(program, &input, settings)?;
            Ok(median_gap_us(&lone_daemon::run(&all, &plan, &input, FOREVER)?.1))
        };
        let (rows, bodies, channels) = (32 * sms * sms, 128 * sms, sms.div_ceil(2));
        let kmeans = step_us(
            "kmeans",
            scattered_points(rows, 64, 1.0),
            &[["k", "32"], ["iterations", "9"]],
        )?;
        let nbody = step_us("nbody", scattered_points(bodies, 7, 1.0), &[["steps", "9"]])?;
        let beamform = median_gap_us(&beam::time(&all, channels)?);
        Ok(format!(
            "median µs a step: kmeans of {rows} x 64 into 32, {kmeans:.0}; nbody of {bodies}, \
             {nbody:.0}; beamform of {channels} x {} samples, {beamform:.0}",
            beam::TIMED_FRAMES
        ))
    }
}

fn median_gap_us(times: &[Instant]) -> f64 {
    let mut gaps: Vec<Duration> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
    gaps.sort_unstable();
    gaps[gaps.len() / 2].as_secs_f64() * 1e6
}
