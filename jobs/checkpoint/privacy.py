"""A job's files hold its input's text, so they are no more readable than the input."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.core.atomic_files import ANY_MODE


def keep_private(folder: JobFolder, inputs: Iterable[str | int]) -> None:
    """Sets the folder's `mode`, and takes from its files what they have beyond it. `inputs` are paths or descriptors.

    A folder that is private stays so, since it has the rows of files that may be gone by now.
    """
    group, above = _group_of_new_files(folder.output.parent), {str(path) for path in folder.output.parents}
    folder.mode = mode_of(folder)
    for each in inputs:
        with suppress(OSError):
            if stat.S_ISREG((found := os.stat(each)).st_mode):
                folder.mode &= _allowed(found, stat.S_IROTH, group)
            while isinstance(each, str) and (each := os.path.dirname(each)) not in above:
                above.add(each)
                folder.mode &= _allowed(os.stat(each), stat.S_IXOTH, group)
    if folder.mode != ANY_MODE and folder.holds_a_job():
        _restrict([folder.output], folder.mode)
    with suppress(OSError):
        if folder.path.stat().st_mode & ANY_MODE & ~folder.mode:
            _restrict([*folder.path.rglob("*"), folder.path], folder.mode)


def mode_of(folder: JobFolder) -> int:
    """The most that a file with the job's records may allow, going by its folder."""
    with suppress(OSError):
        found = folder.path.stat()
        return _allowed(found, stat.S_IROTH, found.st_gid)
    return ANY_MODE


def _allowed(found: os.stat_result, bit: int, group: int) -> int:
    """`bit` is the one that others need. Another group's permission is no reason to let in `group`."""
    if found.st_mode & bit:
        return ANY_MODE
    return stat.S_IRWXU | (stat.S_IRWXG if found.st_mode & bit << 3 and found.st_gid == group else 0)


def _group_of_new_files(parent: Path) -> int:
    with suppress(OSError):
        if (found := parent.stat()).st_mode & stat.S_ISGID:
            return found.st_gid
    return os.getegid()


def _restrict(paths: Iterable[Path], mode: int) -> None:
    for path in paths:
        with suppress(OSError):  # it has gone, or is another user's
            if (now := path.stat().st_mode) & ANY_MODE & ~mode:
                path.chmod(now & (mode | stat.S_ISGID))
