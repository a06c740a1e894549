"""Every kind of output loads in one line with pandas, DuckDB and `datasets`, and says the same in each."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from infer.jobs import reading
from support.command import Workplace
from support.fakes import Listener
from support.openai import chat, completions, responses

PLAIN = [
    {"id": "007", "prompt": "a", "score": 1, "tags": []},
    {"id": "b", "messages": [{"role": "user", "content": "b"}], "n": 2, "score": 0.5, "tags": ["x"], "logprobs": 2},
    {"prompt": "c", "stop": "zz", "meta": {"k": 1}},
    "null",
]
JOBS = {
    "plain": PLAIN,
    "mixed": [*PLAIN, {"id": 5, "prompt": "d", "stop": ["zz"], "score": "high", "meta": {}}],
    "requests": [
        chat(logprobs=True, top_logprobs=2),
        chat(),
        completions(logprobs=2),
        responses(metadata={"k": "v"}),
        chat(bad_words=["a"]),
        "torn",
    ],
}


@pytest.fixture(scope="module")
def results(tmp_path_factory, tiny):
    job = Workplace(tmp_path_factory.mktemp("results"), tiny)
    for name, rows in JOBS.items():
        job.write(rows)
        job.run_inline("-o", f"{name}.jsonl", "--max-tokens", 3, "--token-ids", "--truncate", "left", expect=3)
        reading.export(job.folder / f"{name}.jsonl", job.folder / f"{name}.parquet", Listener())
    return job


def with_pandas(path, cache):
    import pandas

    frame = pandas.read_parquet(path) if path.endswith("parquet") else pandas.read_json(path, lines=True, dtype=False)
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def with_duckdb(path, cache):
    import duckdb

    source = f"'{path}'" if path.endswith("parquet") else f"read_json('{path}', sample_size=-1)"
    table = duckdb.sql(f"SELECT * FROM {source}")
    return [dict(zip(table.columns, row, strict=True)) for row in table.fetchall()]


def with_datasets(path, cache):
    from datasets import Dataset

    if path.endswith("parquet"):
        return Dataset.from_parquet(path, cache_dir=cache).to_list()
    return Dataset.from_json(path, cache_dir=cache, chunksize=2**30).to_list()


def gist(record):
    if "response" not in record:
        return record["index"], record["text"], record["error"] and record["error"]["code"]
    response = record["response"]
    body = json.loads(response["body"]) if isinstance(response["body"], str) else response["body"]
    return record["id"], response["status_code"], (body.get("usage") or {}).get("total_tokens")


@pytest.mark.parametrize("load", [with_pandas, with_duckdb, with_datasets])
def test_records_and_openai_replies_load_from_both_formats(results, tmp_path, load):
    for name in JOBS:
        expected = results.records(f"{name}.jsonl")
        for extension in ("jsonl", "parquet"):
            loaded = load(str(results.folder / f"{name}.{extension}"), str(tmp_path))
            assert list(map(gist, loaded)) == list(map(gist, expected)), (name, extension)
            assert name != "plain" or loaded[0]["id"] == "007"


@pytest.mark.slow
@pytest.mark.parametrize("load", [with_pandas, with_duckdb, with_datasets])
@pytest.mark.parametrize("name", ["mixed", "requests"])
def test_json_lines_load_however_late_the_odd_records_come(results, tmp_path, load, name):
    lines = (results.folder / f"{name}.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "long.jsonl").write_bytes(lines[name == "requests"] * 50_000 + b"".join(lines))
    loaded = load(str(tmp_path / "long.jsonl"), str(tmp_path))
    assert list(map(gist, loaded[50_000:])) == list(map(gist, results.records(f"{name}.jsonl")))


def test_the_parquet_columns_have_the_documented_types(results):
    schema = pq.read_schema(results.folder / "plain.parquet")
    token = {"token": pa.string(), "id": pa.int64(), "logprob": pa.float64()}
    assert schema.field("logprobs").type == pa.list_(pa.struct(token | {"top": pa.list_(pa.struct(token))}))
    assert schema.field("truncated_tokens").type == pa.int64()
    replies = pq.read_table(results.folder / "requests.parquet")
    assert replies.column_names == ["id", "custom_id", "response", "error"]
    (choice,) = replies.to_pylist()[2]["response"]["body"]["choices"]
    (expected,) = results.records("requests.jsonl")[2]["response"]["body"]["choices"]
    assert list(map(json.loads, choice["logprobs"]["top_logprobs"])) == expected["logprobs"]["top_logprobs"]
