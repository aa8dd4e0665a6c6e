"""The table of the usual fixes, and the headline and help that its rows give.

A row is a function that is given the `Facts`, and returns a `Fix` or None. It goes by shapes, dtypes, values and the
layer's settings, and never by the words of the exception, which change with torch's version and device.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from ..._core.fields import dtype_name
from ..._core.findings import Finding, amend
from ..._core.history import Batch
from ..._core.text import shape_text
from . import layer_fixes, loss_fixes, model_fixes
from .facts import Facts, Fix, Given, readable_values
from .one_or_all import with_one_or_all

Row = Callable[[Facts], Fix | None]

# A tensor may have a fault of each kind at once, as bytes with their channels last do. Within a kind the first counts.
OF_SHAPES: tuple[Row, ...] = (
    layer_fixes.list_for_a_tensor,
    layer_fixes.tuple_for_a_tensor,
    layer_fixes.missing_axis,
    layer_fixes.extra_axis,
    layer_fixes.number_of_channels,
    layer_fixes.channels_of_a_subclass,
    layer_fixes.number_of_features,
    layer_fixes.normalized_shape,
    layer_fixes.smaller_than_the_kernel,
    layer_fixes.hidden_state_of_another_batch,
    loss_fixes.output_and_target_swapped,
    loss_fixes.predictions_for_scores,
    loss_fixes.axis_of_class_numbers,
    loss_fixes.one_hot_for_class_numbers,
    loss_fixes.classes_on_the_last_axis,
    loss_fixes.one_output_for_each_step,
    loss_fixes.axis_of_a_target,
    loss_fixes.class_numbers_for_one_hot,
    loss_fixes.flattened_one_hot,
    loss_fixes.size_of_the_output,
    loss_fixes.number_of_class_weights,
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
    loss_fixes.dtype_of_class_weights,
    loss_fixes.dtype_of_a_binary_target,
    loss_fixes.logits_for_probabilities,
    model_fixes.nodes_from_one,
)
IF_NOTHING_ELSE: tuple[Row, ...] = (layer_fixes.precision_of_the_weights,)

_OF_A_LOSS = {
    "first": "the first argument",
    "input": "the model's output",
    "target": "the target",
    "weight": "the loss's weight",
}


def fixes_for(facts: Facts) -> list[Fix]:
    """Return the fixes that the facts call for, of which there are two at most."""
    fixes = [fix._replace(is_of_a_shape=True) for fix in _first_fix(OF_SHAPES, facts)]
    fixes += _first_fix(OF_VALUES, facts)
    if fixes:
        return [_with_advice_to_undo(fix, facts) for fix in fixes]
    return _first_fix(IF_NOTHING_ELSE, facts)


def _first_fix(rows: Sequence[Row], facts: Facts) -> list[Fix]:
    for row in rows:
        fix = row(facts)
        if fix is not None:
            return [fix]
    return []


def _with_advice_to_undo(fix: Fix, facts: Facts) -> Fix:
    """Return the fix with other advice if the loader's field is free of the fault, which the program has then made."""
    given = fix.given
    values = readable_values(given)
    if given.field is None or given.field.tensor_type is None or values is None:
        return fix
    if facts.call.line:  # No row can tell that the model's own code would take the field.
        return fix
    dtype, shape = given.field.tensor_type
    if fix.is_of_a_shape:
        # A loss's output may have been reshaped along with its target.
        if _is_of_a_loss(facts) or shape.numel() != values.numel():
            return fix
        # To flatten is deliberate, and a layer may take a field of two axes only as a single sample.
        if not 2 < len(shape) <= len(given.shape):
            return fix
        remaining = _first_fix(OF_SHAPES, _with_input(facts, given, values.reshape(shape)))
        undo = f"is {shape_text(shape)} as the loader gives it, which fits: remove the step that changes its axes"
    else:
        remaining = _first_fix(OF_VALUES + IF_NOTHING_ELSE, _with_input(facts, given, values.to(dtype)))
        undo = f"is {dtype_name(dtype)} as the loader gives it, which fits: remove the cast"
    if remaining:
        return fix
    return fix._replace(advice=f"{given.field.name} {undo}", advice_on_the_data=None)


def _with_input(facts: Facts, given: Given, tensor: Tensor) -> Facts:
    """Return the facts as they would be if the call had been given `tensor` in place of `given`."""
    inputs = []
    for each in facts.inputs:
        if each.tensor is given.tensor:
            each = each._replace(tensor=tensor)
        inputs.append(each)
    return facts._replace(inputs=inputs)


def _is_of_a_loss(facts: Facts) -> bool:
    return any(each.name == "target" for each in facts.inputs)


def with_fixes(finding: Finding, facts: Facts, fixes: Sequence[Fix], batch: Batch | None) -> Finding:
    """Return the finding with the faults as its headline, and with whether one sample or all have them."""
    given = fixes[0].given
    fault = fixes[0].fault
    for other in fixes[1:]:
        subject = "it" if other.given is given else _subject(facts, other.given)
        fault += f"; and {subject} {other.fault}"
    advice = "; also, ".join(fix.advice for fix in fixes)
    finding = amend(finding, problem=f"{_subject(facts, given)} {fault}", help=(advice,))
    return with_one_or_all(finding, fixes, fault, batch)


def _subject(facts: Facts, given: Given) -> str:
    """Return what a headline calls a tensor."""
    if given.field is not None and given.is_unchanged:
        return given.field.name
    if _is_of_a_loss(facts) and given.name in _OF_A_LOSS:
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
