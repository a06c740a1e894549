"""Lints the input as a whole before any of it runs: a wrong column, a misspelt setting, repeated ids and the like."""

import difflib
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice

from infer.engine.core.errors import BadRow, Refusal
from infer.engine.core.sampling_params import overlaid
from infer.engine.core.wording import plural
from infer.jobs.checkpoint.config import JobConfig
from infer.jobs.core.column_names import folded
from infer.jobs.core.options import in_a_new_job
from infer.jobs.core.status import Observer
from infer.jobs.formats.interface import RawRow, where
from infer.jobs.requests import (
    ambiguous_settings,
    choices,
    last_turn,
    placeholders,
    sharegpt,
)
from infer.jobs.requests.parsed_row import Chat, Filled
from infer.jobs.requests.repeated_ids import RepeatedIds
from infer.jobs.requests.request_lint import RequestLint
from infer.jobs.requests.row_parser import Row, RowParser
from infer.jobs.requests.row_sizes import RowSizes

_MOST_COLUMNS = 1000
_MOST_NOTES = 10
_PROMPTS_TRIED = 1000  # the first rows, whose prompts are built as well
_OTHER_NAMES = {"stop_sequences": ["stop"], "max_output_tokens": ["max_tokens"], "max_length": ["max_tokens"]}
_OTHER_NAMES |= {"json_schema": ["response_format"], "regex": ["guided_regex"]}
_TABLES = ("csv", "tsv", "parquet", "xlsx", "ods")
_SHAREGPT_FIELDS = frozenset(sharegpt.FIELDS)
_PLAINLY_DATA = ("label", "tool")


