"""The rows that have been read and have no record yet. It is bounded, and so is the job's memory."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from infer.engine.errors import BadRow
from infer.engine.request import Completion, Request, Tokens, tokens_of
from infer.jobs import json_values, records
from infer.jobs.checkpoint.ledger import Ledger
from infer.jobs.spec import Retry
from infer.jobs.tasks import Task

MOST_SEQUENCES = 8192
MOST_BYTES = 128 * 2**20


@dataclass(slots=True)
class OpenRow:
    task: Task
    answers: dict[int, Tokens]  # the tokens so far of each sample that runs
    saved: dict[int, int]  # how many of them the journal has
    samples: dict[int, records.Sample] = field(default_factory=dict)  # those that are finished
    earlier: records.Record | None = None  # the record that a retry is to replace
    error: BadRow | None = None

    @property
    def size(self) -> int:
        return self.task.size + 4 * len(self.task.prompt)


class Window:
    def __init__(self, ledger: Ledger, retry: Retry | None, token_ids: bool) -> None:
        self.rows: dict[int, OpenRow] = {}
        self.finished: list[tuple[OpenRow, records.Record]] = []  # for the caller to take away
        self._ledger = ledger
        self._retry_reasons = retry.finish_reasons if retry else []
        self._token_ids = token_ids
        self._sequences = 0
        self._bytes = 0

    @property
    def has_room(self) -> bool:
        return self._sequences < MOST_SEQUENCES and self._bytes < MOST_BYTES and len(self.finished) < MOST_SEQUENCES

    def open(self, task: Task) -> Request | None:
        """The request for the engine, which shares its `samples` with the open row. None for a bad row."""
        known = self._ledger.half_written.pop((task.index, task.attempt), {})
        row = OpenRow(task, {}, {sample: len(tokens) for sample, tokens in known.items()}, error=task.error)
        if task.attempt:
            row.earlier = json_values.loads(self._ledger.record(task.index))
            earlier = records.samples_in(row.earlier or {})
            if len(earlier) == task.sampling.n:
                again = ("error", *self._retry_reasons)
                row.samples = {n: sample for n, sample in enumerate(earlier) if sample["finish_reason"] not in again}
        if row.error:
            self._close(row)
            return None
        row.answers = {n: known.get(n) or tokens_of() for n in range(task.sampling.n) if n not in row.samples}
        self.rows[task.index] = row
        self._sequences += len(row.answers)
        self._bytes += row.size
        return Request(task.index, task.prompt, task.sampling, task.key, row.answers)

    def complete(self, completion: Completion) -> None:
        row = self.rows[completion.index]
        row.samples[completion.sample] = records.sample_of(completion, self._token_ids)
        row.error = row.error or completion.error
        self._sequences -= 1
        if len(row.samples) == row.task.sampling.n:
            del self.rows[completion.index]
            self._bytes -= row.size
            self._close(row)

    def take_unsaved_tokens(self) -> Iterator[tuple[Task, int, int, Tokens]]:
        """(task, sample, start, tokens) of the half-written answers."""
        for row in self.rows.values():
            for sample, tokens in row.answers.items():
                if len(tokens) > (start := row.saved.get(sample, 0)):
                    row.saved[sample] = len(tokens)
                    yield row.task, sample, start, tokens[start:]

    def _close(self, row: OpenRow) -> None:
        if not row.error:
            record = records.result_record(row.task, [sample for _, sample in sorted(row.samples.items())])
        elif row.earlier and not row.earlier["error"]:
            record = row.earlier  # a retry that fails must not cost the answer that there was
        else:
            record = records.error_record(row.task, row.error, self._token_ids)
        self.finished.append((row, record))
