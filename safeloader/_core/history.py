"""The history of recent batches: the only place where the loader and the guard meet. No batch is kept alive."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import _C, Tensor, strided  # a name in the torch module is slow to look up, and these are, at every step

from .fields import Attribute, FieldPath, value_at
from .sketch import Sketch, extremes_of_rows, sketch_of

_MOST_TENSORS, _DEEPEST = 24, 4
NOTHING: Callable[[], Any] = type(None)  # stands for a weak reference that is dead
_ATOMS = frozenset({str, int, float, bool, type(None)})
_MOST_BATCHES = 66  # a trainer that accumulates the gradients of 64 fetches them all first
_MOST_OF_A_LOADER = 4  # its older batches are in `traced`, for as long as there is room
_MOST_LOADERS = 16  # a federated run has thousands, and nearly all are idle


class Field:
    """One tensor of a yielded batch."""

    __slots__ = ("extremes", "path", "shape", "single", "sketch", "storage", "strides", "tensor", "version")

    def __init__(self, path: FieldPath, tensor: Tensor, traces: bool) -> None:
        self.path, self.shape, self.strides = path, tensor.shape, tensor.stride()
        self.tensor, self.storage = weakref.ref(tensor), weakref.ref(tensor.untyped_storage())
        self.version = _version_of(tensor)
        # For one sample's tensor in a custom collate's list: the step of `path` that leads into that list.
        self.single: int | None = None
        self.sketch = sketch_of(tensor) if traces else None
        self.extremes: Tensor | None = None  # of each row, for labels or indices too many to sketch whole
        if self.sketch is not None and self.sketch.may_hide_labels and tensor.is_cpu:
            self.extremes = extremes_of_rows(tensor.as_subclass(Tensor))


def _version_of(tensor: Tensor) -> int | None:
    """Return a number that grows with each change in place, or None if the tensor does not count them."""
    try:
        return tensor._version
    except RuntimeError:  # it was made under `inference_mode`
        return None


def sketch_among(tensor: Tensor, fields: Iterable[Field]) -> Sketch:
    """Return the sketch of the field that is this very tensor, unchanged. Any other tensor gets a new sketch."""
    for field in fields:
        if field.tensor() is not tensor or field.sketch is None or field.version is None:
            continue
        if field.version == tensor._version:
            return field.sketch
    return sketch_of(tensor)


class FetchNotes(NamedTuple):
    """What only the fetcher knows of a batch's samples."""

    start: int | None = None  # the first one's place in its stream
    files: list[tuple[str, ...]] | None = None
    order: Sequence[int | None] | None = None  # under a custom collate: the sample in each row
    shapes: Sequence[Sequence[tuple[int, ...]]] = ()  # and of each field, its shape in each sample


class LoaderFacts:
    """What outlives a loader in the record of its batches. Each function gives None once its object is gone."""

    def __init__(self) -> None:
        self.dataset: Callable[[], Any] = NOTHING
        self.source: Callable[[], Any] = NOTHING  # the user's `source=`, which may well refer to the dataset
        self.epoch: EpochFacts | None = None  # the latest
        self.began = 0  # how many batches all loaders had yielded when that epoch began
        self.is_ahead = False  # of the model, as behind a prefetcher
        self.live_keys: list[int] = []  # those in `live` that its epochs have been given

    def is_live(self) -> bool:
        """Return True while the loader is in mid-iteration."""
        for key in self.live_keys:
            history = live.get(key)
            if history is not None and history.facts is self:
                return True
        return False


@dataclasses.dataclass(eq=False)
class EpochFacts:
    """One pass over a loader. Each function gives None once its object is gone."""

    dataset: Callable[[], Any] = NOTHING
    sampler: Callable[[], Any] = NOTHING  # the innermost
    batches: Callable[[], Any] = NOTHING  # the outermost
    length: int | None = None  # in batches, if that is known without asking
    size: int | None = None  # of a dataset that is a list
    loader: Any = None  # equal for the epochs of one loader


def weakly(value: Any) -> Callable[[], Any]:
    with contextlib.suppress(TypeError):  # a list has no weak references
        return weakref.ref(value)
    return NOTHING


@dataclasses.dataclass(slots=True, eq=False)
class Samples:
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


@dataclasses.dataclass(slots=True, eq=False)
class Batch:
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


class Fetched(NamedTuple):
    """The keys of the last two batches."""

    before: list[Any] | None = None
    last: list[Any] | None = None
    is_ahead: Callable[[], bool | None] = NOTHING  # has the loop yet to get the last? None: that is not known


class _Thread(threading.local):
    def __init__(self) -> None:
        self.fetched: dict[int | None, tuple[Any, ...]] = {}  # by the id of a sampler; None for any


class LoaderHistory:
    """One loader's last batches."""

    def __init__(self) -> None:
        self.batches: collections.deque[Batch] = collections.deque(maxlen=_MOST_OF_A_LOADER)
        self.facts, self.token = LoaderFacts(), object()
        self.last_serial = 0
        self._thread = _Thread()  # another thread may be ahead of the loop

    def fetched(self, sampler: int) -> Fetched:
        """A trainer's copy of a loader has its sampler, or else the loader itself has fetched nothing."""
        fetched = self._thread.fetched
        return Fetched(*fetched.get(sampler) or fetched.get(None, ()))

    def note_keys(self, sampler: int, keys: list[Any] | None, is_ahead: Callable[[], bool | None]) -> None:
        fetched = self._thread.fetched
        fetched[sampler] = fetched[None] = fetched.get(sampler, (None, None))[1], keys, is_ahead

    def forget_other_keys(self) -> None:
        self._thread.fetched.pop(None, None)

    def add(self, batch: Any, size: int | None, stacked: bool, shuffled: bool, samples: Samples | None) -> None:
        global generation, yielded
        fields = []
        for path, tensor in _named_tensors(batch):
            field = Field(path, tensor, traces=samples is not None)
            fields.append(field)
            if size and not stacked:
                field.single = _place_in_a_list(batch, path, size)
        yielded += 1
        record = Batch(size, stacked, shuffled, fields, yielded, samples)
        if not self.last_serial:
            generation += 1
        self.last_serial = yielded
        was_idle = not self.batches
        self.batches.append(record)
        _latest.append(record)
        if samples is not None:
            traced.append(record)
        if was_idle:
            _loaders.add(self)
            _forget_idle_loaders()


