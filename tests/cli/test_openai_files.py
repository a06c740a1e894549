"""OpenAI's batch files on a real engine, logprobs in both record forms, and `infer run-batch`."""

import os
import signal

import pytest
import torch

from infer.cli import vllm_flags
from support.command import Workplace, children_of, sampled_tokens
from support.models import TOKENIZER, token
from support.openai import chat, completions, responses, validated


def test_logprobs_match_transformers_in_every_form(job):
    from transformers import AutoModelForCausalLM

    prompt = TOKENIZER.encode("<|user|>Hi<|end|><|assistant|>").ids
    included = ["message.output_text.logprobs"]
    requests = [
        chat(logprobs=True, top_logprobs=3),
        completions(prompt=prompt, logprobs=3),
        responses(include=included, top_logprobs=3),
    ]
    job.write([{"prompt": "Hi", "logprobs": 3}, *requests, chat(logprobs=False), {"prompt": "Hi", "n": 2}, "null"])
    job.run_inline("--max-tokens", 6, "--ignore-eos", "--logprobs", 0, "--token-ids", "--dtype", "float32", expect=3)
    plain, *replies, several, bad = job.records()

    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([prompt + plain["token_ids"]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    assert [entry["id"] for entry in plain["logprobs"]] == plain["token_ids"]
    for entry, row in zip(plain["logprobs"], expected, strict=True):
        assert list(entry) == ["token", "id", "logprob", "top"]
        assert [each["id"] for each in entry["top"]] == row.topk(3).indices.tolist()
        for each in (entry, *entry["top"]):
            assert each["logprob"] == pytest.approx(row[each["id"]].item(), abs=1e-3)
            assert each["token"] == TOKENIZER.decode([each["id"]], skip_special_tokens=False)

    in_chat, in_completion, in_response, unasked = map(validated, replies)
    ours = [[each["logprob"] for each in (entry, *entry["top"])] for entry in plain["logprobs"]]
    for entries in (in_chat.choices[0].logprobs.content, in_response.output[0].content[0].logprobs):
        assert [[each.logprob for each in (entry, *entry.top_logprobs)] for entry in entries] == ours
    parallel = in_completion.choices[0].logprobs
    assert [
        [own, *top.values()] for own, top in zip(parallel.token_logprobs, parallel.top_logprobs, strict=True)
    ] == ours
    assert unasked.choices[0].logprobs is None
    assert [[entry["top"] for entry in sample["logprobs"]] for sample in several["samples"]] == [[[]] * 6] * 2
    assert bad["logprobs"] is None


def test_replies_tell_how_an_answer_ended_and_keep_what_is_asked_for(job, script):
    script({"<|assistant|>": "a", "a": "<|other|>", "<|other|>": "b", "b": "c", "x": "y", "y": "x"})
    job.write(
        [
            chat(),
            chat(stop="c", include_stop_str_in_output=True),
            chat(stop="c", skip_special_tokens=False),
            chat(skip_special_tokens=False, include_stop_str_in_output=True),
            chat(stop_token_ids=[token("b")], include_stop_str_in_output=True),
            chat(include_stop_str_in_output=True, logprobs=True, return_tokens_as_token_ids=True),
            completions(prompt="x"),
            completions(prompt="a", logprobs=0),
            responses(metadata={"k": "v"}),
        ]
    )
    job.run_inline()
    *chats, loop, scored, response = map(validated, job.records())
    texts = ["abc", "abc", "a<|other|>b", "a<|other|>bc</s>", "ab", "abc"]
    assert [(body.choices[0].message.content, body.choices[0].finish_reason) for body in chats] == [
        (text, "stop") for text in texts
    ]
    assert chats[5].choices[0].logprobs.content[0].token == f"token_id:{token('a')}"
    assert (loop.choices[0].finish_reason, loop.choices[0].stop_reason) == ("length", "repetition")
    assert scored.choices[0].logprobs.tokens == ["<|other|>", "b", "c", "</s>"]
    assert (response.status, response.output_text, response.metadata) == ("completed", "abc", {"k": "v"})


@pytest.fixture(scope="module")
def long_answers(tmp_path_factory, tiny):
    job = Workplace(tmp_path_factory.mktemp("scored"), tiny)
    long = {"max_tokens": 300, "temperature": 1, "ignore_eos": True}
    rows = [{"prompt": "Hi", "logprobs": 2, "n": 2} | long, completions(prompt=["a", "b"], logprobs=1, **long)]
    job.write(rows)
    job.run_inline("--seed", 1, "--device", "cpu")
    return rows, job.output.read_bytes()


@pytest.mark.slow
def test_logprobs_outlast_a_crashed_engine_and_a_stop_and_nothing_is_drawn_twice(job, long_answers):
    rows, unbroken = long_answers
    job.write(rows)
    process = job.start("--seed", 1, "--device", "cpu", faults={"delay": 0.02})
    job.wait_for_status(lambda status: status.completion_tokens > 40)
    (engine,) = children_of(process.pid)
    os.kill(engine, signal.SIGKILL)
    job.wait_for_status(lambda status: status.phase == "restarting the engine")
    before = job.status()["completion_tokens"]
    job.wait_for_status(lambda status: status.phase == "generating" and status.completion_tokens > before + 40)
    process.terminate()
    assert process.wait() == 75
    saved, trace = job.status()["completion_tokens"], job.folder / "trace"
    job.infer_inline("resume", job.output, "--device", "cpu", faults={"trace": str(trace)})
    assert sampled_tokens(trace) == 4 * 300 - saved
    assert job.output.read_bytes() == unbroken


def test_run_batch_takes_vllms_flags_and_is_the_same_job_as_run(job):
    job.write([chat(model="a", max_tokens=3), chat(model="b", max_tokens=3)])
    flags = "--served-model-name a b --dtype=float --max_model_len 1k -tp 1 --enable-prefix-caching --port 80 --seed -1"
    command = ["run-batch", "-i", job.input, "--output-file", job.output, "--model", job.model, *flags.split()]
    log = job.infer_inline(*command, "--generation-config", "vllm").stderr
    assert "no effect: --enable-prefix-caching, --port" in log
    assert "context 1,000" in log
    assert "requests name the model" not in log
    assert [validated(reply).model for reply in job.records()] == ["a", "a"]
    same = ["--served-model-name", "a", "--served-model-name", "b", "--generation-config", "none"]
    assert "already finished" in job.run_inline(*same).stderr
    assert "--pipeline-parallel-size 2 is not supported" in job.infer_inline(*command, "-pp", 2, expect=2).stderr
    assert vllm_flags.translate(["-dp", "4"], {"--workers"}.__contains__).arguments == ["--workers", "4"]
    assert "--no-such-flag" in job.infer_inline(*command, "--no-such-flag", expect=2).stderr


@pytest.mark.parametrize(
    ("typed", "arguments"),
    [
        (["--stop", "--host", "--ignore_eos"], ["--stop", "--host", "--ignore-eos"]),
        (["--stop=a_b=c", "--no-enable-prefix-caching", "--max-model-len", "auto"], ["--stop", "a_b=c"]),
        (["--max-model-len=2K", "--dtype", "half"], ["--max-model-len", "2048", "--dtype", "float16"]),
        (["--override-generation-config", '{"max_new_tokens": 5, "top_p": 0.5}'], ["--max-tokens=5", "--top-p=0.5"]),
    ],
)
def test_vllms_flags_are_translated_and_values_are_left_alone(typed, arguments):
    translation = vllm_flags.translate(typed, lambda name: name == "--stop")
    assert (translation.arguments, translation.refused) == (arguments, [])


def test_a_flag_of_vllms_that_infer_lacks_is_passed_over_or_refused_with_advice():
    def translate(typed):
        return vllm_flags.translate(["--model", "m", *typed.split()], lambda name: name == "--model")

    passed = translate("--tokenizer m -O3 --guided-decoding-backend xgrammar")
    assert (passed.arguments, len(passed.no_effect), passed.refused) == (["--model", "m"], 3, [])
    assert translate("--hf_token secret").refused == ["--hf-token is not supported. Set HF_TOKEN"]
    assert "the model's own" in translate("--tokenizer other").refused[0]
