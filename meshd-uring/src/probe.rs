//! Finding a member's device in a helper process, so that the daemon never loads the CUDA driver.

use std::process::Stdio;

use anyhow::{Context, Result};

use crate::control::{Gpu, message};
use crate::process;
use crate::resident::{self, Backend, Device};

/// The device for programs, and if `lists` all GPUs. With no `backend` the device is CUDA's if
/// there is one, and otherwise the CPU.
pub(crate) fn devices(
    backend: Option<Backend>,
    ordinal: u32,
    lists: bool,
) -> Result<(Device, Vec<Gpu>)> {
    if backend == Some(Backend::Cpu) && !lists {
        return Ok((resident::probe(backend, ordinal)?, Vec::new()));
    }
    let mut helper = process::command(process::PROBE);
    let helper = helper.arg(serde_json::to_string(&(backend, ordinal))?).stderr(Stdio::inherit());
    let output = helper.output().context("cannot start a helper process")?;
    let found: Result<(Device, Vec<Gpu>), String> = message::read(&output.stdout[..]).with_context(|| {
        format!(
            "looking for a GPU crashed ({}); check the driver, or use --backend cpu --gpus none",
            output.status
        )
    })?;
    found.map_err(anyhow::Error::msg)
}

/// The helper's side.
pub(crate) fn main() -> Result<()> {
    process::end_with_parent(rustix::process::Signal::KILL)?;
    let (backend, ordinal) = serde_json::from_str(&std::env::args().nth(1).unwrap_or_default())?;
    let found = resident::probe(backend, ordinal).map(|device| (device, resident::gpus()));
    let found = found.map_err(|error| format!("{error:#}"));
    Ok(message::write(std::io::stdout(), &found)?)
}
