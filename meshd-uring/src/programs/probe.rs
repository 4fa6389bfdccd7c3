//! Finding a member's devices in a helper process, so that the daemon never loads the CUDA driver.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use meshd_base::user_text::note;
use meshd_client::control::{Gpu, frame};
use serde::{Deserialize, Serialize};

use super::backend::{self, Backend, Device, NoGpus};
use crate::process;

/// How long to wait for a driver that is still starting. `mesh up` gives a daemon a minute.
pub(crate) const DRIVER_START: Duration = Duration::from_secs(45);
const RETRY: Duration = Duration::from_secs(1);

/// Every visible GPU, and for each that was examined whether programs can run on it.
type Found = Result<(Vec<Gpu>, Vec<(u32, Result<Device, String>)>), NoGpus>;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Question {
    /// The one GPU to examine, in place of all.
    pub only: Option<u32>,
    /// Whether to rule out a GPU that another process has to itself. Trying one keeps others off it
    /// for a moment, so this is only for whoever chooses the backend.
    pub must_be_free: bool,
}

/// What CUDA has on this machine.
pub(crate) struct Survey(Found);

impl Survey {
    /// `timeout` is for a driver that is still starting.
    pub(crate) fn take(question: Question, timeout: Duration) -> Result<Self> {
        let start = Instant::now();
        let mut found = ask_helper(question)?;
        if let Err(NoGpus::NotYet(cause)) = &found
            && !timeout.is_zero()
        {
            log(&format!("trying again for {timeout:?}: {cause}"));
        }
        while matches!(found, Err(NoGpus::NotYet(_))) && start.elapsed() < timeout {
            std::thread::sleep(RETRY);
            // A process that has failed to start CUDA may never succeed.
            found = ask_helper(question)?;
        }
        Ok(Self(found))
    }

    /// For a member that wants no GPU.
    pub(crate) fn skipped() -> Self {
        Self(Ok(Default::default()))
    }

    /// Those for jobs and tasks, which may be unfit for programs.
    pub(crate) fn gpus(&self) -> Result<&[Gpu], &NoGpus> {
        self.0.as_ref().map(|(gpus, _)| &gpus[..])
    }

    /// Each GPU that was examined, or why programs cannot run on it.
    pub(crate) fn devices(&self) -> &[(u32, Result<Device, String>)] {
        self.0.as_ref().map_or(&[], |(_, devices)| devices)
    }

    /// The GPUs that programs run on. With no `backend` that may be none, and the log says why.
    pub(crate) fn usable(&self, backend: Option<Backend>) -> Result<Vec<(u32, Device)>> {
        match (&self.0, backend) {
            (Err(cause), Some(Backend::Cuda)) => return Err(anyhow!("{cause}")),
            (Err(NoGpus::Absent(_)), _) | (Ok(_), Some(Backend::Cpu)) => return Ok(Vec::new()),
            (Err(cause), _) => log(&format!("going on with no GPU: {cause}")),
            (Ok(_), _) => {}
        }
        let (mut usable, mut causes) = (Vec::new(), Vec::new());
        for (ordinal, device) in self.devices() {
            match device {
                Ok(device) => usable.push((*ordinal, device.clone())),
                Err(cause) => causes.push((ordinal, cause)),
            }
        }
        if usable.is_empty() && backend == Some(Backend::Cuda) {
            return Err(anyhow!("{}", causes.first().context("CUDA sees no GPU")?.1));
        }
        for (ordinal, cause) in causes {
            log(&format!("no program will run on GPU {ordinal}: {cause}"));
        }
        Ok(usable)
    }
}

/// A daemon's log, or the terminal of the command that starts a fleet here.
fn log(line: &str) {
    note(&format!("mesh: {line}"));
}

fn ask_helper(question: Question) -> Result<Found> {
    let mut helper = process::command(process::PROBE);
    let helper = helper.arg(serde_json::to_string(&question)?).stderr(Stdio::inherit());
    let output = helper.output().context("cannot start a process; raise `ulimit -u`")?;
    frame::read(&output.stdout[..]).with_context(|| {
        format!(
            "looking for a GPU crashed ({}); check the driver, or use --backend cpu --gpus none",
            output.status
        )
    })
}

/// The helper's side.
pub(crate) fn main() -> Result<()> {
    process::end_with_parent(rustix::process::Signal::KILL)?;
    let Question { only, must_be_free } =
        serde_json::from_str(&std::env::args().nth(1).unwrap_or_default())?;
    let examine = |ordinal| {
        let is_free = if must_be_free { backend::check_free(ordinal) } else { Ok(()) };
        let device = is_free.and_then(|()| backend::probe(Backend::Cuda, ordinal));
        (ordinal, device.map_err(|error| format!("{error:#}")))
    };
    let found: Found = backend::gpus().map(|gpus| {
        let devices = match only {
            Some(ordinal) => vec![examine(ordinal)],
            None => gpus.iter().map(|gpu| examine(gpu.ordinal)).collect(),
        };
        (gpus, devices)
    });
    Ok(frame::write(std::io::stdout(), &found)?)
}

/// Both ends are one program, so unlike other samples these may change with it.
#[test]
fn the_messages_are_as_released() {
    use golden::{check, message};

    check("probe.txt", &[("question", message::<Question>), ("answer", message::<Found>)]);
}
