"""`shared-rng`: torch reseeds the global generators in each worker, but not those that a dataset holds."""

from __future__ import annotations

import dataclasses
import itertools
import pickle
import random
import zlib
from typing import Any

import numpy as np
import torch

from .._core.datasets import holdings
from .._core.faults import Fault, new_fault
from .._core.randomness import is_seeded_generator
from .evidence import UsedGenerator, WorkerEvidence

Generator = torch.Generator | random.Random | np.random.Generator | np.random.RandomState
State = dict[str, Any]  # In the form of a NumPy bit generator's state, or with "seed" and "bytes" for torch.

_MOST_DRAWS = 1 << 18  # How far a generator is run on from its first state, in search of its present one.
_ADVICE = (
    "seed it in worker_init_fn from torch.utils.data.get_worker_info().seed, "
    "or draw from the global generators, which torch seeds for each worker"
)
_ADVICE_FOR_ALBUMENTATIONS = (
    "in worker_init_fn, call set_random_seed(torch.initial_seed() % 2**32) on the Compose "
    "of torch.utils.data.get_worker_info().dataset; albumentations ignores the global seeds"
)


def shared_generators(evidence: WorkerEvidence) -> list[Fault]:
    """Return a fault for the first two workers that draw from identical copies of one generator."""
    for (first, ours), (second, theirs) in itertools.combinations(sorted(evidence.used_generators.items()), 2):
        for one, other in itertools.product(ours, theirs):
            if _draw_the_same_numbers(one, other):
                problem = (
                    f"workers {first} and {second} draw the same random numbers: "
                    f"each has an identical copy of the generator that {one.holder} holds ({one.name})"
                )
                return [new_fault(problem, one.advice)]
    return []


def _draw_the_same_numbers(one: UsedGenerator, other: UsedGenerator) -> bool:
    """Return True if two generators began as copies, and have not been set apart by a new seed since."""
    if one.name != other.name or one.first_state != other.first_state:
        return False
    if one.was_not_reseeded and other.was_not_reseeded:
        return True
    return one.present_state == other.present_state


@dataclasses.dataclass
class _Watched:
    """One generator, with the states in which it has been seen."""

    generator: Generator
    holder: type
    first_state: State
    first_checksum: int
    last_checksum: int


class HeldGenerators:
    """Watches, in a worker, the generators that the dataset holds when `worker_init_fn` is done."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._watched: dict[str, _Watched] = {}
        self.find_new()

    def find_new(self) -> None:
        """Start to watch each generator of the dataset that is not watched yet."""
        for name, holder, value in holdings(self._dataset):
            if is_seeded_generator(value) and name not in self._watched:
                state = _state_of(value)
                checksum = _checksum(state)
                self._watched[name] = _Watched(value, type(holder), state, checksum, checksum)

    def used_since_last_call(self) -> list[UsedGenerator]:
        """Return the generators whose state has changed since the last call."""
        used = []
        for name, watched in self._watched.items():
            state = _state_of(watched.generator)
            checksum = _checksum(state)
            if checksum == watched.last_checksum:
                continue
            watched.last_checksum = checksum
            used.append(
                UsedGenerator(
                    name,
                    watched.holder.__name__,
                    first_state=watched.first_checksum,
                    present_state=checksum,
                    was_not_reseeded=_leads_to(watched.first_state, state),
                    advice=_advice_for(watched.holder),
                )
            )
        return used


def _state_of(generator: Generator) -> State:
    """Return a generator's state. That of Python's is put in NumPy's form, so that NumPy can run on from it."""
    if isinstance(generator, torch.Generator):
        return {"seed": generator.initial_seed(), "bytes": generator.get_state().numpy().tobytes()}
    if isinstance(generator, random.Random):
        *key, place = generator.getstate()[1]
        return {"bit_generator": "MT19937", "state": {"key": np.array(key, np.uint32), "pos": place}}
    if isinstance(generator, np.random.RandomState):
        return dict(generator.get_state(legacy=False))
    return dict(generator.bit_generator.state)


def _checksum(state: State) -> int:
    return zlib.crc32(pickle.dumps(state))


def _leads_to(first: State, present: State) -> bool:
    """Return True if a generator surely got from the first state to the present one by draws alone."""
    if "seed" in first:
        return bool(first["seed"] == present["seed"])
    try:
        return _next_draws(present, 4) in _next_draws(first, _MOST_DRAWS)
    except (AttributeError, TypeError, ValueError):  # NumPy cannot run a bit generator from another package.
        return False


def _next_draws(state: State, number: int) -> bytes:
    """Return the raw numbers that a generator in this state would give next."""
    bit_generator = getattr(np.random, state["bit_generator"])(0)
    bit_generator.state = state
    return bytes(bit_generator.random_raw(number).tobytes())


def _advice_for(holder: type) -> str:
    """Return how to seed the generator that an object of this class holds."""
    if any(cls.__module__.startswith("albumentations") for cls in holder.__mro__):
        return _ADVICE_FOR_ALBUMENTATIONS
    return _ADVICE
