"""How each family of ops passes a label on. An op that is not listed loses it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .. import compat
from .labels import (
    FIXED,
    INPUT,
    LOST,
    MIXED,
    Kind,
    Label,
    Origin,
    agreed,
    at_steps,
    axis_of,
    inner,
    merged,
    moved,
    spared,
)


@dataclasses.dataclass
class Op:
    """One op with a batch, or its samples, among its operands."""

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

    def spare(self, axes: Iterable[int], operand: int = 0) -> None:
        self.labels[operand] = spared(self.labels[operand], self.size, self.shapes[operand], axes)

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


def _expand(op: Op, result: torch.Size, number: int) -> Label:
    return _pointwise(op, result, number)._replace(copied=op.labels[0].copied or result.numel() > op.shapes[0].numel())


def pairs_rows(function: Any) -> bool:
    """True for an op that takes row `i` of each operand together."""
    return rule_for(function) is _pointwise or compat.op_name(function) in _ROW_BY_ROW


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
    return Label(Kind.ONE, frozenset({sample % op.size}), origin, label.learned, assumed=label.assumed)


def _select(op: Op, result: torch.Size, number: int) -> Label:
    axis = op.axis()
    picked = _pick(op, op.named.get("index", number), axis)
    return picked or op.move_first(result, lambda other: None if other == axis else other - (other > axis))


def _slice(op: Op, result: torch.Size, number: int) -> Label:
    axis = op.axis()
    picked = _pick(op, op.named["start"] or 0, axis) if result[axis] == 1 else None
    return picked or _keeps_axes(op, result, number)


def _split(op: Op, result: torch.Size, number: int) -> Label:
    axis, sizes = op.axis(), op.named.get("split_sizes") or [op.named["split_size"]]
    return (_pick(op, number, axis) if set(sizes) == {1} else None) or _keeps_axes(op, result, number)


def _scatter(op: Op, result: torch.Size, number: int) -> Label:
    """Into a constant, as `one_hot` does, the index says where the batch is."""
    if op.labels[0].kind is Kind.BATCH:
        return _keeps_axes(op, result, number)
    label = op.move(result, lambda axis: -1 if axis == op.axis() else axis, 1)
    return label if label.kind is Kind.BATCH else LOST


def _join(op: Op, result: torch.Size, number: int) -> Label:
    axis, stacks = op.axis(rank=len(result)), op.name == "stack"
    samples = [label.steps if label.kind is Kind.ONE else None for label in op.labels]
    if (
        samples == [frozenset({sample}) for sample in range(op.size)] and len(set(op.shapes)) == 1
    ):  # the end of a loop over them
        step = inner(result, axis) * (result[axis] // op.size)
        return at_steps([step])._replace(learned=op.labels[0].learned) if step else LOST
    labels = [
        op.move(result, lambda other: other + (other >= axis) if stacks else -1 if other == axis else other, operand)
        for operand, shape in enumerate(op.shapes)
        if shape.numel()
    ]
    if not stacks and axis == 0 and all(label.kind is Kind.BATCH for label in op.labels) and len(set(op.shapes)) == 1:
        return agreed(op.labels)  # batch after batch: the pattern of samples just repeats
    return agreed(labels)


def _repeat(op: Op, result: torch.Size, number: int) -> Label:
    before = op.shapes[0]
    label = moved(op.labels[0], op.size, before, result, lambda axis: axis + len(result) - len(before), tiles=True)
    if result.numel() == before.numel():
        return label
    return label._replace(copied=True, origin=op.origin(f"repeat made {list(result)} from {list(before)}"))


def _embedding(op: Op, result: torch.Size, number: int) -> Label:
    return op.move(result, lambda axis: axis, 1)._replace(learned=True) if _is_apart(op.labels[0]) else LOST


def _is_apart(label: Label) -> bool:
    """It is no part of the batch: weights, or a constant that the call was not seen to make."""
    return label.kind <= Kind.LEARNED or label in (LOST, INPUT)


def _step_of(samples: torch.Tensor, size: int) -> int | None:
    """The step of a tensor whose elements belong to these samples, if it has one."""
    flat = samples.reshape(-1)
    if flat.is_meta or not flat.numel() or flat.numel() % size:
        return None
    step = int((flat == 1).int().argmax())
    return step if step and torch.equal(flat, torch.arange(len(flat), device=flat.device) // step % size) else None


def _taken(op: Op, index: torch.Tensor, axis: int, after: int) -> Label:
    """Where the batch is once `index` has picked along its `axis`, and is followed by `after` values in the result."""
    label, shape = op.labels[0], op.shapes[0]
    within = label.likeliest // inner(shape, axis)
    step = _step_of(index.long() % shape[axis] // within % op.size, op.size)
    if step is None or not after:
        return MIXED
    return label._replace(
        steps=frozenset({step * after}), likeliest=step * after, copied=label.copied or op.name == "index_select"
    )


def _batch_axis(op: Op) -> int | None:
    return axis_of(op.shapes[0], op.labels[0].likeliest, op.size) if op.labels[0].kind is Kind.BATCH else None


def _index_select(op: Op, result: torch.Size, number: int) -> Label:
    axis = op.axis()
    if axis == _batch_axis(op):
        return _taken(op, op.tensors[1], axis, inner(result, axis))
    if _is_apart(op.labels[0]):  # a look-up in a table
        return op.move(result, lambda _: axis, 1)._replace(learned=op.labels[0].learned)
    return _along_axes(op, result, number)


def _index(op: Op, result: torch.Size, number: int) -> Label:
    indices = {axis: index for axis, index in enumerate(op.named["indices"]) if index is not None}
    first, last, before = min(indices), max(indices), op.shapes[0]
    if any(index.dtype not in (torch.int32, torch.int64) for index in indices.values()):  # a mask
        return op.move_first(result, lambda axis: axis if axis < first and before[:first] == result[:first] else -1)
    picks = torch.broadcast_shapes(*(index.shape for index in indices.values()))
    start = first if last - first + 1 == len(indices) else 0  # indices that stand apart put their axes in front
    if _is_apart(op.labels[0]):  # a look-up in a table
        labels = [
            op.move(result, lambda axis, shape=shape: start + axis + len(picks) - len(shape), operand)  # type: ignore[misc]
            for operand, shape in enumerate(op.shapes)
            if operand
        ]
        return agreed(labels)._replace(learned=op.labels[0].learned)
    if (axis := _batch_axis(op)) in indices:
        return _taken(op, indices[axis].expand(picks), axis, inner(result, start + len(picks) - 1))
    places: list[int | None] = [axis for axis in range(len(before)) if axis not in indices]
    places[start:start] = [None] * len(picks)
    return op.move_first(result, lambda axis: places.index(axis) if axis in places else None)


def _put(op: Op, result: torch.Size, number: int) -> Label:
    """`out[arange(B), ...] = values` makes a batch of a constant."""
    rows = op.named["indices"][0]
    if op.labels[0].kind is Kind.BATCH:
        return _keeps_axes(op, result, number)
    is_rows = rows is not None and rows.dtype is torch.int64 and rows.numel() == len(rows) == result[0] == op.size
    leads = all(label.likeliest == inner(shape, 0) for label, shape in zip(op.labels, op.shapes) if label.likeliest)
    return at_steps([inner(result, 0)]) if is_rows and leads and _step_of(rows, op.size) else LOST


def factors(op: Op) -> tuple[int, int]:
    """Which operands a matrix product multiplies."""
    return len(op.tensors) - 2, len(op.tensors) - 1


def _product(op: Op, result: torch.Size, number: int) -> Label:
    pair = factors(op)
    summed = len(op.shapes[pair[0]]) - 1, max(len(op.shapes[pair[1]]) - 2, 0)
    labels = []
    for operand, other, along in zip(pair, reversed(pair), summed):
        if op.labels[other].kind is Kind.LEARNED:
            op.spare([along], operand)
        label = op.move(result, lambda axis, along=along: None if axis == along else axis, operand)  # type: ignore[misc]
        # An input that is not known to be a batch may be one only if it has as many rows.
        kept = [size for axis, size in enumerate(op.shapes[operand]) if axis != along][-1:]
        rows = op.shapes[other][0 if len(result) < 3 and other == pair[0] else -2 if other == pair[0] else -1]
        is_constant = label == LOST or (label == INPUT and not {op.size, rows} & set(kept))
        labels.append(FIXED if is_constant and op.labels[operand].kind is Kind.LOST else label)
    batches = [label for label in labels if label.kind is Kind.BATCH]
    leading = len(result) == 3 and batches and all(axis_of(result, each.likeliest, op.size) == 0 for each in batches)
    if not leading and any(label.kind in (Kind.MIXED, Kind.LOST) for label in labels):
        return merged([label for label in labels if label.kind is not Kind.BATCH])
    return agreed(labels)._replace(lifted=False)


def _linear(op: Op, result: torch.Size, number: int) -> Label:
    """Apple's GPUs have a kernel for it. Elsewhere it is seen as a product."""
    if not _is_apart(op.labels[1]):
        return MIXED
    op.spare([last := len(result) - 1])
    return op.move_first(result, lambda axis: None if axis == last else axis)._replace(lifted=False)


