//! The driver's functions, looked up at run time.
//!
//! `cust` expects to be linked against `libcuda`, and such a binary cannot start without a driver.
//! So every function that it calls for us is defined here, and forwards to `libcuda.so.1`.

#![allow(unsafe_code, non_snake_case)]

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_uchar, c_uint, c_void};
use std::sync::LazyLock;

use anyhow::Result;
use cust::sys::{
    self, CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUfunction, CUfunction_attribute,
    CUjit_option, CUjitInputType, CUlinkState, CUmodule, CUresult, CUstream,
};
use libloading::Library;

static DRIVER: LazyLock<Option<Library>> = LazyLock::new(|| {
    // SAFETY: the driver's initialisers ask nothing of the caller, and it is never unloaded.
    unsafe { Library::new("libcuda.so.1") }.ok()
});

pub(super) fn is_installed() -> bool {
    DRIVER.is_some()
}

/// The newest CUDA that a driver is for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version(pub c_int, pub c_int);

impl std::fmt::Display for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

pub(super) fn version() -> Result<Version> {
    let mut number = 0;
    // SAFETY: it writes one number.
    unsafe { cuDriverGetVersion(&mut number) }.doing("query the driver")?;
    Ok(Version(number / 1000, number % 1000 / 10))
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> CUresult {
            type Function = unsafe extern "C" fn($($type),*) -> c_uint;
            const _: unsafe extern "C" fn($($type),*) -> CUresult = sys::$name;
            static FUNCTION: LazyLock<Option<Function>> = LazyLock::new(|| {
                // SAFETY: the constant above shows that these are the function's arguments.
                unsafe { DRIVER.as_ref()?.get(stringify!($name)) }.ok().map(|symbol| *symbol)
            });
            // SAFETY: our caller meets the contract of the function that it takes this for.
            let code = FUNCTION.map(|function| unsafe { function($($argument),*) });
            translate(code.unwrap_or(CUresult::CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND as c_uint))
        }
    )*};
}

forward! {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
    cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    cuCtxSetCurrent(context: CUcontext);
    cuLinkCreate_v2(count: c_uint, options: *mut CUjit_option, values: *mut *mut c_void,
        state: *mut CUlinkState);
    cuLinkAddData_v2(state: CUlinkState, kind: CUjitInputType, data: *mut c_void, bytes: usize,
        name: *const c_char, count: c_uint, options: *mut CUjit_option, values: *mut *mut c_void);
    cuLinkComplete(state: CUlinkState, code: *mut *mut c_void, bytes: *mut usize);
    cuLinkDestroy(state: CUlinkState);
    cuModuleLoadDataEx(module: *mut CUmodule, image: *const c_void, count: c_uint,
        options: *mut CUjit_option, values: *mut *mut c_void);
    cuModuleUnload(module: CUmodule);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuFuncGetAttribute(value: *mut c_int, attribute: CUfunction_attribute, function: CUfunction);
    cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks: *mut c_int, function: CUfunction,
        threads: c_int, shared_bytes: usize);
    cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize);
    cuMemFree_v2(address: CUdeviceptr);
    cuMemsetD8_v2(address: CUdeviceptr, value: c_uchar, bytes: usize);
    cuMemcpyHtoD_v2(to: CUdeviceptr, from: *const c_void, bytes: usize);
    cuMemcpyDtoH_v2(to: *mut c_void, from: CUdeviceptr, bytes: usize);
    cuMemHostRegister_v2(base: *mut c_void, bytes: usize, flags: c_uint);
    cuMemHostUnregister(base: *mut c_void);
    cuMemHostGetDevicePointer_v2(address: *mut CUdeviceptr, base: *mut c_void, flags: c_uint);
    cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamQuery(stream: CUstream);
    cuStreamSynchronize(stream: CUstream);
    cuLaunchKernel(function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint, stream: CUstream,
        parameters: *mut *mut c_void, extra: *mut *mut c_void);
}

thread_local! {
    /// The code of the latest call on this thread that did not succeed.
    static LATEST_CODE: Cell<c_uint> = const { Cell::new(0) };
}

/// Newer drivers have codes that `CUresult` lacks, and such a value would be undefined behaviour.
/// So `cust` learns only that a call failed, and [`Doing`] reports the code itself.
fn translate(code: c_uint) -> CUresult {
    if code == CUresult::CUDA_SUCCESS as c_uint {
        return CUresult::CUDA_SUCCESS;
    }
    LATEST_CODE.set(code);
    if code == CUresult::CUDA_ERROR_NOT_READY as c_uint {
        CUresult::CUDA_ERROR_NOT_READY
    } else {
        CUresult::CUDA_ERROR_UNKNOWN
    }
}

/// Turns the failure of the driver call just made into one line.
pub(super) trait Doing<T> {
    fn doing(self, action: &str) -> Result<T>;
}

impl<T> Doing<T> for cust::error::CudaResult<T> {
    fn doing(self, action: &str) -> Result<T> {
        self.map_err(|_| failure(action))
    }
}

impl Doing<()> for CUresult {
    fn doing(self, action: &str) -> Result<()> {
        if self == Self::CUDA_SUCCESS { Ok(()) } else { Err(failure(action)) }
    }
}

pub(super) const NO_DEVICE: c_uint = 100;
pub(super) const UNSUPPORTED_PTX_VERSION: c_uint = 222;
pub(super) const SYSTEM_NOT_READY: c_uint = 802;

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} (CUDA error {code}): {}", advice(*code))]
struct Failure {
    action: String,
    code: c_uint,
}

/// The driver's code, if the error is one of its own.
pub(super) fn code_of(error: &anyhow::Error) -> Option<c_uint> {
    error.downcast_ref::<Failure>().map(|failure| failure.code)
}

fn failure(action: &str) -> anyhow::Error {
    Failure { action: action.into(), code: LATEST_CODE.get() }.into()
}

fn advice(code: c_uint) -> &'static str {
    match code {
        2 => "the GPU is out of memory: free some, or use a smaller input",
        34 => "libcuda.so.1 is the toolkit's stub: take its directory off LD_LIBRARY_PATH",
        46 => "the GPU is busy or exclusive to another process: stop that, or use another --device",
        NO_DEVICE => "no GPU is visible: check CUDA_VISIBLE_DEVICES, or use --backend cpu",
        200 | 209 | 218 | 302 => "the driver does not take this code: build the program again",
        221 => "the driver lacks its PTX compiler: install libnvidia-ptxjitcompiler",
        223 => "the driver may not compile PTX: unset CUDA_DISABLE_PTX_JIT",
        700 | 714..=719 => "the program faulted: run it under compute-sanitizer",
        702 => "the display's watchdog ended a long step: shorten it, or use a GPU with no display",
        SYSTEM_NOT_READY => "the driver is not ready: see that nvidia-fabricmanager runs",
        803 | 804 => "the driver's library and kernel module differ: reboot, or reinstall it",
        _ => "check the GPU with nvidia-smi, or use --backend cpu",
    }
}
