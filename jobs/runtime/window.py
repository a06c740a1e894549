"""The rows that have been read and have no record yet. It is bounded, and so is the job's memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from infer.engine.core.errors import BadRow
from infer.engine.core.randomness import derive
from infer.engine.core.request import Completion, Request, tokens_of
from infer.jobs.checkpoint.journal import Answer
from infer.jobs.checkpoint.journal_index import JournalIndex
from infer.jobs.core import json_values
from infer.jobs.core.options import Retry
from infer.jobs.outputs import records
from infer.jobs.outputs.samples import SampleMaker
from infer.jobs.requests.tokenized_row import TokenizedRow

# For each worker, up to as many workers as these say.
MOST_SEQUENCES, _SEQUENCES_GROW_TO = 8192, 32
MOST_BYTES, _BYTES_GROW_TO = 128 * 2**20, 8

# The engine gets a request for each of a row's prompts. Its index is the row's, plus this for each earlier prompt.
_NEXT_PROMPT = 1 << 48


def rows_of(requests: Iterable[int]) -> Iterator[int]:
    return (index % _NEXT_PROMPT for index in requests)


@dataclass(slots=True)
class OpenRow:
    task: TokenizedRow
    answers: dict[int, Answer]  # so far, of each sample that runs
    saved: dict[int, int]  # how many of their tokens the journal has
    samples: dict[int, records.Sample] = field(default_factory=dict)  # those that are finished
    earlier: records.Record | None = None  # the record that a retry is to replace
    error: BadRow | None = None

    @property
    def size(self) -> int:
        return self.task.size + 4 * self.task.prompt_tokens


class Window:
    def __init__(self, ledger: JournalIndex, retry: Retry | None, samples: SampleMaker, workers: int = 1) -> None:
        self.rows: dict[int, OpenRow] = {}
        self.finished: list[tuple[OpenRow, records.Record]] = []  # for the caller to take away
        self._ledger = ledger
        self._retry_reasons = retry.finish_reasons if retry else []
        self._samples = samples
        self._sequences = 0
        self._bytes = 0
        self._most_sequences = MOST_SEQUENCES * min(workers, _SEQUENCES_GROW_TO)
        self._most_bytes = MOST_BYTES * min(workers, _BYTES_GROW_TO)

    @property
    def has_room(self) -> bool:
        is_full = self._sequences >= self._most_sequences or self._bytes >= self._most_bytes
        return not is_full and len(self.finished) < MOST_SEQUENCES

    def open(self, task: TokenizedRow) -> list[Request]:
        """The requests for the engine, which share their tokens and scores with the open row. None for a bad row."""
        known = self._ledger.half_written.pop((task.index, task.attempt), {})
        row = OpenRow(task, {}, {sample: len(answer) for sample, answer in known.items()}, error=task.error)
        if task.attempt:
            row.earlier = json_values.loads(self._ledger.record(task.index))
            earlier = records.samples_in(row.earlier or {})
            if len(earlier) == task.sample_count:
                again = ("error", *self._retry_reasons)
                row.samples = {n: sample for n, sample in enumerate(earlier) if sample["finish_reason"] not in again}
        if row.error:
            self._close(row)
            return []
        requests = [request for prompt in range(len(task.prompts)) if (request := _request(row, prompt, known)).samples]
        self.rows[task.index] = row
        self._sequences += len(row.answers)
        self._bytes += row.size
        return requests

    def complete(self, completion: Completion) -> None:
        prompt, index = divmod(completion.request_id, _NEXT_PROMPT)
        row = self.rows[index]
        task, number = row.task, prompt * row.task.sampling.n + completion.sample
        row.samples[number] = self._samples.make(task, task.prompts[prompt], completion)
        row.error = row.error or completion.error
        self._sequences -= 1
        if len(row.samples) == task.sample_count:
            del self.rows[index]
            self._bytes -= row.size
            self._close(row)
        elif not completion.error:
            row.answers[number] = Answer(completion.tokens, completion.scores)

    def take_unsaved(self) -> Iterator[tuple[TokenizedRow, int, int, Answer]]:
        """(task, sample, its first unsaved position, answer) of the half-written answers."""
        for row in self.rows.values():
            for sample, answer in row.answers.items():
                if len(answer) > (start := row.saved.get(sample, 0)):
                    row.saved[sample] = len(answer)
                    yield row.task, sample, start, answer

    def _close(self, row: OpenRow) -> None:
        if not row.error:
            record = records.result_record(row.task, [sample for _, sample in sorted(row.samples.items())])
        elif row.earlier and not row.earlier["error"]:
            record = row.earlier  # a retry that fails must not cost the answer that there was
        else:
            record = records.error_record(row.task, row.error, self._samples.token_ids)
        self.finished.append((row, record))


def _request(row: OpenRow, prompt: int, known: dict[int, Answer]) -> Request:
    """Also opens the answers that it is for."""
    task, tokens, scores = row.task, {}, {}
    for sample in range(task.sampling.n):
        if (number := prompt * task.sampling.n + sample) not in row.samples:
            fresh = Answer(tokens_of(), None if task.sampling.logprobs is None else [])
            answer = row.answers[number] = known.get(number) or fresh
            tokens[sample] = answer.tokens
            if answer.scores is not None:
                scores[sample] = answer.scores
    key = derive(task.key, -prompt) if prompt else task.key
    return Request(task.index + prompt * _NEXT_PROMPT, task.prompts[prompt], task.sampling, key, tokens, scores)
