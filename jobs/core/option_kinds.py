"""The kinds of value that a job's options take: each checks what was typed, and converts it."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from infer.engine.core.settings import BadSetting, Kind, one_of, text
from infer.jobs.core.precision import CHECKPOINT_FORMATS

_NUMBER = r"(\d+(?:\.\d+)?)"
_WITH_UNITS = re.compile(rf"(?:{_NUMBER}d)?(?:{_NUMBER}h)?(?:{_NUMBER}m(?:in)?)?(?:{_NUMBER}s)?")
_AS_SLURM_WRITES = re.compile(r"(?:(\d+)-)?(\d+):([0-5]?\d):([0-5]?\d)")
_LIKE_A_PATH = re.compile(r"^[^\s/]*/|\.\w+\s*$")
_MODES = one_of("int8", "int4", "fp8")
_SECONDS = (86400, 3600, 60, 1)


def duration(*, bare_seconds: bool) -> Kind:
    """SLURM reads a bare number as minutes and most tools as seconds, so a time limit must not be one."""

    def convert(value: Any) -> float:
        typed = str(value).lower().replace(" ", "")
        if bare_seconds and re.fullmatch(_NUMBER, typed):
            typed += "s"
        match = _WITH_UNITS.fullmatch(typed) or _AS_SLURM_WRITES.fullmatch(typed)
        parts = zip(match.groups(), _SECONDS, strict=True) if match else ()
        seconds = sum(float(part or 0) * unit for part, unit in parts)
        if not seconds:
            raise ValueError("a length of time, such as 90s, 3h50m or 3:50:00")
        return seconds

    return Kind(convert, str, "TIME")


def _file_text(value: Any) -> str:
    with suppress(OSError, ValueError, TypeError):
        if (content := Path(value).expanduser().read_text(encoding="utf-8-sig")).strip():
            return content
    raise ValueError("a readable UTF-8 file with something in it")


def _text_or_file(value: Any) -> str:
    """@FILE is the file's text, and @@ a plain @. So is the @ of a sentence, which cannot be a mistyped name."""
    typed: str = text("").convert(value)
    if not typed.startswith("@") or typed.startswith("@@"):
        return typed.removeprefix("@")
    name = typed[1:]
    if len(name.split()) > 1 and not _LIKE_A_PATH.search(name) and not os.path.lexists(name):
        return typed
    try:
        return _file_text(name).removesuffix("\n")  # an editor's last newline, which nobody meant for the prompt
    except ValueError as wanted:
        raise ValueError(f"@ and {wanted} (for text that begins with @, write @@)") from None


def _name_or_path(value: Any) -> str:
    typed: str = text("").convert(os.fspath(value) if isinstance(value, os.PathLike) else value)
    return typed


def _json_object(value: Any) -> dict[str, Any]:
    with suppress(ValueError, TypeError):
        if isinstance(parsed := json.loads(value if isinstance(value, str) else json.dumps(value)), dict):
            return parsed
    raise ValueError("""a JSON object, such as '{"enable_thinking": false}'""")


def json_in_file(name: str, value: Any) -> Any:
    """`value` is the name of a JSON file, or the JSON itself."""
    if not isinstance(value, str | os.PathLike):
        return value
    is_json = isinstance(value, str) and value.lstrip().startswith(("{", "["))
    try:
        return json.loads(str(value) if is_json else Path(str(value).removeprefix("@")).expanduser().read_bytes())
    except OSError as error:
        raise BadSetting(name, f"names {str(value)[:200]}, which cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BadSetting(name, f"{'' if is_json else f'{value} '}is not valid JSON: {error}") from None


def _messages(value: Any) -> list[dict[str, Any]]:
    """A chat may also come as a row has it, under `messages`."""
    items = value.get("messages") if isinstance(value, dict) else value
    wanted = 'a JSON list of messages, such as [{"role": "user", "content": "{{ question }}"}]'
    if not isinstance(items, list | tuple) or not items:
        raise ValueError(wanted)
    for number, item in enumerate(items, 1):
        if not isinstance(item, dict):
            raise BadSetting("messages", f"must be {wanted}. Message {number} is {repr(item)[:60]}")
        if isinstance(content := item.get("content"), dict) and "type" not in content:
            advice = f"For an answer in JSON, write it as a string: {json.dumps(json.dumps(content, default=str))[:80]}"
            raise BadSetting("messages", f"has an object for the content of message {number}. {advice}")
    try:
        return list(json.loads(json.dumps(items, ensure_ascii=False, allow_nan=False).encode()))
    except (TypeError, ValueError):
        raise ValueError(wanted) from None


def _vote(value: Any) -> str:
    typed: str = text("").convert(value)
    if not re.fullmatch(r"text|number|(field|regex):.+", typed, re.DOTALL):
        raise ValueError("text, number, field:NAME or regex:PATTERN")
    try:
        re.compile(typed.removeprefix("regex:") if typed.startswith("regex:") else "")
    except (re.error, OverflowError) as error:
        raise BadSetting("vote", f"has no valid regular expression: {error}") from None
    return typed


def _quantization(value: Any) -> Any:
    if str(value).lower() in CHECKPOINT_FORMATS:
        raise BadSetting(
            "quantization",
            f"{value} names a checkpoint's format, which is read from its files and needs no option. Leave it out. "
            "To quantize a 16-bit model as it loads, give int8, int4 or fp8",
        )
    return _MODES.convert(value)


def _count_or_share(value: Any) -> str:
    if not re.fullmatch(r"\d+|(100|\d?\d(\.\d+)?)%", str(value)):
        raise ValueError("a number of rows, or a percentage such as 0.5%")
    return str(value)


def _ray_address(value: Any) -> str:
    address = re.fullmatch(r"auto|[\w.:\[\]-]+:(\d{1,5})", str(value))
    if not address or int(address[1] or 0) >= 2**16:
        raise ValueError("auto, or the HOST:PORT of the cluster's head (not a ray:// address)")
    return str(value)


FILE_TEXT = Kind(_file_text, str, "FILE")
TEXT_OR_FILE = Kind(_text_or_file, str, "TEXT")
ADAPTER = Kind(_name_or_path, str, "ADAPTER")
JSON_OBJECT = Kind(_json_object, str, "JSON")
MESSAGES = Kind(_messages, str, "FILE", may_be_a_file=True)
VOTE = Kind(_vote, str, "HOW")
QUANTIZATION = replace(_MODES, convert=_quantization)
COUNT_OR_SHARE = Kind(_count_or_share, str, "N|P%")
RAY_ADDRESS = Kind(_ray_address, str, "ADDRESS")
