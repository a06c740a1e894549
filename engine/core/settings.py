"""Declares a setting once, as a dataclass field from which its option, its check and its help follow."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Kind:
    """What a setting may hold. `convert` gives the canonical value, or raises ValueError saying what is wanted."""

    convert: Callable[[Any], Any]
    option_type: Any = str  # what the command line parses it as; None for a setting that is no option
    metavar: str | None = None
    may_be_a_file: bool = False  # as an option, never as a row's field: JSON, or the name of a file that holds it


class BadSetting(ValueError):
    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name} {problem}")
        self.name = name
        self.problem = problem


def setting(default: T, kind: Kind, help: str, unset: str = "") -> T:
    """`unset` says in words what holds without it, where `default` does not."""
    return dataclasses.field(default=default, metadata={"kind": kind, "help": help, "unset": unset})


def option_name(name: str) -> str:
    """One that is repeated for each item is named for one item."""
    return "--" + {"labels": "label"}.get(name, name).replace("_", "-")


def adding(options: str) -> str:
    """A row error's advice to give these options. It holds for a job that has begun, and where there is no job."""
    return f"add {options} (once a job has begun: infer retry OUT {options})"


def checked(group: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` that the dataclass `group` declares, in canonical form. None means unset."""
    result = {}
    for name, value in values.items():
        field = group.__dataclass_fields__.get(name)
        if field is None or value is None:
            continue
        try:
            result[name] = field.metadata["kind"].convert(value)
        except BadSetting:  # which has said more than what is wanted
            raise
        except ValueError as wanted:
            raise BadSetting(name, f"must be {wanted}, not {repr(value)[:60]}") from None
    return result


def group_from(group: type[T], values: Mapping[str, Any]) -> T:
    """The dataclass `group`, from those of the checked `values` that are its own."""
    names = getattr(group, "__dataclass_fields__")  # noqa: B009
    return group(**{name: value for name, value in values.items() if name in names})


def whole(low: int, high: int = 2**31 - 1) -> Kind:
    wanted = f"a whole number from {low:,} to {high:,}"

    def convert(value: Any) -> int:
        # Data frames write 64.0 for 64 in a column with gaps.
        if type(value) not in (int, float) or not low <= value <= high or value != int(value):
            raise ValueError(wanted)
        return int(value)

    return Kind(convert, int, "N")


def number(low: float, high: float = math.inf, *, above: bool = False, metavar: str = "X") -> Kind:
    wanted = f"a number {'above' if above else 'of at least'} {low:g}"
    wanted += f" and at most {high:g}" if high < math.inf else ""

    def convert(value: Any) -> float:
        if type(value) not in (int, float) or not low <= value <= min(high, 1e30) or (above and value == low):
            raise ValueError(wanted)
        return float(value)

    return Kind(convert, float, metavar)


def one_of(*choices: str) -> Kind:
    def convert(value: Any) -> str:
        if value not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return str(value)

    return Kind(convert, str, "|".join(choices))


def text(metavar: str) -> Kind:
    def convert(value: Any) -> str:
        if not isinstance(value, str) or not value:
            raise ValueError("some text")
        return _unicode(value)

    return Kind(convert, str, metavar)


def texts(metavar: str, most: int, longest: int) -> Kind:
    def convert(value: Any) -> tuple[str, ...]:
        items = [value] if isinstance(value, str) else value
        fits = isinstance(items, list | tuple) and len(items) <= most
        if not fits or not all(isinstance(item, str) and 0 < len(item) <= longest for item in items):
            raise ValueError(f"a string or up to {most:,} strings, each of 1 to {longest:,} characters")
        return tuple(map(_unicode, items))

    return Kind(convert, list[str], metavar)


def _unicode(value: str) -> str:
    """Arguments that were typed in another encoding hold lone surrogates, which no tokenizer takes."""
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError("valid UTF-8") from None
    return value


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


FLAG = Kind(_flag, bool)
