"""From evidence to a file. An unknown file is better than a wrong one."""

from __future__ import annotations

import os
import types
from collections.abc import Sequence
from typing import Any

from .._core.datasets import holdings
from .._core.exceptions import causes_of
from .._core.faults import Fault
from .._core.frames import is_users
from .._core.text import cut
from . import contents, sources
from .sources import Source
from .trace import Read, Trace

_MOST_LISTED = 3
_C_READERS = frozenset(
    {"h5py", "netCDF4", "lmdb", "soundfile", "torchaudio", "librosa", "rasterio", "osgeo", "SimpleITK", "decord", "av"}
    | {"torchcodec", "safetensors", "cv2"}
)


def is_label(source: Source) -> bool:
    return contents.is_text(source.path)


def reads_in_c(dataset: Any) -> bool:
    """True if the dataset holds or its module imports something of a library whose reads no audit event shows."""
    held = [value for _, _, value in holdings(dataset)]
    getter = getattr(type(dataset), "__getitem__", None)
    functions = [value for value in (getter, *held) if type(value) is types.FunctionType]
    modules = {id(each.__globals__): each.__globals__ for each in functions if is_users(each.__code__.co_filename)}
    imported = [value for names in modules.values() for value in list(names.values())]
    return any(_package_of(value) in _C_READERS for value in (*held, *imported))


def _package_of(value: Any) -> str:
    if type(value) is types.ModuleType:
        name = value.__name__
    elif type(value) in (types.FunctionType, types.BuiltinFunctionType):
        name = value.__module__
    else:
        name = type(value).__module__
    return str(name).partition(".")[0]


def name_files(fault: Fault, candidates: Sequence[Source], chosen: Source | None, evidence: str) -> None:
    """Record the files of a sample, and the one at fault if that is known."""
    if chosen is None and len(candidates) == 1:
        chosen = candidates[0]
    elif chosen is None and is_one_file(candidates):
        chosen = Source(candidates[0].path)
        fault.add_detail("it reads " + ", ".join(source.member or "" for source in candidates[:4]))
    if chosen is not None:
        fault.amend(file=cut(chosen.path, 4096), member=chosen.member and cut(chosen.member), evidence=evidence)
    list_files(fault, candidates, chosen)


def is_one_file(candidates: Sequence[Source]) -> bool:
    return len({source.path for source in candidates}) == 1


def list_files(fault: Fault, read: Sequence[Source], chosen: Source | None = None) -> None:
    """The `chosen` file comes first. Of a load that failed, the files read last are the likeliest."""
    first = [chosen] if chosen else []
    paths = list(dict.fromkeys(cut(source.path, 4096) for source in (*first, *read)))
    if len(paths) > _MOST_LISTED:
        fault.add_detail(f"it reads {len(paths):,} files, of which the likeliest {_MOST_LISTED} are listed")
        if fault.error is not None:
            paths[len(first) :] = reversed(paths[len(first) :])
    fault.amend(files=tuple(paths[:_MOST_LISTED]))


def from_exception(error: BaseException | None) -> Source | None:
    chain = causes_of(error)[::-1] if error else []
    # A library may restate an OSError in its own words, without `from`.
    if chain and isinstance(root := chain[0], OSError) and type(root.__context__) is type(root):
        chain.append(root.__context__)
    for link in chain:
        if any(frame.f_globals.get("__name__") == "subprocess" for frame in sources.frames_of(link)[:1]):
            return None  # what is missing is a program
        if isinstance(link, OSError) and (path := sources.as_path(link.filename)):
            return None if os.path.isdir(path) and not isinstance(link, IsADirectoryError) else Source(path)
        if type(link).__module__.startswith("webdataset") and isinstance(url := getattr(link, "url", None), str):
            return Source(url, key if isinstance(key := getattr(link, "key", None), str) else None)
    return None


def from_frames(error: BaseException) -> tuple[list[Source], Source | None]:
    """The files that the failing frames hold, and the one that the failing call was given."""
    found: list[Source] = []
    given = None
    for frame in sources.frames_of(error):
        if sources.is_listing(frame):
            continue
        if not found and frame.f_code.co_name not in ("__getitem__", "__getitems__"):
            passed = sources.sources_in(sources.arguments(frame))
            given = passed[0] if len(passed) == 1 else None
        found += sources.sources_in(frame.f_locals.values())
    found = sources.narrowest(found)
    inside = [source for source in found if given and sources.same_file(source.path, given.path)]
    return found, inside[0] if len(inside) == 1 else None


def reads_of(trace: Trace) -> list[Read]:
    """Each source once, without the names that were tried in vain before the right one was found."""
    stems = {os.path.splitext(read.source.path)[0] for read in trace.reads if read.exists}
    reads = [read for read in trace.reads if read.exists or os.path.splitext(read.source.path)[0] not in stems]
    kept = sources.narrowest(read.source for read in reads)
    return [max((r for r in reads if r.source == source), key=lambda r: r.look is not None) for source in kept]


def particular(bad: Trace, goods: Sequence[Trace]) -> tuple[list[Source], bool]:
    """The sources of this sample that the good ones do not all share, and whether they are firm enough to name."""
    ours = [read.source for read in reads_of(bad)]
    theirs = [{read.source for read in reads_of(good)} for good in goods]
    common = set.intersection(*theirs) if theirs else set()
    seen_by_all = set.intersection(*(set(good.seen) for good in goods)) if goods else set()
    read_paths = {os.path.abspath(source.path) for source in ours}
    seen = [] if bad.listed else sources.narrowest(bad.seen)
    named = [source for source in seen if source not in seen_by_all and os.path.abspath(source.path) not in read_paths]
    if own := [source for source in ours if source not in common]:
        # If only labels were seen to be read, the array may have come from a file that was read in C.
        unseen = bad.error is None and all(read.look is None or is_label(read.source) for read in bad.reads)
        return own + named * unseen, True
    reads_show = any(sources != common for sources in theirs)
    if named and not reads_show:
        return named, True
    one_file = len({source.path for source in ours}) == 1
    # Where good samples go on to read files of their own, this one may have failed after the label table, not in it.
    return (ours, not reads_show) if one_file else ([], False)
