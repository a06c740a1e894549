"""The public Python API."""

import dataclasses
import datetime
import gc
import itertools
import logging
import os
import signal
import sqlite3
import subprocess
import sys
import typing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from infer.engine.core.options import EngineOptions
from infer.jobs import api
from infer.jobs.checkpoint.config import PINNED_GROUPS
from infer.jobs.core import options
from infer.jobs.runtime import launch, window
from support import inline
from support.command import children_of, is_alive, wait_for
from support.fakes import FAKE_MACHINERY
from support.openai import chat, validated

OPTIONS = {"max_tokens": 4, "ignore_eos": True, "seed": 1, "temperature": 1}


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setattr(launch, "Machinery", lambda: FAKE_MACHINERY)


def test_the_public_names_are_these():
    options = {"CallOptions", "LLMOptions", "Options", "RunOptions"}
    assert set(api.__all__) == {"LLM", "generate", "run", "Summary", "Failure", "Refusal", "Stopped", *options}


def test_the_typed_options_are_those_of_the_command():
    groups = (*PINNED_GROUPS, options.RunOptions, EngineOptions)
    declared = {field.name for group in groups for field in dataclasses.fields(group)}
    only_for_commands = {"max_errors", "checkpoint_format"}  # which choose an exit code, and check a flag of vLLM's
    assert api.RunOptions.__annotations__.keys() == declared - only_for_commands
    of_loading = {field.name for group in (options.ModelOptions, EngineOptions) for field in dataclasses.fields(group)}
    assert api.LLMOptions.__annotations__.keys() == of_loading | {"workers", "ray", "stall_timeout", "chat_template"}
    metavars = {field.name: field.metadata["kind"].metavar for group in groups for field in dataclasses.fields(group)}
    for name, annotation in api.RunOptions.__annotations__.items():
        if typing.get_origin(annotation) is typing.Literal:
            assert set(typing.get_args(annotation)) == set(metavars[name].split("|")), name


def test_run_generate_and_the_command_give_the_same_records(job):
    rows = [{"id": 1, "prompt": "One", "n": 2}, {"prompt": ""}, chat(), {"prompt": "Two", "max_tokens": 30}]
    job.write(rows)
    others = children_of(os.getpid())
    summary = api.run(job.input, model=job.model, limit=2, device="cpu", **OPTIONS)
    assert summary == api.Summary(output=job.output, rows=2, errors=1, prompt_tokens=7, completion_tokens=8, seed=1)
    job.run_inline("--max-tokens", 4, "--ignore-eos", "--temperature", 1, "--device", "cpu", expect=3)
    expected = job.records()
    expected[1]["error"]["message"] = expected[1]["error"]["message"].replace("in.jsonl line", "row")
    generated = list(api.generate(rows, model=job.model, device="cpu", **OPTIONS))
    assert (generated[0], generated[-1]) == (expected[1], expected[3])  # as they finish
    assert sorted(generated, key=str) == sorted(expected, key=str)
    assert children_of(os.getpid()) == others


def test_a_script_needs_no_guard_and_never_imports_torch(job):
    (job.folder / "script.py").write_text(
        "import sys\nfrom infer.jobs.api import generate\n"
        "records = generate(['a', 'b'], model=sys.argv[1], max_tokens=2)\n"
        "print(next(records)['completion_tokens'] > 0, 'torch' in sys.modules)\n"
    )
    done = subprocess.run([sys.executable, "script.py", job.model], cwd=job.folder, capture_output=True, text=True)
    assert (done.stdout, done.stderr, done.returncode) == ("True False\n", "", 0)


def test_endless_rows_are_drawn_only_as_there_is_room(fake, tiny, monkeypatch):
    monkeypatch.setattr(window, "MOST_SEQUENCES", 10)
    monkeypatch.setattr("infer.jobs.inputs.python_rows.BATCH_ROWS", 5)
    numbers = itertools.count()
    records = list(itertools.islice(api.generate((f"Row {n}" for n in numbers), model=tiny, **OPTIONS), 100))
    assert all(record["input"]["prompt"] == f"Row {record['index']}" for record in records)
    assert len({record["index"] for record in records}) == 100
    assert next(numbers) <= 100 + 3 * 10


def test_rows_may_come_from_a_cursor_and_hold_pythons_own_values(fake, tiny):
    with sqlite3.connect(":memory:") as database:
        cursor = database.execute("SELECT 'a', 3 UNION SELECT 'b', 2")
        rows = itertools.chain(
            ({"prompt": text, "max_tokens": np.int64(cap)} for text, cap in cursor),
            [{"prompt": "c", "day": datetime.date(2030, 1, 2), "top_k": float("nan")}, {"prompt": "d", "big": 10**30}],
            [{"prompt": "e", "odd": object()}, "\ud800", None, chat()],
        )
        *records, reply = sorted(api.generate(rows, model=tiny, **OPTIONS), key=lambda record: record.get("index", 9))
    assert [record["completion_tokens"] for record in records] == [3, 2, 4, 4, 0, 0, 0]
    assert (records[2]["input"]["day"], records[3]["input"]["big"]) == ("2030-01-02", 10**30)
    assert records[4]["error"]["message"].startswith("row 5: it has a value with no form in JSON")
    assert validated(reply).usage.completion_tokens == 4


