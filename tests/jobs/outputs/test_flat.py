"""The columns of a flat table, and their types in Parquet."""

import datetime as dt
import enum
import io
import json
import uuid
from decimal import Decimal
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel

from infer.jobs import reading
from infer.jobs.checkpoint.config import PINNED_GROUPS, JobConfig
from infer.jobs.core.options import JobSpec, Retry, given
from infer.jobs.formats import flat_parquet
from infer.jobs.outputs.flat import Flattener
from support import models
from support.fakes import Listener
from support.openai import chat
from support.parrot import parrot_model, parroted, question

ENDING = ["finish_reason", "error"]
FAILED = {"text": None, "finish_reason": "error", "error": {"code": "c", "message": "line 2: bad"}, "input": None}


def record(text="hi", **fields):
    usual = {"index": 0, "id": None, "text": text if isinstance(text, str) else json.dumps(text)}
    return usual | {"finish_reason": "stop", "stop_reason": None, "error": None, "input": {"q": "a"}} | fields


def table_of(records, retries=(), per_sample=False, **options):
    config = JobConfig.of(JobSpec([], "model", given(options, *PINNED_GROUPS)))
    return Flattener(config, retries, per_sample=per_sample).table(lambda: records)[0]


def rows_of(records, **options):
    table = table_of(records, **options)
    return [dict(zip((column.name for column in table.columns), row, strict=True)) for row in table.rows()]


def parquet_of(records, told=None, **options):
    flat_parquet.write(file := io.BytesIO(), table_of(records, **options), ([] if told is None else told).append)
    return pq.read_table(file)


def object_of(**properties):
    return {"type": "object", "properties": properties}


def test_every_row_has_the_columns_that_only_a_late_one_brings():
    late = record(input={"late": 1, "q": "b"}, reasoning="hm", new_field=[1])
    rows = rows_of([record(), record() | FAILED, late])
    assert list(rows[0]) == ["q", "late", "text", "reasoning", "new_field", *ENDING]
    assert list(rows[1].values()) == [None] * 5 + ["error", "line 2: bad"]
    assert list(rows[2].values()) == ["b", 1, "hi", "hm", [1], "stop", None]


def test_a_taken_name_gets_a_prefix_and_no_label_passes_for_the_error():
    probs = {" yes": 0.5, "yes": 0.25, "Error": 0.25}
    own = {"Text": 1, "answer_text": 2, "label": 3}
    (row,) = rows_of([record("yes", input=own, label="yes", label_probs=probs)], labels=list(probs))
    answer = {"answer_answer_text": "yes", "answer_label": "yes", "yes": 0.5, "answer_yes": 0.25, "answer_Error": 0.25}
    assert list(row.items()) == list((own | answer | {"finish_reason": "stop", "error": None}).items())


def test_a_rows_own_choices_go_by_position():
    def chosen(*probs):
        scores = {"choice_probs": list(probs), "choice_logprobs": [-each for each in probs]}
        return record(label="a", label_index=0, label_probs={str(each): each for each in probs}, **scores)

    first, second = rows_of([chosen(0.7, 0.3), chosen(0.5, 0.3, 0.2)])
    by_position = [f"choice_{kind}_{at}" for kind in ("prob", "logprob") for at in range(3)]
    assert list(first) == ["q", "text", "label", "label_index", *by_position, *ENDING]
    assert (first["choice_prob_2"], second["choice_prob_2"], second["choice_logprob_0"]) == (None, 0.2, -0.5)


def test_names_that_are_data_share_one_column():
    rows = rows_of([record(label="a", label_probs={f"only {at}": 1.0}) for at in range(300)])
    assert (list(rows[0]), rows[299]["label_probs"]) == (
        ["q", "text", "label", "label_probs", *ENDING],
        {"only 299": 1},
    )


def test_each_sample_has_a_row_unless_they_vote():
    samples = [{"text": "a", "finish_reason": "stop", "reasoning": "hm"}, {"text": "b", "finish_reason": "length"}]
    sampled = record(samples=samples) | samples[0]
    rows = [list(row.values()) for row in rows_of([sampled, record() | FAILED])]
    assert rows[:2] == [["a", 0, "a", "hm", "stop", None], ["a", 1, "b", None, "length", None]]
    assert rows[2] == [None, None, None, None, "error", "line 2: bad"]
    voted = sampled | {"majority": "a", "votes": 1}
    assert [row["majority"] for row in rows_of([voted])] == ["a"]
    assert [row["sample"] for row in rows_of([voted, record()], per_sample=True)] == [0, 1, 0]


def test_a_row_can_be_told_from_the_others_whatever_is_kept():
    source = {"source": {"file": "a.jsonl", "row": 4}}
    (row,) = rows_of([record(index=7, id="x", input=None) | source], keep=["none"])
    assert list(row.items())[:5] == [
        *(("index", 7), ("id", "x"), ("text", "hi")),
        *(("source_file", "a.jsonl"), ("source_row", 4)),
    ]
    assert list(rows_of([record(id="x")], keep=["q"])[0])[:2] == ["id", "q"]
    assert list(rows_of([record(id="a")], keep=["q"], id_field="Q")[0])[:2] == ["q", "text"]
    assert [row["id"] for row in rows_of([record(id="x"), record(id="a")], keep=["q"])] == ["x", "a"]


