"""Takes 64-bit fingerprints of samples and their files, by which `against.py` finds the samples in both splits."""

from __future__ import annotations

import array
import dataclasses
import functools
import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core.arrays import as_numpy, without_masked
from .._core.checksum import checksum_of_fields
from .._core.evidence import Source
from .._core.fields import ARRAYS, Children, FieldPath, children, family, is_wide, leaves
from .._core.listing import Listing, listed_file, listing_of
from .._core.unwrap import innermost
from .._core.user_code import may_fail
from .._diagnose.files import is_label, reads_in_c
from .._diagnose.sources import existing
from .._workers.batch import MISSING, LoadedBatch

# The six numbers that are kept of each sample. A fingerprint of 0 means that the sample has none of that sort.
POSITION = 0
MARKS = 1  # One more than the checksum that a `Finding` would have, and the bit `IS_RICH`.
PATH = 2  # The fingerprint of the path of its main file.
FILE = 3  # That of the bytes of its main file.
CONTENT = 4  # That of its values that cannot be a label, an index or a name.
WHOLE = 5  # That of all its values.
NUMBERS_PER_SAMPLE = 6

# A sample is rich if it holds too much to equal another by chance. It takes any one of these.
IS_RICH = 1 << 20
_RICH_VALUES = 32  # distinct values in one array
_RICH_TEXT = 200  # characters
_RICH_FILE = 4096  # bytes

_LONGEST_LABEL = 16  # characters
_LONGEST_CONSTANT_LABEL = 8  # values; a larger array of one value is a blank image
_FILE_NAME = re.compile(r"\S*\.\w{1,5}")
_SMALLEST_TEXT_FILE = 64  # bytes; a smaller one holds a label
_LARGEST_FILE = 1 << 28  # A larger one holds many samples.
_MOST_WIDE_MAPPINGS = 8


class _ValuePrints(NamedTuple):
    """What a sample's values give."""

    content: int = 0
    whole: int = 0
    marks: int = 0
    size: int = 0  # The number of values in its arrays.


class _FilePrints(NamedTuple):
    """What a sample's main file gives."""

    path: int = 0
    content: int = 0
    size: int = 0  # bytes


_NO_FILE = _FilePrints()


class _WideMapping(NamedTuple):
    """Stands for a wide mapping, such as a vocabulary, among the leaves of a sample."""

    fingerprint: int


