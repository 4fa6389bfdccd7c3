//! Outside programs, each with a time limit and none left behind.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::libc;
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{self, OpenptFlags};
use tempfile::NamedTempFile;

pub const PATIENCE: Duration = Duration::from_secs(90);

pub fn mesh() -> Command {
    command(env!("CARGO_BIN_EXE_mesh"))
}

pub fn meshd() -> Command {
    command(env!("CARGO_BIN_EXE_meshd-uring"))
}

#[expect(unsafe_code)]
fn command(program: &str) -> Command {
    // Tests in the background or under nohup would hand these down as ignored.
    for ending in [libc::SIGINT, libc::SIGQUIT, libc::SIGHUP] {
        // SAFETY: the default action runs no code of ours.
        unsafe { libc::signal(ending, libc::SIG_DFL) };
    }
    let mut command = Command::new(program);
    command.env_remove("MESH_DIR").env("CUDA_VISIBLE_DEVICES", "").stdin(Stdio::null());
    command
}

/// `command`, started by a shell that has first run `line`.
pub fn after(line: &str, command: &Command) -> Command {
    let mut shell = Command::new("bash");
    shell.args(["-c", &format!("{line} && exec \"$@\""), "bash"]).stdin(Stdio::null());
    shell.arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => shell.env(name, value),
            None => shell.env_remove(name),
        };
    }
    shell.current_dir(command.get_current_dir().unwrap_or(Path::new(".")));
    shell
}

/// A new terminal: our end, and the end for a program.
pub fn terminal() -> (OwnedFd, OwnedFd) {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = pty::openpt(flags).unwrap();
    pty::unlockpt(&ours).unwrap();
    let theirs = pty::ioctl_tiocgptpeer(&ours, flags).unwrap();
    (ours, theirs)
}

/// Polls until `condition` gives something.
#[track_caller]
pub fn eventually<T>(what: &str, mut condition: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = condition() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

pub fn signal(pid: u64, signal: Signal) {
    kill_process(Pid::from_raw(pid.try_into().unwrap()).unwrap(), signal).unwrap();
}

pub fn is_running(pid: u64) -> bool {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_, rest)| !rest.starts_with('Z'))
}

pub fn children(pid: u64) -> Vec<u64> {
    let parent = |child: &u64| {
        let stat = fs::read_to_string(format!("/proc/{child}/stat")).ok()?;
        stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse::<u64>().ok()
    };
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|child| parent(child) == Some(pid)).collect()
}

/// Killed when dropped.
pub struct Process {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let append = |path: &Path| fs::File::options().append(true).open(path).unwrap();
        command.stdout(append(stdout.path())).stderr(append(stderr.path()));
        Self { child: command.spawn().unwrap(), stdout, stderr }
    }

    pub fn pid(&self) -> u64 {
        self.child.id().into()
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    pub fn stdout_bytes(&self) -> Vec<u8> {
        fs::read(&self.stdout).unwrap()
    }

    #[track_caller]
    pub fn wait_for_code(&mut self) -> Option<i32> {
        eventually("a process to end", || self.child.try_wait().unwrap()).code()
    }

    #[track_caller]
    pub fn wait(&mut self) -> Ended {
        let code = self.wait_for_code();
        Ended { code, stdout: fs::read_to_string(&self.stdout).unwrap(), stderr: self.stderr() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("process {} said:\n{}", self.pid(), self.stderr());
        }
    }
}

#[track_caller]
pub fn run(command: &mut Command) -> Ended {
    Process::start(command).wait()
}

impl Ended {
    /// Its standard output.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.stdout
    }

    /// It said one line, which holds all of `words`.
    #[track_caller]
    pub fn refusal(self, code: i32, words: &[&str]) {
        let shape = (self.code, self.stderr.lines().count(), self.stdout.as_str());
        assert_eq!(shape, (Some(code), 1, ""), "{self:?}");
        assert!(words.iter().all(|word| self.stderr.contains(word)), "{words:?} in {self:?}");
    }

    /// A refusal that lines of progress may come before.
    #[track_caller]
    pub fn late_refusal(mut self, code: i32, words: &[&str]) {
        self.stderr = self.stderr.lines().last().unwrap_or_default().into();
        self.refusal(code, words);
    }
}
