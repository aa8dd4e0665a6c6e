"""What is kept of each outermost guarded call. It is little, since nearly every call goes well."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._core import history
from ..._core.sketch import Sketch
from ..reporter import Reporter

_MOST_INPUTS = 4


OUTPUT, LOSS = "output", "loss"
AT_LOSS, AT_OUTPUT, IN_AN_OP, AT_INPUT = "at the loss", "at the output", "in an op", "at the input"  # of a gradient


class Mark(NamedTuple):
    """Where a tensor was not finite."""

    kind: str  # one of those above
    op: str
    bad: torch.Tensor | None = None  # over its first two axes; None where its rows show nothing
    suspected_ops: str = ""  # for a gradient at the output: those of the loss that may have made it


class Sums(NamedTuple):
    """The sums of a tensor's rows, which are still on its device."""

    kind: str
    op: str
    values: torch.Tensor


class Step:
    """One outermost call of a guarded module."""

    __slots__ = (
        *("earlier", "ended", "is_forward_nan", "is_loss_used", "is_probed", "marks", "may_overflow", "module"),
        *("newest", "number", "output", "output_shape", "partner", "reporter", "sketches", "trace", "unread"),
        *("weights", "yielded"),
    )

    def __init__(self, reporter: Reporter, module: nn.Module, tensors: Sequence[torch.Tensor]) -> None:
        self.reporter, self.module, self.number = reporter, weakref.ref(module), reporter.passed
        self.yielded, self.ended, self.newest = history.yielded, history.ended, history.note_call()
        self.output: weakref.ref[torch.Tensor] | None = None
        self.output_shape: torch.Size | None = None
        self.trace: Any = None  # what the autograd graph showed, while it still held its tensors
        self.weights: Sequence[weakref.ref[torch.Tensor]] = ()  # of that graph
        self.partner: Reporter | None = None  # the guard of the loss that was called next
        self.earlier: Step | None = None  # the model's call, for that of its loss
        self.is_probed = False
        self.may_overflow = False  # a loss scaler may drive its gradients past what their dtype holds
        self.is_forward_nan = False  # the model had made a NaN before any gradient was taken
        self.is_loss_used = False  # its loss is not finite, and the program trains on it all the same
        self.marks: list[Mark] = []
        self.unread: list[Sums] = []
        fields = self.newest.fields if self.newest else ()
        self.sketches: list[Sketch] = [history.sketch_among(tensor, fields) for tensor in tensors[:_MOST_INPUTS]]
        global latest
        first, latest = latest and (latest.earlier or latest), self
        # A loss, or a further part of the model, is given what the call before it has returned.
        if (
            first is not None
            and first.reporter is not reporter
            and first.output is not None
            and (not reporter.has_weights or any(tensor.requires_grad for tensor in tensors))
            and (first.yielded == self.yielded or first.output() is not None)
        ):
            self.earlier, first.partner = first, reporter

    def live_output(self) -> torch.Tensor | None:
        return None if self.output is None else self.output()

    @property
    def chain(self) -> list[Step]:
        """The model's call, and then its loss's."""
        return [self] if self.earlier is None else [self.earlier, self]

    @property
    def all_sketches(self) -> list[Sketch]:
        return [sketch for step in self.chain for sketch in step.sketches]


latest: Step | None = None
is_paused = False


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """The calls that `explain` makes are no steps."""
    global is_paused
    earlier, is_paused = is_paused, True
    try:
        yield
    finally:
        is_paused = earlier


def forget(reporter: Reporter) -> None:
    global latest
    if latest is not None and any(step.reporter is reporter for step in latest.chain):
        latest = None
