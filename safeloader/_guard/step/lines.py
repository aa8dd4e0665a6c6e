"""The facts of a failed step as the lines `layer`, `got` and `also` of its message. They are always few."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.fields import dtype_name
from ..._core.findings import Finding, amend
from ..._core.summary import FieldSummary, summarize
from ..._core.text import count, shape_text
from .. import compat
from .contents import BatchField
from .facts import Facts, Given, sizes_of

_MOST_INPUTS = 4
_MOST_OTHERS = 4
_MOST_FRACTIONS = 3
_MOST_NAMES = 3  # in a line that stands for several fields
_MOST_JOINED = 4_000_000  # values of the tensors of one line
_POSITION = re.compile(r"\[\d+\](?=(?:\[[^\d][^\]]*\]|\.\w+)*$)")  # the last in a name, as in `targets[3]['boxes']`


class _Item(NamedTuple):
    """A tensor, or another field, that a message shows."""

    name: str
    dtype: str  # for what is no tensor, its whole description
    shape: tuple[int, ...] | None = None
    values: Tensor | None = None  # None if they cannot be read


def with_facts(finding: Finding, facts: Facts) -> Finding:
    """Return the finding with what the layer was built for, what it got, and the other fields of the batch."""
    given = _without_repeats([*facts.variables, *facts.inputs])
    inputs = [_item_of_input(each, facts, is_alone=len(given) == 1) for each in given]

    shown = {each.field.path for each in given if each.field is not None and each.is_unchanged}
    others = [_item_of_field(field, facts) for field in facts.fields if field.path not in shown]
    others = _changed_model_inputs(facts, given) + others
    return amend(
        finding,
        built=_built(facts),
        inputs=_lines(inputs, _MOST_INPUTS, facts),
        other_fields=_lines(others, _MOST_OTHERS, facts),
    )


def _built(facts: Facts) -> str | None:
    """Return the layer with its sizes, such as "encoder.0, Conv2d(in_channels=3, out_channels=16)"."""
    module = facts.call.module
    if module is None:
        return facts.call.function
    kind = type(module).__name__
    text = kind
    sizes = ", ".join(f"{name}={value}" for name, value in sizes_of(module).items())
    if sizes:
        text += f"({sizes})"
    if facts.name.layer != kind:
        text = f"{facts.name.layer}, {text}"
    if facts.call.layer is None and facts.call.function is not None:
        return f"{facts.call.function} in {text}"
    return text


def _without_repeats(given: Sequence[Given]) -> list[Given]:
    """Return each tensor once. One whose name a variable has taken over is called the argument."""
    kept: list[Given] = []
    for each in given:
        if any(each.tensor is other.tensor for other in kept):
            continue
        if any(each.name == other.name for other in kept):
            each = each._replace(name=f"argument {each.name}")
        kept.append(each)
    return kept


def _changed_model_inputs(facts: Facts, shown: Sequence[Given]) -> list[_Item]:
    """Return the model's inputs that no other line describes, as when the loop has resized them."""
    known = {field.tensor_type for field in facts.fields} | {(each.dtype, each.shape) for each in shown}
    changed = [each for each in facts.model_inputs if (each.dtype, each.shape) not in known]
    return [_item(f"the model's {each.name}", each.tensor, facts.can_read) for each in changed]


def _item_of_input(given: Given, facts: Facts, is_alone: bool) -> _Item:
    if given.field is None:
        name = given.name
    elif not given.is_unchanged:
        name = f"{given.name}, from {given.field.name}"
    elif is_alone:
        name = given.field.name
    else:
        name = f"{given.name} = {given.field.name}"
    return _item(name, given.tensor, facts.can_read)


def _item_of_field(field: BatchField, facts: Facts) -> _Item:
    if isinstance(field.value, (list, tuple)) and field.value and isinstance(field.value[0], str):
        return _Item(field.name, f"a sequence of {count(len(field.value), 'string')}")
    if field.tensor_type is None:
        return _Item(field.name, summarize(field.value).type_text)
    if isinstance(field.value, Tensor):
        return _item(field.name, field.value, facts.can_read or field.value.is_cpu)
    dtype, shape = field.tensor_type
    assert field.record is not None and field.record.sketch is not None
    sketch = field.record.sketch
    if sketch.is_whole and sketch.values is not None:
        return _item(field.name, sketch.values, facts.can_read or sketch.values.is_cpu)
    return _Item(field.name, dtype_name(dtype), tuple(shape))


