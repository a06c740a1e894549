"""Schemas, labels and scores as jobs and rows ask for them, in both forms of record."""

import json
import math
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest

from infer.engine.core.errors import Refusal
from infer.jobs.runtime import window
from support import oracle
from support.models import TOKENIZER
from support.openai import body_of, chat, completions, responses, validated
from support.talkers import answers, talker

SCHEMA = {"type": "object", "properties": {"n": {"enum": [7]}}, "required": ["n"]}
WRAPPED = {"name": "x", "strict": True, "schema": SCHEMA}
SPELLINGS = [
    ({"response_format": {"type": "json_schema", "json_schema": WRAPPED}}, '{"n": 7}'),
    ({"response_format": json.dumps({"type": "json_schema", "json_schema": WRAPPED})}, '{"n": 7}'),
    ({"response_format": {"type": "json_object"}}, "{.*"),
    ({"response_format": {"type": "text"}, "guided_json": json.dumps(SCHEMA)}, '{"n": 7}'),
    ({"structured_outputs": {"json": SCHEMA, "regex": None}}, '{"n": 7}'),
    ({"structured_outputs": {"regex": "[12]"}}, "[12]"),
    ({"structured_outputs": {"choice": ["up", "down"]}}, "up|down"),
    ({"structured_outputs": {"grammar": 'root ::= "g"'}}, "g"),
    ({"guided_regex": "123"}, "123"),
    ({"guided_choice": ["up"]}, "up"),
    ({"labels": ["up", "down"]}, "up|down"),
    ({}, "the job's"),
    ({"response_format": {"type": "text"}}, "(?!the job's).*"),
]


def test_each_spelling_of_a_form_beats_the_jobs_in_rows_and_in_requests(job):
    rows = [each for fields, _ in SPELLINGS for each in ({"prompt": "Hi"} | fields, chat(**fields))]
    *records, response = answers(
        job, [*rows, responses(text={"format": {"type": "json_schema"} | WRAPPED})], regex="the job's", max_tokens=12
    )
    for (_, pattern), record, reply in zip(SPELLINGS, records[::2], records[1::2], strict=True):
        assert re.fullmatch(pattern, record["text"], re.DOTALL)
        assert validated(reply).choices[0].message.content == record["text"]
    assert validated(response).output_text == '{"n": 7}'


FAULTS = [
    ({"response_format": {"type": "yaml"}}, "response_format must be"),
    ({"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}}, "response_format must be"),
    ({"structured_outputs": {"regex": "a", "whitespace_pattern": " *"}}, "just one of"),
    ({"guided_json": "schema.json"}, "guided_json must be a JSON schema"),  # a row never names a file
    ({"guided_json": {"type": "array", "uniqueItems": True}}, "cannot be enforced"),
    ({"guided_regex": "(a"}, "unclosed group"),
    ({"guided_grammar": "root ::= ("}, "cannot be enforced"),
    ({"guided_regex": "a", "labels": ["a", "b"]}, "both say"),
    ({"structured_outputs": {"choice": []}}, "no answer at all"),
    ({"guided_choice": "yes, no"}, "must be a list"),
    ({"labels": "positive"}, "2 to 1,024 different strings"),
    ({"labels": ["a", "a"]}, "2 to 1,024 different strings"),
    ({"labels": [1, 0]}, "--no-row-settings"),
    ({"labels": ["a", "b"], "n": 2}, "not sampled"),
    ({"labels": ["a", "b" * 60]}, "the context holds 64"),
    ({"prompt_logprobs": 21}, "from 0 to 20"),
]


def test_a_form_that_cannot_be_had_is_the_rows_error(job):
    (job.folder / "schema.json").write_text(json.dumps(SCHEMA))
    job.write([{"prompt": "Hi"} | fields for fields, _ in FAULTS])
    for record, (_, said) in zip(job.fake_run(max_model_len=64), FAULTS, strict=True):
        assert said in record["error"]["message"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"json_schema": "absent.json"}, "--json-schema names absent.json, which cannot be read"),
        ({"json_schema": "{'type': 'string'}"}, "--json-schema is not valid JSON"),
        ({"json_schema": {"not": {"type": "null"}}}, "--json-schema cannot be enforced"),
        ({"regex": "a\\b"}, "--regex cannot be enforced"),
        ({"labels": ["only"]}, "--label must be 2 to"),
        ({"labels": ["a", "b"], "regex": "a"}, "both say"),
        ({"tool_choice": "required"}, "--tool-choice is required, but there are no tools"),
    ],
    ids=str,
)
def test_the_jobs_own_is_refused_before_any_work(job, options, said):
    job.write([{"prompt": "Hi"}])
    with pytest.raises(Refusal, match=re.escape(said)):
        job.fake_run(**options)
    assert [path.name for path in job.folder.iterdir()] == ["in.jsonl"]


