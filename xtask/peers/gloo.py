"""One of two ranks that time a tensor's all-reduce through mesh and through Gloo, by turns:

    gloo.py RANK STORE DIR TURNS BYTES:ROUNDS...

It prints JSON: for each size and each turn, the median microseconds of mesh and of Gloo.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed

import meshd

AllReduce = Callable[[torch.Tensor], object]


def median(all_reduce: AllReduce, rank: int, size: int, rounds: int) -> float:
    pattern = torch.arange(size // 4, dtype=torch.float32) % 1021
    part, wanted = pattern + rank, 2 * pattern + 1
    tensor, samples = torch.empty_like(part), []
    for _ in range(rounds + rounds // 10 + 1):
        tensor.copy_(part)
        began = time.perf_counter_ns()
        all_reduce(tensor)
        samples.append(time.perf_counter_ns() - began)
        if not torch.equal(tensor, wanted):
            sys.exit("a result was wrong")
    return statistics.median(samples[-rounds:]) / 1000


def main(rank: int, store: str, dir: str, turns: int, cases: list[list[int]]) -> None:
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    group = meshd.Group("gloo", part_capacity=max(size for size, _ in cases), dir=dir, timeout=60)
    group.enter()

    def through_mesh(tensor: torch.Tensor) -> None:
        array = tensor.numpy()
        group.all_reduce(array, out=array)

    contenders: list[AllReduce] = [through_mesh, torch.distributed.all_reduce]
    times = [
        [[median(contender, rank, size, rounds) for contender in contenders] for _ in range(turns)]
        for size, rounds in cases
    ]
    group.close()
    torch.distributed.destroy_process_group()
    print(json.dumps(times))


if __name__ == "__main__":
    cases = [[int(number) for number in case.split(":")] for case in sys.argv[5:]]
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]), cases)
