"""The judgement at the end of a backward pass. A NaN is a fault if it has reached a weight's gradient.

On the CPU that is read at once. On a GPU the sums of the pass are sent in one copy, and read at a later call.
"""

from __future__ import annotations

import collections
import math
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ..._core.findings import Finding, amend
from .. import compat
from ..reporter import Reporter
from ..weights import weights_of
from . import graph, nonfinite
from .nonfinite import CHECK
from .record import AT_LOSS, LOSS, OUTPUT, Mark, Step, Sums

WHAT = "the check for a loss or gradient that is not finite"
_SCALED_UP = 1e19  # its square is past what float32 holds
_FINITE_GRADIENTS = "the gradients of this step stay finite, so the weights are unharmed"


class ModelFacts:
    """What the judgement needs to know of one guarded module, from step to step."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self.may_overflow = False
        self.harmless: set[tuple[str, str]] = set()  # the kind and op of each mark whose NaN has reached no weight
        self.has_reported_a_loss = False
        self._is_scaled_up = False
        self._in_the_graph: list[weakref.ref[Tensor]] = []
        self._weights: list[weakref.ref[Tensor]] | None = None

    def look_at(self, root: graph.Node) -> None:
        """Learn the graph's weights, which may belong to other modules, and whether it computes in float16."""
        self._in_the_graph = [weakref.ref(weight) for weight in graph.weights_of(root)]
        self._weights = None
        self.may_overflow = self._is_scaled_up or graph.computes_in_half(root)

    def see_size(self, step: Step, kind: str, size: float) -> None:
        """Note the size of a finite gradient. In float32 too, a scaler doubles it until it overflows."""
        self._reporter.growth.see(step, kind, size)
        if size > _SCALED_UP:
            self._is_scaled_up = self.may_overflow = step.may_overflow = True

    def is_harmless(self, step: Step, kind: str, op: str) -> bool:
        """Return True if a NaN in this place has been masked away before, so that its rows prove nothing."""
        return (kind, op) in self.harmless and not step.is_forward_nan

    def weights(self) -> list[Tensor]:
        """Return the weights. They are listed after a backward pass, when FSDP has put its shards back."""
        if self._weights is None:
            root = self._reporter.root()
            own = [] if root is None else [weakref.ref(weight) for weight in weights_of(root)]
            self._weights = [*self._in_the_graph, *own]
        weights = [reference() for reference in self._weights]
        return [weight for weight in weights if weight is not None]


class _Copy(NamedTuple):
    """What one device sends: the sums of some steps, and after them the norms of the weights' gradients."""

    values: Tensor
    has_arrived: Callable[[], bool]
    parts: list[tuple[Step, Sums]]


