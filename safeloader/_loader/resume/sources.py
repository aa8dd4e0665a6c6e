"""What a loader's samplers draw their keys from: random generators, `set_epoch`, and a state of their own."""

from __future__ import annotations

import random
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Sampler

from ..._core.randomness import is_seeded_generator, set_state, state_of
from ..._core.user_code import may_fail
from ..._workers.stream import is_stateful
from ..trainers import samplers_of
from .packing import Packed, pack, unpack

GLOBAL_GENERATORS: dict[str, Any] = {"random": random, "numpy": np.random, "torch": torch.default_generator}

# Two names in `seeds`, beside those of the loader's own generators.
PROGRAM_SEED = "initial_seed"
SAMPLER_SEED = "sampler_state"

_MOST_SAMPLERS = 64


class Sources:
    """The sources of one loader. Each is named by its path from the loader, which is the same in a new process."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.samplers = dict(_named_samplers(loader))
        self.own_generators: dict[str, Any] = {}
        if loader.generator is not None:
            self.own_generators["generator"] = loader.generator
        for path, sampler in self.samplers.items():
            for name, value in _attributes(sampler).items():
                if _can_be_saved(value) and not self._has_generator(value):
                    self.own_generators[f"{path}.{name}"] = value
        self.generators = GLOBAL_GENERATORS | self.own_generators
        self.stateful_sampler: Any = next(filter(is_stateful, self.samplers.values()), None)

    def _has_generator(self, generator: Any) -> bool:
        return any(generator is known for known in self.own_generators.values())

    def seeds(self) -> dict[str, int]:
        """Return a checksum of each source. Ranks that have seeded one alike get the same.

        Python and NumPy do not remember their seeds, so torch's stands for all the global generators.
        """
        states = pack_states(states_of(self.own_generators))
        states[PROGRAM_SEED] = torch.initial_seed()
        sampler_state = unpack(self.sampler_state())
        if isinstance(sampler_state, dict):
            sampler_state.pop("epoch", None)  # A program may call `set_epoch` before it loads a state.
        if sampler_state is not None:
            states[SAMPLER_SEED] = pack(sampler_state)
        return {name: zlib.crc32(repr(state).encode()) for name, state in states.items()}

    def restore_generators(self, states: Mapping[str, Packed]) -> None:
        """Set those of the generators that have a state here."""
        for name, state in states.items():
            if name in self.generators:
                set_state(self.generators[name], unpack(state))

    def epochs(self) -> dict[str, int]:
        """Return the number that `set_epoch` has given to each sampler."""
        epochs = {}
        for path, sampler in self.samplers.items():
            epoch = _attributes(sampler).get("epoch")
            if isinstance(epoch, (int, np.integer)):
                epochs[path] = int(epoch)
        return epochs

    def restore_epochs(self, epochs: Mapping[str, int]) -> None:
        for path, present in self.epochs().items():
            epoch = epochs.get(path, present)
            if epoch == present:
                continue
            sampler = self.samplers[path]
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            else:
                sampler.epoch = epoch

    def sampler_state(self) -> Packed:
        """Return what the sampler's own `state_dict` gives, or None if there is nothing that can be saved."""
        if self.stateful_sampler is None:
            return None
        with may_fail():  # The user's `state_dict` may raise, or hold any object. The checksum then shows a misfit.
            return pack(self.stateful_sampler.state_dict())
        return None

    def restore_sampler(self, state: Packed) -> None:
        if self.stateful_sampler is not None and state is not None:
            self.stateful_sampler.load_state_dict(unpack(state))


def states_of(generators: Mapping[str, Any]) -> dict[str, Any]:
    """Return the present state of each generator."""
    return {name: state_of(generator) for name, generator in generators.items()}


def set_states(generators: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    """Put the generators back to what `states_of` returned."""
    for name, generator in generators.items():
        set_state(generator, states[name])


def pack_states(states: Mapping[str, Any]) -> dict[str, Packed]:
    return {name: pack(state) for name, state in states.items()}


def _can_be_saved(value: Any) -> bool:
    if is_seeded_generator(value):
        with may_fail():  # The user's subclass of a generator may have no state to give.
            state_of(value)
            return True
    return False


def _attributes(value: Any) -> Mapping[str, Any]:
    return getattr(value, "__dict__", {})


def _named_samplers(loader: DataLoader[Any]) -> Iterator[tuple[str, Any]]:
    """Yield the loader's samplers, outermost first, and then any others that those hold."""
    found = [(f"sampler{depth}", sampler) for depth, sampler in enumerate(samplers_of(loader))]
    known = {id(sampler) for _, sampler in found}
    known.add(id(loader.dataset))
    for path, sampler in found:  # The list grows as it is read.
        yield path, sampler
        for name, held in _held_samplers(sampler):
            if id(held) not in known and len(found) < _MOST_SAMPLERS:
                known.add(id(held))
                found.append((f"{path}.{name}", held))


def _held_samplers(sampler: Any) -> Iterator[tuple[str, Any]]:
    for name, value in _attributes(sampler).items():
        if isinstance(value, Sampler):
            yield name, value
        elif type(value) in (list, tuple):
            for number, item in enumerate(value[:_MOST_SAMPLERS]):
                if isinstance(item, Sampler):
                    yield f"{name}{number}", item
        elif name == "dataset" and "_sampler" in _attributes(value):  # Lightning's DistributedSamplerWrapper
            yield name, value._sampler
