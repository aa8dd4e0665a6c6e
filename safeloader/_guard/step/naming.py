"""Putting names into a finding: of the batch, the sample and its file, the field, and the layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._core import log
from ..._core.evidence import Evidence, Source, choose_file, with_listed_file
from ..._core.fields import field_name
from ..._core.findings import Finding, amend, with_detail
from ..._core.history import Batch, Field
from ..._core.journal import with_source
from ..._core.listing import listed_file
from ..._core.text import brief
from ..._core.unwrap import innermost
from .. import compat
from ..modules import layer_in_words, modules_of
from ..reporter import guards

_MOST_IN_A_LABEL = 4  # a field with more values for each sample is data
_TEXTS = (".txt", ".json", ".xml", ".csv", ".yaml", ".yml")
_RECORDS = (".npz", ".pt", ".pth", ".pkl", ".h5", ".hdf5", ".mat", ".safetensors")  # they hold a label with its data


class LayerName(NamedTuple):
    """The two ways in which a finding names a module."""

    layer: str  # for the `layer` field, such as "encoder.0"
    spoken: str  # for a sentence, such as "encoder.0 (Linear)"


THE_MODEL = LayerName("the model", "the model")


def about(finding: Finding, batch: Batch | None, entries: Sequence[int] = ()) -> Finding:
    """Return the finding with this rank and batch, and with the first of `entries` as its sample."""
    finding = amend(finding, rank=log.rank())
    if batch is None or batch.samples is None:
        return finding
    samples = batch.samples
    finding = amend(finding, epoch=samples.epoch, batch=samples.number)
    if samples.keys:
        finding = amend(finding, batch_indices=tuple(samples.keys))
    start = samples.notes.start
    if start is not None:  # each worker has a stream of its own
        finding = amend(finding, worker=samples.worker)
    if entries:
        return _with_samples(finding, batch, entries)
    if start is not None:
        return with_detail(finding, f"the batch holds the stream's samples from position {start} on")
    return finding


def _with_samples(finding: Finding, batch: Batch, entries: Sequence[int]) -> Finding:
    """Return the finding with the first of these samples blamed, and the others in a detail."""
    keys = batch.known_samples.keys
    start = batch.known_samples.notes.start
    names: Sequence[Any]
    if keys:
        names = [keys[entry] for entry in entries]
    elif start is not None:
        names = [start + entry for entry in entries]
    else:
        names = entries
    first, *others = names

    finding = amend(finding, blame="sample")
    if others:
        finding = with_detail(finding, f"the same goes for {brief(others)} in this batch")
    if keys:
        return _with_files(amend(finding, index=first), batch, entries[0])
    if start is not None:
        return amend(finding, position=first)
    return amend(finding, entry=first)


def _with_files(finding: Finding, batch: Batch, entry: int) -> Finding:
    samples = batch.known_samples
    opened = samples.notes.files[entry] if samples.notes.files else ()
    large = _names_of_large_fields(batch)
    is_a_record = len(opened) == 1 and opened[0].lower().endswith(_RECORDS)
    is_about_the_data = len(large) == 1 and (finding.field is None or finding.field in large or is_a_record)
    return with_files(finding, opened, is_about_the_data, samples.loader.dataset(), samples.loader.source())


def with_files(
    finding: Finding,
    opened: tuple[str, ...],
    is_about_the_data: bool,
    dataset: Any,
    source: Callable[[Any], Any] | None,
) -> Finding:
    """Return a finding that has its sample's index with what is known of that sample's files and inner dataset.

    A sample may have a mask from disk beside an image from memory, or an image from disk beside a label from a table.
    So the one file that it has `opened` is named only if the finding is about its one large field.
    """
    if opened:
        finding = amend(finding, files=opened)
    if len(opened) == 1 and is_about_the_data and not opened[0].lower().endswith(_TEXTS):
        finding = choose_file(finding, Evidence("opened", read=[Source(opened[0])]))
    if dataset is not None:
        inner, inner_index = innermost(dataset, finding.index)
        if inner is not dataset:
            finding = amend(finding, inner=f"index {brief(inner_index)} of {type(inner).__name__}")
        path = listed_file(dataset, finding.index)
        if path:
            finding = with_listed_file(finding, path, "folder")
    return with_source(finding, source)


def has_one_large_field(batch: Batch) -> bool:
    """Return True if a batch's samples have one field of data, and otherwise only labels."""
    return len(_names_of_large_fields(batch)) == 1


def _names_of_large_fields(batch: Batch) -> set[str]:
    return {name_of_field(batch, field) for field in batch.fields if _is_larger_than_a_label(batch, field)}


def _is_larger_than_a_label(batch: Batch, field: Field) -> bool:
    samples = batch.sample_count if field.single is None else 1
    return field.shape.numel() > _MOST_IN_A_LABEL * samples


def name_of_field(batch: Batch, field: Field) -> str:
    """Return a field's name: its path in a sample if the collate has kept that, and else its path in the batch."""
    if field.single is not None:
        return field_name(field.path[: field.single] + field.path[field.single + 1 :])
    if batch.stacked or batch.size is None:
        return field_name(field.path, "sample")
    return field_name(field.path, "batch")


def name_of_module(module: nn.Module) -> LayerName:
    """Return the module's name inside any guarded model, or else the name of its class."""
    kind = type(module).__name__
    for root in _guarded_roots():
        for name, part in nn.Module.named_modules(root):
            if name and compat.identity(part) == compat.identity(module):
                return LayerName(name, f"{layer_in_words(name)} ({kind})")
    return LayerName(kind, kind)


def name_of_owner(weight: Tensor | None) -> LayerName | None:
    """Return the name of the layer that has this weight, or None if no guarded model has it."""
    if weight is None:
        return None
    for root in _guarded_roots():
        for module in modules_of(root):
            parameters, _ = compat.own_tensors(module)
            if any(own is weight for _, own in parameters.items()):
                return name_of_module(module)
    return None


def _guarded_roots() -> list[nn.Module]:
    roots = [reporter.root() for reporter in list(guards)]
    return [root for root in roots if root is not None]
