"""Handing any picklable object over, with its tensors sent straight from their memory."""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch
from torch import Tensor

from meshd import _native
from meshd._calls import Kind
from meshd.torch._tensors import Staging

_Sizes = tuple[int, ...]


def give(group: _native.FixedGroup, state: object, timeout: float | None) -> None:
    """To all other ranks of `group`, which call `take`."""
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(state)
    text = torch.frombuffer(pickled.getbuffer(), dtype=torch.uint8)
    for tensor in (torch.tensor([len(text)], device="cpu"), text, *pickler.tensors):
        staging = Staging()
        group.run((Kind.BROADCAST, 0, 0, group.rank, 0, [], [staging.input(tensor)]), timeout)


def take(group: _native.FixedGroup, donor: int, timeout: float | None) -> Any:
    """Its tensors are on the CPU."""

    def receive(shape: _Sizes, dtype: torch.dtype, strides: _Sizes = (1,)) -> Tensor:
        # A fused optimizer needs its moments laid out as their parameters are.
        tensor, staging = torch.empty_strided(shape, strides, dtype=dtype, device="cpu"), Staging()
        group.run((Kind.BROADCAST, 0, 0, donor, 0, [], [staging.output(tensor)]), timeout)
        staging.finish()
        return tensor

    tensors: list[Tensor] = []

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: Any) -> Tensor:
            number, *layout = pid
            if number == len(tensors):
                tensors.append(receive(*layout))
            return tensors[int(number)]

    text = receive((int(receive((1,), torch.int64)),), torch.uint8)
    return Unpickler(io.BytesIO(text.numpy().tobytes())).load()


class _Pickler(pickle.Pickler):
    """It sets dense tensors aside, and tied ones only once."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []
        self._numbers: dict[object, int] = {}

    def persistent_id(self, obj: Any) -> object:
        is_plain = type(obj) in (Tensor, torch.nn.Parameter)
        if not is_plain or obj.layout != torch.strided or obj.is_quantized or obj.numel() == 0:
            return None
        view = (obj.device, obj.data_ptr(), obj.dtype, obj.shape, obj.stride(), obj.is_conj())
        number = self._numbers.setdefault(view, len(self.tensors))
        if number == len(self.tensors):
            self.tensors.append(obj)
        return number, tuple(obj.shape), obj.dtype, torch.empty_like(obj, device="meta").stride()
