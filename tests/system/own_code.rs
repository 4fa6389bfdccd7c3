//! A user's own program: building it, shipping it, and what becomes of a faulty one.

use std::fs;
use std::process::Command;

use crate::fleet::Fleet;
use crate::process::{mesh, run};
use crate::programs::{DIGITS, numbers};

const HISTOGRAM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../kernels/examples/histogram.cu");
pub const COUNTER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/data/counter.cu");

fn counts_the_digits(command: &mut Command) {
    let values = numbers(&fs::read_to_string(DIGITS).unwrap());
    let count = |bin: u8| values.iter().filter(|&&value| value == f64::from(bin)).count() as f64;
    let found = run(command.args(["--set=bins=17", "--input", DIGITS])).success();
    assert_eq!(numbers(&found), (0..17).map(count).collect::<Vec<_>>());
}

#[test]
fn the_guides_example_runs_from_its_source() {
    counts_the_digits(mesh().args(["--local=3", "program", "run", HISTOGRAM]));
}

#[test]
fn a_built_program_runs_where_there_is_no_compiler() {
    let dir = tempfile::tempdir().unwrap();
    run(mesh().args(["program", "build", HISTOGRAM]).current_dir(&dir)).success();
    let bare = |program: &str| {
        let mut command = mesh();
        command.args(["--local=2", "program", "run", program]).current_dir(&dir);
        command.env("PATH", "").env_remove("CC");
        command
    };
    counts_the_digits(&mut bare("histogram.mesh"));
    run(&mut bare(HISTOGRAM)).refusal(1, &["\"cc\"", "not found", "mesh program build"]);

    let whole = fs::read(dir.path().join("histogram.mesh")).unwrap();
    fs::write(dir.path().join("cut.mesh"), &whole[..whole.len() - 1]).unwrap();
    run(&mut bare("cut.mesh")).refusal(1, &["cut.mesh", "cut short"]);
    run(&mut bare(DIGITS)).refusal(1, &["not a built program"]);
}

#[test]
fn the_compilers_message_reaches_the_user_once() {
    let dir = tempfile::tempdir().unwrap();
    let source = fs::read_to_string(HISTOGRAM).unwrap().replace("return false;", "return flase;");
    let line = 1 + source.lines().position(|line| line.contains("flase")).unwrap();
    fs::write(dir.path().join("my own.cu"), source).unwrap();
    let ended = run(mesh().args(["--local=1", "program", "run", "my own.cu"]).current_dir(&dir));
    let errors = ended
        .stderr
        .lines()
        .filter(|text| text.starts_with(&format!("my own.cu:{line}:")) && text.contains("error"));
    assert_eq!((ended.code, errors.count()), (Some(1), 1), "{ended:?}");
}

#[test]
fn headers_and_macros_come_from_the_flags() {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("the headers")).unwrap();
    fs::copy(COUNTER, dir.path().join("the headers/body.h")).unwrap();
    fs::write(dir.path().join("outer.cu"), "#include <body.h>\n").unwrap();
    let arguments = ["--local=2", "program", "run", "outer.cu", "-I", "the headers", "-DVERSION=7"];
    let output = run(mesh().args(arguments).arg("--set=steps=5").current_dir(&dir)).success();
    assert_eq!(numbers(&output), [5.0, 0.0, 7000.0, 0.0]);
}

#[test]
fn a_plan_that_refuses_is_a_wrong_call() {
    let fleet = Fleet::up(2, &[]);
    let histogram =
        |flags: &[&str]| run(fleet.mesh(0).args(["program", "run", HISTOGRAM]).args(flags));
    histogram(&[]).late_refusal(2, &["histogram: it needs an --input"]);
    histogram(&["--input", DIGITS, "--set=bin=3"]).late_refusal(2, &["its settings are bins"]);
}

#[test]
fn a_cuda_only_program_needs_a_gpu() {
    let dir = tempfile::tempdir().unwrap();
    let source = "#define MESH_CUDA_ONLY\n#include \"mesh.h\"\n#if MESH_CPU\n\
        static void mesh_plan(mesh_planner *plan) { plan->operation = MESH_BARRIER; }\n\
        #else\ntemplate <int N> __device__ void nothing() {}\n#endif\n";
    fs::write(dir.path().join("only.cu"), source).unwrap();
    let ended = run(mesh().args(["--local=2", "program", "run", "only.cu"]).current_dir(&dir));
    ended.late_refusal(1, &["no member that is up has a GPU"]);
}

