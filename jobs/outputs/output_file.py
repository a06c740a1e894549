"""The output file, OUT, which is derived from the journal and can always be rebuilt from it."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from infer.engine.core.report import Progress
from infer.jobs.checkpoint.checkpoint import Checkpoint
from infer.jobs.checkpoint.manifest import InputIndex
from infer.jobs.core import atomic_files, json_values
from infer.jobs.core.errors import Conflict
from infer.jobs.core.status import Observer
from infer.jobs.formats import writer_for
from infer.jobs.outputs import records
from infer.jobs.outputs.openai_replies import presented

_INDEX = re.compile(rb'{"(?:index": ?|id": ?"batch_req_)(\d{1,18})[,"]')


class Output:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._folder = checkpoint.folder
        self._format = Path(self._folder.name)
        self._live: atomic_files.AppendFile | None = None
        last_run = checkpoint.last_run
        self.stamp = last_run.output_stamp if last_run else None  # OUT's, while it has a record for every finished row
        self._in_order = bool(last_run and last_run.status.state == "finished")
        self._edited = False

    @property
    def is_final(self) -> bool:
        return self._in_order and self._is_untouched()

    def refuse_if_foreign(self, progress: Progress) -> None:
        """Call it once the journal is read. It also notes whether OUT holds anything that a rebuild would wipe out."""
        stamp, writer = atomic_files.stamp_of(self._folder.output), writer_for(self._format)
        if not stamp or not stamp[0] or self._is_untouched():
            return
        ours = False
        with self._folder.output.open("rb", 1 << 20) as file:
            opening = file.read(len(writer.opening)).rstrip(b"\0")  # a power cut can leave zeros
            if self._checkpoint.begun and writer.opening.startswith(opening):
                file.seek(0)
                if writer.appends:
                    verdicts = self._compare_lines(file, lambda done: progress(done, stamp[0]))
                    ours = True in verdicts or False not in verdicts
                    self._edited = ours and bool(verdicts - {True})
                else:
                    ours = not (self._in_order and self.stamp and self.stamp[0] != stamp[0])
        if not ours:
            raise Conflict(f"{self._folder.name} exists, and is not this job's")

    def set_aside_if_edited(self, observer: Observer) -> None:
        if self._edited:
            aside = self._folder.path / f"edited-{self._folder.output.stat().st_mtime_ns}{self._format.suffix}"
            os.replace(self._folder.output, aside)
            observer.warning(f"{self._folder.name} has been edited. It is rebuilt, and the edit is kept as {aside}")

    def open_for_appending(self, progress: Progress) -> None:
        if writer_for(self._format).appends:
            if not self._is_untouched():  # after a kill it may lack the last records, or end in half of one
                self.rewrite(progress)
            self._live = atomic_files.AppendFile(self._folder.output, new=False)
        self._in_order = False

    def append(self, finished: list[tuple[int, bytes]]) -> None:
        """Call it only for records that the journal already has, and then at once."""
        if self._live and finished:
            inputs = self._checkpoint.manifest.inputs
            lines = (with_source(inputs, index, presented(record)) + b"\n" for index, record in finished)
            self._live.write(b"".join(lines))
            self._live.flush()

    def close(self, *, in_step: bool) -> None:
        """`in_step` says that no write has failed, so that the next run may go on appending."""
        if self._live:
            live, self._live, self.stamp = self._live, None, None
            try:
                if in_step:
                    live.sync()
                    stamp = atomic_files.stamp_of(self._folder.output)
                    self.stamp = stamp if stamp and stamp[0] == live.size else None
            finally:
                live.close()

    def rewrite(self, progress: Progress) -> None:
        with atomic_files.replacing(self._folder.output, self._folder.path) as file:
            write_records(file, self._format, self._checkpoint, progress)
        self.stamp = atomic_files.stamp_of(self._folder.output)

    def _compare_lines(self, file: BinaryIO, progress: Callable[[int], None]) -> set[bool | None]:
        """For each whole line: True if it is the journal's record, None if its row has none there, or else False."""
        journal, verdicts = self._checkpoint.journal, set[bool | None]()
        for count, line in enumerate(file):
            if not count % 4096:
                progress(file.tell())
            if not line.endswith(b"\n") or b"\0" in line:
                continue
            index = int(found[1]) if (found := _INDEX.match(line)) else None
            if index is not None and index < len(journal.reasons) and journal.reasons[index]:
                # After a retry was cut off, OUT still has the earlier records.
                verdicts.add(journal.attempts[index] > 0 or _is_record(line, presented(journal.record(index))))
            else:
                verdicts.add(False if index is None else None)
        return verdicts

    def _is_untouched(self) -> bool:
        return self.stamp is not None and self.stamp == atomic_files.stamp_of(self._folder.output)


def _is_record(line: bytes, record: bytes) -> bool:
    return line.startswith(record[:-1]) and line[len(record) - 1 :].startswith((b"}\n", b',"source":'))


def write_records(
    file: atomic_files.AppendFile,
    name: Path,
    checkpoint: Checkpoint,
    progress: Progress,
    per_sample: bool = False,
) -> None:
    """Every finished row's record, in input order, in the format that `name` stands for."""
    inputs, journal = checkpoint.manifest.inputs, checkpoint.journal

    def in_order() -> Iterator[bytes]:
        for count, (index, stored) in enumerate(journal.records()):
            if not count % 1024:
                progress(count, journal.totals.rows)
            record = with_source(inputs, index, stored if per_sample else presented(stored))
            if per_sample:
                yield from map(json_values.dumps, records.per_sample(json_values.loads(record)))
            else:
                yield record

    writer_for(name).write(file, in_order, [source.column_types for source in inputs.sources])


def with_source(inputs: InputIndex, index: int, record: bytes) -> bytes:
    """Added on the way out, so that a job which gains a second file has it in its earlier records too."""
    if len(inputs.sources) < 2 and not inputs.gathered:
        return record
    source, row = inputs.locate(index)
    return record[:-1] + b',"source":' + json_values.dumps({"file": source.name, "row": row}) + b"}"
