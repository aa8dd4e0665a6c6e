"""The layers of torch that are judged as a whole, because their ops differ from one backend to another."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._core.history import tensors_in
from ..modules import is_stock, modules_of
from .axis_table import AxisTable
from .batch_axis import BatchFacts

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
SEQUENCE_LAYERS = (nn.RNNBase, nn.MultiheadAttention, nn.TransformerEncoderLayer)


class Sequences(NamedTuple):
    """The inputs of a sequence layer, as tensors or packed sequences. They differ only in `MultiheadAttention`."""

    queries: Any  # the output is laid out like this one
    keys: Any  # this one is mixed along time


@dataclasses.dataclass
class LayerCall:
    """The call of one module within a tracked call, before its `forward` runs."""

    module: Any
    arguments: Sequence[Any]
    options: dict[str, Any]
    batch_axes: AxisTable
    batch: BatchFacts
    has_picked_a_sample: bool  # an earlier op has taken one sample out of the batch

    def tensors(self) -> list[torch.Tensor]:
        return tensors_in([*self.arguments, *self.options.values()])

    def first_tensor(self) -> torch.Tensor | None:
        """Return the first positional argument, if it is a tensor."""
        if self.arguments and isinstance(self.arguments[0], torch.Tensor):
            return self.arguments[0]
        return None

    @functools.cached_property
    def sequences(self) -> Sequences | None:
        """The inputs of a stock sequence layer. It is None for any other, and unless several samples are known."""
        if not isinstance(self.module, SEQUENCE_LAYERS) or self.batch.is_guessed or self.batch.size <= 1:
            return None
        if not is_stock(self.module):
            return None
        bound = inspect.signature(self.module.forward).bind(*self.arguments, **self.options)
        inputs = list(bound.arguments.values())
        if isinstance(self.module, nn.MultiheadAttention):
            return Sequences(inputs[0], inputs[1])
        return Sequences(inputs[0], inputs[0])


def has_convolutions(module: nn.Module) -> bool:
    return any(isinstance(part, CONVOLUTIONS) for part in modules_of(module))


def unbatched_rank(convolution: Any) -> int:
    """Return the rank of an input that a convolution takes for one sample. A batch has one axis more."""
    return len(convolution.kernel_size) + 1


def is_batch_first(sequence_layer: Any) -> bool:
    """Return the layer's `batch_first`. A transformer layer keeps it in its attention."""
    batch_first: bool = getattr(sequence_layer, "self_attn", sequence_layer).batch_first
    return batch_first


def time_axis(sequence_layer: nn.Module, tensor: torch.Tensor) -> int:
    """Return the axis of an input that the layer takes for time."""
    if is_batch_first(sequence_layer) and tensor.dim() == 3:
        return 1
    return 0
