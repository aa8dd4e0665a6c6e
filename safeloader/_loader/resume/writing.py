"""Filling in a saved state from where a loader is: in an epoch, or between two."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from .position import Position, SamplerState
from .saved import SavedState
from .sources import Sources, pack_states, states_of


def write_between_epochs(saved: SavedState, sources: Sources, last: Position | None) -> None:
    """Fill in what the next epoch will be drawn from. The global generators are the program's to save."""
    saved.generators = pack_states(states_of(sources.own_generators))
    saved.sampler_at_start = sources.sampler_state()
    if last is None:
        return
    saved.sampler_keeps_place = last.sampler_keeps_place
    if last.sampler_keeps_place and last.given < (saved.length or 0):  # It would skip as much of the next epoch.
        saved.sampler_at_start = None
    for name, epoch in sources.epochs().items():
        if epoch != last.sampler_epochs.get(name):  # It has been moved on since, so the program may not do so again.
            saved.sampler_epochs[name] = epoch


def write_in_epoch(saved: SavedState, loader: DataLoader[Any], position: Position) -> None:
    """Fill in the place in an epoch that is running, or that the loop has left early."""
    saved.epoch = position.number
    saved.in_epoch = True
    saved.is_counted = position.is_counted
    saved.seen = position.seen
    saved.left_out = dict(position.left_out)
    if not position.is_counted:
        return
    position.write_place(saved)
    if position.stream is not None:
        position.stream.write(saved, position.taken_back)
    position.write_generators(saved, lambda: states_of(Sources(loader).generators))
    saved.sampler_epochs = position.sampler_epochs
    saved.sampler_epochs_at_first_draw = position.sampler_epochs_at_first_draw
    if position.at_first_draw is None:
        saved.sampler_epochs_at_first_draw = Sources(loader).epochs()
    if position.sampler_at_start is not None:
        _write_sampler(saved, loader, position)


def _write_sampler(saved: SavedState, loader: DataLoader[Any], position: Position) -> None:
    """Fill in a state of the sampler's own from which it can draw the first batch that is still to come."""
    saved.sampler_keeps_place = position.sampler_keeps_place
    later = position.sampler_state_before(min(saved.owed, default=saved.batches))
    # After its last batch the sampler may have gone on to the next epoch, and a later iterator moves it too.
    has_more = saved.length is not None and 0 < saved.batches < saved.length
    if has_more and position.drawn == saved.batches and not saved.owed and not position.is_disturbed:
        later = SamplerState(saved.batches, saved.checksum, Sources(loader).sampler_state())
    saved.sampler_at_start = position.sampler_at_start
    if saved.ranks > 1:  # With a batch to draw again, another rank can see whether the state would give it these keys.
        later = position.sampler_state_before(min(saved.owed, default=saved.batches - 1)) or later
    if later is not None:
        saved.sampler_later_place, saved.sampler_later_checksum, saved.sampler_later = later
