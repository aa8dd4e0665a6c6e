"""`scan(against=)`: the samples of one dataset that are also in another, by 64-bit fingerprints."""

from __future__ import annotations

import array
import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core.checksum import checksum
from .._core.datasets import innermost, listed_file
from .._core.fields import family, leaves
from .._core.findings import Finding, with_listed_file
from .._core.foreign import may_fail
from .._core.listing import Listing, listing_of
from .._core.text import brief, count
from .._diagnose.files import is_label, reads_in_c
from .._diagnose.sources import Source, existing
from .._schema.values import as_numpy
from .._workers.batch import MISSING, LoadedBatch
from . import chance
from .tally import STREAM, Tally
from .target import Target
from .values import Numbers

_LONG_TEXT = 16  # characters; anything shorter may be a label
_LEAST_LABEL_FILE = 64  # bytes
_LARGEST_FILE = 1 << 28  # a larger one holds many samples
_FILE_NAME = re.compile(r"\S*\.\w{1,5}")
_RICH_VALUES, _RICH_TEXT, _RICH_FILE = 32, 200, 4096  # distinct values, characters and bytes that no chance repeats
_NAMED = 5
# The numbers that are kept of each sample. 0 is none.
_POSITION, _IS_RICH, _CHECKSUM, _PATH, _FILE, _BULK, _WHOLE = _COLUMNS = range(7)
_ADVICE = "safeloader.exclude(dataset, report) leaves these out of the scanned side"
_MATCHES = {
    _FILE: "its file has the same bytes",
    _WHOLE: "it has the same values",
    _BULK: "it has the same values, but for a label or a name",
}


def _digest(parts: Iterable[bytes]) -> int:
    digest = hashlib.blake2b(digest_size=8)
    for part in parts:
        digest.update(part)
    return int.from_bytes(digest.digest(), "little") or 1


@functools.lru_cache(maxsize=256)
def _of_file(path: str, size: int, changed: int) -> int:
    with open(path, "rb") as file:
        return _digest(iter(functools.partial(file.read, 1 << 20), b""))


def _of_path(path: str | None) -> tuple[int, int, int]:
    """The fingerprints of a file's path and of its bytes, and its size."""
    if path is None:
        return 0, 0, 0
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(path)
        if 0 < status.st_size <= _LARGEST_FILE:
            return _digest([os.fsencode(path)]), _of_file(path, status.st_size, status.st_mtime_ns), status.st_size
    return 0, 0, 0


class _Prints(NamedTuple):
    bulk: int = 0  # of what cannot be a label, an index or a name
    whole: int = 0
    is_rich: bool = False  # it holds too much to equal another sample by chance
    size: int = 0  # the number of its values


def _of_sample(sample: Any) -> _Prints:
    bulk: list[bytes] = []
    rest: list[bytes] = []
    is_opaque = is_blank = is_rich = False
    size = 0
    for _, value in leaves(sample):
        kind = family(value)
        if kind in ("str", "bytes"):
            is_long = len(value) > _LONG_TEXT and not (kind == "str" and _FILE_NAME.fullmatch(value))
            text = value.encode("utf-8", "surrogatepass") if kind == "str" else bytes(value)
            (bulk if is_long else rest).extend((text, b"\0"))
            is_rich |= len(value) > _RICH_TEXT
            continue
        values = None if kind in ("other", "lazy") else as_numpy(value)
        if values is None:
            is_opaque |= value is not None
            continue
        varies = values.size > 1 and (values != values.flat[0]).any()
        is_blank |= not varies and values.size > 8  # a blank image says nothing of which sample it was
        is_rich = is_rich or _has_many_values(values)
        size += values.size
        (bulk if varies else rest).extend((repr(values.shape).encode(), values.tobytes()))
    of_bulk = _digest(bulk) if bulk else 0
    if is_opaque or not (bulk or (rest and not is_blank)):
        return _Prints(of_bulk, 0, is_rich, size)
    return _Prints(of_bulk, _digest([of_bulk.to_bytes(8, "little"), *rest]), is_rich, size)


