"""Where Triton keeps what it compiles.

Its default is one folder in the home directory. Triton replaces files there by renaming, which is safe on one machine.
But over NFS, a node that is reading a file when another replaces it gets a stale handle, and a launcher that was built
on one node may not load on the next. So each node gets a folder of its own.
"""

import atexit
import os
import platform
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from infer.kernels.cache_folder import cache_folder


@cache
def choose_compile_cache() -> Path:
    """Tells Triton too. The user's own $TRITON_CACHE_DIR stands."""
    if not os.environ.get("TRITON_CACHE_DIR"):
        os.environ["TRITON_CACHE_DIR"] = str(_writable_folder())
    return Path(os.environ["TRITON_CACHE_DIR"])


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
