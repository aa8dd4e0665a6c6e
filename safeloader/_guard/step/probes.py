"""Watching each step's loss and gradients for NaN and infinity, without waiting for a device."""

from __future__ import annotations

import collections
import functools
import math
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..._core.history import tensors_in
from .. import compat
from ..reporter import Reporter
from . import graph, nonfinite
from .nonfinite import AT_INPUT, AT_OUTPUT, CHECK, IN_AN_OP, LOSS, OUTPUT
from .record import Mark, Step

_MOST_PLANS = 16
_MOST_PENDING = 256
_MOST_OUTPUTS = 8
_WHAT = "the check for a loss or gradient that is not finite"

pending: collections.deque[tuple[Probes, Step, Mark, Callable[[], bool]]] = collections.deque(maxlen=_MOST_PENDING)


def read_pending() -> None:
    """The flags that a device has sent since the last call."""
    suspects = {}
    while pending and pending[0][3]():
        probes, step, mark, _ = pending.popleft()
        sums = mark.bad
        bad = graph.is_spoiled(sums) if mark.kind == OUTPUT else ~sums.isfinite()
        if not bad.any():
            step.reporter.growth.see(step, mark.kind, float(sums.abs().max()) if mark.kind != OUTPUT else 0)
            continue
        step.marks.append(mark._replace(bad=bad))
        if mark.kind in (LOSS, probes.last_kind):
            suspects[id(step)] = probes, step
    for probes, step in suspects.values():
        probes.report(step, is_late=True)


