"""Chat templates, seeds, stop conditions and small caches, through the command line."""

import json

from support.models import TEMPLATE, token


def test_the_template_is_applied_the_seed_is_printed_and_counts_are_exact(job):
    job.write([{"prompt": "Tell me"}] * 8)
    options = ("--temperature", 1, "--min-tokens", 128, "--max-tokens", 128, "--token-ids")
    log = job.run_inline(*options).stderr
    seed, records = job.status()["seed"], job.records()
    assert "applying the model's chat template" in log
    assert f"seed {seed}" in log
    assert "temperature 1.0" in log
    assert {(record["completion_tokens"], len(record["token_ids"])) for record in records} == {(128, 128)}
    assert len({record["text"] for record in records}) == 8
    job.run_inline(*options, "--seed", seed, "-o", "again.jsonl", "--limit", 3)
    job.run_inline(*options, "-o", "again.jsonl")
    assert (job.folder / "again.jsonl").read_bytes() == job.output.read_bytes()


def test_any_n_finishes_on_a_cache_that_holds_one_sequence(job):
    rows = [{"prompt": "x" * 40, "n": 23, "max_tokens": 50}, {"prompt": "x"}, {"prompt": "x" * 200}]
    job.write([*rows, {"prompt": "behind", "max_tokens": 3}])
    job.run_inline("--raw", "--kv-cache-tokens", 100, "--temperature", 1, "--ignore-eos", expect=3)
    many, endless, huge, behind = job.records()
    assert [sample["completion_tokens"] for sample in many["samples"]] == [50] * 23
    assert (endless["finish_reason"], endless["stop_reason"], endless["completion_tokens"]) == (
        "length",
        "kv_cache",
        98,
    )
    assert "201 tokens, and the whole KV cache holds 100" in huge["error"]["message"]
    assert behind["completion_tokens"] == 3
    assert job.status()["swap_outs"] > 0


def test_a_model_that_would_never_stop_is_stopped(job, script):
    script(
        {"1": "<|end|>", "2": "<|other|>", "3": "z", "4": "y", "5": "x", "x": "w", "w": "x"},
        otherwise="a",
        eos_token_id=token("z"),
    )
    (job.model / "generation_config.json").write_text(json.dumps({"eos_token_id": [token("y")]}))
    rows = [{"prompt": digit} for digit in "12345"] + [{"prompt": "5", "no_stop_loops": True}]
    job.write([*rows, {"prompt": "5", "max_tokens": 9}])
    log = job.run_inline("--raw", "--max-model-len", 600).stderr
    assert [(record["finish_reason"], record["stop_reason"]) for record in job.records()] == [
        *[("stop", "<|end|>"), ("repetition", None), ("stop", "z"), ("stop", "y"), ("repetition", None)],
        *[("length", "context"), ("length", "max_tokens")],
    ]
    assert job.records()[5]["completion_tokens"] == 598
    assert "infer retry in.results.jsonl --finish-reason length" in log
    assert "infer retry in.results.jsonl --finish-reason repetition" in log

    (job.folder / "other.jinja").write_text(TEMPLATE.replace("<|end|>", "<|other|>"))
    job.run_inline("--raw", "--chat-template", "other.jinja", "--overwrite", "--limit", 2)
    assert [record["stop_reason"] for record in job.records()] == [None, "<|other|>"]


def test_stop_strings_end_the_text_just_before_them(job, script):
    script({"<|assistant|>": "a", "a": "STOPX", "STOPX": "b", "b": "<|other|>", "<|other|>": "c"})
    job.write({"prompt": "x", "stop": stop} for stop in ("TOP", ["Xb"], "<|other|>", None))
    job.run_inline("--stop", "c", "--stop", "never")
    assert [(record["text"], record["stop_reason"]) for record in job.records()] == [
        ("aS", "TOP"), ("aSTOP", "Xb"), ("aSTOPXb", "<|other|>"), ("aSTOPXb", "c")
    ]  # fmt: skip


def test_one_chat_in_three_forms_gets_the_same_tokens(job):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    chats = [{"messages": [{"role": "user", "content": content}]} for content in ("Hello", parts)]
    job.write([*chats, {"prompt": "Hello"}, {"prompt": "<s><|user|>Hello<|end|><|assistant|>"}])
    job.run_inline("--max-tokens", 16, "--token-ids")
    assert len({tuple(record["token_ids"]) for record in job.records()}) == 1
    assert {record["prompt_tokens"] for record in job.records()} == {9}


def test_seeded_rows_get_the_same_tokens_however_they_are_batched(job):
    job.write({"prompt": f"Row {i}" * (i % 5 + 1), "seed": i, "n": 4 if i == 0 else 1} for i in range(32))
    arrangements = {"together": [], "alone": ["--max-num-seqs", 1], "cramped": ["--kv-cache-tokens", 96]}
    for name, options in arrangements.items():
        job.run_inline(
            "--temperature", 1, "--max-tokens", 24, "--token-ids", "--device", "cpu", "-o", f"{name}.jsonl", *options
        )
    assert job.records("together.jsonl") == job.records("alone.jsonl") == job.records("cramped.jsonl")
    assert len({sample["text"] for sample in job.records("alone.jsonl")[0]["samples"]}) == 4


def test_a_template_that_prints_the_date_keeps_the_first_days(job):
    (job.folder / "dated.jinja").write_text("{{ strftime_now('%Y-%m-%d %H:%M:%S.%f') }}" + TEMPLATE)
    job.write([{"prompt": "Today?"}] * 2)
    options = ("--chat-template", "dated.jinja", "--max-tokens", 30, "--ignore-eos")
    job.run_inline(*options, "--limit", 1, env={"TZ": "WEST+12"})
    job.run_inline(*options, env={"TZ": "EAST-14"})
    first, second = job.records()
    assert first["text"] == second["text"]
