"""Recording a member's steps, and taking them again with no fleet."""

import os
import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import PATIENCE, ROOT, eventually
from resident import (
    COUNTER,
    MESH,
    await_steps,
    fail,
    local,
    on,
    on_both_backends,
    source,
    succeed,
)

import meshd

REPLAY = "program", "replay"


def record_kmeans(tmp_path):
    run = ["run", "kmeans", f"--input={ROOT}/tests/data/digits.csv", "--set=k=10"]
    return succeed(*local(3), *run, f"--record={tmp_path}/record")


def test_a_replay_gives_the_runs_steps_and_output(tmp_path):
    ran = record_kmeans(tmp_path)
    steps = re.search(r"done after (\d+) steps", ran.stderr)[1]
    replayed = succeed(*REPLAY, tmp_path / "record")
    assert replayed.stdout == ran.stdout
    assert replayed.stderr.splitlines() == [
        f"replayed {steps} steps, from step 0 to step {int(steps) - 1}: every state is as recorded"
    ]

    whole = (tmp_path / "record").read_bytes()
    flipped = [
        whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (1000, len(whole) - 1)
    ]
    for damaged in [whole[:1000], *flipped]:
        (tmp_path / "record").write_bytes(damaged)
        assert "cut short or damaged" in fail(1, *REPLAY, tmp_path / "record")
    assert "no recording" in fail(1, *REPLAY, COUNTER)


def test_beamform_on_a_gpu_replays_on_the_cpu_through_a_kill_and_an_upgrade(up, tmp_path):
    fleet, record = up(3, "--blocks-per-sm=1", gpus=(0,)), tmp_path / "record"
    (tmp_path / "sensors.csv").write_text("0,0,0.25,0.5\n0,1,9.5,-1\n1,0,2,0.75\n1,1,0,2\n")
    ports = ["--port=in:samples:64:16", "--port=out:beam:32"]
    given = [f"--input={tmp_path}/sensors.csv", *ports, f"--record={record}"]
    succeed(*on(fleet), "start", "beamform", *given, "--sms=1")
    blocks = iter(enumerate(np.random.default_rng(8).normal(size=(36, 2, 16)).astype("f4")))
    with (
        meshd.Port("samples", "writer", dir=fleet.dirs[0]) as first,
        meshd.Port("samples", "writer", dir=fleet.dirs[1]) as second,
        meshd.Port("beam", "reader", dir=fleet.dirs[0]) as beam,
    ):

        def make_twelve():
            for _ in range(12):
                number, block = next(blocks)
                assert first.write(block[0], number)
                assert second.write(block[1], number)
            for _ in range(12):
                beam.wait(PATIENCE)
                beam.read(np.empty(8, "f4"))

        make_twelve()
        fleet.restart(2)
        make_twelve()
        await_steps(fleet, [0, 1, 2])
        succeed(*on(fleet), "upgrade", "beamform", ROOT / "kernels/beamform.cu", "--set=batch=2")
        make_twelve()
    output = succeed(*on(fleet), "output", "beamform").stdout
    succeed(*on(fleet), "stop", "beamform")
    replayed = succeed(*REPLAY, record)
    assert (replayed.stdout, output.split(",")[0]) == (output, "36.0")
    assert replayed.stderr.endswith("through 1 change: every state is as recorded\n")


@on_both_backends
def test_a_field_replays(tmp_path, gpus):
    np.save(tmp_path / "grid.npy", np.random.default_rng(9).normal(size=(20, 9)))
    # Its part comes from the halo below, and a replay says if that differs.
    text = (ROOT / "kernels/heat.cu").read_text()
    check = """const double *halo = (const double *)grid.now + grid.share_rows * grid.columns;
        if (m->thread == 0) *(double *)part = halo[4];
        return 8;"""
    sizes = "MESH_ALL_REDUCE(MESH_SUM, MESH_F64), planner->part_bytes = planner->result_bytes = 8;"
    text = text.replace("return 0;", check).replace("MESH_BARRIER;", sizes)
    (tmp_path / "own.cu").write_text(text)
    run = ["run", tmp_path / "own.cu", f"--input=grid={tmp_path}/grid.npy", "--set=steps=30"]
    succeed(*local(2), *run, f"--record={tmp_path}/record", gpus=gpus)
    assert succeed(*REPLAY, tmp_path / "record").stderr.splitlines() == [
        "replayed 30 steps, from step 0 to step 29: every state is as recorded"
    ]
    (tmp_path / "own.cu").write_text(text.replace("- 4 * u[0]", "- 3 * u[0]"))
    assert "at step 0" in fail(1, *REPLAY, tmp_path / "record", f"--program={tmp_path}/own.cu")


