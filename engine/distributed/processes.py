"""The processes of the tensor-parallel ranks after the first. They die with the leader, and it with any of them."""

import os
import pickle
import tempfile
import time
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from infer.engine.core.child_process import Channel, ChildProcess, describe_exit
from infer.engine.core.errors import Refusal
from infer.engine.distributed.rank import Rank

_WAIT_FOR_THE_CAUSE = 2.0  # seconds


class RankFailure(Exception):
    """The ranks are out of step for good, and only new ones can go on."""


class Followers:
    """The leader's handle on ranks 1 to `count`."""

    def __init__(self, count: int) -> None:
        # The ranks' rendezvous. It has no name, so nothing is left behind, and the same descriptor in every rank.
        self._rendezvous = tempfile.TemporaryFile()  # noqa: SIM115
        self.meeting_file = f"/proc/self/fd/{self._rendezvous.fileno()}"
        self._closed = False
        self._children: list[ChildProcess] = []
        for rank in range(1, count + 1):
            on_exit = partial(self._on_exit, rank)
            child = ChildProcess(f"{__name__}:run_follower", pass_fds=[self._rendezvous.fileno()], on_exit=on_exit)
            child.channel.send(rank)
            self._children.append(child)

    def tell(self, message: object) -> None:
        """Broadcasts it. This is on every step's path, so it is pickled once and no thread comes between."""
        pickled = pickle.dumps(message)
        try:
            for child in self._children:
                child.channel.send_pickled(pickled)
        except OSError as error:
            self.fail(error)

    def hear(self) -> list[Any]:
        """Gathers an answer from each, and raises any that is a Refusal."""
        try:
            answers = [child.channel.receive() for child in self._children]
        except EOFError as error:
            self.fail(error)
        for answer in answers:
            if isinstance(answer, Refusal):
                raise answer
        return answers

    def fail(self, error: Exception) -> NoReturn:
        """If a rank's death caused the error, `_on_exit` ends this process during the wait, and names the rank."""
        time.sleep(_WAIT_FOR_THE_CAUSE)
        raise RankFailure(f"rank 0 failed: {' '.join(str(error).split())}") from error

    def close(self) -> None:
        self._closed = True
        for child in self._children:
            child.kill()
            child.channel.close()
        self._rendezvous.close()

    def _on_exit(self, rank: int, code: int) -> None:
        if not self._closed:  # the leader may be waiting for the rank inside NCCL, where no exception would reach it
            with suppress(OSError):
                os.write(2, f"\nrank {rank} died: {describe_exit(code)}\n".encode())
            os._exit(1)


def run_follower(leader: Channel) -> None:
    """A follower's process: loads its slice, makes a cache of the agreed size, and then mirrors the leader's steps."""
    number, config = leader.receive(), leader.receive()
    try:
        rank = Rank(number, config, lambda done, total: None)
        leader.send(rank.loaded)
        runner = rank.new_runner(leader.receive())
        leader.send(None)
    except Refusal as refusal:
        leader.send(refusal)
        leader.receive()  # stays until the leader kills it, since an exit would be reported as a crash
        return
    while True:
        rank.follow(leader.receive(), runner)
