"""The file behind a sample of a stream. A stream cannot be replayed, so its generators are read as they yield."""

from __future__ import annotations

import inspect
import os
from collections.abc import Sequence
from typing import Any

from .._core.foreign import may_fail
from .._workers.batch import Variables
from . import generators
from .sources import Source
from .tables import builder_behind, held_by, shard_in

_DEEPEST = 12


def generators_in(iterator: Any) -> list[Any]:
    """The suspended generators that feed one another, outermost first."""
    chain: list[Any] = []
    while inspect.isgenerator(iterator) and iterator.gi_frame is not None and len(chain) < _DEEPEST:
        chain.append(iterator)
        inner = {id(item): item for item in held_by(iterator) if inspect.isgenerator(item) and item.gi_frame}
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
        filename = self._iterator.gi_code.co_filename if inspect.isgenerator(self._iterator) else ""
        if f"datasets{os.sep}iterable_dataset" in filename:
            return builder_behind(self._iterator)
        for generator in generators_in(self._iterator):
            values = dict(generator.gi_frame.f_locals)
            if sources_of((generator.gi_code, values)):
                return generator
            if generators.buffers(values):
                break
        return None

    def snapshot(self) -> Variables | None:
        if self._generator is not None and self._generator.gi_frame is None:  # on to the next shard
            self._generator = self._find()
        return None if self._generator is None else (self._generator.gi_code, dict(self._generator.gi_frame.f_locals))


def sources_of(snapshot: Variables | None) -> Sequence[Source]:
    if snapshot and (shard := shard_in(*snapshot)):
        return [shard]
    with may_fail():
        return generators.current_sources(*snapshot) if snapshot else []
    return []
