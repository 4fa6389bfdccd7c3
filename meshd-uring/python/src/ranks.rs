//! Groups of ranks. Memory comes as addresses, since a tensor has no buffer protocol. The package's Python
//! code vouches for them.

#![allow(unsafe_code)]

use std::path::PathBuf;
use std::time::Duration;

use meshd_client::Error;
use meshd_client::ranks::{self, Call, Operation, RankSpec, Span};
use pyo3::prelude::*;

use crate::error::raise;
use crate::tensor::plain_span;
use crate::waiting::Exclusive;

/// Its name, its rank and size unless they are the job's, its directory, and its two timeouts.
type Spec = (String, Option<(u32, u32)>, Option<PathBuf>, Option<f64>, Option<f64>);
/// An address and a length each.
type Spans = Vec<(usize, usize)>;
/// Its kind, reduction, element, rank and tag, and then its inputs and outputs.
type RawCall = (u32, u32, u32, Option<u32>, u64, Spans, Spans);

fn spec((name, place, dir, timeout, start_timeout): Spec) -> Result<RankSpec, Error> {
    let mut spec = match place {
        Some((rank, size)) => RankSpec::new(&name, rank, size),
        None => RankSpec::of_job(&name)?,
    };
    spec.dir = dir.unwrap_or(spec.dir);
    (spec.timeout, spec.start_timeout) = (time(timeout), time(start_timeout));
    spec.is_interrupted = || {
        let check = |py: Python<'_>| py.check_signals().map_err(|error| error.restore(py)).is_err();
        Python::try_attach(check).unwrap_or(false)
    };
    Ok(spec)
}

/// One that is too long to count never passes.
fn time(seconds: Option<f64>) -> Option<Duration> {
    Duration::try_from_secs_f64(seconds?.max(0.0)).ok()
}

/// # Safety
/// The memory is the call's for as long as it is in flight.
unsafe fn call<'a>(
    (kind, reduction, element, rank, tag, inputs, outputs): RawCall,
) -> Result<Call<'a>, Error> {
    let operation = Operation::from_codes(kind, (reduction, element), rank, tag)?;
    let span = |(address, len)| Span { start: std::ptr::with_exposed_provenance_mut(address), len };
    let [inputs, outputs] = [inputs, outputs].map(|spans| spans.into_iter().map(span).collect());
    // SAFETY: the caller's promise.
    Ok(unsafe { Call::from_spans(operation, inputs, outputs) })
}

/// Runs `work` without the GIL. An exception that a signal's handler has raised meanwhile comes first.
fn detached<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T, Error> + Send,
) -> PyResult<T> {
    let worked = py.detach(work);
    PyErr::take(py).map_or_else(|| worked.map_err(raise), Err)
}

#[pyclass(frozen, weakref, module = "meshd._native")]
pub(crate) struct FixedGroup(ranks::FixedGroup);

#[pymethods]
impl FixedGroup {
    #[new]
    fn new(py: Python<'_>, asked: Spec) -> PyResult<Self> {
        detached(py, || ranks::FixedGroup::join(&spec(asked)?).map(Self))
    }

    #[getter]
    fn rank(&self) -> u32 {
        self.0.rank()
    }

    #[getter]
    fn size(&self) -> u32 {
        self.0.size()
    }

    fn subgroup(&self, name: &str, ranks: Vec<u32>) -> PyResult<Self> {
        self.0.subgroup(name, &ranks).map(Self).map_err(raise)
    }

    fn run(&self, py: Python<'_>, raw: RawCall, timeout: Option<f64>) -> PyResult<(u32, usize)> {
        // SAFETY: the package holds the memory until this returns, and the call ends before.
        let run = || unsafe { self.0.start_quietly(call(raw)?) }?.wait_as(time(timeout), true);
        detached(py, run).map(|completed| (completed.source, completed.len))
    }

