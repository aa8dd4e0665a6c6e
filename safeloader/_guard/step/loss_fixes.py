"""The usual fixes for an output and a target that one of torch's losses cannot take. `fixes.py` has their table."""

from __future__ import annotations

import torch
from torch import Size

from ..._core.fields import dtype_name
from ..._core.text import count, shape_text
from .facts import Facts, Fix, Given, readable_values
from .layer_fixes import advice_to_cast, sides_text

# A loss module calls the function of the same name.
_OF_CLASSES = ("cross_entropy", "nll_loss")
_BINARY = ("binary_cross_entropy", "binary_cross_entropy_with_logits")
_ELEMENTWISE = (*_BINARY, "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
_CLASS_NUMBERS = (torch.int64, torch.uint8)


def _pair(facts: Facts, functions: tuple[str, ...]) -> tuple[Given, Given] | None:
    """Return the output and the target, if one of these losses has failed."""
    by_name = {given.name: given for given in facts.inputs}
    if facts.call.function not in functions or not {"input", "target"} <= by_name.keys():
        return None
    return by_name["input"], by_name["target"]


def _shape_of_labels(output: Given) -> tuple[int, ...]:
    """Return the shape that class numbers have for this output, which has its classes on axis 1."""
    return (*output.shape[:1], *output.shape[2:])


def _holds_whole_numbers(given: Given) -> bool:
    values = readable_values(given)
    return values is not None and bool((values == values.long()).all())


def _is_one_hot(given: Given, axis: int) -> bool:
    values = readable_values(given)
    if values is None or given.shape[axis] < 2:
        return False
    return bool(((values == 0) | (values == 1)).all() and (values.sum(axis) == 1).all())


def _squeezed(shape: Size | tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def _against(facts: Facts, output: Given, target: Given) -> str:
    return f"{facts.name.spoken} gets {shape_text(target.shape)} against an output of {shape_text(output.shape)}"


# Losses that take class numbers


def dtype_of_class_numbers(facts: Facts) -> Fix | None:
    """Find class numbers that are not int64."""
    pair = _pair(facts, _OF_CLASSES)
    if pair is None:
        return None
    output, target = pair
    if target.dtype in _CLASS_NUMBERS or len(output.shape) < 2 or output.shape == target.shape:
        return None
    if _squeezed(target.shape) != _squeezed(_shape_of_labels(output)):
        return None
    advice = "cast it with .long()"
    if not _holds_whole_numbers(target):
        advice = "its values are not whole: if ToTensor has scaled a mask, read that unscaled and use .long()"
        advice += "; to predict amounts, use MSELoss"
    return Fix(target, f"is {dtype_name(target.dtype)}, but {facts.name.spoken} takes class numbers as int64", advice)


def output_and_target_swapped(facts: Facts) -> Fix | None:
    """Find the labels in the place of the scores, and the scores in theirs."""
    pair = _pair(facts, _OF_CLASSES)
    if pair is None:
        return None
    first, second = pair
    if first.dtype.is_floating_point or not second.dtype.is_floating_point or first.shape != _shape_of_labels(second):
        return None
    if len(second.shape) < 2:
        return None
    fault = f"holds class numbers, but {facts.name.spoken} takes the scores first and the target second"
    return Fix(first._replace(name="first", field=None), fault, "swap the two arguments")


def predictions_for_scores(facts: Facts) -> Fix | None:
    """Find predicted classes in the place of the scores that they were chosen by."""
    pair = _pair(facts, _OF_CLASSES)
    if pair is None:
        return None
    output, target = pair
    if output.dtype is not torch.int64 or output.shape != target.shape:
        return None
    fault = f"holds class numbers, but {facts.name.spoken} takes a score for each class"
    return Fix(output, fault, "give the loss the scores, without argmax or max")


def _class_weights(facts: Facts) -> tuple[Given, Given] | None:
    """Return the output and the weights of its classes, if the loss was given any."""
    pair = _pair(facts, _OF_CLASSES)
    weights = [given for given in facts.inputs if given.name == "weight"]
    if pair is None or not weights or len(pair[0].shape) < 2:
        return None
    return pair[0], weights[0]


def number_of_class_weights(facts: Facts) -> Fix | None:
    """Find weights that are not one for each class."""
    pair = _class_weights(facts)
    if pair is None:
        return None
    output, weights = pair
    classes = output.shape[1]
    if weights.shape == (classes,):
        return None
    fault = f"is {shape_text(weights.shape)}, but the model's output has {count(classes, 'score')} on axis 1"
    return Fix(weights, fault, "give one weight for each class, and the head one output for each")


def dtype_of_class_weights(facts: Facts) -> Fix | None:
    """Find weights of float64, as NumPy and scikit-learn compute them, or of integers."""
    pair = _class_weights(facts)
    if pair is None:
        return None
    output, weights = pair
    if output.dtype is not torch.float32 or weights.dtype not in (torch.float64, torch.int64):
        return None
    fault = f"is {dtype_name(weights.dtype)}, but the model's output is float32"
    return Fix(weights, fault, advice_to_cast(weights.dtype, output.dtype))


def flattened_one_hot(facts: Facts) -> Fix | None:
    """Find a one-hot target that has been flattened for the loss, as the models of transformers do."""
    pair = _pair(facts, _OF_CLASSES)
    if pair is None:
        return None
    output, target = pair
    if len(output.shape) != 2 or target.shape != (output.shape.numel(),) or output.shape[1] < 2:
        return None
    if target.field is None or target.field.tensor_type is None or target.field.tensor_type[1] != output.shape:
        return None
    fault = f"has {output.shape[1]} values for each sample, but {facts.name.spoken} takes one class number"
    advice = "if it is one-hot, use .argmax(-1); if a sample has several classes, use BCEWithLogitsLoss on .float()"
    return Fix(target, fault, advice)


def axis_of_class_numbers(facts: Facts) -> Fix | None:
    """Find class numbers that have kept an axis of length 1."""
    pair = _pair(facts, _OF_CLASSES)
    if pair is None:
        return None
    output, target = pair
    wanted = _shape_of_labels(output)
    if output.shape == target.shape and target.dtype.is_floating_point:  # these are probabilities
        return None
    for axis in range(1, len(target.shape)):
        if target.shape[axis] == 1 and (*target.shape[:axis], *target.shape[axis + 1 :]) == wanted:
            fault = f"has an axis too many: the batch is {shape_text(target.shape)}"
            fault += f", but {facts.name.spoken} takes {shape_text(wanted)}"
            return Fix(target, fault, f"drop that axis, with .squeeze({axis}) on the batch")
    return None


def one_hot_for_class_numbers(facts: Facts) -> Fix | None:
    """Find a target with a value for each class, where the loss takes the number of one."""
    pair = _pair(facts, _OF_CLASSES)
    if pair is None or len(pair[0].shape) < 2:
        return None
    output, target = pair
    takes_probabilities = facts.call.function == "cross_entropy"
    if takes_probabilities and output.shape == target.shape and target.dtype.is_floating_point:
        return None
    for axis in (1, len(target.shape) - 1):
        if len(target.shape) != len(output.shape) or target.shape[axis] == 1:
            continue
        if (*target.shape[:axis], *target.shape[axis + 1 :]) != _shape_of_labels(output):
            continue
        takes = f"but {facts.name.spoken} takes class numbers, as {shape_text(_shape_of_labels(output))}"
        if _is_one_hot(target, axis):
            advice = f"turn it into class numbers, with .argmax({axis})"
            if target.shape[axis] != output.shape[1]:
                advice += f", and give the head {target.shape[axis]} outputs"
            return Fix(target, f"is one-hot, {takes}", advice)
        advice = "if a sample has several classes, use BCEWithLogitsLoss on .float(); if one, give its number"
        if len(target.shape) == 4:
            advice = "if the mask is a colour image, map each colour to a class number, or read one channel of it"
        return Fix(target, f"has {target.shape[axis]} values on axis {axis}, {takes}", advice)
    return None


def classes_on_the_last_axis(facts: Facts) -> Fix | None:
    """Find scores that have their classes last, as those of a sequence have."""
    pair = _pair(facts, _OF_CLASSES)
    if pair is None:
        return None
    output, target = pair
    if len(output.shape) < 3 or output.shape[:-1] != target.shape or _shape_of_labels(output) == target.shape:
        return None
    advice = "move them there, with output.movedim(-1, 1)"
    return Fix(output, f"has its classes last, but {facts.name.spoken} takes them on axis 1", advice)


def one_output_for_each_step(facts: Facts) -> Fix | None:
    """Find an output for each step or pixel, where each sample has one label."""
    pair = _pair(facts, _OF_CLASSES)
    if pair is None:
        return None
    output, target = pair
    if len(output.shape) < 3 or target.shape != output.shape[:1]:
        return None
    advice = "reduce it to [batch, classes]: take the last step with [:, -1], or pool over the steps or pixels"
    if output.shape[2:].numel() == 1:
        advice = "drop its axes of length 1, with .flatten(1)"
    elif output.shape[1] == 1 and len(output.shape) == 3:
        advice = "drop its axis of length 1, with .squeeze(1)"
    return Fix(output, f"is {shape_text(output.shape)}, but {facts.name.spoken} gets one label for each sample", advice)


# Losses that compare value with value


def dtype_of_a_binary_target(facts: Facts) -> Fix | None:
    """Find a target of integers for a binary loss, or one of float64 for that which takes probabilities."""
    pair = _pair(facts, _BINARY)
    if pair is None:
        return None
    output, target = pair
    is_refused = not target.dtype.is_floating_point
    if facts.call.function == "binary_cross_entropy" and target.dtype is torch.float64:
        is_refused = output.dtype is not torch.float64
    if not is_refused or not output.dtype.is_floating_point or output.shape.numel() != target.shape.numel():
        return None
    fault = f"is {dtype_name(target.dtype)}, but {facts.name.spoken} takes a target of {dtype_name(output.dtype)}"
    return Fix(target, fault, advice_to_cast(target.dtype, output.dtype))


def _is_refused_for_its_shape(facts: Facts, output: Given, target: Given) -> bool:
    """Return True if the loss cannot pair the two. A binary loss takes equal shapes, and the others broadcast."""
    if facts.call.function in _BINARY:
        return output.shape != target.shape
    return any(1 not in pair and pair[0] != pair[1] for pair in zip(output.shape[::-1], target.shape[::-1]))


def axis_of_a_target(facts: Facts) -> Fix | None:
    """Find an output and a target that differ only in an axis of length 1."""
    pair = _pair(facts, _ELEMENTWISE)
    if pair is None or not _is_refused_for_its_shape(facts, *pair):
        return None
    output, target = pair
    if _squeezed(output.shape) != _squeezed(target.shape) or abs(len(output.shape) - len(target.shape)) != 1:
        return None
    axis = next((axis for axis, (one, other) in enumerate(zip(output.shape, target.shape)) if one != other), None)
    if axis is None:
        axis = min(len(output.shape), len(target.shape))
    if len(target.shape) < len(output.shape):
        advice = f"add the axis, with .unsqueeze({axis}) on the batch's target"
        return Fix(target, f"lacks an axis: {_against(facts, output, target)}", advice)
    advice = f"drop the axis, with .squeeze({axis}) on the batch's target"
    return Fix(target, f"has an axis too many: {_against(facts, output, target)}", advice)


def class_numbers_for_one_hot(facts: Facts) -> Fix | None:
    """Find one value for each sample, where the loss takes one for each output."""
    pair = _pair(facts, _ELEMENTWISE)
    if pair is None or not _is_refused_for_its_shape(facts, *pair):
        return None
    output, target = pair
    if len(output.shape) < 2 or output.shape[1] == 1 or _squeezed(target.shape) != _squeezed(_shape_of_labels(output)):
        return None
    outputs = output.shape[1]
    advice = "give the head 1 output, and the target the same shape"
    if _holds_whole_numbers(target):
        advice = f"for one class out of {outputs}, use CrossEntropyLoss on int64 labels"
        advice += f", or F.one_hot(target, {outputs}).float(); for yes or no, give the head 1 output"
    return Fix(target, f"has one value where the model gives {outputs}: {_against(facts, output, target)}", advice)


def logits_for_probabilities(facts: Facts) -> Fix | None:
    """Find logits in the binary loss that takes probabilities."""
    pair = _pair(facts, ("binary_cross_entropy",))
    if pair is None:
        return None
    values = readable_values(pair[0])
    if values is None or not ((values < 0) | (values > 1)).any():
        return None
    fault = f"has values outside 0..1, but {facts.name.spoken} takes probabilities"
    return Fix(pair[0], fault, "use BCEWithLogitsLoss, or end the model with a sigmoid")


# Either kind


def size_of_the_output(facts: Facts) -> Fix | None:
    """Find an output with other rows, sides or columns than its target."""
    pair = _pair(facts, (*_OF_CLASSES, *_ELEMENTWISE))
    if pair is None or not pair[0].shape or not pair[1].shape:
        return None
    output, target = pair
    if facts.call.function in _OF_CLASSES:
        has_a_target_of_its_rank = len(output.shape) > 1 and len(target.shape) == len(output.shape) - 1
    else:
        has_a_target_of_its_rank = len(target.shape) == len(output.shape) and _is_refused_for_its_shape(facts, *pair)
    if not has_a_target_of_its_rank:
        return None

    if output.shape[0] != target.shape[0]:
        fault = f"has {count(output.shape[0], 'row')}, but {facts.name.spoken} gets {count(target.shape[0], 'target')}"
        advice = (
            "keep the batch on the first axis: .view(-1, n) moves it if the input's size is not what n was made for"
        )
        advice += ", so use .flatten(1); of a recurrent layer, take output[:, -1] with batch_first=True"
        if target.shape[0] != facts.batch_size:
            advice = "flatten or cut the output and the target alike"
        return Fix(output, fault, advice)
    sides = tuple(output.shape[2:])
    target_sides = tuple(target.shape[-len(sides) :])
    if len(sides) > 1 and sides != target_sides and sorted(output.shape) != sorted(target.shape):
        fault = f"is {sides_text(sides)}, but {facts.name.spoken} gets a target of {sides_text(target_sides)}"
        return Fix(output, fault, "resize the target with its image, or the output with F.interpolate(size=...)")
    if len(output.shape) == len(target.shape) == 2:
        fault = f"has {count(output.shape[1], 'column')}, but {facts.name.spoken} gets a target with {target.shape[1]}"
        return Fix(output, fault, f"give the head {count(target.shape[1], 'output')}")
    return None
