"""Takes fsspec's URLs apart, and leaves out of them whatever may be a credential."""

import re
from typing import NamedTuple

_URL = re.compile(r"([a-z][a-z0-9+.-]*::)*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_NEXT_LINK = re.compile(r"::(?=[a-z][a-z0-9+.-]*(?:://|::))", re.IGNORECASE)
_HOST = re.compile(r"(\[[0-9a-f:.]+\]|[\w.%~-]*)(:[0-9]*)?", re.IGNORECASE)
# In TO/KEN@host/, what stands in the host's place has no dot. A path such as /@me/ is no login.
_TOKEN_WITH_SLASH = re.compile(r"(?!localhost[:/])[^.\[@/?#]*/[^@?#]*(?:(?<!/)|(?=@[\w-]+\.))@(?=[\w.:-]+/)")
_WEB = ("http", "https")
_PATH_ONLY = ("zip", "tar", "libarchive", "memory", "file", "local", "dir", "simplecache", "filecache", "blockcache")
_AT_IS_NO_LOGIN = ("abfs", "abfss", "az", "wasb", "wasbs", "oci", "hf")  # container@account, or name@revision


class Files(NamedTuple):
    """What a URL stands for."""

    urls: list[str]
    folder: str | None = None  # its path, if it is one
    closed: tuple[str, ...] = ()  # the folders in it that may not be listed


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def is_web(url: str) -> bool:
    return protocol_of(url) in _WEB


def protocol_of(link: str) -> str:
    return link.partition("://")[0].lower()


def links(url: str) -> list[str]:
    """The parts of a chain such as zip://a.csv::https://host/all.zip. A web address is its end, whatever it holds."""
    found: list[str] = []
    while not is_web(url) and len(parts := _NEXT_LINK.split(url, maxsplit=1)) == 2:
        found.append(parts[0])
        url = parts[1]
    return [*found, url]


def local_end(url: str) -> str | None:
    """The local path that a URL comes down to, such as all.zip in zip://a.csv::all.zip."""
    last = links(url)[-1]
    if protocol_of(last) in ("file", "local"):
        return last.partition("://")[2]
    _, chained, path = last.rpartition("::")
    return re.sub("^(file|local):", "", path) if chained and protocol_of(last) in _PATH_ONLY else None


def has_slash_in_login(url: str) -> bool:
    return any(is_web(link) and _TOKEN_WITH_SLASH.match(link.partition("://")[2]) for link in links(url))


def redacted(url: str) -> str:
    """With no user, password, query or fragment. A user alone is left out too, since it is often a token."""
    return "::".join(map(_redacted_link, links(url)))


def redacted_in(text: str) -> str:
    """Any text, with each URL in it redacted."""
    return re.sub(rf"(?i){_URL.pattern}\S*", lambda url: redacted(url[0]), text)


def _redacted_link(link: str) -> str:
    scheme, separator, rest = link.partition("://")
    protocol = scheme.lower()
    if not separator or protocol in _PATH_ONLY:
        return link
    token = _TOKEN_WITH_SLASH.match(rest) if protocol in _WEB else None
    login = token[0] if token else rest[: _login_length(rest)]
    kept = login if protocol in _AT_IS_NO_LOGIN and ":" not in login else ""
    # Beyond the web, a # is part of a file's name, unless it gives something a value.
    return f"{scheme}://{kept}" + re.split("[?#]" if protocol in _WEB else r"\?|#(?=[^/]*=)", rest[len(login) :])[0]


def _login_length(rest: str) -> int:
    """Of `user:password@` at the start, though people leave the @, /, ? and # in a password unescaped."""
    authority = re.split("[/?#]", rest)[0]
    login, at, host = rest.partition("/")[0].rpartition("@")
    if at and _HOST.fullmatch(host) and not re.search("[?#].*=", login):
        return len(login) + 1
    if _HOST.fullmatch(authority.rpartition("@")[2]):
        return authority.rfind("@") + 1
    # What stands in the host's place is none, so it is the start of a password. A query may hold an @ of its own.
    return re.split(r"\?(?=[^@]*=)", rest)[0].rfind("@") + 1 or rest.rfind("@") + 1
