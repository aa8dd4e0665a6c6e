"""A plain folder of data files, as a dataset that `scan` can read."""

from __future__ import annotations

import array
import collections
import importlib
import os
from typing import Any

from .._core import datafiles
from .._core.audio import SAMPLE_RATE, WAVEFORM
from .._core.fields import FieldPath
from .._core.text import clean, count

# The module that reads each kind of file, and the package that it comes in.
_OPTIONAL_READERS = {
    "image": ("PIL", "pillow"),
    "hdf5": ("h5py", "h5py"),
    "audio": ("soundfile", "soundfile"),
    "nifti": ("nibabel", "nibabel"),
}
# The field of each kind of file in which some axes may have any size, and those axes.
_FREE_AXES: dict[str, tuple[FieldPath, tuple[int, ...]]] = {
    "image": ((), (1, 2)),
    "audio": ((WAVEFORM,), (1,)),
    "nifti": ((), (0, 1, 2, 3)),
}
_MOST_EXTENSIONS_NAMED = 6


class Folder:
    """One sample for each data file under `root`.

    Where there are several kinds of file, a sample is `{kind: content}`, so that each is compared with its own kind.
    """

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = os.fspath(root)
        if not os.path.isdir(self.root):
            raise NotADirectoryError(f"there is no folder {clean(self.root)}")
        self.kinds: collections.Counter[str] = collections.Counter()  # The number of files of each kind.
        self.listing_errors: list[OSError] = []
        self._unread: collections.Counter[str] = collections.Counter()  # The other files, by extension.
        # The names lie end to end, which takes a third of the memory of a list.
        self._names = bytearray()
        self._name_ends = array.array("q", [0])
        self._list(passed_over=frozenset())
        passed_over = self._kinds_to_pass_over()
        if passed_over:
            self._list(passed_over)
        self._check_that_it_can_be_read()

    def _list(self, passed_over: frozenset[str]) -> None:
        """Number the data files anew, but for those of these kinds."""
        for collection in (self.kinds, self.listing_errors, self._unread, self._names):
            collection.clear()
        del self._name_ends[1:]
        for name in datafiles.names_under(self.root, self.listing_errors.append):
            self._add(name, passed_over)

    def _kinds_to_pass_over(self) -> frozenset[str]:
        """Return the kinds that are no samples here. Beside other data, audio and NIfTI must be most of the files."""
        source_kinds = datafiles.SOURCE_KINDS.intersection(self.kinds)
        source_files = sum(self.kinds[kind] for kind in source_kinds)
        other_files = self.kinds.total() - source_files
        if not other_files:
            return frozenset()
        if source_files <= other_files:
            return source_kinds
        return frozenset(kind for kind in source_kinds if not _is_installed(_OPTIONAL_READERS[kind][0]))

    def _add(self, name: str, passed_over: frozenset[str]) -> None:
        kind = datafiles.kind_of(name)
        if datafiles.is_hidden(name):
            if kind is not None:
                self._unread["hidden, which a dataset may still pick up"] += 1
        elif kind is None or kind in passed_over:
            extension = clean(datafiles.extension(name), 20)
            self._unread[extension or "without an extension"] += 1
        else:
            self.kinds[kind] += 1
            self._names += os.fsencode(name)
            self._name_ends.append(len(self._names))

    def _check_that_it_can_be_read(self) -> None:
        if not self.kinds:
            if self.listing_errors:
                raise self.listing_errors[0]
            problem = f"{clean(self.root)} holds no .npy, .npz, .pt, HDF5, image, audio or NIfTI file."
            raise ValueError(f"{problem} {self.note_on_unread_files()}")
        for kind, (module, package) in _OPTIONAL_READERS.items():
            if kind in self.kinds and not _is_installed(module):
                files = count(self.kinds[kind], f"{kind} file")
                raise ImportError(f"reading the {files} in this folder needs {package}: pip install {package}")

    @property
    def mixed(self) -> bool:
        """True if it holds several kinds of data file."""
        return len(self.kinds) > 1

    def free_axes(self, path: FieldPath) -> tuple[int, ...]:
        """Return the axes of a field that may have any size, such as an image's height or a recording's length."""
        for kind, (inside, axes) in _FREE_AXES.items():
            if path == self._path_in_a_sample(kind, inside):
                return axes
        return ()

    @property
    def path_of_sample_rates(self) -> FieldPath | None:
        """Where a recording has its sample rate, or None if there is no audio."""
        return self._path_in_a_sample("audio", (SAMPLE_RATE,))

    def _path_in_a_sample(self, kind: str, inside: FieldPath) -> FieldPath | None:
        """Return the path of a field that is `inside` the files of one kind, or None if there are no such files."""
        if kind not in self.kinds:
            return None
        if self.mixed:
            return (kind, *inside)
        return inside

    def note_on_unread_files(self) -> str:
        """Return a sentence on the files that are no samples. It is empty if there are none."""
        if not self._unread:
            return ""
        commonest = self._unread.most_common(_MOST_EXTENSIONS_NAMED)
        kinds = ", ".join(f"{number:,} {extension}" for extension, number in commonest)
        return f"Not read: {count(self._unread.total(), 'file')} of other kinds ({kinds})."

    def folder_of(self, index: int) -> str:
        return os.path.dirname(self._safeloader_source(index))

    def _safeloader_source(self, index: int) -> str:
        """Return a sample's file. `listed_file` looks for a method of this name."""
        name = self._names[self._name_ends[index] : self._name_ends[index + 1]]
        return os.path.join(self.root, os.fsdecode(bytes(name)))

    def __len__(self) -> int:
        return len(self._name_ends) - 1

    def __getitem__(self, index: int) -> Any:
        path = self._safeloader_source(index)
        content = datafiles.read(path)
        if self.mixed:
            return {datafiles.kind_of(path): content}
        return content


def _is_installed(module: str) -> bool:
    try:
        importlib.import_module(module)
    except ImportError:
        return False
    return True
