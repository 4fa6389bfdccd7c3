"""Ports, periods and deadlines from Python, and `beamform` beside NumPy."""

import contextlib
import json
import time

import numpy as np
import pytest
from harness import PATIENCE, PROGRAMS, eventually, run

import meshd

MESH = PROGRAMS / "mesh"
FRAMES, CHANNELS, BLOCKS = 16, 3, 200


def await_port(fleet, member, name, end):
    def attempt():
        with contextlib.suppress(meshd.SetupError):
            return meshd.Port(name, end, dir=fleet.dirs[member])

    return eventually(f"port {name}", attempt)


def delay_and_sum(sensors, samples):
    times = np.arange(samples.shape[1])
    beam = np.zeros(len(times))
    for member, channel, delay, weight in sensors:
        signal = np.append(0, samples[int(member), :, int(channel)])
        beam += weight * np.interp(times - delay, np.append(-1, times), signal, left=0)
    return beam


@pytest.mark.parametrize("pace", [[], ["--period=200us", "--set=batch=1"]])
def test_beamform_follows_numpy(up, tmp_path, pace):
    fleet, random = up(2), np.random.default_rng(6)
    samples = random.normal(size=(2, BLOCKS * FRAMES, CHANNELS)).astype(np.float32)
    delays, weights = [0, 0.25, 16, 15.5, 40.75, 3], random.normal(size=6)
    sensors = np.column_stack([[1, 0, 1, 0, 0, 1], [0, 0, 1, 1, 2, 2], delays, weights])
    np.save(tmp_path / "sensors.npy", sensors)
    program = fleet.start(
        0,
        *[MESH, "program", "run", "beamform", f"--input={tmp_path}/sensors.npy", "--sms=1", *pace],
        *[f"--port=in:samples:{4 * FRAMES * CHANNELS}", f"--port=out:beam:{4 * FRAMES}"],
        f"--set=records={BLOCKS}",
    )
    readers = [await_port(fleet, member, "beam", "reader") for member in range(2)]
    for member in range(2):
        with await_port(fleet, member, "samples", "writer") as port:
            assert all(port.write(block) for block in samples[member].reshape(BLOCKS, -1))
    program.finish()

    beams = np.zeros((2, BLOCKS, FRAMES), np.float32)
    for port, beam in zip(readers, beams, strict=True):
        assert [port.read(block).sequence for block in beam] == list(range(BLOCKS))
        with pytest.raises(meshd.ClosedError):
            port.wait(PATIENCE)
    assert beams[0].tobytes() == beams[1].tobytes()
    np.testing.assert_allclose(beams[0].ravel(), delay_and_sum(sensors, samples), atol=1e-5, rtol=0)


def test_a_port_carries_arrays_and_counts_overruns(up):
    [dir] = up(1).dirs
    out = np.zeros(2, np.int64)
    with (
        meshd.Port("p", "reader", record_len=16, slots=2, dir=dir) as reader,
        meshd.Port("p", "writer", dir=dir) as writer,
    ):
        assert (writer.record_len, writer.slots, reader.read(out)) == (16, 2, None)
        assert [writer.write(np.array([n, -n]), 10 * n) for n in (1, 2, 3)] == [True, True, False]
        with pytest.raises(meshd.TimedOutError):
            writer.wait(0.12)
        assert (reader.read(out), list(out)) == (meshd.Record(sequence=0, round=10), [1, -1])
        assert reader.counts() == meshd.PortCounts(offered=3, overruns=1, voided=0, unread=1)
        with pytest.raises(ValueError, match="16 bytes, not 8"):
            writer.write(out[:1])
        with pytest.raises(meshd.MisuseError, match="other end"):
            reader.write(out)
    with pytest.raises(meshd.MisuseError, match="closed"):
        reader.read(out)


def test_a_late_participant_catches_up_and_the_tails_and_the_trace_name_it(up):
    fleet, one = up(2), np.ones(1)
    spec = {"part_capacity": 8, "period": 0.005, "timeout": 0}
    with (
        meshd.Group("g", dir=fleet.dirs[0], **spec) as punctual,
        meshd.Group("g", dir=fleet.dirs[1], deadline=0.001, **spec) as late,
    ):
        for group in (punctual, late):
            with contextlib.suppress(meshd.TimedOutError):
                group.enter()
            group.timeout = PATIENCE
        punctual.enter(), late.enter()
        began = time.monotonic()
        for round in range(10):
            punctual.await_start()
            assert time.monotonic() - began >= 0.005 * round
            assert punctual.all_reduce(one).participants == (0,)
        status = fleet.await_status(0, lambda it: it.tails and it.tails[1].missed == 9)
        assert (status.groups[0].period_us, status.tails[0].missed) == (5000, 0)
        assert [late.all_reduce(3 * one).result[0] for _ in range(9)] == [1] * 9
        assert late.is_behind
    events = json.loads(run(MESH, "--dir", fleet.dirs[0], "trace"))["traceEvents"]
    skipped = [(it["pid"], it["args"]["round"]) for it in events if it["name"] == "skipped"]
    assert skipped == [(2, round) for round in range(2, 11)]


@pytest.mark.parametrize(
    "timing", [{"period": 0}, {"period": -1}, {"deadline": 4000}, {"on_late": "wait"}]
)
def test_a_wrong_time_is_a_value_error(up, timing):
    with pytest.raises(ValueError, match=r"microsecond|seconds|skip or drop"):
        meshd.Group("g", part_capacity=8, dir=up(1).dirs[0], **timing)
