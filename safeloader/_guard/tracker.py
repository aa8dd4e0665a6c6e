"""One tracked call. A fault in here must never reach the user: the worst that it may do is lose the axis."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .._core.boundary import Boundary
from .._core.frames import is_ours, users_line
from .._core.history import tensors_in
from . import compat, flow, rules
from .evidence import Evidence
from .labels import FIXED, LEARNED, LOST, MIXED, Kind, Label, Origin, inner, merged, moved
from .rules import Scene, Verdict

_PLUMBING = ("torch._ops", "torch._dynamo", "torch._compile")
_PLAIN = (torch.Tensor, nn.Parameter)


def stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not is_ours(frame.f_code.co_filename) and not frame.f_globals.get("__name__", "").startswith(_PLUMBING):
            yield frame
        frame = frame.f_back


def current_line() -> str | None:
    outside = (frame for frame in stack() if not frame.f_globals.get("__name__", "").startswith("torch."))
    return users_line((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) for frame in outside)


def current_function() -> str | None:
    """The function of `torch.nn.functional` that is running, if it is written in Python."""
    name = None
    for frame in stack():
        module = frame.f_globals.get("__name__")
        if module not in ("torch.nn.functional", "torch.functional"):
            break
        name = frame.f_code.co_name if module == "torch.nn.functional" else name
    return name


def _site() -> Any:
    frame = next(stack())
    return id(frame), frame.f_lasti


def _origin(text: str) -> Origin:
    return Origin(text, current_line(), _site())


def _in_loss_function() -> bool:
    return (current_function() or "").endswith(("_loss", "entropy", "kl_div"))


def _operands(values: Any) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found


_TRACKING = "part of the guard's tracking of the batch axis"


class Tracker:
    """Holds the labels of one call, and tells `report` each verdict."""

    def __init__(
        self, root: nn.Module, evidence: Evidence, report: Callable[[Verdict], None], boundary: Boundary
    ) -> None:
        self.scene = Scene(evidence.size, evidence.guessed, evidence.shuffled, _site, _in_loss_function)
        self.mode: Any = _mode_class(compat.compiler_is_loaded())(self)
        self.saw_a_batched_convolution = False
        self._report, self._boundary = report, boundary
        self._labels: Any = WeakIdKeyDictionary()
        self._written: set[int] = set()
        for buffer in root.buffers():
            self._labels[buffer] = FIXED
        for tensor, label in evidence.inputs:
            self._labels[tensor] = label

    def label(self, tensor: torch.Tensor) -> Label:
        label: Label = self._labels.get(tensor) or (LEARNED if isinstance(tensor, nn.Parameter) else LOST)
        if self._written and label.kind <= Kind.ONE and compat.storage_id(tensor) in self._written:
            return LOST  # samples were written into it through a view
        return label

    def run_op(self, function: Any, arguments: Any, options: Any) -> Any:
        op = verdict = None
        with self._boundary.around(_TRACKING):
            tensors = _operands(arguments) + _operands(value for name, value in options.items() if name != "out")
            shapes, labels = [tensor.shape for tensor in tensors], [self.label(tensor) for tensor in tensors]
            op = flow.Op(function, arguments, options, tensors, shapes, labels, self.scene.size, _origin)
            verdict = self._judge(op)
        if verdict is not None:
            self._report(verdict)
        result = function(*arguments, **options)
        outputs = _operands([result])
        try:
            assert op is not None
            self._pass_on(op, outputs)
        except Exception as error:
            for output in outputs:
                self._labels[output] = LOST
            self._boundary.caught(_TRACKING, error)
        return result

    def _judge(self, op: flow.Op) -> Verdict | None:
        rule = rules.OP_RULES.get(op.name)
        if rule is None or not any(label.kind is Kind.BATCH for label in op.labels):
            return None
        if op.name != "convolution":
            return None if self.scene.guessed else rule(op, self.scene)
        verdict = rule(op, self.scene)
        self.saw_a_batched_convolution |= verdict is None
        return verdict

    def _pass_on(self, op: flow.Op, outputs: list[torch.Tensor]) -> None:
        has_batch = any(label.kind is Kind.BATCH for label in op.labels)
        rule = (
            flow.rule_for(op.function) if has_batch or op.name.endswith("_like") or op.name.startswith("new_") else None
        )
        # Compiled code fills empty tensors where no mode can see it.
        default = LOST if op.name in ("empty", "empty_strided") else merged(op.labels)
        if default is LOST and op.name in ("select", "unbind") and op.axis() == 0:
            default = MIXED  # probably one sample, whose channels must not be taken for the batch
        for number, output in enumerate(outputs):
            self._labels[output] = label = rule(op, output.shape, number) if rule else default
            if label.kind > Kind.LEARNED and compat.mutates(op.function) and op.labels[0].kind <= Kind.LEARNED:
                self._written.add(compat.storage_id(output))

    def before_layer(self, module: nn.Module, arguments: Any, options: Any) -> Any:
        """Judge a layer whose ops differ from one backend to another. Returns what `after_layer` needs."""
        verdict = like = None
        with self._boundary.around(_TRACKING):
            if isinstance(module, rules.CONVOLUTIONS):
                self.saw_a_batched_convolution |= arguments[0].dim() == len(module.kernel_size) + 2
                verdict = self._lost_on_the_way(module, arguments[0])
            elif isinstance(module, nn.RNNCellBase):
                step, *states = tensors_in([*arguments, *options.values()])
                like = step if self.label(step).kind is Kind.ONE else None
                if states:
                    verdict = rules.recurrent_cell(step, self.label(step), self.label(states[0]), self.scene)
            elif isinstance(module, rules.SEQUENCE_LAYERS) and not self.scene.guessed and self.scene.size > 1:
                like, mixed = rules.sequence_inputs(module, arguments, options) or (None, None)
                if isinstance(mixed, torch.Tensor) and (label := self.label(mixed)).kind is Kind.BATCH:
                    verdict = rules.sequence_layer(module, mixed, label, self.scene)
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
        if size == 1:  # harmless unless torch is about to refuse it
            wrong = module.in_channels > 1 and self.label(tensor).kind is Kind.BATCH and not self.scene.guessed
        else:
            kind = self.label(tensor).kind  # circular padding is about to lose the axis
            lost = kind is Kind.LOST or (
                kind is Kind.BATCH and module.padding_mode == "circular" and self._leads(tensor)
            )
            wrong = lost and module.groups != size
        return rules.unbatched_convolution(tensor, tensor.shape, size, self.scene.guessed) if wrong else None

    def _leads(self, tensor: torch.Tensor) -> bool:
        return self.label(tensor).steps == {inner(tensor.shape, 0)}

    def after_layer(self, module: Any, like: Any, result: Any) -> None:
        with self._boundary.around(_TRACKING):
            if like is not None and isinstance(module, nn.RNNCellBase):  # its gates are summed in place
                for state in tensors_in(result):
                    self._labels[state] = self.label(like)._replace(learned=True)
                    self._written.discard(compat.storage_id(state))
            if not isinstance(like, torch.Tensor) or (label := self.label(like)).kind is not Kind.BATCH:
                return
            label, size = label._replace(learned=True), self.scene.size
            output, *states = tensors_in(result)
            self._labels[output] = moved(label, size, like.shape, output.shape, lambda axis: axis)
            rows = 0 if getattr(module, "batch_first", False) else 1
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


@functools.cache
def _mode_class(hide_from_compiler: bool) -> type:
    """Hiding a mode from the compiler imports the compiler, which takes seconds, so that waits until it is in use."""

    class Mode(compat.TorchDispatchMode):
        supports_higher_order_operators = True

        def __init__(self, tracker: Tracker) -> None:
            super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
            self.tracker = tracker

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return hide_from_compiler

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if not compat.is_op(func):
                return func(*args, **kwargs)
            if compat.is_composite(func) and all(
                type(t) in _PLAIN and t.layout is torch.strided and not t.is_nested for t in _operands(args)
            ):
                with self:
                    return compat.decompose(func, args, kwargs)
            return self.tracker.run_op(func, args, kwargs)

    return Mode
