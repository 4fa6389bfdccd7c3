"""The Python package as it is installed."""

import array
import contextlib
import ctypes
import dataclasses
import gc
import json
import os
import signal
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from harness import PATIENCE, PROGRAMS, eventually, run

import meshd

LARGE = 1 << 20


def join(fleet, member, **spec):
    spec = {"part_capacity": LARGE, "state_len": 8, "timeout": PATIENCE} | spec
    return fleet.processes.stack.enter_context(meshd.Group("g", dir=fleet.dirs[member], **spec))


def founders(fleet):
    groups = [join(fleet, member) for member in range(len(fleet.dirs))]
    assert [group.enter().participants for group in groups] == [tuple(range(len(groups)))] * len(
        groups
    )
    return groups


@pytest.fixture
def pair(up):
    return founders(up(2))


@pytest.fixture
def alone(up):
    return founders(up(1))[0]


def same(found, wanted):
    np.testing.assert_array_equal(found, wanted, strict=True)


def test_all_reduce_agrees_with_numpy(pair):
    draw = np.random.default_rng(1)
    for dtype in (np.int32, np.int64, np.float16, np.float32, np.float64):
        for reduction, fold in (("sum", np.add), ("min", np.minimum), ("max", np.maximum)):
            first, second = (100 * draw.normal(size=(2, 300, 70))).astype(dtype)
            wanted = fold(first, second)
            pair[1].start_all_reduce(second, reduction, out=second)
            same(pair[0].all_reduce(first, reduction).result, wanted)
            assert pair[1].wait().result is second
            same(second, wanted)


def test_bfloat16_goes_as_its_bits(pair):
    def bits(value):
        return np.array([value], np.float32).view(np.uint16)[1:]

    pair[1].start_all_reduce(bits(1.5), element="bf16")
    same(pair[0].all_reduce(bits(2.25), element="bf16").result, bits(3.75))


def test_all_gather_joins_rows_and_names_each_part(pair):
    rows = np.arange(12.0).reshape(4, 3)
    room = np.full(20, -1.0)
    pair[1].start_all_gather(rows[1:], out=room)
    outcome = pair[0].all_gather(rows[:1])
    same(outcome.result, rows)
    assert (outcome.round, outcome.participants, outcome.lengths) == (1, (0, 1), (24, 72))
    same(outcome.part(1), rows[1:].ravel())
    with pytest.raises(KeyError, match="no part from member 2"):
        outcome.part(2)
    same(pair[1].wait().result, rows.ravel())
    assert room[11:13].tolist() == [11, -1]


def test_a_gather_into_out_keeps_its_rows_when_a_participant_is_lost(pair):
    row, table = np.arange(3.0).reshape(1, 3), np.zeros((2, 3))
    pair[1].leave()
    outcome = pair[0].all_gather(row, out=table)
    same(outcome.result, row)
    same(outcome.part(0), row[0])
    assert np.shares_memory(outcome.result, table)
    with pytest.raises(ValueError, match="3 bytes are not whole rows of 8"):
        pair[0].all_gather(b"abc", out=np.zeros(2))


def test_broadcast_gives_the_roots_part_whatever_its_length(pair):
    pair[1].start_broadcast(b"settings", 1)
    assert pair[0].broadcast(b"", 1).result.tobytes() == b"settings"
    pair[1].wait()
    pair[1].start_barrier()
    assert pair[0].barrier().round == 2


def test_anything_with_a_buffer_will_do(alone):
    same(alone.all_reduce(array.array("d", [1, 2])).result, np.array([1.0, 2.0]))
    same(alone.all_reduce((ctypes.c_int32 * 2)(3, 4)).result, np.array([3, 4], np.int32))
    same(alone.all_reduce(np.float32(5)).result, np.array(5, np.float32))
    same(alone.all_gather(np.int64(6)).result, np.array([6]))
    same(alone.all_gather(np.empty((0, 3))).result, np.empty((0, 3)))
    records = np.array([(1, 2.5)], [("FOO", "i4"), ("bar", "f8")])
    same(alone.all_gather(records).result, records)
    room = bytearray(2)
    alone.broadcast(memoryview(b"hi"), 0, out=room)
    assert room == b"hi"


def test_a_result_is_the_callers_to_keep(alone):
    first = alone.all_reduce(np.ones(4)).result
    alone.all_reduce(np.zeros(4))
    same(first, np.ones(4))


