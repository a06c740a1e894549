"""The display off a terminal: timestamped lines, as text or as JSON."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, is_dataclass
from datetime import datetime
from typing import Any, Protocol

from infer.cli.display import phrases
from infer.cli.display.base import Display, Kind, message_lines
from infer.cli.display.milestones import Milestone, Milestones
from infer.cli.display.outlet import Outlet
from infer.cli.display.summary import next_steps, summary_lines
from infer.jobs.core.status import Status

SHOWN_WHEN_QUIET = ("row_error", "more_row_errors", "failure", "stalled")
OPENINGS = {"recovered": "moving again | ", "tail": "entering the tail | "}


@dataclass(frozen=True)
class Event:
    name: str
    lines: list[str] = field(default_factory=list)  # for people
    fields: dict[str, Any] = field(default_factory=dict)  # for programs


class Format(Protocol):
    def render(self, event: Event) -> str: ...


class TextFormat:
    def render(self, event: Event) -> str:
        stamp = time.strftime("%Y-%m-%d %H:%M:%S")
        return "".join(f"{stamp} {line}\n" for line in event.lines)


class JsonFormat:
    def render(self, event: Event) -> str:
        stamp = datetime.now().astimezone().isoformat(timespec="milliseconds")
        return json.dumps({"time": stamp, "event": event.name} | _strict(event.fields)) + "\n"


class LogDisplay(Display):
    def __init__(self, outlet: Outlet, form: Format, quiet: bool, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(outlet)
        self._form = form
        self._quiet = quiet
        self._clock = clock
        self._milestones = Milestones()
        outlet.describe_loss = self._describe_loss

    def progress(self, status: Status) -> None:
        if not phrases.is_live(status):  # The summary tells how it ended.
            return
        with self._lock:
            for milestone in self._milestones.passed(status, self._clock()):
                if not self._quiet or milestone in SHOWN_WHEN_QUIET:
                    self._log(Event(milestone, [_milestone_line(milestone, status)], vars(status)))

    def _say(self, kind: Kind, message: str, **fields: object) -> None:
        if not self._quiet or kind in SHOWN_WHEN_QUIET:
            self._log(Event(kind, message_lines(kind, message, fields), fields | {"message": message}))

    def _sum_up(self, status: Status, resume_command: str) -> None:
        if not self._quiet or status.state == "failed" or status.stalled_seconds > 0:
            fields = vars(status) | {"next_steps": next_steps(status, resume_command)}
            self._log(Event("summary", summary_lines(status, resume_command), fields))

    def _log(self, event: Event) -> None:
        self._outlet.write(self._form.render(event))

    def _describe_loss(self, lost: int) -> str:
        message = f"the log was not being read, and lost {lost:,} of its entries"
        return self._form.render(Event("warning", message_lines("warning", message, {}), {"message": message}))


def _milestone_line(milestone: Milestone, status: Status) -> str:
    if milestone != "phase":
        return OPENINGS.get(milestone, "") + phrases.progress_line(status)
    if phrases.is_generating(status):
        return f"generating with {phrases.model_and_device(status)}"
    return phrases.phase(status)


def _strict(value: Any, depth: int = 0) -> Any:
    """What strict JSON can hold. A row's id is the user's, and may be anything."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if depth > 50:
        return "..."
    if isinstance(value, list | tuple):
        return [_strict(item, depth + 1) for item in value]
    if isinstance(value, dict):
        return {str(key): _strict(item, depth + 1) for key, item in value.items()}
    return _strict(vars(value), depth) if is_dataclass(value) else str(value)
