"""A server that keeps the main thread or the feeder waiting, rather than one of the monitor's phases."""

import json
import signal
import threading
import time

import pytest

from infer.engine.core import backoff
from support.fakes import FAKE_MACHINERY
from support.web import at_first, serving

BUSY = 503, {"Retry-After": "100"}


@pytest.fixture
def server():
    with serving({"in.jsonl": b'{"prompt": "a"}\n' * 3}) as server:
        server.input = f"{server.url}/in.jsonl"
        yield server


def run(job, *arguments, **options):
    command = "run", *arguments, "--model", job.model, "-o", job.output.name, "--max-tokens", 2
    return job.infer_inline(*command, machinery=FAKE_MACHINERY, **options).stderr


def count_and_stop(job, server, monkeypatch):
    """Leaves a job whose rows are counted, so that the next run reads them only in the feeder."""
    faults = at_first(None, None, *[500] * 9)
    server.fault = lambda method, path: method == "GET" and faults()
    with monkeypatch.context() as patch:
        patch.setattr(backoff, "PATIENCE", -1)
        run(job, server.input, expect=75)
    assert (job.status()["total"], job.records()) == (3, [])
    server.fault = at_first()


def test_the_time_limit_ends_a_wait(job, server):
    server.fault = lambda method, path: BUSY
    assert "the time limit was reached" in run(job, server.input, "--time-limit", "1s", expect=75)


@pytest.mark.parametrize("healthy", range(4))
def test_a_signal_ends_any_wait_of_a_resumed_job(job, server, monkeypatch, healthy):
    def fault(method, path):
        if len(server.requests) > healthy:
            signal.raise_signal(signal.SIGTERM)
            return BUSY
        return None

    count_and_stop(job, server, monkeypatch)
    server.requests, server.fault = [], fault
    said = job.infer_inline("resume", job.output.name, machinery=FAKE_MACHINERY, expect=75).stderr
    assert "received SIGTERM" in said
    for thread in [each for each in threading.enumerate() if each.name == "feeder"]:
        thread.join(60)
        assert not thread.is_alive()


@pytest.mark.parametrize("command", ["run", "check"])
def test_a_file_without_ranges_is_downloaded_once(job, server, command):
    server.ranges = False
    job.infer_inline(command, server.input, "--model", job.model, "-o", "out.jsonl", machinery=FAKE_MACHINERY)
    assert server.requests.count(("GET", "/in.jsonl")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["slow download", "busy"])
def test_the_feeders_wait_is_shown_and_is_no_stall(job, server, monkeypatch, trouble):
    def dripping(body):
        for start in range(len(body)):
            time.sleep(3 / len(body))
            yield body[start : start + 1]

    count_and_stop(job, server, monkeypatch)
    if trouble == "busy":
        faults = at_first((503, {"Retry-After": 3}))
        server.fault = lambda method, path: method == "GET" and faults()
    else:
        server.ranges, server.pieces = False, dripping
    log = [*map(json.loads, run(job, server.input, "--stall-timeout", 2, "--log-format", "json").splitlines())]
    assert len(job.records()) == 3
    assert "stalled" not in [entry["event"] for entry in log]
    assert ("Trying again in 3 s" if trouble == "busy" else f"downloading {server.input}") in str(log)


def test_the_command_to_carry_on_holds_no_token(job, server, monkeypatch):
    monkeypatch.setattr(backoff, "PATIENCE", -1)
    job.write([{"prompt": "other"}])
    run(job, job.input.name)
    server.fault = lambda method, path: method == "GET" and 500
    said = run(job, server.input.replace("//", "//s3cr3t@"), "--overwrite", "--seed", 7, expect=75)
    assert f"infer run {server.input} " in said
    assert "s3cr3t" not in said
