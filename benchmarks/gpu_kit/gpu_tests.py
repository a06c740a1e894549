"""An experiment that runs every test that uses a real GPU where there is one. It is also the plugin that finds them.

A test does so if it takes the fixture `gpu`, asks for the device auto or cuda, or is in a file that uses
`triton_kernels`. One that needs a package which is not installed is skipped, since a GPU's node may be offline.
"""

import inspect
import os
import re
import sys
from collections import Counter
from collections.abc import Generator, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pytest

from gpu_kit import experiment

_ASKS_FOR_A_GPU = re.compile(r"""getfixturevalue\("gpu"\)|device="(auto|cuda)"|"device": "(auto|cuda)\"""")
_MAY_HAVE_SUCH_TESTS = re.compile(rf"[(\s]gpu[,)]|triton_kernels\(|{_ASKS_FOR_A_GPU.pattern}")
_MISSING = re.compile(r"(?m)^(?:E\s+)?ModuleNotFoundError: No module named '(?!infer|support)(\w+)")
_TINY = "reached_beyond_32_bit or blocks_arrive_whole or scores_and_masks"
_MOST_WORKERS = 16  # they mostly compile
_WORKER_BYTES = 4 * 2**30  # of the card's memory


def candidate_files(tests: Path) -> Iterator[Path]:
    """Collecting the others would take time, and the job layer's packages."""
    return (path for path in sorted(tests.rglob("test_*.py")) if _MAY_HAVE_SUCH_TESTS.search(path.read_text()))


def uses_a_real_gpu(item: Any) -> bool:
    if "gpu" in item.fixturenames:
        return True
    asks = hasattr(item.module, "triton_kernels") or _ASKS_FOR_A_GPU.search(inspect.getsource(item.function))
    return bool(asks) and "simulated_gpu" not in item.fixturenames


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: Any, items: list[Any]) -> None:
    """Every test runs with its first parameters before any with its second, since time may run out."""
    seen, turns = Counter[object](), {}
    for item in filter(uses_a_real_gpu, items):
        seen[item.function] += 1
        turns[item] = seen[item.function]
    config.hook.pytest_deselected(items=[item for item in items if item not in turns])
    items[:] = sorted(turns, key=turns.__getitem__)


def pytest_runtest_teardown() -> None:
    """After a bad memory access, CUDA would fail every later test of this worker. If it exits, xdist starts another."""
    if "PYTEST_XDIST_WORKER" in os.environ and (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, Any, Any]:
    return _skipped_if_a_package_is_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, Any, Any]:
    return _skipped_if_a_package_is_missing((yield))


def _skipped_if_a_package_is_missing(report: Any) -> Any:
    if report.failed and (missing := _MISSING.search(report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (report.nodeid, 0, f"{missing[1]} is not installed")
    return report


class Tally:
    """Saves each outcome as it comes, and prints a failure at once. With xdist it is in the controller alone."""

    def __init__(self) -> None:
        self.outcomes: dict[str, str] = {}

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self._note(report, report.duration)

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self._note(report, 0)

    def _note(self, report: Any, seconds: float) -> None:
        if self.outcomes.get(report.nodeid) == report.outcome:  # as when each worker cannot collect a file
            return
        self.outcomes[report.nodeid] = report.outcome
        if report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "it is expected to fail"
            experiment.leave_out(report.nodeid, reason.removeprefix("Skipped: "))
            return
        experiment.record("test", quietly=report.passed, name=report.nodeid, outcome=report.outcome, seconds=seconds)
        if report.failed:
            print(report.longreprtext, report.capstderr, sep="\n", flush=True)


def main() -> None:
    options = ["-q", "-p", "no:cacheprovider", "-p", __spec__.name, "--tb=short", "-r", "N"]
    options += ["--continue-on-collection-errors", "--basetemp", str(Path(experiment.setting().scratch) / "pytest")]
    tiny, tally = experiment.setting().tiny, Tally()
    if find_spec("xdist"):
        fitting = min(_MOST_WORKERS, len(os.sched_getaffinity(0)), experiment.card_line()["memory"] // _WORKER_BYTES)
        options += ["--numprocesses", str(1 if tiny else max(1, fitting))]
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    code = pytest.main([*options, *["-k", _TINY] * tiny, *map(str, candidate_files(Path("tests")))], [tally])
    if code or "passed" not in tally.outcomes.values():
        experiment.fail(f"pytest ended with exit code {int(code)}" if code else "no test ran")


if __name__ == "__main__":
    main()
