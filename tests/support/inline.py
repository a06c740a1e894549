"""What a command needs in order to run in the test's own process. Each part puts back what it changed."""

import contextlib
import os
import threading
import time
from unittest import mock

import pytest

from infer.engine.api import ModelLoader
from infer.jobs.runtime import launch
from support.fakes import FAKE_MACHINERY, ThreadWorker
from support.faults import sitecustomize


def _thread_worker(placement, loader, log, post):
    log.touch()  # as an engine's process does, and a refused job must clear it away
    return ThreadWorker(placement, loader, log, post)


def _forbidden_worker(*arguments):
    raise AssertionError("an engine must not be started")


# Not by `launch.Machinery`, which a test may have patched by the time that a fixture first imports this module.
REAL_ENGINE = FAKE_MACHINERY._replace(worker=_thread_worker, loader=ModelLoader)
NO_ENGINE = REAL_ENGINE._replace(worker=_forbidden_worker)


@contextlib.contextmanager
def engines(faults=None, machinery=REAL_ENGINE):
    """Jobs start their engines in threads, which have all ended when the block does.

    `faults` may be `delay`, `trace`, `oom_above` and `hang_on`, as faults/sitecustomize.py describes them. The other
    faults need a process that can be killed.
    """
    threads, load = [], ModelLoader.__call__

    def noting_its_thread(loader, progress):
        threads.append(threading.current_thread())
        return load(loader, progress)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "Machinery", lambda: machinery)
        patch.setattr(ModelLoader, "__call__", noting_its_thread)
        if faults:
            sitecustomize.install(faults)
        try:
            yield
        finally:
            with mock.patch.dict(faults or {}, hang_on=None):  # which lets a hung engine go
                for thread in threads:
                    thread.join(60)


@contextlib.contextmanager
def environment(variables):
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            time.tzset()
            yield
    finally:
        time.tzset()


@contextlib.contextmanager
def standard_input(text):
    """Descriptor 0 is a pipe that holds `text`, which must be short enough for a pipe's buffer."""
    usual, (reader, writer) = os.dup(0), os.pipe()
    os.write(writer, text.encode())
    os.close(writer)
    os.dup2(reader, 0)
    os.close(reader)
    try:
        yield
    finally:
        os.dup2(usual, 0)
        os.close(usual)
