"""Tells from lines and indentation how far a broken JSON row reaches, since its brackets and quotes cannot."""

import re
from enum import Enum, auto

from infer.jobs.formats.json_brackets import STRING

_MEMBER = re.compile(rb"%s\s*:" % STRING)
_WHOLE_STRING = re.compile(rb"%s,?" % STRING)
CLOSER = re.compile(rb"[\s\]]*}")


class Verdict(Enum):
    INSIDE = auto()
    CLOSES = auto()  # the row ends with the CLOSER that the line begins with
    OUTSIDE = auto()
    AMBIGUOUS = auto()


class BrokenRow:
    """Judges the lines after the row's first, one by one. Blank ones are left out."""

    def __init__(self, first: bytes, indent: int) -> None:
        self._first = self._previous = first.strip()
        self._indent = indent
        self._lacks_opener = bool(_MEMBER.match(self._first))
        self._members_indent: int | None = None
        self._open = [b"{"]  # what the ends of lines have opened, for a row that has no indentation
        self._note_opener(self._first[1:])

    @property
    def may_go_on(self) -> bool:
        """Whether the first line can be the first of several."""
        if self._lacks_opener:
            return not self._first.removesuffix(b",").endswith(b"}")
        return self._first.startswith((b"{", b"[")) and self._first.endswith((b"{", b"[", b",", b":"))

    def judge(self, line: bytes) -> Verdict:
        text, indent = line.strip(), len(line) - len(line.lstrip())
        if self._members_indent is None:
            if not self._continues_first_line(text, indent):
                return Verdict.OUTSIDE
            self._members_indent = self._indent if self._lacks_opener else indent
        is_indented = self._members_indent > (0 if self._lacks_opener else self._indent)
        verdict = self._by_indent(text, indent - self._members_indent) if is_indented else self._by_brackets(text)
        self._previous = text
        return verdict

    def _continues_first_line(self, text: bytes, indent: int) -> bool:
        if indent > self._indent:
            is_lone_brace = self._first == b"{" and not text.startswith(b"{")
            return is_lone_brace or self._first.endswith((b"[", b":")) or text.startswith(b'"')
        if self._lacks_opener:
            opens_list = self._first.endswith(b"[")
            return opens_list or text.startswith(b"}") or bool(_MEMBER.match(text))
        return self._first == b"{" and bool(_MEMBER.match(text))

    def _by_indent(self, text: bytes, deeper: int) -> Verdict:
        if text.startswith(b"{"):
            is_item = self._first.endswith(b"[") and not self._lacks_opener
            is_inner = deeper > 0 or (deeper == 0 and (is_item or self._previous.endswith(b":")))
            return Verdict.INSIDE if is_inner else Verdict.OUTSIDE
        if deeper >= 0:
            return Verdict.INSIDE
        if CLOSER.match(text):
            return Verdict.CLOSES
        # Anything else is the rest of a string that has a raw line break.
        return Verdict.OUTSIDE if text == b"]" or _WHOLE_STRING.fullmatch(text) else Verdict.INSIDE

    def _by_brackets(self, text: bytes) -> Verdict:
        in_list = self._open[-1] == b"["
        if text.startswith(b"{") and not in_list:
            return Verdict.AMBIGUOUS if b"[" in self._open or self._previous.endswith(b":") else Verdict.OUTSIDE
        if text == b"]" and len(self._open) == 1:
            return Verdict.OUTSIDE
        if text.startswith((b"}", b"]")):
            if in_list != text.startswith(b"]"):
                return Verdict.AMBIGUOUS
            self._open.pop()
            if not self._open:
                return Verdict.CLOSES
        self._note_opener(text)
        return Verdict.INSIDE

    def _note_opener(self, text: bytes) -> None:
        if text.endswith((b"{", b"[")):
            self._open.append(text[-1:])
