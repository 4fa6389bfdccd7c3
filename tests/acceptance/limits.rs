//! Every command under tight limits: it works, or fails with a line. It never panics or hangs.
//!
//! Root is not held to all limits, so these run as a user who has no other process.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, chown};
use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use mesh_rack::Rack;
use mesh_rack::shell::{self, limited};

use crate::expect::{expect, outcome};
use crate::harness::{Setup, isolated, source};

/// The kernel counts a user's processes in all namespaces, so each test has a user of its own.
static USER: LazyLock<u32> = LazyLock::new(|| {
    let namespace = fs::metadata("/proc/self/ns/pid").expect("the test has a PID namespace");
    50_000 + (namespace.ino() % 10_000) as u32
});
/// On a file system of its own, with the user's home and temporary files.
const PLACE: &str = "/mnt/work";
/// Enough for all that a long run stores.
const DISK_KIB: usize = 64 << 10;

/// The fleet in `fleet` has two members, a job, a batch and a program.
const COMMANDS: [&str; 31] = [
    "keygen key-$RANDOM",
    "hosts 'n[1-9]'",
    "status",
    "doctor",
    "events",
    "trace -o trace.json",
    "run -n 2 echo hello",
    "run --sync files -n 2 ls",
    "run --sync files --keep out -n 1 touch out",
    "cp files copy",
    "gc",
    "run --detach -n 1 echo hello",
    "jobs",
    "logs old",
    "kill old",
    "drain 1 --undo",
    "queue submit --array 1-3 -- true",
    "queue list",
    "queue wait 0-1",
    "queue output 0-1",
    "program list",
    "program output counter -o output.csv",
    "program set counter add=1",
    "program logs counter",
    "program build /mnt/counter.cu",
    "port list",
    "--local 2 program run kmeans --input /mnt/digits.csv --set iterations=2 -o centroids.csv",
    "--local 2 run echo hello",
    "--local 1 queue submit --wait --array 1-3 -- echo {}",
    "--local 2 bench rounds --rounds 5",
    "--dir other up --local 2",
];

/// `mesh` with those words, after the shell has run `line`.
fn mesh(line: &str, words: &str) -> Command {
    let mut command = limited(40, "setpriv");
    command.args(["--reuid", &USER.to_string(), "--regid", &USER.to_string(), "--clear-groups"]);
    command.args(["bash", "-c", &format!("{line}; exec /mnt/mesh {words}")]).current_dir(PLACE);
    command.env_clear().env("PATH", "/usr/bin:/bin").env("CUDA_VISIBLE_DEVICES", "");
    command.env("HOME", PLACE).env("TMPDIR", PLACE).env("MESH_DIR", "/dev/shm/fleet");
    command
}

fn prepare(setup: &Setup) -> Result<()> {
    shell::run(limited(10, "mount").args("-t tmpfs none /mnt".split(' ')))?;
    fs::copy(setup.programs.join("mesh"), "/mnt/mesh")?;
    for name in ["counter.cu", "digits.csv"] {
        fs::copy(source(&format!("tests/data/{name}")), format!("/mnt/{name}"))?;
    }
    fs::create_dir(PLACE)?;
    shell::run(limited(10, "mount").args([
        "-t",
        "tmpfs",
        &format!("-osize={DISK_KIB}k"),
        "none",
        PLACE,
    ]))?;
    chown(PLACE, Some(*USER), Some(*USER))?;
    for words in [
        "up --local 2 --slots 4 --dead-time 60s --state-dir state",
        "run --detach --name old -n 1 echo hello",
        "queue submit --wait --array 1-3 -- echo {}",
        "program start /mnt/counter.cu --sms 1 --period 20ms",
    ] {
        shell::read(&mut mesh("mkdir -p files; echo text > files/a", words))?;
    }
    Ok(())
}

