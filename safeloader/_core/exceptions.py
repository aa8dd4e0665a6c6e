"""What a user's exception says about whose fault it is."""

from __future__ import annotations

import errno
import math
import re

import numpy as np

from .errors import SafeLoaderError
from .text import error_text
from .transient import may_pass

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
_WORDS = {
    SHARED_MEMORY: ("unable to allocate shared memory", "unable to write to file </torch_", "resize file </torch_"),
    PAGE_FILE: ("error code: <1455>", "paging file is too small", "WinError 1455"),
    CUDA_IN_A_FORK: ("Cannot re-initialize CUDA", "CUDA error: initialization error"),
    _MACHINE: ("DefaultCPUAllocator", "out of memory", "Too many open files", "Cannot allocate memory", "_shm_manager"),
    _CUDA: ("CUDA error", "CUBLAS_STATUS", "CUDNN_STATUS", "HIP error", "No CUDA GPUs", "no NVIDIA driver"),
}
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC)
_ABSURD = 1 << 40  # bytes


def causes_of(error: BaseException) -> list[BaseException]:
    """The exception and those that it was raised `from`, outermost first. One of ours has its own account."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and len(chain) < 16 and not isinstance(chain[-1], SafeLoaderError):
        chain.append(cause)
    return chain


def machine_advice(error: BaseException) -> str | None:
    """The help line, if the next sample would fail alike through no fault of its own, so that skipping is wrong."""
    for link in reversed(causes_of(error)):
        if _bytes_asked_for(link) >= _ABSURD:
            return None  # no machine has that much, so a header is damaged
        text = error_text(link) if isinstance(link, (RuntimeError, OSError)) else ""
        if advice := next((advice for advice, words in _WORDS.items() if any(word in text for word in words)), None):
            return advice
        exhausted = isinstance(link, OSError) and link.errno in _EXHAUSTED
        if exhausted or isinstance(link, (MemoryError, ImportError)) or type(link).__name__ == "OutOfMemoryError":
            return _MACHINE
    return None


def _bytes_asked_for(error: BaseException) -> int:
    if isinstance(error, MemoryError) and isinstance(dtype := getattr(error, "dtype", None), np.dtype):
        return int(math.prod(getattr(error, "shape", ())) * dtype.itemsize)
    asked = re.search(r"you tried to allocate (\d+) bytes", error_text(error))
    return int(asked[1]) if asked else 0


def is_transient(error: BaseException) -> bool:
    """True for a fault of storage or the network, which may be gone at the next try."""
    return may_pass(causes_of(error))
