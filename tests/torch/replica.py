"""One rank of a training under Replicas, which notes each step in a file: replica.py DIR

It ends at the step that a file `end` in DIR names.
"""

import hashlib
import json
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn

import meshd.torch
from meshd.torch import _gradients

# So that some buckets are sent during backward.
_gradients.BUCKET_BYTES = 2048


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.Linear(64, 16))
        self.seldom = nn.Linear(16, 16)
        self.body[0].requires_grad_(False)
        self.register_buffer("offset", None, persistent=False)
        self.double()

    def forward(self, data, is_seldom):
        if self.offset is None:
            self.offset = torch.ones(16).double()
        data = data + self.offset
        return self.seldom(self.body(data)) if is_seldom else self.body(data)


def build(seed):
    torch.manual_seed(seed)
    model = Model()
    optimizer = torch.optim.NAdam(model.parameters(), 0.01)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)


def backward(model, step, rank):
    """Some steps have two passes, and some leave a layer out on some ranks or on all."""
    if step == 5:
        model.requires_grad_(True)
    for turn in range(1 + (step % 7 == 3)):
        data = torch.randn(
            8, 16, generator=torch.Generator().manual_seed(64 * step + 8 * rank + turn)
        )
        nn.functional.mse_loss(model(data, (step + rank) % 5 == 0), data.double()).backward()


def digest(tensors):
    return hashlib.sha256(b"".join(it.detach().numpy().tobytes() for it in tensors)).hexdigest()


def train(place):
    rank = int(os.environ["MESH_RANK"])
    # A restarted rank has other weights than any before it.
    model, optimizer, scheduler = build(rank + 10 * int(os.environ.get("MESH_RANK_RESTART", "0")))
    with (
        meshd.torch.Replicas(model, optimizer, extra={"scheduler": scheduler}) as replicas,
        (place / f"steps-{rank}").open("a", buffering=1) as log,
    ):
        while not (place / "end").exists() or replicas.steps < int((place / "end").read_text()):
            backward(model, replicas.steps, rank)
            replicas.step()
            scheduler.step()
            member = int(os.environ["MESH_MEMBER"])
            note = [replicas.steps, replicas.ranks, member, os.getpid(), time.monotonic()]
            print(json.dumps([*note, digest(model.parameters())]), file=log)
    print(replicas.steps, digest(model.state_dict().values()))


if __name__ == "__main__":
    torch.set_num_threads(1)
    train(Path(sys.argv[1]))
