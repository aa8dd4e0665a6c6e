"""Telling, from a user's exception, that the machine, the storage or the network is at fault, and not the sample.

No library is imported to do so: their exceptions are known by name.
"""

from __future__ import annotations

import errno
import inspect
import math
import re
from typing import Any

import numpy as np

from .errors import SafeLoaderError
from .text import error_text

SHARED_MEMORY = (
    "shared memory is full (see df -h /dev/shm): enlarge it (docker run --shm-size=8g), "
    "or lower num_workers, prefetch_factor or batch_size"
)
PAGE_FILE = "Windows' page file is full: enlarge it, or lower num_workers, prefetch_factor or batch_size"
CUDA_IN_A_FORK = (
    "a forked worker cannot use CUDA: return CPU tensors and move the batch in your loop, "
    'or use multiprocessing_context="spawn"'
)
_CUDA = (
    "a CUDA error belongs to the process, and often to an earlier training step, not to this sample: "
    "run with CUDA_LAUNCH_BLOCKING=1 to see where it began"
)
_MACHINE = "this is a fault of the machine or the installation, not of the sample, so it is never skipped"

# torch raises a plain RuntimeError for each of these, so only its words tell them apart.
_WORDS_BY_ADVICE = {
    SHARED_MEMORY: ("unable to allocate shared memory", "unable to write to file </torch_", "resize file </torch_"),
    PAGE_FILE: ("error code: <1455>", "paging file is too small", "WinError 1455"),
    CUDA_IN_A_FORK: ("Cannot re-initialize CUDA", "CUDA error: initialization error"),
    _MACHINE: ("DefaultCPUAllocator", "out of memory", "Too many open files", "Cannot allocate memory", "_shm_manager"),
    _CUDA: ("CUDA error", "CUBLAS_STATUS", "CUDNN_STATUS", "HIP error", "No CUDA GPUs", "no NVIDIA driver"),
}
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC)
_ABSURD_SIZE = 1 << 40  # bytes
_LONGEST_CHAIN = 16

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TRANSIENT_ERRNOS = (
    *(errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, getattr(errno, "EREMOTEIO", errno.EIO)),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH),
)
# AWS sends these with the status 400.
_AWS_CODES = re.compile("Throttl|SlowDown|TooManyRequests|(Throughput|RequestLimit)Exceeded|RequestTimeout")
_TRANSIENT_NAMES = re.compile("Timeout|Connection|IncompleteRead|Throttl|ChunkedEncoding|gaierror")

# These names say so only in these packages: tarfile has a `ReadError` too.
_OF_HTTPX = ("NetworkError", "RemoteProtocolError", "ProxyError")
_DROPPED_CONNECTIONS = {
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


def causes_of(error: BaseException) -> list[BaseException]:
    """Return the exception and those that it was raised `from`, outermost first.

    The list ends at one of ours, which has its own account of what lies behind it.
    """
    chain = [error]
    while len(chain) < _LONGEST_CHAIN:
        last = chain[-1]
        if last.__cause__ is None or isinstance(last, SafeLoaderError):
            break
        chain.append(last.__cause__)
    return chain


def machine_advice(error: BaseException) -> str | None:
    """Return a help line if the machine is at fault. The next sample would then fail too, so none may be skipped."""
    for link in reversed(causes_of(error)):
        if _bytes_asked_for(link) >= _ABSURD_SIZE:
            return None  # No machine has that much, so a file's header is damaged.
        advice = _advice_for_its_words(link)
        if advice is not None:
            return advice
        if _lacks_a_resource(link):
            return _MACHINE
    return None


def _advice_for_its_words(error: BaseException) -> str | None:
    if not isinstance(error, (RuntimeError, OSError)):
        return None
    text = error_text(error)
    for advice, words in _WORDS_BY_ADVICE.items():
        if any(word in text for word in words):
            return advice
    return None


def _lacks_a_resource(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno in _EXHAUSTED:
        return True
    return isinstance(error, (MemoryError, ImportError)) or type(error).__name__ == "OutOfMemoryError"


def _bytes_asked_for(error: BaseException) -> int:
    """Return the size that NumPy or torch failed to allocate, or 0 for any other exception."""
    if isinstance(error, MemoryError):
        dtype = getattr(error, "dtype", None)
        if isinstance(dtype, np.dtype):
            return int(math.prod(getattr(error, "shape", ())) * dtype.itemsize)
    asked = re.search(r"you tried to allocate (\d+) bytes", error_text(error))
    if asked is None:
        return 0
    return int(asked[1])


def is_transient(error: BaseException) -> bool:
    """Return True for a fault of storage or the network, which may be gone at the next try."""
    chain = causes_of(error)
    reasons = [_held(link, "reason") for link in chain]  # urllib and urllib3 keep the cause there.
    errors = chain + [reason for reason in reasons if isinstance(reason, BaseException)]
    if any(map(_is_throttled, errors)) or any(map(_is_a_dropped_connection, errors)):
        return True
    # A server's answer outranks the general class or errno that a library has wrapped it in.
    statuses = [status for status in map(_http_status, errors) if status is not None]
    if statuses:
        return any(status in _TRANSIENT_STATUSES for status in statuses)
    return any(map(_has_a_transient_class_or_errno, errors))


def _held(holder: Any, name: str) -> Any:
    """Return an item of a dict, or an attribute, or None. No property is run."""
    if isinstance(holder, dict):
        return holder.get(name)
    return inspect.getattr_static(holder, name, None)


def _is_throttled(error: BaseException) -> bool:
    code = _held(_held(_held(error, "response"), "Error"), "Code")
    return isinstance(code, str) and _AWS_CODES.search(code) is not None


def _http_status(error: BaseException) -> int | None:
    """Return the status of the failed request, from wherever the common client libraries keep it."""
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


def _has_a_transient_class_or_errno(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS:
        return True
    return any(_TRANSIENT_NAMES.search(cls.__name__) for cls in type(error).__mro__)


def _is_a_dropped_connection(error: BaseException) -> bool:
    for cls in type(error).__mro__:
        package = cls.__module__.partition(".")[0]
        if cls.__name__ in _DROPPED_CONNECTIONS.get(package, ()):
            return True
    return False
