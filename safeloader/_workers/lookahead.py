"""Samples that a stream has yielded ahead of their turn, in the search for a replacement."""

from __future__ import annotations

import collections
from typing import Any

_AHEAD, _INNER = "safeloader_ahead", "iterator"

Ahead = collections.deque[tuple[Any] | Exception]  # a sample is wrapped, since it may itself be an exception


def is_stateful(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


class SavedIterator:
    """Stands for a stream's iterator before `StatefulDataLoader`, and adds the samples read ahead to its state.

    The state is the iterator's own unless there has been a look ahead.
    """

    def __init__(self, iterator: Any, ahead: Ahead) -> None:
        self._iterator, self._ahead = iterator, ahead
        self._used = False  # torchdata sends changes, and takes a state of None for no change

    def __next__(self) -> Any:
        return next(self._iterator)

    def state_dict(self) -> Any:
        state = self._iterator.state_dict() if is_stateful(self._iterator) else None
        self._used |= bool(self._ahead)
        if not self._used:
            return state
        items = [item for item in self._ahead if not isinstance(item, StopIteration)]
        return {_AHEAD: items, _INNER: state}

    def load_state_dict(self, state: Any) -> None:
        if isinstance(state, dict) and _AHEAD in state:
            self._used = True
            self._ahead.extend(state[_AHEAD])
            state = state[_INNER]
        if state is not None and is_stateful(self._iterator):
            self._iterator.load_state_dict(state)
