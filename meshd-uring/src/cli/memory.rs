//! Ending with one line when memory runs out, where Rust would abort with none.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};

use anyhow::{Result, ensure};
use rustix::process::{Resource, getrlimit};

/// As `ENOMEM` reads everywhere else.
const OUT_OF_MEMORY: &str =
    "mesh: Cannot allocate memory (os error 12); free some, or raise `ulimit -v` and `ulimit -d`\n";

/// An overflow of the stack would abort too.
pub(super) fn check_stack(is_daemon: bool) -> Result<()> {
    // Code that is not optimised has far larger frames.
    let [command, daemon] = if cfg!(debug_assertions) { [1024, 4096] } else { [256, 1536] };
    let least_kib = if is_daemon { daemon } else { command };
    let kib = getrlimit(Resource::Stack).current.map_or(u64::MAX, |bytes| bytes >> 10);
    ensure!(
        kib >= least_kib,
        "a stack of {kib} KiB is too small; raise `ulimit -s` to {least_kib}"
    );
    Ok(())
}

/// The system's allocator, for the two commands.
#[doc(hidden)]
pub struct Allocator;

/// A new thread maps a stack for signals, and `std` panics if it cannot. Only the text says why.
pub(super) fn explain_panics_for_want_of_memory() {
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if panic.payload_as_str().is_some_and(|text| text.ends_with("(os error 12)")) {
            exit();
        }
        usual(panic);
    }));
}

#[cold]
fn exit() -> ! {
    let _ = rustix::io::write(rustix::stdio::stderr(), OUT_OF_MEMORY.as_bytes());
    // SAFETY: it runs no handler, which could need memory.
    unsafe { nix::libc::_exit(1) }
}

#[inline]
fn or_exit(memory: *mut u8) -> *mut u8 {
    if memory.is_null() {
        exit();
    }
    memory
}

// SAFETY: each call is the system's own, under the same contract.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        or_exit(unsafe { System.alloc(layout) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        or_exit(unsafe { System.alloc_zeroed(layout) })
    }

    #[inline]
    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, len: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        or_exit(unsafe { System.realloc(memory, layout, len) })
    }

    #[inline]
    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}
