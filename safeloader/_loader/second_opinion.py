"""Asking samples from elsewhere in the dataset what is usual for a field on which a batch disagrees."""

from __future__ import annotations

from collections.abc import Mapping

from .._checks.collating import layouts_of
from .._checks.mismatch import Opinion
from .._core.datasets import plain_key
from .._core.fields import FieldPath, FieldType
from .._diagnose import patterns
from .._workers.batch import MISSING, LoadedBatch
from .._workers.status import DIAGNOSING
from .context import FetchContext


class SecondOpinion:
    """Surveys the dataset for one batch, at most once. The survey is kept for the rest of the epoch."""

    def __init__(self, context: FetchContext, batch: LoadedBatch) -> None:
        self._context = context
        self._batch = batch
        self._has_surveyed = bool(context.survey)

    def ask(self, has_failed: bool, path: FieldPath, types: Mapping[int, FieldType], is_needed: bool) -> Opinion | None:
        """Return what other samples say of a field, whose `types` in this batch are given by entry.

        `has_failed` means that the batch cannot be collated, and `is_needed` that nothing else can tell why.
        """
        context = self._context
        if self._batch.keys is None or self._has_surveyed:
            return self._opinion(path, types)
        self._has_surveyed = True
        context.status.set_stage(DIAGNOSING)
        is_raising = has_failed and not context.is_rescuing
        if context.may_replay(is_raising):
            context.survey = context.diagnoser.survey(self._batch)
        must_choose_samples = has_failed and is_needed and context.is_rescuing
        if must_choose_samples and not context.survey:
            self._survey_in_this_process()
        return self._opinion(path, types)

    def ask_in_a_replay(self, path: FieldPath, types: Mapping[int, FieldType], is_needed: bool) -> Opinion | None:
        """Return what `ask` would, in a process that is already a replay's child."""
        keys = self._batch.keys
        if keys and not self._has_surveyed:
            self._has_surveyed = True
            patterns.survey(self._context.dataset, plain_key(keys[0]), [], self._context.survey.append)
        return self._opinion(path, types)

    def _survey_in_this_process(self) -> None:
        """Load a few samples with no replay. Some must be left out, and without this it might be the good ones."""
        context = self._context
        for other in context.replacements.from_all_over(self._batch):
            if other.keys and other.samples[0] is not MISSING:
                layouts = layouts_of({0: other.samples[0]}, is_stacked=context.is_stacked)
                context.survey.append((other.keys[0], layouts[0]))

    def _opinion(self, path: FieldPath, types: Mapping[int, FieldType]) -> Opinion | None:
        keys = self._batch.keys
        if keys is None:
            return None
        here = [(plain_key(keys[entry]), field_type) for entry, field_type in types.items()]
        return patterns.opinion(self._context.dataset, self._context.survey, path, here)
