"""The collate function that carries the checks: the one thing that every trainer keeps when it rebuilds a loader."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Hashable
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from .._core.boundary import Boundary, not_checked
from .._core.findings import Finding
from .._core.journal import Journal
from .._core.options import Options
from . import compat
from .direct import DirectCollate
from .fetch import running
from .start import start_epoch
from .state import LoaderState
from .trainers import SourceDataset, rebuild_key, sampler_id, shuffles, split_collate

_MOST_LOADERS = 64
_BYPASSED = (
    "safe_collate was not called by a DataLoader itself, so it cannot name indices or files, or catch load errors"
)


class CheckedCollate:
    """Wraps `collate`, where None stands for torch's default. Seeing one of these, a loader's iterator becomes ours.

    `owner` is the state of the `SafeDataLoader` or wrapped loader that made it. Each other loader that it serves has a
    state of its own, whose findings go to `.findings` too.
    """

    def __init__(self, collate: Any, options: Options, owner: LoaderState | None, findings: list[Finding]) -> None:
        vars(self).update(collate=collate, options=options, owner=owner, findings=findings)
        vars(self).update(_states={}, _direct=None, _has_said_bypassed=False, _source_dataset=SourceDataset())
        boundary = Boundary()
        with boundary.around("the set-up of the checks"):
            compat.extend_iterators(_adopt)
        for finding in boundary.take():
            self.state_for(None).journal.warn_once(finding, options)

    collate: Any
    options: Options
    owner: LoaderState | None
    findings: list[Finding]
    _states: dict[Hashable, LoaderState]
    _direct: DirectCollate | None
    _has_said_bypassed: bool
    _source_dataset: SourceDataset

    def state_for(self, loader: DataLoader[Any] | None) -> LoaderState:
        if (owner := self.owner) is not None and loader is not None:
            is_alike = owner.dataset_id == id(loader.dataset)
            if owner.is_loaders_own(loader) or (is_alike and sampler_id(loader) in owner.sampler_ids):
                return owner
            if is_alike:  # a trainer may have given both a new sampler
                owner.history.forget_other_keys()
        key = None if loader is None else rebuild_key(loader)
        state = self._states.pop(key) if key in self._states else LoaderState(Journal(self.findings))
        self._states[key] = state
        if len(self._states) > _MOST_LOADERS:
            del self._states[next(iter(self._states))]
        return state

    def options_for(self, dataset: Any, shuffles: bool) -> Options:
        """Return the options for a loader of this dataset. `source=` knows the files of only one dataset."""
        if self.options.source is None:
            return self.options
        if self.owner is not None:
            applies = self.owner.dataset_id == id(dataset)
        else:
            applies = self._source_dataset.may_be(dataset, shuffles)
        return self.options if applies else dataclasses.replace(self.options, source=None)

    def __call__(self, samples: Any) -> Any:
        """Only code that bypasses our fetcher gets here."""
        batched, in_charge = isinstance(samples, (list, tuple)), running.options
        if self._direct is None or self._direct.pid != os.getpid():
            self._direct = DirectCollate(self.collate, self.options, self.state_for(None), batched)
        if in_charge == self.options:
            return self._direct.link(samples)
        batch = self._direct.run(samples)
        is_bypassed = self.owner is None and in_charge is None
        if is_bypassed and not self._has_said_bypassed and getattr(get_worker_info(), "id", 0) == 0:
            self._has_said_bypassed = True
            advice = "pass it as collate_fn with nothing around it, or use safeloader.wrap(loader)"
            self.state_for(None).journal.warn_once(not_checked(_BYPASSED, advice), self.options)
        return batch

    def __getattr__(self, name: str) -> Any:
        # Trainers look for attributes such as `tokenizer` on a collator.
        if name.startswith("__") or "collate" not in vars(self):
            raise AttributeError(name)
        return getattr(self.collate, name)

    def __setattr__(self, name: str, value: Any) -> None:
        inner = vars(self).get("collate") if name not in vars(self) else None
        setattr(inner, name, value) if hasattr(inner, name) else super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        options = dataclasses.replace(self.options, source=None) if compat.is_spawning() else self.options
        return CheckedCollate, (self.collate, options, None, [])

    def __repr__(self) -> str:
        return f"safe_collate({'' if self.collate is None else repr(self.collate)})"


def _adopt(iterator: Any, loader: DataLoader[Any]) -> None:
    prepare, checked = split_collate(getattr(loader, "collate_fn", None))
    if isinstance(checked, CheckedCollate):
        state, boundary = checked.state_for(loader), Boundary()
        with boundary.around("the set-up of the checks"):
            options = checked.options
            if not state.is_loaders_own(loader):
                options = checked.options_for(loader.dataset, shuffles(loader))
            start_epoch(iterator, loader, checked.collate, prepare, options, state)
        for finding in boundary.take():
            state.journal.warn_once(finding, checked.options)
