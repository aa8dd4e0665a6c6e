"""What the loader knows of other libraries: where they put a loader, its collate and its place in the run."""

from __future__ import annotations

import copy
import inspect
import traceback
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from .._core.history import NOTHING, EpochFacts, weakly

EPOCH_KEY = "_safeloader_epoch"  # added to a `StatefulDataLoader`'s state


def innermost_loader(loader: Any) -> DataLoader[Any] | None:
    """The `DataLoader` that does the work, or None if this is no loader."""
    inner: Any = vars(loader).get("base_dataloader", loader) if hasattr(loader, "__dict__") else loader  # Accelerate's
    inner = getattr(inner, "__dict__", {}).get("_dataloader", inner)  # Fabric's
    stages = getattr(inner, "__dict__", {}).get("pipeline")  # webdataset's
    inner = stages[0] if isinstance(stages, list) and stages and not isinstance(inner, DataLoader) else inner
    return inner if isinstance(inner, DataLoader) else None


def split_collate(collate: Any) -> tuple[Callable[[Any], Any] | None, Any]:
    """The Hugging Face `Trainer` wraps a collator to remove columns first. Returns that step, and the collator."""
    if type(collate).__name__ != "RemoveColumnsCollator" or not hasattr(collate, "data_collator"):
        return None, collate
    prepare = copy.copy(collate)
    prepare.data_collator = list
    return prepare, collate.data_collator


def share_on_rebuild(loader: DataLoader[Any]) -> None:
    """Lightning rebuilds some loaders from the arguments it saw. Passing on the collate shares their findings."""
    arguments = vars(loader).get("__pl_saved_kwargs")
    if arguments is not None and "collate_fn" not in vars(loader).get("__pl_saved_arg_names", ()):
        arguments["collate_fn"] = loader.collate_fn


def samplers_of(loader: DataLoader[Any]) -> list[Any]:
    """The loader's sampler and those inside it, outermost first."""
    chain: list[Any] = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while len(chain) < 8:
        held = getattr(chain[-1], "__dict__", {})
        if (inner := held.get("batch_sampler", held.get("sampler"))) is None:
            break
        chain.append(inner)
    return chain


def sampler_id(loader: DataLoader[Any]) -> int:
    """A trainer's copy of a loader wraps the same sampler."""
    return id(samplers_of(loader)[-1])


def ahead_test(loader: DataLoader[Any]) -> Callable[[], bool]:
    """Accelerate fetches one batch ahead of the one that it yields, until there are no more."""
    outer = vars(loader).get("_ahead_of", NOTHING)
    return lambda: not getattr(outer(), "end_of_dataloader", True)


class _Identity:
    """Equal only for one object, whose id another may get once it is gone."""

    def __init__(self, value: Any) -> None:
        self._id, self._value = id(value), weakly(value)

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._id == other._id and self._value() is other._value()


def _dataset_key(dataset: Any) -> Hashable:
    """`datasets` copies a dataset to remove its columns, and gives equal copies one fingerprint."""
    return getattr(dataset, "__dict__", {}).get("_fingerprint") or _Identity(dataset)


def _is_the_trainer_evaluating() -> bool:
    """The Hugging Face `Trainer` may evaluate before it trains, and nothing on its loader says which it is doing."""
    frames = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "evaluation_loop"]
    return any(frame.f_globals.get("__name__") == "transformers.trainer" for frame in frames)


class SourceDataset:
    """Which dataset the `source=` of a `safe_collate` describes. A trainer evaluates with its training collator too.

    It is the first dataset that the collate serves, outside the `Trainer`'s evaluation. If that one was read in order
    and another is then shuffled, it could be either, and `source=` is used for neither.
    """

    def __init__(self) -> None:
        self._key: Hashable = None
        self._was_shuffled = False
        self._is_in_doubt = False

    def may_be(self, dataset: Any, shuffles: bool) -> bool:
        key = _dataset_key(dataset)
        if self._key is None and not _is_the_trainer_evaluating():
            self._key, self._was_shuffled = key, shuffles
        if key != self._key and shuffles and not self._was_shuffled:
            self._is_in_doubt = True
        return key == self._key and not self._is_in_doubt


def rebuild_key(loader: DataLoader[Any]) -> tuple[Any, ...]:
    """Equal for a loader and the one that a trainer makes anew, after a resume or for each evaluation."""
    samplers = samplers_of(loader)
    held = [getattr(each, "__dict__", {}) for each in reversed(samplers)]
    size = next((size for each in held if type(size := each.get("batch_size")) is int), None)
    sampler = _Identity(samplers[-1]) if "indices" in held[0] else type(samplers[-1])
    return _dataset_key(loader.dataset), type(loader.dataset), sampler, size


def shuffles(loader: DataLoader[Any]) -> bool:
    sampler = samplers_of(loader)[-1]
    random = isinstance(sampler, (RandomSampler, SubsetRandomSampler, WeightedRandomSampler))
    return random or getattr(sampler, "shuffle", False) is True or type(sampler).__name__ == "RandomSampler"


class Start(NamedTuple):
    """Where in the run an iterator begins."""

    epoch: int | None = None  # as given to `set_epoch`, or as saved
    batch: int = 0
    resumed: bool = False
    # For each worker, the batches that its stream gave before the state was saved; None if that cannot be known.
    stream_batches: tuple[int, ...] | None = ()
    facts: EpochFacts | None = None


def start_of(loader: DataLoader[Any]) -> Start:
    samplers = samplers_of(loader)
    dataset: Any = loader.dataset
    facts = EpochFacts(weakly(dataset), weakly(samplers[-1]), weakly(samplers[0]))
    facts.length, facts.size = (len(each) if type(each) in (list, tuple) else None for each in (samplers[0], dataset))
    return _place_in_the_run(loader)._replace(facts=facts)


def _place_in_the_run(loader: DataLoader[Any]) -> Start:
    held = [getattr(each, "__dict__", {}) for each in samplers_of(loader)]
    epochs = [each.get("epoch") for each in held]
    if isinstance(loader.dataset, IterableDataset):
        epochs.append(inspect.getattr_static(loader.dataset, "epoch", None) and getattr(loader.dataset, "epoch", None))
    epoch = next((each for each in epochs if type(each) is int), None)
    skipped = sum(each.get("skip_batches", 0) for each in held)  # Accelerate's way to resume
    state = getattr(loader, "next_iter_state", None)  # torchdata's
    if not isinstance(state, dict):
        return Start(epoch, skipped)
    snapshot, workers = state.get("_snapshot", {}), max(loader.num_workers, 1)
    saved = snapshot.get("_snapshot_step", state.get("_num_yielded", 0))
    fetchers = [each.get("fetcher_state") or {} for each in snapshot.get("_worker_snapshots", {}).values()]
    in_turn = workers == 1 or not any(each.get("fetcher_ended") for each in fetchers)
    shares = tuple(len(range(worker, saved, workers)) for worker in range(workers)) if in_turn else None
    batch = skipped + saved + state.get("_steps_since_snapshot", 0)
    return Start(state.get(EPOCH_KEY, epoch or 0), batch, resumed=True, stream_batches=shares)
