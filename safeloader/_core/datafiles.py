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
    """Return the array in a `.npy` file. A large one is mapped, so that its size does not decide our memory."""
    with open(path, "rb") as file:
        if file.read(6) != np.lib.format.MAGIC_PREFIX:
            raise ValueError("it is not a .npy file, whatever its name says")
    if os.path.getsize(path) > _LARGE_FILE:
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    return np.asarray(np.load(path, allow_pickle=False))


def _read_npz(path: str) -> Any:
    with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
        return dict(arrays)


def _read_pt(path: str) -> Any:
    refusal = ValueError("it is damaged, or holds objects other than tensors and plain data, which are never unpickled")
    if tarfile.is_tarfile(path):  # Before torch 2.6, `weights_only` does not cover this old format.
        raise refusal
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise refusal from None


def _read_image(path: str) -> Any:
    """Return an image's pixels, with the channels first."""
    from PIL import Image

    with Image.open(path, formats=_IMAGE_FORMATS) as image:
        pixels = np.asarray(image)
    if pixels.ndim == 2:
        return pixels[None]
    return pixels.transpose(2, 0, 1)


def _read_hdf5(path: str) -> Any:
    """Return every array in an HDF5 file, by its name."""
    import h5py

    arrays = {}

    def keep(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            arrays[name] = item[()]

    with h5py.File(path, "r") as file:
        top = file
        if len(file) == 1:
            # A lone group is often named after its file, which would make every file's keys differ.
            [lone] = file.values()
            if isinstance(lone, h5py.Group):
                top = lone
        top.visititems(keep)
    return arrays


_READERS = {"npy": _read_npy, "npz": _read_npz, "pt": _read_pt, "image": _read_image, "hdf5": _read_hdf5}


def extension(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def kind_of(path: str) -> str | None:
    """Return the kind of data that a file's name stands for, or None for a file that is not read."""
    return _KINDS.get(extension(path))


def is_hidden(path: str) -> bool:
    return os.path.basename(path).startswith(".")


def read(path: str) -> Any:
    """Return what a data file holds. Only a regular file is opened: a named pipe would block for ever."""
    if os.path.islink(path) and not os.path.exists(path):
        raise FileNotFoundError(f"it is a broken link to {os.readlink(path)!r}")
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    if not status.st_size:
        raise ValueError("the file is empty")
    return _READERS[_KINDS[extension(path)]](path)


def names_under(root: str, on_error: Callable[[OSError], None]) -> Iterator[str]:
    """Yield the relative path of each file, in order, but for hidden folders and the likes of `Thumbs.db`."""
    visited = set()
    for folder, subfolders, names in os.walk(root, onerror=on_error, followlinks=True):
        real = os.path.realpath(folder)
        if real in visited:  # Links may form a circle.
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not is_hidden(name) and not _is_clutter(name))
        prefix = os.path.relpath(folder, root) + os.sep
        prefix = prefix.removeprefix(os.curdir + os.sep)
        for name in sorted(names):
            if not _is_clutter(name):
                yield prefix + name


def _is_clutter(name: str) -> bool:
    return name.lower() in _CLUTTER
