"""Makes a run of a job from files and options as given. The command line and the Python API both come through here."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from infer.engine.core.errors import Refusal
from infer.engine.core.options import EngineOptions
from infer.jobs.checkpoint.config import PINNED_GROUPS
from infer.jobs.core.options import Invocation, JobSpec, Plan, Retry, RunOptions, given
from infer.jobs.formats import InputOptions, require_writable_format, unpacked_name
from infer.jobs.formats.locations import is_url, shown_name
from infer.jobs.inputs.listing import is_one_local_file, local_form


def for_run(
    inputs: Sequence[str | Path], model: str, output: str | Path | None, values: Mapping[str, Any]
) -> Invocation:
    if not inputs:
        raise Refusal("no input is named")
    spec = JobSpec(inputs, model, given(values, *PINNED_GROUPS))
    return _invocation(_default_output(inputs) if output is None else checked_output(output), spec, values, None)


def for_preview(inputs: Sequence[str], model: str, output: str | None, values: Mapping[str, Any]) -> Plan:
    run, engine = unpinned_options(values)
    spec = JobSpec(inputs, model, given(values, *PINNED_GROUPS))
    return Plan(spec, checked_output(output) if output else None, run, engine)


def for_frame(
    as_parquet: Callable[[], Iterator[bytes]], model: str, output: str | None, values: Mapping[str, Any]
) -> Invocation:
    if output is None:
        raise Refusal('for a data frame, say where the results go: output="results.parquet"')
    if typed := given(values, InputOptions):
        raise Refusal(f"`{min(typed)}` is for files, and the input is a data frame. Leave it out")
    spec = JobSpec([], model, given(values, *PINNED_GROUPS), as_parquet)
    return _invocation(checked_output(output), spec, values, None)


def for_checkpoint(output: Path, values: Mapping[str, Any], retry: Retry | None = None) -> Invocation:
    return _invocation(output, None, values, retry)


def checked_output(output: str | Path) -> Path:
    name = local_form(output)
    if is_url(name):
        raise Refusal(
            f"cannot write to {shown_name(name)}: a job keeps its checkpoint beside its output, which must be a local "
            "file. Upload that when the job has finished"
        )
    require_writable_format(Path(name))
    return Path(name)


def _default_output(inputs: Sequence[str | Path]) -> Path:
    if len(inputs) > 1 or not is_one_local_file(name := local_form(inputs[0])):
        raise Refusal("unless the input is one local file, say where the results go: -o results.jsonl")
    return Path(name).parent / f"{unpacked_name(name).stem}.results.jsonl"


def _invocation(output: Path, spec: JobSpec | None, values: Mapping[str, Any], retry: Retry | None) -> Invocation:
    return Invocation(output, spec, *unpinned_options(values), retry)


def unpinned_options(values: Mapping[str, Any]) -> tuple[RunOptions, EngineOptions]:
    return RunOptions(**given(values, RunOptions)), EngineOptions(**given(values, EngineOptions))
