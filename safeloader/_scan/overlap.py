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

from .._core.checksum import checksum_of_fields
from .._core.datasets import innermost, listed_file
from .._core.fields import MAX_DEPTH, TooDeep, children, family, is_wide, leaves
from .._core.findings import Finding, with_listed_file
from .._core.foreign import may_fail
from .._core.listing import Listing, listing_of
from .._core.text import brief, count
from .._diagnose.files import is_label, reads_in_c
from .._diagnose.sources import Source, existing
from .._schema.values import as_numpy, without_masked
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
_MOST_MAPPINGS = 8
# The numbers that are kept of each sample. 0 is none.
_POSITION, _MARKS, _PATH, _FILE, _BULK, _WHOLE = _COLUMNS = range(6)
_IS_RICH = 1 << 20  # a bit of the marks, above the checksum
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
    checksum: int = 0  # one more than that of a `Finding`


class _Digest(NamedTuple):
    """Stands for a wide mapping among a sample's leaves."""

    data: bytes


class _WideMappings:
    """Gives a sample's leaves, with a wide mapping as one digest. A vocabulary that all samples share is read once."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, int]] = {}  # the mapping is held so that its id stays its own

    def leaves(self, value: Any, depth: int = 0) -> list[Any]:
        if depth > MAX_DEPTH:
            raise TooDeep
        if depth and isinstance(value, dict) and is_wide(value):
            return [self._digest(value)]
        inside = children(value)
        if inside is None:
            return [value]
        return [leaf for child in inside.values() for leaf in self.leaves(child, depth + 1)]

    def _digest(self, mapping: Any) -> _Digest:
        if id(mapping) not in self._known:
            if len(self._known) == _MOST_MAPPINGS:
                self._known.clear()
            values = [value for _, value in leaves(mapping)]
            self._known[id(mapping)] = mapping, _of_values([repr(list(mapping)), *values]).whole
        return _Digest(self._known[id(mapping)][1].to_bytes(8, "little"))


def _of_values(fields: Iterable[Any]) -> _Prints:
    bulk: list[bytes] = []
    rest: list[bytes] = []
    is_opaque = is_blank = is_rich = False
    size = 0
    read: list[Any] = []
    for value in fields:
        if type(value) is _Digest:
            read.append(None)
            rest.append(value.data)
            continue
        kind = family(value)
        if kind in ("str", "bytes"):
            is_long = len(value) > _LONG_TEXT and not (kind == "str" and _FILE_NAME.fullmatch(value))
            text = value.encode("utf-8", "surrogatepass") if kind == "str" else bytes(value)
            (bulk if is_long else rest).extend((text, b"\0"))
            is_rich |= len(value) > _RICH_TEXT
            read.append(value)
            continue
        values = None if kind in ("other", "lazy") else as_numpy(without_masked(value))
        read.append(values)
        if values is None:
            is_opaque |= value is not None
            continue
        data = values.tobytes()
        varies = not data.startswith(memoryview(data)[values.itemsize :])  # several times faster than `!=` and `any`
        is_blank |= not varies and values.size > 8  # a blank image says nothing of which sample it was
        is_rich = is_rich or _has_many_values(values)
        size += values.size
        (bulk if varies else rest).extend((_shape_bytes(values.shape), data))
    of_bulk = _digest(bulk) if bulk else 0
    is_known = not is_opaque and bool(bulk or (rest and not is_blank))
    whole = _digest([of_bulk.to_bytes(8, "little"), *rest]) if is_known else 0
    digits = checksum_of_fields(read)
    return _Prints(of_bulk, whole, is_rich, size, 0 if digits is None else 1 + int(digits, 16))


@functools.lru_cache(maxsize=1024)
def _shape_bytes(shape: tuple[int, ...]) -> bytes:
    return repr(shape).encode()


def _has_many_values(values: Numbers) -> bool:
    if values.size < _RICH_VALUES:
        return False
    step = (values.size // 128) | 1
    return len(set(values.reshape(-1)[::step].tolist())) >= _RICH_VALUES


class Fingerprinter:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._mappings = _WideMappings()
        self._listings: dict[int, tuple[Listing | None, bool]] = {}

    def of_batch(self, batch: LoadedBatch, positions: Sequence[int]) -> array.array[int]:
        numbers = array.array("Q")
        opened = batch.opened.by_entry(any_kind=True) if batch.opened else {}
        for entry, (position, sample) in enumerate(zip(positions, batch.samples)):
            prints = _Prints()
            if sample is not MISSING:
                with may_fail():
                    prints = _of_values(self._mappings.leaves(sample))
            path = None if batch.keys is None else self._file(batch.keys[entry], entry, opened, prints.size)
            of_path, of_file, file_size = _of_path(path)
            marks = prints.checksum
            if prints.is_rich or file_size >= _RICH_FILE:
                marks |= _IS_RICH
            numbers.extend((position, marks, of_path, of_file, prints.bulk, prints.whole))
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
        if not paths and entry not in opened:
            return None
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
    is_own = (names != 0) & ~chance.is_repeated(names)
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
        rows, twins = _matches(ours, theirs, column)
        if not len(rows):
            continue
        is_rich = ours[rows, _MARKS] >= _IS_RICH
        are_copies = chance.is_no_chance(rows, is_rich, ours[:, column], theirs[:, column]) & ~is_copy[rows]
        is_match[rows] = True
        is_copy[rows[are_copies]] = True
        for row, twin in zip(rows[are_copies], twins[are_copies]):
            tally.findings.append(_finding(target, ours[row], other, int(theirs[twin, _POSITION]), how))
    by_chance = sorted(ours[is_match & ~is_copy, _POSITION].tolist())
    if by_chance:
        tally.notes.append(_note(target, by_chance))


def _matches(ours: Numbers, theirs: Numbers, column: int) -> tuple[Numbers, Numbers]:
    """Our rows that equal one of theirs in this column, and for each the first such row of theirs."""
    ranked = np.where(_own(theirs, column), theirs[:, column], np.uint64(0))
    order = ranked.argsort(kind="stable")
    ranked.sort()
    if not ranked.any():
        return order[:0], order[:0]
    places = np.searchsorted(ranked, ours[:, column]).clip(max=len(ranked) - 1)
    rows = np.flatnonzero((ranked[places] == ours[:, column]) & _own(ours, column))
    return rows, order[places[rows]]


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
    number = int(row[_MARKS]) % _IS_RICH
    digits = f"{number - 1:04x}" if number else None
    problem = f"is also in the other split, {name}: {how}"
    finding = Finding("split-overlap", problem, "warning", key, help=(_ADVICE,), blame="sample", checksum=digits)
    if file := _path(target, position):
        finding = with_listed_file(finding, file, "folder")
    return position, finding


def _path(target: Target, position: int) -> str | None:
    return None if target.job.stream else listed_file(target.job.dataset, target.keys[position])
