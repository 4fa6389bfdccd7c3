"""Resident programs beside NumPy, and built by the real compilers for other machines."""

import json
import os
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import resident
from harness import PATIENCE, PROGRAMS, ROOT, run

MESH = PROGRAMS / "mesh"
CUDA = Path(os.environ["MESH_TEST_CUDA"]) / "bin"
HISTOGRAM = ROOT / "kernels/examples/histogram.cu"
ELF_MACHINES = {"x86_64": 62, "aarch64": 183}


def leapfrog(bodies, steps, dt, g, softening):
    mass, position, velocity = bodies[:, :1], bodies[:, 1:4].copy(), bodies[:, 4:].copy()
    for _ in range(steps):
        position += velocity * dt / 2
        towards = position[None, :] - position[:, None]
        cubes = ((towards**2).sum(axis=2) + softening**2) ** 1.5
        velocity += g * (towards * mass / cubes[..., None]).sum(axis=1) * dt
        position += velocity * dt / 2
    return np.hstack([mass, position, velocity])


@pytest.mark.parametrize("members", [1, 3])
def test_nbody_follows_numpy(tmp_path, members):
    bodies = np.random.default_rng(5).normal(size=(101, 7))
    bodies[:, 0] = np.abs(bodies[:, 0]) / 100
    np.save(tmp_path / "in.npy", bodies)
    settings = {"steps": 200, "dt": 0.005, "g": 2.0, "softening": 0.05}
    run(
        *[MESH, f"--local={members}", "program", "run", "nbody"],
        *[f"--input={tmp_path}/in.npy", f"--output={tmp_path}/out.npy"],
        *[f"--set={key}={value}" for key, value in settings.items()],
        CUDA_VISIBLE_DEVICES="",
    )
    expected = leapfrog(bodies, **settings)
    assert np.abs(expected - bodies).max() > 1
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, rtol=0, atol=1e-11)


def build(source, package, *flags):
    """Its targets and their code, read as docs/formats.md lays them out."""
    run(MESH, "program", "build", source, "-o", package, *flags, NVCC=str(CUDA / "nvcc"))
    with package.open("rb") as file:
        magic, version, length = struct.unpack("<8sII", file.read(16))
        assert (magic, version) == (b"MESHPROG", 1)
        entries = json.loads(file.read(length))["builds"]
        builds = [(entry["target"], file.read(entry["len"])) for entry in entries]
        assert not file.read()
    return builds


def assembles(tmp_path, ptx, arch):
    (tmp_path / "code.ptx").write_bytes(ptx)
    run(CUDA / "ptxas", f"-arch={arch}", tmp_path / "code.ptx", "-o", tmp_path / "code.cubin")
    return b".entry mesh_resident" in ptx


def test_one_package_serves_both_processors_and_every_gpu(tmp_path):
    builds = build(HISTOGRAM, tmp_path / "all.mesh", "--host-arch=x86_64,aarch64")
    hosts = [(target["host"]["arch"], code) for target, code in builds if "host" in target]
    assert {arch for arch, _ in hosts} == set(ELF_MACHINES)
    for arch, code in hosts:
        assert struct.unpack_from("<H", code, 18) == (ELF_MACHINES[arch],)
    [ptx] = [code for target, code in builds if "ptx" in target]
    assert assembles(tmp_path, ptx, "sm_75")
    assert assembles(tmp_path, ptx, "sm_120")
    assert b"fma." not in ptx


def test_a_cuda_only_program_has_its_own_headers_and_architecture(tmp_path):
    (tmp_path / "include").mkdir()
    (tmp_path / "include/warp.cuh").write_text(
        "template <class T> __device__ T next_lane(T x) { return __shfl_down_sync(~0u, x, 1); }\n"
    )
    plan, steps = HISTOGRAM.read_text().split("#endif\n")
    steps = steps.replace("(double)((const", "next_lane(0.0) + (double)((const")
    source = tmp_path / "warps.cu"
    source.write_text(f'#define MESH_CUDA_ONLY\n{plan}#else\n#include "warp.cuh"\n{steps}#endif\n')
    builds = build(source, tmp_path / "warps.mesh", "--arch=sm_90a", f"-I{tmp_path}/include")
    [(target, ptx)] = [build for build in builds if "ptx" in build[0]]
    assert target == {"ptx": {"cc": 90, "suffix": "a"}}
    assert b"shfl.sync" in ptx
    assert assembles(tmp_path, ptx, "sm_90a")
    cubin = {"host": {"arch": "sm_90a", "level": "baseline"}}
    [code] = [code for target, code in builds if target == cubin]
    assert struct.unpack_from("<H", code, 18) == (190,)


def test_an_error_that_only_nvcc_sees_is_in_its_words(tmp_path):
    source = tmp_path / "wrong.cu"
    source.write_text(HISTOGRAM.read_text() + "#if !MESH_CPU\nint wrong = nowhere;\n#endif\n")
    ended = subprocess.run(
        [MESH, "program", "build", source, "-o", tmp_path / "wrong.mesh"],
        env=os.environ | {"NVCC": str(CUDA / "nvcc")},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )
    assert ended.returncode == 1
    assert 'error: identifier "nowhere" is undefined' in ended.stderr
    assert not (tmp_path / "wrong.mesh").exists()


def test_missed_starts_are_given_up_with_on_overrun_skip(tmp_path):
    """The output is when each step began. Without the flag, a stall under a second is made up."""
    stalls = """if (m->thread == 0) ((uint64_t *)m->scratch)[m->steps] = mesh_nanoseconds();
        if (m->steps == 2) usleep(600000);
        return 0;"""
    program = resident.source(
        tmp_path / "stall.cu",
        "plan->scratch_bytes = 96, plan->output_rows = 12, plan->output_columns = 1;",
        stalls,
        "return m->steps < 11;",
        "MESH_FOR(m, i, 12) output[i] = ((uint64_t *)m->scratch)[i] - *(uint64_t *)m->scratch;",
        top="#include <unistd.h>",
    )
    ended = resident.succeed(
        *resident.local(2), "run", program, "--period=40ms", "--on-overrun=skip"
    )
    began = np.array(ended.stdout.split(), float) / 40e6
    # A busy machine only makes steps later. One that caught up would take them all at once.
    assert began[11] > 2 + 15 + 5
