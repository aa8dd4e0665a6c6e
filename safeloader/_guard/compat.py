"""Every private name of torch that the guard uses."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

__all__ = ["TorchDispatchMode"]

# `Module.__call__` runs this attribute in place of the usual call if it is set, and `Module.__getstate__` drops it.
CALL_SLOT = "_compiled_call_impl"
_MARK = -1
_COMPILER_ENTERS_CALLS = torch.__version__ >= "2.10"
_NEEDS_OWN_CALL = _COMPILER_ENTERS_CALLS and torch.__version__ < "2.14"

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
    if not _NEEDS_OWN_CALL or not isinstance(table, dict) or type(module).__call__ is not torch.nn.Module.__call__:
        return
    if shown:
        vars(module).setdefault("__call__", _OwnCall(module))
    elif isinstance(vars(module).get("__call__"), (_OwnCall, functools.partial)):
        del vars(module)["__call__"]


class _OwnCall:
    """An older compiler ignores that table, but not a `__call__` on the instance, which Python never uses."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = weakref.ref(module)

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        return self._module()(*arguments, **options)  # type: ignore[misc]

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self._module(),)


def hide_from_torchscript() -> None:
    """It passes over the other attributes that every module has, but fails on the annotation of this one."""
    ignored = getattr(sys.modules.get("torch.jit._recursive"), "ignored_attributes", [])
    if CALL_SLOT not in ignored:
        ignored.append(CALL_SLOT)


def run_while_tracing(function: Callable[..., Any]) -> None:
    """What `torch.compiler.assume_constant_result` does, without the second or two of importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]


def compiled_original(module: torch.nn.Module) -> torch.nn.Module | None:
    children = vars(module).get("_modules")  # a scripted module's is not a dict
    return children.get("_orig_mod") if isinstance(children, dict) else None


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def is_exporting() -> bool:
    # Not `torch.compiler.is_exporting()`, which some versions of the compiler take to be always true.
    return bool(getattr(torch.compiler, "_is_exporting_flag", False))


def _in_any_stage_of_compiling() -> bool:
    if torch.compiler.is_dynamo_compiling():
        return True
    return torch._guards.TracingContext.try_get() is not None and not torch.compiler.is_compiling()  # not export


never_compile(_in_any_stage_of_compiling.__code__)

# An old compiler keeps torch's own layers whole, and it is the backend that calls them, on fake tensors.
is_being_compiled = torch.compiler.is_dynamo_compiling if _COMPILER_ENTERS_CALLS else _in_any_stage_of_compiling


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
