"""The job's end of the line to its workers."""

import signal
import threading
import time
from queue import Queue

from infer.jobs.workers.process import drain


def test_a_wait_for_a_silent_engine_ends_even_if_a_signal_is_handled_at_its_deadline():
    inbox = Queue()
    usual = signal.signal(signal.SIGUSR1, lambda *_: time.sleep(0.3))
    interruption = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    rescue = threading.Timer(20, inbox.put, ["it would have waited for ever"])
    try:
        interruption.start()
        rescue.start()
        assert drain(inbox, 0.2) == []
    finally:
        interruption.join()
        rescue.cancel()
        signal.signal(signal.SIGUSR1, usual)
