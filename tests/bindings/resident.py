"""`mesh program`, for the tests of resident programs."""

import json
import os
import subprocess

import pytest
from harness import PATIENCE, PROGRAMS, ROOT, WITH_A_GPU, eventually

MESH = PROGRAMS / "mesh"
COUNTER = ROOT / "tests/data/counter.cu"
NVCC = {"NVCC": WITH_A_GPU["NVCC"]}
on_both_backends = pytest.mark.parametrize("gpus", [(), (0,)], ids=["cpu", "cuda"])


def attempt(*arguments, gpus=(), **variables):
    """In a private fleet, `gpus` can only be none or member 0."""
    environment = os.environ | NVCC | (WITH_A_GPU if gpus else {"CUDA_VISIBLE_DEVICES": ""})
    return subprocess.run(
        [MESH, *arguments],
        env=environment | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )


def succeed(*arguments, **options):
    ended = attempt(*arguments, **options)
    # A run gives the same output when it has left a member out.
    assert ended.returncode == 0, ended.stderr
    assert "without member" not in ended.stderr
    return ended


def fail(code, *arguments, **options):
    """Its last line."""
    ended = attempt(*arguments, **options)
    assert (ended.returncode, ended.stdout) == (code, ""), ended.stderr
    return ended.stderr.splitlines()[-1]


def local(size):
    return f"--local={size}", "program"


def on(fleet, member=0):
    return f"--dir={fleet.dirs[member]}", "program"


def start_run(fleet, member, *arguments):
    return fleet.processes.start(MESH, *on(fleet, member), "run", *arguments, **NVCC)


def await_steps(fleet, members, more=2):
    """Until just those members run the one program, and it has then taken so many more steps."""

    def look():
        # That member may still be starting again.
        for program in json.loads(
            attempt(*on(fleet, members[-1]), "list", "--json").stdout or "[]"
        ):
            if [it["id"] for it in program["members"] if it["state"] == "running"] == members:
                return program["steps"]
        return 0

    first = eventually(f"members {members}", look)
    return eventually("steps", lambda: (steps := look()) >= first + more and steps)


def source(path, plan="", contribute="return 0;", apply="return false;", output="", top=""):
    """Writes a program from the bodies of its steps. Its plan starts as one for a barrier."""
    path.write_text(f"""#include "mesh.h"
{top}
#if MESH_CPU
static void mesh_plan(mesh_planner *plan) {{ plan->operation = MESH_BARRIER; {plan} }}
#endif
MESH_FN void mesh_init(mesh_context *m, void *state) {{}}
MESH_FN void mesh_share(mesh_context *m) {{}}
MESH_FN uint64_t mesh_contribute(mesh_context *m, const void *state, void *part) {{
{contribute}
}}
MESH_FN bool mesh_apply(mesh_context *m, void *state, const void *result, uint64_t len) {{
{apply}
}}
MESH_FN void mesh_output(mesh_context *m, const void *state, double *output) {{ {output} }}
""")
    return path
