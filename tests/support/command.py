"""Runs `infer` on files in a folder, in one of three ways.

- In a process of its own, as a user does: `infer`, `run`, `start` and `spawn`. The engine's process takes seconds to
  import torch, so these are for tests that are about processes: signals, kills, crashes, terminals and the like.
- In the test's process, with the real engine in a thread: `infer_inline`, `run_inline` and `running_inline`.
- In the test's process, with a fake engine and no command line: `fake_run`.
"""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from infer.cli.main import main
from infer.jobs import invocations
from infer.jobs.core.signals import Interrupts
from infer.jobs.job import run_job
from infer.jobs.reading import read_status
from support import inline
from support.fakes import FAKE_MACHINERY, Listener

COMMAND = [sys.executable, "-m", "infer.cli"]
PATIENCE = 180  # seconds. Nothing is timed: this only keeps a hang from hanging the tests


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def children_of(pid):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, parent = stat.read_text().rpartition(")")[2].split()[:2]
        except OSError:
            continue
        if int(parent) == pid and state != "Z":
            found.append(int(stat.parent.name))
    return found


def fault_environment(faults):
    """faults/sitecustomize.py lists what they may be."""
    paths = [str(Path(__file__).parent / "faults"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"ENGINE_FAULTS": json.dumps(faults), "PYTHONPATH": os.pathsep.join(paths)}


def strict_json(line):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(line, parse_constant=refuse)


def sampled_tokens(trace):
    """How many tokens the engines drew, by the file that the fault `trace` wrote."""
    return sum(map(int, trace.read_text().split()))


@contextlib.contextmanager
def _stopped_if_it_hangs():
    timer = threading.Timer(PATIENCE, signal.raise_signal, [signal.SIGTERM])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


class Workplace:
    """A folder with `in.jsonl`, and a job that writes `in.results.jsonl`."""

    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        self.input, self.output = folder / "in.jsonl", folder / "in.results.jsonl"
        self.checkpoint = folder / "in.results.jsonl.job"
        self.started = []
        self.prefix = []  # what each command is run under

    def write(self, rows, mode="w"):
        with self.input.open(mode) as file:
            file.writelines(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows)

    def infer(self, *arguments, expect=0, input=None, **options):
        pipes = dict.fromkeys(["stdout", "stderr", *([] if input is None else ["stdin"])], subprocess.PIPE)
        process = self.spawn(arguments, **pipes | options)
        stdout, stderr = process.communicate(input, timeout=PATIENCE)
        assert process.returncode == expect, stderr
        assert "Traceback" not in stderr
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def run(self, *arguments, **options):
        return self.infer("run", self.input.name, "--model", self.model, *arguments, **options)

    def infer_inline(self, *arguments, expect=0, input="", cwd=None, env=None, **engine):
        """`engine` is the `faults` or the `machinery` of `inline.engines`."""
        stdout, stderr = io.StringIO(), io.StringIO()
        with (
            contextlib.chdir(cwd or self.folder),
            inline.environment(env or {}),
            inline.standard_input(input),
            inline.engines(**engine),
            contextlib.redirect_stdout(stdout),
            contextlib.redirect_stderr(stderr),
            mock.patch("threading.excepthook", threading.__excepthook__),  # pytest's would hide a thread's traceback
            _stopped_if_it_hangs(),
        ):
            code = main([*map(str, arguments)])
        assert code == expect, stderr.getvalue()
        assert "Traceback" not in stderr.getvalue()
        return subprocess.CompletedProcess(arguments, code, stdout.getvalue(), stderr.getvalue())

    def run_inline(self, *arguments, **options):
        return self.infer_inline("run", self.input.name, "--model", self.model, *arguments, **options)

    def quick(self, *arguments, inputs=("in.jsonl",), **options):
        """`infer run` with the fake engine, whose answer is a hash of the prompt's tokens. Returns the log."""
        usual = ("--model", self.model, "-o", self.output.name, "--max-tokens", 4, "--ignore-eos", "--seed", 1)
        return self.infer_inline("run", *inputs, *usual, *arguments, **{"machinery": FAKE_MACHINERY} | options).stderr

    def put(self, name, content, mode="w"):
        """`content` is text, bytes, or the prompts of a JSON Lines file."""
        if not isinstance(content, str | bytes):
            content = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in content)
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open(mode + "b") as file:
            file.write(content.encode() if isinstance(content, str) else content)
        return path

    def clean_run(self, *arguments, **options):
        """The records that a new job gives on the input as it is now."""
        output, self.output = self.output, self.folder / f"clean-{time.monotonic_ns()}{self.output.suffix}"
        try:
            self.quick("--max-errors", "100%", *arguments, **options)
            return self.records()
        finally:
            self.output = output

    def answered(self):
        """The prompts of the records, with None for an error."""
        return [None if record["error"] else record["input"]["prompt"] for record in self.records()]

    @contextlib.contextmanager
    def running_inline(self, faults, **options):
        """A run in a thread, with the Python API's `options`, that stops when the block ends."""
        invocation = invocations.for_run([str(self.input)], str(self.model), None, options)
        with inline.engines(faults), Interrupts() as interrupts, ThreadPoolExecutor(1) as pool:
            run = pool.submit(run_job, invocation, Listener(), interrupts)
            try:
                yield
            finally:
                signal.raise_signal(signal.SIGTERM)
                run.result(PATIENCE)

    def fake_run(self, *inputs, output="out.jsonl", **options):
        """The job layer alone, in this process. The fake engine's answer is a hash of the prompt's tokens."""
        self.told = Listener()
        with contextlib.chdir(self.folder):
            options = {"max_tokens": 4, "ignore_eos": True, "seed": 1} | options
            invocation = invocations.for_run(inputs or [self.input.name], str(self.model), output, options)
            self.ended = run_job(invocation, self.told, Interrupts(), FAKE_MACHINERY).status
        return self.records(output) if output.endswith(".jsonl") else None

    def said(self):
        return "\n".join(self.told.messages)

    def start(self, *arguments, **options):
        """A run in the background, which logs to `log.txt`."""
        with (self.folder / "log.txt").open("w") as log:
            arguments = ("run", self.input.name, "--model", self.model, *arguments)
            return self.spawn(arguments, **{"stderr": log, "start_new_session": True} | options)

    def log(self):
        return (self.folder / "log.txt").read_text()

    def records(self, name=None):
        path = self.folder / name if name else self.output
        return [strict_json(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []

    def half_written(self):
        """How many tokens the journal has of each unfinished (index, sample), as docs/checkpoint.md describes it."""
        lengths, finished = {}, set()
        for segment in sorted(self.checkpoint.glob("journal/*.log")):
            for line in segment.read_bytes().split(b"\n")[:-1]:
                (kind, *header), payload = map(json.loads, line.split(b"\t")[1:])
                if kind == "record":
                    finished.add(header[0])
                elif kind in ("tokens", "scored"):
                    index, _, sample, start = header
                    lengths[index, sample] = start + len(payload if kind == "tokens" else payload[0])
        return {key: length for key, length in lengths.items() if key[0] not in finished}

    def status(self):
        return json.loads(self.infer_inline("status", self.output.name, "--json").stdout)

    def wait_for_status(self, condition):
        def look():
            status = (self.checkpoint / "manifest.json").exists() and read_status(self.output)
            return status and condition(status) and status

        return wait_for(look)

    def files(self):
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}

    def close(self):
        for process in self.started:
            process.kill()
            process.wait()

    def spawn(self, arguments, faults=None, env=None, cwd=None, **options):
        environment = os.environ | (env or {}) | (fault_environment(faults) if faults else {})
        command = [*self.prefix, *COMMAND, *map(str, arguments)]
        self.started.append(subprocess.Popen(command, cwd=cwd or self.folder, env=environment, text=True, **options))
        return self.started[-1]
