"""The iterator that stands between a loader's sampler and torch, and notes what a resume needs."""

from __future__ import annotations

import collections
import itertools
import time
import weakref
from collections.abc import Collection, Iterator
from typing import Any

from torch.utils.data import BatchSampler, SequentialSampler

from ..._workers.batch import MISSING
from .fit import number_of_batches
from .key_checksum import add_keys, add_range
from .packing import Packed
from .position import Draw, Position, SamplerState
from .sources import Sources, set_states, states_of

_KEYS_AT_ONCE = 4096  # while skipping
_CHEAP_SECONDS = 1e-4  # A sampler whose `state_dict` takes no longer is asked before every batch.
_WAIT_FOR_A_COSTLY_STATE = 100  # times as long as it took


class EpochKeys:
    """Gives the sampler's keys for one epoch, and keeps its `position` up to date."""

    def __init__(self, sampler: Any, sources: Sources, prefetches: bool, keeps_place: bool | None) -> None:
        self.sampler = sampler
        self.sources = sources
        self.position = Position()
        self.position.keys = weakref.ref(self)
        self.position.sampler_keeps_place = keeps_place
        self.place = 0  # of the next batch that is drawn
        self.checksum = 0
        self.sent: list[Draw] = []  # the batches that torch has taken, and the loop has not been given
        self.is_redrawn = False
        self.may_be_used_up = False  # True if the sampler has just loaded the state of an epoch's end

        self._iterator: Iterator[Any] = iter(())
        self._ready: collections.deque[tuple[Draw, Any]] = collections.deque()  # drawn by a resume, for torch
        self._is_untracked = False
        self._prefetches = prefetches
        self._next_question = 0.0
        self._states_after_redraw: dict[str, Any] | None = None
        self._borrowed_generators: dict[str, Any] = {}
        self._borrowed_states: dict[str, Any] = {}

    def open(self) -> None:
        """Call `iter` on the sampler. With workers torch does so twice, and uses the second iterator."""
        position = self.position
        position.at_iter = states_of(self.sources.generators)
        position.sampler_epochs = self.sources.epochs()
        position.sampler_at_start = self.sources.sampler_state()
        self._iterator = iter(self.sampler)

    def __iter__(self) -> EpochKeys:
        return self

    def __next__(self) -> Any:
        if self._is_untracked:
            return next(self._iterator)
        if self.is_redrawn:
            draw, keys = self._next_after_a_resume()
        else:
            draw = self.place, self.checksum
            keys = self._draw()
        self.sent.append(draw)
        return keys

    def settle(self, in_flight: int) -> None:
        """Note that the loop has been given all the batches that were sent, apart from the last `in_flight`."""
        sent = self.sent
        if in_flight:
            del sent[:-in_flight]
        else:
            sent.clear()
        waiting = tuple(sent)
        if self._ready:
            waiting += tuple(draw for draw, _ in self._ready)
        self.position.mark = (self.place, self.checksum), waiting

    def stop_tracking(self) -> None:
        """Just pass the keys on. Where nobody settles them, their record would grow for as long as the epoch lasts."""
        self._is_untracked = not self.is_redrawn

    # Drawing

    def _draw(self) -> Any:
        if self.position.at_first_draw is None:
            keys = self._draw_the_first()
        elif self.sources.stateful_sampler is None:
            keys = next(self._iterator)
        else:
            keys = self._ask_and_draw()
        self.place += 1
        self.position.drawn = self.place
        if self.position.stream is None:  # A stream's keys are all None.
            self.checksum = add_keys(self.checksum, keys)
        return keys

    def _note_the_first_draw(self) -> None:
        self.position.at_first_draw = states_of(self.sources.generators)
        self.position.sampler_epochs_at_first_draw = self.sources.epochs()

    def _draw_the_first(self) -> Any:
        self._note_the_first_draw()
        keys = next(self._iterator, MISSING)
        if keys is MISSING and self.may_be_used_up:
            self.may_be_used_up = False
            self.open()
            return self._draw_the_first()
        if keys is MISSING:
            raise StopIteration
        return keys

    def _ask_and_draw(self) -> Any:
        """Draw from a sampler that has a state, and keep the state from before: by the next checkpoint it is ahead."""
        position = self.position
        began = time.perf_counter()
        if position.sampler_states and not self._is_worth_asking(began):
            return next(self._iterator)
        state = self.sources.sampler_state()
        seconds = time.perf_counter() - began
        if seconds > _CHEAP_SECONDS:
            self._next_question = began + seconds * _WAIT_FOR_A_COSTLY_STATE
        keys = next(self._iterator)  # If the epoch is over, the state may be that of the next, and is not kept.
        if position.sampler_keeps_place is None:
            self._see_whether_it_moves(state)
        self._keep(SamplerState(self.place, self.checksum, state))
        return keys

    def _is_worth_asking(self, now: float) -> bool:
        if self.position.sampler_keeps_place is False:
            return False
        return self._prefetches and now >= self._next_question

    def _see_whether_it_moves(self, before: Packed) -> None:
        """Find out whether the sampler's state holds its place, or only a seed. The last draw may move either."""
        if self.sources.sampler_state() == before:
            self.position.sampler_keeps_place = False
        elif self.place + 1 != number_of_batches(self.sampler):
            self.position.sampler_keeps_place = True

    def _keep(self, state: SamplerState) -> None:
        """Add a state of the sampler, and forget those that are older than any checkpoint can need."""
        states = self.position.sampler_states
        states.append(state)
        (first_needed, _), waiting = self.position.mark
        if waiting:
            first_needed, _ = waiting[0]
        while len(states) > 1 and states[1].place < first_needed:
            del states[0]

    # Resuming

    def skip_to(self, place: int, owed: Collection[int]) -> None:
        """Draw the batches before `place`, and keep those that are `owed`. It stops early if the sampler runs out."""
        if not owed and place and self._is_stock_batching():
            self._skip_samples(place)
            return
        try:
            while self.place < place:
                if self.place in owed:
                    self.draw_ahead()
                else:
                    self._draw()
        except StopIteration:
            return

    def draw_ahead(self) -> None:
        """Draw a batch now, for torch to take later."""
        draw = self.place, self.checksum
        keys = self._draw()
        if type(keys) is list:
            keys = keys.copy()  # A sampler may reuse its list.
        self._ready.append((draw, keys))

    def drop_drawn(self, owed: Collection[int]) -> None:
        """Forget the batches that were drawn ahead, apart from those that are `owed`."""
        self._ready = collections.deque(
            ((place, checksum), keys) for (place, checksum), keys in self._ready if place in owed
        )

    def _is_stock_batching(self) -> bool:
        return type(self.sampler) is BatchSampler and self.sources.stateful_sampler is None

    def _skip_samples(self, place: int) -> None:
        """Skip in the sampler inside a stock `BatchSampler`. Making the batches would take several times as long."""
        self._note_the_first_draw()
        inner = self.sampler.sampler
        size = self.sampler.batch_size
        if type(inner) is SequentialSampler:
            skipped = min(place * size, len(inner))
            for start in range(0, skipped, _KEYS_AT_ONCE):
                self.checksum = add_range(self.checksum, start, min(start + _KEYS_AT_ONCE, skipped))
            rest = iter(range(skipped, len(inner)))
        else:
            rest = iter(inner)
            skipped = self._skip_keys(rest, place * size)
        self.place = -(-skipped // size)
        self._iterator = iter(BatchSampler(rest, size, self.sampler.drop_last))

    def _skip_keys(self, keys: Iterator[Any], most: int) -> int:
        skipped = 0
        while skipped < most:
            chunk = tuple(itertools.islice(keys, min(_KEYS_AT_ONCE, most - skipped)))
            if not chunk:
                break
            self.checksum = add_keys(self.checksum, chunk)
            skipped += len(chunk)
        return skipped

    def finish_redraw(self, borrowed: dict[str, Any]) -> None:
        """Keep the generators' states as the redraw has left them, since the rest of the epoch is drawn from those.

        `borrowed` are the global generators that the sampler may draw from again. The program gets its own back.
        """
        self.is_redrawn = True
        self._states_after_redraw = states_of(self.sources.own_generators)
        self._borrowed_generators = borrowed
        self._borrowed_states = states_of(borrowed)
        self.settle(0)

    def _next_after_a_resume(self) -> tuple[Draw, Any]:
        if self._states_after_redraw is not None:  # Meanwhile torch has drawn the workers' seed from `generator=`.
            set_states(self.sources.own_generators, self._states_after_redraw)
            self._states_after_redraw = None
        if self._ready:
            return self._ready.popleft()
        draw = self.place, self.checksum
        borrowed = self._borrowed_generators
        if not borrowed:
            return draw, self._draw()
        programs_states = states_of(borrowed)
        set_states(borrowed, self._borrowed_states)
        try:
            return draw, self._draw()
        finally:
            self._borrowed_states = states_of(borrowed)
            set_states(borrowed, programs_states)
