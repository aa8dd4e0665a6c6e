"""The range that a table or a loss allows, and how it is read from a module or from a failed call."""

from __future__ import annotations

import re
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from ..._core import history
from ..._core.history import tensors_in
from ..._core.sketch import INDICES
from .. import compat
from ..axis.rules import is_stock
from ..where import is_plumbing

LIMITED = (nn.Embedding, nn.EmbeddingBag, nn.CrossEntropyLoss, nn.NLLLoss, nn.BCELoss)
_OUT_OF_BOUNDS = re.compile(r"index (-?\d+) is out of bounds for dimension (\d+) with size (\d+)")
_ABOUT_A_RANGE = re.compile("out of (range|bounds)|between 0 and 1|Class values must|Expected idx >= 0|valid range")


class Limit(NamedTuple):
    kind: Literal["rows", "classes", "probability"]
    size: int | None  # None: it is not known, but earlier batches were within it
    ignored: int | None = None
    wraps: bool = False  # a negative index counts from the end

    def breaches(self, values: torch.Tensor) -> torch.Tensor:
        assert self.size is not None
        if self.kind == "probability":
            return ~((values >= 0) & (values <= 1))
        values = values.long()
        outside = (values < -self.size * self.wraps) | (values >= self.size)
        return outside if self.ignored is None else outside & (values != self.ignored)


class Use(NamedTuple):
    """Values that are to be held to a limit."""

    limit: Limit
    values: torch.Tensor


def use_by(module: Any, values: Sequence[Any]) -> Use | None:
    """Return the indices that a stock embedding or loss is given, and the range that it allows."""
    if not is_stock(module) or not values or not all(isinstance(each, torch.Tensor) for each in values[:2]):
        return None
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
        return _lookup(values[0], _rows_of(module))
    if len(values) < 2:
        return None
    if isinstance(module, nn.BCELoss):
        return _probabilities(values[0], values[1])
    return _classes(values[0], values[1], module.ignore_index)


def _rows_of(table: nn.Embedding | nn.EmbeddingBag) -> int:
    """Return the size of a table without reading `.weight`, which may run a parametrization or be an empty shard."""
    parameters, _ = compat.own_tensors(table)
    weight = parameters.get("weight")
    if weight is None or weight.dim() != 2:
        return table.num_embeddings
    return max(table.num_embeddings, int(weight.shape[0]))  # a program may put a larger weight in its place


def _use_in(function: str, named: dict[str, Any]) -> Use | None:
    """Return the use that a function of `torch.nn.functional` makes of its `named` arguments."""
    given, target = named.get("input"), named.get("target")
    if function in ("embedding", "embedding_bag"):
        return _lookup(given, len(named["weight"]))
    if function in ("cross_entropy", "nll_loss"):
        return _classes(given, target, named["ignore_index"])
    if function == "binary_cross_entropy":
        return _probabilities(given, target)
    return None


def _has_axes(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_nested and value.dim() > 0


def _lookup(indices: Any, rows: int) -> Use | None:
    if not _has_axes(indices) or indices.dtype not in INDICES:
        return None
    return Use(Limit("rows", rows), indices)


def _classes(scores: Any, target: Any, ignored: int) -> Use | None:
    if not _has_axes(scores) or getattr(target, "dtype", None) not in (torch.int64, torch.uint8):
        return None
    class_axis = min(1, scores.dim() - 1)
    return Use(Limit("classes", scores.shape[class_axis], ignored), target)


def _probabilities(predictions: Any, target: Any) -> Use | None:
    if not _has_axes(predictions) or not isinstance(target, torch.Tensor):
        return None
    return Use(Limit("probability", 1), target)


def frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    """Innermost first, with the line at which the exception left each. Those of a tracked call's mode are left out."""
    return [step for step in traceback.walk_tb(error.__traceback__) if not is_plumbing(step[0])][::-1]


def broken_use(error: BaseException) -> Use | None:
    """Return the use whose limit the exception is about."""
    if not _ABOUT_A_RANGE.search(str(error)):
        return None
    for frame, _ in list(traceback.walk_tb(error.__traceback__))[::-1]:
        use = frame.f_locals.get("use")  # of the check ahead of a GPU's kernel
        if frame.f_globals.get("__name__") == "torch.nn.functional":
            use = _use_in(frame.f_code.co_name, frame.f_locals)
        if isinstance(use, Use) and use.limit.breaches(use.values).any():
            return use._replace(values=use.values.detach().cpu())
    return _use_among_variables(error)


def _use_among_variables(error: BaseException) -> Use | None:
    """Find the indices of an op that has no frame of its own, among the variables of the frame that called it."""
    text, candidates = str(error), _index_variables(error)
    said = _OUT_OF_BOUNDS.search(text)
    if said is not None:
        index, axis, size = map(int, said.groups())
        limit = Limit("classes" if axis else "rows", size, wraps=not -size <= index < 0)
        candidates = [each for each in candidates if each[limit.breaches(each)][:1].tolist() == [index]]
    elif "Class values" in text:
        limit = Limit("classes", None)
    elif "in self" in text:
        limit = Limit("rows", None)
    else:
        return None
    indices = _the_only_one(candidates)
    return None if indices is None else Use(limit, indices)


def _index_variables(error: BaseException) -> list[torch.Tensor]:
    """Return the integer tensors among the variables of the frame that has failed."""
    frames = frames_of(error)
    if not frames:
        return []
    variables = list(frames[0][0].f_locals.values())
    tensors = {id(tensor): tensor for value in variables for tensor in tensors_in(value)}
    indices = [each for each in tensors.values() if each.dtype in INDICES and each.dim() and compat.has_values(each)]
    return [each.cpu() for each in indices]


def _the_only_one(candidates: list[torch.Tensor]) -> torch.Tensor | None:
    """Return None if several differ, since the variables do not show which of them the op was given."""
    newest = history.newest()
    if len(candidates) > 1 and newest is not None:  # a script's variables include the labels of its whole dataset
        sizes = {field.shape.numel() for field in newest.fields}
        candidates = [each for each in candidates if each.numel() in sizes]
    if candidates and all(torch.equal(each.flatten(), candidates[0].flatten()) for each in candidates):
        return candidates[0]
    return None
