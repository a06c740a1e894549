"""The on-disk cache for things that are slow to make but can always be made again, such as compiled kernels."""

import os
from pathlib import Path


def cache_folder() -> Path | None:
    if chosen := os.environ.get("INFER_CACHE_DIR"):
        return Path(chosen).absolute()
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "infer"
    except RuntimeError:  # a container's user may have no home
        return None


def publish(path: Path, content: bytes) -> Path:
    """Writes a cache entry atomically, since processes on many nodes may share the folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}-{os.urandom(8).hex()}.partial")
    try:
        partial.write_bytes(content)
        return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
