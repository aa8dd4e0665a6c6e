"""The kind `Image`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..._core.fields import FieldPath
from ..._core.text import shape_text
from ..axes import guessed_axes
from .base import Field, Kind, Problem
from .reading import Numbers, Shape, numbers_in, shape_of

_MOST_COLOURS = 4
_MOST_BANDS = 16
_ONE_LEVEL = 1 / 255
_WIDEST_SPAN = 0.05  # It is 1/255 divided by a standard deviation of 0.08, which is less than any in common use.
_PIXELS_TRIED_FIRST = 16  # along each side


class Image(Kind):
    """An image or a volume, with its channels first, last or absent. A video needs its `shape`."""

    def shape_errors(self, field: Field) -> Iterator[Problem]:
        shape = shape_of(field.value)
        if shape is None:
            return
        if 0 in shape:
            yield Problem(
                f"has shape {shape_text(shape)}, an image with no pixels", "look for a crop outside it", "empty"
            )
        elif self.shape is None and not _is_of_an_image(shape):
            yield Problem(f"has shape {shape_text(shape)}, which is no image's shape", _help_with(shape), "shape")

    def warnings(self, field: Field) -> Iterator[Problem]:
        pixels = numbers_in(field.value)
        if pixels is None or pixels.dtype.kind != "f" or pixels.ndim < 2 or not pixels.size:
            return
        span = _span_if_divided_twice(_channels_of(pixels))
        if span is None:
            return
        yield Problem(
            f"has an image in which no channel spans more than {span:.2g}, as if it was divided by 255 twice",
            "scale once: ToTensor, ToDtype(scale=True) and the Normalize of albumentations each divide by 255",
            topic="divided by 255 twice",
            needs_most=True,
        )


def declared_images(field: Field) -> dict[FieldPath, Shape]:
    """Return the shapes of the sample's fields that are declared as images, and may be such."""
    images = {}
    for path, kind in field.kinds.items():
        if not isinstance(kind, Image):
            continue
        shape = shape_of(field.fields.get(path))
        if shape is not None and len(shape) >= 2:
            images[path] = shape
    return images


def _is_of_an_image(shape: Shape) -> bool:
    if len(shape) == 3:
        return min(shape[0], shape[2]) <= _MOST_COLOURS or shape[1] > _MOST_COLOURS
    if len(shape) == 4:
        has_channels = shape[0] <= _MOST_BANDS or shape[3] <= _MOST_COLOURS
        is_a_batch_of_one = shape[0] == 1 and shape[3] == 3
        return has_channels and not is_a_batch_of_one and min(shape[1:3]) > _MOST_COLOURS
    return len(shape) == 2


def _help_with(shape: Shape) -> str:
    if len(shape) < 2:
        return "an image is [H, W], [C, H, W] or [H, W, C]"
    if len(shape) == 3:
        return "the channels seem to be in the middle. From [H, W, C], permute(2, 0, 1) puts them first"
    if shape[0] == 1:
        return "a sample has no batch axis: remove it with squeeze(0)"
    return 'for a video or a stack of images, give the shape, as in Image("T×3×H×W")'


def _channels_of(pixels: Numbers) -> Numbers:
    """Return a view with the channels first."""
    axes = guessed_axes(pixels.shape)
    if axes is None or "C" not in axes:
        return pixels[None]
    return np.moveaxis(pixels, axes.index("C"), 0)


def _span_if_divided_twice(channels: Numbers) -> float | None:
    """Return the widest range of a channel, or None if it is wider than a second division leaves it."""
    few = channels[0][tuple(slice(None, None, size // _PIXELS_TRIED_FIRST + 1) for size in channels.shape[1:])]
    if not float(few.max()) - float(few.min()) <= _WIDEST_SPAN:
        return None
    rows = channels.reshape(len(channels), -1)
    if not np.isfinite(rows).all():
        return None
    span = max(float(row.max()) - float(row.min()) for row in rows)
    if not 0 < span <= _WIDEST_SPAN:
        return None
    if rows.min() >= 0:  # It was not normalised, so anything brighter than one level is only dark or dull.
        is_divided = rows.max() <= 1.2 * _ONE_LEVEL
    else:  # The levels of a dark image that was divided once lie far apart.
        is_divided = any((np.diff(np.unique(row)) < 0.9 * _ONE_LEVEL).any() for row in rows)
    if not is_divided:
        return None
    return span
