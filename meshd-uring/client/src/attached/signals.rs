//! Keeps the host's signals out of our short waits on the control socket.
//!
//! A handler interrupts a read that has a timeout even under `SA_RESTART`. Giving up would fail a
//! join for nothing, and reading again would renew the timeout for as long as a profiler runs.

use nix::sys::signal::{SigSet, SigmaskHow, Signal};

/// Holds back this thread's signals until `wait` returns, but for those that ask a process to end.
pub(crate) fn deferred<T>(wait: impl FnOnce() -> T) -> T {
    let mut held = SigSet::all();
    for ending in [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM] {
        held.remove(ending);
    }
    let before = held.thread_swap_mask(SigmaskHow::SIG_BLOCK);
    let ended = wait();
    let _ = before.and_then(|before| before.thread_set_mask());
    ended
}
