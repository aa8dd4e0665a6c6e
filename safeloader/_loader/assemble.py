"""From a loaded batch to its result. This is the passing path; `CarefulBatch` takes a batch that does not pass it."""

from __future__ import annotations

from typing import Any

from .._checks.finite import is_surely_finite, non_finite_fields
from .._core.foreign import may_fail
from .._workers.batch import MISSING, LoadedBatch, as_given
from .._workers.transport import Unsendable
from .context import FetchContext
from .explain import explain
from .plan import Plan
from .rescue import CarefulBatch, Outcome
from .result import BatchResult


def assemble(context: FetchContext, batch: LoadedBatch) -> BatchResult:
    """A fault of our own leaves the batch as the stock loader would make it."""
    failure = batch.faults[0].error if batch.faults else None
    try:
        result = _checked(context, batch)
    except Exception as error:
        context.boundary.caught("the checks of a batch", error)
        if failure is not None:
            raise failure from failure.__cause__
        made = context.link.collate(batch.whole(batch.keys or [])) if batch.whole else context.collate(batch.samples)
        result = BatchResult(context.serialize(made), batch.keys, max(len(batch.samples), 1), len(batch.samples))
    del failure
    if context.boundary.has_news:
        result.findings = [*result.findings, *context.boundary.take()]
    return result


def _checked(context: FetchContext, batch: LoadedBatch) -> BatchResult:
    if context.inspector.watches_batches:
        batch.faults += context.inspector.of_batch(batch)
    if context.default and context.stacker.has_a_handler(batch.samples):
        context.default = False  # that handler may pad, so samples may differ
    if context.is_rescuing and not context.default:
        context.replacements.keep_a_spare(batch)
    result = None
    if not batch.faults and batch.whole is None and batch.samples and context.inspector.can_screen:
        result = _stacked(context, batch) if context.default else _collated(context, batch)
    if result is None:
        result = CarefulBatch(context, batch).run()
    if batch.opened is not None:
        batch.opened.settle()
    if context.is_rescuing and result.size and batch.whole is None:
        _remember_a_good_sample(context, batch)
    result.nan_fields = context.nans.finish_batch()
    return result


def _remember_a_good_sample(context: FetchContext, batch: LoadedBatch) -> None:
    for entry, sample in enumerate(batch.samples):
        if entry not in batch.faulty and sample is not MISSING:
            context.replacements.remember(batch, entry, is_stacked=context.default)
            return


def _stacked(context: FetchContext, batch: LoadedBatch) -> BatchResult | None:
    if (stacked := context.stacker.stack(batch.samples)) is None:
        return None
    try:
        return passed(context, batch, context.serialize(stacked[0]), stacked[1])
    except Unsendable:
        return None


def _collated(context: FetchContext, batch: LoadedBatch) -> BatchResult | None:
    """A custom collate runs once. If that goes wrong, the careful path is handed what came of it."""
    if not context.screen.passes(batch.samples):
        return None
    samples, size = batch.samples, len(batch.samples)
    batch.samples = as_given(samples)
    layouts = context.first_layouts(samples)
    try:
        made = context.collate(samples)
    except Exception as error:
        return CarefulBatch(context, batch, Outcome(error=error)).run()
    for layout in layouts:
        context.census.add(tuple(layout.items()))
    result = None
    with may_fail():  # It may be unfit to send, or refuse to be read.
        if _has_no_new_nan(context, made, size):
            result = BatchResult(context.serialize(made), batch.keys, size, size)
    if result is None:
        return CarefulBatch(context, batch, Outcome(made)).run()
    if context.is_guarded:
        context.take_notes(result, batch.samples, made)
    context.diagnoser.saw_good(batch.keys)
    return result


def _has_no_new_nan(context: FetchContext, made: Any, size: int) -> bool:
    if not context.checks_values:
        return True
    if context.nans.skipped:
        return not non_finite_fields(made, size, context.nans.skipped)
    return is_surely_finite(made, size)


def passed(context: FetchContext, batch: LoadedBatch, serialized: Any, plan: Plan) -> BatchResult:
    size = len(batch.samples)
    result = BatchResult(serialized, batch.keys, size, size, stacked=True)
    context.census.add(plan.key, size)
    if faults := context.inspect_layout(result, plan.layout, plan.declared):
        batch.faults += faults
        explain(context, batch, result)
    context.diagnoser.saw_good(batch.keys)
    return result
