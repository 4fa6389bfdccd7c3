"""Data-parallel training of an autoencoder on 8 x 8 digits. Start it once on each member.

Kill any of them, and the others go on. Start it again, and it takes the weights from the others.
"""

import argparse
import hashlib
from pathlib import Path

import numpy as np
import torch
from torch import nn

import meshd

BATCH = 64
RATE = 0.5
MOMENTUM = 0.9


class Trainer:
    """A model whose weights, velocity and step count lie in a group's state."""

    def __init__(self, images: torch.Tensor) -> None:
        torch.manual_seed(0)
        self.images = images
        self.model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 64))
        initial = nn.utils.parameters_to_vector(self.model.parameters()).detach()
        # The first pass is slow, and the others wait for us once we have joined.
        self.loss(images[:BATCH]).backward()

        size = initial.nbytes
        self.group = meshd.Group("digits", part_capacity=size, state_len=8 + 2 * size, timeout=600)
        self.steps = np.frombuffer(self.group.state[:8], np.int64)
        floats = torch.frombuffer(self.group.state[8:], dtype=torch.float32)
        self.weights, self.velocity = floats.chunk(2)
        self.weights.copy_(initial)
        nn.utils.vector_to_parameters(self.weights, self.model.parameters())
        self.gradient = torch.frombuffer(self.group.part_memory, dtype=torch.float32)

    def loss(self, batch: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.model(batch), batch)

    def step(self) -> tuple[int, ...]:
        """Takes one step, and returns whose gradients were in it."""
        draw = np.random.default_rng([self.steps[0], self.group.id])
        batch = self.images[draw.integers(len(self.images), size=BATCH)]
        gradients = torch.autograd.grad(self.loss(batch), list(self.model.parameters()))
        torch.cat([gradient.reshape(-1) for gradient in gradients], out=self.gradient)

        outcome = self.group.all_reduce(self.gradient.numpy())
        mean = torch.from_numpy(outcome.result) / len(outcome.participants)
        # Each operation rounds once. A fused multiply-add would differ between processors.
        self.velocity.mul_(MOMENTUM).add_(mean)
        self.weights.sub_(self.velocity * RATE)
        self.steps += 1
        return outcome.participants

    def train(self, steps: int) -> None:
        origin = "the others'" if self.group.enter().handed_over else "its own"
        self.report(f"entered with {origin} weights")
        known: tuple[int, ...] = ()
        while self.steps[0] < steps:
            participants = self.step()
            if participants != known or self.steps[0] % 1000 == 0:
                self.report(f"gradients from {list(participants)}")
            known = participants
        self.group.close()

    def report(self, news: str) -> None:
        with torch.no_grad():
            print(f"step {self.steps[0]}, loss {self.loss(self.images):.4f}: {news}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("digits", type=Path, help="a CSV file of 64 counts from 0 to 16 a row")
    parser.add_argument("--steps", type=int, default=20_000)
    options = parser.parse_args()

    # The model is small, and members on one machine share its cores.
    torch.set_num_threads(1)
    counts = np.loadtxt(options.digits, delimiter=",", dtype=np.float32, ndmin=2)
    if counts.shape[1] != 64:
        parser.error(f"{options.digits} does not have 64 columns; use tests/data/digits.csv")
    trainer = Trainer(torch.from_numpy(counts / 16))
    while True:
        try:
            trainer.train(options.steps)
            break
        except meshd.EvictedError:
            continue
    trainer.report(f"weights {hashlib.sha256(trainer.weights.numpy().tobytes()).hexdigest()[:16]}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except (meshd.Error, OSError, ValueError) as error:
        raise SystemExit(f"train: {error}") from None
