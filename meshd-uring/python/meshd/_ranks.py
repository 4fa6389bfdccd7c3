"""Groups with several ranks on a member, and calls of any length."""

from __future__ import annotations

import atexit
import sys
import weakref
from collections.abc import Iterable
from os import PathLike
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from meshd import _native
from meshd._calls import Call

joined: weakref.WeakSet[_native.FixedGroup | _native.ElasticGroup] = weakref.WeakSet()
"""A process that ended without leaving these would count as lost, and fail the others' calls."""


@atexit.register
def leave_all() -> None:
    has_failed = hasattr(sys, "last_value")
    for group in list(joined):
        group.leave(not has_failed)


class Completed(NamedTuple):
    """A call that has ended well."""

    source: int
    """After a receive: the rank that sent the message."""
    nbytes: int
    """After a receive: the message's length."""


class Pending:
    """A call in flight. Its arrays are the library's until it has ended."""

    __slots__ = ("_native", "_timeout")

    def __init__(self, native: _native.Pending, timeout: float | None) -> None:
        self._native, self._timeout = native, timeout

    def is_done(self) -> bool:
        """Whether `wait` would return at once."""
        return self._native.is_done()

    def wait(self) -> Completed:
        """Waits for the call's end. A timeout or Ctrl-C gives the call up."""
        return Completed(*self._native.wait(self._timeout, True))


class FixedGroup:
    """A set of ranks that never changes. Once one is lost, every call fails and names it.

    Any thread may use it, and a forked child may not. A `with` block leaves it at its end.
    """

    __slots__ = ("_in_flight", "_is_subgroup", "_native", "_timeout")

    def __init__(
        self,
        name: str,
        *,
        rank: int | None = None,
        size: int | None = None,
        dir: str | PathLike[str] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Joins the group called `name`, and waits until all its ranks have.

        Args:
            name: Ranks with the same name are in the same group.
            rank: This process's. Under `mesh run`, it and `size` come from the job.
            size: How many ranks the group has.
            dir: The daemon's directory. With None, it is `MESH_DIR` or else `/dev/shm/mesh-UID`.
            timeout: A wait fails once nothing has moved for so many seconds.
        """
        self._adopt(_native.FixedGroup((name, _place(rank, size), dir, timeout, None)), timeout)
        self._is_subgroup = False
        joined.add(self._native)

    def _adopt(self, native: _native.FixedGroup, timeout: float | None) -> None:
        self._native, self._timeout, self._is_subgroup = native, timeout, True
        self._in_flight = InFlight()

    @property
    def rank(self) -> int:
        """This process's rank in this group."""
        return self._native.rank

    @property
    def size(self) -> int:
        """How many ranks it has."""
        return self._native.size

    def subgroup(self, name: str, ranks: Iterable[int]) -> FixedGroup:
        """A group of some of these ranks, numbered in the order given.

        Each of them makes it with the same name, which takes no message.
        """
        group = FixedGroup.__new__(FixedGroup)
        group._adopt(self._native.subgroup(name, list(ranks)), self._timeout)
        return group

    def run(self, call: Call) -> Completed:
        """Makes a call, and waits for its end. A timeout or Ctrl-C gives the call up."""
        return Completed(*self._native.run(call._raw, self._timeout))

    def start(self, call: Call) -> Pending:
        """Starts a call. Collectives run in their order, and sends and receives beside them."""
        return Pending(self._in_flight.add(self._native.start(call._raw, call)), self._timeout)

    def leave(self) -> None:
        """Leaves it and its subgroups. What this rank has sent still arrives."""
        self.__exit__(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if not self._is_subgroup:
            self._native.leave(error is None)


class ElasticGroup:
    """Ranks that each hold the same state, and go on without one that is lost.

    One thread at a time may use it. A `with` block leaves it at its end.
    """

    __slots__ = ("_native", "state")

    state: NDArray[np.uint8]
    """What newcomers are handed at the start of the next call. It must follow from the results."""

    def __init__(
        self,
        name: str,
        state: bytes = b"",
        *,
        rank: int | None = None,
        size: int | None = None,
        dir: str | PathLike[str] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Waits to be let in. The arguments are those of `FixedGroup`.

        The group starts once all its ranks have joined, with rank 0's `state`. Later ranks enter
        between two calls, and get the others'. It is equally long on all.
        """
        self._native = _native.ElasticGroup((name, _place(rank, size), dir, timeout, None), state)
        self.state = np.asarray(_State(self._native, len(state)))
        joined.add(self._native)

    def run(self, *calls: Call) -> tuple[int, ...]:
        """Makes the calls among the ranks that are there, and returns those ranks.

        The results are then stable. The calls are all-reduces, all-gathers, broadcasts and
        barriers. In an all-gather's output, the parts of absent ranks mean nothing.
        """
        return tuple(self._native.run([call._raw for call in calls]))

    def enter(self) -> None:
        """After `EvictedError`: waits to be let in again, and takes the others' state."""
        self._native.enter()

    def leave(self) -> None:
        """Leaves, once any rank that has just entered has the state."""
        self.__exit__(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is None:
                self._native.hand_over()
        finally:
            self._native.leave(error is None)


class InFlight:
    """Keeps calls going whose starters have not kept them."""

    __slots__ = ("_calls", "_prune_at")

    def __init__(self) -> None:
        self._calls: set[_native.Pending] = set()
        self._prune_at = 0

    def add(self, call: _native.Pending) -> _native.Pending:
        if len(self._calls) >= self._prune_at:
            self._calls -= {it for it in list(self._calls) if it.is_done()}
            self._prune_at = 2 * len(self._calls)
        self._calls.add(call)
        return call

    def discard(self, call: _native.Pending) -> None:
        self._calls.discard(call)


class _State:
    """Shows NumPy a group's state, and keeps the group alive for it."""

    def __init__(self, group: _native.ElasticGroup, size: int) -> None:
        self._group = group
        data = (group.state_address(), False)
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": data}


def _place(rank: int | None, size: int | None) -> tuple[int, int] | None:
    if rank is None and size is None:
        return None
    if rank is None or size is None or not 0 <= rank < size:
        raise ValueError("give both the rank and the size, with the rank from 0 to below the size")
    return rank, size
