"""Choosing which values of an image are black and which are white.

Scaling an image to its own range makes nearly any fault look right, so that is the last resort.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .content import Normalization
from .planes import Array

_OVERSHOOT = 0.05  # Bicubic resizing and added noise leave a picture's range by about so much.
_LEAST_SHARE_IN_RANGE = 0.95
_DARK = 0.05  # of white
_LEAST_WHITE_OF_BYTES = 32  # Floats that stay below it are rather measurements, such as metres.


class Levels(NamedTuple):
    """The values that are drawn as black and as white. Each is a number, or has one for each channel."""

    black: Array | float
    white: Array | float
    caption: str

    def shares(self, values: Array) -> Array:
        """Return the values from 0 for black to 1 for white. Those beyond are not clipped."""
        return np.asarray((values - self.black) / (self.white - self.black))

    def as_bytes(self, values: Array) -> Array:
        return np.asarray(np.nan_to_num(self.shares(values)).clip(0, 1) * 255 + 0.5, np.uint8)


def levels_for(pixels: Array, dtype: np.dtype[np.generic], normalizations: Sequence[Normalization]) -> Levels:
    """Return the levels of an image. `pixels` has a row for each pixel, and a column for each channel."""
    finite = pixels[np.isfinite(pixels)]
    if not finite.size:
        return Levels(0.0, 1.0, "no value is finite")

    candidates = []
    if dtype.kind == "f":
        candidates = [_undoing(each) for each in normalizations if _is_for(each, pixels.shape[1])]
    fitting = [levels for levels in candidates if _is_in_range(levels, pixels)]
    exact = [levels for levels in fitting if are_bytes(levels.shares(pixels))]
    if exact:
        return _with_darkness(exact[0], pixels)
    # Values from 0 to 1 fit nearly any Normalize, and are much likelier to be of a field that it was not applied to.
    if fitting and not 0 <= finite.min() <= finite.max() <= 1:
        return _with_darkness(fitting[0], pixels)

    levels = _with_darkness(_plain_levels(finite, dtype), pixels)
    if candidates and not fitting:
        undone = candidates[0].shares(pixels)
        span = _span_text(undone[np.isfinite(undone)])
        return levels._replace(caption=f"{levels.caption}; undoing Normalize would give {span}, not 0 to 1")
    return levels


def are_bytes(shares: Array) -> bool:
    """Return True if the values are whole numbers divided by 255."""
    scaled = shares[np.isfinite(shares)] * 255
    return bool((np.abs(scaled - scaled.round()) < 0.01).all())


def own_range(finite: Array) -> Levels:
    """Return the levels that make the lowest value black and the highest white."""
    low, high = float(finite.min()), float(finite.max())
    if low == high:
        margin = max(1.0, abs(low))
        return Levels(low - margin, low + margin, f"every value drawn is {low:.3g}")
    return Levels(low, high, f"scaled from {_span_text(finite)}")


def _span_text(finite: Array) -> str:
    return f"{finite.min():.4g} to {finite.max():.4g}"


def _is_for(normalization: Normalization, channels: int) -> bool:
    return {len(normalization.mean), len(normalization.std)} <= {1, channels} and all(normalization.std)


def _undoing(normalization: Normalization) -> Levels:
    mean, std = np.array(normalization.mean), np.array(normalization.std)
    white = 1
    if mean.max() > 1:  # Such a mean is one of pixels from 0 to 255.
        white = 255
    return Levels(-mean / std, (white - mean) / std, "Normalize undone")


def _is_in_range(levels: Levels, pixels: Array) -> bool:
    shares = levels.shares(pixels)[np.isfinite(pixels)]
    is_inside = (shares >= -_OVERSHOOT) & (shares <= 1 + _OVERSHOOT)
    return bool(is_inside.mean() >= _LEAST_SHARE_IN_RANGE)


def _plain_levels(finite: Array, dtype: np.dtype[np.generic]) -> Levels:
    of_bytes = Levels(0.0, 255.0, "0 to 255, as it is")
    if dtype == np.uint8:
        return of_bytes
    low, high = finite.min(), finite.max()
    if low >= -2 * _OVERSHOOT * high and 0 <= high <= 1 + 2 * _OVERSHOOT:
        return Levels(0.0, 1.0, "0 to 1, as it is")
    if low >= 0 and _LEAST_WHITE_OF_BYTES <= high <= 255:
        return of_bytes
    return own_range(finite)


def _with_darkness(levels: Levels, pixels: Array) -> Levels:
    """Add to the caption why a picture is black."""
    brightest = levels.shares(pixels)[np.isfinite(pixels)].max()
    if brightest >= _DARK:
        return levels
    return levels._replace(caption=f"{levels.caption}; its brightest value is {max(0.0, brightest):.1%} of white")
