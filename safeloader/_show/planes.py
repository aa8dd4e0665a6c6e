"""Cutting the planes that are drawn out of an image, a volume or a video, and bringing them to the picture's size."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch

from .._core.arrays import as_numpy
from .._core.fields import family
from .._core.user_code import may_fail

if TYPE_CHECKING:
    from PIL.Image import Image

Array: TypeAlias = np.ndarray[Any, Any]
Size = tuple[int, int]  # height and width

_FRAMES = 4
_SPOT = 5  # the side of the square that marks a NaN in a picture that has shrunk
_MODES_OF_OTHER_COLOURS = ("P", "PA", "CMYK", "YCbCr", "HSV", "LAB")


class Planes(NamedTuple):
    """What is drawn of one field."""

    arrays: list[Array]  # views of height, width and channels, at their full size
    caption: str = ""  # which they are


def read(value: Any, *, as_colours: bool = False) -> Array | None:
    """Return a field's numbers, or None. `as_colours` asks for a PIL image's colours, and not its palette's numbers."""
    with may_fail():  # An array of the user's may refuse to be read, and a PIL image may fail to decode.
        if isinstance(value, torch.Tensor) and value.layout is not torch.strided:
            return None  # A sparse tensor may not fit in memory once it is dense.
        if as_colours and family(value) == "image" and value.mode in _MODES_OF_OTHER_COLOURS:
            value = value.convert("RGBA").convert("RGB")
        return as_numpy(value)
    return None


def extent(array: Array, axes: str) -> dict[str, int]:
    """Return the size of each axis but the channels, in the order in which they lie."""
    return {letter: size for letter, size in zip(axes, array.shape) if letter != "C"}


def planes_of(array: Array, axes: str) -> Planes:
    """Return an image itself, the middle slice along each axis of a volume, or some frames of a video."""
    if "C" not in axes:
        array, axes = array[..., None], axes + "C"
    array = array.transpose([axes.index(letter) for letter in "TDHWC" if letter in axes])
    if "D" in axes:
        depth, height, width = (size // 2 for size in array.shape[:3])
        return Planes([array[depth], array[:, height], array[:, :, width]], "the middle slice along each axis")
    if "T" in axes:
        frames = np.unique(np.linspace(0, len(array) - 1, _FRAMES).round().astype(int))
        numbers = ", ".join(map(str, frames))
        return Planes([array[frame] for frame in frames], f"frames {numbers} of {len(array)}")
    return Planes([array])


def thinned(plane: Array, side: int) -> Array:
    """Return as floats every so many rows and columns of a plane: at most twice as many as a picture has."""
    row_step, column_step = (math.ceil(size / (2 * side)) for size in plane.shape[:2])
    values = plane[row_step // 2 :: row_step, column_step // 2 :: column_step]
    if values.dtype.kind == "c":
        values = np.abs(values)
    return values.astype(np.float64)


def size_for(plane: Array, side: int) -> Size:
    """Return the size at which a plane is drawn. A small one grows by a whole factor, so that its pixels are alike."""
    height, width = plane.shape[:2]
    scale = side / max(height, width)
    if scale >= 2:
        scale = math.floor(scale)
    return max(1, round(height * scale)), max(1, round(width * scale))


def nearest(array: Array, size: Size) -> Array:
    """Return an array at another height and width, with no value that it did not have."""
    rows, columns = (((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(array.shape, size))
    return np.asarray(array.take(rows, axis=0).take(columns, axis=1))


def resized(pixels: Array, size: Size) -> Array:
    """Return RGB bytes at another size: averaged where they shrink, and with nearest neighbours where they grow."""
    from PIL import Image

    if pixels.shape[0] <= size[0] or pixels.shape[1] <= size[1]:
        return nearest(pixels, size)
    return np.array(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BOX))


def not_finite(plane: Array, size: Size) -> Array:
    """Return which pixels of the picture stand for a NaN or an infinity. A single one is not lost in a huge plane."""
    if plane.dtype.kind not in "fc" or np.isfinite(plane.sum()):
        return np.zeros(size, bool)
    flags = ~np.isfinite(plane).all(axis=2)
    for axis, (old, new) in enumerate(zip(plane.shape, size)):
        flags = np.logical_or.reduceat(flags, np.arange(new) * old // new, axis)
    if plane.shape[0] > size[0] or plane.shape[1] > size[1]:  # One pixel alone is easily overlooked.
        padded = np.pad(flags, _SPOT // 2)
        flags = np.lib.stride_tricks.sliding_window_view(padded, (_SPOT, _SPOT)).any(axis=(2, 3))
    return np.asarray(flags)


def side_by_side(tiles: list[Array]) -> Image:
    """Return RGB tiles in one row, with a white gap between them."""
    from PIL import Image

    gap = 4
    width = sum(tile.shape[1] + gap for tile in tiles) - gap
    row = Image.new("RGB", (width, max(len(tile) for tile in tiles)), "white")
    left = 0
    for tile in tiles:
        row.paste(Image.fromarray(tile), (left, 0))
        left += tile.shape[1] + gap
    return row
