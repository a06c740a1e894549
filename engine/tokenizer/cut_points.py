"""Works out where a tokenizer's text can be cut so that the parts, each tokenized alone, give the whole text's ids.

One place is the end of a word: after a letter or a digit, and before a separator such as a space or a full stop. That
is inside no run of blanks, digits or punctuation, no contraction and no combining sequence. It is allowed only if every
stage of the tokenizer is known not to look across it. The other is before an added token, which needs no such check.
"""

import json
import re
import string
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenizers import Tokenizer, models

from infer.engine.tokenizer import kimi
from infer.engine.tokenizer.turn_markers import any_of

Stage = dict[str, Any]  # a normalizer or a pre-tokenizer, as in tokenizer.json

# Letters and digits in every version of Unicode, which NFC and NFKC leave as they are, whatever comes before them.
LETTERS = (
    "0-9A-Za-z\u00df-\u00f6\u00f8-\u00ff\u03ac-\u03ce\u0430-\u044f\u0561-\u0586\u10d0-\u10f0"  # European scripts
    "\u05d0-\u05ea\u0627-\u063a\u0641-\u064a"  # Hebrew and Arabic
    "\u0905-\u0939\u0995-\u09a8\u09aa-\u09b0\u0e01-\u0e2e"  # Devanagari, Bengali and Thai
    "\u3041-\u3094\u30a1-\u30fa\u4e00-\u9fa5\uac00-\ud7a3"  # kana, Han and Hangul
)
SEPARATORS = ' \n.,:;?!")\u3001\u3002\uff0c\uff1a\uff1f\uff01'  # no apostrophe, which may belong to the word before
SPACE = "\u2581"  # as SentencePiece writes it
REPLACEMENTS = (  # those that stand for SentencePiece's treatment of spaces
    ({"String": " "}, SPACE),
    ({"Regex": rf"\A{SPACE}"}, SPACE * 2),
    ({"Regex": " {2,}"}, " "),
    ({"Regex": r"\A +| +\z"}, ""),
)

# The branches of published split patterns: GPT-2's, Llama 3's, Qwen's, o200k, Tekken, DeepSeek-V3's and Kimi's. None
# looks behind, or takes or tests a separator after a letter or a digit, so there a separator is as good as the end.
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
PUNCTUATION_BRANCHES = (
    *(r" ?[^\s\p{L}\p{N}]+" + newlines for newlines in ("", r"[\r\n]*", r"[\r\n/]*")),
    *(r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}\r\n]+", r" ?[\p{P}\p{S}]+[\r\n]*"),
)
BRANCHES = (
    *PUNCTUATION_BRANCHES,
    *kimi.BRANCHES,
    *(_CONTRACTION, "'(?i:[sdmt]|ll|ve|re)", "'s", "'t", "'re", "'ve", "'m", "'ll", "'d"),
    *(r" ?\p{L}+", _LEAD + r"\p{L}+", _LEAD + r"[\p{L}\p{M}]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"),
    *(f"{_LEAD}{_UPPER}{a}{_LOWER}{b}{end}" for a, b in ("*+", "+*") for end in ("", f"{_CONTRACTION}?")),
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    *(r"\p{N}", r"\p{N}{1}", r"\p{N}{1,3}", r"\p{N}+", r" ?\p{N}+"),
    *(r"\s*[\r\n]+", r"\s*[\r\n]", r"\s+(?!\S)", r"\s+"),
)


class CutPoints(NamedTuple):
    """A part that follows a cut is tokenized after `anchor`, whose own ids are then dropped.

    The anchor stands for the text before the cut, and takes any space that a tokenizer adds at the start of a text.
    """

    pattern: str  # a regular expression that matches no characters
    anchor: str


def cut_points(tokenizer: Tokenizer) -> CutPoints | None:
    if tokenizer.truncation or tokenizer.padding:
        return None
    tokens = tokenizer.get_added_tokens_decoder().values()
    added = [t.content for t in tokens] + [_normalized(tokenizer, t.content) for t in tokens if t.normalized]
    # What follows an added token is a new text to the tokenizer, so a word that may end one is no place to cut.
    endings = "".join(sorted({text[-1:] + text[-1:].upper() for text in added}))
    anchor = next((letter for letter in string.ascii_lowercase if letter not in endings), None)
    patterns = [each for each in (_at_word_ends(tokenizer, added, endings), _before_added_tokens(tokenizer)) if each]
    return CutPoints("|".join(patterns), anchor) if patterns and anchor else None


def _at_word_ends(tokenizer: Tokenizer, added: list[str], endings: str) -> str | None:
    if not all(map(_keeps_word_ends, _stages(tokenizer.normalizer))):
        return None
    # Each separator, as the pre-tokenizer gets it. One that an added token has after a letter is no place to cut.
    seen_as = {each: _normalized(tokenizer, f"a{each}a").rpartition("a")[0][-1] for each in SEPARATORS}
    inside_added = _after_letters("\0".join(added))
    seen_as = {each: seen for each, seen in seen_as.items() if not inside_added & {each, seen}}
    if not (separators := "".join(_kept_apart(tokenizer, seen_as))):
        return None
    return f"(?=[{re.escape(separators)}])(?<=[{LETTERS}])(?<![ {re.escape(endings)}])"  # no set may be empty


