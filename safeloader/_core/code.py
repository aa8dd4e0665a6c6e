"""Reading a user's function for what it may do, without running it."""

from __future__ import annotations

import collections
import dis
import functools
import inspect
import types
from types import CodeType
from typing import Any, NamedTuple

_DEEPEST_CALL = 3
_MOST_FUNCTIONS = 60
_NOT_READ = ("torch", "numpy", "PIL")  # what their functions do shows in their names


class Usage(NamedTuple):
    names: set[str]  # of globals and attributes, and of the packages that they come from; and "%"
    strided_slice: bool  # such as [::-1]


def _is_modulo(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_MODULO" or (step.opname == "BINARY_OP" and step.argrepr == "%")


def usage_of(*functions: Any) -> Usage:
    """What some callables use, with the helpers that they name or close over."""
    names: set[str] = set()
    strided, seen = False, set[int]()
    queue = collections.deque((function, 0) for function in functions)
    while queue and len(seen) < _MOST_FUNCTIONS:
        value, depth = queue.popleft()
        if issubclass(type(value), functools.partial):
            queue.extend((part, depth) for part in (value.func, *value.args, *value.keywords.values()))
            continue
        is_routine = type(value) in (types.FunctionType, types.MethodType, types.BuiltinFunctionType)
        defined = value if is_routine else type(value)
        module = value.__name__ if type(value) is types.ModuleType else defined.__module__
        names.add(package := (module or "").partition(".")[0])
        function = value if is_routine else inspect.getattr_static(type(value), "__call__", None)
        names.update([value.__name__] if is_routine and (depth or package in _NOT_READ) else [])
        code = getattr(function, "__code__", None)
        if not isinstance(code, CodeType) or package in _NOT_READ or id(code) in seen or depth > _DEEPEST_CALL:
            continue
        seen.add(id(code))
        codes = [code]
        for each in codes:
            codes += [constant for constant in each.co_consts if isinstance(constant, CodeType)]
        own = {name for each in codes for name in each.co_names}
        steps = [step for each in codes for step in dis.get_instructions(each)]
        strided |= any(step.opname == "BUILD_SLICE" and step.argval == 3 for step in steps)
        strided |= any(isinstance(step.argval, slice) and step.argval.step for step in steps)
        names |= own | {"%" for step in steps if _is_modulo(step)}
        owner = getattr(value, "__self__", None) if is_routine else value
        helpers = [function.__globals__.get(name) for name in own]
        helpers += [inspect.getattr_static(owner, name, None) for name in own]
        if "super" in own:
            helpers += [vars(cls).get(name) for cls in type(owner).__mro__ for name in own]
        helpers += [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
        queue.extend((helper, depth + 1) for helper in helpers if helper is not None)
    return Usage(names, strided)
