"""Numbers and untrusted text, made fit to print."""

import math


def printable(text: str) -> str:
    """Newlines, escape codes and lone surrogates are spelled out, so that data cannot steer the terminal."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def compact(number: float) -> str:
    """In at most six characters: 99,999, then 123k, 1.2M and so on."""
    if number < 99_999.5:
        return f"{number:,.0f}"
    for suffix in "kMBT":
        number /= 1000
        if number < 999.5:
            return f"{number:.{1 if number < 99.95 else 0}f}{suffix}"
    return f"{number * 1e12:.0e}"


def rate(per_second: float) -> str:
    return f"{per_second:.1f}" if 0 < per_second < 9.95 else compact(per_second)


def size(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.2f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.1f} MB"


def duration(seconds: float) -> str:
    """In its two largest units."""
    if not math.isfinite(seconds):
        return "?"
    minutes, whole_seconds = divmod(round(max(seconds, 0)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days:,}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{whole_seconds:02}s" if minutes else f"{whole_seconds}s"


def precise_duration(seconds: float) -> str:
    return f"{seconds:.1f}s" if seconds < 59.95 else duration(seconds)


def share(part: float, whole: float) -> float:
    """From 0 to 1, even where `whole` is 0 or `part` is not a number."""
    return min(part / whole, 1.0) if part > 0 and whole > 0 and math.isfinite(part) else 0.0
