//! The emulated machine, which takes shell commands on its console. tests/arm/init is the other end.

use std::io::{PipeReader, Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mesh_rack::Process;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// On the host's clock, for the boot and for each command. The longest takes under 1 min.
const PATIENCE: Duration = Duration::from_secs(600);
const SHOWN_LINES: usize = 40;

/// It ends when this is dropped.
pub(super) struct Machine {
    emulator: Process,
    /// The guest's console, and the emulator's own complaints.
    console: PipeReader,
    transcript: Vec<u8>,
    /// How much of the transcript has been taken as answers.
    taken: usize,
}

#[derive(Debug, PartialEq)]
struct Answer {
    status: usize,
    output: Vec<u8>,
    errors: Vec<u8>,
}

impl Machine {
    /// Returns once the guest takes commands.
    pub(super) fn start(kernel: &Path, initramfs: &Path) -> Result<Self> {
        // It ends even if we are killed.
        let mut qemu = Command::new("setpriv");
        qemu.args(["--pdeathsig=KILL", "qemu-system-aarch64"]);
        qemu.args(["-machine", "virt", "-cpu", "neoverse-n1", "-m", "1G"]);
        // The guest's clock counts instructions, a nanosecond each, and skips idle time. So however
        // slow or busy the host is, no member falls silent and no wait times out.
        qemu.args(["-smp", "1", "-icount", "shift=0,sleep=off"]);
        qemu.args(["-nodefaults", "-display", "none", "-nic", "none", "-serial", "stdio"]);
        // A panic ends the emulator. The mitigations would only slow it down.
        qemu.args(["-no-reboot", "-append", "panic=-1 mitigations=off console=ttyAMA0 quiet"]);
        qemu.arg("-kernel").arg(kernel).arg("-initrd").arg(initramfs);
        let mut machine = Self::spawn(qemu)?;
        machine.await_answer(PATIENCE).with_context(|| machine.last_words())?;
        Ok(machine)
    }

    fn spawn(mut emulator: Command) -> Result<Self> {
        let (console, writer) = std::io::pipe()?;
        emulator.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer);
        let child = emulator.spawn().with_context(|| format!("cannot start {emulator:?}"))?;
        Ok(Self { emulator: Process(child), console, transcript: Vec::new(), taken: 0 })
    }

    /// Runs a line in the guest's shell, and returns its standard output. It must succeed.
    pub(super) fn run(&mut self, line: &str) -> Result<String> {
        let keyboard = self.emulator.0.stdin.as_mut().expect("it is piped");
        // If the emulator has ended, the wait says so.
        let _ = writeln!(keyboard, "{line}");
        let answer = self.await_answer(PATIENCE).with_context(|| format!("under `{line}`"))?;
        let Answer { status, output, errors } = answer;
        ensure!(status == 0, "`{line}` exited with {status}: {}", String::from_utf8_lossy(&errors));
        Ok(String::from_utf8(output)?)
    }

    fn await_answer(&mut self, patience: Duration) -> Result<Answer> {
        let deadline = Instant::now() + patience;
        loop {
            if let Some((answer, end)) = first_answer(&self.transcript[self.taken..]) {
                self.taken += end;
                return Ok(answer);
            }
            let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now()))?;
            let ready = poll(&mut [PollFd::new(&self.console, PollFlags::IN)], Some(&left))?;
            ensure!(ready > 0, "the guest gave no answer in {patience:?}");
            let mut bytes = [0; 4096];
            let len = self.console.read(&mut bytes)?;
            ensure!(len > 0, "the guest has died");
            self.transcript.extend(&bytes[..len]);
        }
    }

    /// The end of the console, for an error.
    pub(super) fn last_words(&self) -> String {
        let text = String::from_utf8_lossy(&self.transcript);
        let lines: Vec<_> = text.lines().collect();
        let tail = &lines[lines.len().saturating_sub(SHOWN_LINES)..];
        format!("the Arm check failed, and the guest's console ends:\n{}", tail.join("\n"))
    }
}

/// With the position after it. It is `None` until all of it has come.
fn first_answer(console: &[u8]) -> Option<(Answer, usize)> {
    let start = console.windows(3).position(|bytes| bytes == b"@@ ")? + 3;
    let body = start + console[start..].iter().position(|&byte| byte == b'\n')? + 1;
    let head = str::from_utf8(&console[start..body]).ok()?;
    let numbers: Result<Vec<usize>, _> = head.split_whitespace().map(str::parse).collect();
    let [status, output_len, errors_len] = numbers.ok()?[..] else { return None };
    let end = body + output_len + errors_len;
    let (output, errors) = console.get(body..end)?.split_at(output_len);
    Some((Answer { status, output: output.into(), errors: errors.into() }, end))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guest(script: &str) -> Machine {
        let mut shell = Command::new("sh");
        shell.args(["-c", script]);
        Machine::spawn(shell).unwrap()
    }

    #[test]
    fn an_answer_counts_only_once_it_is_whole() {
        let console = b"booting\n@@ 3 4 2\n@@ 1no@@ 0";
        let answer = Answer { status: 3, output: b"@@ 1".into(), errors: b"no".into() };
        assert_eq!(first_answer(console), Some((answer, 23)));
        assert!((0..23).all(|len| first_answer(&console[..len]).is_none()));
    }

    #[test]
    fn a_command_that_fails_or_a_guest_that_dies_is_an_error() {
        let mut machine = guest(r"read a; printf '@@ 2 0 3\nwhy'; read b; echo Kernel panic");
        assert_eq!(machine.run("a").unwrap_err().to_string(), "`a` exited with 2: why");
        assert_eq!(format!("{:#}", machine.run("b").unwrap_err()), "under `b`: the guest has died");
        assert!(machine.last_words().ends_with("Kernel panic"));
    }

    #[test]
    fn a_guest_that_says_nothing_is_an_error() {
        let silence = guest("read line").await_answer(Duration::from_millis(10)).unwrap_err();
        assert_eq!(silence.to_string(), "the guest gave no answer in 10ms");
    }
}
