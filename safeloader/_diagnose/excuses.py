"""Faults that are no sample's. Each has a help line of its own, and condemns no sample and no file."""

from __future__ import annotations

import os
import pickle
import sys
from typing import Any

from .._core.datasets import holdings, length
from .._core.exceptions import causes_of, is_transient
from .._core.faults import Fault
from .._core.fields import ARRAYS
from .._core.findings import Finding
from .._core.foreign import may_fail
from .._core.text import error_text

DRAWN = "the sample is fine: {path} is drawn at random, and other draws load; look at that file"
_TRANSIENT = (
    "this kind of error comes from storage or the network and often passes, so the sample may be fine: "
    "try again, or raise retries="
)


def excuse_for(fault: Fault, dataset: Any, key: Any) -> str | None:
    """`dataset` and `key` are the innermost ones."""
    if fault.error is None or fault.finding.check != "load":
        return None
    return _TRANSIENT if is_transient(fault.error) else _uneven_lists(causes_of(fault.error)[-1], dataset, key)


def _uneven_lists(error: BaseException, dataset: Any, key: Any) -> str | None:
    if not isinstance(error, IndexError) or type(key) is not int:
        return None
    held = [(name, value) for name, _, value in holdings(dataset) if "[" not in name and name != "dataset"]
    lists = [(name, len(v)) for name, v in held if isinstance(v, (list, tuple)) or (isinstance(v, ARRAYS) and v.ndim)]
    whole = next((pair for pair in lists if pair[1] == length(dataset)), None)
    short = max((pair for pair in lists if pair[1] <= key), key=lambda pair: pair[1], default=None)
    if whole is None or short is None or 2 * short[1] < whole[1]:
        return None
    return (
        f"{whole[0]} has {whole[1]:,} items, but {short[0]} has {short[1]:,}. This sample is not at fault: one that is "
        "missing earlier shifts every later pair. Pair the two by name, and delete nothing"
    )


def rotated_photo(fault: Fault) -> tuple[str, str] | None:
    """The photo whose EXIF orientation explains swapped sides, and the help line."""
    finding, image = fault.finding, sys.modules.get("PIL.Image")
    if image is None or fault.aspect not in ("shape", "raised", "other") or not finding.files:
        return None
    sizes, rotated = [], None
    for path in filter(os.path.isfile, finding.files):
        with may_fail(), image.open(path) as photo:
            sizes.append(photo.size)
            if photo.format in ("JPEG", "MPO") and photo.width != photo.height and photo.getexif().get(0x0112, 1) > 4:
                rotated = path, photo.size
    if rotated is None:
        return None
    got, wanted = (fault.got and fault.got.shape) or (), fault.wanted_shape or ()
    swapped = len(got) == len(wanted) > 1 and got != wanted and sorted(map(str, got)) == sorted(map(str, wanted))
    if not swapped and rotated[1][::-1] not in sizes:
        return None
    advice = (
        "has an EXIF rotation, which swaps its sides in some readers: use ImageOps.exif_transpose(Image.open(path))"
    )
    return rotated[0], f"the file is sound, but {advice}"


def unpicklable(error: Exception, **parts: Any) -> Finding | None:
    """The finding for a dataset, collate or option that cannot be sent to a spawned worker."""
    held = [(root + name[7:], holder, value) for root, part in parts.items() for name, holder, value in holdings(part)]
    for name, holder, value in reversed(held):  # the innermost comes last
        if isinstance(value, (*ARRAYS, list, tuple, dict)):
            continue
        try:
            pickle.dumps(value)
        except Exception as failure:
            if error_text(failure) == error_text(error):
                inside = "" if holder is value else f", in {type(holder).__name__},"
                problem = f"{name}{inside} cannot be pickled for a worker that is not forked: {error_text(error)}"
                advice = "use a function or class that is defined at the top of a module, and open files in the worker"
                return Finding("transfer", problem, cause=type(error).__name__, action="raised", help=(advice,))
    return None