def _has_many_values(values: Numbers) -> bool:
    if values.size < _RICH_VALUES:
        return False
    step = (values.size // 1024) | 1
    return len(np.unique(values.flat[::step])) >= _RICH_VALUES


class Fingerprinter:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._listings: dict[int, tuple[Listing | None, bool]] = {}

    def of_batch(self, batch: LoadedBatch, positions: Sequence[int]) -> array.array[int]:
        numbers = array.array("Q")
        opened = batch.opened.by_entry(any_kind=True) if batch.opened else {}
        for entry, (position, sample) in enumerate(zip(positions, batch.samples)):
            prints, digits = _Prints(), None
            if sample is not MISSING:
                digits = checksum(sample)
                with may_fail():
                    prints = _of_sample(sample)
            path = None if batch.keys is None else self._file(batch.keys[entry], entry, opened, prints.size)
            of_path, of_file, file_size = _of_path(path)
            is_rich = prints.is_rich or file_size >= _RICH_FILE
            known_by = 0 if digits is None else 1 + int(digits, 16)
            numbers.extend((position, is_rich, known_by, of_path, of_file, prints.bulk, prints.whole))
        return numbers

    def _file(self, key: Any, entry: int, opened: dict[int, list[str]], values: int) -> str | None:
        """The sample's main file: not its label, and not a mask, which may be blank for many."""
        if path := listed_file(self._dataset, key):
            return path
        base, key = innermost(self._dataset, key)
        if id(base) not in self._listings:
            self._listings[id(base)] = listing_of(base), reads_in_c(base)
        listing, is_unseen = self._listings[id(base)]
        paths = [listing.path(key)] if listing is not None and type(key) is int else []
        others = opened.get(entry + 1) or opened.get(entry - 1) or ()
        paths = list(filter(existing, [*paths, *(path for path in opened.get(entry, ()) if path not in others)]))
        data = [path for path in paths if not is_label(Source(path))]
        # A text file with fewer bytes than the sample has values is its label, beside a file that was read unseen.
        least = max(_LEAST_LABEL_FILE, values)
        texts = [] if is_unseen else [path for path in paths if os.path.getsize(path) >= least]
        return max(data or texts, key=os.path.getsize, default=None)


def _rows(tally: Tally) -> Numbers:
    return np.frombuffer(tally.fingerprints, np.uint64).reshape(-1, len(_COLUMNS))


def _own(table: Numbers, column: int) -> Numbers:
    """A file or a bulk stands for a sample only if it is that sample's alone, and most samples have one."""
    if column == _WHOLE:
        return table[:, column].astype(bool)
    names = table[:, _PATH if column == _FILE else _BULK]
    is_own = (names != 0) & (chance.occurrences(names, names) == 1)
    return is_own if 2 * is_own.sum() >= len(table) else np.zeros(len(table), bool)


def without_a_fingerprint(tally: Tally) -> int:
    table = _rows(tally)
    is_compared = np.any([_own(table, column) for column in _MATCHES], axis=0)
    return tally.scanned - int(is_compared.sum())


def add_overlaps(target: Target, tally: Tally, other: Target, others: Tally) -> None:
    """Give `tally` a finding for each sample that was copied, and a note on those that may match by chance."""
    ours, theirs = _rows(tally), _rows(others)
    is_copy, is_match = np.zeros(len(ours), bool), np.zeros(len(ours), bool)
    for column, how in _MATCHES.items():
        is_own, candidates = _own(ours, column), theirs[_own(theirs, column)]
        if not len(candidates):
            continue
        order = candidates[:, column].argsort(kind="stable")
        ranked = candidates[order, column]
        places = np.searchsorted(ranked, ours[:, column]).clip(max=len(ranked) - 1)
        matches = (ranked[places] == ours[:, column]) & is_own & ~is_copy
        is_match |= matches
        copies = matches & chance.is_no_chance(ours[:, column], theirs[:, column], ours[:, _IS_RICH] != 0)
        is_copy |= copies
        for row in np.flatnonzero(copies):
            twin = int(candidates[order[places[row]], _POSITION])
            tally.findings.append(_finding(target, ours[row], other, twin, how))
    by_chance = sorted(ours[is_match & ~is_copy, _POSITION].tolist())
    if by_chance:
        tally.notes.append(_note(target, by_chance))


def _note(target: Target, positions: list[int]) -> str:
    first = positions[:_NAMED]
    names = [position % STREAM if target.job.stream else target.keys[position] for position in first]
    return (
        f"The other split has a row equal to {count(len(positions), 'sample')}, such as {brief(names)[1:-1]}. Rows "
        "repeat about as often inside the splits, so these may match by chance, and are no findings."
    )


def _finding(target: Target, row: Numbers, other: Target, twin: int, how: str) -> tuple[int, Finding]:
    name = f"at position {twin % STREAM}" if other.job.stream else f"as its sample {brief(other.keys[twin])}"
    if their_file := _path(other, twin):
        name += f" ({their_file})"
    position = int(row[_POSITION])
    key = None if target.job.stream else target.keys[position]
    digits = f"{int(row[_CHECKSUM]) - 1:04x}" if row[_CHECKSUM] else None
    problem = f"is also in the other split, {name}: {how}"
    finding = Finding("split-overlap", problem, "warning", key, help=(_ADVICE,), blame="sample", checksum=digits)
    if file := _path(target, position):
        finding = with_listed_file(finding, file, "folder")
    return position, finding


def _path(target: Target, position: int) -> str | None:
    return None if target.job.stream else listed_file(target.job.dataset, target.keys[position])
