"""Rows a second, peak memory and the time to resume, with a runner that takes no time in place of a model.

    python benchmarks/job_layer.py [ROWS...]

All else is real: the chat template and tokenizer, the engine's process, the scheduler, the journal and the output.
Each job is stopped at 90% and resumed, and each of the two runs is a process of its own.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import workloads

from infer.engine.core.batch import Runner, RunnerOutput, SamplingMetadata, ScheduledBatch
from infer.engine.core.options import EngineLimits, EngineOptions
from infer.engine.core.report import Loaded, Progress
from infer.jobs.core.options import Invocation, JobSpec
from infer.jobs.core.signals import Interrupts
from infer.jobs.core.status import Status
from infer.jobs.job import run_job
from infer.jobs.runtime.launch import Machinery

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWER_TOKENS = 4


class InstantRunner:
    def forward(self, step: ScheduledBatch) -> None:
        pass

    def sample(self, metadata: SamplingMetadata) -> Callable[[], RunnerOutput]:
        return lambda: RunnerOutput([1000] * len(metadata.outputs))


class InstantLoader:
    def __init__(self, folder: Path, dtype: str, context: int, options: EngineOptions, **others: object) -> None:
        self._limits = EngineLimits(context, 500_000, 0, 16, 512, 8192, 256)

    def __call__(self, progress: Progress) -> tuple[Runner, Loaded]:
        return InstantRunner(), Loaded("nowhere", "no", "float32", self._limits, overlap=True)


class Stopwatch:
    """An observer that notes when new work first shows, and may stop the run at a share of the rows."""

    def __init__(self, stop_at: float) -> None:
        self.first_work: float | None = None
        self._stop_at = stop_at

    def progress(self, status: Status) -> None:
        if status.limited_by and self.first_work is None:
            self.first_work = time.time()
        if status.finished > self._stop_at * status.total:
            os.kill(os.getpid(), signal.SIGTERM)

    def notice(self, message: str) -> None:
        pass

    warning = notice

    def row_error(self, index: int, code: str, message: str) -> None:
        print(message, file=sys.stderr)


def peak_memory(pid: int | str) -> int:
    """In MB."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 // 10**6 for line in lines if line.startswith("VmHWM")), 0)


def run_once(folder: Path, stop_at: float) -> None:
    import job_layer  # the engine's process must be able to import the loader, which it cannot from __main__

    engine_peak, stopwatch = 0, Stopwatch(stop_at)

    def watch_engine() -> None:
        nonlocal engine_peak
        while True:
            time.sleep(0.2)
            for children in Path("/proc/self/task").glob("*/children"):  # of whichever thread started it
                with contextlib.suppress(OSError):
                    engine_peak = max([engine_peak, *(peak_memory(int(pid)) for pid in children.read_text().split())])

    threading.Thread(target=watch_engine, daemon=True).start()
    invocation = Invocation(folder / "out.jsonl", JobSpec([folder / "in.jsonl"], MODEL, {"max_tokens": ANSWER_TOKENS}))
    with Interrupts() as interrupts:
        status = run_job(invocation, stopwatch, interrupts, Machinery(loader=job_layer.InstantLoader)).status
    figures = {"first_work": stopwatch.first_work, "job": peak_memory(os.getpid()), "engine": engine_peak}
    print(json.dumps(figures | {"seconds": status.run_seconds, "errors": status.errors}))


def measure(rows: int) -> str:
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "in.jsonl").open("w") as file:
            file.writelines(json.dumps({"id": i, "prompt": workloads.note(rng, 1)}) + "\n" for i in range(rows))
        runs, began = [], []
        for stop_at in (0.9, 2):
            began.append(time.time())
            runs.append(json.loads(subprocess.check_output([sys.executable, __file__, "--once", folder, str(stop_at)])))
        seconds = time.time() - began[0]
        with Path(folder, "out.jsonl").open("rb") as output:
            if runs[1]["errors"] or [json.loads(line)["id"] for line in output] != list(range(rows)):
                sys.exit("the output does not have a result for each row, in order")
    resumed = f"{runs[1]['first_work'] - began[1]:.1f}" if runs[1]["first_work"] else "too few rows left to tell"
    job, engine = (max(run[process] for run in runs) for process in ("job", "engine"))
    return f"| {rows:,} | {rows / runs[1]['seconds']:,.0f} | {rows / seconds:,.0f} | {job} | {engine} | {resumed} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--once", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.once:
        run_once(Path(options.once[0]), float(options.once[1]))
        return
    print("| rows | rows/s | end to end | job's peak, MB | engine's peak, MB | resume to first step, s |")
    print("|---|---|---|---|---|---|")
    for rows in options.rows:
        print(measure(rows), flush=True)


if __name__ == "__main__":
    main()
