"""Where things that are slow to make, and can always be made again, are kept between runs."""

import os
from pathlib import Path


def cache_folder() -> Path | None:
    if chosen := os.environ.get("INFER_CACHE_DIR"):
        return Path(chosen).absolute()
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "infer"
    except RuntimeError:  # a container's user may have no home
        return None
