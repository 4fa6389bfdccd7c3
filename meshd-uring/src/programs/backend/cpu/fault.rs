//! Where a program was when it crashed. The runner leaves that in its control page, for its agent.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use meshd_base::memory::Pages;
use nix::libc;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use crate::programs::backend::control::Control;

const FAULTS: [Signal; 6] = [
    Signal::SIGSEGV,
    Signal::SIGBUS,
    Signal::SIGFPE,
    Signal::SIGILL,
    Signal::SIGTRAP,
    Signal::SIGABRT,
];
/// The unwinder needs more than the stack that Rust keeps for signals.
const SIGNAL_STACK: usize = 128 << 10;

/// Rust's own is among them, which tells of a stack overflow.
static EARLIER_ACTIONS: OnceLock<Vec<(Signal, SigAction)>> = OnceLock::new();
/// The first thread to crash fills the page, and the others wait for that.
static TRACED: OnceLock<()> = OnceLock::new();

thread_local! {
    /// The places that are still free, while this thread runs a program.
    static FRAMES: Cell<*const [AtomicU64]> = const { Cell::new(&[]) };
}

unsafe extern "C" {
    fn _Unwind_Backtrace(
        visit: extern "C" fn(*mut c_void, *mut c_void) -> c_int,
        _: *mut c_void,
    ) -> c_int;
    fn _Unwind_GetIPInfo(frame: *mut c_void, is_interrupted: &mut c_int) -> usize;
}

/// For a process that runs one program.
pub(crate) fn trace_crashes() -> Result<()> {
    // A smashed stack makes the unwinder fault too, which must end the process and not come back here.
    let action = SigAction::new(
        SigHandler::SigAction(handle),
        SaFlags::SA_ONSTACK,
        SigSet::from_iter(FAULTS),
    );
    // SAFETY: the handler allocates nothing, and the process ends after it.
    let replace = |signal| Ok((signal, unsafe { sigaction(signal, &action) }?));
    let earlier = FAULTS.into_iter().map(replace).collect::<Result<_>>()?;
    EARLIER_ACTIONS.get_or_init(|| earlier);
    Ok(())
}

/// Without the memory for a stack, a crash in `work` just names no line.
pub(in crate::programs::backend) fn traced<T>(control: &Control, work: impl FnOnce() -> T) -> T {
    let Ok(memory) = Pages::new(SIGNAL_STACK) else { return work() };
    let stack = libc::stack_t { ss_sp: memory.base().cast(), ss_flags: 0, ss_size: SIGNAL_STACK };
    let mut earlier = stack;
    // SAFETY: the earlier stack is put back before the memory goes.
    unsafe { libc::sigaltstack(&stack, &mut earlier) };
    FRAMES.set(control.crash_frames());
    let worked = work();
    FRAMES.set(&[]);
    // SAFETY: it is still this thread's.
    unsafe { libc::sigaltstack(&earlier, std::ptr::null_mut()) };
    worked
}

extern "C" fn handle(number: c_int, about: *mut libc::siginfo_t, _: *mut c_void) {
    if !FRAMES.get().is_empty() {
        // SAFETY: it only reads this thread's stack.
        TRACED.get_or_init(|| _ = unsafe { _Unwind_Backtrace(note_frame, std::ptr::null_mut()) });
    }
    for (signal, action) in EARLIER_ACTIONS.wait() {
        // SAFETY: it was in place before.
        let _ = unsafe { sigaction(*signal, action) };
    }
    // SAFETY: the kernel passes `about`. A faulting instruction runs again, and other signals need this.
    unsafe {
        if (*about).si_code <= 0 || number == libc::SIGTRAP {
            libc::raise(number);
        }
    }
}

/// Notes the frame's offset in the program's library, if it is there. Anything but 0 ends the walk.
extern "C" fn note_frame(frame: *mut c_void, _: *mut c_void) -> c_int {
    // SAFETY: `traced` keeps the page for as long as it is named there.
    let [place, rest @ ..] = (unsafe { &*FRAMES.get() }) else { return 1 };
    // SAFETY: the unwinder passes the frame, and `dladdr` fills in all of `library` if it succeeds.
    unsafe {
        let (mut is_interrupted, mut library) = (0, std::mem::zeroed());
        // A return address is that of the instruction after the call.
        let address = _Unwind_GetIPInfo(frame, &mut is_interrupted)
            .wrapping_sub((is_interrupted == 0).into());
        if libc::dladdr(std::ptr::without_provenance(address), &mut library) != 0
            && CStr::from_ptr(library.dli_fname).to_bytes().starts_with(b"/proc/")
        {
            place.store((address - library.dli_fbase.addr()) as u64, Ordering::Relaxed);
            FRAMES.set(rest);
        }
    }
    0
}
