"""`--shard` as its users meet it: separate processes, on a real model, some of which are killed."""

import signal
import subprocess

import pytest

from infer.jobs.reading import read_status
from support.command import PATIENCE, sampled_tokens, wait_for

OPTIONS = ("--temperature", 1, "--seed", 5, "--ignore-eos", "--max-num-seqs", 2)
ROWS = [{"prompt": f"Row {i}", "max_tokens": 10 + 4 * i, "n": 1 + i % 2} for i in range(18)]
CPU = ("--device", "cpu")


def start(job, shard, *options, **spawning):
    arguments = ("run", job.input.name, "--model", job.model, *options, *(("--shard", shard) if shard else ()))
    return job.spawn(arguments, stderr=subprocess.PIPE, **spawning)


def ends_with(process, code):
    log = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == code, log
    return log


def stop_in_mid_run(job, shard, how, *options):
    """Once it has a record of its own, and before it has all."""
    begun = (job.checkpoint / "manifest.json").exists()
    before = read_status(job.output).finished if begun else 0
    process = start(job, shard, *options, faults={"delay": 0.05})
    job.wait_for_status(lambda status: status.finished > before and status.running)
    process.send_signal(how)
    return ends_with(process, -how if how == signal.SIGKILL else 75)


def unbroken(job, *options):
    job.run_inline(*options, "-o", "unbroken.jsonl")
    return job.records("unbroken.jsonl")


@pytest.mark.slow
def test_three_shards_give_an_unsharded_runs_records_though_one_is_killed(job):
    job.write(ROWS)
    stop_in_mid_run(job, "1/3", signal.SIGKILL, *OPTIONS)
    for process in [start(job, shard, *OPTIONS) for shard in ("0/3", "2/3")]:
        assert "Finished 6 rows with 0 errors in shard" in ends_with(process, 0)
    status, shown = job.status(), job.infer("status", job.output).stdout
    assert (status["state"], status["shards"], status["missing_shards"]) == ("stopped", 3, [1])
    assert (12 < status["finished"] < 18, status["total"], job.output.exists()) == (True, 18, False)
    assert all(words in shown for words in ("2 of 3 finished; missing: 1", "died", "--array=1)"))
    assert "the results are complete" in job.run(*OPTIONS, "--shard", "1/3").stderr
    assert job.records() == unbroken(job, *OPTIONS)


@pytest.mark.slow
def test_the_number_of_shards_may_change_at_every_resume(job):
    job.write(ROWS)
    stop_in_mid_run(job, None, signal.SIGTERM, *OPTIONS)
    assert "infer resume in.results.jsonl --shard 0/2" in stop_in_mid_run(job, "0/2", signal.SIGTERM, *OPTIONS)
    stop_in_mid_run(job, None, signal.SIGKILL, *OPTIONS)
    stop_in_mid_run(job, "1/2", signal.SIGUSR1, *OPTIONS)
    saved, trace = job.status()["completion_tokens"], job.folder / "trace"
    resumes = [("resume", job.output, "--shard", f"{number}/3") for number in range(3)]
    for process in [job.spawn(each, stderr=subprocess.PIPE, faults={"trace": str(trace)}) for each in resumes]:
        ends_with(process, 0)
    assert sampled_tokens(trace) == job.status()["completion_tokens"] - saved
    assert job.records() == unbroken(job, *OPTIONS)


@pytest.mark.slow
def test_identical_rows_over_two_shards_and_a_resume_give_independent_samples(job):
    job.write([{"prompt": "Hi"}] * 8)
    options = ("--temperature", 1, "--ignore-eos", "--max-tokens", 30, "--max-num-seqs", 1, "--token-ids")
    stop_in_mid_run(job, "0/2", signal.SIGTERM, *options)
    job.run(*options, "--shard", "1/2")
    job.infer("resume", job.output)
    assert len({tuple(record["token_ids"]) for record in job.records()}) == 8
    assert job.records() == unbroken(job, *options, "--seed", job.status()["seed"])


@pytest.mark.slow
def test_shards_of_several_workers_share_a_pipe_and_answer_for_their_own_errors(job):
    job.write([*ROWS[:5], "{torn"])
    command = ("run", "-", "--model", job.model, "-o", job.output, *OPTIONS, "--workers", 2, "--shard")
    shards = [job.spawn((*command, f"{n}/2"), stdin=subprocess.PIPE, stderr=subprocess.PIPE) for n in range(2)]
    for process in shards:
        process.stdin.write(job.input.read_text())
        process.stdin.close()
    assert sorted(process.wait(PATIENCE) for process in shards) == [0, 3]
    assert len(list(job.checkpoint.glob("piped-*"))) == 1
    job.run_inline(*OPTIONS, "-o", "unbroken.jsonl", expect=3)
    assert job.records()[:5] == job.records("unbroken.jsonl")[:5]


@pytest.mark.slow
def test_cron_cannot_start_a_shard_twice_nor_the_whole_job_beside_it(job):
    job.write(ROWS)
    running = start(job, "0/2", *OPTIONS, faults={"delay": 0.5})
    job.wait_for_status(lambda status: status.running)
    assert "Shards: 0 of 2 finished, 1 running; missing: 1" in job.infer("status", job.output).stdout
    for arguments in (("--shard", "0/2"), (), ("--shard", "1/3")):
        assert "shard 0/2 of in.results.jsonl is being run" in job.run(*OPTIONS, *arguments, expect=75).stderr
    running.kill()
    wait_for(lambda: read_status(job.output).missing_shards == [0, 1])
