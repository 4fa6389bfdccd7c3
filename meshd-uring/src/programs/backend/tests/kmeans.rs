//! The numbers that `kmeans` gives.

use proptest::collection::vec;
use proptest::prelude::*;

use super::fleet::{Fleet, assert_same};
use super::{bits, data, on_cpu, plan, table};
use crate::programs::backend::Outcome;
use crate::programs::backend::program::BUILT_IN;
use crate::programs::table::Table;

fn kmeans(input: &Table, settings: &str) -> Outcome {
    Fleet::kmeans(input, settings, on_cpu, &[1]).finish()
}

fn map(input: &Table, change: impl Fn(usize, f64) -> f64) -> Table {
    let values = input.values.iter().enumerate().map(|(i, &x)| change(i % input.columns, x));
    Table { values: values.collect(), ..*input }
}

/// Lloyd's algorithm as a textbook has it. Its sums are exact only for small whole numbers.
fn textbook(input: &Table, k: usize) -> Outcome {
    let rows = || input.values.chunks(input.columns);
    let mut centroids: Vec<Vec<f64>> = rows().take(k).map(Vec::from).collect();
    for steps in 1.. {
        let before = centroids.clone();
        let nearest = |row: &[f64]| {
            let distance = |c: &usize| -> f64 {
                row.iter().zip(&before[*c]).map(|(x, y)| (x - y) * (x - y)).sum()
            };
            (0..k).min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap()
        };
        let labels: Vec<_> = rows().map(nearest).collect();
        for (cluster, centroid) in centroids.iter_mut().enumerate() {
            let own: Vec<_> = rows().zip(&labels).filter(|(_, label)| **label == cluster).collect();
            for (j, mean) in centroid.iter_mut().enumerate().filter(|_| !own.is_empty()) {
                *mean = own.iter().fold(0.0, |sum, (row, _)| sum + row[j]) / own.len() as f64;
            }
        }
        if centroids == before {
            return Outcome {
                output: table(input.columns, &centroids.concat()),
                steps,
                ..Outcome::default()
            };
        }
    }
    unreachable!()
}

#[test]
fn digits_agree_with_scikit_learn() {
    let (ours, theirs) = (kmeans(&data("digits.csv"), "k=10").output, data("digits-centroids.csv"));
    assert_eq!((ours.rows, ours.columns), (theirs.rows, theirs.columns));
    for (ours, theirs) in ours.values.iter().zip(&theirs.values) {
        assert!((ours - theirs).abs() < 1e-9, "{ours} is not {theirs}");
    }
}

#[test]
fn every_level_of_vector_instructions_gives_the_same_bits() {
    let input = map(&data("digits.csv"), |column, x| (x + column as f64).sqrt());
    let expected = kmeans(&input, "k=13");
    for build in (BUILT_IN[0].cpu_builds)() {
        let mut plan = plan("kmeans", &input, "k=13").unwrap();
        std::sync::Arc::get_mut(&mut plan).unwrap().program.cpu = build;
        assert_same(&Fleet::found(plan, &input, on_cpu, &[0]).finish(), &expected);
    }
}

#[test]
fn a_power_of_two_scales_the_centroids_exactly() {
    let digits = data("digits.csv");
    let plain = kmeans(&digits, "k=10").output;
    for scale in [2_f64.powi(-1000), 2_f64.powi(-60), 2_f64.powi(1019)] {
        let scaled = kmeans(&map(&digits, |_, x| x * scale), "k=10").output;
        assert_eq!(bits(&scaled), bits(&map(&plain, |_, x| x * scale)), "{scale}");
    }
}

