"""How the manifest is stored: with a spare copy, and by compare-and-swap for shards, which share no lock.

A revision is a folder named for the digest of the manifest that it replaces. It is put in place by a rename, which
the file server refuses if the name is taken. So each manifest has one successor, whatever any node has cached.
"""

import gzip
import hashlib
import os
import secrets
import shutil
import time
import zlib
from contextlib import suppress
from pathlib import Path

from infer.jobs.checkpoint.folder import JobFolder
from infer.jobs.core import atomic_files

_KEPT_FOR = 24 * 3600  # seconds, after which nobody is still about to replace the same manifest


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


NO_MANIFEST = digest(b"")


def latest(folder: JobFolder) -> bytes | None:
    """`manifest.json` is only where the chain is picked up: it may lag behind."""
    content = None
    atomic_files.look_again(folder.path, folder.revisions)
    with suppress(FileNotFoundError, NotADirectoryError):
        content = atomic_files.read_whole(folder.manifest)
    return _followed(folder, content)


def latest_by_the_copy(folder: JobFolder) -> bytes | None:
    """For when `manifest.json` is lost or damaged. None if its copy is too."""
    with suppress(OSError, EOFError, zlib.error):
        return _followed(folder, gzip.decompress(atomic_files.read_whole(folder.manifest_copy)))
    return None


def write(folder: JobFolder, content: bytes, scratch: Path, mode: int) -> None:
    """The copy comes first, so that it is never older than a manifest on which records were made."""
    for path, stored in ((folder.manifest_copy, gzip.compress(content, 1, mtime=0)), (folder.manifest, content)):
        with atomic_files.replacing(path, scratch, mode=mode) as file:
            file.write(stored)


def _followed(folder: JobFolder, content: bytes | None) -> bytes | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        while True:
            content = (folder.revisions / digest(content or b"") / folder.manifest.name).read_bytes()
    return content


def propose(folder: JobFolder, replaced: str, content: bytes, mode: int) -> bool:
    """Whether `content` has become the successor of the manifest whose digest is `replaced`."""
    draft, revision = folder.revisions / f".{secrets.token_hex(8)}", folder.revisions / replaced
    draft.mkdir(parents=True)
    try:
        with atomic_files.replacing(draft / folder.manifest.name, draft, mode=mode) as file:
            file.write(content)
        os.rename(draft, revision)
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        atomic_files.look_again(folder.revisions)
        try:  # NFS may report a rename as failed when it repeats one that worked
            if (revision / folder.manifest.name).read_bytes() != content:
                return False
        except FileNotFoundError:
            if error.errno in atomic_files.NAME_TAKEN:
                return False
            raise error from None
    atomic_files.sync_folder(folder.revisions)
    write(folder, content, folder.revisions, mode)
    _remove_old(folder)
    return True


def _remove_old(folder: JobFolder) -> None:
    with suppress(OSError):
        for path in folder.revisions.iterdir():
            if time.time() - path.stat().st_mtime > _KEPT_FOR:
                shutil.rmtree(path, ignore_errors=True)
