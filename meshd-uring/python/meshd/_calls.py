"""What a rank asks of its group."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, Literal, Self, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Parts: TypeAlias = Array | Sequence[Array]

# Each of these three is in the order of the library's codes.
Reduction: TypeAlias = Literal["sum", "min", "max", "average", "product", "and", "or", "xor"]
Element: TypeAlias = Literal[
    "i32", "i64", "f32", "f64", "f16", "bf16", "i8", "u8", "i16", "u16", "bool"
]


class Kind(IntEnum):
    BARRIER = 0
    ALL_REDUCE = 1
    REDUCE = 2
    REDUCE_SCATTER = 3
    BROADCAST = 4
    ALL_GATHER = 5
    GATHER = 6
    SCATTER = 7
    ALL_TO_ALL = 8
    SEND = 9
    RECEIVE = 10


REDUCTIONS: dict[str, int] = {name: code for code, name in enumerate(get_args(Reduction))}
ELEMENTS: dict[str, int] = {name: code for code, name in enumerate(get_args(Element))}


class Call:
    """An operation with its arrays, which are contiguous NumPy arrays. A group runs it.

    All ranks of a group make the same calls in the same order, but for sends and receives. Where a
    call takes a part for each rank, give a list of arrays, which may differ in length, or one array
    that is cut into equal parts.
    """

    __slots__ = ("_arrays", "_raw")

    def __init__(
        self,
        kind: Kind,
        inputs: Parts = (),
        outputs: Parts = (),
        *,
        arithmetic: tuple[int, int] = (0, 0),
        rank: int | None = None,
        tag: int = 0,
    ) -> None:
        """Use the class's methods, and not this."""
        read, written = _checked(inputs), _checked(outputs)
        if not all(array.flags.writeable for array in written):
            raise ValueError("an output is read-only; pass a writable array")
        if min(rank or 0, tag) < 0:
            raise ValueError("a rank or a tag is negative; give 0 or more")
        self._arrays = (read, written)
        spans = [[(it.ctypes.data, it.nbytes) for it in arrays] for arrays in self._arrays]
        self._raw = (kind, *arithmetic, rank, tag, spans[0], spans[1])

    @classmethod
    def barrier(cls) -> Self:
        """Ends once every rank has begun it."""
        return cls(Kind.BARRIER)

    @classmethod
    def all_reduce(
        cls, data: Array, reduction: Reduction = "sum", *, element: Element | None = None
    ) -> Self:
        """Replaces `data` with the reduction of all ranks' `data`.

        `element` is for bfloat16, which NumPy has no type for.
        """
        return cls(Kind.ALL_REDUCE, data, data, arithmetic=_arithmetic(data, reduction, element))

    @classmethod
    def reduce(
        cls, data: Array, root: int, reduction: Reduction = "sum", *, element: Element | None = None
    ) -> Self:
        """As `all_reduce`, but only `root`'s data changes."""
        arithmetic = _arithmetic(data, reduction, element)
        return cls(Kind.REDUCE, data, data, arithmetic=arithmetic, rank=root)

    @classmethod
    def reduce_scatter(
        cls,
        parts: Parts,
        out: Array,
        reduction: Reduction = "sum",
        *,
        element: Element | None = None,
    ) -> Self:
        """`out` gets the reduction of all ranks' parts for this one."""
        arithmetic = _arithmetic(out, reduction, element)
        if any(part.dtype != out.dtype for part in _checked(parts)):
            raise TypeError("the parts and out differ in type; give them the same")
        return cls(Kind.REDUCE_SCATTER, parts, out, arithmetic=arithmetic)

    @classmethod
    def broadcast(cls, data: Array, root: int) -> Self:
        """Replaces `data` with `root`'s."""
        return cls(Kind.BROADCAST, (), data, rank=root)

    @classmethod
    def all_gather(cls, part: Array, out: Parts) -> Self:
        """`out` gets every rank's part."""
        return cls(Kind.ALL_GATHER, part, out)

    @classmethod
    def gather(cls, part: Array, root: int, out: Parts = ()) -> Self:
        """`root`'s `out` gets every rank's part."""
        return cls(Kind.GATHER, part, out, rank=root)

    @classmethod
    def scatter(cls, out: Array, root: int, parts: Parts = ()) -> Self:
        """`out` gets this rank's among `root`'s parts."""
        return cls(Kind.SCATTER, parts, out, rank=root)

    @classmethod
    def all_to_all(cls, parts: Parts, out: Parts) -> Self:
        """Each rank gets the part that is meant for it, and fills its own place in our `out`."""
        return cls(Kind.ALL_TO_ALL, parts, out)

    @classmethod
    def send(cls, data: Array, to: int, tag: int = 0) -> Self:
        """Messages with one tag from one rank to another keep their order."""
        return cls(Kind.SEND, data, rank=to, tag=tag)

    @classmethod
    def receive(cls, out: Array, source: int | None = None, tag: int = 0) -> Self:
        """Takes the next message with this tag, from any rank if there is no `source`.

        It may be shorter than `out`.
        """
        return cls(Kind.RECEIVE, (), out, rank=source, tag=tag)


def _checked(parts: Parts) -> list[Array]:
    arrays = list(parts) if isinstance(parts, list | tuple) else [parts]
    for array in arrays:
        if not isinstance(array, np.ndarray) or array.dtype.hasobject:
            raise TypeError("a part is no NumPy array of numbers; for a tensor, pass its .numpy()")
        if not array.flags.c_contiguous:
            raise ValueError("a part is not contiguous in C order; use numpy.ascontiguousarray")
    return [array for array in arrays if isinstance(array, np.ndarray)]


def _arithmetic(data: Array, reduction: str, element: str | None) -> tuple[int, int]:
    dtype = _checked(data)[0].dtype
    name = element or ("bool" if dtype.kind == "b" else f"{dtype.kind}{8 * dtype.itemsize}")
    if reduction not in REDUCTIONS:
        raise ValueError(f"{reduction!r} is no reduction; use one of {', '.join(REDUCTIONS)}")
    if name not in ELEMENTS or not dtype.isnative:
        raise TypeError(f"{element or dtype} cannot be reduced; use one of {', '.join(ELEMENTS)}")
    return REDUCTIONS[reduction], ELEMENTS[name]
