"""Trains with FSDP2 and a distributed checkpoint. Each step adds 1 to every weight."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
model = torch.nn.Linear(64, 64, bias=False)
torch.nn.init.zeros_(model.weight)
fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

step = max((int(it.parent.name) for it in Path("out").glob("*/.metadata")), default=0)
if step:
    state = model.state_dict()
    dcp.load(state, checkpoint_id=f"out/{step}")
    model.load_state_dict(state)
values = model.weight.full_tensor().unique().tolist()
if dist.get_rank() == 0:
    print(f"attempt {os.environ['MESH_RESTART']} starts at {step} with {values}")

for _ in range(2):
    step += 1
    (-model(torch.ones(64)).sum()).backward()
    optimizer.step()
    optimizer.zero_grad()
    dcp.save(model.state_dict(), checkpoint_id=f"out/{step}")
dist.barrier()
if step == 2 and dist.get_rank() == 1:
    sys.exit("rank 1 fails")
if step < 6:
    time.sleep(600)
dist.destroy_process_group()
