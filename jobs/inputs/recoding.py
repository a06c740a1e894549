"""`retry --encoding`: decodes the rows that are not UTF-8 anew, and leaves every other row as the job reads it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from infer.engine.core.errors import Refusal
from infer.jobs.core.json_values import loads
from infer.jobs.core.options import Retry
from infer.jobs.formats import reader_for
from infer.jobs.formats.interface import InputFile, RawRow, bad_row


class Recoder:
    """For one file, whose rows must come in order."""

    def __init__(self, file: InputFile, retries: Sequence[Retry]) -> None:
        self._file = file
        self._encodings = {
            n: each.options["encoding"] for n, each in enumerate(retries, 1) if "encoding" in each.options
        }
        self._readings: dict[str, _Reading] = {}

    def versions(self, raw: RawRow, retries: tuple[int, ...]) -> dict[str, RawRow]:
        """The row in each encoding that those retries name, and that gives a row."""
        encodings = {self._encodings[number] for number in retries if number in self._encodings}
        return {encoding: row for encoding in encodings if (row := self._decoded(raw, encoding))}

    def _decoded(self, raw: RawRow, encoding: str) -> RawRow | None:
        if not raw.problem:  # JSON, which its reader passes on as it is
            return _transcoded(raw, encoding)
        if raw.problem.code != "invalid_utf8":
            return None
        if encoding not in self._readings:  # of such a row, the job's own reading has kept only a digest
            self._readings[encoding] = _Reading(self._file._replace(encoding=encoding))
        row = self._readings[encoding].row_at(raw.place)
        if row and not row.problem and self._file.format == "text":  # a stray carriage return shifts the lines
            line = loads(row.data).encode(encoding, "replace")
            return row if bad_row(raw.place, line, raw.problem).data == raw.data else None
        return row


def _transcoded(raw: RawRow, encoding: str) -> RawRow | None:
    try:
        raw.data.decode()
    except UnicodeDecodeError:
        with suppress(UnicodeError):
            return raw._replace(data=raw.data.decode(encoding).encode())
    return None


class _Reading:
    def __init__(self, file: InputFile) -> None:
        self._rows: Iterator[RawRow] = reader_for(file.format).read(file, 0)
        self._row = RawRow(-1, b"")

    def row_at(self, place: int) -> RawRow | None:
        with suppress(Refusal, StopIteration):  # the file makes no sense in this encoding, so the row stays an error
            while self._row.place < place:
                self._row = next(self._rows)
        return self._row if self._row.place == place else None
