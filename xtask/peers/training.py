"""A rank of a job that times training. Each mode prints lines of JSON.

    training.py steps TURNS WIDTH:STEPS...       a step under Replicas and under DDP, by turns
    training.py kill WAY rank|daemon STEPS FILE  rank 2 of 3 is killed, or its daemon, after STEPS

A WAY is `replicas`, `torchft`, or `fixed` for all-reduces through `torch.distributed`.
The time of the kill goes to FILE, since a member's last output is lost with its daemon.
"""

import json
import os
import random
import signal
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import meshd
import meshd.torch

# It takes a step, and gives how many ranks took it, or 0 if it did not count.
Step = Callable[[], int]


def model(width: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    net = nn.Sequential(*(nn.Linear(width, width) for _ in range(8)))
    return net, torch.optim.SGD(net.parameters(), 0.001)


def backward(net: nn.Module, width: int) -> None:
    net(torch.randn(32, width)).square().mean().backward()


def with_replicas(stack: ExitStack, width: int) -> Step:
    net, optimizer = model(width)
    replicas = stack.enter_context(meshd.torch.Replicas(net, optimizer, name=str(width)))

    def step() -> int:
        backward(net, width)
        replicas.step()
        return replicas.size

    return step


def with_ddp(width: int) -> Step:
    net, optimizer = model(width)
    wrapped = nn.parallel.DistributedDataParallel(net)

    def step() -> int:
        backward(wrapped, width)
        optimizer.step()
        optimizer.zero_grad()
        return dist.get_world_size()

    return step


def with_torchft(stack: ExitStack, width: int) -> Step:
    """With the short heartbeat and tick that make it recover soonest."""
    import torchft
    from torchft._torchft import LighthouseServer

    rank, (net, optimizer) = os.environ["RANK"], model(width)
    shared = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 3, rank == "0")
    if rank == "0":
        server = LighthouseServer("127.0.0.1:0", 2, heartbeat_timeout_ms=100, quorum_tick_ms=10)
        stack.callback(server.shutdown)
        shared.set("lighthouse", server.address())
    own = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    # Their servers run for as long as they are referred to.
    stack.callback(lambda: (shared, own))
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        net.load_state_dict,
        net.state_dict,
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=own.port,
        lighthouse_addr=shared.get("lighthouse").decode(),
        replica_id=rank,
        hostname="127.0.0.1",
    )
    managed = torchft.Optimizer(manager, optimizer)

    def step() -> int:
        before = manager.current_step()
        managed.zero_grad()
        backward(net, width)
        # torchft's own DDP fails an assertion when a rank dies during its all-reduce.
        gradients = [it.grad for it in net.parameters() if it.grad is not None]
        flat = nn.utils.parameters_to_vector(gradients)
        manager.allreduce(flat).wait()
        nn.utils.vector_to_parameters(flat, gradients)
        managed.step()
        return int(manager.num_participants()) if manager.current_step() > before else 0

    return step


def with_fixed(_: ExitStack, width: int) -> Step:
    dist.init_process_group("mesh")

    def step() -> int:
        try:
            dist.all_reduce(torch.ones(width))
        except dist.DistBackendError as error:
            return 2 if "rank 2 on " in str(error) else 0
        return 3

    return step


def times(step: Step, count: int) -> Iterator[float]:
    for _ in range(count):
        began = time.monotonic()
        step()
        yield (time.monotonic() - began) * 1e3


def time_steps(turns: int, cases: list[list[int]]) -> None:
    dist.init_process_group("gloo")
    for width, count in cases:
        with ExitStack() as stack:
            ways = [with_replicas(stack, width), with_ddp(width)]
            medians = [
                [statistics.median(times(it, count)) for it in ways] for _ in range(turns + 1)
            ]
        if dist.get_rank() == 0:
            print(json.dumps(medians[1:]))
    dist.destroy_process_group()


def time_kill(way: str, victim: str, count: int, file: Path) -> None:
    def kill() -> None:
        pid = os.getpid() if victim == "rank" else meshd.status().pid
        file.write_text(str(time.monotonic() * 1e3))
        os.kill(pid, signal.SIGKILL)

    make = {"replicas": with_replicas, "torchft": with_torchft, "fixed": with_fixed}[way]
    with ExitStack() as stack:
        step = make(stack, 64)
        while step() != 3:
            pass
        usual = statistics.median(times(step, count))
        if os.environ["RANK"] == "2":
            threading.Timer(0.05 + random.random() * usual / 1e3, kill).start()
        while step() != 2:
            pass
        print(json.dumps({"resumed": time.monotonic() * 1e3, "step": usual}), flush=True)
        # Until the other survivor is through too, this one must neither leave nor take its core.
        time.sleep(0.5)
        os._exit(0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1] == "steps":
        time_steps(int(sys.argv[2]), [[int(it) for it in case.split(":")] for case in sys.argv[3:]])
    else:
        time_kill(sys.argv[2], sys.argv[3], int(sys.argv[4]), Path(sys.argv[5]))
