"""Writes OUT once every shard has finished. Any shard may, so one that is killed at it leaves it to the next."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from infer.jobs.checkpoint.checkpoint import Checkpoint
from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.checkpoint.journal_index import JournalIndex
from infer.jobs.checkpoint.lease import Heartbeat, living_holder
from infer.jobs.checkpoint.manifest import Manifest, Partition
from infer.jobs.checkpoint.row_set import RowSet
from infer.jobs.checkpoint.run_summary import RunSummary, stored_status
from infer.jobs.core import atomic_files
from infer.jobs.core.errors import Failure
from infer.jobs.core.monitor import Monitor
from infer.jobs.core.status import Observer
from infer.jobs.inputs import pipes
from infer.jobs.outputs.output_file import Results
from infer.jobs.reading import require_manifest
from infer.jobs.shards.shard_status import endings_if_all_finished, job_ending

Outcome = Literal["too early", "left to another", "complete"]

_READING, _CHECKING, _WRITING = _PHASES = (
    "reading the shards' records",
    "checking the earlier results",
    "writing the results in order",
)


class Merge:
    def __init__(self, folder: JobFolder, monitor: Monitor, observer: Observer) -> None:
        self._folder = folder
        self._monitor = monitor
        self._observer = observer

    def needless(self) -> Outcome | None:
        """Why this shard has nothing to do, if so."""
        manifest = require_manifest(self._folder)
        if job_ending(self._folder, manifest) and Results(Checkpoint(self._folder, manifest)).is_final:
            return "complete"
        if not manifest.deal or endings_if_all_finished(self._folder, manifest, manifest.deal) is None:
            return "too early"
        other = living_holder([self._folder], self._observer.notice, self._monitor.tick, _assembles)
        return "left to another" if other else None

    def write(self) -> Outcome:
        folder, monitor = self._folder, self._monitor
        manifest = require_manifest(folder)
        if not (deal := manifest.deal) or (endings := endings_if_all_finished(folder, manifest, deal)) is None:
            return "too early"
        checkpoint = Checkpoint(folder, manifest)
        try:
            checkpoint.ledger = ledger = monitor.run(
                _READING, "bytes", partial(JournalIndex.replay, self._segments(deal, endings))
            )
            checkpoint.begun = bool(ledger.segments)
            if lost := len(RowSet(ledger.without_record(0, deal.rows))):
                raise Failure(
                    f"every shard has finished, but the journal has lost {lost:,} of their records. "
                    "Resume the job without --shard to make up the loss"
                )
            results = Results(checkpoint)
            monitor.run(_CHECKING, "bytes", results.refuse_if_foreign)
            results.set_aside_if_edited(self._observer)
            monitor.run(_WRITING, "rows", results.rewrite)
            self._leave_word(manifest, ledger, endings, results)
        finally:
            checkpoint.close()
        pipes.remove_older_copies(folder.path, [source.path for source in manifest.sources if source.piped])
        return "complete"

    def _segments(self, deal: Partition, endings: list[RunSummary]) -> list[Path]:
        """A listing may lack those that other nodes have just made, so each shard has named its own."""
        before = RunSummary.read(self._folder, self._folder.before_deal(deal.names[0]))
        named = {self._folder.journal / name for ending in [*endings, before] if ending for name in ending.segments}
        atomic_files.look_again(self._folder.journal)
        return sorted({*self._folder.segments(), *filter(Path.exists, named)})

    def _leave_word(
        self, manifest: Manifest, ledger: JournalIndex, endings: list[RunSummary], results: Results
    ) -> None:
        status = stored_status(self._folder.name, manifest, ledger, ledger.totals.rows)
        status = replace(status, state="finished", progress=1.0, shards=manifest.shards)
        if ran := next((ending.status for ending in endings if ending.status.device), None):
            status = replace(status, device=ran.device, kernels=ran.kernels)
        RunSummary(status, results.stamp, 0).save(self._folder)


def _assembles(holder: Heartbeat) -> bool:
    """It has then seen for itself that every shard has finished."""
    return holder.shard is not None and holder.phase in _PHASES
