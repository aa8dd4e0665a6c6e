"""How far the training loop has come in an epoch of an `IterableDataset`, saved and taken up again."""

from __future__ import annotations

import collections
import inspect
import pickle
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from ..._core.text import count
from ..._core.user_code import may_fail
from ..._workers import hugging_face
from ..._workers.stream_position import StreamPosition, StreamStart, why_not_saved
from .fit import Shape
from .packing import Packed, pack, unpack
from .saved import SavedState

NOT_FOLLOWED = "the checks were off, and without them a worker cannot be asked for its place in the stream"
_KEPT = 3  # A trainer may be two batches behind the loader when it saves.
_OTHER_LAYOUT = "the stream has other steps, shards or seeds than the one whose state was saved"
_NO_STATE = "the stream has no state_dict() and load_state_dict(), nor has its iterator"


class _Place(NamedTuple):
    """Where the streams of all workers are after one batch."""

    positions: list[StreamPosition]  # by worker
    next_worker: int
    batches: int  # of the epoch, from all workers


class StreamProgress:
    """The position of each worker's stream after the batches that the loop has been given, for one epoch.

    Attributes:
        start: Where the fetchers are to begin, if the epoch is a resumed one.
        problem: Why this epoch could not be resumed, if it could not.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset = loader.dataset
        self._workers = loader.num_workers
        positions = [StreamPosition()] * max(self._workers, 1)
        self._places = collections.deque([_Place(positions, 0, 0)], _KEPT)
        self._epoch: int | None = None
        self._has_a_batch = False
        self.start: StreamStart | None = None
        self.problem: str | None = None

    def add(self, worker: int | None, position: StreamPosition | None) -> None:
        """Move on by a batch that the loop is being given. The position is None for a stream that has no state."""
        if position is None:
            self.problem = _NO_STATE
            position = StreamPosition()
        if not self._has_a_batch:  # A trainer may call `set_epoch` after `iter`.
            self._has_a_batch = True
            self._epoch = _epoch_of(self._dataset)
        worker = worker or 0
        last = self._places[-1]
        positions = last.positions.copy()
        if position.state is None:
            before = positions[worker]
            position = StreamPosition(position.samples, before.state, before.samples_at_state, position.problem)
        positions[worker] = position
        self._places.append(_Place(positions, (worker + 1) % len(positions), last.batches + 1))

    def write(self, saved: SavedState, back: int = 0) -> None:
        """Fill in the place as it was `back` batches ago, or else why there is none."""
        place = self._places[max(len(self._places) - 1 - back, 0)]
        if self.problem != NOT_FOLLOWED:
            saved.batches = place.batches
            saved.owed = []
        saved.stream = self._as_plain_data(place)

    def _as_plain_data(self, place: _Place) -> dict[str, Any]:
        for problem in [self.problem, *(position.problem for position in place.positions)]:
            if problem is not None:
                return {"problem": problem}
        try:
            positions = tuple(map(_packed, place.positions))
            layout = hugging_face.layout_of(self._dataset)
        except Exception as error:
            return {"problem": why_not_saved(error)}
        return {
            "workers": self._workers,
            "epoch": self._epoch,
            "layout": layout,
            "next_worker": place.next_worker,
            "positions": positions,
        }

    def go_on_from(self, saved: SavedState, shape: Shape, is_checked: bool) -> str | None:
        """Make this epoch the rest of a saved one. Return why the state does not fit, if it does not.

        The epoch begins anew unless there is a `start` afterwards, and all ranks agree on that.
        """
        stream = saved.stream
        if stream is None:
            return "the state was saved for a dataset that is no stream"
        if "problem" in stream:
            return str(stream["problem"])
        if self._workers and not is_checked:
            return "the checks are off, and without them a worker cannot be given its place in the stream"
        if stream["workers"] != self._workers:
            return (
                f"the stream was read by {count(stream['workers'], 'worker')}, and num_workers is {self._workers} now"
            )
        has_the_layout = tuple(stream["layout"]) == hugging_face.layout_of(self._dataset)
        if not has_the_layout and shape.ranks == 1:
            return _OTHER_LAYOUT

        if saved.rank == shape.rank and has_the_layout:
            positions = [_unpacked(*position) for position in stream["positions"]]
        else:  # A state may name another rank's files, so this one reads its own stream up to the same batch.
            positions = [StreamPosition(samples) for samples, _, _ in stream["positions"]]

        self._epoch = stream["epoch"]
        if self._epoch is not None and _epoch_of(self._dataset) not in (None, self._epoch):
            self._dataset.set_epoch(self._epoch)  # type: ignore[attr-defined]
        self._places[-1] = _Place(positions, stream["next_worker"], saved.batches)
        self.start = StreamStart(positions, stream["next_worker"], shape.ranks > 1)
        if saved.rank == shape.rank and not has_the_layout:
            return _OTHER_LAYOUT
        return None


def _packed(position: StreamPosition) -> tuple[int, int, Packed]:
    states = None
    if position.state is not None:
        states = pack(pickle.loads(position.state))
    return position.samples, position.samples_at_state, states


def _unpacked(samples: int, samples_at_state: int, states: Packed) -> StreamPosition:
    if states is None:
        return StreamPosition(samples)
    return StreamPosition(samples, pickle.dumps(unpack(states)), samples_at_state)


def _epoch_of(dataset: Any) -> int | None:
    """Return the number that `set_epoch` has given to a stream, if it has that method and shows the number."""
    if inspect.getattr_static(dataset, "set_epoch", None) is not None:
        with may_fail():  # It may keep the number under another name.
            return int(dataset.epoch)
    return None
