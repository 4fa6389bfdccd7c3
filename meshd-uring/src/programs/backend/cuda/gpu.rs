//! A GPU: the code loaded onto it, its memory, and host memory mapped into it.

#![allow(unsafe_code)]

use std::ffi::c_void;

use anyhow::{Result, ensure};
use cust::context::CurrentContext;
use cust::device::DeviceAttribute;
use cust::function::FunctionAttribute;
use cust::prelude::*;
use cust::sys::{self, CUresult};
use zerocopy::{Immutable, IntoBytes};

use super::driver::{self, Doing, Version};
use crate::programs::backend::{self, Backend, NoGpus};

/// The architecture that ptx/ is compiled for.
const LEAST_CC: u32 = 75;
/// The CUDA that it is compiled with, which came with driver 525.
const LEAST_DRIVER: Version = Version(12, 0);
/// The threads in a block, unless a kernel cannot have so many.
const BLOCK_THREADS: u32 = 256;

fn start() -> Result<()> {
    ensure!(
        driver::is_installed(),
        "cannot load libcuda.so.1: install NVIDIA's driver, or use --backend cpu"
    );
    cust::init(CudaFlags::empty()).doing("start CUDA")
}

/// Describes a GPU that programs can run on.
pub(in crate::programs::backend) fn probe(ordinal: u32) -> Result<backend::Device> {
    find(ordinal).map(|(_, description)| description)
}

/// Fails if another process has the GPU to itself. Only making a context shows that, and for that
/// moment no other process can have it.
pub(crate) fn check_free(ordinal: u32) -> Result<()> {
    let (device, _) = find(ordinal)?;
    let shared = sys::CUcomputemode::CU_COMPUTEMODE_DEFAULT as u32;
    if attribute(device, DeviceAttribute::ComputeMode)? != shared {
        Context::new(device).doing("open the GPU")?;
    }
    Ok(())
}

/// Finds a device without making a context on it.
fn find(ordinal: u32) -> Result<(Device, backend::Device)> {
    start()?;
    let count = Device::num_devices().doing("count the GPUs")?;
    ensure!(
        ordinal < count,
        "there is no GPU {ordinal} among the {count} visible: check --device and \
         CUDA_VISIBLE_DEVICES"
    );
    let device = Device::get_device(ordinal).doing("open the GPU")?;
    let (name, cc) = (device.name().doing("query the GPU")?, capability(device)?);
    ensure!(
        cc >= LEAST_CC,
        "{name} is sm_{cc}, and programs need sm_{LEAST_CC} or later: use --backend cpu"
    );
    let version = driver::version()?;
    ensure!(
        version >= LEAST_DRIVER,
        "the driver is for CUDA {version}, and programs need {LEAST_DRIVER}: install version 525 or later"
    );
    let sms = (0..attribute(device, DeviceAttribute::MultiprocessorCount)?).collect();
    Ok((device, backend::Device { backend: Backend::Cuda, name, cc, sms }))
}

fn attribute(device: Device, which: DeviceAttribute) -> Result<u32> {
    Ok(device.get_attribute(which).doing("query the GPU")?.try_into()?)
}

fn capability(device: Device) -> Result<u32> {
    Ok(10 * attribute(device, DeviceAttribute::ComputeCapabilityMajor)?
        + attribute(device, DeviceAttribute::ComputeCapabilityMinor)?)
}

fn has_watchdog(device: Device) -> Result<bool> {
    Ok(attribute(device, DeviceAttribute::KernelExecTimeout)? == 1)
}

/// Every one that is visible, even if it is too old for programs.
pub(in crate::programs::backend) fn list() -> Result<Vec<meshd_client::control::Gpu>, NoGpus> {
    let is_chosen = std::env::var_os("CUDA_VISIBLE_DEVICES").is_some();
    describe_all().map_err(|error| match driver::code_of(&error) {
        _ if !driver::is_installed() => NoGpus::Absent(error.to_string()),
        Some(driver::NO_DEVICE) if is_chosen => NoGpus::Absent(error.to_string()),
        Some(driver::SYSTEM_NOT_READY) => NoGpus::NotYet(error.to_string()),
        _ => NoGpus::Broken(error.to_string()),
    })
}

fn describe_all() -> Result<Vec<meshd_client::control::Gpu>> {
    start()?;
    let visible = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
    let mut ids = visible.split(',').map(str::trim).filter(|id| !id.is_empty());
    let describe = |ordinal: u32| {
        let device = Device::get_device(ordinal).doing("open the GPU")?;
        let memory = device.total_memory().doing("query the GPU")? as u64;
        let id = ids.next().map_or(ordinal.to_string(), String::from);
        let has_watchdog = has_watchdog(device)?;
        Ok(meshd_client::control::Gpu {
            id,
            ordinal,
            memory,
            cc: capability(device)?,
            has_watchdog,
        })
    };
    (0..Device::num_devices().doing("count the GPUs")?).map(describe).collect()
}

pub(super) struct Gpu {
    pub sms: u32,
    pub cc: u32,
    /// It drives a display, and so ends kernels that run for seconds.
    pub has_watchdog: bool,
    context: Option<Context>,
}

impl Gpu {
    /// The calling thread is then in its context.
    pub(super) fn open(ordinal: u32) -> Result<Self> {
        let (device, description) = find(ordinal)?;
        let context = Some(Context::new(device).doing("open the GPU")?);
        let (sms, has_watchdog) = (description.sms.len().try_into()?, has_watchdog(device)?);
        Ok(Self { sms, cc: description.cc, has_watchdog, context })
    }

