"""The history of recent batches: the only place where the loader and the guard meet. No batch is kept alive."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .fields import Attribute, FieldPath, value_at
from .sketch import INDICES, Sketch, extremes_of_rows, sketch_of

_MOST_TENSORS, _DEEPEST = 24, 4
_NOTHING: Callable[[], Any] = type(None)  # stands for a weak reference that is dead
_ATOMS = frozenset({str, int, float, bool, type(None)})
_MOST_BATCHES = 66  # a trainer that accumulates the gradients of 64 fetches them all first


class Field(NamedTuple):
    """One tensor of a yielded batch."""

    storage: weakref.ref[torch.UntypedStorage]
    tensor: weakref.ref[torch.Tensor]
    shape: torch.Size
    strides: tuple[int, ...]
    line: list[Any] | None  # values along the batch axis, kept when its shape says too little
    path: FieldPath
    single: (
        int | None
    )  # for one sample's, in a list that a custom collate made: where `path` has its place in that list
    sketch: Sketch | None = None
    extremes: torch.Tensor | None = None  # of each row, for labels or indices that are too many to sketch whole


class FetchNotes(NamedTuple):
    """What only the fetcher knows of a batch's samples."""

    start: int | None = None  # the first one's place in its stream
    files: list[tuple[str, ...]] | None = None
    order: Sequence[int | None] | None = None  # under a custom collate: the sample in each row
    shapes: Sequence[Sequence[tuple[int, ...]]] = ()  # and of each field, its shape in each sample


class LoaderFacts:
    """What outlives a loader in the record of its batches."""

    def __init__(self) -> None:
        self.dataset: Callable[[], Any] = lambda: None
        self.source: Callable[[Any], Any] | None = None
        self.epoch: EpochFacts | None = None  # the latest
        self.unseen = 0  # how many batches it has yielded since a guarded module was last called
        self.is_ahead = False  # of the model, as behind a prefetcher


@dataclasses.dataclass(eq=False)
class EpochFacts:
    """One pass over a loader. Each function gives None once its object is gone."""

    dataset: Callable[[], Any] = _NOTHING
    sampler: Callable[[], Any] = _NOTHING  # the innermost
    batches: Callable[[], Any] = _NOTHING  # the outermost
    length: int | None = None  # in batches, if that is known without asking
    size: int | None = None  # of a dataset that is a list
    loader: Any = None  # equal for the epochs of one loader


def weakly(value: Any) -> Callable[[], Any]:
    with contextlib.suppress(TypeError):  # a list has no weak references
        return weakref.ref(value)
    return _NOTHING


class Samples(NamedTuple):
    """Which samples a batch holds."""

    loader: LoaderFacts
    of_epoch: EpochFacts
    keys: list[Any] | None
    epoch: int
    number: int
    worker: int | None
    notes: FetchNotes

    @property
    def is_not_the_first(self) -> bool:
        return bool(self.epoch or self.number)


class Batch(NamedTuple):
    size: int | None  # None: the loader does not batch
    stacked: bool  # the default collate made it, so axis 0 is the batch
    shuffled: bool
    fields: list[Field]
    serial: int
    samples: Samples | None  # kept only once there is a guard

    def earlier(self) -> list[Batch]:
        """Those of the same loader that are still on record."""
        loader = self.samples and self.samples.loader
        return [
            each
            for each in traced.copy()
            if each.serial < self.serial and each.samples and each.samples.loader is loader
        ]


class LoaderHistory:
    """One loader's last batches."""

    def __init__(self) -> None:
        self.batches: collections.deque[Batch] = collections.deque(maxlen=_MOST_BATCHES)
        self.facts, self.token = LoaderFacts(), object()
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

    def add(self, batch: Any, size: int | None, stacked: bool, shuffled: bool, samples: Samples | None) -> None:
        global generation, yielded
        fields = []
        for path, tensor in _named_tensors(batch):
            shape = tensor.shape
            ambiguous = size and size > 1 and (shape == (size,) or (stacked and shape.count(size) > 1))
            line = middle_line(tensor, 0) if ambiguous and tensor.is_cpu else None
            single = None if stacked or not size else _place_in_a_list(batch, path, size)
            sketch = extremes = None
            if samples is not None:
                sketch = sketch_of(tensor)
                is_labels = tensor.dtype in INDICES or (tensor.dtype is torch.uint8 and len(shape) < 4)
                if is_labels and not sketch.is_whole and sketch.values is not None and tensor.is_cpu:
                    extremes = extremes_of_rows(tensor.as_subclass(torch.Tensor))
            storage = weakref.ref(tensor.untyped_storage())
            fields.append(
                Field(storage, weakref.ref(tensor), shape, tensor.stride(), line, path, single, sketch, extremes)
            )
        yielded += 1
        self.facts.unseen += 1
        self.batches.append(record := Batch(size, stacked, shuffled, fields, yielded, samples))
        _latest.append(record)
        if samples is not None:
            traced.append(record)
        if len(self.batches) == 1:
            generation += 1
            _loaders.add(self)


