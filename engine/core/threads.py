"""Background threads whose death is never silent: somebody waits for each, and would wait for ever."""

import errno
import os
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn


def start_thread(name: str, work: Callable[[], object], on_death: Callable[[BaseException], None]) -> None:
    """`on_death` is called on that thread, with whatever `work` has raised."""

    def run() -> None:
        try:
            work()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they may hold the memory that has run out
            while not _tell(on_death, error):
                time.sleep(0.1)

    try:
        threading.Thread(target=run, name=name, daemon=True).start()
    except RuntimeError:
        raise OSError(errno.EAGAIN, "cannot start a thread: the limit on memory or on processes is reached") from None


def _tell(on_death: Callable[[BaseException], None], error: BaseException) -> bool:
    try:
        on_death(error)
    except MemoryError:
        return False
    return True


def exit_process(error: BaseException) -> NoReturn:
    """The `on_death` of a child process's threads. Its parent learns of the exit, and has the traceback in the log."""
    try:
        traceback.print_exception(error)
    finally:
        os._exit(1)
