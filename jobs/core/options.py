"""What a command asks for: the options of a job and of one run, each declared once, with its check and its help."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from infer.engine.core.errors import Refusal
from infer.engine.core.options import EngineOptions
from infer.engine.core.settings import FLAG, BadSetting, Kind, checked, one_of, option_name, setting, text, texts, whole
from infer.jobs.core.precision import CHECKPOINT_FORMATS

_NUMBER = r"(\d+(?:\.\d+)?)"
_WITH_UNITS = re.compile(rf"(?:{_NUMBER}d)?(?:{_NUMBER}h)?(?:{_NUMBER}m(?:in)?)?(?:{_NUMBER}s)?")
_AS_SLURM_WRITES = re.compile(r"(?:(\d+)-)?(\d+):([0-5]?\d):([0-5]?\d)")
_LIKE_A_PATH = re.compile(r"^[^\s/]*/|\.\w+\s*$")
_MODES = one_of("int8", "int4", "fp8")
_SECONDS = (86400, 3600, 60, 1)
MOST_SHARDS = 10_000


def duration(*, bare_seconds: bool) -> Kind:
    """SLURM reads a bare number as minutes and most tools as seconds, so a time limit must not be one."""

    def convert(value: Any) -> float:
        typed = str(value).lower().replace(" ", "")
        if bare_seconds and re.fullmatch(_NUMBER, typed):
            typed += "s"
        match = _WITH_UNITS.fullmatch(typed) or _AS_SLURM_WRITES.fullmatch(typed)
        parts = zip(match.groups(), _SECONDS, strict=True) if match else ()
        seconds = sum(float(part or 0) * unit for part, unit in parts)
        if not seconds:
            raise ValueError("a length of time, such as 90s, 3h50m or 3:50:00")
        return seconds

    return Kind(convert, str, "TIME")


def spoken(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


class Shard(NamedTuple):
    number: int  # from 0
    of: int

    def __str__(self) -> str:
        return f"{self.number}/{self.of}"


def _file_text(value: Any) -> str:
    with suppress(OSError, ValueError, TypeError):
        if (content := Path(value).expanduser().read_text(encoding="utf-8-sig")).strip():
            return content
    raise ValueError("a readable UTF-8 file with something in it")


def _text_or_file(value: Any) -> str:
    """@FILE is the file's text, and @@ a plain @. So is the @ of a sentence, which cannot be a mistyped name."""
    typed: str = text("").convert(value)
    if not typed.startswith("@") or typed.startswith("@@"):
        return typed.removeprefix("@")
    name = typed[1:]
    if len(name.split()) > 1 and not _LIKE_A_PATH.search(name) and not os.path.lexists(name):
        return typed
    try:
        return _file_text(name).removesuffix("\n")  # an editor's last newline, which nobody meant for the prompt
    except ValueError as wanted:
        raise ValueError(f"@ and {wanted} (for text that begins with @, write @@)") from None


def _name_or_path(value: Any) -> str:
    typed: str = text("").convert(os.fspath(value) if isinstance(value, os.PathLike) else value)
    return typed


def _json_object(value: Any) -> dict[str, Any]:
    with suppress(ValueError, TypeError):
        if isinstance(parsed := json.loads(value if isinstance(value, str) else json.dumps(value)), dict):
            return parsed
    raise ValueError("""a JSON object, such as '{"enable_thinking": false}'""")


