"""Data frames, Arrow tables and Datasets as rows."""

import datetime
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from infer.jobs import api
from infer.jobs.runtime import launch
from support.fakes import FAKE_MACHINERY

OPTIONS = {"max_tokens": 4, "ignore_eos": True, "seed": 1, "temperature": 1}
CHATS = [
    [{"role": "user", "content": "One"}],
    [{"role": "system", "content": "Be brief.", "name": "Rules"}, {"role": "user", "content": "Two"}],
]


@pytest.fixture(autouse=True)
def _fake(monkeypatch):
    monkeypatch.setattr(launch, "Machinery", lambda: FAKE_MACHINERY)


@pytest.fixture
def llm(tiny):
    with api.LLM(tiny) as llm:
        yield llm


def frame_of(library, columns):
    if library == "pandas":
        return pd.DataFrame(columns)
    if library == "datasets":
        return pytest.importorskip("datasets").Dataset.from_dict(columns)
    return pa.table(columns) if library == "arrow" else pytest.importorskip("polars").from_arrow(pa.table(columns))


LIBRARIES = ["pandas", "arrow", "polars", pytest.param("datasets", marks=pytest.mark.slow)]


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_frames_chats_are_answered_as_a_lists_are_without_their_padding(llm, job, library):
    frame = frame_of(library, {"messages": CHATS, "extra": [{"a": 1, "b": None}, {"a": 2, "b": 3}]})
    template = job.put("all.jinja", "{% for m in messages %}{{ m | tojson }}{% endfor %}")
    options = OPTIONS | {"chat_template": template}
    expected = [record["text"] for record in llm.generate(CHATS, **options)]
    assert [record["text"] for record in llm.generate(frame, **options)] == expected
    assert len(list(api.generate(frame, model=job.model, **options))) == 2
    api.run(frame, model=job.model, output=job.output, **options)
    assert job.records() == llm.generate(frame, **options)


@pytest.mark.parametrize("library", LIBRARIES[:3])
def test_a_frames_column_may_be_an_option(llm, library):
    labels = frame_of(library, {"kind": ["x", "y"]})["kind"]
    assert llm.generate(["a"], labels=labels) == llm.generate(["a"], labels=["x", "y"])


def test_the_oddities_of_pandas_come_back_as_they_were(llm, job):
    frame = pd.DataFrame(
        {
            "prompt": pd.Categorical(["a", "b"]),
            7: [1.5, np.nan],
            "day": pd.to_datetime(["2030-01-02", None]),
            "count": pd.array([None, 2], dtype="Int64"),
            "mixed": ["007", 7],
            "numbers": np.array([1, 2.5], object),
            "huge": [10**30, np.nan],
            "vector": [np.array([0.1, 2], np.float32), None],
            "matrix": [np.eye(2, dtype=int), None],
            "object": [{"b": 1, "a": None}, {"c": "x"}],
            "empty": [{}, {}],
            "zones": [datetime.datetime(2030, 1, 2), datetime.datetime.fromisoformat("2030-01-02T00:00+02:00")],
            "band": pd.cut([1, 9], [0, 5]),
            "month": pd.period_range("2030-01", periods=2, freq="M"),
            ("x", "y"): [True, None],
        }
    ).set_axis(pd.Index(["p", "q"], name="id"))
    frame["huge"] = pd.Series([10**30, np.nan], frame.index, object)
    columns = {
        "id": ["p", "q"],
        "prompt": ["a", "b"],
        "7": [1.5, None],
        "day": ["2030-01-02T00:00:00", None],
        "count": [None, 2],
        "mixed": ["007", 7],
        "numbers": [1, 2.5],
        "huge": [10**30, None],
        "vector": [[0.1, 2.0], None],
        "matrix": [[[1, 0], [0, 1]], None],
        "object": [{"b": 1, "a": None}, {"c": "x"}],
        "empty": [{}, {}],
        "zones": ["2030-01-02T00:00:00", "2030-01-02T00:00:00+02:00"],
        "band": ["(0, 5]", None],
        "month": ["2030-01", "2030-02"],
        "x_y": [True, None],
    }
    records = llm.generate(frame, **OPTIONS)
    assert json.dumps({name: [each["input"][name] for each in records] for name in records[0]["input"]}) == json.dumps(
        columns
    )
    assert [record["id"] for record in records] == ["p", "q"]
    api.run(frame, model=job.model, output=job.output, **OPTIONS)
    assert job.records() == records


