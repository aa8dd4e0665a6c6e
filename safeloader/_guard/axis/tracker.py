"""One tracked call. A fault in here must never reach the user: the worst that it may do is lose the axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..._core.boundary import Boundary
from ..._core.history import tensors_in
from .. import compat
from ..weights import weights_of
from ..where import current_callers, in_loss_function, site
from . import flow, rules
from .evidence import Evidence
from .label_table import LabelTable
from .labels import FIXED, INPUT, LEARNED, LOST, MIXED, Kind, Label, Origin, is_astray, merged, moved, spared
from .mode import operands
from .rules import Scene, Verdict

_TRACKING = "part of the guard's tracking of the batch axis"
_UNSEEN = "code that it cannot see into, such as NumPy or a compiled function"
_JOINING = ("cat", "stack", "copy")  # they may put single samples together again
_WEIGHTED = ("convolution", "linear", "mm", "addmm", "bmm", "baddbmm", "embedding", "_transformer_encoder_layer_fwd")


def _origin(text: str) -> Origin:
    return Origin(text, current_callers(), site())


class Tracker:
    """Follows the labels through one call, and tells `report` each verdict."""

    def __init__(self, evidence: Evidence, report: Callable[[Verdict], None], boundary: Boundary) -> None:
        self.scene = Scene(evidence.size, evidence.guessed, evidence.shuffled, evidence.is_certain)
        self.saw_a_batched_convolution = self._has_picked = False
        self._is_counted = False  # the weights of the layer that is running
        self._report, self._boundary = report, boundary
        self._labels = LabelTable(evidence.size)
        self.label = self._labels.get
        self._weights: dict[Origin | None, int] = {}  # how many were used after each loss of the axis, and with it
        for tensor, label in evidence.inputs:
            self._labels[tensor] = label

    def close(self) -> None:
        self._report = lambda verdict: None
        self.scene = self.scene._replace(is_certain=lambda: False)  # it may hold an input

    def note_inputs(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            if not self._labels.knows(tensor):
                self._labels[tensor] = INPUT

    def _note_if_unseen(self, tensor: torch.Tensor, shape: torch.Size) -> None:
        """One of the batch's size that no op was seen to make has come from NumPy, a subclass or compiled code."""
        if len(shape) > 1 and self.scene.size in shape[:2] and not self._labels.knows(tensor):
            self._labels[tensor] = Label(Kind.LOST, origin=Origin(_UNSEEN, current_callers(), None))

    def note_weights(self, module: nn.Module) -> None:
        """Those of a replica, of `functional_call` and of `weight_norm` are plain tensors."""
        parameters = dict(nn.Module.named_parameters(module, recurse=False))
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor) and (
                compat.is_replica(module) or any(other.startswith(f"{name}_") for other in parameters)
            ):
                self._labels[value] = LEARNED
            elif isinstance(value, torch.Tensor) and not self._labels.knows(value):
                self._labels[value] = LOST
        for _, buffer in nn.Module.named_buffers(module, recurse=False):
            self._labels[buffer] = FIXED
        for parameter in parameters.values():
            if not isinstance(parameter, nn.Parameter):
                self._labels[parameter] = LEARNED

    def run_op(self, function: Any, arguments: Any, options: Any) -> Any:
        op = verdict = None
        with self._boundary.around(_TRACKING):
            tensors = operands(arguments) + operands(value for name, value in options.items() if name != "out")
            shapes = [torch.Size() if tensor.is_nested else tensor.shape for tensor in tensors]
            if tensors:
                data = compat.op_name(function) == "addmm"  # its bias comes first
                self._note_if_unseen(tensors[data], shapes[data])
            labels = [self.label(tensor) for tensor in tensors]
            op = flow.Op(function, arguments, options, tensors, shapes, labels, self.scene.size, _origin)
            if op.name in _WEIGHTED and not self._is_counted:
                weights = sum(shape.numel() for shape, each in zip(shapes, labels) if each == LEARNED)
                self._count(labels, weights, is_safe=tensors[0].is_nested)
            verdict = self._judge(op)
        if verdict is not None:
            self._report(verdict)
        result = function(*arguments, **options)
        outputs = operands([result])
        try:
            assert op is not None
            self._pass_on(op, outputs)
        except Exception as error:
            for output in outputs:
                self._labels[output] = LOST
            self._boundary.caught(_TRACKING, error)
        return result

    def _count(self, labels: list[Label], weights: int, is_safe: bool) -> None:
        """`is_safe` is for packed and nested sequences, whose batch cannot be misread."""
        if is_safe or any(label.kind in (Kind.BATCH, Kind.ONE) for label in labels):
            self._weights[None] = self._weights.get(None, 0) + weights
        elif origin := next((label.origin for label in labels if is_astray(label)), None):
            self._weights[origin] = self._weights.get(origin, 0) + weights

    def lost_before_most_weights(self) -> Origin | None:
        followed = self._weights.pop(None, 0)
        if self.scene.guessed or sum(self._weights.values()) <= followed:
            return None
        return max(self._weights, key=self._weights.__getitem__)

    def _judge(self, op: flow.Op) -> Verdict | None:
        batches = [label for label in op.labels if label.kind is Kind.BATCH]
        if not batches or (self.scene.guessed and op.name != "convolution"):
            return None
        verdict = rule(op, self.scene) if (rule := rules.OP_RULES.get(op.name)) else None
        if op.name == "convolution":
            self.saw_a_batched_convolution |= verdict is None
            return verdict
        if verdict is None and flow.pairs_rows(op.function):
            verdict = rules.mispairing(op, self.scene)
        return self._softened(verdict, batches)

    def _pass_on(self, op: flow.Op, outputs: list[torch.Tensor]) -> None:
        has_batch = any(label.kind is Kind.BATCH for label in op.labels)
        is_ruled = has_batch or op.name.endswith("_like") or op.name.startswith("new_") or op.name in _JOINING
        rule = flow.rule_for(op.function) if is_ruled else None
        # Compiled code fills empty tensors where no mode can see it.
        default = merged(op.labels)
        if op.name in ("empty", "empty_strided"):
            is_batch = op.name == "empty_strided" and self.scene.size in outputs[0].shape[:2]
            default = Label(Kind.LOST, origin=Origin(_UNSEEN, current_callers(), None)) if is_batch else LOST
        if default.kind is Kind.LOST and default != LOST and op.name in ("select", "unbind") and op.axis() == 0:
            default = default._replace(kind=Kind.MIXED)  # probably one sample, whose channels are not the batch
        has_samples = has_batch or any(label.kind is Kind.ONE for label in op.labels)
        for number, output in enumerate(outputs):
            label = LOST if output.is_nested else rule(op, output.shape, number) if rule else default
            self._has_picked |= label.kind is Kind.ONE
            if has_samples and label.kind in (Kind.LOST, Kind.MIXED) and label.origin is None:
                label = Label(label.kind, origin=Origin(op.name, current_callers(), None))
            if compat.mutates(op.function) and op.tensors and output is op.tensors[0]:
                self._labels.write(output, label)
            else:
                self._labels[output] = label

    def before_layer(self, module: nn.Module, arguments: Any, options: Any) -> Any:
        """Judge a layer whose ops differ from one backend to another. Returns what `after_layer` needs."""
        verdict = like = None
        with self._boundary.around(_TRACKING):
            if isinstance(module, rules.CONVOLUTIONS) and arguments and isinstance(arguments[0], torch.Tensor):
                self.saw_a_batched_convolution |= arguments[0].dim() == len(module.kernel_size) + 2
                verdict = self._lost_on_the_way(module, arguments[0])
            elif isinstance(module, nn.RNNCellBase) and rules.is_stock(module):
                step, *states = tensors_in([*arguments, *options.values()])
                like = step if self.label(step).kind is Kind.ONE else None
                if states:
                    verdict = rules.recurrent_cell(step, self.label(step), self.label(states[0]), self.scene)
            elif isinstance(module, rules.SEQUENCE_LAYERS) and not self.scene.guessed and self.scene.size > 1:
                like, mixed = rules.sequence_inputs(module, arguments, options) or (None, None)
                if isinstance(module, nn.RNNBase) and (data := tensors_in(like)):  # its kernels have no rule
                    self._note_if_unseen(data[0], data[0].shape)
                    weights = sum(each.numel() for each in weights_of(module))
                    self._count([self.label(data[0])], weights, is_safe=data[0] is not like)
                    self._is_counted = True
                if isinstance(mixed, torch.Tensor) and (label := self.label(mixed)).kind is Kind.BATCH:
                    verdict = self._softened(rules.sequence_layer(module, mixed, label, self.scene), [label])
                    if verdict is not None:
                        self._labels[mixed] = MIXED  # or the attention inside a layer would say it again
        if verdict is not None:
            self._report(verdict)
        return like if verdict is None else None

    def _lost_on_the_way(self, module: Any, tensor: torch.Tensor) -> Verdict | None:
        """The rank test, for a batch that has passed through ops with no rule, such as a spectrogram's."""
        size = self.scene.size
        if tensor.dim() != len(module.kernel_size) + 1 or tensor.shape[0] != size or not rules.is_stock(module):
            return None
        label = self.label(tensor)
        if size == 1:  # harmless unless torch is about to refuse it
            wrong = module.in_channels > 1 and label.kind is Kind.BATCH and not self.scene.guessed
        else:
            is_sample = self._has_picked or compat.is_mapped()
            wrong = label.kind is Kind.LOST and module.groups != size and not is_sample
        if not wrong:
            return None
        is_made_from_the_batch = label.kind is Kind.BATCH or is_astray(label)
        guessed = not (is_made_from_the_batch and self.scene.is_sure_of(label))
        return rules.unbatched_convolution(tensor, tensor.shape, size, guessed, module.training)

    def after_layer(self, module: Any, like: Any, result: Any) -> None:
        self._is_counted = False
        with self._boundary.around(_TRACKING):
            if like is not None and isinstance(module, nn.RNNCellBase):  # its gates are summed in place
                for state in tensors_in(result):
                    self._labels[state] = self.label(like)._replace(learned=True)
            if (
                not isinstance(like, torch.Tensor)
                or like.is_nested
                or (label := self.label(like)).kind is not Kind.BATCH
            ):
                return
            size, batch_first = self.scene.size, getattr(module, "self_attn", module).batch_first
            label = spared(label, size, like.shape, [int(batch_first and like.dim() == 3), like.dim() - 1])
            label = label._replace(learned=True)
            output, *states = tensors_in(result)
            self._labels[output] = moved(label, size, like.shape, output.shape, lambda axis: axis)
            rows = 0 if batch_first else 1
            for state in states if isinstance(module, nn.RNNBase) and like.dim() == 3 else ():
                self._labels[state] = moved(
                    label, size, like.shape, state.shape, lambda axis: 1 if axis == rows else -1
                )

    def at_exit(self, result: Any) -> Verdict | None:
        with self._boundary.around(_TRACKING):
            if not self.scene.guessed:
                return rules.one_sample_output(
                    [(each, self.label(each)) for each in tensors_in(result)], self.scene.size
                )
        return None

    def _softened(self, verdict: Verdict | None, batches: list[Label]) -> Verdict | None:
        """An input that merely has the sizes of the batch is no ground for an error, outside torch's losses."""
        if verdict is None or in_loss_function() or all(map(self.scene.is_sure_of, batches)):
            return verdict
        return verdict._replace(level="warning")
