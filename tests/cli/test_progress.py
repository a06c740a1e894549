"""What a running job shows: its records so far, its progress, and what limits it."""

import json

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
    assert {"loading the model", "generating"} & {event.get("phase") for event in events}


def test_progress_follows_tokens_and_the_status_names_what_limits_the_job(job):
    job.write({"prompt": f"{i}", "id": f"row-{i}", "max_tokens": 1000 if i == 5 else 200} for i in range(64))
    with job.running_inline({"delay": 0.015}, ignore_eos=True):
        status = job.wait_for_status(lambda status: status.progress > 0.1 and status.eta_seconds)
        assert (status.finished, status.running, status.limited_by) == (0, 64, "compute")
        status = job.wait_for_status(lambda status: status.finished == 63)
        shown = job.infer_inline("status", job.output).stdout
    (row,) = status.longest_running
    assert (status.limited_by, row.id, row.cap) == ("tail", "row-5", 1000)
    assert row.tokens >= 190
    assert "tail" in shown
    assert "row-5" in shown


def test_a_tight_cache_is_named_as_the_limit(job):
    job.write({"prompt": f"{i}" * 20} for i in range(40))
    with job.running_inline({"delay": 0.01}, ignore_eos=True, max_tokens=150, kv_cache_tokens=500):
        status = job.wait_for_status(lambda status: status.swapped)
    assert status.limited_by == "kv_cache"
    assert status.queued + status.running + status.swapped + status.finished == status.total == 40
    assert status.swap_used_tokens > 0
