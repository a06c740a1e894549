"""Exponential back-off with jitter, for an input's server and for the Hub.

Its patience is moderate, because cron or SLURM runs a stopped job again, and a node that waits is a node wasted.
"""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from infer.engine.core.transient_faults import TransientFault

T = TypeVar("T")

Wait = Callable[[float, str], None]
"""Lets so many seconds pass, and tells the user why. It may raise, to end the attempts."""

FIRST_PAUSE = 1.0  # seconds, as are the others
LONGEST_PAUSE = 8.0
PATIENCE = 30.0  # from the first fault
PATIENCE_IF_ASKED = 120.0  # by Retry-After

_jitter = random.SystemRandom()  # so that an array's shards do not all come back at once


def retrying(attempt: Callable[[], T], server: str, wait: Wait | None) -> T:
    """Calls `attempt` until it raises no TransientFault. The last one is raised when patience ends."""
    pause, first_fault = FIRST_PAUSE, None
    while True:
        try:
            return attempt()
        except TransientFault as fault:
            first_fault = first_fault or time.monotonic()
            waited = time.monotonic() - first_fault
            if not wait or waited > PATIENCE or waited + fault.retry_after > PATIENCE_IF_ASKED:
                raise
            seconds = max(pause * _jitter.uniform(1, 1.25), fault.retry_after)
            why = f"{fault.about(server)}. Trying again in {seconds:.0f} s"
        wait(seconds, why)
        pause = min(2 * pause, LONGEST_PAUSE)
