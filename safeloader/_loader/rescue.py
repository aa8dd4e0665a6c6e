"""The careful path: look at each sample, and leave out or replace what the policy says."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from .._checks import aliasing
from .._checks.collating import CollateBisector, layouts_of
from .._checks.finite import Collated
from .._checks.mismatch import Disagreement, Opinion, odd_samples, variable_field
from .._core.copies import copy_containers
from .._core.datasets import plain_key
from .._core.errors import Cause, warn
from .._core.faults import Fault
from .._core.fields import FieldPath, FieldType, Layout
from .._core.findings import Finding
from .._core.foreign import may_fail
from .._core.options import LEFT_OUT
from .._core.text import function_name
from .._diagnose.patterns import opinion
from .._schema.match import Match
from .._workers.batch import MISSING, LoadedBatch
from .._workers.status import COLLATING, DIAGNOSING
from .._workers.transport import Unsendable, pickling_error
from .context import FetchContext
from .explain import explain
from .result import BatchResult


class Outcome(NamedTuple):
    """Of a custom collate that has already run on the whole batch."""

    made: Any = None
    error: Exception | None = None


class CarefulBatch:
    """One batch that the passing path did not take, or did not finish."""

    def __init__(self, context: FetchContext, batch: LoadedBatch, outcome: Outcome | None = None) -> None:
        self._context, self._batch, self._outcome = context, batch, outcome
        self._options, self._faults = context.options, batch.faults
        self._tried_further = self._surveyed = False
        self._full_size = context.link.batch_size if len(batch.samples) < context.link.batch_size else 0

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
            result.findings = explain(context, batch, result.stuck)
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
        outcome, self._outcome, originals = self._outcome, None, None
        if outcome is None and not context.default and batch.whole is None:
            # The collate may sort the list or pop from the samples, and we may need them again.
            originals, containers = context.originals(batch.samples), list(map(copy_containers, batch.samples))
            batch.samples = originals or containers
            kept = {entry: batch.samples[entry] for entry in kept}
        is_watched = context.is_guarded and not context.default
        given = [copy_containers(sample) for sample in samples] if is_watched else None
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
        if originals and len(kept) == len(originals):
            batch.samples = context.as_they_were(originals, containers)
        result.keys, result.size = keys, max(len(samples), 1)
        if given is not None:
            context.take_notes(result, given, made)
        if stacked is not None and kept:
            context.census.add(stacked[1].key, len(kept))
            self._faults += context.inspect_layout(result, stacked[1].layout, stacked[1].declared)
        elif result.stacked and kept:
            self._compare(result, kept)
        custom = context.link.collate if context.link.is_custom else None
        self._faults += context.inspector.of_collated(
            Collated(kept, made, custom, entries, self._full_size > 0), self._faults
        )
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
        layouts, faulty = layouts_of(kept), {fault.entry for fault in self._faults}
        found = [] if "mismatch" in self._options.ignore else list(self._disagreements(layouts, failed=False))
        for disagreement in found:
            if disagreement.variable:
                self._faults.append(variable_field(disagreement.path, disagreement.field_types.values()))
            else:
                self._faults += [fault for fault in odd_samples(disagreement) if fault.entry not in faulty]
        for layout in layouts.values():
            self._context.census.add(tuple(layout.items()))
        if not found and not faulty & set(kept):
            declared = Match(self._options.schema, next(iter(kept.values())), values=False).arrays
            self._faults += self._context.inspect_layout(result, next(iter(layouts.values())), declared)

    def _disagreements(self, layouts: Mapping[int, Layout], failed: bool = True) -> Iterable[Disagreement]:
        """`failed` means that the samples cannot be collated."""
        misfits = {f.entry for f in self._faults if f.finding.check == "schema" and f.aspect != "values"}
        self._context.status.set_stage(DIAGNOSING)
        return self._context.census.disagreements(layouts, misfits, functools.partial(self._ask_others, failed))

    def _ask_others(self, failed: bool, path: FieldPath, types: Mapping[int, FieldType], tied: bool) -> Opinion | None:
        context, keys = self._context, self._batch.keys
        if keys is None:
            return None
        if not context.survey and not self._surveyed:
            self._surveyed = True
            if replays := context.may_replay(raising=failed and self._options.rescue == "raised"):
                context.survey = context.diagnoser.survey(self._batch)
            # The batch cannot be made, and only other samples can tell which of these is the odd one.
            if failed and tied and not context.survey and (replays or self._options.rescue != "raised"):
                for other in itertools.islice(context.replacements.further(self._batch, max(2, len(types))), 4):
                    loaded = {n: sample for n, sample in enumerate(other.samples) if sample is not MISSING}
                    layouts = layouts_of(loaded, context.default) if other.keys else {}
                    context.survey += [((other.keys or [])[n], layout) for n, layout in layouts.items()]
        return opinion(context.dataset, context.survey, path, [(plain_key(keys[n]), each) for n, each in types.items()])

    def _blame(self, kept: dict[int, Any], error: Exception) -> Literal[False]:
        context = self._context
        context.status.set_stage(DIAGNOSING)
        name = None if context.default else function_name(context.link.collate)
        rescuing = self._options.rescue != "raised"
        bisector = CollateBisector(kept, error, context.collate, name, self._disagreements, rescuing, self._full_size)
        found = [bisector.of_the_batch()]
        with context.boundary.around("the search for the sample that breaks the collate"):
            found = bisector.culprits() if kept and self._batch.whole is None else found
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
            source.samples[at] if n in kept else copy_containers(source.samples[at], not self._context.default)
            for n, (source, at) in places
        ]
        keys = None if batch.keys is None else [source.keys[at] for _, (source, at) in places if source.keys]
        return samples, keys, [entry if entry in kept else None for entry, _ in places]

    def _from_outside(self) -> list[tuple[LoadedBatch, int]]:
        """An earlier good sample, or else those of another batch, whose own faults wait for their own turn."""
        context, replacements = self._context, self._context.replacements
        if replacements.last_good is not None:
            return [(replacements.last_good, 0)]
        for other in replacements.further(self._batch, len(self._batch.samples)):
            self._tried_further = True
            other.samples = prepared(context.link.prepare, other.samples)
            failed = {fault.entry for fault in other.faults}
            other.faults.clear()
            good = {entry: sample for entry, sample in enumerate(other.samples) if entry not in failed}
            for fault in context.inspector.of_samples(good):
                if fault.entry is not None and self._options.action(fault) != "delivered":
                    good.pop(fault.entry, None)
            if context.default and good:
                layouts = {entry: tuple(layout.items()) for entry, layout in layouts_of(good).items()}
                commonest = collections.Counter(layouts.values()).most_common(1)[0][0]
                good = {entry: sample for entry, sample in good.items() if layouts[entry] == commonest}
            if other.whole is None:
                good = {entry: sample for entry, sample in good.items() if self._collates(sample)}
                replacements.last_good = next((other.only(entry, not context.default) for entry in good), None)
            if good:
                return [(other, entry) for entry in good]
        return []

    def _collates(self, sample: Any) -> bool:
        with may_fail():
            made = self._context.collate([copy_containers(sample, arrays=True) for _ in self._batch.samples[:2]])
            return self._context.sender is None or pickling_error(made) is None
        return False


def prepared(prepare: Callable[[Any], Any] | None, samples: list[Any]) -> list[Any]:
    return samples if prepare is None else prepare(samples)
