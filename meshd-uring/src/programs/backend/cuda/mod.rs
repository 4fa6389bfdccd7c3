//! The CUDA backend: a launch, after which the kernel speaks to the mailbox itself.

#![allow(unsafe_code)]

pub(super) mod check;
mod driver;
mod gpu;
mod inputs;
mod jit;
mod residents;
mod seating;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use mesh_core::mailbox::REQUEST_OFFSET;
use meshd_base::memory::{Pages, Shared};
use meshd_client::mailbox::Client;
use meshd_client::port::Ring;

use super::control::Control;
use super::job::{Addresses, TICK, Workspace, step_under_way};
use super::records::{Chart, ControlWords, Job};
use super::{Edition, Inputs, Placement, Plan, Program};
use crate::programs::table::TableRef;
pub(crate) use gpu::check_free;
use gpu::{Buffer, Code, Gpu, Kernel, Mapped, argument};
pub(super) use gpu::{list, probe};
use inputs::DeviceInputs;
use residents::{Launch, Residents, Resource};
use seating::Seating;

/// How long after a request the host thread keeps watching without sleeping.
const ALERT: Duration = Duration::from_micros(500);
/// Its sleep after that, and so the most that it adds to a step that is already this long.
const NAP: Duration = Duration::from_micros(50);
/// The least time that a dismissed kernel gets to reach a mailbox wait.
const PARK_LIMIT: Duration = Duration::from_secs(5);
const KERNEL: &str = "mesh_resident";

/// What a program keeps on the GPU through all its editions.
pub(super) struct GpuProgram {
    /// The input, the control page and the ports.
    kept: Resource<(Buffer, Mapped, Vec<Mapped>)>,
    control: Arc<Control>,
    residents: Arc<Residents>,
}

/// What one edition has of its own.
pub(super) struct Loaded {
    seat: Resource<Arc<LoadedKernel>>,
    inputs: Option<Resource<DeviceInputs>>,
}

/// Memory on the GPU that outlasts editions.
pub(super) struct DeviceMemory(Resource<Buffer>);

impl DeviceMemory {
    pub(super) fn address(&self) -> usize {
        self.0.address()
    }

    pub(super) fn read(&mut self, range: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; range.len()];
        self.0.change(|buffer| buffer.read(range.start, &mut bytes)).map(|()| bytes)
    }
}

pub(super) struct MappedMailbox(Resource<Mapped>);

impl MappedMailbox {
    pub(super) fn address(&self) -> usize {
        self.0.address
    }
}

pub(super) struct LoadedKernel {
    code: Code,
    seating: Seating,
    constants: Buffer,
    workspace: (Workspace, Buffer),
    output: Mapped,
    /// A loop from the first release does not say so.
    says_when_seated: bool,
}

impl LoadedKernel {
    /// # Safety
    /// All that `job` names stays valid until the kernel has ended.
    unsafe fn launch(&self, job: &Job) -> Result<()> {
        let arguments = [argument(job), argument(&self.seating.chart)];
        // SAFETY: these are its parameters, and the caller's promise.
        unsafe { self.code.launch(&self.code.kernel(KERNEL)?, self.seating.blocks, &arguments) }
    }
}

impl GpuProgram {
    /// # Safety
    /// It is dropped before `ports`.
    pub(super) unsafe fn new(
        placement: &Placement,
        input: TableRef<'_>,
        ports: &[Ring],
        control: &Arc<Control>,
    ) -> Result<Self> {
        let residents = Residents::of(placement.device)?;
        let kept = residents.allocate(|| {
            // SAFETY: `Self` keeps the page, and drops it later.
            let mapped = unsafe { Mapped::new(control.page.base(), size_of::<ControlWords>()) }?;
            // SAFETY: the caller's promise.
            let map =
                |ring: &Ring| unsafe { Mapped::new(ring.memory().base(), ring.memory().len()) };
            Ok((
                Buffer::copy_of(input.values)?,
                mapped,
                ports.iter().map(map).collect::<Result<_>>()?,
            ))
        })?;
        Ok(Self { kept, control: control.clone(), residents })
    }

