"""Every private name of torch that the guard uses, and the questions whose answers depend on its version or device."""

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
from torch import Tensor, strided  # a name in the torch module is slow to look up, and these are, at every step
from torch.compiler import is_compiling
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils.data import get_worker_info

__all__ = ["TorchDispatchMode"]

_C: Any = torch._C


# The compiler

_eval_frame = _C._dynamo.eval_frame

set_compiler: Callable[[Any], Any] = _eval_frame.set_eval_frame
"""Sets the callback that compiles each new Python frame, and returns the previous one."""


def never_compile(code: CodeType) -> None:
    """Run this function as it is when it is called under `torch.compile`, while still compiling what it calls."""
    if hasattr(_eval_frame, "_FrameExecStrategy"):
        actions = _eval_frame._FrameAction
        _eval_frame.set_code_exec_strategy(code, _eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
    elif hasattr(_eval_frame, "skip_code"):
        _eval_frame.skip_code(code)


def run_while_tracing(function: Callable[..., Any]) -> None:
    """Have the compiler call a function when it traces it, and leave it out of the graph.

    `torch.compiler.assume_constant_result` does the same, but takes a second or two to import the compiler.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def is_exporting() -> bool:
    # Not `torch.compiler.is_exporting()`, which some versions of the compiler take to be always true.
    return bool(getattr(torch.compiler, "_is_exporting_flag", False))


def _in_any_stage_of_compiling() -> bool:
    """Return True while the compiler traces Python code, and while its backend runs what was traced."""
    if torch.compiler.is_dynamo_compiling():
        return True
    return torch._guards.TracingContext.try_get() is not None and not torch.compiler.is_compiling()  # not export


never_compile(_in_any_stage_of_compiling.__code__)

is_being_compiled: Callable[[], bool]
if torch.__version__ >= "2.10":
    is_being_compiled = torch.compiler.is_dynamo_compiling
else:  # an older compiler keeps torch's own layers whole, and it is the backend that calls them, on fake tensors
    is_being_compiled = _in_any_stage_of_compiling


# Hooks


def pre_hooks(module: torch.nn.Module) -> Any:
    """Return the module's table of forward pre-hooks, in the order in which they run."""
    return module._forward_pre_hooks


def hook_tables(module: torch.nn.Module) -> list[Any]:
    """Return each table of the module in which a pair of our hooks has an item."""
    return [
        module._forward_pre_hooks,
        module._forward_pre_hooks_with_kwargs,
        module._forward_hooks,
        module._forward_hooks_always_called,
    ]


def renumber(handle: Any, key: int) -> None:
    """Give a hook another key in each of its tables, and keep its place in them."""
    tables = [reference() for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref)]
    for table in reversed(tables):
        refill(table, [(key if each == handle.id else each, hook) for each, hook in list(table.items())])
    handle.id = key


def refill(table: Any, items: list[Any]) -> None:
    """Replace the items of a table of hooks.

    `move_to_end` would not do: the compiler of torch 2.10 counts hooks in the order of insertion, and fails if they
    have moved.
    """
    clearing = iter(table.clear, None)  # it empties the table when it is read, and yields nothing
    table.update(itertools.chain(clearing, items))  # one call, so that no other thread finds the table empty


# Modules


def identity(module: torch.nn.Module) -> int:
    """Return a number that is the same for a module and for the replicas that `DataParallel` makes of it."""
    return id(module._forward_pre_hooks)


def is_replica(module: torch.nn.Module) -> bool:
    return bool(vars(module).get("_is_replica"))


def is_scripted(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule)


def is_compiled(module: torch.nn.Module) -> bool:
    """Return True after `module.compile()`, and for what `torch.compile(module)` returns."""
    return vars(module).get("_compiled_call_impl") is not None or compiled_original(module) is not None


def is_a_compilers_graph(module: torch.nn.Module) -> bool:
    """Return True for a graph that `torch.compile` has made. In torch 2.4 it holds the weights of its model."""
    return "compile_subgraph_reason" in vars(module)


def compiled_original(module: torch.nn.Module) -> torch.nn.Module | None:
    """Return the module that `torch.compile` has wrapped in this one, or None if this is no such wrapper."""
    children = vars(module).get("_modules")
    if not isinstance(children, dict):  # as in a scripted module
        return None
    return children.get("_orig_mod")


