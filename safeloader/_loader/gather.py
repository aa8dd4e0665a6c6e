"""An exact `TensorDataset` needs no loop over samples: each field of a batch is one `index_select`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from .._core.datasets import is_plain_subset
from .._workers.buffers import LARGE, Pool
from .._workers.recycling import Recycler
from .plan import Plan, Unplanned, standard_strides


def _is_ordinary(tensor: Any) -> bool:
    plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
    plain = plain and not (tensor.requires_grad or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    return plain and tensor.numel() > 0 and tensor.stride() == standard_strides(tensor.shape)


class Gather:
    def __init__(self, subsets: list[Any], inner: TensorDataset, plan: Plan, pool: Pool | Recycler) -> None:
        self.plan = plan
        self._subsets, self._inner, self._pool = subsets, inner, pool
        self._tensors = inner.tensors
        self._fields = [
            (tensor, tensor[0].nbytes, plan.value_check((place,))) for place, tensor in enumerate(inner.tensors)
        ]

    @staticmethod
    def parts(dataset: Any) -> tuple[list[Any], TensorDataset] | None:
        """The subsets around an exact `TensorDataset`, and that dataset."""
        subsets = []
        while is_plain_subset(dataset):
            subsets.append(dataset)
            dataset = dataset.dataset
        exact = (
            type(dataset) is TensorDataset and not hasattr(dataset, "__getitems__") and type(dataset.tensors) is tuple
        )
        return (subsets, dataset) if exact and dataset.tensors and all(map(_is_ordinary, dataset.tensors)) else None

    def __call__(self, keys: Sequence[Any]) -> list[torch.Tensor]:
        if self._inner.tensors is not self._tensors or type(keys[0]) is bool:
            raise Unplanned
        for subset in self._subsets:
            keys = list(map(subset.indices.__getitem__, keys))
        rows = np.array(keys)
        if rows.dtype != np.int64 or rows.ndim != 1:
            raise Unplanned
        index, batch = torch.from_numpy(rows), []
        self._pool.begin()
        for tensor, row_size, check in self._fields:
            if row_size * len(rows) < LARGE:
                batch.append(check(tensor.index_select(0, index)))
            else:
                out = self._pool.empty((len(rows), *tensor.shape[1:]), tensor.dtype, row_size * len(rows))
                batch.append(check(torch.index_select(tensor, 0, index, out=out)))
        return batch
