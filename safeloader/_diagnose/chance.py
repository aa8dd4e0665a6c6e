"""Deciding whether a fault is the sample's own, or comes about by chance.

Where a load draws random numbers, the sample is loaded with its random transforms switched off. If that cannot be done,
it has to fail in many loads in a row. Where no draw is seen there may still be one, so it has to fail in a few.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .._core.evidence import Source
from .._core.faults import Fault
from .._core.fields import FieldType, read_out, type_of, value_at
from .._core.findings import Blame
from .._core.outside_causes import causes_of
from .._core.user_code import may_fail
from . import child, field_match, files, origin, transforms
from .trace import Trace, trace_of

_MORE_LOADS_IF_NO_DRAW = 2
_LOADS = 32
_LOADS_IF_OTHERS_FAIL = 400
_FEWEST_LOADS = 12  # where they are slow
_SECONDS_FOR_A_PROOF = 3.0
_ROUNDS_FOR_A_NAME = 60
_SECONDS_FOR_A_SEARCH = 1.0


def can_be_checked(fault: Fault) -> bool:
    """Return False for a fault that does not show in the sample alone, such as one that a collate meets."""
    return fault.aspect == "raised" or fault.got is not None or fault.recurs is not None


def shows(fault: Fault, trace: Trace) -> bool:
    """Return True if this load went wrong in the way that `fault` did. A fault that cannot be checked always shows."""
    if fault.aspect == "raised":
        return trace.error is not None and _is_the_same_error(fault, trace.error)
    if trace.error is not None:
        return False
    if fault.got is None:
        return fault.recurs is None or fault.recurs(trace.sample)

    with may_fail():  # this time the sample may lack the field, or have something else in it
        value = value_at(trace.sample, fault.path)
        if fault.violates is not None:
            return fault.violates(value)
        if fault.got.kind in ("mapping", "sequence", "numbers"):
            value = read_out(value)
        return _is_odd_alike(fault, fault.got, type_of(value))
    return False


def _is_the_same_error(fault: Fault, error: BaseException) -> bool:
    if type(causes_of(error)[-1]).__name__ != fault.finding.cause:
        return False
    if fault.error is None:
        return True
    # In a confined child, an inherited pipe or socket raises an OSError of its own.
    return getattr(error, "errno", None) == getattr(fault.error, "errno", None)


def _is_odd_alike(fault: Fault, then: FieldType, now: FieldType) -> bool:
    """Return True if a field is still wrong as it was. Other sizes may differ, as they do after a random resize."""
    if now == then:
        return True
    if then.kind == "numbers" and now.kind == "sequence":
        return True

    shape_then = then.shape or ()
    shape_now = now.shape or ()
    if now._replace(shape=None) != then._replace(shape=None) or len(shape_now) != len(shape_then):
        return False
    if fault.aspect != "shape":
        return then.kind in ("tensor", "ndarray", "image")

    wanted = fault.wanted_shape
    if wanted is None or "..." in wanted or None in (then.shape, now.shape):
        return False
    if len(wanted) != len(shape_then):
        return True
    wrong_axes = [axis for axis, size in enumerate(wanted) if isinstance(size, int) and shape_then[axis] != size]
    return bool(wrong_axes) and all(shape_now[axis] == shape_then[axis] for axis in wrong_axes)


class Judgement(NamedTuple):
    """What further loads of a bad sample have established."""

    blame: Blame
    trace: Trace | None  # of a load that shows the fault
    is_fine_without_chance: bool = False  # the sample is fine with its random transforms switched off
    transform: Any = None  # the random one that causes the fault


class Retrial:
    """Loads one bad sample again until it is clear whether chance explains its fault.

    `traces` are of the loads that have been made so far. `get_good_traces` gives those of a few good samples.
    """

    def __init__(
        self, fault: Fault, dataset: Any, traces: Sequence[Trace], get_good_traces: Callable[[], list[Trace]]
    ) -> None:
        self._fault = fault
        self._dataset = dataset
        self._traces = traces
        self._get_good_traces = get_good_traces
        self._key = traces[0].key
        showing = [trace for trace in traces if shows(fault, trace)]
        self._first_showing = next(iter(showing), None)
        self._always_shows = len(showing) == len(traces)

    def judge(self, find_transform: bool, comes_and_goes: bool) -> Judgement:
        """Return who is to blame. The fault `comes_and_goes` if another sample with it has loaded on a retry."""
        trace = self._first_showing
        if self._fault.finding.blame is not None:
            return Judgement(_blame_if(self._always_shows), trace)
        if self._always_shows and self._fails_on_one_file():
            return Judgement("sample", trace)
        if not any(each.is_random for each in self._traces):
            return Judgement(self._blame_with_no_draw_seen(comes_and_goes), trace)
        if not can_be_checked(self._fault):
            return Judgement("unconfirmed", trace)

        judgement = self._judge_without_random_transforms(find_transform)
        if judgement is not None:
            return judgement
        return self._judge_with_random_transforms()

    def _fails_on_one_file(self) -> bool:
        """Return True if each load fails in reading one and the same file."""
        failed_on = {_file_failed_on(trace) for trace in self._traces}
        return len(failed_on) == 1 and None not in failed_on

    def _blame_with_no_draw_seen(self, comes_and_goes: bool) -> Blame:
        """Return the blame where a generator may be out of sight, as is likely if the fault `comes_and_goes`."""
        if not self._always_shows:
            return "nothing"
        if not can_be_checked(self._fault):
            return "sample"
        if comes_and_goes:
            return self._blame_after_many_loads()
        loads = _rounds(_MORE_LOADS_IF_NO_DRAW, _SECONDS_FOR_A_SEARCH)
        return _blame_if(all(self._shows_again() for _ in loads))

    def _judge_with_random_transforms(self) -> Judgement:
        trace = self._first_showing
        if trace is None:
            trace = self._look_for_the_fault()
        if trace is None:
            return Judgement("nothing", None)
        if self._is_odd_in_its_own_file(trace):
            return Judgement("sample", trace)
        if not self._always_shows:
            return Judgement("nothing", trace)
        return Judgement(self._blame_after_many_loads(), trace)

    def _random_transforms(self) -> list[Any]:
        """Return those that can be switched off. The one that raises stays on, or nothing would be tried."""
        raising = None
        if self._fault.aspect == "raised":
            raising = self._fault.finding.transform
        drawing = {id(transform): transform for trace in self._traces for transform in trace.random_transforms}
        return [each for each in drawing.values() if _can_switch_off(each) and transforms.name_of(each) != raising]

    def _judge_without_random_transforms(self, find_transform: bool) -> Judgement | None:
        """Return what loads without them show, or None if the pipeline does not work without them."""
        random_transforms = self._random_transforms()
        if not random_transforms:
            return None
        if self._fault.aspect not in ("values", "raised", "other"):
            return None  # a crop or a resize is what gives a sample its shape

        good_keys = self._good_keys()
        with _switched_off(random_transforms):
            plain = self._trace()
            if shows(self._fault, plain):
                if not any(map(self._is_fine, good_keys)):
                    return None
                return Judgement(self._blame_for_plain_load(plain), self._first_showing or plain)

        if plain.error is not None:
            return None
        if plain.is_random and self._shows_without(random_transforms, _LOADS):
            return None

        transform = None
        if find_transform:
            transform = self._transform_that_causes_it(random_transforms)
        return Judgement("nothing", self._first_showing, is_fine_without_chance=True, transform=transform)

    def _blame_for_plain_load(self, plain: Trace) -> Blame:
        """Return the blame for a fault that shows with the random transforms off. They are still off."""
        if not plain.is_random:
            return _blame_if(self._shows_again())
        if self._is_odd_in_its_own_file(plain):
            return "sample"
        return self._blame_after_many_loads()

    def _transform_that_causes_it(self, random_transforms: list[Any]) -> Any:
        """Return the transform that brings the fault on when it is the only random one, or None."""
        for round_number in _rounds(_ROUNDS_FOR_A_NAME, _SECONDS_FOR_A_SEARCH):
            for transform in random_transforms:
                others = [other for other in random_transforms if other is not transform]
                if not self._shows_without(others, loads=1):
                    continue
                # A fault that comes and goes by itself is no transform's. A rare one takes longer to show that.
                if self._shows_without(random_transforms, loads=8 + 4 * round_number):
                    return None
                return transform
        return None

    def _shows_without(self, off: list[Any], loads: int) -> bool:
        """Return True if any of so many loads shows the fault while these transforms are switched off."""
        with _switched_off(off):
            return any(self._shows_again() for _ in _rounds(loads, _SECONDS_FOR_A_SEARCH))

    def _look_for_the_fault(self) -> Trace | None:
        for _ in _rounds(_LOADS, _SECONDS_FOR_A_SEARCH):
            trace = self._trace()
            if shows(self._fault, trace):
                return trace
        return None

    def _is_odd_in_its_own_file(self, trace: Trace) -> bool:
        """Return True if a file that every load of the sample reads is already odd as it is read."""
        fault = self._fault
        if fault.got is None:
            return False
        for source in trace.sources.intersection(*(each.sources for each in self._traces)):
            was_odd = origin.was_odd_as_read(fault, source, trace, self._get_good_traces())
            if was_odd and not field_match.belongs_to_another_field(fault, source, trace.sample):
                return True
        return False

    def _blame_after_many_loads(self) -> Blame:
        """Return the blame by the number of failures in a row, which must be more where other samples fail too."""
        blame = self._blame_after(_LOADS)
        if blame != "sample":
            return blame

        good_keys = self._good_keys()
        loads = zip(itertools.cycle(good_keys), _rounds(_LOADS, _SECONDS_FOR_A_SEARCH))
        if good_keys and all(self._is_fine(key) for key, _ in loads):
            return "sample"
        return self._blame_after(_LOADS_IF_OTHERS_FAIL)

    def _blame_after(self, most_loads: int) -> Blame:
        failures = 0
        for _ in _rounds(most_loads, _SECONDS_FOR_A_PROOF):
            if not self._shows_again():
                return "nothing"
            failures += 1
        if failures < _FEWEST_LOADS:
            return "unconfirmed"
        return "sample"

    def _good_keys(self) -> list[Any]:
        return [good.key for good in self._get_good_traces()]

    def _trace(self) -> Trace:
        with child.failures_uncounted():
            return trace_of(self._dataset, self._key, self._fault.violates)

    def _load(self, key: Any) -> Trace:
        """Return only the sample or the exception of a load, which is not watched and so is quick."""
        try:
            with child.failures_uncounted():
                return Trace(key=key, sample=child.load_again(self._dataset, key))
        except Exception as error:
            return Trace(key=key, error=error)

    def _shows_again(self) -> bool:
        return shows(self._fault, self._load(self._key))

    def _is_fine(self, key: Any) -> bool:
        load = self._load(key)
        return load.error is None and not shows(self._fault, load)


def _blame_if(fails_again: bool) -> Blame:
    if fails_again:
        return "sample"
    return "nothing"


def _file_failed_on(trace: Trace) -> Source | None:
    """Return the file that a load's exception names, or that a decoder raised it on."""
    named = files.from_exception(trace.error)
    if named is not None:
        return named
    return files.being_decoded(trace.error, [read.source for read in trace.reads])