#[test]
fn a_crash_or_a_hang_is_reported_with_its_member_and_the_daemons_carry_on() {
    let fleet = Fleet::up(2, &[]);
    let counter = |flags: &[&str]| {
        run(fleet.mesh(0).args(["program", "run", COUNTER, "--sms=1"]).args(flags))
    };
    for (flags, cause) in [
        (["--set=crash_on=1", "--step-limit=1min"], "member 1: it crashed with signal: 11"),
        (["--set=hang_on=0", "--step-limit=3s"], "member 0: a step did not end in 3s"),
    ] {
        let ended = counter(&[&flags[..], &["--set=steps=10"]].concat());
        assert!(ended.stderr.contains(cause), "{ended:?}");
    }
    assert_eq!(numbers(&counter(&["--set=steps=10"]).success())[0], 10.0);
}

#[test]
fn nbody_gives_the_same_bits_on_any_number_of_members_and_keeps_its_momentum() {
    let dir = tempfile::tempdir().unwrap();
    let value =
        |index: u32| if index.is_multiple_of(7) { 1.0 } else { f64::from(index * index).sin() };
    let row = |row: u32| {
        (7 * row..7 * row + 7).map(|i| value(i).to_string()).collect::<Vec<_>>().join(",")
    };
    let input = (0..29).map(row).collect::<Vec<_>>().join("\n");
    fs::write(dir.path().join("bodies.csv"), &input).unwrap();
    let [alone, shared] = ["--local=1", "--local=3"].map(|local| {
        run(mesh().args([local, "program", "run", "nbody", "--input=bodies.csv"]).current_dir(&dir))
            .success()
    });
    assert_eq!(alone, shared);
    let momentum = |table: &str| numbers(table).chunks(7).map(|body| body[4]).sum::<f64>();
    assert!(
        (momentum(&alone) - momentum(&input)).abs() < 1e-9 && numbers(&alone) != numbers(&input)
    );
}

#[test]
fn what_a_step_prints_is_shown_with_its_member() {
    let mut counter = mesh();
    let ended = run(counter.args([
        "--local=2",
        "program",
        "run",
        COUNTER,
        "--set=steps=500",
        "--set=chatty=500",
    ]));
    for member in 0..2 {
        let tag = format!("[{member}] step ");
        let mut steps: Vec<u32> =
            ended.stderr.lines().filter_map(|it| it.strip_prefix(&tag)?.parse().ok()).collect();
        // A step may be repeated.
        steps.dedup();
        assert!(steps.into_iter().eq(0..500), "{ended:?}");
    }
    assert_eq!(numbers(&ended.success())[0], 500.0);

    let fleet = Fleet::up(2, &[]);
    fleet
        .program(
            0,
            &["start", COUNTER, "--sms=1", "--set=chatty=20", "--set=steps=20", "--period=10ms"],
        )
        .success();
    for logs in [&["logs", "-f", "counter"][..], &["logs", "counter"]] {
        let text = fleet.program(1, logs).success();
        assert!(
            ["[0] step 0\n", "[0] step 19\n", "[1] step 19\n"].iter().all(|it| text.contains(it)),
            "{text}"
        );
    }
}

#[test]
fn each_kind_of_crash_has_its_own_cause_and_its_step() {
    let fleet = Fleet::up(1, &[]);
    let built = fleet.root.path().join("counter.mesh").display().to_string();
    fleet.program(0, &["build", COUNTER, "-o", &built]).success();
    let causes =
        ["SIGSEGV", "Assertion `plan->fault != 2' failed", "exit status: 9", "__builtin_trap"];
    for (fault, cause) in (1..).zip(causes) {
        let ended = fleet
            .program(0, &["run", &built, &format!("--set=fault={fault}"), "--set=fault_step=137"]);
        assert_eq!(ended.stderr.contains("indices"), fault == 1, "{ended:?}");
        ended.late_refusal(1, &[cause, "at step 137"]);
    }
}
