//! Running a line of `sh` on a host.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, memfd_create};

use super::slurm::Node;
use crate::supervise::channel::{self, readable};

/// Starts the line that is the answer. Login scripts may print others.
pub(super) const MARK: &str = "mesh-answer ";
/// Enough to copy the binary over a slow link, or for a program to take its state.
const TIMEOUT: Duration = Duration::from_secs(300);
/// The last two undo what a host's entry in `~/.ssh/config` may say for interactive logins.
const SSH_OPTIONS: &str = "-T -oBatchMode=yes -oConnectTimeout=10 -oServerAliveInterval=5 \
    -oRemoteCommand=none -oClearAllForwardings=yes";
/// Of a login that sshd turns away. With 64 at once, a jump host refuses three in four.
const LOGIN_ATTEMPTS: u32 = 8;

/// A command that gave no answer.
#[derive(Debug, thiserror::Error)]
#[error("{text}")]
struct Unanswered {
    text: String,
    /// An sshd hung up before the login, as it does past `MaxStartups`. Nothing has run.
    was_turned_away: bool,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) enum Shell {
    Here,
    /// The command, and the host.
    Ssh(String, String),
    Slurm(Node),
}

impl Shell {
    /// `script` has no single quote, backslash or newline, so any login shell passes it on unchanged.
    fn command(&self, script: &str) -> Command {
        debug_assert!(!script.contains(['\'', '\\', '\n', '!']));
        let mut command;
        match self {
            Self::Here => {
                command = Command::new("sh");
                command.args(["-c", script]);
            }
            Self::Ssh(ssh, host) => {
                let mut words = ssh.split_whitespace();
                command = Command::new(words.next().unwrap_or_default());
                command.args(words.chain(SSH_OPTIONS.split(' ')));
                command.args([host, "sh", "-c", &format!("'{script}'")]);
            }
            Self::Slurm(node) => {
                command = node.step();
                command.args(["sh", "-c", script]);
            }
        }
        command
    }

    /// Returns its answer. One that `stays` is left running.
    pub(super) fn run(&self, script: &str, input: &[u8], stays: bool) -> Result<String> {
        for attempt in 1..LOGIN_ATTEMPTS {
            match self.run_once(script, input, stays) {
                Err(error)
                    if error.downcast_ref().is_some_and(|it: &Unanswered| it.was_turned_away) =>
                {
                    let share = u32::from(meshd_base::random::bytes::<1>()[0]);
                    std::thread::sleep(Duration::from_millis(2) * attempt * share);
                }
                outcome => return outcome,
            }
        }
        self.run_once(script, input, stays)
    }

    fn run_once(&self, script: &str, input: &[u8], stays: bool) -> Result<String> {
        let file = || memfd_create("mesh-up", MemfdFlags::CLOEXEC).map(File::from);
        let (mut stdin, mut errors, mut command) = (file()?, file()?, self.command(script));
        stdin.write_all(input).and_then(|()| stdin.rewind())?;
        command.stdin(stdin).stdout(Stdio::piped()).stderr(errors.try_clone()?);
        if stays {
            command.process_group(0);
        }
        let mut child = command.spawn().with_context(|| {
            format!("install {:?}, which does not start", command.get_program())
        })?;
        let (mut stdout, mut text, deadline) =
            (child.stdout.take().context("it has a pipe")?, Vec::new(), Instant::now() + TIMEOUT);
        let answer = loop {
            let said = String::from_utf8_lossy(&text);
            if let Some(line) = said
                .split_inclusive('\n')
                .find_map(|line| line.strip_prefix(MARK)?.strip_suffix('\n'))
            {
                break Some(line.to_owned());
            }
            let mut bytes = [0; 1 << 16];
            channel::wait(&mut [readable(&stdout)], Some(deadline))?;
            match if Instant::now() < deadline {
                stdout.read(&mut bytes)?
            } else {
                child.kill().map(|()| 0)?
            } {
                0 => break None,
                len => text.extend(&bytes[..len]),
            }
        };
        if let Some(answer) = answer {
            return if stays { Ok(answer) } else { Ok(child.wait().map(|_| answer)?) };
        }
        let (status, mut said) = (child.wait()?, Vec::new());
        errors.rewind().and_then(|()| errors.read_to_end(&mut said))?;
        Err(self.explain(status, &String::from_utf8_lossy(&said)).into())
    }

    /// ssh and the loader tell their causes only in words.
    fn explain(&self, status: ExitStatus, said: &str) -> Unanswered {
        const REBUILD: &str =
            "build mesh on that host or one as old, and give it as --binary ARCH=FILE";
        let last = said.lines().last().map(str::trim);
        let is_ssh = matches!(self, Self::Ssh(..)) && status.code() == Some(255);
        let was_turned_away =
            is_ssh && said.contains("_exchange_identification") && !said.contains("open failed");
        let text = match (self, last) {
            (_, None) => format!(
                "it gave no answer ({status}); see that any --binary is this release's mesh"
            ),
            (_, Some(last)) if was_turned_away => {
                format!("{last}; raise MaxStartups in sshd_config there, or on its jump host")
            }
            (Self::Ssh(_, host), Some(last)) if is_ssh => {
                format!("{last}; see that `ssh {host} true` works with no question")
            }
            (_, Some(last)) if said.contains("GLIBC_") => {
                format!("its C library is older than this mesh needs ({last}); {REBUILD}")
            }
            (_, Some(last)) if status.code() == Some(126) => {
                format!(
                    "{last}; its home directory must allow programs to run, and --binary must suit its processor"
                )
            }
            (_, Some(last)) if status.code() == Some(127) => {
                format!("{last}; if it has another C library, {REBUILD}")
            }
            (_, Some(last)) => last.into(),
        };
        Unanswered { text, was_turned_away }
    }
}

#[test]
fn a_loaders_complaint_gets_a_remedy() {
    let script = "echo \"mesh: /lib64/libc.so.6: version GLIBC_2.34 not found\" >&2; exit 1";
    let text = Shell::Here.run(script, &[], false).unwrap_err().to_string();
    assert!(text.contains("GLIBC_2.34") && text.contains("--binary"), "{text}");
}
