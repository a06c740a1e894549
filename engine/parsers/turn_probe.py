"""Learns how a model writes its thinking and its answer, from the best evidence that its files give."""

import re
from collections.abc import Iterator
from itertools import chain

from infer.engine.core.turn_format import Channels, TurnFormat
from infer.engine.parsers.known_turns import ANSWER, OFF, ON, QUESTION, THOUGHT, KnownTurns, answering, calling
from infer.engine.parsers.markers import MARKER, beyond, from_last_marker, leading_blanks

USUAL_TAGS = "<think>", "</think>"

_THINKING = re.compile("think|thought", re.IGNORECASE)
_WRAPPER = re.compile(r"<(response|answer)>.{0,80}?</\1>", re.DOTALL)
# All that a vocabulary alone can show of these is a token, since their markers hold plain words.
_BY_TOKEN = {
    "<channel|>": TurnFormat("<|channel>thought", "<channel|>", "\n", ""),  # Gemma 4
    "<|channel|>": TurnFormat(  # gpt-oss
        *("<|channel|>analysis<|message|>", "<|end|>", "", "", "<|channel|>final<|message|>", "<|end|>"),
        channels=Channels("<|channel|>", "<|message|>", "<|start|>assistant"),
    ),
}


def between_tags(opener: str, closer: str) -> TurnFormat:
    """For tags whose blanks nothing shows. Models that write <think> give its closer a line of its own."""
    return TurnFormat(opener, closer, "\n" * (closer == USUAL_TAGS[1]))


def shown_turn(known: KnownTurns, declared: tuple[str, str] | None) -> TurnFormat | None:
    """As the chat template writes it. `declared` has a response template's tags, with which it must agree."""
    shown = chain(_from_a_turn_with_reasoning(known), _from_an_empty_block(known))
    return next((each for each in shown if not declared or each.channels or each.closer == declared[1]), None)


def with_answer(turn: TurnFormat, known: KnownTurns) -> TurnFormat:
    """Adds what stands around an answer, as a turn without thinking shows it."""
    (before, after), asking = known.plain, known.asking()
    tags = tuple(filter(None, (turn.opener, turn.closer)))
    header = asking.removesuffix(beyond(asking, before))
    if tags and not turn.channels:
        if not before.rstrip().endswith(turn.opener):  # as it does where the turn's own header opens the thinking
            header = header.partition(turn.opener)[0]
        header = header.rstrip().removesuffix(turn.closer) if header.rstrip().endswith(turn.closer) else header
    direct, unasked = beyond(before, header), asking.removeprefix(header).strip()
    direct = direct if direct.strip() and (not unasked or unasked.startswith(tags)) else ""
    turn = turn._replace(direct=turn.answer_opener if turn.channels else direct, turn_start=from_last_marker(header))
    if turn.channels:
        return turn
    _, closed, wrapper = direct.rpartition(turn.closer) if turn.closer else ("", "", direct)
    if closed and turn.gap is None:
        turn = turn._replace(gap=leading_blanks(wrapper))
    if wrapper.strip() and not turn.answer_opener:
        turn = turn._replace(answer_opener=wrapper.lstrip())
    if turn.answer_opener and len(ends := MARKER.findall(after)) > 1:
        return turn._replace(answer_closer=ends[0])
    if tags and not turn.answer_opener and (asked := _WRAPPER.search(known.whole_prompt(**ON))):  # as in Granite's
        return turn._replace(answer_opener=f"<{asked[1]}>", answer_closer=f"</{asked[1]}>")
    return turn


