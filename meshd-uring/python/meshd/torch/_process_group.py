"""A process group that gives its callers the backend's own `Work`.

PyTorch wraps a Python backend's work in one that passes on only `wait` and `get_future`. There
`is_completed` is false for ever, and a receive cannot say who sent its message.
"""

from __future__ import annotations

import threading
import weakref
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllreduceOptions, ReduceScatterOptions

from meshd._calls import Kind
from meshd.torch._work import Work

if TYPE_CHECKING:
    from meshd.torch._backend import MeshBackend


class _Latest(threading.local):
    work: weakref.ref[Work] | None = None


latest = _Latest()
"""What the backend has last returned on this thread. PyTorch's wrapper keeps it alive."""


def _unwrap(wrapper: object) -> Any:
    work, latest.work = latest.work, None
    return wrapper and (work and work() or wrapper)


class ProcessGroup(dist.ProcessGroup):
    """Each method has to be spelled out: `super()` reaches C++ only from one of the same name."""

    def __init__(self, store: dist.Store, backend: MeshBackend, devices: list[str]) -> None:
        super().__init__(store, backend.rank(), backend.size())
        custom = dist.ProcessGroup.BackendType.CUSTOM
        self._set_default_backend(custom)
        for device in devices:
            self._register_backend(torch.device(device), custom, backend)
        self._backend = backend
        self._run_at_once = backend.collectives.run_at_once

    def register_pre_hook(self, *args: Any, **kwargs: Any) -> None:
        self._backend.collectives.is_hooked = True
        super().register_pre_hook(*args, **kwargs)

    def register_post_hook(self, *args: Any, **kwargs: Any) -> None:
        self._backend.collectives.is_hooked = True
        super().register_post_hook(*args, **kwargs)

    def getBackendName(self) -> str:
        return self._backend.name()

    def allgather(self, *args: Any, **kwargs: Any) -> Any:
        return _unwrap(super().allgather(*args, **kwargs))

    def allgather_coalesced(self, *args: Any, **kwargs: Any) -> Any:
        return _unwrap(super().allgather_coalesced(*args, **kwargs))

    def all_gather_single(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 3 and self._run_at_once(Kind.ALL_GATHER, args[0], args[1], args[2]):
            return None
        return _unwrap(super().all_gather_single(*args, **kwargs))

    def all_gather_single_coalesced(self, *args: Any, **kwargs: Any) -> Any:
        return _unwrap(super().all_gather_single_coalesced(*args, **kwargs))

    def allreduce(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and type(args[1]) is AllreduceOptions and type(args[0]) is list:
            [tensor, *others], opts = args
            if not others and self._run_at_once(Kind.ALL_REDUCE, tensor, tensor, opts):
                return None
        return _unwrap(super().allreduce(*args, **kwargs))

    def allreduce_coalesced(self, *args: Any, **kwargs: Any) -> Any:
        return _unwrap(super().allreduce_coalesced(*args, **kwargs))

    def alltoall(self, *args: Any, **kwargs: Any) -> Any:
        return _unwrap(super().alltoall(*args, **kwargs))

    def all_to_all_single(self, *args: Any, **kwargs: Any) -> Any:
        return _unwrap(super().all_to_all_single(*args, **kwargs))

    def barrier(self, *args: Any, **kwargs: Any) -> Any:
        return _unwrap(super().barrier(*args, **kwargs))

    def broadcast(self, *args: Any, **kwargs: Any) -> Any:
        return _unwrap(super().broadcast(*args, **kwargs))

    def gather(self, *args: Any, **kwargs: Any) -> Any:
        return _unwrap(super().gather(*args, **kwargs))

    def recv(self, *args: Any, **kwargs: Any) -> Any:
        return _unwrap(super().recv(*args, **kwargs))

    def recv_anysource(self, *args: Any, **kwargs: Any) -> Any:
        return _unwrap(super().recv_anysource(*args, **kwargs))

    def reduce(self, *args: Any, **kwargs: Any) -> Any:
        return _unwrap(super().reduce(*args, **kwargs))

    def reduce_scatter(self, *args: Any, **kwargs: Any) -> Any:
        return _unwrap(super().reduce_scatter(*args, **kwargs))

    def reduce_scatter_single(self, *args: Any, **kwargs: Any) -> Any:
        has_options = len(args) == 3 and type(args[2]) is ReduceScatterOptions
        if has_options and self._run_at_once(Kind.REDUCE_SCATTER, *args):
            return None
        return _unwrap(super().reduce_scatter_single(*args, **kwargs))

    def reduce_scatter_single_coalesced(self, *args: Any, **kwargs: Any) -> Any:
        return _unwrap(super().reduce_scatter_single_coalesced(*args, **kwargs))

    def scatter(self, *args: Any, **kwargs: Any) -> Any:
        return _unwrap(super().scatter(*args, **kwargs))

    def send(self, *args: Any, **kwargs: Any) -> Any:
        return _unwrap(super().send(*args, **kwargs))
