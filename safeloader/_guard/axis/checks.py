"""What counts as misreading the batch. Each check is a function here, and a row in `_guard/table.py`.

A check is given each `Op`, each `LayerCall` and the `Output` of a tracked call, and passes over those that are not its
business. Where the batch may be in several places, it returns a `Misread` only if every one of them leads to it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from ..._core.checks import Check
from ..._core.fields import dtype_name
from ..._core.findings import Level
from ..._core.text import count
from .. import compat
from ..modules import is_stock
from ..stack import call_site, in_loss_function
from . import flow
from .batch_axis import BatchAxis, BatchFacts, Kind, Origin, axis_holding, crosses_samples, elements_after
from .layers import CONVOLUTIONS, SEQUENCE_LAYERS, LayerCall, is_batch_first, time_axis, unbatched_rank
from .locate import is_shape_of_a_running_batch
from .op import Op

FUSED_ATTENTION = "scaled_dot_product_attention"

_ATTENTION_OPS = (
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_attention_math_for_mps",
)
_PRODUCT_OPS = ("linear", "mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot")
_COMPARING_OPS = ("sub", "rsub", "mul", "mse_loss", "smooth_l1_loss", "huber_loss")  # of which losses are made
_ROW_BY_ROW_OPS = ("cat", "bmm", "baddbmm", "nll_loss_forward")  # besides the pointwise ones

# By the rank of a convolution's input.
_LAYOUTS = {3: "[N, C, L]", 4: "[N, C, H, W]", 5: "[N, C, D, H, W]"}
_SAMPLE_NOUNS = {3: "signal", 4: "image", 5: "volume"}
_MOST_COLOURS = 4

_NO_TRANSPOSE = "do not transpose the input of a layer that has batch_first=True"
_KEEP_THE_AXIS = (
    "keep the batch axis when you flatten: x.flatten(1) or x.view(x.size(0), -1), and size in_features to match"
)
_SAMPLES_ATTEND = "the samples attend to one another"
_STATE_RUNS_ON = "its state runs from one sample into the next"


class Output(NamedTuple):
    """What a tracked call has returned."""

    tensors: list[torch.Tensor]
    batch_axes: list[BatchAxis]
    batch: BatchFacts


Event = Op | LayerCall | Output


class Misread(NamedTuple):
    """What a check has found. `reporter.py` adds the layer and the user's line, and makes a finding of it."""

    problem: str  # it completes a sentence that starts with the layer
    got: str
    help: tuple[str, ...]
    origin: Origin | None = None
    function: str | None = None  # it is named too, unless the layer says as much
    level: Level = "error"  # a check sets "warning" where the program may mean it
    check: str = ""  # `found_by` fills it in

    def found_by(self, check: Check) -> Misread:
        """Return the misread with the id of its check, and with no higher level than the check's."""
        if check.level == "warning":
            return self._replace(check=check.id, level="warning")
        return self._replace(check=check.id)

    def unless_doubted(self, batch_axes: Sequence[BatchAxis], batch: BatchFacts) -> Misread:
        """Return the misread, as a warning if only sizes say that one of these tensors is the batch.

        In torch's losses it stays what it is, since their inputs are batches wherever they come from.
        """
        if in_loss_function() or all(batch.is_sure_of(each) for each in batch_axes if each.is_batch):
            return self
        return self._replace(level="warning")


def describe(tensor: torch.Tensor, shape: Sequence[int] | None = None) -> str:
    """Return a tensor's dtype and shape, as in "float32[8, 3]"."""
    if shape is None:
        shape = tensor.shape
    return f"{dtype_name(tensor.dtype)}{list(shape)}"


def batch_as_channels(event: Event) -> Misread | None:
    """Find a convolution or a `scatter` that takes the samples for channels."""
    if isinstance(event, Op) and event.name == "convolution":
        return _convolution_op(event)
    if isinstance(event, Op) and event.name == "scatter":
        return _scatter_op(event)
    if isinstance(event, LayerCall) and isinstance(event.module, CONVOLUTIONS):
        return _convolution_layer(event)
    return None