def is_fusable(module: torch.nn.Module) -> bool:
    """Return True for a layer that is evaluated by one faster kernel, unless any part of it has a hook.

    That kernel has its own rounding, so a hook would change the results.
    """
    if not isinstance(module, torch.nn.TransformerEncoderLayer):
        return False
    if type(module).forward is not torch.nn.TransformerEncoderLayer.forward:
        return False
    return bool(getattr(module.self_attn, "batch_first", False))


def own_tensors(module: torch.nn.Module) -> list[Any]:
    """Return the module's tables of parameters and of buffers. Reading them runs no parametrization."""
    return [module._parameters, module._buffers]


def own_children(module: torch.nn.Module) -> Any:
    """Return the module's table of children."""
    return module._modules


# Distributed training


def data_parallel_group(module: Any) -> Any:
    """Return the process group of a wrapper whose ranks each train on a share of the data, and None for any other."""
    for cls in type(module).__mro__:
        if cls.__name__ in ("DistributedDataParallel", "FullyShardedDataParallel"):
            return vars(module).get("process_group")
    return None


def is_joining(wrapper: Any) -> bool:
    """Return True if a data-parallel wrapper is under `Join`, which lets its ranks have different numbers of steps."""
    return bool(getattr(vars(wrapper).get("_join_config"), "enable", False))


def default_store() -> Any:
    """Return the key-value store that the ranks share."""
    return torch.distributed.distributed_c10d._get_default_store()


# What is running


def is_no_step() -> bool:
    """Return True for a call that is no step of the loop, or in which the guard must run nothing of its own.

    Such are a checkpoint's second run, tracing, export, a graph's capture, and a transform in a loader's worker.
    """
    if _C._current_graph_task_id() != -1 or _C._get_tracing_state() is not None or is_compiling():
        return True
    return is_capturing() or get_worker_info() is not None


def is_capturing() -> bool:
    """Return True while a CUDA graph is being captured, when no value may be read and no event be queried."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_transformed() -> bool:
    """Return True under vmap or another dispatch mode, where shapes are not what they seem."""
    return bool(_C._len_torch_dispatch_stack() or _C._are_functorch_transforms_active())


def is_mapped() -> bool:
    """Return True inside vmap or another transform of `torch.func`."""
    return _C._functorch.peek_interpreter_stack() is not None


def casts_to_half(tensor: torch.Tensor) -> bool:
    """Return True if autocast to float16 is on for the tensor's device."""
    if not _C._is_any_autocast_enabled():
        return False
    device = tensor.device.type
    return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is torch.float16


def active_checkpoint(frames: Iterable[FrameType]) -> Any:
    """Return the innermost checkpoint that is saving tensors and is not reentrant, or None. It has a `recompute_fn`.

    `frames` is the stack, which is read only where torch cannot tell which hooks are saving tensors.
    """
    if hasattr(_C._autograd, "_top_saved_tensors_default_hooks"):
        return _checkpoint_of_the_saving_hook()
    for frame in frames:
        if frame.f_globals.get("__name__") != "torch.utils.checkpoint":
            continue
        generator_frame = getattr(frame.f_locals.get("gen"), "gi_frame", None)
        if generator_frame is not None:
            return generator_frame.f_locals.get("new_frame")
    return None


def _checkpoint_of_the_saving_hook() -> Any:
    """Return the checkpoint whose hook packs the tensors that autograd saves now. It is in that hook's closure."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    if not hooks:
        return None
    closure = getattr(hooks[0], "__closure__", None)
    if closure is None:
        return None
    for cell in closure:
        is_empty = cell == CellType()
        if not is_empty and type(cell.cell_contents).__name__ == "_CheckpointFrame":
            return cell.cell_contents
    return None


# Autograd


def backward_number() -> int:
    """Return the number of the backward pass that is running, or -1 outside one."""
    return int(_C._current_graph_task_id())


def current_node() -> Any:
    """Return the node of the graph that the backward pass is at."""
    return _C._current_autograd_node()


def will_run(weight_node: Any) -> bool:
    """Return True if the running backward pass computes the gradient of the weight that has this node."""
    try:
        return bool(_C._will_engine_execute_node(weight_node))
    except RuntimeError:  # torch refuses to say only where `autograd.grad` has been asked for that very gradient
        return True


def at_end_of_backward(function: Callable[[], None]) -> None:
    """Run the function after the pass, and after the callbacks in which DDP and FSDP finish their gradients."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(functools.partial(queue, function))


