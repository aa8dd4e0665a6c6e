"""Drawing a mask over the tiles of a picture."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from .brightness import are_bytes
from .palette import BLACK, IGNORED_PIXELS, NOT_FINITE, NOT_FINITE_ENTRY, WHITE, Legend, class_text, colour_of
from .planes import Array, nearest, not_finite, thinned

OVER_AN_IMAGE = 0.45  # how much of a pixel's colour is the mask's

_LONGEST_LEGEND = 24
_MOST_PIXELS_SEARCHED = 2**20  # The values of a larger plane are taken from what is drawn of it.
_MOST_CLASSES_DIVIDED = 64


class _Style(NamedTuple):
    """How the values of one mask become colours."""

    paint: Callable[[Array], tuple[Array, Array]]  # from a plane, each pixel's RGB and its strength from 0 to 1
    legend: Legend
    caption: str
    is_outlined: bool = True
    is_striped: bool = False


def draw_mask(
    tiles: list[Array], planes: list[Array], class_names: Mapping[int, str], opacity: float, ignore: int | None
) -> tuple[list[Array], str, Legend]:
    """Return the tiles with each one's plane of the mask on it, and a caption and a legend."""
    side = max(max(tile.shape[:2]) for tile in tiles)
    drawn = [thinned(plane, side) for plane in planes]
    if planes[0].shape[2] == 1:
        style = _style_with_ignored(_values_in(planes, drawn), class_names, ignore)
    else:
        pixels = np.concatenate([row for values in drawn for row in values])
        style = _style_of_channels(np.nan_to_num(pixels), class_names)

    legend = style.legend[:_LONGEST_LEGEND]
    caption = style.caption
    if len(style.legend) > len(legend):
        caption += f", of which the legend has {len(legend)} out of {len(style.legend)}"

    results = []
    for tile, plane, values in zip(tiles, planes, drawn):
        result = _blend(tile, np.nan_to_num(values, posinf=0, neginf=0), style, opacity)
        flags = not_finite(plane, result.shape[:2])
        if flags.any():
            result[flags] = NOT_FINITE
            legend.append(NOT_FINITE_ENTRY)
        results.append(result)
    return results, caption, legend


def _values_in(planes: list[Array], drawn: list[Array]) -> Array:
    found = []
    for plane, values in zip(planes, drawn):
        if plane.size <= _MOST_PIXELS_SEARCHED:
            values = plane.real
        found.append(np.unique(values).astype(np.float64))
    values = np.unique(np.concatenate(found))
    return np.asarray(values[np.isfinite(values)])


def _blend(tile: Array, values: Array, style: _Style, opacity: float) -> Array:
    colours, strength = (nearest(each, tile.shape[:2]) for each in style.paint(values))
    weight = strength * opacity
    if style.is_striped:
        rows, columns = np.indices(weight.shape)
        weight = strength * ((rows + columns) % 8 < 2)
    if style.is_outlined:
        weight = np.where(_borders(colours), strength, weight)
    weight = weight[..., None]
    return np.asarray(tile * (1 - weight) + colours * weight + 0.5, np.uint8)


def _borders(colours: Array) -> Array:
    """Return which pixels have a neighbour of another colour."""
    borders = np.zeros(colours.shape[:2], bool)
    down = (colours[1:] != colours[:-1]).any(axis=2)
    across = (colours[:, 1:] != colours[:, :-1]).any(axis=2)
    borders[1:] |= down
    borders[:-1] |= down
    borders[:, 1:] |= across
    borders[:, :-1] |= across
    return borders


def _paint_classes(classes: Array) -> tuple[Array, Array]:
    """Give each class its colour. Class 0 is left clear."""
    numbers, places = np.unique(classes, return_inverse=True)
    table = np.array([colour_of(int(number)) for number in numbers], np.uint8)
    return table[places.reshape(classes.shape)], (classes != 0).astype(float)


def _legend_of_classes(numbers: Array, class_names: Mapping[int, str]) -> Legend:
    legend = []
    for number in map(int, numbers):
        if number == 0:
            legend.append((BLACK, f"{class_text(0, class_names)} (clear)"))
        else:
            legend.append((colour_of(number), class_text(number, class_names)))
    return legend


