"""Loading the chosen samples in this process, each with what was seen of its load."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import os
import types
from collections.abc import Callable, Generator, Iterator
from typing import Any

from .._core.datasets import holdings, load_one
from .._core.listing import listed_file
from .._core.text import brief, error_text
from .._core.unwrap import loads_in_bulk
from .._core.user_code import may_fail
from .._diagnose.sources import keyed_source
from .._inspect.given import Given
from .copies import copy_of
from .watching import LoadWatch

_MOST_FILES = 4
_END = object()
_never_closed: list[Iterator[Any]] = []  # The end of a generator that is in `yield from file` closes that file.


@dataclasses.dataclass
class Fetched:
    """One sample, before any collate."""

    title: str
    key: Any  # its position, in a stream
    sample: Any = None  # a copy, which shares nothing with the dataset
    error: str | None = None
    files: tuple[str, ...] = ()
    watch: LoadWatch | None = None  # It is None for a load that was not traced.
    batch_keys: list[Any] | None = None  # for a `sample` that is a batch already, as the dataset has made it


class Fetcher:
    """Loads the samples of one call of `show`."""

    def __init__(self, given: Given, steps: bool, restorers: contextlib.ExitStack) -> None:
        self._given = given
        self._steps = steps
        self._restorers = restorers

    def fetch(self, groups: list[list[Any]]) -> Iterator[list[Fetched]]:
        """Yield the samples of each group of keys. A group is loaded only once the one before it has been collated."""
        if self._given.is_stream:
            by_position = self._from_stream({position for group in groups for position in group})
            for group in groups:
                yield [by_position.pop(position) for position in group if position in by_position]
            yield list(by_position.values())  # the error that has ended the stream before a wanted position
            return
        for keys in groups:
            yield self._from_dataset(keys)

    def _watch(self, load: Callable[[], Any], steps: bool) -> LoadWatch:
        watch = LoadWatch(self._restorers, steps)
        watch.run(load)
        return watch

    def _from_dataset(self, keys: list[Any]) -> list[Fetched]:
        bulk = self._given.is_batched and loads_in_bulk(self._given.dataset)
        if bulk:
            together = self._in_bulk(keys)
            if together is not None:
                return together
        return [self._one(key, bulk) for key in keys]

    def _one(self, key: Any, bulk: bool) -> Fetched:
        watch = self._watch(functools.partial(load_one, self._given.dataset, key, bulk), self._steps)
        fetched = _as_traced(f"sample {brief(key)}", key, watch)
        fetched.files = self._files(key, watch.files)
        if type(key) is list and self._given.loader is not None and not self._given.is_batched:
            fetched.batch_keys = key
        return fetched

    def _in_bulk(self, keys: list[Any]) -> list[Fetched] | None:
        """Load a batch by one call, as the loader does. Return None if its samples must be loaded one by one."""
        if self._steps:
            return None
        watch = self._watch(functools.partial(self._given.dataset.__getitems__, keys), steps=False)
        if watch.trace.error is not None:
            return None
        loaded = watch.trace.sample
        if not isinstance(loaded, list) or len(loaded) != len(keys):
            return [Fetched(f"samples {brief(keys)}", keys, copy_of(loaded), watch=watch, batch_keys=keys)]
        return [
            Fetched(f"sample {brief(key)}", key, copy_of(sample), files=self._files(key, ()), watch=watch)
            for key, sample in zip(keys, loaded)
        ]

    def _files(self, key: Any, read: tuple[str, ...]) -> tuple[str, ...]:
        """Return the file that `source=` or the dataset's listing gives, and then the others that were read."""
        listed = None
        with may_fail():  # The user's function may raise, or return no path.
            listed = listed_file(self._given.dataset, key)
            if self._given.source is not None:
                listed = os.fsdecode(self._given.source(key))
        if listed is None:
            return read[:_MOST_FILES]
        others = [path for path in read if os.path.realpath(path) != os.path.realpath(listed)]
        return (listed, *others)[:_MOST_FILES]

    def _from_stream(self, positions: set[int]) -> dict[int, Fetched]:
        """Read a new iterator of the stream as far as the last position, or its end, or its first error."""
        found = {}
        samples = _samples_of(self._given.dataset)
        with contextlib.closing(samples):
            for position in range(max(positions) + 1):
                fetched = self._next(samples, position, is_wanted=position in positions)
                if fetched.sample is _END:
                    break
                if position in positions or fetched.error is not None:
                    found[position] = fetched
                if fetched.error is not None:
                    break
        return found

    def _next(self, samples: Iterator[Any], position: int, is_wanted: bool) -> Fetched:
        """Take one sample. It is traced only for its steps, since a stream may first fill a large buffer."""
        title = f"position {position} of the stream"
        take = functools.partial(next, samples, _END)
        if is_wanted and self._steps:
            fetched = _as_traced(title, position, self._watch(take, steps=True))
        else:
            fetched = Fetched(title, position)
            try:
                fetched.sample = take()
            except Exception as error:
                fetched.error = error_text(error)
            if is_wanted:
                fetched.sample = copy_of(fetched.sample)
        shard = keyed_source(fetched.sample)
        if shard is not None:
            fetched.files = (shard.path,)
        return fetched


def _as_traced(title: str, key: Any, watch: LoadWatch) -> Fetched:
    if watch.trace.error is not None:
        return Fetched(title, key, error=error_text(watch.trace.error), watch=watch)
    return Fetched(title, key, copy_of(watch.trace.sample), watch=watch)


def _samples_of(stream: Any) -> Generator[Any, None, None]:
    """Yield a stream's samples. Closing this does not close an iterator that the stream goes on using."""
    iterator = iter(stream)
    try:
        for sample in iterator:  # noqa: UP028
            yield sample
    finally:
        if _yields_from_a_held_file(iterator, stream):
            _never_closed.append(iterator)


def _yields_from_a_held_file(iterator: Any, stream: Any) -> bool:
    while isinstance(iterator, types.GeneratorType):
        iterator = iterator.gi_yieldfrom
    return isinstance(iterator, io.IOBase) and any(value is iterator for _, _, value in holdings(stream))
