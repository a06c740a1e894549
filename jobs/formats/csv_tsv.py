"""Reads CSV and TSV. Every cell is text, exactly as typed, and an empty one is null."""

import io
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from infer.engine.core.errors import BadRow, Refusal
from infer.jobs.core.json_values import as_row, not_utf8
from infer.jobs.formats import streams
from infer.jobs.formats.csv_header import NO_SEPARATOR, CsvRow, Header, find_header, split_lines
from infer.jobs.formats.interface import LONGEST_ROW, InputFile, RawRow, Reader, bad_row

_QUOTING = 'Put a cell that holds a separator, a quote or a line break in quotes, and write each " in it as ""'


def read(file: InputFile, skip: int) -> Iterator[RawRow]:
    return islice(_rows(file), skip, None)


def _rows(file: InputFile) -> Iterator[RawRow]:
    with streams.utf8(file) as (stream, _):
        lines = _lines(file, stream)
        head = _head(lines)
        header = find_header(head, file.prompt_columns, "\t" if file.format == "tsv" else ",")
        if header is None and not "".join(head).strip("\ufeff,;\t\n "):
            return
        table = _Table(file, _checked_header(file, header))
        below = chain(["\n"] * (table.header.line - 1), head[table.header.line - 1 :], lines)
        for split in split_lines(below, table.header.separator, table.header.padded):
            if split.line > table.header.line and (row := table.row(split)):
                yield row


def _lines(file: InputFile, stream: streams.Stream) -> Iterator[str]:
    """Every kind of line end becomes a newline, in a cell too: a file's prompts do not depend on where it was saved."""
    text = io.TextIOWrapper(stream, "utf-8", "surrogateescape")
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise Refusal(f"{file.name} line {number} is longer than {LONGEST_ROW >> 20} MiB. Shorten it")
        yield line


def _head(lines: Iterator[str]) -> list[str]:
    head, size = [], 0
    for line in lines:
        head.append(line)
        size += len(line)
        if size > streams.BUFFER:
            break
    return head


def _checked_header(file: InputFile, header: Header | None) -> Header:
    if header is None:
        raise Refusal(f"{file.name} has no header whose quotes are closed. {_QUOTING}")
    try:
        "".join(header.cells).encode(errors="surrogateescape").decode()
    except UnicodeDecodeError as error:
        raise Refusal(f"{file.name} line {header.line}, the header: {not_utf8(error).message}") from None
    if file.prompt_columns and not header.named:
        raise Refusal(
            f"{file.name} has no column {' or '.join(f'`{name}`' for name in file.prompt_columns)}. "
            f"Its columns are: {', '.join(cell[:40] for cell in header.cells[:30])} (line {header.line}). "
            "Name the one that holds the prompt with --prompt-field, or use them in a --template. "
            "If it has no header, add one, or give --input-format text to take each line for a prompt"
        )
    for name, count in Counter(filter(None, header.cells)).items():
        if count > 1:
            raise Refusal(f"{file.name} has {count} columns named {name!r}. Give each a name of its own")
    if header.titles:
        file.tell(f"{file.name}: the header is line {header.line}, and what stands above it is passed over")
    return header


class _Table:
    def __init__(self, file: InputFile, header: Header) -> None:
        self.header = header
        self._file = file
        self._width = len(header.cells)
        self._named_width = max(at for at, name in enumerate(header.cells, 1) if name)
        self._names = [name or _unused_name(f"column_{at}", header.cells) for at, name in enumerate(header.cells, 1)]
        self._unnamed = [name for name in self._names if name not in header.cells]
        self._names_given = frozenset(filter(None, header.cells))
        self._told: set[str] = set()

    def row(self, split: CsvRow) -> RawRow | None:
        unterminated = not split.text.endswith("\n")
        content = split.text.removesuffix("\n").encode(errors="surrogateescape")
        try:
            content.decode()
            columns = self._columns(split)
        except UnicodeDecodeError as error:
            return bad_row(split.line, content, not_utf8(error), unterminated)
        except BadRow as problem:
            return bad_row(split.line, content, problem.with_traceback(None), unterminated)
        return RawRow(split.line, as_row(columns), None, unterminated, untyped=True) if columns else None

    def _columns(self, split: CsvRow) -> dict[str, str | None] | None:
        cells = self._cells(split)
        if self._is_skipped(split, cells):
            return None
        if "".join(cells[self._named_width :]).strip() and len(cells) > self._width:
            raise BadRow("invalid_csv", f"it has {len(cells)} cells, and the header has {self._width}. {_QUOTING}")
        if len(cells) < self._named_width:
            self._tell_once(split, "has fewer cells than the header. The rest are taken to be empty")
        columns = {name: cell or None for name, cell in zip(self._names, cells + [""] * self._width, strict=False)}
        for name in self._unnamed:
            if columns[name] is None:
                del columns[name]
        return columns

    def _is_skipped(self, split: CsvRow, cells: list[str]) -> bool:
        if not "".join(cells).strip():
            if len(cells) > 1:
                self._tell_once(split, "has only empty cells, and is not counted as a row")
            return not (self._width == 1 and '"' in split.text)  # "" is how a lone empty cell is written
        if self._width == 1 or not self._names_given.issubset(map(str.strip, cells)):
            return False
        if [cell.strip() for cell in cells] == self.header.cells:
            self._tell_once(split, "repeats the header, and is passed over")
            return True
        if len(self._names_given) > 1:
            raise Refusal(
                f"{self._file.name} line {split.line} is the header of another table, whose columns are not those of "
                f"line {self.header.line}. Put each table in a file of its own, and name them all"
            )
        return False

    def _cells(self, split: CsvRow) -> list[str]:
        """Many programs write tabs, or a single column, with no quoting at all, so a quote there may be plain text."""
        separator = self.header.separator
        ran_over = separator == "\t" and split.lines_read == 1 and len(split.cells or ()) < self._width
        if split.cells is not None and not (ran_over and self._is_full_width(split.text)):
            if separator == "\t" and split.lines_read > 1 and all(map(self._is_full_width, split.text.splitlines())):
                self._tell_once(split, "opens a quote that takes in the next lines, though each looks like a row")
            return split.cells
        if separator in ("\t", NO_SEPARATOR) and self._is_full_width(split.text):
            self._tell_once(split, "has quotes that do not enclose a cell. They are kept as text")
            return split.text.removesuffix("\n").split(separator)
        if split.lines_read > 1:
            raise Refusal(
                f"{self._file.name} line {split.line} opens a quote that is not properly closed, so the rows after it "
                f"cannot be told apart. {_QUOTING}"
            )
        raise BadRow("invalid_csv", f"its quotes do not enclose whole cells. {_QUOTING}")

    def _is_full_width(self, line: str) -> bool:
        return line.count(self.header.separator) == self._width - 1

    def _tell_once(self, split: CsvRow, what: str) -> None:
        if what not in self._told:
            self._told.add(what)
            self._file.tell(f"{self._file.name} line {split.line} {what}. Later such lines are not listed")


def _unused_name(name: str, taken: list[str]) -> str:
    return _unused_name(f"{name}_", taken) if name in taken else name


READER = Reader(read)
