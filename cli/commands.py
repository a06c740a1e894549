"""The commands. Each turns its options into a call on the job layer, and the outcome into an exit code."""

import shlex
from dataclasses import replace
from functools import cache
from typing import Annotated, Any, NoReturn

import typer

from infer.cli import display, exit_codes, vllm_flags
from infer.cli.app import new_app
from infer.cli.doctor import doctor
from infer.cli.help import Command
from infer.cli.options import options_of
from infer.cli.reading import JobOutput, export, finish_reasons, show, status
from infer.cli.reporting import LogOptions, reporting, resume_command
from infer.engine.core.errors import Refusal
from infer.engine.core.options import EngineOptions
from infer.engine.core.sampling_params import SamplingParams
from infer.jobs import invocations, reading
from infer.jobs.core.options import (
    MENDING_OPTIONS,
    Invocation,
    ModelOptions,
    PromptOptions,
    RecordOptions,
    Retry,
    RunOptions,
    given,
    too_many_errors,
)
from infer.jobs.core.tool_spec import ToolSpec
from infer.jobs.formats import InputOptions, urls
from infer.jobs.job import run_job

app = new_app()

InputFiles = Annotated[
    list[str],
    typer.Argument(
        metavar="INPUT",
        help="JSONL, JSON, Parquet, CSV, TSV, a workbook or text: files, folders, patterns, URLs, or - for a pipe.",
    ),
]
ModelName = Annotated[str, typer.Option("--model", "-m", metavar="MODEL", help="A Hub id or a folder.")]
NewOutput = Annotated[
    str | None,
    typer.Option(
        "--output",
        "-o",
        metavar="OUT",
        help="A .jsonl, .parquet, .csv, .tsv or .xlsx file.",
        show_default="NAME.results.jsonl, beside the input",
    ),
]


def _with_run_options(command: Any) -> Any:
    panels = {ModelOptions: "Model", InputOptions: "Input", PromptOptions: "Prompt", SamplingParams: "Sampling"}
    panels |= {ToolSpec: "Tools"}
    panels |= {RecordOptions: "Output", RunOptions: "Job", LogOptions: "Job", EngineOptions: "Engine"}
    for group, panel in panels.items():
        command = options_of(group, panel)(command)
    return command


@app.command()
@_with_run_options
def run(context: typer.Context, inputs: InputFiles, model: ModelName, output: NewOutput = None, **values: Any) -> None:
    """Run a job. The same command again resumes it."""
    with reporting(values) as shown:
        _run(context, invocations.for_run(inputs, model, output, values), shown)


@app.command("try")
@_with_run_options
def try_rows(
    context: typer.Context,
    inputs: InputFiles,
    model: ModelName,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="OUT", help="Checked, and not written.")
    ] = None,
    rows: Annotated[int, typer.Option(metavar="N", min=1, help="How many rows, drawn from the whole input.")] = 8,
    whole: Annotated[bool, typer.Option("--whole", help="Show every prompt in full.")] = False,
    **values: Any,
) -> None:
    """Show the prompts and answers of a few rows, and how long the job would take. It saves nothing."""
    from infer.cli.trial import Printer
    from infer.jobs.trial import try_job

    with reporting(values, has_job=False) as shown:
        plan = invocations.for_preview(inputs, model, output, values)
        printer = Printer(shown, as_json=values.get("log_format") == "json", whole=whole)
        estimate = try_job(plan, rows, shown, context.obj.interrupts, printer.answers)
        printer.summary(estimate, plan.run.shard)
        bad = estimate.unread_files or too_many_errors(plan.run.max_errors, printer.failed, min(rows, estimate.rows))
    raise typer.Exit(exit_codes.TOO_MANY_ERRORS if bad else exit_codes.FINISHED)


class _TakesVllmFlags(Command):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        valued = {name for option in self.params if not getattr(option, "is_flag", True) for name in option.opts}
        ctx.meta["vllm"] = translation = vllm_flags.translate(args, valued.__contains__)
        return super().parse_args(ctx, translation.arguments)


