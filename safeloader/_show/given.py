"""Reading the arguments of `show`: which dataset is meant, and how its loader, if it has one, makes batches of it."""

from __future__ import annotations

import copy
import dataclasses
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from .._core.datasets import length, plain_key
from .._core.options import Options
from .._core.text import brief, clean
from .._loader.collate import CheckedCollate
from .._loader.settings import or_torchs
from .._loader.trainers import innermost_loader, samplers_of, shuffles, split_collate
from .._schema.parse import parse
from .._schema.specs import Spec

_TAKES = "show takes a DataLoader, a dataset or a list of samples"
_PLAIN_WRAPPERS = ("accelerate.", "lightning.", "lightning_fabric.")  # They only move a batch to its device.


@dataclasses.dataclass(frozen=True)
class Given:
    """What is to be shown. The defaults are those for a bare dataset."""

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


def read_data(data: Any, schema: Any) -> Given:
    """Return what to show of the user's `data`. Raise `TypeError` if it is nothing that can be shown."""
    spec = parse(schema)
    loader = innermost_loader(data)
    if loader is None:
        loader = _only_loader_in(data)
    if loader is None:
        _check_dataset(data)
        return Given(data, spec)

    prepare, collate = split_collate(loader.collate_fn)
    options = getattr(loader, "_safe_options", Options())
    if isinstance(collate, CheckedCollate):
        options = _options_of(collate, loader)
        collate = collate.collate
    if schema is None:
        spec = options.spec

    notes = []
    if data is not loader and not type(data).__module__.startswith(_PLAIN_WRAPPERS):
        notes.append(f"this is the DataLoader inside {clean(type(data).__name__, 80)}, which may change its batches")
    collate = or_torchs(collate, loader.batch_sampler is not None)
    return Given(loader.dataset, spec, loader, collate, prepare, options.source, tuple(notes))


def _options_of(collate: CheckedCollate, loader: DataLoader[Any]) -> Options:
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


def _check_dataset(data: Any) -> None:
    """Raise `TypeError` for the things that are commonly mistaken for a dataset."""
    cls = type(data)
    if isinstance(data, IterableDataset):
        return
    if hasattr(cls, "__next__"):
        raise TypeError(f"{_TAKES}; looking at an iterator would use it up, so pass what it iterates over")
    if cls.__name__ == "DataFrame":
        raise TypeError("a DataFrame is no dataset, since df[0] looks up a column: show df.to_numpy(), or your Dataset")
    has_samples = hasattr(cls, "__getitem__") or hasattr(cls, "__iter__")
    if isinstance(data, (str, bytes, os.PathLike)) or not has_samples:
        raise TypeError(f"{_TAKES}; got {brief(data)}")

    first = None
    if isinstance(data, dict):
        first = next(iter(data.values()), None)
    elif cls in (list, tuple):
        first = next(iter(data), None)
    if isinstance(first, (Dataset, DataLoader)) or type(first).__name__ == "Dataset":
        raise TypeError(f"show takes one dataset or loader, and this is a {cls.__name__} of several")


def read_count(count: Any) -> int:
    """Return how many samples to show."""
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"count is {brief(count)}, but must be an int of at least 1")
    if int(count) < 1:
        raise ValueError(f"count is {count}, but must be at least 1")
    return int(count)


def read_indices(indices: Any, given: Given) -> list[Any] | None:
    """Return the keys that the user asks for, or the positions in a stream. It is None if the choice is ours."""
    if indices is None:
        if isinstance(given.dataset, Mapping) and given.loader is None and 0 not in given.dataset:
            raise TypeError(f"{_TAKES}; for one sample write show([sample]), and for samples by key pass their keys")
        return None

    keys = _as_keys(plain_key(indices), given)
    if not keys:
        raise ValueError("indices is empty: name a sample, or leave it out")
    if any(isinstance(key, bool) for key in keys):
        raise TypeError("indices holds True or False: pass the samples' indices, such as mask.nonzero().flatten()")
    if given.is_stream and not all(isinstance(key, int) and key >= 0 for key in keys):
        raise ValueError(f"a stream has no keys, so indices must be positions from 0 on; got {brief(keys)}")
    return keys


def _as_keys(indices: Any, given: Given) -> list[Any]:
    if isinstance(indices, slice):
        size = length(given.dataset)
        if size is None:
            raise TypeError("indices is a slice, but the dataset has no length: pass a range")
        return list(range(size)[indices])
    if isinstance(indices, (str, bytes)) or not isinstance(indices, Iterable):
        return [indices]
    return [plain_key(key) for key in indices]
