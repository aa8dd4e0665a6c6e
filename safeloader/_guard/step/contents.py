"""The fields of the batch on which a step has failed, and which of them a tensor has come from.

The history keeps no batch alive, and knows only its first tensors. So the batch is looked for among the program's
variables, and the history's record serves where the program has let go of it.
"""

from __future__ import annotations

import inspect
import sys
import traceback
from collections.abc import Collection, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Size, Tensor

from ..._core.fields import FieldPath, children, family, field_name, is_a_graph, leaves
from ..._core.history import Batch, Field, named_tensors
from ..._core.sketch import Sketch, sketch_of
from .. import compat
from ..stack import is_plumbing

_OWN_REFERENCES = 3  # to a frame's copy of its variables: the frame's, ours, and that of `getrefcount`


class BatchField(NamedTuple):
    """One field of a batch."""

    path: FieldPath
    value: Any  # None if it is gone
    record: Field | None

    @property
    def name(self) -> str:
        return field_name(self.path, "batch")

    @property
    def tensor_type(self) -> tuple[torch.dtype, Size] | None:
        """Its dtype and shape, or None if it is no tensor."""
        if isinstance(self.value, Tensor) and not self.value.is_nested:
            return self.value.dtype, self.value.shape
        if self.record is not None and self.record.sketch is not None:
            return self.record.sketch.dtype, self.record.shape
        return None


def fields_of(batch: Batch, error: BaseException, in_use: Collection[Tensor]) -> list[BatchField]:
    """Return the fields of the batch. `in_use` are the tensors that the calls which have failed were given."""
    used = set(map(id, in_use))
    for value in _variables(error):
        if _is_the_batch(value, batch, used):
            records = {field.path: field for field in batch.fields}
            found = leaves(value, bounded=True, samples=batch.sample_count, children_of=_children_but_texts)
            return [BatchField(path, leaf, records.get(path)) for path, leaf in found if leaf is not None]
    return [BatchField(field.path, field.tensor(), field) for field in batch.fields]


def _children_but_texts(path: FieldPath, value: Any) -> dict[Any, Any] | None:
    """Return what a container holds. The list that a collate makes of the samples' texts is one field."""
    if isinstance(value, (list, tuple)) and all(isinstance(item, str) for item in value):
        return None
    return children(value)


def _is_the_batch(value: Any, batch: Batch, used: set[int]) -> bool:
    """Return True for the batch itself, or for a mapping like it, as after a move to a device, that is in use."""
    if not batch.fields:  # the history does not look inside a graph
        return is_a_graph(value) and any(id(leaf) in used for _, leaf in leaves(value, bounded=True))
    if family(value) not in ("mapping", "sequence", "dataclass"):
        return False
    tensors = named_tensors(value)
    if [(path, tensor.shape) for path, tensor in tensors] != [(field.path, field.shape) for field in batch.fields]:
        return False
    if all(tensor is field.tensor() for (_, tensor), field in zip(tensors, batch.fields)):
        return True
    return family(value) == "mapping" and any(id(leaf) in used for _, leaf in leaves(value, bounded=True))


def _variables(error: BaseException) -> Iterator[Any]:
    """Yield the variables of the frames that the exception has left, and of those that it has yet to leave."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames:
        return
    callers = [frame for frame, _ in traceback.walk_stack(frames[0])][1:]
    for frame in (*reversed(callers), *frames):
        if not is_plumbing(frame):
            yield from _values_in(frame)


def _values_in(frame: FrameType) -> list[Any]:
    """Return the values of a frame's variables.

    Before Python 3.13, a function keeps the copy that `f_locals` makes, which would keep this batch alive for as long
    as the loop runs. So that copy is emptied, unless the program holds it too, from a call of `locals`, or a
    debugger may write it back.
    """
    variables = frame.f_locals
    values = list(variables.values())
    is_a_copy = type(variables) is dict and bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)
    if is_a_copy and frame.f_trace is None and sys.getrefcount(variables) <= _OWN_REFERENCES:
        for name in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars):
            variables.pop(name, None)
    return values


def source_of(tensor: Tensor, fields: Sequence[BatchField], can_read: bool) -> BatchField | None:
    """Return the field that the tensor is, or views, or is a copy or a cast of. None unless that is certain."""
    for candidate in (tensor, compat.viewed(tensor)):
        same = [field for field in fields if candidate is not None and field.value is candidate]
        if same:
            return same[0]
    if not can_read or tensor.grad_fn is not None or not compat.has_values(tensor):
        return None
    equal = [field for field in fields if _has_the_values_of(compat.plain(tensor), field)]
    if len(equal) != 1:
        return None
    return equal[0]


def _has_the_values_of(tensor: Tensor, field: BatchField) -> bool:
    if field.tensor_type is None or field.tensor_type[1].numel() != tensor.numel():
        return False
    kept = _sketch(field)
    if kept is None or kept.values is None or tensor.is_complex():
        return False
    given: Tensor | None = tensor
    if not kept.is_whole:
        given = sketch_of(tensor.reshape(kept.shape)).values
    if given is None or given.numel() != kept.values.numel() or not given.numel():
        return False
    given = given.cpu().flatten()
    expected = kept.values.cpu().flatten()
    if given.is_floating_point():  # the loop may have rounded them
        expected = expected.to(given.dtype)
    is_constant = bool((given == given[0]).all())  # then the loop may as well have made it
    return not is_constant and torch.equal(given.double().nan_to_num(), expected.double().nan_to_num())


def _sketch(field: BatchField) -> Sketch | None:
    """Return all the values of a field that is still there, or else what the history has kept of it."""
    value = field.value
    if isinstance(value, Tensor) and compat.has_values(value) and not value.is_complex():
        return Sketch(value.shape, value.dtype, compat.plain(value), is_whole=True)
    if field.record is None:
        return None
    return field.record.sketch
