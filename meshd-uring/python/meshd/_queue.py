"""Taking tasks from this member's work queue, with no process start for each."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Self

from meshd import _native


@dataclass(slots=True)
class Task:
    """A task that a worker holds."""

    batch: int
    """The number that ends its batch's id."""
    number: int
    """Its index in the array, or its position among the lines or the grid's points, from 1."""
    attempt: int
    """From 1."""
    input: str
    """That index, its line, or its point as NAME=VALUE words, decoded as an argument would be."""


class Worker:
    """Takes the tasks of one app, one at a time. A `with` block closes it at its end.

    A task that it holds when it is closed, or when its process dies, runs again.
    """

    __slots__ = ("_native",)

    def __init__(self, app: str, *, dir: str | os.PathLike[str] | None = None) -> None:
        """For the tasks that are submitted with `--app APP` to the daemon in `dir`."""
        self._native = _native.Worker(app, dir)

    def reserve(self, timeout: float | None = None) -> Task:
        """Waits for a task. After `NoDaemonError` it may be called again."""
        batch, number, attempt, text = self._native.reserve(timeout)
        return Task(batch, number, attempt, os.fsdecode(text))

    def complete(self, output: str | bytes = b"", exit_code: int = 0) -> None:
        """Gives the result of the task that it holds. An `exit_code` of 1 to 255 is a failure."""
        self._native.complete(exit_code, os.fsencode(output))

    def close(self) -> None:
        """Takes no more, unless it is closed."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
