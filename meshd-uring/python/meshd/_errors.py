"""What calls fail with, beside `ValueError` and `TypeError` for a bad argument."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

RankErrorKind: TypeAlias = Literal["lost", "late", "absent", "mismatch"]


class Error(Exception):
    """The base of the others. Its text is one line, with the cause and a remedy."""


class SetupError(Error):
    """The group, the directory or the machine will not do."""


class NoDaemonError(Error):
    """No daemon runs in the directory, or it has died. A participant goes on with a new `Group`."""


class EvictedError(Error):
    """The group may have gone on without this participant, which goes on by entering again.

    Its last result is void unless it was stable.
    """


class TimedOutError(Error, TimeoutError):
    """The timeout passed. What was waited for is still under way."""


class RoundError(Error):
    """The round failed for all participants alike, and the next may follow."""


class ClosedError(Error):
    """The port's maker is done with it."""


class MisuseError(Error):
    """The call came at the wrong time, and did nothing."""


class RankError(Error):
    """A call in a group of ranks failed because of other ranks. Its text names their hosts."""

    kind: RankErrorKind
    """Whether they died or left, were late, never joined, or made another call."""
    ranks: tuple[int, ...]
    """By their ranks in the whole job. It is empty if no rank can be blamed."""

    def __init__(self, text: str, kind: RankErrorKind = "lost", ranks: Iterable[int] = ()) -> None:
        super().__init__(text)
        self.kind, self.ranks = kind, tuple(ranks)
