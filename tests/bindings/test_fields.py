"""Fields, beside NumPy: undisturbed, and with members killed under them."""

import itertools
import os
import random
import re
import signal

import numpy as np
import pytest
from harness import ROOT, eventually
from resident import await_steps, fail, local, on, on_both_backends, start_run, succeed

# Sums of bytes with a wide halo, and an all-reduce in each step that feeds the next.
WIDE = """#define MESH_WITH_FIELD
#include "mesh.h"
typedef struct { mesh_array w; uint64_t steps; } given;
#if MESH_CPU
static void mesh_plan(mesh_planner *plan) {
    uint64_t rows = plan->setting(plan, "rows", "", 10, 1, 99);
    mesh_field_of_zeros(plan, rows, 3, MESH_U8, 3);
    given *it = plan->constants(plan, sizeof *it);
    it->w = mesh_input(plan, "w", MESH_U8, MESH_SHARED);
    it->steps = plan->setting(plan, "steps", "", INT64_MAX, 1, INT64_MAX);
    plan->operation = MESH_ALL_REDUCE(MESH_SUM, MESH_I64);
    plan->part_bytes = plan->result_bytes = plan->state_bytes = 8;
}
#endif
MESH_FN void mesh_init(mesh_context *m, void *state) { if (m->thread == 0) *(int64_t *)state += 7; }
MESH_FN void mesh_share(mesh_context *m) {}
MESH_FN uint64_t mesh_contribute(mesh_context *m, const void *state, void *part) {
    const uint8_t *now = (const uint8_t *)m->field.now;
    const uint8_t *w = (const uint8_t *)mesh_data(m, &((const given *)m->constants)->w);
    int64_t cells = 3 * m->field.share_rows, sum = 0;
    MESH_FOR(m, i, cells) {
        int64_t rest = now[(int64_t)i - 9] + 3 * now[i + 9] + w[i];
        ((uint8_t *)m->field.next)[i] = rest + *(const int64_t *)state;
    }
    for (int64_t i = 0; m->thread == 0 && i < cells; i++) sum += now[i];
    if (m->thread == 0) *(int64_t *)part = sum;
    return 8;
}
MESH_FN bool mesh_apply(mesh_context *m, void *state, const void *result, uint64_t len) {
    if (m->thread == 0) *(int64_t *)state += *(const int64_t *)result;
    return m->steps + 1 < ((const given *)m->constants)->steps;
}
"""


def wide(tmp_path, rows):
    """Its arguments, and its output after so many steps."""
    w = np.random.default_rng(rows).integers(0, 256, (rows, 3), "u1")
    np.save(tmp_path / "w.npy", w)
    (tmp_path / "wide.cu").write_text(WIDE)

    def expected(steps):
        field, state = np.zeros((rows + 6, 3), "i8"), 7
        for _ in range(steps):
            rest = field[:-6] + 3 * field[6:] + w
            state, field[3:-3] = state + field.sum(), (rest + state) % 256
        return field[3:-3].astype("u1")

    flags = [f"--input=w={tmp_path}/w.npy", f"--set=rows={rows}", f"--output={tmp_path}/out.npy"]
    return [tmp_path / "wide.cu", *flags], expected


def end(fleet, name, run):
    """Makes its next step the last, and returns how many it took."""
    succeed(*on(fleet, len(fleet.dirs) - 1), "set", name, "steps=1")
    return int(re.search(r"done after (\d+) steps", run.finish())[1])


def heated(grid, steps, alpha=0.2):
    u = grid.astype("f8")
    for _ in range(steps):
        inner = u[1:-1, 1:-1]
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        u[1:-1, 1:-1] = inner + alpha * (around - 4 * inner)
    return u


def grid_of(tmp_path, *shape):
    np.save(tmp_path / "grid.npy", grid := np.random.default_rng(6).normal(size=shape))
    return grid, [f"--input={tmp_path}/grid.npy"]


def assert_output(tmp_path, expected):
    found = np.load(tmp_path / "out.npy")
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("members", "shape", "gpus"),
    [
        (1, (9, 7), ()),
        (2, (64, 33), (0,)),
        (3, (101, 1), ()),
        (5, (3, 40), ()),
        (5, (300, 200), ()),
    ],
)
def test_heat_has_numpys_bits(tmp_path, members, shape, gpus):
    grid, given = grid_of(tmp_path, *shape)
    settings = ["--set=steps=37", "--set=alpha=0.23", f"--output={tmp_path}/out.npy"]
    succeed(*local(members), "run", "heat", *given, *settings, gpus=gpus)
    assert_output(tmp_path, heated(grid, 37, 0.23))


def test_heat_takes_tables_other_types_and_infinities(tmp_path):
    grid = np.arange(12, dtype="f4").reshape(3, 4) ** 2
    np.savetxt(tmp_path / "grid.csv", grid, "%.1f", ",")
    rows = succeed(*local(2), "run", "heat", f"--input={tmp_path}/grid.csv").stdout.split()
    assert [[float(it) for it in row.split(",")] for row in rows] == heated(grid, 100).tolist()
    grid[0, 0] = np.inf
    np.save(tmp_path / "grid.npy", grid)
    succeed(*local(2), "run", "heat", f"--input={tmp_path}/grid.npy", "-o", tmp_path / "out.npy")
    assert_output(tmp_path, heated(grid, 100))
    _, given = grid_of(tmp_path, 4, 4, 4)
    assert "two dimensions" in fail(2, *local(1), "run", "heat", *given)
    _, given = grid_of(tmp_path, 4, 4)
    assert "leave --deadline out" in fail(2, *local(1), "run", "heat", *given, "--deadline=1s")


