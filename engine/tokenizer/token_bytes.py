"""Maps tokens to their exact bytes. Decoding a token alone would lose a leading space, or a part of a character."""

import json
import re
from functools import cache, cached_property

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes printable bytes as themselves, and the others as the characters from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + at): byte for at, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))}


class TokenBytes:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = {number: token.content for number, token in tokenizer.get_added_tokens_decoder().items()}
        self.bytes_of = cache(self._bytes_of)

    def _bytes_of(self, token: int) -> bytes:
        """Empty for an id that is in the model's padded vocabulary but not in the tokenizer's."""
        if token in self._added:
            return str(self._added[token]).encode()
        piece: str = self._tokenizer.id_to_token(token) or ""
        if "ByteLevel" in self._decoders and _BYTE_OF.keys() >= set(piece):
            return bytes(_BYTE_OF[character] for character in piece)
        if "ByteFallback" in self._decoders and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return piece.replace("\u2581", " ").encode()

    def tokens_of(self, text: str) -> list[int]:
        """Tokenizes text as a continuation, without the space that some tokenizers add before the first word."""
        plain: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        tokens, wanted = plain, text.encode()
        if b"".join(map(self.bytes_of, plain)) != wanted:
            tokens = self._tokenizer.encode("\n" + text, add_special_tokens=False).ids
        spelled = b""
        for start in reversed(range(len(tokens))):
            if (spelled := self.bytes_of(tokens[start]) + spelled) == wanted:
                return tokens[start:]
        return plain

    @cached_property
    def _decoders(self) -> set[str]:
        decoder = json.loads(self._tokenizer.decoder.__getstate__()) if self._tokenizer.decoder else {}
        return {each.get("type") for each in decoder.get("decoders", [decoder])}
