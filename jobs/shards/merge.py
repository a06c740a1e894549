"""Writes OUT once every shard has finished. Any shard may, so one that is killed at it leaves it to the next."""

from contextlib import closing
from dataclasses import replace
from enum import Enum
from functools import partial

from infer.jobs.checkpoint import replaced
from infer.jobs.checkpoint.checkpoint import Checkpoint, RunSummary, with_config, with_input
from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.checkpoint.lease import Heartbeat, living_holder
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.checkpoint.row_set import RowSet
from infer.jobs.core import atomic_files
from infer.jobs.core.errors import Failure
from infer.jobs.core.monitor import Monitor
from infer.jobs.inputs import pipes
from infer.jobs.outputs.flat_file import output_of
from infer.jobs.outputs.repair import repair
from infer.jobs.shards.shard_status import job_summary, named_segments, summaries_if_all_finished

_READING, _CHECKING, _WRITING = _PHASES = (
    "reading the shards' records",
    "checking the earlier results",
    "writing the results in order",
)


class MergeState(Enum):
    TOO_EARLY = "other shards have rows left, and the last to finish assembles the results"
    UNDER_WAY = "every shard has finished, and another is assembling the results"
    COMPLETE = "every shard has finished, and the results are complete"


class Merge:
    def __init__(self, folder: JobFolder, monitor: Monitor) -> None:
        self._folder = folder
        self._monitor = monitor

    def needless(self) -> MergeState | None:
        """Why this shard need not merge, if so."""
        manifest = Manifest.require(self._folder)
        checkpoint = Checkpoint(self._folder, manifest)
        if job_summary(self._folder, manifest) and output_of(checkpoint).is_final and checkpoint.is_plainly_sound():
            return MergeState.COMPLETE
        if summaries_if_all_finished(self._folder, manifest) is None:
            return MergeState.TOO_EARLY
        other = living_holder([self._folder], self._monitor.observer.notice, self._monitor.tick, _is_merging)
        return MergeState.UNDER_WAY if other else None

    def write(self) -> MergeState:
        folder, monitor = self._folder, self._monitor
        manifest = Manifest.require(folder)
        partition, shards = manifest.runs.partition, summaries_if_all_finished(folder, manifest)
        if not partition or shards is None:
            return MergeState.TOO_EARLY
        with closing(Checkpoint(folder, manifest)) as checkpoint:
            atomic_files.look_again(folder.journal)
            monitor.run(_READING, "bytes", partial(checkpoint.replay, unlisted=named_segments(folder, manifest)))
            output, missing = output_of(checkpoint), partial(checkpoint.journal.without_record, 0, partition.rows)
            manifest.runs.records = checkpoint.journal.totals.rows + len(RowSet(missing()))
            monitor.run(_CHECKING, "bytes", partial(repair, checkpoint, output, checkpoint.append, monitor.observer))
            if lost := len(RowSet(missing())):
                raise Failure(
                    f"every shard has finished, but the journal has lost {lost:,} of their records. "
                    "Resume the job without --shard to make up the loss"
                )
            output.set_aside(monitor.observer)
            monitor.run(_WRITING, "rows", partial(output.finish, monitor.observer))
        status = with_config(checkpoint.journal.status(checkpoint.journal.totals.rows), folder, manifest.config)
        status = replace(
            with_input(status, manifest.inputs), state="finished", progress=1.0, shards=manifest.runs.shards
        )
        if ran := next((shard.status for shard in shards if shard.status.device), None):
            status = replace(status, device=ran.device, kernels=ran.kernels)
        stamp, has_digests = checkpoint.journal_stamp(), not checkpoint.journal.lacks_digests(range(partition.rows))
        RunSummary(status, output.stamp, journal_stamp=stamp, has_digests=has_digests).save(folder.summary)
        folder.pace.unlink(missing_ok=True)  # it is from before the shards, whose own are better
        replaced.remove_expired(folder)
        pipes.remove_older_copies(folder.path, [source.path for source in manifest.inputs.sources if source.piped])
        return MergeState.COMPLETE


def _is_merging(holder: Heartbeat) -> bool:
    """It has then seen for itself that every shard has finished."""
    return holder.shard is not None and holder.phase in _PHASES
