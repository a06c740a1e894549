"""Words a finished sample as a record holds it."""

from functools import partial
from typing import Any

from tokenizers import Tokenizer

from infer.engine.request import Completion, Score, Tokens
from infer.engine.text.detokenizer import Detokenizer
from infer.engine.text.spelling import Spelling
from infer.jobs.checkpoint.answers import finite
from infer.jobs.records import Sample
from infer.jobs.tasks import Task


class SampleMaker:
    def __init__(self, tokenizer: Tokenizer, token_ids: bool) -> None:
        self.token_ids = token_ids
        self._spelling = Spelling(tokenizer)
        self._detokenizer = Detokenizer(tokenizer)

    def make(self, task: Task, prompt: Tokens, completion: Completion) -> Sample:
        sample: Sample = {
            "text": completion.text if task.reply is None else self._text_for_request(task, prompt, completion),
            "finish_reason": completion.finish_reason,
            "stop_reason": completion.stop_reason,
            "completion_tokens": len(completion.tokens),
        }
        if self.token_ids or task.extras.token_ids:
            sample["token_ids"] = completion.tokens.tolist()
        if task.sampling.logprobs is not None and not completion.error:
            pairs = zip(completion.tokens, completion.scores or (), strict=True)
            sample["logprobs"] = [self._entry(task, token, score) for token, score in pairs]
        return sample

    def _text_for_request(self, task: Task, prompt: Tokens, completion: Completion) -> str:
        stop = completion.stop_reason if completion.finish_reason == "stop" else None
        text, extras = completion.text, task.extras
        by_token = stop is not None and stop == self._detokenizer.spelling(completion.tokens[-1])
        if extras.keep_special_tokens:
            spelled = partial(self._detokenizer.text_with_control_tokens, prompt)
            text = spelled(completion.tokens[: -1 if by_token else None])
            if stop and not by_token:  # it ends in the last token, which may hold it twice
                at = text.find(stop, max(0, len(spelled(completion.tokens[:-1])) - len(stop) + 1))
                text = text if at == -1 else text[:at]
        hidden = by_token and not extras.keep_special_tokens and self._detokenizer.is_control(completion.tokens[-1])
        return text + stop if stop and extras.keep_stop and not hidden else text

    def _entry(self, task: Task, token: int, score: Score) -> dict[str, Any]:
        return self._token(task, token, score.logprob) | {"top": [self._token(task, *each) for each in score.top]}

    def _token(self, task: Task, token: int, logprob: float) -> dict[str, Any]:
        data = self._spelling.bytes_of(token)
        text = f"token_id:{token}" if task.extras.tokens_as_ids else data.decode(errors="replace")
        entry = {"token": text, "id": token, "logprob": finite(logprob)}
        return entry if task.reply is None else entry | {"bytes": list(data)}
