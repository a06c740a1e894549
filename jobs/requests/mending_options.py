"""Decides which retries' MENDING_OPTIONS stay with a row: only those that helped it.

A retry takes every failed row, and its options are meant for some of them. The decision is made anew from the row and
the retries that it has been through, so the checkpoint need not hold it.
"""

from collections.abc import Callable, Sequence

from infer.engine.core.errors import BadRow
from infer.jobs.core.options import MENDING_OPTIONS, Retry

Numbers = tuple[int, ...]  # of retries, from 1

_NEVER_HARMFUL = {"truncate", "ignore_field"}  # they cause no error, so any change in one is a step forward


def helpful(
    numbers: Numbers, retries: Sequence[Retry], error_of: Callable[[Numbers, Numbers], BadRow | None]
) -> tuple[Numbers, BadRow | None]:
    """Those of the row's retries whose mending options apply. If the last is not among them, also what it gave.

    `error_of` tries the row with the sampling options of its first argument, and the mending options of its second.
    """
    kept: Numbers = ()
    in_vain = None
    for count, number in enumerate(numbers, 1):
        retry, in_vain = retries[number - 1], None
        if not (names := retry.options.keys() & MENDING_OPTIONS):
            continue
        if after := error_of(numbers[:count], (*kept, number)):
            if before := error_of(numbers[:count], kept):
                applies = _is_a_step_forward(before, after, names)
                in_vain = None if applies or after.message == before.message else after
            else:  # a row that has an answer keeps it, rather than get another without the options that were asked for
                applies = count == len(numbers) and retry.finish_reasons != ["error"]
            if not applies:
                continue
        kept = (*kept, number)
    return kept, in_vain


def _is_a_step_forward(before: BadRow, after: BadRow, names: set[str]) -> bool:
    """Whether the options mended one of the row's faults, and so brought the next to light."""
    meant_for = {code for name in names for code in MENDING_OPTIONS[name]}
    may_cause = {code for name in names - _NEVER_HARMFUL for code in MENDING_OPTIONS[name]}
    return before.code in meant_for and after.code not in may_cause and after.message != before.message
