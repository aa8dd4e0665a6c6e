"""How far the evidence goes: whether a file is at fault, or is merely one that the sample reads.

A file is at fault only when reading or decoding it fails, or it is already odd in the respect reported, and it does so
again in a replay. Only then may a finding advise its removal.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import math
import os
import pathlib
from collections.abc import Sequence
from types import FrameType
from typing import Any

from .._core.datasets import length
from .._core.exceptions import causes_of
from .._core.faults import Fault
from .._core.frames import is_users
from .._core.text import error_text
from .files import is_label, reads_of
from .sources import Source, arguments, frames_of, same_file, sources_in
from .summaries import ValueSummary, is_odd
from .trace import Trace, trace_of

_DECODERS = (
    *("numpy.lib.format", "numpy.lib._format", "numpy.lib.npyio", "numpy.lib._npyio", "torch.serialization", "pickle"),
    *("zipfile", "tarfile", "gzip", "bz2", "lzma", "_compression", "compression", "json", "yaml", "xml", "codecs"),
    *("encodings", "wave", "soundfile", "torchaudio._backend", "audioread", "torchvision.io", "scipy.io", "nibabel"),
    *("pydicom", "tifffile", "imageio", "rasterio", "pandas.io", "pyarrow.parquet", "safetensors", "h5py._hl.files"),
)
_SETTINGS = ("UnicodeDecodeError", "DecompressionBomb", "Weights only load failed", "Object arrays cannot", "Unpickler")
_TOLERANCE = 0.1  # a spectrogram's length follows its recording's only roughly


def is_decoding(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    return frame.f_code.co_name in ("load", "open") if module.startswith("PIL.") else module.startswith(_DECODERS)


def decoding_frames(error: BaseException | None) -> list[FrameType]:
    """The frames of a decoder in which the root cause was raised, innermost first."""
    frames = frames_of(causes_of(error)[-1]) if error is not None else []
    return list(filter(is_decoding, itertools.takewhile(lambda frame: not is_users(frame.f_code.co_filename), frames)))


def undecodable(error: BaseException | None, read: Sequence[Source] = ()) -> Source | None:
    """The file that a decoder was reading when it raised. If it was given bytes, one of `read` may have just those."""
    given = [arguments(frame) for frame in decoding_frames(error)]
    for values in given:
        names = [name for value in values for name in _names_in(value)]
        if len(held := sources_in(values) or sources_in(names)) == 1:
            return held[0]
    contents = [data for values in given for value in values if (data := _contents_of(value)) is not None]
    for source in read if contents else ():
        with contextlib.suppress(OSError):
            has_the_size = os.path.getsize(source.path) in map(len, contents)
            if has_the_size and pathlib.Path(source.path).read_bytes() in contents:
                return source
    return None


def _names_in(value: Any) -> list[Any]:
    """A decoder's own wrapper of a file keeps its name."""
    held = getattr(value, "__dict__", {})
    return [held[name] for name in ("name", "filename", "file_like") if name in held]


def _contents_of(value: Any) -> bytes | None:
    value = getattr(value, "__dict__", {}).get("fp", value)
    if isinstance(value, io.BytesIO):
        return None if value.closed else value.getvalue()
    return value.encode(errors="replace") if isinstance(value, str) else value if isinstance(value, bytes) else None


def is_proof(fault: Fault, culprit: Source, dataset: Any, bad: Trace, goods: Sequence[Trace]) -> bool:
    return _lies_in_the_file(fault, culprit, bad) and not _serves_others(dataset, bad.key, culprit, goods)


def _lies_in_the_file(fault: Fault, culprit: Source, bad: Trace) -> bool:
    """False where the way in which a sound file is read explains the fault as well."""
    if bad.error is not None and decoding_frames(bad.error):
        texts = [error_text(link) for link in causes_of(bad.error)]
        return not any(word in text for word in _SETTINGS for text in texts)
    windowed = any(read.windowed for read in bad.reads if read.source.path == culprit.path)
    # A text file's shape depends on its parser, and a NaN in a file may lie in a part that the sample does not use.
    unrelated = fault.aspect == "values" and fault.got is not None and not fault.got.shape
    return not (windowed or unrelated or (is_label(culprit) and fault.aspect != "values"))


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
        for _ in range(2 if len(good.paths) > 1 else 0):
            again = trace_of(dataset, good.key).paths
            folders |= set(map(os.path.dirname, good.paths - again)) & set(map(os.path.dirname, again - good.paths))
    return folders


def _serves_others(dataset: Any, key: Any, source: Source, goods: Sequence[Trace]) -> bool:
    """True if a good sample reads the same file or member, as in a shard, which must then not be removed."""
    beside = (key - 1, key + 1) if type(key) is int else ()
    neighbours = [other for other in beside if 0 <= other < (length(dataset) or 0)]
    traces = [*goods, *(trace_of(dataset, other) for other in neighbours)]
    reads = (read.source for trace in traces if trace.error is None for read in reads_of(trace))
    return any(same_file(read.path, source.path) and source.member in (None, read.member) for read in reads)
