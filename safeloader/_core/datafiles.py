"""Finding and reading the data files in a plain folder. Nothing in them is ever unpickled as code."""

from __future__ import annotations

import os
import pickle
import stat
import tarfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

_IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # Pillow hands some others to outside programs
_KINDS = {".npy": "npy", ".npz": "npz", ".pt": "pt", ".pth": "pt", ".h5": "hdf5", ".hdf5": "hdf5"}
_KINDS |= dict.fromkeys(_IMAGES, "image")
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


def extension(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def kind_of(path: str) -> str | None:
    """None for a file that is not read."""
    return _KINDS.get(extension(path))


def is_hidden(path: str) -> bool:
    return os.path.basename(path).startswith(".")


def read(path: str) -> Any:
    if os.path.islink(path) and not os.path.exists(path):
        raise FileNotFoundError(f"it is a broken link to {os.readlink(path)!r}")
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    if not status.st_size:
        raise ValueError("the file is empty")
    return _READERS[_KINDS[extension(path)]](path)


def names_under(root: str, on_error: Callable[[OSError], None]) -> Iterator[str]:
    """The relative path of every file, in order. Hidden folders and the likes of `Thumbs.db` are passed over."""
    visited = set()
    for folder, inner, names in os.walk(root, onerror=on_error, followlinks=True):
        real = os.path.realpath(folder)
        if real in visited:
            inner.clear()
            continue
        visited.add(real)
        inner[:] = sorted(name for name in inner if not is_hidden(name) and name.lower() not in _CLUTTER)
        prefix = os.path.relpath(folder, root)
        prefix = "" if prefix == os.curdir else prefix + os.sep
        yield from (prefix + name for name in sorted(names) if name.lower() not in _CLUTTER)
