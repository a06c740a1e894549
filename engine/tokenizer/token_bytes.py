"""Maps tokens to their exact bytes. Decoding a token alone would lose a leading space, or a part of a character."""

import json
import re
from functools import cache

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes printable bytes as themselves, and the others as the characters from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + at): byte for at, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))}
_CHARACTER_OF = {byte: character for character, byte in _BYTE_OF.items()}
_NEIGHBOUR = "a"


def byte_level_spelling(data: bytes) -> str:
    return "".join(_CHARACTER_OF[byte] for byte in data)


def _decoder_types(tokenizer: Tokenizer) -> set[str]:
    decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
    return {step.get("type") for step in decoder.get("decoders", [decoder])}


class TokenBytes:
    """A token's bytes are what the decoder writes for it in the middle of a text. A control token's are its name."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self.is_byte_level = "ByteLevel" in _decoder_types(tokenizer)
        self.bytes_of = cache(self._bytes_of)

    def _bytes_of(self, token: int) -> bytes:
        """Empty for an id that is in the model's padded vocabulary but not in the tokenizer's."""
        if (added := self._added.get(token)) and added.special:
            return str(added.content).encode()
        piece: str = self._tokenizer.id_to_token(token) or ""
        if self.is_byte_level and _BYTE_OF.keys() >= set(piece):
            data = bytes(_BYTE_OF[character] for character in piece)
            # An added token is whole text: `café` only happens to be written in the byte-level alphabet.
            return piece.encode() if added and "\ufffd" in data.decode(errors="replace") else data
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return self._between_neighbours(piece).encode() if piece else b""

    def _between_neighbours(self, piece: str) -> str:
        """Decoders treat a text's first and last tokens differently, so the piece is given one on either side."""
        if not (decoder := self._tokenizer.decoder):
            return piece.replace("\u2581", " ")
        after = decoder.decode([_NEIGHBOUR] * 2).removeprefix(_NEIGHBOUR)  # WordPiece puts a space before it
        return str(decoder.decode([_NEIGHBOUR, piece, _NEIGHBOUR]).removeprefix(_NEIGHBOUR).removesuffix(after))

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
