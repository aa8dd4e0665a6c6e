"""Takes 64-bit fingerprints of samples and their files, by which `against.py` and `duplicates.py` find copies."""

from __future__ import annotations

import array
import dataclasses
import functools
import os
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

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
from .copied_windows import add_anchors
from .digests import digest
from .group_keys import GroupKeys
from .manifests import FileColumn, file_columns
from .traits import Label, Leaf, labels_of, print_of_half
from .windows import WindowFinder, Windows

if TYPE_CHECKING:
    from .inputs import ScanSettings

# The numbers that are kept of each sample. A fingerprint of 0 means that the sample has none of that sort.
POSITION = 0
MARKS = 1  # One more than the checksum that a `Finding` would have, and the bit `IS_RICH`.
PATH = 2  # The fingerprint of the path of its main file.
FILE = 3  # That of the bytes of its main file.
CONTENT = 4  # That of its values that cannot be a label, an index or a name.
WHOLE = 5  # That of all its values.
# Only a search for duplicates takes these two.
ALL_FILES = 6  # That of the bytes of all its data files, since a blank mask may be the largest.
HALF = 7  # That of every second value.
_NUMBERS_PER_SAMPLE = 8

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


@dataclasses.dataclass
class Fingerprints:
    """What is kept of some samples, to compare them with others. The mappings go by a sample's position."""

    numbers: array.array[int] = dataclasses.field(default_factory=lambda: array.array("Q"))
    files: dict[int, str] = dataclasses.field(default_factory=dict)
    labels: dict[int, tuple[Label, ...]] = dataclasses.field(default_factory=dict)
    keys: GroupKeys = dataclasses.field(default_factory=GroupKeys)
    windows: Windows = dataclasses.field(default_factory=dict)
    anchors: array.array[int] = dataclasses.field(default_factory=lambda: array.array("Q"))
    with_unseen_files: int = 0  # The samples with no known file, of a dataset that may read files in C.

    def __iadd__(self, other: Fingerprints) -> Fingerprints:
        self.numbers += other.numbers
        self.files |= other.files
        self.labels |= other.labels
        self.keys.merge(other.keys)
        for layout, windows in other.windows.items():
            self.windows.setdefault(layout, array.array("Q")).extend(windows)
        self.anchors += other.anchors
        self.with_unseen_files += other.with_unseen_files
        return self

    def table(self) -> np.ndarray[Any, Any]:
        """Return the numbers, with a row for each sample."""
        return np.frombuffer(self.numbers, np.uint64).reshape(-1, _NUMBERS_PER_SAMPLE)


class _KnownFiles(NamedTuple):
    """What one innermost dataset shows of its files."""

    listing: Listing | None
    reads_unseen: bool
    columns: list[FileColumn]  # Only where it reads unseen, since a file that was seen to be opened is better proof.


