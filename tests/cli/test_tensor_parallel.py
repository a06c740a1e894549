"""`--tensor-parallel-size` through the command line, and what becomes of a job when a rank fails."""

import os
import signal

import pytest

from support.command import PATIENCE, children_of, is_alive, wait_for
from support.oracle import assert_greedy

PROMPTS = [[5 + row, 6, 7, 8] for row in range(6)]
OPTIONS = "--max-tokens", 40, "--ignore-eos", "--token-ids", "--max-num-seqs", 2
SPLIT = "--tensor-parallel-size", 2


@pytest.fixture
def rows(job):
    job.write([{"prompt_token_ids": prompt} for prompt in PROMPTS])


def start_slowly(job, *options):
    """The job's process, rank 0's and rank 1's, once some rows have finished."""
    process = job.start(*OPTIONS, *SPLIT, *options, faults={"delay": 0.05})
    wait_for(lambda: job.records() or process.poll() is not None)
    (first,) = children_of(process.pid)
    (second,) = children_of(first)
    return process, first, second


def assert_matches_transformers(job):
    for prompt, record in zip(PROMPTS, job.records(), strict=True):
        assert len(record["token_ids"]) == 40
        assert_greedy(job.model, prompt, record["token_ids"])


@pytest.mark.slow
def test_a_killed_rank_takes_its_group_along_and_a_new_one_finishes_the_job(job, rows):
    process, first, second = start_slowly(job)
    os.kill(second, signal.SIGKILL)
    assert process.wait(PATIENCE) == 0, job.log()
    assert "rank 1 died: Killed" in job.log()
    assert not is_alive(first)
    assert_matches_transformers(job)


@pytest.mark.slow
def test_a_wedged_rank_stalls_the_job_which_resumes_unsplit(job, rows):
    process, *ranks = start_slowly(job, "--stall-timeout", 20)
    os.kill(ranks[1], signal.SIGSTOP)
    assert process.wait(PATIENCE) == 75, job.log()
    wait_for(lambda: not any(map(is_alive, ranks)))
    assert 0 < len(job.records()) < len(PROMPTS)
    job.infer("resume", job.output)
    assert_matches_transformers(job)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kill", "number", "code"), [(os.kill, signal.SIGKILL, -9), (os.killpg, signal.SIGTERM, 75)], ids=["KILL", "TERM"]
)
def test_no_rank_outlives_the_job(job, rows, kill, number, code):
    process, *ranks = start_slowly(job)
    kill(process.pid, number)
    assert process.wait(PATIENCE) == code, job.log()
    wait_for(lambda: not any(map(is_alive, ranks)))
    assert "died" not in job.log()


@pytest.mark.slow
def test_each_worker_is_a_group_of_ranks(job, rows):
    command = "run-batch", "-i", job.input, "-o", job.output, "--model", job.model, *OPTIONS
    said = job.infer(*command, "-tp", 2, "--workers", 2).stderr
    assert "2 ranks" in said
    assert "2 workers" in said
    assert_matches_transformers(job)


@pytest.mark.slow
def test_a_refusal_while_loading_is_passed_on(job, rows):
    assert "--swap-space is 1e+06 GiB, but only" in job.run(*SPLIT, "--swap-space", 10**6, expect=2).stderr
