"""Finding and reading the data files in a plain folder. Nothing in them is ever unpickled as code."""

from __future__ import annotations

import gzip
import math
import os
import pickle
import stat
import tarfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from .audio import read_audio

_IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # Pillow hands some others to outside programs
_KINDS = {".npy": "npy", ".npz": "npz", ".pt": "pt", ".pth": "pt", ".h5": "hdf5", ".hdf5": "hdf5"}
_KINDS |= dict.fromkeys(_IMAGES, "image")
_KINDS |= dict.fromkeys((".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".aifc"), "audio")
_KINDS |= dict.fromkeys((".nii", ".nii.gz"), "nifti")
# Files of these kinds often lie beside a dataset's own, as the sources of its features.
SOURCE_KINDS = frozenset({"audio", "nifti"})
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


def _read_nifti(path: str) -> Any:
    """Return a volume's scaled values as float32, since scans and their masks are stored in many dtypes."""
    import nibabel

    with open(path, "rb") as file:
        content = file.read()
    if extension(path) == ".nii.gz":
        content = gzip.decompress(content)  # nibabel stops before the checksum, which shows damage.
    for image_class in (nibabel.Nifti1Image, nibabel.Nifti2Image):
        if image_class.header_class.may_contain_header(content):  # type: ignore[no-untyped-call]
            break
    else:
        raise ValueError("it has no NIfTI header, whatever its name says")

    voxels: Any = image_class.from_bytes(content).dataobj
    stated = voxels.offset + math.prod(voxels.shape) * voxels.dtype.itemsize
    if len(content) < stated:
        raise ValueError(f"it is cut short: it holds {len(content):,} of the {stated:,} bytes that its header states")
    if voxels.dtype.kind == "c":
        return np.asarray(voxels)
    if voxels.dtype.names:  # Each voxel is a colour.
        colours = np.asarray(voxels)
        return np.stack([colours[name] for name in voxels.dtype.names], axis=-1).astype(np.float32)
    return np.asarray(voxels, dtype=np.float32)


_READERS: dict[str, Callable[[str], Any]] = {
    "npy": _read_npy,
    "npz": _read_npz,
    "pt": _read_pt,
    "image": _read_image,
    "hdf5": _read_hdf5,
    "audio": read_audio,
    "nifti": _read_nifti,
}


def extension(path: str) -> str:
    """Return a file's extension in lower case. That of a compressed NIfTI file has two parts."""
    path = path.lower()
    if path.endswith(".nii.gz"):
        return ".nii.gz"
    return os.path.splitext(path)[1]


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
