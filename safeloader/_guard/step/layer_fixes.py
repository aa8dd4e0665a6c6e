"""The usual fixes for an input that one of torch's layers cannot take. `fixes.py` has their table."""

from __future__ import annotations

import torch
from torch import nn

from ..._core.fields import dtype_name
from ..._core.sketch import INDICES
from ..._core.text import count, shape_text
from .facts import Facts, Fix, Given, dtype_of_weights, sizes_of

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_POOLS = (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_NORMS = (*_BATCH_NORMS, *_INSTANCE_NORMS, nn.GroupNorm, nn.LayerNorm)
_MULTIPLYING = (nn.Linear, nn.Bilinear, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, *_CONVOLUTIONS)
_AUTOCAST = {torch.float32, torch.float16, torch.bfloat16}
_AXES = {
    3: "[batch, channels, length]",
    4: "[batch, channels, height, width]",
    5: "[batch, channels, depth, height, width]",
}
_RANKS = {
    3: (nn.Conv1d, nn.ConvTranspose1d, nn.InstanceNorm1d),
    4: (nn.Conv2d, nn.ConvTranspose2d, nn.BatchNorm2d, nn.InstanceNorm2d),
    5: (nn.Conv3d, nn.ConvTranspose3d, nn.BatchNorm3d, nn.InstanceNorm3d),
}
_CHANNELS_FIRST = {3: ".transpose(1, 2)", 4: ".permute(0, 3, 1, 2)", 5: ".permute(0, 4, 1, 2, 3)"}
# By the channels that an image has, and those that the layer takes: how to change it, and when to change the layer.
_IMAGE_MODES = {
    (4, 3): ('if the fourth channel is alpha, open the image with .convert("RGB")', "if it is data"),
    (1, 3): ('open the image with .convert("RGB"), or repeat its channel three times', "to keep it grey"),
    (3, 1): ('if the image is meant to be grey, open it with .convert("L")', "if its colours matter"),
    (4, 1): ('if the image is meant to be grey, open it with .convert("L")', "if its channels matter"),
    (2, 1): ('if the second channel is alpha, open the image with .convert("L")', "if it is data"),
}


def _input_of(facts: Facts, kinds: tuple[type[nn.Module], ...]) -> Given | None:
    """Return the first input of the layer that has failed, if the layer is of one of these kinds."""
    if not isinstance(facts.call.layer, kinds) or not facts.inputs or _is_in_a_list(facts.inputs[0]):
        return None
    return facts.inputs[0]


def _is_in_a_list(given: Given) -> bool:
    return given.name.endswith("]")


def _size_among(facts: Facts, *names: str) -> tuple[str, int]:
    """Return the first of these arguments that the layer has, and its value."""
    assert facts.call.layer is not None
    settings = vars(facts.call.layer)
    return next((name, settings[name]) for name in names if name in settings)


def _where(facts: Facts, given: Given) -> str:
    """Return where a change of the tensor's axes belongs."""
    if facts.is_data(given):
        return "on the batch"
    return "just before that layer"


def _rank_wanted(facts: Facts) -> int | None:
    return next((rank for rank, kinds in _RANKS.items() if isinstance(facts.call.layer, kinds)), None)


# The dtype


def advice_to_cast(dtype: torch.dtype, wanted: torch.dtype) -> str:
    """Return how to give a tensor of `dtype` the floating-point dtype that is `wanted`."""
    cast = ".float()"
    if wanted is not torch.float32:
        cast = f".to({wanted})"
    if dtype is torch.float64:
        return f"cast it with {cast}; NumPy, pandas and Python floats are float64 by default"
    return f"cast it with {cast}"


def _weights_dtype(facts: Facts) -> torch.dtype | None:
    if facts.call.layer is None:
        return None
    return dtype_of_weights(facts.call.layer)


def _cast(facts: Facts, given: Given, wanted: torch.dtype) -> Fix:
    fault = f"is {dtype_name(given.dtype)}, but {facts.name.spoken} has {dtype_name(wanted)} weights"
    advice = advice_to_cast(given.dtype, wanted)
    if given.dtype is torch.uint8:
        advice += ", and if its bytes are pixels, divide by 255"
    return Fix(given, fault, advice)


def dtype_of_the_weights(facts: Facts) -> Fix | None:
    """Find bytes, integers or float64 in a layer with weights of another dtype."""
    given = _input_of(facts, (*_MULTIPLYING, *_NORMS))
    wanted = _weights_dtype(facts)
    if given is None or wanted is None or given.dtype is wanted or {given.dtype, wanted} <= _AUTOCAST:
        return None
    return _cast(facts, given, wanted)


def precision_of_the_weights(facts: Facts) -> Fix | None:
    """Find half precision against single. Autocast allows that, so it counts only if nothing else is wrong."""
    given = _input_of(facts, (nn.Linear, *_CONVOLUTIONS))
    wanted = _weights_dtype(facts)
    if given is None or wanted is None or given.dtype is wanted:
        return None
    fix = _cast(facts, given, wanted)
    return fix._replace(advice=f"{fix.advice}, or run the model under torch.autocast")


def dtype_of_ids(facts: Facts) -> Fix | None:
    """Find ids that are no integers of the width that an embedding takes."""
    given = _input_of(facts, (nn.Embedding, nn.EmbeddingBag))
    if given is None or given.dtype in INDICES:
        return None
    advice = "cast it with .long()"
    if given.dtype.is_floating_point:
        advice = "if its values are ids, cast it with .long(); if they are measurements, use a Linear layer"
    return Fix(given, f"is {dtype_name(given.dtype)}, but {facts.name.spoken} takes ids as int64", advice)


# The axes


def list_for_a_tensor(facts: Facts) -> Fix | None:
    """Find the list of tensors that the default collate makes of samples that are lists of numbers."""
    if not isinstance(facts.call.layer, (*_MULTIPLYING, *_NORMS, nn.Embedding)) or not facts.inputs:
        return None
    given = facts.inputs[0]
    if not _is_in_a_list(given) or given.field is None:
        return None
    fault = f"is a list of tensors, but {facts.name.spoken} takes one tensor"
    advice = "have the dataset return torch.tensor(values) in place of a list, or unpack the batch into its fields"
    return Fix(given._replace(field=None), fault, advice)


def tuple_for_a_tensor(facts: Facts) -> Fix | None:
    """Find the whole result of a layer that returns several tensors, as a recurrent one does."""
    if not isinstance(facts.call.layer, (*_MULTIPLYING, *_NORMS)) or not facts.inputs:
        return None
    given = facts.inputs[0]
    if not _is_in_a_list(given) or given.tensor.grad_fn is None:
        return None
    fault = f"comes in a tuple or list, but {facts.name.spoken} takes one tensor"
    return Fix(given, fault, "unpack it first: a recurrent or attention layer returns a pair, so take its item 0")


def missing_axis(facts: Facts) -> Fix | None:
    """Find a batch that lacks an axis, which is nearly always that of the channels."""
    rank = _rank_wanted(facts)
    if rank is None or not facts.inputs or not 0 < len(facts.inputs[0].shape) < rank:
        return None
    given = facts.inputs[0]
    setting, channels = _size_among(facts, "in_channels", "num_features")
    lacks_one = len(given.shape) == rank - 1
    if lacks_one and given.shape[0] == channels and not isinstance(facts.call.layer, _BATCH_NORMS):
        return None  # the layer takes it as one sample
    if not lacks_one:
        advice = f"give it those axes, with .view(len(x), {channels}, ...) or .unsqueeze()"
    elif given.shape[0] != facts.batch_size:
        advice = "add the missing axis: .unsqueeze(1) for the channels, or .unsqueeze(0) for the batch"
    elif channels == 1:
        advice = f"add the channel axis, with .unsqueeze(1) {_where(facts, given)}"
    elif given.shape[1] == channels:
        advice = "add the missing axis after the channels, with .unsqueeze(2)"
    else:
        advice = f"add the channel axis with .unsqueeze(1), and set {setting}=1 or repeat it {channels} times"
    fault = f"lacks an axis: the batch is {shape_text(given.shape)}, but {facts.name.spoken} takes {_AXES[rank]}"
    return Fix(given, fault, advice)


def extra_axis(facts: Facts) -> Fix | None:
    """Find a batch with more axes than a convolution, a norm or a recurrent layer takes."""
    rank = _rank_wanted(facts)
    axes = _AXES.get(rank or 0)
    if isinstance(facts.call.layer, (nn.RNNBase, nn.MultiheadAttention, nn.BatchNorm1d)):
        rank = 3
        axes = "3 axes"
    if rank is None or not facts.inputs or len(facts.inputs[0].shape) <= rank:
        return None
    given = facts.inputs[0]
    if 1 in given.shape[1:]:
        advice = f"drop the axis of length 1, with .squeeze({given.shape.index(1, 1)}) {_where(facts, given)}"
    elif isinstance(facts.call.layer, nn.BatchNorm1d):
        advice = f"use BatchNorm{len(given.shape) - 2}d, or flatten the input"
    else:
        advice = "if each sample holds several crops or frames, fold them into the batch with .flatten(0, 1)"
    fault = f"has an axis too many: the batch is {shape_text(given.shape)}, but {facts.name.spoken} takes {axes}"
    return Fix(given, fault, advice)


# The sizes


def number_of_channels(facts: Facts) -> Fix | None:
    """Find channels that are too many, too few, or on the last axis."""
    given = _input_of(facts, (*_CONVOLUTIONS, *_BATCH_NORMS, *_INSTANCE_NORMS, nn.GroupNorm))
    if given is None or len(given.shape) < 2 or _rank_wanted(facts) not in (None, len(given.shape)):
        return None
    return channels_against(facts, given, *_size_among(facts, "in_channels", "num_features", "num_channels"))


def channels_of_a_subclass(facts: Facts) -> Fix | None:
    """Find the wrong channels in a convolution with a `forward` of its own, which has passed them on as they were."""
    module = facts.call.module
    if facts.call.layer is not None or not isinstance(module, _CONVOLUTIONS) or not facts.inputs:
        return None
    given = facts.inputs[0]
    is_passed_on = any(each.shape[:2] == given.shape[:2] for each in facts.variables)
    if not is_passed_on or len(given.shape) != len(module.kernel_size) + 2:
        return None
    return channels_against(facts, given, "in_channels", module.in_channels)


def channels_against(facts: Facts, given: Given, setting: str, wanted: int) -> Fix | None:
    """Return the fix of a batch that does not have the `wanted` number of channels on its second axis."""
    channels = given.shape[1]
    rank = len(given.shape)
    if channels == wanted:
        return None
    if given.shape[-1] == wanted and rank in _CHANNELS_FIRST:
        fault = f"has its {count(wanted, 'channel')} on the last axis, but {facts.name.spoken} takes {_AXES[rank]}"
        return Fix(given, fault, f"move the channels forward, with {_CHANNELS_FIRST[rank]} {_where(facts, given)}")

    fault = f"has {count(channels, 'channel')}, but {facts.name.spoken} was built for {wanted}"
    setting = f"set {setting}={channels}"
    if rank == 5 and given.shape[2] == wanted:
        return Fix(given, fault, f"if its frames come before its channels, use .transpose(1, 2); or else {setting}")
    if not facts.is_data(given):
        return Fix(given, fault, f"{setting}, or have the layer before it give {wanted}")
    if rank == 4 and (channels, wanted) in _IMAGE_MODES:
        of_the_image, otherwise = _IMAGE_MODES[channels, wanted]
        return Fix(given, fault, f"{of_the_image}; {otherwise}, {setting}", of_the_image)
    if rank == 4 and (given.shape[-1], wanted) in _IMAGE_MODES:
        fault = (
            f"has {count(given.shape[-1], 'channel')} on the last axis, but {facts.name.spoken} takes {wanted} first"
        )
        mode = "RGB" if wanted == 3 else "L"
        return Fix(given, fault, f'open the image with .convert("{mode}"), and use {_CHANNELS_FIRST[4]} on the batch')
    if (rank, channels, wanted) == (3, 2, 1):
        of_the_sound = "if it is stereo sound, take the mean of its channels"
        return Fix(given, fault, f"{of_the_sound}; to keep both, {setting}", of_the_sound)
    of_the_data = f"have the dataset give {count(wanted, 'channel')}"
    return Fix(given, fault, f"{setting}, or {of_the_data}", of_the_data, refused_length=channels)


def number_of_features(facts: Facts) -> Fix | None:
    """Find a last axis that is not as long as a linear, recurrent or attention layer takes."""
    given = _input_of(facts, (nn.Linear, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention))
    if given is None or not given.shape:
        return None
    setting, wanted = _size_among(facts, "in_features", "input_size", "embed_dim")
    if given.shape[-1] == wanted:
        return None
    fault = (
        f"has {count(given.shape[-1], 'feature')} on its last axis, but {facts.name.spoken} was built for {wanted:,}"
    )
    advice = _advice_on_features(facts, given, f"set {setting}={given.shape[-1]}", wanted)
    of_the_data = "have the dataset give these samples the shape of the others"
    return Fix(given, fault, advice, of_the_data, refused_length=given.shape[-1])


def _advice_on_features(facts: Facts, given: Given, setting: str, wanted: int) -> str:
    shape = given.shape
    is_linear = isinstance(facts.call.layer, nn.Linear)
    if len(shape) > 2 and is_linear and shape[1:].numel() == wanted:
        return "flatten each sample first, with .flatten(1) or nn.Flatten()"
    if len(shape) > 2 and wanted in shape[1:]:
        axis = shape.index(wanted, 1)
        return f"if axis {axis} holds the features, move it last with .movedim({axis}, -1); or else {setting}"
    if wanted == 1 and len(shape) < (2 if is_linear else 3):
        return "if each value is one feature, add its axis with .unsqueeze(-1)"
    if len(shape) > 3 and is_linear:
        return f"flatten each sample first, with .flatten(1), and set in_features={shape[1:].numel()}"
    if len(shape) == 1 and facts.batch_size and shape[0] == wanted * facts.batch_size:
        return "keep the batch's axis when you flatten, with .flatten(1)"
    images = [each for each in facts.model_inputs if len(each.shape) == 4]
    if images and is_linear and not facts.is_data(given):
        height, width = images[0].shape[2:]
        return f"{setting}; or, if the model was made for images of another size than {height} x {width}, resize them"
    if facts.is_data(given):
        return f"{setting}, or have the dataset give {count(wanted, 'feature')}"
    return f"{setting}, or have the layer before it give {wanted}"


def normalized_shape(facts: Facts) -> Fix | None:
    """Find last axes that are not those of a layer norm."""
    given = _input_of(facts, (nn.LayerNorm,))
    if given is None:
        return None
    assert facts.call.layer is not None
    wanted = tuple(sizes_of(facts.call.layer).get("normalized_shape", ()))
    last = tuple(given.shape[-len(wanted) :])
    if not wanted or last == wanted:
        return None
    advice = f"set normalized_shape={shape_text(last)}"
    if len(wanted) == 1 and wanted[0] in given.shape[1:]:
        axis = given.shape.index(wanted[0], 1)
        advice = f"if axis {axis} holds the features, move it last with .movedim({axis}, -1); or else {advice}"
    fault = f"ends in the shape {shape_text(last)}, but {facts.name.spoken} was built for {shape_text(wanted)}"
    return Fix(given, fault, advice)


def smaller_than_the_kernel(facts: Facts) -> Fix | None:
    """Find an input that is, or has become, too small for a convolution or a pool."""
    given = _input_of(facts, (nn.Conv1d, nn.Conv2d, nn.Conv3d, *_POOLS))
    if given is None or len(given.shape) < 3:
        return None
    settings = vars(facts.call.layer)
    sides = given.shape[2:]
    kernel, padding, dilation = (
        _for_each_side(settings.get(name, 1), len(sides)) for name in ("kernel_size", "padding", "dilation")
    )
    if settings["padding"] == "same" or settings.get("ceil_mode") or len(kernel) != len(sides):
        return None
    if all(side + 2 * pad > gap * (size - 1) for side, size, pad, gap in zip(sides, kernel, padding, dilation)):
        return None
    if given.shape[1] != settings.get("in_channels", given.shape[1]):  # then its axes may be in another order
        return None
    fault = (
        f"is only {sides_text(sides)}, too small for the kernel of {facts.name.spoken}, which is {sides_text(kernel)}"
    )
    return Fix(given, fault, "resize or pad the samples to a larger size, or have the model shrink them less")


def _for_each_side(setting: int | str | tuple[int, ...], sides: int) -> tuple[int, ...]:
    if isinstance(setting, str):  # padding="valid"
        return (0,) * sides
    if isinstance(setting, int):
        return (setting,) * sides
    return tuple(setting)


def sides_text(sides: tuple[int, ...]) -> str:
    """Return a size such as "36 x 36", or "36 long"."""
    if len(sides) == 1:
        return f"{sides[0]} long"
    return " x ".join(map(str, sides))


def hidden_state_of_another_batch(facts: Facts) -> Fix | None:
    """Find a recurrent layer's state that was made for another number of samples than the layer sees."""
    layer = facts.call.layer
    if not isinstance(layer, nn.RNNBase) or len(facts.inputs) < 2:
        return None
    given, state = facts.inputs[:2]
    if len(given.shape) != 3 or len(state.shape) != 3:
        return None
    samples = given.shape[0 if layer.batch_first else 1]
    if state.shape[1] == samples:
        return None
    advice = f"make the state [layers, {samples}, {layer.hidden_size}] from the size of each batch, or pass none"
    if not layer.batch_first and state.shape[1] == given.shape[0]:
        advice = "if the batch is on the input's first axis, pass batch_first=True to the layer"
    fault = f"is a state for {count(state.shape[1], 'sample')}, but {facts.name.spoken} sees {samples} in its input"
    return Fix(state, fault, advice)
