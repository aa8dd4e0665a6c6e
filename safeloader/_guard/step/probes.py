"""Watching each step's loss and gradients for NaN and infinity, without waiting for a device."""

from __future__ import annotations

import collections
import functools
import math
import re
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..._core.history import tensors_in
from .. import compat
from ..reporter import Reporter
from ..weights import has_weights
from . import graph, nonfinite
from .backward import WHAT, BackwardPass, ModelFacts
from .nonfinite import CHECK
from .record import AT_INPUT, AT_LOSS, AT_OUTPUT, IN_AN_OP, LOSS, OUTPUT, Mark, Step, Sums

_MOST_PLANS = 16
_MOST_PENDING = 64
_MOST_OUTPUTS = 8
_MOST_UNSUMMED = 4096

pending: collections.deque[BackwardPass] = collections.deque(maxlen=_MOST_PENDING)  # their sums are on the way
_running: weakref.WeakValueDictionary[int, BackwardPass] = weakref.WeakValueDictionary()  # torch's engine holds each


def read_pending() -> None:
    """Judge the backward passes whose sums a device has sent since the last call."""
    while pending and pending[0].has_arrived():
        pending.popleft().judge_late()


def _end_of(backward: BackwardPass) -> None:
    if backward.must_wait():
        backward.judge_now()
    elif backward.send():
        pending.append(backward)


