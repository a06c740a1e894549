"""Answers of a random model fit their grammars, and are the same however they were batched, forced or resumed."""

import json
import re

import jsonschema
import pytest
from llguidance import LLMatcher

from infer.engine.core.sampling_params import SamplingParams
from infer.engine.core.settings import BadSetting, checked
from infer.engine.structured.grammars import grammar_of
from infer.engine.structured.vocabulary import for_llguidance
from support.engines import complete, make_engine, request
from support.models import TOKENIZER, scripted_model, token

EOS = (token("</s>"), token("<|end|>"))
SHORT = {"type": "string", "maxLength": 4}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


SCHEMAS = [
    record(**{"a key that is far longer than one block of the cache": SHORT, "ok": {"type": "boolean"}}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, day={"type": "string", "format": "date"}),
    {"type": "array", "items": {"type": "integer", "minimum": -5, "maximum": 70}, "minItems": 3, "maxItems": 5},
    record(pet={"$ref": "#/$defs/pet"}) | {"$defs": {"pet": {"anyOf": [record(cat=SHORT), {"const": None}]}}},
    {"allOf": [record(a={"enum": ["x", 1]}), record(b={"type": "null"})], "maxProperties": 2},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1, "multipleOf": 0.25},
]


def asking(index, schema, **settings):
    form = checked(SamplingParams, {"json_schema": schema})
    return request(index, [5, 6, 7 + index], **{"temperature": 1.0, "max_tokens": 120} | form | settings)


def sampled_requests(**settings):
    return [asking(index, schema, n=6, **settings) for index, schema in enumerate(SCHEMAS)]


@pytest.fixture(scope="module")
def plain(tiny):
    engine = make_engine(tiny, eos=EOS)
    return complete(engine, sampled_requests()), engine.scheduler.counters


def test_a_saved_answer_that_the_grammar_no_longer_allows_is_begun_again(tiny):
    asked = {"regex": "[a-c]{40}", "temperature": 1.0, "logprobs": 0}
    engine, reported = make_engine(tiny), []
    engine.add(request(0, [5, 6], known={0: [token("a"), token("z")]}, **asked))
    completions = []
    while engine.busy:
        completions += engine.step()
        reported += engine.full_report([]).new_tokens
    assert (completions, reported) == ([complete(make_engine(tiny), [request(0, [5, 6], **asked)])[0, 0]], [])


def test_every_answer_fits_its_schema(plain):
    for (index, _), completion in plain[0].items():
        assert completion.finish_reason == "stop"
        jsonschema.validate(json.loads(completion.text), SCHEMAS[index])
    assert len({completion.text for completion in plain[0].values()}) > 24


def test_forced_tokens_are_not_sampled_and_change_nothing(tiny, plain):
    engine = make_engine(tiny, eos=EOS)
    one_by_one = complete(engine, sampled_requests(logprobs=0))
    assert {name: each._replace(scores=None) for name, each in one_by_one.items()} == plain[0]
    assert all(len(each.scores) == len(each.tokens) for each in one_by_one.values())
    assert plain[1].drawn_tokens < 0.6 * engine.scheduler.counters.drawn_tokens
    assert plain[1].steps < 0.6 * engine.scheduler.counters.steps


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("swap_space", [0, 0.1])
def test_a_tight_cache_and_the_overlapped_step_change_nothing(tiny, plain, overlap, swap_space):
    engine = make_engine(
        tiny, eos=EOS, overlap=overlap, kv_cache_tokens=144, swap_space=swap_space, max_num_batched_tokens=24
    )
    first = complete(engine, [asking(0, SCHEMAS[0], n=6, max_tokens=1, ignore_eos=False)])  # so that it expects little
    assert {each.finish_reason for each in first.values()} == {"length"}
    assert complete(engine, sampled_requests()) == plain[0]
    counters = engine.scheduler.counters
    assert counters.swap_outs if swap_space else counters.recomputes


