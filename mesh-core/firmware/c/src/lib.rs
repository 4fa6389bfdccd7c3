//! `mesh-endpoint` for C. `include/mesh_core.h` is generated from this crate, comments and all.

#![cfg_attr(target_os = "none", no_std)]

mod connections;
mod error;
mod groups;
mod member;
pub mod operations;
mod output;
mod region;

/// Only a defect of the library gets here: each call checks its arguments first.
#[cfg(target_os = "none")]
#[allow(unsafe_code)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    // SAFETY: this is the signature that the C standard gives it.
    unsafe extern "C" {
        safe fn abort() -> !;
    }
    abort()
}
