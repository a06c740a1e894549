"""The commands that look at a job without changing it."""

import json
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from infer.cli import display
from infer.cli.display.page import Line, print_lines
from infer.cli.display.records import print_record
from infer.cli.reporting import reporting, resume_command
from infer.engine.core.errors import Refusal
from infer.engine.core.wording import plural
from infer.jobs import reading
from infer.jobs.checkpoint.journal_index import REASON_BITS
from infer.jobs.core.errors import Failure
from infer.jobs.outputs.selection import Selected, Selection

JobOutput = Annotated[Path, typer.Argument(metavar="OUT", help="The job's output file.", readable=False)]
_DESTINATION = "A .jsonl, .parquet, .csv, .tsv or .xlsx file, or - for JSONL on standard output."


def status(
    context: typer.Context,
    output: JobOutput,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep refreshing while the job is live.")] = False,
) -> None:
    """Show how far a job is, from any shell or node."""
    context.obj.interrupts.release()
    path = reading.output_named(output)
    with reporting({}):
        if as_json:
            print(json.dumps(asdict(current := reading.read_status(path))), flush=True)
            while watch and current.state in ("running", "stalled"):
                time.sleep(1)
                print(json.dumps(asdict(current := reading.read_status(path))), flush=True)
        elif watch:
            display.watch_status(lambda: reading.read_status(path), resume_command(path))
        else:
            display.show_status(reading.read_status(path), resume_command(path))


def show(
    context: typer.Context,
    output: JobOutput,
    errors: Annotated[bool, typer.Option("--errors", help="Only the rows that failed.")] = False,
    finish_reason: Annotated[
        list[str] | None,
        typer.Option(metavar="REASON", help="Only those that ended so: stop, length, repetition or error. Repeatable."),
    ] = None,
    index: Annotated[
        list[int] | None, typer.Option(metavar="I", help="Only this row, counting from 0, and whole. Repeatable.")
    ] = None,
    rows: Annotated[int, typer.Option(metavar="N", help="How many records to print.")] = 10,
    whole: Annotated[bool, typer.Option("--whole", help="Do not shorten long inputs.")] = False,
) -> None:
    """Print records for reading, also while the job runs."""
    context.obj.interrupts.release()
    path, indices = reading.output_named(output), sorted(set(index or ()))
    with reporting({}) as shown:
        if min([rows, *indices]) < 0:
            raise Refusal(f"{'--rows' if rows < 0 else '--index'} must be 0 or more")
        wanted = Selection(finish_reasons([*(finish_reason or ()), *["error"] * errors]), indices, rows)
        found, damaged = reading.find_records(path, wanted), 0
        for record in found.records:
            if record:
                print_record(record, whole=whole or bool(indices))
            damaged += not record
        if lost := found.lost + damaged:
            advice = f". `{resume_command(path)}` makes up the loss" * (found.rows is not None)
            shown.warning(f"{plural(lost, 'record is', 'records are')} damaged or lost, and cannot be shown{advice}")
        print_lines(Line(0, words) for words in _last_words(found, wanted))


def _last_words(found: Selected, wanted: Selection) -> Iterator[str]:
    absent = "is not in this file" if found.rows is None else "has not finished"
    yield from (f"The row at index {index} {absent}." for index in found.unfinished)
    ending = " or ".join(wanted.reasons)
    if (more := found.matches - wanted.most) > 0:
        match = plural(more, "more record matches", "more records match")
        yield f"{match}. Add --rows {found.matches} for all, or --index I for one."
    elif wanted.indices:
        if others := found.finished - found.matches:
            yield f"{plural(others, 'chosen row')} did not end in {ending}."
    else:
        so_far = f", with {found.finished:,} of {plural(found.rows, 'row')} finished" if found.rows else ""
        which = f" ended in {ending}" if ending else ""
        counted = f"{plural(found.matches, 'record')}{which or ' in all'}" if found.matches else f"No record{which}"
        yield f"{counted}{so_far * (found.finished != found.rows)}."


def finish_reasons(typed: Iterable[str]) -> list[str]:
    reasons = sorted({reason for each in typed for reason in each.split(",")})
    if unknown := set(reasons) - set(REASON_BITS):
        raise Refusal(f"--finish-reason must be one of {', '.join(REASON_BITS)}, not {min(unknown)!r}")
    return reasons


def export(
    context: typer.Context,
    output: JobOutput,
    destination: Annotated[Path, typer.Argument(metavar="DEST", help=_DESTINATION, readable=False)],
    flat: Annotated[bool, typer.Option("--flat", help="Make JSONL or Parquet one flat table.")] = False,
    per_sample: Annotated[bool, typer.Option("--per-sample", help="A record for each sample.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a DEST that is not this job's.")] = False,
) -> None:
    """Write what has finished so far, in input order."""
    context.obj.interrupts.release()
    with reporting({}) as shown:
        path = reading.output_named(output)
        target = sys.stdout.buffer if str(destination) == "-" else destination
        try:
            done = reading.export(path, target, shown, flat=flat, per_sample=per_sample, overwrite=overwrite)
        except BrokenPipeError:  # its reader, such as `head`, has all that it wants
            return
        name = destination if target is destination else "standard output"
        shown.notice(f"wrote {done.rows:,} of {plural(done.of, 'row')} to {name}")
        if done.lost:
            raise Failure(
                f"the checkpoint is damaged, and {name} lacks {plural(done.lost, 'row')} that had finished. "
                f"Run `{resume_command(path)}`, and then export"
            )
