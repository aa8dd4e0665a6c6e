"""A loader's progress through its run: what `state_dict` reads, and `load_state_dict` sets for the next epoch."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ..._checks.resume import cannot_resume, resume_used_up, state_loaded_too_late, state_not_used
from ..._core.errors import warn
from ..._core.findings import Finding
from ..._core.history import NOTHING
from ..._core.options import Options
from ..state import LoaderState
from ..trainers import EpochStart, start_of
from .counting import count_batches
from .fit import Shape, misfit_for_all_ranks, shape_of
from .keys import EpochKeys
from .position import Position
from .redraw import Redraw
from .restoring import prepare_after_a_whole_epoch, restore_between_epochs, resume_stream
from .saved import SavedState, read_state
from .sources import Sources
from .streams import StreamProgress
from .streams_off import follow_unchecked
from .trainers import (
    LoopPlace,
    has_no_use_for_a_state,
    is_called_by_lightning,
    lightning_place,
    refresh_accelerates_state,
    restorer_of_accelerates_state,
    state_before_this_round,
    synchronized_generator,
)
from .writing import write_between_epochs, write_in_epoch


class TrackedSampler:
    """Stands for a loader's sampler in torch's iterator, and gives it the keys of the epoch that is starting."""

    def __init__(self, sampler: Any, progress: Progress) -> None:
        self.tracked = sampler
        self._progress = progress

    def __iter__(self) -> Iterator[Any]:
        keys = self._progress.starting
        if keys is None:
            untracked: Iterator[Any] = iter(self.tracked)
            return untracked
        if not keys.is_redrawn:
            keys.open()
        return keys

    def __len__(self) -> int:
        return len(self.tracked)

    def __getattr__(self, name: str) -> Any:
        if name == "tracked":  # A copy that is being made has no attributes yet.
            raise AttributeError(name)
        return getattr(self.tracked, name)


class Progress:
    """The epochs of one loader. It keeps neither the loader nor an iterator alive."""

    def __init__(self) -> None:
        self.starting: EpochKeys | None = None  # while torch sets an epoch up
        self._loaded: SavedState | None = None  # until the loop has gone on from it
        self._latest: Position | None = None  # the epoch that has begun, or given a batch, last
        self._interrupted: Position | None = None  # the one that was running when a later one began
        self._seeds: dict[str, int] | None = None
        self._shape: Shape | None = None  # as of the latest epoch
        self._resumed: Position | None = None  # the epoch that went on from a state, until the next one begins
        self._resumed_length: int | None = None  # in batches
        self._is_loaded_by_lightning = False  # It takes no look at a batch, and may end an epoch after any.
        self._warn: Callable[[Finding], None] = warn  # `load` binds it to the loader's journal

    # Running an epoch

    def begin_epoch(
        self, loader: DataLoader[Any], sampler: Any, state: LoaderState, options: Options, begin: Callable[[], Any]
    ) -> Any:
        """Return the iterator that `begin` makes, which goes on from the loaded state if there is one."""
        sources = self._sources_of(loader)
        self._warn_if_the_resume_was_a_look()
        if state.resuming_loader() is loader:
            state.resuming_loader = NOTHING
        keeps_place = None
        if self._loaded is not None:
            keeps_place = self._loaded.sampler_keeps_place
        elif self._latest is not None:
            keeps_place = self._latest.sampler_keeps_place
        new_keys = functools.partial(EpochKeys, sampler, sources, loader.num_workers > 0, keeps_place)

        keys = None
        if self._loaded is not None and self._loaded.in_epoch:
            keys = self._resume(loader, sources, new_keys, state, options)
        if keys is None:
            keys = new_keys()
            if self._loaded is not None:
                prepare_after_a_whole_epoch(keys, loader, self._loaded)
        if keys.position.stream is None and isinstance(loader.dataset, IterableDataset):
            keys.position.stream = StreamProgress(loader)
        state.stream = keys.position.stream
        epochs_before = state.epochs_begun
        self.starting = keys
        try:
            iterator = begin()
        finally:
            self.starting = None
            unchecked_stream = state.stream  # A checked iterator has taken it.
            state.stream = None
        if unchecked_stream is not None:
            follow_unchecked(iterator, unchecked_stream)

        if state.epochs_begun == epochs_before:  # No recorder has numbered it, as the checks are off.
            state.next_epoch(start_of(loader))
        position = keys.position
        position.number = state.latest_epoch
        position.is_counted = count_batches(iterator, keys, self._note_latest)
        if not position.is_counted:
            keys.stop_tracking()
            self._loaded = None
        self._shape = None
        self._make_latest(position)
        return iterator

    def _warn_if_the_resume_was_a_look(self) -> None:
        """Warn if the resumed epoch was left after a single batch. Only the program knows whether it meant that."""
        resumed = self._resumed
        self._resumed = None
        if resumed is None or self._is_loaded_by_lightning or resumed.has_ended or resumed.deliveries != 1:
            return
        if resumed.given != self._resumed_length:
            self._warn(resume_used_up(resumed.number))

    def placed(self, start: EpochStart) -> EpochStart:
        """Return the start of the epoch that is being set up, moved to its saved place if it is a resumed one."""
        if self.starting is None or self._loaded is None or not self._loaded.in_epoch:
            return start
        position = self.starting.position
        return start._replace(
            epoch=position.number, batch=position.given, resumed=True, seen=position.seen, left_out=position.left_out
        )

    def give_way(self, loader: DataLoader[Any], state: LoaderState, options: Options, copy_skips: bool) -> None:
        """Drop the loaded state, since a trainer's copy of the loader has begun the epoch that it was meant for.

        Otherwise it would shorten a later epoch. If the copy skips batches by itself, the run has resumed as it should.
        """
        saved = self._loaded
        self._loaded = None
        state.resuming_loader = NOTHING
        if saved is not None and not copy_skips:
            state.journal.warn_once(state_not_used(saved.epoch), options, key=object())
        unknown = SavedState(epoch=state.coming_epoch, in_epoch=True, is_counted=False)
        refresh_accelerates_state(loader, unknown.as_dict())

    def _note_latest(self, position: Position) -> None:
        """Note that this epoch has given a batch, or has ended."""
        if position is self._latest:
            self._loaded = None
            return
        unused = self._loaded
        if unused is not None and position.has_ended:  # An older epoch may run out after the program has loaded it.
            return
        self._make_latest(position)
        if unused is not None:  # If it were kept, it would shorten a later epoch, and every checkpoint would repeat it.
            self._loaded = None
            self._warn(state_loaded_too_late(unused.epoch))

    def _make_latest(self, position: Position) -> None:
        if self._latest is not None:
            self._latest.is_disturbed = True
        self._interrupted = self._current()
        self._latest = position

    def _current(self) -> Position | None:
        """Return the epoch that the training loop is in. That is the latest, unless it was a look from inside another.

        An iterator that is still open after a single batch is itself taken for such a look.
        """
        latest = self._latest
        outer = self._interrupted
        if latest is None or outer is None or latest.is_running or not outer.is_running or outer.given <= 1:
            return latest
        if latest.has_ended or latest.given <= outer.given:
            return outer
        return latest

    def _sources_of(self, loader: DataLoader[Any]) -> Sources:
        sources = Sources(loader)
        if self._seeds is None:
            self._seeds = sources.seeds()
            for name, generator in sources.own_generators.items():
                if generator is synchronized_generator(loader):
                    self._seeds[name] = 0  # Its seed may differ by rank, but its state in an epoch does not.
        return sources

    # Saving

    def save(self, loader: DataLoader[Any], state: LoaderState, options: Options) -> dict[str, Any]:
        """Return the loader's state, as a new dict of plain data."""
        if self._loaded is not None:
            return self._loaded.as_dict()
        position = self._current()
        if position is not None:
            kept = state_before_this_round(loader, position.deliveries)
            if kept is not None:
                return kept
            if position.deliveries:
                position.on_error = restorer_of_accelerates_state(loader)
        if self._shape is None or self._latest is None:
            self._shape = shape_of(loader)
        shape = self._shape
        saved = SavedState(rank=shape.rank, ranks=shape.ranks, batch_size=shape.batch_size)
        saved.dataset_length = shape.dataset_length
        saved.length = shape.length
        self._write_position(saved, loader, state, position, options)
        saved.seeds = self._seeds or {}
        return saved.as_dict()

    def _write_position(
        self,
        saved: SavedState,
        loader: DataLoader[Any],
        state: LoaderState,
        position: Position | None,
        options: Options,
    ) -> None:
        """Fill in where the training loop is to go on."""
        if _is_a_copy_in_its_epoch(state, position):
            saved.epoch = state.latest_epoch
            saved.in_epoch = True
            saved.is_counted = False
            return
        saved.epoch = state.coming_epoch
        if position is None:
            write_between_epochs(saved, self._sources_of(loader), None)
            return
        say = functools.partial(state.journal.warn_once, options=options)
        place = lightning_place(position.deliveries, say) or LoopPlace(is_over=position.has_ended)
        if not place.is_over:
            write_in_epoch(saved, loader, position.earlier_by(place.batches_back))
            return
        if place.leaves_an_iterator_unused:  # That one takes this epoch's number.
            saved.epoch = position.number
        write_between_epochs(saved, self._sources_of(loader), position)

    # Resuming

    def load(self, loader: DataLoader[Any], given: Any, state: LoaderState, options: Options) -> None:
        """Have the next epoch go on from a state. One from between two epochs takes effect before any `set_epoch`."""
        saved = read_state(given)
        self._warn = functools.partial(state.journal.warn_once, options=options)
        if has_no_use_for_a_state(loader, self._warn):
            return
        refresh_accelerates_state(loader, saved.as_dict())
        sources = self._sources_of(loader)
        self._loaded = saved
        self._latest = None
        self._interrupted = None
        self._resumed = None
        self._is_loaded_by_lightning = is_called_by_lightning()
        state.go_on_from(saved.epoch)
        state.resuming_loader = NOTHING
        if saved.in_epoch:
            state.resuming_loader = weakref.ref(loader)
            return
        misfit = restore_between_epochs(saved, sources, shape_of(loader).rank, self._seeds or {})
        if misfit is not None:
            state.journal.warn_once(cannot_resume(misfit, saved.epoch, 0, skips=False), options, key=object())

    def _resume(
        self,
        loader: DataLoader[Any],
        sources: Sources,
        new_keys: Callable[[], EpochKeys],
        state: LoaderState,
        options: Options,
    ) -> EpochKeys | None:
        """Return the keys of the rest of the saved epoch, or None if it begins anew. Warn if the state does not fit."""
        saved = self._loaded
        assert saved is not None
        shape = shape_of(loader)
        misfit = misfit_for_all_ranks(saved, shape)
        if misfit is None and isinstance(loader.dataset, IterableDataset):
            keys, misfit = resume_stream(loader, saved, shape, new_keys, options)
        elif misfit is None:
            keys, misfit = Redraw(saved, shape, sources, self._seeds or {}, new_keys).run()
        else:
            sources.restore_epochs(saved.sampler_epochs | saved.sampler_epochs_at_first_draw)
            keys = None

        state.go_on_from(saved.epoch, start_of(loader).epoch)
        if keys is None:
            self._loaded = None
        else:
            keys.position.number = saved.epoch
        skips = keys is not None and keys.position.given > 0
        if keys is not None and skips:
            self._resumed = keys.position
            self._resumed_length = shape.length
            keys.position.seen = saved.seen
            if saved.rank == shape.rank:  # Another rank's bad samples are not this one's.
                keys.position.left_out = saved.left_out
        if misfit is not None:
            is_stream = isinstance(loader.dataset, IterableDataset)
            finding = cannot_resume(misfit, saved.epoch, saved.batches - len(saved.owed), skips, is_stream)
            state.journal.warn_once(finding, options, key=object())
        return keys


def _is_a_copy_in_its_epoch(state: LoaderState, own: Position | None) -> bool:
    """Return True if the run is in an epoch of a trainer's copy of the loader, whose position the loader cannot see."""
    if not state.is_in_epoch:
        return False
    return own is None or (own.number != state.latest_epoch and not own.is_running)
