"""Builds the tokenizer of Kimi and Moonlight from tiktoken.model, without running the code that comes with it.

The file holds only the ranks of a byte-level BPE. The split pattern and the number of control tokens are in that code.
"""

import re
from base64 import b64decode
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

_CLASS = re.compile(r"\btokenization_(kimi|moonshot)\.TikTokenTokenizer\b")
_CONTROL_TOKENS = 256  # they follow the ranks, and tokenizer_config.json names only those in use

# o200k's pattern, but for runs of Han, which stand alone, and for slashes, which do not join a newline before them.
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
BRANCHES = (
    r"[\p{Han}]+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
)


def converted(path: Path, settings: dict[str, Any]) -> Tokenizer:
    """`settings` are tokenizer_config.json's."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    if not _CLASS.search(str(settings.get("auto_map"))):
        problem = f"{path.name} does not say how to split text, and tokenizer_config.json does not name Kimi's code"
        advice = "Add the model's tokenizer.json, and remove any auto_map from tokenizer_config.json"
        raise ValueError(f"{problem}. {advice}")
    converter: Any = TikTokenConverter(str(path), pattern="|".join(BRANCHES))  # type: ignore[no-untyped-call]
    converter.load_tiktoken_bpe = lambda _: _ranks(path)  # its own needs tiktoken, which caches a file by its path
    tokenizer: Tokenizer = converter.converted()

    named = {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
    first = tokenizer.get_vocab_size()
    # A file that is cut short at the end of a line is well formed, and shows only in the gap after it.
    if min(named, default=first) != first:
        raise ValueError(f"the added tokens of tokenizer_config.json do not follow {path.name}'s. Copy both again")
    for number in range(first, max([first + _CONTROL_TOKENS - 1, *named]) + 1):  # each gets the next id
        token = named.get(number, {"content": f"<|reserved_token_{number}|>", "special": True})
        tokenizer.add_tokens([AddedToken(token["content"], special=token.get("special", False), normalized=False)])
        if tokenizer.token_to_id(token["content"]) != number:
            raise ValueError(f"{token['content']} has two ids. Rename token {number} in tokenizer_config.json")
    return tokenizer


def _ranks(path: Path) -> dict[bytes, int]:
    """Each line has a token's bytes in base64, and its rank."""
    try:
        lines = filter(None, map(bytes.split, path.read_bytes().splitlines()))
        ranks = {b64decode(token, validate=True): int(rank) for token, rank in lines}
    except ValueError:
        ranks = {}
    if not ranks or sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError(f"{path.name} is not a list of ranked tokens. Download or copy it again")
    return ranks
