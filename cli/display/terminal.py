"""The display on a terminal: messages scroll by above a dashboard that is redrawn in place.

Between frames the cursor rests on an empty line above the dashboard, so a stray print or a typed Enter only moves the
next frame down. The cursor is never hidden, because nothing could show it again after SIGKILL.
"""

import io

from rich.console import Console
from rich.text import Text

from infer.cli.display.base import Display, Kind, message_lines
from infer.cli.display.dashboard import COLOURS, Dashboard
from infer.cli.display.phrases import is_live
from infer.cli.display.summary import summary_lines
from infer.cli.display.writer import BackgroundWriter
from infer.jobs.core.status import Status

ERASE_RIGHT = "\x1b[K"
ERASE_BELOW = "\x1b[J"
STYLES = {"notice": "", "warning": "yellow", "row_error": "red", "more_row_errors": "red", "failure": "bold red"}


class TerminalDisplay(Display):
    def __init__(self, writer: BackgroundWriter) -> None:
        super().__init__(writer)
        self._has_dashboard = False
        self._has_ended = False

    def progress(self, status: Status) -> None:
        with self._lock:
            if is_live(status) and not self._has_ended:
                self._has_dashboard = True
                self._writer.set_footer(lambda: self._frame(status))

    def step_aside(self, *, for_good: bool) -> None:
        self._erase_dashboard()
        self._has_ended |= for_good
        super().step_aside(for_good=for_good)

    def close(self) -> None:
        self._end_dashboard()
        super().close()

    def _write_message(self, kind: Kind, message: str, **fields: object) -> None:
        self._print([Text(line, STYLES[kind]) for line in message_lines(kind, message, fields)])

    def _write_summary(self, status: Status, resume_command: str) -> None:
        self._end_dashboard()
        self._print(_summary(status, resume_command))

    def _print(self, lines: list[Text]) -> None:
        with self._lock:
            self._writer.write((f"\r{ERASE_BELOW}" if self._has_dashboard else "") + _render(lines))

    def _end_dashboard(self) -> None:
        with self._lock:
            self._erase_dashboard()
            self._has_ended = True

    def _erase_dashboard(self) -> None:
        with self._lock:
            if self._has_dashboard:
                self._writer.set_footer(str)
                self._print([])
            self._has_dashboard = False

    def _frame(self, status: Status) -> str:
        columns, height = self._writer.size()
        # The last column stays empty: terminals differ on where the cursor is once it has been filled.
        lines = Dashboard(status, columns - 1, self._writer.encoding).lines(max(height - 1, 1))
        body = _render(lines).removesuffix("\n").replace("\n", f"{ERASE_RIGHT}\r\n")
        return f"\r\n{body}{ERASE_BELOW}\x1b[{len(lines)}A\r"


def snapshot(writer: BackgroundWriter, status: Status, resume_command: str) -> str:
    """One frame of the dashboard for `infer status`, followed by the summary if the job has ended."""
    lines = Dashboard(status, writer.size()[0] - 1, writer.encoding).lines()
    if not is_live(status):
        lines += [Text(), *_summary(status, resume_command)]
    return _render(lines).rstrip("\n") + "\n"


def _summary(status: Status, resume_command: str) -> list[Text]:
    headline, *rest = summary_lines(status, resume_command)
    colour = "yellow" if status.state == "finished" and status.errors else COLOURS[status.state]
    return [Text(headline, f"bold {colour}"), *(Text(line, "bold" if line.startswith("    ") else "") for line in rest)]


def _render(lines: list[Text]) -> str:
    """Adds colour codes, unless NO_COLOR is set. The terminal does the wrapping, so a command copies as one line."""
    if not lines:
        return ""
    canvas = io.StringIO()
    Console(file=canvas, force_terminal=True, color_system="standard").print(Text("\n").join(lines), soft_wrap=True)
    return canvas.getvalue()