def _style_with_ignored(values: Array, class_names: Mapping[int, str], ignore: int | None) -> _Style:
    """Return the style of a mask with one channel, in which the pixels that the loss ignores are grey."""
    if ignore is None or ignore not in values:
        return _style_of_one_channel(values, class_names)
    entry = (IGNORED_PIXELS, f"{ignore} (ignored)")
    others = values[values != ignore]
    if others.size:
        style = _style_of_one_channel(others, class_names)
    else:
        style = _Style(_paint_soft, [], "mask in which every value drawn is ignored")
    if others.size == 1:
        style = style._replace(caption=f"{style.caption}, or is ignored")

    def paint(plane: Array) -> tuple[Array, Array]:
        is_ignored = plane[..., 0] == ignore
        colours, strength = style.paint(np.where(is_ignored[..., None], 0, plane))
        colours[is_ignored] = IGNORED_PIXELS
        return colours, np.where(is_ignored, 1, strength)

    return style._replace(paint=paint, legend=[entry, *style.legend])


def _style_of_one_channel(values: Array, class_names: Mapping[int, str]) -> _Style:
    is_whole = values == values.round()
    if is_whole.all():
        caption = "mask of classes"
        if len(values) == 1:
            caption = f"mask in which every value drawn is {values[0]:.0f}"
        elif values.tolist() in ([0, 1], [0, 255]):
            caption = "binary mask"
        return _Style(lambda plane: _paint_classes(plane[..., 0]), _legend_of_classes(values, class_names), caption)

    if values[0] < 0 or values[-1] > 1:
        legend = [(WHITE, "no whole number"), *_legend_of_classes(values[is_whole], class_names)]
        return _Style(_paint_with_fractions, legend, "mask with values between whole numbers", is_outlined=False)

    # A value of 1 may have been 255, which many datasets use for pixels that are to be ignored.
    if are_bytes(values) and len(values) <= _MOST_CLASSES_DIVIDED and values[values < 1].max() < 0.5:
        return _style_of_divided_classes(values)

    legend = [(BLACK, "0 (clear)"), (colour_of(1), "1")]
    return _Style(_paint_soft, legend, f"soft mask from {values[0]:.3g} to {values[-1]:.3g}", is_outlined=False)


def _style_of_divided_classes(values: Array) -> _Style:
    """Return stripes, so that the mask shows its shapes and yet does not look like a right one."""
    legend = []
    for value in values:
        number = round(value * 255)
        if number == 0:
            legend.append((BLACK, "0 (clear)"))
        else:
            legend.append((colour_of(number), f"{value:.3g} = {number}/255"))
    caption = "striped mask: its values look like class numbers divided by 255"
    return _Style(lambda plane: _paint_classes((plane[..., 0] * 255).round()), legend, caption, is_striped=True)


def _paint_with_fractions(plane: Array) -> tuple[Array, Array]:
    classes = plane[..., 0].round()
    colours, strength = _paint_classes(classes)
    is_a_fraction = classes != plane[..., 0]
    colours[is_a_fraction] = WHITE
    strength[is_a_fraction] = 1
    return colours, strength


def _paint_soft(plane: Array) -> tuple[Array, Array]:
    return np.full((*plane.shape[:2], 3), colour_of(1), np.uint8), plane[..., 0]


def _style_of_channels(pixels: Array, class_names: Mapping[int, str]) -> _Style:
    """Return the style of a mask with several channels. `pixels` has a row for each pixel."""
    channels = pixels.shape[1]
    if channels == 0:
        return _Style(lambda plane: _paint_classes(plane.sum(axis=2)), [], "mask with no instances")
    if channels == 3 and pixels.max() > 1:
        return _Style(_paint_own_colours, [], "mask in its own colours", is_outlined=False)
    if np.allclose(pixels.sum(axis=1), 1, atol=0.01):
        legend = _legend_of_classes(np.unique(pixels.argmax(axis=1)), class_names)
        caption = f"one-hot mask of {channels} classes"
        if not np.isin(pixels, (0, 1)).all():
            caption = f"mask with the likeliest of {channels} classes"
        return _Style(lambda plane: _paint_classes(plane.argmax(axis=2)), legend, caption)
    legend = [(colour_of(int(channel) + 1), f"mask {channel}") for channel in np.flatnonzero(pixels.max(axis=0) > 0)]
    return _Style(_paint_instances, legend, f"{channels} masks, one in each channel")


def _paint_own_colours(plane: Array) -> tuple[Array, Array]:
    return plane.clip(0, 255).astype(np.uint8), plane.any(axis=2).astype(float)


def _paint_instances(plane: Array) -> tuple[Array, Array]:
    """Give each pixel the colour of its strongest channel. Of equal ones the smallest wins, so that none is hidden."""
    by_area = np.argsort(plane.sum(axis=(0, 1)), kind="stable")
    strength = plane.max(axis=2).clip(0, 1)
    numbers = by_area[plane[..., by_area].argmax(axis=2)] + 1
    colours, _ = _paint_classes(np.where(strength > 0, numbers, 0))
    return colours, strength