def sequence_number(node: Any) -> int:
    """Return a number that grows in the order of the forward pass, or -1 for the node of a weight."""
    if hasattr(node, "variable"):
        return -1
    return int(node._sequence_nr())


def may_have_rows(node: Any, size: int) -> bool:
    """Return True if one of the first two axes of the node's result is a multiple of `size`, or if that is unknown."""
    results = getattr(node, "_input_metadata", None)
    if results is None:  # torch 2.4 does not tell
        return True
    if not results or results[0].is_nested_tensor:
        return False
    return any(length % size == 0 for length in results[0].shape[:2])


def result_dtypes(node: Any) -> list[torch.dtype]:
    """Return the dtypes of what the node's op has returned. torch 2.4 does not tell."""
    return [result.dtype for result in getattr(node, "_input_metadata", ())]


def saved(node: Any, name: str) -> torch.Tensor | None:
    """Return a tensor that the node has saved.

    Return None if it has been freed, or if reading it would run a hook, which may compute a checkpoint again.
    """
    raw = getattr(node, f"_raw_saved_{name}", None)
    if getattr(raw, "unpack_hook", True) is not None:
        return None
    try:
        tensor = getattr(node, f"_saved_{name}")
    except RuntimeError:  # the backward pass has freed it, or the program has changed it in place
        return None
    if isinstance(tensor, torch.Tensor) and has_values(tensor):
        return tensor
    return None


# Tensors


def version(tensor: torch.Tensor) -> int:
    """Return a number that grows with each change of the tensor in place."""
    try:
        return tensor._version
    except RuntimeError:  # it was made under `inference_mode`
        return 0


