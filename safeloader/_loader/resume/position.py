"""How far one epoch has come, and what its keys were drawn from. It outlives the epoch's iterator."""

from __future__ import annotations

import collections
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..._core.history import NOTHING
from .packing import Packed
from .saved import SavedState
from .sources import pack_states
from .streams import StreamProgress

Draw = tuple[int, int]  # a batch's place, and the checksum of the keys before it
_MOST_BATCHES_BACK = 2  # A trainer may have fetched one batch ahead of one whose step has raised.


class SamplerState(NamedTuple):
    """What a sampler's `state_dict` gave just before it drew the batch at `place`."""

    place: int
    checksum: int
    state: Packed


class Position:
    """The record of one epoch. It holds neither the sampler's iterator nor the workers."""

    def __init__(self) -> None:
        self.number = 0
        self.keys: Callable[[], Any] = NOTHING  # the `EpochKeys`, while the iterator lives
        self.is_counted = False
        self.has_ended = False
        self.is_disturbed = False  # True once another epoch has drawn from the same sampler
        self.drawn = 0  # batches, those that were only prefetched included

        # As of the last batch that the loop was given: the next draw, and those drawn that the loop has yet to get.
        self.mark: tuple[Draw, tuple[Draw, ...]] = ((0, 0), ())
        self.seen = 0
        self.left_out: Mapping[str, int] = {}
        self.on_error: Callable[[], None] = NOTHING  # called when a batch raises
        self.taken_back = 0  # batches, in a copy that `earlier_by` has made
        self.deliveries = 0  # batches that this epoch's iterator has given, so none from before a resume
        self.earlier_marks: collections.deque[Any] = collections.deque(maxlen=_MOST_BATCHES_BACK)  # each with `seen`

        self.at_iter: dict[str, Any] = {}  # the states of the generators
        self.at_first_draw: dict[str, Any] | None = None
        self.sampler_epochs: dict[str, int] = {}
        self.sampler_epochs_at_first_draw: dict[str, int] = {}  # A trainer may call `set_epoch` after `iter`.
        self.sampler_at_start: Packed = None
        self.sampler_states: list[SamplerState] = []
        self.sampler_keeps_place: bool | None = None
        self.stream: StreamProgress | None = None  # for an `IterableDataset`

    @property
    def given(self) -> int:
        """The number of batches that the loop has been given."""
        (place, _), waiting = self.mark
        return place - len(waiting)

    @property
    def is_running(self) -> bool:
        return not self.has_ended and self.keys() is not None

    def earlier_by(self, batches: int) -> Position:
        """Return this position as it was before the last `batches` were given."""
        batches = min(batches, len(self.earlier_marks))
        if not batches:
            return self
        earlier = copy.copy(self)
        earlier.mark, earlier.seen = self.earlier_marks[-batches]
        earlier.taken_back = batches
        return earlier

    def write_place(self, saved: SavedState) -> None:
        """Fill in which batches have been given."""
        (place, checksum), draws = self.mark
        waiting = dict(draws)
        while place - 1 in waiting:
            place -= 1
            checksum = waiting.pop(place)
        saved.batches = place
        saved.checksum = checksum
        saved.owed = sorted(waiting)

    def write_generators(self, saved: SavedState, present: Callable[[], dict[str, Any]]) -> None:
        """Fill in the generators' states. Before any draw, the first one will find the `present` ones."""
        saved.generators = self._packed_at_iter
        if self.at_first_draw is None:
            at_first_draw = pack_states(present())
        else:
            at_first_draw = self._packed_at_first_draw
        for name, state in at_first_draw.items():
            if state != saved.generators[name]:
                saved.generators_at_first_draw[name] = state

    @functools.cached_property
    def _packed_at_iter(self) -> dict[str, Packed]:
        return pack_states(self.at_iter)

    @functools.cached_property
    def _packed_at_first_draw(self) -> dict[str, Packed]:
        assert self.at_first_draw is not None
        return pack_states(self.at_first_draw)

    def sampler_state_before(self, place: int) -> SamplerState | None:
        """Return the latest of the sampler's states from which it can still draw the batch at `place`."""
        for state in reversed(self.sampler_states):
            if state.place <= place:
                return state
        return None
