"""Names, stamps and opens a location, which is a path or a URL. fsspec is imported only for a URL."""

import os
import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from infer.jobs.core.atomic_files import stamp_of
from infer.jobs.formats.urls import is_url, local_end, redacted

__all__ = ["base_name", "has_secret", "is_url", "local_path", "numbered", "opened", "shown_name", "stamp"]

_NUMBER = re.compile(r"#[0-9]+$")


def shown_name(typed: str) -> str:
    """The name for messages and records, which must not give away a URL's token, password or signature."""
    return os.fsencode(redacted(typed) if is_url(typed) else typed).decode(errors="backslashreplace")


def has_secret(location: str) -> bool:
    """Whether `shown_name` hides any of it."""
    return is_url(location) and redacted(location) != location


def base_name(name: str) -> str:
    """The last part of a path or URL. For a chain such as zip://a.csv::https://host/all.zip, it is a.csv."""
    links = [link for link in name.split("::") if "://" in link] if is_url(name) else [name]
    base = links[0].rstrip("/").rpartition("/")[2]
    return _NUMBER.sub("", base) if is_url(name) else base


def numbered(name: str, number: int) -> str:
    """Tells apart URLs that differ only in what `shown_name` hides. Even a digest of that could give a secret away."""
    return f"{name}#{number}" if number > 1 else name


def local_path(location: str) -> str | None:
    """The file on this machine that holds it, which for a chain of URLs may be an archive."""
    if not is_url(location):
        return location
    return (path := local_end(location)) and os.path.realpath(os.path.expanduser(path))


def stamp(location: str) -> list[int] | None:
    """A cheap fingerprint that changes when the file does. None only if there is definitely no such file.

    For a URL it raises Refusal, or Stopped if a transient fault outlasts the back-off.
    """
    if not is_url(location):
        return stamp_of(Path(location))
    from infer.jobs.formats import remote

    return remote.stamp(location)


def opened(location: str) -> AbstractContextManager[BinaryIO]:
    """A seekable file. A local one fails with OSError. A URL fails as in `stamp`, whatever its reader makes of that."""
    if not is_url(location):
        return open(location, "rb")
    from infer.jobs.formats import remote

    return remote.opened(location)
