"""How often a row and its record pass through a JSON parser or writer, and that the short cuts change no result."""

import json
from collections import Counter

import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from infer.jobs import api
from infer.jobs.formats import detect, interface, parquet_writer
from infer.jobs.outputs.output_file import RecordFile
from infer.jobs.outputs.recovery import as_shown
from support import inline
from support.fakes import FAKE_MACHINERY
from support.openai import chat, completions, responses

MARK = "the one that is followed"
ROWS = [{"id": f"id {n}", "prompt": f"Row {n}"} for n in range(40)]
ROWS[30] = {"id": f"id of {MARK}", "prompt": f"Row of {MARK}"}


@pytest.fixture
def passes(job, monkeypatch):
    """Counts of ("parsed" or "written", "row" or "record") for the marked row, in both libraries."""
    counts = Counter()

    def count(action, text):
        text = text if isinstance(text, str) else bytes(text).decode(errors="replace")
        if MARK in text:
            counts[action, "record" if '"finish_reason"' in text else "row"] += 1

    def watch(library):
        loads, dumps = library.loads, library.dumps

        def counted_loads(text, **options):
            count("parsed", text)
            return loads(text, **options)

        def counted_dumps(*arguments, **options):
            count("written", text := dumps(*arguments, **options))
            return text

        monkeypatch.setattr(library, "loads", counted_loads)
        monkeypatch.setattr(library, "dumps", counted_dumps)

    monkeypatch.setattr(job, "records", lambda name: None)  # which would parse the output
    monkeypatch.setattr(detect, "_HEAD", 500)  # the bytes from which a format is told, short of the marked row
    watch(json)
    watch(orjson)
    return counts


def put_rows(job, name, rows=ROWS):
    if name == "in.parquet":
        pq.write_table(pa.Table.from_pylist(rows), job.folder / name)
    elif name == "in.csv":
        job.put(name, "id,prompt\n" + "".join(f"{row['id']},{row['prompt']}\n" for row in rows))
    elif name == "in.json":
        job.put(name, json.dumps(rows, indent=2))
    else:
        job.write(rows)


@pytest.mark.parametrize(
    ("name", "way_in"),
    [("in.jsonl", "parsed"), ("in.json", "parsed"), ("in.csv", "written"), ("in.parquet", "written")],
)
def test_a_row_passes_once_for_the_count_and_once_for_the_run_and_its_record_once(job, passes, name, way_in):
    """A table's row is written as JSON for its digest, and that is never parsed."""
    put_rows(job, name)
    passes.clear()
    job.fake_run(name, output="out.jsonl", n=2, temperature=1)
    assert passes == {(way_in, "row"): 2, ("written", "record"): 1}


@pytest.mark.parametrize(
    ("row", "output", "parsed"),
    [(ROWS[30], "out.jsonl", 0), (ROWS[30], "out.parquet", 1), (chat() | {"custom_id": MARK}, "out.jsonl", 1)],
)
def test_a_record_is_parsed_only_to_be_converted_and_then_once(job, passes, monkeypatch, row, output, parsed):
    monkeypatch.setattr(parquet_writer, "GROUP_ROWS", 8)
    job.write([row] * 20)
    job.fake_run(output=output)
    assert passes["parsed", "record"] == 20 * parsed


def test_a_row_from_python_is_parsed_once(job, passes):
    with inline.engines(machinery=FAKE_MACHINERY):
        assert len(list(api.generate(ROWS, model=str(job.model), max_tokens=2))) == len(ROWS)
    assert passes == {("written", "row"): 1, ("parsed", "row"): 1}


def test_the_replies_that_are_appended_are_those_that_the_journal_gives(job, monkeypatch):
    """A later run compares the two, to tell whether the output has been edited."""
    monkeypatch.setattr(RecordFile, "finish", lambda output, observer, progress: None)
    requests = [chat(n=2, temperature=1, return_token_ids=True), chat(logprobs=True), chat(messages=[]), responses()]
    job.write([*requests, completions(prompt=["a", "b"], echo=True) | {"custom_id": 10**30}])
    job.fake_run(max_errors="100%")
    (segment,) = (job.folder / "out.jsonl.job/journal").iterdir()
    stored = [line.split(b"\t")[2] for line in segment.read_bytes().splitlines() if b'\t["record"' in line]
    assert len(stored) == 5
    assert (job.folder / "out.jsonl").read_bytes().splitlines() == list(map(as_shown, stored))


def test_a_parquet_output_starts_over_when_a_late_record_changes_its_schema(job, monkeypatch):
    monkeypatch.setattr(parquet_writer, "GROUP_ROWS", 8)
    rows = [row | {"late": "text" if n == 35 else n} for n, row in enumerate(ROWS)]
    job.write(rows)
    job.fake_run(output="out.parquet")
    data = (job.folder / "out.parquet").read_bytes()
    kept = pq.read_table(pa.BufferReader(data))["input"].to_pylist()
    assert [json.loads(each["late"]) for each in kept] == [row["late"] for row in rows]
    assert data.count(b"PAR1") == 2  # nothing is left of the first start


def test_rows_of_many_small_values_wait_as_json_and_give_the_same_records(job):
    rows = [{"prompt_token_ids": [5 + n % 50 for n in range(length)]} for length in (3, 200)]
    assert [interface.worth_keeping(row, orjson.dumps(row)) for row in rows] == [rows[0], None]
    job.write(rows)
    put_rows(job, "in.parquet", rows)
    assert job.fake_run("in.parquet", output="other.jsonl") == job.fake_run()
