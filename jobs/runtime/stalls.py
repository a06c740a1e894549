"""What a run that has stalled leaves behind for whoever comes to look."""

import faulthandler
import time
from contextlib import suppress
from dataclasses import replace

from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.core.errors import Stalled
from infer.jobs.core.status import LongRow, Status

MOST_STALLS = 3  # with no progress between them, after which running the job again is no use


def write_stacks(folder: JobFolder, stall: Stalled, engine: str | None) -> None:
    with suppress(OSError), folder.stacks.open("a") as file:
        print(f"{time.ctime()}: {stall}\n\nThe engine:\n{engine or 'not started'}\n\nThe job:", file=file, flush=True)
        faulthandler.dump_traceback(file)


def explain(status: Status, stall: Stalled, count: int, running: list[LongRow], folder: JobFolder) -> Status:
    names = [f"index {row.index}" if row.id is None else f"id {row.id}" for row in running]
    message = f"{stall}{f' (longest running: {_listed(names)})' if names else ''}. The stacks are in {folder.stacks}"
    if count < MOST_STALLS:
        return replace(status, message=message, stalled_seconds=stall.seconds)
    message += f". That is {count} stalls with no progress"
    return replace(status, state="failed", message=message, stalled_seconds=stall.seconds)


def _listed(names: list[str]) -> str:
    return ", ".join(name[:60] for name in names)
