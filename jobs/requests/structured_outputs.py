"""Maps OpenAI's and vLLM's structured output fields, such as `response_format`, to one sampling parameter."""

from collections.abc import Callable
from typing import Any

from infer.engine.core.sampling_params import SamplingParams
from infer.engine.core.settings import BadSetting, checked
from infer.jobs.core.column_names import Columns
from infer.jobs.requests import cells, schema_fields

Constraint = tuple[str, Any]  # a field of SamplingParams, and its value

_ANY_OBJECT = {"type": "object"}
_STRUCTURED = {"json": "json_schema", "regex": "regex", "choice": "guided_choice", "grammar": "guided_grammar"}
_NO_EFFECT = ("disable_any_whitespace", "disable_additional_properties", "disable_fallback")
_TEXTS = ("regex", "guided_grammar")  # even where they look like JSON
_PLAIN_TEXT = "json_schema", None


def _response_format(value: Any) -> Constraint:
    given = _members(value)
    wrapped = _members(given.get("json_schema"))
    if given.get("type") == "text":
        return _PLAIN_TEXT
    if given.get("type") == "json_object":
        return "json_schema", given.get("schema", _ANY_OBJECT)
    if given.get("type") == "json_schema":
        is_bare = not wrapped.keys() <= {"name", "description", "strict"}
        if (schema := wrapped.get("schema", wrapped if is_bare else given.get("schema"))) is not None:
            return "json_schema", schema
    raise ValueError(
        '{"type": "text"}, {"type": "json_object"} or {"type": "json_schema", "json_schema": {"schema": ...}}'
    )


def _structured_outputs(value: Any) -> Constraint | None:
    given = {key: each for key, each in _members(value).items() if each is not False and key not in _NO_EFFECT}
    if not given and isinstance(cells.structure(value), dict):
        return None
    if given == {"json_object": True}:
        return "json_schema", _ANY_OBJECT
    if len(given) != 1 or not given.keys() <= _STRUCTURED.keys():
        raise ValueError("an object with just one of json, json_object, regex, choice and grammar")
    ((key, constraint),) = given.items()
    return _STRUCTURED[key], constraint


_PARSERS: dict[str, Callable[[Any], Constraint | None]] = {
    "response_format": _response_format,
    "structured_outputs": _structured_outputs,
    "guided_json": lambda value: ("json_schema", value),
    "guided_regex": lambda value: ("regex", value),
}
FIELDS = frozenset([*_PARSERS, "guided_choice", "guided_grammar", "labels"])  # not `regex`, which may be data


def constraint_of(fields: Columns) -> dict[str, Any]:
    """At most one parameter. A value of None means plain text, whatever the job sets. Raises BadSetting."""
    found: dict[Constraint, str] = {}
    for field in sorted(FIELDS.intersection(fields)):
        value = fields[field]
        if value not in (None, [], "") and value is not False and (constraint := _parsed(field, value)):
            found[constraint] = field
    if len(found) > 1:
        found.pop(_PLAIN_TEXT, None)
    if len(found) > 1:
        first, second, *_ = found.values()
        raise BadSetting(first, f"and {second} both say what the answer is. Give one of them")
    return dict(found.keys())


def _parsed(field: str, value: Any) -> Constraint | None:
    try:
        constraint = _PARSERS[field](value) if field in _PARSERS else (field, value)
    except ValueError as wanted:
        raise BadSetting(field, f"must be {wanted}, not {repr(value)[:60]}") from None
    if constraint is None or constraint == _PLAIN_TEXT:
        return constraint
    name, value = constraint
    value = value if name in _TEXTS else cells.structure(value)
    if name == "json_schema" and isinstance(value, dict):
        value = schema_fields.decoded(value)
    try:
        value = checked(SamplingParams, {name: value})[name]
    except BadSetting as error:
        raise BadSetting(field, error.problem) from None
    if not value:
        raise BadSetting(field, "allows no answer at all. Fill it in, or drop it")
    return name, value


def _members(value: Any) -> dict[str, Any]:
    return cells.without_nulls(cells.structure(value))
