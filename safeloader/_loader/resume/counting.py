"""A mixin in front of a loader's iterator, in every mode, that notes which batches the loop has been given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import compat
from ..mixins import add_mixin
from .keys import EpochKeys
from .position import Draw, Position


class CountingIterator:
    """Settles the epoch's position after each batch. A batch that raises has not been given."""

    _epoch_keys: EpochKeys
    _note_latest: Callable[[Position], None]
    _recorder: Any = None  # A checked iterator has one.
    _task_info: Any = ()  # torch's, with workers: the batches that are still to come

    def __next__(self) -> Any:
        keys = self._epoch_keys
        position = keys.position
        try:
            batch = super().__next__()  # type: ignore[misc]
        except StopIteration:
            if not position.has_ended:
                position.has_ended = True
                self._note_latest(position)
            raise
        except Exception:
            position.on_error()
            del self, keys  # Otherwise a notebook, which keeps its last error, would keep the workers alive.
            raise
        position.deliveries += 1
        position.earlier_marks.append((position.mark, position.seen))
        keys.settle(len(self._task_info))
        recorder = self._recorder
        if recorder is not None:
            position.seen = recorder.epoch.seen
            position.left_out = recorder.epoch.left_out
        self._note_latest(position)
        return batch


class UnorderedCountingIterator(CountingIterator):
    """The same under `in_order=False`, where the batch that arrives need not be the oldest. It extends torch's methods.

    torch numbers its tasks in the order in which their keys were sent, and so it does again after a restart.
    """

    _draws: dict[int, Draw]  # by the number of their task

    def _note_tasks(self) -> None:
        self._draws = dict(zip(self._task_info, self._epoch_keys.sent, strict=False))

    def _try_put_index(self) -> None:
        super()._try_put_index()  # type: ignore[misc]
        self._note_tasks()

    def _process_data(self, *arguments: Any, **options: Any) -> Any:
        for task, draw in self._draws.items():
            if task not in self._task_info:
                self._epoch_keys.sent.remove(draw)
        return super()._process_data(*arguments, **options)  # type: ignore[misc]


def count_batches(iterator: Any, keys: EpochKeys, note_latest: Callable[[Position], None]) -> bool:
    """Have an iterator keep the position of these keys. Return False if it is not one whose batches can be counted."""
    if not isinstance(iterator, CountingIterator):
        if not compat.is_countable(iterator, keys):
            return False
        mixin = CountingIterator
        if compat.delivers_out_of_order(iterator) and keys.position.stream is None:  # A stream keeps its own count.
            mixin = UnorderedCountingIterator
        add_mixin(iterator, mixin)
    iterator._epoch_keys = keys
    iterator._note_latest = note_latest
    if isinstance(iterator, UnorderedCountingIterator):
        iterator._note_tasks()
    return True
