"""An exact `TensorDataset` needs no loop over samples: each field of a batch is one `index_select`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from .._checks.columns import CollateRun
from .._checks.forms import StackedForm
from .._core.unwrap import keys_behind, subsets_around, without_subsets
from .._core.user_code import may_fail
from .._workers.buffers import LARGE
from .context import FetchContext
from .stack import Memory, holds_any_of, standard_strides


class Gather:
    """Makes the batches of a `TensorDataset`, or of a split of one, whose rows have this `form`."""

    def __init__(self, dataset: Any, form: StackedForm, memory: Memory) -> None:
        self.form = form
        self._subsets = subsets_around(dataset)
        self._inner = without_subsets(dataset)
        self._memory = memory
        self._tensors = self._inner.tensors
        self._row_sizes = [tensor[0].nbytes for tensor in self._tensors]

    def rows(self, keys: Sequence[Any]) -> CollateRun | None:
        """Return the batch for these keys, or None if only the dataset can tell what they mean."""
        if self._inner.tensors is not self._tensors:
            return None
        with may_fail():  # The keys are the user's. The reader finds out what is wrong with one.
            index = self._index_of(keys)
            if index is not None:
                batch = self._select(index, len(keys))
                return CollateRun(batch, None, [batch, *batch], {})
        return None

    def _index_of(self, keys: Sequence[Any]) -> torch.Tensor | None:
        """Return the rows for these keys, or None unless all are plain integers."""
        if type(keys[0]) is bool:
            return None
        rows = np.array(keys_behind(self._subsets, keys))
        if rows.dtype != np.int64 or rows.ndim != 1:
            return None
        return torch.from_numpy(rows)

    def _select(self, index: torch.Tensor, count: int) -> list[torch.Tensor]:
        """Return `count` rows of each tensor. Large fields go into reused memory."""
        self._memory.begin()
        batch = []
        for tensor, row_size in zip(self._tensors, self._row_sizes):
            if row_size * count < LARGE:
                batch.append(tensor.index_select(0, index))
            else:
                out = self._memory.empty((count, *tensor.shape[1:]), tensor.dtype, row_size * count)
                batch.append(torch.index_select(tensor, 0, index, out=out))
        return batch


def make_gather(context: FetchContext) -> Gather | None:
    """Return a `Gather` for this fetcher, or None if its samples have to be loaded one by one."""
    if not context.is_stacked or context.memory is None or context.checker.needs_samples:
        return None
    inner = without_subsets(context.dataset)
    if not _is_an_exact_tensor_dataset(inner):
        return None
    first_row = inner[0]
    if holds_any_of(first_row, context.handled_classes):
        return None
    columns = context.checker.alike_columns([first_row])
    if columns is None:
        return None
    return Gather(context.dataset, columns.form, context.memory)


def _is_an_exact_tensor_dataset(dataset: Any) -> bool:
    if type(dataset) is not TensorDataset or hasattr(dataset, "__getitems__"):
        return False
    if type(dataset.tensors) is not tuple or not dataset.tensors:
        return False
    return all(map(_is_ordinary, dataset.tensors))


def _is_ordinary(tensor: Any) -> bool:
    """Return True if selecting rows of this tensor gives exactly what stacking them would."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.layout is not torch.strided:
        return False
    if tensor.is_nested or tensor.requires_grad or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        return False
    return tensor.numel() > 0 and tensor.stride() == standard_strides(tensor.shape)
