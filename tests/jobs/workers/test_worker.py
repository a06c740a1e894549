"""A worker that says nothing, or reads nothing, does not hold up the job."""

import os
import signal
import threading
import time
from queue import Queue
from types import SimpleNamespace

from infer.jobs.core.watchdog import Watchdog
from infer.jobs.workers.coordinator import Coordinator, Watch
from infer.jobs.workers.messages import Exited, WantsWork
from infer.jobs.workers.placement import Placement
from infer.jobs.workers.process import ProcessWorker
from support.command import PATIENCE, is_alive, wait_for
from support.fakes import Listener


def test_a_wait_for_a_silent_engine_ends_even_if_a_signal_is_handled_at_its_deadline(tmp_path):
    """In Python 3.11, SimpleQueue.get(timeout) then waits for ever, and the job would ignore its signals."""
    posts, rescued = [], threading.Event()

    def start_silent_worker(loader, log, post):
        posts.append(post)
        return SimpleNamespace(send=lambda message: None, close=lambda: None)

    def end_the_wait():
        rescued.set()
        posts[0](WantsWork())

    watch = Watch(Listener(), Watchdog(600), 600)
    coordinator = Coordinator([start_silent_worker], lambda dtype: None, "auto", tmp_path / "engine.log", watch)
    usual = signal.signal(signal.SIGUSR1, lambda *_: time.sleep(0.3))  # it returns after the deadline
    interruption = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    rescue = threading.Timer(20, end_the_wait)
    try:
        rescue.start()
        interruption.start()
        coordinator.poll(0.2)
        assert not rescued.is_set()
    finally:
        interruption.join()
        rescue.cancel()
        signal.signal(signal.SIGUSR1, usual)
        coordinator.close()


def test_closing_a_suspended_worker_in_mid_send_leaves_no_process_thread_or_descriptor(tmp_path):
    threads, descriptors, posts = set(threading.enumerate()), set(os.listdir("/proc/self/fd")), Queue()
    worker = ProcessWorker(Placement(), bytes(2**24), tmp_path / "engine.log", posts.put)  # more than a socket holds
    pid = posts.get().pid
    os.kill(pid, signal.SIGSTOP)
    worker.close()
    assert isinstance(posts.get(timeout=PATIENCE), Exited)
    wait_for(lambda: set(threading.enumerate()) <= threads)
    assert not is_alive(pid)
    assert set(os.listdir("/proc/self/fd")) <= descriptors
