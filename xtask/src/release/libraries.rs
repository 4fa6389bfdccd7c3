//! What users built on the release's libraries: in Python, in C, and for firmware.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use mesh_rack::Process;

use super::builds::{self, Builds};
use super::fleet::{Fleet, expect_exit, expect_lines};
use crate::shell::{self, limited};
use crate::{bindings, python};

/// Of the release's tests, those that use each part of the package, and depend on no wording.
const PYTHON_TESTS: [&str; 9] = [
    "test_python.py::test_all_reduce_agrees_with_numpy",
    "test_python.py::test_all_gather_joins_rows_and_names_each_part",
    "test_python.py::test_a_gather_into_out_keeps_its_rows_when_a_participant_is_lost",
    "test_python.py::test_broadcast_gives_the_roots_part_whatever_its_length",
    "test_python.py::test_a_round_that_timed_out_is_still_delivered",
    "test_python.py::test_a_daemons_death_is_an_exception",
    "test_live.py::test_a_port_carries_arrays_and_counts_overruns",
    "test_live.py::test_a_late_participant_catches_up_and_the_tails_and_the_trace_name_it",
    "test_queue.py::test_the_manuals_worker_answers_every_line",
];
/// The name under which programs that were linked with the release look for the library.
const SONAME: &str = "libmeshd.so.0";
/// This case uses the bytes past the released spec, to which a later release may give a meaning.
const NOT_PROMISED: &str = "newer_spec";
/// The cases look for words in each error's text, which may change. Its code may not.
const CASES_IN_ANY_WORDS: &str = "#define _DEFAULT_SOURCE
#include <string.h>
#define strstr(text, words) (text)
#include <cases.c>
";

pub(super) fn wheel(Builds { released, present }: &Builds) -> Result<()> {
    let (package, prefix) = (builds::place("python"), tempfile::tempdir()?);
    let python = || {
        let mut python = limited(600, python::program("python"));
        python.env("PYTHONPATH", &package).current_dir(released.source.join("tests/bindings"));
        python
    };
    // The same interpreter may have the present wheel installed.
    let found = shell::read(python().args(["-c", "import meshd; print(meshd.__file__)"]))?;
    ensure!(Path::new(&found).starts_with(&package), "Python imports {found}");

    let mut pytest = python();
    pytest.args(["-m", "pytest", "--quiet", "-x", "-p", "no:cacheprovider"]).args(PYTHON_TESTS);
    pytest.env("MESH_TEST_PROGRAMS", &present.programs).env("MESH_TEST_PREFIX", prefix.path());
    expect_exit(&mut pytest, 0).map(drop)
}

pub(super) fn firmware(builds: &Builds) -> Result<()> {
    crate::firmware::fleet::check(&builds.firmware()).map(drop)
}

pub(super) fn c(Builds { released, present }: &Builds) -> Result<()> {
    let place = tempfile::tempdir()?;
    let built = bindings::build(&["build", "--package=meshd-c"], "libmeshd.so")?;
    fs::copy(built.join("libmeshd.so"), place.path().join(SONAME))?;
    let compile = |source: &Path, name: &str| {
        let mut cc = limited(120, "cc");
        cc.arg("-I").arg(released.source.join("meshd-uring/c/include"));
        cc.arg("-I").arg(released.source.join("tests/bindings"));
        shell::read(cc.arg(source).args([SONAME, "-o", name]).current_dir(&place))
    };
    let program = |name: &str| {
        let mut program = limited(120, place.path().join(name));
        program.env("LD_LIBRARY_PATH", place.path());
        program
    };

    fs::write(place.path().join("any_words.c"), CASES_IN_ANY_WORDS)?;
    compile(Path::new("any_words.c"), "cases")?;
    let source = fs::read_to_string(released.source.join("tests/bindings/cases.c"))?;
    let cases = source.lines().filter_map(|it| it.strip_prefix("    CASE(")?.strip_suffix(");"));
    let cases: Vec<_> = cases.filter(|&case| case != NOT_PROMISED).collect();
    ensure!(!cases.is_empty(), "the release's cases.c lists no case");
    for case in cases {
        Fleet::with(&[present; 2], |fleet| {
            let dirs = [0, 1].map(|id| fleet.rack.path(id));
            expect_lines(program("cases").arg(case).args(dirs), &["passed"])
        })
        .with_context(|| format!("the case {case}"))?;
    }

    // This worker fails task 2 once, and dies over task 3 once.
    compile(&released.source.join("tests/bindings/worker.c"), "worker")?;
    Fleet::with(&[present], |fleet| {
        let client = fleet.client(present, 0);
        let batch = client.read("queue submit --app=ours --array=1-3 --retries=1")?;
        expect_exit(program("worker").env("MESH_DIR", fleet.rack.path(0)), 9)?;
        let mut worker = Command::new(place.path().join("worker"));
        worker.env("LD_LIBRARY_PATH", place.path()).env("MESH_DIR", fleet.rack.path(0));
        let _worker = Process::start(&mut worker)?;
        client.read(&format!("queue wait {batch}"))?;
        expect_lines(&mut client.mesh(&format!("queue output {batch}")), &["1/1 2/2 3/2 "])
    })
}
