"""How each family of ops passes a label on. An op that is not listed loses it, and the guard then stays quiet."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from . import compat
from .labels import FIXED, LOST, MIXED, Kind, Label, Origin, agreed, axis_of, inner, merged, moved


@dataclasses.dataclass
class Op:
    """One op with a batch among its operands."""

    function: Any
    arguments: Any
    options: Any
    tensors: list[torch.Tensor]
    shapes: list[torch.Size]  # from before it ran, since an in-place op may change them
    labels: list[Label]
    size: int
    origin: Callable[[str], Origin]

    @property
    def name(self) -> str:
        return compat.op_name(self.function)

    @functools.cached_property
    def named(self) -> dict[str, Any]:
        return compat.named_arguments(self.function, self.arguments, self.options)

    def axis(self, name: str = "dim", rank: int | None = None) -> int:
        return int(self.named[name]) % max(1, len(self.shapes[0]) if rank is None else rank)

    def move(self, result: torch.Size, place: Callable[[int], int | None], operand: int = 0) -> Label:
        label = self.labels[operand]
        return moved(label, self.size, self.shapes[operand], result, place) if label.kind is Kind.BATCH else label

    def move_first(self, result: torch.Size, place: Callable[[int], int | None]) -> Label:
        """For an op whose other operands are weights or indices."""
        if self.labels[0].kind is not Kind.BATCH:
            return LOST
        label = self.move(result, place)
        return label._replace(learned=any(each.learned for each in self.labels)) if label.kind is Kind.BATCH else label


Rule = Callable[[Op, torch.Size, int], Label]  # the op, the shape of one of its results, and that result's number


def _reshape(op: Op, result: torch.Size, number: int) -> Label:
    label, before = op.labels[0], op.shapes[0]
    if before.numel() != result.numel() or label.kind is not Kind.BATCH:
        return LOST
    if before == result:
        return label

    def leads(shape: torch.Size) -> bool:
        return all(axis_of(shape, step, op.size) == 0 and shape[0] == op.size for step in label.steps)

    def is_an_axis(shape: torch.Size) -> bool:
        return all(
            (axis := axis_of(shape, step, op.size)) is not None and shape[axis] == op.size for step in label.steps
        )

    label = label._replace(lifted=label.lifted or result.count(1) > before.count(1))
    if leads(result):
        return label._replace(origin=None)
    if not is_an_axis(before) or (is_an_axis(result) and not leads(before)):
        return label
    origin = op.origin(f"made {list(result)} from {list(before)}")
    suffixes = [inner(before, axis) for axis in range(len(before))]
    cuts = len(result) == 2 and result[0] > op.size and any(result[1] % s and s % result[1] for s in suffixes)
    return label._replace(origin=origin._replace(scrambles=cuts and leads(before)))


def _permute(op: Op, result: torch.Size, number: int) -> Label:
    order = list(range(len(result)))
    if op.name == "permute":
        order = [axis % len(result) for axis in op.named["dims"]]
    elif op.name == "t":
        order.reverse()
    else:
        one, other = op.axis("dim0"), op.axis("dim1")
        order[one], order[other] = other, one
    return op.move(result, order.index)


def broadcast_labels(op: Op, result: torch.Size) -> list[Label]:
    return [
        op.move(result, lambda axis, shape=shape: axis + len(result) - len(shape), operand)  # type: ignore[misc]
        if shape != result
        else op.labels[operand]
        for operand, shape in enumerate(op.shapes)
    ]


def _pointwise(op: Op, result: torch.Size, number: int) -> Label:
    labels = broadcast_labels(op, result)
    spans = any(label.kind is Kind.BATCH and shape == result for label, shape in zip(labels, op.shapes))
    # A batch that is broadcast against a tensor of unknown layout may be making a table of pairs.
    if not spans and any(label.kind in (Kind.LOST, Kind.MIXED) for label in labels):
        return merged([label for label in labels if label.kind is not Kind.BATCH])
    return agreed(labels)


def _copy(op: Op, result: torch.Size, number: int) -> Label:
    return broadcast_labels(op, result)[1]


def _keeps_axes(op: Op, result: torch.Size, number: int) -> Label:
    """The result has the same axes, some of them resized."""
    return op.move_first(result, lambda axis: axis) if len(result) == len(op.shapes[0]) else LOST


def _along_axes(op: Op, result: torch.Size, number: int) -> Label:
    """The same, and it rearranges or combines along the axes that it is given."""
    given = op.named.get("dim", op.named.get("dims"))
    axes = {axis % len(op.shapes[0]) for axis in ([given] if isinstance(given, int) else given or ())}
    if not axes or len(result) != len(op.shapes[0]):
        return LOST
    return op.move_first(result, lambda axis: None if axis in axes else axis)


def _spatial(op: Op, result: torch.Size, number: int) -> Label:
    """The leading axes stay. Any result but the first is a statistic or an index."""
    if number:
        return LOST
    before = op.shapes[0]
    return op.move_first(result, lambda axis: axis if before[: axis + 1] == result[: axis + 1] else -1)


def _reduce(op: Op, result: torch.Size, number: int) -> Label:
    rank, given = len(op.shapes[0]), op.named.get("dim")
    if len(op.tensors) > 1:  # max(a, b)
        return _pointwise(op, result, number)
    axes = {axis % rank for axis in ([given] if isinstance(given, int) else given or range(rank))}
    kept = len(result) == rank
    return op.move_first(result, lambda axis: None if axis in axes else axis - (not kept) * sum(a < axis for a in axes))


def _pick(op: Op, sample: int, axis: int) -> Label | None:
    label, shape = op.labels[0], op.shapes[0]
    if shape[axis] != op.size or any(axis_of(shape, step, op.size) != axis for step in label.steps):
        return None
    origin = op.origin(f"indexed {list(shape)} along the batch (getitem [{sample}] on axis {axis})")
    return Label(Kind.ONE, frozenset({sample % op.size}), origin, label.learned)


def _select(op: Op, result: torch.Size, number: int) -> Label:
    axis = op.axis()
    picked = _pick(op, op.named.get("index", number), axis)
    return picked or op.move_first(result, lambda other: None if other == axis else other - (other > axis))


def _slice(op: Op, result: torch.Size, number: int) -> Label:
    axis = op.axis()
    picked = _pick(op, op.named["start"] or 0, axis) if result[axis] == 1 else None
    return picked or _keeps_axes(op, result, number)


def _scatter(op: Op, result: torch.Size, number: int) -> Label:
    """Into a constant, as `one_hot` does, the index says where the batch is."""
    if op.labels[0].kind is not Kind.FIXED:
        return _keeps_axes(op, result, number)
    label = op.move(result, lambda axis: -1 if axis == op.axis() else axis, 1)
    return label if label.kind is Kind.BATCH else LOST


def _join(op: Op, result: torch.Size, number: int) -> Label:
    axis, stacks = op.axis(rank=len(result)), op.name == "stack"
    labels = [
        op.move(result, lambda other: other + (other >= axis) if stacks else -1 if other == axis else other, operand)
        for operand, shape in enumerate(op.shapes)
        if shape.numel()
    ]
    if not stacks and axis == 0 and all(label.kind is Kind.BATCH for label in op.labels) and len(set(op.shapes)) == 1:
        return agreed(op.labels)  # batch after batch: the pattern of samples just repeats
    return agreed(labels)


def _repeat(op: Op, result: torch.Size, number: int) -> Label:
    return op.move_first(result, lambda axis: axis + len(result) - len(op.shapes[0]))


def _embedding(op: Op, result: torch.Size, number: int) -> Label:
    return op.move(result, lambda axis: axis, 1)._replace(learned=True) if op.labels[0].kind <= Kind.LEARNED else LOST


def _index(op: Op, result: torch.Size, number: int) -> Label:
    first = next(axis for axis, index in enumerate(op.named["indices"]) if index is not None)
    before, one_index = op.shapes[0], len(op.tensors) == 2 and op.tensors[1].dtype in (torch.int32, torch.int64)
    if one_index and first == 0 and op.labels[0].kind <= Kind.LEARNED:  # a look-up in a table
        return op.move(result, lambda axis: axis, 1)._replace(learned=op.labels[0].learned)
    return op.move_first(result, lambda axis: axis if axis < first and before[:first] == result[:first] else -1)


def factors(op: Op) -> tuple[int, int]:
    """Which operands a matrix product multiplies."""
    return len(op.tensors) - 2, len(op.tensors) - 1


def _product(op: Op, result: torch.Size, number: int) -> Label:
    left, right = factors(op)
    rank, other_rank = len(op.shapes[left]), len(op.shapes[right])
    labels = [
        op.move(result, lambda axis: None if axis == rank - 1 else axis, left),
        op.move(result, lambda axis: None if axis == max(other_rank - 2, 0) else axis, right),
    ]
    if any(label.kind is Kind.MIXED for label in labels):
        return MIXED
    leading = len(result) == 3 and all(axis_of(result, step, op.size) == 0 for label in labels for step in label.steps)
    if not leading and any(label.kind is Kind.LOST for label in labels):
        return LOST
    return agreed(labels)._replace(lifted=False)


def _convolution(op: Op, result: torch.Size, number: int) -> Label:
    return _spatial(op, result, number)._replace(lifted=False)


def _frames(op: Op, result: torch.Size, number: int) -> Label:
    """How `stft` cuts each signal into windows."""
    return _spatial(op, result, number) if op.named["stride"][0] == inner(op.shapes[0], 0) else LOST


def _constant(op: Op, result: torch.Size, number: int) -> Label:
    return FIXED


_FAMILIES: dict[Rule, str] = {
    _reshape: "view _unsafe_view reshape _reshape_alias squeeze unsqueeze alias detach clone _to_copy lift_fresh",
    _permute: "permute transpose t",
    _pointwise: "expand native_dropout _prelu_kernel log_sigmoid_forward rrelu_with_noise hardtanh "
    "elu celu mish softplus softshrink hardshrink leaky_relu threshold masked_fill where floor_divide tril triu "
    "hardswish hardsigmoid mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits",
    _copy: "copy",
    _keeps_axes: "split split_with_sizes unsafe_split constant_pad_nd glu scatter_add index_put",
    _slice: "slice",
    _scatter: "scatter",
    _along_axes: "_softmax _log_softmax _safe_softmax flip roll cumsum cumprod sort topk index_select gather "
    "_fft_r2c _fft_c2c _fft_c2r",
    _reduce: "sum mean amax amin max min argmax argmin prod var std var_mean std_mean logsumexp linalg_vector_norm "
    "norm any all median",
    _select: "select unbind",
    _join: "cat stack",
    _repeat: "repeat",
    _embedding: "embedding",
    _index: "index _unsafe_index",
    _product: "mm addmm _addmm_activation bmm baddbmm mv addmv dot",
    _convolution: "convolution",
    _frames: "as_strided",
    _spatial: "im2col col2im unfold pixel_shuffle pixel_unshuffle channel_shuffle "
    "grid_sampler_2d grid_sampler_3d _transformer_encoder_layer_fwd",
    _constant: "zeros_like ones_like full_like empty_like rand_like randn_like new_zeros new_ones new_full",
}
_RULES = {name: rule for rule, names in _FAMILIES.items() for name in names.split()}
_BY_WORD = ("pool", "upsample", "_pad", "batch_norm", "layer_norm", "group_norm", "rms_norm", "scaled_dot_product")


@functools.cache
def rule_for(function: Any) -> Rule | None:
    name = compat.op_name(function)
    if function.namespace != "aten":
        return None
    if name in _RULES:
        return _RULES[name]
    if torch.Tag.pointwise in function.tags:
        return _pointwise
    return _spatial if any(word in name for word in _BY_WORD) and "packed" not in name else None
