"""Names, stamps and opens a location, which is a path or a URL. fsspec is imported only for a URL."""

import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from infer.jobs.core.atomic_files import stamp_of
from infer.jobs.formats.urls import is_url, redacted

__all__ = ["base_name", "has_secret", "is_url", "opened", "shown_name", "stamp"]


def shown_name(typed: str) -> str:
    """The name for messages and records, which must not give away a URL's token, password or signature."""
    return os.fsencode(redacted(typed) if is_url(typed) else typed).decode(errors="replace")


def has_secret(location: str) -> bool:
    """Whether `shown_name` hides any of it."""
    return is_url(location) and redacted(location) != location


def base_name(name: str) -> str:
    """The last part of a path or URL. For a chain such as zip://a.csv::https://host/all.zip, it is a.csv."""
    links = [link for link in name.split("::") if "://" in link] if is_url(name) else [name]
    return links[0].rstrip("/").rpartition("/")[2]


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
