"""How far the evidence goes: whether a file is at fault, or is merely one that the sample reads.

A file is at fault only when reading or decoding it fails, or it is already odd in the respect reported, and it does so
again in a replay. Only then may a finding advise its removal.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Sequence
from types import FrameType
from typing import Any

from .._core.datasets import length
from .._core.exceptions import causes_of
from .._core.faults import Fault
from .._core.frames import is_users
from .files import reads_of
from .sources import Source, arguments, frames_of, same_file, sources_in
from .summaries import ValueSummary, is_odd
from .trace import Trace, trace_of

_DECODERS = (
    *("numpy.lib.format", "numpy.lib._format", "numpy.lib.npyio", "numpy.lib._npyio", "torch.serialization", "pickle"),
    *("zipfile", "tarfile", "gzip", "bz2", "lzma", "_compression", "compression", "json", "yaml", "xml", "codecs"),
    *("encodings", "wave", "soundfile", "torchaudio._backend", "audioread", "torchvision.io", "scipy.io", "nibabel"),
    *("pydicom", "tifffile", "imageio", "rasterio", "pandas.io", "pyarrow.parquet", "safetensors", "h5py._hl.files"),
)
_TOLERANCE = 0.1  # a spectrogram's length follows its recording's only roughly


def is_decoding(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    return frame.f_code.co_name in ("load", "open") if module.startswith("PIL.") else module.startswith(_DECODERS)


def decoding_frames(error: BaseException | None) -> list[FrameType]:
    """The frames of a decoder in which the root cause was raised, innermost first."""
    frames = frames_of(causes_of(error)[-1]) if error is not None else []
    return list(filter(is_decoding, itertools.takewhile(lambda frame: not is_users(frame.f_code.co_filename), frames)))


def undecodable(error: BaseException | None) -> Source | None:
    """The file that a decoder was reading when it raised, if its frames show that."""
    for frame in decoding_frames(error):
        if len(held := sources_in(arguments(frame))) == 1:
            return held[0]
    return None


def is_odd_as_reported(fault: Fault, read: ValueSummary | None, goods: Sequence[ValueSummary | None]) -> bool:
    """Was the array already odd when it came out of its file, and in the way that the finding is about?"""
    if read is None or not is_odd(read, goods, fault.aspect):
        return False
    got, wanted = fault.got and fault.got.shape, fault.wanted_shape
    usual = next(good for good in goods if good is not None)
    if fault.got is not None and fault.got.keys is not None:
        return False  # a summary holds arrays, and says nothing of keys
    if fault.aspect != "shape" or not got or wanted is None or "..." in wanted:
        return True
    for ours, theirs in zip(read.field_types, usual.field_types):
        shape, other = ours.shape or (), theirs.shape or ()
        if len(shape) != len(other):  # a grayscale image gets its channel axis back on the way
            return len(got) != len(wanted) or any(size == 1 != want for size, want in zip(got, wanted))
        reported = [size / want for size, want in zip(got, wanted) if isinstance(want, int) and 0 < want != size]
        as_read = [size / want for size, want in zip(shape, other) if 0 < want != size]
        if any(math.isclose(one, two, rel_tol=_TOLERANCE) for one in reported for two in as_read):
            return True
    return False


def drawn_at_random(dataset: Any, goods: Sequence[Trace]) -> set[str]:
    """The folders from which one and the same good sample reads other files when it is loaded again."""
    folders: set[str] = set()
    for good in goods:
        first = {read.source.path for read in good.reads}
        for _ in range(2 if len(first) > 1 else 0):
            again = {read.source.path for read in trace_of(dataset, good.key).reads}
            folders |= set(map(os.path.dirname, first - again)) & set(map(os.path.dirname, again - first))
    return folders


def serves_others(dataset: Any, key: Any, source: Source, goods: Sequence[Trace]) -> bool:
    """True if a good sample reads the same file or member, as in a shard, which must then not be removed."""
    neighbours = (
        [other for other in (key - 1, key + 1) if 0 <= other < (length(dataset) or 0)] if type(key) is int else []
    )
    traces = [*goods, *(trace_of(dataset, other) for other in neighbours)]
    reads = (read.source for trace in traces if trace.error is None for read in reads_of(trace))
    return any(same_file(read.path, source.path) and source.member in (None, read.member) for read in reads)