def test_a_half_written_answer_goes_on_from_any_token(tiny, plain):
    engine, whole = make_engine(tiny, eos=EOS, overlap=True), plain[0][1, 0]
    for cut in range(len(whole.tokens) + 1):
        assert complete(engine, [asking(1, SCHEMAS[1], known={0: whole.tokens[:cut]})])[1, 0] == whole


def test_an_answer_is_cut_by_max_tokens_only_if_it_is_not_whole(tiny, plain):
    engine, whole = make_engine(tiny, eos=EOS), plain[0][0, 0]
    for cap in (3, len(whole.tokens) - 1):
        cut = complete(engine, [asking(0, SCHEMAS[0], max_tokens=cap)])[0, 0]
        assert (cut.finish_reason, cut.tokens) == ("length", whole.tokens[:cap])
    assert complete(engine, [asking(0, SCHEMAS[0], max_tokens=len(whole.tokens))])[0, 0] == whole


@pytest.mark.parametrize("settings", [{}, {"min_tokens": 64}, {"ignore_eos": True}], ids=str)
def test_a_model_that_favours_whitespace_still_closes_its_json(tmp_path, settings):
    engine = make_engine(scripted_model(tmp_path, {}, otherwise=" "), eos=EOS)
    schema = record(a={"type": "boolean"}, b={"type": "array", "items": {"type": "null"}, "maxItems": 1})
    completion = complete(engine, [asking(0, schema, temperature=0, **settings)])[0, 0]
    assert completion.finish_reason == "stop"
    jsonschema.validate(json.loads(completion.text), schema)


def test_each_stop_token_ends_an_answer_that_could_go_on_and_only_once_it_matches(tmp_path):
    engine = make_engine(scripted_model(tmp_path, {}, otherwise="<|end|>"), eos=EOS)
    requests = [request(n, [5], regex="a{3,}", **each) for n, each in enumerate([{}, {"min_tokens": 5}])]
    requests.append(request(2, [5], regex="a{3,}", ignore_eos=True, max_tokens=400))
    ended = [(each.text, each.stop_reason) for _, each in sorted(complete(engine, requests).items())]
    assert ended == [("aaa", "<|end|>"), ("aaaaa", "<|end|>"), ("a" * 400, "max_tokens")]  # and no loop is cut short


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"[0-9]{2}(é|日本)/x?"}, r"[0-9]{2}(é|日本)/x?"),
        ({"regex": "only this"}, "only this"),
        ({"regex": "a{0}", "min_tokens": 2}, ""),
        ({"guided_choice": ("yes", "yes sir", 'a "b"')}, 'yes|yes sir|a "b"'),
        ({"guided_grammar": 'root ::= "(" [xy] ")"'}, r"\([xy]\)"),
        ({"guided_grammar": 'start: "n=" /[1-3]/'}, "n=[1-3]"),
    ],
    ids=str,
)
def test_the_other_forms_of_grammar(tiny, form, pattern):
    for completion in complete(make_engine(tiny, eos=EOS), [request(0, [5], n=8, temperature=2.0, **form)]).values():
        assert re.fullmatch(pattern, completion.text)
        assert TOKENIZER.decode(completion.tokens) == completion.text


def test_a_grammar_that_nothing_fits_fails_its_row_alone(tiny):
    hopeless = request(0, [5], regex=r"ab[^\s\S]")
    completions = complete(make_engine(tiny, eos=EOS, overlap=True), [hopeless, request(1, [5], regex="ab")])
    assert (completions[0, 0].error.code, completions[1, 0].text) == ("grammar_error", "ab")


