"""Counts to 10,000 with the others. In each round, every participant adds 1 to the total."""

import numpy as np

import meshd

with meshd.Group("total", part_capacity=8, state_len=8) as group:
    total = np.frombuffer(group.state, np.int64)
    while True:
        try:
            group.enter()
            while total[0] < 10_000:
                total += group.all_reduce(np.ones(1, np.int64)).result
            group.close()
            break
        except meshd.EvictedError:
            continue
print(total[0])