    /// As `run`, from one tensor to another. It does nothing unless both are plain.
    fn run_if_plain(
        &self,
        kind: u32,
        arithmetic: (u32, u32),
        output: &Bound<'_, PyAny>,
        input: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<bool> {
        let Some(from) = plain_span(input)? else { return Ok(false) };
        let to = if output.is(input) { Some(from) } else { plain_span(output)? };
        let Some(to) = to else { return Ok(false) };
        detached(input.py(), || {
            let operation = Operation::from_codes(kind, arithmetic, None, 0)?;
            // SAFETY: the caller holds both tensors until this returns, and the call ends before.
            let pending =
                unsafe { self.0.start_quietly(Call::from_spans(operation, vec![from], vec![to])) };
            pending?.wait_as(time(timeout), true).map(|_| true)
        })
    }

    /// `memory` is whatever keeps the call's memory alive.
    fn start(&self, py: Python<'_>, raw: RawCall, memory: Py<PyAny>) -> PyResult<Pending> {
        // SAFETY: `memory` outlives the call.
        let call = detached(py, || unsafe { self.0.start(call(raw)?) })?;
        Ok(Pending { call, _memory: memory })
    }

    fn leave(&self, py: Python<'_>, cleanly: bool) {
        py.detach(|| self.0.leave(cleanly));
    }
}

#[pyclass(frozen, weakref, module = "meshd._native")]
pub(crate) struct Pending {
    /// First, so that it is given up before its memory goes.
    call: ranks::Pending,
    _memory: Py<PyAny>,
}

#[pymethods]
impl Pending {
    fn is_done(&self) -> bool {
        self.call.is_done()
    }

    fn wait(&self, py: Python<'_>, timeout: Option<f64>, spins: bool) -> PyResult<(u32, usize)> {
        let completed = detached(py, || self.call.wait_as(time(timeout), spins))?;
        Ok((completed.source, completed.len))
    }
}

#[pyclass(frozen, weakref, module = "meshd._native")]
pub(crate) struct ElasticGroup(Exclusive<ranks::ElasticGroup>);

impl ElasticGroup {
    fn look<T>(&self, look: impl FnOnce(&ranks::ElasticGroup) -> T) -> PyResult<T> {
        self.0.with(|group| Ok(look(group)))
    }
}

#[pymethods]
impl ElasticGroup {
    /// Without a `state`, the caller hands it over.
    #[new]
    fn new(py: Python<'_>, asked: Spec, state: Option<&[u8]>) -> PyResult<Self> {
        let group = detached(py, || match state {
            Some(state) => ranks::ElasticGroup::join(&spec(asked)?, state.into()),
            None => ranks::ElasticGroup::join_bare(&spec(asked)?),
        })?;
        Ok(Self(Exclusive::new(group, "the group was left; join it anew")))
    }

    fn enter(&self, py: Python<'_>) -> PyResult<()> {
        self.0.with(|group| detached(py, || group.enter()))
    }

    /// It stays there for as long as this object lives.
    fn state_address(&self) -> PyResult<usize> {
        self.0.with(|group| Ok(group.state().as_mut_ptr().expose_provenance()))
    }

    fn hand_over(&self, py: Python<'_>) -> PyResult<()> {
        self.0.with(|group| detached(py, || group.hand_over()))
    }

    fn run(&self, py: Python<'_>, raw: Vec<RawCall>) -> PyResult<Vec<u32>> {
        self.0.with(|group| {
            detached(py, || {
                // SAFETY: the package holds the memory until this returns, and the calls end before.
                let calls = raw.into_iter().map(|raw| unsafe { call(raw) });
                Ok(group.run(calls.collect::<Result<Vec<_>, _>>()?)?.into())
            })
        })
    }

    fn enter_bare(&self, py: Python<'_>) -> PyResult<()> {
        self.0.with(|group| detached(py, || group.enter_bare()))
    }

    fn has_state(&self) -> PyResult<bool> {
        self.look(ranks::ElasticGroup::has_state)
    }

    fn has_newcomers(&self) -> PyResult<bool> {
        self.look(ranks::ElasticGroup::has_newcomers)
    }

    fn present(&self) -> PyResult<Vec<u32>> {
        self.look(ranks::ElasticGroup::present)
    }

    fn missing(&self) -> PyResult<u32> {
        self.look(ranks::ElasticGroup::missing)
    }

    fn everyone(&self) -> PyResult<FixedGroup> {
        self.look(|group| FixedGroup(group.everyone()))
    }

    fn hand_over_group(&self) -> PyResult<Option<(FixedGroup, u32)>> {
        self.look(|group| group.hand_over_group().map(|(group, donor)| (FixedGroup(group), donor)))
    }

    fn vote(&self, py: Python<'_>, is_done: bool, timeout: Option<f64>) -> PyResult<bool> {
        self.0.with(|group| detached(py, || group.vote_within(time(timeout), is_done, true)))
    }

    fn leave(&self, cleanly: bool) -> PyResult<()> {
        self.look(|group| group.leave(cleanly))
    }
}
