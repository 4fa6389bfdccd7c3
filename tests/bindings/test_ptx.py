"""Users' programs, built by the real nvcc, with their PTX executed by the stand-in driver."""

import json
import os
import subprocess

import numpy as np
import pytest
from harness import PATIENCE, PROGRAMS, ROOT, WITH_A_GPU, eventually

MESH = PROGRAMS / "mesh"
DIGITS = ROOT / "tests/data/digits.csv"
HISTOGRAM = ROOT / "kernels/examples/histogram.cu"
COUNTER = ROOT / "tests/data/counter.cu"


def attempt(*command, **variables):
    environment = os.environ | WITH_A_GPU | variables
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=PATIENCE, check=False
    )


def succeed(*command, **variables):
    ended = attempt(*command, **variables)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def counter_with(tmp_path, name, statement):
    """The counter, with one more statement in each of its steps on a GPU."""
    marker = "    while (plan->hang_on"
    text = COUNTER.read_text().replace(marker, f"#if !MESH_CPU\n{statement}\n#endif\n{marker}")
    (tmp_path / name).write_text(f"#include <stdio.h>\n{text}")
    return tmp_path / name


@pytest.fixture
def member(tmp_path, request):
    """The directory of a lasting fleet of one, which has a GPU of the kind that a test names."""
    place, kind = tmp_path / "run", getattr(request, "param", "sound")
    succeed(MESH, f"--dir={place}", "up", "--local=1", "--backend=cuda", STAND_IN_GPUS=kind)
    yield place
    succeed(MESH, f"--dir={place}", "down")


def test_the_guides_example_counts_right_on_a_gpu_beside_a_cpu(tmp_path):
    arguments = [HISTOGRAM, f"--input={DIGITS}", "--set=bins=17", f"--output={tmp_path}/out.npy"]
    table = succeed(MESH, "--local=2", "program", "run", *arguments)
    assert " cuda " in table
    assert " cpu " in table
    expected = np.bincount(np.loadtxt(DIGITS, delimiter=",", dtype=int).ravel())
    assert np.load(tmp_path / "out.npy").ravel().tolist() == expected.tolist()


@pytest.mark.parametrize("name", ["kmeans", "nbody"])
def test_a_later_compiler_gives_the_built_in_programs_bits(tmp_path, name):
    np.save(tmp_path / "in.npy", np.abs(np.random.default_rng(3).normal(size=(40, 7))))
    arguments = [f"--input={tmp_path}/in.npy", "--set=k=4" if name == "kmeans" else "--set=steps=5"]
    source = ROOT / f"kernels/{name}.cu"
    on_gpu = succeed(MESH, "--local=1", "program", "run", source, *arguments)
    on_cpu = succeed(MESH, "--local=1", "program", "run", name, *arguments, CUDA_VISIBLE_DEVICES="")
    assert on_gpu == on_cpu


def test_a_driver_that_is_older_than_nvcc_gets_machine_code_or_names_both(tmp_path):
    def complaint(program):
        arguments = ["--local=1", "program", "run", program, f"--input={DIGITS}"]
        ended = attempt(MESH, *arguments, STAND_IN_VERSION="12020")
        assert ended.returncode == 1
        for words in ["for CUDA 12.2", "from CUDA 13.0", "Unsupported .version 9.0"]:
            assert words in ended.stderr
        return ended.stderr

    # The stand-in answers so to real machine code, which it cannot run.
    assert "CUDA error 209" in complaint(HISTOGRAM)
    succeed(MESH, "program", "build", HISTOGRAM, "-o", tmp_path / "bare.mesh")
    assert "no machine code for sm_86" in complaint(tmp_path / "bare.mesh")


def test_what_a_kernel_prints_reaches_the_log(tmp_path, member):
    printing = r'if (m->thread == 0) printf("step %d says %.1f\n", (int)m->steps, 1.5);'
    source = counter_with(tmp_path, "talker.cu", printing)
    succeed(MESH, f"--dir={member}", "program", "run", source, "--set=steps=3")
    assert "step 1 says 1.5\nstep 2 says 1.5\n" in (member / "local.log").read_text()


def test_a_stray_write_is_a_fault():
    ended = attempt(MESH, "--local=1", "program", "run", COUNTER, "--set=crash_on=0")
    assert ended.returncode == 1
    assert "the program faulted" in ended.stderr


@pytest.mark.parametrize("member", ["watchdog"], indirect=True)
def test_an_endless_step_is_given_up_while_a_relaunch_waits_for_it(member):
    program = [MESH, f"--dir={member}", "program", "run", COUNTER]
    assert "did not end" in attempt(*program, "--set=hang_on=0", "--step-limit=2s").stderr
    assert succeed(*program, "--set=steps=3").startswith("3")


def test_stopping_a_program_in_a_long_step_spares_its_neighbour(tmp_path, member):
    def program(*arguments):
        return succeed(MESH, f"--dir={member}", "program", *arguments)

    def runs(name):
        listed = {it["name"]: it["members"][0] for it in json.loads(program("list", "--json"))}
        return listed[name]["state"] == "running"

    # The stand-in's clock runs at a twentieth, so that is 10 s.
    wait = "for (uint64_t at = mesh_nanoseconds(); mesh_nanoseconds() - at < 500000000;) {}"
    slow = counter_with(tmp_path, "slow.cu", f"if (m->thread == 0 && m->steps > 0) {wait}")
    program("start", COUNTER, "--sms=1", "--period=20ms")
    program("start", slow, "--sms=1")
    eventually("its steps", lambda: runs("slow"))
    program("stop", "slow")
    # A start waits until every kernel has left its step.
    program("run", HISTOGRAM, f"--input={DIGITS}", "--sms=1")
    assert runs("counter")
    program("output", "counter")


def test_the_gpu_check_runs_each_stage_in_a_process_of_its_own():
    check = [PROGRAMS / "examples/gpu-check", "--samples=5"]
    assert succeed(*check, "--stage=park", CUDA_LAUNCH_BLOCKING="1").startswith("ok park")
    ended = attempt(*check, STAND_IN_GPUS="faulty")
    lines = ended.stdout.splitlines()
    assert (ended.returncode, len(lines)) == (1, 11)
    assert lines[0].startswith("ok device")
    assert all(line.startswith("FAILED") and "error 4242" in line for line in lines[1:])
