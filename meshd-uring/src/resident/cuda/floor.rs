//! The kernels that are resident on one GPU.
//!
//! Loading, allocating, freeing and copying can all wait for running kernels, and ours never end.
//! So all such work is done on a cleared floor: every kernel is parked, and launched again after.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::{Result, ensure};

use super::Seat;
use super::gpu::Gpu;
use crate::resident::Spoiled;
use crate::resident::control::Control;
use crate::resident::records::{Ending, Job};

/// The driver has this many queues by default, and kernels that share one may not run together.
const MAX_PROGRAMS_ON_A_GPU: usize = 8;
const NAP: Duration = Duration::from_micros(20);

pub(super) struct Floor {
    running: Mutex<Vec<Launch>>,
    /// A kernel has faulted or missed a park. Nothing more can be freed.
    spoiled: AtomicBool,
    pub gpu: Gpu,
}

/// All that launching a kernel again takes.
pub(super) struct Launch {
    pub seat: Arc<Seat>,
    pub job: Job,
    pub control: Arc<Control>,
}

impl Floor {
    /// All the programs of this process on that GPU share it.
    pub(super) fn of(ordinal: u32) -> Result<Arc<Self>> {
        static FLOORS: Mutex<BTreeMap<u32, Weak<Floor>>> = Mutex::new(BTreeMap::new());
        let mut floors = FLOORS.lock().expect("nobody panics");
        if let Some(floor) = floors.get(&ordinal).and_then(Weak::upgrade) {
            return Ok(floor);
        }
        let gpu = Gpu::open(ordinal)?;
        let floor = Arc::new(Self { running: Mutex::default(), spoiled: false.into(), gpu });
        floors.insert(ordinal, Arc::downgrade(&floor));
        Ok(floor)
    }

    /// Makes something on a cleared floor, which is cleared again to drop it.
    pub(super) fn furnish<T>(
        self: &Arc<Self>,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Furniture<T>> {
        let thing = self.cleared(|_| make().map(ManuallyDrop::new))?;
        Ok(Furniture { thing: Some(thing), floor: self.clone() })
    }

    pub(super) fn launch(&self, launch: Launch) -> Result<()> {
        self.cleared(|running| {
            ensure!(
                running.len() < MAX_PROGRAMS_ON_A_GPU,
                "{MAX_PROGRAMS_ON_A_GPU} programs are on its GPU (MAX_PROGRAMS_ON_A_GPU): stop one"
            );
            running.push(launch);
            Ok(())
        })
    }

    /// Whether the seat's kernel has ended for good, in which case it is forgotten. Never waits.
    pub(super) fn has_left(&self, seat: &Arc<Seat>) -> Result<bool> {
        // While the floor is being cleared, a kernel that has ended may be launched again.
        let Ok(mut running) = self.running.try_lock() else { return Ok(false) };
        self.gpu.enter()?;
        let is_idle =
            seat.code.is_idle().map_err(|fault| self.spoil(&fault, running.len() == 1))?;
        if is_idle {
            running.retain(|launch| !Arc::ptr_eq(&launch.seat, seat));
        }
        Ok(is_idle)
    }

    pub(super) fn spoil(&self, cause: &anyhow::Error, is_our_doing: bool) -> anyhow::Error {
        self.spoiled.store(true, Ordering::Release);
        Spoiled { cause: format!("{cause:#}"), is_our_doing }.into()
    }

    fn cleared<T>(&self, work: impl FnOnce(&mut Vec<Launch>) -> Result<T>) -> Result<T> {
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
        launch_all(&due).map_err(|cause| self.spoil(&cause, running.len() == 1))?;
        done
    }

    /// A kernel that never comes to a mailbox wait is dismissed in the end, and spoils the floor.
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
        }
        Ok(())
    }
}

fn launch_all(launches: &[&Launch]) -> Result<()> {
    // Before any launch, since zeroing waits for running kernels too.
    launches.iter().try_for_each(|launch| launch.seat.seating.reset())?;
    launches.iter().try_for_each(|Launch { seat, job, control }| {
        control.forget_ending();
        control.set_parked(false);
        // SAFETY: whoever made the launch keeps all that the job names until the kernel has left.
        unsafe { seat.launch(job) }
    })
}

impl Drop for Floor {
    fn drop(&mut self) {
        // A kernel that is still listed may still run, and freeing would wait for it.
        std::mem::forget(self.running.get_mut().map(std::mem::take));
        if *self.spoiled.get_mut() {
            self.gpu.abandon();
        }
    }
}

/// Something of the driver's that may be dropped on a cleared floor only.
pub(super) struct Furniture<T> {
    thing: Option<ManuallyDrop<T>>,
    floor: Arc<Floor>,
}

impl<T> Deref for Furniture<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.thing.as_ref().expect("only `drop` takes it")
    }
}

impl<T> Drop for Furniture<T> {
    /// On a spoiled floor it is left to the end of the process.
    fn drop(&mut self) {
        let _ = self.floor.cleared(|_| {
            drop(self.thing.take().map(ManuallyDrop::into_inner));
            Ok(())
        });
    }
}
