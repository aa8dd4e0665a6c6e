"""Telling a row that was copied between two splits from one that equals another by chance."""

from __future__ import annotations

import math

import numpy as np

from .values import Numbers

_MOST_COMMON_ROWS = 8


def occurrences(prints: Numbers, among: Numbers) -> Numbers:
    """How often each fingerprint occurs. `np.unique` and `np.isin` take far more memory."""
    ranked = np.sort(among)
    return np.searchsorted(ranked, prints, "right") - np.searchsorted(ranked, prints, "left")


def is_no_chance(ours: Numbers, theirs: Numbers, is_rich: Numbers) -> Numbers:
    """For each of our fingerprints, True if chance would not explain its being among theirs.

    A row that repeats inside both splits is just a common one. Any other is a copy if it holds too much to be drawn
    twice, or if far more rows match than the repeats inside a split lead one to expect.
    """
    here, there = occurrences(ours, ours), occurrences(ours, theirs)
    is_rare = (np.minimum(here, there) == 1) & (ours != 0)
    is_common = (np.minimum(here, there) > 1) & (ours != 0)
    matched = len(np.unique(ours[is_rare]))
    # Where nearly every row is a common one, few are left to measure by, and yet some rare ones will match.
    expected = _expected_matches(ours, theirs) + min(len(np.unique(ours[is_common])), _MOST_COMMON_ROWS) / 2
    are_too_many = matched > 2 * expected + 2 * math.sqrt(expected)
    return np.asarray(is_rare & (is_rich | are_too_many))


def _expected_matches(ours: Numbers, theirs: Numbers) -> float:
    """A row of the smaller split finds its like in the larger as often as a row of the larger itself does."""
    smaller, larger = sorted((ours[ours != 0], theirs[theirs != 0]), key=len)
    if not len(smaller):
        return 0.0
    repeats = (occurrences(larger, larger) > 1) & (occurrences(larger, smaller) == 0)
    return float(repeats.sum() * len(smaller) / len(larger))