@app.command("run-batch", cls=_TakesVllmFlags)
@_with_run_options
def run_batch(
    context: typer.Context,
    input_file: Annotated[str, typer.Option("--input-file", "-i", metavar="INPUT", help="A file or a URL.")],
    output_file: Annotated[str, typer.Option("--output-file", "-o", metavar="OUT", help="A .jsonl or .parquet file.")],
    model: ModelName,
    **values: Any,
) -> None:
    """`run`, as `vllm run-batch` spells it. It takes vLLM's common flags too."""
    with reporting(values) as shown:
        flags: vllm_flags.Translation = context.meta["vllm"]
        if flags.refused:
            raise Refusal("\n".join(flags.refused))
        if flags.no_effect:
            shown.notice(f"these flags of vLLM's have no effect: {', '.join(flags.no_effect)}")
        values["checkpoint_format"] = flags.checkpoint_format
        _run(context, invocations.for_run([input_file], model, output_file, values), shown)


@app.command()
@options_of(EngineOptions, "Engine")
@options_of(LogOptions, "Job")
@options_of(RunOptions, "Job", without=["overwrite"])
def resume(context: typer.Context, output: JobOutput, **values: Any) -> None:
    """Go on with a job, from its checkpoint alone."""
    with reporting(values) as shown:
        _run(context, invocations.for_checkpoint(reading.output_named(output), values), shown)


@app.command()
@options_of(EngineOptions, "Engine")
@options_of(LogOptions, "Job")
@options_of(RunOptions, "Job", without=["overwrite", "limit", "shard"])
@options_of(ModelOptions, "Engine", only=["max_model_len"], shows_defaults=False)
@options_of(InputOptions, "Input", only=MENDING_OPTIONS, shows_defaults=False)
@options_of(PromptOptions, "Prompt", only=MENDING_OPTIONS, shows_defaults=False)
@options_of(SamplingParams, "Sampling", shows_defaults=False)
def retry(
    context: typer.Context,
    output: JobOutput,
    finish_reason: Annotated[
        list[str] | None,
        typer.Option(metavar="REASON", help="error, length, repetition or stop. Repeatable.", show_default="error"),
    ] = None,
    **values: Any,
) -> None:
    """Run chosen rows again. Its options beat even a row's own fields.

    A row keeps every setting that is not given here.
    """
    with reporting(values) as shown:
        reasons = finish_reasons(finish_reason or ["error"])
        chosen = Retry(reasons, given(values, SamplingParams, ModelOptions, InputOptions, PromptOptions))
        _run(context, invocations.for_checkpoint(reading.output_named(output), values, chosen), shown)


app.command()(status)
app.command()(show)
app.command()(export)


@app.command()
@_with_run_options
def check(
    context: typer.Context, inputs: InputFiles, model: ModelName, output: NewOutput = None, **values: Any
) -> None:
    """Show what `run` would make of the rows, and whether the model fits, without its weights."""
    from infer.cli import findings
    from infer.jobs.check import check_job

    with reporting(values) as shown:
        plan = invocations.for_preview(inputs, model, output, values)
        found = check_job(plan, shown, context.obj.interrupts)
        report = list(findings.lines(found))
        bad = found.unread_files or too_many_errors(plan.run.max_errors, found.error_codes.total(), found.rows)
    for line in report:  # once the live display has left the terminal
        typer.echo(line)
    raise typer.Exit(exit_codes.TOO_MANY_ERRORS if bad else exit_codes.FINISHED)


@app.command()
@options_of(LogOptions, "Job")
@options_of(ModelOptions, "Model", only=["revision", "lora", "lora_revision", "trust_remote_code"])
def fetch(
    context: typer.Context, model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id.")], **values: Any
) -> None:
    """Download a model into the cache, for nodes with no network."""
    from infer.jobs.fetch import fetch_model

    with reporting(values) as shown:
        fetch_model(model, given(values, ModelOptions), shown, context.obj.interrupts)


app.command()(doctor)


@cache
def command_line() -> Any:
    """Typer would build it anew at each call, for a program that runs many commands."""
    return typer.main.get_command(app)


def _run(context: typer.Context, invocation: Invocation, shown: display.Display) -> NoReturn:
    result = run_job(invocation, shown, context.obj.interrupts)
    typed = [urls.redacted_in(word) for word in context.obj.arguments]
    same_again = shlex.join(["infer", *typed]) + "  # with its URLs in full" * (typed != context.obj.arguments)
    resume = resume_command(invocation.output, limit=invocation.run.limit, shard=invocation.run.shard)
    ended = result.status
    if invocation.retry and (side := invocation.retry.options.get("truncate")):  # so that it is not advised again
        ended = replace(ended, settings=ended.settings | {"truncate": side})
    shown.summary(ended, resume if result.resumable else same_again)
    raise typer.Exit(exit_codes.for_result(result))