_loaders: weakref.WeakSet[LoaderHistory] = weakref.WeakSet()
_latest: collections.deque[Batch] = collections.deque(maxlen=2)  # outlives a loader that made just one batch
traced: collections.deque[Batch] = collections.deque(maxlen=_MOST_BATCHES)  # those whose samples are known
generation = 0  # how many loaders have yielded a batch
yielded = 0  # how many batches they have yielded
ended = 0  # how many epochs they have finished
live: dict[int, LoaderHistory] = {}  # the loaders in mid-iteration
is_read = False  # there is a guard, so it is worth keeping which samples a batch holds


def started(history: LoaderHistory, epoch: object, dataset: Any, source: Any) -> Callable[[], object]:
    """The loader is in mid-iteration until the returned function is called, or `epoch` is collected."""
    history.facts.unseen, history.facts.source = 0, source
    history.facts.dataset = weakly(dataset)
    live[key := id(epoch)] = history
    stop = functools.partial(live.pop, key)
    vars(epoch)["_live"] = weakref.ref(epoch, stop)  # a callback that ran Python code could swallow a Ctrl-C
    return functools.partial(stop, None)


def note_end() -> None:
    global ended
    ended += 1


def note_call() -> Batch | None:
    """A guarded module is being called. Returns the newest batch, if it may be the one that it is given."""
    batch, found = _latest[-1] if _latest else None, None
    loaders = [history.facts for history in tuple(live.values())]
    unseen = sum([loader.unseen for loader in loaders])  # of two loaders, the newest batch may be the other's
    for loader in loaders:
        if loader.unseen:
            loader.is_ahead, loader.unseen = loader.is_ahead or unseen > 1, 0
        if batch is not None and batch.samples is not None and batch.samples.loader is loader:
            found = batch
    return found


def newest() -> Batch | None:
    return _latest[-1] if _latest else None


def since(serial: int) -> list[Batch]:
    return [batch for batch in traced.copy() if batch.serial > serial] if serial < yielded else []


def recent() -> list[Batch]:
    """The batches that a model is likely to be given now, newest first."""
    held = [batch for loader in list(_loaders) for batch in list(loader.batches)[:-3:-1]]
    known = {id(batch) for batch in held}
    newest = [b for b in reversed(_latest) if id(b) in known or any(field.storage() is not None for field in b.fields)]
    return list({id(batch): batch for batch in newest + held}.values())


def held() -> list[Batch]:
    """Those, and then all the older ones."""
    older = [batch for loader in list(_loaders) for batch in list(loader.batches)[-3::-1]]
    return list({id(batch): batch for batch in (*recent(), *older, *reversed(traced.copy()))}.values())


def middle_line(tensor: torch.Tensor, axis: int) -> list[Any]:
    """The values along `axis` through the middle of the other axes, whatever their order."""
    if not tensor.numel():
        return []
    if tensor.dim() == 1:
        return tensor.tolist()
    place = tuple(slice(None) if number == axis else size // 2 for number, size in enumerate(tensor.shape))
    return tensor.detach().as_subclass(torch.Tensor)[place].tolist()


def _place_in_a_list(batch: Any, path: FieldPath, size: int) -> int | None:
    """A tuple at the top is rather the batch's fields."""
    holder = batch
    for depth, key in enumerate(path[:2]):
        if isinstance(holder, (list, tuple)) and len(holder) == size and (depth or not isinstance(holder, tuple)):
            return depth
        holder = value_at(holder, (key,))
    return None


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and torch._C._has_storage(tensor)


def _named_tensors(value: Any, path: FieldPath = ()) -> list[tuple[FieldPath, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        return [(path, value)] if _is_ordinary(value) else []
    items: Iterable[tuple[Any, Any]]
    if len(path) == _DEEPEST:
        return []
    if isinstance(value, (list, tuple)):
        items = enumerate(value)
    elif isinstance(value, (dict, collections.UserDict)):
        items = value.items()
    elif hasattr(type(value), "__dataclass_fields__"):
        items = ((Attribute(name), getattr(value, name, None)) for name in value.__dataclass_fields__)
    else:
        return []
    found = []
    for key, item in itertools.islice(items, _MOST_TENSORS):
        if isinstance(item, torch.Tensor):
            found += [((*path, key), item)] if _is_ordinary(item) else []
        elif type(item) not in _ATOMS:
            found += _named_tensors(item, (*path, key))
        if len(found) >= _MOST_TENSORS:
            break
    return found


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The first few ordinary tensors in a batch, or in a call's arguments."""
    if type(value) is tuple and len(value) < _MOST_TENSORS:
        found = [item for item in value if type(item) is torch.Tensor and _is_ordinary(item)]
        if len(found) == len(value):
            return found
    return [tensor for _, tensor in _named_tensors(value)]
