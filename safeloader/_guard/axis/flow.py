"""The rules that say where the batch is in the result of an op. An op that has no rule loses the batch axis.

A rule serves a family of ops, and is listed in `_FAMILIES` at the end. It is called once for each result of the op,
with the op, the shape of that result, and its number among the results. Most rules only say which axis of the result
each axis of an operand becomes, and leave the arithmetic to `Op.move`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from .. import compat
from ..stack import call_site, current_callers
from .batch_axis import (
    COMBINED,
    CONSTANT,
    LOST,
    MIXED,
    OTHER_INPUT,
    UNKNOWN,
    BatchAxis,
    Destinations,
    Kind,
    Origin,
    axis_holding,
    elements_after,
    in_common,
    moved,
    with_spacings,
    without_a_rule,
)
from .op import Op, last_axes

Rule = Callable[[Op, torch.Size, int], BatchAxis]


def _origin(text: str) -> Origin:
    return Origin(text, current_callers(), call_site())


def _combining(axes: range, combined: Collection[int]) -> Destinations:
    """Return the destinations under which every axis stays in its place, and the `combined` ones are combined."""
    return [COMBINED if axis in combined else axis for axis in axes]


def _removing(axes: range, removed: Collection[int]) -> Destinations:
    """Return the destinations under which the `removed` axes are combined away, and the others close up."""
    kept = [axis for axis in axes if axis not in removed]
    return [kept.index(axis) if axis in kept else COMBINED for axis in axes]


def _all_but(axes: range, unknown: int) -> Destinations:
    """Return the destinations under which every axis stays in its place, except for one that cannot be followed."""
    return [UNKNOWN if axis == unknown else axis for axis in axes]


def _given_axes(given: int | Iterable[int] | None, rank: int) -> set[int]:
    """Return the axes that a `dim` argument names, none of them negative."""
    if given is None:
        return set()
    if isinstance(given, int):
        return {given % rank}
    return {axis % rank for axis in given}


def _holds_no_samples(batch_axis: BatchAxis) -> bool:
    """Return True for weights, for constants, and for what has come from outside the call and is not the batch."""
    return batch_axis.kind <= Kind.LEARNED or batch_axis in (LOST, OTHER_INPUT)


def _without_the_batches(operands: list[BatchAxis]) -> BatchAxis:
    """Return what the result is when operands of unknown layout outweigh those that are batches."""
    return without_a_rule([operand for operand in operands if not operand.is_batch])


# Views and copies


def _reshape(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Follow a view or a copy that keeps the elements in their order, and so keeps the spacings.

    What is left to decide is whether this op is the one to name, should a later layer misread the batch. It is if it
    takes the batch off axis 0, or folds it into another axis.
    """
    batch_axis = op.batch_axes[0]
    before = op.shapes[0]
    if before.numel() != result.numel() or not batch_axis.is_batch:
        return LOST
    if before == result:
        return batch_axis

    if result.count(1) > before.count(1):
        batch_axis = batch_axis._replace(has_new_axis=True)
    if _is_batch_first(batch_axis, result, op.size):
        return batch_axis._replace(origin=None)
    if not _has_an_axis_to_itself(batch_axis, before, op.size):
        return batch_axis  # an earlier op has folded it
    was_batch_first = _is_batch_first(batch_axis, before, op.size)
    if not was_batch_first and _has_an_axis_to_itself(batch_axis, result, op.size):
        return batch_axis  # an earlier op has moved it

    origin = _origin(f"made {list(result)} from {list(before)}")
    if was_batch_first and _cuts_across_axes(before, result, op.size):
        origin = origin._replace(cuts_across_axes=True)
    return batch_axis._replace(origin=origin)


def _is_batch_first(batch_axis: BatchAxis, shape: torch.Size, size: int) -> bool:
    """Return True if axis 0 is the batch and nothing else."""
    return batch_axis.is_on(shape, 0, size) and shape[0] == size


def _has_an_axis_to_itself(batch_axis: BatchAxis, shape: torch.Size, size: int) -> bool:
    """Return True if some axis is the batch and nothing else, whichever of the spacings is right."""
    for spacing in batch_axis.spacings:
        axis = axis_holding(shape, spacing, size)
        if axis is None or shape[axis] != size:
            return False
    return True


def _cuts_across_axes(before: torch.Size, result: torch.Size, size: int) -> bool:
    """Return True for a view such as `x.view(-1, 400)` whose width does not fit the axes that it flattens.

    A width that fits is a multiple or a divisor of the size of every trailing block: of W, of H * W, and so on.
    """
    if len(result) != 2 or result[0] <= size:
        return False
    width = result[1]
    blocks = [elements_after(before, axis) for axis in range(len(before))]
    return any(width % block != 0 and block % width != 0 for block in blocks)


