"""A plain folder as a dataset."""

from __future__ import annotations

import array
import collections
import importlib
import os
from typing import Any

from .._core import datafiles
from .._core.text import clean, count

_NEEDS = {"image": ("PIL", "pillow"), "hdf5": ("h5py", "h5py")}


class Folder:
    """One sample for each data file. Where there are several kinds, it is `{kind: content}`, to keep them apart."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = os.fspath(root)
        if not os.path.isdir(self.root):
            raise NotADirectoryError(f"there is no folder {clean(self.root)}")
        self.kinds: collections.Counter[str] = collections.Counter()
        self.unlisted: list[OSError] = []
        self._others: collections.Counter[str] = collections.Counter()
        self._names, self._ends = bytearray(), array.array("q", [0])  # a third of the memory of a list
        for name in datafiles.names_under(self.root, self.unlisted.append):
            self._add(name)
        if self.unlisted and not self.kinds:
            raise self.unlisted[0]
        if not self.kinds:
            raise ValueError(f"{clean(self.root)} holds no .npy, .npz, .pt, HDF5 or image file. {self.passed_over}")
        for kind, (module, package) in _NEEDS.items():
            if kind in self.kinds and not _is_installed(module):
                files = count(self.kinds[kind], f"{kind} file")
                raise ImportError(f"reading the {files} in this folder needs {package}: pip install {package}")

    def _add(self, name: str) -> None:
        kind = datafiles.kind_of(name)
        if datafiles.is_hidden(name):
            if kind is not None:
                self._others["hidden, which a dataset may still pick up"] += 1
        elif kind is None:
            self._others[clean(datafiles.extension(name), 20) or "without an extension"] += 1
        else:
            self.kinds[kind] += 1
            self._names += os.fsencode(name)
            self._ends.append(len(self._names))

    @property
    def mixed(self) -> bool:
        return len(self.kinds) > 1

    @property
    def passed_over(self) -> str:
        kinds = ", ".join(f"{number:,} {extension}" for extension, number in self._others.most_common(6))
        return f"Not read: {count(self._others.total(), 'file')} of other kinds ({kinds})." if kinds else ""

    def __len__(self) -> int:
        return len(self._ends) - 1

    def _safeloader_source(self, index: int) -> str:
        return os.path.join(self.root, os.fsdecode(bytes(self._names[self._ends[index] : self._ends[index + 1]])))

    def folder_of(self, index: int) -> str:
        return os.path.dirname(self._safeloader_source(index))

    def __getitem__(self, index: int) -> Any:
        path = self._safeloader_source(index)
        content = datafiles.read(path)
        return {datafiles.kind_of(path): content} if self.mixed else content


def _is_installed(module: str) -> bool:
    try:
        importlib.import_module(module)
    except ImportError:
        return False
    return True
