"""Times the Python package's calls in a group of one: calls.py DIR CORE ROUNDS.

It prints the median of each call in microseconds, as JSON.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

import meshd


def main(dir: str, core: int, rounds: int) -> None:
    os.sched_setaffinity(0, [core])
    part, out = np.zeros(16, np.float32), np.zeros(16, np.float32)

    def median(call: Callable[[], meshd.Outcome]) -> float:
        samples = []
        for number in range(rounds + rounds // 10):
            part[0] = number
            began = time.perf_counter_ns()
            outcome = call()
            samples.append(time.perf_counter_ns() - began)
            if outcome.result.tobytes() != part.tobytes():
                sys.exit("a result was wrong")
        return statistics.median(samples[-rounds:]) / 1000

    with meshd.Group("calls", part_capacity=part.nbytes, dir=dir, timeout=60) as group:
        group.enter()
        calls = {
            "all_reduce(part, out=out)": lambda: group.all_reduce(part, out=out),
            "all_reduce(part)": lambda: group.all_reduce(part),
            "all_gather(part, out=out)": lambda: group.all_gather(part, out=out),
            "all_gather(part)": lambda: group.all_gather(part),
            "broadcast(part, 0)": lambda: group.broadcast(part, 0),
        }
        print(json.dumps([[name, median(call)] for name, call in calls.items()]))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
