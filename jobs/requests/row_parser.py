"""Parses a job's rows as its options say: in infer's own form, as OpenAI requests, or as a data set."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from infer.engine.core.errors import BadRow, Refusal
from infer.jobs.checkpoint.config import JobConfig
from infer.jobs.core.column_names import Columns, Names, folded
from infer.jobs.core.json_values import IF_NOT_UTF8, infinite_columns, parse_row
from infer.jobs.core.options import PromptOptions
from infer.jobs.formats.interface import RawRow
from infer.jobs.formats.padding import unpadded
from infer.jobs.requests import ambiguous_settings, column_paths, native, openai_requests, sharegpt
from infer.jobs.requests.parsed_row import Chat, Content, Filled, ParsedRow

if TYPE_CHECKING:
    from infer.jobs.requests.template import RowTemplate

BATCH_ROWS = 256
BATCH_BYTES = 1 << 19

_JSON_KINDS = {type(None): "null", bool: "true or false", int: "a number", float: "a number", list: "a list"}


class Origin(NamedTuple):
    """What a row needs to know of its file."""

    place_name: str  # such as "prompts.jsonl line", to be followed by a number
    requests: bool = False  # whether it is an OpenAI batch file
    data_like: Sequence[str] = ()  # as InputLint.file_data_like has found


class RowBatch(NamedTuple):
    """Rows of one file, which are tokenized together."""

    origin: Origin
    rows: list[tuple[int, tuple[int, ...], RawRow]]  # (index, the retries whose options apply to it, row)
    recoded: Mapping[int, Mapping[str, RawRow]] = {}  # by index: a row that is not UTF-8, in its retries' encodings


class Row(NamedTuple):
    columns: Columns  # as typed
    fields: Columns  # the same, plus aliases for loose spellings: `max_tokens` for `Max Tokens`, and `a.b`
    raw: RawRow
    is_request: bool


class RowParser:
    def __init__(
        self, config: JobConfig, options: PromptOptions | None = None, tag: Callable[[str], str] = str
    ) -> None:
        """`options` are a retry's in place of the job's, and `tag` is as in RowTemplate."""
        options = options or config.prompt_options
        if options.template and options.prompt_field:
            raise Refusal("--template and --prompt-field both say what the prompt is. Give one of them")
        self._options = options
        self._tag = tag
        self._encoding = config.input_options.encoding
        self._is_data_set = config.prompt_options.is_data_set  # a retry does not change what kind of rows they are
        self.takes_settings = replace(config.prompt_options, row_settings=options.row_settings).takes_row_settings
        self.guesses_settings = self.takes_settings and options.row_settings is None
        self._id_fields = (options.id_field,) if options.id_field else ("id", "custom_id")
        self._paths = [name for name in (options.prompt_field, options.id_field) if name and "." in name]

    @cached_property
    def template(self) -> "RowTemplate | None":
        if not self._options.template:
            return None
        from infer.jobs.requests.template import RowTemplate

        return RowTemplate(self._options.template, self._tag)

    @cached_property
    def prompt_columns(self) -> tuple[str, ...]:
        """The columns that prompts may be made from."""
        if self.template:
            return self.template.columns
        field = self._options.prompt_field
        return (field,) if field else (*native.PROMPT_FIELDS, *sharegpt.FIELDS)

    @cached_property
    def header_columns(self) -> tuple[str, ...]:
        """Those of a file that may hold them."""
        field = self._options.prompt_field
        return column_paths.beginnings(field) if field else self.prompt_columns

    @cached_property
    def text_columns(self) -> frozenset[str]:
        return frozenset(map(folded, self.prompt_columns if self._is_data_set else ["prompt"]))

    def read(self, raw: RawRow) -> Row:
        columns = self._value_of(raw)
        if isinstance(columns, str):
            columns = {self.prompt_columns[0] if len(self.prompt_columns) == 1 else "prompt": columns}
        elif not isinstance(columns, dict):
            kind = _JSON_KINDS[type(columns)]
            raise BadRow("invalid_row", f'it is {kind}. A row is an object, such as {{"prompt": "Hi"}}')
        fields = self._fields(columns)
        return Row(columns, fields, raw, not self._is_data_set and openai_requests.is_request(fields))

    def id_of(self, row: Row) -> Any:
        if row.is_request and not self._options.id_field:
            return openai_requests.id_of(row.fields)
        first = row.fields.get(self._id_fields[0])
        return row.fields.get(self._id_fields[-1]) if first is None else first

    def has_prompt(self, row: Row) -> bool:
        return any(row.fields.get(name) is not None for name in self.prompt_columns)

    def parse(self, row: Row, data_like: Sequence[str] = ()) -> ParsedRow:
        options, row = self._options, self._unpadded(row)
        for name in infinite_columns(row.raw.data):  # null would mean that it is unset
            if (row.is_request and name in openai_requests.ENVELOPE) or folded(name) in self._settings:
                raise BadRow("invalid_setting", f"`{name}` holds Infinity, which no setting takes. Write a number")
        if row.is_request:
            return openai_requests.parse(row.fields, options)
        prompt = self._prompt_of(row)
        if problem := self.ambiguous_setting(row, data_like):
            raise BadRow("ambiguous_setting", ambiguous_settings.row_error(problem))
        settings = row.fields if self.takes_settings else {}
        if isinstance(prompt, Chat) and prompt.is_sharegpt and options.row_settings is not False:
            settings = settings | sharegpt.tools_of(row.fields)
        return native.parse(prompt, settings, row.raw.untyped, options.ignore_field)

    def ambiguous_setting(self, row: Row, data_like: Sequence[str] = ()) -> str | None:
        """Why a column of a native row may not steer the model, until the options say whether columns are settings."""
        if not (self.guesses_settings and ambiguous_settings.may_apply(row.fields)):
            return None
        spellings = {} if row.fields is row.columns else self._names.spellings(tuple(row.columns))
        problem = ambiguous_settings.find(row.fields, spellings, self._options.id_field)
        return problem or ambiguous_settings.among(row.fields, data_like)

    def prompt_of(self, row: Row) -> Content:
        return self._prompt_of(self._unpadded(row))

    def _prompt_of(self, row: Row) -> Content:
        if template := self.template:
            used = {name: row.fields[name] for name in template.columns if name in row.fields}
            return Filled(template, row.columns | used if template.uses_whole_row else used)
        return native.prompt_of(row.fields, self._options, row.raw.untyped)

    def _fields(self, columns: Columns) -> Columns:
        fields = self._names.view(columns)
        for path in self._paths:
            if path not in fields and (value := column_paths.value_at(columns, path)) is not column_paths.ABSENT:
                fields = fields | {path: value}
        return fields

    def _unpadded(self, row: Row) -> Row:
        """As the model is to see it. Its record has the row as it is."""
        if not (structs := row.raw.structs):
            return row
        columns = {name: unpadded(value, structs.get(name)) for name, value in row.columns.items()}
        return row._replace(columns=columns, fields=self._fields(columns))

    def _value_of(self, raw: RawRow) -> Any:
        try:
            if raw.problem:
                raise BadRow(raw.problem.code, raw.problem.message)
            return parse_row(raw.data)
        except BadRow as error:
            if self._encoding in (None, "utf-8") or not error.message.endswith(IF_NOT_UTF8):
                raise
            advice = "Correct it, or give a file in another encoding a job of its own"
            raise BadRow(error.code, f"it is not {self._encoding}, which --encoding names. {advice}") from None

    @cached_property
    def _settings(self) -> frozenset[str]:
        return frozenset(map(folded, native.SETTING_COLUMNS if self.takes_settings else ()))

    @cached_property
    def _names(self) -> Names:
        settings = native.SETTING_COLUMNS if self.takes_settings else ()
        return Names([*self.prompt_columns, *self._id_fields, *sorted(settings)])
