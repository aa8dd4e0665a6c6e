"""Every private name of torch that the guard uses."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, cast

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

__all__ = ["TorchDispatchMode"]

_COMPILER_ENTERS_CALLS = torch.__version__ >= "2.10"
_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_always_called",
)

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


def hook_tables(module: torch.nn.Module) -> list[Any]:
    """The first holds the pre-hooks."""
    return [getattr(module, name) for name in _HOOK_TABLES]


def renumber(handle: Any, key: int) -> None:
    """Give a hook that has just been put first or last another number."""
    for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref):
        if handle.id in (table := reference()):
            is_first = next(iter(table)) == handle.id
            table[key] = table.pop(handle.id)
            table.move_to_end(key, last=not is_first)
    handle.id = key


def identity(module: torch.nn.Module) -> int:
    """The same for a module and the replicas that `DataParallel` makes of it."""
    return id(module._forward_pre_hooks)


def is_replica(module: torch.nn.Module) -> bool:
    return bool(vars(module).get("_is_replica"))


def is_scripted(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule)


def is_compiled(module: torch.nn.Module) -> bool:
    return vars(module).get("_compiled_call_impl") is not None or compiled_original(module) is not None


def may_be_fused(module: torch.nn.Module, ever: bool = False) -> bool:
    """True for a layer whose faster kernel, with its own rounding, is switched off by a hook on any part of it."""
    return (
        isinstance(module, torch.nn.TransformerEncoderLayer)
        and type(module).forward is torch.nn.TransformerEncoderLayer.forward
        and getattr(module.self_attn, "batch_first", False)
        and (ever or not module.training)
    )


def version(tensor: torch.Tensor) -> int:
    """It grows with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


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


def is_being_recorded() -> bool:
    """True under tracing and export."""
    return bool(_C._get_tracing_state() or torch.compiler.is_compiling())


def is_transformed() -> bool:
    """True under vmap or another dispatch mode, where shapes are not what they seem."""
    return bool(_C._functorch.peek_interpreter_stack() is not None or _C._len_torch_dispatch_stack())


def push_mode(mode: Any) -> None:
    # `__enter__` also saves and sets flags of the whole process, which threads would restore in the wrong order.
    if threading.current_thread() is threading.main_thread():
        mode.__enter__()
    else:
        _C._push_on_torch_dispatch_stack(mode)


def pop_mode(mode: Any) -> bool:
    if mode is not cast(Any, _get_current_dispatch_mode()):
        return False
    if threading.current_thread() is threading.main_thread():
        mode.__exit__(None, None, None)
    else:
        _C._pop_torch_dispatch_stack(None)
    return True


def wrap_recomputation(frame: FrameType, wrapper: type) -> None:
    """If `frame` runs a checkpoint that is not reentrant, wrap the function that will run it again."""
    if "gen" in frame.f_code.co_varnames and frame.f_globals.get("__name__") == "torch.utils.checkpoint":
        steps = getattr(frame.f_locals.get("gen"), "gi_frame", None)
        saved = steps and steps.f_locals.get("new_frame")
        if saved is not None and not isinstance(saved.recompute_fn, wrapper):
            saved.recompute_fn = wrapper(saved.recompute_fn)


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