def _keeps_word_ends(normalizer: Stage) -> bool:
    """Whether a letter before a separator is still that afterwards, with neither side depending on the other."""
    if normalizer["type"] == "Replace":
        return (normalizer["pattern"], normalizer["content"]) in REPLACEMENTS
    return normalizer["type"] in ("NFC", "NFKC", "Lowercase", "Prepend", "Strip")


def _kept_apart(tokenizer: Tokenizer, seen_as: dict[str, str]) -> list[str]:
    """The separators that never share a token with the letter before them.

    Once a pre-tokenizer has split there, nothing after it sees across. One that splits after only some letters makes
    the anchor a poor stand-in for any later stage that puts a space before each split, so `uneven` notes that.
    """
    apart: list[str] = []
    uneven = False
    for stage in _stages(tokenizer.pre_tokenizer):
        kind = stage["type"]
        if uneven and (stage.get("add_prefix_space") or stage.get("prepend_scheme") == "always"):
            return apart
        if (kind == "ByteLevel" and stage["use_regex"]) or _splits_at_every_separator(stage):
            return list(seen_as)
        if kind == "Metaspace" and stage["replacement"] == SPACE:
            seen_as = {each: seen.replace(" ", SPACE) for each, seen in seen_as.items()}
            apart += [each for each, seen in seen_as.items() if seen == SPACE and stage["split"]]
        elif kind == "WhitespaceSplit":
            apart += [each for each, seen in seen_as.items() if seen.isspace()]
        elif _splits_by_class(stage):
            uneven = True
        elif not (_splits_at_spaces(stage) and seen_as.get(" ") == SPACE):  # as Gemma's does, when none are left
            return apart
    joined = _joined_by_merges(tokenizer)
    return [each for each, seen in seen_as.items() if each in apart or (joined is not None and seen not in joined)]


def _branches(stage: Stage) -> set[str]:
    """Those of a `Split` whose pattern has no other branches than the known ones."""
    pattern = stage.get("pattern", {}).get("Regex", "").replace("\r", r"\r").replace("\n", r"\n")
    known = any_of(BRANCHES)
    found = re.findall(rf"({known})(?:\||\Z)", pattern)
    return set(found) if "|".join(found) == pattern else set()


def _splits_at_every_separator(stage: Stage) -> bool:
    """It does if each begins a match, and the matches become splits."""
    branches = _branches(stage)
    if r"\s+" not in branches or branches.isdisjoint(PUNCTUATION_BRANCHES):
        return False
    return (stage["behavior"], stage["invert"]) in (("Isolated", False), ("Removed", True))


def _splits_by_class(stage: Stage) -> bool:
    """Whether it sets apart digits, punctuation or the like, without looking across the end of a word."""
    if stage["type"] == "Punctuation":
        return stage["behavior"] in ("Isolated", "Contiguous")
    if _branches(stage):
        return (stage["behavior"], stage["invert"]) == ("Isolated", False)
    return bool(stage["type"] == "Digits")


def _splits_at_spaces(stage: Stage) -> bool:
    return stage["type"] == "Split" and (stage["pattern"], stage["invert"]) == ({"String": " "}, False)


def _joined_by_merges(tokenizer: Tokenizer) -> set[str] | None:
    """What a BPE that gets whole sentences, as Llama 2's does, can merge with a letter before it. None if anything.

    No character may be unknown to it, since those are dropped or fused.
    """
    model = tokenizer.model
    if not isinstance(model, models.BPE) or not model.byte_fallback:
        return None
    if model.ignore_merges or model.continuing_subword_prefix or model.end_of_word_suffix:
        return None
    pieces = set(tokenizer.get_vocab(with_added_tokens=False))
    bytes_ = [f"<0x{byte:02X}>" for byte in range(256)]
    if not all(name in pieces or (byte < 128 and chr(byte) in pieces) for byte, name in enumerate(bytes_)):
        return None
    others = "\0".join(pieces.difference(bytes_))
    return None if re.search("<0x..>", others) else _after_letters(others)


def _before_added_tokens(tokenizer: Tokenizer) -> str | None:
    """Added tokens are found first, and the texts between them are tokenized one by one, whatever the stages."""
    added = [token for token in tokenizer.get_added_tokens_decoder().values() if not token.normalized]
    if tokenizer.encode_special_tokens or any(token.lstrip or token.single_word for token in added):
        return None
    inside = {character for token in added for character in token.content[1:]}
    starts = [text for token in added if (text := token.content)[0] not in inside and not text[0].isspace()]
    # Numbered ones are spares that come by the thousand, and each would be tried at every `<` of a page of HTML.
    starts = [text for text in starts if not re.search(r"\d", text)]
    firsts = re.escape("".join({text[0] for text in starts}))  # quicker to test at each character than them all
    return f"(?=[{firsts}])(?={any_of(starts)})" if starts else None


def _stages(part: Any) -> Iterator[Stage]:
    pending = [json.loads(part.__getstate__())] if part is not None else []
    while pending:
        stage = pending.pop(0)
        if stage["type"] == "Sequence":
            pending[:0] = stage.get("normalizers") or stage.get("pretokenizers") or ()
        else:
            yield stage


def _normalized(tokenizer: Tokenizer, text: str) -> str:
    return text if tokenizer.normalizer is None else str(tokenizer.normalizer.normalize_str(text))


def _after_letters(text: str) -> set[str]:
    return set(re.findall(rf"(?<=[{LETTERS}])\W", text))
