"""Telling a row that was copied between two splits from one that equals another by chance."""

from __future__ import annotations

import math

import numpy as np

from .values import Numbers


def is_repeated(prints: Numbers) -> Numbers:
    """For each fingerprint, True if another is equal to it. `np.unique` and `np.isin` take far more memory."""
    order = prints.argsort()
    ranked = prints[order]
    repeats = np.flatnonzero(ranked[1:] == ranked[:-1])
    found = np.zeros(len(prints), bool)
    found[order[repeats]] = True
    found[order[repeats + 1]] = True
    return found


def _occurrences(prints: Numbers, among: Numbers) -> Numbers:
    ranked = np.sort(among)
    return np.searchsorted(ranked, prints, "right") - np.searchsorted(ranked, prints, "left")


def is_no_chance(rows: Numbers, is_rich: Numbers, ours: Numbers, theirs: Numbers) -> Numbers:
    """For each of our `rows` whose fingerprint is among theirs, True if chance does not explain that. 0 is none.

    A row that repeats inside both splits is just a common one. Any other is a copy if it holds too much to be drawn
    twice, or if far more rows match than the repeats inside a split lead one to expect.
    """
    repeated = ours[is_repeated(ours) & (ours != 0)]
    common = np.unique(repeated[_occurrences(repeated, theirs) > 1])
    is_rare = _occurrences(ours[rows], common) == 0
    matched = len(np.unique(ours[rows[is_rare]]))
    # Where nearly every row is a common one, few are left to measure by, and yet some rare ones will match.
    expected = _expected_matches(ours, theirs) + min(len(common) / 2, math.sqrt(len(common)))
    are_too_many = matched > 2 * expected + 2 * math.sqrt(expected)
    return np.asarray(is_rare & (is_rich | are_too_many))


def _expected_matches(ours: Numbers, theirs: Numbers) -> float:
    """A row of the smaller split finds its like in the larger as often as a row of the larger itself does."""
    smaller, larger = sorted((ours, theirs), key=np.count_nonzero)
    repeated = larger[is_repeated(larger) & (larger != 0)]
    unmatched = np.count_nonzero(_occurrences(repeated, smaller) == 0)
    return float(unmatched * np.count_nonzero(smaller) / np.count_nonzero(larger))
