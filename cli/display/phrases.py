"""A live job's status in words, shared by the dashboard, the log and `infer status`."""

import math
from collections import Counter
from itertools import groupby

from infer.cli.display.figures import compact, duration, plural, printable, rate, share, shorten, size
from infer.jobs.core.status import GENERATING, Limit, LongRow, Status, WorkerStatus

LIMITS: dict[Limit, tuple[str, str]] = {
    "compute": ("compute", "the device is kept busy"),
    "kv_cache": ("the KV cache", "it is full, so rows wait for room"),
    "input": ("input", "the device waits for rows to be read"),
    "tail": ("the tail", "only the last rows are left"),
}
RECENT_RATES = 5


def is_live(status: Status) -> bool:
    return status.state in ("running", "stalled")


def is_generating(status: Status) -> bool:
    return status.phase in (GENERATING, None)


def share_done(status: Status) -> float:
    """The whole is kept for a job whose output is complete."""
    return 1.0 if status.state == "finished" else min(share(status.progress, 1), 0.999)


def percent_done(status: Status) -> str:
    return f"{math.floor(share_done(status) * 1000 + 1e-6) / 10:.1f}%"


def estimate(status: Status) -> str:
    if status.state == "stalled" or status.eta_seconds is None or not math.isfinite(status.eta_seconds):
        return "no estimate"
    return f"about {duration(max(status.eta_seconds, 1))} left"


def stall(status: Status) -> str:
    return f"stalled for {duration(status.stalled_seconds)}"


def device(status: Status) -> str:
    parts = [status.device, status.dtype, status.kernels and f"{status.kernels} kernels"]
    return printable(", ".join(filter(None, parts)))


def model_and_device(status: Status) -> str:
    return printable(status.model) + (f" on {device(status)}" if status.device else "")


def phase_name(status: Status) -> str:
    return printable(status.phase or GENERATING)


def phase_amount(status: Status) -> str:
    """Such as "120 of 272 tensors"; empty for a phase that counts nothing."""
    amounts = [status.phase_done, status.phase_total] if status.phase_total else [status.phase_done]
    if not any(amounts):
        return ""
    if status.phase_unit == "bytes":
        return " of ".join(map(size, amounts))
    return f"{' of '.join(f'{amount:,}' for amount in amounts)} {status.phase_unit}".rstrip()


def phase(status: Status) -> str:
    return ": ".join(filter(None, [phase_name(status), phase_amount(status)]))


def row_counts(status: Status) -> str:
    return (
        f"{status.queued:,} queued, {status.running:,} running, {status.swapped:,} swapped, "
        f"{status.finished:,} finished, {plural(status.errors, 'error')}"
    )


def recent_rate(history: list[float]) -> str:
    """A mean of the last few, because prompts come in bursts."""
    recent = history[-RECENT_RATES:]
    return rate(sum(recent) / len(recent) if recent else 0)


def rates(status: Status) -> str:
    return f"{recent_rate(status.prompt_rates)} prompt + {recent_rate(status.output_rates)} output tok/s"


def at_once(status: Status) -> str:
    return f"{plural(status.running_sequences, 'sequence')} at once"


def space_used(used: int, total: int) -> str:
    return f"{compact(used)} of {compact(total)} tokens" if total else "none"


def row_name(row: LongRow) -> str:
    return f"index {row.index}" if row.id is None else f"id {shorten(printable(str(row.id)[:100]), 60)}"


def long_row(row: LongRow) -> str:
    return f"{row_name(row)}, {row.tokens:,} of {row.cap:,} tokens, {duration(row.seconds)}"


def worker_states(status: Status) -> str:
    """Such as "8 workers: 7 working, 1 loading"."""
    counts = Counter(worker.state for worker in status.workers).most_common()
    return f"{plural(len(status.workers), 'worker')}: {', '.join(f'{count} {state}' for state, count in counts)}"


def worker_name(worker: WorkerStatus) -> str:
    return f"{worker.number}: {printable(worker.place or 'no machine')}"


def worker_line(worker: WorkerStatus) -> str:
    parts = [worker.state, f"{worker.running_sequences:,} of {plural(worker.sequences, 'sequence')} running"]
    parts += [f"{rate(worker.tokens_per_second)} tok/s"]
    parts += [f"KV cache {share(worker.kv_used_tokens, worker.kv_total_tokens):.0%} used"]
    parts += [plural(worker.restarts, "restart")] if worker.restarts else []
    return f"{worker_name(worker)} | {', '.join(parts)}"


def shard_states(status: Status) -> str:
    """Such as "5 of 8 finished, 1 running; missing: 3,6"."""
    running, missing = len(status.running_shards), status.missing_shards
    states = f"{(status.shards or 0) - running - len(missing):,} of {status.shards:,} finished"
    return (
        states + (f", {running:,} running" if running else "") + (f"; missing: {task_list(missing)}" if missing else "")
    )


def task_list(numbers: list[int]) -> str:
    """As `sbatch --array` takes them: 0,1,4-9."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 4 else ",".join(map(str, run)) for run in runs)


def progress_line(status: Status) -> str:
    """The log's periodic line."""
    parts = [stall(status)] if status.state == "stalled" else []
    if not is_generating(status):
        return " | ".join([*parts, phase(status), *([row_counts(status)] if status.total else [])])
    parts += [f"{percent_done(status)}, {estimate(status)}", row_counts(status), rates(status), at_once(status)]
    if len(status.workers) > 1:
        parts.append(worker_states(status))
    if status.shards:
        parts.append(f"shards: {shard_states(status)}")
    if status.limited_by:
        parts.append(f"limited by {LIMITS[status.limited_by][0]}")
    if status.longest_running and (status.limited_by == "tail" or status.state == "stalled"):
        parts.append(f"longest: {long_row(status.longest_running[0])}")
    return " | ".join(parts)


def live_lines(status: Status) -> list[str]:
    """The dashboard's figures as plain text, but for the model and the row counts."""
    lines = [
        f"State: {stall(status) if status.state == 'stalled' else status.state}, {phase(status)}",
        f"Progress: {percent_done(status)} after {duration(status.run_seconds)}, {estimate(status)}",
        f"Speed: {rates(status)}, {at_once(status)}",
        f"KV cache: {space_used(status.kv_used_tokens, status.kv_total_tokens)}",
        f"Swap: {space_used(status.swap_used_tokens, status.swap_total_tokens)}",
    ]
    if status.limited_by:
        lines.append(f"Limited by {': '.join(LIMITS[status.limited_by])}")
    if len(status.workers) > 1:
        lines += [worker_states(status), *(f"  {worker_line(worker)}" for worker in status.workers)]
    if status.shards:
        lines += [
            f"Shards: {shard_states(status)}",
            *(f"  {printable(line)}" for line in (status.message or "").splitlines()),
        ]
    if status.longest_running:
        lines += ["Longest running:", *(f"  {long_row(row)}" for row in status.longest_running)]
    return lines
