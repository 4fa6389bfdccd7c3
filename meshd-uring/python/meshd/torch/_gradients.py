"""Averaging gradients in buckets, each as soon as backward has filled it.

The parameters' own gradients stay as they are until the step is certain, so an average that a loss
has split can be made again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from meshd import _native
from meshd._calls import ELEMENTS, REDUCTIONS, Kind
from meshd.torch._tensors import element, span

BUCKET_BYTES = 8 << 20


class _Slot:
    """One parameter's place in a bucket."""

    def __init__(self, parameter: Tensor, view: Tensor) -> None:
        self.parameter, self.view = parameter, view
        # How often backward has reached it in this step, and in the last.
        self.passes, self.expected = 0, 1
        # Of the gradient that is in the bucket.
        self.fingerprint = ""
        # If all were freed at once, malloc would give their pages back to the kernel, and backward
        # would fault each in again. So each is kept until the next has come.
        self.previous_gradient: Tensor | None = None

    def fill(self) -> None:
        gradient = self.parameter.grad
        if gradient is None:
            self.view.zero_()
        else:
            self.view.copy_(gradient.to_dense())

    def is_stale(self) -> bool:
        return self.fingerprint != _fingerprint(self.parameter.grad)


def _fingerprint(gradient: Tensor | None) -> str:
    """The version alone would miss a change through `.data`, or by a `GradScaler`."""
    if gradient is None:
        return ""
    wide = torch.float32 if gradient.element_size() < 4 else None
    return f"{id(gradient)} {gradient._version} {gradient.detach().sum(dtype=wide).item()}"


class _Bucket:
    def __init__(self, parameters: list[Tensor], *, has_flag: bool) -> None:
        first, size = parameters[0], sum(it.numel() for it in parameters)
        self.flat = torch.empty(
            size + has_flag, dtype=first.dtype, device="cpu", pin_memory=first.is_cuda
        )
        self.flag = self.flat[size:]
        self.slots, offset = [], 0
        for parameter in parameters:
            strides = torch.empty_like(parameter, device="meta").stride()
            view = self.flat.as_strided(parameter.shape, strides, offset)
            self.slots.append(_Slot(parameter, view))
            offset += parameter.numel()
        self.unready = len(parameters)
        data, code = [span(self.flat)], element(first.dtype, is_additive=True)
        self.call = (Kind.ALL_REDUCE, REDUCTIONS["average"], code, None, 0, data, data)

    def fill(self) -> None:
        with torch.no_grad():
            for slot in self.slots:
                slot.fill()


class Gradients:
    def __init__(
        self, parameters: list[Tensor], begin: Callable[[], _native.FixedGroup | None]
    ) -> None:
        """`begin` gives the step's group during backward, or None if that must wait."""
        self.parameters, self._begin = parameters, begin
        # Backward reaches the last parameters first.
        parts = [*_partition(parameters[::-1])]
        self._buckets = [_Bucket(some, has_flag=some is parts[-1]) for some in parts]
        self._slots = [slot for bucket in self._buckets for slot in bucket.slots]
        self._hooks = [
            slot.parameter.register_post_accumulate_grad_hook(partial(self._note, bucket, slot))
            for bucket in self._buckets
            for slot in bucket.slots
            if slot.parameter.requires_grad
        ]
        self._calls: list[_native.Pending] = []
        self._is_eager = True
        # How many ranks have each gradient, how many have it sparse, and how many have any.
        self._counts: list[int] = []

    def close(self) -> None:
        self._calls.clear()
        self._is_eager = False
        for hook in self._hooks:
            hook.remove()

    def _note(self, bucket: _Bucket, slot: _Slot, _: Tensor) -> None:
        group = self._begin()
        slot.previous_gradient = None
        slot.passes += 1
        bucket.unready -= slot.passes == slot.expected
        if group is not None and self._is_eager:
            self._start(group, is_early=True)

    def _start(self, group: _native.FixedGroup, *, is_early: bool) -> None:
        # Every rank starts them in the same order, whatever its backward does.
        # The last is left for `average`: backward is over by the time that it is full.
        while len(self._calls) < len(self._buckets) - 1:
            bucket = self._buckets[len(self._calls)]
            if is_early and bucket.unready:
                break
            bucket.fill()
            if is_early:
                for slot in bucket.slots:
                    slot.fingerprint = _fingerprint(slot.parameter.grad)
            self._calls.append(group.start(bucket.call, bucket.flat))

    def average(self, group: _native.FixedGroup, timeout: float | None) -> bool:
        """Says whether it stands, which it does not if a gradient has changed since it was sent."""
        sent = [slot for bucket in self._buckets[: len(self._calls)] for slot in bucket.slots]
        stale = [slot for slot in sent if slot.is_stale()]
        # Code between backward and the step changes them, and will do so again.
        self._is_eager &= all(slot.passes != slot.expected for slot in stale)
        self._start(group, is_early=False)
        gradients = [slot.parameter.grad for slot in self._slots]
        are_all_dense = False
        for last in self._buckets[-1:]:
            last.fill()
            # Its average is zero only if every rank has every gradient, and none is sparse.
            last.flag.fill_(any(it is None or it.is_sparse for it in gradients))
            group.run(last.call, timeout)
            are_all_dense = not last.flag
        for call in self._calls:
            call.wait(timeout, True)
        if are_all_dense:
            self._counts = [group.size] * len(gradients) + [0] * len(gradients) + [group.size]
        else:
            self._counts = _count(group, gradients, timeout)
        return not stale

    def give_up(self) -> None:
        """The next `average` starts from the parameters' own gradients."""
        self._calls.clear()

    def adopt(self, ranks: int) -> int:
        """Makes the averages the parameters' gradients. Returns how many of the `ranks` had any."""
        *counts, contributors = self._counts
        if 0 < contributors < ranks:
            for bucket in self._buckets:
                bucket.flat.mul_(ranks / contributors)
        for slot, users, sparse in zip(
            self._slots, counts, counts[len(self._slots) :], strict=False
        ):
            gradient = slot.view.to(slot.parameter.device) if users else None
            if gradient is not None and sparse == users:
                gradient = gradient.to_sparse(1)
            slot.previous_gradient = slot.parameter.grad if slot.parameter.is_cpu else None
            slot.parameter.grad = gradient
            slot.passes, slot.expected = 0, max(slot.passes, 1)
        for bucket in self._buckets:
            bucket.unready = len(bucket.slots)
        self._calls.clear()
        return contributors

    def drop(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


def _count(
    group: _native.FixedGroup, gradients: list[Tensor | None], timeout: float | None
) -> list[int]:
    has = [it is not None for it in gradients]
    is_sparse = [it is not None and it.is_sparse for it in gradients]
    counts = torch.tensor([*has, *is_sparse, any(has)], dtype=torch.int32, device="cpu")
    data = [span(counts)]
    group.run((Kind.ALL_REDUCE, REDUCTIONS["sum"], ELEMENTS["i32"], None, 0, data, data), timeout)
    return counts.tolist()


def _partition(parameters: list[Tensor]) -> Iterator[list[Tensor]]:
    """Into buckets of one type, in the order in which they fill."""
    open_: dict[torch.dtype, tuple[list[Tensor], int]] = {}
    for parameter in parameters:
        some, size = open_.pop(parameter.dtype, ([], 0))
        some.append(parameter)
        if size + parameter.nbytes >= BUCKET_BYTES:
            yield some
        else:
            open_[parameter.dtype] = (some, size + parameter.nbytes)
    for some, _ in open_.values():
        yield some
