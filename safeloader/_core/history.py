"""The history of recent batches: the only place where the loader and the guard meet.

A guard is given a model and no loader, so there is one history for the whole process, in this module's variables. It
holds shapes, keys and small copies of values. It keeps no batch, dataset or function of the user's alive.

    A loader writes:    `started` when an epoch begins, `LoaderHistory.add` for each batch, `note_end` when it is over.
    A guard writes:     `has_a_guard` and `tracks_samples` while it is on, and `note_call` for each call of its model.
    A guard reads:      `newest`, `since`, `recent` and `held`, and the variables below.

This file has the variables, the records, the loader's side, the guard's side, and the search for a batch's tensors, in
that order. Much of it runs for every batch. Another thread may add a batch at any time, so a loop goes over a copy.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import _C, Tensor, strided  # a name in the torch module is slow to look up, and these are, at every step

from .fields import Attribute, FieldPath, value_at
from .findings import Finding
from .sketch import Sketch, extremes_of_rows, sketch_of, wide_sketch_of

NOTHING: Callable[[], Any] = type(None)  # stands for a weak reference that is dead

_MOST_TENSORS = 24  # of one batch
_DEEPEST = 4
_ATOMS = frozenset({str, int, float, bool, type(None)})
_MOST_BATCHES = 66  # a trainer that accumulates the gradients of 64 fetches them all first
_MOST_OF_A_LOADER = 4  # its older batches are in `traced`, for as long as there is room
_MOST_LOADERS = 16  # a federated run has thousands, and nearly all are idle

# The variables

has_a_guard = False  # there is a guard, so it is worth keeping which samples a batch holds
tracks_samples = False  # a guard ties every row of every step to its sample, which takes more proof

loaders_started = 0  # how many loaders have yielded a batch
yielded = 0  # how many batches they have yielded, which is the serial number of the newest
ended = 0  # how many epochs they have finished
_yielded_at_last_call = 0  # the value of `yielded` when a guarded module was last called

live: dict[int, LoaderHistory] = {}  # the loaders in mid-iteration, by the id of their epoch
_loaders: weakref.WeakSet[LoaderHistory] = weakref.WeakSet()  # the loaders that have batches on record

traced: collections.deque[Batch] = collections.deque(maxlen=_MOST_BATCHES)  # the last batches whose samples are known
_last_two: collections.deque[Batch] = collections.deque(maxlen=2)  # they outlive a loader that made just one batch


# The records


@dataclasses.dataclass(slots=True, eq=False)
class Batch:
    """The record of one batch that a loader has yielded."""

    size: int | None  # None: the loader does not batch
    stacked: bool  # the default collate made it, so axis 0 is the batch
    shuffled: bool
    fields: list[Field]
    serial: int  # its number among the batches of all loaders, from 1
    samples: Samples | None  # kept only once there is a guard

    @property
    def sample_count(self) -> int:
        """The number of its samples, which is 1 if the loader does not batch."""
        return self.size or 1

    @property
    def known_samples(self) -> Samples:
        """The `samples` of a batch that has come from `traced`, and so has them."""
        assert self.samples is not None
        return self.samples

    @property
    def may_be_prefetched(self) -> bool:
        """True if its loader has been ahead of the model, so that the newest batch need not be the model's."""
        return self.samples is not None and self.samples.loader.is_ahead

    def earlier(self) -> list[Batch]:
        """Return the earlier batches of the same loader that are still on record."""
        if self.samples is None:
            return []
        before = [batch for batch in traced.copy() if batch.serial < self.serial]
        return [batch for batch in before if batch.known_samples.loader is self.samples.loader]

    def earlier_fields(self, path: FieldPath) -> list[Field]:
        """Return the field at `path` of each of the `earlier` batches."""
        return [field for batch in self.earlier() for field in batch.fields if field.path == path]


