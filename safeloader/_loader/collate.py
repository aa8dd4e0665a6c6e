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

_MOST_LOADERS = 64  # whose states one collate keeps
_BYPASSED = (
    "safe_collate was not called by a DataLoader itself, so it cannot name indices or files, or catch load errors"
)


class CheckedCollate:
    """Stands in a loader's `collate_fn` for `collate`, or for torch's default if that is None.

    It is seldom called. When torch sets up an iterator for a loader that has one, the iterator becomes ours, and our
    fetcher runs the checks and `collate`.

    `owner` is the state of the `SafeDataLoader` or wrapped loader that made it. Each other loader that it serves has a
    state of its own, whose findings go to `.findings` too.
    """

    collate: Any
    options: Options
    owner: LoaderState | None
    findings: list[Finding]
    _states: dict[Hashable, LoaderState]  # of the other loaders, with the last one used at the end
    _direct: DirectCollate | None
    _has_said_bypassed: bool
    _source_dataset: SourceDataset

    def __init__(self, collate: Any, options: Options, owner: LoaderState | None, findings: list[Finding]) -> None:
        # This goes past `__setattr__`, which would pass on any name that the user's collate has too.
        vars(self).update(
            collate=collate,
            options=options,
            owner=owner,
            findings=findings,
            _states={},
            _direct=None,
            _has_said_bypassed=False,
            _source_dataset=SourceDataset(),
        )
        boundary = Boundary()
        with boundary.around("the set-up of the checks"):
            compat.extend_iterators(_adopt_if_checked)
        for finding in boundary.take():
            self.state_for(None).journal.warn_once(finding, options)

    def state_for(self, loader: DataLoader[Any] | None) -> LoaderState:
        """Return the state of a loader that has this collate. None stands for code that calls the collate itself."""
        if loader is None:
            return self._other_state(None)
        owner = self.owner
        if owner is not None:
            if owner.is_loaders_own(loader):
                return owner
            if owner.dataset_id == id(loader.dataset):
                if sampler_id(loader) in owner.sampler_ids:  # It is a trainer's copy of the owner.
                    return owner
                # It may be a copy with a new sampler, and then the owner's `.indices` would be stale.
                owner.history.forget_other_keys()
        return self._other_state(rebuild_key(loader))

    def _other_state(self, key: Hashable) -> LoaderState:
        """Return the state that is kept under this key, or a new one. The one that was unused for longest may go."""
        state = self._states.pop(key, None)
        if state is None:
            state = LoaderState(Journal(self.findings))
        self._states[key] = state
        if len(self._states) > _MOST_LOADERS:
            del self._states[next(iter(self._states))]
        return state

    def options_for(self, dataset: Any, shuffles: bool) -> Options:
        """Return the options for a loader of this dataset. `source=` knows the files of only one dataset."""
        if self.options.source is None:
            return self.options
        if self.owner is not None:
            source_applies = self.owner.dataset_id == id(dataset)
        else:
            source_applies = self._source_dataset.may_be(dataset, shuffles)
        if source_applies:
            return self.options
        return dataclasses.replace(self.options, source=None)

    def __call__(self, samples: Any) -> Any:
        """Check and collate samples for code that calls this object itself, such as another collate around it."""
        fetchers_options = running.options  # None unless one of our fetchers is the caller
        if self._direct is None or self._direct.pid != os.getpid():
            batched = isinstance(samples, (list, tuple))
            self._direct = DirectCollate(self.collate, self.options, self.state_for(None), batched)
        if fetchers_options == self.options:  # That fetcher has run the same checks.
            return self._direct.settings(samples)
        batch = self._direct.run(samples)
        if self.owner is None and fetchers_options is None:
            self._warn_of_the_bypass()
        return batch

    def _warn_of_the_bypass(self) -> None:
        """Say once what a `safe_collate` cannot do without our fetcher. Of several workers, only the first says so."""
        if self._has_said_bypassed or getattr(get_worker_info(), "id", 0) != 0:
            return
        self._has_said_bypassed = True
        advice = "pass it as collate_fn with nothing around it, or use safeloader.wrap(loader)"
        self.state_for(None).journal.warn_once(not_checked(_BYPASSED, advice), self.options)

    def __getattr__(self, name: str) -> Any:
        """Return an attribute of the user's collate. Trainers look for some, such as `tokenizer`, on a collator."""
        if name.startswith("__") or "collate" not in vars(self):
            raise AttributeError(name)
        return getattr(self.collate, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Set an attribute on the user's collate if it has one of that name, as in `loader.collate_fn.length = 9`."""
        collate = vars(self).get("collate")
        if name not in vars(self) and hasattr(collate, name):
            setattr(collate, name, value)
        else:
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the collate and the options, and no state or findings."""
        options = self.options
        if compat.is_spawning():  # A worker never calls `source`, so it may be a lambda.
            options = dataclasses.replace(options, source=None)
        return CheckedCollate, (self.collate, options, None, [])

    def __repr__(self) -> str:
        if self.collate is None:
            return "safe_collate()"
        return f"safe_collate({self.collate!r})"


def _adopt_if_checked(iterator: Any, loader: DataLoader[Any]) -> None:
    """Make an iterator ours if its loader has a `CheckedCollate`. torch calls this for every new iterator."""
    prepare, checked = split_collate(getattr(loader, "collate_fn", None))
    if not isinstance(checked, CheckedCollate):
        return
    state = checked.state_for(loader)
    boundary = Boundary()
    with boundary.around("the set-up of the checks"):
        options = checked.options
        if not state.is_loaders_own(loader):
            options = checked.options_for(loader.dataset, shuffles(loader))
        start_epoch(iterator, loader, checked.collate, prepare, options, state)
    for finding in boundary.take():
        state.journal.warn_once(finding, checked.options)
