"""What is kept of each outermost guarded call. It is little, since nearly every call goes well."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._core import history
from ..._core.sketch import Sketch, sketch_of
from ..reporter import Reporter

_MOST_INPUTS = 4


class Mark(NamedTuple):
    """Where a tensor was not finite."""

    kind: str  # "output", "loss", or for a gradient "at the output", "in an op" or "at the input"
    op: str
    bad: torch.Tensor  # over its first two axes


class Step:
    output: weakref.ref[torch.Tensor] | None = None
    output_shape: torch.Size | None = None
    trace: Any = None  # what the autograd graph showed, while it still held its tensors
    weights: Sequence[weakref.ref[torch.Tensor]] = ()  # of that graph
    partner: Reporter | None = None  # the guard of the loss that was called next
    is_probed = is_half = False

    def __init__(self, reporter: Reporter, module: nn.Module, tensors: Sequence[torch.Tensor]) -> None:
        self.reporter, self.module = reporter, weakref.ref(module)
        self.yielded, self.ended, self.newest = history.yielded, history.ended, history.note_call()
        fields = self.newest.fields if self.newest else ()
        self.sketches = [_sketch(tensor, fields) for tensor in tensors[:_MOST_INPUTS]]
        self.number = reporter.passed
        self.marks: list[Mark] = []
        global latest
        before = latest
        # A loss, or a further part of the model, is given what the call before it has returned.
        first = before and (before.earlier or before)
        is_given_output = not reporter.has_weights or any(tensor.requires_grad for tensor in tensors)
        follows = first is not None and is_given_output and first.reporter is not reporter and first.output is not None
        is_fresh = first is not None and (first.yielded == self.yielded or first.live_output() is not None)
        self.earlier: Step | None = first if follows and is_fresh else None
        if self.earlier is not None:
            self.earlier.partner = reporter
        latest = self

    def live_output(self) -> torch.Tensor | None:
        return None if self.output is None else self.output()

    @property
    def chain(self) -> list[Step]:
        """The model's call, and then its loss's."""
        return [self] if self.earlier is None else [self.earlier, self]

    @property
    def all_sketches(self) -> list[Sketch]:
        return [sketch for step in self.chain for sketch in step.sketches]


def _sketch(tensor: torch.Tensor, fields: Sequence[history.Field]) -> Sketch:
    for field in fields:
        if field.tensor() is tensor and field.sketch is not None:
            return field.sketch
    return sketch_of(tensor)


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
