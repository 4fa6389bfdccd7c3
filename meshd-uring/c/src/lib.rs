//! The C library for attached participants. Its comments become those of `include/meshd.h`, whose
//! first lines give the rules that make each call safe.

#![allow(unsafe_code, clippy::missing_safety_doc)]

mod error;
mod group;
mod port;
mod queue;
mod ranks;
mod spec;
mod status;

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// # Safety
/// `dir` is null or a C string.
unsafe fn dir_or_default(dir: *const c_char) -> PathBuf {
    if dir.is_null() {
        return meshd_client::default_dir();
    }
    // SAFETY: it is not null, so the caller vouches for it.
    OsStr::from_bytes(unsafe { CStr::from_ptr(dir) }.to_bytes()).into()
}