class Field:
    """The record of one tensor of a yielded batch."""

    __slots__ = (
        "extremes",
        "path",
        "shape",
        "single",
        "sketch",
        "storage",
        "strides",
        "tensor",
        "version",
        "wide_sketch",
    )

    def __init__(self, path: FieldPath, tensor: Tensor, keeps_values: bool) -> None:
        self.path = path
        self.shape = tensor.shape
        self.strides = tensor.stride()
        self.tensor = weakref.ref(tensor)
        self.storage = weakref.ref(tensor.untyped_storage())
        self.version = _version_of(tensor)
        # For one sample's tensor in a custom collate's list: the step of `path` that leads into that list.
        self.single: int | None = None
        self.sketch: Sketch | None = None
        self.extremes: Tensor | None = None  # of each row, for labels or indices too many to sketch whole
        self.wide_sketch = wide_sketch_of(tensor) if tracks_samples else None
        if keeps_values:
            self.sketch = sketch_of(tensor)
            if self.sketch.may_hide_labels and tensor.is_cpu:
                self.extremes = extremes_of_rows(tensor.as_subclass(Tensor))

    def is_unchanged(self, tensor: Tensor) -> bool:
        """Return True if this is the record of that very tensor, and nothing has changed it in place since."""
        return self.tensor() is tensor and self.version is not None and self.version == tensor._version

    @property
    def sketched_values(self) -> Tensor | None:
        """The values in its sketch, which are all of them or a few from each row."""
        if self.sketch is None:
            return None
        return self.sketch.values

    @property
    def own_row(self) -> int | None:
        """The row of the batch that the whole tensor belongs to, if it is an item of a custom collate's list."""
        if self.single is None:
            return None
        row: int = self.path[self.single]
        return row


def _version_of(tensor: Tensor) -> int | None:
    """Return a number that grows with each change in place, or None if the tensor does not count them."""
    try:
        return tensor._version
    except RuntimeError:  # it was made under `inference_mode`
        return None


@dataclasses.dataclass(slots=True, eq=False)
class Samples:
    """Which samples a batch holds, and where the batch has come from."""

    loader: LoaderFacts
    of_epoch: EpochFacts
    keys: list[Any] | None  # None for a stream
    epoch: int
    number: int  # of the batch, in its epoch
    worker: int | None
    notes: FetchNotes
    with_new_nan: Sequence[Finding] = ()  # the loader's findings of NaN in a field that has been finite
    mismatches: Sequence[Finding] = ()  # and of fields in which the samples differed before they were collated

    @property
    def is_not_the_first(self) -> bool:
        """True if the loader has yielded a batch before this one."""
        return self.epoch != 0 or self.number != 0


class IntactRows(NamedTuple):
    """What a custom collate has done to the rows, as far as their values show."""

    order: Sequence[int | None]  # the sample in each row
    changed: frozenset[FieldPath]  # the fields whose rows are not their samples' values, and so may be mixed
    is_time_first: bool  # the samples were found along the second axis of a field


class FetchNotes(NamedTuple):
    """What only the fetcher knows of a batch's samples."""

    start: int | None = None  # the first one's position in its stream
    files: list[tuple[str, ...]] | None = None  # those that each sample has opened
    order: Sequence[int | None] | None = None  # under a custom collate: the sample in each row
    lengths: Sequence[tuple[int, ...]] = ()  # and of each axis of each field, its length in each sample
    intact: IntactRows | None = None  # and where samples are tracked, a closer look at the rows


@dataclasses.dataclass(eq=False)
class EpochFacts:
    """What is known of one pass over a loader. Each function gives None once its object is gone."""

    dataset: Callable[[], Any] = NOTHING
    sampler: Callable[[], Any] = NOTHING  # the innermost
    batches: Callable[[], Any] = NOTHING  # the outermost sampler
    length: int | None = None  # in batches, if that is known without asking
    size: int | None = None  # of a dataset that is a list
    loader: Hashable = None  # equal for the epochs of one loader
    torch_loader: Callable[[], Any] = NOTHING

    def live_dataset(self) -> Any:
        """Return the dataset, or None if it is gone. A list takes no weak reference, so its loader is asked."""
        dataset = self.dataset()
        if dataset is None:
            return getattr(self.torch_loader(), "dataset", None)
        return dataset


class LoaderFacts:
    """What outlives a loader in the records of its batches. Each function gives None once its object is gone."""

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
            loader = live.get(key)
            if loader is not None and loader.facts is self:
                return True
        return False


def weakly(value: Any) -> Callable[[], Any]:
    """Return a weak reference to `value`, or a dead one if it takes none, as a list does."""
    try:
        return weakref.ref(value)
    except TypeError:
        return NOTHING


# The loader's side


class Fetched(NamedTuple):
    """The keys of the last two batches that a loader has fetched."""

    before: list[Any] | None = None
    last: list[Any] | None = None
    is_ahead: Callable[[], bool | None] = NOTHING  # has the loop yet to get the last? None: that is not known


