"""What a file holds, read after a fault so that it can be compared with a sample's fields. Nothing is unpickled."""

from __future__ import annotations

import math
import os
import re
import warnings
import zipfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .._core.arrays import as_numpy
from .._core.fields import family, leaves
from .._core.user_code import may_fail

Array = np.ndarray[Any, Any]

_LARGEST_FILE = 64 << 20
_LARGEST_TEXT = 1 << 20
_MOST_ARRAYS = 32
_TOLERANCE = 1e-5
_IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # Pillow hands some others to outside programs
_TEXTS = (".txt", ".json", ".jsonl", ".xml", ".csv", ".tsv", ".yaml", ".lab", ".cls")
_NUMBER = re.compile(rb"(?<![\w.])[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan\b|inf(?:inity)?\b)", re.IGNORECASE)


def is_image(path: str) -> bool:
    """Return True if the file's extension is that of an image."""
    return path.lower().endswith(_IMAGES)


def is_text(path: str) -> bool:
    """Return True if the file's extension is that of a text, which is most often a label."""
    return path.lower().endswith(_TEXTS)


def open_image(path: str) -> Any:
    """Open an image with Pillow, which need not be installed."""
    from PIL import Image

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the dataset's own load has given any warning
        return Image.open(path, formats=_IMAGE_FORMATS)


def arrays_in(value: Any) -> list[Array]:
    """Return the numbers of the first few arrays, images and lists of numbers in a value."""
    arrays: list[Array | None] = []
    with may_fail():  # it may contain itself, or hold an image that does not decode
        for _, leaf in leaves(value):
            if family(leaf) in ("tensor", "ndarray", "image", "sequence"):
                arrays.append(as_numpy(leaf))
            if len(arrays) == _MOST_ARRAYS:
                break
    return [array for array in arrays if array is not None]


def _read_image(path: str) -> Any:
    with open_image(path) as image:
        return np.asarray(image)


def _read_npy(path: str) -> Any:
    with open(path, "rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _read_npz(path: str) -> Any:
    with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
        return dict(arrays)


def _read_pt(path: str) -> Any:
    if not zipfile.is_zipfile(path):  # before torch 2.6, weights_only did not cover the oldest format
        return None
    return torch.load(path, map_location="cpu", weights_only=True)


def _read_text(path: str) -> Any:
    """Return all the numbers in a text, whatever its format."""
    if os.path.getsize(path) > _LARGEST_TEXT:
        return None
    with open(path, "rb") as file:
        return np.array([float(number) for number in _NUMBER.findall(file.read())])


_READERS: dict[str, Callable[[str], Any]] = {".npy": _read_npy, ".npz": _read_npz, ".pt": _read_pt, ".pth": _read_pt}
_READERS |= dict.fromkeys(_IMAGES, _read_image)
_READERS |= dict.fromkeys(_TEXTS, _read_text)


def arrays_of(path: str) -> list[Array]:
    """Return the arrays in a file, or a text file's numbers as one. There are none if it cannot be read here."""
    extension = os.path.splitext(path)[1].lower()
    if extension not in _READERS:
        return []

    data = None
    with may_fail():  # the file may be damaged, and each library has its own exceptions for that
        if os.path.getsize(path) <= _LARGEST_FILE:
            data = _READERS[extension](path)
    return [array for array in arrays_in(data) if array.size]


def contains(path: str, data: str | bytes) -> bool:
    """Return True if these bytes, or this line of text, are part of the file."""
    if isinstance(data, str):
        data = data.strip().encode(errors="replace")
    try:
        if not data or os.path.getsize(path) > _LARGEST_FILE:
            return False
        with open(path, "rb") as file:
            return data in file.read()
    except (OSError, ValueError):
        return False


def _distribution(array: Array) -> tuple[float, ...]:
    """Return a few numbers that a cast, a flip, a transposition or a change of scale leaves as they are."""
    values = array[np.isfinite(array)].real.astype(np.float64)
    finite_share = values.size / array.size
    if not values.size:
        return (finite_share,)

    low, high = values.min(), values.max()
    if low == high:
        return finite_share, low

    scaled = (values - low) / (high - low)
    return finite_share, scaled.mean(), scaled.std()


def is_same_data(one: Array, other: Array) -> bool:
    """Return True if one array has the values of the other, apart from their order, dtype and scale."""
    smaller, larger = sorted((one.size, other.size))
    if smaller == 0 or larger not in (smaller, 3 * smaller):  # a grayscale image may have had its channel repeated
        return False

    with np.errstate(all="ignore"):
        ours = _distribution(one)
        theirs = _distribution(other)
    if len(ours) != len(theirs):
        return False
    return all(math.isclose(a, b, rel_tol=_TOLERANCE) for a, b in zip(ours, theirs))


def share_data(arrays: Sequence[Array], others: Sequence[Array]) -> bool:
    """Return True if any of `arrays` has the values of any of `others`."""
    return any(is_same_data(array, other) for array in arrays for other in others)
