"""Trying a loader's own `collate_fn`, or its own batches, on the samples of a scan."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.utils.data import default_collate

from .._checks.collating import CollateBisector, make_the_reason_for
from .._checks.finite import Collated
from .._checks.mismatch import Disagreement, ShapeCensus
from .._checks.nan_history import NanHistory
from .._core.copies import copy_of
from .._core.faults import Fault
from .._core.fields import Layout
from .._core.text import function_name
from .._workers.batch import MISSING, LoadedBatch
from .._workers.readers import BulkReader, MapReader
from .._workers.transport import Unsendable, pickling_error
from .forms import ScannedForm
from .inputs import ScanSettings


class Collator:
    """Runs the loader's collate for one worker of a scan. It is given copies, since it may change its samples."""

    def __init__(self, settings: ScanSettings) -> None:
        self.nans = NanHistory(searches_always=True, is_final=False)
        self._settings = settings
        self._name = None if settings.collate is default_collate else function_name(settings.collate)
        self._has_worked = False

    def collate(
        self, batch: LoadedBatch, forms: list[ScannedForm | None], positions: Sequence[int], has_loaders_size: bool
    ) -> tuple[Collated | None, list[Fault]]:
        """Return what the collate makes of one batch, and the faults that it meets.

        If those are faults of single samples, it is given the rest once more, as it would be in the loader.
        """
        collated, faults = self._attempt(batch, batch.faults, forms, positions, has_loaders_size)
        if faults and all(fault.entry is not None for fault in faults):
            collated, _ = self._attempt(batch, batch.faults + faults, forms, positions, has_loaders_size=False)
        return collated, faults

    def _attempt(
        self,
        batch: LoadedBatch,
        known: list[Fault],
        forms: list[ScannedForm | None],
        positions: Sequence[int],
        has_loaders_size: bool,
    ) -> tuple[Collated | None, list[Fault]]:
        """Collate the samples that have no `known` error. It is called again without the samples that it has blamed.

        Return what is made of them, or else the faults, or neither if there was nothing to try. A fault of the whole
        batch counts only if the batch `has_loaders_size`.
        """
        bad = {fault.entry for fault in known if fault.finding.level == "error"}
        if bad and batch.whole is not None:
            return None, []
        samples = {entry: batch.samples[entry] for entry, form in enumerate(forms) if form and entry not in bad}
        is_complete = len(samples) == len(forms)
        # A collate that filters None out fails on a batch of nothing else, which the loader may never make.
        holds_only_none = batch.whole is None and _are_all_none(samples)
        if holds_only_none and not (is_complete and self._settings.surely_meet(positions)):
            return None, []
        try:
            made = self._make(batch, samples, forms)
        except Exception as error:
            searched = samples if batch.whole is None else {}
            return None, self._blame(searched, error, has_loaders_size and is_complete)
        self._has_worked = True
        is_short = len(samples) < self._settings.batch_size
        custom_collate = None if self._name is None else self._settings.collate
        return Collated(samples, made, custom_collate, list(samples), is_short, list(samples.values()), self.nans), []

    def _make(self, batch: LoadedBatch, samples: dict[int, Any], forms: list[ScannedForm | None]) -> Any:
        """Return the collated batch. Raise `Unsendable` if it could not leave one of the loader's workers."""
        if batch.whole is None:
            made = self._call_collate([copy_of(sample) for sample in samples.values()])
        else:
            made = self._settings.collate(batch.whole(batch.keys or []))
        if self._settings.loader_workers and any(form.opaque for form in forms if form):
            error = pickling_error(made)
            if error is not None:
                raise Unsendable from error
        return made

    def _call_collate(self, samples: list[Any]) -> Any:
        if self._settings.batched:
            return self._settings.collate(samples)
        return self._settings.collate(samples[0])

    def _blame(self, samples: dict[int, Any], error: Exception, has_loaders_size: bool) -> list[Fault]:
        """Return the faults that are the reason why the collate has raised on these samples."""
        full_size = self._settings.batch_size if len(samples) < self._settings.batch_size else 0
        bisector = CollateBisector(samples, error, self._call_collate, self._name, _disagreements, False, full_size)
        if not samples:
            return [bisector.of_the_batch()]
        found = bisector.culprits()
        data_is_at_fault = self._has_worked or _are_all_none(samples)
        if found[0].entry is None and data_is_at_fault and self._name and not bisector.is_too_short:
            failing_alone = bisector.each_alone()
            if failing_alone:
                found = failing_alone
        if has_loaders_size:
            return found
        # A short batch is the scan's own doing here, and the collate may need a full one.
        return [fault for fault in found if fault.entry is not None]

    def refuses(self, fault: Fault, key: Any, good_keys: Sequence[Any], reader: MapReader | BulkReader) -> bool:
        """Return True if a batch of good samples fails once it includes this one. `fault` then becomes the reason."""
        for size in (3, self._settings.batch_size):
            keys = list(good_keys[:size])
            if self._failure(keys, reader) is not None:
                continue
            if len(keys) > 1:
                del keys[0]
            keys.insert(0, key)
            with contextlib.suppress(TypeError):
                keys.sort()  # A collate may count on the dataset's order.
            error = self._failure(keys, reader)
            if error is None:
                return False
            make_the_reason_for(fault, self._name, error)
            return True
        return False

    def _failure(self, keys: list[Any], reader: MapReader | BulkReader) -> Exception | None:
        """Return what the collate raises on new loads of these keys, if anything."""
        try:
            self._call_collate([sample for sample in reader.read(keys, go_on=True).samples if sample is not MISSING])
        except Exception as error:
            return error
        return None


def _are_all_none(samples: dict[int, Any]) -> bool:
    return all(sample is None for sample in samples.values())


def _disagreements(layouts: Mapping[int, Layout]) -> Iterable[Disagreement]:
    """Return the fields on which a batch disagrees, by that batch alone. The whole census has the last word."""
    return ShapeCensus().disagreements(layouts, (), lambda path, types, is_needed: None)
