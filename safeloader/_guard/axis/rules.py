"""What counts as misreading the batch. Each rule gives a verdict only if every hypothesis leads to one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._core.fields import dtype_name
from ..._core.findings import Level
from ..._core.text import count
from ..weights import is_stock as is_stock
from ..weights import modules_of
from ..where import in_loss_function, site
from .evidence import is_shape_of_a_running_batch
from .flow import Op, broadcast_labels, factors
from .labels import Kind, Label, Origin, axis_of, inner, varies

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
SEQUENCE_LAYERS = (nn.RNNBase, nn.MultiheadAttention, nn.TransformerEncoderLayer)
FUSED_ATTENTION = "scaled_dot_product_attention"
AXIS_CHECKS = (
    "batch-as-channels",
    "batch-as-time",
    "batch-as-features",
    "loss-broadcast",
    "mispaired-rows",
    "softmax-over-batch",
    "one-sample-output",
)

_ATTENTION_KERNELS = (
    "flash_attention",
    "flash_attention_for_cpu",
    "efficient_attention",
    "cudnn_attention",
    "attention_math_for_mps",
)
_LAYOUTS = {3: "[N, C, L]", 4: "[N, C, H, W]", 5: "[N, C, D, H, W]"}
_INPUTS = {3: "signal", 4: "image", 5: "volume"}
_MOST_COLOURS = 4
_NO_TRANSPOSE = "do not transpose the input of a layer that has batch_first=True"
_PAIRINGS = ("sub", "rsub", "mul", "mse_loss", "smooth_l1_loss", "huber_loss")


class Verdict(NamedTuple):
    check: str
    problem: str  # completes a sentence that starts with the layer
    got: str
    help: tuple[str, ...]
    level: Level = "error"
    origin: Origin | None = None
    function: str | None = None


class Scene(NamedTuple):
    """What a rule may know beyond its op."""

    size: int
    guessed: bool  # nothing says that axis 0 of the input is a batch
    shuffled: bool
    is_certain: Callable[[], bool]  # False if only sizes say that the input is the batch
    training: bool = True  # the mode of the layer that is running

    def is_sure_of(self, label: Label) -> bool:
        return not label.assumed and self.is_certain()


def has_convolutions(module: nn.Module) -> bool:
    return any(isinstance(part, CONVOLUTIONS) for part in modules_of(module))


def typed(tensor: torch.Tensor, shape: Sequence[int] | None = None) -> str:
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape if shape is None else shape)}"


def unbatched_convolution(
    tensor: torch.Tensor, shape: Sequence[int], size: int, guessed: bool, training: bool
) -> Verdict:
    """Return the verdict on a convolution's input that lacks an axis. If `guessed`, it may be one sample."""
    rank = len(shape) + 1
    noun = _INPUTS[rank]
    got = f"{typed(tensor, shape)}; a batch has {rank} axes here: {_LAYOUTS[rank]}"
    advice = ["give each sample a channel axis (x.unsqueeze(1)) and set in_channels=1"]
    if guessed:
        advice.append(f"if this is one {noun} and not a batch, pass x.unsqueeze(0)")

    # torch allows one unbatched sample, and inference often passes one.
    may_be_inference = not training and not is_shape_of_a_running_batch(shape)
    level: Level = "error"
    problem = f"reads the batch of {count(size, 'sample')} as {count(shape[0], 'channel')} of one {noun}"
    if guessed and (may_be_inference or shape[0] <= _MOST_COLOURS):
        level = "warning"
        problem = f"takes its input as one {noun} of {shape[0]} channels; if it is a batch, it mixes the samples"
    return Verdict("batch-as-channels", problem, got, tuple(advice), level, None, f"conv{rank - 2}d")


