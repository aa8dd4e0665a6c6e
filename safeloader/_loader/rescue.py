"""The careful path: look at each sample, and leave out or replace what the policy says."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from .._checks import aliasing
from .._checks.collating import layouts_of
from .._checks.finite import Collated
from .._checks.mismatch import fault_of_the_field, odd_samples
from .._core.copies import copy_of
from .._core.errors import Cause, warn
from .._core.faults import Fault
from .._core.findings import Finding
from .._core.foreign import may_fail
from .._core.options import LEFT_OUT
from .._schema.match import Match
from .._workers.batch import LoadedBatch, as_given
from .._workers.status import COLLATING, DIAGNOSING
from .._workers.transport import Unsendable, pickling_error
from .context import FetchContext
from .explain import explain
from .failed_collate import FailedCollate
from .result import BatchResult
from .second_opinion import SecondOpinion


class Outcome(NamedTuple):
    """Of a custom collate that has already run on the whole batch."""

    made: Any = None
    error: Exception | None = None


class CarefulBatch:
    """One batch that the passing path did not take, or did not finish."""

    def __init__(self, context: FetchContext, batch: LoadedBatch, outcome: Outcome | None = None) -> None:
        self._context, self._batch, self._outcome = context, batch, outcome
        self._options, self._faults = context.options, batch.faults
        self._tried_further = False

    def run(self) -> BatchResult:
        context, batch = self._context, self._batch
        result = BatchResult(None, None, 0, len(batch.samples), context.default and batch.whole is None)
        if self._outcome is None and not any(fault.finding.check == "load" for fault in self._with_action("raised")):
            self._faults += context.inspector.of_samples(self._kept())
        self._announce_if_huge()
        while not self._with_action("raised") and not self._collate(result):
            pass
        if self._faults:
            context.status.set_stage(DIAGNOSING)
            result.cause = self._cause(result.stuck)
            explain(context, batch, result)
        context.diagnoser.saw_good(result.keys)
        return result

    def _cause(self, stuck: bool) -> Cause | None:
        """The user's exception behind the error that this batch raises. torch's own would add nothing."""
        fault = next(iter(self._faults if stuck else self._with_action("raised")), None)
        if fault is None or fault.error is None:
            return None
        if fault.finding.cause is None and fault.finding.check not in self._options.ignore:
            return None
        return Cause.of(fault.error, keep_class=fault.finding.check != "transfer")

    def _with_action(self, *actions: str) -> list[Fault]:
        return [fault for fault in self._faults if self._options.action(fault) in actions]

    def _kept(self) -> dict[int, Any]:
        out = {fault.entry for fault in self._with_action(*LEFT_OUT, "raised")}
        return {entry: sample for entry, sample in enumerate(self._batch.samples) if entry not in out}

    def _announce_if_huge(self) -> None:
        """A wrong batch that is to be delivered may exhaust memory before its warning does."""
        errors = [fault for fault in self._with_action("delivered") if fault.finding.level == "error"]
        if errors and not self._with_action("raised") and (kept := self._kept()):
            size = aliasing.bytes_in(next(iter(kept.values()))) * len(kept)
            if size > aliasing.HUGE:
                first = errors[0].finding
                problem = f"about to stack {size / aliasing.HUGE:.1f} GiB that fail the check: {first.problem}"
                warn(Finding(first.check, problem, "warning", field=first.field, help=first.help))

    def _collate(self, result: BatchResult) -> bool:
        """Try to make the batch. False means that more samples were found to be bad."""
        context, batch, kept = self._context, self._batch, self._kept()
        samples, keys, entries = self._fill(kept)
        if not samples and batch.samples:
            # Where no other sample could even be tried, the batch is dropped if the iterator can skip it.
            result.stuck = (self._options.rescue == "replaced" and self._tried_further) or not context.link.skips_empty
            return True
        context.status.set_stage(COLLATING)
        # The passing path has already tried, unless there were faults or a check that it cannot screen for.
        untried = self._faults or not context.inspector.can_screen
        stacked = context.stacker.stack(samples) if result.stacked and untried else None
        outcome, self._outcome = self._outcome, None
        given, layouts = samples, []
        if outcome is None and not context.default and batch.whole is None:
            given, batch.samples = as_given(samples), as_given(batch.samples)
            kept = {entry: batch.samples[entry] for entry in kept}
            layouts = context.first_layouts(samples)
        if outcome is not None and outcome.error is not None:
            return self._blame(kept, outcome.error)
        try:
            if outcome is not None:
                made = outcome.made
            elif stacked is not None:
                made = stacked[0]
            else:
                made = context.link.collate(batch.whole(keys or [])) if batch.whole else context.collate(samples)
        except Exception as error:
            return self._blame(kept, error)
        result.keys, result.size = keys, max(len(samples), 1)
        for layout in layouts:
            context.census.add(tuple(layout.items()))
        if not context.default and context.is_guarded and given:
            context.take_notes(result, given, made)
        if stacked is not None and kept:
            context.census.add(stacked[1].key, len(kept))
            self._faults += context.inspect_layout(result, stacked[1].layout, stacked[1].declared)
        elif result.stacked and kept:
            self._compare(result, kept)
        custom = context.link.collate if context.link.is_custom else None
        is_short = context.full_size_if_short(batch) > 0
        collated = Collated(kept, made, custom, entries, is_short, given, context.nans)
        self._faults += context.inspector.of_collated(collated, self._faults)
        try:
            if not self._options.enforce or self._kept().keys() == kept.keys():  # or a warning has left a sample out
                result.batch = context.serialize(made)
                return True
        except Unsendable as error:
            self._blame(kept, error)
        result.keys, result.size = None, 0
        return False

    def _compare(self, result: BatchResult, kept: dict[int, Any]) -> None:
        """Samples that stack may still differ, in dtype or in keys."""
        context = self._context
        layouts, faulty = layouts_of(kept, is_stacked=False), {fault.entry for fault in self._faults}
        found = []
        if "mismatch" not in self._options.ignore:
            ask = functools.partial(SecondOpinion(context, self._batch).ask, False)
            found = list(context.census.disagreements(layouts, self._misfits(), ask))
        for disagreement in found:
            if disagreement.variable:
                self._faults.append(fault_of_the_field(disagreement))
            else:
                self._faults += [fault for fault in odd_samples(disagreement) if fault.entry not in faulty]
        for layout in layouts.values():
            self._context.census.add(tuple(layout.items()))
        if not found and not faulty & set(kept):
            declared = Match(self._options.schema, next(iter(kept.values())), values=False).arrays
            self._faults += self._context.inspect_layout(result, next(iter(layouts.values())), declared)

    def _misfits(self) -> set[int | None]:
        """Return the entries whose shapes or types fail the schema."""
        return {fault.entry for fault in self._faults if fault.finding.check == "schema" and fault.aspect != "values"}

    def _blame(self, kept: dict[int, Any], error: Exception) -> Literal[False]:
        context = self._context
        context.status.set_stage(DIAGNOSING)
        failure = FailedCollate(context, self._batch, kept, error, self._misfits())
        found = [failure.of_the_batch()]
        with context.boundary.around("the search for the sample that breaks the collate"):
            found = failure.faults()
        misfits = {each.entry: each for each in reversed(self._faults) if each.finding.check in ("schema", "validate")}
        for fault in found:
            if fault.entry in misfits:
                misfits[fault.entry].deliverable = False
            else:
                self._faults.append(fault)
        return False

    def _fill(self, kept: dict[int, Any]) -> tuple[list[Any], list[Any] | None, Sequence[int | None]]:
        """The samples to collate, substitutes included; their keys; and their entries, which substitutes lack."""
        batch = self._batch
        if len(kept) == len(batch.samples):
            return batch.samples, batch.keys, range(len(kept))
        chosen = {entry: (batch, entry) for entry in kept}
        if self._options.rescue == "replaced" or not (kept or self._context.link.skips_empty):
            wary = {fault.entry for fault in self._faults}
            donors = [place for entry, place in chosen.items() if entry not in wary] or list(chosen.values())
            empty = [entry for entry in range(len(batch.samples)) if entry not in kept]
            chosen |= dict(zip(empty, itertools.cycle(donors or self._from_outside())))
        for fault in self._with_action(*LEFT_OUT):
            donor = chosen.get(fault.entry) if fault.entry is not None else None
            fault.amend(substitute=donor[0].name(donor[1]) if donor else None)
        places = sorted(chosen.items(), key=lambda item: item[0])
        samples = [
            source.samples[at] if n in kept else self._substitute(source.samples[at]) for n, (source, at) in places
        ]
        keys = None if batch.keys is None else [source.keys[at] for _, (source, at) in places if source.keys]
        return samples, keys, [entry if entry in kept else None for entry, _ in places]

    def _substitute(self, sample: Any) -> Any:
        """A custom collate, or the loop, may change a sample in place, and must not do so twice."""
        return sample if self._context.default else copy_of(sample, exactly=False)

    def _from_outside(self) -> list[tuple[LoadedBatch, int]]:
        """An earlier good sample, or else those of another batch, whose own faults wait for their own turn."""
        context, replacements = self._context, self._context.replacements
        if replacements.last_good is not None:
            return [(replacements.last_good, 0)]
        for other in replacements.further(self._batch, len(self._batch.samples)):
            self._tried_further = True
            failed = {fault.entry for fault in other.faults}
            other.faults.clear()
            good = {entry: sample for entry, sample in enumerate(other.samples) if entry not in failed}
            for fault in context.inspector.of_samples(good):
                if fault.entry is not None and self._options.action(fault) != "delivered":
                    good.pop(fault.entry, None)
            if context.default and good:
                layouts = {entry: tuple(layout.items()) for entry, layout in layouts_of(good, is_stacked=True).items()}
                commonest = collections.Counter(layouts.values()).most_common(1)[0][0]
                good = {entry: sample for entry, sample in good.items() if layouts[entry] == commonest}
            if other.whole is None:
                good = {entry: sample for entry, sample in good.items() if self._collates(sample)}
                for entry in itertools.islice(good, 1):
                    replacements.remember(other, entry, is_stacked=context.default)
            if good:
                return [(other, entry) for entry in good]
        return []

    def _collates(self, sample: Any) -> bool:
        with may_fail():
            made = self._context.collate([copy_of(sample, exactly=False) for _ in self._batch.samples[:2]])
            return self._context.sender is None or pickling_error(made) is None
        return False
