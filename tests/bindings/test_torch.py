"""The backend of `torch.distributed`, and Replicas. Their ranks are the scripts in tests/torch."""

import contextlib
import json
import os
import random
import signal
from itertools import pairwise

import harness
import pytest
from harness import PROGRAMS, ROOT, eventually

TORCH = os.environ["MESH_TEST_TORCH"]
SCRIPTS = ROOT / "tests/torch"
# With this set, all of PyTorch's suite runs, and a training lives through 100 kills.
IS_LONG = "MESH_TEST_LONG" in os.environ
SLOTS = "--slots=2"


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """Each rank imports PyTorch, and they share the cores."""
    monkeypatch.setattr(harness, "PATIENCE", 900 if IS_LONG else 300)


def launch(fleet, flags, *command, **variables):
    words = [PROGRAMS / "mesh", "run", *flags.split(), TORCH, *command]
    return fleet.processes.start(*words, MESH_DIR=str(fleet.dirs[0]), **variables)


def last_json(output):
    return json.loads(next(it for it in reversed(output.splitlines()) if it.startswith("{")))


def test_importing_meshd_does_not_import_pytorch():
    harness.run(TORCH, "-c", "import meshd, sys; assert 'torch' not in sys.modules")


def test_pytorchs_own_cases_pass(up):
    fleet = up(2)
    some = "gather_(object|full)|reduce_(sum|max)$|scatter$|send_recv|isend|barrier|CPU$|sparse"

    def passed(backend):
        suite = [TORCH, SCRIPTS / "suite.py", backend, *fleet.dirs, "" if IS_LONG else some]
        ends = last_json(fleet.start(0, *suite).finish())
        return {name for name, end in ends.items() if end == "passed"}, ends

    ours, ends = passed("mesh")
    # It reads the settings of Gloo's own C++ class.
    cannot_apply = {"test_ddp_logging_data_cpu"}
    assert {name for name, end in ends.items() if end == "failed"} <= cannot_apply
    assert len(ours) >= 25
    if IS_LONG:
        assert passed("gloo")[0] - ours == cannot_apply


def test_calls_of_every_kind_and_a_rank_that_hangs_and_dies(up, tmp_path):
    job = launch(up(2, SLOTS), "-n 3 --keep-going", SCRIPTS / "calls.py", STORES=str(tmp_path))
    assert job.finish(128 + signal.SIGKILL).count("survived") == 2, job.output()


def test_habits_of_training_loops(up):
    launch(up(2), "-n 2 --map-by node", SCRIPTS / "habits.py").finish()


def test_parallel_training_gives_gloos_losses_and_the_same_bits_again(up, tmp_path):
    fleet = up(2, SLOTS)
    gloo, *ours = [
        last_json(launch(fleet, "-n 4", SCRIPTS / "models.py", it, tmp_path / str(n)).finish())
        for n, it in enumerate(["gloo", "mesh", "mesh"])
    ]
    assert len(gloo) == 5 and ours[0] == ours[-1]
    for way, losses in gloo.items():
        assert ours[0][way] == pytest.approx(losses, rel=1e-4) and losses[0] > 0, way


def test_the_readmes_training_outlives_a_rank(up):
    example = ROOT / "meshd-uring/python/examples/survive.py"
    output = launch(up(3), "-n 3 --map-by node --restart-ranks 1", example).finish()
    assert "step 500 was taken by ranks (0, 1, 2)" in output
    assert "step 501 was taken by ranks (0, 2)" in output
    sums = [float(line.split()[-1]) for line in output.splitlines() if "ends with" in line]
    assert sums == [sums[0]] * 3 and sums[0] == pytest.approx(8, abs=0.01)


def test_no_step_is_lost_or_taken_twice_through_kills_of_ranks_and_daemons(up, tmp_path):
    fleet, chance = up(3, SLOTS), random.Random(1)
    job = launch(fleet, "-n 3 --map-by node --restart-ranks 500", SCRIPTS / "replica.py", tmp_path)

    def notes(rank):
        with contextlib.suppress(FileNotFoundError):
            return (tmp_path / f"steps-{rank}").read_text().split("\n")[:-1]
        return []

    def latest(rank):
        assert job.poll() is None, job.output()
        with contextlib.suppress(FileNotFoundError), (tmp_path / f"steps-{rank}").open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 500))
            lines = log.read().split(b"\n")[1:-1]
            return lines and json.loads(lines[-1])

    dead = set()

    def whole():
        last = [latest(rank) for rank in range(3)]
        return all(it and len(it[1]) == 3 and it[3] not in dead for it in last) and last

    for kill in range(100 if IS_LONG else 3):
        last = eventually("all ranks", whole)
        pid = chance.choice(last)[3]
        # The job's own daemon must live, and one rank with the state.
        elsewhere = [it[2] for it in last if it[2] != 0]
        if kill % 3 == 1 and elsewhere:
            member = chance.choice(elsewhere)
            dead.update(it[3] for it in last if it[2] == member)
            fleet.restart(member)
        else:
            dead.add(pid)
            os.kill(pid, signal.SIGKILL)
    end = eventually("all ranks", whole)[0][0] + 500
    (tmp_path / "soon").write_text(str(end))
    (tmp_path / "soon").rename(tmp_path / "end")

    ends = [line for line in job.finish().splitlines() if line[0].isdigit()]
    assert ends == [ends[0]] * 3 and ends[0].startswith(f"{end} "), job.output()
    steps = {}
    for rank in range(3):
        own = [json.loads(line) for line in notes(rank)]
        assert all(a[0] + 1 == b[0] for a, b in pairwise(own) if a[3] == b[3])
        for step, ranks, _, _, _, weights in own:
            assert steps.setdefault(step, (ranks, weights)) == (ranks, weights)
    assert sorted(steps) == list(range(1, end + 1))
