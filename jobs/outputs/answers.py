"""Reads a finished sample's text, reasoning and tool calls."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from infer.engine.core.request import Completion, Tokens, tokens_of
from infer.engine.parsers.call_format import Call, are_offered
from infer.engine.tokenizer.detokenizer import Detokenizer
from infer.jobs.requests.tokenized_row import TokenizedRow

_PROMPT_TAIL = 64  # tokens, in which a response template looks for the turn's start


class Answer(NamedTuple):
    text: str
    reasoning: str | None = None
    calls: Sequence[Call] = ()
    has_broken_call: bool = False


class AnswerReader:
    """The engine has split off the thinking, since stop strings and grammars need that as the tokens come."""

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer

    def read(self, row: TokenizedRow, prompt: Tokens, completion: Completion) -> Answer:
        answer = Answer(completion.text, completion.thought and completion.thought.text)
        if completion.error or completion.label_scores:
            return answer
        if row.tool_spec.functions:
            answer = self._with_calls(row, prompt, completion, answer)
        if row.params.parser.response_template and not answer.calls:
            answer = self._by_response_template(row, prompt, completion, answer)
        if row.reply is None or answer.calls:
            return answer
        return answer._replace(text=self._as_requested(row, prompt, completion, answer.text))

    def _by_response_template(self, row: TokenizedRow, prompt: Tokens, completion: Completion, own: Answer) -> Answer:
        """It reads what the chat template has not shown. Where that has, the engine's reading loses less.

        It is for whole turns in the model's own format: it takes cut-off thinking for text, and mends a cut-off call.
        """
        parser, sampling, thought = row.params.parser, row.sampling, completion.thought
        functions, template = row.tool_spec.functions, parser.response_template
        reads_calls = functions and not (parser.call_format and parser.call_format.marker)
        is_whole = not (sampling.ignore_eos or (thought and thought.is_open))
        is_its_own = sampling.thinking_tags == "auto" and not sampling.has_grammar
        if not (template and is_whole and is_its_own and (reads_calls or not parser.turn_is_shown)):
            return own
        before = self._detokenizer.text_with_control_tokens(tokens_of(), prompt[-_PROMPT_TAIL:])
        if not (message := template.read(before, self._spelled(prompt, completion, 0), functions)):
            return own
        text, reasoning = self._without_control_tokens(message.text, completion), own.reasoning or message.reasoning
        if message.calls:
            is_sound = reads_calls and self._stop(completion)[1] and are_offered(message.calls, functions)
            return Answer(text, reasoning, message.calls) if is_sound else own
        has_lost_some = own.reasoning and own.reasoning != (message.reasoning or "").strip()
        has_lost_some = has_lost_some or (own.text and not text)
        if parser.turn_is_shown or own.has_broken_call or (has_lost_some and row.params.has_reasoning):
            return own
        return Answer(text, reasoning)

    def _with_calls(self, row: TokenizedRow, prompt: Tokens, completion: Completion, answer: Answer) -> Answer:
        parser, functions, thought = row.params.parser, row.tool_spec.functions, completion.thought
        if thought and thought.is_open:  # some models call from inside their thinking, and then end the turn
            calls, rest = parser.calls_in(thought.text, functions)
            is_meant = calls and completion.finish_reason == "stop" and thought.text.startswith(rest)
            return answer._replace(reasoning=rest, calls=calls) if is_meant else answer
        written = self._with_control_tokens(prompt, completion)
        calls, rest = parser.calls_in(written, functions)
        if calls:  # each may be a message of its own
            start = parser.turn.turn_start.strip()
            rest = rest.replace(parser.turn.closer + start, "").replace(start, "")
        if parser.holds_a_broken_call(rest, functions):
            return answer._replace(text=rest, calls=calls, has_broken_call=True)
        if not calls:
            return answer
        rest = self._without_control_tokens(rest, completion) if row.options.skip_special_tokens else rest
        closer = row.params.turn.answer_closer if row.params.turn else ""
        return answer._replace(text=rest.strip().removesuffix(closer).strip(), calls=calls)

    def _as_requested(self, row: TokenizedRow, prompt: Tokens, completion: Completion, text: str) -> str:
        stop, by_token = self._stop(completion)
        skips_special = row.options.skip_special_tokens
        text = text if skips_special else self._with_control_tokens(prompt, completion)
        hidden = by_token and skips_special and self._detokenizer.is_control(completion.tokens[-1])
        return text + stop if stop and row.options.include_stop_str_in_output and not hidden else text

    def _stop(self, completion: Completion) -> tuple[str | None, bool]:
        """What the answer stopped at, and whether that is a token."""
        stop = completion.stop_reason if completion.finish_reason == "stop" else None
        return stop, stop is not None and stop == self._detokenizer.spelling(completion.tokens[-1])

    def _with_control_tokens(self, prompt: Tokens, completion: Completion) -> str:
        start, lead = (completion.thought.tokens, completion.thought.lead) if completion.thought else (0, "")
        answer = completion.tokens[start : -1 if self._stop(completion)[1] else None]
        if not any(map(self._detokenizer.is_control, answer)):
            return completion.text
        return lead + self._spelled(prompt, completion, start)

    def _spelled(self, prompt: Tokens, completion: Completion, start: int) -> str:
        """From that token on, with control tokens, and without what it stopped at."""
        stop, by_token = self._stop(completion)
        tokens = completion.tokens[start : -1 if by_token else None]
        spelled = partial(self._detokenizer.text_with_control_tokens, prompt + completion.tokens[:start])
        text = spelled(tokens)
        if stop and not by_token:  # it ends in the last token, which may hold it twice
            at = text.find(stop, max(0, len(spelled(tokens[:-1])) - len(stop) + 1))
            text = text if at == -1 else text[:at]
        return text

    def _without_control_tokens(self, text: str, completion: Completion) -> str:
        for token in set(filter(self._detokenizer.is_control, completion.tokens)):
            text = text.replace(self._detokenizer.spelling(token), "")
        return text
