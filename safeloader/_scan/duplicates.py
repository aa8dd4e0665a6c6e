"""`scan(duplicates=True)`: finds the samples that are copies of another in the same split.

The first of each set of copies gets no finding, so that `exclude` never leaves out them all.
"""

from __future__ import annotations

import collections
import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._checks.events import copy_in_one_split
from .._core.evidence import with_listed_file
from .._core.findings import Finding, amend
from .._core.journal import with_source
from .._core.text import brief, count, cut
from .._core.unwrap import innermost
from .._report.contents import LABELS_OF_COPIES
from .fingerprints import ALL_FILES, CONTENT, HALF, IS_RICH, MARKS, PATH, POSITION, WHOLE, checksum_in
from .folders import Folder
from .inputs import ScanInput
from .results import STREAM, ScanResults
from .traits import Label

Numbers = np.ndarray[Any, Any]

_MOST_NAMED = 5
_MOST_LABELS_SHOWN = 3
# Rows that are not rich are copies only among so many unlike rows, whose halves repeat at most this often.
_FEWEST_ROWS = 16
_RARE = 0.01
_MOST_PLAIN_COPIES = 4  # A plain row that occurs more often is just a common one.

# The fingerprints that are compared, the strongest first, and what a match in each shows.
_PROOFS = {
    ALL_FILES: "its file has the same bytes",
    WHOLE: "it has the same values",
    CONTENT: "it has the same values, but for a label or a name",
}


def find_duplicates(scanned: ScanInput, results: ScanResults) -> None:
    """Give `results` a finding for each sample that is a copy of an earlier one, and notes on its doubts."""
    _Search(scanned, results).run()


