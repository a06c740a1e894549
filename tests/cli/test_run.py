"""`infer run`, from rows to records."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from infer.engine.tokenizer.tokenizer import load_vocabulary
from support import oracle
from support.families import save_family
from support.models import SMOLLM, TOKENIZER, token

SAMPLES = Path(__file__).parents[2] / "sample_data"


@pytest.mark.parametrize("stride", [4, pytest.param(1, marks=pytest.mark.slow)], ids=["every fourth row", "whole"])
def test_the_sample_runs_on_smollm_and_agrees_with_transformers(job, smollm, stride):
    job.write((SAMPLES / "prompts.jsonl").read_text().splitlines()[::stride])
    load_vocabulary(smollm)  # here, where transformers is imported once for all tests
    job.model = SMOLLM
    log = job.run("--token-ids", "--dtype", "float32").stderr  # the type in which transformers is run
    rows, records = job.records("in.jsonl"), job.records()
    assert [(record["index"], record["input"]) for record in records] == list(enumerate(rows))
    assert "cpu kernels" in log or "triton kernels" in log
    assert "Paris" in records[0]["text"]
    tokenizer = oracle.reference_tokenizer(str(smollm))
    compared = 0
    for row, record in zip(rows, records, strict=True):
        chat = row.get("messages") or [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert record["prompt_tokens"] == len(prompt)
        if not row.get("temperature"):
            oracle.assert_greedy(smollm, prompt, record["token_ids"])
            compared += 1
    assert compared >= len(rows) - 2 > 0  # two of the sample's rows have a temperature


def test_a_record_has_the_documented_form(job, script):
    script({"<|assistant|>": "o", "o": "k"})
    job.write([{"id": "a", "prompt": "Hi", "topic": "x"}, '"Hi"', {"prompt_token_ids": [token("o")], "n": 2, "id": 7}])
    job.run_inline()
    answer = {"text": "ok", "finish_reason": "stop", "stop_reason": "</s>", "completion_tokens": 3}
    usual = {"prompt_tokens": 6, "error": None} | answer
    short = answer | {"text": "k", "completion_tokens": 2}
    assert job.records() == [
        usual | {"index": 0, "id": "a", "input": {"id": "a", "prompt": "Hi", "topic": "x"}},
        usual | {"index": 1, "id": None, "input": {"prompt": "Hi"}},
        usual | short | {"index": 2, "id": 7, "prompt_tokens": 1, "completion_tokens": 4, "samples": [short, short]}
        | {"input": {"prompt_token_ids": [token("o")], "n": 2, "id": 7}},
    ]  # fmt: skip
    status = job.status()
    counts = {"total": 3, "queued": 0, "running": 0, "swapped": 0, "finished": 3, "errors": 0}
    assert status.items() >= (counts | {"state": "finished", "prompt_tokens": 13, "completion_tokens": 10}).items()
    assert status["load_seconds"] > 0 < status["run_seconds"]


def test_bad_rows_get_error_records_with_true_line_numbers_and_the_job_goes_on(job):
    deep = '{"prompt": "a", "x": ' + "[" * 300 + "]" * 300 + "}"
    cases = [
        ({"prompt": "good", "big": 12345678901234567890123, "text": "\u2028"}, None),
        ({"prompt": ""}, "empty_prompt"),
        ({"prompt": "x" * 3000}, "prompt_too_long"),
        ({"prompt": "x" * 2_000_000}, "prompt_too_long"),
        ("null", "invalid_row"),
        ("[1]", "invalid_row"),
        ('{"prompt": "torn', "invalid_json"),
        ('{"prompt": "\\ud800"}', "invalid_json"),
        ('{"prompt": "a", "score": nan}', "invalid_json"),
        (deep, "row_too_deep"),
        ("[" * 100_000, "invalid_json"),
        ({"text": "a"}, "missing_prompt"),
        ({"prompt": 5}, "invalid_prompt"),
        ({"prompt": "a", "messages": [{"role": "user", "content": "a"}]}, "ambiguous_prompt"),
        ({"messages": [{"role": "user"}]}, "invalid_prompt"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "invalid_prompt"),
        ({"prompt_token_ids": [1, 10**30]}, "invalid_token"),
        ({"prompt": "a", "logit_bias": {"9999": 1}}, "invalid_token"),
        ({"prompt": "a", "n": 10**9}, "invalid_setting"),
        ({"prompt": "a", "temperature": "hot"}, "invalid_setting"),
        ({"prompt": "a", "min_tokens": 9, "max_tokens": 8}, "invalid_setting"),
        ({"prompt": "a", "response_format": {"type": "yaml"}}, "invalid_setting"),
        ({"prompt": "good", "temperature": None, "max_tokens": 2.0}, None),
    ]
    job.write(line for row, _ in cases for line in (row, ""))
    log = job.run_inline("--max-tokens", 3, expect=3).stderr
    records = job.records()
    assert [record["error"] and record["error"]["code"] for record in records] == [code for _, code in cases]
    for index, record in list(enumerate(records))[1:-1]:
        assert record["error"]["message"].startswith(f"in.jsonl line {2 * index + 1}: ")
        assert (record["text"], record["finish_reason"]) == (None, "error")
    assert records[0]["input"] == cases[0][0]
    assert "3004 tokens, and the context holds 2048" in records[2]["error"]["message"]
    assert "in.jsonl line 3" in log
    job.run_inline("--max-tokens", 3, "--max-errors", len(cases) - 3, expect=3)
    job.run_inline("--max-tokens", 3, "--max-errors", len(cases) - 2)
    job.run_inline("--max-tokens", 3, "--max-errors", "95%")


def test_a_rows_field_beats_the_option_which_beats_the_generation_config(job, script):
    script({}, otherwise="a")
    (job.model / "generation_config.json").write_text('{"max_new_tokens": 3}')
    rows = [{}, {"max_tokens": 7}, {"max_tokens": 7, "max_completion_tokens": 9}, {"max_token": 1}, {"max_tokens": 0}]
    job.write({"prompt": "x", "id": "same"} | row for row in rows)
    log = job.run_inline().stderr
    assert [record["completion_tokens"] for record in job.records()] == [3, 7, 9, 3, 0]
    assert "columns taken as settings: max_tokens, max_completion_tokens" in log
    assert "Did you mean the setting `max_tokens`" in log
    assert "in.jsonl line 1 and in.jsonl line 2 have the same id" in log
    log = job.run_inline("--max-tokens", 5, "--overwrite", "--stop", r"\n", "--n", 2, "--keep", "id").stderr
    assert [len(record["text"]) for record in job.records()] == [5, 7, 9, 5, 0]
    assert job.records()[0]["input"] == {"id": "same"}
    assert "not a newline" in log
    assert "greedy" in log


def test_a_data_set_takes_no_column_for_a_setting(job):
    job.write([{"key": "007", "question": "Hi", "n": 3, "labels": ["gold"]}])
    job.run_inline(
        "--prompt-field", "question", "--id-field", "key", "--system", "Be", "--max-tokens", 2, "--keep", "none"
    )
    (record,) = job.records()
    prompt = TOKENIZER.encode("<|system|>Be<|end|><|user|>Hi<|end|><|assistant|>").ids
    assert (record["id"], record["prompt_tokens"], record["input"], "samples" in record) == (
        "007",
        len(prompt),
        None,
        False,
    )


def test_parquet_gives_the_same_answers_as_jsonl_and_several_files_name_their_source(job):
    chat = [{"role": "system", "content": "Be", "name": "x"}, {"role": "user", "content": "Hi"}]
    rows = [{"id": 1, "prompt": "Hi", "temperature": 0.7, "seed": 3}, {"id": 2, "messages": chat, "stop": ["e"]}]
    job.write(rows)
    pq.write_table(pa.Table.from_struct_array(pa.array(rows)), job.folder / "in.parquet")
    job.run_inline("in.parquet", "-o", "out.parquet", "--max-tokens", 12, "--token-ids")
    records = pq.read_table(job.folder / "out.parquet").to_pylist()
    assert [record["token_ids"] for record in records[:2]] == [record["token_ids"] for record in records[2:]]
    assert [tuple(record["source"].values()) for record in records] == [
        (name, row) for name in ("in.jsonl", "in.parquet") for row in (0, 1)
    ]
    assert [record["input"]["id"] for record in records] == [1, 2, 1, 2]


def test_the_triton_kernels_run_a_job_without_a_gpu(job):
    pytest.importorskip("triton")
    job.write([{"prompt": "The first"}, {"prompt": "The second"}])
    options = ("--raw", "--kernels", "triton", "--dtype", "float32", "--max-tokens", 6, "--token-ids")
    log = job.run_inline(*options).stderr
    assert "triton kernels" in log
    for record in job.records():
        oracle.assert_greedy(job.model, TOKENIZER.encode(record["input"]["prompt"]).ids, record["token_ids"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--temperature", "-1"], "--temperature must be a number of at least 0"),
        (["--top-p", "nan"], "--top-p must be"),
        (["--min-tokens", "9", "--max-tokens", "8"], "--min-tokens is 9"),
        (["--time-limit", "90"], "3h50m"),
        (["--max-errors", "many"], "percentage"),
        (["--chat-template", "nowhere.jinja"], "readable"),
        (["--max-model-len", "99999"], "context is 2048"),
        (["--kernels", "magic"], "one of auto"),
        (["--device", "cuda:99"], "CUDA devices"),
        (["--model", "./nowhere"], "not a folder"),
        (["--prompt-field", "question"], "Its columns are: prompt, topic"),
        (["-o", "out.txt"], ".jsonl, .parquet, .csv"),
        (["-o", "in.jsonl"], "own output"),
        (["nowhere.jsonl", "-o", "out.jsonl"], "no input file nowhere.jsonl"),
        (["in.jsonl"], "say where the results go"),
    ],
)
def test_a_refusal_says_why_and_leaves_nothing_behind(job, arguments, message):
    job.write([{"prompt": "Hi", "topic": "x"}])
    assert message in job.run_inline(*arguments, expect=2).stderr
    assert list(job.folder.iterdir()) == [job.input]


def test_so_does_a_refusal_that_ends_the_engines_process(job):
    job.write([{"prompt": "Hi"}])
    assert "CUDA devices" in job.run("--device", "cuda:99", expect=2).stderr
    assert list(job.folder.iterdir()) == [job.input]


def test_max_model_len_may_go_as_far_as_a_rotary_scaling_reaches(job, tmp_path_factory):
    scaled = {"max_position_embeddings": 16, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}}
    job.model = save_family(tmp_path_factory.mktemp("scaled"), "qwen2", **scaled)
    job.write([{"prompt": "Hi", "ignore_eos": True, "stop_loops": False}])
    assert "64 tokens with its rotary scaling" in job.run_inline("--max-model-len", "65", expect=2).stderr
    job.run_inline("--max-model-len", "64", "--raw")
    (record,) = job.records()
    assert record["prompt_tokens"] + record["completion_tokens"] == 64


def test_a_file_in_another_format_than_its_name_says_is_refused(job):
    job.write(["id,prompt\n1,Hi"])
    log = job.run_inline(expect=2).stderr
    assert "in.jsonl line 1: it is not valid JSON" in log
    assert "--input-format" in log


def test_an_empty_file_is_a_finished_job_that_pins_nothing(job):
    job.write([])
    assert "0 rows" in job.infer_inline("check", "in.jsonl", "-m", job.model).stdout
    assert "no rows" in job.run_inline("--model", "./misspelt").stderr
    job.write([{"prompt": "Hi"}])
    job.run_inline("--max-tokens", 1)
    assert len(job.records()) == 1


def test_json_log_lines_are_all_json(job):
    """In a process of its own, since pytest would catch what a library prints or warns of."""
    job.write([{"prompt": "Hi"}, "null"])
    log = job.run("--log-format", "json", "--max-tokens", 2, expect=3).stderr
    events = [json.loads(line) for line in log.splitlines()]
    assert {"notice", "row_error"} < {event["event"] for event in events}
    assert (events[-1]["event"], events[-1]["finished"], events[-1]["errors"]) == ("summary", 2, 1)


def test_check_reports_on_the_rows_without_weights_and_writes_nothing(job, script):
    script({})
    (job.model / "model.safetensors").unlink()
    job.write([{"prompt": "abcdef"}, {"prompt": "abcdeg"}, {"prompt": ""}])
    report = job.infer_inline("check", "in.jsonl", "-m", job.model, "--top-k", 5, expect=3).stdout
    assert "2 good, 1 bad" in report
    assert "in.jsonl line 3" in report
    assert "<s><|user|>abcdef<|end|><|assistant|>" in report
    assert "Stop tokens: </s>, <|end|>" in report
    assert ["top_k", "5", "option"] in [line.split() for line in report.splitlines()]
    assert "Prompt tokens: 20" in report
    assert "35% of them, which leaves 13" in report
    assert list(job.folder.iterdir()) == [job.input]
    assert "safetensors" in job.run_inline(expect=2).stderr
