"""The commands that look at a job without changing it."""

import json
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from infer.cli import display
from infer.cli.reporting import reporting, resume_command
from infer.engine.core.wording import plural
from infer.jobs import reading
from infer.jobs.core.errors import Failure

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
