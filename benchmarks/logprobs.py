"""Peak memory of a job that asks for 20 logprobs a token, with a runner that takes no time in place of a model.

    python benchmarks/logprobs.py [ROWSxTOKENS...] [--kinds KIND...]

All else is real, as in job_layer.py. An engine that outruns the job is the worst case for the job's memory.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import job_layer

from infer.engine.core.batch import Runner, RunnerOutput, SamplingMetadata, ScheduledBatch
from infer.engine.core.options import EngineLimits
from infer.engine.core.report import Loaded, Progress
from infer.engine.core.scores import Score
from infer.jobs.core.options import Invocation, JobSpec
from infer.jobs.core.signals import Interrupts
from infer.jobs.core.status import Status
from infer.jobs.job import run_job
from infer.jobs.runtime.launch import Machinery

TOP = 20
SAMPLES = 4
KINDS = {
    "none": "no logprobs",
    "plain": f"`--logprobs {TOP}`",
    "prompt": f"`--prompt-logprobs {TOP}`",
    "samples": f"`--logprobs {TOP} --n {SAMPLES}`, on a quarter of the rows",
    "openai": "OpenAI chat requests",
    "parquet": "a Parquet output",
    "resumed": "stopped halfway through the answers, and resumed",
}


class ScoringRunner:
    def __init__(self) -> None:
        rng = random.Random(0)
        tops = ([(rng.randrange(100, 49_000), -at - rng.random()) for at in range(TOP)] for _ in range(1000))
        self._scores = [Score.of(top[0][1], top, rank=1) for top in tops]
        self._choices = rng.choices
        self.heartbeat: Callable[[], None] = lambda: None

    def forward(self, batch: ScheduledBatch) -> None:
        self._batch = batch

    def sample(self, metadata: SamplingMetadata) -> Callable[[], RunnerOutput]:
        params, spans = self._batch.params, self._batch.prompt_spans
        asking = [row for row, each in enumerate(params) if each.logprobs is not None]
        output = RunnerOutput(
            self._choices(range(100, 49_000), k=len(params)),
            logprobs=dict(zip(asking, self._choices(self._scores, k=len(asking)), strict=True)),
            prompt_scores=[self._choices(self._scores, k=len(span.tokens)) for span in spans],
        )
        return lambda: output


class ScoringLoader:
    def __init__(self, *arguments: object, **others: object) -> None:
        self._limits = EngineLimits(2**17, 4_000_000, 0, 16, 512, 8192, 256)

    def __call__(self, progress: Progress) -> tuple[Runner, Loaded]:
        return ScoringRunner(), Loaded("nowhere", "no", "float32", self._limits, overlap=True)


class Stopper(job_layer.Stopwatch):
    def __init__(self, tokens: float) -> None:
        self._tokens = tokens

    def progress(self, status: Status) -> None:
        if status.completion_tokens > self._tokens:
            self._tokens = float("inf")
            os.kill(os.getpid(), signal.SIGTERM)


def row_of(kind: str, number: int, tokens: int) -> dict[str, Any]:
    prompt, settings = f"Row {number}", {"max_tokens": tokens, "ignore_eos": True, "temperature": 1}
    if kind == "prompt":
        return {"prompt": prompt + " word" * tokens, "max_tokens": 0, "prompt_logprobs": TOP}
    if kind == "openai":
        body = {"messages": [{"role": "user", "content": prompt}], "logprobs": True, "top_logprobs": TOP} | settings
        return {"custom_id": str(number), "method": "POST", "url": "/v1/chat/completions", "body": body}
    settings |= {} if kind == "none" else {"logprobs": TOP}
    return {"prompt": prompt, "n": SAMPLES if kind == "samples" else 1} | settings


def run_once(output: Path, stop_at: float) -> None:
    import logprobs  # the engine's process must be able to import the loader, which it cannot from __main__

    invocation = Invocation(output, JobSpec([output.with_name("in.jsonl")], job_layer.MODEL, {}))
    with Interrupts() as interrupts:
        status = run_job(invocation, Stopper(stop_at), interrupts, Machinery(loader=logprobs.ScoringLoader)).status
    print(json.dumps({"peak": job_layer.peak_memory(os.getpid()), "good": status.finished - status.errors}))


def measure(kind: str, rows: int, tokens: int) -> str:
    count = max(1, rows // SAMPLES) if kind == "samples" else rows
    with tempfile.TemporaryDirectory() as folder:
        output, began = Path(folder, "out.parquet" if kind == "parquet" else "out.jsonl"), time.monotonic()
        lines = (json.dumps(row_of(kind, number, tokens)) + "\n" for number in range(count))
        output.with_name("in.jsonl").write_text("".join(lines))
        stops = [min(rows, 512) * tokens / 2, "inf"] if kind == "resumed" else ["inf"]
        commands = ([sys.executable, __file__, "--once", str(output), str(stop_at)] for stop_at in stops)
        runs = [json.loads(subprocess.check_output(command)) for command in commands]
        seconds, size = time.monotonic() - began, output.stat().st_size / 10**6
    if runs[-1]["good"] != count:
        sys.exit("the job did not give a result for each row")
    peak = max(run["peak"] for run in runs)
    return f"| {rows:,} x {tokens:,} | {KINDS[kind]} | {peak} | {size:,.0f} | {seconds:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="*", default=["256x500"])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--once", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.once:
        run_once(Path(options.once[0]), float(options.once[1]))
        return
    print("| rows x tokens | job | job's peak, MB | output, MB | seconds |")
    print("|---|---|---|---|---|")
    for size in options.sizes:
        for kind in options.kinds:
            print(measure(kind, *map(int, size.split("x"))), flush=True)


if __name__ == "__main__":
    main()
