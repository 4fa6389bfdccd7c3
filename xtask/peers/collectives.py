"""A rank of a job that times collectives through `torch.distributed`, on mesh and Gloo by turns:

    collectives.py TURNS BYTES:ROUNDS...

Rank 0 prints JSON: for each operation, size and turn, the median microseconds of mesh and of Gloo.
A size is that of the whole tensor, which an all-gather makes and a reduce-scatter takes.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

# It takes a rank's numbers, the sum of all ranks' numbers, and a group. It gives the call, its
# input, its output, and what that should be.
Case = tuple[Callable[[], object], Tensor, Tensor, Tensor]


def all_reduce(own: Tensor, total: Tensor, group: dist.ProcessGroup) -> Case:
    tensor = torch.empty_like(own)
    return lambda: dist.all_reduce(tensor, group=group), tensor, tensor, total


def all_gather(own: Tensor, _: Tensor, group: dist.ProcessGroup) -> Case:
    part, whole = torch.empty(len(own) // 2), torch.empty_like(own)
    first = own[: len(part)] - group.rank()
    wanted = torch.cat([first, first + 1])
    return lambda: dist.all_gather_single(whole, part, group=group), part, whole, wanted


def reduce_scatter(own: Tensor, total: Tensor, group: dist.ProcessGroup) -> Case:
    whole, part = torch.empty_like(own), torch.empty(len(own) // 2)
    wanted = total.chunk(2)[group.rank()]
    return lambda: dist.reduce_scatter_single(part, whole, group=group), whole, part, wanted


def median(
    make: Callable[[Tensor, Tensor, dist.ProcessGroup], Case],
    group: dist.ProcessGroup,
    size: int,
    rounds: int,
) -> float:
    pattern = torch.arange(size // 4, dtype=torch.float32) % 1021
    own, samples = pattern + group.rank(), []
    call, source, result, wanted = make(own, 2 * pattern + 1, group)
    own = own[: len(source)]
    for _ in range(rounds + rounds // 10 + 1):
        result.zero_()
        source.copy_(own)
        began = time.perf_counter_ns()
        call()
        samples.append(time.perf_counter_ns() - began)
        if not torch.equal(result, wanted):
            sys.exit("a result was wrong")
    return statistics.median(samples[-rounds:]) / 1000


def main(turns: int, cases: list[list[int]]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("mesh")
    groups = [dist.group.WORLD, dist.new_group(backend="gloo")]
    contenders = [group for group in groups if isinstance(group, dist.ProcessGroup)]
    times = [
        [
            [[median(make, group, size, rounds) for group in contenders] for _ in range(turns)]
            for size, rounds in cases
        ]
        for make in (all_reduce, all_gather, reduce_scatter)
    ]
    if dist.get_rank() == 0:
        print(json.dumps(times))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), [[int(number) for number in case.split(":")] for case in sys.argv[2:]])
