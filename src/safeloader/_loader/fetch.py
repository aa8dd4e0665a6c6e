"""Our fetchers, which take the place of torch's in whichever process loads the samples."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from .._checks.workers import Witness
from .._datasets import identity, loads_in_bulk, plain_key
from .._diagnose.culprit import load_fault
from .._diagnose.opened import BatchFiles, OpenedFiles
from .._diagnose.streams import Provenance
from .._messages import error_text
from .._randomness import RandomState, random_state_kept
from .assemble import Assembler
from .buffers import Pool
from .bulk import Bulk
from .delivery import Delivery
from .gather import Gather
from .lookahead import Ahead, SavedIterator, is_stateful
from .parcel import MISSING, Draft, Parcel
from .slots import COLLATING, ENTRY, IDLE, INTERRUPTED, LOADING, LOADING_BULK, Slot
from .spares import Neighbours
from .transport import Sender

if TYPE_CHECKING:
    from .collate import Checked

_SLOW_BATCH = 0.01  # seconds; enough to hide a snapshot of the random state
_FARTHEST_LOOK_AHEAD = 1000


def make_fetcher(stream: bool, dataset: Any, batched: bool, checked: Checked, drop_last: bool) -> Fetcher:
    return StreamFetcher(dataset, batched, checked, drop_last) if stream else MapFetcher(dataset, batched, checked)


class Fetcher:
    def __init__(self, dataset: Any, batched: bool, checked: Checked, stream: bool) -> None:
        self.dataset = self._dataset = dataset
        self._lock = threading.RLock()  # threads that share an iterator load side by side, and stack one at a time
        self._checked, self._batched, self._options = checked, batched, checked.settings.options
        self._slot: Slot | None = None
        self._witness: Witness | None = None
        self._first = True
        self._keys: list[Any] = []
        link, info = checked.link, get_worker_info()
        if info is not None and info.dataset is not dataset:
            info = None  # that worker belongs to an outer loader
        pool = None if info is not None else (link and link.pool) or Pool(2, shared=False)
        if info is not None and link is not None:
            self._slot, pool = link.worker_end(info.id, info.num_workers)
        self._assembler = Assembler(
            checked.collate, checked.settings, dataset, batched=batched, stream=stream, pool=pool
        )
        self._assembler.refills = link is None or not link.skips_empty
        spares = weakref.WeakMethod(self._spares)  # with no cycle, the buffers go as soon as the iterator does
        self._assembler.spares = lambda size: spares()(size)  # type: ignore[misc]
        self._hand_over: Callable[[Parcel], Any] = lambda parcel: parcel
        if info is not None:
            sender = Sender(link.token if link else checked.token, info.id, pool)
            self._assembler.seal, self._hand_over = sender.seal, sender.send
            if self._slot is not None:
                self._assembler.on_stage, self._assembler.wait_for_turn = self._slot.set_stage, self._slot.wait_for_turn
            if info.num_workers > 1:
                with contextlib.suppress(Exception):
                    self._witness = Witness(dataset, stream, link.handles if link else (), self._options.ignore)
        elif link is None:
            delivery = Delivery(checked)
            weakref.finalize(self, delivery.abandon)
            self._hand_over = delivery.open

    def fetch(self, keys: Any) -> Any:
        try:
            with self._checked.in_charge:
                parcel = self._parcel(keys)
        except SystemExit as error:
            if self._slot is not None:
                self._slot.note_exit(error)
            raise
        except KeyboardInterrupt:
            if self._slot is not None:
                self._slot.set_stage(INTERRUPTED)
            raise
        parcel.worker = self._assembler.worker
        if parcel.keys and type(parcel.keys[0]) is not int:
            parcel.keys = plain_key(parcel.keys)
        if self._first:
            self._first, parcel.first_of = False, identity(self._dataset) if self._options.log else {}
        handed = self._hand_over(parcel)
        if self._slot is not None:
            self._slot.set_stage(IDLE)
        return handed

    def _assemble(self, draft: Draft) -> Parcel:
        signs = None
        if self._witness is not None:
            with contextlib.suppress(Exception):
                signs = self._witness.signs(draft.samples)
            self._witness = None if signs is None or self._witness.done else self._witness
        if self._slot is not None:
            self._slot.set_stage(COLLATING)
        with self._lock:
            self._keys = draft.keys or []
            parcel = self._assembler.assemble(draft)
        parcel.signs = signs
        return parcel

    def _parcel(self, keys: Any) -> Parcel:
        raise NotImplementedError

    def _spares(self, size: int) -> Iterator[Draft]:
        raise NotImplementedError


class MapFetcher(Fetcher):
    def __init__(self, dataset: Any, batched: bool, checked: Checked) -> None:
        super().__init__(dataset, batched, checked, stream=False)
        assembler = self._assembler
        self._rescuing = self._options.rescue != "raised"
        self._bulk = Bulk(dataset, assembler.default) if batched and loads_in_bulk(dataset) else None
        self._neighbours = Neighbours(dataset, batched, checked.sampler) if self._rescuing else None
        self._slow = True
        self._gather: Gather | None = None
        in_memory = (
            self._bulk or type(dataset) in (list, tuple, range, np.ndarray, torch.Tensor) or Gather.parts(dataset)
        )
        self._opened = None if in_memory else OpenedFiles(self._slot.note_opened if self._slot else None)
        if assembler.default and assembler.pool is not None and (parts := Gather.parts(dataset)):
            with contextlib.suppress(Exception):
                if not assembler.holds_registered(sample := parts[1][0]):
                    self._gather = Gather(*parts, assembler.make_plan(sample), assembler.pool)

    def _parcel(self, given: Any) -> Parcel:
        keys = (given if type(given) is list else list(given)) if self._batched else [given]
        if self._gather is not None:
            with self._lock:
                try:
                    batch = self._assembler.seal(self._gather(keys))
                except Exception:
                    pass  # the ordinary path finds out why
                else:
                    if self._rescuing:
                        self._assembler.last_good = Draft([self._dataset[keys[0]]], keys[:1])
                    return self._assembler.passed(Draft(keys, keys), batch, self._gather.plan)
        rewinds = self._slow and self._options.replays(raising=not self._rescuing)
        began, state = time.perf_counter(), RandomState() if rewinds else None
        draft = self._load(keys, given)
        draft.state = state
        parcel = self._assemble(draft)
        self._slow = time.perf_counter() - began > _SLOW_BATCH
        if not self._batched and parcel.keys and type(plain_key(parcel.keys[0])) is list:
            parcel.keys = parcel.keys[0]  # a batch sampler given as the sampler
        return parcel

    def _load(self, keys: list[Any], given: Any) -> Draft:
        slot, dataset = self._slot, self._dataset
        if slot is not None:
            slot.begin(
                keys if keys and type(keys[0]) is int else plain_key(keys), LOADING_BULK if self._bulk else LOADING
            )
        if self._bulk is not None:
            try:
                loaded = dataset.__getitems__(given if hasattr(given, "__len__") else keys)
            except Exception as error:
                singly = self._rescuing or self._assembler.may_replay(raising=True)
                return self._bulk.after_failure(keys, error, stop_at_first=not self._rescuing, singly=singly)
            return self._bulk.draft(loaded, keys)
        draft = Draft([], keys)
        draft.opened = BatchFiles(self._opened, draft.samples) if self._opened else None
        samples, keep, left = draft.samples, draft.samples.append, iter(keys)
        with draft.opened or contextlib.nullcontext():
            while len(samples) < len(keys):
                try:
                    if slot is None:
                        for key in left:
                            keep(dataset[key])
                    else:
                        words = slot.words
                        for words[ENTRY], key in enumerate(left, len(samples)):
                            keep(dataset[key])
                except Exception as error:
                    if is_a_workers_death(error):
                        raise
                    fault = load_fault(error)
                    fault.entry = len(samples)
                    draft.faults.append(fault)
                    samples += [MISSING] * (len(keys) - len(samples) if self._options.action(fault) == "raised" else 1)
        return draft

    def _spares(self, size: int) -> Iterator[Draft]:
        for keys in self._neighbours.batches(self._keys) if self._neighbours else ():
            with random_state_kept():  # later samples get the augmentations that they would have got
                spare = self._load(keys[:size], keys[:size])
            yield spare


def is_a_workers_death(error: Exception) -> bool:
    """Another loader's worker can die at any moment, and the error then surfaces in whatever code is running."""
    if get_worker_info() is not None:
        return False
    finding = getattr(error, "finding", None)
    return getattr(finding, "check", None) == "worker-died" or error_text(error).startswith(
        "RuntimeError: DataLoader worker (pid"
    )


