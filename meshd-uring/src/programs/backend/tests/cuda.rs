//! The CUDA backend against the stand-in for its driver.

use std::time::{Duration, Instant};

use super::fleet::Fleet;
use super::stand_in::{trace, with_stand_in};
use super::{assert_refused, data, plan, roll_call, rounds, table};
use crate::programs::backend::cuda::check;
use crate::programs::backend::{Backend, NoGpus, Placement, check_free, gpus, probe, run};

/// GPU 0 is sound, and each of the others has a flaw.
const FLAWED: &str = "sound,old,small,crowded,faulty,taken,stuck";
const TOO_OLD: u32 = 1;
const SMALL: u32 = 2;
const CROWDED: u32 = 3;
const FAULTY: u32 = 4;
const TAKEN: u32 = 5;
const STUCK: u32 = 6;
const ABSENT: u32 = 9;
/// In ascending order.
const SM_IDS: [f64; 3] = [2.0, 5.0, 9.0];

pub(super) fn on_gpu(device: u32, sms: &[u32], blocks_per_sm: u32) -> Placement {
    Placement {
        backend: Backend::Cuda,
        device,
        sms: sms.into(),
        blocks_per_sm,
        tuning: Default::default(),
    }
}

/// Each member has a device of its own, and member 3 none: a fleet may mix backends.
fn mixed(member: usize) -> Placement {
    let device = member.min(5).try_into().unwrap();
    match member {
        0 => on_gpu(device, &[2, 0], 1),
        1 => on_gpu(device, &[1], 0),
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
            _ => on_gpu(0, &[0, 1, 2], 0),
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
            (on_gpu(TAKEN, &[0], 1), "exclusive to another process"),
            (on_gpu(SMALL, &[0], 1), "out of memory"),
            (on_gpu(0, &[3], 1), "no SM 3: keep --sms within 0-2"),
            (on_gpu(0, &[0], 3), "an SM holds 2 blocks"),
        ] {
            assert_refused(run(&placement, &plan, &input, || panic!("attached"), drop), expected);
        }

        let places = |member| on_gpu([CROWDED, FAULTY, STUCK][member], &[0, 1, 2], 1);
        let mut fleet = Fleet::found(plan, &input, places, &[]);
        for (member, expected) in
            ["could not get its blocks", "error 4242", "did not start its kernel"]
                .iter()
                .enumerate()
        {
            fleet.start(member);
            assert_refused(fleet.outcome(member), expected);
        }
    });
}

#[test]
fn a_gpu_is_usable_unless_another_process_has_it_to_itself() {
    with_stand_in("exclusive,taken", &[], || {
        let device = probe(Backend::Cuda, 0).unwrap();
        assert_eq!((device.backend, device.cc, device.sms), (Backend::Cuda, 86, vec![0, 1, 2]));
        assert_eq!(device.name, "Stand-in 0 (not a GPU)");
        check_free(0).unwrap();
        assert_refused(check_free(1), "exclusive to another process");
    });
}

#[test]
fn hidden_gpus_are_absent() {
    with_stand_in("sound", &[("CUDA_VISIBLE_DEVICES", "")], || {
        assert!(matches!(gpus(), Err(NoGpus::Absent(_))));
        assert_refused(probe(Backend::Cuda, 0), "check CUDA_VISIBLE_DEVICES");
    });
}

#[test]
fn under_a_watchdog_a_kernel_is_launched_again_and_again() {
    with_stand_in("watchdog", &[], || {
        let input = table(1, &[0.0; 5]);
        let plan = roll_call(&input, "rounds=4");
        let mut fleet = Fleet::found(plan, &input, |_| on_gpu(0, &[0], 0), &[0]);
        let launches = || mesh_stand_in::events(&trace(), "launch mesh_resident").len();
        for _ in 0..3 {
            fleet.play(1);
            let (before, start) = (launches(), Instant::now());
            while launches() == before {
                assert!(start.elapsed() < Duration::from_secs(120), "it was not launched again");
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        assert_eq!(fleet.finish().output.values[2], 4.0 * 5.0);
    });
}

#[test]
fn the_gpu_check_passes_a_sound_device_and_compiles_beside_running_programs() {
    with_stand_in("wide", &[], || {
        let mut report = Vec::new();
        check::gpu_check(0, 20, &mut report).unwrap();
        let report = String::from_utf8(report).unwrap();
        assert_eq!(report.lines().filter(|line| line.starts_with("ok ")).count(), 11, "{report}");
        assert!(report.contains("8 programs ran at once"), "{report}");
        let running_at_each = mesh_stand_in::events(&trace(), "compile");
        assert!(running_at_each.contains(&"7".into()), "{running_at_each:?}");
    });
}

#[test]
fn the_gpu_check_goes_on_after_a_failure() {
    with_stand_in("crowded", &[], || {
        let mut report = Vec::new();
        assert_refused(check::gpu_check(0, 20, &mut report), "seats");
        let report = String::from_utf8(report).unwrap();
        assert!(report.lines().count() == 11 && report.contains("FAILED speed"), "{report}");
    });
}
