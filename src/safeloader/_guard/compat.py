"""Every private name of torch that the guard uses."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
import torch.jit._recursive
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

__all__ = ["TorchDispatchMode"]

# `Module.__call__` runs this attribute in place of the usual call if it is set, and `Module.__getstate__` drops it.
CALL_SLOT = "_compiled_call_impl"
_MARK = -1

_C: Any = torch._C
_frames = _C._dynamo.eval_frame
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd

set_compiler: Callable[[Any], Any] = _frames.set_eval_frame
"""Sets the callback that compiles each new Python frame, and returns the previous one."""


def never_compile(code: CodeType) -> None:
    """Run this function as it is when it is called under `torch.compile`, while still compiling what it calls."""
    if hasattr(_frames, "_FrameExecStrategy"):
        actions = _frames._FrameAction
        _frames.set_code_exec_strategy(code, _frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
    elif hasattr(_frames, "skip_code"):
        _frames.skip_code(code)


def show_to_compiler(module: torch.nn.Module, shown: bool) -> None:
    """The compiler goes straight to `forward` unless a hook table has an entry. This one names no hook."""
    table = vars(module).get("_forward_pre_hooks_with_kwargs")
    if isinstance(table, dict) and shown:
        table[_MARK] = True
    elif isinstance(table, dict):
        table.pop(_MARK, None)


def hide_from_torchscript() -> None:
    """It passes over the other attributes that every module has, but fails on the annotation of this one."""
    if CALL_SLOT not in torch.jit._recursive.ignored_attributes:
        torch.jit._recursive.ignored_attributes.append(CALL_SLOT)


def run_while_tracing(function: Callable[..., Any]) -> None:
    """What `torch.compiler.assume_constant_result` does, without the second or two of importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]


def compiled_original(module: torch.nn.Module) -> torch.nn.Module | None:
    return vars(module).get("_modules", {}).get("_orig_mod")  # type: ignore[no-any-return]


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def is_exporting() -> bool:
    return bool(getattr(torch.compiler, "is_exporting", bool)())


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def is_transformed() -> bool:
    """True under vmap, tracing, export or another dispatch mode, where shapes are not what they seem."""
    mapped = _C._functorch.peek_interpreter_stack() is not None
    return bool(mapped or _C._get_tracing_state() or _C._len_torch_dispatch_stack() or torch.compiler.is_compiling())


def is_on_top(mode: TorchDispatchMode) -> bool:
    return _get_current_dispatch_mode() is mode


@functools.cache
def is_composite(op: Any) -> bool:
    """True for an op that is only ever other ops. A mode sees these whole under `inference_mode`."""
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, op.name())
    own = ("CPU", "CUDA", "MPS", "XPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return op.namespace == "aten" and _C._dispatch_has_kernel(op.name()) and has(_COMPOSITE) and not any(map(has, own))


def decompose(op: Any, arguments: Any, options: Any) -> Any:
    return op._op_dk(_COMPOSITE, *arguments, **options)  # the kernel that torch would run, not a Python rewrite of it


def is_op(function: Any) -> bool:
    return isinstance(function, torch._ops.OpOverload)


@functools.cache
def op_name(op: Any) -> str:
    """Without its overload, and the same for the in-place form."""
    name: str = op.overloadpacket.__name__
    return name if name.endswith("__") else name.removesuffix("_")


@functools.cache
def mutates(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def named_arguments(op: Any, arguments: Any, options: Any) -> dict[str, Any]:
    parameters = op._schema.arguments
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return {**defaults, **dict(zip(defaults, arguments)), **options}


def is_about_shapes(error: RuntimeError) -> bool:
    return any(word in str(error) for word in ("size", "shape"))


def viewed(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
