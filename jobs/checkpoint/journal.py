"""The journal's files: lines that each carry a checksum, so that a torn or damaged one is dropped by itself.

Half-written answers, and their form in the journal.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from zlib import crc32

import orjson

from infer.engine.core.request import Score, Tokens, tokens_of
from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.core import atomic_files


class Segment:
    """The file to which this process, and no other, appends."""

    def __init__(self, folder: JobFolder) -> None:
        folder.journal.mkdir(exist_ok=True)
        self.path = folder.new_segment()
        self._file = atomic_files.OutputFile(self.path, new=True)
        atomic_files.sync_folder(folder.journal)
        atomic_files.sync_folder(folder.path)

    def append(self, entries: list[tuple[list[Any], bytes]]) -> list[int]:
        """Make (header, payload) pairs durable, and return the offsets of their lines."""
        offsets, position = [], self._file.size
        for header, payload in entries:
            offsets.append(position)
            position += self._file.write(line_of(header, payload))
        self._file.sync()
        return offsets

    def close(self) -> None:
        self._file.close()


def line_of(header: list[Any], payload: bytes) -> bytes:
    body = orjson.dumps(header) + b"\t" + payload
    return b"%08x\t%s\n" % (crc32(body), body)


def read_segment(path: Path) -> Iterator[tuple[int, list[Any], bytes]]:
    """(offset, header, payload) of each whole entry."""
    with path.open("rb", 1 << 20) as file:
        offset = 0
        for line in file:
            if entry := parse_entry(line):
                yield offset, orjson.loads(entry[0]), entry[1]
            offset += len(line)


def parse_entry(line: bytes) -> tuple[bytes, bytes] | None:
    body = line[9:-1]
    if line[:9] != b"%08x\t" % crc32(body) or not line.endswith(b"\n"):
        return None
    header, _, payload = body.partition(b"\t")
    return header, payload


LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


def finite(logprob: float) -> float:
    return logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB


@dataclass(slots=True)
class Answer:
    tokens: Tokens = field(default_factory=tokens_of)
    scores: list[Score] | None = None  # one for each token, where logprobs are asked for

    def __len__(self) -> int:
        return len(self.tokens)

    def entry_from(self, start: int) -> tuple[str, bytes]:
        """The kind and the payload of an entry. Tokens and scores share one, so that neither is saved alone."""
        tokens = self.tokens[start:].tolist()
        if self.scores is None:
            return "tokens", orjson.dumps(tokens)
        scores = [(finite(own), [(token, finite(each)) for token, each in top]) for own, top in self.scores[start:]]
        return "scored", orjson.dumps([tokens, scores])

    def take_entry(self, kind: str, start: int, payload: bytes) -> None:
        if start > len(self.tokens):  # the entry before this one was lost
            return
        tokens = orjson.loads(payload)
        if kind == "scored":
            tokens, scores = tokens
            self.scores = self.scores or []
            self.scores[start:] = [Score(own, tuple(map(tuple, top))) for own, top in scores]
        self.tokens[start:] = tokens_of(tokens)


KINDS = ("tokens", "scored")
