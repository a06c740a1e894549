"""Matches column names loosely, so that `Prompt`, `Max Tokens` and `maxTokens` are found."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from infer.engine.core.errors import BadRow

Columns = dict[str, Any]

_BETWEEN_WORDS = re.compile(r"(?<=[^\W_])[\s_-]+(?=[^\W_])")


def folded(name: str) -> str:
    """The name without its case and word separators, for comparing."""
    return _BETWEEN_WORDS.sub("", name.strip()).casefold()


class Names:
    """The column names that a job looks for. An exact match beats a loose one."""

    def __init__(self, wanted: Iterable[str]) -> None:
        self._wanted = {name: folded(name) for name in wanted}
        self.spellings = lru_cache(256)(self._spellings)  # a file's rows mostly have the same columns

    def view(self, columns: Columns) -> Columns:
        """The columns, plus an alias under the wanted name for each loose match."""
        spellings = self.spellings(tuple(columns))
        if not spellings:
            return columns
        for name, (first, *others) in spellings.items():
            if others:
                raise BadRow("ambiguous_column", f"both `{first}` and `{others[0]}` could be `{name}`. Rename one")
        return columns | {name: columns[first] for name, (first,) in spellings.items()}

    def _spellings(self, columns: tuple[str, ...]) -> dict[str, list[str]]:
        """The loose matches of each wanted name that has no exact one."""
        found: dict[str, list[str]] = {}
        for column in columns:
            found.setdefault(folded(column), []).append(column)
        return {name: found[key] for name, key in self._wanted.items() if key in found and name not in found[key]}
