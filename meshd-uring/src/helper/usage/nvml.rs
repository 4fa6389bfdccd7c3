//! The GPUs' load and memory, from the driver's NVML. It is loaded at run time, and makes no CUDA context.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::c_void;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use libloading::Library;

use super::{Gpu, Space};
use crate::process;

const LIBRARY: &str = "libnvidia-ml.so.1";
const TIMEOUT: Duration = Duration::from_secs(2);
const SLOW: &str =
    "NVML takes over 2 s; see whether `nvidia-smi` hangs, or turn on persistence mode";
const SUCCESS: Code = 0;
const NO_PERMISSION: Code = 4;
/// For a process's memory.
const NOT_AVAILABLE: u64 = u64::MAX;
/// On one GPU. With more, none is listed.
const MAX_PROCESSES: u32 = 1024;

type Code = i32;
type Device = *mut c_void;

#[repr(C)]
#[derive(Default)]
struct Utilization {
    gpu_percent: u32,
    memory_percent: u32,
}

#[repr(C)]
#[derive(Default)]
struct Memory {
    total: u64,
    free: u64,
    used: u64,
}

/// `nvmlProcessInfo_v1_t`, for the call that has no version in its name.
#[repr(C)]
#[derive(Clone, Default)]
struct Process {
    pid: u32,
    memory: u64,
}

struct Nvml {
    count: unsafe extern "C" fn(*mut u32) -> Code,
    device: unsafe extern "C" fn(u32, *mut Device) -> Code,
    utilization: unsafe extern "C" fn(Device, *mut Utilization) -> Code,
    memory: unsafe extern "C" fn(Device, *mut Memory) -> Code,
    processes: unsafe extern "C" fn(Device, *mut u32, *mut Process) -> Code,
}

#[derive(Default)]
pub(super) struct Sample {
    pub gpus: Vec<Gpu>,
    /// Over all GPUs.
    pub memory_by_pid: HashMap<u32, u64>,
    pub problem: Option<String>,
}

/// For a process that soon ends. The helpers of the daemon in `dir` take turns, so a driver that hangs
/// holds only one of them.
pub(super) fn sample(dir: &Path) -> Sample {
    let ((answer, answers), dir) = (mpsc::channel(), dir.to_owned());
    let ask = move || {
        let _turn = process::take_name(&dir, LIBRARY, TIMEOUT)?.context(SLOW)?;
        Nvml::load()?.sample()
    };
    meshd_base::threads::spawn(move || _ = answer.send(ask()))
        .and_then(|_| answers.recv_timeout(TIMEOUT).ok().context(SLOW)?)
        .unwrap_or_else(|error| Sample { problem: Some(format!("{error:#}")), ..Sample::default() })
}

fn check(code: Code) -> Result<()> {
    ensure!(code == SUCCESS, "NVML fails with error {code}; see what `nvidia-smi` says");
    Ok(())
}

impl Nvml {
    fn load() -> Result<Self> {
        // SAFETY: the types are those of nvml.h, and the library is never unloaded.
        unsafe {
            let library = Library::new(LIBRARY).with_context(|| {
                format!("install {LIBRARY}, which comes with the driver's `nvidia-smi`")
            })?;
            let library = std::mem::ManuallyDrop::new(library);
            check(library.get::<unsafe extern "C" fn() -> Code>("nvmlInit_v2")?())?;
            Ok(Self {
                count: *library.get("nvmlDeviceGetCount_v2")?,
                device: *library.get("nvmlDeviceGetHandleByIndex_v2")?,
                utilization: *library.get("nvmlDeviceGetUtilizationRates")?,
                memory: *library.get("nvmlDeviceGetMemoryInfo")?,
                processes: *library.get("nvmlDeviceGetComputeRunningProcesses")?,
            })
        }
    }

    fn sample(&self) -> Result<Sample> {
        let (mut sample, mut count) = (Sample::default(), 0);
        // SAFETY: it writes one number.
        check(unsafe { (self.count)(&raw mut count) })?;
        for index in 0..count {
            let mut device = std::ptr::null_mut();
            // SAFETY: it writes one handle.
            match unsafe { (self.device)(index, &raw mut device) } {
                // SAFETY: NVML has just given the handle.
                SUCCESS => unsafe { self.add(index, device, &mut sample) },
                // It is another user's.
                NO_PERMISSION => {}
                code => sample.problem = check(code).err().map(|it| format!("GPU {index}: {it}")),
            }
        }
        Ok(sample)
    }

    /// # Safety
    /// `device` must be a handle of NVML's.
    unsafe fn add(&self, index: u32, device: Device, sample: &mut Sample) {
        let (mut utilization, mut memory) = (Utilization::default(), Memory::default());
        let mut processes = vec![Process::default(); MAX_PROCESSES as usize];
        let mut count = MAX_PROCESSES;
        // SAFETY: each call fills in what it is given, and the last at most `count` entries.
        let codes = unsafe {
            [
                (self.utilization)(device, &raw mut utilization),
                (self.memory)(device, &raw mut memory),
                (self.processes)(device, &raw mut count, processes.as_mut_ptr()),
            ]
        };
        let [has_load, has_memory, has_processes] = codes.map(|code| code == SUCCESS);
        sample.gpus.push(Gpu {
            index,
            load: has_load.then_some(f64::from(utilization.gpu_percent) / 100.0),
            memory: has_memory
                .then_some(Space { used_bytes: memory.used, total_bytes: memory.total }),
        });
        processes.truncate(if has_processes { count as usize } else { 0 });
        for process in processes.iter().filter(|process| process.memory != NOT_AVAILABLE) {
            *sample.memory_by_pid.entry(process.pid).or_default() += process.memory;
        }
    }
}