class Probes:
    """Those of one module's outermost calls."""

    def __init__(self, reporter: Reporter, module: nn.Module) -> None:
        # Another part that the loop calls, and that returns one number, is a metric.
        has_weights = next(module.parameters(), None) is not None
        is_named_so = any(re.search("Loss|Criterion", cls.__name__) for cls in type(module).__mro__)
        self._may_be_a_loss = module is reporter.root() or has_weights or is_named_so
        self._confirming: tuple[int, list[Step]] = -1, []  # a backward pass, and the calls that it has come through
        self._reporter, self._stops = reporter, CHECK in reporter.options.enforce
        self._places: list[tuple[str, graph.Path, bool]] = []
        self._plans = self._steps = 0
        self.last_kind = AT_OUTPUT

    def watch(self, step: Step, arguments: Any, result: Any) -> None:
        outputs = [result] if type(result) is Tensor else _outputs(result)
        if not outputs or not compat.is_readable(first := outputs[0]):
            return
        loss = None if first.dim() else first
        if loss is not None and not self._may_be_a_loss and first.grad_fn is None:
            return
        if loss is None or len(outputs) > 1:
            output = outputs[loss is not None]
            step.output, step.output_shape = weakref.ref(output), output.shape
        if not self._reporter.watches_values or not first.is_floating_point():
            return
        is_late = compat.is_asynchronous(first) and not self._stops
        if loss is not None and self._may_be_a_loss:
            self._read_loss(step, loss, arguments, is_late)
        if (step.earlier is not None and step.earlier.is_probed and not self._stops) or first.grad_fn is None:
            return
        step.is_probed, step.is_half = True, first.dtype is torch.float16 or compat.casts_to_half(first)
        if is_late and loss is None:
            self._send(step, OUTPUT, "", first)
        for each in outputs[:1] if loss is not None else outputs[: None if self._stops else _MOST_OUTPUTS]:
            if (node := each.grad_fn) is not None:
                node.register_prehook(functools.partial(self._before, step, AT_OUTPUT, each.output_nr))
        self._steps += 1
        if self._places or self._steps.bit_count() == 1:  # a model may take other branches later
            self._hook_inside(step, first)

    def _read_loss(self, step: Step, loss: Tensor, arguments: Any, is_late: bool) -> None:
        if is_late:
            self._send(step, LOSS, "", loss)
        elif math.isfinite(value := loss.item()):
            self._reporter.growth.see(step, LOSS, abs(value))
        else:
            with self._reporter.boundary.around(_WHAT):
                nonfinite.note_loss(step, loss, tensors_in(arguments))
            self.report(step)

    def _hook_inside(self, step: Step, output: Tensor) -> None:
        root = output.grad_fn
        nodes = [(graph.follow(root, path), name, is_first) for name, path, is_first in self._places]
        if not nodes or any(node is None or node.name() != name for node, name, _ in nodes):
            self._plans += bool(nodes)
            size = next((each.shape[0] for each in step.all_sketches if each.shape and each.shape[0]), 1)
            self._places = graph.places_to_watch(root, size) if self._plans <= _MOST_PLANS else []
            self.last_kind = AT_INPUT if any(is_first for _, _, is_first in self._places) else AT_OUTPUT
            nodes = [(graph.follow(root, path), name, is_first) for name, path, is_first in self._places]
        for node, _, is_first in nodes:
            assert node is not None
            if is_first:
                node.register_prehook(functools.partial(self._before, step, AT_INPUT, 0))
            else:
                node.register_hook(functools.partial(self._after, step, graph.op_of(node)))

    def _before(self, step: Step, kind: str, number: int, gradients: Any) -> None:
        if is_compiling():  # compiled autograd
            return
        if self._stops and kind == AT_OUTPUT:
            self._confirm_later(step)
        self._probe(step, kind, "", gradients[number])

    def _after(self, step: Step, op: str, gradients: Any, incoming: Any) -> None:
        if is_compiling():
            return
        if not step.marks and (gradient := next((each for each in gradients if each is not None), None)) is not None:
            self._probe(step, IN_AN_OP, op, gradient)

    def _probe(self, step: Step, kind: str, op: str, gradient: Tensor | None) -> None:
        if gradient is None or not self._reporter.watches_values or not compat.is_readable(gradient):
            return
        if compat.is_asynchronous(gradient) and not self._stops:
            self._send(step, kind, op, gradient)
            return
        try:
            if self._reporter.growth.is_usual(step, kind, gradient.sum().item()):  # a norm costs several times more
                return
            size = torch.linalg.vector_norm(gradient).item()
        except RuntimeError:  # a gradient that stands for a whole batch of them has no one value
            return
        if math.isfinite(size):
            self._reporter.growth.see(step, kind, size)
        elif (is_finite := gradient.isfinite()).all():
            self._reporter.growth.see(step, kind, math.inf)
        elif not nonfinite.is_scaled(step, forward_too=True):
            with self._reporter.boundary.around(_WHAT):
                nonfinite.note_gradient(step, Mark(kind, op, graph.leading(~is_finite).cpu()))
                self._confirm_later(step)

    def _send(self, step: Step, kind: str, op: str, values: Tensor) -> None:
        values = compat.plain(values)
        kept = 2 if values.dim() > 2 or values.numel() <= 4096 else 1
        sums = (
            values.sum(list(range(kept, values.dim())), dtype=torch.float32) if values.dim() > kept else values.float()
        )
        copy, has_arrived = compat.send_to_cpu(sums)
        pending.append((self, step, Mark(kind, op, copy), has_arrived))

    def _confirm_later(self, step: Step) -> None:
        """A NaN in a gradient is harmless if a mask takes it out before it reaches a weight."""
        if self._confirming[0] != (task := compat.backward_number()) and (node := compat.current_node()) is not None:
            self._confirming = task, []
            root = self._reporter.root()
            weights = {
                id(each): each for each in (*graph.weights_of(node), *(() if root is None else root.parameters()))
            }
            compat.at_end_of_backward(functools.partial(self._confirm, self._confirming[1], list(weights.values())))
        self._confirming[1].append(step)

    def _confirm(self, steps: list[Step], weights: list[Tensor]) -> None:
        spoiled, self._confirming = None, (-1, [])
        with self._reporter.boundary.around(_WHAT):
            spoiled = nonfinite.first_spoiled([(weight, weight.grad) for weight in weights if weight.is_leaf])
        if spoiled is not None:
            self.report(next((step for step in steps if step.marks), steps[0]), spoiled=spoiled)
        for step in steps:
            step.marks.clear()

    def report(self, step: Step, is_late: bool = False, spoiled: Tensor | None = None) -> None:
        reporter, finding = self._reporter, None
        if reporter.watches_values:
            with reporter.boundary.around(_WHAT):
                finding = nonfinite.finding_for(step, is_late, spoiled)
        if finding is not None:
            reporter.non_finite(finding, [step.chain[0].reporter, step.partner or reporter])


def _outputs(result: Any) -> list[Tensor]:
    """A loss comes first. Another single number may be a metric, which can be NaN with no harm."""
    tensors = [each for each in tensors_in(result) if compat.is_plain(each) and each.is_floating_point()]
    if isinstance(result, Mapping):
        losses = [each for key, each in result.items() if "loss" in str(key) and any(each is t for t in tensors)]
    else:
        losses = tensors[:1]
    return [each for each in losses if each.dim() == 0][:1] + [each for each in tensors if each.dim()]
