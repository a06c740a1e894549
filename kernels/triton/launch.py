"""Launches a kernel, compiled on a GPU or interpreted on a CPU, and chooses where Triton caches its binaries."""

import atexit
import os
import platform
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import triton

from infer.kernels.cache_folder import cache_folder

COMPILER_OPTIONS = {"enable_fp_fusion": True}  # stated, since Triton's default changes in 3.10


def is_interpreted(device: torch.device) -> bool:
    return device.type == "cpu" or bool(triton.knobs.runtime.interpret)


def start(kernel: Any, programs: int, **arguments: Any) -> None:
    """Launches `programs` programs on the current device and stream. The first argument must be a tensor."""
    if is_interpreted(next(iter(arguments.values())).device):
        # It depends on Triton's internals, so a run on a GPU does not even import it.
        from infer.kernels.triton.interpreter import interpret

        interpret(kernel, programs, arguments)
    else:
        kernel[(programs,)](**arguments, **COMPILER_OPTIONS)


def choose_compile_cache() -> None:
    """Gives each node its own Triton cache, unless the user has set $TRITON_CACHE_DIR.

    Triton's default is one folder in the home directory, where it replaces files by renaming. Over NFS, a node that is
    reading a file when another replaces it gets a stale handle, and a launcher built on one node may not load on
    another.
    """
    if not os.environ.get("TRITON_CACHE_DIR"):
        os.environ["TRITON_CACHE_DIR"] = str(_writable_folder())


def _writable_folder() -> Path:
    if root := cache_folder():
        folder = root / "triton" / "-".join([platform.node(), *platform.libc_ver()])  # containers may share a name
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as probe:
                probe.write(b"room")
            return folder
    folder = Path(tempfile.mkdtemp(prefix="infer-triton-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
