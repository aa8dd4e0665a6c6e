"""A loader taken apart: its dataset, its collate and its samplers."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from .._core.datasets import length
from .._core.options import Options
from .._core.text import clean
from .._loader.collate import CheckedCollate
from .._loader.settings import or_torchs
from .._loader.trainers import innermost_loader, samplers_of, shuffles, split_collate
from .._schema.specs import Spec

_PLAIN_WRAPPERS = ("accelerate.", "lightning.", "lightning_fabric.")  # They only move a batch to its device.
LONGEST_PERMUTATION = 1_000_000
_PERMUTING = ("RandomSampler", "SeedableRandomSampler", "DistributedSampler", "StatefulDistributedSampler")
_BATCHING = ("BatchSampler", "BatchSamplerShard")
_LIBRARIES = ("torch.", "torchdata.", "accelerate.")


@dataclasses.dataclass(frozen=True)
class Given:
    """What is to be looked at. The defaults are those for a bare dataset."""

    dataset: Any
    spec: Spec = None
    loader: Any = None  # the `DataLoader` that does the work
    collate: Any = None  # without our checks around it
    prepare: Callable[[Any], Any] | None = None  # what a trainer does to the samples before the collate
    source: Callable[[Any], Any] | None = None
    notes: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return clean(type(self.dataset).__name__, 80)

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset) or not hasattr(type(self.dataset), "__getitem__")

    @property
    def is_batched(self) -> bool:
        """False for a bare dataset, and under `batch_size=None`."""
        return self.loader is not None and self.loader.batch_sampler is not None

    @property
    def batch_size(self) -> int | None:
        """The size of the loader's batches, or None if its samplers state none."""
        if not self.is_batched:
            return None
        for sampler in samplers_of(self.loader):
            size = getattr(sampler, "batch_size", None)
            if isinstance(size, int) and size > 0:
                return size
        return None


def read_loader(data: Any) -> Given | None:
    """Return the parts of a loader, or of the one inside a wrapper. Return None if `data` is neither."""
    loader = innermost_loader(data)
    if loader is None:
        loader = _only_loader_in(data)
    if loader is None:
        return None

    prepare, collate = split_collate(loader.collate_fn)
    options = getattr(loader, "_safe_options", Options())
    if isinstance(collate, CheckedCollate):
        options = options_of(collate, loader)
        collate = collate.collate

    notes = []
    if data is not loader and not type(data).__module__.startswith(_PLAIN_WRAPPERS):
        notes.append(f"this is the DataLoader inside {clean(type(data).__name__, 80)}, which may change its batches")
    collate = or_torchs(collate, loader.batch_sampler is not None)
    return Given(loader.dataset, options.spec, loader, collate, prepare, options.source, tuple(notes))


def options_of(collate: CheckedCollate, loader: DataLoader[Any]) -> Options:
    """Return a collate's options for this loader. A copy is asked, since it remembers each dataset that it serves."""
    stand_in = object.__new__(CheckedCollate)
    vars(stand_in).update(vars(collate), _source_dataset=copy.copy(collate._source_dataset))
    return stand_in.options_for(loader.dataset, shuffles(loader))


def _only_loader_in(wrapper: Any) -> DataLoader[Any] | None:
    """Return the loader inside an iterable such as a prefetcher."""
    if isinstance(wrapper, Dataset) or not hasattr(type(wrapper), "__iter__"):
        return None
    held = getattr(wrapper, "__dict__", {}).values()
    loaders = [value for value in held if isinstance(value, DataLoader)]
    if len(loaders) != 1:
        return None
    return innermost_loader(loaders[0])


def parts_of(given: Given) -> list[Any]:
    """Return the objects whose code a look runs, or whose state it draws on."""
    if given.loader is None:
        return [given.dataset]
    return [given.dataset, given.collate, given.loader.generator, samplers_of(given.loader)[0]]


def size_of_permutation(given: Given, samplers: list[Any]) -> int:
    """Return how many samples a library's sampler shuffles before its first draw, or 0 for any other sampler."""
    *outer, innermost = samplers
    if not all(type(sampler).__module__.startswith(_LIBRARIES) for sampler in samplers):
        return 0
    if type(innermost).__name__ not in _PERMUTING or not shuffles(given.loader):
        return 0
    if bool(outer) != given.is_batched or any(type(sampler).__name__ not in _BATCHING for sampler in outer):
        return 0
    attributes = vars(innermost)
    return length(attributes.get("data_source", attributes.get("dataset"))) or 0
