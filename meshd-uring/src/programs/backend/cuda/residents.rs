//! The kernels that are resident on one GPU.
//!
//! Loading, allocating, freeing and copying can all wait for running kernels, and ours never end.
//! So for all such work every kernel is parked, and then launched again.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::LoadedKernel;
use super::gpu::Gpu;
use crate::programs::backend::Spoiled;
use crate::programs::backend::control::Control;
use crate::programs::backend::records::{Ending, Job};

/// Each has up to three streams, of the driver's 32 queues. Kernels that share one take turns.
const MAX_PROGRAMS_ON_A_GPU: usize = 8;
const NAP: Duration = Duration::from_micros(20);
/// A kernel that has started gives up on its seats well before this.
const START_LIMIT: Duration = Duration::from_secs(10);
/// In place of word from a loop that does not say when it is seated.
const SEATING_TIME: Duration = Duration::from_millis(20);
/// Under a display's watchdog, which allows a kernel some seconds.
const LONGEST_LAUNCH: Duration = Duration::from_millis(500);

pub(super) struct Residents {
    running: Mutex<Vec<Launch>>,
    /// When the kernels were last launched.
    launched_at: Mutex<Instant>,
    /// A kernel has faulted or missed a park. Nothing more can be freed.
    spoiled: AtomicBool,
    pub gpu: Gpu,
}

/// All that launching a kernel again takes.
pub(super) struct Launch {
    pub seat: Arc<LoadedKernel>,
    pub job: Job,
    pub control: Arc<Control>,
}

impl Residents {
    /// All the programs of this process on that GPU share it.
    pub(super) fn of(ordinal: u32) -> Result<Arc<Self>> {
        static BY_GPU: Mutex<BTreeMap<u32, Weak<Residents>>> = Mutex::new(BTreeMap::new());
        let mut by_gpu = BY_GPU.lock().expect("nobody panics");
        if let Some(residents) = by_gpu.get(&ordinal).and_then(Weak::upgrade) {
            return Ok(residents);
        }
        let gpu = Gpu::open(ordinal)?;
        let (running, launched_at) = (Mutex::default(), Instant::now().into());
        let residents = Arc::new(Self { running, launched_at, spoiled: false.into(), gpu });
        by_gpu.insert(ordinal, Arc::downgrade(&residents));
        Ok(residents)
    }

