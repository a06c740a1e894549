"""One job's results are another's rows."""

import pytest

from support.fakes import FAKE_MACHINERY

JUDGE = "--template", "{{ input.question }}: {{ text }}", "--keep", "input.question"


def answer(job, name, rows, *options, expect=0):
    job.write(rows)
    job.output = job.folder / name
    job.quick("--prompt-field", "question", *options, expect=expect)
    job.output = job.folder / "judged.jsonl"


@pytest.mark.parametrize("name", ["first.jsonl", "first.parquet"])
def test_a_row_that_failed_is_not_judged_until_it_has_been_mended(job, prompts, name):
    rows = [{"id": number, "question": question} for number, question in enumerate(["a", "", "c"])]
    answer(job, name, rows, "--n", 2, expect=3)
    assert "`text` is missing" in job.quick(*JUDGE, inputs=[name], expect=3)
    assert [bool(record["error"]) for record in job.records()] == [False, True, False]

    rows[1]["question"] = "b"
    answer(job, name, rows, "--n", 2)
    prompts.clear()
    job.quick(*JUDGE, inputs=[name])
    assert [prompt[:14] for prompt in prompts] == ["<s><|user|>b: "]
    assert [(record["id"], record["input"]) for record in job.records()] == [
        (row["id"], {"input.question": row["question"]}) for row in rows
    ]


def test_a_rows_samples_are_not_taken_for_repeated_ids_but_those_are_still_found(job):
    answer(job, "first.jsonl", [{"id": name, "question": "q"} for name in "aba"], "--n", 3)
    job.infer_inline("export", "first.jsonl", "samples.csv", "--per-sample", machinery=FAKE_MACHINERY)
    log = job.quick("--template", "{{ question }} {{ sample }}", inputs=["samples.csv"])
    assert "have the same id, and 2 more rows" in log
