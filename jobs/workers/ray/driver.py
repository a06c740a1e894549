"""Ray's driver: it makes an actor for each worker, brings it the model, and carries its mail."""

import logging
import pickle
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import ray

from infer.engine.core.child_process import Channel
from infer.engine.core.errors import Refusal
from infer.jobs.workers.messages import Exited, Loading, Placed, Post
from infer.jobs.workers.ray import model_transfer
from infer.jobs.workers.ray.actor import EngineActor, installed_release, live_nodes
from infer.jobs.workers.ray.client import Close, Connect, Mail, Open, Opened, Stacks
from infer.jobs.workers.ray.placement import reserve

_CONNECT_WITHIN = 10.0  # seconds


def run_driver(job: Channel) -> None:
    inbox, send = job.receive_in_background(), job.send
    wanted: Connect = inbox.get()
    try:
        _connect(wanted.address)
        nodes = [node["Resources"] for node in live_nodes()]
        workers, room, resources = reserve(nodes, wanted.workers, wanted.device, wanted.gpus_each)
    except Refusal as refusal:
        send(refusal)
        return
    send(Opened(workers, room))
    remote: Any = ray.remote(EngineActor)
    hosts = remote.options(**resources, max_concurrency=4, max_restarts=0, scheduling_strategy="SPREAD")
    lines: dict[int, _Line] = {}
    while True:
        match order := inbox.get():
            case Open(actor):
                lines[actor] = _Line(hosts.remote(), order, send)
            case Mail(actor, data) if actor in lines:
                lines[actor].outbox.put(data)
            case Stacks(actor) if actor in lines:
                _in_a_thread(lines[actor].send_stacks)
            case Close(actor):
                _in_a_thread(lines.pop(actor).close)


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
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # which Ray has taken, and which is for the job to act on


class _Line:
    """To one actor. Each way has one call under way at a time, which keeps the messages in order."""

    def __init__(self, actor: Any, order: Open, send: Post) -> None:
        self.outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._actor = actor
        self._order = order
        self._send = send
        _in_a_thread(self._run)

    def send_stacks(self) -> None:
        with suppress(ray.exceptions.RayError):
            self._send(Stacks(self._order.actor, ray.get(self._actor.stacks.remote())))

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
                    self._send(Mail(self._order.actor, data))
        except Refusal as refusal:
            self._post(refusal)
        except Exception as error:
            self._log(traceback.format_exc().encode())
            self._post(Exited(_how(error)))

    def _start(self) -> None:
        node, release = ray.get(self._actor.introduce.remote())
        self._post(Placed(node, None))
        if release != installed_release():
            raise Refusal(
                f"{node} has infer {release}, and this is {installed_release()}. Install the same on every node"
            )
        loader, needed = model_transfer.pack(self._order.loader)
        for parcel in needed:
            try:
                self._deliver(parcel)
            except OSError as error:
                problem = getattr(error, "cause", error)
                raise Refusal(
                    f"cannot copy {parcel.origin} to {node}: {problem}. INFER_CACHE_DIR on the node says where it goes"
                ) from None
        ray.get(self._actor.start.remote(loader))

    def _deliver(self, parcel: model_transfer.ModelFiles) -> None:
        told, piece = 0, b""
        while gap := ray.get(self._actor.accept.remote(parcel, piece)):
            if gap.done != told:
                self._post(Loading(told := gap.done, parcel.size, copying=True))
            piece = parcel.piece_at(gap.done) if gap.is_ours else b""
            time.sleep(0 if gap.is_ours else 0.2)
        self._post(Loading(0, 0))

    def _send_all(self) -> None:
        """A call that has failed may have run, so it cannot be repeated. The actor goes, and that is reported."""
        try:
            while (data := self.outbox.get()) is not None:
                ray.get(self._actor.send.remote(data))
        except ray.exceptions.RayError:
            ray.kill(self._actor)

    def _post(self, message: object) -> None:
        self._send(Mail(self._order.actor, pickle.dumps([message])))

    def _log(self, output: bytes) -> None:
        if output:
            with suppress(OSError), self._order.log.open("ab") as file:
                file.write(output)


def _how(error: Exception) -> str:
    if "ModuleNotFoundError" in str(error):
        return "its node cannot import infer: install it on every node"
    if isinstance(error, ray.exceptions.RayActorError):
        return "Ray has lost its actor or its node"
    return str(error).strip().rpartition("\n")[2][:300] or type(error).__name__


def _in_a_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, daemon=True).start()
