"""How a command reports: its display, and the message and exit code for whatever it raises."""

import shlex
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer

from infer.cli import display, exit_codes
from infer.engine.core.errors import Refusal
from infer.engine.core.settings import FLAG, one_of, setting
from infer.jobs.core.errors import Busy, Failure, Interrupted, Stalled, Stopped, Unreachable
from infer.jobs.core.options import given, without_a_job


@dataclass(frozen=True)
class LogOptions:
    log_format: str = setting(
        "text", one_of("text", "json"), "json gives one object a line, in place of the dashboard."
    )
    quiet: bool = setting(False, FLAG, "Print only failures, warnings and this run's new errors. For cron.")


@contextmanager
def reporting(values: dict[str, Any], *, has_job: bool = True) -> Iterator[display.Display]:
    """Opens the command's display, and turns whatever the command raises into a message and an exit code."""
    log_format: display.LogFormat = "json" if values.get("log_format") == "json" else "text"
    with display.open_display(log_format, bool(values.get("quiet"))) as shown:
        shown.reword = str if has_job else without_a_job
        try:
            given(values, LogOptions)
            yield shown
            return
        except typer.Exit:
            raise
        except (Busy, Stopped, KeyboardInterrupt) as stop:
            if (
                not values.get("quiet")
                or isinstance(stop, Unreachable | Stalled)
                or (isinstance(stop, Busy) and stop.stuck)
            ):
                shown.warning(str(stop) or "interrupted")
            code = exit_codes.INTERRUPTED if isinstance(stop, Interrupted | KeyboardInterrupt) else exit_codes.RUN_AGAIN
        except (Refusal, Failure, OSError) as error:
            shown.failure("\n".join([str(error), *getattr(error, "__notes__", ())]))
            code = exit_codes.REFUSED if isinstance(error, Refusal) else exit_codes.FAILED
        except Exception:
            shown.failure(f"this is a bug in infer. Finished rows are kept.\n{traceback.format_exc()}")
            code = exit_codes.FAILED
    raise typer.Exit(code)


def resume_command(output: Path, **options: object) -> str:
    typed = [word for name, value in options.items() if value is not None for word in (f"--{name}", str(value))]
    return shlex.join(["infer", "resume", str(output), *typed])
