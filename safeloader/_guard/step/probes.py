"""Watching each step's loss and gradients for NaN and infinity, without waiting for a device.

On the CPU a hook reads its value at once, and leaves a `Mark` on the step if it is not finite. On a GPU it leaves
`Sums` to be read later. Either way, `backward.py` judges the step when its backward pass has ended.
"""

from __future__ import annotations

import collections
import functools
import math
import re
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..._core.history import tensors_in
from .. import compat
from ..modules import has_weights
from ..reporter import Reporter
from . import graph
from .backward import WHAT, BackwardPass, ModelFacts, note_use_of_loss
from .nonfinite import CHECK
from .record import AT_INPUT, AT_LOSS, AT_OUTPUT, IN_AN_OP, LOSS, OUTPUT, Mark, Step, Sums

_MOST_GRAPH_CHANGES = 16  # after so many, the model gets no hooks inside its graph
_MOST_PENDING = 64
_MOST_OUTPUTS = 8
_MOST_UNSUMMED = 4096

Gradients = Sequence[Tensor | None]

pending: collections.deque[BackwardPass] = collections.deque(maxlen=_MOST_PENDING)  # their sums are on the way
_running: weakref.WeakValueDictionary[int, BackwardPass] = weakref.WeakValueDictionary()  # torch's engine holds each


def read_pending() -> None:
    """Judge the backward passes whose sums a device has sent since the last call."""
    while pending and pending[0].has_arrived():
        pending.popleft().judge_late()


def _finish(backward: BackwardPass) -> None:
    """Judge a backward pass that has ended, or have it judged when its sums have reached the CPU."""
    if backward.must_wait():
        backward.judge_now()
    elif backward.send():
        pending.append(backward)


