"""Schemas as libraries generate them are narrowed: what the grammar allows validates, and what was meant is allowed."""

import json
import random
import re
from decimal import Decimal
from itertools import compress
from typing import Annotated

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from infer.engine.core.sampling_params import SamplingParams
from infer.engine.core.settings import BadSetting, checked
from infer.engine.structured.grammars import for_lark, grammar_of
from support.pydantic_models import BRIEF, MODELS, Home, schema_of
from support.talkers import answers

BYTES = LLTokenizer("byte")
NUMBER, TEXT, NULL = {"type": "number"}, {"type": "string"}, {"type": "null"}
# What pydantic 2.12 gives for a Decimal, and for one of 5 digits and 2 places.
ANY_DIGITS = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
FIVE_DIGITS = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"


def text(**keywords):
    return TEXT | keywords


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def matcher_of(schema):
    return LLMatcher(BYTES, grammar_of(SamplingParams(**checked(SamplingParams, {"json_schema": schema}))), log_level=0)


def allows(matcher, answer):
    tokens = [*answer.encode(), BYTES.eos_token]
    return matcher.validate_tokens(tokens) == len(tokens)


def walks(matcher, count):
    """Random answers. Each favours some bytes, to reach the edges: the 29th, 60 seconds, long runs of nines."""
    rng = random.Random(1)
    for _ in range(count):
        matcher.reset()
        written, pools = bytearray(), [b'"]},', rng.choice([b"09", b"9", b"0", b"-026", b".-:/@", b"1e"]), range(128)]
        while not matcher.is_stopped() and not (matcher.is_accepting() and rng.random() < 0.2):
            allowed, pool = list(compress(range(255), matcher.compute_logit_bias())), rng.choice([*pools, range(255)])
            written.append(rng.choice([byte for byte in allowed if byte in pool] or allowed))
            matcher.consume_token(written[-1])
        assert matcher.is_accepting()
        yield written.decode()


@pytest.mark.parametrize("model", MODELS)
def test_pydantic_accepts_random_walks_through_the_grammar(model):
    for answer in walks(matcher_of(schema_of(model)), 15):
        model.model_validate_json(answer)
        jsonschema.validate(json.loads(answer), schema_of(model))


@pytest.mark.slow
def test_pydantic_accepts_every_answer_of_a_random_model_that_ends_in_stop(job):
    rows = [{"prompt": f"Hi {number}", "guided_json": schema_of(model)} for model in BRIEF for number in range(21)]
    records = answers(job, rows, n=16, temperature=2.0, max_tokens=300)
    for at, model in enumerate(BRIEF):
        samples = [sample for each in records[21 * at : 21 * (at + 1)] for sample in each["samples"]]
        ended = [sample["text"] for sample in samples if sample["finish_reason"] == "stop"]
        assert (len(samples), len(ended) > 300, len(set(ended)) > 50) == (336, True, True), model
        for answer in ended:
            model.model_validate_json(answer)


def test_a_job_answers_the_forms_that_libraries_generate(job):
    money = Annotated[Decimal, pydantic.Field(max_digits=5, decimal_places=2)]
    cases = [
        (Home, schema_of(Home)),
        (money, {"anyOf": [NUMBER, text(pattern=FIVE_DIGITS)]}),
        (pydantic.AwareDatetime, text(format="date-time", _format="YYYY-MM-DD")),
    ]
    records = answers(job, [{"prompt": "Hi", "guided_json": schema} for _, schema in cases], n=4, temperature=2.0)
    for (model, _), each in zip(cases, records, strict=True):
        assert [sample["finish_reason"] for sample in each["samples"]] == ["stop"] * 4
        for sample in each["samples"]:
            pydantic.TypeAdapter(model).validate_json(sample["text"])


def test_a_date_is_allowed_just_if_pydantic_accepts_it():
    matcher, adapter = matcher_of(text(format="date")), pydantic.TypeAdapter(pydantic.PastDate)
    leap_days = [f"{year:04}-02-29" for year in range(2025)]
    days = [f"{year}-{month:02}-{day:02}" for year in ("0000", "2021") for month in range(14) for day in range(33)]
    for day in leap_days + days:
        try:
            is_a_date = bool(adapter.validate_python(day))
        except pydantic.ValidationError:
            is_a_date = False
        assert allows(matcher, f'"{day}"') == is_a_date, day


