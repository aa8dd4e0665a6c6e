"""The ranking of training samples: from each step's norms to scores, and from scores to findings or to why not."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._core import history, log
from ..._core.boundary import not_checked
from ..._core.datasets import length
from ..._core.findings import Finding, amend
from ..._core.history import Batch, EpochFacts
from ..._core.text import count
from ..step.naming import has_one_large_field, with_files
from .scored import Floats, ScoredStep
from .tables import KeyTable, Ranked, Scores, StreamTable

CHECK = "hard-sample"

_LEAST_COVERED = 0.9
_MOST_DATASETS = 64
_FEW_ROWS = 8  # a smaller batch is compared with the steps before it too
_STEPS_COMPARED = 32
_EQUAL = 1e-4  # norms that differ by no more than this share are the same

# Why a row has no score: the end of a sentence about the rows, and the advice.
_Gap = tuple[str, str]
_NO_BATCH: _Gap = (
    "the model's input matches no batch of a SafeDataLoader",
    "load with SafeDataLoader or wrap(loader); if you do, rank in a run whose loop does not mix or augment the rows",
)
_NOT_PROVEN: _Gap = (
    "nothing proves which sample the row is, as the collate or the loop may have mixed or reordered them",
    "rank in a run without mixup or cutmix, and with a collate that passes on each sample's values, padded or not",
)
_NO_GRADIENT: _Gap = (
    "no output of the model has both a gradient and a row for each sample",
    "have the model return its predictions, with the batch on axis 0 or 1, and keep the loss out of compiled code",
)
_NO_NAME: _Gap = (
    "the sample has neither an index nor a known position in its stream",
    "load with a SafeDataLoader that makes the batches itself",
)
_ALONE: _Gap = (
    "the batch has one sample, and the steps before it have other lengths, so there is nothing to compare it with",
    "rank in a run with a batch size of 2 or more",
)


def no_ranking(reason: str, *advice: str) -> Finding:
    """Return the warning that says why `hardest` returns an empty list."""
    return not_checked(f"hardest() ranks no samples: {reason}", *advice)


class _Dataset:
    """What is known of the training on one dataset."""

    def __init__(self, dataset: Any, batch: Batch) -> None:
        self.dataset: Callable[[], Any] = history.weakly(dataset)
        self.source: Callable[[], Any] = history.NOTHING
        self.name = type(dataset).__name__
        self.has_one_large_field = has_one_large_field(batch)
        self.table: KeyTable | StreamTable
        if batch.known_samples.keys is None:
            self.table = StreamTable()
        else:
            self.table = KeyTable(length(dataset))
        self.rows = 0
        self.gaps: collections.Counter[_Gap] = collections.Counter()
        self.compared_rows = 0  # those of steps with several rows
        self.equal_rows = 0  # those of them whose step gave all rows the same norm


class Ranking:
    """Scores the steps of one guard. It keeps the latest dataset alive, to name its files after the loop has ended."""

    def __init__(self) -> None:
        self._datasets: list[_Dataset] = []
        self._of_epoch: weakref.WeakKeyDictionary[EpochFacts, _Dataset] = weakref.WeakKeyDictionary()
        self._latest: _Dataset | None = None
        self._latest_dataset: Any = None
        self._latest_source: Any = None
        self._rows_without_a_batch = 0
        self._recent: collections.deque[Floats] = collections.deque(maxlen=_STEPS_COMPARED)
        self._recent_positions: int | None = 0
        self._counted_batch = 0  # a serial number
        self._counted_entries: set[int] = set()

    def note_batch(self, batch: Batch) -> _Dataset:
        """Return the record of a batch's dataset. A step may be read after its loader has gone, so this comes first."""
        samples = batch.known_samples
        record = self._of_epoch.get(samples.of_epoch)
        if record is not None and record is self._latest:
            return record
        dataset = samples.of_epoch.live_dataset()
        if record is None:
            record = self._record_of(dataset)
        if record is None:
            record = _Dataset(dataset, batch)
            self._datasets = [*self._datasets[1 - _MOST_DATASETS :], record]
        self._of_epoch[samples.of_epoch] = record
        record.source = samples.loader.source
        self._latest = record
        self._latest_dataset = dataset
        self._latest_source = record.source()
        return record

    def _record_of(self, dataset: Any) -> _Dataset | None:
        if dataset is None:
            return None
        if dataset is self._latest_dataset:  # a list takes no weak reference
            return self._latest
        return next((record for record in self._datasets if record.dataset() is dataset), None)

    def add(self, step: ScoredStep) -> None:
        """Give each proven row of a step its score, and count the others."""
        size = len(step.entries)
        if step.norms is not None and not np.isfinite(step.norms).all():  # a scaler skips it, and changes the scale
            self._recent.clear()
            return
        if step.batch is None:
            self._rows_without_a_batch += size
            return
        record = self.note_batch(step.batch)
        record.rows += size
        samples = step.batch.known_samples
        if step.norms is None:  # without a proof, not even the number of rows is known
            is_proven = any(entry is not None for entry in step.entries)
            record.gaps[_NO_GRADIENT if is_proven else _NOT_PROVEN] += size
            return
        if samples.keys is None and samples.notes.start is None:
            record.gaps[_NO_NAME] += size
            return

        if step.errors is None:
            sizes = step.norms
            compared = self._to_compare_with(sizes, step.positions)
        else:
            sizes = step.errors
            compared = self._to_compare_with(sizes, None)
        _count_equal_rows(record, size, compared)
        weight = 1 - 1 / len(compared)
        rows = [row for row, entry in enumerate(step.entries) if entry is not None]
        entries = [entry for entry in step.entries if entry is not None]
        record.gaps[_NOT_PROVEN] += size - len(rows)
        if not weight:
            record.gaps[_ALONE] += len(rows)
        if rows:
            scores = sizes[rows] / (compared.mean() or 1.0)  # this cancels the loss's scale
            record.table.add(Scores(samples, entries, scores, weight, self._are_new(step.batch, entries)))

    def _to_compare_with(self, norms: Floats, positions: int | None) -> Floats:
        """Return the norms by whose mean a step's are divided: its own, and for a small batch some more.

        A few rows say little of what is usual. They are joined by the steps just before, if the loss has counted as
        many positions in those, so that it makes no difference whether it takes a mean or a sum. Errors
        do not depend on that, and have None for `positions`.
        """
        if len(norms) >= _FEW_ROWS or positions != self._recent_positions:
            self._recent.clear()
        self._recent_positions = positions
        self._recent.append(norms)
        return np.concatenate(self._recent)

    def _are_new(self, batch: Batch, entries: list[int]) -> list[bool]:
        """Return for each entry whether it is seen for the first time in its batch. A step may have two passes."""
        if batch.serial != self._counted_batch:
            self._counted_batch = batch.serial
            self._counted_entries = set()
        are_new = [entry not in self._counted_entries for entry in entries]
        self._counted_entries.update(entries)
        return are_new

    @property
    def has_steps(self) -> bool:
        return bool(self._rows_without_a_batch) or any(record.rows for record in self._datasets)

    def hardest(self, n: int, dataset: Any) -> tuple[list[Finding], Finding | None]:
        """Return the hardest samples of a dataset, or else of that with the most steps, and a warning if one is due."""
        trained = [record for record in self._datasets if record.rows]
        if not trained:
            return [], _too_few_scores(self._rows_without_a_batch, {_NO_BATCH: self._rows_without_a_batch})
        record: _Dataset | None = max(reversed(trained), key=lambda each: each.rows)
        if dataset is not None:
            record = self._record_of(dataset)
        if record is None or not record.rows:
            advice = "pass the very dataset that the training loader was given, such as loader.dataset"
            return [], no_ranking(f"the model has not trained on this {type(dataset).__name__}", advice)

        refusal = self._refusal(record, trained)
        if refusal is not None:
            return [], refusal
        findings = [self._finding(ranked, record) for ranked in record.table.hardest(n)]
        if dataset is None and len(trained) > 1:
            problem = f"the model has trained on {len(trained)} datasets, and hardest() ranks only one"
            detail = f"the indices are those of the {record.name} that has had the most training"
            warning = not_checked(problem, "choose one with hardest(n, dataset=loader.dataset)")
            return findings, amend(warning, details=(detail,))
        return findings, None

    def _refusal(self, record: _Dataset, trained: list[_Dataset]) -> Finding | None:
        """Return why a dataset's ranking would mislead, or None. Rows with no batch may be those of any dataset."""
        share = record.rows / sum(each.rows for each in trained)
        without_a_batch = round(self._rows_without_a_batch * share)
        gaps = {**record.gaps, _NO_BATCH: without_a_batch}
        rows = record.rows + without_a_batch
        if rows - sum(gaps.values()) < _LEAST_COVERED * rows:
            return _too_few_scores(rows, gaps)
        if record.equal_rows > _LEAST_COVERED * record.compared_rows:
            reason = "the loss gives every row the same gradient, as L1 does, so that none stands out"
            return no_ranking(reason, "rank in a run with a loss whose gradient grows with the error, such as MSELoss")
        return None

    def _finding(self, ranked: Ranked, record: _Dataset) -> Finding:
        problem = f"is worth a look: the model finds it hard, with a score of {ranked.score:.1f} (the average is 1)"
        finding = Finding(CHECK, problem, "warning", score=ranked.score, seen=ranked.seen, rank=log.rank())
        finding = amend(finding, details=(f"seen {count(ranked.seen, 'time')} in training",))
        if ranked.position is not None:
            return amend(finding, position=ranked.position, worker=ranked.worker, epoch=ranked.epoch)
        dataset = self._latest_dataset if record is self._latest else record.dataset()
        source = self._latest_source if record is self._latest else record.source()
        return with_files(amend(finding, index=ranked.key), ranked.files, record.has_one_large_field, dataset, source)


def _count_equal_rows(record: _Dataset, size: int, norms: Floats) -> None:
    """Note whether a step of `size` rows is compared with equal norms, apart from those that the loss leaves out."""
    counted = norms[norms > 0]
    if len(counted) == 1:
        return
    record.compared_rows += size
    if not len(counted) or counted.min() >= (1 - _EQUAL) * counted.max():
        record.equal_rows += size


def _too_few_scores(rows: int, gaps: dict[_Gap, int]) -> Finding:
    """Return the warning for a run in which too few rows have a score, with each cause and the commonest's advice."""
    causes = collections.Counter(gaps).most_common()
    scored = rows - sum(gaps.values())
    reason = f"only {scored:,} of {count(rows, 'training row')} could be scored, and a ranking needs 9 in 10"
    details = tuple(f"for {count(number, 'row')}, {cause}" for (cause, _), number in causes if number)
    (_, advice), _ = causes[0]
    return amend(no_ranking(reason, advice), details=details)