def test_a_round_with_an_out_allocates_no_array(alone):
    part = np.ones(LARGE // 8)
    tracemalloc.start()
    alone.all_reduce(part, out=part)
    with_out = tracemalloc.get_traced_memory()[1]
    alone.all_reduce(part)
    without = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert with_out < 4096 and LARGE <= without < LARGE + 4096


def test_result_memory_has_a_long_result_whenever_it_is_first_asked_for(up):
    dir, part = up(1).dirs[0], np.arange(1 << 16, dtype=np.float64)
    for calls_before in range(3):
        with meshd.Group("g", part_capacity=part.nbytes, dir=dir, timeout=PATIENCE) as group:
            group.enter()
            calls = [lambda: group.start_all_reduce(part), group.wait]
            for call in calls[:calls_before]:
                call()
            total = np.frombuffer(group.result_memory)
            for call in calls[calls_before:]:
                call()
            assert (total == part).all()
            assert (group.all_reduce(2 * part).result == 2 * part).all()
            assert (total == 2 * part).all()


def test_the_mailboxs_own_memory_serves_as_part_and_out_and_outlives_the_group(up):
    with meshd.Group("g", part_capacity=16, dir=up(1).dirs[0], timeout=PATIENCE) as group:
        part, total = np.frombuffer(group.part_memory), np.frombuffer(group.result_memory)
        group.enter()
        part[:] = 1, 2
        assert group.all_reduce(part, out=total).result is total
        group.all_reduce(part[1:])
        assert total.tolist() == [2, 2]
    with pytest.raises(meshd.MisuseError, match="was left"):
        group.barrier()
    del group
    gc.collect()
    assert total.tolist() == [2, 2]


def test_a_bad_argument_publishes_nothing(alone):
    ones = np.ones(4)
    for error, words, call in [
        (TypeError, "pass a NumPy array", lambda: alone.all_reduce([1.0])),
        (TypeError, "cannot be reduced", lambda: alone.all_reduce(b"12345678")),
        (TypeError, "cannot be reduced", lambda: alone.all_reduce(ones.astype(">f8"))),
        (TypeError, "Python objects", lambda: alone.all_gather(ones, out=ones.astype(object))),
        (ValueError, "ascontiguousarray", lambda: alone.all_gather(ones[::2])),
        (ValueError, "ascontiguousarray", lambda: alone.all_gather(ones.reshape(2, 2).T)),
        (ValueError, "read-only", lambda: alone.all_gather(ones, out=bytes(32))),
        (ValueError, "type or size", lambda: alone.all_reduce(ones, out=np.ones(4, np.int64))),
        (ValueError, "type or size", lambda: alone.all_reduce(ones, out=np.ones(5))),
        (ValueError, "sum, min or max", lambda: alone.all_reduce(ones, "mean")),
        (ValueError, "no element", lambda: alone.all_reduce(ones, element="f8")),
        (ValueError, "whole number", lambda: alone.all_reduce(b"123", element="f16")),
        (ValueError, "no member -1", lambda: alone.broadcast(ones, -1)),
        (ValueError, "capacity", lambda: alone.all_gather(bytes(LARGE + 1))),
        (ValueError, "timeout cannot be", lambda: setattr(alone, "timeout", -1)),
        (meshd.MisuseError, "start one first", alone.wait),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert alone.barrier().round == 1


def test_a_result_that_does_not_fit_is_an_error_and_the_group_goes_on(pair):
    for words, call in [
        ("has 11 bytes and out has 8", lambda: pair[0].all_gather(np.ones(1), out=np.ones(1))),
        ("not whole rows", lambda: pair[0].all_gather(np.ones(1))),
        ("differs", pair[0].barrier),
    ]:
        pair[1].start_all_gather(b"abc")
        with pytest.raises((ValueError, meshd.RoundError), match=words):
            call()
        with contextlib.suppress(meshd.RoundError):
            pair[1].wait()
    pair[1].start_broadcast(b"abc", 1)
    with pytest.raises(ValueError, match="has 3 bytes and out has 4"):
        pair[0].broadcast(b"", 1, out=bytearray(4))
    assert pair[1].wait().round == 4


def test_a_refusal_to_join_says_why(up, tmp_path):
    fleet = up(2)
    with pytest.raises(meshd.NoDaemonError, match="mesh up"):
        meshd.Group("g", part_capacity=8, dir=tmp_path / "nowhere")
    with pytest.raises(ValueError, match="not in the roster"):
        join(fleet, 0, participants=range(3))
    with pytest.raises(ValueError, match="size cannot be -1"):
        join(fleet, 0, state_len=-1)
    first, _ = join(fleet, 0), join(fleet, 1, state_len=16)
    with pytest.raises(meshd.SetupError, match="already"):
        join(fleet, 0)
    with pytest.raises(meshd.MisuseError, match="enter the group first"):
        first.barrier()
    with pytest.raises(meshd.SetupError, match="members 1 joined with another"):
        first.enter()


def test_a_round_that_timed_out_is_still_delivered(pair):
    total = np.ones(1)
    pair[0].timeout = 0
    with pytest.raises(meshd.TimedOutError):
        pair[0].all_reduce(total, out=total)
    pair[0].timeout = 0.12
    with pytest.raises(TimeoutError):
        pair[0].wait()
    with pytest.raises(meshd.MisuseError, match="wait for it first"):
        pair[0].barrier()
    pair[1].all_reduce(np.ones(1))
    pair[0].timeout = None
    assert pair[0].wait().result is total and total[0] == 2


@pytest.fixture
def long_trio(up):
    fleet = up(3)
    groups = [join(fleet, member, part_capacity=64 * LARGE) for member in range(3)]
    for group in groups:
        group.enter()
    return groups, [np.arange(8 * LARGE - 3) << member for member in range(3)]


def test_a_long_result_replaces_its_part(long_trio):
    groups, parts = long_trio
    for length in (len(parts[0]), LARGE // 2, LARGE + 1):
        arrays = [part[:length].copy() for part in parts]
        for group, array_ in zip(groups[1:], arrays[1:], strict=True):
            group.start_all_reduce(array_, out=array_)
        assert groups[0].all_reduce(arrays[0], out=arrays[0]).result is arrays[0]
        for result in (arrays[0], groups[1].wait().result, groups[2].wait().result):
            same(result, 7 * parts[0][:length])


def test_a_long_result_comes_in_a_new_array_like_its_part(long_trio):
    groups, parts = long_trio
    parts = [part[: 3 * LARGE].reshape(3, LARGE) for part in parts]
    before = parts[0].copy()
    parts[0].flags.writeable = False
    for group, part in zip(groups[1:], parts[1:], strict=True):
        group.start_all_reduce(part)
    same(groups[0].all_reduce(parts[0]).result, 7 * before)
    same(parts[0], before)


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_blocks_that_were_copied_early_are_taken_back(long_trio, is_interrupted):
    groups, parts = long_trio
    total = parts[0].copy()
    with half_a_round(groups, parts, lambda: total[1] == 7, is_interrupted):
        outcome = groups[0].all_reduce(total, out=total)
    if is_interrupted:
        same(total, parts[0])
        groups[2].leave()
        outcome = groups[0].wait()
    assert outcome.participants == (0, 1) and outcome.result is total
    same(total, 3 * parts[0])


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_new_array_keeps_no_block_that_was_taken_back(long_trio, is_interrupted):
    groups, parts = long_trio
    words = mailbox_words(groups[0])
    with half_a_round(groups, parts, lambda: words[0xE4 // 4] != 0, is_interrupted):
        outcome = groups[0].all_reduce(parts[0])
    if is_interrupted:
        groups[2].leave()
        outcome = groups[0].wait()
    assert outcome.participants == (0, 1)
    same(outcome.result, 3 * np.arange(len(parts[0])))


def test_an_exception_leaves_an_out_beside_the_part_as_it_was(long_trio):
    groups, parts = long_trio
    out = np.full_like(parts[0], -1)
    # The second member shows when a block is made, since the first does not ask.
    second = mailbox_words(groups[1])
    second[0x114 // 4] = second[0x40 // 4] + 1
    with half_a_round(groups, parts, lambda: second[0xE4 // 4] != 0, is_interrupted=True):
        groups[0].all_reduce(parts[0], out=out)
    assert (out == -1).all()


@contextlib.contextmanager
def half_a_round(groups, parts, has_early_block, is_interrupted):
    """The last member writes only the start of its part, so the first's round stops half way.

    Then either the first is interrupted, or the last leaves.
    """
    write_half_a_part(groups[2], parts[2])
    groups[1].start_all_reduce(parts[1])

    def go_on():
        try:
            eventually("an early block", has_early_block)
            seen.set()
        finally:
            os.kill(os.getpid(), signal.SIGINT) if is_interrupted else groups[2].leave()

    seen, thread = threading.Event(), threading.Thread(target=go_on)
    thread.start()
    with pytest.raises(KeyboardInterrupt) if is_interrupted else contextlib.nullcontext():
        yield
    thread.join()
    assert seen.is_set()


def mailbox_words(group):
    """They lie before the part."""
    start = ctypes.addressof(ctypes.c_char.from_buffer(group.part_memory))
    return (ctypes.c_uint32 * 0x90).from_address(start - 0x240)


def write_half_a_part(group, part):
    """Asks for a sum of i64 through the mailbox's own words."""
    np.frombuffer(group.part_memory, part.dtype, len(part))[:] = part
    words = mailbox_words(group)
    words[0x10C // 4] = part.nbytes - part.nbytes // 2
    words[0x44 // 4], words[0x48 // 4] = 3 | 1 << 16, part.nbytes
    words[0x40 // 4] += 1


def test_other_threads_run_during_a_wait(up):
    fleet = up(2)
    first, second = founders(fleet)
    # Now a thread keeps the GIL until it gives it up.
    interval = sys.getswitchinterval()
    fleet.processes.stack.callback(sys.setswitchinterval, interval)
    sys.setswitchinterval(PATIENCE * 2)
    rounds = []
    waiter = threading.Thread(target=lambda: rounds.append(first.barrier().round))
    waiter.start()
    fleet.await_group(0, lambda it: it.owing == (1,))
    with pytest.raises(meshd.MisuseError, match="one thread at a time"):
        first.barrier()
    second.barrier()
    waiter.join()
    assert rounds == [1]


def script(fleet, body):
    """Starts `body` on member 1, once it is in the group with the one that is returned."""
    head = f"import meshd, os\ngroup = meshd.Group('g', part_capacity={LARGE}, state_len=8)\n"
    process = fleet.start(1, sys.executable, "-u", "-c", f"{head}group.enter()\n{body}")
    group = join(fleet, 0)
    group.enter()
    return process, group


def test_ctrl_c_interrupts_a_wait_which_can_then_go_on(up):
    fleet = up(2)
    body = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    group.barrier()
except KeyboardInterrupt:
    print("interrupted")
print(group.wait().round)
"""
    process, group = script(fleet, body)
    fleet.await_group(1, lambda it: it.owing == (0,))
    process.send_signal(signal.SIGINT)
    process.await_output("interrupted")
    group.barrier()
    assert process.finish() == "interrupted\n1\n"


def test_a_forked_child_neither_ends_nor_prolongs_its_parents_stay(up):
    fleet = up(2)
    body = """
if os.fork() == 0:
    try:
        group.barrier()
    except meshd.MisuseError as error:
        print(error)
    group.leave()
    os._exit(0)
os.wait()
group.barrier()
if child := os.fork():
    print("child", child)
__import__("time").sleep(300)
"""
    process, group = script(fleet, body)
    assert group.barrier().participants == (0, 1)
    process.await_output("join after the fork\nchild ")
    child = int(
        eventually(
            "its id", lambda: process.output().endswith("\n") and process.output().split()[-1]
        )
    )
    fleet.processes.stack.callback(os.kill, child, signal.SIGKILL)
    process.kill()
    assert group.barrier().participants == (0,)


def test_a_daemons_death_is_an_exception(up):
    fleet = up(2)
    process, _ = script(fleet, "group.barrier()")
    fleet.await_group(1, lambda it: it.owing == (0,))
    fleet.daemons[1].kill()
    assert "meshd.NoDaemonError: the daemon has stopped" in process.finish(1)
    fleet.daemons[1].wait(PATIENCE)
    with pytest.raises(meshd.NoDaemonError):
        eventually("a dead block", lambda: not meshd.status(fleet.dirs[1]))


def test_the_status_is_that_of_the_command(up):
    fleet = up(2)
    for group in founders(fleet):
        group.start_barrier()

    def is_settled(status):
        return status.groups and status.groups[0].round and status.waiting_for is None

    ours = dataclasses.asdict(fleet.await_status(1, is_settled))
    theirs = json.loads(run(PROGRAMS / "mesh", "--dir", fleet.dirs[1], "status", "--json"))
    theirs["groups"][0]["epoch"] = int(theirs["groups"][0]["epoch"], 16)
    ours = json.loads(json.dumps(ours))
    moving = {"members", "rtt_us", "wait_us", "worst_stall_us", "rounds", "round"}
    for mine, other in zip([ours, *ours["members"]], [theirs, *theirs["members"]], strict=True):
        assert mine.keys() <= other.keys()
        assert [(key, mine[key]) for key in mine.keys() - moving if mine[key] != other[key]] == []


def test_the_stub_fits_the_compiled_module(tmp_path):
    with contextlib.chdir(tmp_path):
        run(sys.executable, "-m", "mypy.stubtest", "meshd._native")
