"""How a shard comes by its rows. The first to come counts the input and deals it, and the rest find that done."""

import shutil
import time
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from infer.engine.core.errors import Refusal
from infer.jobs.checkpoint.changes import require_same_job
from infer.jobs.checkpoint.checkpoint import Checkpoint
from infer.jobs.checkpoint.folder import JobFolder, ShardFolder
from infer.jobs.checkpoint.journal_index import JournalIndex
from infer.jobs.checkpoint.lease import require_no_holder
from infer.jobs.checkpoint.manifest import Manifest, Partition
from infer.jobs.checkpoint.row_set import RowSet
from infer.jobs.core import atomic_files
from infer.jobs.core.errors import Busy, Conflict, Outdated
from infer.jobs.core.monitor import Monitor
from infer.jobs.core.options import Invocation, Shard
from infer.jobs.core.status import Observer
from infer.jobs.inputs.extents import Inputs
from infer.jobs.inputs.listing import Listing
from infer.jobs.outputs.output_file import Results
from infer.jobs.reading import require_manifest
from infer.jobs.requests.input_lint import InputLint
from infer.jobs.shards import assignment
from infer.jobs.shards.leader_lease import LeaderLease
from infer.jobs.shards.partition import Partitioner
from infer.jobs.shards.shard_status import shard_folders


class Assignment(NamedTuple):
    """A shard's place in the present deal."""

    manifest: Manifest
    inputs: Inputs
    folder: ShardFolder
    rows: RowSet
    counting_seconds: float = 0.0


