"""Lengths of time as people type them."""

import re
from typing import Any

from infer.engine.settings import Kind

_NUMBER = r"(\d+(?:\.\d+)?)"
_WITH_UNITS = re.compile(rf"(?:{_NUMBER}d)?(?:{_NUMBER}h)?(?:{_NUMBER}m(?:in)?)?(?:{_NUMBER}s)?")
_AS_SLURM_WRITES = re.compile(r"(?:(\d+)-)?(\d+):([0-5]?\d):([0-5]?\d)")
_SECONDS = (86400, 3600, 60, 1)


def duration(*, bare_seconds: bool) -> Kind:
    """SLURM reads a bare number as minutes and most tools as seconds, so a time limit must not be one."""

    def convert(value: Any) -> float:
        typed = str(value).lower().replace(" ", "")
        if bare_seconds and re.fullmatch(_NUMBER, typed):
            typed += "s"
        match = _WITH_UNITS.fullmatch(typed) or _AS_SLURM_WRITES.fullmatch(typed)
        seconds = (
            sum(float(part or 0) * unit for part, unit in zip(match.groups(), _SECONDS, strict=True)) if match else 0
        )
        if not seconds:
            raise ValueError("a length of time, such as 90s, 3h50m or 3:50:00")
        return seconds

    return Kind(convert, str, "TIME")


def spoken(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
