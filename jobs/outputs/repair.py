"""Names a checkpoint's damage, and makes up from OUT what it can of the loss."""

from collections.abc import Callable

from infer.engine.core.report import Progress
from infer.engine.core.wording import plural
from infer.jobs.checkpoint.checkpoint import Checkpoint
from infer.jobs.checkpoint.journal import Entry
from infer.jobs.core.status import Observer
from infer.jobs.outputs.output import Output


def damage(checkpoint: Checkpoint, recovered: int = 0) -> str | None:
    """For a whole job whose journal has been read, and has since been given back so many records."""
    bad, lost = sorted(checkpoint.journal.damaged), checkpoint.lost_records + recovered
    faults = [f"{bad[0]}{f' and {len(bad) - 1:,} more' if bad[1:] else ''} cannot be read whole"] if bad else []
    faults += [f"the journal in {checkpoint.folder.path} has lost {lost:,} of its records"] if lost else []
    faults = faults or ["it has lost records of a retry"] * checkpoint.has_lost_retries
    return f"the checkpoint is damaged: {', and '.join(faults)}" if faults else None


def repair(
    checkpoint: Checkpoint, output: Output, save: Callable[[list[Entry]], None], observer: Observer, progress: Progress
) -> None:
    """`save` must add the entries to the checkpoint's index. Raises Conflict if OUT is not the job's."""
    recovered = output.examine(save, progress)
    if found := damage(checkpoint, recovered):
        left = f", and {checkpoint.lost_records:,} must run again" if checkpoint.lost_records else ""
        left += ". Give the retry again for the rest" if checkpoint.has_lost_retries and not recovered else ""
        say = observer.warning if recovered or left else observer.notice  # a bad line stays until it is compacted away
        say(f"{found}. {plural(recovered, 'is', 'are')} recovered from {checkpoint.folder.name}{left}")
