"""The range that a table or a loss allows, and how it is read from a module or from a failed call."""

from __future__ import annotations

import linecache
import re
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from ..._core.history import tensors_in
from ..._core.sketch import INDICES
from ..rules import is_stock
from ..where import is_plumbing

LIMITED = (nn.Embedding, nn.EmbeddingBag, nn.CrossEntropyLoss, nn.NLLLoss, nn.BCELoss)
_OUT_OF_BOUNDS = re.compile(r"index (-?\d+) is out of bounds for dimension (\d+) with size (\d+)")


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
    """That which a stock layer is about to make of its arguments."""
    if not is_stock(module) or not values or not all(isinstance(each, torch.Tensor) for each in values[:2]):
        return None
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
        return _use("embedding", {"input": values[0], "weight": module.weight})
    if len(values) < 2:
        return None
    name = "binary_cross_entropy" if isinstance(module, nn.BCELoss) else "nll_loss"
    return _use(name, {"input": values[0], "target": values[1], "ignore_index": getattr(module, "ignore_index", None)})


def _use(function: str, named: dict[str, Any]) -> Use | None:
    given, target = named.get("input"), named.get("target")
    if not isinstance(given, torch.Tensor) or given.is_nested or not given.dim():
        return None
    if function in ("embedding", "embedding_bag") and given.dtype in INDICES and type(named["weight"]) in _PLAIN:
        return Use(Limit("rows", len(named["weight"])), given)
    if not isinstance(target, torch.Tensor):
        return None
    if function in ("cross_entropy", "nll_loss") and target.dtype in (torch.int64, torch.uint8):
        return Use(Limit("classes", given.shape[given.dim() > 1], named["ignore_index"]), target)
    return Use(Limit("probability", 1), target) if function == "binary_cross_entropy" else None


_PLAIN = (torch.Tensor, nn.Parameter)


def frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    """Innermost first, with the line at which the exception left each. Those of a tracked call's mode are left out."""
    return [step for step in traceback.walk_tb(error.__traceback__) if not is_plumbing(step[0])][::-1]


def named_on_the_line(error: BaseException) -> list[torch.Tensor]:
    """The tensors that the line which failed refers to."""
    for frame, number in frames_of(error)[:1]:
        names = re.findall(r"[^\W\d]\w*", linecache.getline(frame.f_code.co_filename, number, frame.f_globals))
        scope = frame.f_locals
        return [tensor for name in dict.fromkeys(names or scope) for tensor in tensors_in(scope.get(name))]
    return []


def broken_use(error: BaseException) -> Use | None:
    """The use whose limit the exception is about."""
    text = str(error)
    if not re.search("out of (range|bounds)|between 0 and 1|Class values must|Expected idx >= 0|valid range", text):
        return None
    for frame, _ in list(traceback.walk_tb(error.__traceback__))[::-1]:
        use = frame.f_locals.get("use")  # of the check ahead of a GPU's kernel
        if frame.f_globals.get("__name__") == "torch.nn.functional":
            use = _use(frame.f_code.co_name, frame.f_locals)
        if isinstance(use, Use) and use.limit.breaches(use.values).any():
            return use._replace(values=use.values.detach().cpu())
    indices = [tensor.cpu() for tensor in named_on_the_line(error) if tensor.dtype in INDICES and tensor.dim()]
    if said := _OUT_OF_BOUNDS.search(text):
        index, axis, size = map(int, said.groups())
        limit = Limit("classes" if axis else "rows", size, wraps=not -size <= index < 0)
        return next((Use(limit, each) for each in indices if (each == index).any()), None)
    if len(indices) == 1 and ("Class values" in text or "in self" in text):
        return Use(Limit("classes" if "Class values" in text else "rows", None), indices[0])
    return None
