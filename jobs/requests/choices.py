"""`--labels-field`: reads a row's choices, and makes them its labels."""

from collections.abc import Mapping
from typing import Any

from infer.engine.core.errors import BadRow, Refusal
from infer.engine.core.sampling_params import FORMS, MOST_LABELS
from infer.engine.core.settings import option_name
from infer.jobs.core.column_names import Columns
from infer.jobs.core.options import in_a_new_job
from infer.jobs.requests import cells, printed
from infer.jobs.requests.parsed_row import ParsedRow

_MOST_CHARACTERS = 2**18
_AS_A_LIST = 'Write it as ["yes", "no"]'


def refuse_conflicts(options: Mapping[str, Any]) -> None:
    """`options` are those of a job that has --labels-field."""
    if other := next((name for name in FORMS if options.get(name)), None):
        raise Refusal(f"--labels-field and {option_name(other)} both say what the answer is. Give one of them")
    if (n := options.get("n", 1)) > 1:
        raise Refusal(f"--n is {n}, but choices are weighed and not sampled. Leave it at 1")


def added_to(parsed: ParsedRow, fields: Columns, names: tuple[str, ...]) -> ParsedRow:
    """Equal choices are one label."""
    choices = _checked(listed(fields, names), names)
    return parsed._replace(settings={**parsed.settings, "labels": tuple(dict.fromkeys(choices))}, choices=choices)


def listed(fields: Columns, names: tuple[str, ...]) -> list[Any]:
    """One column holds a list. Of several, each holds a choice, and the last may be left empty. Raises BadRow."""
    if len(names) > 1:
        values = [fields.get(name) for name in names]
        while values and values[-1] in (None, ""):
            values.pop()
        return ["" if value is None else value for value in values]
    (name,) = names
    value = cells.structure(fields.get(name))
    if value is None or value == "":
        raise BadRow("missing_choices", f"`{name}` is missing, null or empty. Fill it in, or drop the row")
    if isinstance(value, list) and not (value and all(isinstance(item, dict) for item in value)):
        return value
    raise _invalid(f"`{name}` must be a list of choices, not {repr(value)[:60]}. {_advice(name, value)}")


def _advice(name: str, value: Any) -> str:
    if isinstance(value, str) and value.lstrip().startswith("[") and printed.is_incomplete(value):
        return "It is cut short, or shortened with `...`. Save the data as JSON Lines or Parquet"
    if not (value and isinstance(value, dict | list)):
        return f"{_AS_A_LIST}, or " + in_a_new_job("give a --labels-field for each column that holds a choice")
    if isinstance(value, list):
        members = [key for key, member in value[0].items() if isinstance(member, str)]
    elif not (members := [key for key, member in value.items() if isinstance(member, list)]):
        options = " ".join(f"--labels-field {name}.{key[:40]}" for key in list(value)[:5])
        return in_a_new_job(f"If each member is a choice, give {options}")
    member = next((key for key in members if key in ("text", "choices")), members[0] if members else "MEMBER")
    return in_a_new_job(f"Name the member that has them, as in --labels-field {name}.{member[:40]}")


def _checked(values: list[Any], names: tuple[str, ...]) -> tuple[str, ...]:
    where = ", ".join(f"`{name}`" for name in names)
    if len(values) > MOST_LABELS:
        raise _invalid(f"{where} has {len(values):,} choices. Keep at most {MOST_LABELS:,}")
    for number, value in enumerate(values, 1):
        if not isinstance(value, str | int | float):
            shown = "null" if value is None else repr(value)[:60]
            raise _invalid(f"choice {number} of {where} is {shown}. Make it a text or a number, or remove it")
    choices = tuple(str(value).lower() if isinstance(value, bool) else str(value) for value in values)  # as in a prompt
    if sum(map(len, choices)) > _MOST_CHARACTERS:
        raise _invalid(f"the choices of {where} have over {_MOST_CHARACTERS:,} characters together. Shorten them")
    if not any(choices):
        raise BadRow("missing_choices", f"there is no choice in {where}. Fill it in, or drop the row")
    return choices


def _invalid(message: str) -> BadRow:
    return BadRow("invalid_choices", message)