class Probes:
    """The hooks that watch the outermost calls of one module."""

    def __init__(self, reporter: Reporter, module: nn.Module) -> None:
        # Another part that the loop calls, and that returns one number, is a metric.
        is_named_so = any(re.search("Loss|Criterion", cls.__name__) for cls in type(module).__mro__)
        self._may_be_a_loss = module is reporter.root() or has_weights(module) or is_named_so
        self._reporter, self._stops = reporter, CHECK in reporter.options.enforce
        self._facts = ModelFacts(reporter)
        self._places: list[tuple[str, graph.Path, bool]] = []
        self._plans = self._steps = 0

    def watch(self, step: Step, arguments: Any, result: Any) -> None:
        """Note what a call has returned, and hook its graph."""
        outputs = [result] if type(result) is Tensor else _outputs(result)
        if not outputs or not compat.is_readable(outputs[0]):
            return
        first = outputs[0]
        is_one_number = first.dim() == 0
        if not is_one_number or len(outputs) > 1:
            output = outputs[1] if is_one_number else first
            step.output, step.output_shape = weakref.ref(output), output.shape
        if not self._reporter.watches_values or first.grad_fn is None or not first.is_floating_point():
            return
        is_late = compat.is_asynchronous(first) and not self._stops
        is_half = first.dtype is torch.float16 or compat.casts_to_half(first)
        if is_one_number and self._may_be_a_loss:
            self._watch_loss(step, first, arguments, is_late)
        if step.earlier is not None and step.earlier.is_probed and not self._stops:
            step.earlier.may_overflow |= is_half
            return
        if is_late and not is_one_number:
            step.unread.append(_sums_of(OUTPUT, "", first))
        self._watch_gradients(step, [first] if is_one_number else outputs)
        step.may_overflow = is_half or self._facts.may_overflow

    def _watch_loss(self, step: Step, loss: Tensor, arguments: Any, is_late: bool) -> None:
        if is_late:
            step.unread.append(_sums_of(LOSS, "", loss))
        else:
            value = loss.item()
            if math.isfinite(value):
                self._reporter.growth.see(step, LOSS, abs(value))
                return
            nonfinite.note_loss(step, value, tensors_in(arguments))
        assert loss.grad_fn is not None
        loss.grad_fn.register_prehook(functools.partial(self._at_the_loss, step, is_late, loss.output_nr))

    def _watch_gradients(self, step: Step, outputs: list[Tensor]) -> None:
        step.is_probed = True
        for output in outputs if self._stops else outputs[:_MOST_OUTPUTS]:
            node = output.grad_fn
            if node is not None:
                node.register_prehook(functools.partial(self._before, step, AT_OUTPUT, output.output_nr))
        self._steps += 1
        is_due = self._steps.bit_count() == 1  # a model may take other branches later
        if is_due:
            self._facts.look_at(outputs[0].grad_fn)
        if is_due or self._places:
            self._hook_inside(step, outputs[0].grad_fn)

    def _hook_inside(self, step: Step, root: graph.Node) -> None:
        nodes = [(graph.follow(root, path), name, is_first) for name, path, is_first in self._places]
        if not nodes or any(node is None or node.name() != name for node, name, _ in nodes):
            self._plans += bool(nodes)
            size = next((each.shape[0] for each in step.all_sketches if each.shape and each.shape[0]), 1)
            self._places = graph.places_to_watch(root, size) if self._plans <= _MOST_PLANS else []
            nodes = [(graph.follow(root, path), name, is_first) for name, path, is_first in self._places]
        for node, _, is_first in nodes:
            assert node is not None
            if is_first:
                node.register_prehook(functools.partial(self._before, step, AT_INPUT, 0))
            else:
                node.register_hook(functools.partial(self._after, step, graph.op_of(node)))

    def _at_the_loss(self, step: Step, is_late: bool, number: int, gradients: Any) -> None:
        """The gradient of a loss is 0 if the program has discarded it, as with `nan_to_num` or `where`."""
        gradient = gradients[number]
        if is_compiling() or not self._can_read(gradient):
            return
        self._join(step)
        if is_late:
            step.unread.append(_sums_of(AT_LOSS, "", gradient))
            return
        with self._reporter.boundary.around(WHAT):
            nonfinite.note_use_of_loss(step, gradient)
            node = compat.current_node()
            if step.marks and node is not None:  # the loss's graph still holds what it has saved
                self._facts.look_at(node)
                nonfinite.note_graph(step, node)

    def _before(self, step: Step, kind: str, number: int, gradients: Any) -> None:
        if is_compiling():  # compiled autograd
            return
        if self._stops and kind == AT_OUTPUT:
            self._join(step)
        self._probe(step, kind, "", gradients[number])

    def _after(self, step: Step, op: str, gradients: Any, incoming: Any) -> None:
        if is_compiling() or nonfinite.has_evidence(step):
            return
        gradient = next((each for each in gradients if each is not None), None)
        self._probe(step, IN_AN_OP, op, gradient)

    def _can_read(self, gradient: Tensor | None) -> bool:
        return gradient is not None and self._reporter.watches_values and compat.is_readable(gradient)

    def _probe(self, step: Step, kind: str, op: str, gradient: Any) -> None:
        if not self._can_read(gradient):
            return
        if compat.is_asynchronous(gradient) and not self._stops:
            step.unread.append(_sums_of(kind, op, gradient))
            self._join(step)
            return
        try:
            total = gradient.sum().item()
        except RuntimeError:  # a gradient that stands for a whole batch of them has no one value
            return
        if self._reporter.growth.is_usual(step, kind, total):  # a norm costs several times more
            return
        size = torch.linalg.vector_norm(gradient).item()
        if math.isfinite(size):
            self._facts.see_size(step, kind, size)
        elif not math.isnan(size) and gradient.isfinite().all():
            self._facts.see_size(step, kind, math.inf)
        else:
            with self._reporter.boundary.around(WHAT):
                self._note_bad_gradient(step, kind, op, gradient)

    def _note_bad_gradient(self, step: Step, kind: str, op: str, gradient: Tensor) -> None:
        node = compat.current_node()
        if node is None:
            return
        self._join(step)
        if kind == AT_OUTPUT:
            nonfinite.note_forward_pass(step, node)
        if self._facts.is_harmless(step, kind, op):
            step.marks.append(Mark(kind, op))  # it may be so at every step, so nothing more is spent on it
            return
        if not step.marks and not step.may_overflow:
            self._facts.look_at(nonfinite.root_of_backward() or node)
            step.may_overflow = self._facts.may_overflow or nonfinite.has_an_infinite_scale(gradient)
        step.may_overflow |= gradient.dtype is torch.float16
        if step.may_overflow and nonfinite.is_loss_nan():  # no scale makes it so
            step.may_overflow = False
        if step.is_forward_nan or not step.may_overflow:
            nonfinite.note_gradient(step, Mark(kind, op, graph.leading(~gradient.isfinite()).cpu()), node)

    def _join(self, step: Step) -> None:
        """Have the step judged when the running backward pass ends."""
        number = compat.backward_number()
        backward = _running.get(number)
        if backward is None:
            backward = _running[number] = BackwardPass()
            compat.at_end_of_backward(functools.partial(_end_of, backward))
        backward.steps[step] = self._facts


def _sums_of(kind: str, op: str, values: Tensor) -> Sums:
    """Sum over all but the first two axes, since the batch may be on either."""
    values = compat.plain(values)
    if values.dim() > 2:
        return Sums(kind, op, values.sum(list(range(2, values.dim())), dtype=torch.float32))
    if values.dim() == 2 and values.numel() > _MOST_UNSUMMED:
        return Sums(kind, op, values.sum(1, dtype=torch.float32))
    return Sums(kind, op, values.to(torch.float32, copy=True))  # the loop may yet change it in place


def _outputs(result: Any) -> list[Tensor]:
    """A loss comes first. Another single number may be a metric, which can be NaN with no harm."""
    tensors = [each for each in tensors_in(result) if compat.is_plain(each) and each.is_floating_point()]
    if isinstance(result, Mapping):
        losses = [each for key, each in result.items() if "loss" in str(key) and any(each is t for t in tensors)]
    else:
        losses = tensors[:1]
    return [each for each in losses if each.dim() == 0][:1] + [each for each in tensors if each.dim()]
