"""Reads the little that matters here of Excel's number formats and formulas."""

import re
from functools import lru_cache

from infer.jobs.formats.workbook.markup import column_letters

# Quoted text, an escaped character, a colour or a locale, padding, or any one character.
_TOKEN = re.compile(r'"[^"]*"|\\.|\[[^]]*]|[_*].|.', re.DOTALL)
_ARITHMETIC = re.compile(r"[\w)\]] *[-+*/&]")
_AGGREGATE = re.compile(
    r"\b(?:SUM|SUBTOTAL|AGGREGATE|AVERAGE|MEDIAN|MIN|MAX|COUNTA?)\((?:\d+[,;])*"
    r"(?:\[?\.?\$?(?P<column>[A-Z]+)\$?\d+:|\w*\[(?![.@]|\[#This))"  # a range, or a table's whole column
)


@lru_cache(256)
def _tokens(format: str) -> list[str]:
    """Of its first section, which is for positive numbers."""
    tokens = [token for token in _TOKEN.findall(format) if token[0] not in "[_*"]
    return tokens[: tokens.index(";")] if ";" in tokens else tokens


def is_percentage(format: str) -> bool:
    return "%" in _tokens(format)


@lru_cache(256)
def is_date(format: str) -> bool:
    return not {"y", "d"}.isdisjoint(_tokens(format.lower()))


def is_code(format: str) -> bool:
    """Whether it pads a whole number with zeros, as 000, 00000-0000 and "INV-"0000 do."""
    tokens = _tokens(format)
    return tokens.count("0") > 1 and not any(token in ".,%/?" or token.isalpha() for token in tokens)


def as_code(number: float, format: str) -> str | None:
    """None for a number that such a format would not show in full."""
    if number < 0 or not number.is_integer():
        return None
    digits, tokens, pieces = list(f"{number:.0f}"), _tokens(format), []
    first = next(at for at, token in enumerate(tokens) if token in "0#")
    for at, token in reversed(list(enumerate(tokens))):
        if token not in "0#":
            pieces.append(token[1:] if token[0] == "\\" else token.strip('"'))
        elif not digits:
            pieces.append(token.strip("#"))
        else:
            pieces.append("".join(digits) if at == first else digits.pop())
    return "".join(reversed(pieces))


def is_total(formula: str, column: int) -> bool:
    """Whether it sums up cells of the column that it stands in, and no more, as MAX(A$1:A4)+1 does to number a row."""
    if _ARITHMETIC.search(formula):
        return False
    return any(found["column"] in (None, column_letters(column)) for found in _AGGREGATE.finditer(formula))
