"""What resuming has to know of the streams of Hugging Face's `datasets`. The library is never imported for it."""

from __future__ import annotations

import itertools
import sys
import weakref
import zlib
from typing import Any

import numpy as np

from .stream import is_stateful

# By id, the streams of this process into which safeloader has loaded a state.
_resumed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _is_theirs(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def _streams_in(dataset: Any) -> list[Any]:
    """Return the streams of `datasets` that this one is, or that it holds and may pass its state on to."""
    found = []
    seen = set()
    waiting = [dataset]
    while waiting:
        value = waiting.pop()
        if _is_theirs(value):
            found.append(value)
        elif is_stateful(value) and id(value) not in seen:
            seen.add(id(value))
            for attribute in getattr(value, "__dict__", {}).values():
                waiting += _possible_streams(attribute)
    return found


def _possible_streams(attribute: Any) -> list[Any]:
    """Return the streams in a list, tuple or dict of them, or else the attribute. A list of samples is not opened."""
    if type(attribute) not in (list, tuple, dict):
        return [attribute]
    items = attribute.values() if type(attribute) is dict else attribute
    return list(itertools.takewhile(is_stateful, items))


def note_loaded_state(dataset: Any) -> None:
    """Note that this stream has been given a state, for `forget_loaded_state`."""
    for stream in _streams_in(dataset):
        _resumed[id(stream)] = stream


def forget_loaded_state(dataset: Any) -> None:
    """Have the next pass be a whole one. Until `set_epoch` is called, each would begin at the state that was loaded."""
    if not _resumed:
        return
    for stream in _streams_in(dataset):
        if _resumed.pop(id(stream), None) is not None:
            stream.load_state_dict({})


def _steps_of(stream: Any) -> list[Any]:
    """Return each step of the stream, such as a map or a filter. They have no public names."""
    steps = []
    waiting = [getattr(stream, "_ex_iterable", None)]
    while waiting:
        step = waiting.pop()
        if step is not None:
            steps.append(step)
            waiting.append(getattr(step, "ex_iterable", None))
            waiting.extend(getattr(step, "ex_iterables", ()))
    return steps


def layout_of(dataset: Any) -> tuple[str, ...]:
    """Return the steps, seeds and number of shards, which a state must be saved and loaded with. Others have none.

    These streams take any state, and fail or go astray only once they are read.
    """
    layout = []
    for stream in _streams_in(dataset):
        layout += [*map(_describe, _steps_of(stream)), f"{stream.n_shards} shards"]
    return tuple(layout)


def _describe(step: Any) -> str:
    name = type(step).__name__
    generator = getattr(step, "generator", None)  # A pass draws from a copy of it.
    if not isinstance(generator, np.random.Generator):
        return name
    checksum = zlib.crc32(repr(generator.bit_generator.state).encode())
    return f"{name} {checksum:08x}"


def has_a_shuffle_buffer(dataset: Any) -> bool:
    """Return True if the stream holds samples in a buffer, so that its state must not be used.

    The state leaves the buffer out, whose samples would be lost. In a worker, `datasets` 5.2 may fail to load it too.
    """
    steps = [step for stream in _streams_in(dataset) for step in _steps_of(stream)]
    return any(type(step).__name__ == "BufferShuffledExamplesIterable" for step in steps)
