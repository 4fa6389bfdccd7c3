"""Take part in mesh's rounds through the daemon on this machine."""

from meshd._calls import Call
from meshd._errors import (
    ClosedError,
    Error,
    EvictedError,
    MisuseError,
    NoDaemonError,
    RankError,
    RoundError,
    SetupError,
    TimedOutError,
)
from meshd._group import Entry, Group
from meshd._native import Outcome
from meshd._port import Port, PortCounts, Record
from meshd._queue import Task, Worker
from meshd._ranks import Completed, ElasticGroup, FixedGroup, Pending
from meshd._status import GroupStatus, MemberStatus, Status, Tail, status

__all__ = [
    "Call",
    "ClosedError",
    "Completed",
    "ElasticGroup",
    "Entry",
    "Error",
    "EvictedError",
    "FixedGroup",
    "Group",
    "GroupStatus",
    "MemberStatus",
    "MisuseError",
    "NoDaemonError",
    "Outcome",
    "Pending",
    "Port",
    "PortCounts",
    "RankError",
    "Record",
    "RoundError",
    "SetupError",
    "Status",
    "Tail",
    "Task",
    "TimedOutError",
    "Worker",
    "status",
]

# So that tracebacks name them as users do.
for _error in (Error, *Error.__subclasses__()):
    _error.__module__ = __name__