    /// # Safety
    /// What it returns is dropped before `output`.
    pub(super) unsafe fn load(
        &self,
        placement: &Placement,
        plan: &Plan,
        inputs: Inputs<'_>,
        output: &Pages,
    ) -> Result<Loaded> {
        let gpu = &self.residents.gpu;
        // It takes up to a second, for which no program should be parked.
        let (machine_code, refusal) = machine_code(gpu, &plan.program)?;
        let seat = self.residents.allocate(|| {
            let code = Code::load(&machine_code).map_err(|error| match refusal {
                Some(refusal) => {
                    refusal.context(format!("its machine code does not load ({error})"))
                }
                None => error,
            })?;
            let kernel = code.kernel(KERNEL)?;
            let says_when_seated = self.rehearse(&code, &kernel)?;
            let seats_per_sm = match placement.blocks_per_sm {
                // The first release's barrier empties the cache of every other block on its SM.
                0 if !says_when_seated => 1,
                0 => kernel.blocks_per_sm,
                chosen => chosen,
            };
            let seating = Seating::new(gpu, &code, &kernel, &placement.sms, seats_per_sm)?;
            let workspace = Workspace::new(plan, 1, false);
            let (constants, memory) =
                (Buffer::copy_of(&plan.constants)?, Buffer::zeroed(workspace.bytes)?);
            // SAFETY: the caller's promise.
            let output = unsafe { Mapped::new(output.base(), output.size()) }?;
            let workspace = (workspace, memory);
            Ok(Arc::new(LoadedKernel {
                code,
                seating,
                constants,
                workspace,
                output,
                says_when_seated,
            }))
        });
        let mut loaded = Loaded { seat: seat?, inputs: None };
        if !plan.used_inputs.is_empty() {
            loaded.inputs = Some(self.residents.allocate(|| DeviceInputs::new(plan, inputs))?);
        }
        Ok(loaded)
    }

    pub(super) fn copy_of(&self, bytes: &[u8]) -> Result<DeviceMemory> {
        self.residents.allocate(|| Buffer::copy_of(bytes)).map(DeviceMemory)
    }

    /// # Safety
    /// What it returns is dropped before `mailbox`.
    pub(super) unsafe fn map(&self, mailbox: &Shared) -> Result<MappedMailbox> {
        // SAFETY: the caller's promise.
        self.residents
            .allocate(|| unsafe { Mapped::new(mailbox.base(), mailbox.len()) })
            .map(MappedMailbox)
    }

    /// Between two launches. `share` picks this member's from so many rows.
    pub(super) fn place_inputs(
        &self,
        loaded: &mut Loaded,
        plan: &Plan,
        inputs: Inputs<'_>,
        share: &dyn Fn(usize) -> Range<usize>,
    ) -> Result<()> {
        let on_device = loaded.inputs.as_mut().expect("it has inputs to share");
        on_device.change(|on_device| on_device.place(plan, inputs, share))
    }

    /// A first launch may have to wait for other kernels, as the driver finds it memory. So it is
    /// made while all are parked, with no seats. Returns whether the loop says when it is seated.
    fn rehearse(&self, code: &Code, kernel: &Kernel) -> Result<bool> {
        let job = Job { control: self.kept.1.address, ..Job::default() };
        self.control.seated.store(0, Ordering::Release);
        // SAFETY: these are its parameters, and with no seats it touches only that page.
        unsafe { code.launch(kernel, 1, &[argument(&job), argument(&Chart::default())]) }?;
        code.synchronize()?;
        Ok(self.control.seated.load(Ordering::Acquire) != 0)
    }

    /// Runs the kernel until it ends, and meanwhile calls `tick`.
    pub(super) fn reside(
        &self,
        Loaded { seat, inputs }: &Loaded,
        edition: &Edition,
        input: TableRef<'_>,
        (client, recording): (&Client, Option<&Shared>),
        step_limit: Duration,
        tick: impl FnMut(),
    ) -> Result<()> {
        // SAFETY: the caller owns both mappings, and they outlive this call.
        let map = |memory: &Shared| unsafe { Mapped::new(memory.base(), memory.len()) };
        let mapped = self
            .residents
            .allocate(|| Ok((map(client.memory())?, recording.map(map).transpose()?)))?;
        let (mailbox, recording) = &*mapped;
        self.control
            .recording
            .store(recording.as_ref().map_or(0, |it| it.address), Ordering::Release);
        let addresses = Addresses {
            input: self.kept.0.address(),
            constants: seat.constants.address(),
            workspace: seat.workspace.1.address(),
            output: seat.output.address,
            control: self.kept.1.address,
            mailbox: mailbox.address,
            ports: self.kept.2.iter().map(|port| port.address).collect(),
        };
        self.control.inputs.store(inputs.as_ref().map_or(0, |it| it.address()), Ordering::Release);
        let job = Job::new(edition.id, &edition.plan, input, &seat.workspace.0, &addresses);
        let launch = Launch { seat: Arc::clone(seat), job, control: self.control.clone() };
        let unless_it_leaves = Dismissal(&self.control);
        // SAFETY: all that the job names is ours, the edition's or `mapped`. Either the kernel has
        // left when we return, or it is dismissed, and dropping `mapped` then parks it for good.
        unsafe { self.residents.launch(launch) }?;
        thread::scope(|scope| self.attend(scope, seat, client, step_limit, tick))?;
        std::mem::forget(unless_it_leaves);
        Ok(())
    }