class Mood(enum.Enum):
    GOOD = "good"
    BAD = "bad"


class Item(BaseModel):
    name: str
    price: float
    note: str | None = None


class Part(BaseModel):
    parts: list["Part"]


class Order(BaseModel):
    mood: Mood
    stars: Literal[1, 2, 3] | None
    total: float
    exact: Decimal
    paid: bool | None
    due: dt.date | None
    sent: dt.datetime
    items: list[Item]
    counts: dict[str, int]
    either: int | str
    error: str


ITEM = pa.struct({"name": pa.string(), "price": pa.float64(), "note": pa.string()})
ORDER_TYPES = {
    "mood": pa.string(),
    "stars": pa.int64(),
    "total": pa.float64(),
    "exact": pa.float64(),
    "paid": pa.bool_(),
    "due": pa.date32(),
    "items": pa.list_(ITEM),
    "answer_error": pa.string(),
    "counts": pa.json_(),
}
ORDER = {"mood": "good", "stars": None, "total": 3, "exact": 1.5, "paid": None, "due": "2024-02-29"}
ORDER |= {"sent": "2024-01-01T10:00:00+02:00", "items": [{"name": "a", "price": 2}], "counts": {"k": 1}, "either": 1}


@pytest.mark.parametrize("records", [[], [record() | FAILED], [record(ORDER), record(ORDER | {"either": "x"})]])
def test_a_schemas_properties_are_columns_of_its_types_whatever_the_answers(records):
    table = parquet_of(records, json_schema=Order.model_json_schema())
    assert table.column_names[-14:] == ["text", *list(Order.model_fields)[:-1], "answer_error", *ENDING]
    assert {name: table.schema.field(name).type for name in ORDER_TYPES} == ORDER_TYPES
    if len(records) == 2:
        row = table.to_pylist()[0]
        assert (row["due"], row["sent"]) == (dt.date(2024, 2, 29), dt.datetime(2024, 1, 1, 8, tzinfo=dt.UTC))
        assert row["items"] == [{"name": "a", "price": 2.0, "note": None}]
        assert table["either"].to_pylist() == ["1", "x"]


@pytest.mark.parametrize(
    ("schema", "answer", "cells"),
    [
        ({"enum": ["yes", "no"]}, '"yes"', {"value": "yes"}),
        ({"type": "array", "items": {"type": "integer"}}, [1], {"value": [1]}),
        ({"type": "object"}, {"b": 1, "a": 2}, {"b": 1, "a": 2}),
        ({"anyOf": [object_of(a={}), object_of(b={})]}, {"b": 1}, {"a": None, "b": 1}),
        ({"allOf": [object_of(a={}), object_of(b={})]}, {"b": 1, "a": 2, "c": 3}, {"a": 2, "b": 1}),
        (Part.model_json_schema(), {"parts": [{"parts": []}]}, {"parts": [{"parts": []}]}),
        ({"anyOf": [{"$ref": "#"}, {"$ref": "#"}, object_of(a={})]}, {"a": 1}, {"a": 1}),
    ],
)
def test_schemas_of_other_shapes(schema, answer, cells):
    (row,) = parquet_of([record(answer)], json_schema=schema).to_pylist()
    assert list(row.items())[2:-2] == list(cells.items())


def test_a_date_that_is_none_leaves_its_column_as_text_and_is_told_of():
    told, schema = [], object_of(due={"type": "string", "format": "date"})
    table = parquet_of([record({"due": "2023-01-31"}), record({"due": "2023-02-31"})], told, json_schema=schema)
    assert (table["due"].to_pylist(), "'2023-02-31' is no date" in told[0]) == (["2023-01-31", "2023-02-31"], True)


def test_an_integer_of_over_64_bits_is_exact_text_and_a_schemas_number_stays_a_float():
    integer = {"type": "integer"}
    schema = object_of(n=integer, fits=integer, x={"type": "number"}, inner=object_of(n=integer), free={})
    wide = {"n": 2**70, "fits": -(2**63), "x": 2**70, "inner": {"n": -(2**64)}, "free": [2**64, "a"]}
    usual = {"n": 1, "fits": 1, "x": 0.5, "inner": {"n": 1}, "free": None}
    table = parquet_of([record(wide), record(usual)], told := [], json_schema=schema).select(list(wide))
    assert table.schema.types == [pa.string(), pa.int64(), pa.float64(), pa.string(), pa.string()]
    for row, answer in zip(table.to_pylist(), (wide, usual), strict=True):
        assert {name: json.loads(cell) if isinstance(cell, str) else cell for name, cell in row.items()} == answer
    assert [each.split("'")[1] for each in told] == ["n", "inner", "free"]


