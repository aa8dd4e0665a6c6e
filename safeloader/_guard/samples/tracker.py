"""Following each training call of a model to the end of its backward pass, without waiting for a device."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Size, Tensor, nn
from torch.compiler import is_compiling

from ..._core import history
from ..._core.findings import Finding
from ..._core.history import Batch
from ..._core.sketch import Sketch
from .. import compat
from ..modules import weights_of
from ..reporter import Reporter
from ..step import graph
from ..step.probes import Gradients, float_outputs
from . import gradients, proof
from .gradients import Measured
from .proof import Proof
from .ranking import Ranking, no_ranking
from .scored import ScoredStep
from .spikes import SpikeWatch

WHAT = "the tracking of samples"
_CALL = "safeloader.call"  # in the metadata of the node that has made a call's output
_NODES_BETWEEN_PARTS = 24


@dataclasses.dataclass(slots=True, eq=False)
class _Inputs:
    """What ties the rows of a call to samples: the proof, or what it will be made from once that is on the CPU."""

    shapes: list[Size]
    batches: Sequence[Batch] = ()
    proof: Proof | None = None
    sketches: list[Sketch] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(slots=True, eq=False)
class TrainingCall:
    """One training call. The hooks on its graph hold it, and it holds no part of that graph."""

    inputs: _Inputs
    outputs: list[weakref.ref[Tensor]] = dataclasses.field(default_factory=list)
    is_superseded: bool = False  # a later part of the model has made the predictions from its output
    trains: bool | None = None  # whether the running backward pass reaches the weights; None outside one
    measured: dict[int, Measured] = dataclasses.field(default_factory=dict)  # by the number of the tap
    loss: Tensor | None = None
    scale: Tensor | None = None
    logits: Tensor | None = None  # detached, and no copy
    version_of_logits: int = 0

    def take_logits(self) -> Tensor | None:
        """Return the logits unless the program has changed them in place, and keep them no longer."""
        logits = self.logits
        self.logits = None
        if logits is None or compat.version(logits) != self.version_of_logits:
            return None
        return logits


@dataclasses.dataclass(slots=True, eq=False)
class _Sent:
    """What a backward pass has left of a call. It is on the CPU once each of `arrivals` is true."""

    inputs: _Inputs
    measured: dict[int, Measured] = dataclasses.field(default_factory=dict)
    loss: Tensor | None = None
    scale: Tensor | None = None
    arrivals: list[Callable[[], bool]] = dataclasses.field(default_factory=list)
    devices: set[torch.device] = dataclasses.field(default_factory=set)

    def to_cpu(self, tensor: Tensor) -> Tensor:
        """Return a tensor's copy on the CPU, which for one on a device is still on its way."""
        if not compat.is_asynchronous(tensor):
            return tensor
        copy, has_arrived = compat.send_to_cpu(tensor)
        self.arrivals.append(has_arrived)
        self.devices.add(tensor.device)
        return copy

    def has_arrived(self) -> bool:
        return all(has_arrived() for has_arrived in self.arrivals)


