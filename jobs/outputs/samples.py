"""Builds a record's fields from a finished sample."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from tokenizers import Tokenizer

from infer.engine.api import log_of_sum
from infer.engine.core.request import Completion, LabelScores, Tokens
from infer.engine.core.scores import Score
from infer.engine.tokenizer.detokenizer import Detokenizer
from infer.engine.tokenizer.token_bytes import TokenBytes
from infer.jobs.checkpoint.partial_output import finite
from infer.jobs.core.lazy_lists import LazyList
from infer.jobs.core.options import in_a_new_job
from infer.jobs.outputs.records import Sample
from infer.jobs.outputs.tool_calls import call_id, calls_in
from infer.jobs.requests.tokenized_row import TokenizedRow

_LOW_LABEL_MASS = 0.01  # a warning is given if all labels together are less probable than this

Entry = dict[str, Any]


class SampleMaker:
    def __init__(self, tokenizer: Tokenizer, token_ids: bool, warn: Callable[[str], None] | None = None) -> None:
        self.token_ids = token_ids
        self._token_bytes = TokenBytes(tokenizer)
        self._detokenizer = Detokenizer(tokenizer)
        self._warn = warn

    def make(
        self,
        row: TokenizedRow,
        prompt: Tokens,
        completion: Completion,
        scores: Iterable[Score] = (),
        prompt_scores: Iterable[Score] | None = None,
    ) -> Sample:
        """The scores are of all its tokens, and of its prompt's. They are read only when the record is written."""
        tokens = completion.tokens
        sampling = row.sampling
        sample: Sample = {
            "text": completion.text if row.reply is None else self._text_for_request(row, prompt, completion),
            "finish_reason": completion.finish_reason,
            "stop_reason": completion.stop_reason,
            "completion_tokens": len(completion.tokens),
        }
        if completion.error:  # the row's record is the error
            return sample
        if self.token_ids or row.options.return_token_ids:
            sample["token_ids"] = tokens.tolist() if row.sample_count == 1 else LazyList(tokens.tolist)
        if sampling.logprobs is not None:
            sample["logprobs"] = LazyList(partial(self._entries, row, tokens, scores))
        if sampling.prompt_logprobs is not None:
            sample["prompt_logprobs"] = (
                None if prompt_scores is None else LazyList(partial(self._prompt_entries, row, prompt, prompt_scores))
            )
        if completion.label_scores:
            sample |= self._label_fields(row, completion.text, completion.label_scores)
        if sampling.tags:
            sample["reasoning"] = (completion.thought and completion.thought.text) or None
            if row.reply is not None and completion.thought:
                sample["reasoning_tokens"] = completion.thought.tokens
        if row.tool_spec.tools:
            sample |= self._call_fields(row, prompt, completion)
        return sample

    def _text_for_request(self, row: TokenizedRow, prompt: Tokens, completion: Completion) -> str:
        stop, by_token = self._stop(completion)
        skips_special = row.options.skip_special_tokens
        text = completion.text if skips_special else self._with_control_tokens(prompt, completion)
        hidden = by_token and skips_special and self._detokenizer.is_control(completion.tokens[-1])
        return text + stop if stop and row.options.include_stop_str_in_output and not hidden else text

    def _stop(self, completion: Completion) -> tuple[str | None, bool]:
        """What the answer stopped at, and whether that is a token."""
        stop = completion.stop_reason if completion.finish_reason == "stop" else None
        return stop, stop is not None and stop == self._detokenizer.spelling(completion.tokens[-1])

    def _with_control_tokens(self, prompt: Tokens, completion: Completion) -> str:
        start, (stop, by_token) = completion.thought.tokens if completion.thought else 0, self._stop(completion)
        answer = completion.tokens[start : -1 if by_token else None]
        if not any(map(self._detokenizer.is_control, answer)):
            return completion.text
        spelled = partial(self._detokenizer.text_with_control_tokens, prompt + completion.tokens[:start])
        text = spelled(answer)
        if stop and not by_token:  # it ends in the last token, which may hold it twice
            at = text.find(stop, max(0, len(spelled(answer[:-1])) - len(stop) + 1))
            text = text if at == -1 else text[:at]
        return text

    def _call_fields(self, row: TokenizedRow, prompt: Tokens, completion: Completion) -> Sample:
        functions = row.tool_spec.functions
        calls, rest = calls_in(self._with_control_tokens(prompt, completion), functions) if functions else ([], "")
        if not calls:
            return {"tool_calls": None}
        if row.options.skip_special_tokens:
            for token in set(filter(self._detokenizer.is_control, completion.tokens)):
                rest = rest.replace(self._detokenizer.spelling(token), "")
        origin = row.index, completion.sample, len(prompt)  # the length keeps ids apart in a chat's later turns
        listed = [
            {"id": call_id(*origin, number), "type": "function", "function": call._asdict()}
            for number, call in enumerate(calls if row.tool_spec.parallel_tool_calls else calls[:1])
        ]
        return {"text": rest.strip(), "tool_calls": listed}

    def _label_fields(self, row: TokenizedRow, label: str, scores: LabelScores) -> Sample:
        logprobs = dict(zip(row.sampling.labels, map(finite, scores.logprobs), strict=True))
        total = log_of_sum(list(logprobs.values()))
        if self._warn and total < math.log(_LOW_LABEL_MASS):
            rival = self._token_bytes.bytes_of(scores.rival).decode(errors="replace")
            advice = "Mind the labels' case and leading space, and ask for one of them in the prompt"
            if row.sampling.tags:
                advice += ". Turn thinking off with --chat-template-kwargs, or allow it with `guided_choice`"
            self._warn(
                f"{row.where}, and perhaps other rows: the labels together have a probability of only "
                f"{math.exp(total):.1e}, so `label_probs` may mean little. The model would rather begin with "
                f"{rival!r}. {in_a_new_job(advice)}"
            )
            self._warn = None
        probs = {name: math.exp(logprob - total) for name, logprob in logprobs.items()}
        return {"label": label, "label_probs": probs, "label_logprobs": logprobs}

    def _entries(self, row: TokenizedRow, tokens: Tokens, scores: Iterable[Score]) -> Iterator[Entry]:
        return (self._entry(row, token, score) for token, score in zip(tokens, scores, strict=True))

    def _prompt_entries(self, row: TokenizedRow, prompt: Tokens, scores: Iterable[Score]) -> Iterator[Entry]:
        """The first token has no logprob."""
        yield self._token(row, prompt[0], 0) | {"logprob": None, "top": []}
        for token, score in zip(prompt[1:], scores, strict=True):
            entry = self._entry(row, token, score)
            yield entry if row.reply is None else entry | {"rank": score.rank}

    def _entry(self, row: TokenizedRow, token: int, score: Score) -> Entry:
        return self._token(row, token, score.logprob) | {"top": [self._token(row, *each) for each in score.top]}

    def _token(self, row: TokenizedRow, token: int, logprob: float) -> Entry:
        data = self._token_bytes.bytes_of(token)
        text = f"token_id:{token}" if row.options.return_tokens_as_token_ids else data.decode(errors="replace")
        entry = {"token": text, "id": token, "logprob": finite(logprob)}
        return entry if row.reply is None else entry | {"bytes": list(data)}
