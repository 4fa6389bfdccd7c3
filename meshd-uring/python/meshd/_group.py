"""A process's place in a group, and its rounds over arrays."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Literal, Self, TypeAlias

from meshd import _native
from meshd._native import Outcome

if TYPE_CHECKING:
    from meshd._native import _Array as Array

Reduction: TypeAlias = Literal["sum", "min", "max"]
Element: TypeAlias = Literal["i32", "i64", "f16", "bf16", "f32", "f64"]


@dataclass(frozen=True, slots=True)
class Entry:
    """A participant's entry into a group."""

    round: int
    """The round to publish first."""
    epoch: int
    """If it differs from the one before an eviction, rounds may have been lost."""
    participants: tuple[int, ...]
    """Who is in the group."""
    handed_over: bool
    """Whether the group's state came with it. If not, the participant goes on with its own."""


class Group:
    """This process's place in a group that its daemon serves. A `with` block leaves it at its end.

    A part or an `out` is a contiguous NumPy array, or anything else with the buffer protocol. Waits
    release the GIL, and Ctrl-C interrupts them. One thread at a time may use the group, and a
    forked child may not.
    """

    __slots__ = ("_native", "_regions", "_timeout")

    def __init__(
        self,
        name: str,
        *,
        part_capacity: int,
        state_len: int = 0,
        participants: Iterable[int] | None = None,
        period: float | None = None,
        deadline: float | None = None,
        on_late: Literal["skip", "drop"] = "skip",
        dir: str | PathLike[str] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Joins the group called `name`. `enter` follows.

        A group that is under way waits for us from here on, so slow preparations come first.

        Args:
            name: Participants with the same name are in the same group.
            part_capacity: The longest part, in bytes. The same for all participants.
            state_len: The bytes of state that newcomers are handed. The same for all participants.
            participants: The group starts once these members have joined, and anyone may enter
                after that. With None, it is every member in the roster.
            period: A round starts every so many seconds. The same for all participants.
            deadline: How many seconds the others wait for our part.
            on_late: With "skip", rounds then complete without it, and we still get every result.
                With "drop", we are evicted.
            dir: The daemon's directory. With None, it is `MESH_DIR` or else `/dev/shm/mesh-UID`.
            timeout: The first value of `timeout`.
        """
        self.timeout = timeout
        declared = None if participants is None else list(participants)
        timing = (period, deadline, on_late)
        self._native = _native.Participant(name, declared, part_capacity, state_len, timing, dir)
        self._regions = self._native.regions()

    @property
    def id(self) -> int:
        """The id of the daemon's member, which is the participant's own."""
        return self._native.id

    @property
    def timeout(self) -> float | None:
        """Bounds each wait, in seconds. With None there is no bound, and 0 only looks."""
        return self._timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        if seconds is not None and not seconds >= 0:
            raise ValueError(f"a timeout cannot be {seconds}; give 0 seconds or more, or None")
        self._timeout = seconds

    @property
    def state(self) -> memoryview:
        """What newcomers are handed. It starts as zeros, and outlives the group.

        It must follow from the results alone. Do not change it during a round, nor touch it during
        an entry.
        """
        return self._regions[2][:]

    @property
    def part_memory(self) -> memoryview:
        """Where the daemon reads parts. A part that starts here is not copied.

        Do not change it during a round.
        """
        return self._regions[0][:]

    @property
    def result_memory(self) -> memoryview:
        """Where the daemon writes results. An `out` that starts here needs no copy.

        Every round overwrites it. Until this is first asked for, a long result is instead read
        where the daemon made it, which spares the daemon a copy.
        """
        self._native.stop_borrowing()
        return self._regions[1][:]

    def enter(self) -> Entry:
        """Waits until the participant is in, at first and after `EvictedError`.

        If the group is under way, its state replaces ours. After a timeout, another call waits on.
        """
        return Entry(*self._native.enter(self._timeout))

    def await_start(self) -> None:
        """In a group with a period: waits for the next round's start.

        An earlier part waits for that too, so this is for reading inputs on time.
        """
        self._native.await_start(self._timeout)

    @property
    def is_behind(self) -> bool:
        """Whether the next round has gone on without us already.

        We still run that round to get its result, but nobody reads the values in our part.
        """
        return self._native.is_behind()

    def all_reduce(
        self,
        part: Array,
        reduction: Reduction = "sum",
        *,
        out: Array | None = None,
        element: Element | None = None,
    ) -> Outcome:
        """Folds the parts element by element, in member order. `out` may be `part` itself.

        `element` says what the bytes are, for a type that NumPy lacks.
        """
        return self._native.all_reduce(part, out, reduction, element, self._timeout)

    def all_gather(self, part: Array, *, out: Array | None = None) -> Outcome:
        """Joins the parts along their first axis, in member order. Their lengths may differ.

        If `out` is longer than the result, that is its first rows.
        """
        self._native.start_all_gather(part, out)
        return self._native.wait(self._timeout)

    def broadcast(self, part: Array, root: int, *, out: Array | None = None) -> Outcome:
        """Gives everyone the part of `root`. Another's part only says what type the result has.

        `out` may be `part` itself, and must be as long as the root's part.
        """
        self._native.start_broadcast(part, out, root)
        return self._native.wait(self._timeout)

    def barrier(self) -> Outcome:
        """Waits for everyone."""
        self._native.start_barrier()
        return self._native.wait(self._timeout)

    def start_all_reduce(
        self,
        part: Array,
        reduction: Reduction = "sum",
        *,
        out: Array | None = None,
        element: Element | None = None,
    ) -> None:
        """Begins `all_reduce`, which `wait` ends."""
        self._native.start_all_reduce(part, out, reduction, element)

    def start_all_gather(self, part: Array, *, out: Array | None = None) -> None:
        """Begins `all_gather`, which `wait` ends."""
        self._native.start_all_gather(part, out)

    def start_broadcast(self, part: Array, root: int, *, out: Array | None = None) -> None:
        """Begins `broadcast`, which `wait` ends."""
        self._native.start_broadcast(part, out, root)

    def start_barrier(self) -> None:
        """Begins `barrier`, which `wait` ends."""
        self._native.start_barrier()

    def wait(self) -> Outcome:
        """Waits for the round that was started, or that a timeout or Ctrl-C interrupted."""
        return self._native.wait(self._timeout)

    def close(self) -> None:
        """Runs a last barrier, which makes the round before it stable, and then leaves.

        After a timeout, another call waits on.
        """
        self._native.close(self._timeout)
        self.leave()

    def leave(self) -> None:
        """Leaves at once, unless it has. The others go on as if this participant were lost."""
        self._native.leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.leave()
