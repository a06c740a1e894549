"""What every child process can be relied on for, shown with real ones that import no torch."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import Queue

import pytest

from infer.engine.core.child_process import ChildProcess, describe_exit
from infer.jobs.core.signals import STOP_SIGNALS
from support.command import PATIENCE, is_alive, wait_for

TARGETS = """
import ctypes, os

def evaluate(parent):
    while True:
        parent.send(eval(parent.receive()))

def stuck(parent):
    parent.send("about to hang")
    while True:
        ctypes.PyDLL(None).pause()  # with the GIL held, so no Python code can run meanwhile
"""

UNGUARDED_SCRIPT = """
from infer.engine.core.child_process import ChildProcess

child = ChildProcess("targets:stuck")
child.channel.receive()
print(child.pid, flush=True)
child.wait()
"""


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def start(tmp_path, log, monkeypatch):
    """A child can find its target only through this process's sys.path."""
    (tmp_path / "targets.py").write_text(TARGETS)
    monkeypatch.syspath_prepend(tmp_path)
    children = []

    def start(function="evaluate", **options):
        with log.open("ab") as output:
            children.append(ChildProcess(f"targets:{function}", output=output, **options))
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.channel.close()


def ask(child, expression):
    child.channel.send(expression)
    return child.channel.receive()


def test_a_child_gets_its_cores_and_environment_and_leaves_the_parent_s_alone(start):
    cores = os.sched_getaffinity(0)
    child = start(cores=[max(cores)], environment=os.environ | {"GIVEN": "this"})
    assert ask(child, "os.sched_getaffinity(0), os.environ['GIVEN']") == ({max(cores)}, "this")
    assert os.sched_getaffinity(0) == cores


def test_the_signals_that_stop_a_job_are_ignored_from_the_very_start(start):
    child = start()
    for _ in ("while Python starts", "once the target runs"):
        for number in (*STOP_SIGNALS, signal.SIGHUP):
            os.kill(child.pid, number)
        assert ask(child, "1 + 1") == 2


def test_a_child_outlives_the_thread_that_asked_for_it(start):
    def start_and_await():
        child = start()
        ask(child, "'it has tied its life to its parent by now'")
        return child

    with ThreadPoolExecutor(1) as pool:
        child, thread = pool.submit(start_and_await).result(), pool.submit(os.readlink, "/proc/thread-self").result()
    wait_for(lambda: not Path("/proc", thread).exists())
    assert ask(child, "1 + 1") == 2


def test_a_stuck_child_dies_with_its_parent_whose_script_needs_no_guard(start, tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) as parent:
        child = int(parent.stdout.readline())
        assert is_alive(child)
        parent.kill()
    wait_for(lambda: not is_alive(child))


def test_a_stuck_child_shows_its_stacks(start, log):
    child = start("stuck")
    child.channel.receive()
    child.request_stacks()
    wait_for(lambda: "in stuck" in log.read_text())


@pytest.mark.parametrize(
    ("last_act", "described", "printed"),
    [("1 / 0", "exit code 1", ["ZeroDivisionError: division by zero"]), ("os.kill(os.getpid(), 9)", "Killed", [])],
)
def test_the_parent_learns_how_a_child_ended(start, log, last_act, described, printed):
    codes = Queue()
    child = start(on_exit=codes.put)
    with pytest.raises(EOFError):
        ask(child, last_act)
    assert describe_exit(child.wait()) == describe_exit(codes.get(timeout=PATIENCE)) == described
    assert log.read_text().splitlines()[-1:] == printed


def test_a_failure_to_start_is_raised_in_the_caller(start):
    with pytest.raises(OSError, match="Invalid argument"):
        start(cores=[100_000])
