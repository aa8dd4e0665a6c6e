"""From a loaded batch to its result. This is the passing path; `CarefulBatch` takes a batch that does not pass it."""

from __future__ import annotations

from typing import Any

from .._checks.finite import are_surely_finite
from .._core.foreign import may_fail
from .._workers.batch import MISSING, LoadedBatch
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
    ends = {}
    if context.is_rescuing and batch.whole is None and batch.samples:
        ends = {entry: batch.only(entry, not context.default) for entry in dict.fromkeys((len(batch.samples) - 1, 0))}
    if context.inspector.watches_batches:
        batch.faults += context.inspector.of_batch(batch)
    if context.default and context.stacker.has_a_handler(batch.samples):
        context.default = False  # that handler may pad, so samples may differ
    result = None
    if not batch.faults and batch.whole is None and batch.samples and context.inspector.can_screen:
        result = _stacked(context, batch) if context.default else _collated(context, batch)
    if result is None:
        result = CarefulBatch(context, batch).run()
    if batch.opened is not None:
        batch.opened.settle()
    for entry, single in ends.items():
        if entry not in batch.faulty and result.size and single.samples[0] is not MISSING:
            context.replacements.last_good = single
    return result


def _stacked(context: FetchContext, batch: LoadedBatch) -> BatchResult | None:
    if (stacked := context.stacker.stack(batch.samples)) is None:
        return None
    try:
        return passed(context, batch, context.serialize(stacked[0]), stacked[1])
    except Unsendable:
        return None


def _collated(context: FetchContext, batch: LoadedBatch) -> BatchResult | None:
    """A custom collate runs once. If that goes wrong, the careful path is handed what came of it."""
    size, screen = len(batch.samples), context.screen
    if (columns := screen.columns(batch.samples)) is None:
        return None
    originals = context.originals(batch.samples)
    try:
        made = context.collate(batch.samples)
    except Exception as error:
        batch.samples = originals or screen.samples(columns)
        return CarefulBatch(context, batch, Outcome(error=error)).run()
    result = None
    with may_fail():  # it may contain itself, or be unfit to send
        if not context.checks_values or are_surely_finite(made if type(made) is tuple else (made,)):
            result = BatchResult(context.serialize(made), batch.keys, size, size)
    is_guarded = context.is_guarded
    if originals or result is None or is_guarded:
        batch.samples = context.as_they_were(originals, screen.samples(columns))
    if result is None:
        return CarefulBatch(context, batch, Outcome(made)).run()
    if is_guarded:
        context.take_notes(result, batch.samples, made)
    context.diagnoser.saw_good(batch.keys)
    return result


def passed(context: FetchContext, batch: LoadedBatch, serialized: Any, plan: Plan) -> BatchResult:
    size = len(batch.samples)
    result = BatchResult(serialized, batch.keys, size, size, stacked=True)
    context.census.add(plan.key, size)
    if faults := context.inspect_layout(result, plan.layout, plan.declared):
        batch.faults += faults
        result.findings = explain(context, batch)
    context.diagnoser.saw_good(batch.keys)
    return result
