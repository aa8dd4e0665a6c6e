"""`shared-rng`: torch reseeds the global generators in each worker, but not those that a dataset holds."""

from __future__ import annotations

import itertools
import pickle
import random
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch

from .._core.datasets import holdings
from .._core.findings import Finding
from .._core.randomness import is_seeded_generator

_REACH = 1 << 18


class Drawn(NamedTuple):
    """A generator from which a worker has drawn."""

    name: str
    holder: str
    start: int
    now: int
    advice: str
    continued: bool  # it has surely run on from `start`, and was not reseeded


def _state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return {"seed": generator.initial_seed(), "bytes": generator.get_state().numpy().tobytes()}
    if isinstance(generator, random.Random):
        *key, place = generator.getstate()[1]
        return {"bit_generator": "MT19937", "state": {"key": np.array(key, np.uint32), "pos": place}}
    return generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.bit_generator.state


def _digest(state: Any) -> int:
    return zlib.crc32(pickle.dumps(state))


def _outputs(state: Any, number: int) -> bytes:
    source = getattr(np.random, state["bit_generator"])(0)
    source.state = state
    return bytes(source.random_raw(number).tobytes())


def _continues(start: Any, now: Any) -> bool:
    if "seed" in start:
        return bool(start["seed"] == now["seed"])
    try:
        return _outputs(now, 4) in _outputs(start, _REACH)
    except (AttributeError, TypeError, ValueError):  # a bit generator from another package
        return False


def _advice(holder: type) -> str:
    if any(cls.__module__.startswith("albumentations") for cls in holder.__mro__):
        return (
            "in worker_init_fn, call set_random_seed(torch.initial_seed() % 2**32) on the Compose "
            "of torch.utils.data.get_worker_info().dataset; albumentations ignores the global seeds"
        )
    return (
        "seed it in worker_init_fn from torch.utils.data.get_worker_info().seed, "
        "or draw from the global generators, which torch seeds for each worker"
    )


class HeldGenerators:
    """In a worker: the generators that the dataset holds when `worker_init_fn` is done."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._held: list[tuple[str, type, Any, Any, int]] = []
        self._last: dict[str, int] = {}
        self.look()

    def look(self) -> None:
        """Call it again for those that are made on first use."""
        for name, holder, value in holdings(self._dataset):
            if is_seeded_generator(value) and name not in self._last:
                state = _state(value)
                self._last[name] = _digest(state)
                self._held.append((name, type(holder), value, state, self._last[name]))

    def drawn(self) -> list[Drawn]:
        """Those that have moved since the last call."""
        moved = []
        for name, holder, generator, state, start in self._held:
            now = _state(generator)
            if (digest := _digest(now)) != self._last[name]:
                self._last[name] = digest
                moved.append(Drawn(name, holder.__name__, start, digest, _advice(holder), _continues(state, now)))
        return moved


def shared(drawn: dict[int, list[Drawn]]) -> Finding | None:
    for (first, ours), (second, theirs) in itertools.combinations(sorted(drawn.items()), 2):
        for one, other in itertools.product(ours, theirs):
            copies = (one.name, one.start) == (other.name, other.start)
            if copies and ((one.continued and other.continued) or one.now == other.now):
                problem = (
                    f"workers {first} and {second} draw the same random numbers: "
                    f"each has an identical copy of the generator that {one.holder} holds ({one.name})"
                )
                return Finding("shared-rng", problem, "warning", help=(one.advice,))
    return None
