"""Datasets with a `__getitems__` of their own, which may return a list of samples or a finished batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._diagnose.culprit import load_fault
from .._errors import is_machine_fault
from .._fields import ARRAYS
from .parcel import MISSING, Draft


def rows_of(batch: Any, size: int) -> list[Any]:
    """The samples of a finished batch, where every field has one row for each."""
    columns = (
        list(batch.values()) if isinstance(batch, Mapping) else batch if isinstance(batch, (tuple, list)) else None
    )
    if not all(isinstance(c, (*ARRAYS, list)) and getattr(c, "ndim", 1) and len(c) == size for c in columns or [batch]):
        return [MISSING] * size
    if not columns:
        return list(batch)
    return [dict(zip(batch, row)) if isinstance(batch, Mapping) else row for row in zip(*columns)]


class Bulk:
    def __init__(self, dataset: Any, default_collate: bool) -> None:
        self._dataset, self._default = dataset, default_collate
        self._finished = False

    def is_finished(self, loaded: Any, size: int) -> bool:
        if not self._finished and not self._default:
            columns = (
                isinstance(loaded, list)
                and len(loaded) != size
                and size > 0
                and rows_of(loaded, size)[0] is not MISSING
            )
            self._finished = not isinstance(loaded, list) or columns
        return self._finished or not isinstance(loaded, (list, tuple))

    def draft(self, loaded: Any, keys: list[Any]) -> Draft:
        if self.is_finished(loaded, len(keys)):
            return Draft(
                rows_of(loaded, len(keys)), keys, whole=lambda chosen: loaded if chosen is keys else self._load(chosen)
            )
        # A `__getitems__` that filters leaves us no way to tell which sample is which.
        return Draft(loaded, keys if len(loaded) == len(keys) else None)

    def _load(self, keys: list[Any]) -> Any:
        return self._dataset.__getitems__(keys)

    def after_failure(self, keys: list[Any], error: Exception, stop_at_first: bool, singly: bool = True) -> Draft:
        """Find the culprits by loading one key at a time, if `singly` allows it."""
        draft = Draft([MISSING] * len(keys), keys)
        if len(keys) == 1:
            draft.faults.append(load_fault(error))
            draft.faults[0].entry = 0
        for entry, key in enumerate(keys if singly and len(keys) > 1 and not is_machine_fault(error) else ()):
            try:
                loaded = self._load([key])
            except Exception as single:
                draft.faults.append(load_fault(single))
                draft.faults[-1].entry = entry
                if stop_at_first:
                    break
                continue
            if self.is_finished(loaded, 1):
                draft.samples[entry], draft.whole = rows_of(loaded, 1)[0], self._load
            elif len(loaded) == 1:
                draft.samples[entry] = loaded[0]
        if self._finished:
            draft.whole = self._load
        if not draft.faults:
            fault = load_fault(error)
            fault.amend(problem=f"__getitems__ {fault.finding.problem}")
            if singly and not fault.fatal:
                fault.amend(details=("each of its samples loads on its own",))
            if not (stop_at_first or fault.fatal):  # they have all loaded by now, so nothing need be left out
                fault.amend(level="warning")
            draft.faults.append(fault)
        return draft
