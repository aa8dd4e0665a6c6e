"""The table of the usual fixes, and whether one sample or all have the fault that a row finds.

A row is a function that is given the `Facts`, and returns a `Fix` or None. It goes by shapes, dtypes, values and the
layer's settings, and never by the words of the exception, which change with torch's version and device.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..._core.fields import Attribute, dtype_name, field_name
from ..._core.findings import Finding, amend, with_detail
from ..._core.history import Batch, Field
from ..._core.text import brief, shape_text
from . import layer_fixes, loss_fixes, model_fixes
from .facts import Facts, Fix, Given
from .naming import about, name_of_field
from .rows import stand_out

Row = Callable[[Facts], Fix | None]

# A tensor may have a fault of each kind at once, as bytes with their channels last do. Within a kind the first counts.
OF_SHAPES: tuple[Row, ...] = (
    layer_fixes.list_for_a_tensor,
    layer_fixes.missing_axis,
    layer_fixes.extra_axis,
    layer_fixes.number_of_channels,
    layer_fixes.channels_of_a_subclass,
    layer_fixes.number_of_features,
    layer_fixes.normalized_shape,
    layer_fixes.smaller_than_the_kernel,
    layer_fixes.hidden_state_of_another_batch,
    loss_fixes.axis_of_class_numbers,
    loss_fixes.one_hot_for_class_numbers,
    loss_fixes.classes_on_the_last_axis,
    loss_fixes.one_output_for_each_step,
    loss_fixes.axis_of_a_target,
    loss_fixes.class_numbers_for_one_hot,
    loss_fixes.size_of_the_output,
    model_fixes.axis_from_a_tokenizer,
    model_fixes.channels_of_a_patch_embedding,
    model_fixes.size_of_a_patch_embedding,
    model_fixes.side_that_does_not_halve,
    model_fixes.size_before_a_linear_layer,
)
OF_VALUES: tuple[Row, ...] = (
    layer_fixes.dtype_of_the_weights,
    layer_fixes.dtype_of_ids,
    loss_fixes.dtype_of_class_numbers,
    loss_fixes.dtype_of_a_binary_target,
    loss_fixes.logits_for_probabilities,
    model_fixes.nodes_from_one,
)
IF_NOTHING_ELSE: tuple[Row, ...] = (layer_fixes.precision_of_the_weights,)

_OF_A_LOSS = {"input": "the model's output", "target": "the target"}


def fixes_for(facts: Facts) -> list[Fix]:
    """Return the fixes that the facts call for, of which there are two at most."""
    fixes = _first_fix(OF_SHAPES, facts) + _first_fix(OF_VALUES, facts)
    if fixes:
        return fixes
    return _first_fix(IF_NOTHING_ELSE, facts)


def _first_fix(rows: Sequence[Row], facts: Facts) -> list[Fix]:
    for row in rows:
        fix = row(facts)
        if fix is not None:
            return [fix]
    return []


def with_fixes(finding: Finding, facts: Facts, fixes: Sequence[Fix], batch: Batch | None) -> Finding:
    """Return the finding with the faults as its headline, and with whether one sample or all have them."""
    given = fixes[0].given
    fault = fixes[0].fault
    for other in fixes[1:]:
        subject = "it" if other.given is given else _subject(facts, other.given)
        fault += f"; and {subject} {other.fault}"
    advice = "; also, ".join(fix.advice for fix in fixes)
    finding = amend(finding, problem=f"{_subject(facts, given)} {fault}", help=(advice,))
    if batch is None or batch.samples is None:
        return about(finding, batch)

    record = None
    if given.field is not None:
        record = given.field.record
    if record is not None:
        finding = amend(finding, field=name_of_field(batch, record))
    if batch.samples.is_not_the_first:
        of_this_batch = _fault_of_this_batch(finding, batch, record, fault)
        if of_this_batch is not None:
            return of_this_batch
    if batch.sample_count == 1:
        return about(
            with_detail(finding, "no sample has passed with this shape and dtype, so all may have the fault"), batch
        )

    finding = amend(finding, blame="nothing")
    if given.field is not None and given.is_unchanged and batch.stacked:
        return about(amend(finding, problem=f"{_in_every_sample(given.field.path)} {fault}"), batch)
    return about(with_detail(finding, "that holds for the whole batch, so no one sample is at fault"), batch)


def _fault_of_this_batch(finding: Finding, batch: Batch, record: Field | None, fault: str) -> Finding | None:
    """Return the finding if the batch differs from those that have passed, or None if it is just like one of them."""
    suspects = batch.fields if record is None else [record]
    odd = [field for field in suspects if field.single is None and _is_unlike_the_earlier(batch, field)]
    if not odd:
        is_known_to_be_usual = batch.sample_count > 1 and batch.fields and batch.earlier()
        if is_known_to_be_usual:
            return None
        return about(finding, batch)

    field = odd[0]
    earlier = batch.earlier_fields(field.path)[-1]
    name = field_name(field.path, "batch")
    finding = with_detail(
        finding, f"{name} is {_type_text(field)}, and in the batch before it was {_type_text(earlier)}"
    )
    if batch.sample_count > 1 or not stand_out(batch, [0]):
        return about(finding, batch)
    if record is None:
        return about(amend(finding, problem=f"makes the step fail: {finding.problem}"), batch, [0])
    return about(amend(finding, problem=fault), batch, [0])


def _is_unlike_the_earlier(batch: Batch, field: Field) -> bool:
    earlier = batch.earlier_fields(field.path)
    return bool(earlier) and _type_text(field) not in map(_type_text, earlier)


def _type_text(field: Field) -> str:
    assert field.sketch is not None
    return dtype_name(field.sketch.dtype) + shape_text(field.shape)


def _subject(facts: Facts, given: Given) -> str:
    """Return what a headline calls a tensor."""
    if given.field is not None and given.is_unchanged:
        return given.field.name
    is_of_a_loss = any(each.name == "target" for each in facts.inputs)
    if is_of_a_loss and given.name in _OF_A_LOSS:
        subject = _OF_A_LOSS[given.name]
    elif given.name.startswith("hx"):
        subject = given.name
    elif facts.is_data(given):
        subject = "the input"
    else:
        subject = "a tensor inside the model"
    if given.field is None:
        return subject
    return f"{subject}, from {given.field.name},"


def _in_every_sample(path: tuple[object, ...]) -> str:
    if not path:
        return "every sample"
    if len(path) == 1 and isinstance(path[0], str) and not isinstance(path[0], Attribute):
        return f"every sample's {brief(path[0])}"
    return f"in every sample, {field_name(path)}"