    /// Makes the calling thread's driver calls go to this GPU.
    pub(super) fn enter(&self) -> Result<()> {
        self.context
            .iter()
            .try_for_each(|context| CurrentContext::set_current(context).doing("open the GPU"))
    }

    /// Leaves the context to the end of the process: destroying it would wait for its kernels.
    pub(super) fn abandon(&mut self) {
        std::mem::forget(self.context.take());
    }
}

/// A module, and the stream that its kernels run in.
pub(super) struct Code {
    stream: Stream,
    module: Module,
}

/// A kernel, and how many of its blocks an SM holds.
pub(super) struct Kernel<'a> {
    function: Function<'a>,
    threads: u32,
    pub blocks_per_sm: u32,
}

impl Code {
    pub(super) fn load(machine_code: &[u8]) -> Result<Self> {
        Ok(Self {
            // It waits for the default stream, which does the copies and the zeroing.
            stream: Stream::new(StreamFlags::DEFAULT, None).doing("create a stream")?,
            module: Module::from_cubin(machine_code, &[]).doing("load the program")?,
        })
    }

    pub(super) fn kernel(&self, name: &str) -> Result<Kernel<'_>> {
        let action = format!("load the kernel {name}");
        let function = self.module.get_function(name).doing(&action)?;
        let most = function.get_attribute(FunctionAttribute::MaxThreadsPerBlock).doing(&action)?;
        let threads = BLOCK_THREADS.min(most.try_into()?);
        let blocks_per_sm =
            function.max_active_blocks_per_multiprocessor(threads.into(), 0).doing(&action)?;
        Ok(Kernel { function, threads, blocks_per_sm })
    }

    /// # Safety
    /// `arguments` point to the kernel's parameters, and the memory that those name stays valid
    /// until it ends.
    pub(super) unsafe fn launch(
        &self,
        kernel: &Kernel,
        blocks: u32,
        arguments: &[*mut c_void],
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.stream.launch(&kernel.function, blocks, kernel.threads, 0, arguments) }
            .doing("launch a kernel")
    }

    pub(super) fn synchronize(&self) -> Result<()> {
        self.stream.synchronize().doing("run a kernel")
    }

    /// What kernels print stays in the driver until a synchronisation, and then in C's buffer.
    pub(super) fn flush_prints(&self) -> Result<()> {
        self.synchronize()?;
        // SAFETY: a null stream means all that are open.
        unsafe { nix::libc::fflush(std::ptr::null_mut()) };
        Ok(())
    }

    /// Fails if a kernel has faulted.
    pub(super) fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is live.
        match unsafe { sys::cuStreamQuery(self.stream.as_inner()) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => status.doing("run the program").map(|()| true),
        }
    }
}

/// A pointer to one parameter of a kernel. The driver only reads through it.
pub(super) fn argument<T>(value: &T) -> *mut c_void {
    std::ptr::from_ref(value).cast_mut().cast()
}

/// Memory on the GPU. Dropping it waits for running kernels.
pub(super) struct Buffer(DeviceBuffer<u8>);

impl Buffer {
    pub(super) fn zeroed(bytes: usize) -> Result<Self> {
        DeviceBuffer::zeroed(bytes).doing("allocate on the GPU").map(Self)
    }

    pub(super) fn copy_of<T: IntoBytes + Immutable>(values: &[T]) -> Result<Self> {
        DeviceBuffer::from_slice(values.as_bytes()).doing("copy to the GPU").map(Self)
    }

    pub(super) fn zero(&self) -> Result<()> {
        // SAFETY: these are the buffer's own bytes, and no reference to device memory exists.
        unsafe { sys::cuMemsetD8_v2(self.0.as_device_ptr().as_raw(), 0, self.0.len()) }
            .doing("zero memory on the GPU")
    }

    pub(super) fn address(&self) -> usize {
        address(self.0.as_device_ptr().as_raw())
    }

    pub(super) fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.0.index(offset..offset + into.len()).copy_to(into).doing("copy from the GPU")
    }
}

/// Host memory that kernels can reach.
pub(super) struct Mapped {
    base: usize,
    pub address: usize,
}

impl Mapped {
    /// # Safety
    /// `base` starts a mapping of `bytes`, which outlives the result.
    pub(super) unsafe fn new(base: *mut u8, bytes: usize) -> Result<Self> {
        let action = "map host memory into the GPU";
        let (base, bytes) =
            (base.cast::<c_void>(), bytes.next_multiple_of(rustix::param::page_size()));
        // SAFETY: a mapping covers whole pages, and `drop` unregisters them before they go.
        unsafe { sys::cuMemHostRegister_v2(base, bytes, sys::CU_MEMHOSTREGISTER_DEVICEMAP) }
            .doing(action)?;
        let mut mapped = Self { base: base.expose_provenance(), address: 0 };
        let mut on_device = 0;
        // SAFETY: `base` is registered.
        unsafe { sys::cuMemHostGetDevicePointer_v2(&mut on_device, base, 0) }.doing(action)?;
        mapped.address = address(on_device);
        Ok(mapped)
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: `new` registered it.
        unsafe { sys::cuMemHostUnregister(std::ptr::with_exposed_provenance_mut(self.base)) };
    }
}

fn address(pointer: sys::CUdeviceptr) -> usize {
    usize::try_from(pointer).expect("the host has 64 bits")
}
