"""The careful path, for a batch that is in doubt: leave out or replace what the policy says, and collate the rest."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._checks import aliasing
from .._checks.collating import layouts_of
from .._checks.columns import CollateRun
from .._checks.finite import Collated
from .._checks.forms import StackedForm
from .._checks.mismatch import fault_of_the_field, odd_samples
from .._core.copies import copy_of
from .._core.errors import OriginalError, warn
from .._core.faults import Fault
from .._core.findings import Finding
from .._core.options import LEFT_OUT
from .._core.user_code import may_fail
from .._schema.match import Match
from .._workers.batch import LoadedBatch, as_given
from .._workers.status import COLLATING, DIAGNOSING
from .._workers.transport import Unsendable, pickling_error
from .context import FetchContext
from .failed_collate import FailedCollate
from .reporting import report_faults
from .result import BatchResult
from .second_opinion import SecondOpinion


class _Source(NamedTuple):
    """Where a sample comes from. A substitute may be one of another batch."""

    batch: LoadedBatch
    entry: int


@dataclasses.dataclass
class _Selection:
    """The samples of one attempt to collate."""

    own: dict[int, Any]  # The batch's samples that are kept, by entry.
    samples: list[Any]  # Those and the substitutes, in the batch's order.
    keys: list[Any] | None
    entries: Sequence[int | None]  # None for a substitute.
    form: StackedForm | None = None  # The form that they have all turned out to have, if any.


class CarefulBatch:
    """One batch that the quick path did not take, or did not finish. Its samples have been checked."""

    def __init__(self, context: FetchContext, batch: LoadedBatch, first_run: CollateRun | None = None) -> None:
        """`first_run` is that of a custom collate which has already had the whole batch."""
        self._context = context
        self._options = context.options
        self._batch = batch
        self._faults = batch.faults
        self._first_run = first_run
        self._has_tried_other_batches = False

    def run(self) -> BatchResult:
        """Return the batch's result. Each attempt to collate either ends the work or finds more faults."""
        context = self._context
        is_stacked = context.is_stacked and self._batch.whole is None
        result = BatchResult(None, None, 0, len(self._batch.samples), is_stacked)
        self._announce_if_huge()
        while not self._faults_that_are("raised"):
            if self._attempt(result):
                break
        if self._faults:
            context.status.set_stage(DIAGNOSING)
            result.cause = self._cause(result.stuck)
            report_faults(context, self._batch, result)
        context.diagnoser.saw_good(result.keys)
        return result

    def _faults_that_are(self, *actions: str) -> list[Fault]:
        return [fault for fault in self._faults if self._options.action(fault) in actions]

    def _kept(self) -> dict[int, Any]:
        """Return the samples that no fault has ruled out so far, by entry."""
        ruled_out = {fault.entry for fault in self._faults_that_are(*LEFT_OUT, "raised")}
        return {entry: sample for entry, sample in enumerate(self._batch.samples) if entry not in ruled_out}

    def _cause(self, is_stuck: bool) -> OriginalError | None:
        """Return the user's exception behind the error that this batch raises. torch's own would add nothing."""
        raising = self._faults if is_stuck else self._faults_that_are("raised")
        if not raising:
            return None
        fault = raising[0]
        if fault.error is None:
            return None
        if fault.finding.cause is None and fault.finding.check not in self._options.ignore:
            return None
        return OriginalError.of(fault.error, keep_class=fault.finding.check != "transfer")

    def _announce_if_huge(self) -> None:
        """Warn at once of a wrong batch that is to be delivered, and may exhaust memory before its warning is."""
        errors = [fault.finding for fault in self._faults_that_are("delivered") if fault.finding.level == "error"]
        if not errors or self._faults_that_are("raised"):
            return
        kept = list(self._kept().values())
        if not kept:
            return
        size = aliasing.bytes_in(kept[0]) * len(kept)
        if size > aliasing.HUGE:
            first = errors[0]
            problem = f"about to stack {size / aliasing.HUGE:.1f} GiB that fail the check: {first.problem}"
            warn(Finding(first.check, problem, "warning", field=first.field, help=first.help))

    # One attempt to make the batch.

    def _attempt(self, result: BatchResult) -> bool:
        """Try to put the batch into `result`. Return False if more faults were found, which call for another try."""
        context = self._context
        selection = self._select()
        if self._batch.samples and not selection.samples:
            # Where no other sample could even be tried, the batch is dropped if the iterator can skip it.
            found_no_substitute = self._options.action_for_a_bad_sample == "replaced" and self._has_tried_other_batches
            result.stuck = found_no_substitute or not context.settings.skips_empty
            return True

        context.status.set_stage(COLLATING)
        made, error = self._collate(selection, result.stacked).take()
        if error is not None:
            self._blame(selection.own, error)
            del error  # Its traceback leads back to this frame, which would keep the samples until a collection.
            return False

        self._check_collated(selection, made, result)
        if self._options.enforce and self._kept().keys() != selection.own.keys():
            return False  # An enforced warning has left another sample out.

        try:
            result.batch = context.serialize(made)
        except Unsendable as unsendable:
            self._blame(selection.own, unsendable)
            return False
        if context.checker.has_finished_checks:
            self._faults += context.checker.check_finished(self._collated(selection, made))
        result.keys = selection.keys
        result.size = max(len(selection.samples), 1)
        return True

    def _collate(self, selection: _Selection, is_stacked: bool) -> CollateRun:
        """Collate the selection. Afterwards it holds the samples as they were before a custom collate had them."""
        context = self._context
        batch = self._batch
        first_run = self._first_run
        if first_run is not None:
            self._first_run = None
            return first_run
        if is_stacked and self._faults:  # Without a fault, the quick path has tried these very samples.
            run = self._stack(selection)
            if run is not None:
                return run

        samples = selection.samples
        layouts = []
        if not context.is_stacked and batch.whole is None:
            selection.samples = as_given(samples)
            batch.samples = as_given(batch.samples)
            selection.own = {entry: batch.samples[entry] for entry in selection.own}
            layouts = context.first_layouts(samples)
        try:
            made = context.collate_loaded(batch, samples, selection.keys)
        except Exception as error:
            return CollateRun(error=error)
        context.count_layouts(layouts)
        return CollateRun(made)

    def _stack(self, selection: _Selection) -> CollateRun | None:
        """Stack the selection as the quick path would, if it would. That also shows that its samples are alike."""
        checker = self._context.checker
        columns = checker.alike_columns(selection.samples)
        if columns is None:
            return None
        run = self._context.stacker.stack(columns.form.splitter, columns.columns)
        if not checker.values_pass(columns, run, len(selection.samples)):
            run.take()
            return None
        selection.form = columns.form
        return run

    def _check_collated(self, selection: _Selection, made: Any, result: BatchResult) -> None:
        """Add the faults that show only once the samples have been collated."""
        context = self._context
        if not context.is_stacked and context.is_guarded and selection.samples:
            context.take_notes(result, selection.samples, made)
        form = selection.form
        if selection.own and form is not None:
            context.census.add(form.census_key, len(selection.own))
            self._faults += context.check_layout(result, form.layout, form.declared)
        elif selection.own and result.stacked:
            self._compare(selection.own, result)
        self._faults += context.checker.check_collated(self._collated(selection, made), self._faults)

    def _collated(self, selection: _Selection, made: Any) -> Collated:
        return self._context.collated(self._batch, made, selection.own, selection.samples, selection.entries)

    def _compare(self, samples: dict[int, Any], result: BatchResult) -> None:
        """Add the faults of samples that have stacked although they differ, in dtype or in keys."""
        context = self._context
        layouts = layouts_of(samples, is_stacked=False)
        faulty = {fault.entry for fault in self._faults}
        disagreements = []
        if "mismatch" not in self._options.ignore:
            ask = functools.partial(SecondOpinion(context, self._batch).ask, False)
            disagreements = list(context.census.disagreements(layouts, self._misfits(), ask))
        for disagreement in disagreements:
            if disagreement.is_variable:
                self._faults.append(fault_of_the_field(disagreement))
            else:
                self._faults += [fault for fault in odd_samples(disagreement) if fault.entry not in faulty]
        context.count_layouts(layouts.values())
        if not disagreements and faulty.isdisjoint(samples):
            first = next(iter(samples))
            declared = Match(context.checker.schema, samples[first], values=False).arrays
            self._faults += context.check_layout(result, layouts[first], declared)

    def _misfits(self) -> set[int | None]:
        """Return the entries whose shapes or types fail the schema."""
        return {fault.entry for fault in self._faults if fault.finding.check == "schema" and fault.aspect != "values"}

    def _blame(self, samples: dict[int, Any], error: Exception) -> None:
        """Add the faults that are the reason why these samples cannot be collated or sent."""
        context = self._context
        context.status.set_stage(DIAGNOSING)
        failure = FailedCollate(context, self._batch, samples, error, self._misfits())
        found = [failure.of_the_batch()]
        with context.boundary.around("the search for the sample that breaks the collate"):
            found = failure.faults()
        # A sample that the user's own rule has refused keeps that fault, which says more.
        refusals: dict[int | None, Fault] = {}
        for fault in self._faults:
            if fault.finding.check in ("schema", "validate"):
                refusals.setdefault(fault.entry, fault)
        for fault in found:
            if fault.entry in refusals:
                refusals[fault.entry].deliverable = False
            else:
                self._faults.append(fault)

    # Choosing the samples.

    def _select(self) -> _Selection:
        """Return the samples that are kept, with a substitute in the place of each other one if the policy says so."""
        batch = self._batch
        kept = self._kept()
        if len(kept) == len(batch.samples):
            return _Selection(kept, batch.samples, batch.keys, range(len(kept)))

        sources = {entry: _Source(batch, entry) for entry in kept}
        would_be_empty = not kept and not self._context.settings.skips_empty
        if self._options.action_for_a_bad_sample == "replaced" or would_be_empty:
            gaps = [entry for entry in range(len(batch.samples)) if entry not in kept]
            sources.update(zip(gaps, itertools.cycle(self._donors(kept))))
        self._name_substitutes(sources)

        samples = []
        keys = []
        entries: list[int | None] = []
        for entry in sorted(sources):
            source = sources[entry]
            if entry in kept:
                samples.append(source.batch.samples[source.entry])
                entries.append(entry)
            else:
                samples.append(self._as_a_substitute(source))
                entries.append(None)
            if source.batch.keys:
                keys.append(source.batch.keys[source.entry])
        return _Selection(kept, samples, None if batch.keys is None else keys, entries)

    def _name_substitutes(self, sources: dict[int, _Source]) -> None:
        """Write into the fault of each sample that is left out which sample stands in for it, if any."""
        for fault in self._faults_that_are(*LEFT_OUT):
            name = None
            if fault.entry is not None and fault.entry in sources:
                source = sources[fault.entry]
                name = source.batch.name(source.entry)
            fault.amend(substitute=name)

    def _as_a_substitute(self, source: _Source) -> Any:
        """Return a copy unless it is stacked: a custom collate or the loop may change it, and must not do so twice."""
        if self._context.is_stacked or self._batch.whole is not None:
            return source.batch.samples[source.entry]
        return self._context.replacements.own_copy(source.batch, source.entry)

    def _donors(self, kept: dict[int, Any]) -> list[_Source]:
        """Return the best samples to stand in: the batch's faultless ones, any that it keeps, or else others."""
        faulty = {fault.entry for fault in self._faults}
        faultless = [entry for entry in kept if entry not in faulty]
        if faultless:
            return [_Source(self._batch, entry) for entry in faultless]
        if kept:
            return [_Source(self._batch, entry) for entry in kept]
        replacements = self._context.replacements
        earlier = replacements.take_last_good()
        if earlier is not None:
            return [_Source(earlier, 0)]
        for other in replacements.further(self._batch, len(self._batch.samples)):
            self._has_tried_other_batches = True
            good = self._good_entries(other)
            if good and other.whole is None:
                replacements.remember(other, good[0], self._context.is_stacked)
            if good:
                return [_Source(other, entry) for entry in good]
        return []

    def _good_entries(self, other: LoadedBatch) -> list[int]:
        """Return the entries of another batch that can stand in. The faults of the rest wait for their own turn."""
        failed = {fault.entry for fault in other.faults}
        other.faults.clear()
        good = {entry: sample for entry, sample in enumerate(other.samples) if entry not in failed}
        for fault in self._context.checker.check_samples(good, suspects=good):
            if fault.entry is not None and self._options.action(fault) != "delivered":
                good.pop(fault.entry, None)
        entries = list(good)
        if self._context.is_stacked and good:
            entries = _with_the_commonest_layout(good)
        if other.whole is not None:
            return entries
        return [entry for entry in entries if self._can_be_collated(good[entry])]

    def _can_be_collated(self, sample: Any) -> bool:
        """Return True if a batch of copies of this sample can be collated and sent."""
        with may_fail():  # The collate is the user's, and its failure is the answer.
            made = self._context.collate([copy_of(sample, for_a_trial=False) for _ in self._batch.samples[:2]])
            return self._context.sender is None or pickling_error(made) is None
        return False


def _with_the_commonest_layout(samples: dict[int, Any]) -> list[int]:
    """Return the entries of the largest group of samples that would stack."""
    layouts = {entry: tuple(layout.items()) for entry, layout in layouts_of(samples, is_stacked=True).items()}
    commonest, _ = collections.Counter(layouts.values()).most_common(1)[0]
    return [entry for entry in samples if layouts[entry] == commonest]