FORMATS = [
    ("time", "22:59:59Z 00:00:00.123456-08:00", "22:59:60Z 24:00:00Z 10:00:00+24:00 10:00:00"),
    ("date-time", "2024-02-29T10:00:00+05:30", "2021-02-29T10:00:00Z 0000-01-01T10:00:00Z 2016-12-31T23:59:60Z"),
    ("duration", "P3DT4H5M PT86400S P2W P1Y2M", "P PT P9999999999D"),
    ("uuid4", "0b1c2d3e-0000-4000-a000-00000000000F", "0b1c2d3e-0000-1000-a000-00000000000f"),
    ("email", "jo.o'k+x@mail.example.co.uk a@b.testing a@b.in", "a@b a@[1.2.3.4] a..b@c.de a@b.Test a@b.c1"),
    ("hostname", "localhost a-1.example.com", f"-a.com {'a' * 64}.com {'abc.' * 64}com"),
    ("uri", "https://a.org:8080/b_(c)?d=%20#e s3://b/k file:///a urn:isbn:1", "http: http://a:70000 http://1.2.3.999"),
    ("url", "s3://my_bucket/k https://r3---sn.example.com/a", "https://xn--a.com"),
    ("uri-reference", "../a?b /a #c https://a.org", "%zz a^b"),
    ("ipv6", ":: ::1 2001:db8::8:1 1:2:3:4:5:6:7:8", "1::2::3 1:2:3:4:5:6:7"),
    ("ipv4network", "10.0.0.0/8 192.168.1.128/25 0.0.0.0/0 1.2.3.4/32", "10.0.0.1/8 192.168.1.64/25"),
    ("ipv6network", "2001:db8::/32 fe80::/10 2001:db8::/48 ::1/128", "2001:db8::/16 fe80::/8"),
    ("byte", "aGk= aGV5", "aGk a==="),
    ("int64", "-12 1234567890123456789", "9999999999999999999 1.5"),
]


@pytest.mark.parametrize(("name", "fitting", "others"), FORMATS, ids=[each[0] for each in FORMATS])
def test_formats(name, fitting, others):
    matcher = matcher_of(text(format=name))
    assert [each for each in f"{fitting} {others}".split() if allows(matcher, f'"{each}"')] == fitting.split()


def field(schema):
    """As pydantic gives a model's field."""
    return {"type": "object", "properties": {"a": schema | {"title": "A"}}, "required": ["a"]}


def tagged(tag, **properties):
    return {"type": "object", "properties": {"t": {"const": tag, "default": tag}} | properties}


def set_of(count, **keywords):
    return {"type": "array", "items": {"enum": list(range(count))}, "uniqueItems": True} | keywords


def keyed(keys):
    return {"type": "object", "propertyNames": keys, "additionalProperties": NULL}


