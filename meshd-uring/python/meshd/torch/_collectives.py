"""What a process group's collectives share, and the quick way for those that are waited for."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch._C._autograd import _profiler_enabled

from meshd import _native
from meshd._calls import REDUCTIONS, Kind
from meshd._errors import Error
from meshd.torch._tensors import CODES, PLAIN_TYPES, element

_OPERATORS = {
    "SUM": "sum",
    "AVG": "average",
    "PRODUCT": "product",
    "MIN": "min",
    "MAX": "max",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}
_REDUCTIONS = {int(getattr(dist.ReduceOp, op)): REDUCTIONS[it] for op, it in _OPERATORS.items()}
_ADDITIVE = (REDUCTIONS["sum"], REDUCTIONS["average"])
_NO_TIME = timedelta(0)


def arithmetic(opts: Any, dtype: torch.dtype) -> tuple[int, int]:
    """The codes of the reduction and of the element."""
    reduction = _REDUCTIONS.get(int(opts.reduceOp.op))
    if reduction is None:
        raise ValueError(f"mesh has no {opts.reduceOp.op}; use one of {', '.join(_OPERATORS)}")
    return reduction, element(dtype, reduction in _ADDITIVE)


class Collectives:
    """It is apart from the backend, since the attributes of PyTorch's classes are slow to reach."""

    __slots__ = ("count", "group", "is_hooked", "timeout")

    def __init__(self, group: _native.FixedGroup, timeout: float) -> None:
        self.group, self.timeout, self.count = group, timeout, 0
        self.is_hooked = os.environ.get("TORCH_DIST_NAN_CHECK") == "1"

    def timeout_of(self, opts: Any) -> float:
        own: timedelta = opts.timeout
        return own.total_seconds() if own > _NO_TIME else self.timeout

    def run_at_once(self, kind: Kind, output: Tensor, tensor: Tensor, opts: Any) -> bool:
        """Goes past PyTorch's dispatcher, which saves half of a short call's time.

        Says whether it ran. It does if its tensors are plain, and nothing wants to see the call.
        """
        if self.is_hooked or _len_torch_dispatch_stack() or _profiler_enabled() or opts.asyncOp:
            return False
        is_plain = type(tensor) in PLAIN_TYPES and type(output) in PLAIN_TYPES
        if not is_plain or (dtype := tensor.dtype) not in CODES or output.dtype is not dtype:
            return False
        if kind is Kind.ALL_GATHER:
            codes = (0, 0)
        elif tensor.is_sparse:
            # DLPack would refuse it too, but takes long to say so.
            return False
        else:
            codes = arithmetic(opts, dtype)
        try:
            has_run = self.group.run_if_plain(kind, codes, output, tensor, self.timeout_of(opts))
        except Error as error:
            self.count += 1
            raise dist.DistBackendError(str(error)) from error
        self.count += has_run
        return has_run
