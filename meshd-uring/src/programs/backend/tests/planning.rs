//! What is refused before any round.

use super::fleet::Fleet;
use super::{assert_refused, on_cpu, plan, roll_call, table};
use crate::programs::backend::{Backend, Placement, probe, run};

#[test]
fn bad_settings_are_named() {
    let input = table(1, &[1.0, 2.0, 3.0]);
    for (text, expected) in [
        ("k=4", r#"cannot be "4": use --set k=N with a whole number from 1 to 3"#),
        ("k=0", r#"cannot be "0""#),
        ("k=1.5", r#"cannot be "1.5""#),
        ("k=", r#"cannot be """#),
        ("k=99999999999999999999", "from 1 to 3"),
        ("", "cannot be 8, its default"),
        ("k=2 iterations=-1", "--set iterations=N"),
        ("K=2", r#"kmeans has no setting "K": its settings are k, iterations"#),
        ("k=1 k=2", "k is set twice"),
    ] {
        assert_refused(plan("kmeans", &input, text), expected);
    }
}

#[test]
fn an_unknown_program_gets_the_list() {
    assert_refused(plan("k-means", &table(1, &[1.0]), ""), r#""k-means": choose from kmeans"#);
}

#[test]
fn an_unfit_input_is_refused() {
    for input in [table(1, &[f64::NAN]), table(2, &[1.0, 2.0, 3.0])] {
        assert_refused(plan("kmeans", &input, "k=1"), "finite numbers");
    }
    assert_refused(plan("kmeans", &table(1, &[]), "k=1"), "--input");
    assert_refused(plan("nbody", &table(2, &[1.0, 2.0]), ""), "mass, x, y, z");
}

#[test]
fn a_result_over_the_limit_is_refused() {
    // Columns that span every exponent have the widest sums.
    let (rows, columns) = (1000, 600);
    let values: Vec<_> = (0..rows * columns).map(|i| [1e308, 1e-308][i / columns % 2]).collect();
    let refusal = plan("kmeans", &table(columns, &values), "k=1000");
    assert_refused(refusal, "the limit is 256 MiB");
}

#[test]
fn a_bad_placement_or_another_input_is_refused_before_attaching() {
    let input = table(1, &[1.0, 2.0]);
    let plan = plan("kmeans", &input, "k=1").unwrap();
    let attempt = |placement, input| run(&placement, &plan, input, || panic!("attached"), drop);
    assert_refused(attempt(Placement { sms: vec![], ..on_cpu(0) }, &input), "--sms");
    assert_refused(attempt(Placement { sms: vec![0, 0], ..on_cpu(0) }, &input), "--sms");
    let other = table(1, &[1.0, 1e300]);
    assert_refused(attempt(on_cpu(0), &other), "another input");
}

#[test]
fn a_core_that_is_not_there_stops_every_thread() {
    let places = |_| Placement { sms: vec![on_cpu(0).sms[0], 100_000], ..on_cpu(0) };
    let mut fleet = Fleet::kmeans(&table(1, &[1.0]), "k=1", places, &[]);
    fleet.start(0);
    assert_refused(fleet.outcome(0), "cannot run on core 100000");
}

#[test]
fn each_thread_stays_on_its_core() {
    let device = probe(Backend::Cpu, 0).unwrap();
    assert_eq!((device.backend, device.cc), (Backend::Cpu, 0));
    let backwards = |_| Placement { sms: on_cpu(0).sms.into_iter().rev().collect(), ..on_cpu(0) };
    let input = table(1, &[0.0; 7]);
    let plan = roll_call(&input, "rounds=20 blocks=4");
    let output = Fleet::found(plan, &input, backwards, &[0]).finish().output;

    let cores = backwards(0).sms.into_iter().map(f64::from);
    let mut expected: Vec<_> = cores.flat_map(|core| [core, core, 20.0 * 7.0]).collect();
    expected.resize(4 * 3, -1.0);
    assert_eq!(output.values, expected);
}
