"""Everything that needs a GPU, offline and within a time limit: the tests, each kernel's speed, and whole jobs.

    make gpu-check
    python benchmarks/gpu_check.py [--minutes 7.5] [--scale 10] [--tiny]

Each part is a process of its own and prints as it goes, so one that hangs or runs out of time costs only its own rest.
--tiny runs the same code on a model of a few thousand weights, with or without a GPU. Its figures mean nothing.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
TESTS = [
    *(f"tests/kernels/triton/test_{name}.py" for name in ("attention", "row_kernels")),
    "tests/engine/test_gpu.py",
    "tests/engine/runner/test_swaps.py",
]
REFUSED = 2  # gpu_jobs.py's exit code for a model that the card cannot hold

Times = dict[str, dict[str, Any]]
"""gpu_jobs.py's lines, by workload."""


class Clock:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._end = seconds, time.monotonic() + seconds

    def run(self, share: float, *arguments: object, output: Any = None) -> int | None:
        """Python's exit code, or None if it was stopped after this share of all the time, or at the end of it."""
        process = subprocess.Popen(
            [sys.executable, "-u", *map(str, arguments)], cwd=HERE.parent, stdout=output, start_new_session=True
        )
        try:
            return process.wait(max(0, min(share * self._seconds, self._end - time.monotonic())))
        except subprocess.TimeoutExpired:
            print(f"{' '.join(map(str, arguments))} ran out of time", flush=True)
            return None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # vLLM and pytest have children, which would keep the GPU
            process.wait()


def time_jobs(clock: Clock, share: float, engine: str, model: str, scale: int) -> tuple[int | None, Times]:
    with tempfile.NamedTemporaryFile("r") as results:
        code = clock.run(share, HERE / "gpu_jobs.py", engine, model, scale, results.name, output=sys.stderr)
        return code, {line["workload"]: line for line in map(json.loads, results)}


def table(ours: Times, peer: str, theirs: Times) -> Iterator[str]:
    yield f"| workload | infer, s | output tokens/s | roofline, s (share) | {peer}, s (ratio) |\n|---|---|---|---|---|"
    for workload, line in ours.items():
        seconds, roofline, other = line["seconds"], line["roofline"], theirs.get(workload)
        beside = f"{other['seconds']:.2f} ({other['seconds'] / seconds:.2f})" if other else "did not finish"
        speed = f"{line['tokens'] / seconds:,.0f} | {roofline:.2f} ({roofline / seconds:.0%})"
        yield f"| {workload} | {seconds:.2f} | {speed} | {beside} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=7.5)
    parser.add_argument("--scale", type=int, default=10)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1", VLLM_WORKER_MULTIPROC_METHOD="spawn")  # CUDA does not survive a fork
    clock, sizes = Clock(60 * options.minutes), ["tiny"] if options.tiny else ["Llama-3.1-8B", "Llama-3.2-1B"]
    if not options.tiny and clock.run(0.1, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())") != 0:
        print("torch finds no GPU here. `infer doctor` says more, and --tiny tries this program without one")
        return REFUSED

    workers = ["--numprocesses", min(8, os.cpu_count() or 1)] if find_spec("xdist") else []
    chosen = ["-k", "beyond_32_bit"] if options.tiny else workers
    codes = {"tests": clock.run(0.35, "-m", "pytest", "-q", "-p", "no:cacheprovider", *chosen, *TESTS)}
    codes["kernels"] = clock.run(0.15, HERE / "gpu_kernels.py", sizes[0])
    scales = dict(zip(sizes, (options.scale, 5 * options.scale), strict=False))  # so that each takes some seconds
    ours = {}
    for model in sizes:
        code, ours[model] = time_jobs(clock, 0.2, "infer", model, scales[model])
        codes[model] = 0 if code == REFUSED and model != sizes[-1] else code
    peer = "vllm" if find_spec("vllm") and not options.tiny else "transformers"
    for model in (model for model in sizes if ours[model]):
        _, theirs = time_jobs(clock, 0.3, peer, model, scales[model])
        print(
            f"\n{model}'s sizes, random weights, scale {scales[model]}\n", *table(ours[model], peer, theirs), sep="\n"
        )
        sys.stdout.flush()
    failed = [part for part, code in codes.items() if code != 0]
    print(f"\nFAILED: {', '.join(failed)}" if failed else "\nAll of infer's parts passed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
