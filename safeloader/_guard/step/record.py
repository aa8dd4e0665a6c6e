"""What is kept of each outermost guarded call. It is little, since nearly every call goes well."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Size, Tensor, nn

from ..._core import history
from ..._core.sketch import Sketch
from ..reporter import Reporter
from .graph import NanOrigin

MOST_INPUTS = 4  # of a call, by which its batch is found

# The kinds of value that are watched: two of the forward pass, and the gradient at four points.
OUTPUT = "output"
LOSS = "loss"
AT_LOSS = "at the loss"
AT_OUTPUT = "at the output"
IN_AN_OP = "in an op"
AT_INPUT = "at the input"

latest: Step | None = None
is_paused = False


class Mark(NamedTuple):
    """A note that a watched tensor was not finite."""

    kind: str  # one of those above
    op: str  # for a loss, "NaN" or "infinite" if that is known
    bad: Tensor | None = None  # over its first two axes; None where its rows show nothing
    suspected_ops: str = ""  # for a gradient at the output: those of the loss that may have made it


class Sums(NamedTuple):
    """The sums of a watched tensor's rows, which are still on its device."""

    kind: str
    op: str
    values: Tensor


class Step:
    """One outermost call of a guarded module. A model's call and the call of its loss make a `chain`."""

    __slots__ = (
        "earlier",
        "ended",
        "is_forward_nan",
        "is_loss_used",
        "is_probed",
        "marks",
        "may_overflow",
        "module",
        "nan_origin",
        "newest",
        "number",
        "output",
        "output_shape",
        "partner",
        "reporter",
        "sketches",
        "training_call",
        "unread",
        "weights",
        "yielded",
    )

    def __init__(self, reporter: Reporter, module: nn.Module, tensors: Sequence[Tensor]) -> None:
        """Record a call with these input `tensors`, and make it the `latest`."""
        global latest
        self.reporter = reporter
        self.module = weakref.ref(module)
        self.number = reporter.passed

        # What the history held at the time of the call, and what the call was given and has returned.
        self.yielded = history.yielded
        self.ended = history.ended
        self.newest = history.note_call()
        fields = self.newest.fields if self.newest else ()
        self.sketches: list[Sketch] = [history.sketch_among(tensor, fields) for tensor in tensors[:MOST_INPUTS]]
        self.output: weakref.ref[Tensor] | None = None
        self.output_shape: Size | None = None

        self.training_call: object = None  # what the guard's tracker keeps of it, if samples are tracked

        # What the probes find.
        self.is_probed = False
        self.may_overflow = False  # a loss scaler may drive its gradients past what their dtype holds
        self.is_forward_nan = False  # the model had made a NaN before any gradient was taken
        self.is_loss_used = False  # its loss is not finite, and the program trains on it all the same
        self.marks: list[Mark] = []
        self.unread: list[Sums] = []
        self.nan_origin: NanOrigin | None = None  # what the autograd graph showed, while it still held its tensors
        self.weights: Sequence[weakref.ref[Tensor]] = ()  # of that graph

        self.earlier: Step | None = None  # the model's call, for that of its loss
        self.partner: Reporter | None = None  # the guard of the loss that was called next
        previous = latest
        latest = self
        if previous is None:
            return
        first = previous.earlier or previous
        if first.reporter is not reporter and self._continues(first, tensors):
            self.earlier = first
            first.partner = reporter

    def _continues(self, first: Step, tensors: Sequence[Tensor]) -> bool:
        """Return True for a loss, or a further part of the model, that is given what `first` has returned."""
        if first.output is None:
            return False
        if self.reporter.has_weights and not any(tensor.requires_grad for tensor in tensors):
            return False
        return first.yielded == self.yielded or first.output() is not None

    def live_output(self) -> Tensor | None:
        """Return the call's output, if the program still holds it."""
        if self.output is None:
            return None
        return self.output()

    @property
    def chain(self) -> list[Step]:
        """The model's call, and then this one if it is another, such as the call of the loss."""
        if self.earlier is None:
            return [self]
        return [self.earlier, self]

    @property
    def all_sketches(self) -> list[Sketch]:
        """The sketches of the inputs of the whole chain."""
        return [sketch for step in self.chain for sketch in step.sketches]

    def has_mark(self, kind: str) -> bool:
        return any(mark.kind == kind for mark in self.marks)

    def has_evidence(self) -> bool:
        """Return True if it has a mark of the loss, or one that shows rows."""
        return any(mark.kind == LOSS or mark.bad is not None for mark in self.marks)

    def chain_has_forward_nan(self) -> bool:
        return any(step.is_forward_nan for step in self.chain)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Record no steps inside the block, since the calls that `explain` makes are none."""
    global is_paused
    was_paused = is_paused
    is_paused = True
    try:
        yield
    finally:
        is_paused = was_paused


def forget(reporter: Reporter) -> None:
    """Drop the latest step if it belongs to this guard, which is being removed."""
    global latest
    if latest is not None and any(step.reporter is reporter for step in latest.chain):
        latest = None
