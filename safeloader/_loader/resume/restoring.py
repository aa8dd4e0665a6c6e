"""Going on from a saved state where no keys are drawn again: between two epochs, and in a stream."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ..._core.options import Options
from ..._core.text import error_text
from .fit import Shape
from .keys import EpochKeys
from .redraw import NOT_THIS_RANKS, is_shared, shared_generators
from .saved import SavedState
from .sources import SAMPLER_SEED, Sources
from .streams import StreamProgress


def restore_between_epochs(saved: SavedState, sources: Sources, rank: int, seeds: dict[str, int]) -> str | None:
    """Set what the next epoch is drawn from. Return what could not be restored, if anything."""
    try:
        sources.restore_generators(shared_generators(saved, saved.generators, rank, seeds))
        sources.restore_epochs(saved.sampler_epochs)
        if saved.sampler_at_start is not None and not is_shared(SAMPLER_SEED, saved, rank, seeds):
            return NOT_THIS_RANKS.format(saved.rank)
        sources.restore_sampler(saved.sampler_at_start)
    except Exception as error:  # The user's sampler may refuse the state, and a generator may be of another class.
        return f"the sampler could not be restored: {error_text(error)}"
    return None


def prepare_after_a_whole_epoch(keys: EpochKeys, loader: DataLoader[Any], saved: SavedState) -> None:
    """Have the epoch that follows a state from between two epochs be drawn as in an unbroken run."""
    keys.may_be_used_up = saved.sampler_at_start is not None
    is_a_stream = isinstance(loader.dataset, IterableDataset)
    if is_a_stream or not saved.epoch or not loader.persistent_workers or loader.generator is None:
        return
    # An unbroken run would have kept its workers, and so would draw no seed for them from `generator=`.
    keys.open()
    with contextlib.suppress(StopIteration):
        keys.draw_ahead()
    keys.finish_redraw({})


def resume_stream(
    loader: DataLoader[Any], saved: SavedState, shape: Shape, new_keys: Callable[[], EpochKeys], options: Options
) -> tuple[EpochKeys | None, str | None]:
    """Return the keys of the rest of a stream's epoch, or None, and why the state does not fit. The fetchers skip."""
    if not saved.batches:
        return None, None
    stream = StreamProgress(loader)
    misfit = stream.go_on_from(saved, shape, is_checked=options.mode != "off")
    if stream.start is None:
        return None, misfit
    loader._iterator = None  # A worker is told where to begin only when it is started.
    keys = new_keys()
    keys.open()
    keys.place = saved.batches
    keys.finish_redraw({})
    keys.position.stream = stream
    return keys, misfit