class Fingerprinter:
    """Takes the fingerprints of one dataset's samples, in one worker."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        # By the `id` of each innermost dataset: its list of files, and whether it reads files in ways that are unseen.
        self._listings: dict[int, tuple[Listing | None, bool]] = {}
        # By `id`. The mapping itself is held, so that its `id` stays its own.
        self._wide_mappings: dict[int, tuple[Any, _WideMapping]] = {}

    def of_batch(self, batch: LoadedBatch, positions: Sequence[int]) -> array.array[int]:
        """Return the six numbers of each sample, end to end."""
        numbers = array.array("Q")
        opened = {}
        if batch.opened:
            opened = batch.opened.by_entry(any_kind=True)
        for entry, (position, sample) in enumerate(zip(positions, batch.samples)):
            values = self._of_sample(sample)
            path = None
            if batch.keys is not None:
                path = self._main_file(batch.keys[entry], entry, opened, values.size)
            file = _of_file(path)
            marks = values.marks
            if file.size >= _RICH_FILE:
                marks |= IS_RICH
            numbers.extend((position, marks, file.path, file.content, values.content, values.whole))
        return numbers

    def _of_sample(self, sample: Any) -> _ValuePrints:
        if sample is not MISSING:
            with may_fail():  # A sample that refuses to be read has no fingerprint, and the report counts those.
                return _of_values(self._leaves(sample))
        return _ValuePrints()

    def _leaves(self, sample: Any) -> list[Any]:
        """Return the sample's leaves, with each wide mapping as one."""
        if isinstance(sample, ARRAYS):  # For a small row, starting a walk would add a tenth to the time.
            return [sample]
        values = []
        for path, value in leaves(sample, children_of=_children_unless_wide):
            if _is_a_wide_mapping(path, value):
                value = self._of_wide_mapping(value)
            values.append(value)
        return values

    def _of_wide_mapping(self, mapping: Any) -> _WideMapping:
        """Return what stands for a wide mapping. A vocabulary that all samples share is read only once."""
        if id(mapping) not in self._wide_mappings:
            if len(self._wide_mappings) == _MOST_WIDE_MAPPINGS:
                self._wide_mappings.clear()
            values = [value for _, value in leaves(mapping)]
            prints = _of_values([repr(list(mapping)), *values])
            self._wide_mappings[id(mapping)] = mapping, _WideMapping(prints.whole)
        _, stand_in = self._wide_mappings[id(mapping)]
        return stand_in

    def _main_file(self, key: Any, entry: int, opened: dict[int, list[str]], sample_size: int) -> str | None:
        """Return the sample's main file: not its label, and not a mask, which may be blank for many samples.

        `opened` has the files that each entry of the batch has opened.
        """
        path = listed_file(self._dataset, key)
        if path:
            return path
        dataset, key = innermost(self._dataset, key)
        if id(dataset) not in self._listings:
            self._listings[id(dataset)] = listing_of(dataset), reads_in_c(dataset)
        listing, reads_unseen = self._listings[id(dataset)]

        candidates = []
        if listing is not None and type(key) is int:
            candidates.append(listing.path(key))
        if entry in opened:
            candidates += _opened_only_by(entry, opened)
        if not candidates:
            return None
        paths = list(filter(existing, candidates))

        data_files = [path for path in paths if not is_label(Source(path))]
        if data_files:
            return max(data_files, key=os.path.getsize)
        if reads_unseen:
            return None
        # A text file with fewer bytes than the sample has values is its label, beside a file that was read unseen.
        smallest = max(_SMALLEST_TEXT_FILE, sample_size)
        texts = [path for path in paths if os.path.getsize(path) >= smallest]
        return max(texts, key=os.path.getsize, default=None)


def _opened_only_by(entry: int, opened: dict[int, list[str]]) -> list[str]:
    """Return the files that an entry has opened, and its neighbour in the batch has not."""
    neighbours = opened.get(entry + 1) or opened.get(entry - 1, [])
    return [path for path in opened[entry] if path not in neighbours]


def _is_a_wide_mapping(path: FieldPath, value: Any) -> bool:
    return isinstance(value, dict) and bool(path) and is_wide(value)


def _children_unless_wide(path: FieldPath, value: Any) -> Children:
    if _is_a_wide_mapping(path, value):
        return None
    return children(value)


def _digest(parts: Iterable[bytes]) -> int:
    """Return a fingerprint of the bytes. It is never 0."""
    digest = hashlib.blake2b(digest_size=8)
    for part in parts:
        digest.update(part)
    return int.from_bytes(digest.digest(), "little") or 1


# Files


def _of_file(path: str | None) -> _FilePrints:
    if path is None:
        return _NO_FILE
    try:
        status = os.stat(path)
        if not 0 < status.st_size <= _LARGEST_FILE:
            return _NO_FILE
        content = _digest_of_file(path, status.st_size, status.st_mtime_ns)
        return _FilePrints(_digest([os.fsencode(path)]), content, status.st_size)
    except (OSError, ValueError):  # The load of this sample has reported that.
        return _NO_FILE


@functools.lru_cache(maxsize=256)
def _digest_of_file(path: str, size: int, changed_at: int) -> int:
    """Return the fingerprint of a file's bytes. `size` and `changed_at` keep the cache from going stale."""
    with open(path, "rb") as file:
        return _digest(iter(functools.partial(file.read, 1 << 20), b""))


