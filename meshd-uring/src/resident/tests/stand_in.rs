//! Builds the stand-in for `libcuda.so.1`, and runs a test with it on the library path.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Set in the process that has the stand-in.
const INSIDE: &str = "MESH_TEST_HAS_STAND_IN";
const TIME_LIMIT: Timespec = Timespec { tv_sec: 600, tv_nsec: 0 };

/// The loader reads its path once, so this runs the calling test again in a process of its own,
/// where it runs `body`.
pub(super) fn with_stand_in(test: &str, environment: &[(&str, &str)], body: impl FnOnce()) {
    if std::env::var_os(INSIDE).is_some() {
        return body();
    }
    let directory = tempfile::tempdir().unwrap();
    build(directory.path());
    let mut again = Command::new(std::env::current_exe().unwrap());
    again.args(["--exact", &format!("resident::tests::cuda::{test}"), "--nocapture"]);
    again.env(INSIDE, "1").env("LD_LIBRARY_PATH", directory.path());
    again.env_remove("CUDA_VISIBLE_DEVICES").envs(environment.iter().copied());
    let output = succeed(&mut again);
    assert!(output.contains(" 1 passed"), "{output}");
}

fn build(directory: &Path) {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    let sources = package.join("../tests/stand-in/driver");
    let compiler = || {
        let mut command = Command::new(std::env::var_os("CC").unwrap_or("cc".into()));
        command.args(["-O1", "-fPIC", "-pthread", "-ffp-contract=off", "-fno-math-errno", "-Wall"]);
        command.current_dir(directory);
        command
    };
    let mut link = compiler();
    // Its own calls must not reach the forwarders of the same names in the test binary.
    link.args(["-shared", "-Wl,-Bsymbolic", "-lm", "-o", "libcuda.so.1"]);
    link.args([sources.join("driver.c"), sources.join("grid.c")]);
    for program in ["beamform", "kmeans", "nbody", "roll_call"] {
        let object = format!("{program}.o");
        succeed(compiler().args(["-c", "-o", &object]).arg(sources.join("program.c")).args([
            format!("-DSOURCE=\"{}/../kernels/{program}.cu\"", package.display()),
            format!("-DPTX=\"{}/../ptx/{program}.ptx\"", package.display()),
            format!("-DEXPORT={program}"),
        ]));
        link.arg(object);
    }
    succeed(&mut link);
}

/// Returns all that it printed.
fn succeed(command: &mut Command) -> String {
    let log = tempfile::NamedTempFile::new().unwrap();
    let append = || File::options().append(true).open(log.path()).unwrap();
    // The child inherits the pipe as its input, and so hangs it up by ending.
    let (ended, held) = std::io::pipe().unwrap();
    let mut child = command.stdin(held).stdout(append()).stderr(append()).spawn().unwrap();
    command.stdin(Stdio::null());
    let wait = || poll(&mut [PollFd::new(&ended, PollFlags::IN)], Some(&TIME_LIMIT));
    if rustix::io::retry_on_intr(wait).unwrap() == 0 {
        child.kill().unwrap();
    }
    let status = child.wait().unwrap();
    let output = fs::read_to_string(log.path()).unwrap();
    assert!(status.success(), "{command:?}: {status}\n{output}");
    output
}
