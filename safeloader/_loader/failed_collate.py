"""Finding the sample that made a collate raise, without changing the run.

The search runs the collate again on parts of the batch. A custom collate may count its calls, or build a vocabulary,
and a loop that catches the error must find it as `DataLoader` would have left it. So where the error is to be raised,
the search runs in a replay's child. Where there can be no replay, only the samples' shapes and types can name one.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from .._checks.aliasing import address
from .._checks.collating import CollateBisector, layouts_of, make_the_reason_for, unlike_the_census
from .._checks.mismatch import AskOthers
from .._core.census import ANY, Census
from .._core.copies import copy_of, differ
from .._core.faults import Fault
from .._core.fields import FieldPath, Layout, field_name, walk
from .._core.frames import line_of
from .._core.outside_causes import machine_advice
from .._core.randomness import random_state_kept
from .._core.text import error_text, function_name
from .._core.user_code import may_fail
from .._diagnose import child
from .._workers import compat
from .._workers.batch import LoadedBatch, as_given
from .._workers.transport import Unsendable
from .context import FetchContext
from .second_opinion import SecondOpinion

_SCAN = "safeloader.scan(loader) runs the collate on parts of each batch, and names the sample if one is the reason"
_CHANGED = "the collate changed the samples before it raised, so the one that is the reason cannot be told"


class _Failure(NamedTuple):
    """What tells one exception from another. It holds no traceback, which would keep the samples alive."""

    error_class: type
    line: str | None

    @classmethod
    def of(cls, error: Exception) -> _Failure:
        return cls(type(error), line_of(error))


class FailedCollate:
    """One batch on which the collate raised, or whose result cannot be sent. `samples` are by entry."""

    def __init__(
        self,
        context: FetchContext,
        batch: LoadedBatch,
        samples: dict[int, Any],
        error: Exception,
        misfits: Collection[int | None],
    ) -> None:
        """`misfits` are the entries whose shapes or types fail the schema."""
        self._context = context
        self._batch = batch
        self._samples = samples
        self._error = error
        self._misfits = misfits
        self._name = None if context.is_stacked else function_name(context.settings.collate)
        self._opinion = SecondOpinion(context, batch)
        self._ask: AskOthers = functools.partial(self._opinion.ask, True)

    def faults(self) -> list[Fault]:
        """Return the faults of single samples, or else one fault of the batch."""
        context = self._context
        if not self._samples or self._batch.whole is not None:
            return [self.of_the_batch()]
        if not context.settings.is_custom:
            return self._bisector().culprits()
        if context.is_rescuing or isinstance(self._error, Unsendable):  # `DataLoader` would have stopped, or hung.
            return self._search()
        if context.may_replay(raising=True):
            found = child.run_in_child(self._search_in_a_child)
            if found is not None:
                return [dataclasses.replace(fault, error=self._error) for fault in found]
        return self._by_layouts_alone()

    def of_the_batch(self) -> Fault:
        """Return the fault that names no sample."""
        return self._bisector().of_the_batch()

    def _bisector(self) -> CollateBisector:
        context = self._context
        disagreements = functools.partial(context.census.disagreements, misfits=self._misfits, ask=self._ask)
        full_size = context.full_size_if_short(self._batch)
        return CollateBisector(
            self._samples, self._error, context.collate, self._name, disagreements, context.is_rescuing, full_size
        )

    def _search_in_a_child(self) -> list[Fault]:
        """Return the faults without their exceptions, which may not survive the way back to the parent."""
        compat.stop_sharing_memory()
        self._ask = self._opinion.ask_in_a_replay
        return [dataclasses.replace(fault, error=None) for fault in self._search()]

    def _search(self) -> list[Fault]:
        """Run the collate on parts of the batch. If it may have changed the samples, they are loaded again first."""
        with random_state_kept((self._context.dataset, self._context.settings.collate)):
            can_run_twice = self._can_run_twice()
            fails_otherwise = self._failure_on_copies(self._samples) not in (None, self._first_failure())
            are_changed = can_run_twice is False or fails_otherwise
            if are_changed:
                if not self._load_again():
                    return self._of_changed_samples()
            elif can_run_twice is None:
                self._load_again()
            return self._bisector().culprits()

    def _can_run_twice(self) -> bool | None:
        """Return True if a second run of the collate leaves a sample as the first did, and None if it takes none."""
        for sample in self._samples.values():
            trial = copy_of(sample)
            if self._failure(as_given([trial])) is None:
                after_once = copy_of(trial)
                return self._failure(as_given([trial])) is None and not differ(trial, after_once)
        return None

    def _failure(self, samples: list[Any]) -> _Failure | None:
        """Return how the collate fails on these samples, or None if it takes them."""
        try:
            self._context.collate(samples)
        except Exception as error:
            return _Failure.of(error)
        return None

    def _failure_on_copies(self, samples: dict[int, Any]) -> _Failure | None:
        return self._failure(list(map(copy_of, samples.values())))

    def _first_failure(self) -> _Failure | None:
        """Return how the collate first failed, or None if it worked and its result could not be sent."""
        if isinstance(self._error, Unsendable):
            return None
        return _Failure.of(self._error)

    def _load_again(self) -> bool:
        """Replace the samples with new loads of them. Return False if the dataset gives no new ones that fail alike."""
        fresh = self._new_loads()
        if not fresh:
            return False
        if any(_share_a_part(fresh[entry], sample) for entry, sample in self._samples.items()):
            return False
        if self._failure_on_copies(fresh) != self._first_failure():
            return False
        self._samples = fresh
        for entry, sample in fresh.items():
            self._batch.samples[entry] = sample
        return True

    def _new_loads(self) -> dict[int, Any]:
        """Return each sample as the dataset gives it now, by entry. It is empty if they cannot all be loaded."""
        keys = self._batch.keys
        prepare = self._context.settings.prepare
        if keys is None:
            return {}
        with may_fail():  # The user's dataset may not give a sample twice.
            loaded = [child.load_again(self._context.dataset, keys[entry]) for entry in self._samples]
            if prepare is not None:
                loaded = prepare(loaded)
            return dict(zip(self._samples, loaded))
        return {}

    def _of_changed_samples(self) -> list[Fault]:
        """Return the faults of a batch that the collate has changed, and that cannot be loaded again.

        A run that goes on leaves all its samples out, since the collate would change them a second time.
        """
        fault = self.of_the_batch()
        fault.amend(details=(_CHANGED,), help=("change copies of the samples in the collate_fn, not the samples",))
        if not self._context.is_rescuing:
            return [fault]
        fault.amend(problem=f"is in a batch on which {fault.finding.problem}", blame="nothing")
        return [dataclasses.replace(fault, entry=entry) for entry in self._samples]

    def _by_layouts_alone(self) -> list[Fault]:
        """Name a sample only if it is unlike the usual ones in just the way that the error speaks of."""
        layouts = layouts_of(self._samples, is_stacked=False)
        odd = self._odd_samples(layouts)
        spoken_of = [fault for fault in odd if _is_spoken_of(fault, self._error)]
        if spoken_of:
            first = spoken_of[0]
            make_the_reason_for(first, self._name, self._error)
            first.deliverable = False
            first.error = self._error
            return [first]
        fault = self.of_the_batch()
        if fault.finding.check != "collate" or machine_advice(self._error):
            return [fault]
        fault.amend(help=(_SCAN,))
        path = odd[0].path if odd else _field_with_two_types(layouts)
        if path is not None:
            fault.path = path
            rivals = {entry: layout[path] for entry, layout in layouts.items() if path in layout}
            if len(set(rivals.values())) > 1:
                fault.rivals = rivals
        return [fault]

    def _odd_samples(self, layouts: dict[int, Layout]) -> list[Fault]:
        """Return a fault for each sample that is unlike the epoch's first ones, or else most of a shuffled batch."""
        if self._context.census.fields:
            return unlike_the_census(self._context.census, layouts, share=0.99)
        if self._context.settings.shuffles:
            return unlike_the_census(Census.of(layouts.values()), layouts, share=0.74)
        return []


