"""Whether one sample or all have the fault that a row of `fixes.py` has found.

A collate makes its samples alike: it pads them to the longest, and casts them to the widest dtype. So the shape and
dtype of a batch are those of every sample only if the loader has not seen the samples differ.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..._core.fields import Attribute, dtype_name, field_name
from ..._core.findings import Finding, amend, with_detail
from ..._core.history import Batch, Field
from ..._core.text import brief, shape_text
from .facts import Fix
from .naming import about, name_of_field
from .rows import sample_lengths, stand_out


def with_one_or_all(finding: Finding, fixes: Sequence[Fix], fault: str, batch: Batch | None) -> Finding:
    """Return the finding with whether one sample or all have the fault. `fault` is its headline without the subject."""
    if batch is None or batch.samples is None:
        return about(finding, batch)
    given = fixes[0].given
    record = None
    if given.field is not None:
        record = given.field.record
    if record is not None:
        finding = amend(finding, field=name_of_field(batch, record))

    odd = _field_unlike_the_earlier(batch, record)
    if odd is not None:
        if record is not None:
            finding = _with_advice_on_the_data(finding, fixes)
        return _fault_of_this_batch(finding, batch, odd, fixes[0], fault)
    doubt = _reason_to_doubt_all(batch, record, fixes[0])
    if doubt is not None:
        return about(with_detail(finding, doubt), batch)
    is_known_to_be_usual = batch.sample_count > 1 and batch.fields and batch.earlier()
    if batch.samples.is_not_the_first and not is_known_to_be_usual:
        return about(finding, batch)
    if batch.sample_count == 1:
        finding = with_detail(finding, "no sample has passed with this shape and dtype, so all may have the fault")
        return about(finding, batch)

    finding = amend(finding, blame="nothing")
    if given.field is not None and given.is_unchanged and batch.stacked:
        return about(amend(finding, problem=f"{_in_every_sample(given.field.path)} {fault}"), batch)
    return about(with_detail(finding, "that holds for the whole batch, so no one sample is at fault"), batch)


def _field_unlike_the_earlier(batch: Batch, record: Field | None) -> Field | None:
    """Return the field at fault, or any field if that is not known, if no earlier batch had its dtype and shape."""
    suspects = batch.fields
    if record is not None:
        suspects = [record]
    for field in suspects:
        earlier = batch.earlier_fields(field.path)
        if field.single is None and earlier and _type_text(field) not in map(_type_text, earlier):
            return field
    return None


def _with_advice_on_the_data(finding: Finding, fixes: Sequence[Fix]) -> Finding:
    """Return the finding without advice to change the layer, which would then refuse the samples that have passed."""
    return amend(finding, help=("; also, ".join(fix.advice_on_the_data or fix.advice for fix in fixes),))


def _fault_of_this_batch(finding: Finding, batch: Batch, odd: Field, fix: Fix, fault: str) -> Finding:
    """Return the finding of a batch whose field `odd` differs from those that have passed."""
    earlier = batch.earlier_fields(odd.path)[-1]
    name = field_name(odd.path, "batch")
    finding = with_detail(finding, f"{name} is {_type_text(odd)}, and in the batch before it was {_type_text(earlier)}")
    is_the_input = fix.given.field is not None and fix.given.field.record is odd

    entries = [0]
    if batch.sample_count > 1:
        entries = []
        if is_the_input and not fix.is_of_a_shape:
            entries = _entries_of(batch, mismatches_in(batch, odd))
    if not entries or not stand_out(batch, entries):
        return about(finding, batch)
    if is_the_input:
        return about(amend(finding, problem=fault), batch, entries)
    return about(amend(finding, problem=f"makes the step fail: {finding.problem}"), batch, entries)


def _reason_to_doubt_all(batch: Batch, record: Field | None, fix: Fix) -> str | None:
    """Return a detail if the samples differ in what is at fault, so that only a few may be the cause."""
    if record is not None and record.single is not None and not _are_alike_in_their_list(batch, record, fix):
        return "the batch's other samples differ from this one in that field"
    if record is not None and not fix.is_of_a_shape and mismatches_in(batch, record):
        return "the samples differ in this field, and the collate has cast them to one dtype, so a few may be the cause"
    for lengths in sample_lengths(batch):
        if max(lengths) == fix.refused_length and min(lengths) < max(lengths):
            return f"the samples are from {min(lengths)} to {max(lengths)} long, so the longest may be the cause"
    return None


def _are_alike_in_their_list(batch: Batch, record: Field, fix: Fix) -> bool:
    """Return True if every sample in a custom collate's list has this field with the same dtype, or the same axes."""
    name = name_of_field(batch, record)
    fields = [field for field in batch.fields if name_of_field(batch, field) == name]
    if fix.is_of_a_shape:
        return len({(len(field.shape), fix.refused_length in field.shape) for field in fields}) == 1
    return len({field.sketch.dtype for field in fields if field.sketch is not None}) == 1


def were_made_alike(batch: Batch) -> bool:
    """Return True if the collate may have cast or padded the samples, so that a row no longer stands for its own."""
    if batch.samples is None or any(field.single is not None for field in batch.fields):
        return False
    return bool(batch.samples.mismatches) or any(len(set(lengths)) > 1 for lengths in sample_lengths(batch))


def mismatches_in(batch: Batch, field: Field) -> list[Finding]:
    """Return the loader's findings that the samples of the batch differ in this field."""
    name = name_of_field(batch, field)
    return [finding for finding in batch.known_samples.mismatches if (finding.field or "sample") == name]


def _entries_of(batch: Batch, findings: Sequence[Finding]) -> list[int]:
    """Return where in the batch the samples are that these findings name."""
    indices = [finding.index for finding in findings if isinstance(finding.index, (int, str))]
    keys = batch.known_samples.keys or ()
    return [entry for entry, key in enumerate(keys) if isinstance(key, (int, str)) and key in indices]


def _type_text(field: Field) -> str:
    assert field.sketch is not None
    return dtype_name(field.sketch.dtype) + shape_text(field.shape)


def _in_every_sample(path: tuple[object, ...]) -> str:
    if not path:
        return "every sample"
    if len(path) == 1 and isinstance(path[0], str) and not isinstance(path[0], Attribute):
        return f"every sample's {brief(path[0])}"
    return f"in every sample, {field_name(path, 'batch')}"  # "sample[1]" would read as the sample with that index
