"""A sharded job's status, as the sum of its shards'. It reads their files by name: on NFS a listing may be stale."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path
from typing import Any

from infer.engine.core.wording import plural
from infer.jobs.checkpoint.checkpoint import RunSummary, stamp_of_segments, with_config
from infer.jobs.checkpoint.folder import JobFolder, ShardFolder
from infer.jobs.checkpoint.journal import assigned_rows
from infer.jobs.checkpoint.journal_index import JournalIndex
from infer.jobs.checkpoint.lease import Heartbeat
from infer.jobs.checkpoint.manifest import Manifest, Partition
from infer.jobs.checkpoint.pace import Pace, seconds_left
from infer.jobs.checkpoint.row_set import RowSet
from infer.jobs.core import atomic_files
from infer.jobs.core.options import MOST_SHARDS
from infer.jobs.core.status import GENERATING, NEVER_QUITE, Status

_SUMS = (
    *("total", "queued", "running", "swapped", "finished", "errors", "running_sequences"),
    *("empty_answers", "truncated_rows"),
    *("prompt_tokens", "computed_prompt_tokens", "completion_tokens", "swap_outs", "recomputes"),
    *("load_seconds", "run_seconds", "kv_used_tokens", "kv_total_tokens", "swap_used_tokens", "swap_total_tokens"),
)
_COUNTS = ("finish_reasons", "length_limits", "error_codes")
_PHASE = ("state", "stalled_seconds", "phase", "phase_done", "phase_total", "phase_unit")
_MOST_REASONS = 5
_NOT_STARTED = "it has not started"


def shard_folders(folder: JobFolder, manifest: Manifest) -> list[ShardFolder]:
    """Those of the present partition, if there is one."""
    if not (partition := manifest.runs.partition):
        return []
    atomic_files.look_again(folder.shards / partition.names[0])
    return [ShardFolder(folder, partition.names, number) for number in range(len(partition.sizes))]


def job_summary(folder: JobFolder, manifest: Manifest) -> RunSummary | None:
    """Unless it is older than the partition: a shard that lost its lease may merge while another adds rows."""
    summary, partition = RunSummary.read(folder.summary), manifest.runs.partition
    return None if summary and partition and summary.status.finished < partition.rows else summary


def summaries_if_all_finished(folder: JobFolder, manifest: Manifest) -> list[RunSummary] | None:
    """A shard with no rows need never run. The last are looked at first, as they are the likeliest to be at work."""
    if not (partition := manifest.runs.partition):
        return None
    summaries = []
    for own, size in reversed(list(zip(shard_folders(folder, manifest), partition.sizes, strict=True))):
        if summary := RunSummary.read(own.summary):
            summaries.append(summary)
        if size > (summary.status.finished if summary else 0):
            return None
    return summaries


def records_made(folder: JobFolder, manifest: Manifest) -> int:
    """By the shards and before them, as far as their summaries tell."""
    return sum(summary.status.finished for summary in _summaries(folder, manifest))


def named_segments(folder: JobFolder, manifest: Manifest) -> list[Path]:
    """Those that hold these records."""
    return [folder.journal / name for summary in _summaries(folder, manifest) for name in summary.segments]


def _summaries(folder: JobFolder, manifest: Manifest) -> Iterator[RunSummary]:
    if partition := manifest.runs.partition:
        paths = [folder.summary_before(partition.names[0]), *(own.summary for own in shard_folders(folder, manifest))]
        yield from filter(None, map(RunSummary.read, paths))


def job_status(folder: JobFolder, manifest: Manifest, partition: Partition, leader: Status | None) -> Status:
    """Of a job whose output has yet to be merged. `leader` is of a shard that is partitioning or merging."""
    journal, folders = folder.segments(manifest.runs.generation), shard_folders(folder, manifest)
    parts = [shard_status(own, size, journal) for own, size in zip(folders, partition.sizes, strict=True)]
    live = {number: part for number, part in enumerate(parts) if part.state in ("running", "stalled")}
    missing = {number: part for number, part in enumerate(parts) if part.state in ("stopped", "failed")}
    before = RunSummary.read(folder.summary_before(partition.names[0]))
    status = replace(
        with_config(_sum([*parts, before.status] if before else parts), folder, manifest.config),
        state="failed" if any(part.state == "failed" for part in parts) else "stopped",
        message=_reasons(missing) if missing else None if live else "no shard has assembled the results",
        shards=len(parts),
        running_shards=list(live),
        missing_shards=list(missing),
    )
    if live:
        return _with_live(status, list(live.values()), bool(missing))
    if leader:
        return busy_with(status, leader)
    if lost := sum(map(_lost_records, folders)):
        message = (
            f"the checkpoint is damaged: the journal has lost {lost:,} of the shards' records. "
            "Resume the job without --shard to make up the loss"
        )
        return replace(status, finished=status.finished - lost, queued=status.queued + lost, message=message)
    borrowed = Pace.of_any_run(folder)
    estimates = (seconds_left(part, Pace.read(folders[number].pace), borrowed) for number, part in missing.items())
    return replace(status, eta_seconds=max(filter(None, estimates), default=None))


def _lost_records(own: ShardFolder) -> int:
    """It reads the shard's segments only if they have been touched since its summary was written."""
    if not (summary := RunSummary.read(own.summary)):
        return 0
    paths = [path for name in summary.segments if (path := own.journal / name).exists()]
    if summary.journal_stamp == stamp_of_segments(paths) or assigned_rows(own.assignments) is None:
        return 0
    kept = _replayed(tuple(own.assignments), tuple((path, path.stat().st_mtime_ns) for path in paths))
    return max(0, summary.status.finished - kept.finished)


