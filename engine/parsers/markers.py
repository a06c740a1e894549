"""Compares pieces of rendered chats by whole markers and words, so that no comparison cuts one in two."""

import re
from itertools import takewhile

MARKER = re.compile(r"<[^<>\s][^<>\n]{0,60}>|\[/?[A-Z][A-Z_ ]+\]|◁/?\w+▷")
_ATOM = re.compile(rf"{MARKER.pattern}|\w+|.", re.DOTALL)


def atoms(text: str) -> list[str]:
    """Markers, words and single characters."""
    return _ATOM.findall(text)


def fine_atoms(text: str) -> list[str]:
    """A tag with attributes is taken apart too, since they may hold a name or an id."""
    return [each for atom in atoms(text) for each in (re.findall(r"\w+|.", atom) if "=" in atom else [atom])]


def common_start(first: str, second: str) -> str:
    return "".join(_alike(atoms(first), atoms(second)))


def common_end(first: str, second: str) -> str:
    return "".join(_alike(atoms(first)[::-1], atoms(second)[::-1])[::-1])


def beyond(text: str, other: str) -> str:
    """The text from where it parts from the other. Up to there they may be indented differently."""
    own, others = ([found for found in _ATOM.finditer(each) if found[0].strip()] for each in (text, other))
    if same := len(_alike([found[0] for found in own], [found[0] for found in others])):
        text, other = text[own[same - 1].end() :], other[others[same - 1].end() :]
    return text.removeprefix(common_start(leading_blanks(text), leading_blanks(other)))


def from_last_marker(text: str) -> str:
    return text[max((found.start() for found in MARKER.finditer(text)), default=0) :]


def leading_blanks(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def _alike(first: list[str], second: list[str]) -> list[str]:
    return [atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]
