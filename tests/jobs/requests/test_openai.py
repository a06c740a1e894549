"""OpenAI's batch files in and out, on the fake engine. tests/cli/test_openai_files.py has those with real answers."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer
from tokenizers.decoders import Fuse
from tokenizers.models import WordLevel

from infer.engine.core.errors import Refusal
from infer.engine.core.request import Completion, tokens_of
from infer.engine.core.sampling_params import SamplingParams
from infer.jobs import reading
from infer.jobs.core.tool_spec import ToolSpec
from infer.jobs.outputs.samples import SampleMaker
from infer.jobs.requests.parsed_row import RequestOptions
from infer.jobs.requests.resolve_params import ResolvedParams
from infer.jobs.requests.tokenized_row import TokenizedRow
from support import models
from support.models import token
from support.openai import HI, body_of, chat, completions, responses, validated
from support.parrot import parser_for

ASKED = "<s><|user|>Hi<|end|><|assistant|>"


def test_the_three_endpoints_give_the_answer_that_a_plain_row_gets(job):
    parts = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}]
    requests = [
        chat(),
        completions(prompt=ASKED),
        responses(),
        responses(input=parts),
        chat() | {"url": "/chat/completions"},
    ]
    job.write([{"prompt": "Hi"}, *(request | {"custom_id": f"r{n}"} for n, request in enumerate(requests, 1))])
    plain, *replies = job.fake_run()
    first, second, third, fourth, fifth = map(validated, replies)
    texts = [first.choices[0].message.content, second.choices[0].text, third.output_text, fourth.output_text]
    assert [*texts, fifth.choices[0].message.content] == [plain["text"]] * 5
    assert [(reply["id"], reply["custom_id"]) for reply in replies] == [
        (f"batch_req_{n}", f"r{n}") for n in range(1, 6)
    ]
    assert (first.usage.prompt_tokens, first.usage.total_tokens, third.usage.total_tokens) == (6, 10, 10)
    assert (first.choices[0].finish_reason, third.incomplete_details.reason) == ("length", "max_output_tokens")


def test_vllms_fields_are_settings_wherever_they_stand(job):
    settings = {"temperature": 0.9, "top_k": 5, "min_p": 0.1, "repetition_penalty": 1.2, "seed": 4, "n": 2}
    job.write(
        [
            {"prompt": "Hi", "max_tokens": 7} | settings,
            chat(max_completion_tokens=7, **settings),
            chat(max_tokens=7, extra_body=settings),
        ]
    )
    plain, *replies = job.fake_run()
    for reply in replies:
        assert [choice.message.content for choice in validated(reply).choices] == [s["text"] for s in plain["samples"]]


def test_prompts_are_made_as_the_body_says(job, prompts):
    begun = [*HI, {"role": "assistant", "content": "So"}]
    (job.folder / "t.jinja").write_text(
        json.loads((job.model / "tokenizer_config.json").read_text())["chat_template"] + "{{ cue }}"
    )
    cases = [
        (chat(messages=begun), f"{ASKED}So<|end|><|assistant|>"),
        (chat(messages=begun, continue_final_message=True, add_generation_prompt=False, echo=True), f"{ASKED}So"),
        (chat(add_generation_prompt=False), "<s><|user|>Hi<|end|>"),
        (chat(chat_template_kwargs={"cue": "!"}), f"{ASKED}!"),
        (chat(messages=[{"role": "user", "content": "abcdef"}], truncate_prompt_tokens=6), ASKED.replace("Hi", "ef")),
        (completions(), "<s>Hi"),
        (completions(add_special_tokens=False, echo=True), "Hi"),
        (completions(prompt="abcdef", truncate_prompt_tokens=3, truncation_side="right"), "<s>ab"),
        (responses(instructions="Be"), "<s><|system|>Be<|end|><|user|>Hi<|end|><|assistant|>"),
        (responses(input="x" * 3000, truncation="auto"), ASKED.replace("Hi", "x" * 2040)),
    ]
    job.write(request for request, _ in cases)
    bodies = list(map(validated, job.fake_run(chat_template="t.jinja")))
    assert prompts == [prompt for _, prompt in cases]
    assert (bodies[1].choices[0].message.content[:-4], bodies[6].choices[0].text[:-4]) == ("So", "Hi")


def test_several_prompts_in_one_request_are_numbered_prompt_by_prompt(job):
    ids = [[token("a")], [token("b"), token("c")]]
    job.write(
        [
            completions(prompt=["a", "bc"], n=2, temperature=0, add_special_tokens=False, echo=True),
            completions(prompt=ids, return_token_ids=True),
            *(completions(prompt=each) for each in ids),
        ]
    )
    both, by_ids, *alone = map(validated, job.fake_run())
    a, bc = (body.choices[0].text for body in alone)
    assert [(choice.index, choice.text) for choice in both.choices] == list(enumerate(["a" + a] * 2 + ["bc" + bc] * 2))
    assert [(choice.text, choice.prompt_token_ids) for choice in by_ids.choices] == [(a, ids[0]), (bc, ids[1])]
    assert by_ids.choices[0].token_ids == list(map(token, a))
    assert (both.usage.prompt_tokens, both.usage.completion_tokens) == (3, 16)


def test_equal_prompts_in_one_request_get_independent_samples(job):
    job.write([completions(prompt=["a"] * 3, n=2, temperature=1, max_tokens=8)])
    assert len({choice.text for choice in validated(job.fake_run()[0]).choices}) == 6


FAULTS = [
    (chat(bad_words=["a"]), "unsupported_field", "`bad_words` is not supported"),
    (chat(functions=[{"name": "f"}]), "unsupported_field", "--ignore-field functions"),
    (chat(extra_body={"allowed_token_ids": [1]}), "unsupported_field", "`allowed_token_ids`"),
    (chat(temprature=0, audio={}), "unsupported_field", "Did you mean `temperature`"),
    (responses(prompt_logprobs=0), "unsupported_field", "`prompt_logprobs` is not supported for /v1/responses"),
    (chat(chat_template="{{ 1 }}"), "unsupported_field", "`chat_template`"),
    (completions(tools=[{"name": "f"}]), "unsupported_field", "`tools`"),
    (completions(suffix="end"), "unsupported_field", "`suffix`"),
    (responses(text={"format": {"type": "json_schema"}}), "invalid_setting", "must be"),
    (responses(n=2), "unsupported_field", "`n`"),
    (responses(input=[{"type": "computer_call"}]), "invalid_prompt", "computer_call"),
    (responses(input=[{"role": "user", "content": [{"type": "input_image"}]}]), "invalid_prompt", "an image"),
    (chat(logprobs=False, top_logprobs=2), "invalid_setting", "`logprobs` must be true"),
    (completions(prompt=["a"] * 2000, n=9), "invalid_setting", "over 16,384 answers"),
    (chat(temperature=-1), "invalid_setting", "temperature must be"),
    (chat(continue_final_message=True, add_generation_prompt=True), "invalid_setting", "both"),
    (chat(messages=None), "missing_prompt", "`messages`"),
    (completions(prompt=["a", "x" * 3000]), "prompt_too_long", "3001 tokens"),
    (chat() | {"url": "/v1/embeddings"}, "unsupported_endpoint", "/v1/embeddings"),
    (chat() | {"method": "GET"}, "invalid_request", "POST"),
    (chat() | {"body": None}, "invalid_request", "`body`"),
    ({"custom_id": "r"}, "missing_prompt", ""),
    ('{"custom_id": "torn', "invalid_json", "not valid JSON"),
]


def test_a_request_that_cannot_be_honoured_gets_an_error_reply_that_says_why(job):
    job.write([chat(), *(request for request, _, _ in FAULTS)])
    good, *replies = job.fake_run()
    assert (good["error"], job.ended.errors) == (None, len(FAULTS))
    for line, (reply, (_, code, message)) in enumerate(zip(replies, FAULTS, strict=True), 2):
        error = validated(reply)
        assert (reply["response"]["status_code"], error.code, reply["error"]["code"]) == (400, code, code)
        assert error.message.startswith(f"in.jsonl line {line}: ")
        assert message in error.message
    assert "in.jsonl line 2, and any request like it, will be an error: `bad_words`" in job.said()


def test_what_has_no_effect_is_said_once_and_what_asks_for_nothing_is_fine(job):
    idle = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "stop": None, "top_p": 0}
    job.write(
        [chat(model="gpt-4o", user="u", stream=False, **idle) | {"team": "x"}] * 3
        + [chat(model="ours", guided_regex="a")]
    )
    bodies = list(map(validated, job.fake_run(ignore_field="guided_regex", served_model_name="ours")))
    assert {body.model for body in bodies} == {"ours"}
    assert job.said().count("gpt-4o") == 1
    assert f"requests name the model gpt-4o. All are answered by {job.model}" in job.said()
    assert "have no effect: user, stream, team, guided_regex\n" in job.said()


def test_requests_in_parquet_whose_bodies_are_padded_with_nulls_give_the_same_replies(job):
    requests = [
        chat(stop=["zz"], response_format={"type": "text"}),
        completions(max_tokens=2),
        responses(instructions="Be"),
    ]
    job.write(requests)
    pq.write_table(pa.Table.from_struct_array(pa.array(requests)), job.folder / "in.parquet")
    assert job.fake_run("in.parquet", output="other.jsonl") == job.fake_run()


def test_a_file_of_replies_is_known_for_the_jobs_own_and_can_be_exported_flat(job, prompts):
    job.write([chat(n=2), "torn"])
    whole = job.fake_run()
    output = job.folder / "out.jsonl"
    output.write_bytes(output.read_bytes()[:-9])
    assert job.fake_run() == whole
    assert (len(prompts), "edited" in job.said()) == (1, False)
    reading.export(output, job.folder / "flat.jsonl", job.told, per_sample=True)
    flat = [(record["id"], record["sample"], record["text"]) for record in job.records("flat.jsonl")]
    assert flat == [("r", c["index"], c["message"]["content"]) for c in body_of(whole[0])["choices"]] + [
        (None, 0, None)
    ]
    output.write_text('{"id": "batch_req_0", "custom_id": "theirs"}\n')
    with pytest.raises(Refusal, match="not this job's"):
        job.fake_run()


def test_a_table_of_web_pages_is_not_taken_for_requests(job):
    job.write([{"url": "/about", "body": "About us"}])
    with pytest.raises(Refusal, match="Its columns are: url, body"):
        job.fake_run()


def test_requests_that_will_not_get_what_they_expect_are_told_of_once(job):
    expecting = [chat(n=2), chat(top_p=0.9), chat(model="gpt-4o", logit_bias={"5": -100}), responses(input="x" * 99)]
    job.write([chat(n=2, top_p=0.9, temperature=1, logit_bias={"5": 1}), *expecting * 2])
    job.fake_run(truncate="left", max_model_len=64, temperature=0)
    assert [
        message.partition(".jsonl ")[2][:44]
        for message in job.told.messages
        if "same id" not in message and " line " in message
    ] == [
        "line 4 has a `logit_bias` for another model,",
        "line 2, and any row like it: `n` 2 with gree",
        "line 3, and any row like it: `top_p` 0.9 wit",
        "line 5 is the first row that is cut to fit",
    ]


def test_a_responses_verbosity_is_a_hint_as_a_chats_is(job):
    job.write([responses(text={"format": {"type": "text"}, "verbosity": "medium"})])
    assert job.fake_run()[0]["error"] is None
    assert "have no effect: verbosity" in job.said()


def test_text_with_special_tokens_ends_at_the_first_stop_string_of_a_token_that_holds_two():
    tokenizer = Tokenizer(WordLevel({"a": 0, ";;": 1}, "a"))
    tokenizer.decoder = Fuse()
    options = RequestOptions(skip_special_tokens=False)
    row = TokenizedRow(
        0,
        (),
        "",
        1,
        0,
        ResolvedParams(SamplingParams(), parser_for(models.TEMPLATE)[0]),
        ToolSpec(),
        None,
        {},
        options=options,
    )
    completion = Completion(0, 0, tokens_of([0, 1]), "a", "stop", ";", None)
    assert SampleMaker(tokenizer, False).make(row, tokens_of([0]), completion)["text"] == "a"