NARROWED = {
    "a format and a pattern": (text(format="date", pattern="^2021"), ["2021-02-28"], ["2021-02-29", "2020-01-01"]),
    "a format and a length": (text(format="email", maxLength=6), ["a@b.de"], ["a@b.com", "abc"]),
    "a format that its pattern explains": (text(format="e164", pattern=r"^\+\d+$"), ["+49"], ["49"]),
    "pydantic's HttpUrl": (schema_of(pydantic.HttpUrl), ["http://a.de"], ["ftp://a.de"]),
    "OpenAPI's int32": ({"type": "integer", "format": "int32"}, [2**31 - 1, -(2**31)], [2**31]),
    "OpenAPI's int64": ({"type": "integer", "format": "int64"}, [-(2**62), 2**62], [2**63]),
    "OpenAPI's bounds": (NUMBER | {"minimum": 0, "exclusiveMinimum": True}, [0.5], [0]),
    "OpenAPI's nullable": (text(nullable=True), ["a", None], [1]),
    "nullable in another dialect": (text(nullable=True) | {"$schema": "draft-07"}, ["a"], [None]),
    "zod's float64": (NUMBER | {"minimum": -1.7976931348623157e308, "maximum": 1.7e308}, [-2.5, 10**18], ["a"]),
    "an old tuple": ({"type": "array", "items": [TEXT, NULL], "additionalItems": False}, [["", None]], [[None]]),
    "a decimal": ({"anyOf": [NUMBER, text(pattern=ANY_DIGITS)]}, [-1.25, "12.5"], ["", ".", "a", 1e99]),
    "a decimal's digits": ({"anyOf": [NUMBER, text(pattern=FIVE_DIGITS)]}, [999.9, 0.25, "1.50"], [1000, 0.125]),
    "a decimal's bounds": ({"anyOf": [NUMBER | {"minimum": 1.0}, text(pattern=FIVE_DIGITS)]}, [1], [0, "0"]),
    "a long decimal": (
        schema_of(Annotated[Decimal, pydantic.Field(max_digits=30, decimal_places=18, ge=0)]),
        [123456789012.5, 0.0001],
        [10**12, -1],
    ),
    "a serialized decimal": (text(pattern=FIVE_DIGITS), ["-999.99", "0"], ["1000", "1.234", "1x"]),
    "a decimal with bounds alone": (field({"anyOf": [NUMBER | {"minimum": 1.0}, TEXT]}), [{"a": 1.5}], [{"a": "0"}]),
    "a bare decimal": (field({"anyOf": [NUMBER, TEXT, NULL]}), [{"a": 1.5}, {"a": None}], [{"a": "n/a"}]),
    "text first": (field({"anyOf": [TEXT, NUMBER]}), [{"a": 1.5}, {"a": "n/a"}], [{"a": None}]),
    "any scalar": (field({"anyOf": [{"type": "integer"}, NUMBER, TEXT]}), [{"a": "n/a"}], [{"a": None}]),
    "a bounded number or any text": ({"anyOf": [NUMBER | {"minimum": 1.0}, TEXT]}, [1.5, "n/a"], [0.5]),
    "a number or any text": ({"anyOf": [NUMBER, TEXT]}, [6.02e23, "n/a"], [None]),
    "a number or a look-ahead": ({"anyOf": [NUMBER, text(pattern="^1(?!2).$")]}, [13], ["12"]),
    "a password": (text(pattern=r"^(?=.*\d)(?!.*\s).{3,}$"), ["ab1"], ["abc", "a 1", "a1"]),
    "no stray dots": (text(pattern=r"^(?!\.)(?!.*\.\.)[a.]+$"), ["a.a."], [".a", "a..a"]),
    "not blank": (text(pattern=r"^(?!\s*$).+"), [" a"], ["  "]),
    "any dialect": (text(pattern=r"^\D\W.$"), ["a-é"], ["٣-a", "aéa", "a-\r"]),
    "tags with defaults": ({"oneOf": [tagged("a", x=NULL), tagged("b")]}, [{"t": "a"}, {"t": "b"}], [{}, {"x": None}]),
    "tags in a recursive union": (
        schema_of(Home),
        [{"pet": {"kind": "basket", "holds": [{"kind": "puppy"}]}, "guest": None}],
        [{"pet": {"kind": "basket", "holds": [{}]}, "guest": None}],
    ),
    "keys of their own": ({"oneOf": [record(a=NULL), record(b=NULL)]}, [{"b": None}], [{"a": None, "b": None}]),
    "one key or the other": (
        {"properties": {"a": NULL, "b": NULL}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": None}, {"b": None}],
        [{}, {"a": None, "b": None}, 5],
    ),
    "titled values": ({"oneOf": [{"const": 1, "title": "low"}, {"const": True}]}, [1, True], [2]),
    "ranges": ({"oneOf": [NUMBER | {"maximum": 0}, NUMBER | {"exclusiveMinimum": 0}]}, [0, 0.5], [""]),
    "a set": (set_of(3), [[], [2], [2, 0], [1, 2, 0]], [[0, 0], [1, 2, 1], [3]]),
    "a small set of many": (set_of(12, minItems=1, maxItems=2), [[11, 3]], [[], [3, 3], [1, 2, 3]]),
    "listed keys": (keyed({"enum": ["a", "b"]}), [{}, {"b": None}], [{"c": None}, {"a": 1}]),
    "keys of a format": (keyed({"format": "date"}), [{"2020-01-01": None}], [{"a": None}]),
    "short keys": (keyed({"maxLength": 1}), [{"a": None}], [{"ab": None}]),
    "a reference into a union": (
        record(a={"oneOf": [NULL, text(format="date")]}, b={"$ref": "#/properties/a/oneOf/1"}),
        [{"a": None, "b": "2020-02-29"}],
        [{"a": None, "b": "2021-02-29"}],
    ),
    "a reference to a component": (
        {"$ref": "#/components/a~1b", "components": {"a/b": text(format="date")}},
        ["2020-02-29"],
        ["2021-02-29"],
    ),
    "a reference by name": (
        {
            "$id": "https://a.org/x",
            "$ref": "y#z",
            "$defs": {"y": {"$id": "y", "$defs": {"z": NULL | {"$anchor": "z"}}}},
        },
        [None],
        [1],
    ),
    "a control character": ({"enum": ["\x1b", "a"]}, ["\x1b"], ["b"]),
}


@pytest.mark.parametrize(("schema", "fitting", "others"), NARROWED.values(), ids=NARROWED)
def test_narrowing_keeps_what_was_meant(schema, fitting, others):
    matcher = matcher_of(schema)
    assert [each for each in fitting + others if allows(matcher, json.dumps(each, ensure_ascii=False))] == fitting


def test_a_number_is_within_its_bounds_as_it_is_read_and_may_be_short():
    matcher = matcher_of(NUMBER | {"exclusiveMinimum": -1, "exclusiveMaximum": 1})
    assert [allows(matcher, each) for each in ("0.9", "-0.99", "0." + "9" * 20)] == [True, True, False]


def test_a_listed_key_cannot_be_spelled_again_with_another_value():
    matcher = matcher_of(record(a=NULL) | {"additionalProperties": True})
    keys = ("b", r"\u0061", r"\ud800")
    assert [allows(matcher, f'{{"a": null, "{key}": 1}}') for key in keys] == [True, False, False]


def random_schema(rng, depth):
    leaves = [NULL, True, {"enum": [1, "a"]}, {"const": 1.0}, text(maxLength=1), {"required": [rng.choice("ab")]}]
    if not depth:
        return rng.choice([*leaves, {"type": "integer", "minimum": rng.randint(0, 2), "maximum": 3}])
    if rng.random() < 0.5:
        return {rng.choice(["oneOf", "oneOf", "anyOf"]): [random_schema(rng, rng.randrange(depth)) for _ in "12"]}
    schema = tagged(rng.choice("xy"), **{key: random_schema(rng, 0) for key in rng.sample("ab", rng.randint(0, 2))})
    return schema | {"required": rng.sample("abt", rng.randint(0, 1))}


def test_what_fits_a_narrowed_union_fits_just_one_branch_as_given():
    rng, enforced = random.Random(0), 0
    for _ in range(120):
        schema = {"oneOf": [random_schema(rng, rng.randint(1, 2)) for _ in "12"]}
        try:
            matcher = matcher_of(schema)
        except BadSetting:
            continue
        enforced += 1
        assert all(jsonschema.Draft202012Validator(schema).is_valid(json.loads(each)) for each in walks(matcher, 4))
    assert enforced > 30


@pytest.mark.parametrize(
    ("schema", "said", "mended"),
    [
        ({"oneOf": [NUMBER, {"type": "integer"}]}, "as `anyOf` would allow", {"anyOf": [NUMBER, {"type": "integer"}]}),
        (set_of(8), "unless `maxItems` is lower", set_of(8, maxItems=3)),
        (text(format="colour"), "no `pattern` says", text(format="colour", pattern="^#")),
        (keyed({"enum": [1, 2]}), "a list of strings", keyed({"enum": ["1", "2"]})),
        ({"anyOf": [text(pattern="a(?!b)"), NULL]}, "look-around", {"anyOf": [text(pattern="a"), NULL]}),
        ({"anyOf": [{"$ref": "#"}, NULL], "discriminator": "t"}, "in itself", NULL),
        (text(maxLength="3"), "`maxLength` cannot be '3'", text(maxLength=3)),
        (text(maxLenght=3), "Write `maxLength`", text(maxLength=3)),
        (text(Format="date"), "Write `format`", text(format="date")),
        (tagged("a") | {"requird": ["t"]}, "Write `required`", tagged("a") | {"required": ["t"]}),
    ],
)
def test_what_cannot_be_narrowed_without_loss_is_refused_with_advice(schema, said, mended):
    with pytest.raises(BadSetting, match=re.escape(said)) as refusal:
        for_lark(schema)
    assert str(refusal.value).startswith("json_schema ")
    assert next(walks(matcher_of(mended), 1))


@pytest.mark.parametrize(
    "key", ["_format", "__type", "x-enum", "@type", "$format", "formats", "requires", "example", "Type", "readonly"]
)
def test_an_unknown_key_that_is_no_near_miss_is_a_note(key):
    matcher = matcher_of(record(a=NULL | {key: "date"}) | {key: "date"})
    assert (allows(matcher, '{"a": null}'), allows(matcher, '{"a": 1}')) == (True, False)


def test_a_schema_is_as_narrow_inside_a_lark_grammar():
    schema = for_lark({"oneOf": [tagged("a", on=text(format="date")), tagged("b")]})
    matcher = LLMatcher(BYTES, LLMatcher.grammar_from_lark(f'start: "<" call ">"\ncall: %json {json.dumps(schema)}'))
    calls = [
        '{"t": "a", "on": "2020-02-29"}',
        '{"t": "a", "on": "2021-02-29"}',
        "{}",
        '{"t":"b"}',
        '{"t": "b", "c": 1}',
    ]
    assert [allows(matcher, f"<{call}>") for call in calls] == [True, False, False, False, False]