#[test]
fn awkward_scales_keep_their_precision_and_their_bits() {
    let digits = data("digits.csv");
    let plain = kmeans(&digits, "k=10").output;
    // Columns 0, 32 and 39 of the digits are all zeros, so they take no part in the clustering.
    let changes: [fn(usize, f64) -> f64; 5] = [
        |_, x| x * 1e-300,
        |_, x| x * 1e300,
        |_, x| (x - 8.0) * 2e307,
        |_, x| x + 1e9,
        |column, x| if column == 32 { 1e300 } else { x * 1e-300 },
    ];
    for change in changes {
        let input = map(&digits, change);
        let outcome = kmeans(&input, "k=10");
        assert_same(&Fleet::kmeans(&input, "k=10", on_cpu, &[0, 1, 2]).finish(), &outcome);
        let tolerance = (change(1, 1.0) - change(1, 0.0)) * 1e-6;
        for (ours, expected) in outcome.output.values.iter().zip(map(&plain, change).values) {
            assert!((ours - expected).abs() <= tolerance, "{ours} is not {expected}");
        }
    }
}

#[test]
fn a_tiny_column_beside_a_huge_one_has_its_own_mean() {
    let (huge, tiny) = (2_f64.powi(900), 2_f64.powi(-900));
    let input = table(2, &[-huge, tiny, huge, 5.0 * tiny, -huge, 2.0 * tiny, huge, 6.0 * tiny]);
    assert_eq!(kmeans(&input, "k=2").output.values, [-huge, 1.5 * tiny, huge, 5.5 * tiny]);
}

#[test]
fn an_outlier_costs_the_other_clusters_nothing() {
    let input = table(1, &[1e100, 0.25, 10.0, 0.75, 11.0]);
    assert_eq!(kmeans(&input, "k=3").output.values, [1e100, 0.5, 10.5]);
}

#[test]
fn a_mean_is_exact_and_rounded_once() {
    let ulp = f64::EPSILON;
    let least = f64::from_bits(1);
    for (values, mean) in [
        (&[f64::MAX, 3.0, -f64::MAX][..], 1.0),
        (&[f64::MAX; 3], f64::MAX),
        (&[-0.1; 7], -0.1),
        (&[least, 3.0 * least], 2.0 * least),
        (&[1.0, -1.0], 0.0),
        // Halfway goes to the even neighbour, and the faintest excess goes up.
        (&[2.0, 2.0 + 2.0 * ulp, 0.0, 0.0], 1.0),
        (&[2.0, 2.0 + 2.0 * ulp, 1e-300, 0.0], 1.0 + ulp),
    ] {
        assert_eq!(kmeans(&table(1, values), "k=1").output.values, [mean], "{values:?}");
    }
}

#[test]
fn an_empty_cluster_stays_where_it_is() {
    // Ties go to the lowest index, so the second cluster starts with no rows, and wins them later.
    let input = table(1, &[1.0, 1.0, 7.0]);
    assert_eq!(kmeans(&input, "k=2 iterations=1").output.values, [3.0, 1.0]);
    assert_eq!(kmeans(&input, "k=2").output.values, [7.0, 1.0]);
}

#[test]
fn iterations_bounds_the_steps() {
    assert_eq!(kmeans(&data("digits.csv"), "k=10 iterations=3").steps, 3);
}

#[test]
fn members_may_outnumber_rows() {
    let mut fleet = Fleet::kmeans(&table(1, &[1.0, 4.0]), "k=1", on_cpu, &[0, 1, 2, 3, 4]);
    assert_eq!(fleet.finish().output.values, [2.5]);
}

/// Small steps beside large ones, which single precision cannot tell apart, and many ties.
fn close_calls() -> impl Strategy<Value = (Table, usize)> {
    let value = (-2..=2, -3..=3, prop::sample::select(&[0, 1 << 12, 1 << 25][..]))
        .prop_map(|(far, near, gap)| f64::from(far * gap + near));
    (1..6_usize, 1..70_usize).prop_flat_map(move |(columns, rows)| {
        let input = vec(value.clone(), rows * columns).prop_map(move |all| table(columns, &all));
        (input, 1..=rows.min(20))
    })
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_shortcut_changes_the_textbook_answer((input, k) in close_calls()) {
        assert_same(&kmeans(&input, &format!("k={k}")), &textbook(&input, k));
    }
}
