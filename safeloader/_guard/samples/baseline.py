"""What is usual for a run's loss or gradient, and the rule that says which value is a spike."""

from __future__ import annotations

import collections
import statistics

FIRST_STEPS = 30  # they are not judged
RECENT_STEPS = 20  # the level is their median

_FEWEST_FOR_A_LEVEL = 5
_LEAST_RISE = 2.5
_MARGIN = 10.0
_MARGIN_OF_A_GRADIENT = 25.0
_MARGIN_OF_THE_NOISIEST = 200.0
_LOWEST_LEVEL = 1e-9  # as a share of the highest value, since a loss may be exactly 0 for many steps
_GREATEST_RISE = 1e30  # so that a power of it is finite


class Baseline:
    """The earlier values of one quantity, none of which is negative.

    A value's *rise* is its ratio to the median of the recent ones. The run's *noise* is its greatest rise so far.
    """

    def __init__(self, is_gradient: bool) -> None:
        """A gradient gets a full margin however steady it is, since a `GradScaler` changes its scale."""
        self.count = 0
        self.highest = 0.0
        self.noise = 1.0
        self.has_just_jumped = False  # the last value was far above all before it
        self._is_gradient = is_gradient
        self._recent: collections.deque[float] = collections.deque(maxlen=RECENT_STEPS)

    @property
    def level(self) -> float:
        """The median of the recent values."""
        return statistics.median(self._recent)

    def add(self, value: float) -> None:
        """Take the value as a part of the run's usual course."""
        if self.count >= _FEWEST_FOR_A_LEVEL:
            self.noise = max(self.noise, self.rise(value))
        self.has_just_jumped = value > _LEAST_RISE * self.highest
        self.count += 1
        self.highest = max(self.highest, value)
        self._recent.append(value)

    def rise(self, value: float) -> float:
        """Return the ratio of the value to the level. It is 1 while all values have been 0."""
        if not self.highest:
            return 1.0
        level = max(self.level, _LOWEST_LEVEL * self.highest)
        return min(value / level, _GREATEST_RISE)

    def is_spike(self, value: float) -> bool:
        """Return True if the value is far beyond both the run's noise and its highest value.

        The highest value is mostly that of the untrained model. So a model that has converged may meet a sample that it
        has not learnt, or be made anew for another fold, and that is no spike.
        """
        if self.count < FIRST_STEPS or value <= self.highest:
            return False
        over_the_noise, over_the_highest = self._margins()
        is_beyond_the_noise = self.rise(value) > max(_LEAST_RISE, over_the_noise * self.noise)
        return is_beyond_the_noise and value > over_the_highest * self.highest

    def _margins(self) -> tuple[float, float]:
        """Return by what factor a spike exceeds the run's noise, and by what factor its highest value."""
        if self._is_gradient:
            over_the_highest = _MARGIN
            over_the_noise = _MARGIN_OF_A_GRADIENT
        else:
            # A steady loss, as that of a language model, needs little margin. A noisy one may have a heavy tail.
            over_the_highest = min(_MARGIN, self.noise**2)
            over_the_noise = over_the_highest**2
        # The noisiest runs are those of a classifier that has converged, whose next mistake may be of any size.
        return over_the_noise, max(over_the_highest, min(self.noise, _MARGIN_OF_THE_NOISIEST))
