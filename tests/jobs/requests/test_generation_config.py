"""Every key of generation_config.json that shapes an answer is honoured, as transformers has it, or named."""

import json
import math

import pytest

from infer.engine.core.generation_config import HONOURED, UNSUPPORTED
from support import models, oracle
from support.models import token
from support.talkers import answers

PROMPT = [5, 6, 7]
SHAPES_NO_ANSWER = (  # how such keys begin
    *("_", "output_", "assistant_", "num_assistant", "cache_", "transformers_version", "use_", "max_cache"),
    *("return_dict", "is_assistant", "prompt_lookup", "max_matching", "target_", "speculation_type", "compile_"),
    *("disable_compile", "continuous_batching", "low_memory", "prefill_chunk_size", "pad_token", "bos_token"),
    *("decoder_start", "renormalize_logits", "remove_invalid_values"),
)


def generating(job, **keys):
    (job.model / "generation_config.json").write_text(json.dumps(keys))


def test_every_key_that_transformers_has_is_accounted_for():
    from transformers import GenerationConfig

    keys = {name for name in vars(GenerationConfig()) if not name.startswith(SHAPES_NO_ANSWER)}
    assert keys - HONOURED.keys() - UNSUPPORTED.keys() == {"do_sample", "eos_token_id"}


def test_suppressed_and_biased_tokens_are_as_in_transformers(job, tmp_path):
    job.model = models.random_model(tmp_path / "model")
    keys, expected = {"max_new_tokens": 12}, []

    def add(**more):
        keys.update(more)
        expected.append(oracle.generate(job.model, PROMPT, eos_token_id=None, **keys))
        return expected[-1]

    latest = add()
    latest = add(begin_suppress_tokens=[latest[0], latest[3]])
    latest = add(suppress_tokens=[latest[1], 10**6])
    latest = add(bad_words_ids=[[latest[2]], [PROMPT[-1], latest[0]]])
    latest = add(bad_words_ids=[*keys["bad_words_ids"], latest[2:5]])
    latest = add(sequence_bias=[[latest[5:7], -math.inf], [[latest[7], 9], 50.0], [[40], 2.5]])
    assert len(set(map(tuple, expected))) == len(expected)
    generating(job, **keys)
    rows = [{"prompt_token_ids": PROMPT}]
    assert answers(job, rows, token_ids=True, ignore_eos=True)[0]["token_ids"] == latest
    options = {"generation_config": "none", "max_tokens": 12}
    assert answers(job, rows, "none.jsonl", token_ids=True, ignore_eos=True, **options)[0]["token_ids"] == expected[0]


def test_the_models_settings_meet_a_rows_own(job, script):
    script({"1": "a", "2": "b", "b": "c", "c": "d", "3": "</s>"})
    ends = {"eos_token_id": token("</s>"), "bad_words_ids": [[token("</s>")]]}
    keys = {"min_new_tokens": 2, "stop_strings": ["d"], "sequence_bias": [[[token("x")], 1.0]]}
    generating(job, suppress_tokens=[token("a")], **keys, **ends)
    cases = [
        ({"prompt": "1"}, "xx"),
        ({"prompt": "1", "logit_bias": {token("a"): 100}}, "xx"),
        ({"prompt": "1", "suppress_tokens": []}, "ax"),
        ({"prompt": "1", "guided_regex": "a{3}", "logprobs": 0, "temperature": 1}, "aaa"),
        ({"prompt": "2"}, "bc"),
        ({"prompt": "3", "max_tokens": 1}, "x"),
        ({"prompt": "3", "min_tokens": 0}, ""),
    ]
    records = answers(job, [row for row, _ in cases], raw=True, max_tokens=9)
    assert [record["text"] for record in records] == [text for _, text in cases]
    (record,) = answers(job, [{"prompt": "2"}], "regex.jsonl", regex="d", max_tokens=1)
    assert record["text"] == "d"


def test_keys_that_are_not_honoured_are_named(job, tmp_path):
    job.model = models.random_model(tmp_path / "model")
    job.write([{"prompt": "a"}])
    idle = {"num_beams": 1, "typical_p": 1.0, "max_length": 2048, "token_healing": False, "use_cache": True}
    generating(job, **idle)
    assert "ignored" not in job.quick()
    generating(job, **idle | {"no_repeat_ngram_size": 3, "max_length": 20, "forced_bos_token_id": 0})
    assert "ignored: no_repeat_ngram_size, max_length, forced_bos_token_id" in job.quick("-o", "named.jsonl")
    assert "ignored" not in job.quick("-o", "none.jsonl", "--generation-config", "none")


@pytest.mark.parametrize("keys", [{"bad_words_ids": [3]}, {"sequence_bias": [[[3], "1"]]}, {"sequence_bias": {"3": 1}}])
def test_a_malformed_key_is_refused_with_advice_that_works(job, tmp_path, keys):
    job.model = models.random_model(tmp_path / "model")
    generating(job, **keys)
    job.write([{"prompt": "a"}])
    assert f"{next(iter(keys))} must be a list of" in job.quick(expect=2)
    job.quick("--generation-config", "none")


def test_a_stale_eos_in_the_config_ends_no_answer(job, script):
    script({"1": "#", "#": "a", "a": "<|other|>", "2": "<|system|>"}, eos_token_id=[token("#"), token("<|system|>")])
    generating(job, eos_token_id=token("<|other|>"))
    records = answers(job, [{"prompt": digit} for digit in "12"], raw=True)
    assert [(record["text"], record["stop_reason"]) for record in records] == [("#a", "<|other|>"), ("", "<|system|>")]
