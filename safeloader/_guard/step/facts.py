"""The facts of a step that has failed: what the layer was built for, what it got, and what else the batch holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Size, Tensor, nn

from ..._core.history import Batch
from .. import compat
from .calls import FailedCall, failed_call, inputs_of
from .contents import BatchField, fields_of, source_of
from .naming import LayerName
from .rerun import ModuleCall

_MOST_TRACED = 8  # of a call's tensors, whose values are compared with those of the batch's fields
_SIZES = (
    *("in_features", "in1_features", "in2_features", "out_features", "in_channels", "out_channels"),
    *("input_size", "hidden_size", "num_embeddings", "embedding_dim", "embed_dim", "num_heads", "batch_first"),
    *("num_features", "num_groups", "num_channels", "normalized_shape", "img_size", "image_size"),
)


class Given(NamedTuple):
    """A tensor that a call was given."""

    name: str  # of its argument or variable
    tensor: Tensor
    field: BatchField | None  # which it has come from, if that is certain

    @property
    def shape(self) -> Size:
        return self.tensor.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    @property
    def is_unchanged(self) -> bool:
        """True if it is a field of the batch, with the dtype and shape that the loader gave it."""
        return self.field is not None and self.field.tensor_type == (self.dtype, self.shape)


class Facts(NamedTuple):
    """What is known of a call that has failed. All of it is gathered after the failure."""

    name: LayerName
    call: FailedCall
    inputs: list[Given]  # of that call
    variables: list[Given]  # that its failing line names
    model_inputs: list[Given]  # of the outermost module that has failed
    fields: list[BatchField]
    batch_size: int | None
    can_read: bool  # False once a device has failed an assertion

    def is_data(self, given: Given) -> bool:
        """Return True if the tensor has the shape of the data, and no layer with weights has made it."""
        if given.field is not None:
            return True
        return given.tensor.grad_fn is None and any(given.shape == each.shape for each in self.model_inputs)


class Fix(NamedTuple):
    """A fault that the facts prove, and how to mend it."""

    given: Given  # the tensor that has the fault
    fault: str  # continues the name of that tensor, as in "has 4 channels, but stem was built for 3"
    advice: str
    advice_on_the_data: str | None = None  # for a model that has taken other samples, if `advice` would change it
    refused_length: int | None = None  # of the one axis that is at fault
    is_of_a_shape: bool = False


def gather(
    error: BaseException, calls: Sequence[ModuleCall], name: LayerName, batch: Batch | None, can_read: bool
) -> Facts:
    """Return the facts of an exception. `calls` are those of the modules that it has left, innermost first."""
    call = failed_call(error, calls)
    of_the_model = {}
    if calls:
        of_the_model = inputs_of(calls[-1])
    fields = []
    batch_size = None
    if batch is not None:
        fields = fields_of(batch, error, [*call.inputs.values(), *call.variables.values(), *of_the_model.values()])
        batch_size = batch.size
    inputs, variables, model_inputs = (
        _with_sources(tensors, fields, can_read) for tensors in (call.inputs, call.variables, of_the_model)
    )
    return Facts(name, call, inputs, variables, model_inputs, fields, batch_size, can_read)


def _with_sources(tensors: Mapping[str, Tensor], fields: Sequence[BatchField], can_read: bool) -> list[Given]:
    given = []
    for number, (name, tensor) in enumerate(tensors.items()):
        given.append(Given(name, tensor, source_of(tensor, fields, can_read and number < _MOST_TRACED)))
    return given


def sizes_of(module: nn.Module) -> dict[str, Any]:
    """Return the sizes that a module was built for, by the names of its arguments."""
    sizes = {}
    for name in _SIZES:
        value = vars(module).get(name)
        is_a_shape = isinstance(value, (tuple, list)) and all(isinstance(each, int) for each in value)
        if isinstance(value, int) or is_a_shape:
            sizes[name] = value
    return sizes


def dtype_of_weights(module: nn.Module) -> torch.dtype | None:
    """Return the dtype of a module's own weights, without running a parametrization."""
    parameters, _ = compat.own_tensors(module)
    for _, weight in parameters.items():
        if weight is not None and weight.is_floating_point():
            dtype: torch.dtype = weight.dtype
            return dtype
    return None


def readable_values(given: Given) -> Tensor | None:
    """Return the values of a tensor, or None if it has none that can be read."""
    if not compat.has_values(given.tensor) or not given.shape.numel() or given.dtype.is_complex:
        return None
    return compat.plain(given.tensor)
