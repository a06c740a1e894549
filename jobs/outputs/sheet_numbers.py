"""Gives a spreadsheet numbers that it can sum where a record has them as text, if no digit is lost by that."""

import re
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from typing import Any

from infer.jobs.formats.sheet_cells import EXCEL_DIGITS
from infer.jobs.formats.table import Table

_PLAIN = re.compile(r"0|-?[1-9][0-9]*|-?(?:0|[1-9][0-9]*)\.[0-9]*[1-9]")  # as a spreadsheet prints a number


def with_decimals(table: Table) -> Table:
    """JSON has a Parquet file's decimals as text. One with more digits than a spreadsheet keeps stays so."""
    places = [at for at, column in enumerate(table.columns) if str(column.declared).startswith("decimal")]
    return _converted(table, places, _decimal)


def with_plain_numbers(table: Table) -> Table:
    """A CSV file has only text. A column of it becomes numbers if every one of them prints as it was typed."""
    places = [at for at, column in enumerate(table.columns) if column.is_untyped]
    for row in table.rows() if places else ():
        if not (places := [at for at in places if not row[at] or _number(row[at]) is not None]):
            break
    return _converted(table, places, _number)


def _number(text: Any) -> int | float | None:
    if not isinstance(text, str) or not _PLAIN.fullmatch(text) or sum(map(str.isdigit, text)) > EXCEL_DIGITS:
        return None
    number = float(text) if "." in text else int(text)
    return number if repr(number) == text else None  # a tiny one is printed with an exponent


def _decimal(text: Any) -> int | float | None:
    try:
        digits = f"{Decimal(text):f}"
    except (TypeError, ValueError, InvalidOperation):
        return None
    whole, _, fraction = digits.lstrip("-").partition(".")
    if len((whole + fraction.rstrip("0")).lstrip("0")) > EXCEL_DIGITS:
        return None
    return float(digits) if fraction else int(digits)


def _converted(table: Table, places: list[int], number_of: Callable[[Any], int | float | None]) -> Table:
    def convert(row: list[Any]) -> list[Any]:
        for at in places:
            if (number := number_of(row[at])) is not None:
                row[at] = number
        return row

    return table._replace(rows=lambda: map(convert, table.rows())) if places else table
