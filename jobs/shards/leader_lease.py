"""One shard at a time is the leader, and does what must be done for all: partitioning the rows, or merging the output.

The leader borrows the lease that an unsharded run holds throughout. The lease only saves work: two shards that
partition at once are put in order by the manifest's revisions, and two that merge at once write the same file.
"""

import random
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from infer.engine.core.report import Progress
from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.checkpoint.lease import Heartbeat, Lease, require_no_holder
from infer.jobs.core.errors import Held, Outdated
from infer.jobs.core.monitor import Monitor
from infer.jobs.core.options import Shard

T = TypeVar("T")

_PAUSE = 0.1  # seconds between two looks at the holder, for each fifty shards that may be looking


class LeaderLease:
    def __init__(self, folder: JobFolder, shard: Shard, monitor: Monitor) -> None:
        self._folder = folder
        self._shard = shard
        self._monitor = monitor
        self._pause = _PAUSE * min(20, 1 + shard.of // 50)

    def require_no_unsharded_run(self) -> None:
        require_no_holder(
            [self._folder], self._monitor.observer.notice, self._monitor.tick, lambda beat: not beat.shard
        )

    def once(self, done: Callable[[], T | None], work: Callable[[], T]) -> T:
        """What `done` finds, as soon as it finds anything. Otherwise this shard leads, and does the `work`."""
        while (found := done()) is None:
            self.require_no_unsharded_run()
            if holder := self._leader():
                self._wait_for(holder)
                continue
            with suppress(Held, Outdated):
                return self._as_leader(lambda: done() or work())
            time.sleep(random.uniform(0, self._pause))
            self._monitor.enter("waiting for a turn")
            self._monitor.tick()
        return found

    def _as_leader(self, work: Callable[[], T]) -> T:
        lease = Lease(self._folder, self._monitor.observer.notice, self._monitor.tick, str(self._shard))
        try:
            with self._monitor.renewing(lease.renew):
                return work()
        except OSError:
            if lease.is_lost:  # the new holder has swept this one's half-written file away
                raise Held from None
            raise
        finally:
            lease.release()

    def _leader(self) -> Heartbeat | None:
        holder = Heartbeat.read(self._folder)
        return holder if holder and holder.shard and holder.alive else None

    def _wait_for(self, first: Heartbeat) -> None:
        """Until it has left, or has gone on to another phase."""

        def follow(progress: Progress) -> None:
            while (now := self._leader()) and (now.token, now.phase) == (first.token, first.phase):
                progress((now.status or {}).get("phase_done", 0), (now.status or {}).get("phase_total", 0))
                time.sleep(self._pause)

        unit = (first.status or {}).get("phase_unit", "")
        self._monitor.run(f"waiting while shard {first.shard} is {first.phase}", unit, follow)
