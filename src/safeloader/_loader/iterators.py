"""Thin subclasses of whichever iterator a loader makes, for the work that needs the main process."""

from __future__ import annotations

import threading
from typing import Any

from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from .. import _batches
from .._datasets import identity
from . import compat
from .collate import Checked
from .delivery import Delivery
from .link import Link
from .parcel import Parcel


class Delivering:
    """Opens the parcels that the stock iterator hands on."""

    _auto_collation: bool

    def _adopt(self, loader: Any, checked: Checked, link: Link) -> None:
        self._checked, self._link, self._shuffles = checked, link, _shuffles(loader)
        self._delivering = threading.RLock()
        self._identity = identity(loader.dataset) if checked.settings.options.log else None
        self._plain = compat.is_plain_iterator(self)
        self._delivery: Delivery | None = None
        self._begin()

    def _begin(self) -> None:
        self._delivery = Delivery(self._checked)
        self._delivery.epoch.dataset = self._identity
        _batches.started(self._checked.ledger.yielded)

    def _end(self, finished: bool) -> None:
        with self._delivering:
            delivery, self._delivery = self._delivery, None
        if delivery is not None:
            if self._link.pool is not None:
                self._link.pool.clear()
            _batches.stopped(self._checked.ledger.yielded)
            delivery.finish() if finished else delivery.abandon()

    def _reset(self, *arguments: Any, **options: Any) -> None:
        self._end(finished=False)
        super()._reset(*arguments, **options)  # type: ignore[misc]
        self._begin()

    def _next_parcel(self) -> Parcel | None:
        try:
            if self._plain and not compat.is_profiling():
                return compat.next_unlabelled(self)  # type: ignore[no-any-return]
            return super().__next__()  # type: ignore[misc, no-any-return]
        except StopIteration:
            return None

    def __next__(self) -> Any:
        # Another thread may end the epoch while this one is still loading its last batch.
        while (delivery := self._delivery) is not None and (parcel := self._next_parcel()) is not None:
            try:
                with self._delivering:
                    batch = delivery.open(parcel)
                    if parcel.size:
                        size, yielded = parcel.size if self._auto_collation else None, self._checked.ledger.yielded
                        yielded.indices.append(parcel.keys)
                        yielded.add(batch, size, parcel.stacked, self._shuffles)
                        return batch
            except Exception:
                del self  # or an error that is kept, as a notebook keeps its last, would keep the workers alive
                raise
        if delivery is None:
            self._next_parcel()  # a death is raised again
        self._end(finished=True)
        raise StopIteration

    def __del__(self) -> None:
        if getattr(_batches, "stopped", None) is not None:  # at shutdown, a module or its names may be None
            self._end(finished=False)
        getattr(super(), "__del__", lambda: None)()


def _shuffles(loader: Any) -> bool:
    sampler = loader.batch_sampler
    for name in ("batch_sampler", "sampler"):
        sampler = getattr(sampler, name, sampler)
    random = isinstance(sampler, (RandomSampler, SubsetRandomSampler, WeightedRandomSampler))
    return random or getattr(sampler, "shuffle", False) is True or type(sampler).__name__ == "RandomSampler"
