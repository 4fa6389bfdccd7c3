//! One end of a port.

#![allow(unsafe_code)]

use std::path::PathBuf;

use meshd_client::port::{self, End, Shape};
use pyo3::prelude::*;

use crate::arguments::{refuse, size};
use crate::buffer::Buffer;
use crate::error::raise;
use crate::waiting::{Exclusive, in_spells};

#[pyclass(frozen, module = "meshd._native")]
pub(crate) struct Port {
    #[pyo3(get)]
    record_len: usize,
    #[pyo3(get)]
    slots: usize,
    port: Exclusive<port::Port>,
}

#[pymethods]
impl Port {
    /// With a `record_len`, it makes the port.
    #[new]
    fn new(
        py: Python<'_>,
        name: &str,
        end: &str,
        record_len: Option<i64>,
        slots: Option<i64>,
        dir: Option<PathBuf>,
    ) -> PyResult<Self> {
        let end = match end {
            "writer" => End::Writer,
            "reader" => End::Reader,
            "provisional_reader" => End::ProvisionalReader,
            _ => {
                return refuse(format!(
                    "there is no end {end:?}; choose writer, reader or provisional_reader"
                ));
            }
        };
        let shape = match (record_len.map(size).transpose()?.map(Shape::new), slots) {
            (Some(shape), Some(slots)) => Some(shape.with_slots(size(slots)?)),
            (None, Some(_)) => {
                return refuse("slots is for a new port; give record_len too".into());
            }
            (shape, None) => shape,
        };
        let dir = dir.unwrap_or_else(meshd_client::default_dir);
        let reach = || match shape {
            Some(shape) => port::Port::create(dir, name, end, shape),
            None => port::Port::open(dir, name, end),
        };
        let port = py.detach(reach).map_err(raise)?;
        let Shape { record_len, slots, .. } = port.shape();
        Ok(Self {
            record_len,
            slots,
            port: Exclusive::new(port, "the port was closed; open it anew"),
        })
    }

    fn write(&self, record: &Bound<'_, PyAny>, round: Option<u64>) -> PyResult<bool> {
        let record = self.fitting(Buffer::of(record, "record")?)?;
        self.port.with(|port| {
            let round = round.unwrap_or_else(|| port.counts().offered);
            // SAFETY: we hold the buffer, and the GIL.
            port.write(round, unsafe { &*record.bytes() }).map_err(raise)
        })
    }

    /// The record's sequence number and round.
    fn read(&self, out: &Bound<'_, PyAny>) -> PyResult<Option<(u64, u64)>> {
        let out = self.fitting(Buffer::writable(out, "out")?)?;
        // SAFETY: we hold the buffer, and the GIL.
        let record =
            self.port.with(|port| port.read(unsafe { &mut *out.bytes() }).map_err(raise))?;
        Ok(record.map(|record| (record.sequence, record.round)))
    }

    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        self.port
            .with(|port| in_spells(py, timeout, |spell| port.wait(Some(spell)))?.map_err(raise))
    }

    fn counts(&self) -> PyResult<(u64, u64, u64, u64)> {
        let counts = self.port.with(|port| Ok(port.counts()))?;
        Ok((counts.offered, counts.overruns, counts.voided, counts.unread))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.port.end(py)
    }
}

impl Port {
    fn fitting(&self, buffer: Buffer) -> PyResult<Buffer> {
        match (buffer.bytes().len(), self.record_len) {
            (given, wanted) if given == wanted => Ok(buffer),
            (given, wanted) => refuse(format!(
                "the port's records have {wanted} bytes, not {given}; pass an array of that size"
            )),
        }
    }
}