def _rounds(most: int, seconds: float) -> Iterator[int]:
    """Count up to `most`, and stop early once the time is up."""
    deadline = time.monotonic() + seconds
    return itertools.takewhile(lambda _: time.monotonic() < deadline, range(most))


def _can_switch_off(transform: Any) -> bool:
    """Return True for an object of a class that is written in Python. A `Compose` has parts that must stay on."""
    if isinstance(transform, type) or hasattr(transform, "__code__"):
        return False
    if transforms.name_of(transform).endswith("Compose"):
        return False
    return hasattr(type(transform).__call__, "__code__")


def _unchanged(*inputs: Any, **named: Any) -> Any:
    """Return what a transform is given, in the form in which it would return it."""
    if not inputs:
        return named  # as albumentations does
    if len(inputs) == 1:
        return inputs[0]
    return inputs


@contextlib.contextmanager
def _switched_off(off: Sequence[Any]) -> Iterator[None]:
    """Make these transforms return what they are given. Their classes are patched, as `__call__` is read there."""
    ids = {id(transform) for transform in off}

    def skipping(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(self: Any, /, *inputs: Any, **named: Any) -> Any:
            if id(self) in ids:
                return _unchanged(*inputs, **named)
            return original(self, *inputs, **named)

        return call

    own_calls = {type(transform): vars(type(transform)).get("__call__") for transform in off}
    for cls in own_calls:
        cls.__call__ = skipping(cls.__call__)
    try:
        yield
    finally:
        for cls, own_call in own_calls.items():
            if own_call is None:
                del cls.__call__  # it is inherited
            else:
                cls.__call__ = own_call
