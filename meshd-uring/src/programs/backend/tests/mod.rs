//! Resident programs against scripted daemons.

#[cfg(feature = "cuda")]
mod cuda;
mod fleet;
mod kmeans;
mod planning;
#[cfg(feature = "cuda")]
mod ptx;
mod rounds;
#[cfg(feature = "cuda")]
mod stand_in;

use std::path::Path;
use std::sync::Arc;

use super::program::ROLL_CALL;
use super::{Backend, Package, Placement, Plan, Settings, probe};
use crate::programs::table::Table;

fn data(name: &str) -> Table {
    Table::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data").join(name), None)
        .unwrap()
}

fn table(columns: usize, values: &[f64]) -> Table {
    Table { rows: values.len() / columns, columns, values: values.into() }
}

/// `"k=2 iterations=1"` as the command line passes it on.
fn settings(text: &str) -> Settings {
    let pairs = text.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    pairs.map(|(key, value)| (key.into(), value.into())).collect::<Vec<_>>().into()
}

fn plan(program: &str, input: &Table, text: &str) -> anyhow::Result<Arc<Plan>> {
    super::plan(&Package::built_in(program), input.borrowed(), &[], &settings(text)).map(Arc::new)
}

fn roll_call(input: &Table, text: &str) -> Arc<Plan> {
    Plan::new(&ROLL_CALL, input.borrowed(), &[], &settings(text)).unwrap().into()
}

fn bits(table: &Table) -> Vec<u64> {
    table.values.iter().map(|value| value.to_bits()).collect()
}

/// Even members get up to three cores and odd ones get one, so that their threads differ.
fn on_cpu(member: usize) -> Placement {
    let mut sms = probe(Backend::Cpu, 0).unwrap().sms;
    sms.truncate(if member.is_multiple_of(2) { 3 } else { 1 });
    Placement {
        backend: Backend::Cpu,
        device: 0,
        sms,
        blocks_per_sm: 1,
        tuning: Default::default(),
    }
}

#[track_caller]
fn assert_refused<T>(result: anyhow::Result<T>, expected: &str) {
    let message = format!("{:#}", result.err().expect("it should fail"));
    assert!(message.contains(expected) && !message.contains('\n'), "{message}");
}
