"""Real daemons, and the libraries as a user has them. `cargo xtask bindings` runs these tests.

It installs the wheel, and says where the rest is:

- MESH_TEST_PROGRAMS: cargo's directory with the daemon and the examples
- MESH_TEST_PREFIX: where the C library is installed
- MESH_TEST_TORCH: a Python that has PyTorch
- MESH_TEST_CUDA: NVIDIA's compiler and runtime
- MESH_TEST_STAND_IN: the directory of the stand-in for NVIDIA's driver
"""

import contextlib

import pytest
from harness import Fleet, Processes


@pytest.fixture
def up(tmp_path):
    """Starts a fleet of a size, with its daemons' flags. Members in `gpus` have the stand-in."""
    with contextlib.ExitStack() as stack:
        yield lambda size, *flags, gpus=(): Fleet(Processes(stack, tmp_path), size, flags, gpus)
