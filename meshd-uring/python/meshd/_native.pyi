from collections.abc import Sequence
from os import PathLike
from typing import Any, Self, TypeAlias, final

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Buffer

from meshd._group import Outcome

__all__ = ["Participant", "read_status"]

# NumPy's own types say that they are buffers only from Python 3.12 on.
_Array: TypeAlias = NDArray[Any] | np.generic | Buffer
_Dir: TypeAlias = str | PathLike[str] | None

@final
class Participant:
    def __new__(
        cls,
        name: str,
        participants: Sequence[int] | None,
        part_capacity: int,
        state_len: int,
        dir: _Dir,
    ) -> Self: ...
    @property
    def id(self) -> int: ...
    def regions(self) -> list[memoryview]: ...
    def enter(self, timeout: float | None) -> tuple[int, int, tuple[int, ...], bool]: ...
    def start_all_reduce(
        self, part: _Array, out: _Array | None, reduction: str, element: str | None
    ) -> None: ...
    def start_all_gather(self, part: _Array, out: _Array | None) -> None: ...
    def start_broadcast(self, part: _Array, out: _Array | None, root: int) -> None: ...
    def start_barrier(self) -> None: ...
    def wait(self, timeout: float | None) -> Outcome: ...
    def close(self, timeout: float | None) -> None: ...
    def leave(self) -> None: ...

def read_status(dir: _Dir) -> dict[str, Any]: ...
