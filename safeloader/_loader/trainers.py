"""What the loader knows of other libraries: where they put a loader, its collate and its place in the run."""

from __future__ import annotations

import copy
import inspect
import traceback
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from .._core.history import NOTHING, EpochFacts, weakly

EPOCH_KEY = "_safeloader_epoch"  # added to a `StatefulDataLoader`'s state
_DEEPEST_SAMPLER = 8  # A sampler may refer to itself.


def _attributes(value: Any) -> Mapping[str, Any]:
    """Return what an object itself holds. `getattr` could run a property, or be passed on to a wrapped object."""
    return getattr(value, "__dict__", {})


def _first_int(values: Iterable[Any]) -> int | None:
    for value in values:
        if type(value) is int:
            return value
    return None


def innermost_loader(loader: Any) -> DataLoader[Any] | None:
    """Return the `DataLoader` that does the work inside a library's wrapper, or None if this is no loader."""
    inner = _attributes(loader).get("base_dataloader", loader)  # Accelerate's
    inner = _attributes(inner).get("_dataloader", inner)  # Fabric's
    if isinstance(inner, DataLoader):
        return inner
    stages = _attributes(inner).get("pipeline")  # webdataset's
    if isinstance(stages, list) and stages and isinstance(stages[0], DataLoader):
        return stages[0]
    return None


def split_collate(collate: Any) -> tuple[Callable[[Any], Any] | None, Any]:
    """Return the step that a trainer has put in front of a collate, or None, and that collate.

    The Hugging Face `Trainer` wraps a collator in an object that first removes columns from the samples.
    """
    if type(collate).__name__ != "RemoveColumnsCollator" or not hasattr(collate, "data_collator"):
        return None, collate
    prepare = copy.copy(collate)
    prepare.data_collator = list
    return prepare, collate.data_collator


def share_on_rebuild(loader: DataLoader[Any]) -> None:
    """Add our collate to the arguments from which Lightning rebuilds this loader, so that both share their findings."""
    saved_arguments = vars(loader).get("__pl_saved_kwargs")
    positional_names = vars(loader).get("__pl_saved_arg_names", ())
    if saved_arguments is not None and "collate_fn" not in positional_names:
        saved_arguments["collate_fn"] = loader.collate_fn


def has_a_distributed_sampler(loader: DataLoader[Any]) -> bool:
    return any(isinstance(sampler, DistributedSampler) for sampler in samplers_of(loader))


def samplers_of(loader: DataLoader[Any]) -> list[Any]:
    """Return the loader's sampler and those inside it, outermost first."""
    outermost: Any = loader.batch_sampler
    if outermost is None:
        outermost = loader.sampler
    samplers = [outermost]
    while len(samplers) < _DEEPEST_SAMPLER:
        held = _attributes(samplers[-1])
        inner = held.get("batch_sampler", held.get("sampler"))
        if inner is None:
            break
        samplers.append(inner)
    return samplers


def sampler_id(loader: DataLoader[Any]) -> int:
    """Return the id of the innermost sampler. A trainer's copy of a loader has the same one, inside its own."""
    return id(samplers_of(loader)[-1])


def shuffles(loader: DataLoader[Any]) -> bool:
    """Return True if the loader is known to draw its samples in a random order."""
    sampler = samplers_of(loader)[-1]
    if isinstance(sampler, (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)):
        return True
    if type(sampler).__name__ == "RandomSampler":  # torchdata's is no subclass of torch's.
        return True
    return getattr(sampler, "shuffle", False) is True


def ahead_test(loader: DataLoader[Any]) -> Callable[[], bool]:
    """Return a function that tells whether the training loop has yet to get the batch that this loader yielded last.

    Accelerate's wrapper fetches one batch ahead of the one that it yields, until there are no more.
    """
    wrapper = vars(loader).get("_ahead_of", NOTHING)
    return lambda: not getattr(wrapper(), "end_of_dataloader", True)


class _Identity:
    """A key that stands for one object without keeping it alive. An id would not do, as a later object may get it."""

    def __init__(self, value: Any) -> None:
        self._id = id(value)
        self._value = weakly(value)

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._id == other._id and self._value() is other._value()


def _dataset_key(dataset: Any) -> Hashable:
    """Return a dataset's key. `datasets` makes a copy to remove columns, and gives equal copies one fingerprint."""
    fingerprint: Hashable = _attributes(dataset).get("_fingerprint")
    if fingerprint:
        return fingerprint
    return _Identity(dataset)


def rebuild_key(loader: DataLoader[Any]) -> tuple[object, ...]:
    """Return a key that is equal for a loader and the one that a trainer makes anew, to resume or to evaluate."""
    samplers = samplers_of(loader)
    batch_size = _first_int(_attributes(sampler).get("batch_size") for sampler in reversed(samplers))
    innermost = samplers[-1]
    sampler_key: object = type(innermost)
    if "indices" in _attributes(innermost):  # Two samplers of this class may draw different splits of one dataset.
        sampler_key = _Identity(innermost)
    return _dataset_key(loader.dataset), type(loader.dataset), sampler_key, batch_size