_NOTHING_FETCHED = Fetched()


class _FetchedInThread(threading.local):
    """What a loader has fetched in the present thread. Another thread may be ahead of the loop."""

    def __init__(self) -> None:
        # Each value has the items of a `Fetched`, in a plain tuple, which is faster to make for every batch.
        self.by_sampler: dict[int | None, tuple[Any, ...]] = {}  # by the sampler's id; None for the latest of any


class LoaderHistory:
    """One loader's part of the history: its last batches, and their keys."""

    def __init__(self) -> None:
        self.batches: collections.deque[Batch] = collections.deque(maxlen=_MOST_OF_A_LOADER)
        self.facts = LoaderFacts()
        self.token = object()  # stands for the loader in `EpochFacts`
        self.last_serial = 0
        self._fetched = _FetchedInThread()

    def fetched(self, sampler: int) -> Fetched:
        """Return the keys last fetched with the sampler of this id, or else with any other.

        A trainer may iterate over a copy of the loader that has another sampler, while the loader fetches nothing.
        """
        by_sampler = self._fetched.by_sampler
        if sampler in by_sampler:
            return Fetched(*by_sampler[sampler])
        return Fetched(*by_sampler.get(None, _NOTHING_FETCHED))

    def note_keys(self, sampler: int, keys: list[Any] | None, is_ahead: Callable[[], bool | None]) -> None:
        """Note the keys of a batch that has just been fetched."""
        by_sampler = self._fetched.by_sampler
        keys_before = by_sampler.get(sampler, _NOTHING_FETCHED)[1]
        by_sampler[sampler] = by_sampler[None] = keys_before, keys, is_ahead

    def forget_other_keys(self) -> None:
        """Stop `fetched` from falling back on the keys of another sampler."""
        self._fetched.by_sampler.pop(None, None)

    def add(self, batch: Any, size: int | None, stacked: bool, shuffled: bool, samples: Samples | None) -> None:
        """Put on record a batch that the loader is about to yield."""
        global loaders_started, yielded
        keeps_values = samples is not None
        fields = []
        for path, tensor in named_tensors(batch):
            field = Field(path, tensor, keeps_values)
            fields.append(field)
            if size and not stacked:
                field.single = _step_into_a_list(batch, path, size)

        yielded += 1
        if not self.last_serial:
            loaders_started += 1
        self.last_serial = yielded

        record = Batch(size, stacked, shuffled, fields, yielded, samples)
        was_idle = not self.batches
        self.batches.append(record)
        _last_two.append(record)
        if keeps_values:
            traced.append(record)
        if was_idle:
            _loaders.add(self)
            _forget_idle_loaders()


def _step_into_a_list(batch: Any, path: FieldPath, size: int) -> int | None:
    """Return which step of `path` leads into a list with an item for each of `size` samples, or None if none does."""
    if len(path) == 1 and not isinstance(batch, list):  # as for the fields of most batches
        return None
    holder = batch
    for depth, key in enumerate(path[:2]):
        if isinstance(holder, (list, tuple)) and len(holder) == size:
            if depth > 0 or isinstance(holder, list):  # a tuple at the top is rather the batch's fields
                return depth
        holder = value_at(holder, (key,))
    return None


def _forget_idle_loaders() -> None:
    """Drop the batches of all but the loaders that have yielded last."""
    by_age = sorted(_loaders, key=lambda loader: loader.last_serial)
    for loader in by_age[:-_MOST_LOADERS]:
        _loaders.discard(loader)
        loader.batches = collections.deque(maxlen=_MOST_OF_A_LOADER)


def started(loader: LoaderHistory, epoch: object, dataset: Any, source: Any) -> Callable[[], object]:
    """Note that the loader is in mid-iteration, until the returned function is called or `epoch` is collected."""
    facts = loader.facts
    facts.began = yielded
    facts.dataset = weakly(dataset)
    facts.source = _weak_source(source, epoch)

    key = id(epoch)
    still_live = [each for each in facts.live_keys if live.get(each) is loader]
    facts.live_keys = [*still_live, key]
    live[key] = loader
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


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """Put the history back after the block, whose batches are not the program's."""
    global loaders_started, yielded, ended, _loaders
    before = loaders_started, yielded, ended, _loaders
    traced_before = list(traced)
    last_two_before = list(_last_two)
    live_before = set(live)
    _loaders = weakref.WeakSet()
    try:
        yield
    finally:
        loaders_started, yielded, ended, _loaders = before
        traced.clear()
        traced.extend(traced_before)
        _last_two.clear()
        _last_two.extend(last_two_before)
        for key in set(live) - live_before:
            live.pop(key, None)


