"""A worker with no process, and an observer with no terminal."""

import contextlib
import os
import pickle
import threading
import traceback
from queue import SimpleQueue

from infer.jobs.runtime.launch import Machinery
from infer.jobs.workers.messages import Exited, Placed
from infer.jobs.workers.serve import serve
from support.fake_runner import FakeLoader


class Crash(Exception):
    pass


class _Closed(BaseException):
    pass


class _Inbox:
    def __init__(self):
        self._queue = SimpleQueue()
        self.put, self.empty = self._queue.put, self._queue.empty

    def get(self):
        if (message := self._queue.get()) is _Closed:
            raise _Closed
        return message


class ThreadWorker:
    """Any exception ends it as a process would end. One that a test means to raise is a Crash."""

    def __init__(self, placement, loader, log, post):
        self._inbox = _Inbox()
        self._inbox.put(loader)
        post(Placed(placement.name, os.getpid()))
        threading.Thread(target=self._serve, args=(post,), daemon=True).start()

    def _serve(self, post):
        with contextlib.suppress(_Closed):
            try:
                serve(self._inbox, lambda message: post(pickle.loads(pickle.dumps(message))))
            except Crash as crash:
                post(Exited(str(crash)))
            except Exception as error:
                traceback.print_exc()
                post(Exited(repr(error)))

    def send(self, message):
        self._inbox.put(pickle.loads(pickle.dumps(message)))

    def stacks(self):
        return ""

    def close(self):
        self._inbox.put(_Closed)


FAKE_MACHINERY = Machinery(ThreadWorker, FakeLoader)


class Listener:
    """An observer that keeps all that it is told."""

    def __init__(self):
        self.messages, self.row_errors, self.statuses = [], [], []
        self.notice = self.warning = self.messages.append
        self.progress = self.statuses.append

    def row_error(self, index, code, message):
        self.row_errors.append((index, code, message))