class SampleTracker:
    """Scores the training steps of one guard."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._ranking = Ranking()
        self._spikes = SpikeWatch(reporter)
        self._matcher = proof.ValueMatcher()
        self._rows = gradients.RowReader()
        self._pending: collections.deque[_Sent] = collections.deque()
        self._latest: TrainingCall | None = None
        self._has_had_gradients_in_eval_mode = False
        self._has_had_a_training_call = False
        self._is_on = True

    # The forward pass

    def before(self, module: nn.Module, tensors: Sequence[Tensor]) -> TrainingCall | None:
        """Note the inputs of an outermost call of a module with weights, which may yet change them in place."""
        self._read_pending()
        if module.training and torch.is_grad_enabled():
            self._has_had_a_training_call = True
        main = proof.main_inputs(tensors)
        if not main or not compat.is_readable(main[0]):
            return None
        if not module.training and torch.is_grad_enabled() and not self._is_a_frozen_part(module):
            self._has_had_gradients_in_eval_mode = True
            return None
        root = self._reporter.root()
        if not torch.is_grad_enabled() and (module is root or root is None or not root.training):
            return None

        earlier = self._latest
        if earlier is not None and _is_made_from(main[0], earlier):
            if any(weight.requires_grad for weight in weights_of(module)):
                earlier.is_superseded = True
                earlier.logits = None
                return TrainingCall(earlier.inputs)
            return None  # a frozen network that is part of the loss
        inputs = _inputs_of(main, tensors)
        if inputs.proof is None and inputs.batches and torch.is_grad_enabled():
            self._ranking.note_batch(inputs.batches[-1])
        return TrainingCall(inputs)

    def _is_a_frozen_part(self, module: nn.Module) -> bool:
        root = self._reporter.root()
        return root is not None and root.training and root is not module

    def after(self, call: TrainingCall, result: Any) -> None:
        """Hook the graph of a call that has returned."""
        outputs = float_outputs(result)
        if not outputs or not compat.is_readable(outputs[0]):
            return
        self._latest = call
        loss = None
        if outputs[0].dim() == 0:
            loss, *outputs = outputs
        call.outputs = [weakref.ref(output) for output in outputs]
        if outputs and outputs[0].grad_fn is not None:  # the program may keep only what it makes from the output
            node: graph.Node = outputs[0].grad_fn
            node.metadata[_CALL] = call
        if loss is not None and loss.grad_fn is None:
            loss = None

        taps = gradients.taps_of(result, loss, outputs)
        if loss is not None:
            self._hook_the_loss(call, loss)
        if len(taps) == 1 and taps[0].values is not None and self._rows.loss_form.wants(taps[0].values):
            call.logits = compat.plain(taps[0].values)
            call.version_of_logits = compat.version(call.logits)
        for number, tap in enumerate(taps):
            tap.node.register_prehook(functools.partial(self._at_an_output, call, number, tap.number))

    def after_a_loss(self, tensors: Sequence[Tensor], result: Any) -> None:
        """Take note of an outermost call of a module without weights, which may be the loss of the latest call."""
        call = self._latest
        if call is None or call.loss is not None or not isinstance(result, Tensor):
            return
        is_a_loss = result.dim() == 0 and result.grad_fn is not None and compat.is_readable(result)
        if is_a_loss and any(_is_made_from(tensor, call) for tensor in tensors):
            self._hook_the_loss(call, result)

    def _hook_the_loss(self, call: TrainingCall, loss: Tensor) -> None:
        call.loss = compat.plain(loss).to(torch.float32, copy=True)  # the loop may yet divide it in place
        assert loss.grad_fn is not None
        loss.grad_fn.register_prehook(functools.partial(self._at_the_loss, call, loss.output_nr))

    # The backward pass. Under compiled autograd the hooks are traced, and do nothing.

    def _at_the_loss(self, call: TrainingCall, number: int, incoming: Gradients) -> None:
        if is_compiling():
            return
        try:
            gradient = self._gradient_to_read(call, incoming[number])
            if gradient is not None:
                call.scale = gradient.to(torch.float32, copy=True)
        except Exception as fault:
            self._reporter.boundary.caught(WHAT, fault)

    def _at_an_output(self, call: TrainingCall, tap_number: int, number: int, incoming: Gradients) -> None:
        if is_compiling():
            return
        try:
            gradient = self._gradient_to_read(call, incoming[number])
            if gradient is None or not gradient.dim() or not gradient.numel():
                return
            logits = call.take_logits()
            call.measured[tap_number] = gradients.measure(compat.current_node(), gradient, logits, call.inputs.shapes)
        except Exception as fault:
            self._reporter.boundary.caught(WHAT, fault)

    def _gradient_to_read(self, call: TrainingCall, gradient: Tensor | None) -> Tensor | None:
        """Return a gradient if it belongs to a training step. The first of a pass has the call read at its end."""
        if gradient is None or not self._is_on or call.is_superseded or not compat.has_values(gradient):
            return None
        if call.trains is None:
            call.trains = _reaches_the_weights(compat.current_node())
            compat.at_end_of_backward(functools.partial(self._at_the_end, call))
        if not call.trains:
            return None
        return compat.plain(gradient)

    def _at_the_end(self, call: TrainingCall) -> None:
        """Start what a backward pass has measured on its way to the CPU, and read all that is there."""
        with self._reporter.boundary.around(WHAT):
            if call.trains and not compat.is_capturing():
                self._pending.append(_send(call))
            call.trains = None
            call.measured = {}
            call.scale = None
            self._read_pending()
        if self._reporter.boundary.has_news:
            self._reporter.flush()

    # Reading

    def _read_pending(self) -> None:
        while self._pending and self._pending[0].has_arrived():
            self._read(self._pending.popleft())

    def stop(self) -> None:
        """Read the steps so far, and no later one."""
        self._is_on = False
        self._latest = None
        self._finish()

    def _finish(self) -> None:
        """Wait for the steps that are still on a device, and read them."""
        with self._reporter.boundary.around(WHAT):
            while self._pending:
                sent = self._pending.popleft()
                for device in sent.devices:
                    compat.wait_for(device)
                self._read(sent)
        self._reporter.flush()

    def _read(self, sent: _Sent) -> None:
        inputs = sent.inputs
        if inputs.proof is None:
            inputs.proof = self._matcher.prove(inputs.sketches, inputs.batches)
            inputs.sketches = []  # a program that keeps its losses keeps their calls
            inputs.batches = ()
        batch, entries, is_time_first = inputs.proof
        norms, positions, errors = self._rows.read(sent.measured, len(entries), is_time_first)
        step = ScoredStep(batch, entries, norms, positions, _number(sent.loss), _number(sent.scale), errors)
        self._ranking.add(step)
        self._spikes.see(step)

    def hardest(self, n: int, dataset: Any) -> tuple[list[Finding], Finding | None]:
        """Return the `n` hardest samples, and the warning that goes with them if there is one."""
        self._finish()
        if self._ranking.has_steps:
            return self._ranking.hardest(n, dataset)
        return [], self._why_there_is_no_step()

    def _why_there_is_no_step(self) -> Finding:
        if not self._reporter.has_weights:
            return no_ranking("the guarded module has no weights", "give track_samples=True to the guard of the model")
        if self._has_had_gradients_in_eval_mode:
            return no_ranking("the model has had gradients only in eval mode", "call model.train() before training")
        if self._has_had_a_training_call:
            return no_ranking(
                "the model has been called, but the guard has seen no backward pass through its output",
                "call hardest() after backward(), and do not change the output in place before the loss",
                "the model must take and return dense tensors, alone or in tuples, lists or dicts",
            )
        return no_ranking(
            "the guard has seen no training step",
            "a step is a call of the guarded model in training mode, and a backward pass through it",
            "torch.compile hides the calls of torch's own classes, such as nn.Sequential: wrap it in a class of yours",
        )


def _inputs_of(main: Sequence[Tensor], tensors: Sequence[Tensor]) -> _Inputs:
    inputs = _Inputs([tensor.shape for tensor in tensors if tensor.dim()])
    batches = history.traced.copy()
    inputs.proof = proof.by_identity(main, batches)
    if inputs.proof is None:
        inputs.batches = batches
        latest = batches[-1] if batches else None
        inputs.sketches = [proof.sketch_to_match(tensor, latest) for tensor in main]
    return inputs


def _is_made_from(tensor: Tensor, call: TrainingCall) -> bool:
    """Return True if a tensor is an output of the call, or has been made from one by a few ops that keep the rows."""
    outputs = [output for output in (reference() for reference in call.outputs) if output is not None]
    if any(tensor is output for output in outputs):
        return True
    if tensor.grad_fn is None:
        return False
    nodes = [node for node, _ in itertools.islice(graph.walk(tensor.grad_fn), _NODES_BETWEEN_PARTS)]
    of_the_output = next((node for node in nodes if node.metadata.get(_CALL) is call), None)
    if of_the_output is None:
        return False
    later = [node for node in nodes if compat.sequence_number(node) > compat.sequence_number(of_the_output)]
    return not any(graph.may_reorder(node) or graph.joins_rows(node) for node in later)


def _reaches_the_weights(node: graph.Node) -> bool:
    """Return False for a pass that only asks for the gradient of an input, as one for adversarial examples does."""
    for earlier, _ in graph.walk(node):
        if isinstance(getattr(earlier, "variable", None), nn.Parameter):
            return compat.will_run(earlier)
    return True


def _send(call: TrainingCall) -> _Sent:
    sent = _Sent(call.inputs)
    for number, measured in call.measured.items():
        flags = None if measured.flags is None else sent.to_cpu(measured.flags)
        sent.measured[number] = Measured(sent.to_cpu(measured.values), flags, measured.unflattened)
    if call.loss is not None and call.scale is not None:
        sent.loss = sent.to_cpu(call.loss)
        sent.scale = sent.to_cpu(call.scale)
    for sketch in call.inputs.sketches:
        if sketch.values is not None:
            sketch.values = sent.to_cpu(sketch.values)
    return sent


def _number(tensor: Tensor | None) -> float | None:
    if tensor is None:
        return None
    return tensor.item()