def _convolution(op: Op, result: torch.Size, number: int) -> Label:
    if op.named["groups"] == 1:
        op.spare([1])
    op.spare(axis for axis, size in enumerate(op.shapes[1]) if axis > 1 and size > 1)
    return _spatial(op, result, number)._replace(lifted=False)


def _attention(op: Op, result: torch.Size, number: int) -> Label:
    if not number:
        op.spare([len(result) - 2, len(result) - 1])
    return _spatial(op, result, number)


def _frames(op: Op, result: torch.Size, number: int) -> Label:
    """How `stft` cuts each signal into windows."""
    return _spatial(op, result, number) if op.named["stride"][0] == inner(op.shapes[0], 0) else LOST


def _new(op: Op, result: torch.Size, number: int) -> Label:
    """A kernel that no mode can see may be about to fill it."""
    return LOST


def _constant(op: Op, result: torch.Size, number: int) -> Label:
    return FIXED


_FAMILIES: dict[Rule, str] = {
    _reshape: "view _unsafe_view reshape _reshape_alias squeeze unsqueeze alias detach clone _to_copy lift_fresh",
    _permute: "permute transpose t",
    _expand: "expand",
    _pointwise: "native_dropout _prelu_kernel log_sigmoid_forward rrelu_with_noise hardtanh "
    "elu celu mish softplus softshrink hardshrink leaky_relu threshold masked_fill where floor_divide tril triu "
    "hardswish hardsigmoid mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits",
    _copy: "copy",
    _keeps_axes: "constant_pad_nd glu slice_scatter select_scatter index_add index_copy index_fill",
    _split: "split split_with_sizes unsafe_split",
    _put: "index_put _index_put_impl",
    _index_select: "index_select",
    _linear: "linear",
    _new: "empty_like new_empty new_empty_strided",
    _slice: "slice",
    _scatter: "scatter scatter_add scatter_reduce",
    _along_axes: "_softmax _log_softmax _safe_softmax flip roll cumsum cumprod sort topk gather "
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
    "grid_sampler_2d grid_sampler_3d cudnn_grid_sampler",
    _attention: "_transformer_encoder_layer_fwd _native_multi_head_attention",
    _constant: "zeros_like ones_like full_like rand_like randn_like new_zeros new_ones new_full",
}
_RULES = {name: rule for rule, names in _FAMILIES.items() for name in names.split()}
_ROW_BY_ROW = ("cat", "bmm", "baddbmm", "nll_loss_forward")
_BY_WORD = ("pool", "upsample", "_pad", "batch_norm", "layer_norm", "group_norm", "rms_norm", "fake_quant", "_fq_")


@functools.cache
def rule_for(function: Any) -> Rule | None:
    name = compat.op_name(function)
    if function.namespace != "aten":
        return None
    if name in _RULES:
        return _RULES[name]
    if torch.Tag.pointwise in function.tags:
        return _pointwise
    if "scaled_dot_product" in name:
        return _attention
    return _spatial if any(word in name for word in _BY_WORD) and "packed" not in name else None
