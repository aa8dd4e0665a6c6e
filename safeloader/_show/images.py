"""Drawing an image, the slices of a volume, or the frames of a video."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .brightness import levels_for
from .content import Normalization
from .palette import NOT_FINITE, NOT_FINITE_ENTRY, Legend
from .planes import Array, not_finite, planes_of, resized, size_for, thinned

_MOST_TILES = 4


class Tiles(NamedTuple):
    """The RGB pictures of one field, which are put side by side."""

    pixels: list[Array]
    not_finite: list[Array]  # for each, the pixels that stand for NaN, which nothing may be drawn over
    captions: list[str]
    legend: Legend


def draw_image(array: Array, axes: str, normalizations: Sequence[Normalization], side: int) -> Tiles:
    """Return a tile for each plane, or for each of the first channels of an image that is neither grey nor RGB."""
    planes = planes_of(array, axes)
    channels = planes.arrays[0].shape[2]
    drawn = [thinned(plane, side) for plane in planes.arrays]
    levels = levels_for(np.concatenate([each.reshape(-1, channels) for each in drawn]), array.dtype, normalizations)
    groups, channel_caption = _channel_groups(channels, len(drawn))

    tiles = Tiles([], [], [planes.caption, channel_caption, levels.caption], [])
    for plane, values in zip(planes.arrays, drawn):
        size = size_for(plane, side)
        flags = not_finite(plane, size)
        as_bytes = levels.as_bytes(values)
        for group in groups:
            pixels = resized(as_bytes.take(group, axis=2), size)
            pixels[flags] = NOT_FINITE
            tiles.pixels.append(pixels)
            tiles.not_finite.append(flags)
        if flags.any():
            tiles.legend.append(NOT_FINITE_ENTRY)
    return tiles


def _channel_groups(channels: int, planes: int) -> tuple[list[list[int]], str]:
    """Return the channels that are red, green and blue in each tile of a plane, and the words for that."""
    if channels == 1:
        return [[0, 0, 0]], ""
    if channels == 3:
        return [[0, 1, 2]], ""
    if planes > 1:
        return [[0, 0, 0]], f"channel 0 of {channels}"
    if channels == 4:
        return [[0, 1, 2], [3, 3, 3]], "4 channels: the first three as RGB, and the last in grey"
    shown = min(channels, _MOST_TILES)
    return [[channel] * 3 for channel in range(shown)], f"channels 0 to {shown - 1} of {channels}, each in grey"
