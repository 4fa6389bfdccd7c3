//! Runs a test with the stand-in for `libcuda.so.1` on the library path.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

const TIME_LIMIT: Timespec = Timespec { tv_sec: 600, tv_nsec: 0 };

/// The loader reads its path once, so this runs the calling test again in a process of its own,
/// where it runs `body`. `gpus` lists their kinds.
pub(super) fn with_stand_in(gpus: &str, environment: &[(&str, &str)], body: impl FnOnce()) {
    if std::env::var_os(mesh_stand_in::TRACE).is_some() {
        return body();
    }
    let [log, trace] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
    let mut again = Command::new(std::env::current_exe().unwrap());
    again.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
    again.env("LD_LIBRARY_PATH", mesh_stand_in::DIRECTORY).env(mesh_stand_in::GPUS, gpus);
    again.env(mesh_stand_in::TRACE, trace.path()).env_remove("CUDA_VISIBLE_DEVICES");
    again.envs(environment.iter().copied());

    let append = || File::options().append(true).open(log.path()).unwrap();
    // The child inherits the pipe as its input, and so hangs it up by ending.
    let (ended, held) = std::io::pipe().unwrap();
    let mut child = again.stdin(held).stdout(append()).stderr(append()).spawn().unwrap();
    again.stdin(Stdio::null());
    let wait = || poll(&mut [PollFd::new(&ended, PollFlags::IN)], Some(&TIME_LIMIT));
    if rustix::io::retry_on_intr(wait).unwrap() == 0 {
        child.kill().unwrap();
    }
    let status = child.wait().unwrap();
    let output = fs::read_to_string(log.path()).unwrap();
    assert!(status.success() && output.contains(" 1 passed"), "{status}\n{output}");
    print!("{output}");
}

/// Only within [`with_stand_in`].
pub(super) fn trace() -> PathBuf {
    std::env::var_os(mesh_stand_in::TRACE).unwrap().into()
}
