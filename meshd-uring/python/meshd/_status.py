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


def status(dir: str | PathLike[str] | None = None) -> Status:
    """Reads the status block in `dir`, or else where `Group` would look.

    It raises `NoDaemonError` if the daemon is dead, or has been stopped for its dead time.
    """
    fields = _native.read_status(dir)
    fields["members"] = tuple(MemberStatus(**member) for member in fields["members"])
    fields["groups"] = tuple(GroupStatus(**group) for group in fields["groups"])
    return Status(**fields)
