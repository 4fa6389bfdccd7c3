//! Running a line of `sh` on a host.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::supervise::channel::{self, readable};

/// Starts the line that is the answer. Login scripts may print others.
pub(super) const MARK: &str = "mesh-answer ";
/// Enough to copy the binary over a slow link, or for a program to take its state.
const TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone, PartialEq, Eq)]
pub(super) enum Shell {
    Here,
    /// The command, and the host.
    Ssh(String, String),
    /// The node.
    Slurm(String),
}

impl Shell {
    /// `script` has no single quote, backslash or newline, so any login shell passes it on unchanged.
    fn command(&self, script: &str) -> Command {
        debug_assert!(!script.contains(['\'', '\\', '\n', '!']));
        let mut words: Vec<String> = match self {
            Self::Here => vec![],
            Self::Ssh(ssh, host) => {
                let options = "-T -oBatchMode=yes -oConnectTimeout=10 -oServerAliveInterval=5";
                [ssh, options, host]
                    .iter()
                    .flat_map(|it| it.split_whitespace())
                    .map(String::from)
                    .collect()
            }
            Self::Slurm(node) => {
                let step = "srun --quiet --overlap --whole --nodes=1 --ntasks=1 --cpu-bind=none --mpi=none --job-name=mesh --nodelist";
                step.split(' ').chain([&**node]).map(String::from).collect()
            }
        };
        let quote = if matches!(self, Self::Ssh(..)) { "'" } else { "" };
        words.extend(["sh".into(), "-c".into(), format!("{quote}{script}{quote}")]);
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        command
    }

    /// Returns its answer. One that `stays` is left running.
    pub(super) fn run(&self, script: &str, input: &[u8], stays: bool) -> Result<String> {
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
        let silence = || {
            format!("it gave no answer ({status}); see that any --binary is this release's mesh")
        };
        let cause = String::from_utf8_lossy(&said)
            .lines()
            .last()
            .map_or_else(silence, |line| line.trim().into());
        match self {
            Self::Ssh(_, host) if status.code() == Some(255) => {
                bail!("{cause}; see that `ssh {host} true` works with no question")
            }
            _ => bail!(cause),
        }
    }
}