class _ValuePrints(NamedTuple):
    """What a sample's values give."""

    content: int = 0
    whole: int = 0
    marks: int = 0
    size: int = 0  # The number of values in its arrays.
    leaves: Sequence[Leaf] = ()
    largest: Any = None  # Its largest array that is not constant, as the dataset has returned it.
    is_blank: bool = False  # It has an array of one value, and else only labels or names.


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

    def __init__(self, settings: ScanSettings) -> None:
        self._settings = settings
        self._dataset = settings.dataset
        self._window_finder = WindowFinder(settings.dataset)
        self._known_files: dict[int, _KnownFiles] = {}  # By the `id` of each innermost dataset.
        # By `id`. The mapping itself is held, so that its `id` stays its own.
        self._wide_mappings: dict[int, tuple[Any, _WideMapping]] = {}

    def of_batch(self, batch: LoadedBatch, positions: Sequence[int]) -> Fingerprints:
        """Return what is kept of each sample."""
        prints = Fingerprints()
        opened = {}
        if batch.opened:
            opened = batch.opened.by_entry(any_kind=True)
        for entry, (position, sample) in enumerate(zip(positions, batch.samples)):
            values = self._of_sample(sample)
            self._window_finder.add(values.largest, prints.windows)
            add_anchors(values.largest, prints.anchors)
            paths = []
            if batch.keys is not None:
                paths = self._data_files(batch.keys[entry], entry, opened, values.size)
                if not paths and self._files_known_for(batch.keys[entry]).reads_unseen:
                    prints.with_unseen_files += 1
            self._add(prints, position, values, paths)
            if self._settings.key is not None and sample is not MISSING:
                prints.keys.read(self._settings.key, sample, position)
        return prints

    def _add(self, prints: Fingerprints, position: int, values: _ValuePrints, paths: list[str]) -> None:
        """Add one sample, whose main file is the first of `paths`."""
        file = _NO_FILE
        if paths:
            file = _of_file(paths[0])
            prints.files[position] = paths[0]
        marks = values.marks
        if file.size >= _RICH_FILE:
            marks |= IS_RICH
        all_files = 0
        half = 0
        if self._settings.duplicates:
            if not values.is_blank:  # The empty masks of unlike images are equal files.
                all_files = _of_all_files(paths)
            half = print_of_half(values.leaves)
            prints.labels[position] = labels_of(values.leaves)
        prints.numbers.extend((position, marks, file.path, file.content, values.content, values.whole, all_files, half))

    def _of_sample(self, sample: Any) -> _ValuePrints:
        if sample is not MISSING:
            with may_fail():  # A sample that refuses to be read has no fingerprint, and the report counts those.
                return _of_values(self._leaves(sample))
        return _ValuePrints()

    def _leaves(self, sample: Any) -> list[tuple[FieldPath, Any]]:
        """Return the sample's leaves, with each wide mapping as one."""
        if isinstance(sample, ARRAYS):  # For a small row, starting a walk would add a tenth to the time.
            return [((), sample)]
        values = []
        for path, value in leaves(sample, children_of=_children_unless_wide):
            if _is_a_wide_mapping(path, value):
                value = self._of_wide_mapping(value)
            values.append((path, value))
        return values

    def _of_wide_mapping(self, mapping: Any) -> _WideMapping:
        """Return what stands for a wide mapping. A vocabulary that all samples share is read only once."""
        if id(mapping) not in self._wide_mappings:
            if len(self._wide_mappings) == _MOST_WIDE_MAPPINGS:
                self._wide_mappings.clear()
            prints = _of_values([((), repr(list(mapping))), *leaves(mapping)])
            self._wide_mappings[id(mapping)] = mapping, _WideMapping(prints.whole)
        _, stand_in = self._wide_mappings[id(mapping)]
        return stand_in

    def _files_known_for(self, key: Any) -> _KnownFiles:
        dataset, _ = innermost(self._dataset, key)
        if id(dataset) not in self._known_files:
            reads_unseen = reads_in_c(dataset)
            columns = []
            if reads_unseen:
                columns = file_columns(dataset)
            self._known_files[id(dataset)] = _KnownFiles(listing_of(dataset), reads_unseen, columns)
        return self._known_files[id(dataset)]

    def _data_files(self, key: Any, entry: int, opened: dict[int, list[str]], sample_size: int) -> list[str]:
        """Return the sample's files but for its label. The largest comes first, since a mask is most often smaller.

        `opened` has the files that each entry of the batch has opened.
        """
        path = listed_file(self._dataset, key)
        if path:
            return [path]
        known = self._files_known_for(key)
        _, key = innermost(self._dataset, key)

        candidates: list[str | None] = []
        if entry in opened:
            candidates += _opened_only_by(entry, opened)
        if type(key) is int:
            candidates += [column.path(key) for column in known.columns]
            if known.listing is not None:
                candidates.append(known.listing.path(key))
        paths = [path for path in dict.fromkeys(candidates) if path and existing(path)]
        paths.sort(key=os.path.getsize, reverse=True)

        data_files = [path for path in paths if not is_label(Source(path))]
        if data_files or known.reads_unseen:
            return data_files
        # A text file with fewer bytes than the sample has values is its label, beside a file that was read unseen.
        smallest = max(_SMALLEST_TEXT_FILE, sample_size)
        return [path for path in paths if os.path.getsize(path) >= smallest]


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


# Files


def _of_all_files(paths: list[str]) -> int:
    contents = sorted(_of_file(path).content for path in paths)
    if not contents or 0 in contents:
        return 0
    return digest(content.to_bytes(8, "little") for content in contents)


def _of_file(path: str) -> _FilePrints:
    try:
        status = os.stat(path)
        if not 0 < status.st_size <= _LARGEST_FILE:
            return _NO_FILE
        content = _digest_of_file(path, status.st_size, status.st_mtime_ns)
        return _FilePrints(digest([os.fsencode(path)]), content, status.st_size)
    except (OSError, ValueError):  # The load of this sample has reported that.
        return _NO_FILE


@functools.lru_cache(maxsize=256)
def _digest_of_file(path: str, size: int, changed_at: int) -> int:
    """Return the fingerprint of a file's bytes. `size` and `changed_at` keep the cache from going stale."""
    with open(path, "rb") as file:
        return digest(iter(functools.partial(file.read, 1 << 20), b""))


# Values


def _of_values(fields: Iterable[tuple[FieldPath, Any]]) -> _ValuePrints:
    """Return the fingerprints of a sample's leaves."""
    collector = _ValueCollector([], [], [])
    read = []
    largest = None
    largest_size = 0
    for path, value in fields:
        parts_before = len(collector.content)
        collector.add(value)
        leaf = Leaf(path, collector.for_checksum[-1], is_content=len(collector.content) > parts_before)
        read.append(leaf)
        if leaf.is_content and isinstance(value, ARRAYS) and leaf.size > largest_size:
            largest = value
            largest_size = leaf.size
    return collector.prints(read, largest)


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

    def prints(self, read: list[Leaf], largest: Any) -> _ValuePrints:
        content = 0
        if self.content:
            content = digest(self.content)
        whole = 0
        if self._tells_which_sample_it_is():
            whole = digest([content.to_bytes(8, "little"), *self.rest])
        marks = 0
        digits = checksum_of_fields(self.for_checksum)
        if digits is not None:
            marks = 1 + int(digits, 16)
        if self.is_rich:
            marks |= IS_RICH
        is_blank = self.has_a_blank_image and not self.content
        return _ValuePrints(content, whole, marks, self.size, read, largest, is_blank)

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