class BackwardPass:
    """The guarded calls that one backward pass has come through, last call first."""

    def __init__(self) -> None:
        self.steps: dict[Step, ModelFacts] = {}
        self._copies: list[_Copy] = []
        # Whether a weight's gradient is not finite. None if none can be read, as when ZeRO has taken them.
        self._has_reached: bool | None = None
        self._spoiled: Tensor | None = None  # such a weight

    def must_wait(self) -> bool:
        """Return True if nothing is on a device, or if a guard has to raise before the optimizer steps."""
        return self._is_enforced() or not any(step.unread for step in self.steps)

    def _is_enforced(self) -> bool:
        return any(CHECK in step.reporter.options.enforce for step in self.steps)

    def _reporter(self) -> Reporter:
        return next(iter(self.steps)).reporter

    def _gradients(self) -> list[tuple[Tensor, Tensor]]:
        """Return each weight that has a gradient to read, with that gradient's values."""
        if compat.is_transformed():
            return []
        weights = {id(weight): weight for facts in self.steps.values() for weight in facts.weights()}
        pairs = [(weight, weight.grad) for weight in weights.values() if weight.is_leaf]
        return nonfinite.readable(pairs)

    def judge_now(self) -> None:
        with self._reporter().boundary.around(WHAT):
            for step in self.steps:
                unread, step.unread = step.unread, []
                for sums in unread:
                    self._read(step, sums, sums.values.cpu().numpy())
            gradients = self._gradients()
            if gradients:
                self._spoiled = nonfinite.first_spoiled(gradients)
                self._has_reached = self._spoiled is not None
        self._judge()

    def send(self) -> bool:
        """Start one copy from each device. Return True if there is anything to wait for."""
        if compat.is_capturing():
            return False
        parts = collections.defaultdict(list)
        with self._reporter().boundary.around(WHAT):
            for step in self.steps:
                unread, step.unread = step.unread, []
                for sums in unread:
                    parts[sums.values.device].append((step, sums))
            norms = nonfinite.norms_by_device([values for _, values in self._gradients()])
            for device in {*parts, *norms}:
                flat = [sums.values.flatten() for _, sums in parts[device]]
                values, has_arrived = compat.send_to_cpu(torch.cat([*flat, *norms.get(device, ())]))
                self._copies.append(_Copy(values, has_arrived, parts[device]))
        return bool(self._copies)

    def has_arrived(self) -> bool:
        return all(copy.has_arrived() for copy in self._copies)

    def judge_late(self) -> None:
        with self._reporter().boundary.around(WHAT):
            for copy in self._copies:
                values, start = copy.values.numpy(), 0  # NumPy is several times faster on so few values
                for step, sums in copy.parts:
                    end = start + sums.values.numel()
                    self._read(step, sums, values[start:end])
                    start = end
                norms = values[start:]
                if len(norms) and not self._has_reached:
                    self._has_reached = not math.isfinite(norms.max())
        self._judge()

    def _read(self, step: Step, sums: Sums, values: npt.NDArray[np.float32]) -> None:
        """Make a mark of sums that have come to the CPU as `values`, if they are not finite."""
        kind, facts = sums.kind, self.steps[step]
        if not values.size:
            return
        if kind == AT_LOSS:
            if any(mark.kind == LOSS for mark in step.marks):
                nonfinite.note_use_of_loss(step, torch.from_numpy(values))
            return
        size = float(values.max() if kind == OUTPUT else np.abs(values).max())  # an output may be masked by -inf
        if size < math.inf:
            if kind == LOSS:
                step.reporter.growth.see(step, kind, size)
            elif kind != OUTPUT:
                facts.see_size(step, kind, size)
            return
        rows = torch.from_numpy(values).reshape(sums.values.shape)
        if kind == LOSS or facts.is_harmless(step, kind, sums.op):
            step.marks.append(Mark(kind, sums.op))
        elif kind == OUTPUT:
            step.is_forward_nan = True
            step.marks.append(Mark(kind, sums.op, graph.is_spoiled(rows)))
        else:
            step.marks.append(Mark(kind, sums.op, ~rows.isfinite()))

    def _judge(self) -> None:
        """Report what is due, and forget the marks."""
        if not self._has_reached and not any(step.marks for step in self.steps):
            return
        try:
            step = self._at_fault()
            used = next((each for each in self.steps if each.is_loss_used), None)
            if step is not None:
                self._report(step)
            elif used is not None:
                self._report_a_loss_alone(used)
            elif self._has_reached is False:
                self._note_harmless_marks()
        finally:
            for each in self.steps:
                each.marks.clear()

    def _at_fault(self) -> Step | None:
        """Return the step with the best evidence, if the gradients of the weights are spoiled and by no overflow."""
        if self._has_reached is False:
            return None
        marked = [step for step in self.steps if step.marks]
        spoiled_forwards = [step for step in marked if any(each.is_forward_nan for each in step.chain)]
        if self._has_reached is None:
            suspects = [step for step in spoiled_forwards if any(mark.kind != OUTPUT for mark in step.marks)]
            return suspects[0] if suspects else None
        suspects = [*(step for step in marked if step.is_loss_used), *spoiled_forwards]
        if suspects:
            return suspects[0]
        if any(step.may_overflow for step in self.steps):
            return None
        suspects = [*filter(nonfinite.has_evidence, marked), *marked]
        if not suspects and self._is_enforced():  # it began where nothing is hooked, or on another rank
            suspects = list(self.steps)
        return suspects[0] if suspects else None

    def _note_harmless_marks(self) -> None:
        if any(mark.kind == LOSS for step in self.steps for mark in step.marks):
            return
        for step, facts in self.steps.items():
            facts.harmless.update((mark.kind, mark.op) for mark in step.marks)

    def _finding(self, step: Step) -> Finding | None:
        is_late = bool(self._copies)
        may_have_stepped = is_late or self._has_reached is None  # an optimizer may run in a hook of each weight
        if step.reporter.watches_values:
            with step.reporter.boundary.around(WHAT):
                return nonfinite.finding_for(step, is_late, may_have_stepped, self._spoiled)
        return None

    def _report(self, step: Step) -> None:
        finding = self._finding(step)
        if finding is not None:
            self._end_the_watch(step, finding)

    def _end_the_watch(self, step: Step, finding: Finding) -> None:
        """The guard that speaks is one that enforces the check, if any does."""
        reporters = [each.reporter for each in (step, *step.chain, *self.steps)]
        enforcing = [reporter for reporter in reporters if CHECK in reporter.options.enforce]
        speaker = enforcing[0] if enforcing else step.reporter
        speaker.non_finite(finding, [*reporters, step.partner or step.reporter])

    def _report_a_loss_alone(self, step: Step) -> None:
        """Warn once of a NaN loss that the program trains on. It has spoiled no weight, so the watch goes on."""
        facts = self.steps[step]
        if facts.has_reported_a_loss:
            return
        finding = self._finding(step)
        if finding is None:
            return
        has_diverged = any(each.reporter.growth.was_growing(each.number) for each in step.chain)
        if self._is_enforced() or has_diverged or finding.blame == "nothing":
            self._end_the_watch(step, finding)
            return
        facts.has_reported_a_loss = True
        if self._has_reached is False:
            finding = amend(finding, details=(*finding.details, _FINITE_GRADIENTS))
        step.reporter.journal.warn_once(amend(finding, action="delivered"), step.reporter.options, (CHECK, LOSS))