def _permute(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Follow an op that puts the axes in another order."""
    order = list(range(len(result)))  # for each axis of the result, the operand's axis that it was
    if op.name == "permute":
        order = [axis % len(result) for axis in op.named["dims"]]
    elif op.name == "t":
        order.reverse()
    else:
        one = op.axis("dim0")
        other = op.axis("dim1")
        order[one], order[other] = other, one
    return op.move(0, result, [order.index(axis) for axis in op.axes_of(0)])


def _repeat(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Follow `repeat`, which lays whole copies of its operand one after another along each axis."""
    before = op.shapes[0]
    batch_axis = moved(op.batch_axes[0], op.size, before, result, last_axes(len(before), len(result)), tiles=True)
    if result.numel() == before.numel():
        return batch_axis
    return batch_axis._replace(is_repeated=True, origin=_origin(f"repeat made {list(result)} from {list(before)}"))


def _windows(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Follow `as_strided` where it keeps axis 0, which is how `stft` cuts each signal into windows."""
    if op.named["stride"][0] != elements_after(op.shapes[0], 0):
        return LOST
    return _leading_axes(op, result, number)


# Ops on each element


def _pointwise(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Follow an op that broadcasts its operands to one shape, and takes them together element by element."""
    operands = op.broadcast(result)
    fills_the_result = any(operand.is_batch and shape == result for operand, shape in zip(operands, op.shapes))
    # A batch that is broadcast against a tensor of unknown layout may be making a table of pairs.
    if not fills_the_result and any(operand.is_unknown for operand in operands):
        return _without_the_batches(operands)
    return in_common(operands)


def _expand(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Follow `expand`, which repeats each sample if it adds any elements."""
    is_repeated = op.batch_axes[0].is_repeated or result.numel() > op.shapes[0].numel()
    return _pointwise(op, result, number)._replace(is_repeated=is_repeated)


def _copy(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Follow `target.copy_(source)`, which leaves nothing of the target."""
    return op.broadcast(result)[1]


# Ops along some of the axes


def _same_axes(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Follow an op whose result has the axes of its first operand, some of them resized."""
    if len(result) != len(op.shapes[0]):
        return LOST
    return op.move_first(result, op.axes_of(0))


def _along_axes(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Follow an op that keeps all axes, and rearranges or combines the values along those that it is given."""
    rank = len(op.shapes[0])
    axes = _given_axes(op.named.get("dim", op.named.get("dims")), rank)
    if not axes or len(result) != rank:
        return LOST
    return op.move_first(result, _combining(op.axes_of(0), axes))


def _leading_axes(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Follow an op such as pooling, which keeps the axes in front of the first one that it resizes."""
    if number > 0:
        return LOST  # a statistic or an index
    before = op.shapes[0]
    destinations = [axis if before[: axis + 1] == result[: axis + 1] else UNKNOWN for axis in op.axes_of(0)]
    return op.move_first(result, destinations)


def _reduce(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Follow an op such as `sum`, which combines along the axes that it is given, or else along all."""
    if len(op.tensors) > 1:  # max(a, b)
        return _pointwise(op, result, number)
    axes = op.axes_of(0)
    reduced = _given_axes(op.named.get("dim"), len(axes))
    if not reduced:
        reduced = set(axes)
    if len(result) == len(axes):  # keepdim=True
        return op.move_first(result, _combining(axes, reduced))
    return op.move_first(result, _removing(axes, reduced))


# Taking a batch apart, and putting it together


def _one_sample(op: Op, sample: int, axis: int) -> BatchAxis | None:
    """Return what one place along `axis` holds if that axis is the batch and nothing else. Otherwise return None."""
    batch_axis = op.batch_axes[0]
    shape = op.shapes[0]
    if shape[axis] != op.size or not batch_axis.is_on(shape, axis, op.size):
        return None
    return BatchAxis(
        Kind.ONE_SAMPLE,
        sample=sample % op.size,
        origin=_origin(f"indexed {list(shape)} along the batch (getitem [{sample}] on axis {axis})"),
        has_met_weights=batch_axis.has_met_weights,
        is_assumed=batch_axis.is_assumed,
    )


def _select(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Follow `x[i]`, and `unbind`, whose result number `i` is `x[i]`."""
    axis = op.axis()
    sample = _one_sample(op, op.named.get("index", number), axis)
    if sample is not None:
        return sample
    return op.move_first(result, _removing(op.axes_of(0), [axis]))


def _slice(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Follow `x[a:b]`, which may be one sample."""
    axis = op.axis()
    if result[axis] == 1:
        sample = _one_sample(op, op.named["start"] or 0, axis)
        if sample is not None:
            return sample
    return _same_axes(op, result, number)


def _split(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Follow `split`, whose pieces may be single samples."""
    axis = op.axis()
    sizes = op.named.get("split_sizes")
    if not sizes:
        sizes = [op.named["split_size"]]
    if set(sizes) == {1}:
        sample = _one_sample(op, number, axis)
        if sample is not None:
            return sample
    return _same_axes(op, result, number)


def _join(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Follow `cat` and `stack`."""
    axis = op.axis(rank=len(result))
    if len(set(op.shapes)) == 1:
        if [operand.sample for operand in op.batch_axes] == list(range(op.size)):
            return _rejoined_samples(op, result, axis)
        if op.name == "cat" and axis == 0 and all(operand.is_batch for operand in op.batch_axes):
            return in_common(op.batch_axes)  # batch after batch: the pattern of samples just repeats

    operands = []
    for operand, shape in enumerate(op.shapes):
        if shape.numel() == 0:
            continue
        destinations: Destinations
        if op.name == "stack":
            destinations = [other for other in range(len(result)) if other != axis]
        else:
            destinations = _all_but(op.axes_of(operand), axis)
        operands.append(op.move(operand, result, destinations))
    return in_common(operands)


def _rejoined_samples(op: Op, result: torch.Size, axis: int) -> BatchAxis:
    """Return the batch that is made at the end of a loop over the samples, by joining them in order along `axis`."""
    places = result[axis] // op.size  # that one sample takes along the axis
    spacing = places * elements_after(result, axis)
    if spacing == 0:
        return LOST
    return with_spacings([spacing])._replace(has_met_weights=op.batch_axes[0].has_met_weights)


# Indexing with tensors


def _embedding(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Follow a look-up in a table of weights, whose result has the axes of the indices and one more."""
    if not _holds_no_samples(op.batch_axes[0]):
        return LOST
    return op.move(1, result, op.axes_of(1))._replace(has_met_weights=True)


def _index_select(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Follow `index_select`, which is also how `repeat_interleave` repeats the samples."""
    axis = op.axis()
    source = op.batch_axes[0]
    if axis == _likeliest_axis(op):
        return _picked_samples(op, op.tensors[1], axis, elements_after(result, axis))
    if _holds_no_samples(source):  # a look-up in a table, so the index says where the batch is
        batch_axis = op.move(1, result, [axis for _ in op.axes_of(1)])
        return batch_axis._replace(has_met_weights=source.has_met_weights)
    return _along_axes(op, result, number)


def _index(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Follow `x[i, :, j]`, where `i` and `j` are tensors.

    The indices are broadcast to one shape. Its axes take the place of the indexed ones if those are neighbours, and
    otherwise go in front.
    """
    indices = {axis: index for axis, index in enumerate(op.named["indices"]) if index is not None}
    first = min(indices)
    if any(index.dtype not in (torch.int32, torch.int64) for index in indices.values()):
        return _masked(op, result, first)

    index_shape = torch.broadcast_shapes(*(index.shape for index in indices.values()))
    are_neighbours = max(indices) - first + 1 == len(indices)
    start = first if are_neighbours else 0
    end = start + len(index_shape)

    source = op.batch_axes[0]
    if _holds_no_samples(source):  # a look-up in a table, so the indices say where the batch is
        operands = range(1, len(op.shapes))
        batch_axes = [op.move(each, result, last_axes(len(op.shapes[each]), end)) for each in operands]
        return in_common(batch_axes)._replace(has_met_weights=source.has_met_weights)

    batch_at = _likeliest_axis(op)
    if batch_at in indices:
        return _picked_samples(op, indices[batch_at].expand(index_shape), batch_at, elements_after(result, end - 1))

    # For each axis of the result, the axis of the source that it was. Those of the indices were none.
    sources: list[int | None] = [axis for axis in op.axes_of(0) if axis not in indices]
    sources[start:start] = [None] * len(index_shape)
    return op.move_first(result, [sources.index(axis) if axis in sources else COMBINED for axis in op.axes_of(0)])


def _masked(op: Op, result: torch.Size, first_masked: int) -> BatchAxis:
    """Return where the batch is in `x[:, mask]`. Only the axes in front of the mask can be followed."""
    keeps_the_front = op.shapes[0][:first_masked] == result[:first_masked]
    destinations = [axis if keeps_the_front and axis < first_masked else UNKNOWN for axis in op.axes_of(0)]
    return op.move_first(result, destinations)


def _likeliest_axis(op: Op) -> int | None:
    """Return the axis of the first operand that most likely holds the batch, or None if it is no batch."""
    batch_axis = op.batch_axes[0]
    if not batch_axis.is_batch:
        return None
    return axis_holding(op.shapes[0], batch_axis.likeliest, op.size)


def _picked_samples(op: Op, index: torch.Tensor, axis: int, elements_per_index: int) -> BatchAxis:
    """Return where the batch is once `index` has picked places along the `axis` that holds it.

    The result is still a batch if the samples come in their order and equally often, as in 0, 0, 1, 1, 2, 2.
    """
    batch_axis = op.batch_axes[0]
    shape = op.shapes[0]
    places_per_sample = batch_axis.likeliest // elements_after(shape, axis)
    places = index.long() % shape[axis]  # an index may be negative
    samples = places // places_per_sample % op.size
    indices_per_sample = _spacing_of(samples, op.size)
    if indices_per_sample is None or elements_per_index == 0:
        return MIXED
    spacing = indices_per_sample * elements_per_index
    is_repeated = batch_axis.is_repeated or op.name == "index_select"
    return batch_axis._replace(spacings=frozenset({spacing}), likeliest=spacing, is_repeated=is_repeated)


def _spacing_of(samples: torch.Tensor, size: int) -> int | None:
    """Return the spacing of a tensor whose elements belong to these samples, or None if they follow no spacing."""
    flat = samples.reshape(-1)
    if flat.is_meta or flat.numel() == 0 or flat.numel() % size != 0:
        return None
    spacing = int((flat == 1).int().argmax())  # where sample 1 begins
    if spacing == 0:
        return None
    expected = torch.arange(len(flat), device=flat.device) // spacing % size
    if not torch.equal(flat, expected):
        return None
    return spacing


def _scatter(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Follow `scatter`. Into a constant, as `one_hot` does it, the index says where the batch is."""
    if op.batch_axes[0].is_batch:
        return _same_axes(op, result, number)
    batch_axis = op.move(1, result, _all_but(op.axes_of(1), op.axis()))
    if not batch_axis.is_batch:
        return LOST
    return batch_axis


def _index_put(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Follow `out[indices] = values`. With `arange(size)` as the first index, it makes a batch of a constant."""
    rows = op.named["indices"][0]
    if op.batch_axes[0].is_batch:
        return _same_axes(op, result, number)
    if rows is None or rows.dtype is not torch.int64 or not rows.numel() == len(rows) == result[0] == op.size:
        return LOST
    for operand, shape in zip(op.batch_axes, op.shapes):
        if operand.is_batch and operand.likeliest != elements_after(shape, 0):
            return LOST  # its rows are not the samples
    if _spacing_of(rows, op.size) is None:
        return LOST
    return with_spacings([elements_after(result, 0)])


# Layers


def _product(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Follow a matrix product.

    A factor of unknown layout may hold samples too, and the result is then a table of pairs. It is not if the batch is
    on axis 0 of a batched product, since each sample then has a product of its own.
    """
    left, right = op.factors()
    factors = [_factor(op, result, left, right), _factor(op, result, right, left)]
    axes = {axis_holding(result, factor.likeliest, op.size) for factor in factors if factor.is_batch}
    is_one_product_per_sample = len(result) == 3 and axes == {0}
    if not is_one_product_per_sample and any(factor.is_unknown for factor in factors):
        return _without_the_batches(factors)
    return in_common(factors)._replace(has_new_axis=False)


def _factor(op: Op, result: torch.Size, factor: int, other: int) -> BatchAxis:
    """Return what one factor of a matrix product brings to the result."""
    summed = op.summed_axis(factor)
    if op.batch_axes[other].kind is Kind.LEARNED:
        op.narrow(factor, [summed])
    batch_axis = op.batch_axes[factor]
    if batch_axis == LOST:
        return CONSTANT
    if batch_axis == OTHER_INPUT and not _may_be_another_batch(op, result, factor, other):
        return CONSTANT
    return op.move(factor, result, _combining(op.axes_of(factor), [summed]))


def _may_be_another_batch(op: Op, result: torch.Size, factor: int, other: int) -> bool:
    """Return True if a factor brings as many rows or columns to the result as the batch, or the other factor, has."""
    summed = op.summed_axis(factor)
    kept = [length for axis, length in enumerate(op.shapes[factor]) if axis != summed]
    if not kept:
        return False
    if other > factor:
        others_length = op.shapes[other][-1]  # the columns of the right factor
    elif len(result) < 3:
        others_length = op.shapes[other][0]  # the rows of the left factor
    else:
        others_length = op.shapes[other][-2]
    return kept[-1] in (op.size, others_length)


def _linear(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Follow `linear`, for which Apple's GPUs have a kernel. Elsewhere it is seen as a product."""
    if not _holds_no_samples(op.batch_axes[1]):
        return MIXED
    features = len(result) - 1
    op.narrow(0, [features])
    return op.move_first(result, _combining(op.axes_of(0), [features]))._replace(has_new_axis=False)


def _convolution(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Follow a convolution, which combines the channels, and the axes along which its kernel is longer than 1."""
    if op.named["groups"] == 1:
        op.narrow(0, [1])
    kernel = op.shapes[1]
    op.narrow(0, [axis for axis in range(2, len(kernel)) if kernel[axis] > 1])
    return _leading_axes(op, result, number)._replace(has_new_axis=False)


def _attention(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Follow fused attention, which combines along the last two axes: time and features."""
    if number == 0:
        op.narrow(0, last_axes(2, len(result)))
    return _leading_axes(op, result, number)


# New tensors


def _empty(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Give up on an empty tensor, since a kernel that no mode can see may be about to fill it."""
    return LOST


def _constant(op: Op, result: torch.Size, number: int) -> BatchAxis:
    """Follow an op such as `zeros_like`, which takes nothing from its operand but a shape or a dtype."""
    return CONSTANT


_FAMILIES: dict[Rule, str] = {
    _reshape: "view _unsafe_view reshape _reshape_alias squeeze unsqueeze alias detach clone _to_copy lift_fresh",
    _permute: "permute transpose t",
    _repeat: "repeat",
    _windows: "as_strided",
    # These are the ones that torch does not tag as pointwise.
    _pointwise: "native_dropout _prelu_kernel log_sigmoid_forward rrelu_with_noise hardtanh "
    "elu celu mish softplus softshrink hardshrink leaky_relu threshold masked_fill where floor_divide tril triu "
    "hardswish hardsigmoid mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits",
    _expand: "expand",
    _copy: "copy",
    _same_axes: "constant_pad_nd glu slice_scatter select_scatter index_add index_copy index_fill",
    _along_axes: "_softmax _log_softmax _safe_softmax flip roll cumsum cumprod sort topk gather "
    "_fft_r2c _fft_c2c _fft_c2r",
    _leading_axes: "im2col col2im unfold pixel_shuffle pixel_unshuffle channel_shuffle "
    "grid_sampler_2d grid_sampler_3d cudnn_grid_sampler",
    _reduce: "sum mean amax amin max min argmax argmin prod var std var_mean std_mean logsumexp linalg_vector_norm "
    "norm any all median",
    _select: "select unbind",
    _slice: "slice",
    _split: "split split_with_sizes unsafe_split",
    _join: "cat stack",
    _embedding: "embedding",
    _index_select: "index_select",
    _index: "index _unsafe_index",
    _scatter: "scatter scatter_add scatter_reduce",
    _index_put: "index_put _index_put_impl",
    _product: "mm addmm _addmm_activation bmm baddbmm mv addmv dot",
    _linear: "linear",
    _convolution: "convolution",
    _attention: "_transformer_encoder_layer_fwd _native_multi_head_attention",
    _empty: "empty_like new_empty new_empty_strided",
    _constant: "zeros_like ones_like full_like rand_like randn_like new_zeros new_ones new_full",
}
_RULE_BY_NAME = {name: rule for rule, names in _FAMILIES.items() for name in names.split()}

# These families have an op for each rank and backend, so their members are known by a word in the name.
_KEEP_LEADING_AXES = (
    "pool",
    "upsample",
    "_pad",
    "batch_norm",
    "layer_norm",
    "group_norm",
    "rms_norm",
    "fake_quant",
    "_fq_",
)


@functools.cache
def rule_for(function: Any) -> Rule | None:
    """Return the rule for an op, or None if the batch cannot be followed through it."""
    if function.namespace != "aten":
        return None
    name = compat.op_name(function)
    if name in _RULE_BY_NAME:
        return _RULE_BY_NAME[name]
    if torch.Tag.pointwise in function.tags:
        return _pointwise
    if "scaled_dot_product" in name:
        return _attention
    if "packed" not in name and any(word in name for word in _KEEP_LEADING_AXES):
        return _leading_axes
    return None


def is_pointwise(op: Op) -> bool:
    return rule_for(op.function) is _pointwise
