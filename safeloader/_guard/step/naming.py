"""From rows of a batch to a finding that names their samples, and from a module to its name."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from ..._core import log
from ..._core.datasets import innermost, listed_file
from ..._core.fields import field_name
from ..._core.findings import Finding, amend, with_listed_file
from ..._core.history import Batch, Field
from ..._core.journal import with_source
from ..._core.text import brief
from .. import compat
from ..reporter import guards, spoken
from ..weights import modules_of
from .matching import Place

_MOST_IN_A_LABEL = 4
_TEXTS = (".txt", ".json", ".xml", ".csv", ".yaml", ".yml")
_RECORDS = (".npz", ".pt", ".pth", ".pkl", ".h5", ".hdf5", ".mat", ".safetensors")  # they hold a label with its data


def entries_of(batch: Batch, rows: Iterable[int | None]) -> list[int] | None:
    """Return the places of these rows among the samples, before a collate sorted them. None if any is unknown."""
    entries = []
    for row in rows:
        entry = entry_of(batch, row)
        if entry is None:
            return None
        entries.append(entry)
    return entries


def entry_of(batch: Batch, row: int | None) -> int | None:
    assert batch.samples is not None
    size, order = batch.size or 1, batch.samples.notes.order
    if row is None or row >= size:
        return None
    if batch.stacked or size == 1:
        return row
    if order is None or row >= len(order):
        return None
    return order[row]


def entries_in(place: Place | None, rows: Sequence[int] | None) -> list[int] | None:
    """Return the same for rows of the call."""
    if place is None or rows is None:
        return None
    return entries_of(place.batch, [place.rows[row] for row in rows])


def are_few(batch: Batch, entries: Sequence[int] | None) -> bool:
    """True if these samples stand out: from the rest of their batch, or from the batches that went well before it."""
    assert batch.samples is not None
    size = batch.size or 1
    if not entries or size <= 2:
        is_short = size == 1 and any((each.size or 1) > 1 for each in batch.earlier())  # which may be the very cause
        return entries is not None and len(entries) == 1 and batch.samples.is_not_the_first and not is_short
    return 2 * len(entries) < size


def about(finding: Finding, place: Place | None, entries: Sequence[int] = ()) -> Finding:
    """Return the finding with its batch, and with the first of `entries` as its sample."""
    finding = amend(finding, rank=log.rank())
    if place is None or place.batch.samples is None:
        return finding
    samples = place.batch.samples
    keys, start = samples.keys, samples.notes.start
    finding = amend(finding, epoch=samples.epoch, batch=samples.number, batch_indices=tuple(keys or ()))
    if start is not None:
        finding = amend(finding, worker=samples.worker)
    if not entries:
        if start is None:
            return finding
        return _with_detail(finding, f"the batch holds the stream's samples from position {start} on")
    entry, *others = entries
    if others:
        names = [keys[each] if keys else each + (start or 0) for each in others]
        finding = _with_detail(finding, f"the same goes for {brief(names)} in this batch")
    finding = amend(finding, blame="sample")
    if keys:
        return _with_index(finding, place.batch, keys[entry], entry)
    if start is None:
        return amend(finding, entry=entry)
    return amend(finding, position=start + entry)


def _with_detail(finding: Finding, detail: str) -> Finding:
    return amend(finding, details=(*finding.details, detail))


def _with_index(finding: Finding, batch: Batch, index: Any, entry: int) -> Finding:
    """Return the finding with its sample's index, and with the files that are known of that sample."""
    assert batch.samples is not None
    notes, loader = batch.samples.notes, batch.samples.loader
    opened = notes.files[entry] if notes.files else ()
    finding = amend(finding, index=index, files=opened)
    if len(opened) == 1 and _has_given_the_field(opened[0], batch, finding.field):
        finding = amend(finding, file=opened[0], evidence="opened")
    dataset = loader.dataset()
    if dataset is not None:
        inner, place_inside = innermost(dataset, index)
        if inner is not dataset:
            finding = amend(finding, inner=f"index {brief(place_inside)} of {type(inner).__name__}")
        path = listed_file(dataset, index)
        if path:
            finding = with_listed_file(finding, path, "folder")
    return with_source(finding, loader.source())


def _has_given_the_field(file: str, batch: Batch, field: str | None) -> bool:
    """Return True if the odd field must have come from the one file that its sample has opened.

    A sample may have a mask from disk beside an image from memory, or an image from disk beside a label from a table.
    """
    large = set()
    for each in batch.fields:
        holders = 1 if each.single is not None else batch.size or 1
        if each.shape.numel() > _MOST_IN_A_LABEL * holders:
            large.add(name_of_field(batch, each))
    if len(large) != 1 or file.lower().endswith(_TEXTS):
        return False
    return field is None or field in large or file.lower().endswith(_RECORDS)


def name_of_field(batch: Batch, field: Field) -> str:
    if field.single is not None:
        return field_name(field.path[: field.single] + field.path[field.single + 1 :])
    return field_name(field.path, "sample" if batch.stacked or batch.size is None else "batch")


def name_of(module: nn.Module) -> tuple[str, str]:
    """For the `layer` field, and for a sentence."""
    kind = type(module).__name__
    for root in _roots():
        for name, each in nn.Module.named_modules(root):
            if name and compat.identity(each) == compat.identity(module):
                return name, f"{spoken(name)} ({kind})"
    return kind, kind


def owner_of(weight: Any) -> nn.Module | None:
    for root in _roots():
        for module in modules_of(root):
            parameters, _ = compat.own_tensors(module)
            if any(own is weight for _, own in parameters.items()):
                return module
    return None


def _roots() -> list[nn.Module]:
    return [root for reporter in list(guards) if (root := reporter.root()) is not None]
