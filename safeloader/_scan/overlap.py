"""`scan(against=)`: the samples of one dataset that are also in another, by 64-bit fingerprints."""

from __future__ import annotations

import array
import functools
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .._core.datasets import innermost, listed_file
from .._core.fields import family, leaves
from .._core.findings import Finding, with_listed_file
from .._core.foreign import may_fail
from .._core.listing import Listing, listing_of
from .._core.text import brief
from .._diagnose.files import is_label, reads_in_c
from .._diagnose.sources import Source, existing
from .._schema.values import as_numpy
from .._workers.batch import MISSING, LoadedBatch
from .tally import STREAM, Tally
from .target import Target
from .values import Numbers

_LONG_TEXT = 16  # characters; anything shorter may be a label
_LEAST_LABEL_FILE = 64  # bytes
_LARGEST_FILE = 1 << 28  # a larger one holds many samples
_FILE_NAME = re.compile(r"\S*\.\w{1,5}")
_POSITION, _PATH, _FILE, _BULK, _WHOLE = _COLUMNS = range(5)  # the numbers that are kept of each sample; 0 is none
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


def _of_sample(sample: Any) -> tuple[int, int]:
    """Of its bulk, which leaves out what may be a label, an index or a name, and of all of it."""
    bulk, rest, is_opaque, is_blank = list[bytes](), list[bytes](), False, False
    for _, value in leaves(sample):
        kind = family(value)
        if kind in ("str", "bytes"):
            is_long = len(value) > _LONG_TEXT and not (kind == "str" and _FILE_NAME.fullmatch(value))
            text = value.encode("utf-8", "surrogatepass") if kind == "str" else bytes(value)
            (bulk if is_long else rest).extend((text, b"\0"))
        elif kind in ("other", "lazy") or (values := as_numpy(value)) is None:
            is_opaque |= value is not None
        else:
            varies = values.size > 1 and (values != values.flat[0]).any()
            is_blank |= not varies and values.size > 8  # a blank image says nothing of which sample it was
            (bulk if varies else rest).extend((repr(values.shape).encode(), values.tobytes()))
    of_bulk = _digest(bulk) if bulk else 0
    is_known = not is_opaque and (bulk or (rest and not is_blank))
    return of_bulk, _digest([of_bulk.to_bytes(8, "little"), *rest]) if is_known else 0


class Fingerprinter:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._listings: dict[int, tuple[Listing | None, bool]] = {}

    def of_batch(self, batch: LoadedBatch, positions: Sequence[int]) -> array.array[int]:
        numbers, opened = array.array("Q"), batch.opened.by_entry(any_kind=True) if batch.opened else {}
        for entry, (position, sample) in enumerate(zip(positions, batch.samples)):
            of_path, of_file, of_sample = 0, 0, (0, 0)
            with may_fail():
                of_sample = _of_sample(sample) if sample is not MISSING else of_sample
            if batch.keys is not None and (path := self._file(batch.keys[entry], entry, opened)):
                with may_fail():
                    if 0 < (status := os.stat(path)).st_size <= _LARGEST_FILE:
                        of_file = _of_file(path, status.st_size, status.st_mtime_ns)
                        of_path = _digest([os.fsencode(path)])
            numbers.extend((position, of_path, of_file, *of_sample))
        return numbers

    def _file(self, key: Any, entry: int, opened: dict[int, list[str]]) -> str | None:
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
        texts = [] if is_unseen else [path for path in paths if os.path.getsize(path) >= _LEAST_LABEL_FILE]
        return max(data or texts, key=os.path.getsize, default=None)


def _rows(tally: Tally) -> Numbers:
    return np.frombuffer(tally.fingerprints, np.uint64).reshape(-1, len(_COLUMNS))


def _table(tally: Tally) -> Numbers:
    """A file or a bulk stands for a sample only if it is that sample's alone, and most samples have one."""
    table = _rows(tally)
    for name, column in ((_PATH, _FILE), (_BULK, _BULK)):
        order, is_own = table[:, name].argsort(), table[:, name] != 0  # `unique` and `isin` take far more memory
        repeats = np.flatnonzero(np.diff(table[order, name]) == 0)
        is_own[order[repeats]] = is_own[order[repeats + 1]] = False
        table[~is_own if 2 * is_own.sum() >= len(table) else slice(None), column] = 0
    return table


def without_a_fingerprint(tally: Tally) -> int:
    return tally.scanned - int(_rows(tally)[:, _FILE:].any(axis=1).sum())


def overlaps(target: Target, tally: Tally, other: Target, others: Tally) -> Iterator[tuple[int, Finding]]:
    ours, theirs = _table(tally), _table(others)
    is_found = np.zeros(len(ours), bool)
    for column, how in _MATCHES.items():
        order = theirs[:, column].argsort(kind="stable")
        ranked = theirs[order, column]
        if not len(ranked):
            return
        places = np.searchsorted(ranked, ours[:, column]).clip(max=len(ranked) - 1)
        matches = (ranked[places] == ours[:, column]) & (ours[:, column] != 0) & ~is_found
        is_found |= matches
        for row in np.flatnonzero(matches):
            yield _finding(target, int(ours[row, _POSITION]), other, int(theirs[order[places[row]], _POSITION]), how)


def _finding(target: Target, position: int, other: Target, twin: int, how: str) -> tuple[int, Finding]:
    name = f"at position {twin % STREAM}" if other.job.stream else f"as its sample {brief(other.keys[twin])}"
    name += f" ({path})" if (path := _path(other, twin)) else ""
    problem = f"is also in the other split, {name}: {how}"
    key = None if target.job.stream else target.keys[position]
    finding = Finding("split-overlap", problem, "warning", key, help=(_ADVICE,), blame="sample")
    file = _path(target, position)
    return position, finding if file is None else with_listed_file(finding, file, "folder")


def _path(target: Target, position: int) -> str | None:
    return None if target.job.stream else listed_file(target.job.dataset, target.keys[position])
