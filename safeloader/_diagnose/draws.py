"""Noticing that a load draws random numbers."""

from __future__ import annotations

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
    else:
        return generator.getstate()
    parts = state["state"].values()
    return [part.tobytes() if isinstance(part, np.ndarray) else part for part in parts], state.get("has_uint32")


class DrawWatch:
    """Watches the global generators, and those of the user's that it is shown."""

    def __init__(self) -> None:
        self._generators: dict[int, Any] = {id(each): each for each in (random, np.random, torch.default_generator)}
        self._states = {key: _state_of(each) for key, each in self._generators.items()}
        self._has_read_entropy = False

    def watch(self, values: Iterable[Any]) -> None:
        """Watch the generators among these values too."""
        for value in values:
            if not issubclass(type(value), _GENERATORS) or id(value) in self._generators:
                continue
            if not isinstance(value, random.SystemRandom):
                self._states[id(value)] = _state_of(value)
                self._generators[id(value)] = value

    def note_entropy(self) -> None:
        """The load has asked the system for random bytes, as a new generator with no seed does."""
        self._has_read_entropy = True

    def has_drawn(self) -> bool:
        """True if there has been a draw since the last call."""
        states = {key: _state_of(each) for key, each in self._generators.items()}
        drawn = self._has_read_entropy or states != self._states
        self._states, self._has_read_entropy = states, False
        return drawn
