"""The one check that is left under `torch.compile`, where no dispatch mode sees the ops: a convolution's rank.

The compiler knows the rank when it traces, so a proper batch adds nothing to the graph. For an input that lacks an
axis, the graph gets an op of ours, which looks at the real tensor when it runs.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from ..._core import history
from .. import compat
from ..reporter import Reporter
from ..step.device import Precheck
from .checks import unbatched_convolution
from .copies import CopyTest
from .locate import is_shape_of_a_running_batch
from .reporter import AxisReporter


class HookedModule(Protocol):
    """What is known here of an `EntryHooks`, whose file imports this one."""

    module: Callable[[], Any]  # a weak reference
    reporter: Reporter
    number: int
    unbatched_rank: int | None
    precheck: Precheck | None

    def remove(self) -> None: ...


# Every module that has entry hooks, by its number. A compiled graph can hold a number, and no Python object.
entries: weakref.WeakValueDictionary[int, HookedModule] = weakref.WeakValueDictionary()


def while_tracing(token: torch.Tensor, is_batched: bool) -> None:
    """Take note that the compiler is tracing the module whose number is in `token`. It adds nothing to the graph."""
    entry = entries.get(int(token))
    if entry is not None:
        entry.reporter.axis.has_taken_batches |= is_batched
        entry.reporter.axis.report_compiled_code()


compat.run_while_tracing(while_tracing)


def between_graphs(entry: HookedModule, arguments: Sequence[Any]) -> None:
    """Check a call whose hook the compiler has left to Python, between two of its graphs."""
    entry.reporter.axis.report_compiled_code()
    if entry.unbatched_rank is not None and arguments and arguments[0].dim() == entry.unbatched_rank:
        _check_unbatched_input(arguments[0], entry.number, torch.is_grad_enabled())


@functools.cache
def define_op() -> None:
    """Register `torch.ops.safeloader.unbatched`, which checks a convolution's input from inside a compiled graph."""

    def unbatched(tensor: torch.Tensor, token: torch.Tensor, training: bool) -> torch.Tensor:
        _check_unbatched_input(tensor, int(token), training)
        return tensor.clone()  # an op whose result is not used would be compiled away

    with contextlib.suppress(RuntimeError):  # already defined by an earlier import of this package
        schema = "(Tensor tensor, Tensor token, bool training) -> Tensor"
        op = torch.library.custom_op("safeloader::unbatched", unbatched, mutates_args=(), schema=schema)
        op.register_fake(lambda tensor, token, training: torch.empty_like(tensor))
        op.register_autograd(lambda context, gradient: (gradient, None, None))


def _check_unbatched_input(tensor: torch.Tensor, number: int, has_gradients: bool) -> None:
    """Report a convolution's input that lacks an axis, unless it is likely to be one sample."""
    entry = entries.get(number)
    if entry is None:
        return
    module = entry.module()
    size = tensor.shape[0]
    if module is None or size in (1, module.groups):
        return

    reporter = entry.reporter.axis
    is_batch = _is_yielded(tensor)
    if not is_batch:
        reporter.takes_single_images |= _is_shaped_like_a_sample(tensor)
        if reporter.takes_single_images:
            return
        is_batch = _is_the_batch_size(size, reporter, trains=has_gradients and module.training)
    if not is_batch and _expects_single_samples(reporter, has_gradients):
        return

    misread = unbatched_convolution(tensor, tensor.shape, size, not is_batch, module.training)
    # The later layers of a model that is given one image have many channels, and must not be judged by that.
    reporter.takes_single_images |= misread.level == "warning"
    reporter.report(misread.found_by(reporter.channels_check), module, size)


def _is_the_batch_size(size: int, reporter: AxisReporter, trains: bool) -> bool:
    """Return True for the user's `batch_size`, and in training for the size of a recent batch."""
    if size == reporter.batch_size:
        return True
    return trains and any(batch.size == size for batch in history.recent())


def _expects_single_samples(reporter: AxisReporter, has_gradients: bool) -> bool:
    """Return True if an input that does not have the batch size is best taken for a look at one sample."""
    if reporter.batch_size is not None:
        return True
    return reporter.has_taken_batches and not has_gradients


def _is_yielded(tensor: torch.Tensor) -> bool:
    """Return True for a field of a recent batch, or for what has its shape while its loader is running."""
    fields = [field for batch in history.recent() if batch.stacked for field in batch.fields]
    same_shape = [field for field in fields if field.shape == tensor.shape]
    if not same_shape:
        return False
    if is_shape_of_a_running_batch(tensor.shape):
        return True
    test = CopyTest(tensor)
    return any(test.matching_axes(field) for field in same_shape)


def _is_shaped_like_a_sample(tensor: torch.Tensor) -> bool:
    """Return True if the tensor has the shape of one sample's field in a recent batch."""
    for batch in history.recent():
        for field in batch.fields:
            is_one_sample = field.single is not None or batch.size is None
            if is_one_sample and tensor.shape == field.shape:
                return True
            if batch.stacked and tensor.shape == field.shape[1:]:
                return True
    return False
