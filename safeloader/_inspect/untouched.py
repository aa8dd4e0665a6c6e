"""Putting back what a look at some samples changes in a dataset, its sampler and its collate.

Their attributes are put back too, and not only their generators: a sampler counts its epochs, and a dataset keeps a
file that it has opened on first use. The objects of other libraries are left as they are, since their attributes may
mirror a state that lies out of reach, as those of a decompressor do.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import itertools
import operator
import os
import stat
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Sampler

from .._checks import handles
from .._core.arrays import as_numpy
from .._core.datasets import holdings
from .._core.frames import is_users
from .._core.randomness import RandomState, is_seeded_generator, restore_at_exit
from .._core.user_code import may_fail

_PIPELINE_MODULES = ("webdataset.", "datasets.iterable_dataset", "transformers.data.", "timm.data.", "torchdata.")
_CONTAINERS = (
    list,
    dict,
    set,
    collections.deque,
    collections.OrderedDict,
    collections.defaultdict,
    collections.Counter,
)
_MOST_ARRAY_BYTES = 1 << 27  # that are copied for one dataset, sampler or collate


@contextlib.contextmanager
def untouched(*parts: Any) -> Iterator[contextlib.ExitStack]:
    """Put the global generators back after the block, and the state of each part of a loader.

    It gives the stack that does so, for the generators that come to light only while a sample loads.
    """
    with contextlib.ExitStack() as restorers:
        restorers.callback(RandomState().restore)
        if torch.cuda.is_initialized():
            restorers.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        restorers.callback(_keep_forks_apart, _open_files())
        for part in parts:
            _keep(part, restorers)
        yield restorers


def is_one_shot(value: Any) -> bool:
    """Return True for a generator, or another of Python's own iterators, which cannot be wound back."""
    cls = type(value)
    return cls.__module__ in ("builtins", "itertools") and hasattr(cls, "__next__")


def is_users_object(value: Any) -> bool:
    """Return True for an instance of a class that the user has written, also in a notebook."""
    name = type(value).__module__
    filename = getattr(sys.modules.get(name), "__file__", None)
    if filename is None:
        return name == "__main__" or name not in sys.modules
    return is_users(filename)


def _is_part_of_the_pipeline(value: Any) -> bool:
    cls = type(value)
    if issubclass(cls, (Dataset, Sampler, types.FunctionType, functools.partial, *_CONTAINERS)):
        return True
    if issubclass(cls, (type, types.ModuleType, io.IOBase)):
        return False
    return cls.__module__.startswith(_PIPELINE_MODULES) or is_users_object(value)


def _keep(part: Any, restorers: contextlib.ExitStack) -> None:
    """Have `restorers` put back all that one dataset, sampler or collate holds."""
    held = [(holder, value) for _, holder, value in holdings(part)]
    own = [value for holder, value in held if _is_part_of_the_pipeline(holder)]
    namespaces = [_namespace_of(value) for _, value in held if _is_part_of_the_pipeline(value)]

    within_reach = [value for _, value in held]
    for namespace in _shared_namespaces(own):
        within_reach += namespace.values()
    for generator in filter(is_seeded_generator, within_reach):
        restore_at_exit(restorers, generator)

    for value in own:
        if issubclass(type(value), io.IOBase):
            with may_fail():  # The file may be closed, or be a pipe.
                restorers.callback(_seek, value, value.tell())
    _keep_arrays(own, restorers)

    lent = [(namespace, name, []) for namespace in namespaces for name in _one_shots_in(namespace)]  # type: ignore[var-annotated]
    for namespace, name, taken in lent:
        restorers.callback(_give_back, namespace, name, namespace[name], taken)

    containers = [*namespaces, *(value for value in own if type(value) in _CONTAINERS)]
    copies = [(container, container.copy()) for container in containers]
    open_files = [value for _, value in held if _is_open(value)]
    restorers.callback(_refill_all, copies, open_files)

    for namespace, name, taken in lent:
        namespace[name] = _recording(namespace[name], taken)


def _namespace_of(value: Any) -> dict[str, Any]:
    with contextlib.suppress(AttributeError):
        namespace: dict[str, Any] = object.__getattribute__(value, "__dict__")
        return namespace
    return {}


