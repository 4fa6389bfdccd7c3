"""States that differ, guards, the line of a crash, and saving and resuming."""

import numpy as np
import pytest
from harness import ROOT
from resident import (
    COUNTER,
    attempt,
    await_steps,
    fail,
    local,
    on,
    on_both_backends,
    source,
    succeed,
)

SIZES = """plan->operation = MESH_ALL_GATHER, plan->output_rows = plan->output_columns = 1;
    plan->state_bytes = 8, plan->part_bytes = 12, plan->result_bytes = 768;
    plan->scratch_bytes = 5;"""


def drifter(tmp_path, goes_on="m->steps < 9"):
    """From step 3 on, member 1 adds its id to the state."""
    adds = "if (m->thread == 0 && m->steps >= 3 && m->member == 1) *(int64_t *)state += m->member;"
    shows = "*output = *(const int64_t *)state;"
    return source(tmp_path / "drift.cu", SIZES, apply=f"{adds} return {goes_on};", output=shows)


@on_both_backends
def test_states_that_differ_give_no_output_and_check_names_the_step(tmp_path, gpus):
    run = [*local(3), "run", drifter(tmp_path)]
    who = "(one on members 0,2, another on member 1)"
    assert f"differs between members after 10 steps {who}; --check" in fail(1, *run, gpus=gpus)
    assert f"at step 3, after mesh_apply {who}" in fail(1, *run, "--check", gpus=gpus)
    assert succeed(*run, "--check", "--hosts=0,2", gpus=gpus).stdout == "0.0\n"


@pytest.mark.parametrize("operation", ["MESH_ALL_GATHER", "MESH_BARRIER"])
def test_a_member_that_would_end_before_the_others_gives_no_output(tmp_path, operation):
    program = drifter(tmp_path, "*(int64_t *)state < 2 && m->steps < 9")
    program.write_text(program.read_text().replace("MESH_ALL_GATHER", operation))
    fail(1, *local(3), "run", program)


def test_a_running_program_is_compared_for_its_output(up, tmp_path):
    fleet = up(3)
    succeed(*on(fleet), "start", drifter(tmp_path, "true"), "--period=1ms")
    await_steps(fleet, [0, 1, 2], more=5)
    assert "another on member 1" in fail(1, *on(fleet), "output", "drift")
    assert "another on member 1" in fail(1, *on(fleet), "save", "drift", tmp_path / "saved")
    own = [succeed(*on(fleet), "output", "drift", f"--member={member}") for member in range(2)]
    assert float(own[0].stdout) == 0 < float(own[1].stdout)
    assert "differs" in own[0].stderr


def test_check_changes_no_result_and_outlives_a_kill(up):
    fleet = up(3)
    succeed(*on(fleet), "start", COUNTER, "--check", "--period=1ms", "--set=ballast=9000")
    fleet.restart(1)
    await_steps(fleet, [0, 1, 2])
    succeed(*on(fleet), "upgrade", "counter", COUNTER, "-DVERSION=2")
    assert succeed(*on(fleet), "output", "counter").stdout.split(",")[1:3] == ["0.0", "2000.0"]


def line_of(program, words):
    lines = program.read_text().splitlines()
    return f"in {program}:{1 + next(at for at, line in enumerate(lines) if words in line)}"


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("((char *)m->scratch)[m->steps + 3] = 1;", "past its scratch of 5 bytes"),
        ("((float *)part)[m->steps + 1] = 1;", "past its part of 12 bytes"),
        ("((char *)state)[1 - (int)m->steps] = 0;", "before its state of 8 bytes"),
        ("memset((void *)state, 0, 7 + m->steps);", "past its state of 8 bytes"),
    ],
)
def test_a_guard_names_the_line_that_writes_out_of_bounds(tmp_path, statement, words):
    steps = {"contribute": f"{statement}\nreturn 0;", "apply": "return m->steps < 2;"}
    program = source(tmp_path / "wild.cu", SIZES, top="#include <string.h>", **steps)
    cause = fail(1, *local(1), "run", program, "--check")
    assert f"at step 2, {line_of(program, statement)}, it wrote {words}" in cause


