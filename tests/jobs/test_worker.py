"""The job's end of the line to an engine's process."""

import signal
import threading
import time

from infer.jobs.workers.process import ProcessWorker


def test_a_wait_for_a_silent_engine_ends_even_if_a_signal_is_handled_at_its_deadline(tmp_path):
    worker = ProcessWorker(tmp_path / "engine.log")
    usual = signal.signal(signal.SIGUSR1, lambda *_: time.sleep(0.3))
    interruption = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    rescue = threading.Timer(20, worker.close)  # which would end an endless wait with a message
    try:
        interruption.start()
        rescue.start()
        assert worker.receive(0.2) == []
    finally:
        interruption.join()
        rescue.cancel()
        signal.signal(signal.SIGUSR1, usual)
        worker.close()