def test_mistakes_are_raised_before_any_model_is_looked_for(job):
    for call in (lambda **options: api.generate(["a"], **options), lambda **options: api.run("a.txt", **options)):
        with pytest.raises(TypeError, match="max_token"):
            call(model="./none", max_token=1)
        with pytest.raises(api.Refusal, match="--top-p must be"):
            call(model="./none", top_p=2)
    with pytest.raises(TypeError, match="iterable of rows"):
        api.generate("One prompt", model="./none")
    with pytest.raises(api.Refusal, match="Its columns are: question"):
        next(api.generate([{"question": "a"}], model="./none"))
    assert list(api.generate([], model="./none")) == []


def test_notices_go_to_the_logger_once(fake, tiny, caplog):
    with caplog.at_level(logging.INFO, "infer"):
        list(api.generate([{"prompt": "a", "max_token": 1}] * 300, model=tiny, **OPTIONS))
    assert caplog.text.count("Did you mean the setting `max_tokens`") == 1
    assert "seed 1" in caplog.text


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, api.Stopped)])
def test_a_signal_is_raised_once_the_work_is_saved(fake, job, number, raised):
    job.write([{"prompt": "a", "max_tokens": 2000}])
    handler = signal.getsignal(number)

    def signal_in_mid_answer():
        job.wait_for_status(lambda status: status.phase == "generating")
        os.kill(os.getpid(), number)

    with inline.engines({"delay": 0.02}), ThreadPoolExecutor(1) as pool:
        pool.submit(signal_in_mid_answer)
        with pytest.raises(raised):
            api.run(job.input, model=job.model, device="cpu", **OPTIONS)
    assert signal.getsignal(number) == handler
    assert job.status()["state"] == "stopped"
    assert api.run(job.input, model=job.model, **OPTIONS).completion_tokens == 2000


def test_the_engine_outlives_the_thread_that_began_the_generator_and_not_the_generator(tiny, caplog):
    others = set(children_of(os.getpid()))
    records = api.generate(["a", {"prompt": "b", "max_tokens": 300}], model=tiny, device="cpu", **OPTIONS)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(next, records).result()
        (engine,) = set(children_of(os.getpid())) - others
    assert next(records)["completion_tokens"] == 300
    assert (is_alive(engine), caplog.text) == (True, "")
    del records
    wait_for(lambda: not is_alive(engine))


@pytest.mark.parametrize("good", [0, 3, 1000])
def test_an_error_of_the_iterable_is_raised_after_the_records_of_its_earlier_rows(fake, tiny, good):
    def rows():
        yield from ["a"] * good
        raise ConnectionError

    records = []
    with pytest.raises(ConnectionError):
        records.extend(api.generate(rows(), model=tiny, **OPTIONS))
    assert sorted(record["index"] for record in records) == list(range(good))


def test_an_iterator_that_is_left_half_read_stays_open(fake, tiny):
    rows = (f"Row {n}" for n in itertools.count())
    next(api.generate(rows, model=tiny, **OPTIONS))
    gc.collect()
    assert next(rows).startswith("Row")


def test_a_failure_of_generate_carries_the_engines_log(tiny, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os\nos.write(2, b'the cause\\nthe last line')\nos._exit(1)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(api.Failure, match=r"(?s)could not start.*the cause"):
        next(api.generate(["a"], model=tiny))


def test_a_data_frames_rows_gaps_and_numbers_are_taken_as_they_come(fake, tiny):
    import pandas

    frame = pandas.DataFrame({"prompt": ["a"], "day": [pandas.NaT], "count": pandas.array([None], dtype="Int64")})
    rows = [*frame.to_dict("records"), frame.iloc[0], *frame.itertuples(index=False)]
    options = OPTIONS | {"max_tokens": np.int64(2), "temperature": np.float32(0.5), "stop_token_ids": np.array([1, 2])}
    records = list(api.generate(rows, model=tiny, **options))
    assert [record["input"] for record in records] == [{"prompt": "a", "day": None, "count": None}] * 3
    assert {record["completion_tokens"] for record in records} == {2}


def test_ctrl_c_as_a_job_ends_still_ends_the_script(fake, job, monkeypatch, caplog):
    job.write([{"prompt": "a"}])
    api.run(job.input, model=job.model, **OPTIONS)
    caplog.set_level(logging.INFO, "infer")
    monkeypatch.setattr(logging.getLogger("infer"), "filters", [lambda record: signal.raise_signal(signal.SIGINT)])
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            api.run(job.input, model=job.model, **OPTIONS)
    finally:
        signal.signal(signal.SIGINT, before)
