"""Prints indented lines on standard output: wrapped and coloured on a terminal, and as they are elsewhere."""

import io
import os
import shutil
import sys
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from infer.cli.display.phrases import printable

_INDENT = "  "
_NARROWEST = 20  # columns of text, however deep the indent
_PART_OF_WORDS = "\t\u00ad\u200c\u200d"  # a tab, a soft hyphen, and the joiners that Persian and emoji need


class Line(NamedTuple):
    depth: int
    text: str = ""
    style: str = ""  # as Rich names it


def print_lines(lines: Iterable[Line]) -> None:
    """Ends the command, without a word, once the output's reader has gone."""
    safe = [line._replace(text=_readable(line.text)) for line in lines]
    if sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
        page = _for_a_terminal(safe)
    else:
        page = "".join(f"{_INDENT * depth * bool(text)}{text}\n" for depth, text, _ in safe)
    try:
        sys.stdout.write(_encodable(page))
        sys.stdout.flush()
    except BrokenPipeError:
        raise SystemExit(0) from None


def _readable(text: str) -> str:
    """Escapes whatever could control the terminal or reorder the line. Unlike `printable`, it keeps all blanks."""
    if text.isprintable():
        return text
    return "".join(
        char if char in _PART_OF_WORDS or unicodedata.category(char) == "Zs" else printable(char) for char in text
    )


def _encodable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _for_a_terminal(lines: list[Line]) -> str:
    """A line that the terminal wrapped would go on in the first column, where only headings belong."""
    from rich.console import Console
    from rich.text import Text

    canvas, columns = io.StringIO(), shutil.get_terminal_size().columns
    console = Console(file=canvas, force_terminal=True, color_system="standard")
    for depth, text, style in lines:
        indent = _INDENT * depth
        for piece in Text(_encodable(text), style).wrap(console, max(columns - len(indent), _NARROWEST)):
            piece.rstrip()
            console.print(Text(indent) + piece, soft_wrap=True)
    return canvas.getvalue()
