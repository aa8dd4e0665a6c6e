"""From a loaded batch to its result: columns, checks, collate and pickling, with a rescue where one of them fails."""

from __future__ import annotations

from typing import Any

from .._checks.columns import CollateRun
from .._checks.finite import Collated
from .._checks.forms import AlikeColumns, StackedForm
from .._workers.batch import LoadedBatch, as_given
from .._workers.transport import Unsendable
from .context import FetchContext
from .gather import Gather
from .reporting import report_faults
from .rescue import CarefulBatch
from .result import BatchResult


def assemble(context: FetchContext, batch: LoadedBatch) -> BatchResult:
    """Return the result of one batch. A fault of our own leaves the batch as the stock loader would make it."""
    load_error = batch.faults[0].error if batch.faults else None
    try:
        result = _checked(context, batch)
        _finish(context, batch, result)
    except Exception as error:
        context.boundary.caught("the checks of a batch", error)
        if load_error is not None:
            raise load_error from load_error.__cause__
        result = _unchecked(context, batch)
    del load_error  # Its traceback leads back to this frame, which would keep the samples until a collection.
    if context.boundary.has_news:
        result.findings = [*result.findings, *context.boundary.take()]
    return result


def _checked(context: FetchContext, batch: LoadedBatch) -> BatchResult:
    """Take a batch down the quick path, and hand it to `CarefulBatch` at the first doubt."""
    if context.handled_classes:
        context.notice_handlers(batch.samples)

    checker = context.checker
    columns = checker.check(batch)
    if context.kind_watch is not None:
        context.kind_watch.look(batch)
    if context.is_rescuing and not context.is_stacked:
        context.replacements.keep_a_spare(batch)
    if columns is None:
        return CarefulBatch(context, batch).run()

    if isinstance(columns, AlikeColumns):
        run = context.stacker.stack(columns.form.splitter, columns.columns)
    else:
        run = _run_custom_collate(context, batch)

    size = len(batch.samples)
    if not checker.values_pass(columns, run, size):
        return _rescue(context, batch, run)
    if checker.has_collated_checks and _fails_a_collated_check(context, batch, run):
        return _rescue(context, batch, run)

    try:
        result = BatchResult(context.serialize(run.batch), batch.keys, size, size)
    except Unsendable:
        return _rescue(context, batch, run)

    if checker.has_finished_checks:
        batch.faults += checker.check_finished(_whole(context, batch, run))
    if isinstance(columns, AlikeColumns):
        _note_layout(context, batch, result, columns.form)
    elif context.is_guarded:
        context.take_notes(result, batch.samples, run.batch)
    if batch.faults:
        report_faults(context, batch, result)
    context.diagnoser.saw_good(batch.keys)
    return result


def _run_custom_collate(context: FetchContext, batch: LoadedBatch) -> CollateRun:
    """Run the user's collate. It runs only once on a batch, so a rescue is handed what came of it."""
    samples = batch.samples
    batch.samples = as_given(samples)
    layouts = context.first_layouts(samples)
    try:
        made = context.collate(samples)
    except Exception as error:
        return CollateRun(error=error)
    if layouts:
        context.count_layouts(layouts)
    return CollateRun(made)


def _fails_a_collated_check(context: FetchContext, batch: LoadedBatch, run: CollateRun) -> bool:
    """Return True if a check of the scope "collated" finds a fault. The rescue then runs it again, to report that."""
    return bool(context.checker.check_collated(_whole(context, batch, run), is_finite=True))


def _whole(context: FetchContext, batch: LoadedBatch, run: CollateRun) -> Collated:
    """Return the argument of the checks after the collate, for a batch that has kept all its samples."""
    by_entry = dict(enumerate(batch.samples))
    return context.collated(batch, run.batch, by_entry, batch.samples, range(len(by_entry)))


def _rescue(context: FetchContext, batch: LoadedBatch, run: CollateRun) -> BatchResult:
    """Hand over a batch that was in doubt only once it had been collated."""
    if not context.is_stacked:
        return CarefulBatch(context, batch, run).run()
    # The schema's values were to be read from the stacked batch, so no sample has been held to it yet.
    run.take()
    batch.faults += context.checker.check_schema(dict(enumerate(batch.samples)))
    return CarefulBatch(context, batch).run()


def _note_layout(context: FetchContext, batch: LoadedBatch, result: BatchResult, form: StackedForm) -> None:
    """Count the layout of a stacked batch, and add what is wrong with it to the faults of a batch that is delivered."""
    result.stacked = True
    context.census.add(form.census_key, result.size)
    batch.faults += context.check_layout(result, form.layout, form.declared)


def _finish(context: FetchContext, batch: LoadedBatch, result: BatchResult) -> None:
    """Note what later batches need to know of this one."""
    watch = context.kind_watch
    if watch is not None:
        result.kind_tally = watch.take_tally(batch, context.diagnoser, context.worker)
        if watch.done:
            context.kind_watch = None
    if batch.opened is not None:
        batch.opened.settle()
    if context.is_rescuing and result.size and batch.whole is None:
        context.replacements.remember_a_good_sample(batch, context.is_stacked)
    result.nan_fields = context.nans.finish_batch()


def _unchecked(context: FetchContext, batch: LoadedBatch) -> BatchResult:
    """Return the batch as the stock loader would make it."""
    made = context.collate_loaded(batch, batch.samples, batch.keys)
    size = len(batch.samples)
    return BatchResult(context.serialize(made), batch.keys, max(size, 1), size)


def assemble_rows(context: FetchContext, gather: Gather, keys: list[Any]) -> BatchResult | None:
    """Return the result for some rows of a `TensorDataset`, or None if they are to be loaded and checked one by one."""
    if context.boundary.has_news:
        return None
    if context.kind_watch is not None and context.kind_watch.has_declared_kinds:  # It looks at single samples.
        return None
    run = gather.rows(keys)
    size = len(keys)
    if run is None or not context.checker.values_pass(AlikeColumns(gather.form, []), run, size):
        return None
    try:
        result = BatchResult(context.serialize(run.batch), keys, size, size)
    except Unsendable:
        return None
    if context.is_rescuing:
        context.replacements.remember(LoadedBatch([context.dataset[keys[0]]], keys[:1]), 0, is_stacked=True)
    batch = LoadedBatch(keys, keys)  # The rows were never apart, so their keys stand for them.
    if context.checker.has_finished_checks:
        batch.faults += context.checker.check_finished(context.collated(batch, run.batch, {}, [], ()))
    _note_layout(context, batch, result, gather.form)
    if batch.faults:
        report_faults(context, batch, result)
    context.diagnoser.saw_good(keys)
    result.nan_fields = context.nans.finish_batch()
    return result
