"""Trains a small model in each of PyTorch's parallel ways on four ranks: models.py BACKEND DIR

Rank 0 prints each way's losses as JSON. It never imports meshd.
"""

import json
import sys
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

STEPS = 4


def model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(32, 512), nn.Tanh(), nn.Linear(512, 32))


def batch(step, share):
    return torch.randn(8, 32, generator=torch.Generator().manual_seed(100 * step + share))


def train(net, share):
    optimizer, losses = torch.optim.AdamW(net.parameters(), 0.01), []
    for step in range(STEPS):
        data = batch(step, share)
        loss = nn.functional.mse_loss(net(data), data)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def sharded(seed):
    return fully_shard(model(seed), mesh=init_device_mesh("cpu", (4,)))


def checkpoint(rank, place):
    first, second = sharded(0), sharded(1)
    train(first, rank)
    dcp.save(first.state_dict(), checkpoint_id=place)
    state = second.state_dict()
    dcp.load(state, checkpoint_id=place)
    second.load_state_dict(state)
    return train(second, rank)


def tensor_parallel(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    net = parallelize_module(model(), mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return train(fully_shard(net, mesh=mesh["dp"]), rank // 2)


def pipeline(rank):
    net, losses = model(rank), []
    stage = PipelineStage(net, rank, 4, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, nn.functional.mse_loss)
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    for step in range(STEPS):
        data, own = batch(step, 0), []
        schedule.step(*[data][: rank == 0], target=data if rank == 3 else None, losses=own)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(sum(loss.item() for loss in own))
    shared = [losses]
    dist.broadcast_object_list(shared, 3)
    return shared[0]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    dist.init_process_group(sys.argv[1])
    rank = dist.get_rank()
    losses = {
        "ddp": train(nn.parallel.DistributedDataParallel(model(rank)), rank),
        "fsdp2": train(sharded(0), rank),
        "tensor parallel": tensor_parallel(rank),
        "pipeline": pipeline(rank),
        "checkpoint": checkpoint(rank, sys.argv[2]),
    }
    dist.destroy_process_group()
    if rank == 0:
        print(json.dumps(losses))
