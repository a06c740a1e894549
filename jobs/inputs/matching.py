"""Matches the files that a command names with those that its job knows. A file may move, or go once it is done with."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from infer.engine.core.errors import Refusal
from infer.jobs.checkpoint.manifest import DIGEST_DIGITS, InputIndex, Source
from infer.jobs.core.atomic_files import looks_the_same
from infer.jobs.core.errors import Conflict
from infer.jobs.core.options import real_path
from infer.jobs.formats import locations
from infer.jobs.formats.interface import RawRow
from infer.jobs.inputs.identity import identity_of
from infer.jobs.inputs.listing import Found, Listing, local_form
from infer.jobs.inputs.pipes import Pipe

Rows = Callable[[Source], Iterator[RawRow]]


class Matcher:
    """Brings an index's sources up to date with a command's files."""

    def __init__(
        self, index: InputIndex, listing: Listing, typed: Sequence[str | Path], rows_of: Rows, *, finished: bool
    ) -> None:
        """`typed` are the command's inputs, and `finished` is whether the job's last run left nothing to do."""
        self.notes: list[str] = []  # what the user should be told
        self.has_moved = False  # whether any file has
        self._index = index
        self._listing = listing
        self._roots = tuple(map(_root, typed))
        self._rows_of = rows_of
        self._finished = finished
        self._named = {each.name if isinstance(each, Pipe) else each.location: each for each in listing.inputs}
        self._with_rows = {id(index.sources[extent.source]) for extent in index.extents}
        self._unnamed: dict[int, Source] = {}  # the sources that no file of the command's has been matched with

    def match(self, *, is_draft: bool) -> None:
        index, listing = self._index, self._listing
        if listing.empty and not index.extents:
            raise Refusal(listing.why_empty())
        index.gathered |= listing.gathered
        self._leave_the_original()
        self._follow_renames()
        known = set(map(_key, index.sources))
        self._unnamed = {id(source): source for source in index.sources if _key(source) not in self._named}
        for new in (each for key, each in self._named.items() if key not in known):
            if isinstance(new, Pipe):
                index.sources.append(Source(new.name, "", piped=True))
            elif moved := self._moved_to(new):
                self._move(self._unnamed.pop(id(moved)), new)
            elif new.missing:
                raise Refusal(f"there is no input file {new.name}. {new.missing}")
            else:
                index.sources.append(Source(new.name, new.location))
        for source in self._unnamed.values():
            self._require_gone(source, is_draft)

    def _leave_the_original(self) -> None:
        """A copied job that has lost its own copy of a file does not take the original's for it."""
        for source in self._index.sources:
            own = self._index.left_behind.get(source.path)
            if own and source.path not in self._named and (self._finished or own in self._named or self._covers(own)):
                source.path = own

    def _follow_renames(self) -> None:
        """A renamed file is known whatever it now holds, and even if another has taken its old name."""
        by_birth = {tuple(s.identity): s for s in self._index.sources if s.identity and s.identity[1] and not s.piped}
        by_path = {source.path: source for source in self._index.sources}
        for found in self._named.values() if by_birth else ():
            if isinstance(found, Found) and (source := by_birth.get(tuple(identity_of(found.location) or ()))):
                is_a_link = source.path in self._named and identity_of(source.path) == source.identity
                if not is_a_link:
                    if (displaced := by_path.get(found.location)) and displaced.path == found.location:
                        displaced.path = ""
                    self._move(source, found)

    def _moved_to(self, found: Found) -> Source | None:
        """The source that this is a copy of. The file is read once, however many candidates there are."""
        for source in self._by_name.get(found.name, ()):
            if id(source) in self._unnamed and (found.missing or id(source) not in self._with_rows):
                return source
        for format, beginnings in () if found.missing else self._by_first_rows.items():
            digest = hashlib.sha256()
            with suppress(Refusal):  # it is of another format
                rows = self._rows_of(Source(found.name, found.location, format=format))
                for count, raw in enumerate(islice(rows, max(beginnings)), 1):
                    digest.update(raw.data)
                    alike = beginnings[count].get(digest.hexdigest()[:DIGEST_DIGITS], ()) if count in beginnings else ()
                    for source in alike:
                        if id(source) in self._unnamed and self._is_copy(found, source):
                            return source
                    digest.update(b"\n")
        return None

    def _is_copy(self, found: Found, source: Source) -> bool:
        """It begins with the source's rows, but so may the next day's file in the same folder."""
        if source.piped or (source.path and found.name == source.label):
            return True
        stamp, identity = locations.stamp(found.location), identity_of(found.location)
        has_grown = bool(stamp and source.stamp and stamp[0] > source.stamp[0])
        if looks_the_same(stamp, source.stamp) or (has_grown and identity and identity == source.identity):
            return True
        if not source.path or self._covers(source.path):
            return False
        is_elsewhere = os.path.dirname(found.location) != os.path.dirname(source.path)
        if is_elsewhere or not self._finished or locations.stamp(source.path):
            self.notes.append(
                f"{found.name} begins with the rows of {source.label}, and is taken to be that file, moved"
            )
            return True
        return False

    def _move(self, source: Source, found: Found) -> None:
        self.has_moved = True
        source.path, source.piped, source.gone, source.renamed = found.location, False, False, True
        source.moved_to = None if found.name == source.name else found.name

    def _require_gone(self, source: Source, is_draft: bool) -> None:
        if source.gone or not (source.path or source.piped) or self._listing.hides(source.path):
            return
        has_rows = id(source) in self._with_rows
        if (is_draft and not self._listing.gathered and has_rows) or (source.path and locations.stamp(source.path)):
            raise Conflict(f"the job's input was {source.label}, which this command does not name")
        # An empty folder may only be a disk that is not mounted.
        if not source.whole and not has_rows and (source.problem or not self._listing.empty):
            source.gone, source.problem, source.left_out, self.has_moved = True, None, 0, True
            self.notes.append(f"{source.label} is gone. The job had taken no row from it, and goes on without it")

    def _covers(self, location: str) -> bool:
        """Whether it lies in a folder that the command gathers files from."""
        return self._listing.gathered and locations.shown_name(location).startswith(self._roots)

    @cached_property
    def _by_name(self) -> dict[str, list[Source]]:
        found: dict[str, list[Source]] = {}
        for source in self._unnamed.values():
            if source.path or source.piped:
                found.setdefault(source.label, []).append(source)
        return found

    @cached_property
    def _by_first_rows(self) -> dict[str, dict[int, dict[str, list[Source]]]]:
        """By format, and then by the size and digest of the first extent."""
        found: dict[str, dict[int, dict[str, list[Source]]]] = {}
        for extent in self._index.extents:
            if not extent.first_row and id(source := self._index.sources[extent.source]) in self._unnamed:
                by_digest = found.setdefault(source.format, {}).setdefault(extent.rows, {})
                by_digest.setdefault(extent.digest, []).append(source)
        return found


def _key(source: Source) -> str:
    return source.name if source.piped else source.path


def _root(typed: str | Path) -> str:
    """A folder, or the part of a pattern that is before its first wildcard."""
    name = locations.shown_name(local_form(typed))
    fixed = re.sub(r"[^/]*[*?\[].*", "", name, flags=re.DOTALL)
    return (fixed if locations.is_url(name) else str(real_path(Path(fixed)))).rstrip("/") + "/"
