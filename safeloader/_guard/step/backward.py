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

from ..._core.findings import Finding, amend, with_detail
from .. import compat
from ..modules import weights_of
from ..reporter import Reporter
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
        self._reporter.growth.note_size(step, kind, size)
        if size > _SCALED_UP:
            self._is_scaled_up = True
            self.may_overflow = True
            step.may_overflow = True

    def is_harmless(self, step: Step, kind: str, op: str) -> bool:
        """Return True if a NaN at this point has been masked away before, so that its rows prove nothing."""
        return (kind, op) in self.harmless and not step.is_forward_nan

    def weights(self) -> list[Tensor]:
        """Return the weights. They are listed after a backward pass, when FSDP has put its shards back."""
        if self._weights is None:
            references = list(self._in_the_graph)
            root = self._reporter.root()
            if root is not None:
                references += [weakref.ref(weight) for weight in weights_of(root)]
            self._weights = references
        weights = [reference() for reference in self._weights]
        return [weight for weight in weights if weight is not None]


def note_use_of_loss(step: Step, gradient: Tensor) -> None:
    """Note whether the program trains on the step's loss, which is not finite. A discarded loss is no evidence."""
    step.is_loss_used = bool((gradient.isfinite() & (gradient != 0)).any())
    if not step.is_loss_used and not step.chain_has_forward_nan():
        step.marks.clear()


class _Transfer(NamedTuple):
    """What one device sends: the sums of some steps, and after them the norms of the weights' gradients."""

    values: Tensor
    has_arrived: Callable[[], bool]
    parts: list[tuple[Step, Sums]]


