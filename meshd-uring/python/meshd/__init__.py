"""Take part in mesh's rounds through the daemon on this machine."""

from meshd._errors import (
    Error,
    EvictedError,
    MisuseError,
    NoDaemonError,
    RoundError,
    SetupError,
    TimedOutError,
)
from meshd._group import Entry, Group, Outcome
from meshd._status import GroupStatus, MemberStatus, Status, status

__all__ = [
    "Entry",
    "Error",
    "EvictedError",
    "Group",
    "GroupStatus",
    "MemberStatus",
    "MisuseError",
    "NoDaemonError",
    "Outcome",
    "RoundError",
    "SetupError",
    "Status",
    "TimedOutError",
    "status",
]

# So that tracebacks name them as users do.
for _error in (Error, *Error.__subclasses__()):
    _error.__module__ = __name__
