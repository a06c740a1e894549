"""The `triton` back end: the paged operations are Triton kernels, and the rest is left to torch."""

import torch
from torch import Tensor

from infer.kernels.interface import Heads, KernelsUnavailable, PagedBatch
from infer.kernels.reference import TorchOperations
from infer.kernels.triton.plan import AttentionPlan, plan_tiles
from infer.kernels.triton.tiling import choose_tiling

_import_error: ImportError | None = None
try:
    from infer.kernels.triton import attention, launch, rotary
except ImportError as error:
    _import_error = error


class TritonKernels(TorchOperations):
    """Compiled on a GPU. On a CPU the same kernels run, slowly, under Triton's interpreter."""

    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        _check_available(device, dtype)
        super().__init__(device, dtype)
        self.interpreted = launch.is_interpreted(device)

    def rotate_and_store(self, qkv: Tensor, rotation: Tensor, slots: Tensor, cache: Tensor, heads: Heads) -> Tensor:
        tiling = choose_tiling(heads, self.dtype, self.interpreted)
        return rotary.rotate_and_store(qkv, rotation, slots, cache, heads, tiling)

    def plan_attention(self, batch: PagedBatch, heads: Heads) -> AttentionPlan:
        return plan_tiles(batch, heads, choose_tiling(heads, self.dtype, self.interpreted), self.device)

    def attention(self, queries: Tensor, cache: Tensor, plan: AttentionPlan, heads: Heads, scale: float) -> Tensor:
        return attention.attend(queries, cache, plan, heads, scale)


def _check_available(device: torch.device, dtype: torch.dtype) -> None:
    if _import_error is not None:
        raise KernelsUnavailable(
            f"The triton kernels cannot import Triton ({_import_error}). "
            "On Linux, run `pip install 'triton>=3.6'`; elsewhere, use --kernels reference."
        )
    if device.type not in ("cuda", "cpu"):
        raise KernelsUnavailable(f"The triton kernels run on cuda or cpu, not {device.type}. Use --kernels reference.")
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise KernelsUnavailable(f"The triton kernels have no {dtype}. Use float32, float16 or bfloat16.")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise KernelsUnavailable("torch finds no CUDA device. Check the driver and torch's build, or run on the CPU.")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise KernelsUnavailable(
            f"Triton needs compute capability 8.0, and {torch.cuda.get_device_name(device)} is older. "
            "Use --kernels reference."
        )
    if dtype == torch.bfloat16 and launch.is_interpreted(device):
        raise KernelsUnavailable(
            "On a CPU, or with TRITON_INTERPRET=1, the triton kernels run under Triton's interpreter, "
            "whose bfloat16 matrix product is wrong. Use float32 or float16, or other kernels."
        )
