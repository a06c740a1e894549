"""Names, stamps and opens a location, which is a path or a URL. fsspec is imported only for a URL."""

import os
import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from infer.jobs.core.atomic_files import stamp_of

_URL = re.compile(r"([a-z][a-z0-9+.-]*::)*[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def shown_name(typed: str) -> str:
    """The name for messages and records, which must not give away a URL's password or signature."""
    if is_url(typed):
        typed = re.sub(r"(?<=://)[^/@:]*:[^/@]*@", "", typed.partition("?")[0])
    return os.fsencode(typed).decode(errors="replace")


def base_name(name: str) -> str:
    """The last part of a path or URL. For a chain such as zip://a.csv::https://host/all.zip, it is a.csv."""
    links = [link for link in name.split("::") if "://" in link] if is_url(name) else [name]
    return links[0].rstrip("/").rpartition("/")[2]


def stamp(location: str) -> list[int] | None:
    """A cheap fingerprint that changes when the file does. None if there is no such file."""
    if not is_url(location):
        return stamp_of(Path(location))
    from infer.jobs.formats import remote

    return remote.stamp(location, shown_name(location))


def opened(location: str) -> AbstractContextManager[BinaryIO]:
    """A seekable file. Every failure, in opening or reading, is an OSError."""
    if not is_url(location):
        return open(location, "rb")
    from infer.jobs.formats import remote

    return remote.opened(location)
