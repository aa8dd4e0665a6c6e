"""`scan(against=)`: finds the samples of the scanned split that are also in another, by their fingerprints.

Each split's fingerprints are a table with a row for each sample. `fingerprints.py` describes its columns.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._checks.events import in_both_splits
from .._core.evidence import with_listed_file
from .._core.findings import Finding
from .._core.text import brief, count, cut
from .._report.contents import SHARED_KEY
from .copied_windows import overlapping_copies
from .fingerprints import CONTENT, FILE, IS_RICH, MARKS, PATH, POSITION, WHOLE, checksum_in
from .inputs import ScanInput
from .results import INTERRUPTED, NOWHERE, STREAM, ScanResults
from .windows import overlapping_windows

Numbers = np.ndarray[Any, Any]

_MOST_NAMED = 5
_ON_KEYS = (
    "split by the key, as scikit-learn's GroupShuffleSplit does, so that all the samples of one key are on one side",
    "or safeloader.exclude(dataset, report) leaves these out of the scanned side",
)
# The fingerprints that are compared, the strongest first, and what a match in each shows.
_PROOFS = {
    FILE: "its file has the same bytes",
    WHOLE: "it has the same values",
    CONTENT: "it has the same values, but for a label or a name",
}


def compare_splits(scanned: ScanInput, results: ScanResults, other: ScanInput, other_results: ScanResults) -> None:
    """Give `results` a finding for each sample that is a copy of one in the other split, and notes on its doubts."""
    ours = results.fingerprints.table()
    theirs = other_results.fingerprints.table()
    is_match = np.zeros(len(ours), bool)
    is_copy = np.zeros(len(ours), bool)
    for column, proof in _PROOFS.items():
        rows, twins = _matching_rows(ours, theirs, column)
        if not len(rows):
            continue
        is_rich = ours[rows, MARKS] >= IS_RICH
        is_new_copy = _is_beyond_chance(rows, is_rich, ours[:, column], theirs[:, column]) & ~is_copy[rows]
        is_match[rows] = True
        is_copy[rows[is_new_copy]] = True
        for row, twin in zip(rows[is_new_copy], twins[is_new_copy]):
            position = int(ours[row, POSITION])
            twin_name = _name_twin(other, other_results, int(theirs[twin, POSITION]))
            finding = in_both_splits(scanned.key_at(position), twin_name, proof, checksum_in(int(ours[row, MARKS])))
            results.findings.append((position, _with_file(finding, results, position)))

    by_chance = sorted(ours[is_match & ~is_copy, POSITION].tolist())
    if by_chance:
        results.notes.append(_note_on_chance(scanned, by_chance))
    _note_what_was_not_compared(results, other_results)

    _compare_keys(scanned, results, other, other_results, copies=set(ours[is_copy, POSITION].tolist()))
    windows = overlapping_windows(results.fingerprints.windows, other_results.fingerprints.windows)
    if windows is None:
        windows = overlapping_copies(results.fingerprints.anchors, other_results.fingerprints.anchors)
    if windows is not None:
        results.findings.append((NOWHERE, windows))


def _compare_keys(
    scanned: ScanInput, results: ScanResults, other: ScanInput, other_results: ScanResults, copies: set[int]
) -> None:
    """Give `results` a finding for each sample whose `key=` is in the other split. The `copies` have one already."""
    ours = results.fingerprints.keys
    theirs = other_results.fingerprints.keys
    for failure in filter(None, (ours.failure("scanned"), theirs.failure("other"))):
        results.findings.append((NOWHERE, failure))
    missing = ours.missing + theirs.missing
    if missing:
        results.notes.append(f"{count(missing, 'sample')} of the two splits had no key: it was None, NaN or empty.")
    if not ours.by_position:
        return

    first_positions = {key: position for position, key in sorted(theirs.by_position.items(), reverse=True)}
    table = results.fingerprints.table()
    for position, marks in table[:, [POSITION, MARKS]].tolist():
        key = ours.by_position.get(position)
        if key not in first_positions or position in copies:
            continue
        assert key is not None
        twin_name = _name_twin(other, other_results, first_positions[key])
        finding = Finding(
            "split-overlap",
            f"has a key that is also in the other split, {twin_name}",
            "warning",
            scanned.key_at(position),
            details=(SHARED_KEY + cut(key),),
            help=_ON_KEYS,
            blame="sample",
            checksum=checksum_in(marks),
        )
        results.findings.append((position, _with_file(finding, results, position)))


def _note_what_was_not_compared(results: ScanResults, other_results: ScanResults) -> None:
    reason = other_results.stopped or other_results.cut_short
    if reason and not results.stopped:
        if reason == INTERRUPTED:
            results.stopped = INTERRUPTED
        else:
            results.stopped = f"the other split was cut short: {reason}"
    number = _count_without_a_fingerprint(results) + _count_without_a_fingerprint(other_results)
    if number:
        results.notes.append(
            f"{count(number, 'sample')} of the two splits could not be compared: blank, or not loaded."
        )


# Matching rows


def _count_without_a_fingerprint(results: ScanResults) -> int:
    table = results.fingerprints.table()
    is_compared = np.any([_stands_for_its_sample(table, column) for column in _PROOFS], axis=0)
    return results.scanned - int(is_compared.sum())


def _stands_for_its_sample(table: Numbers, column: int) -> Numbers:
    """Return, for each row, whether its fingerprint in this column tells which sample it is.

    A file or a content does so only if it is that sample's alone, and most samples have one of their own.
    """
    if column == WHOLE:
        return table[:, WHOLE].astype(bool)
    if column == FILE:
        column = PATH
    is_own = (table[:, column] != 0) & ~_is_repeated(table[:, column])
    if 2 * is_own.sum() < len(table):
        return np.zeros(len(table), bool)
    return np.asarray(is_own)


def _matching_rows(ours: Numbers, theirs: Numbers, column: int) -> tuple[Numbers, Numbers]:
    """Return our rows that equal one of theirs in this column, and for each the first such row of theirs."""
    their_prints = np.where(_stands_for_its_sample(theirs, column), theirs[:, column], np.uint64(0))
    their_rows = their_prints.argsort(kind="stable")
    their_prints.sort()
    if not their_prints.any():
        return their_rows[:0], their_rows[:0]
    nearest = np.searchsorted(their_prints, ours[:, column]).clip(max=len(their_prints) - 1)
    rows = np.flatnonzero((their_prints[nearest] == ours[:, column]) & _stands_for_its_sample(ours, column))
    return rows, their_rows[nearest[rows]]


def _is_repeated(prints: Numbers) -> Numbers:
    """Return, for each fingerprint, whether another is equal to it. `np.unique` and `np.isin` take far more memory."""
    order = prints.argsort()
    ascending = prints[order]
    repeats = np.flatnonzero(ascending[1:] == ascending[:-1])
    is_repeated = np.zeros(len(prints), bool)
    is_repeated[order[repeats]] = True
    is_repeated[order[repeats + 1]] = True
    return is_repeated


# Telling a row that was copied from one that equals another by chance


def _is_beyond_chance(rows: Numbers, is_rich: Numbers, ours: Numbers, theirs: Numbers) -> Numbers:
    """Return, for each of our `rows` whose fingerprint is among theirs, whether chance fails to explain that.

    A row that repeats inside both splits is just a common one. Any other is a copy if it holds too much to be drawn
    twice, or if far more rows match than the repeats inside a split lead one to expect.
    """
    our_repeats = _repeats_in(ours)
    common = np.unique(our_repeats[_occurrences(our_repeats, theirs) > 1])
    is_rare = _occurrences(ours[rows], common) == 0
    rare_matches = len(np.unique(ours[rows[is_rare]]))
    # Where nearly every row is a common one, few are left to measure by, and yet some rare ones will match.
    expected = _expected_matches(ours, theirs) + min(len(common) / 2, math.sqrt(len(common)))
    are_too_many = rare_matches > 2 * expected + 2 * math.sqrt(expected)
    return np.asarray(is_rare & (is_rich | are_too_many))


def _expected_matches(ours: Numbers, theirs: Numbers) -> float:
    """Return how many rows would match by chance.

    A row of the smaller split finds its like in the larger as often as a row of the larger itself does.
    """
    smaller, larger = sorted((ours, theirs), key=np.count_nonzero)
    only_in_the_larger = np.count_nonzero(_occurrences(_repeats_in(larger), smaller) == 0)
    return float(only_in_the_larger * np.count_nonzero(smaller) / np.count_nonzero(larger))


def _repeats_in(prints: Numbers) -> Numbers:
    return np.asarray(prints[_is_repeated(prints) & (prints != 0)])


def _occurrences(prints: Numbers, among: Numbers) -> Numbers:
    """Return how often each of `prints` occurs `among` others."""
    ascending = np.sort(among)
    return np.searchsorted(ascending, prints, "right") - np.searchsorted(ascending, prints, "left")


# Words


def _with_file(finding: Finding, results: ScanResults, position: int) -> Finding:
    file = results.fingerprints.files.get(position)
    if file:
        return with_listed_file(finding, file, "folder")
    return finding


def _name_twin(other: ScanInput, other_results: ScanResults, position: int) -> str:
    """Return the words that say where in the other split a sample is."""
    if other.settings.stream:
        return f"at position {position % STREAM}"
    name = f"as its sample {brief(other.keys[position])}"
    file = other_results.fingerprints.files.get(position)
    if file:
        name += f" ({file})"
    return name


def _note_on_chance(scanned: ScanInput, positions: list[int]) -> str:
    if scanned.settings.stream:
        names = [position % STREAM for position in positions[:_MOST_NAMED]]
    else:
        names = [scanned.keys[position] for position in positions[:_MOST_NAMED]]
    return (
        f"The other split has a row equal to {count(len(positions), 'sample')}, such as {brief(names)[1:-1]}. Rows "
        "repeat about as often inside the splits, so these may match by chance, and are no findings."
    )