def _from_a_turn_with_reasoning(known: KnownTurns) -> Iterator[TurnFormat]:
    """Many templates print reasoning only with thinking turned on, or only in a turn that calls a tool."""
    renders = (known.turns, answering(reasoning=THOUGHT)), (known.with_tools, calling({}, reasoning=THOUGHT))
    for render, message in renders:
        for variables in ({}, ON):
            before, found, after = render(message, **variables).partition(THOUGHT)
            between, answered, _ = after.partition(ANSWER)
            if not found or not between.strip():
                continue
            asking = known.asking(**variables)
            turn = _channels(before, between, asking) if answered else None
            turn = turn or _tags(_opener(before, asking, known.plain[0]), between, bool(answered))
            if turn.opener:
                yield turn._replace(before_opener=leading_blanks(beyond(before, asking)))
                return


def _channels(before: str, between: str, asking: str) -> TurnFormat | None:
    """The thinking and the answer have headers that begin with one marker and end with another."""
    header = beyond(before, asking)
    if len(markers := MARKER.findall(header)) < 2 or not between.endswith(markers[-1]) or markers[0] not in between:
        return None
    closer, at = MARKER.findall(between)[0], between.rindex(markers[0])
    channels = Channels(markers[0], markers[-1], between[:at].partition(closer)[2])
    return TurnFormat(header.strip(), closer, "", "", between[at:], closer, channels=channels)


def _opener(before: str, asking: str, plain: str) -> str:
    if not beyond(asking, before).strip() and (own := beyond(before, asking).strip()):
        return own
    last = from_last_marker(before)
    if last.strip() != from_last_marker(plain).strip():
        return last.strip()
    return beyond(asking, before).strip() or last.strip()  # the generation prompt opens it, in words or in none


def _tags(opener: str, between: str, answered: bool) -> TurnFormat:
    blanks, text = leading_blanks(between), between.lstrip()
    closer = text[: found.end()] if (found := MARKER.search(text)) else text.rstrip()
    rest = text.removeprefix(closer)
    return TurnFormat(opener, closer, blanks, leading_blanks(rest), rest.lstrip() if answered else "")


def _from_an_empty_block(known: KnownTurns) -> Iterator[TurnFormat]:
    """With thinking turned off, a template may write the block itself."""
    off, on = known.asking(**OFF), known.asking(**ON)
    found = list(MARKER.finditer(off))[-2:]
    if len(found) < 2 or found[1][0] in on or off[found[1].end() :].strip():
        return
    opener, closer = found
    inside, gap = off[opener.end() : closer.start()], off[closer.end() :]
    if MARKER.fullmatch(opened := beyond(on, off).strip()):  # the closer stands in its place
        yield TurnFormat(opened, closer[0], "", gap)
    elif not inside.strip() and opener[0] not in known.turn_markers and opener[0] not in on:
        is_whole = gap or inside.count("\n") != 1  # a line that the block's end leaves open is the model's to end
        yield TurnFormat(opener[0], closer[0], inside[-1:], gap if is_whole else None)


def named_turn(known: KnownTurns, source: str, tokens: set[str]) -> TurnFormat | None:
    """Tags that the template mentions or strips from earlier turns, or else that the vocabulary's `tokens` have."""
    for markers in (set(MARKER.findall(source)), tokens):
        if markers.intersection(USUAL_TAGS):
            return between_tags(*USUAL_TAGS)
        for closer in sorted(markers):
            for opener in _openers_of(closer):
                is_named = _THINKING.search(closer) and opener in markers
                if is_named or (markers is not tokens and _is_stripped(known, opener, closer)):
                    return between_tags(opener, closer)
        if token := next(filter(markers.__contains__, _BY_TOKEN), None):
            return _BY_TOKEN[token]
    return None


def _openers_of(closer: str) -> list[str]:
    changes = ("/", ""), ("end", "start"), ("end", "begin"), ("END", "START"), ("END", "BEGIN")
    return [closer.replace(old, new, 1) for old, new in changes if old in closer]


def _is_stripped(known: KnownTurns, opener: str, closer: str) -> bool:
    earlier = answering(content=f"{opener}{THOUGHT}{closer}{ANSWER}")
    rendered = known.turns(earlier, {"role": "user", "content": QUESTION.upper()})
    return ANSWER in rendered and THOUGHT not in rendered
