"""The journal, the lease and the saving of half-written answers."""

import errno
import fcntl
import json
import threading
import time
from dataclasses import asdict, replace

import pytest

from infer.jobs.checkpoint import lease
from infer.jobs.checkpoint.folder import JobFolder, write_json
from infer.jobs.checkpoint.journal import Segment
from infer.jobs.checkpoint.journal_index import JournalIndex
from infer.jobs.core.errors import Busy
from infer.jobs.core.options import Invocation, JobSpec, RunOptions
from infer.jobs.core.signals import Interrupts
from infer.jobs.core.status import Status
from infer.jobs.inputs import extents
from infer.jobs.job import run_job
from infer.jobs.reading import read_status
from infer.jobs.runtime import recorder, window
from support.fake_runner import FakeRunner
from support.fakes import FAKE_MACHINERY, Listener


@pytest.fixture
def folder(tmp_path):
    folder = JobFolder(tmp_path / "in.results.jsonl")
    folder.path.mkdir()
    return folder


def record(index, attempt, text, reason="stop"):
    return ["record", index, attempt, 5, None, [[reason, None, 2]]], json.dumps(text).encode()


def write_segment(folder, *entries):
    segment = Segment(folder)
    segment.append(list(entries))
    segment.close()
    return segment.path


def run(job, listener=None, limit=None, **options):
    invocation = Invocation(job.output, JobSpec([job.input], str(job.model), options), RunOptions(limit=limit))
    return run_job(invocation, listener or Listener(), Interrupts(), FAKE_MACHINERY).status


def test_the_first_record_of_the_latest_attempt_counts(folder):
    write_segment(folder, record(1, 0, "old", "length"), record(0, 0, "first"))
    write_segment(folder, record(0, 0, "duplicate"), record(1, 1, "retried"), record(1, 0, "stale"))
    index = JournalIndex.replay(folder.segments())
    assert list(index.records()) == [(0, b'"first"'), (1, b'"retried"')]
    assert (index.totals.rows, index.status(2).finish_reasons, index.totals.prompt_tokens) == (2, {"stop": 2}, 10)


def test_damage_to_any_byte_loses_only_the_entries_that_it_touches(folder):
    path = write_segment(folder, *(record(index, 0, f"text {index}") for index in range(3)))
    whole, records = path.read_bytes(), set(JournalIndex.replay([path]).records())
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        left = set(JournalIndex.replay([path]).records())
        assert left < records
        assert len(left) == 2 or whole[at : at + 1] == b"\n"
        path.write_bytes(whole[:at])
        assert JournalIndex.replay([path]).totals.rows == whole[:at].count(b"\n")


def test_half_written_answers_join_up_and_never_across_a_gap(folder):
    write_segment(folder, (["tokens", 0, 0, 0, 0], b"[1,2,3]"), (["tokens", 1, 0, 0, 0], b"[1]"))
    write_segment(folder, (["tokens", 0, 0, 0, 2], b"[7,8]"), (["tokens", 0, 0, 0, 9], b"[9]"), record(1, 0, "done"))
    (answers,) = JournalIndex.replay(folder.segments()).half_written.values()
    assert list(answers[0].tokens) == [1, 2, 7, 8]


def test_half_written_answers_are_saved_without_a_signal(job, folder, monkeypatch):
    monkeypatch.setattr(recorder, "TOKENS_EVERY", 0.05)
    seen, forward = threading.Event(), FakeRunner.forward
    monkeypatch.setattr(FakeRunner, "forward", lambda self, step: (seen.wait(0.01), forward(self, step)))
    listener = Listener()
    listener.progress = lambda status: JournalIndex.replay(folder.segments()).half_written and seen.set()
    job.write([{"prompt": "long"}])
    run(job, listener, max_tokens=500)
    assert seen.is_set()


def test_rows_stream_through_a_small_window_and_many_extents(job, monkeypatch):
    monkeypatch.setattr(extents, "EXTENT_ROWS", 7)
    monkeypatch.setattr(window, "MOST_SEQUENCES", 5)
    sizes, opened = [], window.Window.open
    monkeypatch.setattr(window.Window, "open", lambda self, row: (sizes.append(len(self.rows)), opened(self, row))[1])
    job.write({"id": i, "prompt": f"Row {i}"} for i in range(60))
    assert run(job, limit=24, max_tokens=2).total == 24
    assert run(job, max_tokens=2).total == 60
    assert [record["id"] for record in job.records()] == list(range(60))
    assert (len(sizes), max(sizes)) == (60, 4)


def test_input_that_changes_under_a_running_job_is_never_run(job):
    job.write([{"prompt": "counted"}])
    listener = Listener()
    listener.notice = lambda message: job.write([{"prompt": "changed"}])
    status = run(job, listener)
    assert (status.state, status.finished) == ("failed", 0)
    assert "the input has changed" in status.message


def beat_from_another_node(folder, age=0.0):
    status = asdict(Status("out", "model", total=9, running=9))
    heartbeat = lease.Heartbeat("theirs", "node7", "another machine", 1, "0", time.time() - age, status)
    write_json(folder.heartbeat, asdict(heartbeat))


def test_status_tells_a_live_job_on_another_node_from_a_dead_one(job, folder):
    job.write([{"prompt": "a"}])
    run(job, max_tokens=1)
    folder.summary.unlink()
    states = []
    for age in (1, lease.LAPSES_AFTER / 2, lease.LAPSES_AFTER + 1):
        beat_from_another_node(folder, age)
        states.append(read_status(job.output))
    assert [(status.state, status.running) for status in states] == [("running", 9), ("stalled", 9), ("stopped", 0)]
    assert "node7" in states[2].message


def test_a_holder_on_another_node_is_respected_while_its_heart_beats(folder):
    beat_from_another_node(folder)
    with pytest.raises(Busy, match="node7"):
        lease.Lease(folder, print, lambda: beat_from_another_node(folder))


def test_a_dead_holder_on_another_node_is_outwaited(folder):
    beat_from_another_node(folder, lease.LAPSES_AFTER - 0.3)
    lease.Lease(folder, print, lambda: None).release()
    assert not folder.heartbeat.exists()


def test_without_file_locks_the_heartbeat_decides(folder, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    first = lease.Lease(folder, print, lambda: None)
    with pytest.raises(Busy):
        lease.Lease(folder, print, lambda: None)
    write_json(folder.heartbeat, asdict(replace(lease.Heartbeat.read(folder), process_start="an earlier one")))
    second = lease.Lease(folder, print, lambda: None)
    with pytest.raises(Busy):
        first.renew(Status("out", "model"))
    first.release()
    assert folder.heartbeat.exists()
    second.release()
