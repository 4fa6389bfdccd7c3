"""What calls fail with, beside `ValueError` and `TypeError` for a bad argument."""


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