def test_an_object_gets_other_properties_only_if_it_allows_them(tiny):
    engine, schema = make_engine(tiny, eos=EOS), record(a={"type": "null"})
    closed, opened = (
        {each.text for each in complete(engine, [asking(0, each, n=8, temperature=50.0, max_tokens=14)]).values()}
        for each in (schema, schema | {"additionalProperties": True})
    )
    assert closed == {'{"a": null}'}
    assert any(text.startswith('{"a": null, "') for text in opened)


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"oneOf": [record(a=SHORT), record(a=SHORT, b=SHORT)]}, "oneOf"),
        (record(a={"type": "string", "pattern": "a(?=b)."}), "look-around"),
        (record(a={"type": "string", "format": "colour"}), "colour"),
        (record(a={"type": "string", "max_length": 3}), "Write `maxLength`"),
        ({"name": "string", "age": "number"}, "`name` is no keyword"),
        ({"type": "string", "minLength": 5, "maxLength": 2}, "Unsatisfiable"),
        ({"$ref": "other.json"}, "other.json"),
        ({"type": "object", "name": SHORT}, "Put it under `properties`"),
        ({"enum": [1234567890123456789, 1]}, "too many digits"),
        ({"type": "object", "minProperties": 2}, "one key twice"),
    ],
)
def test_a_schema_that_would_not_be_enforced_is_refused(schema, said):
    with pytest.raises(BadSetting, match=re.escape(said)):
        grammar_of(asking(0, schema).sampling)


def allows(schema, text):
    tokenizer = for_llguidance(TOKENIZER, None)
    tokens = [*TOKENIZER.encode(text, add_special_tokens=False).ids, tokenizer.eos_token]
    return LLMatcher(tokenizer, grammar_of(asking(0, schema).sampling)).validate_tokens(tokens) == len(tokens)


@pytest.mark.parametrize(
    ("schema", "fitting", "other"),
    [
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, "0.001", "0"),
        ({"type": "number", "exclusiveMinimum": 20, "exclusiveMaximum": 20.5}, "20.1", "20"),
        ({"type": "number", "minimum": -0.5, "exclusiveMaximum": 0}, "-0.1", "-0"),
        ({"type": "number", "minimum": -1.5, "exclusiveMaximum": -1}, "-1.1", "-1"),
        ({"type": "integer", "minimum": 0, "maximum": 2**53 + 3}, str(2**53), str(2**53 + 4)),
        (
            {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": SHORT},
            '{"k": ""}',
            '{"k": 1}',
        ),
        (record(a={"anyOf": [{"not": {}}, SHORT]}), '{"a": ""}', '{"a": 1}'),
        ({"enum": [7], "const": None}, "7", "null"),  # padded by Parquet
        ({"const": None}, "null", "7"),
        ({"type": "string", "maxLength": 1.0}, '"a"', '"ab"'),
        ({"type": "json_schema", "json_schema": {"name": "x", "schema": SHORT}}, '"a"', "7"),
        (SHORT | {"$defs": {"a": {"allOf": 5}}}, '"a"', "7"),
        (SHORT | {"$defs": {"a": {"properties": {"b": {}}, "required": True}}}, '"a"', "7"),
    ],
    ids=str,
)
def test_schemas_that_llguidance_would_refuse_or_loosen_are_enforced(schema, fitting, other):
    assert (allows(schema, fitting), allows(schema, other)) == (True, False)


@pytest.mark.parametrize("settings", [{}, {"logprobs": 0}, {"min_tokens": 50}], ids=str)
def test_a_stop_token_that_the_grammar_needs_is_part_of_the_answer(tiny, settings):
    asked = asking(0, record(n={"type": "boolean"}), stop_token_ids=(token('"'),), **settings)
    completion = complete(make_engine(tiny, eos=[token("n")]), [asked])[0, 0]
    assert (completion.finish_reason, list(json.loads(completion.text))) == ("stop", ["n"])


def test_a_model_with_no_stop_token_writes_nothing_but_what_fits(tmp_path):
    engine = make_engine(scripted_model(tmp_path, {}, otherwise=TOKENIZER.id_to_token(0)))
    assert complete(engine, [request(0, [5], regex="7+", max_tokens=3)])[0, 0].text == "777"