def viewed(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor that this one is a view of, if it is a view."""
    return tensor._base


def is_plain(tensor: torch.Tensor) -> bool:
    """Return True if torch's own kernels run on the tensor. They do for a subclass that only adds attributes."""
    cls = type(tensor)
    return cls is torch.Tensor or cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor detached and without its subclass, so that using it runs none of the program's code."""
    if type(tensor) is not torch.Tensor:
        tensor = tensor.as_subclass(torch.Tensor)
    return tensor.detach()


def has_storage(tensor: torch.Tensor) -> bool:
    """Return True for a dense tensor whose storage and strides may be asked for."""
    if not is_plain(tensor) or torch.nn.parameter.is_lazy(tensor):
        return False
    return tensor.layout is torch.strided and not tensor.is_nested and bool(_C._has_storage(tensor))


def is_readable(tensor: torch.Tensor) -> bool:
    """Return False where reading a value would be a collective, cut a lazy graph, or be refused."""
    if type(tensor) is not Tensor and not is_plain(tensor):
        return False
    if tensor.layout is not strided or tensor.is_nested or is_transformed():
        return False
    if tensor.is_cpu:
        return True
    return tensor.device.type in ("cuda", "xpu", "mps") and not is_capturing()


def has_values(tensor: torch.Tensor) -> bool:
    """Return True for a readable tensor whose memory is there.

    FSDP frees a weight's memory between its uses and leaves its shape, so that a read would end the process.
    """
    if not is_readable(tensor) or not has_storage(tensor):
        return False
    return tensor.numel() == 0 or tensor.untyped_storage().nbytes() > 0


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a `DTensor`, the values of a sparse tensor, or else the tensor. Nothing waits."""
    if type(tensor) is not Tensor:
        tensor = getattr(tensor, "_local_tensor", tensor)
    if tensor.is_sparse:
        return tensor._values()
    return tensor


def norms(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return the norm of each tensor, from a few kernels for them all. They must share a device and a dtype."""
    return list(torch._foreach_norm(tensors))


# Devices


def is_asynchronous(tensor: torch.Tensor) -> bool:
    """Return True if reading a value waits for a device."""
    return not tensor.is_cpu


def is_remote(value: Any) -> bool:
    """Return True for a tensor on a device where a bad index fails an assertion in a kernel."""
    return isinstance(value, torch.Tensor) and value.is_cuda


def send_to_cpu(tensor: torch.Tensor) -> tuple[torch.Tensor, Callable[[], bool]]:
    """Start a copy that does not block. Return it, and a function that tells whether it may be read by now."""
    device = getattr(torch, tensor.device.type)
    copy = tensor.to("cpu", non_blocking=True)
    event = device.Event()
    if hasattr(device, "current_stream"):
        event.record(device.current_stream(tensor.device))
    else:
        event.record()
    sender = os.getpid()

    def has_arrived() -> bool:
        if os.getpid() != sender or is_capturing():  # a forked child cannot use its parent's device
            return False
        return bool(event.query())

    return copy, has_arrived


def wait_for(device: torch.device) -> None:
    """Wait until the copies that `send_to_cpu` has started from a device have arrived."""
    if device.type == "mps":
        torch.mps.synchronize()
    else:
        getattr(torch, device.type).synchronize(device)


# Dispatch modes


def push_mode(mode: Any) -> None:
    """Put one of our modes on top of torch's stack of them. It may be on there several times."""
    mode.depth += 1
    if _may_set_flags(mode):
        mode.__enter__()
    else:
        _C._push_on_torch_dispatch_stack(mode)


def pop_mode(mode: Any) -> bool:
    """Take a mode off torch's stack. Return False, and do nothing, if it is not on top."""
    if mode is not cast(Any, _get_current_dispatch_mode()):
        return False
    if _may_set_flags(mode):
        mode.__exit__(None, None, None)
    else:
        _C._pop_torch_dispatch_stack(None)
    mode.depth -= 1
    return True


def _may_set_flags(mode: Any) -> bool:
    """Return True if the mode may go on by its `__enter__`, which also sets flags of the whole process.

    Threads restore those wrongly, as does torch 2.4 for a mode that is entered twice.
    """
    return bool(mode.depth == 1) and threading.current_thread() is threading.main_thread()


def let_subclasses_through(mode: Any) -> None:
    """Make `as_subclass` set the modes aside, as in newer versions of torch, if it raises under this one."""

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


# Ops

_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd
_OWN_KERNELS = ("CPU", "CUDA", "MPS", "XPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_KEPT_WHOLE = ("linear", "lstm", "gru", "rnn_tanh", "rnn_relu")  # taken apart under a mode, they would round otherwise


def is_op(function: Any) -> bool:
    """Return True for an ordinary op. A mode is also given higher-order ones, such as `torch.cond`."""
    return isinstance(function, torch._ops.OpOverload)


@functools.cache
def is_composite(op: Any) -> bool:
    """Return True for an op that is only ever other ops. A mode sees these whole under `inference_mode`."""
    name = op.name()
    if op.namespace != "aten" or op.overloadpacket.__name__ in _KEPT_WHOLE or not _C._dispatch_has_kernel(name):
        return False
    if not _C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE):
        return False
    return not any(_C._dispatch_has_kernel_for_dispatch_key(name, key) for key in _OWN_KERNELS)


def decompose(op: Any, arguments: Any, options: Any) -> Any:
    """Run a composite op as the ops that it is made of: by the kernel that torch would run, not a Python rewrite."""
    return op._op_dk(_COMPOSITE, *arguments, **options)


@functools.cache
def op_name(op: Any) -> str:
    """Return the name of an op without its overload. It is the same for the form that works in place."""
    name: str = op.overloadpacket.__name__
    if name.endswith("__"):  # such as `__and__`
        return name
    return name.removesuffix("_")


@functools.cache
def mutates(op: Any) -> bool:
    """Return True for an op that changes an argument in place."""
    return bool(op._schema.is_mutable)


def named_arguments(op: Any, arguments: Any, options: Any) -> dict[str, Any]:
    """Return all the arguments of an op's call by their names, with the defaults filled in."""
    defaults = {parameter.name: parameter.default_value for parameter in op._schema.arguments}
    return {**defaults, **dict(zip(defaults, arguments)), **options}
