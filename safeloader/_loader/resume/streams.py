"""How far the training loop has come in an epoch of an `IterableDataset`, saved and taken up again."""

from __future__ import annotations

import collections
import inspect
import pickle
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from ..._core.log import is_distributed, rank
from ..._core.text import count
from ..._core.user_code import may_fail
from ..._workers import hugging_face
from ..._workers.stream_position import StreamPosition, StreamStart, why_not_saved
from .plain import from_plain, to_plain

_KEPT = 3  # A trainer may be two batches behind the loader when it saves.
_NO_STATE = "the stream has no state_dict() and load_state_dict(), nor has its iterator"


class _Place(NamedTuple):
    """Where the streams of all workers are after one batch."""

    positions: list[StreamPosition]  # by worker
    next_worker: int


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
        self._places = collections.deque([_Place(positions, 0)], _KEPT)
        self._epoch: int | None = None
        self._has_a_batch = False
        self.start: StreamStart | None = None
        self.problem: str | None = None

    def add(self, worker: int | None, position: StreamPosition | None) -> None:
        """Move on by a batch that the loop is being given. The position is None for a stream that has no state."""
        if position is None:
            self.problem = _NO_STATE
            return
        if not self._has_a_batch:  # A trainer may call `set_epoch` after `iter`.
            self._has_a_batch = True
            self._epoch = _epoch_of(self._dataset)
        worker = worker or 0
        positions = self._places[-1].positions.copy()
        if position.state is None:
            before = positions[worker]
            position = StreamPosition(position.samples, before.state, before.samples_at_state, position.problem)
        positions[worker] = position
        self._places.append(_Place(positions, (worker + 1) % len(positions)))

    def saved(self, back: int = 0) -> dict[str, Any]:
        """Return the place as plain data, as it was `back` batches ago, or else why there is none."""
        place = self._places[max(len(self._places) - 1 - back, 0)]
        for problem in [self.problem, *(position.problem for position in place.positions)]:
            if problem is not None:
                return {"problem": problem}
        try:
            positions = [_saved_position(position) for position in place.positions]
            layout = hugging_face.layout_of(self._dataset)
        except Exception as error:
            return {"problem": why_not_saved(error)}
        return {
            "workers": self._workers,
            "rank": rank() or 0,
            "ranks": _ranks(),
            "epoch": self._epoch,
            "layout": layout,
            "next_worker": place.next_worker,
            "positions": positions,
        }

    def go_on_from(self, saved: dict[str, Any]) -> str | None:
        """Make this epoch the rest of a saved one. Return why it begins anew instead, which all ranks agree on."""
        if "problem" in saved:
            return str(saved["problem"])
        if saved["workers"] != self._workers:
            return f"the stream was split among {count(saved['workers'], 'worker')}, and now among {self._workers}"
        if saved["ranks"] != _ranks():
            return f"the stream was split among {count(saved['ranks'], 'rank')}, and now among {_ranks()}"
        has_the_layout = saved["layout"] == hugging_face.layout_of(self._dataset)
        if not has_the_layout and _ranks() == 1:
            return "the stream has other steps or another number of shards than the one whose state was saved"

        # Another rank's state may name that rank's files, so this one reads its own stream up to the same batch. A
        # shuffle buffer is lost on a resume, though, and all ranks must lose as much for their epochs to end together.
        takes_the_states = saved["rank"] == (rank() or 0) or hugging_face.has_a_shuffle_buffer(self._dataset)
        if takes_the_states and has_the_layout:
            positions = [_loaded_position(position) for position in saved["positions"]]
        else:
            positions = [StreamPosition(position["samples"]) for position in saved["positions"]]

        self._epoch = saved["epoch"]
        if self._epoch is not None and _epoch_of(self._dataset) not in (None, self._epoch):
            self._dataset.set_epoch(self._epoch)  # type: ignore[attr-defined]
        self._places[-1] = _Place(positions, saved["next_worker"])
        self.start = StreamStart(positions, saved["next_worker"], _ranks() > 1)
        return None


def _saved_position(position: StreamPosition) -> dict[str, Any]:
    states = None
    if position.state is not None:
        states = {owner: to_plain(state) for owner, state in pickle.loads(position.state).items()}
    return {"samples": position.samples, "samples_at_state": position.samples_at_state, "states": states}


def _loaded_position(saved: dict[str, Any]) -> StreamPosition:
    if saved["states"] is None:
        return StreamPosition(saved["samples"])
    states = {owner: from_plain(state) for owner, state in saved["states"].items()}
    return StreamPosition(saved["samples"], pickle.dumps(states), saved["samples_at_state"])


def _epoch_of(dataset: Any) -> int | None:
    """Return the number that `set_epoch` has given to a stream, if it has that method and shows the number."""
    if inspect.getattr_static(dataset, "set_epoch", None) is not None:
        with may_fail():  # It may keep the number under another name.
            return int(dataset.epoch)
    return None


def _ranks() -> int:
    if is_distributed():
        return torch.distributed.get_world_size()
    return 1