def _forget_idle_loaders() -> None:
    """Drop the batches of all but the loaders that have yielded last."""
    by_age = sorted(_loaders, key=lambda loader: loader.last_serial)
    for loader in by_age[:-_MOST_LOADERS]:
        _loaders.discard(loader)
        loader.batches = collections.deque(maxlen=_MOST_OF_A_LOADER)


_loaders: weakref.WeakSet[LoaderHistory] = weakref.WeakSet()  # those that have batches on record
_latest: collections.deque[Batch] = collections.deque(maxlen=2)  # outlives a loader that made just one batch
traced: collections.deque[Batch] = collections.deque(maxlen=_MOST_BATCHES)  # those whose samples are known
generation = 0  # how many loaders have yielded a batch
yielded = 0  # how many batches they have yielded
_called = 0  # how many they had yielded when a guarded module was last called
ended = 0  # how many epochs they have finished
live: dict[int, LoaderHistory] = {}  # the loaders in mid-iteration
is_read = False  # there is a guard, so it is worth keeping which samples a batch holds


def started(history: LoaderHistory, epoch: object, dataset: Any, source: Any) -> Callable[[], object]:
    """The loader is in mid-iteration until the returned function is called, or `epoch` is collected."""
    facts, key = history.facts, id(epoch)
    facts.began = yielded
    facts.dataset = weakly(dataset)
    facts.source = _weak_source(source, epoch)
    still_live = [each for each in facts.live_keys if live.get(each) is history]
    facts.live_keys = [*still_live, key]
    live[key] = history
    stop = functools.partial(live.pop, key)
    vars(epoch)["_live"] = weakref.ref(epoch, stop)  # a callback that ran Python code could swallow a Ctrl-C
    return functools.partial(stop, None)


def _weak_source(source: Any, epoch: object) -> Callable[[], Any]:
    """Return a weak reference to the user's `source=`, which lasts at least as long as the epoch."""
    if source is None:
        return NOTHING
    try:
        if isinstance(source, types.MethodType):
            return weakref.WeakMethod(source)  # a method of the dataset outlives the loader
        return weakref.ref(source)
    except TypeError:  # it takes no weak references, so the epoch holds a wrapper that does
        wrapper = functools.partial(source)
        vars(epoch)["_source"] = wrapper
        return weakref.ref(wrapper)


def note_end() -> None:
    global ended
    ended += 1


def note_call() -> Batch | None:
    """A guarded module is being called. Returns the newest batch, if it may be the one that it is given."""
    global _called
    if yielded > _called + 1:
        _note_who_is_ahead(_called)
    _called = yielded
    batch = newest()
    if batch is None or batch.samples is None or not batch.samples.loader.is_live():
        return None
    return batch


def _note_who_is_ahead(called: int) -> None:
    """Mark the loaders that have yielded several batches since the last call, alone or between them."""
    unseen = []
    for history in list(_loaders):
        facts = history.facts
        if facts.is_live():
            unseen += [facts for batch in list(history.batches) if batch.serial > max(called, facts.began)]
    if len(unseen) > 1:
        for facts in unseen:
            facts.is_ahead = True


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


def _place_in_a_list(batch: Any, path: FieldPath, size: int) -> int | None:
    """A tuple at the top is rather the batch's fields."""
    holder = batch
    for depth, key in enumerate(path[:2]):
        if isinstance(holder, (list, tuple)) and len(holder) == size and (depth or not isinstance(holder, tuple)):
            return depth
        holder = value_at(holder, (key,))
    return None


def _is_ordinary(tensor: Tensor) -> bool:
    return tensor.layout is strided and not tensor.is_nested and _C._has_storage(tensor)


def _named_tensors(value: Any, path: FieldPath = ()) -> list[tuple[FieldPath, Tensor]]:
    items: Iterable[tuple[Any, Any]]
    if isinstance(value, (list, tuple)):
        items = enumerate(value)
    elif isinstance(value, Tensor):
        return [(path, value)] if _is_ordinary(value) else []
    elif isinstance(value, (dict, collections.UserDict)):
        items = value.items()
    elif hasattr(type(value), "__dataclass_fields__"):
        items = ((Attribute(name), getattr(value, name, None)) for name in value.__dataclass_fields__)
    else:
        return []
    found = []
    for key, item in itertools.islice(items, _MOST_TENSORS if len(path) < _DEEPEST else 0):
        if type(item) is Tensor and _is_ordinary(item):
            found.append((path + (key,), item))  # noqa: RUF005
        elif type(item) not in _ATOMS:
            found += _named_tensors(item, (*path, key))
        if len(found) >= _MOST_TENSORS:
            break
    return found


def tensors_in(value: Any) -> list[Tensor]:
    """The first few ordinary tensors in a batch, or in a call's arguments."""
    if type(value) is tuple and len(value) < _MOST_TENSORS:
        for item in value:
            if type(item) is not Tensor or not _is_ordinary(item):
                break
        else:
            return list(value)
    return [tensor for _, tensor in _named_tensors(value)]
