"""Ports: rings in shared memory that carry records between two processes on one machine."""

from __future__ import annotations

from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Literal, Self, TypeAlias

from meshd import _native

if TYPE_CHECKING:
    from meshd._native import _Array as Array

End: TypeAlias = Literal["writer", "reader", "provisional_reader"]


@dataclass(slots=True)
class Record:
    """What a record carries beside its bytes."""

    sequence: int
    """How many were offered to the port before it. A gap counts the records lost there."""
    round: int
    """The round that its writer gave it."""


@dataclass(frozen=True, slots=True)
class PortCounts:
    """What has become of a port's records."""

    offered: int
    """All that the writer had."""
    overruns: int
    """Those that found the port full, and were dropped."""
    voided: int
    """Those of a program that was evicted or stopped before they were stable."""
    unread: int
    """Those that are in the port."""


class Port:
    """One end of a port. A `with` block closes it at its end.

    A record is a contiguous array of `record_len` bytes, or anything else with the buffer protocol.
    """

    __slots__ = ("_native",)

    def __init__(
        self,
        name: str,
        end: End,
        *,
        record_len: int | None = None,
        slots: int | None = None,
        dir: str | PathLike[str] | None = None,
    ) -> None:
        """Takes one end of the port called `name`.

        Args:
            name: That of a port on this member.
            end: A reader gets the records that are stable, and a provisional one each at once.
            record_len: If given, this makes the port, which then closes with this end.
            slots: The least number of records that a new port holds.
            dir: The daemon's directory, as for `Group`.
        """
        self._native = _native.Port(name, end, record_len, slots, dir)

    @property
    def record_len(self) -> int:
        """The bytes in every record."""
        return self._native.record_len

    @property
    def slots(self) -> int:
        """How many records it holds."""
        return self._native.slots

    def counts(self) -> PortCounts:
        """As they stand now."""
        return PortCounts(*self._native.counts())

    def write(self, record: Array, round: int | None = None) -> bool:
        """Adds a record. If the port is full, it counts an overrun instead and returns False.

        Without a `round`, the record's is its sequence number.
        """
        return self._native.write(record, round)

    def read(self, out: Array) -> Record | None:
        """Takes the oldest record into `out`, if there is one."""
        stamp = self._native.read(out)
        return None if stamp is None else Record(*stamp)

    def wait(self, timeout: float | None = None) -> None:
        """Waits for a record or, at the writer's end, for room.

        It raises `ClosedError` once the port's maker is done and no record is left.
        """
        self._native.wait(timeout)

    def close(self) -> None:
        """Gives this end up, unless it has."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
