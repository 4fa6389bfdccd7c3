//! In place of the CUDA backend, where its feature is off.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use meshd_base::memory::{Pages, Shared};
use meshd_client::mailbox::Client;
use meshd_client::port::Ring;

use super::control::Control;
use super::{Device, Edition, Inputs, NoGpus, Placement, Plan};
use crate::programs::table::TableRef;

const ABSENT: &str = "this build has no CUDA backend: turn on its feature `cuda`";

pub(super) enum GpuProgram {}
pub(super) enum Loaded {}
pub(super) enum DeviceMemory {}
pub(super) type MappedMailbox = DeviceMemory;

impl DeviceMemory {
    pub(super) fn address(&self) -> usize {
        match *self {}
    }

    pub(super) fn read(&mut self, _: Range<usize>) -> Result<Vec<u8>> {
        match *self {}
    }
}

pub(super) fn probe(_: u32) -> Result<Device> {
    bail!(ABSENT)
}

pub(crate) fn check_free(_: u32) -> Result<()> {
    bail!(ABSENT)
}

pub(super) fn list() -> Result<Vec<meshd_client::control::Gpu>, NoGpus> {
    Err(NoGpus::Absent(ABSENT.into()))
}

impl GpuProgram {
    pub(super) unsafe fn new(
        _: &Placement,
        _: TableRef<'_>,
        _: &[Ring],
        _: &Arc<Control>,
    ) -> Result<Self> {
        bail!(ABSENT)
    }

    pub(super) unsafe fn load(
        &self,
        _: &Placement,
        _: &Plan,
        _: Inputs<'_>,
        _: &Pages,
    ) -> Result<Loaded> {
        match *self {}
    }

    pub(super) fn copy_of(&self, _: &[u8]) -> Result<DeviceMemory> {
        match *self {}
    }

    pub(super) unsafe fn map(&self, _: &Shared) -> Result<MappedMailbox> {
        match *self {}
    }

    pub(super) fn place_inputs(
        &self,
        _: &mut Loaded,
        _: &Plan,
        _: Inputs<'_>,
        _: &dyn Fn(usize) -> Range<usize>,
    ) -> Result<()> {
        match *self {}
    }

    pub(super) fn reside(
        &self,
        _: &Loaded,
        _: &Edition,
        _: TableRef<'_>,
        _: (&Client, Option<&Shared>),
        _: Duration,
        _: impl FnMut(),
    ) -> Result<()> {
        match *self {}
    }
}
