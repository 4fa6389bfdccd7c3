//! The CPU backend: the resident loop on one pinned thread for each core.

#![allow(unsafe_code)]

mod barrier;
pub(crate) mod fault;

use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mesh_core::mailbox::REPLY_OFFSET;
use meshd_base::memory::Pages;
use meshd_client::mailbox::Client;
use meshd_client::port::Ring;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use super::control::Control;
use super::events::EventRing;
use super::job::{Addresses, TICK, Workspace};
use super::records::Job;
use super::{Backend, Device, Placement, Plan};
use crate::programs::table::TableRef;
use barrier::Barrier;

/// A field's members often wait a little for each other. One that slept then would be the late one in the
/// next step, wherever an idle core wakes slowly, and so they would go on by turns.
const AWAKE: Duration = Duration::from_millis(2);

pub(super) fn probe() -> Result<Device> {
    let allowed =
        sched_getaffinity(Pid::from_raw(0)).context("cannot list this process's cores")?;
    let sms = (0..u32::try_from(CpuSet::count())?)
        .filter(|&core| allowed.is_set(core as usize) == Ok(true))
        .collect();
    Ok(Device { backend: Backend::Cpu, name: model_name().unwrap_or("CPU".into()), cc: 0, sms })
}

/// Arm's kernels give none.
fn model_name() -> Option<String> {
    let info = std::fs::read_to_string("/proc/cpuinfo").ok()?;
    let line = info.lines().find(|line| line.starts_with("model name"))?;
    Some(line.split_once(':')?.1.trim().into())
}

/// `mesh_cpu_job` in kernels/runtime/cpu.h.
#[repr(C)]
pub(super) struct CpuJob<'a, T> {
    pub team: &'a T,
    pub sync: extern "C" fn(&T),
    pub await_reply: Option<extern "C" fn(&T, u32) -> bool>,
    pub await_start: Option<extern "C" fn(&T)>,
    pub job: Job,
    pub look: Option<extern "C" fn(&T, u32)>,
}

impl<T> CpuJob<'_, T> {
    pub(super) fn address(&self) -> *const c_void {
        std::ptr::from_ref(self).cast()
    }
}

/// What the threads wait on.
struct Team<'a> {
    barrier: Barrier,
    control: &'a Control,
    client: &'a Client,
    stays_awake: bool,
    ports: &'a [Ring],
    recording: Option<&'a EventRing>,
}

extern "C" fn sync(team: &Team) {
    team.barrier.wait();
}

extern "C" fn await_reply(team: &Team, sequence: u32) -> bool {
    team.client.nudge();
    if team.stays_awake {
        let (began, reply) = (Instant::now(), team.client.memory().word(REPLY_OFFSET));
        while reply.load(Ordering::Relaxed) != sequence && began.elapsed() < AWAKE {
            thread::yield_now();
        }
    }
    let gives_up = || team.control.is_parked() || team.client.is_state_wanted(sequence);
    team.client.await_reply_unless(sequence, gives_up).unwrap_or(false)
}

/// The wait for the next reply tells of a park or the daemon's death.
extern "C" fn await_start(team: &Team) {
    let _ = team.client.await_start(Duration::MAX, || {
        // The step will copy from and to memory that is in no cache after a sleep.
        if let Some(recording) = team.recording {
            recording.prefetch_room();
            team.ports.iter().for_each(Ring::prefetch_newest);
        }
        team.control.is_parked()
    });
}

/// What one edition has of its own.
pub(super) struct Loaded {
    workspace: Workspace,
    memory: Pages,
}

impl Loaded {
    pub(super) fn new(cores: &[u32], plan: &Plan) -> Result<Self> {
        let workspace = Workspace::new(plan, cores.len(), true);
        let memory = Pages::new(workspace.bytes).with_context(|| {
            format!("cannot map {} MiB of working memory: raise `ulimit -v`", workspace.bytes >> 20)
        })?;
        Ok(Self { workspace, memory })
    }

    /// Runs the loop until it ends, and meanwhile calls `tick`.
    pub(super) fn reside(
        &self,
        placement: &Placement,
        edition: &super::Edition,
        (input, ports, control, client): (TableRef<'_>, &[Ring], &Control, &Client),
        recording: Option<&EventRing>,
        tick: impl FnMut(),
    ) -> Result<()> {
        let (plan, threads) = (&edition.plan, u32::try_from(placement.sms.len())?);
        let run = plan.program.cpu.run.context("a CUDA-only program needs a GPU")?;
        let addresses = Addresses {
            input: input.values.as_ptr().expose_provenance(),
            constants: plan.constants.as_ptr().expose_provenance(),
            workspace: self.memory.base().expose_provenance(),
            output: edition.output.base().expose_provenance(),
            control: control.page.base().expose_provenance(),
            mailbox: client.memory().base().expose_provenance(),
            ports: ports.iter().map(|ring| ring.memory().base().expose_provenance()).collect(),
        };
        let team = Team {
            barrier: Barrier::new(threads),
            control,
            client,
            stays_awake: plan.field.is_some(),
            ports,
            recording,
        };
        let job = Job::new(edition.id, plan, input, &self.workspace, &addresses);
        let job = CpuJob {
            team: &team,
            sync,
            await_reply: Some(await_reply),
            await_start: Some(await_start),
            job,
            look: None,
        };
        // SAFETY: the input and the mailbox match the plan, every buffer has the size that the plan
        // asked for and outlives the threads, and each thread has an index of its own.
        on_every_core(
            placement,
            control,
            |thread| unsafe { run(job.address(), thread, threads) },
            tick,
        )
    }
}

/// Runs `work` on every core or on none, since it waits for all. Meanwhile calls `tick`.
fn on_every_core(
    placement: &Placement,
    control: &Control,
    work: impl Fn(u32) + Sync,
    mut tick: impl FnMut(),
) -> Result<()> {
    let (all_pinned, work) = (&OnceLock::new(), &work);
    thread::scope(|scope| {
        // Each thread reports once whether it is pinned, and hangs up when it ends.
        let (report, reports) = mpsc::channel();
        let started = (0..).zip(&placement.sms).try_for_each(|(index, &core)| {
            let report = report.clone();
            let thread = move || {
                let _ = report.send(settle(core, placement.tuning.priority));
                if *all_pinned.wait() {
                    fault::traced(control, || work(index));
                }
            };
            thread::Builder::new()
                .name(format!("core {core}"))
                .spawn_scoped(scope, thread)
                .with_context(meshd_base::threads::shortage)?;
            reports.recv()?
        });
        drop(report);
        all_pinned.get_or_init(|| started.is_ok());
        started?;

        let _if_tick_panics = ParkOnPanic(control);
        while let Err(RecvTimeoutError::Timeout) = reports.recv_timeout(TICK) {
            tick();
        }
        Ok(())
    })
}

struct ParkOnPanic<'a>(&'a Control);

impl Drop for ParkOnPanic<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.0.set_parked(true);
        }
    }
}

fn settle(core: u32, priority: Option<u8>) -> Result<()> {
    crate::process::pin(&[core])
        .with_context(|| format!("cannot run on core {core}: leave it out of --sms"))?;
    priority.map_or(Ok(()), crate::process::set_priority)
}
