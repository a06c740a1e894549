"""Writes to a stream from a thread, so that a stream that is slow, full or closed cannot block or fail the job."""

import os
import select
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TextIO

BACKLOG = 1000  # texts kept for a reader that has fallen behind
CLOSE_SECONDS = 1.0


class BackgroundWriter:
    """Writes texts in order. When the backlog is full the oldest are dropped, so the final summary survives.

    The footer (the dashboard) is drawn after them. Only the newest is kept, so a slow terminal skips frames.
    """

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self._fd = _own_descriptor(stream)
        self.encoding: str = getattr(stream, "encoding", None) or "utf-8"
        self.is_terminal = self._fd is not None and os.isatty(self._fd) and os.environ.get("TERM") != "dumb"
        self.is_broken = False  # the last write failed
        self.describe_loss: Callable[[int], str] = lambda lost: ""
        self._texts: deque[str] = deque(maxlen=BACKLOG)
        self._lost = 0
        self._footer: Callable[[], str] = str
        self._line_is_torn = False
        self._has_work = self._is_writing = False
        self._closing = False
        self._has_failed = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._serve, name="display", daemon=True)
        self._thread.start()

    def size(self) -> tuple[int, int]:
        """The terminal's columns and lines."""
        with suppress(OSError):
            if self._fd is not None:
                columns, lines = os.get_terminal_size(self._fd)
                return columns or 80, lines or 24
        return 80, 24

    def write(self, text: str) -> None:
        with self._changed:
            self._lost += len(self._texts) == BACKLOG
            self._texts.append(text)
            self._wake()

    def set_footer(self, render: Callable[[], str]) -> None:
        """`render` is called on the writer's thread, so the caller does not wait for the drawing."""
        with self._changed:
            self._footer = render
            self._wake()

    def flush(self) -> None:
        """Waits a moment for all that it has been given to be written."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._has_work or self._is_writing), CLOSE_SECONDS)

    def close(self, timeout: float | None = CLOSE_SECONDS) -> None:
        with self._changed:
            self._closing = True
            self._wake()
        self._thread.join(timeout)

    def _wake(self) -> None:
        self._has_work = True
        self._changed.notify_all()

    def _serve(self) -> None:
        closing = False
        while not closing:
            with self._changed:
                self._is_writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._has_work)
                texts, lost, footer, closing = list(self._texts), self._lost, self._footer, self._closing
                self._texts.clear()
                self._lost, self._has_work, self._is_writing = 0, False, True
            if lost:
                self._send(self.describe_loss(lost))
            for text in texts:  # One write each, so that shards that share a log do not interleave within a line.
                self._send(text)
            self._send(self._drawn(footer))
        if self._fd is not None:
            with suppress(OSError):
                os.close(self._fd)

    def _drawn(self, footer: Callable[[], str]) -> str:
        """A frame that fails must not end this thread, which has the job's last words still to write."""
        try:
            return footer()
        except Exception as error:
            self._has_failed, is_first = True, not self._has_failed
            return f"the dashboard could not be drawn: {error!r}\n" if is_first else ""

    def _send(self, text: str) -> None:
        """A failed write drops only this text, since a full disk may have room for the next."""
        if not text:
            return
        data = text.encode(self.encoding, "backslashreplace")
        try:
            if self._fd is not None:
                self._write_all(self._fd, b"\n" + data if self._line_is_torn else data)
            elif self._stream is not None:
                self._stream.write(data.decode(self.encoding))
                self._stream.flush()
            self.is_broken = False
        except (OSError, ValueError):
            self.is_broken = True

    def _write_all(self, fd: int, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(fd, data) :]
                self._line_is_torn = bool(data)
            except BlockingIOError:  # Another program has made the shared pipe non-blocking.
                select.select([], [fd], [])


def _own_descriptor(stream: TextIO | None) -> int | None:
    """Duplicates the stream's file descriptor, if it has one.

    If descriptor 2 were closed, the next file opened would take its number, and the log would land in that file. And a
    thread blocked in the stream's own `write` holds a lock that Python needs in order to exit.
    """
    try:
        return None if stream is None else os.dup(stream.fileno())
    except (OSError, ValueError):
        return None
