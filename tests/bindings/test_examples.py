"""The examples, and the manual's quotations from them."""

import os
import re
import signal
import sys
import textwrap

import numpy as np
import pytest
from harness import PROGRAMS, ROOT, build

import meshd

C = ROOT / "meshd-uring/c/examples"
PYTHON = ROOT / "meshd-uring/python/examples"
STEPS = 3000


@pytest.fixture(scope="module")
def totals(tmp_path_factory):
    """The command that counts, in each language. The kernel runs as C."""
    place = tmp_path_factory.mktemp("examples")
    stand_in = f"-I{ROOT}/tests/bindings/stand_in"
    return {
        "c": [build(place / "c", C / "total.c")],
        "kernel": [build(place / "kernel", stand_in, "-xc", C / "total.cu", "-xnone")],
        "python": [sys.executable, PYTHON / "total.py"],
        "rust": [PROGRAMS / "examples/total"],
    }


def test_all_four_languages_count_in_one_group(up, totals):
    fleet = up(4)
    counters = [fleet.start(member, *command) for member, command in enumerate(totals.values())]
    assert [counter.finish() for counter in counters] == ["10000\n"] * 4


def test_a_kernel_wakes_a_daemon_that_always_sleeps(up, totals):
    # Unless it is woken, the daemon looks ten times a second, and this takes a quarter of an hour.
    assert up(1, "--poll=sleep").start(0, *totals["kernel"]).finish() == "10000\n"


@pytest.mark.parametrize("language", ["c", "kernel", "python", "rust"])
def test_an_evicted_example_enters_again(up, totals, language):
    fleet = up(2, "--dead-time=2s")
    counter = fleet.start(1, *totals[language])
    with meshd.Group("total", part_capacity=8, state_len=8, dir=fleet.dirs[0], timeout=90) as group:
        group.enter()
        assert group.all_reduce(np.int64(1)).participants == (0, 1)
        fleet.daemons[1].send_signal(signal.SIGSTOP)
        while group.all_reduce(np.int64(1)).participants != (0,):
            pass
        # Only a hand-over can give it this total.
        np.frombuffer(group.state, np.int64)[0] = 777_777
        fleet.await_group(0, lambda it: it.participants == (0,))
        fleet.daemons[1].send_signal(signal.SIGCONT)
        fleet.await_group(0, lambda it: it.participants == (0, 1))
        group.close()
    assert counter.finish() == "777777\n"


def test_training_outlives_a_participant_and_takes_it_back(up):
    fleet = up(3)
    command = [os.environ["MESH_TEST_TORCH"], PYTHON / "train.py", ROOT / "tests/data/digits.csv"]
    trainers = [fleet.start(member, *command, f"--steps={STEPS}") for member in range(3)]

    def hold_up_training():
        """Returns the last step that is done."""
        trainers[0].send_signal(signal.SIGSTOP)
        return fleet.await_group(1, lambda it: it.owing == (0,) and it.waited_us > 200_000).round

    trainers[0].await_output("gradients from [0, 1, 2]")
    killed_after = hold_up_training()
    trainers[2].kill()
    fleet.await_group(1, lambda it: it.participants == (0, 1))
    trainers[0].send_signal(signal.SIGCONT)
    trainers[1].await_output("gradients from [0, 1]")
    first_without = re.search(r"step (\d+).*from \[0, 1\]", trainers[1].output())
    assert int(first_without[1]) == killed_after + 1

    back_after = hold_up_training()
    trainers[2] = fleet.start(2, *command, f"--steps={STEPS}")
    fleet.await_group(1, lambda it: it.participants == (0, 1, 2))
    trainers[0].send_signal(signal.SIGCONT)
    logs = [trainer.finish().splitlines() for trainer in trainers]
    assert re.fullmatch(rf"step {back_after}, .*: entered with the others' weights", logs[2][0])
    assert re.fullmatch(rf"step {STEPS}, loss \S+: weights \w+", logs[0][-1])
    assert logs[0][-1] == logs[1][-1] == logs[2][-1]
    first, last = (float(re.search(r"loss (\S+):", logs[0][line])[1]) for line in (0, -1))
    assert last < first / 10


@pytest.mark.parametrize("page", ["attached.md", "python.md"])
def test_the_manual_quotes_the_examples(page):
    files = [*C.iterdir(), *PYTHON.glob("*.py"), ROOT / "meshd-uring/examples/total.rs"]
    sources = [file.read_text() for file in files]
    text = (ROOT / "docs" / page).read_text()
    blocks = re.findall(r"^```(?:c|cuda|python|rust)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert blocks
    for block in blocks:
        depths = [textwrap.indent(block, " " * depth) for depth in (0, 4, 8)]
        assert any(quoted in source for quoted in depths for source in sources), block
