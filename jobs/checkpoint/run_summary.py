"""How the last run ended. It spares `status` and a finished job the reading of the journal.

The status that a checkpoint alone can tell.
"""

from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from infer.jobs.checkpoint.folder import JobFolder, read_hint
from infer.jobs.checkpoint.journal_index import JournalIndex
from infer.jobs.checkpoint.manifest import Manifest
from infer.jobs.core.status import NEVER_QUITE, Status


@dataclass(frozen=True)
class RunSummary:
    status: Status
    output_stamp: list[int] | None  # of OUT, if it then had a record for every finished row
    stalls: int  # in a row, with no progress between them
    segments: list[str] = field(default_factory=list)  # those of a shard, by name

    @classmethod
    def read(cls, folder: JobFolder, path: Path | None = None) -> "RunSummary | None":
        with suppress(KeyError, TypeError, AttributeError):
            stored = read_hint(path or folder.ending) or {}
            status = Status.from_dict(stored["status"])
            return cls(status, stored["output_stamp"], stored["stalls"], stored.get("segments", []))
        return None

    def save(self, folder: JobFolder, path: Path | None = None) -> None:
        folder.write_json(path or folder.ending, asdict(self))


def stored_status(name: str, manifest: Manifest, ledger: JournalIndex, total: int) -> Status:
    return of_job(figures_of(ledger, total), name, manifest)


def of_job(figures: Status, name: str, manifest: Manifest) -> Status:
    """With what the job runs with."""
    pinned = manifest.pinned
    return replace(
        figures,
        output=name,
        model=manifest.model,
        revision=pinned.commit if pinned else None,
        seed=manifest.seed,
        settings=manifest.options | manifest.sampling | ({"max_model_len": pinned.context} if pinned else {}),
        dtype=manifest.dtype,
    )


def figures_of(ledger: JournalIndex, total: int) -> Status:
    totals, counters = ledger.totals, ledger.counters()
    return Status(
        output="",
        model="",
        total=total,
        queued=total - totals.rows,
        finished=totals.rows,
        errors=totals.errors,
        prompt_tokens=totals.prompt_tokens,
        computed_prompt_tokens=counters["computed_prompt_tokens"],
        completion_tokens=totals.completion_tokens + ledger.half_written_tokens(),
        swap_outs=counters["swap_outs"],
        recomputes=counters["recomputes"],
        load_seconds=float(counters["load_seconds"]),
        run_seconds=float(counters["run_seconds"]),
        progress=min(NEVER_QUITE, totals.rows / max(1, total)),
        finish_reasons=totals.finish_reasons(),
        length_limits=totals.length_limits(),
        error_codes=dict(+totals.error_codes),
        lengths=totals.length_percentiles(),
    )
