"""Fits a line on every rank of a job, and kills rank 1 half way:

mesh --local 3 run -n 3 --map-by node --restart-ranks 1 python survive.py
"""

import os
import signal

import torch

import meshd.torch

model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)

with meshd.torch.Replicas(model, optimizer) as replicas:
    while replicas.steps < 1000:
        if (replicas.rank, replicas.steps) == (1, 500) and "MESH_RANK_RESTART" not in os.environ:
            os.kill(os.getpid(), signal.SIGKILL)
        inputs = torch.randn(32, 8)
        torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True)).backward()
        replicas.step()
        if replicas.rank == 0 and replicas.steps in (500, 501):
            print(f"step {replicas.steps} was taken by ranks {replicas.ranks}")

print(f"rank {replicas.rank} ends with weights that sum to {model.weight.sum():.9f}")