    /// Makes the system calls that the kernel cannot, until it has ended.
    fn attend<'scope>(
        &'scope self,
        scope: &'scope thread::Scope<'scope, '_>,
        seat: &Arc<LoadedKernel>,
        client: &Client,
        step_limit: Duration,
        mut tick: impl FnMut(),
    ) -> Result<()> {
        let request = client.memory().word(REQUEST_OFFSET);
        let (mut seen, mut seen_at) = (None, Instant::now());
        let (mut ticked_at, mut waited_at, mut dismissal) = (seen_at, seen_at, None);
        let mut relaunch: Option<ScopedJoinHandle<Result<()>>> = None;
        loop {
            let now = Instant::now();
            let news = Some((request.load(Ordering::Acquire), client.state_lags()));
            if news != seen {
                (seen, seen_at) = (news, now);
                client.nudge();
            }
            let (is_tick, has_ended) = (now - ticked_at >= TICK, self.control.ending().is_some());
            if (is_tick || has_ended) && self.residents.has_left(seat)? {
                return Ok(());
            }
            if is_tick {
                ticked_at = now;
                tick();
                if step_under_way(client).is_none() {
                    waited_at = now;
                }
                if let Some(done) = relaunch.take_if(|it| it.is_finished()) {
                    done.join().expect("nobody panics")?;
                }
                // It waits for every step on the GPU, and this thread must stay free to give up on one.
                if relaunch.is_none() && self.residents.is_due_for_relaunch() {
                    relaunch =
                        Some(meshd_base::threads::spawn_in(scope, || self.residents.relaunch())?);
                }
                // Again and again, since another program's launch may have lowered the flag.
                if self.control.is_dismissed() || client.check_daemon().is_err() {
                    self.control.dismiss();
                    // To give up on it is to end every program on the GPU.
                    let time_left = step_limit.saturating_sub(now - waited_at.max(seen_at));
                    let (since, timeout) =
                        *dismissal.get_or_insert((now, time_left.max(PARK_LIMIT)));
                    if now - since > timeout && !has_ended {
                        return Err(self
                            .residents
                            .spoil(&anyhow!("it did not leave the GPU in time"), true));
                    }
                }
            }
            if now - seen_at < ALERT { thread::yield_now() } else { thread::sleep(NAP) }
        }
    }
}

/// Dismisses the kernel when it is dropped, by an error or a panic.
struct Dismissal<'a>(&'a Control);

impl Drop for Dismissal<'_> {
    fn drop(&mut self) {
        self.0.dismiss();
    }
}

/// The driver's compilation of the program's PTX. If it refuses, as it does PTX from a later CUDA
/// than its own, then the machine code that the program brought, with that refusal.
fn machine_code(gpu: &Gpu, program: &Program) -> Result<(Vec<u8>, Option<anyhow::Error>)> {
    let (name, cc) = (&program.name, gpu.cc);
    let runnable = program.ptx.iter().filter(|(arch, _)| arch.runs_on(cc));
    let (_, ptx) = runnable
        .max_by_key(|(arch, _)| *arch)
        .with_context(|| format!("{name} has no PTX for sm_{cc}: build it with --arch sm_{cc}"))?;
    jit::compile(gpu, ptx).map(|code| (code, None)).or_else(|refusal| {
        match program.cubins.iter().find(|(arch, _)| arch.cc == cc) {
            Some((_, cubin)) => Ok((cubin.clone(), Some(refusal))),
            None => Err(refusal.context(format!("{name} has no machine code for sm_{cc}"))),
        }
    })
}
