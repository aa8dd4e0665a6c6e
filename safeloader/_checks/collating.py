"""Collating or sending a batch has failed: which samples are the reason?"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .._core.census import Census, comparable, expected
from .._core.copies import copy_of
from .._core.exceptions import PAGE_FILE, SHARED_MEMORY, machine_advice
from .._core.faults import Fault
from .._core.fields import Layout, TooDeep, bounded_layout_of, field_name, layout_of, leaves, read_out
from .._core.findings import Finding
from .._core.foreign import may_fail
from .._core.frames import line_of
from .._core.randomness import random_state_kept
from .._core.text import count, error_text
from .._workers.transport import Unsendable, pickling_error
from .mismatch import Disagreement, difference, fault_of_the_field, odd_samples
from .samples import uncollatable

_MOST_LEFT_OUT_SINGLY = _MOST_FULL_BATCHES = 64  # each of these tries collates a whole batch


def attribute(fault: Fault, name: str | None, error: Exception) -> None:
    """Make a mismatch the reason why the custom collate raised."""
    detail = f"collate_fn {name} raised {error_text(error)}"
    fault.amend(check="collate", level="error", cause=type(error).__name__, details=(detail,), at=line_of(error))


def layouts_of(samples: Mapping[int, Any], is_stacked: bool) -> dict[int, Layout]:
    """The default collate reads all of a sample, lazy containers included. A custom one may read only a part."""
    layouts = {}
    for entry, sample in samples.items():
        try:
            layouts[entry] = layout_of(read_out(sample)) if is_stacked else bounded_layout_of(sample)
        except TooDeep:
            layouts[entry] = {}
    return layouts


def odd_beside(
    census: Census, layouts: Mapping[int, Layout], share: float, others: str = "other samples"
) -> list[Fault]:
    """Return a fault for each sample that differs in something that more than `share` of the census have in common."""
    usuals = {path: field.usual(share) for path, field in census.fields.items()}
    faults = []
    for entry, layout in layouts.items():
        for path, got in layout.items():
            usual = usuals.get(path)
            wanted = got if usual is None else expected(got, usual)
            if comparable(wanted) != comparable(got):
                fault = difference(path, got, wanted, others)
                fault.entry = entry
                faults.append(fault)
                break
    return faults


def _contrast(faults: Sequence[Fault], layouts: Mapping[int, Layout]) -> None:
    """Say how each sample that breaks a custom collate differs from the others."""
    by_entry = {fault.entry: fault for fault in faults}
    census = Census.of(layout for entry, layout in layouts.items() if entry not in by_entry)
    bad_layouts = {entry: layout for entry, layout in layouts.items() if entry in by_entry}
    for odd in odd_beside(census, bad_layouts, 0.99, "the others"):
        by_entry[odd.entry].add_detail(f"{field_name(odd.path)} {odd.finding.problem}")


@dataclasses.dataclass
class CollateBisector:
    """`samples` maps entries to the samples that were collated together."""

    samples: Mapping[int, Any]
    error: Exception
    collate: Callable[[list[Any]], Any]
    name: str | None  # of a custom collate_fn
    disagreements: Callable[[Mapping[int, Layout]], Iterable[Disagreement]]
    rescuing: bool  # samples can be left out, so it is worth choosing some even where none is to blame
    full_size: int = 0  # of the other batches, if this one is short
    _retries: list[Exception] = dataclasses.field(default_factory=list)

    def culprits(self) -> list[Fault]:
        """Faults of single samples, or else one fault of the batch."""
        if machine_advice(self._cause):
            return [self.of_the_batch()]
        layouts = layouts_of(self.samples, is_stacked=self.name is None)
        if isinstance(self.error, Unsendable):
            found = self._alone()
        elif self.name is None:
            found = self._uncollatable(layouts) or self._odd(layouts) or self._alone()
        else:
            with random_state_kept():
                if self.is_too_short:
                    return [self._of_a_short_batch()]
                found = self._alone() or self._odd(layouts, surely=True) or self._outsiders() or self._in_the_way()
                found = found or self._odd(layouts)
        for fault in found:
            fault.deliverable, fault.error = False, fault.error or self._cause
            fault.amend(level="error")
        if self.name is not None:
            _contrast([fault for fault in found if fault.got is None], layouts)
        kept = {id(fault.error) for fault in found}
        while self._retries:  # their tracebacks lead back here, and would keep the samples until a collection
            if id(retry := self._retries.pop()) not in kept:
                retry.__traceback__ = None
        return found or [self.of_the_batch()]

    @functools.cached_property
    def is_too_short(self) -> bool:
        """True if the collate takes these samples once they are repeated to fill a batch."""
        if self.full_size:
            with may_fail():
                repeated = itertools.islice(itertools.cycle(self.samples.values()), self.full_size)
                self.collate(list(map(copy_of, repeated)))
                return True
        return False

    @property
    def _cause(self) -> BaseException:
        return self.error.__cause__ or self.error if isinstance(self.error, Unsendable) else self.error

    def of_the_batch(self) -> Fault:
        fault = self._fault(None, self._cause)
        advice = machine_advice(self._cause)
        if advice in (SHARED_MEMORY, PAGE_FILE) or (advice and isinstance(self.error, Unsendable)):
            problem = f"a worker cannot hand its batch over: {error_text(self._cause)}"
            fault.amend(check="transfer", problem=problem, at=None)
        if advice:
            fault.amend(help=(advice,))
        elif not isinstance(self.error, Unsendable):
            fault.advise(
                "no single sample is the reason: look at the collate_fn, or at what all the samples have in common"
            )
        return fault

    def _of_a_short_batch(self) -> Fault:
        fault = self._fault(None, self._cause)
        fault.add_detail(f"this batch has {count(len(self.samples), 'sample')}, and it works on {self.full_size}")
        fault.advise("pass drop_last=True, or make the collate_fn take a short last batch")
        return fault

    def _fault(self, entry: int | None, error: BaseException) -> Fault:
        text = error_text(error)
        if not isinstance(self.error, Unsendable):
            name = f"collate_fn {self.name}" if self.name else "the default collate"
            problem = f"{name} raised {text}" if entry is None else f"makes {name} raise {text}"
            finding = Finding("collate", problem, cause=type(error).__name__, at=line_of(error) if self.name else None)
            return Fault(finding, error=error, entry=entry, deliverable=False)
        problem = f"{'a batch ' if entry is None else ''}cannot be pickled out of the worker: {text}"
        advice = "return only tensors, arrays and plain data: no open file, lock, generator, lambda or autograd graph"
        finding = Finding("transfer", problem, cause=type(error).__name__, help=(advice,))
        fault = Fault(finding, error=error, entry=entry, deliverable=False)
        if entry is not None:
            with contextlib.suppress(TooDeep):
                paths = [path for path, value in leaves(self.samples[entry]) if pickling_error(value)]
                fault.amend(field=field_name(paths[0]) if paths else None)
        return fault

    def _failure(self, entries: Sequence[int]) -> Exception | None:
        samples = [self.samples[entry] for entry in entries]
        if self.name is not None:
            samples = list(map(copy_of, samples))
        try:
            batch = self.collate(samples)
        except Exception as error:
            self._retries.append(error)
            return error
        return pickling_error(batch) if isinstance(self.error, Unsendable) else None

    def _uncollatable(self, layouts: Mapping[int, Layout]) -> list[Fault]:
        verdicts: dict[Any, Fault | None] = {}
        found = []
        for entry, layout in layouts.items():
            key = tuple(layout.items())
            if key not in verdicts:
                verdicts[key] = uncollatable(self.samples[entry], lazy_too=True)
            if (fault := verdicts[key]) is not None:
                found.append(dataclasses.replace(fault, entry=entry))
        return found

    def _odd(self, layouts: Mapping[int, Layout], surely: bool = False) -> list[Fault]:
        """With `surely`, fields that vary are passed over: a custom collate may be there to handle them."""
        disagreements = [each for each in self.disagreements(layouts) if not (surely and each.variable)]
        odd = [(disagreement, fault) for disagreement in disagreements for fault in odd_samples(disagreement)]
        odd_entries = {fault.entry for _, fault in odd}
        usual = [entry for entry in self.samples if entry not in odd_entries]
        refilled = list(itertools.islice(itertools.cycle(usual), len(self.samples)))  # it may need a batch of this size
        if not odd or (self.name is not None and (not usual or (self._failure(usual) and self._failure(refilled)))):
            return []
        if usual:
            # Some oddities stack, and those samples are delivered as they would be.
            clash = functools.cache(lambda e: any(map(self._failure, ([usual[0], e], [e, usual[0]]))))
            odd = [pair for pair in odd if clash(pair[1].entry)] or odd
        odd.sort(key=lambda pair: (pair[1].aspect == "dtype", pair[0].variable))
        disagreement = odd[0][0]
        found = [fault for _, fault in odd]
        if disagreement.variable and not self.rescuing:
            found = [fault_of_the_field(disagreement)]
        for fault in found if self.name else ():
            attribute(fault, self.name, self.error)
        return found

    def each_alone(self) -> list[Fault]:
        """For a collate that is known to work on other samples."""
        return dataclasses.replace(self, rescuing=True)._alone()

    def _alone(self) -> list[Fault]:
        failures = {entry: error for entry in self.samples if (error := self._failure([entry]))}
        if len(failures) == len(self.samples) > 1:
            # It may just need a full batch.
            tried = list(failures)[:: math.ceil(len(failures) / _MOST_FULL_BATCHES)]
            size = self.full_size or len(self.samples)
            full = {entry: error for entry in tried if (error := self._failure([entry] * size))}
            failures = failures | full if len(full) == len(tried) else full
            if len(failures) == len(self.samples) and not (self.rescuing or isinstance(self.error, Unsendable)):
                return []
        elif (good := next((entry for entry in self.samples if entry not in failures), None)) is not None:
            # A collate that filters a sample out fails on that one alone, for want of any other.
            failures = {entry: error for entry, error in failures.items() if self._failure([good, entry])}
        return [self._fault(entry, error) for entry, error in failures.items()]

    def _outsiders(self) -> list[Fault]:
        """The few samples that do not collate with one that all the rest collate with."""
        for pivot in list(self.samples)[:4] if len(self.samples) > 3 else ():
            failures = {e: error for e in self.samples if e != pivot and (error := self._failure([pivot, e]))}
            rest = [entry for entry in self.samples if entry not in failures]
            if failures and len(rest) >= 3 * len(failures) and not self._failure(rest):
                return [self._fault(entry, error) for entry, error in failures.items()]
        return []

    def _in_the_way(self) -> list[Fault]:
        """The one sample without which the rest collate."""
        if not 2 < len(self.samples) <= _MOST_LEFT_OUT_SINGLY:
            return []
        cures = [entry for entry in self.samples if not self._failure([e for e in self.samples if e != entry])]
        return [self._fault(cures[0], self.error)] if len(cures) == 1 else []
