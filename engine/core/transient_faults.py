"""Tells a fault of a server or the network that should pass from one that will not, whichever library raised it."""

import errno
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

_NETWORK_ERRNOS = (errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH)
# By name, since the libraries of a file system are imported only if it is used: Python's own, aiohttp's, httpx's,
# botocore's, Azure's and paramiko's. The more telling come first.
_REASONS = {
    "its name cannot be looked up": {"gaierror", "ClientConnectorDNSError"},
    "it timed out": {"TimeoutError", "TimeoutException"},
    "its answer was cut short": {"ClientPayloadError", "IncompleteRead", "IncompleteReadError"},
    "the connection was refused": {"ConnectionRefusedError", "NoValidConnectionsError"},
    "the connection failed": {
        *("ConnectionError", "SSLEOFError", "error_temp", "ClientConnectionError", "HTTPClientError"),
        *("NetworkError", "RemoteProtocolError", "ServiceRequestError", "ServiceResponseError"),
    },
}
_LASTING = {"OfflineModeIsEnabled", "SSLCertVerificationError"}  # though they come as failed connections


class TransientFault(Exception):
    """It is no OSError, which libraries swallow or take for a missing file. Its text never holds an address."""

    def __init__(self, reason: str, status: int | None = None, retry_after: float = 0.0) -> None:
        super().__init__(reason)
        self.status = status
        self.retry_after = retry_after

    def about(self, server: str) -> str:
        if not self.status:
            return f"{server} cannot be reached ({self})"
        wait = "more than a day" if self.retry_after > 24 * 3600 else f"{self.retry_after:,.0f} s"
        asked = f", and asks for a wait of {wait}" if self.retry_after >= 1 else ""
        return f"{server} answered {self.status}{asked}"


def transient_fault(error: BaseException) -> TransientFault | None:
    """None if trying again would be no use."""
    chain = list(_with_causes(error))
    if known := next((each for each in chain if isinstance(each, TransientFault)), None):
        return known
    if answer := http_answer(error):
        return _fault_in(*answer)
    names = {kind.__name__ for each in chain for kind in type(each).__mro__}
    if names & _LASTING or any(getattr(each, "reason", None) == "WRONG_VERSION_NUMBER" for each in chain):
        return None
    for each in chain:
        if isinstance(each, OSError) and each.errno in _NETWORK_ERRNOS:
            return TransientFault(os.strerror(each.errno).lower())
    return next((TransientFault(reason) for reason, kinds in _REASONS.items() if names & kinds), None)


def http_answer(error: BaseException) -> tuple[int, Mapping[str, str]] | None:
    """The error status and the headers that lie behind an exception, if a server answered at all."""
    for each in _with_causes(error):
        response: Any = getattr(each, "response", None)
        if isinstance(response, dict):  # botocore's
            metadata = response.get("ResponseMetadata", {})
            statuses, headers = [metadata.get("HTTPStatusCode")], metadata.get("HTTPHeaders")
        else:
            statuses = [getattr(response, "status_code", None), vars(each).get("status"), vars(each).get("code")]
            headers = getattr(response, "headers", None) or getattr(each, "headers", None)
        for status in statuses:
            if isinstance(status, int) and 400 <= status < 600:
                return status, headers or {}
    return None


@contextmanager
def hub_retries_off() -> Iterator[None]:
    """Meanwhile a busy Hub raises TransientFault.

    huggingface_hub would retry some requests by itself, in silence and for as long as Retry-After says, and would
    answer others from whatever its cache holds.
    """
    from huggingface_hub import get_session

    def check(response: Any) -> None:
        if fault := _fault_in(response.status_code, response.headers):
            raise fault

    hooks = get_session().event_hooks["response"]
    hooks.append(check)
    try:
        yield
    finally:
        hooks.remove(check)


def _fault_in(status: int, headers: Mapping[str, str]) -> TransientFault | None:
    if status not in (408, 429) and status < 500:
        return None
    return TransientFault(f"HTTP {status}", status, _retry_after({name.lower(): headers[name] for name in headers}))


def _retry_after(headers: Mapping[str, str]) -> float:
    """In seconds. A date is taken against the server's own clock."""
    from email.utils import mktime_tz, parsedate_tz

    value = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    if then := parsedate_tz(value):
        now = parsedate_tz(headers.get("date", ""))
        with suppress(ValueError, OverflowError):
            return max(0.0, mktime_tz(then) - (mktime_tz(now) if now else time.time()))
    spent = re.search(r";\s*r=0\s*;\s*t=([0-9]+)", headers.get("ratelimit", ""))  # as the Hub says it
    return float(spent[1]) if spent else 0.0


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
