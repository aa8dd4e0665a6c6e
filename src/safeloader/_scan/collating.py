"""Trying a loader's own `collate_fn`, or its own batches, on the samples of a scan."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from torch.utils.data import default_collate

from .._checks.mismatch import Referee
from .._datasets import load_one, loads_in_bulk
from .._fields import copy_containers
from .._findings import Fault
from .._loader.blame import Inquiry, attribute, collate_name
from .._loader.parcel import Draft
from .._loader.review import surely_finite
from .._loader.transport import Unsendable, pickling_error
from .forms import Form
from .target import Job


class Collator:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._name = None if job.collate is default_collate else collate_name(job.collate)
        self._has_worked = False

    def _collate(self, samples: list[Any]) -> Any:
        return self._job.collate(samples if self._job.batched else samples[0])

    def check(self, draft: Draft, forms: list[Form | None]) -> list[Fault]:
        """The faults that the collate meets in one batch. Those that it mends are taken out of `draft`."""
        bad = {fault.entry for fault in draft.faults if fault.finding.level == "error"}
        samples = {entry: draft.samples[entry] for entry, form in enumerate(forms) if form and entry not in bad}
        if (bad and draft.whole is not None) or (draft.whole is None and all(s is None for s in samples.values())):
            return []
        try:
            if draft.whole is not None:
                batch = self._job.collate(draft.whole(draft.keys or []))
            else:
                batch = self._collate([copy_containers(sample) for sample in samples.values()])
            if self._job.loader_workers and any(f and f.opaque for f in forms) and (error := pickling_error(batch)):
                raise Unsendable from error
        except Exception as error:
            return self._blame(samples if draft.whole is None else {}, error)
        self._has_worked = True
        if any(fault.finding.check == "non-finite" for fault in draft.faults) and surely_finite(batch):
            draft.faults[:] = [fault for fault in draft.faults if fault.finding.check != "non-finite"]
        return []

    def _blame(self, samples: dict[int, Any], error: Exception) -> list[Fault]:
        def disputes(layouts: Any) -> Any:
            return Referee().disputes(layouts, (), lambda *dispute: None)

        inquiry = Inquiry(samples, error, self._collate, self._name, disputes, rescuing=False)
        if not samples:
            return [inquiry.of_the_batch()]
        found = inquiry.culprits()
        if found[0].entry is None and self._has_worked and self._name:
            found = inquiry.each_alone() or found
        if self._job.own_batches or len(samples) == self._job.batch_size:
            return found
        # A short batch is the scan's own doing, and the collate may need a full one.
        found = [fault for fault in found if fault.entry is not None]
        if len(found) == len(samples):
            with contextlib.suppress(Exception):
                self._collate([copy_containers(next(iter(samples.values()))) for _ in range(self._job.batch_size)])
                return []
        return found

    def failure_beside(self, key: Any, good_keys: Sequence[Any]) -> Exception | None:
        """What the collate raises for a batch of good samples once it includes this one."""
        for size in (3, self._job.batch_size):
            goods = list(good_keys[:size])
            if self._failure(goods) is None:
                keys = [key, *goods[1 if len(goods) > 1 else 0 :]]
                with contextlib.suppress(TypeError):
                    keys.sort()  # a collate may count on the dataset's order
                return self._failure(keys)
        return None

    def _failure(self, keys: list[Any]) -> Exception | None:
        dataset = self._job.dataset
        try:
            self._collate([load_one(dataset, key, loads_in_bulk(dataset)) for key in keys])
        except Exception as error:
            return error
        return None

    def blame(self, fault: Fault, error: Exception) -> None:
        attribute(fault, self._name, error)
