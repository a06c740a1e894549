"""What a deal gives a shard: its rows, and their half-written answers. So it reads no other shard's journal.

A hand has the journal's form. Its first entry lists the rows, as the start and the stop of each run of indices.
"""

from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path

import orjson

from infer.jobs.checkpoint import journal
from infer.jobs.checkpoint.journal import Answer
from infer.jobs.checkpoint.row_set import RowSet
from infer.jobs.core import atomic_files


def write(path: Path, rows: RowSet, half_written: Mapping[int, Mapping[int, Answer]]) -> None:
    """`half_written` is by index, then by sample."""
    with closing(atomic_files.OutputFile(path, new=True)) as file:
        file.write(journal.line_of(["rows"], orjson.dumps([(run.start, run.stop) for run in rows.runs()])))
        for index, answers in half_written.items():
            for sample, answer in answers.items():
                kind, payload = answer.entry_from(0)
                file.write(journal.line_of([kind, index, 0, sample, 0], payload))
        file.sync()


def rows_in(paths: Iterable[Path]) -> RowSet | None:
    """None if a hand is lost or damaged."""
    runs: list[range] = []
    for path in paths:
        try:
            with path.open("rb") as file:
                entry = journal.parse_entry(file.readline())
        except FileNotFoundError:
            return None
        if entry is None:
            return None
        runs += (range(*run) for run in orjson.loads(entry[1]))
    return RowSet(runs)