def unbatched_convolution(
    tensor: torch.Tensor, shape: Sequence[int], size: int, may_be_one_sample: bool, is_training: bool
) -> Misread:
    """Return the misread of a convolution whose input lacks an axis, so that torch takes it for one sample."""
    rank = len(shape) + 1
    noun = _SAMPLE_NOUNS[rank]
    misread = Misread(
        f"reads the batch of {count(size, 'sample')} as {count(shape[0], 'channel')} of one {noun}",
        got=f"{describe(tensor, shape)}; a batch has {rank} axes here: {_LAYOUTS[rank]}",
        help=("give each sample a channel axis (x.unsqueeze(1)) and set in_channels=1",),
        function=f"conv{rank - 2}d",
    )
    if not may_be_one_sample:
        return misread
    misread = misread._replace(help=(*misread.help, f"if this is one {noun} and not a batch, pass x.unsqueeze(0)"))

    # torch allows one unbatched sample, and inference often passes one.
    may_be_inference = not is_training and not is_shape_of_a_running_batch(shape)
    if may_be_inference or shape[0] <= _MOST_COLOURS:
        problem = f"takes its input as one {noun} of {shape[0]} channels; if it is a batch, it mixes the samples"
        return misread._replace(problem=problem, level="warning")
    return misread


def _convolution_op(op: Op) -> Misread | None:
    """Find a convolution that sums over several samples, as its channels or under its kernel."""
    batch_axis = op.batch_axes[0]
    shape = op.shapes[0]
    if not batch_axis.is_batch or not _has_an_ordinary_filter(op) or len(shape) not in _LAYOUTS:
        return None
    in_channels = False
    for spacing in batch_axis.spacings:
        if _mixes_samples_as_channels(op, spacing):
            in_channels = True
        elif not _mixes_samples_under_the_kernel(op, spacing):
            return None

    name = "conv_transpose" if op.named["transposed"] else "conv"
    function = f"{name}{len(shape) - 2}d"
    # torch gives an unbatched input its first axis within the very call from Python that convolves it.
    origin = batch_axis.origin
    if in_channels and origin is not None and origin.call_site == call_site():
        may_be_one_sample = not op.batch.is_sure_of(batch_axis)
        misread = unbatched_convolution(op.tensors[0], shape[1:], op.size, may_be_one_sample, op.is_training)
        return misread._replace(function=function)
    if op.batch.is_guessed:
        return None

    if in_channels:
        problem = f"reads the batch of {op.size} samples as channels"
    else:
        problem = f"slides its kernel across the {op.size} samples of the batch"
    got = f"{describe(op.tensors[0])}, read as {_LAYOUTS[len(shape)]}"
    advice = "keep the batch on axis 0: a channel axis comes from x.unsqueeze(1), not unsqueeze(0), with in_channels=1"
    level: Level = "error" if op.batch.is_sure_of(batch_axis) else "warning"
    return Misread(problem, got, (advice,), origin, function, level)


def _has_an_ordinary_filter(op: Op) -> bool:
    """Return True unless a convolution's filter may be made from the samples."""
    kind = op.batch_axes[1].kind
    if kind <= Kind.LEARNED:
        return True
    # A fixed filter that is kept as a plain tensor is not on record. One that is made from samples comes with groups.
    return kind is Kind.LOST and not op.tensors[1].requires_grad and op.named["groups"] == 1