def _json_in_file(name: str, value: Any) -> Any:
    """`value` is the name of a JSON file, or the JSON itself."""
    if not isinstance(value, str | os.PathLike):
        return value
    is_json = isinstance(value, str) and value.lstrip().startswith(("{", "["))
    try:
        return json.loads(str(value) if is_json else Path(str(value).removeprefix("@")).expanduser().read_bytes())
    except OSError as error:
        raise BadSetting(name, f"names {str(value)[:200]}, which cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BadSetting(name, f"{'' if is_json else f'{value} '}is not valid JSON: {error}") from None


def _messages(value: Any) -> list[dict[str, Any]]:
    """A chat may also come as a row has it, under `messages`."""
    items = value.get("messages") if isinstance(value, dict) else value
    wanted = 'a JSON list of messages, such as [{"role": "user", "content": "{{ question }}"}]'
    if not isinstance(items, list | tuple) or not items:
        raise ValueError(wanted)
    for number, item in enumerate(items, 1):
        if not isinstance(item, dict):
            raise BadSetting("messages", f"must be {wanted}. Message {number} is {repr(item)[:60]}")
        if isinstance(content := item.get("content"), dict) and "type" not in content:
            advice = f"For an answer in JSON, write it as a string: {json.dumps(json.dumps(content, default=str))[:80]}"
            raise BadSetting("messages", f"has an object for the content of message {number}. {advice}")
    try:
        return list(json.loads(json.dumps(items, ensure_ascii=False, allow_nan=False).encode()))
    except (TypeError, ValueError):
        raise ValueError(wanted) from None


def _vote(value: Any) -> str:
    typed: str = text("").convert(value)
    if not re.fullmatch(r"text|number|(field|regex):.+", typed, re.DOTALL):
        raise ValueError("text, number, field:NAME or regex:PATTERN")
    try:
        re.compile(typed.removeprefix("regex:") if typed.startswith("regex:") else "")
    except (re.error, OverflowError) as error:
        raise BadSetting("vote", f"has no valid regular expression: {error}") from None
    return typed


def _quantization(value: Any) -> Any:
    if str(value).lower() in CHECKPOINT_FORMATS:
        raise BadSetting(
            "quantization",
            f"{value} names a checkpoint's format, which is read from its files and needs no option. Leave it out. "
            "To quantize a 16-bit model as it loads, give int8, int4 or fp8",
        )
    return _MODES.convert(value)


def _count_or_share(value: Any) -> str:
    if not re.fullmatch(r"\d+|(100|\d?\d(\.\d+)?)%", str(value)):
        raise ValueError("a number of rows, or a percentage such as 0.5%")
    return str(value)


def _ray_address(value: Any) -> str:
    address = re.fullmatch(r"auto|[\w.:\[\]-]+:(\d{1,5})", str(value))
    if not address or int(address[1] or 0) >= 2**16:
        raise ValueError("auto, or the HOST:PORT of the cluster's head (not a ray:// address)")
    return str(value)


def _shard(value: Any) -> Shard:
    found = re.fullmatch(r"\s*([0-9]{1,9})/([0-9]{1,9})\s*", str(value))
    if not found or not 0 < (count := int(found[2])) <= MOST_SHARDS:
        raise ValueError(f"I/N, such as 0/8, with N from 1 to {MOST_SHARDS:,}")
    if int(found[1]) >= count:
        raise ValueError(f"from 0/{count} to {count - 1}/{count}, since shards count from 0")
    return Shard(int(found[1]), count)


@dataclass(frozen=True)
class ModelOptions:
    revision: str | None = setting(None, text("REV"), "A branch, tag or commit on the Hub.", unset="main")
    lora: str | None = setting(None, Kind(_name_or_path, str, "ADAPTER"), "A PEFT adapter: a Hub id or a folder.")
    lora_revision: str | None = setting(
        None, text("REV"), "The adapter's branch, tag or commit on the Hub.", unset="main"
    )
    dtype: str = setting(
        "auto",
        one_of("auto", "float32", "bfloat16", "float16"),
        "The number type to compute in. auto is float32 on a CPU.",
    )
    quantization: str | None = setting(
        None,
        replace(_MODES, convert=_quantization),
        "Quantize the model as it loads, at a cost in precision. A quantized checkpoint needs no option.",
    )
    kv_cache_dtype: str = setting(
        "auto", one_of("auto", "float16", "bfloat16", "fp8"), "A narrower cache holds more tokens, less exactly."
    )
    max_model_len: int | None = setting(None, whole(2), "The context length, in tokens.", unset="the model's")
    generation_config: str = setting(
        "auto", one_of("auto", "none"), "Whether sampling defaults come from the model's generation_config.json."
    )
    model_impl: str = setting(
        "auto",
        one_of("auto", "fused", "transformers"),
        "The code that runs the model. auto takes the fused decoder if it can, and else transformers' modules.",
    )
    trust_remote_code: bool = setting(False, FLAG, "Run the Python files that come with the model. Read them first.")


@dataclass(frozen=True)
class PromptOptions:
    prompt_field: str | None = setting(
        None, text("COLUMN"), "The column that holds the prompt. a.b is b inside a.", unset="prompt, or a chat's column"
    )
    id_field: str | None = setting(None, text("COLUMN"), "The column that holds the id.", unset="id or custom_id")
    labels_field: tuple[str, ...] = setting(
        (), texts("COLUMN", 1024, 4096), "The column that lists each row's choices. Repeat it for a column to a choice."
    )
    template: str | None = setting(
        None, Kind(_text_or_file, str, "TEXT"), "Makes the prompt from the row's columns, in Jinja. Or @FILE."
    )
    messages: list[dict[str, Any]] | None = setting(
        None,
        Kind(_messages, str, "FILE", may_be_a_file=True),
        "Makes a few-shot chat of each row: a JSON list of messages whose contents are templates.",
    )
    system: str | None = setting(
        None, Kind(_text_or_file, str, "TEXT"), "A system message, for rows that have none. Or @FILE."
    )
    last_turn: str | None = setting(
        None,
        one_of("continue", "answer"),
        "What a chat's last assistant turn is for. answer leaves it out of the prompt.",
        unset="continue with a warning, where that is safe",
    )
    raw: bool = setting(False, FLAG, "Leave prompts as typed, without the chat template.")
    chat_template: str | None = setting(
        None, Kind(_file_text, str, "FILE"), "A Jinja template for chats.", unset="the model's"
    )
    chat_template_kwargs: dict[str, Any] | None = setting(
        None, Kind(_json_object, str, "JSON"), "Variables for the chat template."
    )
    truncate: str | None = setting(
        None,
        one_of("left", "right", "middle"),
        "Where to cut the content of a prompt that is too long.",
        unset="such a row is an error",
    )
    row_settings: bool | None = setting(
        None,
        FLAG,
        "Take columns such as max_tokens as settings.",
        unset="where plainly meant, unless an option makes the prompt",
    )
    ignore_field: tuple[str, ...] = setting(
        (), texts("NAME", 256, 256), "Leave this field out of a request's body or sampling_params. Repeatable."
    )

    @property
    def is_data_set(self) -> bool:
        """Whether the options say what the prompt is, so that the columns' names mean nothing."""
        return bool(self.prompt_field or self.template or self.messages)

    @property
    def takes_row_settings(self) -> bool:
        return not self.is_data_set if self.row_settings is None else self.row_settings


_NO_PROMPT = ("missing_prompt", "ambiguous_prompt", "empty_prompt", "invalid_prompt")

MENDING_OPTIONS = {
    "truncate": ("prompt_too_long",),
    "ignore_field": ("unsupported_field",),
    "row_settings": ("ambiguous_setting", "invalid_setting", "ambiguous_column"),
    "prompt_field": _NO_PROMPT,
    "template": (*_NO_PROMPT, "template_error"),
    "messages": (*_NO_PROMPT, "template_error"),
    "last_turn": ("ambiguous_last_turn",),
    "chat_template": ("no_chat_template", "template_error"),
    "encoding": ("invalid_utf8", "invalid_json"),
}
"""The options that row errors advise, each with the codes of the errors that it is for. A retry may hold them."""


def in_a_new_job(advice: str) -> str:
    """For advice to change a pinned option, or rows that get answers. It holds where there is no job, too."""
    return f"{advice} (once a job has begun: with another -o, or --overwrite)"


@dataclass(frozen=True)
class RecordOptions:
    keep: tuple[str, ...] = setting(
        (), texts("COLUMN", 4096, 4096), "Give back only these columns (or a.b), or `none`. Repeatable.", unset="all"
    )
    token_ids: bool = setting(False, FLAG, "Add each answer's token ids.")
    vote: str | None = setting(
        None,
        Kind(_vote, str, "HOW"),
        "Add the answer that most of the --n samples give: their text, last number, field:NAME or regex:PATTERN.",
    )
    served_model_name: tuple[str, ...] = setting(
        (), texts("NAME", 64, 256), "The model's name in OpenAI requests and replies.", unset="--model"
    )


@dataclass(frozen=True)
class RunOptions:
    """These shape one run and not the results, so they may change from run to run."""

    limit: int | None = setting(None, whole(0, 2**62), "Run only the first N rows.", unset="all")
    flat: bool = setting(False, FLAG, "Make a JSONL or Parquet OUT one flat table, as CSV, TSV and .xlsx always are.")
    overwrite: bool = setting(False, FLAG, "Replace an output or checkpoint that would be refused. It is kept 14 days.")
    time_limit: float | None = setting(
        None,
        duration(bare_seconds=False),
        "Save and exit 75 after this long, such as 90s or 3h50m.",
        unset="none, or just before SLURM's",
    )
    stall_timeout: float = setting(
        600.0, duration(bare_seconds=True), "Save and exit 75 after this long with no step.", unset="10m"
    )
    max_errors: str | None = setting(
        None,
        Kind(_count_or_share, str, "N|P%"),
        "Exit 3 with more error records than this.",
        unset="0, but `resume` and `retry` keep the job's",
    )
    workers: int | None = setting(
        None,
        whole(1, 1024),
        "How many engines run, each on a GPU or a share of the cores.",
        unset="one to a GPU, or 1 on a CPU",
    )
    ray: str | None = setting(
        None, Kind(_ray_address, str, "ADDRESS"), "Run the workers on this Ray cluster: HOST:PORT, or auto."
    )
    shard: Shard | None = setting(
        None, Kind(_shard, str, "I/N"), "Run share I of N, counted from 0. The last to finish writes OUT."
    )
    checkpoint_format: str | None = setting(
        None, Kind(str, None), "What vLLM's --quantization says that the checkpoint is, for `run-batch` to check."
    )

    def __post_init__(self) -> None:
        if self.shard and self.overwrite:
            raise Refusal(
                "--overwrite cannot go with --shard, since one shard would wipe out the work of the others. "
                "To start afresh, move the output and its .job folder away before the shards start"
            )


@dataclass(frozen=True)
class JobSpec:
    inputs: Sequence[str | Path]  # as typed
    model: str
    options: dict[str, Any]  # the pinned ones that were given, checked
    frame: Callable[[], Iterator[bytes]] | None = None  # gives a data frame as a Parquet file, in place of `inputs`


@dataclass(frozen=True)
class Retry:
    """Which rows to run again, and their options: sampling ones, which beat a row's own, and MENDING_OPTIONS."""

    finish_reasons: list[str]
    options: dict[str, Any]


@dataclass(frozen=True)
class Invocation:
    """One run of a job."""

    output: Path
    spec: JobSpec | None  # None takes it from the checkpoint
    run: RunOptions = field(default_factory=RunOptions)
    engine: EngineOptions = field(default_factory=EngineOptions)
    retry: Retry | None = None


class Plan(NamedTuple):
    """A job that is only looked at. It needs no output, since it writes none."""

    spec: JobSpec
    output: Path | None
    run: RunOptions
    engine: EngineOptions


def given(values: Mapping[str, Any], *groups: Any) -> dict[str, Any]:
    """The groups' options that were given, checked."""
    present = {name: value for name, value in values.items() if value != []}
    with refusing_bad_settings():
        for group in groups:
            for name, declared in group.__dataclass_fields__.items():
                if declared.metadata["kind"].may_be_a_file and name in present:
                    present[name] = _json_in_file(name, present[name])
        return {name: value for group in groups for name, value in checked(group, present).items()}


@contextmanager
def refusing_bad_settings() -> Iterator[None]:
    """A bad setting of the job's own refuses the job, under its option's name."""
    try:
        yield
    except BadSetting as error:
        raise Refusal(f"{option_name(error.name)} {error.problem}") from None


def too_many_errors(max_errors: str | None, errors: int, rows: int) -> bool:
    if max_errors and max_errors.endswith("%"):
        return errors * 100 > float(max_errors[:-1]) * rows
    return errors > int(max_errors or 0)


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path.expanduser()))
