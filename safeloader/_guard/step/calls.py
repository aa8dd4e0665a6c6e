"""What a traceback shows of the call that has failed: the layer or function, and the tensors that it was given."""

from __future__ import annotations

import inspect
import linecache
import re
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._core.fields import field_name, leaves
from ..._core.user_code import may_fail
from ..modules import is_stock
from .limits import frames_of, module_name_of
from .rerun import ModuleCall

_MOST_IN_A_LIST = 8
_VARIABLE = re.compile(r"(?<![\w.])[A-Za-z_]\w*")
_ASSIGNED = re.compile(r"^[\w\s,]+=(?!=)")


class FailedCall(NamedTuple):
    """The innermost call that an exception has left, as far as Python has a frame for it."""

    module: nn.Module | None  # the innermost
    layer: nn.Module | None  # that module, if it is one of torch's and so has itself refused the `inputs`
    function: str | None  # of `torch.nn.functional`
    inputs: dict[str, Tensor]  # by their argument names
    line: str = ""  # outside torch's layers and functions: the code that has failed
    variables: Mapping[str, Tensor] = {}  # and the tensors that this code names


def failed_call(error: BaseException, calls: Sequence[ModuleCall]) -> FailedCall:
    """Return the call that has failed. `calls` are those of the modules that the exception has left."""
    frames = _inside_the_innermost_module(error)
    functional = [frame for frame, _ in frames if module_name_of(frame) == "torch.nn.functional"]
    function = None
    if functional:
        function = functional[-1].f_code.co_name
    module = None
    inputs = {}
    if calls:
        module = calls[0].module
        inputs = inputs_of(calls[0])

    if module is not None and is_stock(module):
        return FailedCall(module, module, function, inputs | _class_weights(functional))
    if functional:
        return FailedCall(module, None, function, _tensors_by_name(_parameters_of(functional[-1])))
    for frame, number in frames:
        if module_name_of(frame).partition(".")[0] != "torch":
            line = linecache.getline(frame.f_code.co_filename, number).strip()
            return FailedCall(module, None, None, inputs, line, _variables_in(line, frame))
    return FailedCall(module, None, None, inputs)


def _class_weights(functional: Sequence[FrameType]) -> dict[str, Tensor]:
    """Return the `weight` that a loss module has passed to its function. These are that function's frames."""
    if not functional:
        return {}
    parameters = _parameters_of(functional[-1])
    if "target" not in parameters:
        return {}
    return _tensors_by_name({"weight": parameters.get("weight")})


def inputs_of(call: ModuleCall) -> dict[str, Tensor]:
    """Return the tensors that a module was given, by the names of the parameters of its `forward`."""
    names = []
    with may_fail():  # The user's `forward` may be a builtin, or scripted.
        parameters = inspect.signature(call.module.forward).parameters.values()
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    names += [f"argument {position}" for position in range(len(names), len(call.arguments))]
    return _tensors_by_name({**dict(zip(names, call.arguments)), **call.keywords})


def _inside_the_innermost_module(error: BaseException) -> list[tuple[FrameType, int]]:
    frames = []
    for frame, line in frames_of(error):
        if frame.f_code.co_name == "_call_impl":
            break
        frames.append((frame, line))
    return frames


def _parameters_of(frame: FrameType) -> dict[str, Any]:
    code = frame.f_code
    return {name: frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]}


def _variables_in(line: str, frame: FrameType) -> dict[str, Tensor]:
    """Return the tensors that a line names. An op such as `cat` or `view` has no frame that would hold its inputs."""
    names = _VARIABLE.findall(_ASSIGNED.sub("", line))
    values = {name: frame.f_locals.get(name) for name in names}
    return _tensors_by_name({name: value for name, value in values.items() if _is_one_or_a_few_tensors(value)})


def _is_one_or_a_few_tensors(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return len(value) <= _MOST_IN_A_LIST and all(isinstance(item, Tensor) for item in value)
    return isinstance(value, Tensor)


def _tensors_by_name(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    tensors = {}
    for name, argument in arguments.items():
        for path, value in leaves(argument, bounded=True):
            if isinstance(value, Tensor) and not value.is_nested:
                tensors[field_name(path, name)] = value
    return tensors