def test_a_frame_that_cannot_be_rows_is_refused_with_the_remedy(llm, job):
    repeated, odd = (
        pd.DataFrame([["a", 1, 2]], columns=["prompt", 1, "1"]),
        pd.DataFrame({"prompt": ["a"], "odd": [id]}),
    )
    for call in (llm.generate, lambda frame, **rest: api.run(frame, model=job.model, output=job.output, **rest)):
        with pytest.raises(api.Refusal, match="2 columns are named '1'"):
            call(repeated)
        with pytest.raises(api.Refusal, match="row 1 of the data frame has a value in `odd`"):
            call(odd)
        assert not job.checkpoint.exists()
        assert call(odd.drop(columns="odd"), **OPTIONS)
    with pytest.raises(api.Refusal, match="say where the results go"):
        api.run(odd, model=job.model)
    with pytest.raises(TypeError, match="DataFrame"):
        api.run([{"prompt": "a"}], model=job.model)


def test_a_frames_job_is_resumed_retried_and_added_to_as_a_files_is(job):
    def run(prompts, **options):
        frame = pd.DataFrame({"prompt": prompts, "notes": [{prompt: 1} for prompt in prompts]})
        return api.run(frame, model=job.model, output=job.output, **OPTIONS | options)

    prompts = [f"Row {n}" for n in range(5)]
    assert run(prompts, limit=2).rows == 2
    job.infer_inline("resume", job.output, machinery=FAKE_MACHINERY)
    assert job.answered() == prompts
    job.infer_inline("retry", job.output, "--finish-reason", "length", "--max-tokens", 6, machinery=FAKE_MACHINERY)
    assert run(prompts).completion_tokens == 5 * 6
    assert run([*prompts, "New"]).completion_tokens == 5 * 6 + 4
    with pytest.raises(api.Refusal, match="the data frame"):
        run(["Another", "frame", "altogether"])
    assert (job.answered(), job.status()["finished"]) == ([*prompts, "New"], 6)
    assert run(["Another"], overwrite=True).rows == 1
    assert len(list(job.checkpoint.glob("piped-*"))) == 1


def test_a_frames_mended_row_runs_and_a_changed_answered_one_is_treated_as_in_a_file(job):
    def outcomes(as_input, output):
        for prompts in (["a", None, "c", "d"], ["a", "b", "c", "d"], ["a", "b", "Other", "d"], ["b", "c", "d"]):
            try:
                api.run(
                    as_input(pd.DataFrame({"prompt": prompts})), model=job.model, output=job.folder / output, **OPTIONS
                )
                yield [record["text"] for record in job.records(output)]
            except api.Refusal:
                yield "refused"

    file = job.folder / "in.parquet"
    of_a_frame = list(outcomes(lambda frame: frame, "a.jsonl"))
    assert of_a_frame == list(outcomes(lambda frame: frame.to_parquet(file) or file, "b.jsonl"))
    assert (of_a_frame[0][1], len(of_a_frame[1][1])) == (None, 4)


def test_a_frames_types_come_back_in_parquet(job, monkeypatch):
    monkeypatch.setattr("infer.jobs.inputs.frames._GROUP_ROWS", 2)
    columns = {"prompt": ["a", "b", "c"], "small": np.arange(3, dtype="int8"), "share": np.float32([0.1, np.nan, 1])}
    columns |= {"at": pd.to_datetime(["2030-01-02"] * 3, utc=True), "day": [datetime.date(2030, 1, 2)] * 3}
    frame = pd.DataFrame(columns | {"tags": [["x"], [], None], "blob": [b"\xff"] * 3})
    api.run(frame, model=job.model, output=job.folder / "out.parquet", **OPTIONS)
    back = pq.read_table(job.folder / "out.parquet")["input"].combine_chunks()
    assert pa.Table.from_struct_array(back).equals(pa.Table.from_pandas(frame))
