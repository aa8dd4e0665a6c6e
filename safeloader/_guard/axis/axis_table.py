"""The `BatchAxis` of each tensor in a tracked call, also of those that were filled in place through a view."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .. import compat
from .batch_axis import LEARNED, LOST, MIXED, BatchAxis, Kind, axis_holding, elements_after, with_spacings


class _Record(NamedTuple):
    """What was last said of one tensor, and when."""

    batch_axis: BatchAxis
    time: int


class _Write(NamedTuple):
    """Samples that were written into a storage through a view, which the other views of it know nothing of."""

    batch_axis: BatchAxis  # it has strides in place of spacings: they count elements of the storage
    time: int
    offsets: dict[int, int]  # while the storage is filled one sample at a time: where each sample begins


_UNRECORDED_PARAMETER = _Record(LEARNED, -1)
_UNRECORDED_TENSOR = _Record(LOST, -1)


class AxisTable:
    """Maps each tensor of one call to its `BatchAxis`. It keeps no tensor alive."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._clock = itertools.count()
        self._by_tensor: Any = WeakIdKeyDictionary()
        self._by_storage: Any = WeakIdKeyDictionary()  # the geometry and the record of its latest tensor
        self._writes: Any = WeakIdKeyDictionary()  # by storage

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return self._record_of(tensor) is not None or isinstance(tensor, nn.Parameter)

    def __setitem__(self, tensor: torch.Tensor, batch_axis: BatchAxis) -> None:
        record = _Record(batch_axis, next(self._clock))
        self._by_tensor[tensor] = record
        if compat.has_storage(tensor):
            self._by_storage[tensor.untyped_storage()] = _geometry(tensor), record

    def __getitem__(self, tensor: torch.Tensor) -> BatchAxis:
        """Return where the batch is in the tensor. One that is not on record is `LEARNED` or `LOST`."""
        record = self._record_of(tensor)
        if record is None:
            record = _UNRECORDED_PARAMETER if isinstance(tensor, nn.Parameter) else _UNRECORDED_TENSOR
        if record.batch_axis.is_batch or not len(self._writes) or not compat.has_storage(tensor):
            return record.batch_axis
        write = self._writes.get(tensor.untyped_storage())
        if write is not None and write.time > record.time:
            return self._in_view(tensor, write.batch_axis)
        return record.batch_axis

    def write(self, tensor: torch.Tensor, batch_axis: BatchAxis) -> None:
        """Record the result of an op in place, for this tensor and for the other views of its storage."""
        may_hold_samples = batch_axis.kind > Kind.LEARNED
        if may_hold_samples and not self[tensor].is_batch and compat.has_storage(tensor):
            storage = tensor.untyped_storage()
            offsets = {}
            if storage in self._writes:
                offsets = self._writes[storage].offsets
            self._writes[storage] = _Write(self._in_storage(tensor, batch_axis, offsets), next(self._clock), offsets)
        self[tensor] = batch_axis

    def _record_of(self, tensor: torch.Tensor) -> _Record | None:
        """Return the record of the tensor, or of another object for the same memory.

        A subclass, such as MONAI's, wraps each result in a new object.
        """
        record: _Record | None = self._by_tensor.get(tensor)
        if record is not None or type(tensor) is nn.Parameter or not compat.has_storage(tensor):
            return record
        latest: tuple[object, _Record | None] = self._by_storage.get(tensor.untyped_storage(), (None, None))
        geometry, record = latest
        if geometry != _geometry(tensor):
            return None
        return record

    def _in_storage(self, view: torch.Tensor, batch_axis: BatchAxis, offsets: dict[int, int]) -> BatchAxis:
        """Return where the batch is in a storage that has been written through `view`."""
        if batch_axis.sample is not None:
            offsets.setdefault(batch_axis.sample, int(view.storage_offset()))
            return self._filled_by_sample(batch_axis, offsets)
        if not batch_axis.is_batch:
            return batch_axis
        strides = {}
        for spacing in batch_axis.spacings:
            axis = axis_holding(view.shape, spacing, self._size)
            if axis is not None:
                places = spacing // elements_after(view.shape, axis)  # that one sample takes along the axis
                strides[spacing] = places * view.stride(axis)
        return _converted(batch_axis, strides)

    def _filled_by_sample(self, latest: BatchAxis, offsets: dict[int, int]) -> BatchAxis:
        """Return what a storage holds during a loop such as `out[i] = f(x[i])`.

        It is a batch once every sample has been written, in order and at equal distances.
        """
        start = offsets.get(0, 0)
        stride = offsets.get(1, 0) - start
        evenly_spread = {sample: start + sample * stride for sample in range(self._size)}
        if stride > 0 and offsets == evenly_spread:
            return with_spacings([stride])._replace(has_met_weights=latest.has_met_weights)
        if len(offsets) == 1:
            return latest
        return MIXED

    def _in_view(self, view: torch.Tensor, stored: BatchAxis) -> BatchAxis:
        """Return where the batch is in a view of a storage that has been written. It undoes `_in_storage`."""
        if stored.is_one_sample:
            return stored._replace(is_assumed=True)  # the view may show another part of the storage
        if not stored.is_batch:
            return stored
        spacings = {}
        for sample_stride in stored.spacings:
            for axis, (stride, length) in enumerate(zip(view.stride(), view.shape)):
                # The test of `axis_holding`, with distances in memory.
                if stride == 0 or sample_stride % stride != 0:
                    continue
                if (stride * length) % (sample_stride * self._size) == 0:
                    spacings[sample_stride] = sample_stride // stride * elements_after(view.shape, axis)
        return _converted(stored, spacings)


def _converted(batch_axis: BatchAxis, conversions: dict[int, int]) -> BatchAxis:
    """Return the batch with its spacings turned into strides, or back. It is lost unless the likeliest converts."""
    likeliest = conversions.get(batch_axis.likeliest)
    if not likeliest:
        return LOST
    return batch_axis._replace(spacings=frozenset(conversions.values()), likeliest=likeliest)


def _geometry(tensor: torch.Tensor) -> tuple[object, ...]:
    """Return what tells one view of a storage from another."""
    return tensor.shape, tensor.stride(), tensor.storage_offset()
