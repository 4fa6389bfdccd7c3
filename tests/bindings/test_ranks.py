"""Groups of ranks, from C and from NumPy."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import PATIENCE, PROGRAMS, ROOT, build

import meshd
from meshd import Call


def each(fleet, members, work):
    """Each rank is a thread."""

    def rank(number):
        dir = fleet.dirs[members[number]]
        return work({"rank": number, "size": len(members), "dir": dir, "timeout": PATIENCE})

    with ThreadPoolExecutor(len(members)) as pool:
        return list(pool.map(rank, range(len(members))))


def test_c_ranks_take_their_places_from_the_job(up, tmp_path):
    program = build(tmp_path / "ranks", ROOT / "tests/bindings/ranks.c")
    job = up(2, "--slots=2").start(0, PROGRAMS / "mesh", "run", "-n", "3", program)
    assert job.finish() == "done\n" * 2


def test_a_fixed_group_makes_every_call(up):
    def work(place):
        with meshd.FixedGroup("fixed", **place) as group:
            rank = group.rank
            own, three = np.array([rank + 1], np.uint8), np.zeros(3, np.uint8)
            group.run(Call.gather(own, 1, three))
            assert three.tolist() == ([1, 2, 3] if rank == 1 else [0] * 3)
            group.run(Call.scatter(own, 1, three[::-1].copy()))
            group.run(Call.all_gather(own, three))
            assert three.tolist() == [3, 2, 1]
            group.run(Call.reduce(three, 2, "xor"))
            group.run(Call.broadcast(three, 2))
            group.run(Call.reduce_scatter(three, own, "average"))
            assert own == 3 - rank
            parts = [np.full(to, rank, np.float16) for to in range(3)]
            got = np.empty((3, rank), np.float16)
            group.run(Call.all_to_all(parts, got))
            assert got.tolist() == [[source] * rank for source in range(3)]
            pending = group.start(Call.receive(three, tag=5))
            group.start(Call.send(own, (rank + 1) % 3, 5))
            assert pending.wait() == ((rank - 1) % 3, 1) and pending.is_done()
            group.subgroup("all", range(3)).run(Call.barrier())

    each(up(2), [0, 1, 1], work)


def test_a_call_may_be_longer_than_a_rounds_limit(up):
    def work(place):
        with meshd.FixedGroup("long", **place) as group:
            data = np.full(2**28 + 1, group.rank, np.uint8)
            group.run(Call.broadcast(data, 1))
            return data.min()

    assert each(up(1), [0, 0], work) == [1, 1]


def test_an_elastic_group_goes_on_after_an_exception_in_a_rank(up):
    def work(place):
        with meshd.ElasticGroup("elastic", bytes([7 + place["rank"]]), **place) as group:
            assert group.state.tolist() == [7]
            if place["rank"] == 0:
                raise KeyError
            flags = np.array([place["rank"] == 1, False])
            assert group.run(Call.all_reduce(flags, "or")) == (1, 2)
            assert flags.tolist() == [True, False]
            with pytest.raises(meshd.RankError, match="root") as raised:
                group.run(Call.broadcast(flags, 0))
            assert (raised.value.kind, raised.value.ranks) == ("lost", (0,))
            return True

    def survive(place):
        try:
            return work(place)
        except KeyError:
            return False

    assert each(up(2), [0, 0, 1], survive) == [False, True, True]


def test_mistakes_are_named(up):
    dir = up(1).dirs[0]
    with pytest.raises(meshd.SetupError, match="mesh run"):
        meshd.FixedGroup("alone", dir=dir)
    with pytest.raises(meshd.RankError, match="ranks 0,2 to join"):
        meshd.FixedGroup("alone", rank=1, size=3, dir=dir, timeout=3)
    for make, error in [
        (lambda: Call.all_reduce(np.ones(4)[::2]), ValueError),
        (lambda: Call.all_reduce(np.ones(1), "mean"), ValueError),
        (lambda: Call.all_reduce(np.ones(1, complex)), TypeError),
        (lambda: Call.broadcast(np.frombuffer(b"x", np.uint8), 0), ValueError),
        (lambda: Call.send(b"x", 0), TypeError),
    ]:
        with pytest.raises(error):
            make()


def test_ctrl_c_ends_a_wait_and_a_forked_child_is_refused(up):
    script = """
import os, meshd, numpy
group = meshd.FixedGroup("alone", rank=0, size=1)
if os.fork() == 0:
    group.run(meshd.Call.barrier())
os.wait()
pending = group.start(meshd.Call.receive(numpy.ones(1), 0))
print("waiting", flush=True)
pending.wait()
"""
    rank = up(1).start(0, sys.executable, "-W", "ignore", "-c", script)
    rank.await_output("waiting")
    os.kill(rank.pid, signal.SIGINT)
    output = rank.finish(-signal.SIGINT)
    assert "KeyboardInterrupt" in output and "forked from" in output