class _Search:
    """The search in one split. A row is a sample's place in the table of fingerprints, which is sorted by position."""

    def __init__(self, scanned: ScanInput, results: ScanResults) -> None:
        self._input = scanned
        self._results = results
        self._prints = results.fingerprints
        table = self._prints.table()
        self._table = self._without_second_draws(table[table[:, POSITION].argsort()])
        self._positions: list[int] = self._table[:, POSITION].tolist()
        self._faulty = {position for position, _ in results.findings}

    def run(self) -> None:
        copies: set[int] = set()
        by_chance: set[int] = set()
        for column, proof in _PROOFS.items():
            for rows in self._equal_rows(column):
                # The one that stays should be free of other faults, which `exclude` might leave it out for.
                rows = sorted((row for row in rows if row not in copies), key=self._is_faulty)
                if len(rows) < 2:
                    continue
                if not self._is_beyond_chance(rows):
                    by_chance.update(rows[1:])
                    continue
                copies.update(rows[1:])
                self._report(rows, proof)
        self._note_chance(sorted(by_chance - copies))
        self._note_what_was_not_compared()

    def _is_faulty(self, row: int) -> bool:
        return self._positions[row] in self._faulty

    def _without_second_draws(self, table: Numbers) -> Numbers:
        """Return one row for each sample. A sampler, `Subset` or `ConcatDataset` repeats a sample on purpose."""
        if self._input.settings.stream:
            return table
        first_rows: dict[tuple[int, str], int] = {}
        for row, position in enumerate(table[:, POSITION].tolist()):
            dataset, key = innermost(self._input.settings.dataset, self._input.keys[position])
            first_rows.setdefault((id(dataset), repr(key)), row)
        return table[list(first_rows.values())]

    # Matching rows

    def _equal_rows(self, column: int) -> Iterator[list[int]]:
        """Yield each set of rows that have the same fingerprint in this column."""
        prints = self._table[:, column]
        if column == ALL_FILES:  # Samples that read the same path are parts of one file.
            prints = np.where(_is_alone(self._table[:, PATH]), prints, np.uint64(0))
        if column == CONTENT and 2 * np.count_nonzero(_is_alone(prints)) < len(prints):
            return  # It is something that samples share, such as a one-hot label.
        rows_by_print = collections.defaultdict(list)
        for row in np.flatnonzero((prints != 0) & ~_is_alone(prints)).tolist():
            rows_by_print[int(prints[row])].append(row)
        for rows in rows_by_print.values():
            paths = set(self._table[rows, PATH].tolist())
            is_one_file_with_several_labels = column == CONTENT and len(paths) == 1 and 0 not in paths
            if not is_one_file_with_several_labels:
                yield rows

    def _is_beyond_chance(self, rows: list[int]) -> bool:
        first = self._table[rows[0]]
        if first[MARKS] >= IS_RICH:
            return True
        return bool(first[HALF]) and len(rows) <= _MOST_PLAIN_COPIES and self._unlike_rows_have_unlike_halves

    @functools.cached_property
    def _unlike_rows_have_unlike_halves(self) -> bool:
        """True if even half of a row tells it from the others, so that whole rows are not equal by chance."""
        table = self._table[self._table[:, HALF] != 0]
        identities = np.where(table[:, CONTENT] != 0, table[:, CONTENT], table[:, WHOLE])
        unlike_rows = len(np.unique(identities))
        repeated_halves = unlike_rows - len(np.unique(table[:, HALF]))
        return unlike_rows >= max(_FEWEST_ROWS, len(table) / 2) and repeated_halves <= _RARE * unlike_rows

    # Labels

    def _labels(self, row: int) -> tuple[Label, ...]:
        """Return a sample's labels. That of a file in a folder is the folder that it lies in."""
        position = self._positions[row]
        dataset = self._input.settings.dataset
        file = self._prints.files.get(position)
        if isinstance(dataset, Folder) and file:
            folder = os.path.relpath(os.path.dirname(file), dataset.root)
            return (Label("their folder", hash(folder), repr(folder)), *self._prints.labels[position])
        return tuple(label for label in self._prints.labels[position] if label.field not in self._names)

    @functools.cached_property
    def _names(self) -> set[str]:
        """The fields in which each sample has a number or a word of its own, such as its index or its file's name."""
        values = collections.defaultdict(set)
        for position in self._positions:
            for label in self._prints.labels[position]:
                if label.may_be_a_name:
                    values[label.field].add(label.fingerprint)
        return {field for field, distinct in values.items() if len(distinct) == len(self._positions) >= _FEWEST_ROWS}

    # Words

    def _report(self, rows: list[int], proof: str) -> None:
        """Add a finding for each row but the first. It names the first with its labels, or else the first of all."""
        first_by_labels = {self._labels(rows[0]): rows[0]}
        for row in rows[1:]:
            original = first_by_labels.setdefault(self._labels(row), row)
            if original == row:
                original = rows[0]
            self._results.findings.append((self._positions[row], self._finding(row, original, proof)))

    def _finding(self, row: int, original: int, proof: str) -> Finding:
        ours = {label.field: label for label in self._labels(row)}
        theirs = {label.field: label for label in self._labels(original)}
        differing = [field for field in ours | theirs if ours.get(field) != theirs.get(field)][:_MOST_LABELS_SHOWN]
        key = self._input.key_at(self._positions[row])
        checksum = checksum_in(int(self._table[row, MARKS]))
        finding = copy_in_one_split(key, self._name(original), proof, differing, checksum)

        details = []
        for field in differing:
            if field in ours and field in theirs and ours[field].shown and theirs[field].shown:
                details.append(f"{LABELS_OF_COPIES}{field} is {ours[field].shown} here and {theirs[field].shown} there")
        finding = amend(finding, details=tuple(details))

        file = self._file(row)
        original_file = self._file(original)
        if file is None:
            return finding
        finding = with_listed_file(finding, file, "folder")
        if original_file in (None, file):
            return finding
        return amend(finding, files=(file, original_file))

    def _file(self, row: int) -> str | None:
        """Return a sample's main file, or else the one that the user's `source=` gives."""
        position = self._positions[row]
        if position in self._prints.files:
            return self._prints.files[position]
        return with_source(Finding("duplicate", index=self._input.key_at(position)), self._input.source).file

    def _name(self, row: int) -> str:
        position = self._positions[row]
        if not self._input.settings.stream:
            return f"sample {brief(self._input.keys[position])}"
        worker, place = divmod(position, STREAM)
        if worker:
            return f"the sample at position {place} of worker {worker}"
        return f"the sample at position {place}"

    def _note_chance(self, rows: list[int]) -> None:
        if rows:
            names = cut(", ".join(map(self._name, rows[:_MOST_NAMED])))
            self._results.notes.append(
                f"Found {count(len(rows), 'sample')} equal to an earlier one, such as {names}. Samples with so few "
                "values may be equal by chance, so they are not reported as copies."
            )

    def _note_what_was_not_compared(self) -> None:
        has_a_print = self._prints.table()[:, list(_PROOFS)].any(axis=1)
        number = self._results.scanned - int(has_a_print.sum())
        if number:
            self._results.notes.append(
                f"{count(number, 'sample')} could not be searched for copies: blank, or not loaded."
            )


def _is_alone(prints: Numbers) -> Numbers:
    """Return, for each fingerprint, whether there is one and no other is equal to it."""
    _, places, counts = np.unique(prints, return_inverse=True, return_counts=True)
    return np.asarray((counts[places] == 1) & (prints != 0))
