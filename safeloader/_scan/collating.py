"""Trying a loader's own `collate_fn`, or its own batches, on the samples of a scan."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from torch.utils.data import default_collate

from .._checks.collating import CollateBisector, attribute
from .._checks.finite import Collated
from .._checks.mismatch import ShapeCensus
from .._checks.nan_history import NanHistory
from .._core.copies import copy_of
from .._core.faults import Fault
from .._core.text import function_name
from .._workers.batch import MISSING, LoadedBatch
from .._workers.readers import BulkReader, MapReader
from .._workers.transport import Unsendable, pickling_error
from .forms import Form
from .target import Job


class Collator:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._name = None if job.collate is default_collate else function_name(job.collate)
        self._has_worked = False
        self.nans = NanHistory(searches_always=True, is_final=False)

    def _collate(self, samples: list[Any]) -> Any:
        return self._job.collate(samples if self._job.batched else samples[0])

    def collate(
        self, batch: LoadedBatch, forms: list[Form | None], positions: Sequence[int], real: bool
    ) -> tuple[Collated | None, list[Fault]]:
        """What the collate makes of one batch, or else the faults that it meets."""
        bad = {fault.entry for fault in batch.faults if fault.finding.level == "error"}
        samples = {entry: batch.samples[entry] for entry, form in enumerate(forms) if form and entry not in bad}
        if bad and batch.whole is not None:
            return None, []
        # A collate that filters None out fails on a batch of nothing else, which the loader may never make.
        only_none = batch.whole is None and all(sample is None for sample in samples.values())
        if only_none and not (len(samples) == len(forms) and self._job.surely_meet(positions)):
            return None, []
        try:
            if batch.whole is not None:
                made = self._job.collate(batch.whole(batch.keys or []))
            else:
                made = self._collate([copy_of(sample) for sample in samples.values()])
            if self._job.loader_workers and any(f and f.opaque for f in forms) and (error := pickling_error(made)):
                raise Unsendable from error
        except Exception as error:
            return None, self._blame(samples if batch.whole is None else {}, error, real and len(samples) == len(forms))
        self._has_worked = True
        is_short = len(samples) < self._job.batch_size
        custom = self._job.collate if self._name else None
        return Collated(samples, made, custom, list(samples), is_short, list(samples.values()), self.nans), []

    def _blame(self, samples: dict[int, Any], error: Exception, real: bool) -> list[Fault]:
        def disagreements(layouts: Any) -> Any:
            return ShapeCensus().disagreements(layouts, (), lambda *disagreement: None)

        full_size = self._job.batch_size if len(samples) < self._job.batch_size else 0
        bisector = CollateBisector(samples, error, self._collate, self._name, disagreements, False, full_size)
        if not samples:
            return [bisector.of_the_batch()]
        found = bisector.culprits()
        is_the_data = self._has_worked or all(sample is None for sample in samples.values())
        if found[0].entry is None and is_the_data and self._name and not bisector.is_too_short:
            found = bisector.each_alone() or found
        # Unless it is real, a short batch is the scan's own doing, and the collate may need a full one.
        return found if real else [fault for fault in found if fault.entry is not None]

    def refuses(self, fault: Fault, key: Any, good_keys: Sequence[Any], reader: MapReader | BulkReader) -> bool:
        """Does a batch of good samples fail once it includes this one? If so, `fault` becomes the reason."""
        for size in (3, self._job.batch_size):
            goods = list(good_keys[:size])
            if self._failure(goods, reader) is None:
                keys = [key, *goods[1 if len(goods) > 1 else 0 :]]
                with contextlib.suppress(TypeError):
                    keys.sort()  # a collate may count on the dataset's order
                if error := self._failure(keys, reader):
                    attribute(fault, self._name, error)
                return bool(error)
        return False

    def _failure(self, keys: list[Any], reader: MapReader | BulkReader) -> Exception | None:
        try:
            self._collate([sample for sample in reader.read(keys, go_on=True).samples if sample is not MISSING])
        except Exception as error:
            return error
        return None
