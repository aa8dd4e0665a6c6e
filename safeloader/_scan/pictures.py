"""Thumbnails of the samples that are images or spectrograms. They need Pillow."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from .._core.fields import ARRAYS, bounded_leaves, family
from .._core.foreign import may_fail
from .._schema.values import as_numpy

NEEDS_PILLOW = "The HTML report shows thumbnails if Pillow is installed: pip install pillow"

_SIDE = 96
_SMALLEST = 4
_NOT_FINITE = (255, 0, 255)


def _as_image(value: Any) -> Any:
    """A view of height, width and channels, or None. Of a stack of images, it is the first."""
    if family(value) == "image":
        value = np.asarray(value)
    if not isinstance(value, ARRAYS) or value.ndim < 2 or 0 in value.shape:
        return None
    while value.ndim > 3:
        value = value[0]
    if value.ndim == 2:
        value = value[:, :, None]
    elif value.shape[0] <= 4 or value.shape[2] > 4:
        value = (value if value.shape[0] <= 4 else value[:1]).swapaxes(0, 1).swapaxes(1, 2)
    return value if min(value.shape[:2]) >= _SMALLEST else None


def _colours(image: Any) -> np.ndarray[Any, Any]:
    rows, columns = (max(1, size // (2 * _SIDE)) for size in image.shape[:2])
    array = as_numpy(image[::rows, ::columns, : 3 if image.shape[2] >= 3 else 1])
    assert array is not None
    is_picture = array.dtype == np.uint8 and array.max() > 32  # else a mask, which would be all but black
    values = (np.abs(array) if array.dtype.kind == "c" else array).astype(float)
    finite = np.isfinite(values)
    low, high = (0, 255) if is_picture or not finite.any() else (values[finite].min(), values[finite].max())
    levels = (np.where(finite, values, low) - low) / ((high - low) or 1) * 255
    colours = np.broadcast_to(levels, (*levels.shape[:2], 3)).astype(np.uint8)
    colours[~finite.all(axis=2)] = _NOT_FINITE
    return colours


def picture(sample: Any) -> bytes | None:
    """A PNG of the first field that can be shown. Raises `ImportError` if there is one, but no Pillow."""
    colours = None
    with may_fail():
        images = (_as_image(value) for _, value in bounded_leaves(sample))
        colours = _colours(next(image for image in images if image is not None))
    if colours is None:
        return None
    from PIL import Image

    image, file = Image.fromarray(colours), io.BytesIO()
    image.thumbnail((_SIDE, _SIDE))
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()
