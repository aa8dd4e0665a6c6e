"""Under `torch.compile` no mode can watch. What is left is a rank test on each convolution, as an op of its own."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any

import torch

from .._core import history
from . import compat, rules
from .reporter import Reporter

entries: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def say_not_checked(reporter: Reporter) -> None:
    reporter.not_checked(
        "under torch.compile the guard checks only that convolution modules are given batches",
        "for the other checks, call the uncompiled model once on a real batch",
    )


def while_tracing(token: torch.Tensor, is_batched: bool) -> None:
    if (entry := entries.get(int(token))) is not None:
        entry.reporter.has_taken_batches |= is_batched
        say_not_checked(entry.reporter)


compat.run_while_tracing(while_tracing)


def between_graphs(entry: Any, arguments: Any) -> None:
    """For a hook that the compiler leaves to Python."""
    say_not_checked(entry.reporter)
    if entry.unbatched_rank and arguments and arguments[0].dim() == entry.unbatched_rank:
        _judge(arguments[0], entry.number, torch.is_grad_enabled())


def _judge(tensor: torch.Tensor, number: int, training: bool) -> None:
    entry = entries.get(number)
    module, size = entry and entry.module(), tensor.shape[0]
    if entry is None or module is None or module.groups == size or size == 1:
        return
    reporter, batches = entry.reporter, history.recent()
    shapes = [field.shape for batch in batches if batch.stacked for field in batch.fields]
    singles = [
        field.shape for batch in batches for field in batch.fields if field.single is not None or batch.size is None
    ]
    known = tensor.shape in shapes
    if not known:
        reporter.takes_single_images |= tensor.shape in [*singles, *(shape[1:] for shape in shapes)]
        known = size == reporter.batch_size or (training and any(batch.size == size for batch in batches))
        is_preview = reporter.batch_size is not None or (reporter.has_taken_batches and not training)
        if reporter.takes_single_images or (is_preview and not known):
            return
    verdict = rules.unbatched_convolution(tensor, tensor.shape, size, guessed=not known)
    # The later layers of a model that is given one image have many channels, and must not be judged by that.
    reporter.takes_single_images |= verdict.level == "warning"
    reporter.report(verdict, module, size)


@functools.cache
def define_op() -> None:
    def unbatched(tensor: torch.Tensor, token: torch.Tensor, training: bool) -> torch.Tensor:
        _judge(tensor, int(token), training)
        return tensor.clone()  # an op whose result is not used would be compiled away

    with contextlib.suppress(RuntimeError):  # already defined by an earlier import of this package
        schema = "(Tensor tensor, Tensor token, bool training) -> Tensor"
        op = torch.library.custom_op("safeloader::unbatched", unbatched, mutates_args=(), schema=schema)
        op.register_fake(lambda tensor, token, training: torch.empty_like(tensor))
        op.register_autograd(lambda context, gradient: (gradient, None, None))
