"""Runs cases of PyTorch's own `distributed_test` on two ranks, and prints how each ended as JSON:

    suite.py mesh|gloo DIR0 DIR1 [PATTERN]

Many cases skip a backend that is not called "gloo", so mesh runs under that name.
"""

import json
import multiprocessing
import os
import re
import sys
import tempfile

os.environ |= {"BACKEND": "gloo", "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}

import torch._dynamo  # Each case would import it again.
import torch.distributed as dist
from torch.testing._internal import common_distributed
from torch.testing._internal.distributed import distributed_test

from meshd.torch import _backend, _profiling

PATIENCE = 120
SKIPS = {skip.exit_code for skip in common_distributed.TEST_SKIPS.values()}


class Cases(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    pass


def create(options, _):
    return _backend.ProcessGroup(options.store, _backend.MeshBackend(options), _backend.DEVICES)


def be_rank(rank, dir, name, store, pipe):
    os.environ["MESH_DIR"] = dir
    os.dup2(2, 1)
    Cases._run(rank, name, store, pipe)


def run(name, dirs):
    if getattr(getattr(Cases, name), "__unittest_skip__", False):
        return "skipped"
    common_distributed.initialize_temp_directories()
    distributed_test.Barrier.init()
    # A fork spares each case the import of PyTorch.
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as place:
        pipes = [context.Pipe() for _ in dirs]
        ranks = [
            context.Process(target=be_rank, args=(rank, dir, name, f"{place}/store", theirs))
            for rank, (dir, (_, theirs)) in enumerate(zip(dirs, pipes, strict=True))
        ]
        for rank in ranks:
            rank.start()
        waiting = {rank.sentinel: rank for rank in ranks}
        while waiting and (ended := multiprocessing.connection.wait(waiting, PATIENCE)):
            for rank in map(waiting.pop, ended):
                rank.join()
                if rank.exitcode:
                    waiting = {}
                    break
        codes = {rank.exitcode for rank in ranks}
        for rank in ranks:
            rank.kill()
            rank.join()
    common_distributed.cleanup_temp_dir()
    return "passed" if codes == {0} else "skipped" if codes & SKIPS else "failed"


if __name__ == "__main__":
    backend, dirs, pattern = sys.argv[1], sys.argv[2:4], "".join(sys.argv[4:])
    torch.set_num_threads(1)
    if backend == "mesh":
        _profiling.PREFIX = "gloo:"
        dist.Backend._plugins["GLOO"] = dist.Backend._BackendPlugin(create, True)
    names = [name for name in dir(Cases) if name.startswith("test_") and re.search(pattern, name)]
    print(json.dumps({name: run(name, dirs) for name in names}))
