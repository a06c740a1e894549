"""The engine's side of the conversation: take requests, step, report."""

import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from tokenizers import Tokenizer

from infer.engine.engine import Engine
from infer.engine.errors import Refusal
from infer.engine.report import brief_report, full_report
from infer.engine.text.detokenizer import Detokenizer
from infer.jobs.workers.messages import Loader, Loading, Setup, Started

REPORT_EVERY = 0.1  # seconds, or one step if that is longer


def serve(inbox: "SimpleQueue[Any]", send: Callable[[object], None]) -> None:
    loader: Loader = inbox.get()
    try:
        runner, loaded = loader(lambda done, total: send(Loading(done, total)))
    except Refusal as refusal:
        send(refusal)
        return
    send(loaded)
    setup: Setup = inbox.get()
    detokenizer = Detokenizer(Tokenizer.from_str(setup.tokenizer))
    engine = Engine(runner, loaded.capacity, detokenizer, setup.eos_tokens, loaded.overlap)
    running: set[int] = set()

    def announce() -> None:
        nonlocal running
        before, running = running, {sequence.index for sequence in engine.scheduler.running}
        if started := running - before:
            send(Started(started))

    reported_at = 0.0
    while True:
        while not engine.busy or not inbox.empty():
            for request in inbox.get():
                engine.add(request)
        completions = engine.step(announce)
        if not engine.busy or time.monotonic() - reported_at >= REPORT_EVERY:
            send(full_report(engine.scheduler, completions))
            reported_at = time.monotonic()
        elif completions:  # at once, since the next step may be the one that hangs
            send(brief_report(engine.scheduler, completions))
