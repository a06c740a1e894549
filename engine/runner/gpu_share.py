"""An engine's share of a GPU's memory, which `--gpu-memory-utilization` sets as it does in vLLM.

The share covers all that the engine holds: weights, steps, graphs, the cache, and what CUDA and NCCL take outside
torch. What other processes hold does not count against it.
"""

import time
from typing import Protocol

from infer.engine.core.errors import Refusal
from infer.engine.core.options import EngineOptions

GIB = 2**30
_PATIENCE = 10.0  # seconds
# These three are shares of the card too.
_LEFT_FOR_OTHERS = 0.05  # when no share is asked for, since a desktop's needs grow
_FORGIVEN = 0.01  # of an asked share that is not free, since the context's size is only estimated
_WORTH_A_WARNING = 0.1
# A CUDA context grows with the card's processors. An H100's is 0.6 GiB.
_CONTEXT_SHARE, _LARGEST_CONTEXT = 0.02, 640 * 2**20
_LIBRARIES, _LIBRARIES_WITH_NCCL = 2, 6  # the most that they are taken to need, in contexts


class GpuMemory(Protocol):
    """What a share asks of a `Gpu`. An estimate answers with arithmetic."""

    def memory(self) -> tuple[int, int]: ...

    def reserved(self) -> int: ...

    def release_unused_memory(self) -> None: ...


def context_bytes(total: int) -> int:
    """What CUDA itself takes of a card with this much memory."""
    return min(_LARGEST_CONTEXT, int(_CONTEXT_SHARE * total))


class GpuShare:
    """Make it before anything is put on the GPU."""

    def __init__(self, gpu: GpuMemory, options: EngineOptions) -> None:
        self.gpu = gpu
        self.warnings: tuple[str, ...] = ()  # about the room that was last found
        self._asked, self._share = options.gpu_memory_utilization, options.gpu_share
        gpu.release_unused_memory()
        free, self._total = gpu.memory()
        self._reserved_before = gpu.reserved()
        self._outside_torch_before = self._total - free - self._reserved_before
        self._context = context_bytes(self._total)
        self.most_for_libraries = self._context * (_LIBRARIES_WITH_NCCL if options.ranks > 1 else _LIBRARIES)
        self._overridden = bool(options.kv_cache_tokens)

    def require_it_free(self) -> None:
        """Call it before the long wait for the weights. An engine that this one replaces may still be letting go."""
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                self.room()
                return
            except Refusal:
                if time.monotonic() >= deadline:
                    raise
            time.sleep(0.2)

    def room(self) -> float:
        """The bytes that the engine may still take, or minus its excess. Refuses an asked share that is not free."""
        free, total = self.gpu.memory()[0], self._total
        held = self._held(free)
        room = self._share * total - held
        if self._asked and not self._overridden:
            if room > free + _FORGIVEN * total:
                raise self._not_free(self._asked, free + held)
            return min(room, free)
        within_reach = min(room, free - _LEFT_FOR_OTHERS * total)
        crowded = room - within_reach > _WORTH_A_WARNING * total and not self._overridden
        self.warnings = (f"{self._of_others(free + held)}, so the KV cache is smaller than it could be",) * crowded
        return within_reach

    def _held(self, free: int) -> float:
        """Only torch's part can be told exactly. CUDA gives the rest for all processes together.

        So its growth is taken for the libraries' own only if they could have caused it. Otherwise another process has
        allocated or freed meanwhile, and they are given the most that they are likely to need.
        """
        reserved = self.gpu.reserved()
        growth = self._total - free - reserved - self._outside_torch_before
        libraries = growth if 0 <= growth <= self.most_for_libraries else self.most_for_libraries
        return reserved - self._reserved_before + self._context + libraries

    def _of_others(self, available: float) -> str:
        others = self._total - available
        return f"other processes hold {others / GIB:.1f} of the {self._total / GIB:.1f} GiB of {self.gpu}"

    def _not_free(self, asked: float, available: float) -> Refusal:
        fitting = int(100 * available / self._total) / 100
        return Refusal(
            f"--gpu-memory-utilization {asked:g} asks for {asked * self._total / GIB:.1f} GiB, but "
            f"{self._of_others(available)}. Lower it to {fitting:g}, leave it out to take what is free, or end the "
            "processes that nvidia-smi lists"
        )
