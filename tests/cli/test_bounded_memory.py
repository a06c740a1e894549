"""Logprobs are never all in memory, and the records are what they would be if they were."""

import json
import os
import signal
import threading
import tracemalloc

import orjson
import pyarrow.parquet as pq
import pytest

from infer.jobs.checkpoint import partial_output, score_log
from infer.jobs.core import lazy_lists
from infer.jobs.runtime import recorder
from infer.jobs.workers import inbox, serve
from support.command import PATIENCE
from support.fake_runner import FakeRunner, fake_score
from support.fakes import FAKE_MACHINERY
from support.openai import chat, completions, responses

OPTIONS = ("--ignore-eos", "--no-stop-loops", "--seed", 1, "--temperature", 1, "--max-num-seqs", 16)


def run(job, *arguments, **options):
    return job.run_inline(*OPTIONS, *arguments, machinery=FAKE_MACHINERY, **options)


def assert_scores_are_the_runners(entries, top):
    expected = [fake_score(entry["id"], top) for entry in entries]
    found = [(entry["logprob"], tuple((each["id"], each["logprob"]) for each in entry["top"])) for entry in entries]
    assert found == [(score.logprob, score.top) for score in expected]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "x", "max_tokens": 100, "logprobs": 20},
        pytest.param({"prompt": "x", "max_tokens": 100, "logprobs": 20, "temperature": 0}, marks=pytest.mark.slow),
        pytest.param({"prompt": "x" * 100, "max_tokens": 0, "prompt_logprobs": 20}, marks=pytest.mark.slow),
    ],
    ids=["answers", "duplicates", "prompts"],
)
def test_a_job_holds_far_less_than_the_logprobs_that_it_writes(job, monkeypatch, row):
    for module, name in ((recorder, "MOST_UNSAVED_BYTES"), (inbox, "MOST_BYTES"), (inbox, "_REPORT_BYTES")):
        monkeypatch.setattr(module, name, 2**15)
    job.write([row])
    run(job, "-o", "imports.jsonl")
    job.write([row] * 32)
    tracemalloc.start()
    try:
        run(job)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(job.records()) == 32
    assert peak < 2 * job.output.stat().st_size  # as Python's objects they take 7 times their JSON


@pytest.mark.parametrize("room_on_disk", [True, False])
def test_scores_that_are_paged_saved_and_read_back_stay_with_their_tokens(job, monkeypatch, room_on_disk):
    monkeypatch.setattr(serve, "REPORT_EVERY", 0)
    monkeypatch.setattr(recorder, "TOKENS_EVERY", 0.01)
    monkeypatch.setattr(partial_output, "_PARSED_AT_ONCE", 500)
    if not room_on_disk:
        monkeypatch.setattr(score_log._PageFile, "write", lambda self, data: None)
    tops = [20, 0, 3]
    job.write({"prompt": f"p{top}", "logprobs": top, "n": 2, "max_tokens": 150} for top in tops)
    run(job, "-o", "whole.jsonl")
    forward, taken = FakeRunner.forward, recorder.Recorder.take
    stopped = threading.Event()

    def held_halfway(runner, batch):
        if len(runner.steps) == 80:
            stopped.wait(PATIENCE)
        forward(runner, batch)

    def stopping_there(self, finished, **options):
        taken(self, finished, **options)
        if any(len(output) > 70 for entry in self._window.rows.values() for output in entry.outputs.values()):
            os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(FakeRunner, "forward", held_halfway)
        patch.setattr(recorder.Recorder, "take", stopping_there)
        run(job, expect=75)
        stopped.set()
    assert max(job.half_written().values()) > 70
    run(job)
    assert job.output.read_bytes() == (job.folder / "whole.jsonl").read_bytes()
    for record, top in zip(job.records(), tops, strict=True):
        for sample in record["samples"]:
            assert len(sample["logprobs"]) == 150
            assert_scores_are_the_runners(sample["logprobs"], top)


def test_a_record_is_written_as_the_json_of_its_plain_value(job):
    row = {"prompt": "abc", "logprobs": 2, "prompt_logprobs": 1, "max_tokens": 140, "n": 2, "note": "é"}
    job.write([row, row | {"id": 2**70}, row | {"max_tokens": 0}])
    run(job, "--token-ids")
    usual, beyond_orjson, empty = job.output.read_bytes().splitlines()
    assert [usual, empty] == [orjson.dumps(json.loads(each)) for each in (usual, empty)]
    assert beyond_orjson == json.dumps(json.loads(beyond_orjson), separators=(",", ":")).encode()
    assert_scores_are_the_runners(json.loads(beyond_orjson)["logprobs"], 2)
    assert json.loads(empty)["logprobs"] == []


AWKWARD = 'logprobs":[{"token":"]}]'
REQUESTS = [
    chat(logprobs=True, top_logprobs=2, prompt_logprobs=1, max_tokens=130, n=2),
    completions(prompt=[AWKWARD, "b"], logprobs=2, echo=True, max_tokens=5),
    completions(prompt=AWKWARD, logprobs=0, prompt_logprobs=2, max_tokens=5) | {"custom_id": 2**70},
    responses(include=["message.output_text.logprobs"], top_logprobs=1, max_output_tokens=20),
]
ROWS = [
    {"prompt": AWKWARD, "logprobs": 2, "prompt_logprobs": 0, "max_tokens": 130, "n": 2},
    {"prompt": "a", "max_tokens": 1, "old_logprobs": [{"token": "a", "count": 2**70}], "logprobs": 1},
    {"prompt": ""},
]


@pytest.mark.parametrize("rows", [REQUESTS, ROWS], ids=["openai", "native"])
def test_large_records_are_converted_in_pieces_to_what_they_would_be_whole(job, monkeypatch, rows):
    job.write(rows)
    for name, large in (("whole", 2**30), ("pieces", 0)):
        monkeypatch.setattr(lazy_lists, "LARGE_RECORD", large)
        run(job, "-o", f"{name}.jsonl", "--max-errors", 1)
        job.infer_inline("export", f"{name}.jsonl", f"{name}.parquet")
    assert sum(not record["error"] for record in job.records("whole.jsonl")) >= len(rows) - (rows is ROWS)
    assert (job.folder / "pieces.jsonl").read_bytes() == (job.folder / "whole.jsonl").read_bytes()
    assert pq.read_table(job.folder / "pieces.parquet") == pq.read_table(job.folder / "whole.parquet")
    first = lazy_lists.loads(job.folder.joinpath("whole.jsonl").read_bytes().splitlines()[0])
    with pytest.raises(TypeError, match="LazyList"):
        json.dumps(first)


def test_a_retry_keeps_the_logprobs_of_the_samples_that_it_does_not_run_again(job, monkeypatch):
    monkeypatch.setattr(lazy_lists, "LARGE_RECORD", 0)
    job.write([{"prompt": "a", "n": 8, "logprobs": 2, "stop": list("abcdefgh")}])
    run(job, "--max-tokens", 8)
    before = job.records()[0]["samples"]
    retry = ("retry", job.output.name, "--finish-reason", "length", "--max-tokens", 200)
    job.infer_inline(*retry, machinery=FAKE_MACHINERY)
    after = job.records()[0]["samples"]
    stopped = [sample["finish_reason"] == "stop" for sample in before]
    assert 0 < sum(stopped) < 8
    assert [old == new for old, new in zip(before, after, strict=True)] == stopped
    for sample in after:
        assert_scores_are_the_runners(sample["logprobs"], 2)
