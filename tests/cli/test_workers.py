"""Data parallelism: several engines' processes in one job, whose number may change at each resume."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from infer.jobs import api
from infer.jobs.runtime.window import Window
from support.command import Workplace, children_of, is_alive, wait_for
from support.scale import OPTIONS, ROWS, busy_workers

SLOWLY = {"delay": 0.03}


@pytest.fixture(scope="module")
def alone(tmp_path_factory, tiny):
    job = Workplace(tmp_path_factory.mktemp("alone"), tiny)
    job.write(ROWS)
    job.run_inline(*OPTIONS)
    return job.records()


@pytest.fixture
def job(job):
    job.write(ROWS)
    return job


def has_several_cores():
    """Hardware threads of one core do not count."""
    lists = (Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in os.sched_getaffinity(0))
    return len({path.read_text() if path.exists() else path for path in lists}) > 1


@pytest.mark.slow
def test_two_workers_give_the_same_records_when_one_is_killed(job, alone):
    process = job.start(*OPTIONS, "--workers", 2, faults={"delay": 0.02})
    workers = busy_workers(job)
    assert sorted(worker.pid for worker in workers) == sorted(children_of(process.pid))
    if has_several_cores():
        assert os.sched_getaffinity(workers[0].pid).isdisjoint(os.sched_getaffinity(workers[1].pid))
    assert b"INFER_MEMORY_BYTES=" in Path(f"/proc/{workers[0].pid}/environ").read_bytes()
    os.kill(workers[1].pid, signal.SIGKILL)
    assert process.wait() == 0
    assert f"worker 1 on {workers[1].place} crashed" in job.log()
    assert job.records() == alone


@pytest.mark.slow
def test_a_job_changes_its_number_of_workers_at_each_resume_and_no_child_outlives_it(job, alone):
    process = job.start(*OPTIONS, "--workers", 2, faults=SLOWLY)
    engines = [worker.pid for worker in busy_workers(job)]
    process.terminate()
    assert process.wait() == 75
    assert not any(map(is_alive, engines))

    process = job.spawn(["resume", job.output, "--workers", 3, "--quiet"], faults={"delay": 0.1})
    engines = [worker.pid for worker in busy_workers(job, 3)]
    assert "3 workers" in job.infer("status", job.output).stdout
    process.kill()
    wait_for(lambda: not any(map(is_alive, engines)))

    job.infer("resume", job.output)
    assert job.records() == alone


@pytest.mark.slow
def test_three_shards_give_the_same_records_whatever_workers_each_has(job, alone):
    process = job.start(*OPTIONS, "--workers", 2, faults=SLOWLY)
    busy_workers(job)
    process.terminate()
    assert process.wait() == 75

    job.run(*OPTIONS, "--shard", "0/3")
    process = job.start(*OPTIONS, "--shard", "1/3", "--workers", 2, faults={"delay": 0.1})
    wait_for(lambda: "2 workers: 2 working" in job.log())
    os.kill(children_of(process.pid)[0], signal.SIGKILL)
    assert process.wait() == 0
    assert "crashed" in job.log()
    job.run(*OPTIONS, "--shard", "2/3", "--workers", 3)
    assert job.records() == alone


@pytest.mark.slow
def test_each_worker_may_be_a_group_of_ranks(job):
    job.write(ROWS[:4])
    job.run(*OPTIONS, "--tensor-parallel-size", 2, "-o", "one.jsonl")
    job.run(*OPTIONS, "--tensor-parallel-size", 2, "--workers", 2)
    assert job.records() == job.records("one.jsonl")


@pytest.mark.slow
def test_a_worker_that_hangs_is_replaced_while_the_job_goes_on(job, alone):
    process = job.start(*OPTIONS, "--workers", 2, "--stall-timeout", 5, faults=SLOWLY)
    stuck = busy_workers(job)[0]
    os.kill(stuck.pid, signal.SIGSTOP)
    job.wait_for_status(lambda status: status.workers[0].state == "stalled")
    assert process.wait() == 0
    assert f"worker 0 on {stuck.place} stalled" in job.log()
    assert not is_alive(stuck.pid)
    assert job.records() == alone


@pytest.mark.slow
def test_labels_schemas_and_scores_are_the_same_on_two_workers_from_python(tiny):
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": ["left", "right"]}}}
    asks = [{"labels": ["yes", "no way"]}, {"prompt_logprobs": 1}, {"response_format": schema}, {}]
    options = {"model": tiny, "seed": 3, "temperature": 1, "max_tokens": 30, "device": "cpu", "max_num_seqs": 2}
    rows = [{"prompt": f"Row {i}", "n": 1 + 8 * (i == 5)} | asks[i // 4] for i in range(16)]
    one, two = (sorted(map(json.dumps, api.generate(rows, workers=count, **options))) for count in (1, 2))
    assert one == two
    assert all(json.loads(record)["error"] is None for record in two)


def test_a_jobs_window_grows_with_its_workers(job, monkeypatch):
    monkeypatch.setattr("infer.jobs.runtime.window.MOST_SEQUENCES", 5)
    sizes, open_row = [], Window.open

    def open_and_count(window, row):
        requests = open_row(window, row)
        sizes.append(len(window.rows))
        return requests

    monkeypatch.setattr(Window, "open", open_and_count)
    job.write({"prompt": f"Row {i}"} for i in range(200))
    assert job.fake_run(workers=3, temperature=1) == job.fake_run(output="alone.jsonl", temperature=1)
    assert 5 < max(sizes) <= 15


@pytest.mark.parametrize("cores", [2, 3])
def test_more_workers_than_cores_get_a_warning(job, monkeypatch, cores):
    monkeypatch.setattr("infer.engine.core.machine.usable_cores", lambda: cores)
    job.fake_run(workers=3, limit=1)
    assert ("--workers is 3" in job.said()) == (cores < 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--workers", "0"], "--workers must be a whole number from 1"),
        (["--ray", "ray://head:10001"], "--ray must be auto, or the HOST:PORT"),
        (["--ray", "head:99999"], "--ray must be auto, or the HOST:PORT"),
        (["--ray", "auto"], "pip install 'infer-batch[ray]'"),
    ],
)
def test_an_impossible_workers_or_ray_option_is_refused(job, monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert message in job.run_inline(*arguments, expect=2).stderr
    assert not job.checkpoint.exists()
