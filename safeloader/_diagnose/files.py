"""Finding evidence about a sample's files in its exception and its frames, without loading it again.

The other finders are in `first_load.py`, `streams.py`, `replay_files.py` and `crash_replay.py`. Each returns
`Evidence`, and only `_core/evidence.py` chooses a file.
"""

from __future__ import annotations

import io
import os
import pathlib
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._core.datasets import holdings
from .._core.evidence import Evidence, Source, choose_file
from .._core.faults import Fault
from .._core.frames import is_users
from .._core.outside_causes import causes_of
from . import contents, sources

_DECODER_MODULES = (
    *("numpy.lib.format", "numpy.lib._format", "numpy.lib.npyio", "numpy.lib._npyio", "torch.serialization", "pickle"),
    *("zipfile", "tarfile", "gzip", "bz2", "lzma", "_compression", "compression", "json", "yaml", "xml", "codecs"),
    *("encodings", "wave", "soundfile", "torchaudio._backend", "audioread", "torchvision.io", "scipy.io", "nibabel"),
    *("pydicom", "tifffile", "imageio", "rasterio", "pandas.io", "pyarrow.parquet", "safetensors", "h5py._hl.files"),
)
_C_READERS = frozenset(
    {"h5py", "netCDF4", "lmdb", "soundfile", "torchaudio", "librosa", "rasterio", "osgeo", "SimpleITK", "decord", "av"}
    | {"torchcodec", "safetensors", "cv2"}
)


def add_evidence(fault: Fault, evidence: Evidence | None) -> None:
    """Have the fault's file chosen anew, if a finder has found anything."""
    if evidence is not None:
        fault.finding = choose_file(fault.finding, evidence, load_failed=fault.error is not None)


def evidence_at_hand(fault: Fault, sample: Any, is_stream: bool) -> Evidence | None:
    """Return what the exception or the sample itself says, which is cheap enough to ask of every fault."""
    if fault.finding.check == "load":
        named = from_exception(fault.error)
        if named is not None:
            return Evidence("exception", named)

    # What a stream's decoder was reading need not be the failing sample's file. `streams.py` looks into that.
    if fault.aspect == "raised" and not is_stream:
        decoded = being_decoded(fault.error)
        if decoded is not None:
            return Evidence("decoding", decoded)

    shard = sources.keyed_source(sample)
    if shard is not None:
        return Evidence("sample", shard)
    return None


def from_exception(error: BaseException | None) -> Source | None:
    """Return the file that an exception, or one of its causes, names."""
    if error is None:
        return None
    chain = causes_of(error)[::-1]
    root = chain[0]
    # A library may restate an OSError in its own words, without `from`.
    if isinstance(root, OSError) and type(root.__context__) is type(root):
        chain.append(root.__context__)

    for link in chain:
        if _is_from_subprocess(link):
            return None  # what is missing is a program

        if isinstance(link, OSError):
            path = sources.as_path(link.filename)
            if path is not None:
                if os.path.isdir(path) and not isinstance(link, IsADirectoryError):
                    return None
                return Source(path)

        if type(link).__module__.startswith("webdataset"):
            shard = sources.webdataset_source(getattr(link, "url", None), getattr(link, "key", None))
            if shard is not None:
                return shard
    return None


def _is_from_subprocess(error: BaseException) -> bool:
    frames = sources.frames_of(error)
    return bool(frames) and frames[0].f_globals.get("__name__") == "subprocess"


class FrameFiles(NamedTuple):
    """The files in the frames that an exception has left."""

    held: list[Source]  # by any variable
    given: Source | None  # to the failing call, as its only file


def from_frames(error: BaseException | None) -> FrameFiles:
    """Return the files that the failing frames hold, and the one that the failing call was given."""
    if error is None:
        return FrameFiles([], None)

    held: list[Source] = []
    given = None
    for frame in sources.frames_of(error):
        if sources.lists_files(frame):
            continue
        # The failing call is the innermost one that has any file in hand.
        if not held and frame.f_code.co_name not in sources.GETTERS:
            given = sources.only(sources.sources_in(sources.arguments(frame)))
        held += sources.sources_in(frame.f_locals.values())
    held = sources.narrowest(held)

    if given is None:
        return FrameFiles(held, None)
    # An outer frame may know which member of that file is meant.
    return FrameFiles(held, sources.only(sources.within(held, given.path)))


