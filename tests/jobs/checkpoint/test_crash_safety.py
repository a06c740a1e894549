"""A job is stopped at each of its writes, fsyncs and renames in turn, and must resume to the same records."""

import errno
import itertools
import json
import os
import shutil
import threading
from pathlib import Path

import pytest

from infer.jobs.checkpoint.config import JobConfig
from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.checkpoint.journal_index import JournalIndex
from infer.jobs.checkpoint.lease import Heartbeat
from infer.jobs.core.options import Invocation, JobSpec, Retry, RunOptions, Shard
from infer.jobs.core.signals import Interrupts
from infer.jobs.job import run_job
from infer.jobs.reading import read_status
from infer.jobs.requests.job_model import JobModel, JobTokenizer
from infer.jobs.runtime import recorder
from support.fakes import FAKE_MACHINERY, Listener

ROWS = [{"prompt": f"Row {i}", "n": 1 + i % 2, "max_tokens": 3 + 5 * i} for i in range(5)] + [None]
OPTIONS = {"seed": 1, "temperature": 1.0}


@pytest.fixture(autouse=True)
def _no_real_fsync(monkeypatch):
    """`Disk` keeps track of what would be durable, so the real disk need not be waited for."""
    monkeypatch.setattr(os, "fsync", os.fstat)


@pytest.fixture(autouse=True)
def _one_tokenizer(monkeypatch, tiny):
    """Loading it takes a third of each of these hundreds of runs, and writes nothing to the job."""
    tokenizer = JobTokenizer(JobModel(JobConfig.of(JobSpec([], str(tiny), OPTIONS)), ()))
    monkeypatch.setattr("infer.jobs.runtime.launch.JobTokenizer", lambda model: tokenizer)


class Died(BaseException):
    pass


