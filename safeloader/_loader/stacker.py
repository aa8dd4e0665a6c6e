"""Stacking a batch by a plan, which is kept for as long as batches match it."""

from __future__ import annotations

import contextlib
from typing import Any

from .._checks.nan_history import NanHistory, field_key
from .._core.fields import FieldPath, TooDeep, walk
from .._core.foreign import may_fail
from .._core.options import Options
from .._workers.buffers import Pool
from .._workers.recycling import Recycler
from . import compat
from .plan import Plan, SuspectValues


class Stacker:
    def __init__(self, options: Options, pool: Pool | Recycler | None, nans: NanHistory) -> None:
        self._options, self._pool, self._nans = options, pool, nans
        self._plan: Plan | None = None
        self._registered = compat.registered_types()

    def make_plan(self, sample: Any) -> Plan:
        return Plan(sample, self._options.schema, self._must_be_finite, self._pool)

    def _must_be_finite(self, path: FieldPath) -> bool:
        return "non-finite" not in self._options.ignore and field_key("sample", path) not in self._nans.skipped

    def stack(self, samples: list[Any]) -> tuple[Any, Plan] | None:
        """The batch, if its samples are alike, fit the schema and hold no NaN."""
        for fresh in (False, True):
            with may_fail():  # samples that are not alike may raise anything, and the careful path finds out why
                if fresh:
                    self._plan = self.make_plan(samples[0])
                if self._plan is not None:
                    if self._pool is not None:
                        self._pool.begin()
                    try:
                        return self._plan.stack(samples), self._plan
                    except SuspectValues:
                        self._plan = None  # By the next batch, NaN in this field may have turned out to be meant.
                        return None
        return None

    def has_a_handler(self, samples: list[Any]) -> bool:
        """True if the first holds a type for which someone has changed what `default_collate` does."""
        if self._registered:
            with contextlib.suppress(TooDeep):
                return any(isinstance(value, self._registered) for each in samples[:1] for _, value, _ in walk(each))
        return False
