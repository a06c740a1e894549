"""Keeps the `path` of a job's documents in one spelling, from whichever folder its command is given."""

import os
from collections.abc import Iterable

from infer.jobs.checkpoint.manifest import Source
from infer.jobs.formats.locations import is_url
from infer.jobs.inputs.listing import Found
from infer.jobs.inputs.pipes import Pipe


def respelt(inputs: list[Found | Pipe], known: Iterable[Source]) -> list[Found | Pipe]:
    """If the job's `invoices/a.txt` is now typed as `../invoices/a.txt`, a new file beside it is `invoices/b.txt`."""
    labels = {source.path: source.label for source in known if not is_url(source.path)}
    folders = {
        (os.path.dirname(each.name), os.path.dirname(labels[each.location]))
        for each in inputs
        if isinstance(each, Found) and each.location in labels
    }
    spellings: dict[str, str] = {}
    for now, first in sorted(folders):
        spellings[now] = first
        while os.path.basename(now) == os.path.basename(first) not in ("", ".."):
            now, first = os.path.dirname(now), os.path.dirname(first)
            spellings.setdefault(now, first)
    if all(now == first for now, first in spellings.items()):
        return inputs
    return [each._replace(name=_name(each.name, spellings)) if isinstance(each, Found) else each for each in inputs]


def _name(name: str, spellings: dict[str, str]) -> str:
    folder = name
    while not is_url(name) and folder != (folder := os.path.dirname(folder)):
        if folder in spellings:
            return os.path.normpath(os.path.join(spellings[folder], name.removeprefix(folder).lstrip("/")))
    return name
