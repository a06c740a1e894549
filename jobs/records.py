"""The form of a record."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from infer.engine.errors import BadRow
from infer.engine.request import Completion
from infer.jobs.checkpoint.tally import Outcome

if TYPE_CHECKING:  # it brings the tokenizer along, which a finished job has no use for
    from infer.jobs.tasks import Task

Record = dict[str, Any]
Sample = dict[str, Any]

_SAMPLE_FIELDS = ("text", "finish_reason", "stop_reason", "completion_tokens", "token_ids")


def sample_of(completion: Completion, token_ids: bool) -> Sample:
    sample = {
        "text": completion.text,
        "finish_reason": completion.finish_reason,
        "stop_reason": completion.stop_reason,
        "completion_tokens": len(completion.tokens),
    }
    return sample | {"token_ids": completion.tokens.tolist()} if token_ids else sample


def result_record(task: "Task", samples: list[Sample]) -> Record:
    record = _record(task, samples[0], len(task.prompt), sum(sample["completion_tokens"] for sample in samples), None)
    return record | {"samples": samples} if len(samples) > 1 else record


def error_record(task: "Task", error: BadRow, token_ids: bool) -> Record:
    nothing = {"text": None, "finish_reason": "error", "stop_reason": None} | ({"token_ids": None} if token_ids else {})
    record = _record(task, nothing, 0, 0, {"code": error.code, "message": f"{task.where}: {error.message}"})
    return record | {"samples": None} if task.sampling.n > 1 else record


def samples_in(record: Record) -> list[Sample]:
    return record.get("samples") or [{name: record[name] for name in _SAMPLE_FIELDS if name in record}]


def per_sample(record: Record) -> Iterator[Record]:
    shared = {name: value for name, value in record.items() if name != "samples"}
    for number, sample in enumerate(samples_in(record)):
        yield {"index": record["index"], "id": record["id"], "sample": number} | shared | sample


def outcome_of(record: Record) -> Outcome:
    endings = [
        (s["finish_reason"], s["stop_reason"] if s["finish_reason"] == "length" else None, s["completion_tokens"])
        for s in record.get("samples") or [record]
    ]
    return Outcome(record["prompt_tokens"], record["error"] and record["error"]["code"], endings)


def _record(task: "Task", first: Sample, prompt_tokens: int, completion_tokens: int, error: Any) -> Record:
    record = {
        "index": task.index,
        "id": task.id,
        "text": first["text"],
        "finish_reason": first["finish_reason"],
        "stop_reason": first["stop_reason"],
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "error": error,
        "input": task.input,
    }
    if "token_ids" in first:
        record["token_ids"] = first["token_ids"]
    return record
