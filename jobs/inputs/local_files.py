"""Finds the files in a local folder or of a pattern. A folder costs one listing, and no system call for each file."""

import glob
import os
import re
import stat
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from infer.engine.core.errors import Refusal
from infer.jobs.checkpoint.folder import SUFFIX
from infer.jobs.formats import OUTPUT_EXTENSIONS

# Hidden files, Spark's markers and Excel's locks. What a folder has of these is left out in silence.
UNSEEN = (".", "_", "~$")
UNSEEN_DOCUMENTS = (".", "~$")  # `_index.md` and `_posts/` are a web site's pages
# In the name of a file that lies in a checkpoint.
CHECKPOINT = re.compile("|".join(re.escape(f"{each}{SUFFIX}/") for each in OUTPUT_EXTENSIONS), re.IGNORECASE)


class File(NamedTuple):
    name: str  # as the user would type it
    location: str  # its real path, or its URL
    has_checkpoint: bool = False
    inode: int | None = None
    is_special: bool = False  # a named pipe or a device, which would keep its reader waiting


class Unreadable(NamedTuple):
    location: str
    message: str
    link: str | None = None  # its name, if it is one


@dataclass
class Gathered:
    files: list[File] = field(default_factory=list)
    unreadable: list[Unreadable] = field(default_factory=list)


def is_unseen(base: str, unseen: tuple[str, ...] = UNSEEN) -> bool:
    return base.startswith(unseen) or base == "lost+found"


def named(name: str) -> File:
    location = os.path.realpath(os.path.expanduser(name))
    try:
        inode = os.stat(location).st_ino
    except OSError:
        inode = None
    return File(str(Path(name)), location, os.path.exists(location + SUFFIX), inode)


def in_folder(top: str, unseen: tuple[str, ...] = UNSEEN) -> Gathered:
    """Links to folders are followed last, so that a file that has two names goes by its own."""
    gathered, seen = Gathered(), set()
    folders, linked = [(os.path.normpath(top), os.path.realpath(top))], list[tuple[str, str]]()
    while folders or linked:
        name, real = folders.pop() if folders else linked.pop(0)
        if real in seen:
            continue
        seen.add(real)
        try:
            entries = _entries(real)
        except OSError as error:
            if len(seen) == 1:
                raise Refusal(f"cannot list {name}: {error.strerror}") from None
            if not isinstance(error, FileNotFoundError):  # which has only just been removed
                gathered.unreadable.append(Unreadable(real, f"cannot list {name}: {error.strerror}"))
            continue
        prefix = "" if name == "." else os.path.join(name, "")
        for base, entry in entries.items():
            if is_unseen(base, unseen):
                continue
            if entry.is_symlink():
                if _add_by_stat(prefix + base, target := os.path.realpath(entry.path), gathered):
                    linked.append((prefix + base, target))
            elif not entry.is_dir():
                gathered.files.append(_listed_file(prefix, entry, entries))
            elif not CHECKPOINT.search(f"{base}/"):
                folders.append((prefix + base, entry.path))
    return gathered


def matching(pattern: str) -> Gathered:
    gathered = Gathered(unreadable=_closed_folders(pattern))

    @cache
    def listed(folder: str) -> tuple[str, dict[str, os.DirEntry[str]]]:
        prefix = "" if (name := str(Path(folder))) == "." else os.path.join(name, "")
        try:
            return prefix, _entries(os.path.realpath(folder))
        except OSError:
            return prefix, {}

    for path in glob.iglob(pattern, recursive=True):
        folder, base = os.path.split(path)
        prefix, entries = listed(folder)
        if (entry := entries.get(base)) is None or entry.is_symlink():
            _add_by_stat(prefix + base, os.path.realpath(path), gathered)
        elif not entry.is_dir():
            gathered.files.append(_listed_file(prefix, entry, entries))
    return gathered


def _closed_folders(pattern: str) -> list[Unreadable]:
    """Those that `glob` has to enter or to list, and takes for empty if it cannot."""
    parts, closed = Path(pattern).parts, {}
    for at, part in enumerate(parts):
        if part == "**" and at + 1 < len(parts):  # it is looked at with the next part
            continue
        above = Path(*parts[: at + (part == "**")])
        for name in map(os.path.normpath, glob.iglob(os.path.join(above, ""), recursive=True)):
            try:
                os.stat(os.path.join(name, "."))
                if glob.has_magic(part) or "**" in above.parts[-1:]:
                    os.scandir(name).close()
            except FileNotFoundError:  # it has only just been removed
                continue
            except OSError as error:
                if not glob.has_magic(str(above)):
                    raise Refusal(f"cannot list {name}: {error.strerror}") from None
                if not is_unseen(os.path.basename(name)) and not CHECKPOINT.search(f"{name}/"):
                    closed[name] = Unreadable(os.path.realpath(name), f"cannot list {name}: {error.strerror}")
    return list(closed.values())


def _entries(folder: str) -> dict[str, os.DirEntry[str]]:
    """In the order of their names. Raises OSError, also if the names may be read but the files not reached."""
    os.stat(os.path.join(folder, "."))
    with os.scandir(folder) as entries:
        return {entry.name: entry for entry in sorted(entries, key=lambda entry: entry.name)}


def _listed_file(prefix: str, entry: os.DirEntry[str], beside: dict[str, os.DirEntry[str]]) -> File:
    return File(prefix + entry.name, entry.path, entry.name + SUFFIX in beside, entry.inode(), not entry.is_file())


def _add_by_stat(name: str, location: str, gathered: Gathered) -> bool:
    """Adds what a link leads to, unless that is a folder. Returns whether it is."""
    try:
        found = os.stat(location)
    except OSError as error:
        if is_link := os.path.islink(name):
            message = f"cannot follow the link {name} to {location}: {error.strerror}. Mend it, or remove it"
        else:
            message = f"cannot read {name}: {error.strerror}"
        if is_link or not isinstance(error, FileNotFoundError):
            gathered.unreadable.append(Unreadable(location, message, name if is_link else None))
        return False
    if stat.S_ISDIR(found.st_mode):
        return True
    has_checkpoint = os.path.exists(location + SUFFIX)
    gathered.files.append(File(name, location, has_checkpoint, found.st_ino, not stat.S_ISREG(found.st_mode)))
    return False