def test_a_recording_goes_on_after_its_own_member_has_died(up, tmp_path):
    fleet, record = up(3), tmp_path / "record"
    succeed(*on(fleet), "start", COUNTER, "--period=1ms", f"--record={record}")
    fleet.kill(0)
    with record.open("ab") as file:
        file.write(b"\x40\0\0\0{")
    fleet.restart(0)
    steps = await_steps(fleet, [0, 1, 2], more=200)
    succeed(*on(fleet), "stop", "counter")
    assert float(succeed(*REPLAY, record).stdout.split(",")[0]) > steps - 200


def test_what_finds_no_room_is_counted_and_holds_nothing_up(up, tmp_path):
    fleet, record = up(1), tmp_path / "record"
    sizes = "plan->operation = MESH_ALL_GATHER, plan->part_bytes = plan->result_bytes = 1 << 20;"
    program = source(tmp_path / "big.cu", sizes, "return 1 << 20;", "return true;")
    succeed(*on(fleet), "start", program, "--period=20ms", f"--record={record}")
    pid = fleet.daemons[0].pid
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    agent = min(int(child) for it in lists for child in it.read_text().split())
    os.kill(agent, signal.SIGSTOP)
    try:
        first = fleet.await_group(0, lambda _: True).round
        fleet.await_group(0, lambda group: group.round > first + 80)
    finally:
        os.kill(agent, signal.SIGCONT)
    eventually("the count", lambda: "recording lacks" in succeed(*on(fleet), "list").stdout)
    await_steps(fleet, [0], more=5)
    succeed(*on(fleet), "stop", "big")
    said = succeed(*REPLAY, record).stderr
    kept, last, lost = map(
        int, re.search(r"(\d+) steps.* to step (\d+).*\n(\d+) more", said).groups()
    )
    assert kept <= last + 1 <= kept + lost


@pytest.fixture
def crash(tmp_path):
    """A program that crashed at step 3, and its recording."""
    steps = "if (m->steps == 3) *(volatile int *)m->rows = 1;\nreturn 0;"
    counts = "if (m->thread == 0) *(int64_t *)state += STRIDE;\nreturn true;"
    program = source(tmp_path / "crash.cu", "plan->state_bytes = 8;", steps, counts)
    fail(1, *local(1), "run", program, "-DSTRIDE=1", f"--record={tmp_path}/record")
    return program, tmp_path / "record"


def test_a_replay_names_a_crash_or_a_state_that_differs(crash):
    program, record = crash
    assert f"at step 3, in {program}:9" in fail(1, *REPLAY, record)
    other = fail(1, *REPLAY, record, f"--program={program}", "-DSTRIDE=(1 + m->steps / 2)")
    assert "at step 2 the state or the field comes out unlike" in other


def debug(record, step, orders):
    command = [MESH, *REPLAY, record, "--debug", f"--step={step}"]
    return subprocess.run(
        command, input=orders, capture_output=True, text=True, timeout=PATIENCE, check=True
    ).stdout


def test_gdb_stops_at_a_step_with_its_source(crash):
    said = debug(crash[1], 2, "print *(long *)state\nnext\nkill\n")
    assert "$1 = 2" in said
    assert "return 0;" in said


def test_gdb_has_the_source_of_a_built_in_program(tmp_path):
    record_kmeans(tmp_path)
    said = debug(tmp_path / "record", 5, "print m->steps\nlist mesh_apply\nkill\n")
    assert "$1 = 5" in said
    assert "MESH_FN bool mesh_apply" in said
