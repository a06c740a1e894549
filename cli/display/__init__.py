"""Shows a job to the user: a dashboard on a terminal, log lines elsewhere, and a summary at the end.

Rich is slow to import, so only `dashboard` and `terminal` use it, and they are imported only for a terminal.
"""

import sys
import time
from collections.abc import Callable
from contextlib import closing

from infer.cli.display.base import Display
from infer.cli.display.log import LogDisplay, LogFormat
from infer.cli.display.phrases import is_live, live_lines, model_and_device, row_counts
from infer.cli.display.summary import summary_lines
from infer.cli.display.writer import BackgroundWriter
from infer.jobs.core.status import Status

__all__ = ["Display", "LogFormat", "open_display", "show_status", "watch_status"]

WATCH_SECONDS = 1.0


def open_display(log_format: LogFormat, quiet: bool) -> closing[Display]:
    """Opens a job's display on standard error. It neither blocks nor raises, whatever happens to that stream."""
    return closing(_display_on(BackgroundWriter(sys.stderr), log_format, quiet))


def show_status(status: Status, resume_command: str) -> None:
    """Print a job's figures once, on standard output."""
    writer = BackgroundWriter(sys.stdout)
    if writer.is_terminal:
        from infer.cli.display.terminal import snapshot

        writer.write(snapshot(writer, status, resume_command))
    else:
        rest = live_lines(status) if is_live(status) else summary_lines(status, resume_command)
        lines = [model_and_device(status), f"Rows: {row_counts(status)}", *rest]
        writer.write("".join(line + "\n" for line in lines))
    writer.close(timeout=None)  # No job is waiting, so a pager may take as long as it likes.


def watch_status(read: Callable[[], Status], resume_command: str) -> None:
    """Follow a job on standard output, until it ends or the output's reader goes away."""
    writer = BackgroundWriter(sys.stdout)
    with closing(_display_on(writer, "text", quiet=False)) as display:
        while is_live(status := read()):
            if writer.is_broken:
                return
            display.progress(status)
            time.sleep(WATCH_SECONDS)
        display.summary(status, resume_command)


def _display_on(writer: BackgroundWriter, log_format: LogFormat, quiet: bool) -> Display:
    if log_format == "text" and writer.is_terminal and not quiet:
        from infer.cli.display.terminal import TerminalDisplay

        return TerminalDisplay(writer)
    return LogDisplay(writer, log_format, quiet)
