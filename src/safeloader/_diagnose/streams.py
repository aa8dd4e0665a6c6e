"""The file behind a sample of a stream. A stream cannot be replayed, so its generators are read as they yield."""

from __future__ import annotations

import gc
import inspect
from collections.abc import Sequence
from typing import Any

from . import sources
from .sources import Source

_DEEPEST = 12


def generators_in(iterator: Any) -> list[Any]:
    """The suspended generators that feed one another, outermost first."""
    chain: list[Any] = []
    while inspect.isgenerator(iterator) and iterator.gi_frame is not None and len(chain) < _DEEPEST:
        chain.append(iterator)
        # The generator that a `for` loop draws from is on the frame's stack, where only the collector can see it.
        held = gc.get_referents(iterator)
        held += [item for frame in held if inspect.isframe(frame) for item in gc.get_referents(frame)]
        inner = {id(item): item for item in held if inspect.isgenerator(item) and item.gi_frame is not None}
        iterator = inner.popitem()[1] if len(inner) == 1 else None
    return chain


class Provenance:
    """Keeps the variables of the one generator that knows the file. Streams that show no file pay nothing."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator
        self._generator = self._find()

    def __bool__(self) -> bool:
        return self._generator is not None

    def _find(self) -> Any:
        for generator in generators_in(self._iterator):
            values = dict(generator.gi_frame.f_locals)
            if sources_of(values):
                return generator
            if sources.buffers(values):
                break
        return None

    def snapshot(self) -> dict[str, Any] | None:
        if self._generator is not None and self._generator.gi_frame is None:  # on to the next shard
            self._generator = self._find()
        return None if self._generator is None else dict(self._generator.gi_frame.f_locals)


def sources_of(values: dict[str, Any] | None) -> Sequence[Source]:
    if not values:
        return []
    if keyed := {source for value in values.values() if (source := sources.keyed_source(value))}:
        # Beside a sample that carries its key, a list of strings is a list of field names and no shuffle buffer.
        names = {name for name, value in values.items() if type(value) is list and value and type(value[0]) is str}
        return [] if sources.buffers({name: values[name] for name in values.keys() - names}) else list(keyed)
    if sources.buffers(values):
        return []
    return sources.sources_in(values.values())