class InputLint:
    def __init__(self, config: JobConfig) -> None:
        self.rows = 0
        self.file_has_requests: bool | None = None  # as the present file's first readable row tells
        self.sizes = RowSizes(config.record_options.keep)
        self._config = config
        self._options = options = config.prompt_options
        self._parser = RowParser(config)
        self._templates = self._parser.template.parts if self._parser.template else []
        self._members: dict[str, dict[str, None]] = {}  # of the objects that they use, until a row gives a prompt
        self._requests = RequestLint([config.model, *config.record_options.served_model_name], options.ignore_field)
        self._columns: dict[str, None] = {}  # of the rows that are no requests
        self._request_columns: dict[str, None] = {}
        self._unreadable: str | None = None  # the first such row, and why
        self._unreadable_rows = 0
        self._ambiguous: str | None = None  # the first row with a column that may be data or a setting, and why
        self._odd_values = ambiguous_settings.OddValues(is_table=False)  # in the present file
        self._left_out = 0  # rows beyond --limit
        self._unseen = set(map(folded, self._named_columns))  # in those
        self._looks_like_rows = self._has_prompts = self._wraps_rows = False
        self._continued: str | None = None  # the first chat whose last turn is continued, and may be a whole answer
        self._answered: str | None = None  # the first such chat of ShareGPT's
        self._has_sharegpt = False
        self._needs_last_turn = not (options.last_turn or last_turn.is_scoring(config.sampling))
        self._paths = set(self._parser.paths)
        self._lacks_choices = bool(options.labels_field)  # until a row lists some
        self._no_list: str | None = None  # the first row that does not, and why
        self._found_paths: set[str] = set()
        self._notes: list[str] = []
        self._ids = RepeatedIds()
        self._file = ""  # how the present file's places are named

    def begin_file(self, place_name: str, format: str = "") -> None:
        self._file = place_name
        self._ids.begin_file(place_name)
        self.file_has_requests = None
        self._odd_values = ambiguous_settings.OddValues(is_table=format in _TABLES)

    @property
    def file_data_like(self) -> list[str]:
        """The settings whose columns look like data in the present file's rows, for their Origin."""
        return sorted(self._odd_values.data_like)

    def note(self, message: str) -> None:
        """What a file's reader has guessed or left out."""
        if len(self._notes) <= _MOST_NOTES:
            self._notes.append(message if len(self._notes) < _MOST_NOTES else "and so on, in more of the files")

    def add(self, raws: Iterable[RawRow]) -> None:
        file = self._file
        for raw in raws:
            self.rows += 1
            try:
                row = self._parser.read(raw)
            except BadRow as error:
                self._unreadable = self._unreadable or f"{where(file, raw.place)}: {error.message}"
                self._unreadable_rows += 1
                self._looks_like_rows |= raw.data.startswith((b"{", b'"'))
                continue
            if self.file_has_requests is None:
                self.file_has_requests = row.is_request
            if self._paths:
                self._found_paths |= self._paths & row.fields.keys()
            self.sizes.add({} if row.is_request else row.columns, len(raw.data), file, raw.place)
            if self._lacks_choices:
                self._try_choices(row, where(file, raw.place))
            if row.is_request:
                self._has_prompts = True
                self._requests.add(row.fields, file, raw.place)
                if len(self._request_columns) < _MOST_COLUMNS:
                    self._request_columns |= dict.fromkeys(row.columns)
            else:
                if self._parser.may_be_ambiguous(row):
                    self._weigh_settings(row, file, raw.place)
                if not row.columns.keys() <= self._columns.keys() and len(self._columns) < _MOST_COLUMNS:
                    self._columns |= dict.fromkeys(row.columns)
                    self._wraps_rows = any(isinstance(value, list | dict) for value in row.columns.values())
                if self.rows <= _PROMPTS_TRIED or not self._has_prompts or self._may_end_in_an_answer(row):
                    self._try_prompt(row, where(file, raw.place))
            self._note_id(row, raw.place, is_new=True)

    def add_known(self, raws: Iterable[RawRow]) -> None:
        """Rows that an earlier run has linted. A new row may still repeat their ids, or share a column of data."""
        for raw in raws:
            with suppress(BadRow):
                self._note_id(row := self._parser.read(raw), raw.place, is_new=False)
                if not row.is_request and self._parser.may_be_ambiguous(row):
                    self._odd_values.add(self._parser.settings_of(row))

    def add_left_out(self, raw: RawRow) -> None:
        """A row beyond --limit may be the first with a column that an option names."""
        self._left_out += 1
        if self._unseen and self.rows:
            with suppress(BadRow):
                self._unseen -= set(map(folded, self._parser.read(raw).fields))

    def conclude(self, observer: Observer, *, first_look: bool, names: Iterable[str] = ()) -> None:
        """Reports the findings. A new job's `first_look` at its input may refuse it, naming the files in `names`."""
        for note in self._notes:
            observer.warning(note)
        if first_look and self.rows:
            self._refuse_if_wrong(", ".join(islice(names, 3)) or "the input")
        if self._unreadable and self._config.reads_documents:
            count = plural(self._unreadable_rows, "file gets an error record", "files get error records")
            observer.warning(f"{count}. {self._unreadable}")
        # What may well be meant is a warning only until the job has begun, so that a healthy cron run is silent.
        remark = observer.warning if first_look or self._config.is_draft else observer.notice
        self._tell_of_columns(observer, remark)
        sources = {part.name: part.source for part in self._templates}
        for mistake in placeholders.likely_mistakes(self._config, sources, self._columns):
            remark(in_a_new_job(mistake))
        self._requests.tell(observer)
        if self._answered:
            observer.warning(
                f"{self._answered}: {last_turn.as_in_sharegpt().message}. Until then, such rows are errors"
            )
        if self._continued:
            advice = in_a_new_job("If that turn is the reference answer, add --last-turn answer")
            remark(f"a chat that ends with the assistant's turn is continued from there: {self._continued}. {advice}")
        if repeated := self._ids.warning():
            observer.warning(repeated)

    def _note_id(self, row: Row, place: int, *, is_new: bool) -> None:
        if (row_id := self._parser.id_of(row)) is not None:
            sample = row.columns.get("sample") if "finish_reason" in row.columns else None  # of another job's results
            self._ids.add(row_id if sample is None else (row_id, sample), place, is_new=is_new)

    def _weigh_settings(self, row: Row, file: str, place: int) -> None:
        odd = self._odd_values.add(settings := self._parser.settings_of(row))
        if not self._ambiguous:
            problem = odd or self._parser.ambiguous_setting(row, settings, self.file_data_like)
            self._ambiguous = problem and f"{file} {place}: {problem}"

    def _try_prompt(self, row: Row, where: str) -> None:
        with suppress(BadRow):
            prompt = self._parser.prompt_of(row)
            if isinstance(prompt, Filled):
                for column, value in () if self._has_prompts else prompt.values.items():
                    if isinstance(value, dict) and len(known := self._members.setdefault(column, {})) < _MOST_COLUMNS:
                        known |= dict.fromkeys(value)
                prompt.template.render(prompt.values)
            self._has_prompts = True
            if isinstance(prompt, Chat):
                self._has_sharegpt |= prompt.is_sharegpt
                self._weigh_last_turn(row, prompt, where)

    def _try_choices(self, row: Row, place: str) -> None:
        try:
            choices.listed(row.fields, self._options.labels_field)
            self._lacks_choices = False
        except BadRow as error:
            self._no_list = self._no_list or f"{place}: {error.message}"

    def _may_end_in_an_answer(self, row: Row) -> bool:
        is_open = self._needs_last_turn and not self._answered
        return is_open and (self._has_sharegpt or not _SHAREGPT_FIELDS.isdisjoint(row.fields))

    def _weigh_last_turn(self, row: Row, chat: Chat, where: str) -> None:
        if not last_turn.is_in_doubt(chat):
            return
        if last_turn.is_scoring(overlaid(self._config.sampling, self._parser.parse(row).settings)):
            return
        if chat.is_sharegpt and not self._config.began_in_format_3:
            self._answered = self._answered or where
        else:
            self._continued = self._continued or where

    def _absent(self, names: Iterable[str]) -> list[str]:
        present = set(map(folded, [*self._columns, *self._request_columns, *self._found_paths]))
        return [name for name in names if folded(name) not in present] if 0 < len(present) < _MOST_COLUMNS else []

    @property
    def _named_columns(self) -> dict[str, str]:
        """Those that options name for the records, each with its option."""
        named = dict.fromkeys(self._config.record_options.keep, "--keep") | {self._options.id_field: "--id-field"}
        named |= dict.fromkeys(self._options.labels_field, "--labels-field")
        return {name: option for name, option in named.items() if name and name != "none"}

    def _absent_named_columns(self) -> dict[str, str]:
        named = self._named_columns
        return {name: named[name] for name in self._absent(named) if folded(name) in self._unseen}

    def _no_row_of(self, name: str, rows: int) -> str:
        return f"no row among the first {rows:,} of {name}" if self._left_out else f"no row of {name}"

    def _listed_columns(self) -> str:
        columns = islice(self._columns | self._request_columns, 30)
        return f"Its columns are: {', '.join(column[:40] for column in columns)}"

    def _refuse_if_wrong(self, name: str) -> None:
        """A wrong file or column should not cost the time that a model takes to load, nor be pinned in a job."""
        if not self._has_prompts:
            self._refuse_if_unusable(name)
        for column, option in self._absent_named_columns().items():
            is_list = option != "--id-field" and not self._absent(re.split("[, ]+", column))
            advice = f"Give a {option} for each" if is_list else "Name one of them, or leave the option out"
            problem = f"{self._no_row_of(name, self.rows + self._left_out)} has `{column}`, which {option} names"
            raise Refusal(f"{problem}. {self._listed_columns()}. {advice}")
        if self._lacks_choices and self._no_list and not self._left_out:
            raise Refusal(f"no row has a list of choices. {self._no_list}")
        if self._ambiguous:
            raise Refusal(ambiguous_settings.refusal(self._ambiguous))
        if self._answered:
            raise Refusal(last_turn.refusal(self._answered))

    def _refuse_if_unusable(self, name: str) -> None:
        if self._unreadable and not self._columns and not self._looks_like_rows:
            advice = "" if self._config.reads_documents else ". If the file has another format, give --input-format"
            raise Refusal(f"no row can be read. {self._unreadable}{advice}")
        columns = self._listed_columns()
        if self._wraps_rows and self.rows == 1:
            columns += ". If its rows are inside one of them, save those alone, as an array or as JSON Lines"
        absent, no_row = self._absent(self._parser.prompt_columns), self._no_row_of(name, self.rows)
        for part in self._templates:
            for column in (column for column in part.columns if column in absent):
                hint = f". {placeholders.AS_TYPED}" if placeholders.may_be_latex(column, part.source) else ""
                raise Refusal(f"{no_row} has `{column}`, which {part.name} uses. {columns}{hint}")
            for column, member in part.members:
                if (known := self._members.get(column)) and member not in known and len(known) < _MOST_COLUMNS:
                    listed = f"The members of `{column}` are: {', '.join(each[:40] for each in islice(known, 30))}"
                    raise Refusal(f"{no_row} has `{column}.{member}`, which {part.name} uses. {listed}")
        if absent and len(absent) == len(self._parser.prompt_columns):
            raise Refusal(
                f"{no_row} has {' or '.join(f'`{field}`' for field in absent)}. {columns}. "
                "Name the one that holds the prompt with --prompt-field, or use them in a --template"
            )

    def _tell_of_columns(self, observer: Observer, remark: Callable[[str], None]) -> None:
        if self._parser.takes_settings:
            taken = [name for name in self._columns if folded(name) in self._parser.folded_settings]
            if self._ambiguous:
                observer.warning(f"{ambiguous_settings.row_error(self._ambiguous)}. Until then, such rows are errors")
            elif taken:
                observer.notice(f"columns taken as settings: {', '.join(taken)}")
            for name in self._columns:
                close = difflib.get_close_matches(name.strip().lower(), sorted(self._parser.settings), 1, cutoff=0.82)
                close = close or _OTHER_NAMES.get(name.lower(), [])
                if close and name not in taken and folded(name) not in _PLAINLY_DATA:
                    advice = in_a_new_job(f"Did you mean the setting `{close[0]}`? If so, rename it")
                    observer.warning(f"the column `{name}` is kept as data. {advice}")
        used = self._parser.prompt_columns if self._templates else ()
        for name in () if self._has_sharegpt and self._parser.reads_beside_sharegpt else self._columns:
            if folded(name) in map(folded, sharegpt.SYSTEM_FIELDS) and folded(name) not in map(folded, used):
                advice = in_a_new_job("For a system turn, use `messages` or --system")
                remark(f"the column `{name}` is kept as data. {advice}")
        for wanted in self._absent(used):
            remark(f"no row has the column `{wanted}`")
        for wanted, option in self._absent_named_columns().items():
            observer.warning(f"no new row has the column `{wanted}`, which {option} names")
