//! A worker of the queue.

use std::path::PathBuf;

use meshd_client::queue;
use pyo3::prelude::*;

use crate::error::raise;
use crate::waiting::{Exclusive, in_spells};

#[pyclass(frozen, module = "meshd._native")]
pub(crate) struct Worker(Exclusive<queue::Worker>);

#[pymethods]
impl Worker {
    #[new]
    fn new(py: Python<'_>, app: &str, dir: Option<PathBuf>) -> PyResult<Self> {
        let dir = dir.unwrap_or_else(meshd_client::default_dir);
        let worker = py.detach(|| queue::Worker::open(dir, app)).map_err(raise)?;
        Ok(Self(Exclusive::new(worker, "the worker was closed; open another")))
    }

    /// The task's batch, number, attempt and input.
    fn reserve(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<(u32, u64, u32, Vec<u8>)> {
        self.0.with(|worker| {
            let reserve = |spell| {
                worker
                    .reserve(Some(spell))
                    .map(|it| (it.batch, it.number, it.attempt, it.input.into()))
            };
            in_spells(py, timeout, reserve)?.map_err(raise)
        })
    }

    fn complete(&self, exit_code: u8, output: &[u8]) -> PyResult<()> {
        self.0.with(|worker| worker.complete(exit_code, output).map_err(raise))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.end(py)
    }
}
