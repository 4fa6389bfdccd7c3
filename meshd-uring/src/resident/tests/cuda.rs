//! The CUDA backend against the stand-in for its driver.

use super::fleet::Fleet;
use super::stand_in::with_stand_in;
use super::{assert_refused, data, plan, roll_call, rounds, table};
use crate::resident::cuda::check;
use crate::resident::{Backend, Placement, probe, run};

/// GPU 0 is sound, and each of the others has a flaw.
const FLAWED: &str = "sound,old,small,crowded,faulty";
const TOO_OLD: u32 = 1;
const SMALL: u32 = 2;
const CROWDED: u32 = 3;
const FAULTY: u32 = 4;
const ABSENT: u32 = 9;
/// In ascending order.
const SM_IDS: [f64; 3] = [2.0, 5.0, 9.0];

pub(super) fn on_gpu(device: u32, sms: &[u32], blocks_per_sm: u32) -> Placement {
    Placement { backend: Backend::Cuda, device, sms: sms.into(), blocks_per_sm }
}

/// Each member has a device of its own, and member 3 none: a fleet may mix backends.
fn mixed(member: usize) -> Placement {
    let device = member.min(5).try_into().unwrap();
    match member {
        0 => on_gpu(device, &[2, 0], 1),
        1 => on_gpu(device, &[1], 2),
        3 => super::on_cpu(member),
        _ => on_gpu(device, &[0], 1),
    }
}

#[test]
fn every_script_ends_as_on_the_cpu() {
    with_stand_in(&["sound"; 6].join(","), &[], || {
        rounds::SCRIPTS.iter().for_each(|script| script(mixed));
    });
}

#[test]
fn blocks_sit_on_exactly_the_chosen_sms() {
    with_stand_in("sound", &[], || {
        let places = |member| match member {
            0 => on_gpu(0, &[1], 1),
            1 => on_gpu(0, &[2, 0], 1),
            _ => on_gpu(0, &[0, 1, 2], 2),
        };
        let input = table(1, &[0.0; 5]);
        for (member, seats) in [&[1][..], &[2, 0], &[0, 0, 1, 1, 2, 2]].into_iter().enumerate() {
            let plan = roll_call(&input, "rounds=3 blocks=7");
            let output = Fleet::found(plan, &input, places, &[member]).finish().output;
            let rows = seats.iter().flat_map(|&sm| [SM_IDS[sm], SM_IDS[sm], 3.0 * 5.0]);
            let mut expected: Vec<_> = rows.collect();
            expected.resize(7 * 3, -1.0);
            assert_eq!(output.values, expected);
        }
    });
}

#[test]
fn each_failure_names_its_cause() {
    with_stand_in(FLAWED, &[], || {
        let input = data("digits.csv");
        let plan = plan("kmeans", &input, "").unwrap();
        for (placement, expected) in [
            (on_gpu(ABSENT, &[0], 1), "there is no GPU 9"),
            (on_gpu(TOO_OLD, &[0], 1), "is sm_61"),
            (on_gpu(SMALL, &[0], 1), "out of memory"),
            (on_gpu(0, &[3], 1), "no SM 3: keep --sms within 0-2"),
            (on_gpu(0, &[0], 3), "an SM holds 2 blocks"),
        ] {
            assert_refused(run(&placement, &plan, &input, || panic!("attached"), drop), expected);
        }

        let places = |member| on_gpu([CROWDED, FAULTY][member], &[0, 1, 2], 1);
        let mut fleet = Fleet::found(plan, &input, places, &[]);
        for (member, expected) in ["could not get its blocks", "error 4242"].iter().enumerate() {
            fleet.start(member);
            assert_refused(fleet.outcome(member), expected);
        }
    });
}

#[test]
fn a_usable_gpu_is_the_default() {
    with_stand_in(FLAWED, &[], || {
        let device = probe(None, 0).unwrap();
        assert_eq!((device.backend, device.cc, device.sms), (Backend::Cuda, 86, vec![0, 1, 2]));
        assert_eq!(device.name, "Stand-in 0 (not a GPU)");
        for (backend, ordinal) in [(None, ABSENT), (None, TOO_OLD), (Some(Backend::Cpu), 0)] {
            assert_eq!(probe(backend, ordinal).unwrap().backend, Backend::Cpu);
        }
    });
}

#[test]
fn no_visible_device_means_the_cpu() {
    with_stand_in("sound", &[("CUDA_VISIBLE_DEVICES", "")], || {
        assert_eq!(probe(None, 0).unwrap().backend, Backend::Cpu);
        assert_refused(probe(Some(Backend::Cuda), 0), "check CUDA_VISIBLE_DEVICES");
    });
}

#[test]
fn the_gpu_check_passes_only_a_sound_device() {
    with_stand_in(FLAWED, &[], || {
        let mut report = Vec::new();
        check::gpu_check(0, 20, &mut report).unwrap();
        let report = String::from_utf8(report).unwrap();
        assert_eq!(report.lines().filter(|line| line.starts_with("ok ")).count(), 9, "{report}");
        assert_refused(check::gpu_check(CROWDED, 20, &mut Vec::new()), "seats");
    });
}
