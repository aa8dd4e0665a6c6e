"""Following the batch axis through the ops and layers of one call, and running the checks on each of them.

A fault in here must never reach the user: the worst that it may do is lose the axis.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from ..._core.boundary import Boundary
from ..._core.checks import Check
from ..._core.history import tensors_in
from .. import compat
from ..modules import is_stock, weights_of
from ..stack import current_callers
from . import flow
from .axis_table import AxisTable
from .batch_axis import (
    CONSTANT,
    LEARNED,
    LOST,
    MIXED,
    OTHER_INPUT,
    UNKNOWN,
    BatchAxis,
    Kind,
    Origin,
    moved,
    narrowed,
    where_it_was_lost,
    without_a_rule,
)
from .checks import Event, Misread, Output
from .evidence import Evidence
from .layers import CONVOLUTIONS, LayerCall, is_batch_first, time_axis, unbatched_rank
from .op import Op, tensors_among

_TRACKING = "part of the guard's tracking of the batch axis"
_UNSEEN_CODE = "code that it cannot see into, such as NumPy or a compiled function"
_JOINING_OPS = ("cat", "stack", "copy")  # they may put single samples together again
_OPS_WITH_WEIGHTS = (
    "convolution",
    "linear",
    "mm",
    "addmm",
    "bmm",
    "baddbmm",
    "embedding",
    "_transformer_encoder_layer_fwd",
)


class _WeightCount:
    """Counts the weights that a call has used while the batch axis was known, and after each place that lost it."""

    def __init__(self) -> None:
        self._checked = 0
        self._unchecked: dict[Origin, int] = {}

    def add(self, weights: int, inputs: Sequence[BatchAxis], is_packed: bool) -> None:
        """Count weights that are applied to these inputs. The batch of packed or nested sequences cannot be misread."""
        if is_packed or any(each.is_batch or each.is_one_sample for each in inputs):
            self._checked += weights
            return
        origin = where_it_was_lost(inputs)
        if origin is not None:
            self._unchecked[origin] = self._unchecked.get(origin, 0) + weights

    def worst_origin(self) -> Origin | None:
        """Return the place that has left the most weights unchecked, if more than half of all were."""
        if sum(self._unchecked.values()) <= self._checked:
            return None
        return max(self._unchecked, key=self._unchecked.__getitem__)


class Tracker:
    """Knows where the batch is in each tensor of one call, and passes each misread that a check finds to `report`."""

    def __init__(
        self, evidence: Evidence, checks: Sequence[Check], report: Callable[[Misread], None], boundary: Boundary
    ) -> None:
        self.batch = evidence.batch
        self.is_training = True  # the mode of the layer that is running
        self.saw_a_batched_convolution = False
        self._checks = checks
        self._report = report
        self._boundary = boundary
        self._has_picked_a_sample = False
        self._weights = _WeightCount()
        self._layer_is_counted = False  # the weights of the running layer are, so its ops must not count them again
        self._batch_axes = AxisTable(self.batch.size)
        for tensor, batch_axis in evidence.inputs:
            self._batch_axes[tensor] = batch_axis

    def close(self) -> None:
        """Let go of the call and of its inputs, which these two functions refer to."""
        self._report = lambda misread: None
        self.batch = self.batch._replace(is_certain=lambda: False)

    def _run_checks(self, event: Event) -> Misread | None:
        """Return the first misread that a check finds."""
        for check in self._checks:
            misread: Misread | None = check.function(event)
            if misread is not None:
                return misread.found_by(check)
        return None

    # The tensors that a call starts with

    def note_inputs(self, tensors: Iterable[torch.Tensor]) -> None:
        """Record the inputs in which no batch was found."""
        for tensor in tensors:
            if tensor not in self._batch_axes:
                self._batch_axes[tensor] = OTHER_INPUT

    def note_weights(self, module: nn.Module) -> None:
        """Record a module's own tensors, except for its `nn.Parameter`s, which need no record.

        The weights of a replica, of `functional_call` and of `weight_norm` are plain tensors.
        """
        parameters = dict(nn.Module.named_parameters(module, recurse=False))
        for name, value in vars(module).items():
            if not isinstance(value, torch.Tensor):
                continue
            is_made_from_parameters = any(other.startswith(f"{name}_") for other in parameters)  # weight_g, weight_v
            if is_made_from_parameters or compat.is_replica(module):
                self._batch_axes[value] = LEARNED
            elif value not in self._batch_axes:
                self._batch_axes[value] = LOST
        for _, buffer in nn.Module.named_buffers(module, recurse=False):
            self._batch_axes[buffer] = CONSTANT
        for parameter in parameters.values():
            if not isinstance(parameter, nn.Parameter):
                self._batch_axes[parameter] = LEARNED

    def _note_if_unseen(self, tensor: torch.Tensor, shape: torch.Size) -> None:
        """Record a tensor of the batch's size that no op was seen to make. It is from NumPy or compiled code."""
        if len(shape) > 1 and self.batch.size in shape[:2] and tensor not in self._batch_axes:
            self._batch_axes[tensor] = _lost_in_unseen_code()

    # Ops

    def run_op(self, function: Any, arguments: Any, options: Any) -> Any:
        """Check an op, run it, and record where the batch is in its results."""
        op = None
        misread = None
        with self._boundary.around(_TRACKING):
            op = self._describe_op(function, arguments, options)
            self._count_weights(op)
            misread = self._check_op(op)
        if misread is not None:
            self._report(misread)

        result = function(*arguments, **options)

        outputs = tensors_among([result])
        try:
            assert op is not None
            self._follow_op(op, outputs)
        except Exception as error:
            for output in outputs:
                self._batch_axes[output] = LOST
            self._boundary.caught(_TRACKING, error)
        return result

    def _describe_op(self, function: Any, arguments: Any, options: Any) -> Op:
        """Return an op that is about to run, with where the batch is in each of its operands."""
        name = compat.op_name(function)
        tensors = tensors_among(arguments) + tensors_among(value for key, value in options.items() if key != "out")
        shapes = [torch.Size() if tensor.is_nested else tensor.shape for tensor in tensors]
        if name == "addmm":
            self._note_if_unseen(tensors[1], shapes[1])  # its bias comes first
        elif tensors:
            self._note_if_unseen(tensors[0], shapes[0])
        batch_axes = [self._batch_axes[tensor] for tensor in tensors]
        return Op(function, name, arguments, options, tensors, shapes, batch_axes, self.batch, self.is_training)

    def _count_weights(self, op: Op) -> None:
        if op.name in _OPS_WITH_WEIGHTS and not self._layer_is_counted:
            weights = sum(shape.numel() for shape, operand in zip(op.shapes, op.batch_axes) if operand == LEARNED)
            self._weights.add(weights, op.batch_axes, is_packed=op.tensors[0].is_nested)

    def _check_op(self, op: Op) -> Misread | None:
        """Run the checks on an op that has the batch among its operands."""
        if not any(operand.is_batch for operand in op.batch_axes):
            return None
        if op.name == "convolution":
            # An input that lacks an axis shows even if the batch is only guessed. The check weighs the evidence itself.
            misread = self._run_checks(op)
            self.saw_a_batched_convolution |= misread is None
            return misread
        if self.batch.is_guessed:
            return None
        misread = self._run_checks(op)
        if misread is None:
            return None
        return misread.unless_doubted(op.batch_axes, self.batch)

    def _follow_op(self, op: Op, outputs: list[torch.Tensor]) -> None:
        """Record where the batch is in each result of an op that has run."""
        rule = flow.rule_for(op.function) if _needs_its_rule(op) else None
        has_samples = any(operand.is_batch or operand.is_one_sample for operand in op.batch_axes)
        for number, output in enumerate(outputs):
            if output.is_nested:
                batch_axis = LOST
            elif rule is None:
                batch_axis = _result_without_a_rule(op, output)
            else:
                batch_axis = rule(op, output.shape, number)
            self._has_picked_a_sample |= batch_axis.is_one_sample
            if has_samples and batch_axis.is_unknown and batch_axis.origin is None:  # this op has lost the axis
                batch_axis = BatchAxis(batch_axis.kind, origin=Origin(op.name, current_callers()))

            if compat.mutates(op.function) and op.tensors and output is op.tensors[0]:
                self._batch_axes.write(output, batch_axis)
            else:
                self._batch_axes[output] = batch_axis

    # Layers

    def before_layer(self, module: nn.Module, arguments: Any, options: Any) -> torch.Tensor | None:
        """Check the call of a module. Return the input that `after_layer` is to follow, if there is one."""
        layer = LayerCall(module, arguments, options, self._batch_axes, self.batch, self._has_picked_a_sample)
        followed = None
        misread = None
        with self._boundary.around(_TRACKING):
            self._note_layer(layer)
            followed = self._input_to_follow(layer)
            misread = self._run_checks(layer)
            if misread is not None and layer.sequences is not None:
                self._batch_axes[layer.sequences.keys] = MIXED  # or the attention inside the layer would say it again
        if misread is None:
            return followed
        self._report(misread)
        return None

    def _note_layer(self, layer: LayerCall) -> None:
        """Note whether a convolution is given a batch, and count an RNN's weights, since its kernels have no rule."""
        module = layer.module
        if isinstance(module, CONVOLUTIONS):
            tensor = layer.first_tensor()
            if tensor is not None and tensor.dim() == unbatched_rank(module) + 1:
                self.saw_a_batched_convolution = True
        elif isinstance(module, nn.RNNBase) and layer.sequences is not None:
            self._count_rnn_weights(module, layer.sequences.queries)

    def _count_rnn_weights(self, rnn: nn.Module, sequences: Any) -> None:
        tensors = tensors_in(sequences)
        if not tensors:
            return
        data = tensors[0]
        self._note_if_unseen(data, data.shape)
        weights = sum(weight.numel() for weight in weights_of(rnn))
        self._weights.add(weights, [self._batch_axes[data]], is_packed=data is not sequences)
        self._layer_is_counted = True

    def _input_to_follow(self, layer: LayerCall) -> torch.Tensor | None:
        """Return the input that says where the batch is in a layer's results, if the layer's ops would lose it."""
        if isinstance(layer.module, nn.RNNCellBase) and is_stock(layer.module):
            tensor = layer.tensors()[0]
            if self._batch_axes[tensor].is_one_sample:  # the gates are summed in place, with another sample's state
                return tensor
        elif layer.sequences is not None and isinstance(layer.sequences.queries, torch.Tensor):
            return layer.sequences.queries
        return None

    def after_layer(self, module: nn.Module, followed: torch.Tensor | None, result: Any) -> None:
        """Record where the batch is in a layer's results, from the input that `before_layer` has returned."""
        self._layer_is_counted = False
        if followed is None:
            return
        with self._boundary.around(_TRACKING):
            if isinstance(module, nn.RNNCellBase):
                for state in tensors_in(result):
                    self._batch_axes[state] = self._batch_axes[followed]._replace(has_met_weights=True)
            elif not followed.is_nested and self._batch_axes[followed].is_batch:
                self._follow_sequence_layer(module, followed, tensors_in(result))

    def _follow_sequence_layer(self, module: nn.Module, given: torch.Tensor, results: list[torch.Tensor]) -> None:
        """Record that the output of a sequence layer is laid out like its input, and an RNN's states as [L, N, F]."""
        size = self.batch.size
        combined = [time_axis(module, given), given.dim() - 1]
        batch_axis = narrowed(self._batch_axes[given], size, given.shape, combined)._replace(has_met_weights=True)
        output, *states = results
        self._batch_axes[output] = moved(batch_axis, size, given.shape, output.shape, range(given.dim()))

        if not isinstance(module, nn.RNNBase) or given.dim() != 3:
            return
        destinations = [1, UNKNOWN, UNKNOWN] if is_batch_first(module) else [UNKNOWN, 1, UNKNOWN]
        for state in states:
            self._batch_axes[state] = moved(batch_axis, size, given.shape, state.shape, destinations)

    # The end of the call

    def check_output(self, result: Any) -> Misread | None:
        """Run the checks on what the call has returned."""
        if self.batch.is_guessed:
            return None
        with self._boundary.around(_TRACKING):
            tensors = tensors_in(result)
            return self._run_checks(Output(tensors, [self._batch_axes[tensor] for tensor in tensors], self.batch))
        return None

    def lost_before_most_weights(self) -> Origin | None:
        """Return the op that lost the batch axis, if most of the weights came after such an op and went unchecked."""
        if self.batch.is_guessed:
            return None
        return self._weights.worst_origin()


def _lost_in_unseen_code() -> BatchAxis:
    return BatchAxis(Kind.LOST, origin=Origin(_UNSEEN_CODE, current_callers()))


def _needs_its_rule(op: Op) -> bool:
    """Return True if an op is given a batch, may make one of single samples, or ignores the values of its operand."""
    if any(operand.is_batch for operand in op.batch_axes):
        return True
    return op.name in _JOINING_OPS or op.name.endswith("_like") or op.name.startswith("new_")


def _result_without_a_rule(op: Op, output: torch.Tensor) -> BatchAxis:
    """Return what is known of a result if the op has no rule, or no batch to apply it to."""
    # Compiled code fills empty tensors where no mode can see it.
    if op.name == "empty_strided" and op.size in output.shape[:2]:
        return _lost_in_unseen_code()
    if op.name in ("empty", "empty_strided"):
        return LOST

    batch_axis = without_a_rule(op.batch_axes)
    may_be_the_batch = batch_axis.kind is Kind.LOST and batch_axis != LOST
    if may_be_the_batch and op.name in ("select", "unbind") and op.axis() == 0:
        return batch_axis._replace(kind=Kind.MIXED)  # probably one sample, whose channels are not the batch
    return batch_axis