def _mixes_samples_as_channels(op: Op, spacing: int) -> bool:
    """Return True if the channels of one group of a convolution belong to several samples."""
    rows, channels, *space = op.shapes[0]
    groups = op.named["groups"]
    if channels % groups != 0:
        groups = 1  # torch is about to refuse it
    grouped = (rows, groups, channels // groups, *space)
    return crosses_samples(grouped, 2, spacing, op.size)


def _mixes_samples_under_the_kernel(op: Op, spacing: int) -> bool:
    """Return True if a convolution's kernel is longer than 1 along an axis that leads from sample to sample."""
    shape, kernel = op.shapes[:2]
    return any(kernel[axis] > 1 and crosses_samples(shape, axis, spacing, op.size) for axis in range(2, len(shape)))


def _convolution_layer(layer: LayerCall) -> Misread | None:
    """Find by its rank alone an unbatched input that `_convolution_op` cannot judge.

    Such is a batch that has passed through ops with no rule, as in a spectrogram, and a batch of one sample.
    """
    module = layer.module
    tensor = layer.first_tensor()
    size = layer.batch.size
    if tensor is None or tensor.dim() != unbatched_rank(module) or tensor.shape[0] != size or not is_stock(module):
        return None
    batch_axis = layer.batch_axes[tensor]
    if size == 1:
        # One sample is mixed with no other, so this matters only if torch is about to refuse it.
        if module.in_channels <= 1 or not batch_axis.is_batch or layer.batch.is_guessed:
            return None
    elif batch_axis.kind is not Kind.LOST or module.groups == size:
        return None
    elif layer.has_picked_a_sample or compat.is_mapped():
        return None  # the model works on one sample at a time
    is_from_the_batch = batch_axis.is_batch or batch_axis.was_batch
    is_sure = is_from_the_batch and layer.batch.is_sure_of(batch_axis)
    return unbatched_convolution(tensor, tensor.shape, size, not is_sure, module.training)


def _scatter_op(op: Op) -> Misread | None:
    """Find one-hot coding by `scatter` whose index is [1, N, ...] where [N, 1, ...] was meant."""
    target, index = op.shapes[:2]
    batch_axis = op.batch_axes[1]
    if not batch_axis.is_batch or index[:2] != (1, op.size) or target[0] != op.size:
        return None
    if op.axis() != 1 or not batch_axis.is_on(index, 1, op.size):
        return None
    return Misread(
        f"reads the batch of {op.size} samples as channels, and writes them all into the first sample",
        got=f"the index {describe(op.tensors[1])} for a target of {list(target)}",
        help=("use unsqueeze(1), not unsqueeze(0)",),
        origin=batch_axis.origin,
        function="scatter",
    )


def batch_as_time(event: Event) -> Misread | None:
    """Find an RNN or attention that takes the samples for the time steps of one sequence."""
    if isinstance(event, Op):
        if event.name in _ATTENTION_OPS:
            return _attention_op(event)
        if event.name == "_transformer_encoder_layer_fwd":
            return _fused_transformer_op(event)
        if event.name == "_pack_padded_sequence":
            return _packing_op(event)
    elif isinstance(event, LayerCall):
        if isinstance(event.module, nn.RNNCellBase):
            return _recurrent_cell(event)
        if isinstance(event.module, SEQUENCE_LAYERS):
            return _sequence_layer(event)
    return None


def _reads_as_time(size: int, effect: str) -> str:
    return f"reads the batch of {size} samples as time steps, so {effect}"


def _attention_level(shape: torch.Size) -> Level:
    """Return the level for attention across samples. With one sequence, the batch may be meant as a set."""
    if shape[0] == 1:
        return "warning"
    return "error"


def _attention_op(op: Op) -> Misread | None:
    """Find fused attention whose keys have the batch on their time axis."""
    batch_axis = op.batch_axes[1]
    shape = op.shapes[1]
    if not batch_axis.is_batch or shape[-2] != op.size:  # samples that are packed into one sequence come with a mask
        return None
    if not batch_axis.is_on(shape, len(shape) - 2, op.size):
        return None
    return Misread(
        _reads_as_time(op.size, _SAMPLES_ATTEND),
        got=f"keys of {describe(op.tensors[1])}, read as [N, heads, T, F]",
        help=("keep the batch on axis 0: from [N, T, heads, F], use transpose(1, 2)",),
        origin=batch_axis.origin,
        function=FUSED_ATTENTION,
        level=_attention_level(shape),
    )


def _fused_transformer_op(op: Op) -> Misread | None:
    """Find a time-major input to a transformer layer that runs as one op, and so cannot be judged as a layer.

    That is one with `batch_first=True` which is being evaluated.
    """
    batch_axis = op.batch_axes[0]
    shape = op.shapes[0]
    if not batch_axis.is_batch or not batch_axis.is_on(shape, 1, op.size):
        return None
    return Misread(
        _reads_as_time(op.size, _SAMPLES_ATTEND),
        got=f"{describe(op.tensors[0])}, read as [N, T, F] (batch_first=True)",
        help=(_NO_TRANSPOSE,),
        origin=batch_axis.origin,
        function="a transformer layer",
        level=_attention_level(shape),
    )


def _packing_op(op: Op) -> Misread | None:
    """Find a call of `pack_padded_sequence` with the wrong `batch_first`."""
    batch_axis = op.batch_axes[0]
    batch_first = op.named["batch_first"]
    time = int(batch_first)
    if not batch_axis.is_batch or not batch_axis.is_on(op.shapes[0], time, op.size):
        return None
    return Misread(
        f"reads the batch of {op.size} samples as time steps",
        got=f"{describe(op.tensors[0])}, with batch_first={batch_first}",
        help=(f"pass batch_first={not batch_first} to pack_padded_sequence",),
        origin=batch_axis.origin,
        function="pack_padded_sequence",
    )


def _recurrent_cell(layer: LayerCall) -> Misread | None:
    """Find a cell that is given one sample, with the state that another sample has left."""
    if not layer.batch.is_shuffled or not is_stock(layer.module):
        return None  # samples in their own order may be the steps of one long series
    tensor, *states = layer.tensors()
    if not states:
        return None
    given = layer.batch_axes[tensor]
    state = layer.batch_axes[states[0]]
    if not given.is_one_sample or not state.is_one_sample or given.sample == state.sample:
        return None
    advice = "on [N, T, F], step through x.unbind(1) or x[:, t]; iterating over x gives the samples"
    return Misread(_reads_as_time(layer.batch.size, _STATE_RUNS_ON), describe(tensor), (advice,), given.origin)


def _sequence_layer(layer: LayerCall) -> Misread | None:
    """Find an RNN, attention or transformer layer whose time axis leads from one sample to another."""
    if layer.sequences is None:
        return None
    tensor = layer.sequences.keys
    if not isinstance(tensor, torch.Tensor):
        return None
    batch_axis = layer.batch_axes[tensor]
    if not batch_axis.is_batch or tensor.dim() not in (2, 3):
        return None
    if not batch_axis.changes_along(tensor.shape, time_axis(layer.module, tensor), layer.batch.size):
        return None
    misread = _samples_along_time(layer.module, tensor, batch_axis, layer.batch)
    if misread is None:
        return None
    return misread.unless_doubted([batch_axis], layer.batch)


def _samples_along_time(
    module: nn.Module, tensor: torch.Tensor, batch_axis: BatchAxis, batch: BatchFacts
) -> Misread | None:
    """Return the misread of a sequence layer that mixes the samples of `tensor`, or None if that may be meant."""
    shape = tensor.shape
    time = time_axis(module, tensor)
    batch_first = is_batch_first(module)
    is_recurrent = isinstance(module, nn.RNNBase)
    problem = _reads_as_time(batch.size, _STATE_RUNS_ON if is_recurrent else _SAMPLES_ATTEND)
    got = f"{describe(tensor)}, read as {_sequence_layout(len(shape), batch_first)} (batch_first={batch_first})"
    level: Level = "error"

    is_on_time = batch_axis.is_on(shape, time, batch.size)
    is_one_sequence = len(shape) == 2 or shape[1 - time] == 1
    if is_on_time and is_one_sequence:
        if not is_recurrent:
            level = "warning"  # the batch may be meant as a set
        elif not batch.is_shuffled:
            return None  # samples in their own order may be the steps of one long series
        advice = "give each sample a time axis, as in [N, T, F], and set batch_first=True"
    elif not is_on_time or shape[time] != batch.size:
        problem = "gets sequences that are stitched together from several samples"
        advice = "swap axes with transpose or permute; view and reshape keep the values in their order"
    elif batch_first:
        advice = _NO_TRANSPOSE
    else:
        advice = "build the layer with batch_first=True, or pass x.transpose(0, 1)"
    return Misread(problem, got, (advice,), batch_axis.origin, level=level)


def _sequence_layout(rank: int, batch_first: bool) -> str:
    if rank == 2:
        return "[T, F]"
    if batch_first:
        return "[N, T, F]"
    return "[T, N, F]"


def batch_as_features(op: Event) -> Misread | None:
    """Find a product with a learned matrix that sums over the values of several samples."""
    if not isinstance(op, Op) or op.name not in _PRODUCT_OPS:
        return None
    data, weights = op.factors()
    if op.batch_axes[weights].kind is not Kind.LEARNED:
        data, weights = weights, data
    batch_axis = op.batch_axes[data]
    if not batch_axis.is_batch or op.batch_axes[weights].kind is not Kind.LEARNED:
        return None

    shape = op.shapes[data]
    axis = op.summed_axis(data)
    origin = batch_axis.origin
    advice = _KEEP_THE_AXIS
    level: Level = "error"
    if not batch_axis.changes_along(shape, axis, op.size):
        if origin is None or not origin.cuts_across_axes:
            return None
        problem = f"gets {shape[0]} rows from {op.size} samples, after a view that cuts across their axes"
        level = "warning"
    elif axis == len(shape) - 1 and _holds_a_few_whole_samples(shape[axis], batch_axis, op.size):
        problem = f"gets {shape[axis] // min(batch_axis.spacings)} whole samples side by side in each row"
        level = "warning"
    elif shape[axis] == op.size:
        problem = f"reads the batch of {op.size} samples as {shape[axis]} features of one sample"
        advice = "keep the batch first and the features last: for one number a sample, x.unsqueeze(1) and in_features=1"
    else:
        problem = f"gets rows of {shape[axis]} features that mix the values of several samples"
    got = f"{describe(op.tensors[data])}; its weights combine axis {axis}"
    return Misread(problem, got, (advice,), origin, "matmul", level)


def _holds_a_few_whole_samples(width: int, batch_axis: BatchAxis, size: int) -> bool:
    """Return True if a row holds whole samples and not all of them, as where a model takes them in pairs."""
    return all(width % spacing == 0 and width < spacing * size for spacing in batch_axis.spacings)


def loss_broadcast(op: Event) -> Misread | None:
    """Find a prediction and a target, such as [N, 1] and [N], that broadcast to a table of all pairs."""
    if not isinstance(op, Op) or op.name not in _COMPARING_OPS:
        return None
    if len(op.tensors) != 2 or not all(operand.is_batch for operand in op.batch_axes):
        return None
    try:
        result = torch.broadcast_shapes(*op.shapes)
    except RuntimeError:  # they do not broadcast at all, which the op itself is about to say
        return None
    if not _are_on_different_axes(op, result):
        return None
    prediction, target = op.tensors
    if prediction.requires_grad == target.requires_grad or _are_pairs_meant(op, result):
        return None
    if target.requires_grad:
        prediction, target = target, prediction
    return Misread(
        f"compares every prediction with every target: they broadcast to {list(result)}",
        got=f"prediction {_shape_before_broadcasting(prediction)} against target {_shape_before_broadcasting(target)}",
        help=("give both one shape: prediction.squeeze(1) or target.unsqueeze(1), whichever lacks the axis",),
        function=op.name,
    )


def _are_on_different_axes(op: Op, result: torch.Size) -> bool:
    """Return True if broadcasting puts the batches of the two operands on different axes of the result."""
    one, other = op.broadcast(result)
    if not one.is_batch or not other.is_batch:
        return False
    axes_of_one = {axis_holding(result, spacing, op.size) for spacing in one.spacings}
    axes_of_other = {axis_holding(result, spacing, op.size) for spacing in other.spacings}
    return axes_of_one.isdisjoint(axes_of_other)


def _are_pairs_meant(op: Op, result: torch.Size) -> bool:
    """Return True if the program has shaped the two operands so that they broadcast to all pairs.

    Outside torch's losses, it is enough that one was given a new axis, or that broadcasting adds no axis or leaves one
    as it is. In them, both must have been given a new axis.
    """
    has_new_axis = [operand.has_new_axis for operand in op.batch_axes]
    if in_loss_function():
        return all(has_new_axis)
    return any(has_new_axis) or len(op.shapes[0]) == len(op.shapes[1]) or result in op.shapes


def _shape_before_broadcasting(tensor: torch.Tensor) -> list[int]:
    """Return the shape that the user gave. torch's losses expand their inputs, which leaves strides of 0."""
    shape = [1 if stride == 0 else length for length, stride in zip(tensor.shape, tensor.stride())]
    if tensor.stride(0) == 0:
        return shape[1:]
    return shape


def mispaired_rows(op: Event) -> Misread | None:
    """Find operands that are taken together row by row, and have several rows for each sample in different orders.

    That is what `repeat` gives where `repeat_interleave` was meant: 0, 1, 2, 0, 1, 2 against 0, 0, 1, 1, 2, 2.
    """
    if not isinstance(op, Op) or not _takes_rows_together(op):
        return None
    operands = [number for number, operand in enumerate(op.batch_axes) if operand.is_batch]
    repeated = [op.batch_axes[number] for number in operands if op.batch_axes[number].is_repeated]
    if len(operands) < 2 or not repeated or not _have_the_batch_in_as_many_rows(op, operands):
        return None
    rows_in_turn = [_rows_in_turn(op, number) for number in operands]
    if set.intersection(*rows_in_turn):
        return None
    fewest = min(set.union(*rows_in_turn))
    most = max(set.union(*rows_in_turn))
    if len(repeated) == len(operands) and most % (fewest * op.size) == 0:
        return None  # every sample meets every other, which is meant

    problem = (
        f"pairs rows of different samples: one operand has {most} rows of each sample in turn, and the other {fewest}"
    )
    got = " and ".join(describe(op.tensors[number]) for number in operands)
    advice = (
        f"x.repeat({most}, ...) gives samples 0, 1, 2, 0, 1, 2; to match a flattened [N, {most}, ...], "
        f"use x.repeat_interleave({most}, dim=0)"
    )
    origin = next((operand.origin for operand in repeated if operand.origin is not None), None)
    return Misread(problem, f"{got}, from {op.size} samples", (advice,), origin, op.name)


def _takes_rows_together(op: Op) -> bool:
    """Return True for an op in which row `i` of each operand meets row `i` of the others."""
    if op.name == "cat":
        return op.axis() != 0
    return op.name in _ROW_BY_ROW_OPS or flow.is_pointwise(op)


def _have_the_batch_in_as_many_rows(op: Op, operands: Sequence[int]) -> bool:
    """Return True if these operands all have the batch on axis 0, and their rows line up."""
    if not all(op.batch_axes[number].is_on(op.shapes[number], 0, op.size) for number in operands):
        return False
    shapes = [op.shapes[number] for number in operands]
    if len({shape[0] for shape in shapes}) > 1:
        return False
    # Broadcasting lines up the last axes, so the first ones meet only at equal ranks. The loss does not broadcast.
    return op.name == "nll_loss_forward" or len({len(shape) for shape in shapes}) == 1


def _rows_in_turn(op: Op, operand: int) -> set[int]:
    """Return, for each spacing of an operand, how many rows one sample has before the next sample's begin."""
    row_length = elements_after(op.shapes[operand], 0)
    return {spacing // row_length for spacing in op.batch_axes[operand].spacings}


def softmax_over_batch(op: Event) -> Misread | None:
    """Find a softmax along an axis that leads from one sample to another."""
    if not isinstance(op, Op) or op.name not in ("_softmax", "_log_softmax"):
        return None
    batch_axis = op.batch_axes[0]
    shape = op.shapes[0]
    axis = op.axis()
    if not batch_axis.changes_along(shape, axis, op.size):
        return None
    advice = "normalise over the classes or features, usually with dim=-1 or dim=1"
    if len(shape) == 1 and in_loss_function():
        advice = "give the loss [N, classes] logits; for one logit per sample, use BCEWithLogitsLoss"
    return Misread(
        f"normalises across the {op.size} samples of the batch",
        got=f"{describe(op.tensors[0])}, with dim={axis}",
        help=(advice,),
        origin=batch_axis.origin,
        function=op.name.lstrip("_"),
    )


def one_sample_output(output: Event) -> Misread | None:
    """Find a model whose results, apart from weights and constants, are all made from one and the same sample."""
    if not isinstance(output, Output):
        return None
    results = [(tensor, each) for tensor, each in zip(output.tensors, output.batch_axes) if each.kind > Kind.LEARNED]
    if not results:
        return None
    tensor, first = results[0]
    if not first.is_one_sample or any(each.sample != first.sample for _, each in results):
        return None
    if not first.has_met_weights or first.is_assumed:
        return None
    problem = f"returns a result that is made from only one of the {output.batch.size} samples"
    advice = "on [N, T, F], the last step is out[:, -1]; out[-1] is the last sample"
    return Misread(problem, describe(tensor), (advice,), first.origin)