def test_columns_that_only_look_like_forms_stay_data(job):
    row = {"prompt": "Hi", "label": "positive", "regex": "a+", "json_schema": "{}"}
    job.write([row, {"prompt": "Hi"}])
    first, second = job.fake_run()
    assert (first["input"], first["text"]) == (row, second["text"])
    assert re.findall("the column `(.*?)`", job.said()) == ["regex", "json_schema"]


def test_schemas_in_a_parquet_column_lose_their_padding(job):
    other = {"type": "object", "properties": {"s": {"const": "x"}, "n": {"type": "null"}}, "required": ["s", "n"]}
    padded = pa.array([{"prompt": "Hi", "guided_json": each} for each in (SCHEMA, other)]).to_pylist()
    assert [json.loads(record["text"]) for record in answers(job, padded)] == [{"n": 7}, {"s": "x", "n": None}]


def test_labels_in_records_replies_and_parquet(job):
    rows = [{"prompt": ""}, {"prompt": "Hi"}, {"prompt": "Ho", "labels": ["x", "y", "xz"]}]
    bad, usual, own, reply = answers(job, [*rows, chat()], labels=["a", "b c"], token_ids=True)
    assert (bad["label"], bad["label_probs"], bad["label_logprobs"]) == (None, None, None)
    assert (list(usual["label_probs"]), list(own["label_probs"])) == (["a", "b c"], ["x", "y", "xz"])
    for record in (usual, own):
        probs, total = record["label_probs"], sum(map(math.exp, record["label_logprobs"].values()))
        assert probs == pytest.approx(
            {label: math.exp(each) / total for label, each in record["label_logprobs"].items()}
        )
        assert record["label"] == record["text"] == max(probs, key=probs.get) == TOKENIZER.decode(record["token_ids"])
    assert validated(reply).choices[0].label_probs == usual["label_probs"]

    answers(job, rows, "out.parquet", labels=["a", "b c"])
    column = pq.read_table(job.folder / "out.parquet")["label_probs"]
    assert column.type == pa.map_(pa.string(), pa.float64())
    assert column.to_pylist(maps_as_pydicts="strict") == [None, usual["label_probs"], own["label_probs"]]


def test_labels_that_the_model_would_not_write_are_warned_of_once_and_check_shows_their_tokens(job, tmp_path):
    job.model = talker(tmp_path / "spaced", ["<|assistant|>", " A"])
    answers(job, [{"prompt": "Hi"}] * 3, labels=["a", "b"])
    assert "labels together" not in job.said()
    answers(job, [{"prompt": "Hi"}] * 3, labels=["B", "C"])
    assert job.said().count("would rather begin with ' A'") == 1
    shown = job.infer("check", "in.jsonl", "--model", job.model, "--label", " A", "--label", "AB").stdout
    assert re.search(r"' A' +' A' \(269\)\n +'AB' +'A' \(32\), 'B' \(33\)\n", shown)


def test_a_prompt_is_cut_to_leave_room_for_its_longest_label(job):
    (record,) = answers(job, [{"prompt": "x" * 99}], labels=["a", "bcdef"], truncate="left", max_model_len=32)
    assert (record["error"], record["prompt_tokens"]) == (None, 27)


