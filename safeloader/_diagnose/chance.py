"""Is a fault the sample's own, or does a random transform cause it?

Where a load draws random numbers, the sample is loaded with its random transforms switched off. If that cannot be done,
it has to fail in many loads in a row. Where no draw is seen there may still be one, so it has to fail in a few.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .._core.faults import Fault
from .._core.findings import Blame
from . import chains, child, fields, files, origin, proof
from .recurrence import can_be_checked, shows
from .trace import Trace, trace_of

_MORE_LOADS_IF_NO_DRAW = 2
_LOADS = 32
_LOADS_IF_OTHERS_FAIL = 400
_FEWEST_LOADS = 12  # where they are slow
_SECONDS_FOR_A_PROOF = 3.0
_ROUNDS, _SECONDS_FOR_A_NAME = 60, 1.0


class Judgement(NamedTuple):
    blame: Blame
    trace: Trace | None  # of a load that shows the fault
    needs_a_random_step: bool = False  # the sample is fine with its random transforms switched off
    step: Any = None  # the one that causes the fault


class Trial:
    """Further loads of one bad sample. `get_goods` gives the traces of a few samples that are free of the fault."""

    def __init__(self, fault: Fault, dataset: Any, traces: Sequence[Trace], get_goods: Callable[[], list[Trace]]):
        self._fault, self._dataset, self._traces, self._get_goods = fault, dataset, traces, get_goods
        self._key = traces[0].key
        self._showing = [trace for trace in traces if shows(fault, trace)]

    def judge(self, find_step: bool, comes_and_goes: bool) -> Judgement:
        first = next(iter(self._showing), None)
        always = len(self._showing) == len(self._traces)
        is_random = any(trace.is_random for trace in self._traces)
        if self._fault.finding.blame is not None or (always and self._one_file_fails()):
            return Judgement("sample" if always else "nothing", first)
        if not is_random:
            return Judgement(self._with_no_draw_seen(comes_and_goes) if always else "nothing", first)
        if not can_be_checked(self._fault):
            return Judgement("unconfirmed", first)
        steps = self._random_steps()
        if steps and (judgement := self._without(steps, find_step)):
            return judgement
        first = first or self._look_for_the_fault()
        if first is None:
            return Judgement("nothing", None)
        if self._is_odd_in_its_own_file(first):
            return Judgement("sample", first)
        return Judgement(self._in_many_loads() if always else "nothing", first)

    def _with_no_draw_seen(self, comes_and_goes: bool) -> Blame:
        """A generator may be out of sight. It is likely to be, once another sample with this fault has loaded."""
        if not can_be_checked(self._fault):
            return "sample"
        if comes_and_goes:
            return self._in_many_loads()
        if all(self._shows_again() for _ in _rounds(_MORE_LOADS_IF_NO_DRAW, _SECONDS_FOR_A_NAME)):
            return "sample"
        return "nothing"

    def _one_file_fails(self) -> bool:
        """True if each load fails in reading one and the same file."""
        failed = set()
        for trace in self._traces:
            read = [each.source for each in trace.reads]
            failed.add(files.from_exception(trace.error) or proof.undecodable(trace.error, read))
        return len(failed) == 1 and None not in failed

    def _random_steps(self) -> list[Any]:
        """The random transforms that can be switched off. The one that raises stays on, or nothing would be tried."""
        raising = self._fault.finding.transform if self._fault.aspect == "raised" else None
        steps = {id(step): step for trace in self._traces for step in trace.random_steps}
        return [step for step in steps.values() if _can_switch_off(step) and chains.step_name(step) != raising]

    def _without(self, steps: list[Any], find_step: bool) -> Judgement | None:
        """What loads with no random transforms show. None if the pipeline does not work without them."""
        fault = self._fault
        if fault.aspect not in ("values", "raised", "other"):
            return None  # a crop or a resize is what gives a sample its shape
        others = [good.key for good in self._get_goods()]
        with _switched_off(steps):
            plain = self._trace()
            if shows(fault, plain):
                if not any(self._is_fine(other) for other in others):
                    return None
                return self._judge_without_steps(plain)
        if plain.error is not None:
            return None
        if plain.is_random:
            return None if self._shows_without(steps, _LOADS) else self._cleared(steps, find_step)
        return self._cleared(steps, find_step)

    def _judge_without_steps(self, plain: Trace) -> Judgement:
        trace = next(iter(self._showing), plain)
        if not plain.is_random:
            return Judgement("sample" if self._shows_again() else "nothing", trace)
        if self._is_odd_in_its_own_file(plain):
            return Judgement("sample", trace)
        return Judgement(self._in_many_loads(), trace)

    def _cleared(self, steps: list[Any], find_step: bool) -> Judgement:
        step = self._step_that_causes_it(steps) if find_step else None
        return Judgement("nothing", next(iter(self._showing), None), needs_a_random_step=True, step=step)

    def _step_that_causes_it(self, steps: list[Any]) -> Any:
        """The transform that brings the fault on when it is the only random one."""
        for round_number in _rounds(_ROUNDS, _SECONDS_FOR_A_NAME):
            for step in steps:
                if self._shows_without([other for other in steps if other is not step], 1):
                    # A fault that comes and goes by itself is no transform's.
                    return None if self._shows_without(steps, 8 + 4 * round_number) else step
        return None

    def _shows_without(self, steps: list[Any], loads: int) -> bool:
        with _switched_off(steps):
            return any(self._shows_again() for _ in _rounds(loads, _SECONDS_FOR_A_NAME))

    def _look_for_the_fault(self) -> Trace | None:
        traces = (self._trace() for _ in _rounds(_LOADS, _SECONDS_FOR_A_NAME))
        return next((trace for trace in traces if shows(self._fault, trace)), None)

    def _is_odd_in_its_own_file(self, trace: Trace) -> bool:
        """True if a file that every load of the sample reads is already odd as it is read."""
        fault = self._fault
        if fault.got is None or not trace.reads:
            return False
        own = trace.sources.intersection(*(each.sources for each in self._traces))
        odd = [source for source in own if origin.was_odd_as_read(fault, source, trace, self._get_goods())]
        return any(not fields.is_another_fields(fault, source, trace.sample) for source in odd)

    def _in_many_loads(self) -> Blame:
        blame = self._in_a_row(_LOADS)
        if blame != "sample":
            return blame
        others = [good.key for good in self._get_goods()]
        loads = zip(itertools.cycle(others), _rounds(_LOADS, _SECONDS_FOR_A_NAME))
        if others and all(self._is_fine(other) for other, _ in loads):
            return "sample"
        return self._in_a_row(_LOADS_IF_OTHERS_FAIL)  # the fault is so likely that it may recur often by chance

    def _in_a_row(self, most: int) -> Blame:
        done = 0
        for _ in _rounds(most, _SECONDS_FOR_A_PROOF):
            if not self._shows_again():
                return "nothing"
            done += 1
        return "sample" if done >= _FEWEST_LOADS else "unconfirmed"

    def _trace(self) -> Trace:
        with child.failures_uncounted():
            return trace_of(self._dataset, self._key, self._fault.violates)

    def _load(self, key: Any) -> Trace:
        """A load that is not watched, and so is quick."""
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


def _rounds(most: int, seconds: float) -> Iterator[int]:
    deadline = time.monotonic() + seconds
    return itertools.takewhile(lambda _: time.monotonic() < deadline, range(most))


def _can_switch_off(step: Any) -> bool:
    """True for an object of a class that is written in Python. A `Compose` has steps that must stay on."""
    if isinstance(step, type) or hasattr(step, "__code__") or chains.step_name(step).endswith("Compose"):
        return False
    return hasattr(type(step).__call__, "__code__")


def _unchanged(*inputs: Any, **named: Any) -> Any:
    if not inputs:
        return named
    return inputs[0] if len(inputs) == 1 else inputs


@contextlib.contextmanager
def _switched_off(steps: Sequence[Any]) -> Iterator[None]:
    """Make these transforms return what they are given. Python looks for `__call__` in the class."""
    off = {id(step) for step in steps}

    def skipping(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(self: Any, /, *inputs: Any, **named: Any) -> Any:
            if id(self) in off:
                return _unchanged(*inputs, **named)
            return original(self, *inputs, **named)

        return call

    own_calls = {type(step): vars(type(step)).get("__call__") for step in steps}
    for cls in own_calls:
        cls.__call__ = skipping(cls.__call__)
    try:
        yield
    finally:
        for cls, own_call in own_calls.items():
            if own_call is None:
                del cls.__call__
            else:
                cls.__call__ = own_call
