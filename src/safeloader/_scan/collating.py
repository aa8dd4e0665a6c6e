"""Trying a loader's own `collate_fn` on the samples of a scan."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from .._checks.mismatch import Referee
from .._fields import copy_containers
from .._findings import Fault
from .._loader.blame import Inquiry, collate_name
from .._loader.parcel import Draft
from .._loader.review import surely_finite
from .._loader.transport import Unsendable, pickling_error
from .forms import Form
from .target import Job


class Collator:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._referee = Referee()
        self._earlier: list[Any] = []

    def _collate(self, samples: list[Any]) -> Any:
        return self._job.collate(samples if self._job.batched else samples[0])

    def check(self, draft: Draft, forms: list[Form | None]) -> None:
        """Add the faults that the collate meets, and take back those that it mends."""
        if draft.whole is not None:
            self._check_finished_batch(draft)
            return
        bad = {fault.entry for fault in draft.faults if fault.finding.level == "error"}
        for entries in self._batches([entry for entry, form in enumerate(forms) if form and entry not in bad], forms):
            samples = [draft.samples[entry] for entry in entries]
            # A collate may need a full batch, and an odd sample shows only beside others.
            fill = itertools.cycle(samples if self._job.own_batches else self._earlier or samples)
            full = samples + list(itertools.islice(fill, self._job.batch_size - len(samples)))
            try:
                batch = self._collate([copy_containers(sample) for sample in full])
                opaque = any(form.opaque for entry in entries if (form := forms[entry]))
                if opaque and self._job.loader_workers and (error := pickling_error(batch)):
                    raise Unsendable from error
            except Exception as error:
                draft.faults += self._blame(full, entries, error)
                continue
            self._earlier = samples
            if first := forms[entries[0]]:
                self._referee.saw(tuple(first.layout.items()), sum(forms[entry] is first for entry in entries))
            warned = [f for f in draft.faults if f.finding.check == "non-finite" and f.entry in entries]
            if warned and surely_finite(batch):
                draft.faults[:] = [fault for fault in draft.faults if not any(fault is other for other in warned)]

    def _batches(self, entries: list[int], forms: list[Form | None]) -> Iterator[list[int]]:
        groups: dict[Any, list[int]] = {}
        for entry in entries:
            groups.setdefault(forms[entry] if self._job.own_batches else None, []).append(entry)
        size = self._job.batch_size
        for group in groups.values():
            yield from (group[start : start + size] for start in range(0, len(group), size))

    def _inquiry(self, samples: list[Any], error: Exception) -> Inquiry:
        return Inquiry(
            dict(enumerate(samples)),
            error,
            self._collate,
            collate_name(self._job.collate),
            lambda layouts: self._referee.disputes(layouts, (), lambda path, traits: None),
            rescuing=False,
        )

    def _blame(self, samples: list[Any], entries: list[int], error: Exception) -> list[Fault]:
        faults = [f for f in self._inquiry(samples, error).culprits() if f.entry is None or f.entry < len(entries)]
        for fault in faults:
            fault.entry = None if fault.entry is None else entries[fault.entry]
        return faults

    def _check_finished_batch(self, draft: Draft) -> None:
        if draft.whole is not None and draft.keys and not draft.faults:
            try:
                self._job.collate(draft.whole(draft.keys))
            except Exception as error:
                draft.faults.append(self._inquiry([], error).of_the_batch())
