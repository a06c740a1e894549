"""Merges a row's sampling parameters with the job's and the retries', and checks that the model can honour them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from infer.engine.api import check_grammar, questions_for
from infer.engine.core.errors import BadRow, Refusal
from infer.engine.core.randomness import row_key
from infer.engine.core.request import Path
from infer.engine.core.sampling_params import SamplingParams, overlaid
from infer.engine.core.settings import BadSetting, checked
from infer.engine.core.turn_format import TurnFormat
from infer.engine.parsers.response_parser import ResponseParser
from infer.engine.parsers.turn_probe import USUAL_TAGS
from infer.engine.tokenizer.token_bytes import TokenBytes
from infer.jobs.core.options import refusing_bad_settings
from infer.jobs.core.tool_spec import ToolSpec
from infer.jobs.requests.job_model import JobModel, JobTokenizer

_CACHE_SIZE = 1024
_MOST_LABEL_SQUARES = 2**25  # tokens. A label has a scorer for each of its prefixes, so its memory is quadratic
_OPENAI_TEMPERATURE = 1.0

IDLE_IF_GREEDY = {"n": (1,), "top_p": (1,), "top_k": (-1, 0, 1), "min_p": (0,)}
"""The parameters that mean something only when sampling, each with the values that ask for nothing."""


class _Calls(Enum):
    NONE = auto()
    ALLOWED = auto()
    REQUIRED = auto()


class ResolvedParams(NamedTuple):
    sampling: SamplingParams
    parser: ResponseParser
    turn: TurnFormat | None = None  # if the model may write something before its answer
    labels: tuple[Path, ...] = ()  # their tokens, as typed
    sequences: int = 1  # that the engine runs for one sample
    least_room: int = 1  # the tokens that must fit after the prompt
    variables: Mapping[str, Any] = {}  # for the chat template

    @property
    def has_reasoning(self) -> bool:
        return bool(self.turn and self.turn.opener)

    def with_labels(self, paths: tuple[Path, ...]) -> "ResolvedParams":
        if sum(len(path) ** 2 for path in paths) > _MOST_LABEL_SQUARES:
            problem = f"the labels are too long to weigh, at up to {max(map(len, paths)):,} tokens each"
            raise BadRow("invalid_setting", f"{problem}. Shorten them, or give fewer")
        return self._replace(labels=paths, sequences=len(questions_for(paths)), least_room=max(map(len, paths)))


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
        self._has_own_stop = "stop" in model.job.options
        self._vocabulary_size = model.config.vocabulary
        self._seed = model.job.seed
        self._settings = model.job.sampling
        self._retry_settings = [checked(SamplingParams, retry.options) for retry in model.retries]
        self._parser = tokenizer.parser
        self._variables = model.job.prompt_options.chat_template_kwargs or {}
        self._resolved = lru_cache(_CACHE_SIZE)(self._resolve_anew)
        self._require_grammars = model.tokenizer.require_grammars
        self.tool_spec = model.job.tool_spec
        try:
            with refusing_bad_settings():
                if self.tool_spec.functions and tokenizer.applies_template:  # the template may refuse tools
                    system = [{"role": "system", "content": text}] if (text := model.job.prompt_options.system) else []
                    tokenizer.encoder.chat([*system, {"role": "user", "content": "Hi"}], tools=self.tool_spec.tools)
                self.require_readable_calls(self.tool_spec)
                own, calls = self._with_calls({}, self.tool_spec)
                self.usual = self._resolved(tuple(own.items()), calls, None)  # of a row with no parameters of its own
                if model.retries:
                    self._resolved(tuple(overlaid(own, self._retry_settings[-1]).items()), calls, None)
        except BadRow as error:
            raise Refusal(error.message) from None

    def resolve(
        self,
        index: int,
        retries: tuple[int, ...],
        own: Mapping[str, Any],
        tool_spec: ToolSpec,
        variables: Mapping[str, Any] | None,
        *,
        is_request: bool,
    ) -> tuple[ResolvedParams, int]:
        """Also returns the key that seeds the row's sampling. `variables` are for its chat template. Raises BadRow.

        An OpenAI request that asks for sampling, and gets a temperature from nowhere, has OpenAI's.
        """
        if not (own or retries or variables) and tool_spec is self.tool_spec:
            return self.usual, row_key(self._seed, index, None)
        own = dict(own)
        job_seed, own_seed = self._seed, own.pop("seed", -1)
        try:
            own, calls = self._with_calls(own, tool_spec)
            for number in retries:
                own = overlaid(own, self._retry_settings[number - 1])
                if "seed" in own:
                    job_seed, own_seed = own.pop("seed"), -1
            if is_request and not self._has_temperature and _asks_for_sampling(own):
                own = {"temperature": _OPENAI_TEMPERATURE} | own
            params = self._resolved(tuple(own.items()), calls, self._switch_in(variables) if variables else None)
            return params, row_key(job_seed, index, None if own_seed == -1 else own_seed)
        except BadSetting as error:
            raise BadRow("invalid_setting", str(error)) from None

    def require_known(self, tokens: list[int], what: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocabulary_size:
            bad = next(token for token in tokens if not 0 <= token < self._vocabulary_size)
            raise BadRow(
                "invalid_token", f"{what} has token {bad}, and the model's are 0 to {self._vocabulary_size - 1}"
            )

    def _with_calls(self, own: dict[str, Any], tool_spec: ToolSpec) -> tuple[dict[str, Any], _Calls]:
        """A call that is required takes the place of any other form of answer, as it does with OpenAI."""
        if functions := tool_spec.required():
            try:
                constraint = self._parser.constraint_for(functions, tool_spec.allows_several)
                self._check_grammar(SamplingParams(**constraint))
            except BadSetting as error:
                raise BadSetting("tool_choice", f"calls for parameters whose schema {error.problem}") from None
            return overlaid(own, constraint), _Calls.REQUIRED
        return own, _Calls.ALLOWED if tool_spec.functions else _Calls.NONE

    def require_readable_calls(self, tool_spec: ToolSpec) -> None:
        """Raises BadRow if a call that the model is free to make could come back as an ordinary answer."""
        if tool_spec.functions and tool_spec.tool_choice == "auto" and (problem := self._parser.call_problem):
            advice = "Make `tool_choice` required or a function's name, which has the call written as JSON"
            raise BadRow("unreadable_calls", f"this model's tool calls cannot be read: {problem}. {advice}")

    def _switch_in(self, variables: Mapping[str, Any]) -> bool | None:
        """Whether they turn the template's thinking on or off. None if they do neither."""
        given = [bool(variables[name]) for name in self._parser.switches if name in variables]
        return any(given) if given else None

    def _resolve_anew(self, own: tuple[tuple[str, Any], ...], calls: _Calls, switch: bool | None) -> ResolvedParams:
        sampling = SamplingParams(**overlaid(self._settings, dict(own)))
        if sampling.has_grammar and not self._has_own_stop and "stop" not in dict(own):
            sampling = replace(sampling, stop=())  # the model's `stop_strings` would cut the answer short
        call_end = self._parser.call_end if calls is not _Calls.NONE else None
        more_eos = (*self._more_eos, *([call_end] if call_end is not None and call_end < self._vocabulary_size else []))
        if more_eos and not sampling.ignore_eos:
            sampling = replace(sampling, stop_token_ids=sampling.stop_token_ids + more_eos)
        self.require_known(list(sampling.stop_token_ids), "`stop_token_ids`")
        self.require_known([token for token, _ in sampling.logit_bias], "`logit_bias`")
        if sampling.has_grammar:
            self._check_grammar(sampling)
        if sampling.scores_likelihoods:  # right at the prompt's end, on which their tokens depend
            return ResolvedParams(sampling, self._parser)
        if "" in sampling.labels:  # every answer begins with an empty choice, so that is no label
            sampling = replace(sampling, labels=tuple(filter(None, sampling.labels)))
        turn = self._turn_for(sampling, calls)
        if turn and turn.opener and (sampling.thinking_token_budget is not None or sampling.labels):
            self.require_known(self._token_bytes.tokens_of(turn.closer), f"the tag {turn.closer}")
        params = ResolvedParams(sampling, self._parser, turn, least_room=min(1, sampling.max_tokens))
        return self._with_labels(params, switch) if sampling.labels else params

    def _turn_for(self, sampling: SamplingParams, calls: _Calls) -> TurnFormat | None:
        if sampling.thinking_tags == "none":
            return None
        turn = self._parser.turn_between(*sampling.tags) if sampling.tags else self._parser.turn
        if not turn.opener and sampling.thinking_token_budget is not None:
            turn = self._parser.turn_between(*USUAL_TAGS)
        turn = turn.for_calls() if calls is _Calls.REQUIRED else turn._replace(may_call=calls is _Calls.ALLOWED)
        return None if turn.is_plain else turn

    def _with_labels(self, params: ResolvedParams, switch: bool | None) -> ResolvedParams:
        """The template's thinking is turned off, unless the user has asked for it. Then the model thinks first."""
        sampling, turn = params.sampling, params.turn
        params = params.with_labels(self._label_tokens(sampling.labels))
        if turn is None:
            return params
        markers = f"{turn.opener}\n\n{turn.closer}\n\n{turn.answer_opener}"
        params = params._replace(least_room=params.least_room + len(self._token_bytes.tokens_of(markers)))
        switch = self._switch_in(self._variables) if switch is None else switch
        if switch and sampling.thinking_token_budget is None:
            return params._replace(sampling=replace(sampling, thinking_token_budget=sampling.max_tokens))
        if switch is None and not sampling.thinking_token_budget:
            return params._replace(variables=dict.fromkeys(self._parser.switches, False))
        return params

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
        self._require_grammars()

    @cached_property
    def _token_bytes(self) -> TokenBytes:
        return TokenBytes(self._tokenizer.backend)