def _convolution(op: Op, scene: Scene) -> Verdict | None:
    label, shape, kernel = op.labels[0], op.shapes[0], op.shapes[1]
    # A filter that is kept as a plain tensor has no label. One that is made from the samples comes with groups.
    fixed = op.labels[1].kind is Kind.LOST and not op.tensors[1].requires_grad and op.named["groups"] == 1
    if label.kind is not Kind.BATCH or not (fixed or op.labels[1].kind <= Kind.LEARNED) or len(shape) not in _LAYOUTS:
        return None
    groups = op.named["groups"] if shape[1] % op.named["groups"] == 0 else 1
    grouped = (shape[0], groups, shape[1] // groups, *shape[2:])
    channels = [varies(grouped, 2, step, op.size) for step in label.steps]
    spatial = [axis for axis in range(2, len(shape)) if kernel[axis] > 1]
    under = [any(varies(shape, axis, step, op.size) for axis in spatial) for step in label.steps]
    if not all(map(max, channels, under)):
        return None
    function = f"conv{'_transpose' * op.named['transposed']}{len(shape) - 2}d"
    if any(channels) and label.origin is not None and label.origin.site == site():  # torch added the axis itself
        verdict = unbatched_convolution(op.tensors[0], shape[1:], op.size, not scene.is_sure_of(label), scene.training)
        return verdict._replace(function=function)
    if scene.guessed:
        return None
    problem = (
        f"reads the batch of {op.size} samples as channels"
        if any(channels)
        else f"slides its kernel across the {op.size} samples of the batch"
    )
    got = f"{typed(op.tensors[0])}, read as {_LAYOUTS[len(shape)]}"
    advice = "keep the batch on axis 0: a channel axis comes from x.unsqueeze(1), not unsqueeze(0), with in_channels=1"
    level: Level = "error" if scene.is_sure_of(label) else "warning"
    return Verdict("batch-as-channels", problem, got, (advice,), level, label.origin, function)


def _product(op: Op, scene: Scene) -> Verdict | None:
    left, right = (0, 1) if op.name == "linear" else factors(op)
    data, axis = (
        (left, len(op.shapes[left]) - 1)
        if op.labels[right].kind is Kind.LEARNED
        else (right, max(len(op.shapes[right]) - 2, 0))
    )
    label, shape = op.labels[data], op.shapes[data]
    if label.kind is not Kind.BATCH or op.labels[left + right - data].kind is not Kind.LEARNED:
        return None
    got = f"{typed(op.tensors[data])}; its weights combine axis {axis}"
    keep = "keep the batch axis when you flatten: x.flatten(1) or x.view(x.size(0), -1), and size in_features to match"
    if not all(varies(shape, axis, step, op.size) for step in label.steps):
        if label.origin is None or not label.origin.scrambles:
            return None
        problem = f"gets {shape[0]} rows from {op.size} samples, after a view that cuts across their axes"
        return Verdict("batch-as-features", problem, got, (keep,), "warning", label.origin, "matmul")
    width = shape[axis]
    if axis == len(shape) - 1 and all(width % step == 0 and width < step * op.size for step in label.steps):
        problem = f"gets {width // min(label.steps)} whole samples side by side in each row"
        return Verdict("batch-as-features", problem, got, (keep,), "warning", label.origin, "matmul")
    if width == op.size:
        problem = f"reads the batch of {op.size} samples as {width} features of one sample"
        keep = "keep the batch first and the features last: for one number a sample, x.unsqueeze(1) and in_features=1"
    else:
        problem = f"gets rows of {width} features that mix the values of several samples"
    return Verdict("batch-as-features", problem, got, (keep,), origin=label.origin, function="matmul")


def _softmax(op: Op, scene: Scene) -> Verdict | None:
    label, shape, axis = op.labels[0], op.shapes[0], op.axis()
    if not all(varies(shape, axis, step, op.size) for step in label.steps):
        return None
    advice = "normalise over the classes or features, usually with dim=-1 or dim=1"
    if len(shape) == 1 and in_loss_function():
        advice = "give the loss [N, classes] logits; for one logit per sample, use BCEWithLogitsLoss"
    problem = f"normalises across the {op.size} samples of the batch"
    got = f"{typed(op.tensors[0])}, with dim={axis}"
    return Verdict("softmax-over-batch", problem, got, (advice,), "warning", label.origin, op.name.lstrip("_"))


def _scatter(op: Op, scene: Scene) -> Verdict | None:
    target, index, label = op.shapes[0], op.shapes[1], op.labels[1]
    if label.kind is not Kind.BATCH or len(index) < 2 or (target[0], index[0], index[1]) != (op.size, 1, op.size):
        return None
    if op.axis() != 1 or any(axis_of(index, step, op.size) != 1 for step in label.steps):
        return None
    problem = f"reads the batch of {op.size} samples as channels, and writes them all into the first sample"
    got = f"the index {typed(op.tensors[1])} for a target of {list(target)}"
    return Verdict(
        "batch-as-channels",
        problem,
        got,
        ("use unsqueeze(1), not unsqueeze(0)",),
        origin=label.origin,
        function="scatter",
    )


def _pairing(op: Op, scene: Scene) -> Verdict | None:
    if len(op.tensors) != 2 or any(label.kind is not Kind.BATCH for label in op.labels):
        return None
    one, other = broadcast_labels(op, result := torch.broadcast_shapes(*op.shapes))
    if one.kind is not Kind.BATCH or other.kind is not Kind.BATCH or one.steps & other.steps:
        return None
    if any(axis_of(result, a, op.size) == axis_of(result, b, op.size) for a in one.steps for b in other.steps):
        return None
    # Outside torch's losses, an axis that was added in this very call shows that pairs are wanted. In them, two do.
    lifted = [label.lifted for label in op.labels]
    meant = len(op.shapes[0]) == len(op.shapes[1]) or any(lifted) or result in op.shapes
    if op.tensors[0].requires_grad == op.tensors[1].requires_grad:
        return None
    if all(lifted) if in_loss_function() else meant:
        return None
    prediction, target = (
        _unexpanded(tensor) for tensor in sorted(op.tensors, key=lambda tensor: not tensor.requires_grad)
    )
    problem = f"compares every prediction with every target: they broadcast to {list(result)}"
    advice = "give both one shape: prediction.squeeze(1) or target.unsqueeze(1), whichever lacks the axis"
    return Verdict(
        "loss-broadcast", problem, f"prediction {prediction} against target {target}", (advice,), function=op.name
    )


def _attention(op: Op, scene: Scene) -> Verdict | None:
    label, shape = op.labels[1], op.shapes[1]
    if label.kind is not Kind.BATCH or shape[-2] != op.size:  # samples packed into one sequence come with a mask
        return None
    if any(axis_of(shape, step, op.size) != len(shape) - 2 for step in label.steps):
        return None
    problem = f"reads the batch of {op.size} samples as time steps, so the samples attend to one another"
    got = f"keys of {typed(op.tensors[1])}, read as [N, heads, T, F]"
    level: Level = "warning" if shape[0] == 1 else "error"
    advice = "keep the batch on axis 0: from [N, T, heads, F], use transpose(1, 2)"
    return Verdict("batch-as-time", problem, got, (advice,), level, label.origin, FUSED_ATTENTION)


def _fused_layer(op: Op, scene: Scene) -> Verdict | None:
    """A transformer layer with `batch_first=True` that is being evaluated has no hooks."""
    label, shape = op.labels[0], op.shapes[0]
    if label.kind is not Kind.BATCH or any(axis_of(shape, step, op.size) != 1 for step in label.steps):
        return None
    problem = f"reads the batch of {op.size} samples as time steps, so the samples attend to one another"
    got = f"{typed(op.tensors[0])}, read as [N, T, F] (batch_first=True)"
    level: Level = "warning" if shape[0] == 1 else "error"
    return Verdict("batch-as-time", problem, got, (_NO_TRANSPOSE,), level, label.origin, "a transformer layer")


def mispairing(op: Op, scene: Scene) -> Verdict | None:
    """Two operands have several rows for each sample, in different orders."""
    batches = [(label, shape) for label, shape in zip(op.labels, op.shapes) if label.kind is Kind.BATCH]
    if len(batches) < 2 or not any(label.copied for label, _ in batches):
        return None
    # For each operand and hypothesis: how many rows in a run belong to one sample.
    runs = [{step / inner(shape, 0) for step in label.steps} for label, shape in batches]
    rows = {shape[0] for _, shape in batches}
    ranks = {len(shape) for _, shape in batches} if op.name != "nll_loss_forward" else {1}
    in_rows = all(axis_of(shape, step, op.size) == 0 for label, shape in batches for step in label.steps)
    if len(rows) > 1 or len(ranks) > 1 or not in_rows or set.intersection(*runs):
        return None
    if op.name == "cat" and op.axis() == 0:
        return None
    short, long = int(min(map(min, runs))), int(max(map(max, runs)))
    if all(label.copied for label, _ in batches) and long % (short * op.size) == 0:
        return None  # every sample against every other
    problem = (
        f"pairs rows of different samples: one operand has {long} rows of each sample in turn, and the other {short}"
    )
    got = " and ".join(typed(tensor) for tensor, label in zip(op.tensors, op.labels) if label.kind is Kind.BATCH)
    advice = (
        f"x.repeat({long}, ...) gives samples 0, 1, 2, 0, 1, 2; to match a flattened [N, {long}, ...], "
        f"use x.repeat_interleave({long}, dim=0)"
    )
    origin = next((label.origin for label, _ in batches if label.copied and label.origin), None)
    return Verdict("mispaired-rows", problem, f"{got}, from {op.size} samples", (advice,), "warning", origin, op.name)


def _packing(op: Op, scene: Scene) -> Verdict | None:
    label, shape, batch_first = op.labels[0], op.shapes[0], op.named["batch_first"]
    time = int(batch_first)
    if label.kind is not Kind.BATCH or any(axis_of(shape, step, op.size) != time for step in label.steps):
        return None
    problem = f"reads the batch of {op.size} samples as time steps"
    got = f"{typed(op.tensors[0])}, with batch_first={batch_first}"
    advice = f"pass batch_first={not batch_first} to pack_padded_sequence"
    return Verdict("batch-as-time", problem, got, (advice,), origin=label.origin, function="pack_padded_sequence")


def _unexpanded(tensor: torch.Tensor) -> list[int]:
    shape = [1 if stride == 0 else size for size, stride in zip(tensor.shape, tensor.stride())]
    return shape[1:] if tensor.stride(0) == 0 else shape


OP_RULES: dict[str, Callable[[Op, Scene], Verdict | None]] = {
    "convolution": _convolution,
    **dict.fromkeys(("linear", "mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"), _product),
    **dict.fromkeys(("_softmax", "_log_softmax"), _softmax),
    **dict.fromkeys(_PAIRINGS, _pairing),
    **dict.fromkeys((f"_scaled_dot_product_{kernel}" for kernel in _ATTENTION_KERNELS), _attention),
    "_pack_padded_sequence": _packing,
    "scatter": _scatter,
    "_transformer_encoder_layer_fwd": _fused_layer,
}


def sequence_inputs(module: nn.Module, arguments: Any, options: Any) -> tuple[Any, Any] | None:
    """The input that a layer's output is laid out like, and the one that it mixes along time."""
    if not is_stock(module):
        return None
    values = list(inspect.signature(module.forward).bind(*arguments, **options).arguments.values())
    return values[0], values[1 if isinstance(module, nn.MultiheadAttention) else 0]


def sequence_layer(module: Any, tensor: torch.Tensor, label: Label, scene: Scene) -> Verdict | None:
    shape, recurrent = tensor.shape, isinstance(module, nn.RNNBase)
    batch_first = getattr(module, "self_attn", module).batch_first
    time = 1 if batch_first and len(shape) == 3 else 0
    if len(shape) not in (2, 3) or not all(varies(shape, time, step, scene.size) for step in label.steps):
        return None
    layout = "[T, F]" if len(shape) == 2 else "[N, T, F]" if batch_first else "[T, N, F]"
    got = f"{typed(tensor)}, read as {layout} (batch_first={batch_first})"
    effect = "its state runs from one sample into the next" if recurrent else "the samples attend to one another"
    problem = f"reads the batch of {scene.size} samples as time steps, so {effect}"
    is_time = all(axis_of(shape, step, scene.size) == time for step in label.steps)
    if is_time and (len(shape) == 2 or shape[1 - time] == 1):
        # Samples in their own order may be the steps of one long series.
        if recurrent and not scene.shuffled:
            return None
        advice = "give each sample a time axis, as in [N, T, F], and set batch_first=True"
        return Verdict("batch-as-time", problem, got, (advice,), "error" if recurrent else "warning", label.origin)
    if not is_time or shape[time] != scene.size:
        problem = "gets sequences that are stitched together from several samples"
        advice = "swap axes with transpose or permute; view and reshape keep the values in their order"
    elif batch_first:
        advice = _NO_TRANSPOSE
    else:
        advice = "build the layer with batch_first=True, or pass x.transpose(0, 1)"
    return Verdict("batch-as-time", problem, got, (advice,), origin=label.origin)


def recurrent_cell(tensor: torch.Tensor, step: Label, state: Label, scene: Scene) -> Verdict | None:
    if not scene.shuffled or step.kind is not Kind.ONE or state.kind is not Kind.ONE or step.steps == state.steps:
        return None
    problem = f"reads the batch of {scene.size} samples as time steps, so its state runs from one sample into the next"
    advice = "on [N, T, F], step through x.unbind(1) or x[:, t]; iterating over x gives the samples"
    return Verdict("batch-as-time", problem, typed(tensor), (advice,), origin=step.origin)


def one_sample_output(outputs: Sequence[tuple[torch.Tensor, Label]], size: int) -> Verdict | None:
    made = [(tensor, label) for tensor, label in outputs if label.kind > Kind.LEARNED]
    if not made or any(label.kind is not Kind.ONE or label.steps != made[0][1].steps for _, label in made):
        return None
    tensor, label = made[0]
    problem = f"returns a result that is made from only one of the {size} samples"
    advice = "on [N, T, F], the last step is out[:, -1]; out[-1] is the last sample"
    return (
        Verdict("one-sample-output", problem, typed(tensor), (advice,), "warning", label.origin)
        if label.learned and not label.assumed
        else None
    )
