"""The program that a job's children run: `python -m infer.jobs.workers.child SOCKET PARENT MODULE`.

The module's `serve` is given the job's messages and a way to answer. For an engine, it is serve.py.
"""

import faulthandler
import importlib
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from queue import SimpleQueue
from typing import Any

from infer.engine.core import machine
from infer.engine.core.machine import collecting_seldom
from infer.jobs.core.signals import STOP_SIGNALS

STACKS_SIGNAL = signal.SIGUSR2
BUFFER = 1 << 16  # bytes, for reading the socket, which carries one pickle after another


def main() -> None:
    connection, parent = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    machine.die_with(parent)
    # A terminal and SLURM signal the whole group. The parent decides what follows.
    for number in (*STOP_SIGNALS, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    faulthandler.enable()
    faulthandler.register(STACKS_SIGNAL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())

    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(connection, inbox), name="listener", daemon=True).start()
    sending = threading.Lock()

    def send(message: object) -> None:
        with sending:
            connection.sendall(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    serve = importlib.import_module(sys.argv[3]).serve
    with collecting_seldom():
        serve(inbox, send)


def _listen(connection: socket.socket, inbox: "SimpleQueue[Any]") -> None:
    try:
        stream = connection.makefile("rb", BUFFER)
        while True:
            inbox.put(pickle.load(stream))
    except (EOFError, OSError):
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    try:
        main()
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # an orderly exit could hang on a faulty device
    os._exit(0)
