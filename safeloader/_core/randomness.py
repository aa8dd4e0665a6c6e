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
    if isinstance(generator, np.random.Generator):
        restorers.callback(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    elif isinstance(generator, np.random.RandomState):
        restorers.callback(generator.set_state, generator.get_state(legacy=False))
    elif isinstance(generator, random.Random):
        restorers.callback(generator.setstate, generator.getstate())
    else:
        restorers.callback(generator.set_state, generator.get_state())
