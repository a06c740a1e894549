"""Finds where each token begins in a text, for `text_offset` in a completion's logprobs."""

import codecs
from collections.abc import Iterable, Iterator
from itertools import accumulate, takewhile
from operator import eq

_SLACK = 4  # characters of the text that each character of a token that was not found may stand for


def running_offsets(tokens: list[bytes]) -> list[int]:
    """The characters that begin in the tokens before each, whether or not a text shows them."""
    return list(accumulate((sum(byte & 0xC0 != 0x80 for byte in token) for token in tokens), initial=0))[:-1]


def offsets_in(text: str, tokens: Iterable[bytes]) -> Iterator[int]:
    """The text need not be the tokens joined. A token that it lacks has no width.

    It may lack a control token, the space that SentencePiece puts before a word, and what follows a stop string. A
    normalizer may have changed it, a control token may have swallowed the whitespace beside it, and the tokens may be
    those of a truncated prompt.
    """
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    pieces = [(bool(decoder.getstate()[0]), decoder.decode(token)) for token in tokens]
    spelled = "".join(piece for _, piece in pieces)
    shared_ending = sum(takewhile(bool, map(eq, reversed(text), reversed(spelled))))
    at, slack, left = 0, 0, len(spelled)
    for within_a_character, piece in pieces:
        if 0 < left <= shared_ending:
            at = max(at, len(text) - left)
        left -= len(piece)
        if span := _span_of(piece, text, at, slack):
            (start, at), slack = span, slack if piece.isspace() or not piece else 0
        else:
            start, slack = at, slack + _SLACK * len(piece)
        yield min(start + within_a_character, len(text))


def _span_of(piece: str, text: str, at: int, slack: int) -> tuple[int, int] | None:
    if piece.startswith(whole_or_cut := text[at : at + len(piece)]):
        return at, at + len(whole_or_cut)
    if not (word := piece.lstrip()):
        return None
    while at < len(text) and text[at].isspace():
        at += 1
    if (found := text.find(word, at, at + slack + len(word))) < 0:
        return None
    return found - (len(piece) - len(word) if text.endswith(piece, 0, found + len(word)) else 0), found + len(word)
