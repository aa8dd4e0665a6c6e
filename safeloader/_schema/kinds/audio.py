"""The kind `Audio`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..._core.text import shape_text
from .base import Field, Kind, Problem
from .reading import Numbers, numbers_in, shape_of

_MOST_CHANNELS = 8
_SILENCE = 1e-4  # of full scale, from the lowest value to the highest: three levels of 16 bits
_QUIETEST_CLIPPING = 0.1  # of full scale. The peaks of a quieter recording are flat from rounding.
_CLIPPED_SHARE = 0.01
_FEWEST_CLIPPED = 10


class Audio(Kind):
    """A waveform: [T], [C, T] or [T, C]. One with more than eight channels needs its `shape`."""

    def shape_errors(self, field: Field) -> Iterator[Problem]:
        shape = shape_of(field.value)
        if shape is None:
            return
        is_a_waveform = len(shape) == 1 or (len(shape) == 2 and min(shape) <= _MOST_CHANNELS)
        if 0 in shape:
            yield Problem(f"has shape {shape_text(shape)}, an empty recording", "look for a cut past its end", "empty")
        elif self.shape is None and not is_a_waveform:
            yield Problem(
                f"has shape {shape_text(shape)}, which is no waveform's shape",
                f'a waveform is [T], [C, T] or [T, C]. For over {_MOST_CHANNELS} channels, write Audio("C×T"). '
                "A spectrogram takes a plain shape",
                topic="shape",
            )

    def warnings(self, field: Field) -> Iterator[Problem]:
        numbers = numbers_in(field.value)
        if numbers is None or numbers.size < 2 or numbers.dtype.kind not in "iuf":
            return
        wave = _in_full_scale(numbers)
        lowest, highest = float(wave.min()), float(wave.max())
        if not np.isfinite(highest - lowest):
            return
        if highest - lowest <= _SILENCE:
            yield Problem(
                "has a silent recording: its level stays within 0.0001 of full scale",
                "listen to the file. If it has sound, look for a cut into the padding, or a second division by 32768",
            )
            return
        clipped = _clipped_at(wave, highest) + _clipped_at(-wave, -lowest)
        if clipped < _FEWEST_CLIPPED:
            return
        share = clipped / np.count_nonzero(wave)  # Padding does not count.
        if share >= _CLIPPED_SHARE:
            yield Problem(
                f"has a clipped recording: {share:.0%} of it is flat at its peak",
                "if the file is not clipped itself, lower the gain that comes before a clamp or a cast to integers",
                topic="clipped",
            )


def _in_full_scale(numbers: Numbers) -> Numbers:
    """Return the waveform as floats from -1 to 1. Wider integers often hold 16 bits too, so are taken for that."""
    wave = numbers.astype(np.float32, copy=False)
    if numbers.dtype == np.uint8:
        return (wave - 128) / 128
    if numbers.dtype == np.int8:
        return wave / 128
    if numbers.dtype.kind in "iu":
        return wave / 32768
    return wave


def _clipped_at(wave: Numbers, peak: float) -> int:
    """Return how many values are piled up at the peak. A pure tone is often there too, but more often just below."""
    if peak < _QUIETEST_CLIPPING:
        return 0
    at_the_peak = int(np.count_nonzero(wave == peak))
    just_below = np.count_nonzero(wave > 0.9 * peak) - at_the_peak
    if at_the_peak < just_below / 2:
        return 0
    # A tone whose period is a few values long comes back to its very peak each time, but does not stay there.
    is_at_the_peak = np.moveaxis(wave == peak, int(np.argmax(wave.shape)), 0)
    if not (is_at_the_peak[2:] & is_at_the_peak[1:-1] & is_at_the_peak[:-2]).any():
        return 0
    return at_the_peak