@pytest.mark.parametrize(
    "statement",
    [
        "mesh_add((int64_t *)(m->steps * 8), 1);",
        "memset((void *)(m->steps * 8), 1, m->rows + 999);",
        "if (m->rows == 0) __builtin_trap();",
        "abort();",
    ],
)
def test_a_crash_names_its_step_and_line(tmp_path, statement):
    program = source(
        tmp_path / "crash.cu",
        SIZES,
        top="#include <stdlib.h>\n#include <string.h>\nvolatile uint64_t when = 2;",
        contribute=f"if (m->steps != when) return 0;\n{statement}\nreturn 0;",
        apply="return true;",
    )
    assert f"at step 2, {line_of(program, statement)}" in fail(1, *local(1), "run", program)


def test_a_smashed_stack_is_a_crash_and_no_hang(tmp_path):
    smash = (
        "volatile char own[8]; for (uint64_t i = 0; i < 200 + m->rows; i++) own[i] = 65; abort();"
    )
    program = source(tmp_path / "smash.cu", contribute=smash, top="#include <stdlib.h>")
    assert "it crashed" in fail(1, *local(1), "run", program)


@on_both_backends
def test_a_save_goes_on_to_the_same_result_on_other_members(up, tmp_path, gpus):
    bodies = np.random.default_rng(5).normal(size=(30, 7))
    np.save(tmp_path / "in.npy", np.abs(bodies))
    given, saved = [f"--input={tmp_path}/in.npy", "--set=dt=0.002"], tmp_path / "saved"
    fleet = up(2, gpus=gpus)
    succeed(*on(fleet), "start", "nbody", *given, "--set=steps=0", "--period=5ms")
    steps = int(succeed(*on(fleet), "save", "nbody", saved).stderr.split()[-2])
    succeed(*on(fleet), "stop", "nbody")

    until = f"--set=steps={steps + 50}"
    expected = succeed(*local(1), "run", "nbody", *given, until).stdout
    resumed = succeed(*local(3), "run", f"--from={saved}", until, gpus=gpus)
    assert (resumed.stdout, f"from step {steps}" in resumed.stderr) == (expected, True)
    assert succeed(*local(1), "run", "nbody", *given, f"--from={saved}", until).stdout == expected
    # A run from the start would differ.
    other = succeed(*local(1), "run", f"--from={saved}", until, "--set=dt=0.001").stdout
    assert other != succeed(*local(1), "run", "nbody", given[0], until, "--set=dt=0.001").stdout


def test_a_wrong_save_is_refused(up, tmp_path):
    fleet, saved = up(1), tmp_path / "saved"
    succeed(*on(fleet), "start", COUNTER, "--period=5ms", "--set=ballast=5000")
    succeed(*on(fleet), "save", "counter", saved)
    run, whole = [*local(1), "run", f"--from={saved}"], saved.read_bytes()
    assert "another size" in fail(2, *run, "--set=ballast=8")
    np.save(tmp_path / "x.npy", np.ones(3))
    assert "other inputs" in fail(2, *run, f"--input={tmp_path}/x.npy")
    for damaged in [whole[:-1], whole[:-9] + b"?" + whole[-8:]]:
        saved.write_bytes(damaged)
        assert "cut short or damaged" in fail(1, *run)
    assert "no saved program" in attempt(*local(1), "run", f"--from={COUNTER}").stderr


def test_version_1_of_a_save_and_of_a_recording_opens():
    """Both are of nbody on these bodies, with dt=0.25."""
    golden, bodies = ROOT / "tests/data/golden", ROOT / "tests/data/golden/bodies.csv"
    run = [*local(1), "run", "nbody", f"--input={bodies}", "--set=dt=0.25"]
    resumed = succeed(*local(1), "run", f"--from={golden}/nbody-1.save", "--set=steps=99")
    assert resumed.stdout == succeed(*run, "--set=steps=99").stdout
    replayed = succeed("program", "replay", golden / "nbody-1.record")
    assert replayed.stdout == succeed(*run, "--set=steps=2").stdout
