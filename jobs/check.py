"""`infer check`, a dry run: everything that `run` does to the rows, with no weights and nothing written."""

import tempfile
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from infer.engine.api import distinct_tokens, splittable
from infer.engine.core.options import EngineOptions
from infer.engine.core.report import Progress
from infer.engine.core.request import Tokens
from infer.engine.tokenizer.token_bytes import TokenBytes
from infer.jobs.checkpoint.config import JobConfig
from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.checkpoint.journal_index import JournalIndex
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.checkpoint.todo import Todo
from infer.jobs.core.monitor import Monitor
from infer.jobs.core.options import JobSpec, RunOptions
from infer.jobs.core.signals import Interrupts
from infer.jobs.core.status import Observer
from infer.jobs.inputs.job_input import Inputs
from infer.jobs.inputs.listing import list_inputs
from infer.jobs.outputs import sheet_limits
from infer.jobs.requests.job_model import JobModel, JobTokenizer
from infer.jobs.requests.tokenized_row import RowTokenizer, TokenizedRow
from infer.jobs.runtime import notices, window
from infer.jobs.runtime.forecast import Forecast, RowShapes, forecast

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
    unread_files: list[str] = field(default_factory=list)
    shapes: RowShapes = field(default_factory=RowShapes)
    memory: Forecast | None = None


def check_job(
    spec: JobSpec,
    output: Path | None,
    options: RunOptions,
    engine: EngineOptions,
    observer: Observer,
    interrupts: Interrupts,
) -> Findings:
    manifest = Manifest(JobConfig.of(spec))
    monitor = Monitor.without_checkpoint(spec.model, observer, interrupts, options.stall_timeout)
    listing = monitor.run("finding the input", "", lambda _: list_inputs(spec, JobFolder(output) if output else None))
    inputs = Inputs(manifest.config, manifest.inputs)
    inputs.name_files(listing)
    with tempfile.TemporaryDirectory(prefix="infer-") as scratch, monitor.attending():
        inputs.copy_pipes(listing, Path(scratch), monitor)
        return _check(manifest, inputs, output, options, engine, monitor)


def _check(
    manifest: Manifest,
    inputs: Inputs,
    output: Path | None,
    options: RunOptions,
    engine: EngineOptions,
    monitor: Monitor,
) -> Findings:
    observer = monitor.observer
    inputs.adopt(scanned := monitor.run("counting rows", "rows", partial(inputs.scan, options.limit, observer)))
    sheet_limits.check(output, manifest.config, scanned, options.limit, observer)
    if inputs.awaited:
        observer.warning(f"{inputs.awaited} is incomplete, and may still be being written")
    model = monitor.run("finding the model", "bytes", partial(JobModel, manifest.config, ()))
    if engine.ranks > 1:
        splittable(model.config, engine.ranks)
    for warning in model.warnings():
        observer.warning(warning)
    tokenizer = monitor.run("loading the tokenizer", "", lambda _: JobTokenizer(model))
    rows = RowTokenizer(model, tokenizer, notices.RowWarnings(model.job, observer).check)
    for warning in notices.likely_mistakes(model, tokenizer, rows.resolver):
        observer.warning(warning)
    findings = Findings(
        notices.template_use(model.job, tokenizer), tokenizer.stop_token_names(), _settings(model), model.context
    )

    findings.unread_files = manifest.inputs.problems

    def look_at_rows(progress: Progress) -> None:
        prompts: list[Tokens] = []  # a window's worth, since only rows that meet in the window share a prefix
        held_from, token_bytes = 0, TokenBytes(tokenizer.backend)
        todo = Todo(JournalIndex(), manifest.inputs, options.limit)
        for batch in map(rows.tokenize, inputs.batches(todo)):
            for row in batch:
                _count(findings, row, tokenizer, token_bytes)
            prompts += [prompt for row in batch for prompt in row.prompts]
            full = (
                len(prompts) >= window.MOST_SEQUENCES or 8 * (findings.prompt_tokens - held_from) >= window.MOST_BYTES
            )
            if full or findings.rows == todo.total:
                findings.distinct_prompt_tokens += distinct_tokens(prompts)
                prompts, held_from = [], findings.prompt_tokens
            progress(findings.rows, todo.total)

    monitor.run("checking rows", "rows", look_at_rows)
    findings.memory = monitor.run(
        "finding the devices", "", lambda _: forecast(model, options, engine, findings.shapes, observer)
    )
    return findings


def _count(findings: Findings, row: TokenizedRow, tokenizer: JobTokenizer, token_bytes: TokenBytes) -> None:
    findings.rows += 1
    if row.error:
        findings.error_codes[row.error.code] += 1
        if len(findings.bad_rows) < _MOST_LISTED:
            findings.bad_rows.append(f"{row.where}: {row.error.message}")
        return
    if findings.first_prompt is None:
        findings.first_prompt = tokenizer.backend.decode(row.prompts[0].tolist(), skip_special_tokens=False)
    for label, tokens in zip(row.sampling.labels, row.params.labels, strict=True):
        if label not in findings.label_tokens and len(findings.label_tokens) < _MOST_LISTED:
            findings.label_tokens[label] = [
                (each, token_bytes.bytes_of(each).decode(errors="replace")) for each in tokens
            ]
    most_tokens = row.params.least_room if row.params.labels else row.sampling.max_tokens
    findings.truncated_rows += bool(row.truncated)
    findings.truncated_tokens += row.truncated or 0
    for length in map(len, row.prompts):
        findings.prompt_tokens += length
        findings.longest_prompt = max(findings.longest_prompt, length)
        answer = min(most_tokens, findings.context - length)
        findings.most_completion_tokens += row.sampling.n * answer
        findings.shapes.add(length, answer, row.sampling.n)


def _settings(model: JobModel) -> list[tuple[str, Any, str]]:
    job = model.job
    from_model = model.config.generation_defaults if job.model_options.generation_config == "auto" else {}
    sources = dict.fromkeys(from_model, "generation_config.json") | dict.fromkeys(job.options, "option")
    settings = {**job.sampling, "seed": job.options.get("seed", "drawn when the job starts")}
    return [(name, value, sources.get(name, "default")) for name, value in settings.items()]
