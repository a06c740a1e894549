"""Divides the GPUs, cores and memory of a machine or a Ray cluster among workers, without importing torch."""

import os
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from infer.engine.core import machine
from infer.engine.core.errors import Refusal
from infer.engine.core.gpu_driver import Card, chosen_gpus, visibility_variable
from infer.engine.core.torch_builds import checked_driver, installed_build
from infer.engine.core.wording import plural

Gpus = dict[str, Card]
"""In CUDA's order, by the names that CUDA_VISIBLE_DEVICES takes."""


class Placement(NamedTuple):
    """What one worker may use. A field that is left empty sets no limit beyond the job's own."""

    gpus: tuple[str, ...] = ()  # as CUDA_VISIBLE_DEVICES names them
    cores: tuple[int, ...] = ()
    threads: int | None = None
    memory: int | None = None  # bytes
    node: str | None = None  # in a cluster

    @property
    def name(self) -> str:
        return f"{self.node}, {self._part()}" if self.node else self._part()

    def _part(self) -> str:
        if self.gpus:
            return f"GPU {','.join(gpu[:12] for gpu in self.gpus)}"
        if self.cores:
            return f"core{'s' * (len(self.cores) > 1)} {_ranges(self.cores)}"
        return plural(self.threads, "thread") if self.threads else "this machine"

    def environment(self) -> dict[str, str]:
        values = {
            **dict.fromkeys(("CUDA_VISIBLE_DEVICES", visibility_variable()), ",".join(self.gpus)),
            "OMP_NUM_THREADS": self.threads,
            "MKL_NUM_THREADS": self.threads,  # in torch, it overrides OMP_NUM_THREADS
            machine.MEMORY_VARIABLE: self.memory,
        }
        return {name: str(value) for name, value in values.items() if value}


def local_placements(workers: int | None, device: str, gpus_each: int, found: Gpus | None = None) -> list[Placement]:
    """One for each worker on this machine. By default there are as many workers as the GPUs allow, or else one.

    `found` is from `usable_gpus`, for a caller that has already asked the driver.
    """
    if ":" in device and (workers or 1) > 1:
        raise Refusal(
            f"--device {device} is one GPU, and --workers is {workers}. Leave --device out, and choose the GPUs "
            "with CUDA_VISIBLE_DEVICES"
        )
    gpus = list(usable_gpus(device) if found is None else found)
    if 0 < len(gpus) < gpus_each:
        raise Refusal(
            f"--tensor-parallel-size {gpus_each} needs {gpus_each} GPUs, and CUDA sees {len(gpus)}. Lower it, or "
            "check CUDA_VISIBLE_DEVICES"
        )
    count = workers or len(gpus) // gpus_each
    if count <= 1 or ":" in device:
        return [Placement()]
    if (gpus or device == "cuda") and count * gpus_each > len(gpus):
        raise Refusal(
            f"--workers {count} needs {count * gpus_each} GPUs, and CUDA sees {len(gpus)}. Lower it, check "
            "CUDA_VISIBLE_DEVICES, or add --device cpu"
        )
    cores, memory = physical_cores(), max(1, machine.free_memory() // count)
    threads, placements = _usable_threads(len(cores)), []
    for number in range(count):
        own_cores = cores[len(cores) * number // count : len(cores) * (number + 1) // count]
        is_pinned = not gpus and count <= len(cores)
        placements.append(
            Placement(
                gpus=tuple(gpus[number * gpus_each : (number + 1) * gpus_each]),
                cores=tuple(sorted(cpu for core in own_cores for cpu in core)) if is_pinned else (),
                threads=max(1, len(own_cores) * threads // len(cores)),
                memory=memory,
            )
        )
    return placements


class Reservation(NamedTuple):
    workers: int
    room: int  # for how many there is room now. The rest wait, which is what makes a cluster scale up
    resources: dict[str, int]  # what each asks of Ray


def reserve(nodes: list[dict[str, float]], workers: int | None, device: str, gpus_each: int) -> Reservation:
    """On a cluster: a worker to a GPU. Without GPUs, one to a node, or `workers` with as many cores each as fit."""

    def room_for(resource: str, each: int) -> int:
        return sum(int(node.get(resource, 0)) // each for node in nodes)

    if ":" in device:
        raise Refusal(f"--device {device} cannot be used with --ray, which chooses the GPUs. Leave it out")
    if device == "cuda" or (device == "auto" and room_for("GPU", 1)):
        room, resources = room_for("GPU", gpus_each), {"num_gpus": gpus_each, "num_cpus": 0}
        needed = f"{gpus_each} GPUs" if gpus_each > 1 else "a GPU"
    else:
        sizes = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
        choices = range(1, max(sizes, default=0) + 1)
        cores = max((each for each in choices if room_for("CPU", each) >= (workers or len(sizes))), default=1)
        room, resources = room_for("CPU", cores), {"num_cpus": cores}
        needed = "a core"
    if not (workers or room):
        raise Refusal(f"no node of the Ray cluster has {needed}. Add one, or give --workers N to wait for them")
    return Reservation(workers or room, room, resources)


def _usable_threads(cores: int) -> int:
    """The threads of all workers together."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    return int(chosen) if chosen.isdigit() and int(chosen) else min(cores, machine.usable_cores())


def physical_cores(root: Path = Path("/sys/devices/system/cpu")) -> list[list[int]]:
    """The hardware threads of each core that this process may use, socket by socket."""
    cores: dict[tuple[int, int], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        key = -1, cpu
        with suppress(OSError, ValueError):
            topology = root / f"cpu{cpu}/topology"
            key = int((topology / "physical_package_id").read_text()), int((topology / "core_id").read_text())
        cores.setdefault(key, []).append(cpu)
    return [cores[key] for key in sorted(cores)]


def _ranges(numbers: tuple[int, ...]) -> str:
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def usable_gpus(device: str) -> Gpus:
    """If torch cannot use them, the job is refused here, once."""
    build = installed_build()
    if device == "cpu" or (device == "auto" and not build.is_for_gpus):  # in the second case the engine warns
        return {}
    cards = checked_driver(build).cards
    if not (cards and (names := chosen_gpus())):
        return {str(number): card for number, card in enumerate(cards)}
    if all(map(is_mig, names)):  # the driver shows one process only the first instance, but each worker is a process
        return dict.fromkeys(names, cards[0]._replace(memory=0)) | {names[0]: cards[0]}
    return dict(zip(names, cards, strict=False))


def is_mig(gpu: str) -> bool:
    return gpu.startswith("MIG-")