def _decoder_frames(error: BaseException | None) -> list[types.FrameType]:
    """Return the frames of the decoder in which the root cause was raised, innermost first."""
    if error is None:
        return []
    frames = []
    for frame in sources.frames_of(causes_of(error)[-1]):
        if is_users(frame.f_code.co_filename):
            break
        if _is_decoder(frame):
            frames.append(frame)
    return frames


def _is_decoder(frame: types.FrameType) -> bool:
    module: str = frame.f_globals.get("__name__", "")
    if module.startswith("PIL."):
        return frame.f_code.co_name in ("load", "open")  # the rest of Pillow transforms images
    return module.startswith(_DECODER_MODULES)


def failed_in_a_decoder(error: BaseException | None) -> bool:
    """Return True if the root cause was raised while a library was decoding a file."""
    return bool(_decoder_frames(error))


def being_decoded(error: BaseException | None, read: Sequence[Source] = ()) -> Source | None:
    """Return the file that a decoder was reading when it raised.

    If the decoder was given bytes and no file, it is the one of the files in `read` that has just those bytes.
    """
    calls = [sources.arguments(frame) for frame in _decoder_frames(error)]
    for arguments in calls:
        given = sources.sources_in(arguments)
        if not given:
            given = sources.sources_in(_file_names_in(arguments))
        if len(given) == 1:
            return given[0]

    buffers = [_bytes_in(value) for arguments in calls for value in arguments]
    buffers_given = [data for data in buffers if data is not None]
    if not buffers_given:
        return None
    for source in read:
        if _is_one_of(source.path, buffers_given):
            return source
    return None


def _file_names_in(values: Sequence[Any]) -> list[Any]:
    """Return the names that a decoder's own wrappers of a file have kept."""
    names = []
    for value in values:
        attributes = getattr(value, "__dict__", {})
        names += [attributes[name] for name in ("name", "filename", "file_like") if name in attributes]
    return names


def _bytes_in(value: Any) -> bytes | None:
    """Return the data of a buffer or text, or of an image of Pillow's that is open on one."""
    value = getattr(value, "__dict__", {}).get("fp", value)
    if isinstance(value, io.BytesIO) and not value.closed:
        return value.getvalue()
    if isinstance(value, str):
        return value.encode(errors="replace")
    if isinstance(value, bytes):
        return value
    return None


def _is_one_of(path: str, buffers: Sequence[bytes]) -> bool:
    """Return True if the whole file equals one of the buffers. It is read only if it has the size of one."""
    try:
        if os.path.getsize(path) not in map(len, buffers):
            return False
        return pathlib.Path(path).read_bytes() in buffers
    except OSError:
        return False


def is_label(source: Source) -> bool:
    """Return True for a text file, which most often holds a label while the data lies in another file."""
    return contents.is_text(source.path)


def reads_in_c(dataset: Any) -> bool:
    """Return True if the dataset may use a library whose reads no audit event shows.

    That is so if it holds one of the library's objects, or if the user's modules behind it import the library.
    """
    held = [value for _, _, value in holdings(dataset)]
    getitem = getattr(type(dataset), "__getitem__", None)

    namespaces = {}
    for value in (getitem, *held):
        if type(value) is types.FunctionType and is_users(value.__code__.co_filename):
            namespaces[id(value.__globals__)] = value.__globals__

    imported = [value for namespace in namespaces.values() for value in list(namespace.values())]
    return any(_package_of(value) in _C_READERS for value in (*held, *imported))


def _package_of(value: Any) -> str:
    """Return the name of the package that a module, a function or an object's class is from."""
    if type(value) is types.ModuleType:
        name = value.__name__
    elif type(value) in (types.FunctionType, types.BuiltinFunctionType):
        name = value.__module__
    else:
        name = type(value).__module__
    return str(name).partition(".")[0]
