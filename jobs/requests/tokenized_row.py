"""Turns rows into what the engine takes, tokens and sampling parameters, or into the reason why they cannot run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

from infer.engine.core.errors import BadRow, prompt_too_long
from infer.engine.core.request import Tokens, tokens_of
from infer.engine.core.sampling_params import MOST_SAMPLES, SamplingParams
from infer.engine.core.settings import adding
from infer.engine.tokenizer.prompt_encoder import TOKENIZED_AT_ONCE, Prompt, PromptEncoder
from infer.jobs.core.column_names import Columns, Names
from infer.jobs.core.options import in_a_new_job
from infer.jobs.core.tool_spec import ToolSpec
from infer.jobs.formats.interface import RawRow
from infer.jobs.requests import last_turn
from infer.jobs.requests.job_model import JobModel, JobTokenizer
from infer.jobs.requests.mending_options import Numbers, helpful
from infer.jobs.requests.parsed_row import Content, ParsedRow, RequestOptions
from infer.jobs.requests.prompts import Prompts
from infer.jobs.requests.resolve_params import ResolvedParams
from infer.jobs.requests.row_parser import Origin, RowBatch
from infer.jobs.requests.row_setup import RowSetup
from infer.jobs.requests.truncator import Truncator

_NO_OPTIONS = RequestOptions()
# What a row is charged against the read-ahead window's bytes.
_SEQUENCE_BYTES = 2**14  # for each extra sequence of label scoring, so that these are bounded as other sequences are
_SCORE_BYTES = 32  # for each prompt logprob. Less than one takes, since few rows in the window have theirs yet


@dataclass(slots=True)
class TokenizedRow:
    index: int
    retries: tuple[int, ...]  # those whose options apply, the present one last
    file: str  # such as "prompts.jsonl line"
    place: int
    size: int  # in bytes: the row, and what its labels or its prompt's scores will take
    params: ResolvedParams
    tool_spec: ToolSpec
    truncated: int | None  # tokens cut from its prompts, or None if none may be
    reply: dict[str, Any] | None  # of an OpenAI request, what its reply needs beside the record
    prompts: list[Tokens] = field(default_factory=list)  # more than one only from /v1/completions
    digest: bytes = b""  # of the row as it was read
    key: int = 0  # seeds its sampling
    id: Any = None
    input: Columns | None = None
    options: RequestOptions = _NO_OPTIONS
    error: BadRow | None = None
    quotes_a_chat: bool = False  # its prompt looks rendered, and is a user's text because of --system
    may_hold_its_answer: bool = False  # its last turn is continued, and nothing has said that it is to be

    @property
    def sampling(self) -> SamplingParams:
        return self.params.sampling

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
        """Samples are numbered across the row: the first prompt's `n`, then the next one's."""
        return len(self.prompts) * self.sampling.n


def _added_size(row: TokenizedRow) -> int:
    """Each label sequence copies the prompt, and prompt logprobs pile up if they come faster than they are saved."""
    tokens, top = row.prompt_tokens, row.sampling.prompt_logprobs
    scores = 0 if top is None else tokens * (1 + top)
    return (row.params.sequences - 1) * (_SEQUENCE_BYTES + 4 * tokens) + scores * _SCORE_BYTES


class _Pending(NamedTuple):
    """A prompt that waits for the others of its batch, since they are tokenized together."""

    row: TokenizedRow
    content: Content
    prompts: Prompts
    text: Prompt | None  # None for token ids, and for a text too huge to tokenize at once
    budgets: list[int]  # the sizes to cut it to, best first. Empty if it is not to be cut
    side: str  # where to cut it
    context: int


class _Wanted(NamedTuple):
    """A row that is to be tokenized."""

    row_index: int
    raw: RawRow
    recoded: Mapping[str, RawRow]
    retries: Numbers
    mending: Numbers = ()  # as in RowSetup


class RowTokenizer:
    def __init__(
        self, model: JobModel, tokenizer: JobTokenizer, on_row: Callable[[TokenizedRow], None] = lambda _: None
    ) -> None:
        """`on_row` is called with each tokenized row."""
        config = model.job
        self._on_row = on_row
        record_options = config.record_options
        self._setup_for = cache(partial(RowSetup, model, tokenizer))
        self.resolver = self._setup_for((), ()).resolver
        self._retries = model.retries
        if present := len(model.retries):
            self._setup_for((present,), (present,))  # so that a bad option of this retry is refused before any row
        self._keep = list(record_options.keep)
        self._kept_names = Names(self._keep)
        self._model_name = (*record_options.served_model_name, config.model)[0]
        self._vocabulary_size = model.config.vocabulary
        self._encoder = tokenizer.encoder
        self._check_last_turn = partial(last_turn.checked, continues_sharegpt=config.began_in_format_3)

    def tokenize(self, batch: RowBatch) -> list[TokenizedRow]:
        origin, in_vain = batch.origin, {}
        wanted = [_Wanted(index, raw, batch.recoded.get(index, {}), retries) for index, retries, raw in batch.rows]
        for at, each in enumerate(wanted if self._retries else ()):
            mending, in_vain[each.row_index] = helpful(
                each.retries, self._retries, partial(self._error_of, origin, each)
            )
            wanted[at] = each._replace(mending=mending)
        rows = self._tokenized(origin, wanted)
        for row in rows:
            if row.error:
                row.prompts = []
                if other := in_vain.get(row.index):
                    problem = other.message.partition(". ")[0]  # without its advice, which would lead astray
                    row.error = BadRow(row.error.code, f"{row.error.message}. With this retry's options, {problem}")
            row.size += _added_size(row)
            self._on_row(row)
        return rows

    def _error_of(self, origin: Origin, row: _Wanted, retries: Numbers, mending: Numbers) -> BadRow | None:
        return self._tokenized(origin, [row._replace(retries=retries, mending=mending)])[0].error

    def _tokenized(self, origin: Origin, wanted: list[_Wanted]) -> list[TokenizedRow]:
        rows, waiting = [], []
        reply = dict[str, Any]() if origin.requests else None
        params, tool_spec = self.resolver.usual, self.resolver.tool_spec
        for index, stored, recoded, retries, mending in wanted:
            setup = self._setup_for(retries, mending)
            raw = recoded.get(setup.encoding, stored) if setup.encoding else stored
            truncated = 0 if setup.options.truncate else None
            row = TokenizedRow(
                index, retries, origin.place_name, raw.place, len(raw.data), params, tool_spec, truncated, reply
            )
            row.digest = stored.digest
            rows.append(row)
            try:
                waiting += self._fill(row, raw, setup, origin)
            except BadRow as error:
                row.error = error.with_traceback(None)
        for encoder in {pending.prompts.tokenizer.encoder for pending in waiting}:  # a retry may bring its own
            self._encode(encoder, [pending for pending in waiting if pending.prompts.tokenizer.encoder is encoder])
        return rows

    def _encode(self, encoder: PromptEncoder, waiting: list[_Pending]) -> None:
        encoded = iter(encoder.encode([pending.text for pending in waiting if pending.text]))
        for pending in waiting:
            try:
                pending.row.prompts.append(self._fitted(pending, next(encoded) if pending.text else None))
            except BadRow as error:
                pending.row.error = pending.row.error or error.with_traceback(None)

    def _fill(self, row: TokenizedRow, raw: RawRow, setup: RowSetup, origin: Origin) -> list[_Pending]:
        parser, options = setup.parser, setup.options
        decoded = parser.read(raw)
        row.id = parser.id_of(decoded)
        if decoded.is_request:
            row.reply = {}
        elif row.reply is None or parser.has_prompt(decoded):  # otherwise it is a request that went wrong
            row.reply, row.input = None, self._kept(decoded.columns)
        parsed = parser.parse(decoded, origin.data_like)
        if parsed.reply is not None:
            row.options, row.reply = parsed.options, parsed.reply | {"model": self._model_name}
        row.tool_spec = replace(row.tool_spec, **parsed.tool_spec) if parsed.tool_spec else row.tool_spec
        row.params, row.key = setup.resolver.resolve(
            row.index, row.retries, parsed.settings, row.tool_spec, parsed.variables, is_request=decoded.is_request
        )
        if len(parsed.prompts) * row.sampling.n > MOST_SAMPLES:
            problem = f"its prompts times `n` are over {MOST_SAMPLES:,} answers"
            raise BadRow("invalid_setting", f"{problem}. Spread them over several requests")
        row.may_hold_its_answer = self._check_last_turn(parsed.prompts[0], row.sampling)
        budgets = self._budgets(row, parsed, setup) if options.truncate or parsed.options.most_prompt_tokens else []
        side = row.options.truncation_side or options.truncate or "left"
        tools = row.tool_spec.tools if row.tool_spec.functions else None
        prompts = Prompts(setup.tokenizer, options.system, tools, {**row.params.variables, **(parsed.variables or {})})
        context = setup.context
        waiting = [
            _Pending(row, each, prompts, self._text(each, prompts, bool(budgets), context), budgets, side, context)
            for each in parsed.prompts
        ]
        setup.resolver.require_readable_calls(row.tool_spec)
        if options.system and isinstance(first := parsed.prompts[0], str):
            row.quotes_a_chat = setup.tokenizer.encoder.turns.is_rendered(first)
        if row.reply and parsed.options.echo:
            row.reply["echo"] = list(map(prompts.echo, parsed.prompts))
        return waiting

    def _kept(self, columns: Columns) -> Columns | None:
        if self._keep in ([], ["none"]):
            return None if self._keep else columns
        spellings = self._kept_names.spellings(tuple(columns))
        return {name: columns[name] for kept in self._keep for name in spellings.get(kept, [kept]) if name in columns}

    def _budgets(self, row: TokenizedRow, parsed: ParsedRow, setup: RowSetup) -> list[int]:
        """Room is left for the whole answer. But a cap that nobody chose must not crowd out the prompt."""
        least = row.params.least_room
        cap = least if row.params.labels else row.sampling.max_tokens
        chosen = [cap] if setup.cap_is_chosen or "max_tokens" in parsed.settings else []
        budgets = [setup.context - room for room in (*chosen, max(least, min(cap, setup.context // 2)), least)]
        most = parsed.options.most_prompt_tokens or -1
        return budgets if most == -1 else [min(most, budgets[-1])]

    def _text(self, content: Content, prompts: Prompts, may_be_cut: bool, context: int) -> Prompt | None:
        if isinstance(content, list):
            self.resolver.require_known(content, "the prompt")
            return None
        text = prompts.render(content)
        if len(text.text) <= TOKENIZED_AT_ONCE:
            return text
        if not may_be_cut and (count := self._encoder.count(text, 2 * context)) > 2 * context:
            raise _too_long(f"about {count}", context)
        return None if may_be_cut else text

    def _fitted(self, pending: _Pending, tokens: "Tokens | None") -> Tokens:
        row, content, prompts, _, budgets, side, context = pending
        if isinstance(content, list):
            tokens = tokens_of(content)
        if tokens is None or (budgets and len(tokens) > budgets[0]):
            shortened = Truncator(prompts).shorten(content, budgets, side)
            if shortened is None:
                problem = f"the prompt has over {budgets[-1]} tokens even with its content cut"
                advice = in_a_new_job("Shorten the row's own chat, or else --template or --system")
                raise BadRow("prompt_too_long", f"{problem}. {advice}")
            tokens, row.truncated = shortened.tokens, (row.truncated or 0) + shortened.dropped
        if not tokens:
            raise BadRow("empty_prompt", "the prompt has no tokens. Fill it in, or drop the row")
        if len(tokens) + row.params.least_room > context:
            raise _too_long(str(len(tokens)), context)
        if (highest := max(tokens)) >= self._vocabulary_size:
            raise BadRow("invalid_token", f"the tokenizer gives token {highest}, which the model lacks. Remove it")
        return tokens


def _too_long(tokens: str, context: int) -> BadRow:
    error = prompt_too_long(tokens, context)
    return BadRow(error.code, f"{error.message}, or {adding('--truncate left')}")
