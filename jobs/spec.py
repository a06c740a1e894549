"""What a job is asked to do: its files, its model and its settings."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from infer.engine.errors import Refusal
from infer.engine.options import EngineOptions
from infer.engine.sampling import Sampling
from infer.engine.settings import FLAG, Kind, one_of, setting, text, texts, whole
from infer.jobs.durations import duration
from infer.jobs.formats import require_writable_format


def _file_text(value: Any) -> str:
    with suppress(OSError, ValueError):
        if (content := Path(value).expanduser().read_text(encoding="utf-8-sig")).strip():
            return content
    raise ValueError("a readable UTF-8 file with something in it")


def _json_object(value: Any) -> dict[str, Any]:
    try:
        if isinstance(parsed := json.loads(value), dict):
            return parsed
    except ValueError:
        pass
    raise ValueError("""a JSON object, such as '{"enable_thinking": false}'""")


def _count_or_share(value: Any) -> str:
    if not re.fullmatch(r"\d+|(100|\d?\d(\.\d+)?)%", str(value)):
        raise ValueError("a number of rows, or a percentage such as 0.5%")
    return str(value)


@dataclass(frozen=True)
class ModelOptions:
    revision: str | None = setting(None, text("REV"), "A branch, tag or commit on the Hub.")
    dtype: str = setting("auto", one_of("auto", "float32", "bfloat16", "float16"), "auto is float32 on a CPU.")
    max_model_len: int | None = setting(None, whole(2), "The context length, if less than the model's.")
    generation_config: str = setting(
        "auto", one_of("auto", "none"), "Whether sampling defaults come from the model's generation_config.json."
    )


@dataclass(frozen=True)
class PromptOptions:
    prompt_field: str | None = setting(None, text("COLUMN"), "The column that holds the prompt.")
    id_field: str | None = setting(None, text("COLUMN"), "The column that holds the id, if not `id` or `custom_id`.")
    system: str | None = setting(None, text("TEXT"), "A system message, for rows that have none.")
    raw: bool = setting(False, FLAG, "Leave prompts as typed, without the chat template.")
    chat_template: str | None = setting(None, Kind(_file_text, str, "FILE"), "A Jinja template for the model's own.")
    chat_template_kwargs: dict[str, Any] | None = setting(
        None, Kind(_json_object, str, "JSON"), "Variables for the chat template."
    )
    row_settings: bool | None = setting(
        None, FLAG, "Take columns such as max_tokens as settings. On, unless --prompt-field is given."
    )

    @property
    def takes_row_settings(self) -> bool:
        return self.prompt_field is None if self.row_settings is None else self.row_settings

    @property
    def text_columns(self) -> frozenset[str]:
        return frozenset([self.prompt_field or "prompt"])


@dataclass(frozen=True)
class RecordOptions:
    keep: tuple[str, ...] = setting((), texts("COLUMN", 4096, 4096), "Give back only these columns, or `none`.")
    token_ids: bool = setting(False, FLAG, "Add each answer's token ids.")


@dataclass(frozen=True)
class RunOptions:
    """These shape one run and not the results, so they may change from run to run."""

    limit: int | None = setting(None, whole(0, 2**62), "Run only the first N rows.")
    overwrite: bool = setting(False, FLAG, "Replace an output or checkpoint that would otherwise be refused.")
    time_limit: float | None = setting(None, duration(bare_seconds=False), "Save and exit 75 after this long.")
    stall_timeout: float = setting(
        600.0, duration(bare_seconds=True), "Save and exit 75 after this long with no step. 10m by default."
    )
    max_errors: str | None = setting(
        None, Kind(_count_or_share, str, "N|P%"), "Exit 3 with more error records than this. 0 by default."
    )


PINNED_GROUPS = (ModelOptions, PromptOptions, Sampling, RecordOptions)


@dataclass(frozen=True)
class JobSpec:
    inputs: list[Path]
    model: str
    options: dict[str, Any]  # those of PINNED_GROUPS that were given, checked


@dataclass(frozen=True)
class Retry:
    """Which rows to run again, and the options that beat even their own fields."""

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


def choose_output(inputs: list[Path], output: Path | None) -> Path:
    if output is None and len(inputs) > 1:
        raise Refusal("with several inputs, say where the results go: -o results.jsonl")
    output = output or inputs[0].parent / f"{inputs[0].stem}.results.jsonl"
    require_writable_format(output)
    return output


def too_many_errors(max_errors: str | None, errors: int, rows: int) -> bool:
    if max_errors and max_errors.endswith("%"):
        return errors * 100 > float(max_errors[:-1]) * rows
    return errors > int(max_errors or 0)


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path.expanduser()))
