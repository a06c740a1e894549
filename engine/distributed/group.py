"""The ranks' collectives, over NCCL or gloo. Every rank must make the same calls in the same order."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import Tensor, distributed

_PATIENCE = timedelta(days=7)  # the job's own watchdog ends a stall, and knows a suspension from one


class Group:
    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self._apart = False

    def join(self, meeting_file: str, place: torch.device) -> None:
        """The ranks find each other through a file, and listen on loopback alone."""
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_RAS_ENABLE="0")
        # Otherwise NCCL takes each algorithm's buffers when a message's size first calls for it, in mid-job.
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
        store = distributed.FileStore(meeting_file)  # type: ignore[attr-defined]
        store.set_timeout(_PATIENCE)  # which does not follow the group's
        if distributed.is_initialized():  # by a leader that has since been closed
            distributed.destroy_process_group()
        distributed.init_process_group(
            "nccl" if place.type == "cuda" else "gloo",
            store=store,
            rank=self.rank,
            world_size=self.size,
            timeout=_PATIENCE,
        )
        # NCCL takes the rest of its memory at first use, which must come before the cache is sized.
        trial = self.from_leader(torch.zeros(2**18, device=place))
        self.to_leader(self.sum(self.sum(trial, in_order=True), in_order=False))

    @contextmanager
    def apart(self) -> Iterator[None]:
        """The calls take their usual memory but exchange nothing, so that each rank can profile its memory alone."""
        self._apart = True
        try:
            yield
        finally:
            self._apart = False

    def sum(self, own: Tensor, in_order: bool) -> Tensor:
        """All-reduce, which may overwrite `own`. `in_order` adds by rank, so that the bits do not depend on the batch.

        A ring adds in an order that depends on an element's place.
        """
        if not in_order:
            if not self._apart:
                distributed.all_reduce(own)
            return own
        parts = self._room_for_all(own)
        if self._apart:
            torch.stack(parts)  # NCCL gathers into one buffer of its own, and copies from there
        else:
            distributed.all_gather(parts, own)
        total = parts[0].float()
        for part in parts[1:]:
            total += part
        return total.to(own.dtype)

    def from_leader(self, tensor: Tensor) -> Tensor:
        """Broadcast: overwrites a follower's tensor with the leader's."""
        if not self._apart:
            distributed.broadcast(tensor, 0)
        return tensor

    def to_leader(self, own: Tensor) -> list[Tensor]:
        """Gather: each rank's tensor, in order. A follower gets only its own."""
        parts = self._room_for_all(own) if self.rank == 0 else None
        if not self._apart:
            distributed.gather(own, parts, 0)
        return parts or [own]

    def _room_for_all(self, own: Tensor) -> list[Tensor]:
        return [own.clone() if self._apart else torch.empty_like(own) for _ in range(self.size)]
