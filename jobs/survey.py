"""What can be said of the input as a whole, before any of it runs."""

import difflib
from array import array
from bisect import bisect_right
from typing import Any

from infer.engine.errors import BadRow, Refusal
from infer.jobs import rows
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.formats.interface import RawRow
from infer.jobs.observer import Observer
from infer.jobs.spec import PromptOptions, RecordOptions

_MOST_COLUMNS = 1000
_MOST_IDS = 20_000_000  # 16 bytes each
_OTHER_NAMES = {"stop_sequences": ["stop"], "max_output_tokens": ["max_tokens"], "max_length": ["max_tokens"]}


class Survey:
    def __init__(self, prompt: PromptOptions, record: RecordOptions) -> None:
        self._options = prompt
        self._wanted_columns = [name for name in (prompt.id_field, *record.keep) if name not in (None, "none")]
        self._columns: dict[str, Any] = {}
        self._opening = b""  # of the first row
        self._rows = self._unreadable = 0
        self._id_hashes = array("q")
        self._id_places = array("q")
        self._files: list[tuple[int, str]] = []  # where each file's ids begin, and how its places are named

    def begin_file(self, place_name: str) -> None:
        self._files.append((len(self._id_hashes), place_name))

    def add(self, raw: RawRow) -> None:
        self._opening = self._opening or raw.data[:2]
        self._rows += 1
        try:
            columns = rows.columns_of(raw, self._options)
        except BadRow:
            self._unreadable += 1
            return
        if not columns.keys() <= self._columns.keys() and len(self._columns) < _MOST_COLUMNS:
            self._columns |= dict.fromkeys(columns)
        if (row_id := rows.id_of(columns, self._options)) is not None and len(self._id_hashes) < _MOST_IDS:
            self._id_hashes.append(hash(repr(row_id)))
            self._id_places.append(raw.place)

    def conclude(self, manifest: Manifest, observer: Observer, *, first_look: bool) -> None:
        if first_look and self._rows:
            self._refuse_if_hopeless(", ".join(source.name for source in manifest.sources[:3]))
        self._tell(observer)

    def _refuse_if_hopeless(self, name: str) -> None:
        """A wrong file or column should not cost the time that a model takes to load."""
        has_prompts = any(field in self._columns for field in rows.prompt_fields(self._options))
        spread_out = self._opening in (b"[", b"{") and self._unreadable > self._rows / 2
        if spread_out or (self._unreadable == self._rows and not self._opening.startswith((b"{", b'"'))):
            raise Refusal(
                f"{name} is not JSON Lines, which has one whole row on each line. A JSON array or indented JSON "
                "becomes that with: jq -c 'if type == \"array\" then .[] else . end'"
            )
        if self._columns and not has_prompts and len(self._columns) < _MOST_COLUMNS:
            wanted = " or ".join(f"`{field}`" for field in rows.prompt_fields(self._options))
            raise Refusal(
                f"no row of {name} has {wanted}. Its columns are: {', '.join(list(self._columns)[:30])}. "
                "Name the one that holds the prompt with --prompt-field"
            )

    def _tell(self, observer: Observer) -> None:
        if self._options.takes_row_settings:
            if taken := [name for name in self._columns if name in rows.SETTING_FIELDS]:
                observer.notice(f"columns taken as settings: {', '.join(taken)}")
            for name in self._columns:
                close = difflib.get_close_matches(name.strip().lower(), [*rows.SETTING_FIELDS], 1, cutoff=0.82)
                close = close or _OTHER_NAMES.get(name.lower(), [])
                if close and name not in rows.SETTING_FIELDS:
                    observer.warning(f"the column `{name}` is kept as data. Did you mean the setting `{close[0]}`?")
        for name in {"system", "system_prompt"}.intersection(self._columns):
            observer.warning(f"the column `{name}` is kept as data. For a system turn, use `messages` or --system")
        for wanted in self._wanted_columns:
            if self._columns and wanted not in self._columns:
                observer.warning(f"no row has the column `{wanted}`")
        if repeated := self._repeated_ids():
            observer.warning(repeated)

    def _repeated_ids(self) -> str | None:
        if len(self._id_hashes) < 2:
            return None
        import numpy as np

        hashes = np.frombuffer(self._id_hashes, np.int64)
        ordered = np.sort(hashes)
        repeats = ordered[1:][ordered[1:] == ordered[:-1]]
        if not len(repeats):
            return None
        first, second = (self._place(int(at)) for at in np.flatnonzero(hashes == repeats[0])[:2])
        others = f", and {len(repeats) - 1:,} more rows repeat an id" if len(repeats) > 1 else ""
        return f"{first} and {second} have the same id{others}. All of them run: tell their records apart by `index`"

    def _place(self, at: int) -> str:
        _, name = self._files[bisect_right(self._files, at, key=lambda file: file[0]) - 1]
        return f"{name} {self._id_places[at]}"
