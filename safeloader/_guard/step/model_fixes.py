"""The usual fixes for an input that a model's own code cannot take. `fixes.py` has their table."""

from __future__ import annotations

import math
import re

from torch import nn

from ..._core.sketch import INDICES
from ..._core.text import count, shape_text
from ..modules import children_of
from .facts import Facts, Fix, Given, readable_values, sizes_of
from .layer_fixes import channels_against, sides_text

_RESHAPES = re.compile(r"\.(?:view|reshape)\(")
_JOINS = re.compile(r"cat\w*\(|[+*]")


def nodes_from_one(facts: Facts) -> Fix | None:
    """Find a graph's edges that number its nodes from 1."""
    has_failed_on_indices = any(each.dtype in INDICES for each in (*facts.inputs, *facts.variables))
    if facts.call.layer is not None or not has_failed_on_indices:
        return None
    numbers_of_nodes = {each.shape[0] for each in facts.model_inputs if len(each.shape) > 1 and each.shape[0] > 2}
    for given in facts.model_inputs:
        if given.dtype not in INDICES or len(given.shape) != 2 or given.shape[0] != 2:
            continue
        edges = readable_values(given)
        if edges is None or int(edges.min()) != 1 or int(edges.max()) not in numbers_of_nodes:
            continue
        nodes = int(edges.max())
        fault = f"numbers the nodes from 1 to {nodes}, but {facts.name.spoken} is given {nodes} nodes (0..{nodes - 1})"
        return Fix(given, fault, "nodes count from 0, so subtract 1 from the edges of each graph")
    return None


def axis_from_a_tokenizer(facts: Facts) -> Fix | None:
    """Find tokens that have kept the axis which a tokenizer adds, where the model has failed in its own code."""
    for given in facts.model_inputs:
        has_the_axis = len(given.shape) == 3 and given.shape[1] == 1 and given.shape[2] > 1
        if given.name == "input_ids" and has_the_axis and facts.call.line:
            fault = f"has an axis of length 1: the batch is {shape_text(given.shape)}, where tokens are [batch, length]"
            advice = 'a tokenizer adds that axis under return_tensors="pt": use .squeeze(0) on each of its tensors'
            return Fix(given, fault, advice)
    return None


def _image_of_a_patch_embedding(facts: Facts) -> Given | None:
    """Return the images that a module was given, if it cuts them into patches and has failed in its own code."""
    module = facts.call.module
    if module is None or not facts.call.line or "patch_size" not in vars(module):
        return None
    if not facts.inputs or len(facts.inputs[0].shape) != 4:
        return None
    return facts.inputs[0]


def channels_of_a_patch_embedding(facts: Facts) -> Fix | None:
    """Find an image with other channels than a vision transformer checks for."""
    given = _image_of_a_patch_embedding(facts)
    if given is None or facts.call.module is None:
        return None
    wanted = sizes_of(facts.call.module).get("num_channels")
    if not isinstance(wanted, int):
        return None
    return channels_against(facts, given, "num_channels", wanted)


def size_of_a_patch_embedding(facts: Facts) -> Fix | None:
    """Find an image of another size than a vision transformer was built for."""
    given = _image_of_a_patch_embedding(facts)
    if given is None or facts.call.module is None:
        return None
    for setting, size in sizes_of(facts.call.module).items():
        if setting not in ("img_size", "image_size"):
            continue
        wanted = (size, size) if isinstance(size, int) else tuple(size)
        sides = tuple(given.shape[2:])
        if tuple(given.shape[1:3]) == wanted:  # then its channels are last
            return channels_against(facts, given, "num_channels", given.shape[-1])
        if sides != wanted:
            fault = f"is {sides_text(sides)}, but {facts.name.spoken} was built for {sides_text(wanted)}"
            return Fix(
                given, fault, f"resize the images to {sides_text(wanted)}, or build the model with their {setting}"
            )
    return None


def side_that_does_not_halve(facts: Facts) -> Fix | None:
    """Find a skip connection that differs from the upsampled map, because a side was odd when it was halved."""
    if not _JOINS.search(facts.call.line):
        return None
    for given in facts.model_inputs:
        maps = [each.shape for each in facts.variables if len(each.shape) == len(given.shape)]
        for axis in range(2, len(given.shape)):
            odd = _odd_half(given.shape[axis], [shape[axis] for shape in maps], facts.call.line)
            if odd is None:
                continue
            fault = f"is {sides_text(given.shape[2:])}, which the model cannot halve and double again"
            fault += f": a side comes to {odd}, which is odd, and {facts.name.spoken} then fails to join two maps"
            advice = "pad or resize the samples to sides that stay even at each halving, such as a multiple of 32"
            return Fix(given, fault, f"{advice}; or resize the upsampled map to its skip, with F.interpolate")
    return None


def _odd_half(side: int, sides_of_maps: list[int], line: str) -> int | None:
    """Return the odd number that `side` has come to, if the maps that a line joins show that it was then rounded."""
    for odd in sorted(_halves(side), reverse=True):
        if odd % 2 == 0 or odd == 1:
            continue
        is_rounded = any(other in (odd - 1, odd + 1, odd // 2, odd // 2 + 1) for other in sides_of_maps)
        may_be_unnamed = "cat" in line and len(sides_of_maps) == 1  # as in `skips.pop()`
        if is_rounded and (odd in sides_of_maps or may_be_unnamed):
            return odd
    return None


def _halves(side: int) -> set[int]:
    """Return what a side comes to when it is halved again and again, rounded either way."""
    steps = [2**halvings for halvings in range(side.bit_length())]
    return {side // step for step in steps} | {-(-side // step) for step in steps}


def size_before_a_linear_layer(facts: Facts) -> Fix | None:
    """Find feature maps that a `view` cannot cut into rows for any linear layer of the module."""
    module = facts.call.module
    if module is None or len(facts.variables) != 1 or not _RESHAPES.search(facts.call.line):
        return None
    given = facts.variables[0]
    parts = [part for child in children_of(module) for part in (child, *children_of(child))]
    linear = next((part for part in parts if isinstance(part, nn.Linear)), None)
    if linear is None or len(given.shape) != 4 or not linear.in_features:
        return None
    features = math.prod(given.shape[1:])
    if features == linear.in_features or not _names_the_number(facts.call.line, linear.in_features):
        return None
    fault = (
        f"has {count(features, 'value')} for each sample, but {facts.name.spoken} was built for {linear.in_features}"
    )
    advice = (
        f"resize the samples to the size that the model was made for; or use .flatten(1) and in_features={features}"
    )
    return Fix(given, fault, advice)


def _names_the_number(line: str, number: int) -> bool:
    """Return True if the line has the number, or a product such as `16 * 5 * 5` that comes to it."""
    products = re.findall(r"\b\d+(?:\s*\*\s*\d+)*", line)
    return any(math.prod(map(int, product.split("*"))) == number for product in products)
