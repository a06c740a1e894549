"""ISO 8601 text for Arrow's dates, times, timestamps and durations, which are all counts of ticks.

The text depends on neither the unit nor a time zone database, and covers years that `datetime` does not.
"""

from datetime import date

import pyarrow as pa

_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_DAY = 86_400  # seconds
_EPOCH = date(1970, 1, 1).toordinal()
_CYCLE_YEARS, _CYCLE_DAYS = 400, 146_097  # after which the calendar repeats


def to_text(ticks: int, type_: pa.DataType) -> str:
    if pa.types.is_date(type_):
        return _date_text(ticks // _ticks_a_day(type_))
    digits = _DIGITS[type_.unit]
    if pa.types.is_time(type_):
        return _time_text(ticks, digits)
    if pa.types.is_duration(type_):
        seconds, rest = divmod(abs(ticks), 10**digits)
        return f"{'-' if ticks < 0 else ''}PT{seconds}{_fraction_text(rest, digits)}S"
    days, rest = divmod(ticks, _ticks_a_day(type_))
    return f"{_date_text(days)}T{_time_text(rest, digits)}{'Z' if type_.tz else ''}"


def to_ticks(text: str, type_: pa.DataType) -> int:
    if pa.types.is_date(type_):
        return _days(text) * _ticks_a_day(type_)
    digits = _DIGITS[type_.unit]
    if pa.types.is_time(type_):
        return _time_ticks(text, digits)
    if pa.types.is_duration(type_):
        return (-1 if text.startswith("-") else 1) * _second_ticks(text.strip("-PTS"), digits)
    day, time = text.removesuffix("Z").split("T")
    return _days(day) * _ticks_a_day(type_) + _time_ticks(time, digits)


def _ticks_a_day(type_: pa.DataType) -> int:
    if pa.types.is_date(type_):
        return 1 if pa.types.is_date32(type_) else _DAY * 1000
    return int(_DAY * 10 ** _DIGITS[type_.unit])


def _date_text(days: int) -> str:
    cycles, rest = divmod(days + _EPOCH - 1, _CYCLE_DAYS)
    day = date.fromordinal(rest + 1)
    year = day.year + cycles * _CYCLE_YEARS
    return (f"{year:04}" if 0 <= year <= 9999 else f"{year:+07}") + f"-{day.month:02}-{day.day:02}"


def _days(text: str) -> int:
    year, month, day = map(int, text.rsplit("-", 2))
    cycles, rest = divmod(year - 1, _CYCLE_YEARS)
    return date(rest + 1, month, day).toordinal() + cycles * _CYCLE_DAYS - _EPOCH


def _time_text(ticks: int, digits: int) -> str:
    seconds, rest = divmod(ticks, 10**digits)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{_fraction_text(rest, digits)}"


def _time_ticks(text: str, digits: int) -> int:
    hours, minutes, seconds = text.split(":")
    return int((int(hours) * 3600 + int(minutes) * 60) * 10**digits + _second_ticks(seconds, digits))


def _fraction_text(ticks: int, digits: int) -> str:
    return f".{ticks:0{digits}}".rstrip("0") if ticks else ""


def _second_ticks(text: str, digits: int) -> int:
    whole, _, fraction = text.partition(".")
    return int(whole + fraction.ljust(digits, "0"))
