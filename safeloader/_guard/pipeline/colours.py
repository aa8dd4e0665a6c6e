"""The colours of the images that a model is given, which show swapped channels and a second `Normalize`.

An evaluation may rightly have other colours than the training. So a difference says nothing by itself: one side must
turn into the other, in every respect that is measured, once the suspected mistake is undone.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

Numbers = npt.NDArray[np.float64]

_LEAST_IMAGES = 16  # on each side
_IMAGES_PER_BATCH = 32
_PIXELS_PER_SIDE = 8
_SMALLEST_SIDE = 4
_MARGIN = 0.06  # of the range of pixels, by which resizing and noise may overshoot it
_DARKEST = 0.15  # Any small numbers would otherwise pass for very dark pixels from 0 to 255.
_CHANCE = 3  # Two averages may differ by so many standard errors.
_LEAST_CAST = 0.015  # of the range of pixels


class Normalisation(NamedTuple):
    """What has been subtracted from each channel of pixels from 0 to 1, and what they were then divided by."""

    mean: Sequence[float]
    std: Sequence[float]


_NONE = Normalisation((0, 0, 0), (1, 1, 1))
_BYTES = Normalisation((0, 0, 0), (1 / 255,) * 3)
_COMMON = (Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), Normalisation((0.5,) * 3, (0.5,) * 3))


def measure(batch: Tensor) -> Tensor | None:
    """Return the fields of `Colours` for some images of a batch, on its device. None if it holds no colour images."""
    if batch.dim() != 4:
        return None
    if batch.shape[1] != 3:
        batch = batch.movedim(3, 1)
    images, channels, height, width = batch.shape
    if channels != 3 or min(height, width) < _SMALLEST_SIDE:
        return None
    image_step = math.ceil(images / _IMAGES_PER_BATCH)
    row_step = max(1, height // _PIXELS_PER_SIDE)
    column_step = max(1, width // _PIXELS_PER_SIDE)
    grid = batch[::image_step, :, row_step // 2 :: row_step, column_step // 2 :: column_step]
    pixels = grid.flatten(2).float()
    return torch.stack([pixels.mean(2), pixels.std(2), pixels.amin(2), pixels.amax(2)])


class Colours(NamedTuple):
    """The channels of some images. Each array has a row for each image and a column for each channel."""

    means: Numbers
    spreads: Numbers
    lows: Numbers
    highs: Numbers

    @classmethod
    def of(cls, measured: Iterable[Tensor]) -> Colours | None:
        """Join what `measure` has returned. Return None if those are too few images to judge by."""
        numbers = np.concatenate([np.empty((4, 0, 3)), *(each.numpy() for each in measured)], axis=1)
        numbers = numbers[:, np.isfinite(numbers).all(axis=(0, 2))]
        if numbers.shape[1] < _LEAST_IMAGES:
            return None
        return cls(*numbers)

    def before(self, normalisation: Normalisation) -> Colours:
        """Return the colours as they were before this normalisation."""
        mean, std = np.array(normalisation)
        return Colours(self.means * std + mean, self.spreads * std, self.lows * std + mean, self.highs * std + mean)

    def are_pixels(self) -> bool:
        """Return True if most images lie between 0 and 1, and some are not nearly black."""
        low = np.quantile(self.lows, 0.25)
        high = np.quantile(self.highs, 0.75)
        return bool(low > -_MARGIN and _DARKEST < high < 1 + _MARGIN)

    @property
    def casts(self) -> Numbers:
        """By how much the first channel of each image exceeds the third."""
        return self.means[:, 0] - self.means[:, 2]

    @property
    def contrasts(self) -> Numbers:
        """By how much the first channel of each image is spread wider than the third."""
        return self.spreads[:, 0] - self.spreads[:, 2]

    @property
    def tints(self) -> Numbers:
        """By how much the second channel of each image exceeds the others."""
        return self.means[:, 1] - (self.means[:, 0] + self.means[:, 2]) / 2


def are_alike(one: Colours, other: Colours) -> bool:
    """Return True if no channel's average differs by more than chance, and nor does the balance between them."""
    pairs = [*zip(one.means.T, other.means.T), (one.casts, other.casts)]
    return all(_agree(ours, theirs) for ours, theirs in pairs)


def are_swapped(one: Colours, other: Colours, declared: Sequence[Normalisation]) -> bool:
    """Return True if both are images, and one has in its first channel what the other has in its third."""
    for normalisation in _possible_normalisations(one, declared):
        ours = one.before(normalisation)
        theirs = other.before(normalisation)
        if not theirs.are_pixels():
            continue
        # The channels may also have been swapped after they were normalised.
        for_all_channels = Normalisation([sum(normalisation.mean) / 3] * 3, [sum(normalisation.std) / 3] * 3)
        if _mirror(ours, theirs) or _mirror(one.before(for_all_channels), other.before(for_all_channels)):
            return True
    return False


def is_normalised_again(suspect: Colours, other: Colours, declared: Sequence[Normalisation]) -> bool:
    """Return True if `other` are normalised images, and the same normalisation turns them into `suspect`."""
    for normalisation in _possible_normalisations(other, declared):
        once = suspect.before(normalisation)
        if normalisation in (_NONE, _BYTES) or once.are_pixels():
            continue
        spread = other.spreads.mean()
        has_the_spread = 0.75 * spread < once.spreads.mean() < 1.33 * spread
        has_the_means = all(_agree(ours, theirs, 0.1 * spread) for ours, theirs in zip(once.means.T, other.means.T))
        if has_the_spread and has_the_means:
            return True
    return False


def _possible_normalisations(colours: Colours, declared: Sequence[Normalisation]) -> Iterator[Normalisation]:
    """Yield each way in which pixels may have become these values. There is none for most data that is no image."""
    for normalisation in (*declared, _NONE, _BYTES):
        if colours.before(normalisation).are_pixels():
            yield normalisation
            return
    for normalisation in _COMMON:
        if colours.before(normalisation).are_pixels():
            yield normalisation


def _mirror(one: Colours, other: Colours) -> bool:
    """Return True if two sets of pixels have plainly opposite casts, and are otherwise the same."""
    if one.casts.mean() * other.casts.mean() >= 0 or not (_has_a_cast(one) and _has_a_cast(other)):
        return False
    gap = abs(one.casts.mean() - other.casts.mean())
    # One class, or one scene, has a narrower choice of colours than the whole of the data.
    narrow, wide = sorted((one.casts.std(), other.casts.std()))
    if wide > 2 * narrow + 0.05 * gap:
        return False
    # What may differ only by chance, and by which share of the gap it may do so at most, however few the images.
    comparisons = (
        (one.casts, -other.casts, 0.25),
        (one.tints, other.tints, 0.15),
        (one.contrasts, -other.contrasts, 0.15),
        (one.means.mean(axis=1), other.means.mean(axis=1), 0.4),
    )
    for ours, theirs, share in comparisons:
        if abs(ours.mean() - theirs.mean()) > share * gap or not _agree(ours, theirs):
            return False
    return True


def _has_a_cast(colours: Colours) -> bool:
    return bool(abs(colours.casts.mean()) > max(_LEAST_CAST, _CHANCE * _standard_error(colours.casts)))


def _agree(one: Numbers, other: Numbers, allowance: float = 0) -> bool:
    """Return True if two averages differ by no more than chance and the `allowance`."""
    chance = _CHANCE * math.hypot(_standard_error(one), _standard_error(other))
    return bool(abs(one.mean() - other.mean()) <= chance + allowance)


def _standard_error(values: Numbers) -> float:
    return float(values.std() / math.sqrt(len(values)))
