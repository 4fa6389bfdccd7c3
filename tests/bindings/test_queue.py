"""Workers of the queue, in Python and in C."""

import re
import sys

import pytest
from harness import PROGRAMS, ROOT, build, run

import meshd


def queue(fleet, *words):
    return run(PROGRAMS / "mesh", "--dir", fleet.dirs[0], "queue", *words)


def test_the_manuals_worker_answers_every_line(up, tmp_path):
    fleet = up(1)
    (tmp_path / "lines").write_text("één\ntwo words\n")
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs/queue.md").read_text(), re.DOTALL)[1]
    fleet.start(0, sys.executable, "-c", source)
    batch = queue(fleet, "submit", "--wait", "--app=upper", f"--each-line={tmp_path}/lines")
    assert queue(fleet, "output", batch) == "ÉÉN\nTWO WORDS\n"


def test_a_worker_times_out_and_holds_one_task_at_a_time(up):
    fleet = up(1)
    with meshd.Worker("ours", dir=fleet.dirs[0]) as worker:
        with pytest.raises(meshd.TimedOutError):
            worker.reserve(0.01)
        with pytest.raises(meshd.MisuseError):
            worker.complete()
        queue(fleet, "submit", "--app=ours", "--grid=a=1,2", "--grid=b=x")
        assert worker.reserve(90) == meshd.Task(batch=1, number=1, attempt=1, input="a=1 b=x")
        with pytest.raises(meshd.MisuseError):
            worker.reserve(0)


def test_a_worker_in_c_fails_one_task_and_dies_over_another(up, tmp_path):
    fleet = up(1)
    worker = build(tmp_path / "worker", ROOT / "tests/bindings/worker.c")
    batch = queue(fleet, "submit", "--app=ours", "--array=1-3", "--retries=1")
    fleet.start(0, worker).finish(code=9)
    fleet.start(0, worker)
    queue(fleet, "wait", batch)
    assert queue(fleet, "output", batch) == "1/1 2/2 3/2 "
