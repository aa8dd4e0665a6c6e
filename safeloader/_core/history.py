"""The history of recent batches: the only place where the loader and the guard meet. No batch is kept alive."""

from __future__ import annotations

import collections
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_MOST_TENSORS = 24
_MOST_BATCHES = 66  # a trainer that accumulates the gradients of 64 fetches them all first


class Field(NamedTuple):
    """One tensor of a yielded batch."""

    storage: weakref.ref[torch.UntypedStorage]
    shape: torch.Size
    strides: tuple[int, ...]
    line: list[Any] | None  # values along the batch axis, kept when its shape says too little
    single: bool  # it belongs to one sample, in a list that a custom collate made


class Batch(NamedTuple):
    size: int | None  # None: the loader does not batch
    stacked: bool  # the default collate made it, so axis 0 is the batch
    shuffled: bool
    fields: list[Field]


class LoaderHistory:
    """One loader's last batches."""

    def __init__(self) -> None:
        self.batches: collections.deque[Batch] = collections.deque(maxlen=_MOST_BATCHES)
        self._threads = threading.local()

    def keys(self, loader: int) -> tuple[list[Any] | None, list[Any] | None]:
        """Those of the last two batches that this thread has fetched, as another thread may be ahead of the loop.

        `loader` is an id. A loader that has fetched nothing gets those of the one that a trainer has rebuilt from it.
        """
        fetched = vars(self._threads)
        return fetched.get(str(loader)) or fetched.get("latest") or (None, None)

    def note_keys(self, loader: int, keys: list[Any] | None) -> None:
        fetched = vars(self._threads)
        fetched[str(loader)] = fetched["latest"] = fetched.get(str(loader), (None, None))[1], keys

    def add(self, batch: Any, size: int | None, stacked: bool, shuffled: bool) -> None:
        fields = []
        singles = () if stacked or not size else {id(tensor) for tensor in _listed_samples(batch, size, top=True)}
        for tensor in tensors_in(batch):
            shape = tensor.shape
            ambiguous = (
                size and size > 1 and tensor.is_cpu and (shape == (size,) or (stacked and shape.count(size) > 1))
            )
            line = middle_line(tensor, 0) if ambiguous else None
            fields.append(
                Field(weakref.ref(tensor.untyped_storage()), shape, tensor.stride(), line, id(tensor) in singles)
            )
        record = Batch(size, stacked, shuffled, fields)
        self.batches.append(record)
        _latest.append(record)
        global generation, yielded
        yielded += 1
        if len(self.batches) == 1:
            generation += 1
            _loaders.add(self)


_loaders: weakref.WeakSet[LoaderHistory] = weakref.WeakSet()
_latest: collections.deque[Batch] = collections.deque(maxlen=2)  # outlives a loader that made just one batch
generation = 0  # how many loaders have yielded a batch
yielded = 0  # how many batches they have yielded
live: dict[int, LoaderHistory] = {}  # the loaders in mid-iteration


def started(history: LoaderHistory, epoch: object) -> Callable[[], object]:
    """The loader is in mid-iteration until the returned function is called, or `epoch` is collected."""
    live[key := id(epoch)] = history
    stop = functools.partial(live.pop, key)
    vars(epoch)["_live"] = weakref.ref(epoch, stop)  # a callback that ran Python code could swallow a Ctrl-C
    return functools.partial(stop, None)


def recent() -> list[Batch]:
    """The batches that a model is likely to be given now, newest first."""
    held = [batch for loader in list(_loaders) for batch in list(loader.batches)[:-3:-1]]
    known = {id(batch) for batch in held}
    newest = [b for b in reversed(_latest) if id(b) in known or any(field.storage() is not None for field in b.fields)]
    return list({id(batch): batch for batch in newest + held}.values())


def held() -> list[Batch]:
    """Those, and then all the older ones."""
    older = [batch for loader in list(_loaders) for batch in list(loader.batches)[-3::-1]]
    return recent() + older


def middle_line(tensor: torch.Tensor, axis: int) -> list[Any]:
    """The values along `axis` through the middle of the other axes, whatever their order."""
    if not tensor.numel():
        return []
    if tensor.dim() == 1:
        return tensor.tolist()
    place = tuple(slice(None) if number == axis else size // 2 for number, size in enumerate(tensor.shape))
    return tensor.detach().as_subclass(torch.Tensor)[place].tolist()


def _listed_samples(value: Any, size: int, top: bool) -> list[torch.Tensor]:
    if isinstance(value, (list, tuple)) and len(value) == size and not (top and isinstance(value, tuple)):
        return tensors_in(value)
    fields = list(value.values()) if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else []
    return [tensor for field in fields[:_MOST_TENSORS] for tensor in _listed_samples(field, size, False)] if top else []


def tensors_in(value: Any, depth: int = 4) -> list[torch.Tensor]:
    """The first few ordinary tensors in a batch, or in a call's arguments."""
    if isinstance(value, torch.Tensor):
        ordinary = value.layout is torch.strided and not value.is_nested and torch._C._has_storage(value)
        return [value] if ordinary else []
    if not depth or isinstance(value, str):
        return []
    if not isinstance(value, (list, tuple)):
        if isinstance(value, (dict, collections.UserDict)):
            value = list(value.values())
        elif hasattr(type(value), "__dataclass_fields__"):
            value = [getattr(value, name, None) for name in value.__dataclass_fields__]
        else:
            return []
    found: list[torch.Tensor] = []
    for item in value[:_MOST_TENSORS]:
        found += tensors_in(item, depth - 1)
        if len(found) >= _MOST_TENSORS:
            break
    return found
