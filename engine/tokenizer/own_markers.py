"""Tells the chat markers that a user's template spells from those that arrive in its values.

The template's literal text is tagged before it is compiled, and the values are left alone. So no filter can make a
tagged marker of a value, and every filter sees the value as it is. A tag is a lone surrogate, which no row can hold.
"""

import re
from collections.abc import Collection

from infer.engine.tokenizer.turn_markers import ROLE, any_of

OWN = "\ud800"  # stands before a marker that the template spells
_GAP = "\ud801"  # stands on each side of a value that may be the role in a marker, as in <|{{ role }}|>
_SEAL = "\ud802"  # follows an own marker, so that if a filter removes the marker, OWN does not pass to a value


def untagged(text: str) -> str:
    return text.replace(OWN, "").replace(_GAP, "").replace(_SEAL, "")


class OwnMarkers:
    def __init__(self, spellings: Collection[str]) -> None:
        self._spellings = spellings
        self._any = re.compile(any_of(spellings))
        self._stray = re.compile(f"{OWN}(?!(?:{self._any.pattern}){_SEAL})|{_SEAL}")
        of_roles = [found for each in spellings if (found := re.fullmatch(rf"(\W+)(?i:{ROLE})(\W+)", each))]
        self._heads, self._tails = tuple({each[1] for each in of_roles}), tuple({each[2] for each in of_roles})
        self._around_role = re.compile(rf"(?:{any_of(self._heads)}){_GAP}(?i:{ROLE}){_GAP}(?:{any_of(self._tails)})")

    def tag(self, literal: str) -> str:
        """Tags a piece of the template's literal text."""
        tagged = self._any.sub(lambda match: OWN + match[0] + _SEAL, literal)
        return _GAP * literal.startswith(self._tails) + tagged + _GAP * literal.endswith(self._heads)

    def with_roles(self, rendered: str) -> str:
        """Tags the markers for which a value gave only the role. It leaves no tag but OWN."""

        def joined(match: re.Match[str]) -> str:
            return OWN + marker if (marker := untagged(match[0])) in self._spellings else marker

        rendered = self._stray.sub("", rendered) if OWN in rendered or _SEAL in rendered else rendered
        return self._around_role.sub(joined, rendered).replace(_GAP, "") if _GAP in rendered else rendered