def test_prompt_logprobs_in_records_and_in_both_forms_of_reply(job):
    rows = [
        {"prompt": "né", "prompt_logprobs": 2, "max_tokens": 0},
        completions(prompt=["x", "né"], prompt_logprobs=2, max_tokens=1, n=2),
        completions(prompt="né", echo=True, logprobs=1, max_tokens=2),
        chat(prompt_logprobs=0, max_tokens=1),
    ]
    record, listed, echoed, chatted = answers(job, rows, raw=True)
    prompt, (first, *entries) = TOKENIZER.encode("né").ids, record["prompt_logprobs"]
    expected = oracle.logits_along(job.model, prompt[:1], prompt[1:]).log_softmax(dim=1)[range(3), prompt[1:]]
    assert (record["text"], first) == ("", {"token": "<s>", "id": prompt[0], "logprob": None, "top": []})
    assert [entry["logprob"] for entry in entries] == pytest.approx(expected.tolist(), abs=1e-3)

    choices = validated(listed).choices
    assert [len(choice.prompt_logprobs) for choice in choices] == [2, 2, 4, 4]
    for position, entry in zip(choices[3].prompt_logprobs[1:], entries, strict=True):
        assert position[str(entry["id"])]["logprob"] == entry["logprob"]
        assert [position[str(each["id"])]["rank"] for each in entry["top"]] == [1, 2]
    assert len(validated(chatted).prompt_logprobs) == body_of(chatted)["usage"]["prompt_tokens"]

    (choice,) = body_of(echoed)["choices"]  # OpenAI's own types have no room for the nulls that it sends
    scores = choice["logprobs"]
    assert scores["token_logprobs"][:4] == [None, *(entry["logprob"] for entry in entries)]
    assert (scores["text_offset"][:5], len(scores["tokens"]), "prompt_logprobs" in choice) == (
        [0, 0, 1, 2, 2],
        6,
        False,
    )


def test_a_rows_stop_string_under_a_grammar_is_warned_of(job):
    job.write([{"prompt": "Hi"}, {"prompt": "Hi", "stop": "a", "guided_regex": "ab", "max_tokens": 0}])
    job.fake_run()
    assert "line 2, and any row like it: `stop` can end an answer before it fits" in job.said()


def test_labels_in_a_cell_may_be_json_or_as_pandas_writes_a_list_or_an_array(job):
    cells = ['["a", "it\'s"]', "['a', \"it's\"]", "['a'\n \"it's\"]"]
    records = answers(job, [{"prompt": "Hi", "labels": cell} for cell in cells])
    assert [list(record["label_probs"]) for record in records] == [["a", "it's"]] * 3


def test_the_scores_that_rows_will_get_count_toward_the_window(job, monkeypatch):
    held, open_row = [], window.Window.open
    monkeypatch.setattr(window, "MOST_BYTES", 50_000)
    monkeypatch.setattr(window.Window, "open", lambda self, task: held.append(len(self.rows)) or open_row(self, task))
    records = answers(job, [{"prompt": "x" * 100}] * 6, prompt_logprobs=20, max_tokens=0)
    assert (max(held), [record["error"] for record in records]) == (0, [None] * 6)


def test_a_models_stop_strings_do_not_cut_a_rows_schema(job, tmp_path):
    job.model = talker(tmp_path / "stopper", ["<|assistant|>", "a", ":", "b"])
    (job.model / "generation_config.json").write_text('{"stop_strings": [":"]}')
    free, bound = answers(job, [{"prompt": "Hi"}, {"prompt": "Hi", "guided_json": {"const": {"a": "x:y"}}}])
    assert (free["text"], bound["text"]) == ("a", '{"a": "x:y"}')


def test_a_field_that_is_taken_for_a_decimal_is_named_and_can_be_declared_as_text(job, tmp_path):
    job.model = talker(tmp_path / "wordy", ["<|assistant|>", "{"], [" ", '"'])
    for kind, is_a_number in ((float | str, True), (str | float, False)):
        schema = pydantic.create_model("Fact", worth=(kind, ...)).model_json_schema()
        (record,) = answers(job, [{"prompt": "Hi", "guided_json": schema}], max_tokens=12)
        assert ("'Worth' is taken for pydantic's Decimal" in job.said()) == is_a_number
        assert record["text"].startswith('{"worth": "') != is_a_number
