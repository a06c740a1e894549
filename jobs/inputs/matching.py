"""Matches the files that a command names with those that its job knows. A file may move, or go once it is done with."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

from infer.engine.core.errors import Refusal
from infer.jobs.checkpoint.manifest import DIGEST_DIGITS, Extent, InputIndex, Source
from infer.jobs.core.errors import Conflict
from infer.jobs.formats import locations
from infer.jobs.formats.interface import RawRow
from infer.jobs.inputs.listing import Found, Listing
from infer.jobs.inputs.pipes import Pipe

Rows = Callable[[Source], Iterator[RawRow]]


def match_files(index: InputIndex, listing: Listing, rows_of: Rows, is_draft: bool) -> list[str]:
    """Brings the index's sources up to date, and returns what the user should be told of that."""
    sources, notes = index.sources, []
    if listing.empty and not index.extents:
        others = f" (passed over: {', '.join(listing.passed_over[:5])})" if listing.passed_over else ""
        raise Refusal(f"there is no input file in {listing.empty[0]}{others}. Check the path, or name the files")
    index.gathered |= listing.gathered
    named = {each.name if isinstance(each, Pipe) else each.location: each for each in listing.inputs}
    known = {source.name if source.piped else source.path: source for source in sources}
    unnamed = [source for key, source in known.items() if key not in named]
    firsts = {sources[each.source].path: each for each in index.extents if not each.first_row}
    for new in (each for key, each in named.items() if key not in known):
        if isinstance(new, Pipe):
            sources.append(Source(new.name, "", piped=True))
        elif moved := _moved_to(new, unnamed, firsts, rows_of):
            unnamed.remove(moved)
            moved.path, moved.piped = new.location, False
            if new.name != moved.name:
                notes.append(f"{new.name} begins with the rows of {moved.name}, and is taken to be that file, moved")
        elif new.missing:
            raise Refusal(f"there is no input file {new.name}. {new.missing}")
        else:
            sources.append(Source(new.name, new.location))
    for source in unnamed:
        mistaken = is_draft and not listing.gathered and source.path in firsts
        if mistaken or locations.stamp(source.path):
            raise Conflict(f"the job's input was {source.name}, which this command does not name")
        # An empty folder may only be a disk that is not mounted.
        if not source.whole and source.path not in firsts and not listing.empty:
            source.whole, source.stamp = True, None  # so that it is read if it comes back
            notes.append(f"{source.name} is gone. The job had taken no row from it, and goes on without it")
    return notes


def _moved_to(found: Found, candidates: list[Source], firsts: dict[str, Extent], rows_of: Rows) -> Source | None:
    """The source whose first extent the file begins with. The file is read once, however many candidates there are."""
    by_content: dict[str, dict[tuple[int, str], Source]] = {}
    for source in candidates:
        if (first := firsts.get(source.path)) and not found.missing:
            by_content.setdefault(source.format, {}).setdefault((first.rows, first.digest), source)
        elif source.name == found.name:
            return source
    for format, beginnings in by_content.items():
        lengths, digest = {rows for rows, _ in beginnings}, hashlib.sha256()
        with suppress(Refusal):  # it is of another format
            rows = rows_of(Source(found.name, found.location, format=format))
            for count, raw in enumerate(islice(rows, max(lengths)), 1):
                digest.update(raw.data)
                if count in lengths and (moved := beginnings.get((count, digest.hexdigest()[:DIGEST_DIGITS]))):
                    return moved
                digest.update(b"\n")
    return None