class Probes:
    """The hooks that watch the outermost calls of one module."""

    def __init__(self, reporter: Reporter, module: nn.Module) -> None:
        self._reporter = reporter
        self._is_enforced = CHECK in reporter.options.enforce
        self._facts = ModelFacts(reporter)
        # Another part that the loop calls, and that returns one number, is a metric.
        is_named_a_loss = any(re.search("Loss|Criterion", cls.__name__) for cls in type(module).__mro__)
        self._may_be_a_loss = module is reporter.root() or has_weights(module) or is_named_a_loss
        self._inner_nodes: list[graph.NodeToWatch] = []
        self._graph_changes = 0
        self._steps = 0

    def watch(self, step: Step, arguments: Any, result: Any) -> None:
        """Note what a call has returned, and hook its graph."""
        outputs = [result] if type(result) is Tensor else float_outputs(result)
        if not outputs or not compat.is_readable(outputs[0]):
            return
        first = outputs[0]
        is_one_number = first.dim() == 0
        if not is_one_number or len(outputs) > 1:
            prediction = outputs[1] if is_one_number else first
            step.output = weakref.ref(prediction)
            step.output_shape = prediction.shape
        if not self._reporter.watches_values or first.grad_fn is None or not first.is_floating_point():
            return

        reads_late = compat.is_asynchronous(first) and not self._is_enforced
        is_half = first.dtype is torch.float16 or compat.casts_to_half(first)
        if is_one_number and self._may_be_a_loss:
            self._watch_loss(step, first, arguments, reads_late)
        if step.earlier is not None and step.earlier.is_probed and not self._is_enforced:
            step.earlier.may_overflow |= is_half  # the model's own hooks will see these gradients
            return
        if is_one_number:
            outputs = [first]
        elif reads_late:
            step.unread.append(_sums_of(OUTPUT, "", first))
        self._watch_gradients(step, outputs)
        step.may_overflow = is_half or self._facts.may_overflow

    def _watch_loss(self, step: Step, loss: Tensor, arguments: Any, reads_late: bool) -> None:
        """Read the loss. Unless it is known to be finite, hook it to learn whether the program trains on it."""
        if reads_late:
            step.unread.append(_sums_of(LOSS, "", loss))
        else:
            value = loss.item()
            if math.isfinite(value):
                self._reporter.growth.note_size(step, LOSS, abs(value))
                return
            _mark_loss(step, value, tensors_in(arguments))
        assert loss.grad_fn is not None
        loss.grad_fn.register_prehook(functools.partial(self._at_the_loss, step, reads_late, loss.output_nr))

    def _watch_gradients(self, step: Step, outputs: list[Tensor]) -> None:
        """Hook the gradients at the outputs, and at a few nodes inside the graph."""
        step.is_probed = True
        root = outputs[0].grad_fn
        if not self._is_enforced:
            outputs = outputs[:_MOST_OUTPUTS]
        for output in outputs:
            node = output.grad_fn
            if node is not None:
                node.register_prehook(functools.partial(self._before_a_node, step, AT_OUTPUT, output.output_nr))
        self._steps += 1
        is_due = self._steps.bit_count() == 1  # at steps 1, 2, 4 and so on, since a model may take other branches later
        if is_due:
            self._facts.look_at(root)
        if is_due or self._inner_nodes:
            self._hook_inside(step, root)

    def _hook_inside(self, step: Step, root: graph.Node) -> None:
        """Hook the nodes that were chosen at an earlier step, or choose anew if this step's graph lacks one."""
        nodes = self._find_inner_nodes(root)
        if not nodes:
            self._choose_inner_nodes(step, root)
            nodes = self._find_inner_nodes(root)
        for node, is_first_layer in nodes:
            if is_first_layer:
                node.register_prehook(functools.partial(self._before_a_node, step, AT_INPUT, 0))
            else:
                node.register_hook(functools.partial(self._after_an_op, step, graph.op_of(node)))

    def _find_inner_nodes(self, root: graph.Node) -> list[tuple[graph.Node, bool]]:
        """Return the chosen nodes of this graph, each with whether it is the first layer. None may be missing."""
        nodes = []
        for name, route, is_first_layer in self._inner_nodes:
            node = graph.follow(root, route)
            if node is None or node.name() != name:
                return []
            nodes.append((node, is_first_layer))
        return nodes

    def _choose_inner_nodes(self, step: Step, root: graph.Node) -> None:
        if self._inner_nodes:
            self._graph_changes += 1
        if self._graph_changes > _MOST_GRAPH_CHANGES:
            self._inner_nodes = []
            return
        lengths = [sketch.shape[0] for sketch in step.all_sketches if sketch.shape]
        batch_size = next(filter(None, lengths), 1)
        self._inner_nodes = graph.nodes_to_watch(root, batch_size)

    # The rest runs during the backward pass. Under compiled autograd the hooks are traced, and do nothing.

    def _at_the_loss(self, step: Step, reads_late: bool, number: int, gradients: Gradients) -> None:
        """Read the gradient of a loss. It is 0 if the program has discarded that, as with `nan_to_num` or `where`."""
        gradient = gradients[number]
        if is_compiling() or gradient is None or not self._can_read(gradient):
            return
        self._judge_at_the_end(step)
        if reads_late:
            step.unread.append(_sums_of(AT_LOSS, "", gradient))
            return
        with self._reporter.boundary.around(WHAT):
            note_use_of_loss(step, gradient)
            node = compat.current_node()
            if step.marks and node is not None:  # the loss's graph still holds what it has saved
                self._facts.look_at(node)
                _read_the_graph(step, node)

    def _before_a_node(self, step: Step, kind: str, number: int, gradients: Gradients) -> None:
        """Read the gradient that comes into a node, at the model's output or at its first layer."""
        if is_compiling():
            return
        if self._is_enforced and kind == AT_OUTPUT:  # the weights' gradients are then read after every pass
            self._judge_at_the_end(step)
        self._read_gradient(step, kind, "", gradients[number])

    def _after_an_op(self, step: Step, op: str, gradients: Gradients, incoming: Gradients) -> None:
        """Read the gradient that a risky op has computed, unless it was bad before it came there."""
        if is_compiling() or step.has_evidence():
            return
        gradient = next((each for each in gradients if each is not None), None)
        self._read_gradient(step, IN_AN_OP, op, gradient)

    def _can_read(self, gradient: Tensor) -> bool:
        return self._reporter.watches_values and compat.is_readable(gradient)

    def _read_gradient(self, step: Step, kind: str, op: str, gradient: Tensor | None) -> None:
        """Note the size of a gradient, or that it is not finite. On a GPU, only start to sum it."""
        if gradient is None or not self._can_read(gradient):
            return
        if compat.is_asynchronous(gradient) and not self._is_enforced:
            step.unread.append(_sums_of(kind, op, gradient))
            self._judge_at_the_end(step)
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
        elif not math.isnan(size) and gradient.isfinite().all():  # only its norm overflows
            self._facts.see_size(step, kind, math.inf)
        else:
            with self._reporter.boundary.around(WHAT):
                self._note_bad_gradient(step, kind, op, gradient)

    def _note_bad_gradient(self, step: Step, kind: str, op: str, gradient: Tensor) -> None:
        """Mark a gradient that is not finite, unless a loss scaler may have made it so."""
        node = compat.current_node()
        if node is None:
            return
        self._judge_at_the_end(step)
        if kind == AT_OUTPUT:
            _note_forward_pass(step, node)
        if self._facts.is_harmless(step, kind, op):
            step.marks.append(Mark(kind, op))  # it may be so at every step, so nothing more is spent on it
            return
        self._settle_overflow(step, node, gradient)
        if step.is_forward_nan or not step.may_overflow:
            bad = graph.over_two_axes(~gradient.isfinite()).cpu()
            _mark_gradient(step, Mark(kind, op, bad), node)

    def _settle_overflow(self, step: Step, node: graph.Node, gradient: Tensor) -> None:
        """Set `step.may_overflow` anew, from the whole graph and from the loss."""
        if not step.marks and not step.may_overflow:
            self._facts.look_at(graph.root_of_backward() or node)
            step.may_overflow = self._facts.may_overflow or _has_an_infinite_scale(gradient)
        if gradient.dtype is torch.float16:
            step.may_overflow = True
        if step.may_overflow:
            loss = _readable_loss()
            if loss is not None and loss.isnan().any():  # no scale makes it so
                step.may_overflow = False

    def _judge_at_the_end(self, step: Step) -> None:
        """Have the step judged when the running backward pass ends."""
        number = compat.backward_number()
        backward = _running.get(number)
        if backward is None:
            backward = BackwardPass()
            _running[number] = backward
            compat.at_end_of_backward(functools.partial(_finish, backward))
        backward.steps[step] = self._facts


