"""A plain folder as a dataset. Nothing in it is ever unpickled as code."""

from __future__ import annotations

import array
import collections
import importlib
import os
import pickle
import stat
import tarfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .._core.text import clean, count

_IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # Pillow hands some others to outside programs
_KINDS = {".npy": "npy", ".npz": "npz", ".pt": "pt", ".pth": "pt", ".h5": "hdf5", ".hdf5": "hdf5"}
_KINDS |= dict.fromkeys(_IMAGES, "image")
_NEEDS = {"image": ("PIL", "pillow"), "hdf5": ("h5py", "h5py")}
_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir")
_LARGE_FILE = 64 << 20


def _read_npy(path: str) -> Any:
    with open(path, "rb") as file:
        if file.read(6) != np.lib.format.MAGIC_PREFIX:
            raise ValueError("it is not a .npy file, whatever its name says")
    return np.asarray(np.load(path, mmap_mode="r" if os.path.getsize(path) > _LARGE_FILE else None, allow_pickle=False))


def _read_npz(path: str) -> Any:
    with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
        return dict(arrays)


def _read_pt(path: str) -> Any:
    refusal = ValueError("it is damaged, or holds objects other than tensors and plain data, which are never unpickled")
    if tarfile.is_tarfile(path):  # before torch 2.6, weights_only did not cover this old format
        raise refusal
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise refusal from None


def _read_image(path: str) -> Any:
    from PIL import Image

    with Image.open(path, formats=_IMAGE_FORMATS) as image:
        pixels = np.asarray(image)
    return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)


def _read_hdf5(path: str) -> Any:
    import h5py

    arrays = {}

    def keep(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            arrays[name] = item[()]

    with h5py.File(path, "r") as file:
        # A lone group is often named after its file, which would make every file's keys differ.
        lone = next(iter(file.values())) if len(file) == 1 else None
        (lone if isinstance(lone, h5py.Group) else file).visititems(keep)
    return arrays


_READERS = {"npy": _read_npy, "npz": _read_npz, "pt": _read_pt, "image": _read_image, "hdf5": _read_hdf5}


def _extension(path: str) -> str:
    return os.path.splitext(path)[1].lower()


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
        for name in self._walk():
            if kind := _KINDS.get(_extension(name)):
                self.kinds[kind] += 1
                self._names += os.fsencode(name)
                self._ends.append(len(self._names))
            else:
                self._others[clean(_extension(name), 20) or "without an extension"] += 1
        if self.unlisted and not self.kinds:
            raise self.unlisted[0]
        if not self.kinds:
            raise ValueError(f"{clean(self.root)} holds no .npy, .npz, .pt, HDF5 or image file. {self.passed_over}")
        for kind, (module, package) in _NEEDS.items():
            if kind in self.kinds and not _is_installed(module):
                files = count(self.kinds[kind], f"{kind} file")
                raise ImportError(f"reading the {files} in this folder needs {package}: pip install {package}")

    def _walk(self) -> Iterator[str]:
        visited = set()
        for folder, inner, names in os.walk(self.root, onerror=self.unlisted.append, followlinks=True):
            if (real := os.path.realpath(folder)) in visited:
                inner.clear()
                continue
            visited.add(real)
            inner[:] = sorted(filter(_is_wanted, inner))
            prefix = os.path.relpath(folder, self.root)
            prefix = "" if prefix == os.curdir else prefix + os.sep
            if hidden := sum(name.startswith(".") and _extension(name) in _KINDS for name in names):
                self._others["hidden, which a dataset may still pick up"] += hidden
            yield from (prefix + name for name in sorted(filter(_is_wanted, names)))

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
        if os.path.islink(path) and not os.path.exists(path):
            raise FileNotFoundError(f"it is a broken link to {os.readlink(path)!r}")
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or not status.st_size:
            raise ValueError("the file is empty" if stat.S_ISREG(status.st_mode) else "it is not a regular file")
        kind = _KINDS[_extension(path)]
        content = _READERS[kind](path)
        return {kind: content} if self.mixed else content


def _is_wanted(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _CLUTTER


def _is_installed(module: str) -> bool:
    try:
        importlib.import_module(module)
    except ImportError:
        return False
    return True