/// Runs each command `turns` times, after the line that `tighten` gives for it. A failure must have
/// `remedy`, unless another program has told its own cause.
fn check(
    setup: &Setup,
    remedy: &str,
    turns: usize,
    mut tighten: impl FnMut(&mut Rng, &str) -> Result<String>,
) -> Result<()> {
    prepare(setup)?;
    let (mut rng, mut faults, mut refusals) = (Rng::with_seed(setup.seed), Vec::new(), 0);
    let turns = if setup.is_long { 10 * turns } else { turns };
    for words in COMMANDS.iter().flat_map(|words| std::iter::repeat_n(words, turns)) {
        let line = tighten(&mut rng, words)?;
        let output = mesh(&line, words).output()?;
        let said = String::from_utf8_lossy(&output.stderr);
        let has_its_line = said
            .lines()
            .last()
            .is_some_and(|it| it.starts_with("mesh: ") || it.starts_with("  | "));
        let is_sound = match output.status.code() {
            _ if said.contains("panicked") => false,
            Some(0) => true,
            Some(1) => {
                has_its_line && (said.contains(remedy) || said.contains("compiler's message"))
            }
            // A rank's own code, where the limit was passed on to it.
            Some(_) => said.contains("ended: rank"),
            None => false,
        };
        refusals += u32::from(!output.status.success());
        if !is_sound {
            faults.push(format!("{line}; mesh {words}: {}\n{said}", output.status));
        } else if setup.is_long && !output.status.success() {
            eprintln!("{line}; mesh {words}: {}", said.lines().last().unwrap_or_default());
        }
        if words.ends_with("up --local 2") {
            mesh(":", "--dir other down").output()?;
        }
    }
    ensure!(faults.is_empty(), faults.join("\n"));
    ensure!(refusals > 0, "no limit was tight enough to matter");
    shell::read(&mut mesh("rm -f ballast", "run -n 2 true")).map(drop)
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn with_few_descriptors_each_command_works_or_says_why_not() -> Result<()> {
    isolated(|setup| {
        check(setup, "ulimit -n", 4, |rng, words| {
            Ok(format!("ulimit -n {}", rng.u32(4..if words.contains("--local") { 64 } else { 12 })))
        })
    })
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn with_few_processes_each_command_works_or_says_why_not() -> Result<()> {
    isolated(|setup| {
        check(setup, "ulimit -u", 4, |rng, words| {
            allow_threads(rng.usize(1..if words.contains("--local") { 24 } else { 4 }))
        })
    })
}

fn allow_threads(more: usize) -> Result<String> {
    let threads = shell::read(limited(10, "ps").args(["-Lo", "pid=", "-u", &USER.to_string()]))?;
    Ok(format!("ulimit -u {}", threads.lines().count() + more))
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn whichever_thread_a_program_lacks_it_is_not_blamed() -> Result<()> {
    isolated(|setup| {
        prepare(setup)?;
        let words = "--local 1 program run kmeans --input /mnt/digits.csv --set iterations=2";
        for more in 1..100 {
            let output = mesh(&allow_threads(more)?, words).output()?;
            if output.status.success() {
                ensure!(more > 1, "no limit was tight enough to matter");
                return Ok(());
            }
            let said = String::from_utf8_lossy(&output.stderr);
            ensure!(said.contains("ulimit -u") && !said.contains("mesh_apply"), "{more}: {said}");
        }
        bail!("it never ran")
    })
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn with_small_files_each_command_works_or_says_why_not() -> Result<()> {
    isolated(|setup| {
        check(setup, "ulimit -f", 3, |rng, _| {
            Ok(format!("ulimit -f {}", (1 << rng.u32(0..18)) - 1))
        })
    })
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn on_a_full_disk_each_command_works_or_says_why_not() -> Result<()> {
    isolated(|setup| {
        check(setup, "room", 3, |rng, _| {
            let left = 4 * rng.u32(0..4).pow(2);
            Ok(format!("cat /dev/zero >> ballast 2>/dev/null; truncate --size=-{left}K ballast"))
        })
    })
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn with_little_memory_each_command_works_or_says_why_not() -> Result<()> {
    isolated(|setup| {
        check(setup, "ulimit -", 3, |rng, _| {
            Ok(format!("ulimit -d {}", 2000 + rng.u32(0..140).pow(2)))
        })
    })
}

/// In this range a daemon starts, and then has buffers for only some of the queue's connections.
#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn a_batch_that_a_private_fleet_lacks_memory_for_ends() -> Result<()> {
    isolated(|setup| {
        prepare(setup)?;
        let try_with = |kib: u32| {
            let words = "--local 1 queue submit --wait --array 1-3 -- true";
            let (status, said) = outcome(&mut mesh(&format!("ulimit -d {kib}"), words))?;
            let is_sound = status == Some(0) || status == Some(1) && said.contains("ulimit -");
            ensure!(is_sound, "{kib} KiB: {status:?}: {said}");
            Ok(status == Some(1))
        };
        let were_refused: Vec<_> = std::thread::scope(|scope| {
            let lanes = (13_000..19_000).step_by(500).map(|kib| scope.spawn(move || try_with(kib)));
            let lanes = Vec::from_iter(lanes).into_iter();
            lanes.map(|lane| lane.join().expect("nobody panics")).collect::<Result<_>>()
        })?;
        ensure!(were_refused.contains(&true), "no limit was tight enough to matter");
        Ok(())
    })
}

/// The steps are smaller than anything that a thread maps as it starts.
#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn wherever_memory_runs_out_in_a_threads_start_nothing_panics() -> Result<()> {
    isolated(|setup| {
        prepare(setup)?;
        let try_with = |kib: &u32| {
            let output = mesh(&format!("ulimit -d {kib}"), "program output counter").output()?;
            let said = String::from_utf8_lossy(&output.stderr);
            let is_sound = output.status.success() || said.contains("ulimit -");
            ensure!(is_sound && !said.contains("panicked"), "{kib} KiB: {said}");
            Ok(())
        };
        // A command that can start no thread spends seconds waiting.
        let limits = Vec::from_iter((2000..3200).step_by(8));
        std::thread::scope(|scope| {
            let lanes = limits
                .chunks(limits.len() / 5)
                .map(|some| scope.spawn(move || some.iter().try_for_each(try_with)));
            Vec::from_iter(lanes)
                .into_iter()
                .try_for_each(|lane| lane.join().expect("nobody panics"))
        })
    })
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn with_a_small_stack_each_command_works_or_says_why_not() -> Result<()> {
    isolated(|setup| {
        check(setup, "ulimit -s", 2, |rng, _| Ok(format!("ulimit -s {}", 64 << rng.u32(0..7))))
    })
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn a_detached_job_outlasts_a_full_disk_and_its_log_says_what_is_missing() -> Result<()> {
    isolated(|setup| {
        prepare(setup)?;
        shell::run(limited(10, "mount").args(["-oremount,size=8m", PLACE]))?;
        let job = "run --detach --name chatty -n 1 sh -c 'yes | head -c 20000000; exit 3'";
        shell::read(&mut mesh(":", job))?;
        let missing = ["of the job's output is missing: No space left"];
        expect(&mut mesh("exec >/dev/null", "logs -f chatty"), 0, &missing)?;
        expect(&mut mesh(":", "jobs chatty"), 0, &["failed", "exited with 3"]).map(drop)
    })
}

/// A file stands in for the kernel's count of its kills, since a test may not run its machine out of memory.
#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn a_kill_for_memory_is_told_from_any_other() -> Result<()> {
    isolated(|setup| {
        let counters = tempfile::NamedTempFile::new()?;
        fs::write(&counters, "pgfault 9\noom_kill 3\n")?;
        shell::run(limited(30, "mount").arg("--bind").arg(counters.path()).arg("/proc/vmstat"))?;
        let rack = Rack::up(&setup.programs, 1, None, "--slots=1")?;
        let cases = [
            ("run -n 1", 4, "kill -9 $$", "killed by the kernel, because memory ran out"),
            ("run -n 1", 4, "kill -9 $$", "was killed by SIGKILL\n"),
            ("run -n 1", 5, "exit 137", "exited with 137 after the kernel killed a process"),
            (
                "queue submit --wait",
                6,
                "kill -9 $$",
                "killed by the kernel, because memory ran out",
            ),
            ("queue submit --wait", 6, "kill -9 $$", "it died of SIGKILL"),
        ];
        for (command, count, end, cause) in cases {
            // A rank's input ends only once its agent has read the count.
            let script = format!("cat; echo oom_kill {count} > {:?}; {end}", counters.path());
            let mut mesh = rack.mesh(0, command);
            let (_, said) =
                outcome(mesh.args(["sh", "-c", &script]).stdin(File::open("/dev/null")?))?;
            ensure!(said.contains(cause), "{script} gave:\n{said}");
        }
        Ok(())
    })
}