class ShardJoiner:
    def __init__(
        self,
        invocation: Invocation,
        shard: Shard,
        listing: Listing,
        folder: JobFolder,
        monitor: Monitor,
        observer: Observer,
    ) -> None:
        self.turns = LeaderLease(folder, shard, monitor, observer)
        self._spec = invocation.spec
        self._options = invocation.run
        self._shard = shard
        self._listing = listing
        self._folder = folder
        self._monitor = monitor
        self._observer = observer
        self._may_replace = invocation.spec is not None

    def join(self) -> Assignment:
        """Raises Refusal, or Busy while the job runs unsharded or in another number of shards."""
        self.turns.require_no_unsharded_run()
        for pipe in self._listing.pipes:  # before the turn, or each shard would wait for the others' pipes
            if not pipe.is_terminal:
                self._folder.shards.mkdir(parents=True, exist_ok=True)
                copy = partial(pipe.copy_to, self._folder.path, scratch=self._folder.shards)
                self._monitor.run(f"reading {pipe.name}", "bytes", copy)
        seat = self.turns.take(self._seat_if_dealt, self._prepare)
        self._may_replace = False  # or two shards with different settings would replace each other's job for ever
        return seat

    def with_more_rows(self, seat: Assignment) -> Assignment | None:
        """If another shard has dealt it some since. It looks for none itself, or a growing input would never end."""
        manifest = require_manifest(self._folder)
        deal, limit = manifest.deal, self._options.limit
        if not deal or deal.names[0] != seat.folder.deal or deal.rows > manifest.rows_within(limit):
            return None
        manifest.max_errors = seat.manifest.max_errors
        later = self._seat(manifest, Inputs(manifest), deal)
        return later if later and len(later.rows) > len(seat.rows) else None

    def _seat_if_dealt(self) -> Assignment | None:
        """It reads no rows and no journal."""
        manifest = self._stored()
        if manifest is None or not (deal := manifest.deal) or manifest.shards != self._shard.of:
            return None
        named = _naming(manifest)
        try:
            inputs = self._inputs_of(manifest)
        except Conflict:
            if self._gives_way(manifest):
                return None
            raise
        limit = self._options.limit
        if named == _naming(manifest) and inputs.is_current(limit) and deal.rows == manifest.rows_within(limit):
            return self._seat(manifest, inputs, deal)
        # Before it counts any new rows, the shard makes sure that it is not running already.
        own = self._folder.of_shard(deal.names, self._shard.number)
        require_no_holder([own], self._observer.notice, self._monitor.tick)
        return None

    def _prepare(self) -> Assignment:
        manifest = self._stored()
        try:
            if manifest:
                return self._bring_up_to_date(manifest)
        except Conflict:
            if not manifest or not self._gives_way(manifest):
                raise
        if self._spec is None:
            raise Refusal(f"{self._folder.manifest} has vanished")
        fresh = Manifest.begin(self._spec)
        fresh.basis = manifest.basis if manifest else fresh.basis
        return self._bring_up_to_date(fresh)

    def _bring_up_to_date(self, manifest: Manifest) -> Assignment:
        from infer.jobs.requests.model import JobModel

        inputs, monitor = self._inputs_of(manifest), self._monitor
        if manifest.shards != self._shard.of:
            self._require_no_shards(manifest)
        if not manifest.pinned:  # before any shard fetches it, so that all fetch the same commit
            monitor.run("finding the model", "bytes", lambda progress: JobModel(manifest, None, progress))
        lint, known, began = InputLint(manifest), manifest.rows, time.monotonic()
        monitor.run("counting rows", "rows", partial(inputs.scan, self._options.limit, lint))
        if manifest.rows > known:
            lint.conclude(self._observer, first_look=not known)
        seconds = time.monotonic() - began
        if seat := self._seat(manifest, inputs, self._deal(manifest, inputs)):
            return seat._replace(counting_seconds=seconds)
        raise Outdated

    def _deal(self, manifest: Manifest, inputs: Inputs) -> Partition:
        """Deals what has not been dealt, and saves the manifest."""
        deal, rows = manifest.deal, manifest.rows_within(self._options.limit)
        if deal and (manifest.shards != self._shard.of or deal.rows > rows or not self._seat(manifest, inputs, deal)):
            self._require_no_shards(manifest)
            deal = None
        if deal and deal.rows == rows:
            return self._publish(manifest, deal)
        # Rows that no earlier run knew of can have no record. So the journal is needed only to judge a touched OUT.
        all_new = deal and deal.rows >= deal.untouched_from
        touched = self._folder.ending.exists() and not Results(Checkpoint(self._folder, manifest)).is_final
        ledger = JournalIndex() if all_new and not touched else self._earlier_work(manifest)
        dealer = Partitioner(self._folder, manifest, inputs, ledger, self._shard.of)
        try:
            work = partial(dealer.extend, deal, rows) if deal else partial(dealer.open, rows)
            deal = self._monitor.run("dealing the rows", "", work)
            self._folder.ending.unlink(missing_ok=True)
        except BaseException:
            dealer.discard()
            raise
        try:
            return self._publish(manifest, deal)
        except Outdated:
            dealer.discard()
            raise

    def _earlier_work(self, manifest: Manifest) -> JournalIndex:
        checkpoint = Checkpoint(self._folder, manifest)
        try:
            if checkpoint.begun:
                replay = partial(JournalIndex.replay, self._folder.segments())
                checkpoint.ledger = self._monitor.run("reading the checkpoint", "bytes", replay)
            self._monitor.run("checking the results", "bytes", Results(checkpoint).refuse_if_foreign)
        finally:
            checkpoint.close()
        return checkpoint.ledger

    def _publish(self, manifest: Manifest, deal: Partition) -> Partition:
        earlier = manifest.deal_to(self._shard.of)
        manifest.deals = [*(each for each in manifest.deals if each is not earlier), deal]
        manifest.shards = self._shard.of
        if not manifest.propose(self._folder):
            raise Outdated
        atomic_files.sync_folder(self._folder.path.parent)
        for name in set(earlier.names if earlier else ()) - set(deal.names):
            shutil.rmtree(self._folder.shards / name, ignore_errors=True)
        return deal

    def _stored(self) -> Manifest | None:
        if self._spec:
            return Manifest.load(self._folder)
        manifest = require_manifest(self._folder)
        if manifest.retrying:
            raise Refusal("a retry of this job was cut off, and retries are not sharded. Resume it without --shard")
        return manifest

    def _inputs_of(self, manifest: Manifest) -> Inputs:
        """Raises Conflict if it is another job."""
        require_same_job(manifest, self._spec, self._folder.name)
        inputs = Inputs(manifest)
        if self._spec:
            inputs.name_files(self._listing)
        if self._spec or self._options.max_errors:
            manifest.max_errors = self._options.max_errors
        inputs.copy_pipes(self._listing, self._folder.path, self._monitor, self._observer)
        return inputs

    def _seat(self, manifest: Manifest, inputs: Inputs, deal: Partition) -> Assignment | None:
        own = self._folder.of_shard(deal.names, self._shard.number)
        rows = assignment.rows_in(own.hands)
        return None if rows is None else Assignment(manifest, inputs, own, rows)

    def _gives_way(self, manifest: Manifest) -> bool:
        """Whether no shard has loaded its model, or is about to. So a command that was refused can be put right."""
        if not self._may_replace or not manifest.is_draft or self._folder.segments():
            return False
        with suppress(Busy):
            self._require_no_shards(manifest)
            return True
        return False

    def _require_no_shards(self, manifest: Manifest) -> None:
        require_no_holder(shard_folders(self._folder, manifest), self._observer.notice, self._monitor.tick)


def _naming(manifest: Manifest) -> object:
    """What a command may change in the list of the input without adding a row."""
    return manifest.gathered, [(source.path, source.whole) for source in manifest.sources]
