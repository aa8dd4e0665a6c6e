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
    __slots__ = (
        *("earlier", "ended", "is_half", "is_probed", "marks", "module", "newest", "number", "output", "output_shape"),
        *("partner", "reporter", "sketches", "trace", "weights", "yielded"),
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
        self.is_probed = self.is_half = False
        self.marks: list[Mark] = []
        self.sketches: list[Sketch] = []
        fields = self.newest.fields if self.newest else ()
        for tensor in tensors[:_MOST_INPUTS]:
            for field in fields:
                if field.tensor() is tensor and field.sketch is not None:
                    self.sketches.append(field.sketch)
                    break
            else:
                self.sketches.append(sketch_of(tensor))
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