    /// Makes something while all are parked. They are parked again to drop it.
    pub(super) fn allocate<T>(
        self: &Arc<Self>,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Resource<T>> {
        let thing = self.while_parked(|_| make().map(ManuallyDrop::new))?;
        Ok(Resource { thing: Some(thing), residents: self.clone() })
    }

    /// # Safety
    /// All that the job names stays valid until the kernel has left, or is dismissed and parked.
    pub(super) unsafe fn launch(&self, launch: Launch) -> Result<()> {
        self.while_parked(|running| {
            ensure!(
                running.len() < MAX_PROGRAMS_ON_A_GPU,
                "{MAX_PROGRAMS_ON_A_GPU} programs are on its GPU (MAX_PROGRAMS_ON_A_GPU): stop one"
            );
            running.push(launch);
            Ok(())
        })
    }

    /// Whether the seat's kernel has ended for good, in which case it is forgotten. Never waits.
    pub(super) fn has_left(&self, seat: &Arc<LoadedKernel>) -> Result<bool> {
        // While all are being parked, a kernel that has ended may be launched again.
        let Ok(mut running) = self.running.try_lock() else { return Ok(false) };
        self.gpu.enter()?;
        let is_idle =
            seat.code.is_idle().map_err(|fault| self.spoil(&fault, running.len() == 1))?;
        if is_idle {
            seat.code.flush_prints()?;
            running.retain(|launch| !Arc::ptr_eq(&launch.seat, seat));
        }
        Ok(is_idle)
    }

    /// Whether a watchdog would soon end the kernels.
    pub(super) fn is_due_for_relaunch(&self) -> bool {
        self.gpu.has_watchdog
            && self.launched_at.lock().expect("nobody panics").elapsed() > LONGEST_LAUNCH
    }

    pub(super) fn relaunch(&self) -> Result<()> {
        self.while_parked(|_| Ok(()))
    }

    pub(super) fn spoil(&self, cause: &anyhow::Error, is_our_doing: bool) -> anyhow::Error {
        self.spoiled.store(true, Ordering::Release);
        Spoiled { cause: format!("{cause:#}"), is_our_doing }.into()
    }

    fn while_parked<T>(&self, work: impl FnOnce(&mut Vec<Launch>) -> Result<T>) -> Result<T> {
        let mut running = self.running.lock().expect("nobody panics");
        let before = running.len();
        self.park_all(&running).map_err(|cause| self.spoil(&cause, false))?;
        let done = work(&mut running);
        let is_due = |&(index, launch): &(usize, &Launch)| {
            index >= before
                || launch.control.ending() == Some(Ending::Parked) && !launch.control.is_dismissed()
        };
        let due: Vec<_> =
            running.iter().enumerate().filter(is_due).map(|(_, launch)| launch).collect();
        *self.launched_at.lock().expect("nobody panics") = Instant::now();
        launch_all(&due).map_err(|cause| self.spoil(&cause, running.len() == 1))?;
        done
    }

    /// A kernel that never comes to a mailbox wait is dismissed in the end, and spoils the GPU.
    fn park_all(&self, running: &[Launch]) -> Result<()> {
        let is_sound = || {
            ensure!(!self.spoiled.load(Ordering::Acquire), "another program has spoiled the GPU");
            Ok(())
        };
        is_sound()?;
        self.gpu.enter()?;
        running.iter().for_each(|launch| launch.control.set_parked(true));
        for launch in running {
            while !launch.seat.code.is_idle()? {
                is_sound()?;
                std::thread::sleep(NAP);
            }
            launch.seat.code.flush_prints()?;
        }
        Ok(())
    }
}

fn launch_all(launches: &[&Launch]) -> Result<()> {
    // Before any launch, since zeroing waits for running kernels too.
    launches.iter().try_for_each(|launch| launch.seat.seating.reset())?;
    for (index, launch @ Launch { seat, job, control }) in launches.iter().enumerate() {
        control.forget_launch();
        control.set_parked(false);
        // SAFETY: the promise of whoever called `Residents::launch`.
        unsafe { seat.launch(job) }?;
        await_seats(launch, index + 1 < launches.len())?;
    }
    Ok(())
}

/// Every grid begins by filling the GPU, so two that start together could hold each other's SMs.
fn await_seats(Launch { seat, control, .. }: &Launch, has_successor: bool) -> Result<()> {
    if !seat.says_when_seated {
        std::thread::sleep(if has_successor { SEATING_TIME } else { Duration::ZERO });
        return Ok(());
    }
    // On a full GPU the last grid's spare blocks have nowhere to start, and so cannot leave.
    let word = if has_successor { &control.others_left } else { &control.seated };
    let start = Instant::now();
    loop {
        let is_late = start.elapsed() > START_LIMIT;
        if word.load(Ordering::Acquire) != 0 || seat.code.is_idle()? {
            return Ok(());
        }
        ensure!(
            !is_late,
            "the GPU did not start its kernel in {START_LIMIT:?}: see in nvidia-smi what else holds it"
        );
        std::thread::sleep(NAP);
    }
}

impl Drop for Residents {
    fn drop(&mut self) {
        // A kernel that is still listed may still run, and freeing would wait for it.
        std::mem::forget(self.running.get_mut().map(std::mem::take));
        if *self.spoiled.get_mut() {
            self.gpu.abandon();
        }
    }
}

/// Something of the driver's that may be dropped only while all kernels are parked.
pub(super) struct Resource<T> {
    thing: Option<ManuallyDrop<T>>,
    residents: Arc<Residents>,
}

impl<T> Resource<T> {
    /// Works on it while all kernels are parked.
    pub(super) fn change<R>(&mut self, work: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        let thing = self.thing.as_mut().expect("only `drop` takes it");
        self.residents.while_parked(|_| work(thing))
    }
}

impl<T> Deref for Resource<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.thing.as_ref().expect("only `drop` takes it")
    }
}

impl<T> Drop for Resource<T> {
    /// On a spoiled GPU it is left to the end of the process.
    fn drop(&mut self) {
        let _ = self.residents.while_parked(|_| {
            drop(self.thing.take().map(ManuallyDrop::into_inner));
            Ok(())
        });
    }
}
