"""Tells a document from a list of prompts, by the signs that a text's lines do not stand alone."""

import re
from collections import Counter
from enum import IntEnum
from itertools import groupby, pairwise

_WRAP_WIDTHS = range(40, 133)
_ENDS_A_SENTENCE = re.compile(r"""[.!?:]["')\]\u201d\u2019\u00bb*_`]*$""")
_BETWEEN_SENTENCES = re.compile(r"[a-z][.!?] +[A-Z]")
_REQUEST = re.compile(
    r"\W*\d*\W*(Write|Explain|Describe|Summari[sz]e|Translate|List|Give|Create|Generate|Compare|Suggest|Tell|Draft"
    r"|Rewrite|Classify|Provide|Compose|Design|Act as|You are)\b"
)

_FIELD = re.compile(r"\s*([^\W\d][^\s:?!,]*(?: [^\s:?!,]+){0,2}) ?: +(?:[^\s?]+ +){0,3}[^\s?]*[^\s.?!]")
_RULE = re.compile(r"\s*([-=_*~#+|^.]\s?){4,}")
_COLUMNS = re.compile(r"[^\s.?!](\s{3,}|\.{4,}\s*| \| )\S")
_AMOUNT = re.compile(r"(\d[.,]\d\d|[$\u20ac\u00a3\u00a5] ?[\d.,]*\d)( ?[A-Z]{3}| ?[\u20ac\u00a3])?$")

# These are matched with a whole line, in lower case and with single spaces.
_INVOICE = re.compile(r"(\S+ ){0,2}\W*(invoice|receipt|rechnung|factuur|factur[ae]|fattura)(?!s\b)[^?]{0,40}")
_TOTAL = re.compile(r"\W*(\w+ )?(\w*total\w*|totaal|gesamt\w*|summe|amount due|balance)\b[^?]{0,30}\d[^?]{0,6}")
_HEADER = re.compile(r"(from|to|cc|subject|date|sent|message-id): ?\S.*")
_GREETING = re.compile(r"dear( [^\s.?!]+\.?){1,4}|[^\s,]+( [^\s,]+){0,3},")
_FAREWELL = re.compile(r"(\w+ ){0,2}(regards|sincerely|faithfully|truly|wishes)|[^\s,]+( [^\s,]+){0,3},")


class Likeness(IntEnum):
    """To a document."""

    NONE = 0
    POSSIBLE = 1  # paragraphs of a line each, which may as well be passages to be run one by one
    LIKELY = 2
    PLAIN = 3


def likeness_of(text: str) -> Likeness:
    """`text` may be only the start of a file."""
    lines = [line.rstrip() for line in text.strip().splitlines()]
    filled = [line for line in lines if line]
    words = [" ".join(line.lower().split()) for line in filled]
    if len(filled) < 2:
        return Likeness.NONE
    broken, layout = _broken_lines(lines), _layout(filled)
    if _is_an_invoice(words) or _is_a_letter(words) or len(broken) >= max(3, len(filled) / 5):
        return Likeness.PLAIN
    signs, kinds = len(broken.union(*layout)), sum(len(kind) >= 2 for kind in (broken, *layout))
    if kinds >= 2 and signs >= len(filled) / 3 and "" in lines:
        return Likeness.PLAIN
    if signs >= max(2, len(filled) / 5) or (broken and len(filled) <= 5):
        return Likeness.LIKELY
    if _has_paragraphs(filled):
        has_a_title = len(filled[0]) < 80 and not filled[0].endswith((".", "?")) and "" in lines
        return Likeness.LIKELY if has_a_title else Likeness.POSSIBLE
    return Likeness.NONE


def _broken_lines(lines: list[str]) -> set[str]:
    """Those of hard-wrapped paragraphs that end in the middle of a sentence."""
    broken = set[str]()
    for block in (list(group) for is_filled, group in groupby(lines, bool) if is_filled):
        width = sorted(map(len, block))[len(block) * 9 // 10]
        unfinished = [pair for pair in pairwise(block) if not _ENDS_A_SENTENCE.search(pair[0])]
        full = [(line, below) for line, below in unfinished if len(line) + len(below.split()[0]) >= 0.85 * width]
        # A list of prompts may lack capitals and full stops too, but its lines are seldom of one length.
        is_punctuated = _ENDS_A_SENTENCE.search(block[-1]) or any(map(_BETWEEN_SENTENCES.search, block))
        has_sentences = not block[0][0].islower() and is_punctuated
        if has_sentences and width in _WRAP_WIDTHS and len(full) >= 0.7 * len(unfinished):
            broken.update(line for line, below in full if below.lstrip()[0].islower() or line.isupper())
    return broken


def _layout(lines: list[str]) -> list[set[str]]:
    """The lines of each kind that a form has. A kind that all lines are of is only the shape of a list."""
    fields = {line: re.sub(r"\d", "", found[1]) for line in lines if (found := _FIELD.fullmatch(line))}
    names = Counter(fields.values())
    kinds = [
        {line for line, name in fields.items() if names[name] == 1},
        set(filter(_RULE.fullmatch, lines)),
        {line for line in lines if len(line) < 200 and (_COLUMNS.search(line) or _AMOUNT.search(line))},
    ]
    return [kind for kind in kinds if len(kind) < len(set(lines))]


def _is_an_invoice(lines: list[str]) -> bool:
    """It says that it is one, though not on every line as a list of them would, and it has a total."""
    named = sum(bool(_INVOICE.fullmatch(line)) for line in lines)
    return 0 < named <= min(8, len(lines) / 2) and any(map(_TOTAL.fullmatch, lines))


def _is_a_letter(lines: list[str]) -> bool:
    """It has an e-mail's headers, or else a greeting near its top and a farewell and a name near its end."""
    headers = {found[1] for line in lines[:30] if (found := _HEADER.fullmatch(line))}
    if len(headers) >= 2 and not headers.isdisjoint(["subject", "message-id"]):
        return True
    top = next((at for at, line in enumerate(lines[:12]) if _GREETING.fullmatch(line)), len(lines))
    is_a_list = sum(line.endswith(",") for line in lines) >= max(4, len(lines) / 2)
    endings = pairwise(lines[top + 2 :][-6:])
    return not is_a_list and any(_FAREWELL.fullmatch(line) and _may_be_a_name(below) for line, below in endings)


def _may_be_a_name(line: str) -> bool:
    """A title or a firm may follow it."""
    return len(re.split(r"[,|(]| - ", line)[0].split()) <= 5


def _has_paragraphs(lines: list[str]) -> bool:
    """Of a line each. Those of prose mostly end in a full stop, and a list of prompts has more requests."""
    paragraphs = sum(len(line) > 100 and line.endswith((".", '"', "\u201d")) for line in lines)
    requests = sum(bool(line.endswith("?") or _REQUEST.match(line)) for line in lines)
    return paragraphs >= max(2, len(lines) / 3) and requests <= len(lines) / 10
