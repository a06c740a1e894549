"""The actor. It holds a worker's share of a node, and runs the same engine's process there that one machine would."""

import pickle
import tempfile
from importlib import metadata
from pathlib import Path
from queue import Queue
from typing import Any

import ray

from infer.engine.core import machine
from infer.jobs.workers.placement import Placement, physical_cores
from infer.jobs.workers.process import ProcessWorker, drain
from infer.jobs.workers.ray.model_transfer import Gap, ModelFiles, Transfer

_LONGEST_WAIT = 0.25  # seconds, so that the engine's output is passed on even while it says nothing


class EngineActor:
    def __init__(self) -> None:
        self._inbox: Queue[object] = Queue()
        self._deliveries: dict[ModelFiles, Transfer] = {}
        # It has no name, so nothing is left behind however the actor ends.
        self._output = tempfile.TemporaryFile()  # noqa: SIM115

    def introduce(self) -> tuple[str, str]:
        return _node()["NodeManagerAddress"], installed_release()

    def accept(self, parcel: ModelFiles, piece: bytes) -> Gap | None:
        """Takes the piece that was last asked for, and says what is still lacking."""
        if parcel not in self._deliveries:
            self._deliveries[parcel] = Transfer(parcel)
        return self._deliveries[parcel].accept(piece)

    def start(self, loader: bytes) -> None:
        log = Path(f"/proc/self/fd/{self._output.fileno()}")
        self._worker = ProcessWorker(_seat(), pickle.loads(loader), log, self._inbox.put)

    def send(self, data: bytes) -> None:
        self._worker.send_pickled(data)

    def receive(self) -> tuple[bytes, bytes]:
        """The engine's messages, and what it has printed."""
        messages = drain(self._inbox, _LONGEST_WAIT)
        return pickle.dumps(messages, pickle.HIGHEST_PROTOCOL) if messages else b"", self._output.read()

    def stacks(self) -> str:
        return self._worker.stacks()


def installed_release() -> str:
    try:
        return metadata.version("infer-batch")
    except metadata.PackageNotFoundError:
        return "from a checkout"


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


def _node() -> dict[str, Any]:
    return next(node for node in live_nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())


def _seat() -> Placement:
    """Its share of the node's cores and memory is its share of what Ray was asked for."""
    context: Any = ray.get_runtime_context()
    own, gpus = context.get_assigned_resources(), tuple(context.get_accelerator_ids().get("GPU", ()))
    node, resource = _node(), "GPU" if gpus else "CPU"
    share = own[resource] / node["Resources"][resource]
    threads = min(len(physical_cores()), machine.usable_cores()) * share
    return Placement(
        gpus=gpus,
        threads=max(1, int(threads if gpus else min(threads, own["CPU"]))),
        memory=max(1, int(machine.free_memory() * share)),
        node=node["NodeManagerAddress"],
    )