def test_a_retry_or_a_row_may_bring_another_schema():
    first, second = object_of(a={"type": "integer"}), object_of(a={"type": "string"}, b={"type": "number"})
    retries = [Retry(["error"], {"json_schema": json.dumps(second)})]
    table = parquet_of([record({"a": 1}), record({"a": "x", "b": 1})], retries=retries, json_schema=first)
    assert table.select(["a", "b"]).to_pydict() == {"a": ["1", "x"], "b": [None, 1.0]}
    rows = rows_of([record({"mine": 1}, input={"guided_json": "{}"}), record({"unasked": 1})])
    assert list(rows[0]) == ["guided_json", "q", "text", "mine", *ENDING]


def test_a_cut_off_answer_has_empty_fields_and_says_why(tmp_path):
    model = parrot_model(tmp_path / "model", models.TEMPLATE)
    schema, scripts = object_of(name={"type": "string"}), ['{"name": "a"}', f'{{"name": "{"b c " * 40}"}}']
    asked = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    native = [{"prompt": question(number)} for number in range(2)]
    requests = [
        chat(messages=[{"role": "user", "content": question(number)}], response_format=asked)
        | {"custom_id": f"r{number}"}
        for number in range(2)
    ]
    for rows, options, first in ((native, {"json_schema": schema}, ["prompt"]), (requests, {}, ["index", "custom_id"])):
        parroted(model, rows, scripts, max_tokens=30, flat=True, **options)
        whole, cut = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
        assert list(whole) == [*first, "text", "name", *ENDING]
        assert (whole["name"], whole["error"], cut["name"], cut["finish_reason"]) == ("a", None, None, "length")
        assert "not whole JSON" in cut["error"]


AWKWARD = {
    "prompt": pa.array(["a", "b"]),
    "Name": pa.array([1, None], pa.int16()),
    "name": pa.array([0.5, 1.5], pa.float32()),
    "": pa.array(["x", None]),
    "a.b c": pa.array([None, None]),
    "day": pa.array([dt.date(2024, 1, 2), None]),
    "at": pa.array([dt.datetime(2024, 1, 2, 3), None], pa.timestamp("ms")),
    "price": pa.array([Decimal("-1.50"), None], pa.decimal128(5, 2)),
    "data": pa.array([b"\xff", None]),
    "key": pa.array([uuid.UUID(int=1).bytes, None], pa.uuid()),
    "map": pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int64())),
    "cases": pa.array([{"a": 1, "A": 2}, None]),
    "tags": pa.array([["t"], []]),
}


def test_an_inputs_declared_types_stay(job):
    import openpyxl

    pq.write_table(pa.table(AWKWARD), job.folder / "in.parquet")
    job.fake_run("in.parquet", output="out.parquet", flat=True)
    table = pq.read_table(job.folder / "out.parquet")
    same = ("Name", "day", "at", "price", "data", "tags")
    assert table.select(same).equals(pa.table(AWKWARD).select(same))
    assert (table.column_names[1:4], "'name' is named 'name_2'" in job.said()) == (["Name", "name_2", "column_2"], True)
    reading.export(job.folder / "out.parquet", job.folder / "out.xlsx", Listener())
    header, first, _ = openpyxl.load_workbook(job.folder / "out.xlsx").active.values
    row = dict(zip(header, first, strict=True))
    assert (row["name"], row["price"], row["at"]) == (0.5, -1.5, dt.datetime(2024, 1, 2, 3))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [2, 0])
def test_flat_parquet_opens_in_pandas_duckdb_and_datasets(job, rows):
    import datasets
    import duckdb
    import pandas

    pq.write_table(pa.table(AWKWARD).slice(0, rows), job.folder / "in.parquet")
    job.write(
        [
            {"prompt": "a", "mixed": 1, "empty": {}, "": [1, "a"], "wide": [2**70]},
            {"prompt": "b", "mixed": "x"},
            "oops",
        ][: 2 * rows]
    )
    common = ("--flat", "--max-errors", "100%", "--max-tokens", 3)
    job.put("order.json", json.dumps(Order.model_json_schema()))
    for name, options in {
        "in.parquet": ("--label", "yes", "--label", "Yes"),
        "in.jsonl": ("--json-schema", "order.json", "--logprobs", 0),
    }.items():
        path = str(job.folder / f"{name}.parquet")
        job.infer_inline("run", name, "--model", job.model, "-o", path, *common, *options)
        table = pq.read_table(path)
        assert bool(table.num_rows) == bool(rows)
        frame, duck = pandas.read_parquet(path), duckdb.sql(f"SELECT * FROM '{path}'")
        # `datasets` makes no Dataset of any file that has no rows, but streams it.
        data = datasets.load_dataset(
            "parquet", data_files=path, split="train", streaming=not rows, cache_dir=job.folder
        )
        assert list(frame.columns) == duck.columns == list(data.features) == table.column_names
        assert len(frame) == len(duck.fetchall()) == len(list(data)) == table.num_rows