class BackwardPass:
    """The guarded calls that one backward pass has come through, last call first."""

    def __init__(self) -> None:
        self.steps: dict[Step, ModelFacts] = {}
        self._transfers: list[_Transfer] = []
        # Whether a weight's gradient is not finite. None if none can be read, as when ZeRO has taken them.
        self._has_reached_a_weight: bool | None = None
        self._reached_weight: Tensor | None = None

    def must_wait(self) -> bool:
        """Return True if nothing is on a device, or if a guard has to raise before the optimizer steps."""
        return self._is_enforced() or not any(step.unread for step in self.steps)

    def judge_now(self) -> None:
        """Read the sums and the weights' gradients, waiting for any device, and report what they show."""
        with self._any_reporter().boundary.around(WHAT):
            for step, sums in self._take_unread():
                self._read(step, sums, sums.values.cpu().numpy())
            gradients = self._gradients()
            if gradients:
                self._reached_weight = nonfinite.first_not_finite(gradients)
                self._has_reached_a_weight = self._reached_weight is not None
        self._judge()

    def send(self) -> bool:
        """Start one copy from each device. Return True if there is anything to wait for."""
        if compat.is_capturing():
            return False
        with self._any_reporter().boundary.around(WHAT):
            parts = collections.defaultdict(list)
            for step, sums in self._take_unread():
                parts[sums.values.device].append((step, sums))
            norms = nonfinite.norms_by_device([values for _, values in self._gradients()])
            for device in {*parts, *norms}:
                flat = [sums.values.flatten() for _, sums in parts[device]]
                values, has_arrived = compat.send_to_cpu(torch.cat([*flat, *norms.get(device, ())]))
                self._transfers.append(_Transfer(values, has_arrived, parts[device]))
        return bool(self._transfers)

    def has_arrived(self) -> bool:
        return all(transfer.has_arrived() for transfer in self._transfers)

    def judge_late(self) -> None:
        """Read what `send` has copied, which has arrived by now, and report what it shows."""
        with self._any_reporter().boundary.around(WHAT):
            for transfer in self._transfers:
                values = transfer.values.numpy()  # NumPy is several times faster on so few values
                start = 0
                for step, sums in transfer.parts:
                    end = start + sums.values.numel()
                    self._read(step, sums, values[start:end])
                    start = end
                norms = values[start:]
                if len(norms) and not self._has_reached_a_weight:
                    self._has_reached_a_weight = not math.isfinite(norms.max())
        self._judge()

    def _is_enforced(self) -> bool:
        return any(CHECK in step.reporter.options.enforce for step in self.steps)

    def _any_reporter(self) -> Reporter:
        return next(iter(self.steps)).reporter

    def _take_unread(self) -> list[tuple[Step, Sums]]:
        """Return the sums that the steps have left, and remove them, since a graph may be gone through twice."""
        unread = []
        for step in self.steps:
            for sums in step.unread:
                unread.append((step, sums))
            step.unread = []
        return unread

    def _gradients(self) -> list[tuple[Tensor, Tensor]]:
        """Return each weight that has a gradient to read, with that gradient's values."""
        if compat.is_transformed():
            return []
        weights = {id(weight): weight for facts in self.steps.values() for weight in facts.weights()}
        pairs = [(weight, weight.grad) for weight in weights.values() if weight.is_leaf]
        return nonfinite.readable(pairs)

    def _read(self, step: Step, sums: Sums, values: npt.NDArray[np.float32]) -> None:
        """Note the size of sums that have come to the CPU as `values`, or mark the step if they are not finite."""
        kind = sums.kind
        if not values.size:
            return
        if kind == AT_LOSS:
            if step.has_mark(LOSS):
                note_use_of_loss(step, torch.from_numpy(values))
            return
        size = float(values.max() if kind == OUTPUT else np.abs(values).max())  # an output may be masked by -inf
        if not size < math.inf:
            self._mark(step, sums, torch.from_numpy(values).reshape(sums.values.shape))
        elif kind == LOSS:
            step.reporter.growth.note_size(step, kind, size)
        elif kind != OUTPUT:
            self.steps[step].see_size(step, kind, size)

    def _mark(self, step: Step, sums: Sums, rows: Tensor) -> None:
        if sums.kind == LOSS or self.steps[step].is_harmless(step, sums.kind, sums.op):
            bad = None
        elif sums.kind == OUTPUT:
            step.is_forward_nan = True
            bad = graph.is_nan_or_plus_inf(rows)
        else:
            bad = ~rows.isfinite()
        step.marks.append(Mark(sums.kind, sums.op, bad))

    def _judge(self) -> None:
        """Report what is due, and forget the marks."""
        if not self._has_reached_a_weight and not any(step.marks for step in self.steps):
            return
        try:
            suspects = self._suspects()
            with_bad_loss = [step for step in self.steps if step.is_loss_used]
            if suspects:
                self._report(suspects[0])
            elif with_bad_loss:
                self._report_a_loss_alone(with_bad_loss[0])
            elif self._has_reached_a_weight is False:
                self._note_harmless_marks()
        finally:
            for step in self.steps:
                step.marks.clear()

    def _suspects(self) -> list[Step]:
        """Return the steps that may have spoiled the weights' gradients, best evidence first. Overflow is no fault."""
        if self._has_reached_a_weight is False:
            return []
        marked = [step for step in self.steps if step.marks]
        with_forward_nan = [step for step in marked if step.chain_has_forward_nan()]
        if self._has_reached_a_weight is None:  # then the NaN must at least have gone on past the output
            return [step for step in with_forward_nan if any(mark.kind != OUTPUT for mark in step.marks)]
        with_bad_loss = [step for step in marked if step.is_loss_used]
        if with_bad_loss or with_forward_nan:
            return with_bad_loss + with_forward_nan
        if any(step.may_overflow for step in self.steps):
            return []
        if not marked and self._is_enforced():  # it began where nothing is hooked, or on another rank
            return list(self.steps)
        with_evidence = [step for step in marked if step.has_evidence()]
        return with_evidence + marked

    def _note_harmless_marks(self) -> None:
        """Remember the points at which a NaN has been masked away, as it may be at every step."""
        if any(step.has_mark(LOSS) for step in self.steps):
            return
        for step, facts in self.steps.items():
            facts.harmless.update((mark.kind, mark.op) for mark in step.marks)

    def _finding(self, step: Step) -> Finding | None:
        """Return the step's finding, or None if its guard no longer watches or the search fails."""
        if not step.reporter.watches_values:
            return None
        is_late = bool(self._transfers)
        # Gradients that cannot be read may have been taken by an optimizer that runs in a hook of each weight.
        may_have_stepped = is_late or self._has_reached_a_weight is None
        with step.reporter.boundary.around(WHAT):
            return nonfinite.non_finite_step(step, is_late, may_have_stepped, self._reached_weight)
        return None

    def _report(self, step: Step) -> None:
        finding = self._finding(step)
        if finding is not None:
            self._report_and_stop_watching(step, finding)

    def _report_and_stop_watching(self, step: Step, finding: Finding) -> None:
        """Report once for all the guards of this pass. The one that speaks enforces the check, if any does."""
        reporters = [each.reporter for each in (step, *step.chain, *self.steps)]
        enforcing = (reporter for reporter in reporters if CHECK in reporter.options.enforce)
        speaker = next(enforcing, step.reporter)
        if step.partner is not None:
            reporters.append(step.partner)
        speaker.non_finite(finding, reporters)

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
            self._report_and_stop_watching(step, finding)
            return
        facts.has_reported_a_loss = True
        if self._has_reached_a_weight is False:
            finding = with_detail(finding, _FINITE_GRADIENTS)
        step.reporter.journal.warn_once(amend(finding, action="delivered"), step.reporter.options, (CHECK, LOSS))
