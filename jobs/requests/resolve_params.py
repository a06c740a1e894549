"""Merges a row's sampling parameters with the job's and the retries', and checks that the model can honour them."""

from collections import Counter
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from infer.engine.api import USUAL_TAGS, Path, check_grammar, check_tokenizer_for_grammars, questions_for, tags_of
from infer.engine.core.errors import BadRow, Refusal
from infer.engine.core.randomness import row_key
from infer.engine.core.sampling_params import SamplingParams, overlaid
from infer.engine.core.settings import BadSetting, checked
from infer.engine.tokenizer.token_bytes import TokenBytes
from infer.jobs.core.options import refusing_bad_settings
from infer.jobs.core.tool_spec import ToolSpec
from infer.jobs.requests.job_model import JobModel, JobTokenizer

_CACHE_SIZE = 1024
_OPENAI_TEMPERATURE = 1.0

IDLE_IF_GREEDY = {"n": (1,), "top_p": (1,), "top_k": (-1, 0, 1), "min_p": (0,)}
"""The parameters that mean something only when sampling, each with the values that ask for nothing."""


class ResolvedParams(NamedTuple):
    sampling: SamplingParams
    labels: tuple[Path, ...] = ()  # their tokens
    sequences: int = 1  # that the engine runs for one sample

    @property
    def least_room(self) -> int:
        """The tokens that must fit after the prompt."""
        return max(map(len, self.labels), default=min(1, self.sampling.max_tokens))


def _asks_for_sampling(own: dict[str, Any]) -> bool:
    return any(name in own and own[name] not in neutral for name, neutral in IDLE_IF_GREEDY.items())


class ParamResolver:
    """Making one refuses a job whose own parameters cannot be honoured."""

    def __init__(self, model: JobModel, tokenizer: JobTokenizer, more_eos: frozenset[int] = frozenset()) -> None:
        """`more_eos` has the tokens that end an answer under a retry's chat template, unknown to the engine."""
        self._tokenizer = tokenizer
        self._more_eos = tuple(sorted(more_eos))
        from_model = model.config.generation_defaults if model.job.model_options.generation_config == "auto" else {}
        self._has_temperature = "temperature" in model.job.options or "temperature" in from_model
        self._vocabulary_size = model.config.vocabulary
        self._seed = model.job.seed
        self._settings = model.job.sampling
        self._retry_settings = [checked(SamplingParams, retry.options) for retry in model.retries]
        self._tags = tags_of(tokenizer.backend, tokenizer.chat_template)
        self.model_thinks = self._tags is not None
        self._resolved = lru_cache(_CACHE_SIZE)(self._resolve_anew)
        self._tokenizer_is_checked = False
        self.tool_spec = model.job.tool_spec
        try:
            with refusing_bad_settings():
                if self.tool_spec.functions and tokenizer.applies_template:  # the template may refuse tools
                    tokenizer.encoder.chat([{"role": "user", "content": "Hi"}], tools=self.tool_spec.tools)
                own = self._with_calls({}, self.tool_spec)
                self.usual = self._resolved(tuple(own.items()))  # of a row that has no parameters of its own
                if model.retries:
                    self._resolved(tuple(overlaid(own, self._retry_settings[-1]).items()))
        except BadRow as error:
            raise Refusal(error.message) from None

    def resolve(
        self, index: int, retries: tuple[int, ...], own: dict[str, Any], tool_spec: ToolSpec, *, is_request: bool
    ) -> tuple[ResolvedParams, int]:
        """Also returns the key that seeds the row's sampling. Raises BadRow.

        An OpenAI request that asks for sampling, and gets a temperature from nowhere, has OpenAI's.
        """
        job_seed, own_seed = self._seed, own.pop("seed", -1)
        try:
            own = self._with_calls(own, tool_spec)
            for number in retries:
                own = overlaid(own, self._retry_settings[number - 1])
                if "seed" in own:
                    job_seed, own_seed = own.pop("seed"), -1
            if is_request and not self._has_temperature and _asks_for_sampling(own):
                own = {"temperature": _OPENAI_TEMPERATURE} | own
            return self._resolved(tuple(own.items())), row_key(job_seed, index, None if own_seed == -1 else own_seed)
        except BadSetting as error:
            raise BadRow("invalid_setting", str(error)) from None

    def require_known(self, tokens: list[int], what: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocabulary_size:
            bad = next(token for token in tokens if not 0 <= token < self._vocabulary_size)
            raise BadRow(
                "invalid_token", f"{what} has token {bad}, and the model's are 0 to {self._vocabulary_size - 1}"
            )

    def _with_calls(self, own: dict[str, Any], tool_spec: ToolSpec) -> dict[str, Any]:
        """A call that is required takes the place of any other form of answer, as it does with OpenAI."""
        if (schema := tool_spec.required_schema()) is None:
            return own
        try:
            self._check_grammar(SamplingParams(json_schema=schema))
        except BadSetting as error:
            raise BadSetting("tool_choice", f"calls for parameters whose schema {error.problem}") from None
        return overlaid(own, {"json_schema": schema})

    def _resolve_anew(self, own: tuple[tuple[str, Any], ...]) -> ResolvedParams:
        sampling = SamplingParams(**overlaid(self._settings, dict(own)))
        if self._more_eos and not sampling.ignore_eos:
            sampling = replace(sampling, stop_token_ids=sampling.stop_token_ids + self._more_eos)
        self.require_known(list(sampling.stop_token_ids), "`stop_token_ids`")
        self.require_known([token for token, _ in sampling.logit_bias], "`logit_bias`")
        if sampling.thinking_tags == "auto":
            tags = self._tags or (None if sampling.thinking_token_budget is None else USUAL_TAGS)
            sampling = replace(sampling, thinking_tags=tags or "none")
        if sampling.has_grammar:
            self._check_grammar(sampling)
        if sampling.tags and sampling.thinking_token_budget is not None:
            self.require_known(self._token_bytes.tokens_of(sampling.tags[1]), f"the tag {sampling.tags[1]}")
        labels = self._label_tokens(sampling.labels)
        return ResolvedParams(sampling, labels, len(questions_for(list(labels))) or 1)

    def _label_tokens(self, labels: tuple[str, ...]) -> tuple[Path, ...]:
        paths = tuple(tuple(self._token_bytes.tokens_of(label)) for label in labels)
        self.require_known([token for path in paths for token in path], "a label")
        uses, unknown = Counter(paths), self._tokenizer.vocabulary.unknown
        for label, path in zip(labels, paths, strict=True):
            if not path or uses[path] > 1 or unknown in path:
                raise BadSetting("labels", f"has {label!r}, which has no tokens of its own in this model. Change it")
        return paths

    def _check_grammar(self, sampling: SamplingParams) -> None:
        check_grammar(sampling)
        if not self._tokenizer_is_checked:
            check_tokenizer_for_grammars(self._tokenizer.backend, self._vocabulary_size)
            self._tokenizer_is_checked = True

    @cached_property
    def _token_bytes(self) -> TokenBytes:
        return TokenBytes(self._tokenizer.backend)