def _is_the_trainer_evaluating() -> bool:
    """Return True inside the evaluation loop of the Hugging Face `Trainer`.

    It may evaluate before it trains, and nothing on its loader says which it is doing.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "evaluation_loop" and frame.f_globals.get("__name__") == "transformers.trainer":
            return True
    return False


class SourceDataset:
    """Works out which dataset the `source=` of a `safe_collate` describes. A trainer evaluates with that collate too.

    It is the first dataset that the collate serves, outside the `Trainer`'s evaluation. If that one was read in order
    and another is then shuffled, it could be either, and `source=` is used for neither.
    """

    def __init__(self) -> None:
        self._key: Hashable = None
        self._was_shuffled = False
        self._is_in_doubt = False

    def may_be(self, dataset: Any, shuffles: bool) -> bool:
        """Note that the collate serves this dataset. Return True if `source=` is taken to describe it."""
        key = _dataset_key(dataset)
        if self._key is None and not _is_the_trainer_evaluating():
            self._key = key
            self._was_shuffled = shuffles
        if key == self._key:
            return not self._is_in_doubt
        if shuffles and not self._was_shuffled:
            self._is_in_doubt = True
        return False


class EpochStart(NamedTuple):
    """Where in the run an iterator begins."""

    epoch: int | None = None  # as given to `set_epoch`, or as saved
    batch: int = 0  # how many batches of the epoch are skipped
    resumed: bool = False  # from a saved state, ours or a `StatefulDataLoader`'s
    # For each worker, the batches that its stream gave before the state was saved; None if that cannot be known.
    stream_batches: tuple[int, ...] | None = ()
    facts: EpochFacts | None = None  # what the guard is told of this epoch
    seen: int = 0  # samples in the skipped batches
    left_out: Mapping[str, int] = {}  # how many of those were bad, by action


def start_of(loader: DataLoader[Any]) -> EpochStart:
    """Return where the epoch begins that this loader is about to run."""
    samplers = samplers_of(loader)
    facts = EpochFacts(weakly(loader.dataset), weakly(samplers[-1]), weakly(samplers[0]))
    facts.torch_loader = weakly(loader)
    facts.length = _length_if_a_list(samplers[0])
    facts.size = _length_if_a_list(loader.dataset)
    epoch = _epoch_as_set(samplers, loader.dataset)
    skipped = sum(_attributes(sampler).get("skip_batches", 0) for sampler in samplers)  # Accelerate's way to resume
    start = EpochStart(epoch, skipped, facts=facts)
    saved_state = getattr(loader, "next_iter_state", None)  # torchdata's way
    if isinstance(saved_state, dict):
        return _resumed(start, saved_state, max(loader.num_workers, 1))
    progress = _attributes(loader).get("_safe_progress")  # our own way
    if progress is not None:
        start = progress.placed(start)
    return start


def _length_if_a_list(value: Any) -> int | None:
    """Return the length of a list or tuple. It takes no weak reference, so it cannot be asked for that later."""
    if type(value) in (list, tuple):
        return len(value)
    return None


def _epoch_as_set(samplers: list[Any], dataset: Any) -> int | None:
    """Return the number that `set_epoch` has given to a sampler or to a stream, if there is one."""
    epochs = [_attributes(sampler).get("epoch") for sampler in samplers]
    # A stream's may be a property. The static look-up keeps a `__getattr__` from being asked.
    if isinstance(dataset, IterableDataset) and inspect.getattr_static(dataset, "epoch", None) is not None:
        epochs.append(getattr(dataset, "epoch", None))
    return _first_int(epochs)


def _resumed(start: EpochStart, state: dict[str, Any], workers: int) -> EpochStart:
    """Return `start`, moved to where a `StatefulDataLoader` was when it saved this state."""
    snapshot = state.get("_snapshot", {})
    in_snapshot = snapshot.get("_snapshot_step", state.get("_num_yielded", 0))
    stream_batches = None
    # Workers take turns, and so their shares are known, only until one of their streams ends.
    if workers == 1 or not _has_a_stream_ended(snapshot):
        stream_batches = tuple(len(range(worker, in_snapshot, workers)) for worker in range(workers))
    epoch = state.get(EPOCH_KEY, start.epoch or 0)
    batch = start.batch + in_snapshot + state.get("_steps_since_snapshot", 0)
    return start._replace(epoch=epoch, batch=batch, resumed=True, stream_batches=stream_batches)


def _has_a_stream_ended(snapshot: dict[str, Any]) -> bool:
    """Return True if any worker had come to the end of its stream when torchdata took this snapshot."""
    for worker_snapshot in snapshot.get("_worker_snapshots", {}).values():
        fetcher_state = worker_snapshot.get("fetcher_state")
        if fetcher_state and fetcher_state.get("fetcher_ended"):
            return True
    return False
