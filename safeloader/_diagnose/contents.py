"""What a file holds, read after a fault so that it can be compared with a sample's fields. Nothing is unpickled."""

from __future__ import annotations

import math
import os
import re
import warnings
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._core.fields import family, leaves
from .._core.foreign import may_fail
from .._schema.values import as_numpy

Array = np.ndarray[Any, Any]

LARGEST_FILE = 64 << 20
_LARGEST_TEXT = 1 << 20
_MOST_ARRAYS = 32
_TOLERANCE = 1e-5
_IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # Pillow hands some others to outside programs
_TEXTS = (".txt", ".json", ".jsonl", ".xml", ".csv", ".tsv", ".yaml", ".lab", ".cls")
_NUMBER = re.compile(rb"(?<![\w.])[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan\b|inf(?:inity)?\b)", re.IGNORECASE)


def is_image(path: str) -> bool:
    return path.lower().endswith(_IMAGES)


def is_text(path: str) -> bool:
    return path.lower().endswith(_TEXTS)


def open_image(path: str) -> Any:
    from PIL import Image

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the dataset's own load has given any warning
        return Image.open(path, formats=_IMAGE_FORMATS)


def arrays_in(value: Any) -> list[Array]:
    """The numbers of each array, image or list of numbers in a value."""
    arrays: list[Array | None] = []
    with may_fail():  # it may contain itself, or hold an image that does not decode
        for _, leaf in leaves(value):
            if family(leaf) in ("tensor", "ndarray", "image", "sequence") and len(arrays) < _MOST_ARRAYS:
                arrays.append(as_numpy(leaf))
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
    if os.path.getsize(path) > _LARGEST_TEXT:
        return None
    with open(path, "rb") as file:
        return np.array([float(number) for number in _NUMBER.findall(file.read())])


_READERS: dict[str, Callable[[str], Any]] = {".npy": _read_npy, ".npz": _read_npz, ".pt": _read_pt, ".pth": _read_pt}
_READERS |= dict.fromkeys(_IMAGES, _read_image)
_READERS |= dict.fromkeys(_TEXTS, _read_text)


def arrays_of(path: str) -> list[Array]:
    """The arrays in a file, or a text file's numbers as one. It is empty if the file cannot be read here."""
    reader = _READERS.get(os.path.splitext(path)[1].lower())
    with may_fail():
        if reader is not None and os.path.getsize(path) <= LARGEST_FILE:
            return [array for array in arrays_in(reader(path)) if array.size]
    return []


def contains(path: str, data: str | bytes) -> bool:
    """True if these bytes, or this line of text, are part of the file."""
    if isinstance(data, str):
        data = data.strip().encode(errors="replace")
    with may_fail():
        if data and os.path.getsize(path) <= LARGEST_FILE:
            with open(path, "rb") as file:
                return data in file.read()
    return False


def _distribution(array: Array) -> tuple[float, ...]:
    """A few numbers that a cast, a flip, a transposition or a change of scale leaves as they are."""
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
    """True if one array has the values of the other, apart from their order, dtype and scale."""
    repeats_a_channel = one.size == 3 * other.size or other.size == 3 * one.size
    if not one.size or not (one.size == other.size or repeats_a_channel):
        return False
    with np.errstate(all="ignore"):
        ours, theirs = _distribution(one), _distribution(other)
    return len(ours) == len(theirs) and all(math.isclose(a, b, rel_tol=_TOLERANCE) for a, b in zip(ours, theirs))