def _shared_namespaces(values: list[Any]) -> list[Any]:
    """Return the attributes of the user's classes among these values, and the globals of their code."""
    functions = [value for value in values if type(value) is types.FunctionType]
    namespaces: list[Any] = []
    for cls in {type(value) for value in values if is_users_object(value)}:
        for base in cls.__mro__:
            namespaces.append(vars(base))
            functions += [value for value in vars(base).values() if type(value) is types.FunctionType]
    of_modules = {id(each.__globals__): each.__globals__ for each in functions if is_users(each.__code__.co_filename)}
    return [*namespaces, *of_modules.values()]


# Attributes and containers


def _refill_all(copies: list[tuple[Any, Any]], open_files: list[Any]) -> None:
    """Put back what each container held, unless that would hand the dataset a file that it has closed since."""
    if not all(map(_is_open, open_files)):
        return
    for container, before in copies:
        if _hold_the_same(container, before):
            continue
        if isinstance(container, dict):
            container.clear()
            container.update(before)
        elif isinstance(container, set):
            container.intersection_update(before)
            container.update(before)
        else:
            container.clear()
            container.extend(before)


def _hold_the_same(container: Any, before: Any) -> bool:
    if isinstance(container, set):
        return bool(container == before)
    if len(container) != len(before) or not all(map(operator.is_, container, before)):
        return False
    return not isinstance(container, dict) or all(map(operator.is_, container.values(), before.values()))


def _keep_arrays(values: list[Any], restorers: contextlib.ExitStack) -> None:
    """Have the smaller arrays put back, such as the indices that a sampler shuffles in place."""
    arrays = [array for array in map(_private_numbers, values) if array is not None]
    bytes_left = _MOST_ARRAY_BYTES
    for array in sorted(arrays, key=operator.attrgetter("nbytes")):
        bytes_left -= array.nbytes
        if bytes_left < 0:
            return
        restorers.callback(_put_back, array, array.copy())


def _put_back(array: np.ndarray[Any, Any], before: np.ndarray[Any, Any]) -> None:
    """Write an array only if it has changed, since a thread of the user's may be using it."""
    if array.tobytes() != before.tobytes():  # As numbers, a NaN would always differ.
        np.copyto(array, before)


def _private_numbers(value: Any) -> np.ndarray[Any, Any] | None:
    """Return an array on the memory of a tensor or an array, if that can be written and no other process has it."""
    if type(value) is torch.Tensor:
        is_plain = value.is_cpu and value.layout is torch.strided and not value.is_nested
        if is_plain and not value.is_shared() and value.untyped_storage().resizable():
            return as_numpy(value.detach())
    elif type(value) is np.ndarray and value.flags.writeable and value.flags.owndata:
        return value
    return None


# Iterators


def _one_shots_in(namespace: dict[str, Any]) -> list[str]:
    return [name for name, value in namespace.items() if is_one_shot(value)]


def _recording(iterator: Iterator[Any], taken: list[Any]) -> Iterator[Any]:
    for item in iterator:
        taken.append(item)
        yield item


def _give_back(namespace: dict[str, Any], name: str, iterator: Iterator[Any], taken: list[Any]) -> None:
    """Have an attribute's iterator begin with the items that were taken from it."""
    namespace[name] = iterator
    if taken:
        namespace[name] = itertools.chain(taken, iterator)


# Files


def _is_open(value: Any) -> bool:
    """Return True for a file of Python's or of h5py's that has not been closed."""
    with may_fail():  # A wrapper that has lost its file refuses to say.
        if issubclass(type(value), io.IOBase):
            return not value.closed
        if type(value).__module__.startswith("h5py._hl."):
            return bool(value)
    return False


def _seek(file: Any, position: int) -> None:
    with may_fail():  # The dataset may have closed it.
        if file.readable():
            file.seek(position)


def _open_files() -> set[tuple[int, int]]:
    """Return the descriptor and the inode of each file that this process has open."""
    files = set()
    for descriptor in handles.inherited_descriptors(stat.S_ISREG):
        with contextlib.suppress(OSError):  # Another thread may close it.
            files.add((descriptor, os.fstat(descriptor).st_ino))
    return files


def _keep_forks_apart(open_before: set[tuple[int, int]]) -> None:
    """Have later workers take their own position in each file that is still open, such as one in a global cache."""
    left_open = _open_files() - open_before
    if left_open:
        os.register_at_fork(after_in_child=functools.partial(_take_own_positions, left_open))


def _take_own_positions(files: set[tuple[int, int]]) -> None:
    import fcntl  # Windows has none.

    for descriptor, _ in files & _open_files():
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            handles.take_own_position(descriptor)
