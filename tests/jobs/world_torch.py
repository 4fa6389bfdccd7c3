"""A PyTorch program written for torchrun. With an argument it goes on until it is killed."""

import os
import sys

endless = len(sys.argv) > 1
if endless:
    print("started", os.environ["WORLD_SIZE"], flush=True)

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
model = torch.nn.Linear(1, 1, bias=False)
shared = torch.nn.parallel.DistributedDataParallel(model)
shared(torch.tensor([rank + 1.0])).backward()
print(f"rank {rank} of {size}, gradient {model.weight.grad.item()}", flush=True)
while endless:
    dist.all_reduce(torch.ones(1))
# The wrapper would keep Gloo's threads alive into the interpreter's exit, where they can abort it.
del shared
dist.destroy_process_group()
