"""One bad line spoils one row, wherever it lies and however large the file is."""

import json
import os
import resource

import pytest

from infer.jobs.core import json_values
from support.fakes import FAKE_MACHINERY


def run(job, name, content, expect=3):
    (job.folder / name).write_text(content)
    os.utime(job.folder / name, (0, 0))
    arguments = ["run", "-" if name == "piped" else name, "--model", job.model, "--max-tokens", 1, "-o", "out.jsonl"]
    done = job.infer_inline(*arguments, input=content * (name == "piped"), expect=expect, machinery=FAKE_MACHINERY)
    return job.records("out.jsonl"), done.stderr


def lines(count, padding=0):
    return [json.dumps({"id": n, "prompt": "Hi", "pad": "x" * padding}) for n in range(count)]


def failed(records):
    return [record["index"] for record in records if record["error"]]


@pytest.mark.parametrize("count", [200, pytest.param(7011, marks=pytest.mark.slow)])
def test_two_halves_of_a_line_far_apart_are_two_errors(job, count):
    rows = lines(count)
    rows[10], rows[-10] = '{"id": 10,', '"prompt": "Hi"}'
    records, _ = run(job, "in.jsonl", "\n".join(rows) + "\n")
    assert (len(records), failed(records)) == (count, [10, count - 10])


@pytest.mark.parametrize("name", ["in.jsonl", "in.json", "unnamed"])
def test_a_line_that_lacks_its_last_brace_in_a_large_file_is_one_error(job, name):
    rows = lines(30, padding=10_000)
    rows[10] = rows[10][:-1]
    records, _ = run(job, name, "\n".join(rows) + "\n")
    assert (len(records), failed(records)) == (30, [10])
    assert "line 11" in records[10]["error"]["message"]


def test_a_bad_first_line_does_not_turn_piped_json_into_prompts(job):
    records, _ = run(job, "piped", "\n".join(["loading...", *lines(3)]) + "\n")
    assert [record["id"] for record in records] == [None, 0, 1, 2]
    assert failed(records) == [0]


def test_a_quote_that_is_never_closed_is_one_error_that_says_how_far_it_reaches(job):
    records, _ = run(job, "in.csv", 'id,prompt\n1,a\n2,"Dear Sir,\nwell, no\n3,b\n4,"c, d"\n')
    assert [record["id"] for record in records] == ["1", None, "3", "4"]
    assert "line 3: lines 3 to 4 are taken for one row" in records[1]["error"]["message"]


def test_rows_that_a_quote_took_in_run_once_it_is_closed(job):
    table = 'name,prompt\nann,a\nbob,"b%s\ncy, hello\ndi, there\ned,"e, f"\n'
    before, _ = run(job, "in.csv", table % "")
    assert (len(before), failed(before)) == (3, [1])
    assert "lines 3 to 5 are taken for one row" in before[1]["error"]["message"]
    after, _ = run(job, "in.csv", table % '"', expect=0)
    assert [record["input"]["name"] for record in after] == ["ann", "bob", "cy", "di", "ed"]


def test_only_values_count_towards_a_rows_limit_and_not_the_text_in_them(job, monkeypatch):
    monkeypatch.setattr(json_values, "MOST_CONTAINERS", 50)
    monkeypatch.setattr(json_values, "MOST_VALUES", 100)
    rows = [{"prompt": "a", "more": more} for more in ([{}] * 60, [1] * 200, ["a"] * 300, '{},"' * 200)]
    records, _ = run(job, "in.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    assert [record["error"] and record["error"]["code"] for record in records] == ["row_too_long"] * 3 + [None]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["%s\n%s\n", "[\n%s,\n%s\n]"], ids=["lines", "array"])
def test_a_row_of_twenty_million_objects_is_an_error_within_a_memory_cap(job, layout):
    job.input.write_text(layout % ('{"prompt": "Hi"}', '{"prompt": "Hi", "a": [' + "{}," * 20_000_000 + "{}]}"))

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (1_500_000_000,) * 2)

    done = job.infer("check", job.input.name, "--model", job.model, expect=3, preexec_fn=cap)
    assert "more than 4,000,000 values" in done.stdout + done.stderr
