"""`collate` and `transfer`: a batch could not be collated or sent, and the search for the samples behind that."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from .._core.census import Census, comparable, expected
from .._core.checksum import checksum
from .._core.copies import copy_of
from .._core.faults import Fault
from .._core.fields import FieldPath, FieldType, Layout, TooDeep, field_name, layout_of, leaves, read_out
from .._core.findings import Finding, amend
from .._core.frames import line_of
from .._core.outside_causes import PAGE_FILE, SHARED_MEMORY, machine_advice
from .._core.randomness import random_state_kept
from .._core.text import count, error_text
from .._core.user_code import may_fail
from .._workers.transport import Unsendable, pickling_error
from .events import transfer_failed
from .mismatch import Disagreement, fault_of_the_field, mismatch_fault, odd_samples
from .samples import uncollatable

_T = TypeVar("_T")
_Failures = dict[int, Exception]  # What the collate raised, by the entry of the sample that it was tried on.

# Each try of these two searches collates a whole batch.
_MOST_LEFT_OUT_SINGLY = 64
_MOST_FULL_BATCHES = 64

_MOST_PARTNERS = 4  # How many samples are tried as the one to pair each of the others with.
_NO_SINGLE_SAMPLE = "no single sample is the reason: look at the collate_fn, or at what all the samples have in common"
_PLAIN_DATA = "return only tensors, arrays and plain data: no open file, lock, generator, lambda or autograd graph"


def collate_raised(name: str | None, error: BaseException, entry: int | None) -> Fault:
    """Return the fault of the sample at `entry`, or else of the whole batch, on which a collate has raised.

    `name` is that of a custom collate, and None for the default one.
    """
    collate = "the default collate"
    at = None
    if name is not None:
        collate = f"collate_fn {name}"
        at = line_of(error)
    if entry is None:
        problem = f"{collate} raised {error_text(error)}"
    else:
        problem = f"makes {collate} raise {error_text(error)}"
    finding = Finding("collate", problem, cause=type(error).__name__, at=at)
    return Fault(finding, error=error, entry=entry, deliverable=False)


def make_the_reason_for(fault: Fault, name: str | None, error: Exception) -> None:
    """Turn the fault of an odd sample into the reason why the custom collate `name` has raised `error`."""
    detail = f"collate_fn {name} raised {error_text(error)}"
    fault.amend(check="collate", level="error", cause=type(error).__name__, details=(detail,), at=line_of(error))


def layouts_of(samples: Mapping[int, Any], is_stacked: bool) -> dict[int, Layout]:
    """Return each sample's layout, as far as its collate reads it. One that is nested too deeply has an empty layout.

    The default collate reads all of a sample, lazy containers included. A custom one may read only a part.
    """
    layouts = {}
    for entry, sample in samples.items():
        try:
            if is_stacked:
                layouts[entry] = layout_of(read_out(sample))
            else:
                layouts[entry] = layout_of(sample, bounded=True)
        except TooDeep:
            layouts[entry] = {}
    return layouts


def unlike_the_census(
    census: Census, layouts: Mapping[int, Layout], share: float, others: str = "other samples"
) -> list[Fault]:
    """Return a fault for each sample that differs in something that more than `share` of the census have in common.

    `others` is what the message calls the samples of the census.
    """
    usual_types = {path: field.usual(share) for path, field in census.fields.items()}
    faults = []
    for entry, layout in layouts.items():
        fault = _first_difference(layout, usual_types, others)
        if fault is not None:
            fault.entry = entry
            faults.append(fault)
    return faults


def _first_difference(layout: Layout, usual_types: Mapping[FieldPath, FieldType | None], others: str) -> Fault | None:
    """Return the fault of the first field of a sample that is not as usual."""
    for path, got in layout.items():
        usual = usual_types.get(path)
        if usual is None:
            continue
        wanted = expected(got, usual)
        if comparable(wanted) != comparable(got):
            return mismatch_fault(path, got, wanted, others)
    return None


def _add_differences(faults: Sequence[Fault], layouts: Mapping[int, Layout]) -> None:
    """Add to each fault how its sample differs from the good ones, which is likely to be what broke the collate."""
    by_entry = {fault.entry: fault for fault in faults}
    good_samples = Census.of(layout for entry, layout in layouts.items() if entry not in by_entry)
    bad_layouts = {entry: layout for entry, layout in layouts.items() if entry in by_entry}
    for odd in unlike_the_census(good_samples, bad_layouts, 0.99, "the others"):
        by_entry[odd.entry].add_detail(f"{field_name(odd.path)} {odd.finding.problem}")


def _repeated(items: Iterable[_T], size: int) -> list[_T]:
    """Return the items over and over, until there are `size` of them."""
    return list(itertools.islice(itertools.cycle(items), size))


class _Oddity(NamedTuple):
    """The fault of a sample that is unlike the others, with the disagreement that shows it."""

    fault: Fault
    disagreement: Disagreement

    def rank(self) -> tuple[bool, bool]:
        """Return a key that sorts the likeliest reason first. A dtype, or a field that varies anyway, is unlikely."""
        return self.fault.aspect == "dtype", self.disagreement.is_variable


@dataclasses.dataclass
class CollateBisector:
    """Finds the samples that have made a batch fail, by collating parts of it again."""

    samples: Mapping[int, Any]  # The samples that were collated together, by their entries.
    error: Exception  # What the collate raised, or an `Unsendable` if the batch could not leave its worker.
    collate: Callable[[list[Any]], Any]
    name: str | None  # The name of a custom collate, and None for the default one.
    disagreements: Callable[[Mapping[int, Layout]], Iterable[Disagreement]]
    rescuing: bool  # Samples can be left out, so it is worth choosing some even where none is to blame.
    full_size: int = 0  # The size of the other batches, if this one is short.
    _errors_of_tries: list[Exception] = dataclasses.field(default_factory=list)

    def culprits(self) -> list[Fault]:
        """Return the faults of the samples that are the reason, or else one fault of the whole batch."""
        if machine_advice(self._cause):
            return [self.of_the_batch()]
        layouts = layouts_of(self.samples, is_stacked=not self._is_custom)
        if self._failed_in_sending:
            faults = self._failing_alone(may_name_all=True)
        elif not self._is_custom:
            faults = self._search_under_the_default_collate(layouts)
        else:
            with random_state_kept():
                if self.is_too_short:
                    return [self._of_a_short_batch()]
                faults = self._search_under_a_custom_collate(layouts)
        self._complete(faults, layouts)
        self._drop_unused_tracebacks(faults)
        if not faults:
            return [self.of_the_batch()]
        return faults

    def each_alone(self) -> list[Fault]:
        """Return a fault for each sample that fails on its own, even if all do.

        It is for a collate that is known to work on other samples.
        """
        return self._failing_alone(may_name_all=True)

    def of_the_batch(self) -> Fault:
        """Return the fault of the batch as a whole, which blames no sample."""
        fault = self._fault(None, self._cause)
        advice = machine_advice(self._cause)
        if not advice:
            if not self._failed_in_sending:
                fault.advise(_NO_SINGLE_SAMPLE)
            return fault
        # A worker's default collate stacks straight into shared memory, so the transfer can fail inside it.
        if self._failed_in_sending or advice in (SHARED_MEMORY, PAGE_FILE):
            problem = f"a worker cannot hand its batch over: {error_text(self._cause)}"
            fault.finding = transfer_failed(problem, self._cause)
        fault.amend(help=(advice,))
        return fault

    @functools.cached_property
    def is_too_short(self) -> bool:
        """Whether the collate takes these samples once they are repeated to fill a batch."""
        if not self.full_size:
            return False
        full_batch = _repeated(self.samples.values(), self.full_size)
        with may_fail():  # If the user's collate fails on a full batch too, the size is not the reason.
            self.collate(list(map(copy_of, full_batch)))
            return True
        return False

    @property
    def _is_custom(self) -> bool:
        return self.name is not None

    @property
    def _failed_in_sending(self) -> bool:
        return isinstance(self.error, Unsendable)

    @property
    def _cause(self) -> BaseException:
        """The error to show the user: what the collate raised, or what the pickling did."""
        if self._failed_in_sending and self.error.__cause__ is not None:
            return self.error.__cause__
        return self.error

    # The searches. Each returns an empty list if it cannot name a sample, and then the next one is tried.

    def _search_under_the_default_collate(self, layouts: Mapping[int, Layout]) -> list[Fault]:
        return (
            self._of_refused_types(layouts)
            or self._unlike_the_others(layouts, counts_varying_fields=True)
            or self._failing_alone(may_name_all=self.rescuing)
        )

    def _search_under_a_custom_collate(self, layouts: Mapping[int, Layout]) -> list[Fault]:
        """A field that varies is suspected last, since a custom collate may be there to handle it."""
        return (
            self._failing_alone(may_name_all=self.rescuing)
            or self._unlike_the_others(layouts, counts_varying_fields=False)
            or self._failing_in_pairs()
            or self._one_to_leave_out()
            or self._unlike_the_others(layouts, counts_varying_fields=True)
        )

    def _of_refused_types(self, layouts: Mapping[int, Layout]) -> list[Fault]:
        """Return a fault for each sample with a value that the default collate refuses. Each layout is tried once."""
        fault_by_layout: dict[tuple[tuple[FieldPath, FieldType], ...], Fault | None] = {}
        faults = []
        for entry, layout in layouts.items():
            key = tuple(layout.items())
            if key not in fault_by_layout:
                fault_by_layout[key] = uncollatable(self.samples[entry], lazy_too=True)
            fault = fault_by_layout[key]
            if fault is not None:
                faults.append(dataclasses.replace(fault, entry=entry))
        return faults

    def _unlike_the_others(self, layouts: Mapping[int, Layout], counts_varying_fields: bool) -> list[Fault]:
        """Return the faults of the samples whose layout is odd, if the rest of the batch collates without them."""
        oddities = self._oddities(layouts, counts_varying_fields)
        if not oddities:
            return []
        odd_entries = {oddity.fault.entry for oddity in oddities}
        usual_entries = [entry for entry in self.samples if entry not in odd_entries]
        if self._is_custom and not self._collates_at_either_size(usual_entries):
            return []
        if usual_entries:
            oddities = self._those_that_clash(oddities, usual_entries[0])
        return self._faults_for(oddities)

    def _oddities(self, layouts: Mapping[int, Layout], counts_varying_fields: bool) -> list[_Oddity]:
        """Return each way in which a sample is unlike the rest of the batch."""
        oddities = []
        for disagreement in self.disagreements(layouts):
            if counts_varying_fields or not disagreement.is_variable:
                oddities += [_Oddity(fault, disagreement) for fault in odd_samples(disagreement)]
        return oddities

    def _faults_for(self, oddities: list[_Oddity]) -> list[Fault]:
        """Return the oddities' faults, likeliest first. A field that varies is one fault, unless samples must go."""
        oddities = sorted(oddities, key=_Oddity.rank)
        faults = [oddity.fault for oddity in oddities]
        likeliest = oddities[0].disagreement
        if likeliest.is_variable and not self.rescuing:
            faults = [fault_of_the_field(likeliest)]
        if self._is_custom:
            for fault in faults:
                make_the_reason_for(fault, self.name, self.error)
        return faults

    def _collates_at_either_size(self, entries: Sequence[int]) -> bool:
        """Return True if these samples collate as they are, or repeated to the batch's size, which it may need."""
        if not entries:
            return False
        return self._collates(entries) or self._collates(_repeated(entries, len(self.samples)))

    def _those_that_clash(self, oddities: list[_Oddity], usual_entry: int) -> list[_Oddity]:
        """Return the oddities whose sample does not collate with a usual one, or all of them if there is no such.

        Some oddities stack, and those samples are delivered as they would be.
        """

        @functools.cache
        def fits(entry: int) -> bool:
            return self._collates([usual_entry, entry]) and self._collates([entry, usual_entry])

        clashing = [oddity for oddity in oddities if not fits(oddity.fault.entry)]
        return clashing or oddities

    def _failing_alone(self, may_name_all: bool) -> list[Fault]:
        """Return a fault for each sample that fails on its own.

        If all of several samples do, the collate is rather at fault, and none is named unless `may_name_all`.
        """
        failures = self._try_each(self.samples, lambda entry: [entry])
        good_entries = [entry for entry in self.samples if entry not in failures]
        if good_entries:
            # A collate that filters a sample out fails on that one alone, for want of any other.
            in_company = self._try_each(failures, lambda entry: [good_entries[0], entry])
            failures = {entry: failures[entry] for entry in in_company}
        elif len(self.samples) > 1:
            failures = self._failures_in_full_batches(failures)
            if len(failures) == len(self.samples) and not may_name_all:
                return []
        return self._faults(failures)

    def _failures_in_full_batches(self, failures_alone: _Failures) -> _Failures:
        """Return the samples that fail also in a whole batch of their copies. The collate may just need that size."""
        step = math.ceil(len(failures_alone) / _MOST_FULL_BATCHES)
        tried = list(failures_alone)[::step]
        size = self.full_size or len(self.samples)
        failures = self._try_each(tried, lambda entry: [entry] * size)
        if len(failures) == len(tried):
            return failures_alone | failures  # Those that were not tried are taken to fail too.
        return failures

    def _failing_in_pairs(self) -> list[Fault]:
        """Return the faults of the few samples that do not collate with one that all the rest collate with."""
        if len(self.samples) < 4:
            return []
        for partner in list(self.samples)[:_MOST_PARTNERS]:
            failures = self._failures_beside(partner)
            rest = [entry for entry in self.samples if entry not in failures]
            are_few = 0 < 3 * len(failures) <= len(rest)
            if are_few and self._collates(rest):
                return self._faults(failures)
        return []

    def _failures_beside(self, partner: int) -> _Failures:
        """Collate each other sample in a pair with `partner`, and return the failures."""
        return self._try_each(self._all_but(partner), lambda entry: [partner, entry])

    def _one_to_leave_out(self) -> list[Fault]:
        """Return the fault of the one sample without which the rest collate, if there is just one."""
        if not 2 < len(self.samples) <= _MOST_LEFT_OUT_SINGLY:
            return []
        candidates = [entry for entry in self.samples if self._collates(self._all_but(entry))]
        if len(candidates) != 1:
            return []
        return [self._fault(candidates[0], self.error)]

    def _all_but(self, left_out: int) -> list[int]:
        return [entry for entry in self.samples if entry != left_out]

    # Trying the collate.

    def _try_each(self, entries: Iterable[int], batch_for: Callable[[int], list[int]]) -> _Failures:
        """Collate the batch that `batch_for` makes for each entry, and return the failures."""
        failures = {}
        for entry in entries:
            error = self._try(batch_for(entry))
            if error is not None:
                failures[entry] = error
        return failures

    def _collates(self, entries: Sequence[int]) -> bool:
        return self._try(entries) is None

    def _try(self, entries: Sequence[int]) -> Exception | None:
        """Collate these samples, and pickle the batch if that is what has failed. Return the error, if there is one."""
        samples = [self.samples[entry] for entry in entries]
        if self._is_custom:
            samples = list(map(copy_of, samples))  # It may change them.
        try:
            batch = self.collate(samples)
        except Exception as error:
            self._errors_of_tries.append(error)
            return error
        if self._failed_in_sending:
            return pickling_error(batch)
        return None

    def _drop_unused_tracebacks(self, faults: Sequence[Fault]) -> None:
        """Cut off the tracebacks of the tries. They lead back here, and would keep the samples until a collection."""
        in_use = {id(fault.error) for fault in faults}
        for error in self._errors_of_tries:
            if id(error) not in in_use:
                error.__traceback__ = None
        self._errors_of_tries.clear()

    # Making the faults.

    def _faults(self, failures: _Failures) -> list[Fault]:
        return [self._fault(entry, error) for entry, error in failures.items()]

    def _fault(self, entry: int | None, error: BaseException) -> Fault:
        """Return the fault of the sample at `entry`, or else of the batch, for the step that has failed."""
        if self._failed_in_sending:
            fault = self._unpicklable(entry, error)
        else:
            fault = collate_raised(self.name, error, entry)
        if entry is not None:
            fault.amend(checksum=checksum(self.samples[entry]))  # By this `exclude` knows the sample again.
        return fault

    def _unpicklable(self, entry: int | None, error: BaseException) -> Fault:
        problem = f"cannot be pickled out of the worker: {error_text(error)}"
        if entry is None:
            finding = transfer_failed(f"a batch {problem}", error, _PLAIN_DATA)
        else:
            finding = transfer_failed(problem, error, _PLAIN_DATA)
            finding = amend(finding, field=_unpicklable_field(self.samples[entry]))
        return Fault(finding, error=error, entry=entry, deliverable=False)

    def _of_a_short_batch(self) -> Fault:
        fault = self._fault(None, self._cause)
        fault.add_detail(f"this batch has {count(len(self.samples), 'sample')}, and it works on {self.full_size}")
        fault.advise("pass drop_last=True, or make the collate_fn take a short last batch")
        return fault

    def _complete(self, faults: Sequence[Fault], layouts: Mapping[int, Layout]) -> None:
        """Make each fault an error that stops its batch, even if it is of a kind that is otherwise a warning."""
        for fault in faults:
            fault.deliverable = False
            fault.amend(level="error")
            if fault.error is None:
                fault.error = self._cause
        if self._is_custom:
            _add_differences([fault for fault in faults if fault.got is None], layouts)


def _unpicklable_field(sample: Any) -> str | None:
    """Return the name of the sample's first field that cannot be pickled, or None if none is found."""
    try:
        paths = [path for path, value in leaves(sample) if pickling_error(value) is not None]
    except TooDeep:
        return None
    if not paths:
        return None
    return field_name(paths[0])
