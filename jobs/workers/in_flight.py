"""The samples that one worker has been given and has not finished, with their tokens so far."""

from collections.abc import Iterable
from typing import Any, TypeVar

from infer.engine.core.report import Report
from infer.engine.core.request import Request
from infer.jobs.workers.messages import Returned, Started

T = TypeVar("T", bound=tuple[Any, ...])  # which begins with a request id


class InFlight:
    """A request's `samples` are kept up to date, so that any engine can go on where this one ended.

    Other workers may hold other samples of the same requests.
    """

    def __init__(self) -> None:
        self.unfinished: dict[int, set[int]] = {}  # each request's samples
        self.sequences = 0
        self._requests: dict[int, Request] = {}

    def add(self, requests: list[Request]) -> None:
        for request in requests:
            self.sequences += len(request.samples)
            if earlier := self._requests.get(request.request_id):
                self.unfinished[request.request_id].update(request.samples)
                self._requests[request.request_id] = request._replace(samples=earlier.samples | request.samples)
            else:
                self.unfinished[request.request_id] = set(request.samples)
                self._requests[request.request_id] = request

    def follow(self, report: Report) -> None:
        for request_id, sample, tokens in report.new_tokens:
            self._requests[request_id].samples[sample].extend(tokens)

    def own_part(self, message: object) -> object:
        """An engine's message, less what it says of requests that were aborted while it was on its way."""

        def own(items: Iterable[T]) -> list[T]:
            return [item for item in items if item[0] in self.unfinished]

        match message:
            case Report(completions=completions, new_tokens=tokens, new_scores=scores):
                return message._replace(
                    completions=own(completions), new_tokens=tuple(own(tokens)), new_scores=tuple(own(scores))
                )
            case Started(request_ids):
                return Started(request_ids & self.unfinished.keys())
            case Returned(samples):
                return Returned(own(samples))
        return message

    def remove(self, request_id: int, sample: int) -> bool:
        """Returns whether it was the last of its request here."""
        self.sequences -= 1
        (samples := self.unfinished[request_id]).remove(sample)
        if not samples:
            del self._requests[request_id], self.unfinished[request_id]
        return not samples

    def rest_of(self, request_id: int) -> Request:
        return part_of(self._requests[request_id], sorted(self.unfinished[request_id]))

    def release(self, samples: Iterable[tuple[int, int]]) -> list[Request]:
        """Takes out these (request id, sample), as requests for another worker."""
        by_request: dict[int, list[int]] = {}
        for request_id, sample in sorted(samples):
            by_request.setdefault(request_id, []).append(sample)
        requests = [part_of(self._requests[request_id], numbers) for request_id, numbers in by_request.items()]
        for request in requests:
            for sample in request.samples:
                self.remove(request.request_id, sample)
        return requests


def part_of(request: Request, samples: list[int]) -> Request:
    if len(samples) == len(request.samples):
        return request
    return request._replace(samples={sample: request.samples[sample] for sample in samples})