def _sums_of(kind: str, op: str, values: Tensor) -> Sums:
    """Return the sums over all but the first two axes, since the batch may be on either."""
    values = compat.plain(values)
    if values.dim() > 2:
        return Sums(kind, op, values.sum(list(range(2, values.dim())), dtype=torch.float32))
    if values.dim() == 2 and values.numel() > _MOST_UNSUMMED:
        return Sums(kind, op, values.sum(1, dtype=torch.float32))
    return Sums(kind, op, values.to(torch.float32, copy=True))  # the loop may yet change it in place


def float_outputs(result: Any) -> list[Tensor]:
    """Return the loss in a call's result, if it has one, and then its float tensors that have axes.

    Any other single number may be a metric, which can be NaN with no harm.
    """
    tensors = [each for each in tensors_in(result) if compat.is_plain(each) and each.is_floating_point()]
    if isinstance(result, Mapping):
        named_loss = [value for key, value in result.items() if "loss" in str(key)]
        candidates = [value for value in named_loss if any(value is tensor for tensor in tensors)]
    else:
        candidates = tensors[:1]
    losses = [each for each in candidates if each.dim() == 0]
    return losses[:1] + [each for each in tensors if each.dim()]


# These run only once a value is not finite. They note what will be gone by the end of the backward pass.


def _mark_outputs(step: Step, outputs: Iterable[Tensor | None]) -> None:
    """Mark each of these outputs of the forward pass that holds a bad value."""
    for output in outputs:
        if output is None or not output.dim() or not output.is_floating_point() or not compat.has_values(output):
            continue
        bad = graph.is_nan_or_plus_inf(compat.plain(output))
        if bad.any():
            step.is_forward_nan = True
            step.marks.append(Mark(OUTPUT, "", graph.over_two_axes(bad).cpu()))


def _mark_loss(step: Step, value: float, arguments: Sequence[Tensor]) -> None:
    """Mark a loss that is not finite, while the model's output is still alive."""
    _mark_outputs(step, [each.live_output() for each in step.chain])
    if step.earlier is None:  # the model is not guarded, so its output is only among the arguments of the loss
        _mark_outputs(step, arguments)
    step.marks.append(Mark(LOSS, "NaN" if math.isnan(value) else "infinite"))


def _note_forward_pass(step: Step, node: graph.Node) -> None:
    """Note whether the forward pass, which ends in `node`, had made a NaN already."""
    if step.is_forward_nan:
        return
    if step.may_overflow:
        loss = _readable_loss()
        if loss is not None and loss.isfinite().all():  # it leaves out whatever NaN the output has
            return
    output = step.live_output()
    if output is None:
        step.is_forward_nan = graph.ends_in_nan(node)
    else:
        _mark_outputs(step, [output])


def _mark_gradient(step: Step, mark: Mark, node: graph.Node) -> None:
    """Mark a gradient that is not finite. For the first, read the nodes ahead of `node`, which still hold tensors."""
    is_first = all(each.kind == OUTPUT or each.bad is None for each in step.marks)
    if is_first and step.nan_origin is None:
        if mark.kind == AT_OUTPUT:
            _read_the_graph(step, node)
            mark = mark._replace(suspected_ops=graph.suspected_ops_after(node))
        elif mark.kind == IN_AN_OP:
            step.nan_origin = graph.NanOrigin(mark.op, graph.nearest_weight(node), "after", [])
    step.marks.append(mark)


def _read_the_graph(step: Step, node: graph.Node) -> None:
    step.weights = [weakref.ref(weight) for weight in graph.weights_of(node)]
    step.nan_origin = graph.find_nan_origin(node)


def _readable_loss() -> Tensor | None:
    """Return the tensor that `backward` was called on, if it is known and has values."""
    loss = graph.differentiated_loss()
    if loss is None or not compat.has_values(loss):
        return None
    return loss


def _has_an_infinite_scale(gradient: Tensor) -> bool:
    """Return True if the loss was multiplied to infinity, which spoils every value of the gradient alike."""
    loss = _readable_loss()
    if loss is None or loss.grad_fn is None or graph.op_of(loss.grad_fn) != "mul":
        return False
    return bool(loss.isinf().all()) and gradient.numel() > 1 and not gradient.isfinite().any()
