"""What a running job shows: its records so far, its progress, and what limits it."""

import json

from infer.jobs.core.status import GENERATING
from support.command import children_of, is_alive


def test_results_are_on_disk_as_they_finish_and_100_percent_means_done(job):
    job.write([{"prompt": "slow", "max_tokens": 300}, *({"prompt": f"p{i}", "max_tokens": 2} for i in range(2000))])
    process = job.start("--ignore-eos", "--log-format", "json", faults={"delay": 0.01})
    status = job.wait_for_status(lambda status: status.finished == 2000)
    (engine,) = children_of(process.pid)
    assert (status.state, len(job.records())) == ("running", 2000)
    assert 0 < status.progress < 1
    assert process.wait() == 0
    assert not is_alive(engine)
    assert [record["index"] for record in job.records()] == list(range(2001))
    events = [json.loads(line) for line in job.log().splitlines()]
    assert [event["event"] for event in events if event.get("progress") == 1] == ["summary"]
    assert {"loading the model", GENERATING} & {event.get("phase") for event in events}


def test_progress_follows_tokens_and_the_status_names_what_limits_the_job(job):
    job.write({"prompt": f"{i}", "id": f"row-{i}", "max_tokens": 1000 if i == 5 else 200} for i in range(64))
    job.start("--ignore-eos", faults={"delay": 0.02})
    status = job.wait_for_status(lambda status: status.progress > 0.1 and status.eta_seconds)
    assert (status.finished, status.running, status.limited_by) == (0, 64, "compute")
    status = job.wait_for_status(lambda status: status.finished == 63)
    (row,) = status.longest_running
    assert (status.limited_by, row.id, row.cap) == ("tail", "row-5", 1000)
    assert row.tokens >= 190
    shown = job.infer("status", job.output).stdout
    assert "tail" in shown
    assert "row-5" in shown


def test_a_tight_cache_is_named_as_the_limit(job):
    job.write({"prompt": f"{i}" * 20} for i in range(40))
    job.start("--ignore-eos", "--max-tokens", 150, "--kv-cache-tokens", 500, faults={"delay": 0.01})
    status = job.wait_for_status(lambda status: status.swapped)
    assert status.limited_by == "kv_cache"
    assert status.queued + status.running + status.swapped + status.finished == status.total == 40
    assert status.swap_used_tokens > 0
