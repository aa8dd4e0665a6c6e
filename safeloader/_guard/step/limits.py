"""The range that a table or a loss allows, and how it is read from a module or from a failed call."""

from __future__ import annotations

import re
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ..._core import history
from ..._core.history import tensors_in
from ..._core.sketch import INDICES
from .. import compat
from ..modules import is_stock
from ..stack import is_plumbing

LIMITED = (nn.Embedding, nn.EmbeddingBag, nn.CrossEntropyLoss, nn.NLLLoss, nn.BCELoss)
_OUT_OF_BOUNDS = re.compile(r"index (-?\d+) is out of bounds for dimension (\d+) with size (\d+)")
_ABOUT_A_RANGE = re.compile("out of (range|bounds)|between 0 and 1|Class values must|Expected idx >= 0|valid range")


class Limit(NamedTuple):
    """The values that an op allows: the rows of a table, the classes of a loss, or a probability."""

    kind: Literal["rows", "classes", "probability"]
    size: int | None  # None: it is not known, but earlier batches were within it
    ignored: int | None = None
    wraps: bool = False  # a negative index counts from the end

    def breaches(self, values: Tensor) -> Tensor:
        """Return a mask that is True at each value that is out of range."""
        assert self.size is not None
        if self.kind == "probability":
            return ~((values >= 0) & (values <= 1))
        values = values.long()
        lowest = -self.size if self.wraps else 0
        outside = (values < lowest) | (values >= self.size)
        if self.ignored is None:
            return outside
        return outside & (values != self.ignored)


class LimitedInput(NamedTuple):
    """The indices or targets that an op is given, and the range that it allows."""

    limit: Limit
    values: Tensor


def limited_input_of(module: nn.Module, arguments: Sequence[Any]) -> LimitedInput | None:
    """Return the indices that a stock embedding or loss is given, and the range that it allows."""
    if not is_stock(module) or not arguments or not all(isinstance(each, Tensor) for each in arguments[:2]):
        return None
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
        return _of_a_table(arguments[0], _rows_of(module))
    if len(arguments) < 2:
        return None
    if isinstance(module, (nn.CrossEntropyLoss, nn.NLLLoss)):
        return _of_a_class_loss(arguments[0], arguments[1], module.ignore_index)
    return _of_a_binary_loss(arguments[0], arguments[1])


def _rows_of(table: nn.Embedding | nn.EmbeddingBag) -> int:
    """Return the size of a table without reading `.weight`, which may run a parametrization or be an empty shard."""
    parameters, _ = compat.own_tensors(table)
    weight = parameters.get("weight")
    if weight is None or weight.dim() != 2:
        return table.num_embeddings
    return max(table.num_embeddings, int(weight.shape[0]))  # a program may put a larger weight in its place


def _has_axes(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_nested and value.dim() > 0


def _of_a_table(indices: Any, rows: int) -> LimitedInput | None:
    if not _has_axes(indices) or indices.dtype not in INDICES:
        return None
    return LimitedInput(Limit("rows", rows), indices)


def _of_a_class_loss(scores: Any, target: Any, ignored: int) -> LimitedInput | None:
    if not _has_axes(scores) or getattr(target, "dtype", None) not in (torch.int64, torch.uint8):
        return None
    class_axis = min(1, scores.dim() - 1)
    return LimitedInput(Limit("classes", scores.shape[class_axis], ignored), target)


def _of_a_binary_loss(predictions: Any, target: Any) -> LimitedInput | None:
    if not _has_axes(predictions) or not isinstance(target, Tensor):
        return None
    return LimitedInput(Limit("probability", 1), target)


# After an exception


def frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    """Return the frames that an exception has left, innermost first, each with its line. The guard's are left out."""
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if not is_plumbing(frame)]
    return frames[::-1]


def module_name_of(frame: FrameType) -> str:
    """Return the full name of the Python module whose code the frame runs."""
    name: str = frame.f_globals.get("__name__", "")
    return name


def refused_input(error: BaseException) -> LimitedInput | None:
    """Return the values that an op has refused as out of range, on the CPU, or None for any other exception."""
    if not _ABOUT_A_RANGE.search(str(error)):
        return None
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        limited = _limited_input_in(frame)
        if limited is not None and limited.limit.breaches(limited.values).any():
            return limited._replace(values=limited.values.detach().cpu())
    return _refused_among_variables(error)


def _limited_input_in(frame: FrameType) -> LimitedInput | None:
    """Return what the frame holds to a limit, if it is one of `torch.nn.functional` or of `Precheck.check`."""
    variables = frame.f_locals
    if module_name_of(frame) != "torch.nn.functional":
        limited = variables.get("limited")
        return limited if isinstance(limited, LimitedInput) else None
    function = frame.f_code.co_name
    if function in ("embedding", "embedding_bag"):
        return _of_a_table(variables.get("input"), len(variables["weight"]))
    if function in ("cross_entropy", "nll_loss"):
        return _of_a_class_loss(variables.get("input"), variables.get("target"), variables["ignore_index"])
    if function == "binary_cross_entropy":
        return _of_a_binary_loss(variables.get("input"), variables.get("target"))
    return None


def _refused_among_variables(error: BaseException) -> LimitedInput | None:
    """Find the indices of an op that has no frame of its own, among the variables of the frame that called it."""
    message = str(error)
    candidates = _index_variables(error)
    out_of_bounds = _OUT_OF_BOUNDS.search(message)
    if out_of_bounds is not None:
        index, axis, size = map(int, out_of_bounds.groups())
        refuses_negatives = -size <= index < 0
        limit = Limit("rows" if axis == 0 else "classes", size, wraps=not refuses_negatives)
        candidates = [each for each in candidates if each[limit.breaches(each)][:1].tolist() == [index]]
    elif "Class values" in message:
        limit = Limit("classes", None)
    elif "in self" in message:
        limit = Limit("rows", None)
    else:
        return None
    indices = _the_only_one(candidates)
    if indices is None:
        return None
    return LimitedInput(limit, indices)


def _index_variables(error: BaseException) -> list[Tensor]:
    """Return the integer tensors among the variables of the frame that has failed."""
    frames = frames_of(error)
    if not frames:
        return []
    innermost, _ = frames[0]
    variables = list(innermost.f_locals.values())
    tensors = {id(tensor): tensor for value in variables for tensor in tensors_in(value)}
    indices = [each for each in tensors.values() if each.dtype in INDICES and each.dim() and compat.has_values(each)]
    return [each.cpu() for each in indices]


def _the_only_one(candidates: list[Tensor]) -> Tensor | None:
    """Return the op's indices, or None if several candidates differ: the variables do not show which it was given."""
    newest = history.newest()
    if len(candidates) > 1 and newest is not None:  # a script's variables include the labels of its whole dataset
        sizes = {field.shape.numel() for field in newest.fields}
        candidates = [each for each in candidates if each.numel() in sizes]
    if candidates and all(torch.equal(each.flatten(), candidates[0].flatten()) for each in candidates):
        return candidates[0]
    return None
