"""Telling a fault of storage or the network from one of the data. No library is imported to do so."""

from __future__ import annotations

import errno
import inspect
import re
from typing import Any

_STATUSES = (408, 429, 500, 502, 503, 504)
_ERRNOS = (
    *(errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, getattr(errno, "EREMOTEIO", errno.EIO)),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH),
)
# AWS sends these with the status 400.
_AWS_CODES = re.compile("Throttl|SlowDown|TooManyRequests|(Throughput|RequestLimit)Exceeded|RequestTimeout")
_CLASS_NAMES = re.compile("Timeout|Connection|IncompleteRead|Throttl|ChunkedEncoding|gaierror")

# These names say so only in these packages: tarfile has a `ReadError` too.
_OF_HTTPX = ("NetworkError", "RemoteProtocolError", "ProxyError")
_CLASSES = {
    "aiohttp": ("ClientPayloadError",),
    "azure": ("ServiceRequestError", "ServiceResponseError"),
    "botocore": ("HTTPClientError",),
    "google": ("RetryError", "TransportError"),
    "httpcore": _OF_HTTPX,
    "httpcore2": _OF_HTTPX,
    "httpx": _OF_HTTPX,
    "httpx2": _OF_HTTPX,
    "requests": ("RetryError",),
    "ssl": ("SSLEOFError",),
    "urllib": ("ContentTooShortError",),
    "urllib3": ("ProtocolError", "ProxyError", "ResponseError"),
}


def may_pass(chain: list[BaseException]) -> bool:
    """True if an exception and its causes show a fault that may be gone at the next try."""
    reasons = [_held(error, "reason") for error in chain]  # where urllib and urllib3 keep the cause
    errors = chain + [reason for reason in reasons if isinstance(reason, BaseException)]
    if any(_is_throttled(error) or _is_a_dropped_connection(error) for error in errors):
        return True
    # A server's answer outranks the general class or errno that a library has wrapped it in.
    statuses = [status for status in map(_http_status, errors) if status is not None]
    if statuses:
        return any(status in _STATUSES for status in statuses)
    return any(map(_is_of_a_passing_kind, errors))


def _held(holder: Any, name: str) -> Any:
    """An item of a dict, or an attribute. No property is run."""
    if isinstance(holder, dict):
        return holder.get(name)
    return inspect.getattr_static(holder, name, None)


def _is_throttled(error: BaseException) -> bool:
    code = _held(_held(_held(error, "response"), "Error"), "Code")
    return isinstance(code, str) and _AWS_CODES.search(code) is not None


def _http_status(error: BaseException) -> int | None:
    response = _held(error, "response")
    candidates = (
        _held(error, "code"),  # urllib, Google
        _held(error, "status"),  # aiohttp
        _held(error, "status_code"),  # Azure
        _held(response, "status_code"),  # requests, httpx
        _held(_held(response, "ResponseMetadata"), "HTTPStatusCode"),  # botocore
    )
    for status in candidates:
        if isinstance(status, int) and 400 <= status < 600:
            return status
    return None


def _is_of_a_passing_kind(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno in _ERRNOS:
        return True
    return any(_CLASS_NAMES.search(cls.__name__) for cls in type(error).__mro__)


def _is_a_dropped_connection(error: BaseException) -> bool:
    for cls in type(error).__mro__:
        package = cls.__module__.partition(".")[0]
        if cls.__name__ in _CLASSES.get(package, ()):
            return True
    return False