def busy_with(status: Status, shard: Status) -> Status:
    """The job's figures, and the shard's phase."""
    phase: dict[str, Any] = {name: getattr(shard, name) for name in _PHASE}
    return replace(status, **phase, shard=None, message=None, progress=min(NEVER_QUITE, status.progress))


def shard_status(own: ShardFolder, size: int, journal: list[Path]) -> Status:
    """`journal` has the whole job's segments."""
    heartbeat = Heartbeat.read(own)
    if heartbeat and heartbeat.alive:
        status = heartbeat.live_status()
    elif summary := RunSummary.read(own.summary):
        status = summary.status
        if status.state == "finished":
            status = replace(status, state="stopped", message="it has been dealt more rows since it finished")
        if status.finished == size:
            status = replace(status, state="finished", message=None, stalled_seconds=0.0)
    else:  # its records may be all there, but only its next run can say so to the others
        segments = tuple((path, path.stat().st_size) for path in journal if own.tag in path.name)
        message = heartbeat.cause_of_death if heartbeat else "its last run left no word" if segments else _NOT_STARTED
        status = _replayed(tuple(own.assignments), segments)
        status = replace(status, state="stopped", message=message) if size else replace(status, state="finished")
    done = size if status.state == "finished" else status.progress * min(size, status.total)
    queued = size - status.finished - status.running - status.swapped
    return replace(status, shard=str(own.shard), total=size, queued=queued, progress=done / size if size else 1.0)


@lru_cache(MOST_SHARDS)  # for `status --watch`. The numbers are there to make the key
def _replayed(assignments: tuple[Path, ...], segments: tuple[tuple[Path, int], ...]) -> Status:
    if (rows := assigned_rows(assignments)) is None:
        assignments, rows = (), RowSet([])
    index = JournalIndex.replay([*assignments, *(path for path, _ in segments)], rows=rows)
    index.close()
    return index.status(len(rows))


def _sum(parts: list[Status]) -> Status:
    sums: dict[str, Any] = {name: sum(getattr(part, name) for part in parts) for name in _SUMS}
    sums |= {name: dict(sum((Counter(getattr(part, name)) for part in parts), Counter[str]())) for name in _COUNTS}
    done = sum(max(part.finished, part.progress * part.total) for part in parts)
    longest = [part.lengths["max"] for part in parts if part.lengths]  # percentiles do not add up
    return Status(
        "",
        "",
        **sums,
        progress=min(NEVER_QUITE, done / max(1, sums["total"])),
        lengths={"max": max(longest)} if longest else {},
        device=_commonest(part.device for part in parts),
        kernels=_commonest(part.kernels for part in parts),
    )


def _with_live(status: Status, live: list[Status], some_missing: bool) -> Status:
    leading = min(live, key=lambda part: (part.stalled_seconds, part.phase != GENERATING))
    estimates = [part.eta_seconds for part in live if part.eta_seconds is not None]
    rows = [row for part in live for row in part.longest_running]
    return replace(
        busy_with(status, leading),
        message=status.message,
        eta_seconds=max(estimates) if estimates and not some_missing else None,
        prompt_rates=_added([part.prompt_rates for part in live]),
        output_rates=_added([part.output_rates for part in live]),
        limited_by=_commonest(part.limited_by for part in live),
        longest_running=sorted(rows, key=lambda row: -row.seconds)[:5],
    )


def _reasons(missing: dict[int, Status]) -> str:
    """Why shards that have run are not finished, failures first."""
    ran = sorted(
        (part.state != "failed", n, part.message) for n, part in missing.items() if part.message != _NOT_STARTED
    )
    lines = [f"shard {number}: {message}" for _, number, message in ran[:_MOST_REASONS]]
    if len(ran) > _MOST_REASONS:
        lines.append(f"and {plural(len(ran) - _MOST_REASONS, 'more has', 'more have')} stopped")
    if unstarted := len(missing) - len(ran):
        lines.append(f"{plural(unstarted, 'of the shards has', 'of the shards have')} not started")
    return "\n".join(lines)


def _added(histories: list[list[float]]) -> list[float]:
    """They end together."""
    return [sum(rates) for rates in zip_longest(*map(reversed, histories), fillvalue=0.0)][::-1]


def _commonest(values: Iterable[Any]) -> Any:
    return next((value for value, _ in Counter(filter(None, values)).most_common(1)), None)
