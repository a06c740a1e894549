"""Turns rows into tasks: tokens and settings for the engine, or the reason why there are none."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from infer.engine.core.errors import BadRow, prompt_too_long
from infer.engine.core.request import Tokens, tokens_of
from infer.engine.core.sampling_params import MOST_SAMPLES, SamplingParams
from infer.engine.tokenizer.prompt_encoder import TOKENIZED_AT_ONCE, Prompt
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.core.column_names import Columns, Names
from infer.jobs.core.tool_spec import ToolSpec
from infer.jobs.formats.interface import RawRow
from infer.jobs.inputs.extents import Origin
from infer.jobs.requests.model import JobModel, JobTokenizer
from infer.jobs.requests.parsed_row import Content, Extras, ParsedRow
from infer.jobs.requests.prompts import Prompts
from infer.jobs.requests.resolve_params import ParamResolver, ResolvedParams
from infer.jobs.requests.row_parser import RowParser
from infer.jobs.requests.truncator import Truncator

_NO_EXTRAS = Extras()
_SEQUENCE_BYTES = 2**14  # so that the window holds no more of the labels' sequences than of any others
_SCORE_BYTES = 32  # a part of what one takes: the window is seldom full of rows that are scored already


@dataclass(slots=True)
class TokenizedRow:
    index: int
    retries: tuple[int, ...]  # those whose options apply, the present one last
    file: str  # such as "prompts.jsonl line"
    place: int
    size: int  # in bytes: the row, and what its labels or its prompt's scores will take
    shape: ResolvedParams
    tool_spec: ToolSpec
    truncated: int | None  # tokens cut from its prompts, or None if none may be
    reply: dict[str, Any] | None  # of an OpenAI request, what its reply needs beside the record
    prompts: list[Tokens] = field(default_factory=list)  # more than one only from /v1/completions
    key: int = 0
    id: Any = None
    input: Columns | None = None
    extras: Extras = _NO_EXTRAS
    error: BadRow | None = None
    prompt_entries: dict[int, list[dict[str, Any]]] = field(default_factory=dict)  # of prompt_logprobs, by request

    @property
    def sampling(self) -> SamplingParams:
        return self.shape.sampling

    @property
    def attempt(self) -> int:
        return self.retries[-1] if self.retries else 0

    @property
    def where(self) -> str:
        return f"{self.file} {self.place}"

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.prompts))

    @property
    def sample_count(self) -> int:
        """The samples are numbered through, prompt by prompt."""
        return len(self.prompts) * self.sampling.n


def _added_size(task: TokenizedRow) -> int:
    """Labels go on from copies of the prompt. Scores pile up if the engine makes them faster than they are written."""
    tokens, top = task.prompt_tokens, task.sampling.prompt_logprobs
    scores = 0 if top is None else tokens * (1 + top)
    return (task.shape.sequences - 1) * (_SEQUENCE_BYTES + 4 * tokens) + scores * _SCORE_BYTES


class _Draft(NamedTuple):
    """A prompt that waits for the others of its batch, since they are tokenized together."""

    task: TokenizedRow
    content: Content
    prompts: Prompts
    text: Prompt | None  # None for token ids, and for a text too huge to tokenize at once
    budgets: list[int]  # the sizes to cut it to, best first. Empty if it is not to be cut


class RowTokenizer:
    def __init__(
        self,
        manifest: Manifest,
        model: JobModel,
        language: JobTokenizer,
        look: Callable[[TokenizedRow], None] = lambda _: None,
    ) -> None:
        """`look` is shown each task that is made."""
        self._look = look
        options, record_options = manifest.prompt_options, manifest.record_options
        self._rows = RowParser(manifest)
        self.resolver = ParamResolver(manifest, model, language)
        self._system = options.system
        self._truncate = options.truncate
        self._keep = list(record_options.keep)
        self._kept_names = Names(self._keep)
        self._model_name = (*record_options.served_model_name, manifest.model)[0]
        self._cap_is_chosen = "max_tokens" in manifest.options
        self._context = model.context
        self._vocabulary_size = model.config.vocabulary
        self._language = language

    def make(self, batch: list[tuple[int, tuple[int, ...], RawRow]], origin: Origin) -> list[TokenizedRow]:
        """`batch` holds (index, retries, row)."""
        tasks, drafts = [], []
        truncated, reply = 0 if self._truncate else None, dict[str, Any]() if origin.requests else None
        shape, tool_spec = self.resolver.usual, self.resolver.tool_spec
        for index, retries, raw in batch:
            task = TokenizedRow(
                index, retries, origin.place_name, raw.place, len(raw.data), shape, tool_spec, truncated, reply
            )
            tasks.append(task)
            try:
                drafts += self._fill(task, raw)
            except BadRow as error:
                task.error = error.with_traceback(None)
        encoded = iter(self._language.encoder.encode([draft.text for draft in drafts if draft.text]))
        for draft in drafts:
            try:
                draft.task.prompts.append(self._fitted(draft, next(encoded) if draft.text else None))
            except BadRow as error:
                draft.task.error = draft.task.error or error.with_traceback(None)
        for task in tasks:
            if task.error:
                task.prompts = []
            task.size += _added_size(task)
            self._look(task)
        return tasks

    def _fill(self, task: TokenizedRow, raw: RawRow) -> list[_Draft]:
        row = self._rows.read(raw)
        task.id = self._rows.id_of(row)
        if row.is_request:
            task.reply = {}
        elif task.reply is None or self._rows.has_prompt(row):  # otherwise it is a request that went wrong
            task.reply, task.input = None, self._kept(row.columns)
        ask = self._rows.parse(row)
        if ask.reply is not None:
            task.extras, task.reply = ask.extras, ask.reply | {"model": self._model_name}
        task.tool_spec = replace(task.tool_spec, **ask.tool_spec) if ask.tool_spec else task.tool_spec
        task.shape, task.key = self.resolver.resolve(task.index, task.retries, ask.settings, task.tool_spec)
        if len(ask.prompts) * task.sampling.n > MOST_SAMPLES:
            problem = f"its prompts times `n` are over {MOST_SAMPLES:,} answers"
            raise BadRow("invalid_setting", f"{problem}. Spread them over several requests")
        budgets = self._budgets(task, ask) if self._truncate or ask.extras.most_prompt_tokens else []
        prompts = Prompts(self._language, self._system, task.tool_spec.tools if task.tool_spec.functions else None)
        drafts = [
            _Draft(task, each, prompts, self._text(each, prompts, bool(budgets)), budgets) for each in ask.prompts
        ]
        if task.reply and ask.extras.echo:
            task.reply["echo"] = list(map(prompts.echo, ask.prompts))
        return drafts

    def _kept(self, columns: Columns) -> Columns | None:
        if self._keep in ([], ["none"]):
            return None if self._keep else columns
        spellings = self._kept_names.spellings(tuple(columns))
        return {name: columns[name] for kept in self._keep for name in spellings.get(kept, [kept]) if name in columns}

    def _budgets(self, task: TokenizedRow, ask: ParsedRow) -> list[int]:
        """Room is left for the whole answer. But a cap that nobody chose must not crowd out the prompt."""
        least = task.shape.least_room
        cap = least if task.shape.labels else task.sampling.max_tokens
        chosen = [cap] if self._cap_is_chosen or "max_tokens" in ask.settings else []
        budgets = [self._context - room for room in (*chosen, max(least, min(cap, self._context // 2)), least)]
        most = ask.extras.most_prompt_tokens or -1
        return budgets if most == -1 else [min(most, budgets[-1])]

    def _text(self, content: Content, prompts: Prompts, may_be_cut: bool) -> Prompt | None:
        if isinstance(content, list):
            self.resolver.require_known(content, "the prompt")
            return None
        text = prompts.render(content)
        if len(text.text) <= TOKENIZED_AT_ONCE:
            return text
        if not may_be_cut and (count := self._language.encoder.count(text, 2 * self._context)) > 2 * self._context:
            raise self._too_long(f"about {count}")
        return None if may_be_cut else text

    def _fitted(self, draft: _Draft, tokens: "Tokens | None") -> Tokens:
        task, content, prompts, _, budgets = draft
        if isinstance(content, list):
            tokens = tokens_of(content)
        if tokens is None or (budgets and len(tokens) > budgets[0]):
            side = task.extras.cut_side or self._truncate or "left"
            shortened = Truncator(self._language, prompts).shorten(content, budgets, side)
            if shortened is None:
                problem = f"the prompt has over {budgets[-1]} tokens even with its content cut"
                raise BadRow("prompt_too_long", f"{problem}. Shorten the template, the system message or the chat")
            tokens, task.truncated = shortened.tokens, (task.truncated or 0) + shortened.dropped
        if not tokens:
            raise BadRow("empty_prompt", "the prompt has no tokens. Fill it in, or drop the row")
        if len(tokens) + task.shape.least_room > self._context:
            raise self._too_long(str(len(tokens)))
        if (highest := max(tokens)) >= self._vocabulary_size:
            raise BadRow("invalid_token", f"the tokenizer gives token {highest}, which the model lacks. Remove it")
        return tokens

    def _too_long(self, tokens: str) -> BadRow:
        error = prompt_too_long(tokens, self._context)
        return BadRow(error.code, f"{error.message}, or add --truncate")
