"""Which label each tensor of a tracked call has. It keeps none of them alive."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .. import compat
from .labels import LEARNED, LOST, MIXED, Kind, Label, axis_of, inner


class _Written(NamedTuple):
    """Samples were written into a storage through a view, which the other views of it know nothing of."""

    time: int
    label: Label  # its steps count elements of the storage
    offsets: dict[int, int]  # while it is filled one sample at a time: where each begins


class LabelTable:
    def __init__(self, size: int) -> None:
        self._size, self._clock = size, itertools.count()
        self._labels: Any = WeakIdKeyDictionary()
        self._latest: Any = WeakIdKeyDictionary()  # by storage
        self._written: Any = WeakIdKeyDictionary()

    def __setitem__(self, tensor: torch.Tensor, label: Label) -> None:
        self._labels[tensor] = entry = label, next(self._clock)
        if compat.has_storage(tensor):
            self._latest[tensor.untyped_storage()] = _form(tensor), entry

    def _entry(self, tensor: torch.Tensor) -> tuple[Label, int] | None:
        """A subclass, such as MONAI's, wraps each result in a new object."""
        entry: tuple[Label, int] | None = self._labels.get(tensor)
        if entry is None and type(tensor) is not nn.Parameter and compat.has_storage(tensor):
            form, entry = self._latest.get(tensor.untyped_storage(), (None, None))
            return entry if form == _form(tensor) else None
        return entry

    def knows(self, tensor: torch.Tensor) -> bool:
        return self._entry(tensor) is not None or isinstance(tensor, nn.Parameter)

    def get(self, tensor: torch.Tensor) -> Label:
        label: Label
        label, time = self._entry(tensor) or (LEARNED if isinstance(tensor, nn.Parameter) else LOST, -1)
        if label.kind is not Kind.BATCH and len(self._written) and compat.has_storage(tensor):
            written = self._written.get(tensor.untyped_storage())
            if written is not None and written.time > time:
                return self._seen_through(tensor, written.label)
        return label

    def write(self, tensor: torch.Tensor, label: Label) -> None:
        """For the result of an op in place."""
        if label.kind > Kind.LEARNED and self.get(tensor).kind is not Kind.BATCH and compat.has_storage(tensor):
            storage = tensor.untyped_storage()
            offsets = self._written[storage].offsets if storage in self._written else {}
            self._written[storage] = _Written(next(self._clock), self._stored(tensor, label, offsets), offsets)
        self[tensor] = label

    def _stored(self, tensor: torch.Tensor, label: Label, offsets: dict[int, int]) -> Label:
        if label.kind is Kind.ONE:
            offsets.setdefault(min(label.steps), int(tensor.storage_offset()))
            stride = offsets.get(1, 0) - offsets.get(0, 0)
            if stride > 0 and offsets == {each: offsets.get(0, 0) + each * stride for each in range(self._size)}:
                return Label(Kind.BATCH, frozenset({stride}), learned=label.learned, likeliest=stride)
            return label if len(offsets) == 1 else MIXED
        if label.kind is not Kind.BATCH:
            return label
        shape = tensor.shape
        axes = {step: axis_of(shape, step, self._size) for step in label.steps}
        strides = {
            step: step // inner(shape, axis) * tensor.stride(axis) for step, axis in axes.items() if axis is not None
        }
        return _with_steps(label, strides)

    def _seen_through(self, tensor: torch.Tensor, stored: Label) -> Label:
        if stored.kind is not Kind.BATCH:
            return stored if stored.kind is not Kind.ONE else stored._replace(assumed=True)
        steps = {
            stride: stride // own * inner(tensor.shape, axis)
            for stride in stored.steps
            for axis, (own, length) in enumerate(zip(tensor.stride(), tensor.shape))
            if own and stride % own == 0 and own * length % (stride * self._size) == 0
        }
        return _with_steps(stored, steps)


def _with_steps(label: Label, steps: dict[int, int]) -> Label:
    likeliest = steps.get(label.likeliest)
    return label._replace(steps=frozenset(steps.values()), likeliest=likeliest) if likeliest else LOST


def _form(tensor: torch.Tensor) -> Any:
    return tensor.shape, tensor.stride(), tensor.storage_offset()