def _is_spoken_of(fault: Fault, error: Exception) -> bool:
    """Return True if the error's text has the sizes, the key or the type in which a sample is odd.

    A collate is there to handle samples that differ, so an odd one is not for that the reason why it raised.
    """
    words = set(re.findall(r"\w+", error_text(error)))
    got = fault.got
    if got is None:
        return False
    if fault.aspect == "shape" and fault.wanted_shape is not None:
        sizes = _sizes_that_differ(got.shape or (), fault.wanted_shape)
        return bool(sizes) and sizes <= words
    if got.keys is not None:
        return isinstance(error, KeyError) and fault.finding.field == field_name((*fault.path, *error.args[:1]))
    return got.kind in words or f"{got.kind}Type" in words


def _sizes_that_differ(shape: tuple[int, ...], usual: tuple[int | str, ...]) -> set[str]:
    """Return the sizes that an error about this shape would mention, as words."""
    if len(shape) != len(usual):
        return {str(size) for size in shape}
    pairs = [(size, usual_size) for size, usual_size in zip(shape, usual) if usual_size not in (size, ANY)]
    return {str(size) for pair in pairs for size in pair}


def _field_with_two_types(layouts: dict[int, Layout]) -> FieldPath | None:
    """Return the first field in which the samples fall into just two groups."""
    for path in next(iter(layouts.values())):
        if len({layout.get(path) for layout in layouts.values()}) == 2:
            return path
    return None


def _share_a_part(sample: Any, other: Any) -> bool:
    """Return True if a change to one sample could show in the other, as when the dataset hands out what it stores."""
    return not set(_changeable_parts(sample)).isdisjoint(_changeable_parts(other))


def _changeable_parts(sample: Any) -> Iterator[int]:
    """Yield the address of each array and the id of each container that can be changed in place."""
    for _, value, inside in walk(sample, bounded=True):
        start = address(value)
        if start is not None:
            yield start
        elif isinstance(value, list) or (inside and not isinstance(value, tuple)):
            yield id(value)
