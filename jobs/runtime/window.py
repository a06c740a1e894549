"""The window: the rows that have been read and have no record yet. It is bounded, and so is the job's memory."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import count

from infer.engine.core.errors import BadRow
from infer.engine.core.randomness import derive
from infer.engine.core.request import Completion, Request, tokens_of
from infer.jobs.checkpoint.journal_index import JournalIndex
from infer.jobs.checkpoint.partial_output import PartialOutput
from infer.jobs.core import json_values
from infer.jobs.outputs import records
from infer.jobs.outputs.samples import SampleMaker
from infer.jobs.requests.tokenized_row import TokenizedRow
from infer.jobs.workers.supervisor import Outputs

# For each worker, up to as many workers as these say.
MOST_SEQUENCES, _SEQUENCES_GROW_TO = 8192, 32
MOST_BYTES, _BYTES_GROW_TO = 128 * 2**20, 8


@dataclass(slots=True)
class OpenRow:
    """Its samples are numbered through, prompt by prompt."""

    row: TokenizedRow
    outputs: dict[int, PartialOutput]  # of each sample that has tokens so far
    saved: dict[int, int]  # how many of those tokens the journal has
    error: BadRow | None
    samples: dict[int, records.Sample] = field(default_factory=dict)  # those that are finished
    request_ids: list[int] = field(default_factory=list)
    earlier: records.Record | None = None  # the record that a retry is to replace

    @property
    def size(self) -> int:
        return self.row.size + 4 * self.row.prompt_tokens


FinishedRow = tuple[OpenRow, records.Record]


class Window:
    """It makes a request of each of a row's prompts, follows their tokens, and joins their samples in a record."""

    def __init__(
        self,
        samples: SampleMaker,
        workers: int,
        journal: JournalIndex | None = None,
        retry_reasons: Collection[str] = (),
    ) -> None:
        """`journal` has the half-written answers to go on from, and the records that a retry starts from."""
        self.rows: dict[int, OpenRow] = {}  # by index
        self.requests: dict[int, tuple[OpenRow, int]] = {}  # by request id: the row, and which of its prompts
        self.opened = 0  # rows, in all
        self._request_ids = count()
        self._finished: list[FinishedRow] = []
        self._journal = journal or JournalIndex()
        self._run_again = ("error", *retry_reasons)
        self._samples = samples
        self._sequences = 0
        self._bytes = 0
        self._most_sequences = MOST_SEQUENCES * min(workers, _SEQUENCES_GROW_TO)
        self._most_bytes = MOST_BYTES * min(workers, _BYTES_GROW_TO)

    @property
    def has_room(self) -> bool:
        is_full = self._sequences >= self._most_sequences or self._bytes >= self._most_bytes
        return not is_full and len(self._finished) < MOST_SEQUENCES

    def open(self, row: TokenizedRow) -> list[Request]:
        """The row's requests for the engine. A bad row has none, and finishes at once."""
        self.opened += 1
        outputs = self._journal.half_written.pop((row.index, row.attempt), {})
        entry = OpenRow(row, outputs, {sample: len(output) for sample, output in outputs.items()}, row.error)
        if row.attempt:
            entry.earlier = json_values.loads(self._journal.record(row.index))
            earlier = records.samples_in(entry.earlier or {})
            if len(earlier) == row.sample_count:
                entry.samples = {
                    n: each for n, each in enumerate(earlier) if each["finish_reason"] not in self._run_again
                }
        if entry.error:
            self._finish(entry)
            return []
        self.rows[row.index] = entry
        self._sequences += row.sample_count - len(entry.samples)
        self._bytes += entry.size
        return [request for prompt in range(len(row.prompts)) if (request := self._request(entry, prompt))]

    def update(self, outputs: Outputs) -> None:
        for request_id, sample, tokens in outputs.new_tokens:
            self._output_of(request_id, sample).tokens.extend(tokens)
        for request_id, sample, scores in outputs.new_scores:
            self._output_of(request_id, sample).scores.extend(scores)
        for completion in outputs.completions:
            self._complete(completion)

    def take_finished(self) -> list[FinishedRow]:
        finished, self._finished = self._finished, []
        return finished

    def take_unsaved(self) -> Iterator[tuple[TokenizedRow, int, int, PartialOutput]]:
        """(row, sample, its first unsaved position, output) of the half-written answers."""
        for entry in self.rows.values():
            for sample, output in entry.outputs.items():
                if len(output) > (start := entry.saved.get(sample, 0)):
                    entry.saved[sample] = len(output)
                    yield entry.row, sample, start, output

    def _request(self, entry: OpenRow, prompt: int) -> Request | None:
        """It gets copies of the tokens so far, since the coordinator keeps its own up to date."""
        row, tokens, scores = entry.row, {}, {}
        sampling = row.sampling
        for sample in range(sampling.n):
            if (number := prompt * sampling.n + sample) not in entry.samples:
                known = entry.outputs.get(number)
                tokens[sample] = known.tokens[:] if known else tokens_of()
                if sampling.logprobs is not None:
                    scores[sample] = known.scores[:] if known else []
        if not tokens:
            return None
        entry.request_ids.append(request_id := next(self._request_ids))
        self.requests[request_id] = entry, prompt
        key = derive(row.key, -prompt) if prompt else row.key
        return Request(request_id, row.prompts[prompt], sampling, key, tokens, scores)

    def _output_of(self, request_id: int, sample: int) -> PartialOutput:
        entry, prompt = self.requests[request_id]
        if (number := prompt * entry.row.sampling.n + sample) not in entry.outputs:
            entry.outputs[number] = PartialOutput()
        return entry.outputs[number]

    def _complete(self, completion: Completion) -> None:
        entry, prompt = self.requests[completion.request_id]
        row = entry.row
        number = prompt * row.sampling.n + completion.sample
        entry.samples[number] = self._samples.make(row, row.prompts[prompt], completion)
        entry.error = entry.error or completion.error
        self._sequences -= 1
        if len(entry.samples) == row.sample_count:
            for request_id in entry.request_ids:
                del self.requests[request_id]
            del self.rows[row.index]
            self._bytes -= entry.size
            self._finish(entry)
        elif not completion.error:  # until the row has a record, it is saved as a half-written answer is
            entry.outputs[number] = PartialOutput(completion.tokens, completion.scores or [])

    def _finish(self, entry: OpenRow) -> None:
        if not entry.error:
            record = records.result_record(entry.row, [sample for _, sample in sorted(entry.samples.items())])
        elif entry.earlier and not entry.earlier["error"]:
            record = entry.earlier  # a retry that fails must not cost the answer that there was
        else:
            record = records.error_record(entry.row, entry.error, self._samples.token_ids)
        self._finished.append((entry, record))
