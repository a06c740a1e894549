"""What it costs to share a job among many shards, with a runner that takes no time in place of a model.

    python benchmarks/shards.py [--rows-in-a-file 1000000] [--files 1000] [--shards 1000]

The large job's files are hard links to one. Counting them would take hours, so that one is counted, and its extents
are repeated in the manifest. All else is real, and each run is a process of its own.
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
from dataclasses import replace
from pathlib import Path
from typing import Any

import job_layer
import workloads

from infer.jobs import invocations
from infer.jobs.checkpoint.config import JobConfig
from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.checkpoint.manifest import InputIndex, Manifest
from infer.jobs.core.atomic_files import stamp_of
from infer.jobs.core.options import JobSpec
from infer.jobs.core.signals import Interrupts
from infer.jobs.core.status import GENERATING, Status
from infer.jobs.inputs.job_input import Inputs
from infer.jobs.inputs.listing import list_inputs
from infer.jobs.job import run_job
from infer.jobs.reading import read_status
from infer.jobs.runtime.launch import Machinery

OPTIONS = {"max_tokens": job_layer.ANSWER_TOKENS}
MERGED_ROWS = 100_000


class Phases(job_layer.Stopwatch):
    """Notes when each phase last began, and may stop the run at its first record."""

    def __init__(self, stop: bool) -> None:
        self.began: dict[str | None, float] = {}
        self._stop = stop
        self._phase: str | None = None

    def progress(self, status: Status) -> None:
        if status.phase != self._phase:
            self._phase, self.began[status.phase] = status.phase, time.time()
        if self._stop and status.phase == GENERATING and status.finished:
            os.kill(os.getpid(), signal.SIGTERM)


def run_once(inputs: str, output: str, shard: str, limit: int | None, stop: bool) -> None:
    invocation = invocations.for_run([inputs], job_layer.MODEL, output, OPTIONS | {"shard": shard, "limit": limit})
    phases, began = Phases(stop), time.time()
    with Interrupts() as interrupts:
        status = run_job(invocation, phases, interrupts, Machinery(loader=job_layer.InstantLoader)).status
    if not status.finished or status.errors:
        sys.exit(f"the shard did not run well: {status.message}")
    figures = {"began": began, "ended": time.time(), "peak": job_layer.peak_memory(os.getpid())}
    print(json.dumps(figures | phases.began))


def run(inputs: Path, output: Path, shard: str, limit: int | None = None, *, stop: bool) -> Any:
    arguments = json.dumps([str(inputs), str(output), shard, limit, stop])
    return json.loads(subprocess.check_output([sys.executable, __file__, "--once", arguments]))


def count_by_repeating(first: Path, files: int, output: Path) -> float:
    """Returns the seconds that the one file took."""
    spec, folder = JobSpec([first.parent], job_layer.MODEL, OPTIONS), JobFolder(output)
    config, index, began = JobConfig.of(spec), InputIndex(), time.time()
    inputs = Inputs(config, index)
    inputs.name_files(list_inputs(spec, None))
    inputs.adopt(inputs.scan(None, Phases(stop=False)))
    seconds, rows, extents = time.time() - began, index.rows, list(index.extents)
    for number in range(1, files):
        os.link(first, path := first.with_stem(str(number)))
        index.sources.append(replace(index.sources[0], name=str(path), path=str(path)))
        index.extents += [e._replace(source=number, first_index=e.first_index + number * rows) for e in extents]
    for source in index.sources:  # each link has changed the ctime of all
        source.stamp = stamp_of(first)
    folder.path.mkdir()
    Manifest(config, index).save(folder)
    return seconds


def measure(folder: Path, rows: int, files: int, shards: int) -> dict[str, str]:
    first, large, small, rng = (
        folder / "in" / "0.jsonl",
        folder / "large.jsonl",
        folder / "small.jsonl",
        random.Random(0),
    )
    first.parent.mkdir()
    notes = [workloads.note(rng, 1) for _ in range(1000)]
    with first.open("w") as file:
        file.writelines(json.dumps({"id": i, "prompt": f"{i}. {notes[i % 1000]}"}) + "\n" for i in range(rows))
    counting = count_by_repeating(first, files, large)
    leader = run(first.parent, large, f"0/{shards}", stop=True)
    later = run(first.parent, large, f"{shards - 1}/{shards}", stop=True)
    began = time.time()
    status = read_status(large)
    looking = time.time() - began
    if (status.total, len(status.missing_shards)) != (rows * files, shards):
        sys.exit("the status does not add up")
    merged = min(rows, MERGED_ROWS)
    last = [run(first, small, f"{number}/2", merged, stop=False) for number in range(2)][-1]
    merging = last["ended"] - last["reading the shards' records"]
    with small.open("rb") as output:
        if [json.loads(line)["id"] for line in output] != list(range(merged)):
            sys.exit("the output does not have a result for each row, in order")
    return {
        "counting, by the first shard": f"{rows / counting:,.0f} rows/s",
        "partitioning, by the first shard": f"{leader['reading the checkpoint'] - leader['dealing the rows']:.1f} s",
        "a later shard's start, until it looks for the model": f"{later['finding the model'] - later['began']:.1f} s",
        "that shard's peak, until its first records": f"{later['peak']} MB",
        "`infer status`": f"{looking:.1f} s",
        f"merging {merged:,} rows into JSONL": f"{merged / merging:,.0f} rows/s",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows-in-a-file", type=int, default=1_000_000)
    parser.add_argument("--files", type=int, default=1000)
    parser.add_argument("--shards", type=int, default=1000)
    parser.add_argument("--once", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.once:
        run_once(*json.loads(options.once))
        return
    with tempfile.TemporaryDirectory() as folder:
        figures = measure(Path(folder).resolve(), options.rows_in_a_file, options.files, options.shards)
    print(f"| {options.rows_in_a_file * options.files:,} rows in {options.shards:,} shards | |\n|---|---|")
    print("\n".join(f"| {name} | {figure} |" for name, figure in figures.items()))


if __name__ == "__main__":
    main()
