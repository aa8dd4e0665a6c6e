"""Drawing a waveform, a spectrogram, or lines for rows of numbers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .._core.text import count
from .brightness import own_range
from .palette import NOT_FINITE, NOT_FINITE_ENTRY, Legend, colour_of
from .planes import Array, nearest, not_finite, thinned

Plot = tuple[Array, str, Legend]  # RGB pixels, a caption and a legend

LONGEST_TABLE = 32  # So few numbers are read better than they are seen.

_MOST_LINES = 8
_PAPER = (24, 26, 32)
_ZERO_LINE = (80, 84, 94)
_HEAT = np.array([(10, 10, 40), (40, 70, 140), (30, 150, 140), (130, 210, 80), (255, 240, 60)])
_WIDEST_LINEAR_SPAN = 100  # Powers whose highest is more than so many times their median are drawn in decibels.
_DECIBELS = 80


def draw_waveform(array: Array, side: int) -> Plot:
    """Return each channel in a band of its own. Full scale fills it, so that a quiet recording looks quiet."""
    channels = _as_rows(array)
    shown = channels[:_MOST_LINES]
    spans = [_spans(channel, 2 * side) for channel in shown]
    limit = max(1.0, float(np.abs(_finite_in(spans)).max()))
    if array.dtype == np.int16:
        limit = 32768.0
    height = max(8, side // max(2, len(shown)))

    bands = []
    for number, span in enumerate(spans):
        band = _paper(height, 2 * side, -limit, limit)
        _draw_line(band, span, -limit, limit, number)
        bands.append(band)
    caption = f"waveform of {count(channels.shape[1], 'value')}, drawn from {-limit:.5g} to {limit:.5g}"
    return np.vstack(bands), caption + _left_out(channels), _legend(spans, "channel")


def draw_lines(array: Array, side: int, names: Sequence[str] = ()) -> Plot:
    """Return a line for each column that has a name, or else along the longer axis, all on one scale."""
    rows = _as_rows(array)
    if names:
        rows = array.T
    spans = [_spans(row, 2 * side) for row in rows[:_MOST_LINES]]
    finite = _finite_in(spans)
    levels = own_range(finite)
    low, high = float(levels.black), float(levels.white)
    pixels = _paper(side * 2 // 3, 2 * side, low, high)
    for number, span in enumerate(spans):
        _draw_line(pixels, span, low, high, number)
    noun = "row"
    if array.ndim == 2 and array.shape[0] > array.shape[1]:
        noun = "column"
    caption = f"{count(rows.shape[1], 'value')} in a line, {levels.caption}{_left_out(rows)}"
    return pixels, caption, _legend(spans, noun, names)


def draw_spectrogram(array: Array, side: int) -> Plot:
    """Return the last two axes as a heat map, with the first row at the bottom."""
    remarks = ["spectrogram, with its first row at the bottom"]
    if array.ndim == 3:
        channels = np.moveaxis(array, int(np.argmin(array.shape)), 0)
        array = channels[0]
        if len(channels) > 1:
            remarks.append(f"channel 0 of {len(channels)}")
    plane = array[::-1, :, None]
    size = (side * 2 // 3, 2 * side)
    values = thinned(plane, side)[..., 0]
    finite = values[np.isfinite(values)]
    if finite.size and finite.min() >= 0 and finite.max() > _WIDEST_LINEAR_SPAN * np.median(finite):
        values = 10 * np.log10(np.maximum(values, finite.max() / 10 ** (_DECIBELS / 10)))
        finite = values[np.isfinite(values)]
        remarks.append("in decibels")

    pixels = np.zeros((*size, 3), np.uint8)
    if finite.size:
        levels = own_range(finite)
        remarks.append(levels.caption)
        heat = nearest(levels.as_bytes(values), size)
        for channel in range(3):
            pixels[..., channel] = np.interp(heat, np.linspace(0, 255, len(_HEAT)), _HEAT[:, channel])
    flags = not_finite(plane, size)
    pixels[flags] = NOT_FINITE
    if flags.any():
        return pixels, ", ".join(remarks), [NOT_FINITE_ENTRY]
    return pixels, ", ".join(remarks), []


def _as_rows(array: Array) -> Array:
    """Return a matrix whose rows are the array's longest axis."""
    if array.dtype.kind == "c":
        array = np.abs(array)
    longest = int(np.argmax(array.shape))
    return np.moveaxis(array, longest, -1).reshape(-1, array.shape[longest])


def _left_out(rows: Array) -> str:
    if len(rows) > _MOST_LINES:
        return f"; the first {_MOST_LINES} lines of {len(rows)}"
    return ""


def _spans(row: Array, width: int) -> Array:
    """Return the lowest and the highest value in each column of pixels. Neither a peak nor a NaN is lost."""
    if len(row) >= width:
        starts = np.arange(width) * len(row) // width
        return np.array([np.minimum.reduceat(row, starts), np.maximum.reduceat(row, starts)], np.float64)
    values = row.astype(np.float64)
    line = np.interp(np.linspace(0, len(row) - 1, width), np.arange(len(row)), values)
    starts = np.linspace(0, width - 1, len(row)).round().astype(int)
    line[starts] = values
    return np.array([line, line])


def _finite_in(spans: list[Array]) -> Array:
    values = np.concatenate(spans, axis=None)
    finite = values[np.isfinite(values)]
    if not finite.size:
        return np.zeros(1)
    return np.asarray(finite)


def _heights(values: Array, low: float, high: float, height: int) -> Array:
    return np.asarray((high - values) / (high - low) * (height - 3) + 1).round()


def _paper(height: int, width: int, low: float, high: float) -> Array:
    pixels = np.full((height, width, 3), _PAPER, np.uint8)
    if low <= 0 <= high:
        pixels[int(_heights(np.zeros(()), low, high, height))] = _ZERO_LINE
    return pixels


def _draw_line(pixels: Array, span: Array, low: float, high: float, number: int) -> None:
    bottom, top = _heights(span, low, high, len(pixels))
    # Each column reaches to the one before it, so that a steep line has no gaps.
    top[1:], bottom[1:] = np.fmin(top[1:], bottom[:-1]), np.fmax(bottom[1:], top[:-1])
    rows = np.arange(len(pixels))[:, None]
    is_free = (pixels != NOT_FINITE).any(axis=2)
    pixels[(rows >= top) & (rows <= bottom) & is_free] = colour_of(number + 1)
    pixels[:, ~np.isfinite(span).all(axis=0)] = NOT_FINITE


def _legend(spans: list[Array], noun: str, names: Sequence[str] = ()) -> Legend:
    legend = []
    if names:
        legend = [(colour_of(number + 1), names[number]) for number in range(len(spans))]
    elif len(spans) > 1:
        legend = [(colour_of(number + 1), f"{noun} {number}") for number in range(len(spans))]
    if not np.isfinite(spans).all():
        legend.append(NOT_FINITE_ENTRY)
    return legend
