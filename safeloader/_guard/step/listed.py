"""For a model that takes lists of samples, as a detector does: which sample each item is, and which one has failed."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence
from types import FrameType
from typing import Any

from torch import Tensor

from ..._core.history import Batch, sketch_among, tensors_in
from .. import compat
from .limits import frames_of
from .matching import row_of_single

_MOST_TRIED = 3  # of an item's tensors, to find it in the batch
_POSITION = re.compile(r"\b(?:at index|target|image|sample|item) (\d+)\b")


def _items(arguments: Sequence[Any]) -> list[list[Tensor]]:
    """Return for each row of the call the tensors of its items, in all the lists that are as long as the first."""
    lists = [each for each in arguments if isinstance(each, (list, tuple)) and each and tensors_in(each[0])]
    lists = [each for each in lists if len(each) == len(lists[0])]
    return [[tensor for item in items for tensor in tensors_in(item)] for items in zip(*lists)]


def rows_in(batch: Batch, arguments: Sequence[Any]) -> list[int | None]:
    """Return for each item of the call's lists its row in the batch. It is empty unless the batch holds such lists."""
    if all(field.single is None for field in batch.fields):
        return []
    found: list[int | None] = []
    for tensors in _items(arguments):
        rows = {row_of_single(batch, sketch_among(tensor, batch.fields)) for tensor in tensors[:_MOST_TRIED]}
        rows.discard(None)
        found.append(rows.pop() if len(rows) == 1 else None)
    return found


def failing_row(error: BaseException, arguments: Sequence[Any]) -> int | None:
    """Return the row of the call's lists that the model had come to, if the traceback's variables prove one."""
    items = _items(arguments)
    if len(items) < 2:
        return None
    owners = _Owners(items)
    frames = [frame for frame, _ in frames_of(error)]
    for frame in frames:
        row = _given_alone(frame, owners)
        if row is not None:
            return row
    for frame in frames:
        if frame.f_code.co_name == "_call_impl":  # a layer has failed that was given more than one sample
            break
        row = _held_in(frame, owners, items, str(error))
        if row is not None:
            return row
    return None


class _Owners:
    """The row that each tensor of the lists belongs to."""

    def __init__(self, items: list[list[Tensor]]) -> None:
        rows = collections.defaultdict(set)
        for row, tensors in enumerate(items):
            for tensor in tensors:
                rows[id(tensor)].add(row)
        self._rows = {key: each.pop() for key, each in rows.items() if len(each) == 1}

    def rows_of(self, value: Any) -> set[int | None]:
        """Return the rows of a variable's tensors, or of those that they view. None stands for any other tensor."""
        rows = set()
        for tensor in tensors_in(value):
            row = self._rows.get(id(tensor))
            if row is None:
                row = self._rows.get(id(compat.viewed(tensor)))
            rows.add(row)
        return rows


def _given_alone(frame: FrameType, owners: _Owners) -> int | None:
    """Return the row, if the function has been given the tensors of one row and no others."""
    code, variables = frame.f_code, frame.f_locals
    rows: set[int | None] = set()
    for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        rows |= owners.rows_of(variables.get(name))
    return rows.pop() if len(rows) == 1 else None


def _held_in(frame: FrameType, owners: _Owners, items: list[list[Tensor]], message: str) -> int | None:
    """Return the row at which a loop of this function has stopped.

    A loop that has ended leaves its variable at the last row, and a function may keep the first row to look at its
    device. So those two count only if the message bears them out.
    """
    held: set[int] = set()
    for value in frame.f_locals.values():
        rows = owners.rows_of(value) - {None}
        if len(rows) == 1:
            held.update(row for row in rows if row is not None)
    quoted = [row for row in held if _is_quoted(row, items, message)]
    if len(quoted) == 1:
        return quoted[0]
    midway = held - {0, len(items) - 1}
    return midway.pop() if len(midway) == 1 else None


def _is_quoted(row: int, items: list[list[Tensor]], message: str) -> bool:
    """Return True if the message gives the row's position, or the shape of a tensor that only this row has."""
    if _POSITION.findall(message) == [str(row)]:
        return True
    others = {tensor.shape for number, tensors in enumerate(items) if number != row for tensor in tensors}
    return any(tensor.shape not in others and str(tensor.shape) in message for tensor in items[row])
