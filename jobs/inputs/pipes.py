"""Input that can be read only once. A job reads its input again to resume, so it keeps a copy."""

import hashlib
import os
import secrets
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from io import FileIO
from pathlib import Path

from infer.engine.core.errors import Refusal
from infer.jobs.core import atomic_files

STANDARD_INPUT = "standard input"
DATA_FRAME = "the data frame"
_PREFIX = "piped-"


class Pipe:
    def __init__(self, name: str, path: str | None) -> None:
        """With no path, it is standard input."""
        self.name = name
        self._path = path
        self._copy: Path | None = None

    @property
    def is_terminal(self) -> bool:
        return self._path is None and os.isatty(0)

    @property
    def file(self) -> str | int | None:
        """A path or a descriptor. It may be a file that the shell has opened."""
        return 0 if self._path is None else os.path.realpath(self._path)

    def copy_to(self, folder: Path, progress: Callable[[int, int], None], scratch: Path | None = None) -> Path:
        """The copy is named for its content, so other content never replaces what a job has."""
        if self._copy is None:
            scratch, digest, size = scratch or folder, hashlib.sha256(), 0
            arriving, mode = scratch / f"{_PREFIX}arriving-{secrets.token_hex(4)}", folder.stat().st_mode
            with atomic_files.replacing(arriving, scratch, mode=mode) as copy:
                for data in self._content():
                    digest.update(data)
                    size += copy.write(data)
                    progress(size, 0)
            self._copy = folder / f"{_PREFIX}{digest.hexdigest()[:16]}"
            if not self._copy.exists():
                arriving.rename(self._copy)
                atomic_files.sync_folder(folder)
            arriving.unlink(missing_ok=True)
        return self._copy

    def _content(self) -> Iterator[bytes]:
        with self._opened() as pipe:
            while data := pipe.read(2**20):
                yield data

    def _opened(self) -> FileIO:
        try:
            return FileIO(0 if self._path is None else self._path, closefd=self._path is not None)
        except OSError as error:
            raise Refusal(f"cannot read {self.name}: {error.strerror}") from None


class FramePipe(Pipe):
    """A data frame of the calling program's, which is gone with that as a pipe's content is."""

    def __init__(self, as_parquet: Callable[[], Iterator[bytes]]) -> None:
        super().__init__(DATA_FRAME, None)
        self._as_parquet = as_parquet

    @property
    def is_terminal(self) -> bool:
        return False

    @property
    def file(self) -> None:
        return None

    def _content(self) -> Iterator[bytes]:
        return self._as_parquet()


def is_cut_short(copy: Path, earlier: Path) -> bool:
    """Whether it is only the beginning of the earlier copy."""
    with suppress(FileNotFoundError), copy.open("rb") as short, earlier.open("rb") as whole:
        while data := short.read(2**20):
            if data != whole.read(len(data)):
                return False
        return bool(whole.read(1))
    return False


def remove_older_copies(folder: Path, used: Collection[str]) -> None:
    """For a job that others share: a copy that is newer than those in use may be about to be."""
    with suppress(OSError, ValueError):
        oldest = min(os.stat(path).st_mtime for path in used)
        remove_copies(folder, [str(path) for path in folder.glob(f"{_PREFIX}*") if path.stat().st_mtime >= oldest])


def remove_copies(folder: Path, keep: Collection[str]) -> None:
    for path in folder.glob(f"{_PREFIX}*"):
        if str(path) not in keep:
            with suppress(OSError):
                path.unlink()
