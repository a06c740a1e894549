"""The unfinished samples that one worker answers for."""

from collections.abc import Iterable

from infer.engine.core.report import Report
from infer.engine.core.request import Request


class InFlight:
    """A request's `samples` and `scores` are kept up to date, so that any engine can go on where this one ended.

    Other workers may hold other samples of the same rows.
    """

    def __init__(self) -> None:
        self.unfinished: dict[int, set[int]] = {}  # each row's samples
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
        for row, sample, tokens in report.new_tokens:
            self._requests[row].samples[sample].extend(tokens)
        for row, sample, scores in report.new_scores:
            self._requests[row].scores[sample].extend(scores)

    def remove(self, row: int, sample: int) -> bool:
        """Returns whether it was the last of its row here."""
        self.sequences -= 1
        (samples := self.unfinished[row]).remove(sample)
        if not samples:
            del self._requests[row], self.unfinished[row]
        return not samples

    def rest_of(self, row: int) -> Request:
        return part_of(self._requests[row], sorted(self.unfinished[row]))

    def release(self, samples: Iterable[tuple[int, int]]) -> list[Request]:
        """Takes out these (row, sample), as requests for another worker."""
        by_row: dict[int, list[int]] = {}
        for row, sample in sorted(samples):
            by_row.setdefault(row, []).append(sample)
        requests = [part_of(self._requests[row], numbers) for row, numbers in by_row.items()]
        for request in requests:
            for sample in request.samples:
                self.remove(request.request_id, sample)
        return requests


def part_of(request: Request, samples: list[int]) -> Request:
    if len(samples) == len(request.samples):
        return request
    return request._replace(samples={sample: request.samples[sample] for sample in samples})