@pytest.mark.parametrize(("rows", "gpus"), [(2, ()), (7, ()), (31, (0,))])
def test_a_wide_halo_works_beside_an_operation_and_a_shared_input(tmp_path, rows, gpus):
    arguments, expected = wide(tmp_path, rows)
    succeed(*local(3), "run", *arguments, "--set=steps=20", "--check", gpus=gpus)
    assert_output(tmp_path, expected(20))


@on_both_backends
def test_a_field_goes_back_and_ends_as_if_undisturbed(up, tmp_path, gpus):
    fleet, (arguments, expected) = up(4, gpus=gpus), wide(tmp_path, 40)
    run, chance = start_run(fleet, 3, *arguments), random.Random(7)
    for _ in range(3):
        await_steps(fleet, [0, 1, 2, 3])
        fleet.restart(chance.randrange(3))
    await_steps(fleet, [0, 1, 2, 3])
    assert_output(tmp_path, expected(end(fleet, "wide", run)))
    assert "goes back from step" in run.output()


def test_a_member_that_finishes_last_does_not_go_back(up, tmp_path):
    fleet, (grid, given) = up(3), grid_of(tmp_path, 16, 16)
    settings = ["--set=steps=10", f"--output={tmp_path}/out.npy"]
    # In about one run of fifteen, the others have left before it has their last round.
    for _ in range(40):
        succeed(*on(fleet, 0), "run", "heat", *given, *settings)
    assert_output(tmp_path, heated(grid, 10))
    assert not any("goes back" in daemon.output() for daemon in fleet.daemons)


def test_a_run_says_when_a_share_and_its_copy_are_lost(up, tmp_path):
    fleet, (grid, given) = up(5), grid_of(tmp_path, 50, 20)
    settings = ["--set=steps=0", "--period=2ms", f"--output={tmp_path}/out.npy"]
    run = start_run(fleet, 4, "heat", *given, *settings)
    await_steps(fleet, [0, 1, 2, 3, 4])
    # Both stop first, so that no copy is made between their deaths.
    for which, member in itertools.product([signal.SIGSTOP, signal.SIGKILL], [1, 3]):
        fleet.daemons[member].send_signal(which)
    run.await_output("both lost, so it goes back")
    await_steps(fleet, [0, 2, 4])
    assert_output(tmp_path, heated(grid, end(fleet, "heat", run)))


@on_both_backends
def test_a_lasting_field_is_read_changed_saved_and_resumed(up, tmp_path, gpus):
    fleet, (grid, given) = up(3, gpus=gpus), grid_of(tmp_path, 40, 30)
    output, saved = f"--output={tmp_path}/out.npy", tmp_path / "saved"
    succeed(*on(fleet), "start", "heat", *given, "--set=steps=0", "--period=2ms")
    steps = int(succeed(*on(fleet), "output", "heat", output).stderr.split()[-2])
    assert_output(tmp_path, heated(grid, steps))

    succeed(*on(fleet), "upgrade", "heat", "heat")
    steps = int(succeed(*on(fleet), "save", "heat", saved).stderr.split()[-2])
    succeed(*local(2), "run", f"--from={saved}", f"--set=steps={steps + 9}", output)
    assert_output(tmp_path, heated(grid, steps + 9))

    succeed(*on(fleet), "set", "heat", "steps=1")
    eventually("its end", lambda: " done " in succeed(*on(fleet), "list").stdout)
    fleet.kill(1)
    steps = int(succeed(*on(fleet), "output", "heat", output).stderr.split()[-2])
    assert_output(tmp_path, heated(grid, steps))


def test_a_change_that_fails_everywhere_keeps_the_field(up, tmp_path):
    fleet, (grid, given) = up(3), grid_of(tmp_path, 40, 30)
    succeed(*on(fleet), "start", "heat", *given, "--set=steps=0", "--period=2ms")
    before = await_steps(fleet, [0, 1, 2], more=200)
    text = (ROOT / "kernels/heat.cu").read_text()
    (tmp_path / "wide.cu").write_text(text.replace("MESH_F64, 1)", "MESH_F64, 2)"))
    assert "another shape, type or halo" in fail(
        1, *on(fleet), "upgrade", "heat", tmp_path / "wide.cu"
    )
    (tmp_path / "bad.cu").write_text(text.replace("return 0;", "__builtin_trap();"))
    assert "version 1 goes on as it was" in fail(
        1, *on(fleet), "upgrade", "heat", tmp_path / "bad.cu"
    )
    await_steps(fleet, [0, 1, 2])
    said = succeed(*on(fleet), "output", "heat", f"--output={tmp_path}/out.npy").stderr
    assert "goes back" not in succeed(*on(fleet), "logs", "heat").stdout
    steps = int(said.split()[-2])
    assert steps > before
    assert_output(tmp_path, heated(grid, steps))


@pytest.mark.skipif("MESH_TEST_LONG" not in os.environ, reason="it takes minutes")
@pytest.mark.parametrize(
    ("members", "side"), [(1, 4096), (2, 4096), (3, 4096), (5, 4096), (2, 8192)]
)
def test_a_large_grid_has_numpys_bits_while_members_die(up, tmp_path, members, side):
    fleet, (grid, given) = up(members), grid_of(tmp_path, side, side)
    everyone, chance = list(range(members)), random.Random(members)
    run = start_run(fleet, 0, "heat", *given, "--set=steps=0", f"--output={tmp_path}/out.npy")
    for _ in range(4 if members > 1 else 0):
        await_steps(fleet, everyone, more=1)
        fleet.restart(chance.randrange(1, members))
        fleet.await_status(members - 1, lambda it: all(m.state == "up" for m in it.members))
    await_steps(fleet, everyone)
    assert_output(tmp_path, heated(grid, end(fleet, "heat", run)))
    assert ("goes back" in run.output()) == (members > 1)
