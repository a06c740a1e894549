"""A dry run: everything that `run` does to the rows, with no weights and nothing written."""

import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from infer.engine.api import distinct_tokens
from infer.engine.core.request import Tokens
from infer.engine.core.sampling_params import SamplingParams
from infer.engine.tokenizer.token_bytes import TokenBytes
from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.checkpoint.journal_index import JournalIndex
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.checkpoint.todo import Todo
from infer.jobs.core.monitor import Monitor
from infer.jobs.core.options import JobSpec, RunOptions
from infer.jobs.core.signals import Interrupts
from infer.jobs.core.status import Observer
from infer.jobs.inputs.extents import Inputs
from infer.jobs.inputs.listing import list_inputs
from infer.jobs.requests.input_lint import InputLint
from infer.jobs.requests.model import JobModel, JobTokenizer
from infer.jobs.requests.tokenized_row import RowTokenizer, TokenizedRow
from infer.jobs.runtime import notices, window
from infer.jobs.runtime.feeder import task_batches

_MOST_LISTED = 50


@dataclass
class Findings:
    template_use: str
    stop_tokens: list[str]
    settings: list[tuple[str, Any, str]]  # name, value, source
    context: int
    rows: int = 0
    error_codes: Counter[str] = field(default_factory=Counter)
    bad_rows: list[str] = field(default_factory=list)  # the first few
    first_prompt: str | None = None
    label_tokens: dict[str, list[tuple[int, str]]] = field(default_factory=dict)  # of the first few labels
    prompt_tokens: int = 0
    distinct_prompt_tokens: int = 0
    longest_prompt: int = 0
    most_completion_tokens: int = 0
    truncated_rows: int = 0
    truncated_tokens: int = 0


def check_job(
    spec: JobSpec, output: Path | None, options: RunOptions, observer: Observer, interrupts: Interrupts
) -> Findings:
    manifest = Manifest.begin(spec)
    monitor = Monitor.apart(spec.model, observer, interrupts, options.stall_timeout)
    listing = monitor.run("finding the input", "", lambda _: list_inputs(spec, JobFolder(output) if output else None))
    inputs = Inputs(manifest)
    inputs.name_files(listing)
    with tempfile.TemporaryDirectory(prefix="infer-") as scratch:
        inputs.copy_pipes(listing, Path(scratch), monitor, observer)
        return _check(manifest, inputs, options, monitor, observer)


def _check(manifest: Manifest, inputs: Inputs, options: RunOptions, monitor: Monitor, observer: Observer) -> Findings:
    lint = InputLint(manifest)
    monitor.run("counting rows", "rows", lambda progress: inputs.scan(options.limit, lint, progress))
    lint.conclude(observer, first_look=True)
    if inputs.awaited:
        observer.warning(f"{inputs.awaited} is incomplete, and may still be being written")
    model = monitor.run("finding the model", "bytes", lambda progress: JobModel(manifest, None, progress))
    for warning in model.warnings():
        observer.warning(warning)
    language = monitor.run("loading the tokenizer", "", lambda _: JobTokenizer(model, manifest))
    maker = RowTokenizer(manifest, model, language, notices.RowSlips(manifest, observer).look)
    for slip in notices.slips(SamplingParams(**manifest.sampling), manifest, language, maker.resolver):
        observer.warning(slip)
    findings = Findings(
        notices.template_use(manifest, language), language.stop_token_names(), _settings(manifest, model), model.context
    )

    def look_at_rows(progress: Callable[[int, int], None]) -> None:
        prompts: list[Tokens] = []  # a window's worth, since only rows that meet in the window share a prefix
        held_from, spelling = 0, TokenBytes(language.vocabulary.tokenizer)
        todo = Todo(manifest, JournalIndex(), options.limit)
        for batch in task_batches(inputs, todo, maker):
            for task in batch:
                _count(findings, task, language, spelling)
            prompts += [prompt for task in batch for prompt in task.prompts]
            full = (
                len(prompts) >= window.MOST_SEQUENCES or 8 * (findings.prompt_tokens - held_from) >= window.MOST_BYTES
            )
            if full or findings.rows == todo.total:
                findings.distinct_prompt_tokens += distinct_tokens(prompts)
                prompts, held_from = [], findings.prompt_tokens
            progress(findings.rows, todo.total)

    monitor.run("checking rows", "rows", look_at_rows)
    return findings


def _count(findings: Findings, task: TokenizedRow, language: JobTokenizer, spelling: TokenBytes) -> None:
    findings.rows += 1
    if task.error:
        findings.error_codes[task.error.code] += 1
        if len(findings.bad_rows) < _MOST_LISTED:
            findings.bad_rows.append(f"{task.where}: {task.error.message}")
        return
    if findings.first_prompt is None:
        tokenizer = language.vocabulary.tokenizer
        findings.first_prompt = tokenizer.decode(task.prompts[0].tolist(), skip_special_tokens=False)
    for label, tokens in zip(task.sampling.labels, task.shape.labels, strict=True):
        if label not in findings.label_tokens and len(findings.label_tokens) < _MOST_LISTED:
            findings.label_tokens[label] = [(each, spelling.bytes_of(each).decode(errors="replace")) for each in tokens]
    most_tokens = task.shape.least_room if task.shape.labels else task.sampling.max_tokens
    findings.truncated_rows += bool(task.truncated)
    findings.truncated_tokens += task.truncated or 0
    for length in map(len, task.prompts):
        findings.prompt_tokens += length
        findings.longest_prompt = max(findings.longest_prompt, length)
        findings.most_completion_tokens += task.sampling.n * min(most_tokens, findings.context - length)


def _settings(manifest: Manifest, model: JobModel) -> list[tuple[str, Any, str]]:
    from_model = model.config.generation_defaults if manifest.model_options.generation_config == "auto" else {}
    seed = manifest.options.get("seed", "drawn when the job starts")
    return [
        (
            name,
            value,
            "option" if name in manifest.options else "generation_config.json" if name in from_model else "default",
        )
        for name, value in (manifest.sampling | {"seed": seed}).items()
    ]
