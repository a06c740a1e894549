"""Picks, from a stream of statuses, the few that deserve a line in a log."""

from typing import Literal

from infer.cli.display.phrases import is_generating
from infer.jobs.core.status import Status

Milestone = Literal["phase", "stalled", "recovered", "tail", "progress"]

BRIEF_PHASE_SECONDS = 1.0
SHORTEST_GAP_SECONDS = 3.0
LONGEST_GAP_SECONDS = 60.0
GAP_SHARE = 0.25  # of the time so far


class Milestones:
    def __init__(self) -> None:
        self._phase: str | None = None
        self._phase_began: float | None = None
        self._phase_is_told = False
        self._stalled = False
        self._tail_is_told = False
        self._next_report = 0.0

    def passed(self, status: Status, now: float) -> list[Milestone]:
        if self._phase_began is None or status.phase != self._phase:
            self._phase, self._phase_began, self._phase_is_told = status.phase, now, False
        age = now - self._phase_began
        passed: list[Milestone] = []
        if not self._phase_is_told and (is_generating(status) or age >= BRIEF_PHASE_SECONDS):
            self._phase_is_told = True
            self._next_report = now if is_generating(status) else now + SHORTEST_GAP_SECONDS
            passed.append("phase")
        if report := self._report(status, now):
            self._next_report = now + min(max(age * GAP_SHARE, SHORTEST_GAP_SECONDS), LONGEST_GAP_SECONDS)
            passed.append(report)
        return passed

    def _report(self, status: Status, now: float) -> Milestone | None:
        if (status.state == "stalled") != self._stalled:
            self._stalled = not self._stalled
            return "stalled" if self._stalled else "recovered"
        if status.limited_by == "tail" and not self._tail_is_told:
            self._tail_is_told = True
            return "tail"
        return "progress" if self._phase_is_told and now >= self._next_report else None
