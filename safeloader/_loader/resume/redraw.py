"""Drawing a saved epoch's keys again, up to the first batch that the loop had not been given."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from ..._core.text import error_text
from ..._core.user_code import may_fail
from .fit import Shape, misfit_in_length
from .keys import EpochKeys
from .packing import Packed
from .position import SamplerState
from .saved import SavedState
from .sources import GLOBAL_GENERATORS, PROGRAM_SEED, SAMPLER_SEED, Sources, pack_states, set_states, states_of

NOT_THIS_RANKS = (
    "the state is rank {}'s, and this rank's order may come from another seed or sampler state; "
    "save a state on each rank"
)


class Redrawn(NamedTuple):
    """The keys with which the epoch goes on, or None if it begins anew, and what did not fit."""

    keys: EpochKeys | None
    misfit: str | None = None


def is_shared(name: str, saved: SavedState, rank: int, seeds: Mapping[str, int]) -> bool:
    """Return True if what the state says of this source holds for this rank too, as both began with the same."""
    return rank == saved.rank or saved.seeds.get(name) == seeds.get(name)


def shared_generators(
    saved: SavedState, states: Mapping[str, Packed], rank: int, seeds: Mapping[str, int]
) -> dict[str, Packed]:
    """Return those of the saved states that hold for this rank. A generator that is seeded by rank keeps its own."""
    return {name: state for name, state in states.items() if is_shared(name, saved, rank, seeds)}


class Redraw:
    """One resume in mid-epoch. The global generators are left as they were found."""

    def __init__(
        self,
        saved: SavedState,
        shape: Shape,
        sources: Sources,
        seeds: Mapping[str, int],
        new_keys: Callable[[], EpochKeys],
    ) -> None:
        self._saved = saved
        self._shape = shape
        self._sources = sources
        self._seeds = seeds
        self._new_keys = new_keys
        self._is_the_saver = saved.rank == shape.rank
        self._present_generators = states_of(sources.generators)
        self._present_sampler = sources.sampler_state()
        self._moved: set[str] = set()  # the generators that the latest attempt has drawn from

    def run(self) -> Redrawn:
        try:
            if self._is_the_saver:
                return self._on_the_saver()
            return self._on_another_rank()
        except Exception as error:  # The user's sampler may refuse the state, and a generator may be of another class.
            return self._give_up(f"the sampler could not be restored: {error_text(error)}")
        finally:
            set_states(GLOBAL_GENERATORS, self._present_generators)

    def _on_the_saver(self) -> Redrawn:
        saved = self._saved
        owed = set(saved.owed)
        keeps_all = self._shape.ranks == 1 and self._is_read_only_once()
        to_keep: Collection[int] = owed
        if keeps_all:  # If its keys turn out to be others, the epoch that begins anew needs them.
            to_keep = range(saved.batches)
        for start in self._starts():
            keys = self._skip(start, to_keep)
            if (keys.place, keys.checksum) == (saved.batches, saved.checksum):
                keys.drop_drawn(owed)
                return Redrawn(self._finish(keys), misfit_in_length(saved, self._shape))
        misfit = misfit_in_length(saved, self._shape)
        if misfit is None:
            misfit = f"the sampler ({self._sampler_name()}) cannot be drawn again: it now gives other indices"
        if self._shape.ranks > 1 or keeps_all:
            return Redrawn(self._finish(keys), misfit)
        return self._give_up(misfit)

    def _is_read_only_once(self) -> bool:
        if self._sources.stateful_sampler is not None:
            return False
        return any(isinstance(sampler, Iterator) for sampler in self._sources.samplers.values())

    def _on_another_rank(self) -> Redrawn:
        """Resume from the state of another rank, whose checksum can only show that both would draw the same keys."""
        saved = self._saved
        misfit = NOT_THIS_RANKS.format(saved.rank)
        if not is_shared(SAMPLER_SEED, saved, self._shape.rank, self._seeds):
            return Redrawn(self._finish(self._skip_in_own_order()), misfit)
        start = self._starts()[0]
        keys = self._skip(start, set(saved.owed))
        is_the_savers_order = saved.batches > start.place and keys.checksum == saved.checksum
        if is_the_savers_order and (self._moved or start.state is not None):
            own_keys = self._skip_in_own_order()
            if own_keys.checksum == saved.checksum:  # The ranks read the same samples in any case.
                return Redrawn(self._finish(own_keys))
            return Redrawn(self._finish(own_keys), misfit)
        trusted = set(self._shared(saved.generators))
        if not is_shared(PROGRAM_SEED, saved, self._shape.rank, self._seeds):
            trusted -= GLOBAL_GENERATORS.keys()
        if self._moved - trusted and saved.batches:
            return Redrawn(self._finish(keys), misfit)
        return Redrawn(self._finish(keys))

    def _give_up(self, misfit: str) -> Redrawn:
        """Put back what the attempts have changed. Other ranks cannot tell, so among several this one skips too."""
        with may_fail():  # The user's sampler may go on raising. If it does so in the epoch, the user sees that.
            if self._shape.ranks > 1:
                return Redrawn(self._finish(self._skip_in_own_order()), misfit)
            self._put_back()
        return Redrawn(None, misfit)

    def _starts(self) -> list[SamplerState]:
        """Return the ways to start the sampler, the likeliest first. There are several only if it has a state."""
        saved = self._saved
        from_the_start = SamplerState(0, 0, saved.sampler_at_start)
        if saved.sampler_later is None or self._sources.stateful_sampler is None:
            return [from_the_start]
        from_its_place = SamplerState(saved.sampler_later_place, saved.sampler_later_checksum, saved.sampler_later)
        from_its_seed = SamplerState(0, 0, saved.sampler_later)  # It may choose its seed as the epoch begins.
        if saved.sampler_keeps_place:
            return [from_its_place]
        if saved.sampler_keeps_place is None:
            return [from_the_start, from_its_seed, from_its_place]
        return [from_the_start, from_its_seed]

    def _shared(self, states: Mapping[str, Packed]) -> dict[str, Packed]:
        shared = shared_generators(self._saved, states, self._shape.rank, self._seeds)
        if self._shape.ranks > 1 and not self._saved.batches:  # No checksum shows whether the ranks shared these.
            return {name: state for name, state in shared.items() if name not in GLOBAL_GENERATORS}
        return shared

    def _skip(self, start: SamplerState, to_keep: Collection[int]) -> EpochKeys:
        """Start the sampler as the saved epoch did, and skip to the saved place but for the batches `to_keep`."""
        saved = self._saved
        sources = self._sources
        sources.restore_generators(self._shared(saved.generators))
        sources.restore_epochs(saved.sampler_epochs)
        sources.restore_sampler(start.state)
        keys = self._new_keys()
        keys.place = start.place
        keys.checksum = start.checksum
        keys.may_be_used_up = start.state is not None and not start.place
        self._moved = set()
        with self._noting_draws():
            keys.open()
        if start.place:
            keys.position.sampler_at_start = saved.sampler_at_start
            keys.position.sampler_states.append(start)
        sources.restore_generators(self._shared(saved.generators_at_first_draw))
        sources.restore_epochs(saved.sampler_epochs_at_first_draw)
        with self._noting_draws():
            keys.skip_to(saved.batches, to_keep)
        return keys

    def _skip_in_own_order(self) -> EpochKeys:
        """Skip as many batches as the state says, of the order that this rank would draw without it."""
        self._put_back()
        keys = self._new_keys()
        keys.open()
        keys.skip_to(self._saved.batches, self._saved.owed)
        return keys

    def _put_back(self) -> None:
        set_states(self._sources.generators, self._present_generators)
        self._sources.restore_sampler(self._present_sampler)
        self._sources.restore_epochs(self._saved.sampler_epochs | self._saved.sampler_epochs_at_first_draw)

    @contextlib.contextmanager
    def _noting_draws(self) -> Iterator[None]:
        before = pack_states(states_of(self._sources.generators))
        yield
        after = pack_states(states_of(self._sources.generators))
        self._moved.update(name for name in before if before[name] != after[name])

    def _finish(self, keys: EpochKeys) -> EpochKeys:
        """Make sure that the sampler has begun under the saved random state, and hand its keys over."""
        if keys.position.at_first_draw is None:
            with self._noting_draws(), contextlib.suppress(StopIteration):
                keys.draw_ahead()
        borrowed = {}
        if not self._draws_only_at_the_start():
            borrowed = {name: each for name, each in GLOBAL_GENERATORS.items() if name in self._moved}
        keys.finish_redraw(borrowed)
        return keys

    def _draws_only_at_the_start(self) -> bool:
        """Return True for torch's own samplers, which use a global generator only before their first key."""
        return all(type(each).__module__.startswith("torch.") for each in self._sources.samplers.values())

    def _sampler_name(self) -> str:
        names = [type(sampler).__name__ for sampler in self._sources.samplers.values()]
        if len(names) > 1 and names[0] == "BatchSampler":
            return names[1]
        return names[0]
