"""What counts as a stall."""

import time

from infer.jobs.core.watchdog import Watchdog


def test_time_spent_suspended_is_no_stall(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    watchdog = Watchdog(60)
    watchdog.stepping = True
    for seconds, expired in [(86400, False)] + [(1, False)] * 58 + [(1, True)]:
        now[0] += seconds
        watchdog.tick()
        assert watchdog.expired == expired
