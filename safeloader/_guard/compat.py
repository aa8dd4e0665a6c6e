"""Every private name of torch that the guard uses."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterable
from types import CellType, CodeType, FrameType
from typing import Any, cast

import torch
from torch import Tensor, strided
from torch.compiler import is_compiling
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils.data import get_worker_info

from .._core.foreign import may_fail

__all__ = ["TorchDispatchMode"]

_COMPILER_ENTERS_CALLS = torch.__version__ >= "2.10"
_DEVICES = ("cuda", "xpu", "mps")
_KEPT_WHOLE = ("linear", "lstm", "gru", "rnn_tanh", "rnn_relu")  # taken apart under a mode, they would round otherwise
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
    """Give a hook another number, in its place."""
    tables = [reference() for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref)]
    for table in reversed(tables):
        refill(table, [(key if each == handle.id else each, hook) for each, hook in list(table.items())])
    handle.id = key


def refill(table: Any, items: list[Any]) -> None:
    """Not `move_to_end`: the compiler of torch 2.10 counts hooks in the order of insertion, and fails if they moved."""
    table.update(itertools.chain(iter(table.clear, None), items))  # one call, so that no thread finds it empty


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


def data_parallel_group(module: Any) -> Any:
    """None unless it is a wrapper whose ranks each train on a share of the data."""
    is_wrapper = any(
        cls.__name__ in ("DistributedDataParallel", "FullyShardedDataParallel") for cls in type(module).__mro__
    )
    return vars(module).get("process_group") if is_wrapper else None


def is_joining(wrapper: Any) -> bool:
    return bool(getattr(vars(wrapper).get("_join_config"), "enable", False))


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def version(tensor: torch.Tensor) -> int:
    """It grows with each change in place."""
    try:
        return tensor._version
    except RuntimeError:  # it was made under `inference_mode`
        return 0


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


def is_no_step() -> bool:
    """Return True for a call that is no step of the loop, or in which the guard must run nothing of its own.

    Such are tracing, export, a graph's capture, a checkpoint's second run, and a transform in a loader's worker.
    """
    if _C._current_graph_task_id() != -1 or _C._get_tracing_state() is not None or is_compiling():
        return True
    return is_capturing() or get_worker_info() is not None


def backward_number() -> int:
    return int(_C._current_graph_task_id())


def current_node() -> Any:
    return _C._current_autograd_node()


def at_end_of_backward(function: Callable[[], None]) -> None:
    """Run the function after the pass, and after the callbacks in which DDP and FSDP finish their gradients."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(functools.partial(queue, function))


def sequence_number(node: Any) -> int:
    """It grows in the order of the forward pass. A weight's node has none."""
    return -1 if hasattr(node, "variable") else int(node._sequence_nr())


def may_have_rows(node: Any, size: int) -> bool:
    """Whether one of its result's first two axes is a multiple of `size`. torch 2.4 does not tell."""
    if (results := getattr(node, "_input_metadata", None)) is None:
        return True
    return bool(results) and not results[0].is_nested_tensor and any(n % size == 0 for n in results[0].shape[:2])


def saved(node: Any, name: str) -> torch.Tensor | None:
    """Return a tensor that the node has saved.

    Return None if it has been freed, or if reading it would run a hook, which may compute a checkpoint again.
    """
    raw = getattr(node, f"_raw_saved_{name}", None)
    if getattr(raw, "unpack_hook", True) is not None:
        return None
    with may_fail():  # the backward pass has freed it, or the program has changed it in place
        tensor = getattr(node, f"_saved_{name}")
        if isinstance(tensor, torch.Tensor) and has_values(tensor):
            return tensor
    return None


def result_dtypes(node: Any) -> list[torch.dtype]:
    """Return the dtypes of what the node's op has returned. torch 2.4 does not tell."""
    return [result.dtype for result in getattr(node, "_input_metadata", ())]


def own_tensors(module: torch.nn.Module) -> list[Any]:
    """Return the module's tables of parameters and of buffers. Reading them runs no parametrization."""
    return [module._parameters, module._buffers]


def own_children(module: torch.nn.Module) -> Any:
    return module._modules


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a `DTensor`, the values of a sparse tensor, or else the tensor. Nothing waits."""
    if type(tensor) is not Tensor:
        tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor._values() if tensor.is_sparse else tensor


def norms(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return the norm of each tensor, from a few kernels for them all. They must share a device and a dtype."""
    return list(torch._foreach_norm(tensors))


def casts_to_half(tensor: torch.Tensor) -> bool:
    if not _C._is_any_autocast_enabled():
        return False
    return torch.is_autocast_enabled(kind := tensor.device.type) and torch.get_autocast_dtype(kind) is torch.float16


def is_plain(tensor: torch.Tensor) -> bool:
    """True also for a subclass that only adds attributes, as MONAI's does."""
    cls = type(tensor)
    return cls is torch.Tensor or cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def has_storage(tensor: torch.Tensor) -> bool:
    if not is_plain(tensor) or torch.nn.parameter.is_lazy(tensor):
        return False
    return tensor.layout is torch.strided and not tensor.is_nested and bool(_C._has_storage(tensor))


def plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor).detach()


def is_readable(tensor: torch.Tensor) -> bool:
    """False where reading a value would be a collective, cut a lazy graph, or be refused."""
    if not (type(tensor) is Tensor or is_plain(tensor)) or tensor.layout is not strided or tensor.is_nested:
        return False
    if is_transformed():
        return False
    return tensor.is_cpu or (tensor.device.type in _DEVICES and not is_capturing())


def has_values(tensor: torch.Tensor) -> bool:
    """Return True for a readable tensor whose memory is there.

    FSDP frees a weight's memory between its uses and leaves its shape, so that a read would end the process.
    """
    if not is_readable(tensor) or not has_storage(tensor):
        return False
    return tensor.numel() == 0 or tensor.untyped_storage().nbytes() > 0


def is_asynchronous(tensor: torch.Tensor) -> bool:
    """True if reading a value waits for a device."""
    return not tensor.is_cpu


def is_remote(value: Any) -> bool:
    """True on a device where a bad index fails an assertion in a kernel."""
    return isinstance(value, torch.Tensor) and value.is_cuda


def is_capturing() -> bool:
    """Return True while a CUDA graph is being captured, when no value may be read and no event be queried."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def send_to_cpu(tensor: torch.Tensor) -> tuple[torch.Tensor, Callable[[], bool]]:
    """Start a copy that does not block. Return it, and a function that tells whether it may be read by now."""
    device = getattr(torch, tensor.device.type)
    copy = tensor.to("cpu", non_blocking=True)
    event, sender = device.Event(), os.getpid()
    if hasattr(device, "current_stream"):
        event.record(device.current_stream(tensor.device))
    else:
        event.record()

    def has_arrived() -> bool:
        if os.getpid() != sender or is_capturing():  # a forked child cannot use its parent's device
            return False
        return bool(event.query())

    return copy, has_arrived


def is_transformed() -> bool:
    """True under vmap or another dispatch mode, where shapes are not what they seem."""
    return bool(_C._len_torch_dispatch_stack() or _C._are_functorch_transforms_active())


def push_mode(mode: Any) -> None:
    mode.depth += 1
    if _sets_flags(mode):
        mode.__enter__()
    else:
        _C._push_on_torch_dispatch_stack(mode)


def pop_mode(mode: Any) -> bool:
    if mode is not cast(Any, _get_current_dispatch_mode()):
        return False
    if _sets_flags(mode):
        mode.__exit__(None, None, None)
    else:
        _C._pop_torch_dispatch_stack(None)
    mode.depth -= 1
    return True


def _sets_flags(mode: Any) -> bool:
    """`__enter__` sets flags of the whole process. Threads restore them wrongly, as does torch 2.4 if it is nested."""
    return bool(mode.depth == 1) and threading.current_thread() is threading.main_thread()


def let_subclasses_through(mode: Any) -> None:
    """In older versions of torch, `as_subclass` raises under any dispatch mode. Newer ones set the modes aside."""

    def as_subclass(tensor: torch.Tensor, cls: Any) -> Any:
        with _disable_current_modes():  # type: ignore[no-untyped-call, unused-ignore]
            return _C.TensorBase.as_subclass(tensor, cls)

    tensor = torch.empty(0, device="cpu")
    push_mode(mode)
    try:
        tensor.as_subclass(torch.nn.Parameter)
    except RuntimeError:
        torch.Tensor.as_subclass = as_subclass  # type: ignore[assignment, method-assign]
    finally:
        pop_mode(mode)


def active_checkpoint(frames: Iterable[FrameType]) -> Any:
    """The innermost checkpoint that is saving tensors and is not reentrant. It has a `recompute_fn`."""
    if hasattr(_C._autograd, "_top_saved_tensors_default_hooks"):
        pack = (_C._autograd._top_saved_tensors_default_hooks(True) or [None])[0]
        held = [cell.cell_contents for cell in getattr(pack, "__closure__", None) or () if cell != CellType()]
        return next((each for each in held if type(each).__name__ == "_CheckpointFrame"), None)
    for frame in frames:
        is_checkpoint = frame.f_globals.get("__name__") == "torch.utils.checkpoint"
        if is_checkpoint and (steps := getattr(frame.f_locals.get("gen"), "gi_frame", None)):
            return steps.f_locals.get("new_frame")
    return None


def is_mapped() -> bool:
    return _C._functorch.peek_interpreter_stack() is not None


@functools.cache
def is_composite(op: Any) -> bool:
    """True for an op that is only ever other ops. A mode sees these whole under `inference_mode`."""
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, op.name())
    own = ("CPU", "CUDA", "MPS", "XPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    if op.overloadpacket.__name__ in _KEPT_WHOLE:
        return False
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
