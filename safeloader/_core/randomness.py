"""The global random state, which no check may disturb."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


class RandomState:
    """A snapshot of Python's, NumPy's and torch's global generators."""

    def __init__(self) -> None:
        self._states = random.getstate(), np.random.get_state(), torch.get_rng_state()

    def restore(self) -> None:
        random.setstate(self._states[0])
        np.random.set_state(self._states[1])
        torch.set_rng_state(self._states[2])


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    state = RandomState()
    try:
        yield
    finally:
        state.restore()