class Disk:
    """Counts the operations under `folder`. At the chosen one it copies the folder as a crash would leave it."""

    def __init__(self, patch, folder, fault, at):
        self.folder, self.fault, self.at = folder, fault, at
        self.count, self.failed_in, self.wreck = 0, None, folder.with_name("wreck")
        self._synced = {path.stat().st_ino: path.stat().st_size for path in folder.rglob("*")}
        self._lock, self._write = threading.RLock(), os.write
        for name in ("write", "fsync", "replace", "rename", "unlink"):
            patch.setattr(os, name, self._watched(name, getattr(os, name)))

    def _watched(self, name, real):
        def operation(target, *arguments, **options):
            path = Path(os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else target)
            if not path.is_relative_to(self.folder) or (name == "unlink" and not path.exists()):
                return real(target, *arguments, **options)
            with self._lock:
                self.count += 1
                if self.count == self.at:
                    self._fail(name, target, *arguments)
                if self.failed_in and (self.fault != "full disk" or name in ("write", "fsync")):
                    raise OSError(errno.ENOSPC, "No space left on device") if self.fault == "full disk" else Died
                if name == "write":
                    self._synced.setdefault(os.fstat(target).st_ino, 0)
                    if not os.fstat(target).st_size:  # a new file may have an old one's inode
                        self._synced[os.fstat(target).st_ino] = 0
                if name == "fsync":
                    self._synced[os.fstat(target).st_ino] = os.fstat(target).st_size
                return real(target, *arguments, **options)

        return operation

    def _fail(self, name, target, *arguments):
        self.failed_in = name
        if name == "write" and self.fault != "kill":
            self._write(target, arguments[0][: len(arguments[0]) * 2 // 3])
        shutil.copytree(self.folder, self.wreck)
        for path in self.folder.rglob("*") if self.fault == "power cut" else ():
            stat, copy = path.stat(), self.wreck / path.relative_to(self.folder)
            if path.is_file() and (synced := self._synced.get(stat.st_ino, 0)) < stat.st_size:
                copy.write_bytes(path.read_bytes()[:synced].ljust(stat.st_size, b"\0"))


def run(folder, model, action):
    output, spec = folder / "out.jsonl", JobSpec([folder / "in.jsonl"], str(model), OPTIONS)
    invocation = {
        "first rows": Invocation(output, spec, RunOptions(limit=3)),
        "run": Invocation(output, spec),
        "other job": Invocation(output, JobSpec(spec.inputs, spec.model, OPTIONS | {"seed": 2})),
        "overwrite": Invocation(output, spec, RunOptions(overwrite=True)),
        "0/2": Invocation(output, spec, RunOptions(shard=Shard(0, 2))),
        "1/2": Invocation(output, spec, RunOptions(shard=Shard(1, 2))),
        "retry": Invocation(output, None, retry=Retry(["length"], {"max_tokens": 30})),
    }[action]
    return run_job(invocation, Listener(), Interrupts(), FAKE_MACHINERY).status


def recorded(folder):
    journal = JournalIndex.replay(JobFolder(folder / "out.jsonl").segments())
    records = {record for _, record in journal.records()}
    journal.close()
    return records


def wrecks(monkeypatch, start, folder, fault, action):
    """From `start`, strikes each disk operation of `action` in turn, and leaves in `folder` what would be kept."""
    for at in itertools.count(1):
        shutil.rmtree(folder)
        shutil.copytree(start, folder)
        with monkeypatch.context() as patch:
            disk = Disk(patch, folder, fault, at)
            try:
                status = action()
                assert status.state == "finished" or "No space left" in status.message
            except Died:
                pass
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
        if not disk.failed_in:
            return
        shutil.rmtree(disk.wreck if fault == "full disk" else folder)
        if fault != "full disk":
            disk.wreck.rename(folder)
        yield at, disk


@pytest.mark.parametrize("fault", ["kill", "torn write", "power cut", "full disk"])
@pytest.mark.parametrize(
    ("before", "action"), [(None, "run"), ("first rows", "run"), ("run", "retry"), ("other job", "overwrite")]
)
def test_a_resume_gives_the_records_of_an_unbroken_run(tmp_path, tiny, monkeypatch, fault, before, action):
    monkeypatch.setattr(recorder, "TOKENS_EVERY", 0)
    monkeypatch.setattr("infer.jobs.workers.serve.REPORT_EVERY", 0)
    monkeypatch.setattr("infer.jobs.runtime.window.MOST_SEQUENCES", 4)
    monkeypatch.setattr(Heartbeat, "alive", False)  # the process that left it is this one
    monkeypatch.setattr("infer.jobs.checkpoint.lease.Lease.renew", lambda self, status: None)
    start, folder = tmp_path / "start", tmp_path / "job"
    folder.mkdir()
    (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    if before:
        run(folder, tiny, before)
    shutil.copytree(folder, start)
    assert run(folder, tiny, action).state == "finished"
    unbroken, failed_in = (folder / "out.jsonl").read_bytes(), set()

    for at, disk in wrecks(monkeypatch, start, folder, fault, lambda: run(folder, tiny, action)):
        failed_in.add(disk.failed_in)
        output = folder / "out.jsonl"
        if output.exists():
            content = output.read_bytes().rstrip(b"\0")
            assert fault != "full disk" or content.endswith(b"\n") or not content
            assert action == "retry" or set(content.split(b"\n")[:-1]) <= recorded(folder)
        if action == "retry":
            assert len(recorded(folder)) == len(ROWS)
        assert run(folder, tiny, action).state == "finished"
        assert output.read_bytes() == unbroken, f"after a {fault} at operation {at}, a {disk.failed_in}"
        assert read_status(output).finished == len(ROWS)
    assert failed_in >= {"write", "fsync", "replace"}
    assert at > 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "before", "struck"), [("power cut", [], "0/2"), ("kill", ["0/2"], "1/2"), ("full disk", ["0/2"], "1/2")]
)
def test_so_do_shards_that_are_struck_as_they_partition_run_or_merge(
    tmp_path, tiny, monkeypatch, fault, before, struck
):
    monkeypatch.setattr(Heartbeat, "alive", False)
    monkeypatch.setattr("infer.jobs.checkpoint.lease.Lease.renew", lambda self, status: None)
    start, whole, folder = tmp_path / "start", tmp_path / "whole", tmp_path / "job"
    folder.mkdir()
    (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    shutil.copytree(folder, whole)
    run(whole, tiny, "run")
    unbroken, output, failed_in = (whole / "out.jsonl").read_bytes(), folder / "out.jsonl", set()
    for action in before:
        run(folder, tiny, action)
    shutil.copytree(folder, start)
    earlier = output.read_bytes() if output.exists() else None

    for at, disk in wrecks(monkeypatch, start, folder, fault, lambda: run(folder, tiny, struck)):
        failed_in.add(disk.failed_in)
        assert (output.read_bytes() if output.exists() else None) in (earlier, unbroken)
        for shard in ("1/2", "0/2"):
            assert run(folder, tiny, shard).state == "finished"
        assert output.read_bytes() == unbroken, f"after a {fault} at operation {at}, a {disk.failed_in}"
        assert (read_status(output).state, read_status(output).finished) == ("finished", len(ROWS))
    assert failed_in >= {"write", "fsync", "replace", *([] if before else ["rename"])}
