"""Learns the syntax of a model's tool calls, by rendering calls of known names and arguments."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from infer.engine.core.turn_format import TurnFormat
from infer.engine.parsers.call_format import KEY, CallFormat, Pairs, Value
from infer.engine.parsers.known_turns import ANSWER, IDS, NAMES, RESULT, KnownTurns, calling
from infer.engine.parsers.literals import literal_at
from infer.engine.parsers.markers import MARKER, beyond, common_end, common_start, from_last_marker

_KEYS = "xqkeya", "xqkeyb"
_TEXTS = dict(zip(_KEYS, ["xqtexta", "xqtextb"], strict=True))
_NUMBERS = dict(zip(_KEYS, [70707, 80808], strict=True))


class CallProbe:
    def __init__(self, known: KnownTurns, turn: TurnFormat) -> None:
        self._known = known
        self._turn = turn

    def written(self, *arguments: dict[str, Any], content: str = "") -> str:
        """A turn with these calls as the model would write it, from the end of any thinking to the turn's end."""
        text = self._own_part(self._known.with_tools(calling(*arguments, content=content)))
        return text.partition(self.end_marker)[0].rstrip() if self.end_marker else text

    @cached_property
    def end_marker(self) -> str | None:
        """What ends a turn that calls, if that is not what ends any other turn."""
        known = self._known
        if not (usual := MARKER.findall(known.plain[1])):
            return self._next_marker()
        rendered = known.with_tools(calling(_TEXTS, _TEXTS))  # two, since some templates leave a lone call's turn open
        own = self._own_part(rendered)
        following = MARKER.match(rendered.partition(own)[2].lstrip()) if own else None
        last = from_last_marker(own)
        return last if MARKER.fullmatch(last) and not (following and following[0] in usual) else None

    def formats(self) -> Iterator[CallFormat]:
        """The ways in which the rendered calls can be understood, the likeliest first."""
        channels = self._turn.channels
        with suppress(ValueError):
            head, after = _around(self.written(_TEXTS), NAMES[0])
            for middle, pairs, tail in self._arguments(after):
                form = CallFormat(head.lstrip("\n"), middle, tail, pairs=pairs)
                if channels and channels.recipient in head:
                    yield form._replace(channels=channels)
                elif (start := self._turn.turn_start).strip() and start in head:  # each call is a message of its own
                    yield form._replace(head=head.rpartition(start)[2], later_head=start + head.rpartition(start)[2])
                else:
                    yield self._with_several(form, after.removesuffix(tail))._replace(later_head=self._later_head(head))

    def _own_part(self, rendered: str) -> str:
        """From the end of the generation prompt and of any thinking, to the first marker of any turn's end."""
        known, turn = self._known, self._turn
        plain = known.plain[0].removesuffix(turn.direct_opener)  # a call may begin as the answer's opener does
        own = min((beyond(rendered, each) for each in (known.asking(), plain)), key=len)
        if turn.closer and turn.closer in own.partition(NAMES[0])[0].partition(ANSWER)[0]:
            own = own.partition(turn.closer)[2].removeprefix(turn.channels.restart if turn.channels else "")
        if NAMES[0] not in own:
            return ""
        ends = known.turn_markers - set(MARKER.findall(turn.direct_opener)[-1:])  # the end of any header
        markers = MARKER.finditer(own, own.index(NAMES[0]))
        return own[: next((each.start() for each in markers if each[0] in ends), None)].rstrip()

    def _next_marker(self) -> str | None:
        """Where a turn has no end of its own, as GLM's has none, the model writes what opens the next."""
        alone = self._known.with_tools(calling(_TEXTS))
        result = {"role": "tool", "tool_call_id": IDS[0], "content": RESULT}
        following = self._known.with_tools(calling(_TEXTS), result).removeprefix(alone.rstrip()).lstrip()
        found = MARKER.match(following)
        return found[0] if found and RESULT in following and NAMES[0] in alone else None

    def _arguments(self, after: str) -> Iterator[tuple[str, Pairs | None, str]]:
        """The middle, the pairs if that is what the arguments are, and the tail."""
        for brace in re.finditer(r"\{", after.partition(_KEYS[0])[0]):
            with suppress(ValueError):
                value, stop = literal_at(after, brace.start())
                if value == _TEXTS:
                    yield after[: brace.start()], None, after[stop:]
                    return
        start, text_opener, _, text_end = _pieces(after, _TEXTS)
        _, opener, following, end = _pieces(_around(self.written(_NUMBERS), NAMES[0])[1], _NUMBERS)
        empty = _around(self.written({}), NAMES[0])[1]
        tail = common_end(empty, end)
        middle = common_start(empty.removesuffix(tail), start)
        text, other = Value(text_opener, text_end.removesuffix(tail)), Value(opener, end.removesuffix(tail))
        first, next_ = start.removeprefix(middle), following.removeprefix(other.closer)
        if text != other and text.opener.startswith(other.opener):
            quote = text.opener.removeprefix(other.opener)
            yield middle, Pairs(first, next_, None, other, "" if quote in ("'", '"') else quote), tail
        if text.closer.strip():
            yield middle, Pairs(first, next_, text, other), tail

    def _with_several(self, form: CallFormat, call: str) -> CallFormat:
        """`call` is what follows a name, up to the end of the arguments."""
        both = self.written(_TEXTS, _TEXTS).partition(NAMES[0])[2]
        between, found, second = both.removeprefix(call).partition(NAMES[1])
        if not (found and both.startswith(call)):
            return form
        tail = second.removeprefix(call) if second.startswith(call + form.tail) else form.tail
        return form._replace(between=between, tail=tail)

    def _later_head(self, head: str) -> str:
        _, found, after = self.written(_TEXTS, content=ANSWER).partition(ANSWER)
        later = after.partition(NAMES[0])[0].strip() if found and NAMES[0] in after else ""
        return "" if MARKER.search(head) or later == head.strip() else later


def _around(text: str, word: str) -> tuple[str, str]:
    before, found, after = text.partition(word)
    if not found:
        raise ValueError
    return before, after


def _pieces(text: str, arguments: dict[str, Any]) -> list[str]:
    """What stands before the first key, after a key, between a value and the next key, and after the last value."""
    pieces = []
    for word in (str(each) for pair in arguments.items() for each in pair):
        before, text = _around(text, word)
        pieces.append(before.replace(_KEYS[0], KEY))
    return [*pieces[:3], text.replace(_KEYS[1], KEY)]
