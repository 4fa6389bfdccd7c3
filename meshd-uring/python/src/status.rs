//! The status block, as the fields of the package's dataclasses.

use std::path::PathBuf;

use meshd_client::MemberSet;
use meshd_client::status::{
    BACKEND_CUDA, Block, GroupRecord, MemberRecord, STATE_NAMES, TailRecord, unpad,
};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::error::raise;
use crate::ids;

macro_rules! dict {
    ($py:expr; $($key:ident: $value:expr),* $(,)?) => {{
        let dict = PyDict::new($py);
        $(dict.set_item(stringify!($key), $value)?;)*
        Ok(dict)
    }};
}

#[pyfunction]
pub(crate) fn read_status(py: Python<'_>, dir: Option<PathBuf>) -> PyResult<Bound<'_, PyDict>> {
    let dir = dir.unwrap_or_else(meshd_client::default_dir);
    let status = py.detach(|| Block::open(dir)?.read()).map_err(raise)?;
    let members = status.members.iter().enumerate().map(|(id, record)| member(py, id, record));
    let groups = status.groups.iter().map(|record| group(py, record));
    dict! { py;
        id: status.id.index(),
        pid: status.pid,
        view: status.view.map_or(0, |(view, _)| view.number),
        quorum: status.quorum,
        waiting_for: status.waiting_for.map(u32::from),
        members: members.collect::<PyResult<Vec<_>>>()?,
        groups: groups.collect::<PyResult<Vec<_>>>()?,
        tails: status.tails.iter().map(|record| tail(py, record)).collect::<PyResult<Vec<_>>>()?,
        worst_stall_us: status.worst_stall.as_secs_f64() * 1e6,
    }
}

fn member<'py>(py: Python<'py>, id: usize, record: &MemberRecord) -> PyResult<Bound<'py, PyDict>> {
    let backend = if record.backend & 0xff == BACKEND_CUDA { "cuda" } else { "cpu" };
    // The record of a member that was never met is all zeros, which is also CUDA's code.
    let was_met = record.state != 0 || !unpad(&record.arch).is_empty();
    dict! { py;
        id: id,
        state: STATE_NAMES.get(record.state as usize).unwrap_or(&"unknown"),
        cc: record.cc,
        sms: record.sms,
        sms_total: record.sms_total,
        blocks_per_sm: record.blocks_per_sm,
        rtt_us: record.rtt_us,
        wait_us: record.wait_us,
        rounds: record.rounds,
        round: record.round,
        gpu: unpad(&record.gpu),
        arch: unpad(&record.arch),
        host: unpad(&record.host),
        backend: was_met.then_some(backend),
    }
}

fn group<'py>(py: Python<'py>, record: &GroupRecord) -> PyResult<Bound<'py, PyDict>> {
    dict! { py;
        name: unpad(&record.name),
        epoch: record.epoch,
        round: record.round,
        participants: ids(py, MemberSet::from_bits(record.participants))?,
        owing: ids(py, MemberSet::from_bits(record.owing))?,
        waited_us: record.waited_ns / 1000,
        period_us: (record.period_ns > 0).then(|| micros(record.period_ns)),
    }
}

fn tail<'py>(py: Python<'py>, record: &TailRecord) -> PyResult<Bound<'py, PyDict>> {
    dict! { py;
        group: unpad(&record.group),
        member: record.member,
        ended: record.ended != 0,
        rounds: record.rounds,
        missed: record.missed,
        worst_us: micros(record.worst_ns),
        worst_round: record.worst_round,
        worst_computing_us: micros(record.worst_computing_ns),
        computing_us: micros(record.computing_ns / record.rounds.max(1)),
        transit_us: micros(record.transit_ns / record.rounds.max(1)),
        histogram: PyTuple::new(py, record.histogram)?,
    }
}

fn micros(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e3
}
