"""Narrows a schema's numbers, so that an answer is within its bounds once it is read as a float or a decimal."""

import math
import re
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise, takewhile
from typing import Any

from infer.engine.core.json_schema import Schema, both, is_bare_decimal, is_number, types_of, without
from infer.engine.structured.schema_strings import can_be_enforced

_BOUNDS = {1: ("minimum", "exclusiveMinimum"), -1: ("maximum", "exclusiveMaximum")}  # by the direction inward
_RANGES = {f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)}
_RANGES |= {f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)}
_EXACT_UP_TO = 2**53  # llguidance holds each number as a float,
_LARGEST = 2**63 - 1024  # and a bound's whole part in 64 bits
_DIGITS = 15  # a float keeps this many
_MOST_PLACES = 10  # llguidance takes no finer `multipleOf`
_MANY = 100  # digits, which stands for no limit
# pydantic's patterns for a Decimal, by their beginning and a part: with look-aheads, to validate, and to serialize.
_DECIMALS = {r"^(?!^[-+.]*$)[+-]?0*": "", "^[+-]?(?:": r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)", "^-?(?:": "|0E[+-]"}


def with_plain_decimals(node: Schema, by_pydantic: bool) -> Schema:
    """pydantic gives a Decimal as a number or a string, with its bounds on the one and its digits on the other.

    The number gets the digits too. The string goes if there are bounds, as does any pattern that cannot be enforced.
    Since 2.14 the string may have no pattern, and then only the number is sure to be a decimal.
    """
    if places := _places(node):
        return node | {"pattern": _decimal_pattern(places)}
    branches: list[Any] = node.get("anyOf", [])
    if not any(_type(branch) in ("number", "integer") for branch in branches):
        return node
    kept: list[Any] = []
    for before, branch in pairwise([Schema(), *branches]):
        if _type(before) == "number" and (places := _places(branch)):
            kept[-1:] = _decimal_numbers(before, places)
            is_kept = len(before) == 1
        elif _type(branch) == "string" and by_pydantic and is_bare_decimal(node):
            kept[-1], is_kept = {"minimum": -_LARGEST, "maximum": _LARGEST} | kept[-1], False  # so it has no exponent
        else:
            is_kept = not isinstance(branch, dict) or can_be_enforced(branch.get("pattern", ""))
        kept += [branch] * is_kept
    return node | {"anyOf": kept}


def with_firm_bounds(node: Schema) -> Schema:
    """All bounds become inclusive: 0.99999999999999999 is read as 1, and llguidance lets 0 into (0, 0.5]."""
    for value in (node.get("const"), *node.get("enum", [])):
        if is_number(value) and abs(exact := _exactly(value)) * 10 ** _places_in(exact) > _EXACT_UP_TO:
            raise ValueError(f"the number {value} has too many digits to be kept exact, unless it is a string")
    if not (types := types_of(node) & {"integer", "number"}):
        return node
    step = _exactly(node["multipleOf"]) if node.get("multipleOf") else None
    widest = _RANGES.get(node.get("format", ""), (None, None))
    if step and "number" in types and step * 10 ** _places_in(step) > 1:  # or the float read would be no multiple
        widest = (-(edge := 10**_DIGITS // 10 ** _places_in(step) - 1), edge)
    if types == {"integer"}:
        step = Fraction(step.numerator if step else 1)
    bounds = {_BOUNDS[sign][0]: _bound(node, sign, step, edge) for sign, edge in zip(_BOUNDS, widest, strict=True)}
    firm = {key: bound for key, bound in bounds.items() if bound is not None}
    rest = without(node, *_BOUNDS[1], *_BOUNDS[-1])
    if shorter := _shorter(firm):
        return both(rest, {"anyOf": [{"type": sorted(types_of(node)), **firm}, {"enum": shorter}]})
    return rest | firm


def _bound(node: Schema, sign: int, step: Fraction | None, widest: int | None) -> float | None:
    """Worked out as a lower bound, on which `sign` mirrors an upper one."""
    inclusive, exclusive = _BOUNDS[sign]
    found = [sign * _exactly(each) for each in (node.get(inclusive), widest) if each is not None]
    if exclusive in node:
        edge = sign * _exactly(node[exclusive])
        found.append((edge // step + 1) * step if step else edge + _digit(edge, _DIGITS - 2))
    if not found:
        return None
    least = max(*found, Fraction(-_LARGEST))
    least = math.ceil(least / step) * step if step else least
    if "number" in types_of(node):  # llguidance may misread a float of more digits
        least = math.ceil(least / _digit(least, _DIGITS)) * _digit(least, _DIGITS)
    if least > _LARGEST:
        raise ValueError(f"`{inclusive}` is beyond what 64 bits hold")
    if least.denominator > 1:
        return sign * float(least)
    return sign * int(math.nextafter(least, math.inf) if float(least) < least else float(least))


def _digit(number: Fraction, count: int) -> Fraction:
    """The worth of its last digit, if it is written with this many."""
    return Fraction(10) ** ((Decimal(number.numerator) / number.denominator).adjusted() + 1 - count)


def _shorter(bounds: Schema) -> list[float]:
    """Up to 0.95, llguidance takes 0.90 and not 0.9. These are the bounds' own beginnings that are in range."""
    low, high = bounds.get("minimum", -math.inf), bounds.get("maximum", math.inf)
    outer = [_exactly(each) for each in (min(low, 0), max(high, 0)) if math.isfinite(each)]
    cut = {int(each * 10**places) / 10**places for each in outer for places in range(1, _places_in(each))}
    return sorted(each for each in cut if low <= each <= high)


def _exactly(number: float) -> Fraction:
    return Fraction(repr(number))


def _places_in(number: Fraction) -> int:
    return next(places for places in range(400) if (number * 10**places).denominator == 1)


def _type(branch: Any) -> Any:
    return branch.get("type") if isinstance(branch, dict) else None


def _places(node: Any) -> list[int] | None:
    """If it is a Decimal's string: how many digits may follow the point, by how many come before it."""
    pattern = node.get("pattern", "") if isinstance(node, dict) else ""
    if not any(pattern.startswith(start) and part in pattern[len(start) :] for start, part in _DECIMALS.items()):
        return None
    try:
        fits = re.compile(pattern).fullmatch
    except re.error:
        return None
    wholes = takewhile(fits, ("9" * count or "0" for count in range(_MANY + 1)))
    counts = range(1, _MANY + 1)
    return [len(list(takewhile(fits, (f"{whole}.{'9' * count}" for count in counts)))) for whole in wholes]


def _by_places(places: list[int]) -> dict[int, int]:
    """The most digits before the point, for each count after it."""
    return {count: whole for whole, count in enumerate(places)}


def _decimal_pattern(places: list[int]) -> str:
    forms = []
    for after, before in _by_places(places).items():
        whole = f"(?:0|[1-9][0-9]{{0,{before - 1}}})" if before else "0"
        forms.append(whole + (rf"(?:\.[0-9]{{1,{after}}}){'?' if before else ''}" if after else ""))
    return f"^-?(?:{'|'.join(forms)})$"


def _decimal_numbers(number: Schema, places: list[int]) -> list[Schema]:
    found = []
    for after, before in _by_places(places).items():
        edge = 10 ** min(before, _DIGITS)
        digits: Schema = {"exclusiveMinimum": -edge, "exclusiveMaximum": edge}
        if after < (_places_in(_exactly(number["multipleOf"])) if "multipleOf" in number else _MANY):
            digits["multipleOf"] = 1 / 10 ** min(after, _MOST_PLACES)
        halves = [{"exclusiveMinimum": 0}, {"exclusiveMaximum": 0}] if len(places) == 1 else [{}]  # 0 has a digit
        found += [both(number, digits | half) for half in halves]
    return found