class StreamFetcher(Fetcher):
    """`dataset`, `dataset_iter` and `ended` are named as in torch's fetcher: `StatefulDataLoader` saves them."""

    def __init__(self, dataset: Any, batched: bool, checked: Checked, drop_last: bool) -> None:
        super().__init__(dataset, batched, checked, stream=True)
        self._drop_last = drop_last
        self._position = 0
        self._provenance: Provenance | None = None
        self._ahead: Ahead = collections.deque()
        self.ended = False
        try:
            self._iterator = iter(dataset)
        except Exception as error:
            self._iterator = iter(())
            self._ahead.append(error)
        self.dataset_iter: Any = self._iterator
        if self._options.rescue != "raised" and (is_stateful(dataset) or is_stateful(self._iterator)):
            self.dataset_iter = SavedIterator(self._iterator, self._ahead)
            self.dataset = self.dataset_iter if self._iterator is dataset else dataset

    def _next(self) -> tuple[Any, Any]:
        sample = next(self._iterator)
        if self._provenance is None:
            self._provenance = Provenance(self._iterator)
        return sample, self._provenance.snapshot()

    def _parcel(self, given: Any) -> Parcel:
        size = len(given) if self._batched else 1
        with self._lock:
            if self.ended:
                raise StopIteration
            draft = self._read(size)
        if not draft.faults and (not draft.samples or (self._drop_last and len(draft.samples) < size)):
            if self._slot is not None:
                self._slot.set_stage(IDLE)
            raise StopIteration
        return self._assemble(draft)

    def _read(self, size: int) -> Draft:
        variables: list[Any] = []
        draft = Draft([], start=self._position, variables=variables)
        samples, words = draft.samples, self._slot.words if self._slot else [0, 0]
        if self._slot is not None:
            self._slot.begin(None, LOADING)
        try:
            for words[ENTRY] in range(self._position, self._position + size):
                if self._provenance is not None and not self._provenance and not self._ahead:
                    samples.append(next(self._iterator))
                    continue
                item = self._ahead.popleft() if self._ahead else self._next()
                if isinstance(item, Exception):
                    raise item
                samples.append(item[0])
                variables.append(item[1])
        except StopIteration:
            self.ended = self._batched
        except Exception as error:
            if is_a_workers_death(error):
                raise
            draft.faults.append(load_fault(error, stream=True))
            draft.faults[0].entry = len(samples)
            samples.append(MISSING)
        self._position += len(samples)
        return draft

    def _spares(self, size: int) -> Iterator[Draft]:
        for ahead in range(_FARTHEST_LOOK_AHEAD):
            if ahead == len(self._ahead):
                try:
                    self._ahead.append(self._next())
                except Exception as error:  # it is raised when its turn comes
                    self._ahead.append(error)
            if isinstance(item := self._ahead[ahead], Exception):
                return
            yield Draft([item[0]], start=self._position + ahead)
