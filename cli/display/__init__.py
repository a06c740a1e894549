"""What the user sees of a job: a dashboard on a terminal, log lines elsewhere, and a closing summary.

Rich is slow to import, so only `dashboard` and `terminal` use it, and they are imported only for a terminal.
"""

from infer.cli.display.base import Display
from infer.cli.display.entry import LogFormat, open_display, show_status, watch_status

__all__ = ["Display", "LogFormat", "open_display", "show_status", "watch_status"]