def note_end() -> None:
    """Note that a loader has finished an epoch."""
    global ended
    ended += 1


# The guard's side


def note_call() -> Batch | None:
    """Note that a guarded module is being called. Return the newest batch, if the module may have been given it."""
    global _yielded_at_last_call
    if yielded > _yielded_at_last_call + 1:
        _mark_loaders_that_are_ahead()
    _yielded_at_last_call = yielded
    batch = newest()
    if batch is None or batch.samples is None or not batch.samples.loader.is_live():
        return None
    return batch


def _mark_loaders_that_are_ahead() -> None:
    """Mark the loaders that have yielded several batches since the last call, alone or between them."""
    unseen = []  # for each batch that no call has followed, its loader
    for loader in list(_loaders):
        facts = loader.facts
        if facts.is_live():
            seen_up_to = max(_yielded_at_last_call, facts.began)
            unseen += [facts for batch in list(loader.batches) if batch.serial > seen_up_to]
    if len(unseen) > 1:
        for facts in unseen:
            facts.is_ahead = True


def newest() -> Batch | None:
    """Return the batch that any loader has yielded last."""
    if not _last_two:
        return None
    return _last_two[-1]


def since(serial: int) -> list[Batch]:
    """Return the batches of `traced` that came after the one with this serial number, oldest first."""
    if serial >= yielded:
        return []
    return [batch for batch in traced.copy() if batch.serial > serial]


def recent() -> list[Batch]:
    """Return the batches that a model is likely to be given now: the last two of each loader, newest first."""
    of_loaders = [batch for loader in list(_loaders) for batch in reversed(list(loader.batches)[-2:])]
    last = [batch for batch in reversed(_last_two) if batch in of_loaders or _is_still_in_memory(batch)]
    return list(dict.fromkeys(last + of_loaders))


def _is_still_in_memory(batch: Batch) -> bool:
    return any(field.storage() is not None for field in batch.fields)


def held() -> list[Batch]:
    """Return every batch on record: the `recent` ones, and then the older ones."""
    older = [batch for loader in list(_loaders) for batch in reversed(list(loader.batches)[:-2])]
    return list(dict.fromkeys([*recent(), *older, *reversed(traced.copy())]))


def sketch_among(tensor: Tensor, fields: Iterable[Field]) -> Sketch:
    """Return the sketch of the field that is this very tensor, unchanged. Any other tensor gets a new sketch."""
    for field in fields:
        if field.tensor() is not tensor or field.sketch is None or field.version is None:
            continue
        if field.version == tensor._version:
            return field.sketch
    return sketch_of(tensor)


# The tensors of a batch


def tensors_in(value: Any) -> list[Tensor]:
    """Return the first few ordinary tensors in a batch, or in a call's arguments."""
    if type(value) is tuple and len(value) < _MOST_TENSORS:  # most calls take only tensors, and need no paths
        for item in value:
            if type(item) is not Tensor or not _is_ordinary(item):
                break
        else:
            return list(value)
    return [tensor for _, tensor in named_tensors(value)]


def named_tensors(value: Any, path: FieldPath = ()) -> list[tuple[FieldPath, Tensor]]:
    """Return the first few ordinary tensors in `value`, each with its path.

    This runs for every batch and every guarded call, so it does not use the walker of `fields.py`. That one takes 3
    times as long for two tensors, and 20 times as long for a batch that also has a list of 64 names.
    """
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
    if len(path) >= _DEEPEST:
        return []

    found = []
    for key, item in itertools.islice(items, _MOST_TENSORS):
        if type(item) is Tensor and _is_ordinary(item):
            found.append((path + (key,), item))  # noqa: RUF005
        elif type(item) not in _ATOMS:
            found += named_tensors(item, (*path, key))
        if len(found) >= _MOST_TENSORS:
            break
    return found


def _is_ordinary(tensor: Tensor) -> bool:
    """Return True for a dense tensor with memory of its own, and False for a sparse, nested or wrapped one."""
    return tensor.layout is strided and not tensor.is_nested and _C._has_storage(tensor)