def _item(name: str, tensor: Tensor, can_read: bool) -> _Item:
    item = _Item(name, dtype_name(tensor.dtype), tuple(tensor.shape))
    if can_read and compat.has_values(tensor):
        return item._replace(values=compat.plain(tensor))
    return item


def _lines(items: Sequence[_Item], most: int, facts: Facts) -> tuple[str, ...]:
    """Return at most so many lines. Where the items are more, those of a list, and then those of a type, share one."""
    groups = [[item] for item in items]
    if len(groups) > most:
        groups = _by_list(items, facts.batch_size)
    if len(groups) > most:
        groups = _by_type(groups)
    if len(groups) <= most:
        return tuple(map(_line, groups))
    rest = [item for group in groups[most - 1 :] for item in group]
    return (*map(_line, groups[: most - 1]), _names(rest))


def _by_list(items: Sequence[_Item], batch_size: int | None) -> list[list[_Item]]:
    """Put together the tensors of a list that has an item for each sample, under a name such as `batch[i]['boxes']`."""
    lists = collections.defaultdict(list)
    for item in items:
        argument = item.name.partition(" = ")[0]
        lists[_POSITION.sub("[i]", argument)].append(item)
    groups = []
    for name, members in lists.items():
        if len(members) > 1 and batch_size in (None, len(members)):
            fields = {_POSITION.sub("[i]", member.name.partition(" = ")[2]) for member in members}
            if len(fields) == 1 and fields != {""}:
                name += f" = {fields.pop()}"
            groups.append([member._replace(name=name) for member in members])
        else:
            groups += [[member] for member in members]
    return groups


def _by_type(groups: Sequence[list[_Item]]) -> list[list[_Item]]:
    """Put together the groups of one dtype and shape, so that the odd one among many has a line of its own."""
    by_type = collections.defaultdict(list)
    for group in groups:
        by_type[_types(group)].extend(group)
    return list(by_type.values())


def _line(group: Sequence[_Item]) -> str:
    return "  ".join(filter(None, [_names(group), _types(group), _values(group)]))


def _names(group: Sequence[_Item]) -> str:
    names = list(dict.fromkeys(item.name for item in group))
    text = ", ".join(names[:_MOST_NAMES])
    if len(names) > _MOST_NAMES:
        text += f" and {len(names) - _MOST_NAMES} more"
    return text


def _types(group: Sequence[_Item]) -> str:
    """Return the types of some items, such as "float32[1..5, 4] or float32[0]"."""
    shapes = collections.defaultdict(list)
    texts = []
    for item in group:
        if item.shape is None:
            texts.append(item.dtype)
        else:
            shapes[item.dtype, len(item.shape)].append(item.shape)
    for (dtype, _), alike in shapes.items():
        texts.append(dtype + shape_text([_span(lengths) for lengths in zip(*alike)]))
    return " or ".join(dict.fromkeys(texts))


def _span(lengths: Sequence[int]) -> str:
    if min(lengths) == max(lengths):
        return str(lengths[0])
    return f"{min(lengths)}..{max(lengths)}"


def _values(group: Sequence[_Item]) -> str:
    tensors = [item.values for item in group if item.values is not None]
    if len(tensors) < len(group):
        return ""
    if len(tensors) == 1:
        return _values_text(summarize(tensors[0], batched=True))
    if len({tensor.dtype for tensor in tensors}) > 1 or sum(tensor.numel() for tensor in tensors) > _MOST_JOINED:
        return ""
    return _values_text(summarize(torch.cat([tensor.cpu().flatten() for tensor in tensors])))


def _values_text(summary: FieldSummary) -> str:
    """Return the values in words. Those of a small batch of outputs are few, but only their range tells anything."""
    if not summary.are_whole_numbers and len(summary.distinct) > _MOST_FRACTIONS:
        summary = dataclasses.replace(summary, distinct=())
    return summary.values_text
