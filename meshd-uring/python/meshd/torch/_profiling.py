"""Calls as events in PyTorch's profiler, under the names that Gloo's have."""

from __future__ import annotations

import threading

import torch
from torch import Tensor

from meshd._calls import Kind

PREFIX = "mesh:"


class Event:
    def __init__(self, kind: int, rank: int | None, tensors: list[Tensor]) -> None:
        name = Kind(kind).name.lower()
        if kind == Kind.RECEIVE:
            name = "recvAnySource" if rank is None else "recv"
        self._handle = torch.autograd._record_function_with_args_enter(PREFIX + name, *tensors)

    def end(self) -> None:
        # Only an event that another thread ends may overlap the caller's own.
        ender = threading.Thread(
            target=torch.autograd._record_function_with_args_exit, args=[self._handle]
        )
        ender.start()
        ender.join()
