"""The lines of a file that are not blank, for the formats that have a row on each."""

import codecs
import hashlib
from collections.abc import Callable, Iterator

from infer.engine.errors import BadRow
from infer.jobs.formats import streams
from infer.jobs.formats.interface import LONGEST_ROW, InputFile, RawRow

_TOO_LONG = BadRow("row_too_long", f"it is longer than {LONGEST_ROW >> 20} MiB. Put one row on each line")


def read_lines(file: InputFile, trim: Callable[[bytes], bytes]) -> Iterator[RawRow]:
    with streams.utf8(file) as stream:
        number = 0
        while line := stream.readline(LONGEST_ROW + 1):
            number += 1
            ended = line.endswith(b"\n")
            if not ended and len(line) > LONGEST_ROW:
                yield RawRow(number, _digest_of_line(line, stream), _TOO_LONG)
            # Files that were joined end to end have a BOM in the middle.
            elif data := trim(line.removeprefix(codecs.BOM_UTF8)):
                yield RawRow(number, data, None, not ended)


def _digest_of_line(start: bytes, stream: streams.Stream) -> bytes:
    digest = hashlib.sha256(start)
    while not start.endswith(b"\n") and (start := stream.readline(streams.BUFFER)):
        digest.update(start)
    return digest.hexdigest().encode()
