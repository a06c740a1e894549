"""What the user sees of a job: a dashboard on a terminal, log lines elsewhere, and a closing summary.

Rich is slow to import, so only `dashboard` and `terminal` use it, and they are imported only for a terminal.
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Literal

from infer.cli.display.base import Display
from infer.cli.display.log import JsonFormat, LogDisplay, TextFormat
from infer.cli.display.phrases import is_live, live_lines, model_and_device, row_counts
from infer.cli.display.summary import summary_lines
from infer.cli.display.writer import Outlet
from infer.jobs.core.status import Status

__all__ = ["Display", "LogFormat", "open_display", "show_status", "watch_status"]

LogFormat = Literal["text", "json"]

WATCH_SECONDS = 1.0


@contextmanager
def open_display(log_format: LogFormat, quiet: bool) -> Iterator[Display]:
    """A job's display on standard error. Whatever becomes of that stream, it neither blocks nor raises."""
    with closing(_display_on(Outlet(sys.stderr), log_format, quiet)) as display:
        yield display


def show_status(status: Status, resume_command: str) -> None:
    """Print a job's figures once, on standard output."""
    outlet = Outlet(sys.stdout)
    if outlet.is_terminal:
        from infer.cli.display.terminal import still_picture

        outlet.write(still_picture(outlet, status, resume_command))
    else:
        rest = live_lines(status) if is_live(status) else summary_lines(status, resume_command)
        lines = [model_and_device(status), f"Rows: {row_counts(status)}", *rest]
        outlet.write("".join(line + "\n" for line in lines))
    outlet.close(patience=None)  # No job waits on this, so a pager may take its time.


def watch_status(read: Callable[[], Status], resume_command: str) -> None:
    """Follow a job on standard output, until it ends or the output's reader goes away."""
    outlet = Outlet(sys.stdout)
    with closing(_display_on(outlet, "text", quiet=False)) as display:
        while is_live(status := read()):
            if outlet.is_broken:
                return
            display.progress(status)
            time.sleep(WATCH_SECONDS)
        display.summary(status, resume_command)


def _display_on(outlet: Outlet, log_format: LogFormat, quiet: bool) -> Display:
    if log_format == "text" and outlet.is_terminal and not quiet:
        from infer.cli.display.terminal import TerminalDisplay

        return TerminalDisplay(outlet)
    return LogDisplay(outlet, JsonFormat() if log_format == "json" else TextFormat(), quiet)
