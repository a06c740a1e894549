"""The ways in which a run ends other than by finishing."""

from infer.engine.core.errors import Refusal


class Conflict(Refusal):
    """What is on disk belongs to another job. --overwrite turns this refusal into a fresh start."""

    def __init__(self, cause: str, advice: str = "") -> None:
        """`advice` is how to go on with the job that is there."""
        self.cause = cause
        self.problem = f"{cause}. {advice}" if advice else cause
        super().__init__(f"{self.problem}. Choose another output with -o, or add --overwrite to replace it")


class Damaged(Refusal):
    """The manifest cannot be read. That is no reason to replace a job, so --overwrite does not lift this refusal."""


class Busy(Exception):
    """Another process holds the job."""

    def __init__(self, message: str = "", *, stuck: bool = False) -> None:
        super().__init__(message)
        self.stuck = stuck  # whether that process is stalled or suspended


class Held(Busy):
    """Another process has the lease that this one wanted, or had."""


class Outdated(Exception):
    """Another process has changed the manifest since this shard read it."""


class Stopped(Exception):
    """The run is to save its work and end. Running it again goes on from there."""


class Interrupted(Stopped):
    """Stopped by Ctrl-C."""


class Unreachable(Stopped):
    """A server's fault has outlasted the back-off."""


class Stalled(Stopped):
    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


class Failure(Exception):
    """The run cannot go on, for a reason outside the job. Finished rows are kept."""
