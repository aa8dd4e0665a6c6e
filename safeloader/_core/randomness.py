"""The random state, which no check may disturb: the global generators, and those that a dataset holds."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .datasets import holdings

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)


class RandomState:
    """A snapshot of Python's, NumPy's and torch's global generators."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state()
        self._torch = torch.get_rng_state()

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)


def is_seeded_generator(value: Any) -> bool:
    """Return True for a generator that has a state, so that a copy of it would repeat its draws."""
    return issubclass(type(value), _GENERATORS) and not isinstance(value, random.SystemRandom)


@contextlib.contextmanager
def random_state_kept(holder: Any = None) -> Iterator[None]:
    """Put the global generators back after the block, and those that `holder`, such as a dataset, holds."""
    with contextlib.ExitStack() as restorers:
        restorers.callback(RandomState().restore)
        for _, _, value in holdings(holder):
            if is_seeded_generator(value):
                restore_at_exit(restorers, value)
        yield


def restore_at_exit(restorers: contextlib.ExitStack, generator: Any) -> None:
    """Have `restorers` put a seeded generator back to the state that it has now."""
    restorers.callback(set_state, generator, state_of(generator))


def state_of(generator: Any) -> Any:
    """Return the state of a seeded generator, or of the module `random` or `np.random`."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    """Put a generator back to what `state_of` returned."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)
