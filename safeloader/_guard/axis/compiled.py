"""Under `torch.compile` no mode can watch. What is left is a rank test on each convolution, as an op of its own."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any

import torch

from ..._core import history
from .. import compat
from ..reporter import Reporter
from . import rules
from .copies import CopyTest
from .evidence import is_shape_of_a_running_batch

entries: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def say_not_checked(reporter: Reporter) -> None:
    problem = "under torch.compile the guard checks only that convolution modules are given batches"
    advice = "for the other checks, call the uncompiled model once on a real batch"
    if not reporter.has_convolutions:
        problem = "under torch.compile the guard cannot follow the batch axis"
        advice = "to check it, call the uncompiled module once on a real batch"
    reporter.not_checked(problem, advice)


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


def _judge(tensor: torch.Tensor, number: int, has_gradients: bool) -> None:
    """Report a convolution's input that lacks an axis, unless it is likely to be one sample."""
    entry = entries.get(number)
    module = None if entry is None else entry.module()
    size = tensor.shape[0]
    if entry is None or module is None or size in (1, module.groups):
        return
    reporter = entry.reporter
    is_batch = _is_yielded(tensor)
    if not is_batch:
        reporter.takes_single_images |= _is_shaped_like_a_sample(tensor)
        trains = has_gradients and module.training
        has_batch_size = trains and any(batch.size == size for batch in history.recent())
        is_batch = size == reporter.batch_size or has_batch_size
        is_preview = reporter.batch_size is not None or (reporter.has_taken_batches and not has_gradients)
        if reporter.takes_single_images or (is_preview and not is_batch):
            return
    verdict = rules.unbatched_convolution(tensor, tensor.shape, size, not is_batch, module.training)
    # The later layers of a model that is given one image have many channels, and must not be judged by that.
    reporter.takes_single_images |= verdict.level == "warning"
    reporter.report(verdict, module, size)


def _is_yielded(tensor: torch.Tensor) -> bool:
    """Return True for a field of a recent batch, or for what has its shape while its loader is running."""
    fields = [field for batch in history.recent() if batch.stacked for field in batch.fields]
    alike = [field for field in fields if field.shape == tensor.shape]
    if not alike:
        return False
    return is_shape_of_a_running_batch(tensor.shape) or any(map(CopyTest(tensor).matching_axes, alike))


def _is_shaped_like_a_sample(tensor: torch.Tensor) -> bool:
    for batch in history.recent():
        for field in batch.fields:
            is_one_sample = field.single is not None or batch.size is None
            if is_one_sample and tensor.shape == field.shape:
                return True
            if batch.stacked and tensor.shape == field.shape[1:]:
                return True
    return False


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
