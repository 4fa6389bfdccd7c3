"""The status block. The names are those of `mesh status --json`."""

from dataclasses import dataclass
from os import PathLike

from meshd import _native


@dataclass(frozen=True, slots=True)
class MemberStatus:
    """What one member knows of another, or of itself."""

    id: int
    """Its position in the roster."""
    state: str
    """`absent`, `linked`, `up` or `suspect`."""
    cc: int
    """Compute capability, major * 10 + minor; 0 on the CPU backend."""
    sms: int
    """SMs or cores that its daemon runs programs on."""
    sms_total: int
    """SMs or cores that it has."""
    blocks_per_sm: int
    """Blocks of a program on each SM."""
    rtt_us: float
    """The mean round trip to it over the last second."""
    wait_us: float
    """The mean over the last second of how long after our part its part came."""
    rounds: int
    """Its rounds received in the last second."""
    round: int
    """Its round counter as last heard, summed over its groups."""
    gpu: str
    """Its device's name."""
    arch: str
    """Its host's architecture."""
    host: str
    """Its hostname."""
    backend: str | None
    """`cuda` or `cpu`, or None until it has been met."""


@dataclass(frozen=True, slots=True)
class GroupStatus:
    """A group that a member has a participant in."""

    name: str
    """As it was joined."""
    epoch: int
    """0 until the participant has entered."""
    round: int
    """The last one completed here."""
    participants: tuple[int, ...]
    """Who is in it."""
    owing: tuple[int, ...]
    """Who owes the next round, or has yet to arrive."""
    waited_us: int
    """How long they have been waited for."""
    period_us: float | None
    """How often a round starts, if it has a period."""


@dataclass(frozen=True, slots=True)
class Tail:
    """How a member has kept time in a group. A wait is from a round's first part to its own."""

    group: str
    """The group's name."""
    member: int
    """The member's id."""
    ended: bool
    """Whether the status's own member has left the group."""
    rounds: int
    """The rounds counted."""
    missed: int
    """The deadlines that it missed."""
    worst_us: float
    """The longest wait for it."""
    worst_round: int
    """The round of that wait."""
    worst_computing_us: float
    """How long it computed in that round."""
    computing_us: float
    """The mean time from a round's start until it published."""
    transit_us: float
    """The mean of the rest of the time until its part was here."""
    histogram: tuple[int, ...]
    """Bucket k counts the other waits that were under 2**k microseconds."""


@dataclass(frozen=True, slots=True)
class Status:
    """The fleet as one member sees it."""

    id: int
    """That member."""
    pid: int
    """Its process."""
    view: int
    """The number of the view that it is in, or 0."""
    quorum: bool
    """Whether it is in the view and hears a quorum of it."""
    waiting_for: int | None
    """The member that holds up the rounds."""
    members: tuple[MemberStatus, ...]
    """The whole roster, by member id."""
    groups: tuple[GroupStatus, ...]
    """The groups that it has a participant in."""
    tails: tuple[Tail, ...]
    """For those groups, and the last four that it has left."""
    worst_stall_us: float
    """The longest that its loop was kept from its sockets."""


def status(dir: str | PathLike[str] | None = None) -> Status:
    """Reads the status block in `dir`, or else where `Group` would look.

    It raises `NoDaemonError` if the daemon is dead, or has been stopped for its dead time.
    """
    fields = _native.read_status(dir)
    fields["members"] = tuple(MemberStatus(**member) for member in fields["members"])
    fields["groups"] = tuple(GroupStatus(**group) for group in fields["groups"])
    fields["tails"] = tuple(Tail(**tail) for tail in fields["tails"])
    return Status(**fields)
