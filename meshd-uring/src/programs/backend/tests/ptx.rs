//! The committed PTX is what runs, and what its steps cost.

use std::sync::Arc;

use mesh_core::mailbox::REQUEST_OFFSET;
use mesh_stand_in::Cost;

use super::cuda::on_gpu;
use super::stand_in::{trace, with_stand_in};
use super::{assert_refused, bits, on_cpu, settings, table};
use crate::programs::backend::cuda::check::lone_daemon;
use crate::programs::backend::program::{BUILT_IN, BuiltIn, STOPWATCH};
use crate::programs::backend::{Plan, Program};

fn changed(built_in: &BuiltIn, from: &str, to: &str) -> Program {
    assert!(built_in.ptx.contains(from), "{} has no {from}", built_in.name);
    let mut program = Program::from(built_in);
    program.ptx[0].1 = built_in.ptx.replacen(from, to, 1).into();
    program
}

#[test]
fn one_changed_instruction_is_caught() {
    with_stand_in("sound", &[], || {
        let (nbody, bodies) = (&BUILT_IN[1], table(7, &[1.0, 2.0, 3.0, 5.0, 8.0].repeat(7)));
        let run = |program, placement| {
            let plan = Plan::new(program, bodies.borrowed(), &[], &settings("steps=2"))?.into();
            Ok(bits(&lone_daemon::run(&placement, &plan, &bodies, usize::MAX)?.0.output))
        };
        let on_gpu = |program| -> anyhow::Result<_> { run(program, on_gpu(0, &[0, 2], 1)) };
        let expected = run(nbody.into(), on_cpu(0)).unwrap();
        assert!(on_gpu(nbody.into()).unwrap() == expected);
        assert!(on_gpu(changed(nbody, "sub.rn.f64", "add.rn.f64")).unwrap() != expected);
        let unknown = on_gpu(changed(nbody, "mul.rn.f64", "mul.rz.f64"));
        assert_refused(unknown, "cannot execute `mul.rz.f64");
    });
}

/// The steps of 64 bytes, apart from those that enter and close.
fn costs_of_steps() -> Vec<Cost> {
    let input = table(1, &[0.0]);
    let plan =
        Arc::new(Plan::new(&STOPWATCH, input.borrowed(), &[], &settings("rounds=20")).unwrap());
    assert_eq!((plan.needs.part_bytes, plan.needs.result_bytes), (64, 64));
    let (laps, _) = lone_daemon::run(&on_gpu(0, &[0, 1, 2], 2), &plan, &input, usize::MAX).unwrap();
    assert!(laps.output.values.iter().all(|&lap| lap >= 0.0), "a result was wrong");
    mesh_stand_in::releases(&trace(), REQUEST_OFFSET)[2..21].into()
}

#[test]
fn a_small_step_waits_for_few_reads_and_barriers() {
    with_stand_in("sound", &[], || {
        assert_eq!(costs_of_steps(), [Cost { dependent_reads: 3, grid_barriers: 3 }; 19]);
    });
}