# Values


def _of_values(values: Iterable[Any]) -> _ValuePrints:
    """Return the fingerprints of a sample's leaves."""
    collector = _ValueCollector([], [], [])
    for value in values:
        collector.add(value)
    return collector.prints()


@dataclasses.dataclass(slots=True)
class _ValueCollector:
    """Sorts the bytes of a sample's leaves into its content, and the rest, which may be labels or names."""

    content: list[bytes]
    rest: list[bytes]
    for_checksum: list[Any]  # Each leaf as a text, bytes or a NumPy array, or else as None.
    size: int = 0
    is_rich: bool = False
    has_a_blank_image: bool = False
    has_an_unreadable_leaf: bool = False

    def add(self, value: Any) -> None:
        if type(value) is _WideMapping:
            self.rest.append(value.fingerprint.to_bytes(8, "little"))
            self.for_checksum.append(None)
            return
        kind = family(value)
        if kind == "str":
            is_content = len(value) > _LONGEST_LABEL and not _FILE_NAME.fullmatch(value)
            self._add_text(value, value.encode("utf-8", "surrogatepass"), is_content)
            return
        if kind == "bytes":
            self._add_text(value, bytes(value), is_content=len(value) > _LONGEST_LABEL)
            return

        values = None
        if kind not in ("other", "lazy"):
            values = as_numpy(without_masked(value))
        self.for_checksum.append(values)
        if values is not None:
            self._add_array(values)
        elif value is not None:
            self.has_an_unreadable_leaf = True

    def _add_text(self, text: str | bytes, data: bytes, is_content: bool) -> None:
        parts = self.content if is_content else self.rest
        parts.extend((data, b"\0"))
        self.for_checksum.append(text)
        if len(text) > _RICH_TEXT:
            self.is_rich = True

    def _add_array(self, values: np.ndarray[Any, Any]) -> None:
        data = values.tobytes()
        self.size += values.size
        # Comparing the bytes with themselves, one value further on, is several times faster than `!=` and `any`.
        is_constant = data.startswith(memoryview(data)[values.itemsize :])
        if is_constant:
            self.rest.extend((_shape_as_bytes(values.shape), data))
            self.has_a_blank_image |= values.size > _LONGEST_CONSTANT_LABEL
        else:
            self.content.extend((_shape_as_bytes(values.shape), data))
        if not self.is_rich:
            self.is_rich = _has_many_distinct_values(values)

    def prints(self) -> _ValuePrints:
        content = 0
        if self.content:
            content = _digest(self.content)
        whole = 0
        if self._tells_which_sample_it_is():
            whole = _digest([content.to_bytes(8, "little"), *self.rest])
        marks = 0
        digits = checksum_of_fields(self.for_checksum)
        if digits is not None:
            marks = 1 + int(digits, 16)
        if self.is_rich:
            marks |= IS_RICH
        return _ValuePrints(content, whole, marks, self.size)

    def _tells_which_sample_it_is(self) -> bool:
        """Return False if unlike samples could give the same bytes, as two blank images with one label do."""
        if self.has_an_unreadable_leaf:
            return False
        if self.content:
            return True
        return bool(self.rest) and not self.has_a_blank_image


def checksum_in(marks: int) -> str | None:
    """Return the checksum of a sample's values from its `MARKS`, as a `Finding` holds it."""
    number = marks % IS_RICH
    if number == 0:
        return None
    return f"{number - 1:04x}"


@functools.lru_cache(maxsize=1024)
def _shape_as_bytes(shape: tuple[int, ...]) -> bytes:
    return repr(shape).encode()


def _has_many_distinct_values(values: np.ndarray[Any, Any]) -> bool:
    if values.size < _RICH_VALUES:
        return False
    step = (values.size // 128) | 1  # An odd step does not stay in one column of an image.
    return len(set(values.reshape(-1)[::step].tolist())) >= _RICH_VALUES
