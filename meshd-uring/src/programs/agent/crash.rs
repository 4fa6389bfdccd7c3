//! Why a runner of our own has ended.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use rustix::process::Signal;

use crate::programs::backend::Pulse;
use crate::programs::protocol::Failure;

/// As the dynamic loader ends a process.
const LOADER_FAILED: i32 = 127;
/// How kernels/runtime/guards.h begins its last line.
const GUARD: &str = "mesh: it wrote ";

/// `pulse` and `last_line` are the runner's last. The C library tells its causes only in words.
pub(crate) fn explain(
    status: ExitStatus,
    pulse: Option<Pulse>,
    source_line: Option<String>,
    last_line: &str,
) -> Failure {
    let step = match pulse.filter(|pulse| pulse.edition != 0) {
        Some(pulse) => format!("at step {}", pulse.steps),
        None => "before its first step".into(),
    };
    let when = source_line.map_or(step.clone(), |line| format!("{step}, in {line}"));
    let after = if last_line.is_empty() {
        String::new()
    } else {
        format!(", after printing {last_line:?}")
    };
    let crashed = |remedy: &str| format!("it crashed with {status} {when}; {remedy}");
    Failure::Fatal(match status.signal().and_then(Signal::from_named_raw) {
        Some(Signal::KILL | Signal::TERM) => {
            return Failure::Lost("its process was killed; see whether memory ran out".into());
        }
        Some(Signal::SEGV | Signal::BUS) => crashed(
            "check its indices against the sizes in its mesh_plan, and keep large arrays off the stack",
        ),
        Some(Signal::FPE) => crashed("look for an integer division by zero"),
        Some(Signal::ILL | Signal::TRAP) => crashed(
            "look for __builtin_trap, or for undefined behaviour that the compiler made into one",
        ),
        Some(Signal::ABORT) if last_line.contains("stack overflow") => {
            format!(
                "it overflowed its stack {when}; look for endless recursion, and keep large arrays in scratch"
            )
        }
        Some(Signal::ABORT) if let Some(deed) = last_line.strip_prefix(GUARD) => {
            format!("{when}, it wrote {deed}; check that index against its mesh_plan")
        }
        Some(Signal::ABORT) if last_line.contains("Assertion") => {
            let assertion = last_line.strip_prefix(crate::process::RUNNER).unwrap_or(last_line);
            format!("an assert failed {step}: {}", assertion.trim_start_matches([':', ' ']))
        }
        Some(Signal::ABORT) => format!("it crashed in abort() {when}{after}"),
        Some(_) => crashed("see what sent that signal"),
        None if status.code() == Some(LOADER_FAILED) && last_line.contains(" error") => {
            format!(
                "the dynamic loader ended it {when}{after}; build it on a machine like this member"
            )
        }
        None => format!(
            "its process ended with {status} {when}{after}; to end, return false from mesh_apply"
        ),
    })
}
