"""Tensors as the addresses that calls take."""

from __future__ import annotations

import torch
from torch import Tensor

from meshd._calls import ELEMENTS
from meshd.torch._profiling import Event

Span = tuple[int, int]

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_ELEMENTS = {
    torch.bool: "bool",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.uint16: "u16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
CODES = {dtype: ELEMENTS[name] for dtype, name in _ELEMENTS.items()}


def element(dtype: torch.dtype, is_additive: bool) -> int:
    """Complex numbers can only be added, which is done to their two halves."""
    code = CODES.get(dtype.to_real() if dtype.is_complex and is_additive else dtype)
    if code is None:
        raise TypeError(f"this reduction does not take {dtype}; convert the tensor")
    return code


def span(tensor: Tensor) -> Span:
    """Of a contiguous tensor in the host's memory."""
    return tensor.data_ptr(), tensor.nbytes


def plain_span(tensor: Tensor) -> Span | None:
    """Its `span`, if that is all there is to it."""
    if (
        type(tensor) in PLAIN_TYPES
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
        and (size := tensor.nbytes) <= tensor.untyped_storage().nbytes()
    ):
        return tensor.data_ptr(), size
    return None


class Staging:
    """Holds a call's tensors, with copies of those that are strided or on a GPU."""

    __slots__ = ("_copies", "_held", "event", "inputs")

    def __init__(self) -> None:
        self.inputs: list[Tensor] = []
        self.event: Event | None = None
        self._held: list[Tensor] = []
        self._copies: list[tuple[Tensor, Tensor]] = []

    def input(self, tensor: Tensor) -> Span:
        return self._stage(tensor, is_read=True, is_written=False)

    def output(self, tensor: Tensor) -> Span:
        return self._stage(tensor, is_read=False, is_written=True)

    def both(self, tensor: Tensor) -> Span:
        return self._stage(tensor, is_read=True, is_written=True)

    def _stage(self, tensor: Tensor, *, is_read: bool, is_written: bool) -> Span:
        place = plain_span(tensor)
        if place is None:
            if tensor.layout is not torch.strided:
                raise TypeError("only all_reduce takes a sparse tensor; use to_dense()")
            if tensor.numel() and not tensor.untyped_storage().nbytes():
                raise ValueError("the tensor's storage was freed; pass one that has its data")
            host = torch.empty(
                tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda
            )
            if is_read:
                host.copy_(tensor.detach())
            if is_written:
                self._copies.append((tensor, host))
            tensor, place = host, span(host)
        self._held.append(tensor)
        if is_read:
            self.inputs.append(tensor)
        return place

    def finish(self) -> None:
        """After the call has ended well."""
        for tensor, host in self._copies:
            with torch.inference_mode(tensor.is_inference()):
                tensor.detach().copy_(host)
        if self.event is not None:
            self.event.end()
