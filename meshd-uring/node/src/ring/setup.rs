//! Getting an io_uring from the kernel, or saying why there is none.

use std::io;

use anyhow::{Result, anyhow, ensure};
use io_uring::{IoUring, Probe, opcode};
use rustix::io::Errno;

const SUBMISSIONS: u32 = 256;
/// More than this at once is no error: the kernel keeps the rest.
pub(super) const COMPLETIONS: u32 = 1024;

const OPERATIONS: [u8; 6] = [
    opcode::Send::CODE,
    opcode::SendMsg::CODE,
    opcode::Recv::CODE,
    opcode::Connect::CODE,
    opcode::PollAdd::CODE,
    opcode::AsyncCancel::CODE,
];

pub(super) fn open() -> Result<IoUring> {
    let mut plain = IoUring::builder();
    plain.setup_cqsize(COMPLETIONS);
    // From Linux 6.1, completions wait for us to ask rather than interrupt us.
    let mut deferred = plain.clone();
    deferred.setup_single_issuer().setup_defer_taskrun().setup_taskrun_flag();
    let uring = deferred.build(SUBMISSIONS).or_else(|_| plain.build(SUBMISSIONS));
    let uring = uring.map_err(explain)?;

    // A profile may allow one of the three calls and block another.
    uring.submit().map_err(explain)?;
    let mut probe = Probe::new();
    uring.submitter().register_probe(&mut probe).map_err(explain)?;
    ensure!(
        uring.params().is_feature_ext_arg()
            && OPERATIONS.iter().all(|&operation| probe.is_supported(operation)),
        "this kernel's io_uring lacks operations that mesh needs; use Linux 5.15 or later"
    );
    Ok(uring)
}

fn explain(error: io::Error) -> anyhow::Error {
    let disabled = || {
        let setting = std::fs::read_to_string("/proc/sys/kernel/io_uring_disabled");
        setting.is_ok_and(|value| value.trim() != "0")
    };
    let remedy = match Errno::from_io_error(&error) {
        Some(Errno::PERM) if disabled() => "run `sysctl kernel.io_uring_disabled=0`",
        Some(Errno::PERM | Errno::ACCESS) => {
            "a seccomp or security profile blocks it, as Docker's default does; allow \
             io_uring_setup, io_uring_enter and io_uring_register in the profile"
        }
        Some(Errno::NOMEM) => "raise the locked-memory limit, `ulimit -l`",
        Some(Errno::MFILE) => "raise the limit on open files, `ulimit -n`",
        _ => "use Linux 5.15 or later with CONFIG_IO_URING, outside any sandbox that hides it",
    };
    anyhow!("cannot use io_uring: {error}; {remedy}")
}
