"""All that calls Ray: the driver, which starts an actor for each worker and relays its messages, and the actor."""

import logging
import pickle
import signal
import socket
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import ray

from infer.engine.core import machine
from infer.engine.core.child_process import Channel
from infer.engine.core.errors import Refusal
from infer.engine.core.threads import exit_process, start_thread
from infer.jobs.workers.inbox import Inbox, size_of
from infer.jobs.workers.messages import Exited, Loading, Placed, Post
from infer.jobs.workers.placement import Placement, physical_cores, reserve
from infer.jobs.workers.process import ProcessWorker
from infer.jobs.workers.ray.client import Connect, KillActor, Relay, Stacks, StartActor
from infer.jobs.workers.ray.model_transfer import Gap, ModelFiles, Transfer, pack

_CONNECT_WITHIN = 10.0  # seconds
_LONGEST_WAIT = 0.25  # seconds, so that the engine's output is passed on even while it says nothing


def run_driver(job: Channel) -> None:
    """The driver's process."""
    inbox = job.receive_in_background()
    wanted: Connect = inbox.get()
    try:
        _connect(wanted.address)
        nodes = [node["Resources"] for node in _live_nodes()]
        reservation = reserve(nodes, wanted.workers, wanted.device, wanted.gpus_each)
    except Refusal as refusal:
        job.send(refusal)
        return
    job.send(reservation)
    remote: Any = ray.remote(EngineActor)
    actor_class = remote.options(
        **reservation.resources, max_concurrency=4, max_restarts=0, scheduling_strategy="SPREAD"
    )
    links: dict[int, _ActorLink] = {}
    while True:
        match message := inbox.get():
            case StartActor(actor):
                links[actor] = _ActorLink(actor_class.remote(), message, job.send)
            case Relay(actor, data) if actor in links:
                links[actor].outbox.put(data)
            case Stacks(actor) if actor in links:
                _in_a_thread(links[actor].send_stacks)
            case KillActor(actor):
                _in_a_thread(links.pop(actor).close)


def _connect(address: str) -> None:
    try:
        if address != "auto":  # Ray itself would go on trying for minutes
            name, _, port = address.rpartition(":")
            socket.create_connection((name.strip("[]"), int(port)), _CONNECT_WITHIN).close()
        ray.init(address, logging_level=logging.WARNING, log_to_driver=False)
    except Exception as error:
        traceback.print_exc()
        raise Refusal(
            f"cannot reach a Ray cluster at {address}: {' '.join(str(error).split())[:300].rstrip('.')}. Give the "
            "address that `ray start --head` printed, and run the job on one of the cluster's machines"
        ) from None
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Ray has installed a handler, but only the job may act on it


class _ActorLink:
    """The driver's link to one actor. Each direction has one call in flight at a time, so messages keep their order."""

    def __init__(self, actor: Any, request: StartActor, send: Post) -> None:
        self.outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._actor = actor
        self._request = request
        self._send = send
        _in_a_thread(self._run)

    def send_stacks(self) -> None:
        with suppress(ray.exceptions.RayError):
            self._send(Stacks(self._request.actor, ray.get(self._actor.stacks.remote())))

    def close(self) -> None:
        self.outbox.put(None)
        ray.kill(self._actor)

    def _run(self) -> None:
        try:
            self._start()
            _in_a_thread(self._send_all)
            while True:
                data, output = ray.get(self._actor.receive.remote())
                self._log(output)
                if data:
                    self._send(Relay(self._request.actor, data))
        except Refusal as refusal:
            self._post(refusal)
        except Exception as error:
            self._log(traceback.format_exc().encode())
            self._post(Exited(_how_it_ended(error)))

    def _start(self) -> None:
        node, release = ray.get(self._actor.address_and_release.remote())
        self._post(Placed(node, None))
        ours = _installed_release()
        if release != ours:
            raise Refusal(f"{node} has infer {release}, and this is {ours}. Install the same on every node")
        loader, needed = pack(self._request.loader)
        for files in needed:
            try:
                self._copy_to_node(files)
            except OSError as error:
                problem = getattr(error, "cause", error)
                raise Refusal(
                    f"cannot copy {files.origin} to {node}: {problem}. INFER_CACHE_DIR on the node says where it goes"
                ) from None
        ray.get(self._actor.start.remote(loader))

    def _copy_to_node(self, files: ModelFiles) -> None:
        reported, piece = 0, b""
        while gap := ray.get(self._actor.accept.remote(files, piece)):
            if gap.done != reported:
                self._post(Loading(reported := gap.done, files.size, copying=True))
            piece = files.piece_at(gap.done) if gap.is_ours else b""
            time.sleep(0 if gap.is_ours else 0.2)
        self._post(Loading(0, 0))

    def _send_all(self) -> None:
        """A call that failed may have run, so it cannot be retried. The actor is killed, and `_run` reports that."""
        try:
            while (data := self.outbox.get()) is not None:
                ray.get(self._actor.send.remote(data))
        except ray.exceptions.RayError:
            ray.kill(self._actor)

    def _post(self, message: object) -> None:
        self._send(Relay(self._request.actor, pickle.dumps([message])))

    def _log(self, output: bytes) -> None:
        if output:
            with suppress(OSError), self._request.log.open("ab") as file:
                file.write(output)


def _how_it_ended(error: Exception) -> str:
    if "ModuleNotFoundError" in str(error):
        return "its node cannot import infer: install it on every node"
    if isinstance(error, ray.exceptions.RayActorError):
        return "Ray has lost its actor or its node"
    return str(error).strip().rpartition("\n")[2][:300] or type(error).__name__


def _in_a_thread(work: Callable[[], None]) -> None:
    """What it does not handle ends the driver, and so the run."""
    start_thread(work.__name__, work, on_death=exit_process)


class EngineActor:
    """Holds a worker's share of a node, and runs the same engine process there that a local worker would."""

    def __init__(self) -> None:
        self._inbox = Inbox[object]()
        self._transfers: dict[ModelFiles, Transfer] = {}
        # It has no name, so nothing is left behind however the actor ends.
        self._output = tempfile.TemporaryFile()  # noqa: SIM115

    def address_and_release(self) -> tuple[str, str]:
        return _node()["NodeManagerAddress"], _installed_release()

    def accept(self, files: ModelFiles, piece: bytes) -> Gap | None:
        """Stores the piece that was last asked for. Returns None once the node has all the files."""
        if files not in self._transfers:
            self._transfers[files] = Transfer(files)
        return self._transfers[files].accept(piece)

    def start(self, loader: bytes) -> None:
        log = Path(f"/proc/self/fd/{self._output.fileno()}")
        self._worker = ProcessWorker(_own_placement(), pickle.loads(loader), log, self._post)

    def send(self, data: bytes) -> None:
        self._worker.send_pickled(data)

    def receive(self) -> tuple[bytes, bytes]:
        """The engine's messages, and what it has printed."""
        messages = self._inbox.drain(_LONGEST_WAIT)
        return pickle.dumps(messages, pickle.HIGHEST_PROTOCOL) if messages else b"", self._output.read()

    def stacks(self) -> str:
        return self._worker.stacks()

    def _post(self, message: object) -> None:
        self._inbox.put(message, size_of(message))


def _installed_release() -> str:
    try:
        return metadata.version("infer-batch")
    except metadata.PackageNotFoundError:
        return "from a checkout"


def _live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


def _node() -> dict[str, Any]:
    return next(node for node in _live_nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())


def _own_placement() -> Placement:
    """The actor's share of the node's cores and memory is its share of the node's GPUs, or else of its CPUs."""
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
