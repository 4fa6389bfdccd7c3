//! The driver's compiler. Unlike loading PTX, compiling it waits for no kernel, and has a log.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::ptr;

use anyhow::{Result, anyhow};
use cust::sys::{self, CUjit_option, CUjitInputType};

use super::driver::{self, Doing};
use super::gpu::Gpu;

const LOG_BYTES: usize = 4096;

/// Machine code for `gpu`.
pub(super) fn compile(gpu: &Gpu, ptx: &str) -> Result<Vec<u8>> {
    gpu.enter()?;
    let (text, mut log) = (CString::new(ptx)?, [0_u8; LOG_BYTES]);
    let text = text.as_bytes_with_nul();
    let mut options =
        [CUjit_option::CU_JIT_ERROR_LOG_BUFFER, CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(LOG_BYTES - 1)];
    let (mut state, mut code, mut len) = (ptr::null_mut(), ptr::null_mut(), 0);
    // SAFETY: the options and the log outlive the state, which only reads the text. The code
    // belongs to the state, and is copied before that is destroyed.
    let compiled = unsafe {
        sys::cuLinkCreate_v2(2, options.as_mut_ptr(), values.as_mut_ptr(), &mut state)
            .doing("start the driver's compiler")?;
        let (kind, name) = (CUjitInputType::CU_JIT_INPUT_PTX, c"program".as_ptr());
        let (data, no_options, no_values) =
            (text.as_ptr().cast_mut(), ptr::null_mut(), ptr::null_mut());
        let added = sys::cuLinkAddData_v2(
            state,
            kind,
            data.cast(),
            text.len(),
            name,
            0,
            no_options,
            no_values,
        );
        let compiled = added
            .doing("compile the program")
            .and_then(|()| {
                sys::cuLinkComplete(state, &mut code, &mut len).doing("link the program")
            })
            .map(|()| std::slice::from_raw_parts(code.cast::<u8>(), len).to_vec());
        sys::cuLinkDestroy(state);
        compiled
    };
    let log = CStr::from_bytes_until_nul(&log)?.to_string_lossy();
    compiled.map_err(|error| explain(error, ptx, &log))
}

fn explain(error: anyhow::Error, ptx: &str, log: &str) -> anyhow::Error {
    let (remedy, code) = match driver::code_of(&error) {
        Some(code @ driver::UNSUPPORTED_PTX_VERSION) => {
            ("upgrade the driver, or build it with an nvcc that is no newer", code)
        }
        Some(code) if !log.is_empty() => ("correct the program, or try another nvcc", code),
        _ => return error,
    };
    // NVIDIA's compilers all begin their PTX with their release.
    let release =
        ptx.split_once("compilation tools, release ").and_then(|it| it.1.split(',').next());
    let driver = driver::version().map_or("?".into(), |version| version.to_string());
    anyhow!(
        "the driver, which is for CUDA {driver}, cannot compile this PTX from CUDA {} \
         (CUDA error {code}): {}; {remedy}",
        release.unwrap_or("?"),
        log.split_whitespace().collect::<Vec<_>>().join(" ")
    )
}
