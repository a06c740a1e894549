"""The form of an answer, from the fields in which OpenAI and vLLM ask for it to infer's own settings."""

from collections.abc import Callable
from typing import Any

from infer.engine.core.sampling_params import SamplingParams
from infer.engine.core.settings import BadSetting, checked
from infer.jobs.core.column_names import Columns
from infer.jobs.requests import cells

Form = tuple[str, Any]
"""A setting, and its value."""

_ANY_OBJECT = {"type": "object"}
_STRUCTURED = {"json": "json_schema", "regex": "regex", "choice": "guided_choice", "grammar": "guided_grammar"}
_ALWAYS_SO = ("disable_any_whitespace", "disable_additional_properties", "disable_fallback")
_TEXTS = ("regex", "guided_grammar")  # even where they look like JSON
_PLAIN_TEXT = "json_schema", None


def _response_format(value: Any) -> Form:
    given = _less_nulls(value)
    wrapped = _less_nulls(given.get("json_schema"))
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


def _structured_outputs(value: Any) -> Form | None:
    given = {key: each for key, each in _less_nulls(value).items() if each is not False and key not in _ALWAYS_SO}
    if not given and isinstance(cells.structure(value), dict):
        return None
    if given == {"json_object": True}:
        return "json_schema", _ANY_OBJECT
    if len(given) != 1 or not given.keys() <= _STRUCTURED.keys():
        raise ValueError("an object with just one of json, json_object, regex, choice and grammar")
    ((key, form),) = given.items()
    return _STRUCTURED[key], form


_SPELLINGS: dict[str, Callable[[Any], Form | None]] = {
    "response_format": _response_format,
    "structured_outputs": _structured_outputs,
    "guided_json": lambda value: ("json_schema", value),
    "guided_regex": lambda value: ("regex", value),
}
FIELDS = frozenset([*_SPELLINGS, "guided_choice", "guided_grammar", "labels"])  # a data set may have a `regex`


def form_of(fields: Columns) -> dict[str, Any]:
    """The one setting, if any. None as its value asks for plain text, whatever the job's form. Raises BadSetting."""
    found: dict[Form, str] = {}
    for field in sorted(FIELDS.intersection(fields)):
        value = fields[field]
        if value not in (None, [], "") and value is not False and (form := _checked_form(field, value)):
            found[form] = field
    if len(found) > 1:
        found.pop(_PLAIN_TEXT, None)
    if len(found) > 1:
        first, second, *_ = found.values()
        raise BadSetting(first, f"and {second} both say what the answer is. Give one of them")
    return dict(found.keys())


def _checked_form(field: str, value: Any) -> Form | None:
    try:
        form = _SPELLINGS[field](value) if field in _SPELLINGS else (field, value)
    except ValueError as wanted:
        raise BadSetting(field, f"must be {wanted}, not {repr(value)[:60]}") from None
    if form is None or form == _PLAIN_TEXT:
        return form
    name, value = form
    try:
        value = checked(SamplingParams, {name: value if name in _TEXTS else cells.structure(value)})[name]
    except BadSetting as error:
        raise BadSetting(field, error.problem) from None
    if not value:
        raise BadSetting(field, "allows no answer at all. Fill it in, or drop it")
    return name, value


def _less_nulls(value: Any) -> dict[str, Any]:
    """Parquet pads an object with the keys of all the others."""
    value = cells.structure(value)
    return {key: each for key, each in value.items() if each is not None} if isinstance(value, dict) else {}
