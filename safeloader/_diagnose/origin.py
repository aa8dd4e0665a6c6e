"""Finding where a sample became what it is: in its file, in a transform, or in `__getitem__`.

Each function compares `bad`, the trace of a load that shows the fault, with the traces of a few good samples.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from .._core.evidence import Source
from .._core.faults import Fault
from . import files, images, pairs, steps, transforms
from .outlines import Outline, is_odd, properties
from .trace import Trace, TransformCall

_TOLERANCE = 0.1  # a spectrogram's length follows its recording's only roughly

_Outlines = Sequence[Outline | None]


class _AsRead(NamedTuple):
    """The array that came out of one of the bad sample's files, and out of the corresponding file of each good one."""

    ours: Outline | None
    usual: _Outlines


def _as_read(source: Source | None, bad: Trace, good_traces: Sequence[Trace]) -> _AsRead:
    """Return what was read from `source`. Files correspond by the order in which their samples read them."""
    if source is None:
        return _AsRead(None, [])
    for number, read in enumerate(bad.distinct_reads()):
        if read.source.path == source.path and source.member in (None, read.source.member):
            their_reads = [good.distinct_reads() for good in good_traces]
            return _AsRead(read.output, [reads[number].output for reads in their_reads if number < len(reads)])
    return _AsRead(None, [])


def was_odd_as_read(fault: Fault, source: Source, bad: Trace, good_traces: Sequence[Trace]) -> bool:
    """Return True if the array was already odd when it came out of `source`, in the way that the fault is about."""
    as_read = _as_read(source, bad, good_traces)
    return _is_odd_as_reported(fault, as_read.ours, as_read.usual)


def _is_odd_as_reported(fault: Fault, ours: Outline | None, usual: _Outlines) -> bool:
    """Return True if a value from earlier in the load is odd, and that explains what is wrong with the sample."""
    if ours is None or not is_odd(ours, usual, fault.aspect):
        return False
    if fault.got is None:
        return True
    if fault.got.keys is not None:
        return False  # an outline holds arrays, and says nothing of keys

    got, wanted = fault.got.shape, fault.wanted_shape
    if fault.aspect != "shape" or not got or wanted is None or "..." in wanted:
        return True
    theirs = next(outline for outline in usual if outline is not None)
    return _explains_the_shape(ours, theirs, got, wanted)


def _explains_the_shape(ours: Outline, theirs: Outline, got: tuple[int, ...], wanted: tuple[int | str, ...]) -> bool:
    """Return True if `ours` differs from `theirs` as the sample's shape does from the wanted one."""
    reported_ratios = _ratios(got, wanted)
    for our_type, their_type in zip(ours.field_types, theirs.field_types):
        our_shape = our_type.shape or ()
        their_shape = their_type.shape or ()
        if len(our_shape) != len(their_shape):
            # A grayscale image gets its channel axis back on the way.
            has_one_channel = any(size == 1 and want != 1 for size, want in zip(got, wanted))
            return len(got) != len(wanted) or has_one_channel

        for ratio in _ratios(our_shape, their_shape):
            if any(math.isclose(reported, ratio, rel_tol=_TOLERANCE) for reported in reported_ratios):
                return True
    return False


def _ratios(shape: Sequence[int], usual: Sequence[int | str]) -> list[float]:
    """Return by what factor each axis that differs is larger than usual."""
    return [size / want for size, want in zip(shape, usual) if isinstance(want, int) and want not in (0, size)]


def _about_the_others(usual: _Outlines) -> str:
    """Return a clause on what the good samples were like, if they were all alike."""
    texts = {str(outline._replace(value_range=None)) for outline in usual if outline is not None}
    if len(texts) != 1:
        return ""
    return f"; other samples are {texts.pop()}"


def _usual_inputs(call: TransformCall, good_traces: Sequence[Trace]) -> _Outlines:
    """Return what the same transform was given in the loads of the good samples."""
    return [other.before for good in good_traces for other in good.calls if other.position == call.position]


def add_origin_of_exception(fault: Fault, source: Source | None, bad: Trace, good_traces: Sequence[Trace]) -> None:
    """Say which transform raised and on what input, and whether the array from the sample's file was already odd."""
    unfinished = [call for call in bad.calls if not call.finished]
    last_call = None
    if unfinished:
        last_call = unfinished[-1]
        if fault.finding.origin is None and not files.failed_in_a_decoder(bad.error):
            fault.amend(transform=transforms.name_of(last_call.transform))
    elif bad.calls:
        last_call = bad.calls[-1]

    if last_call is not None and fault.finding.transform == transforms.name_of(last_call.transform):
        fault.amend(origin=_raised_in(last_call, good_traces))
    elif bad.failed_chain is not None and not files.failed_in_a_decoder(bad.error):
        fault.amend(origin=fault.finding.origin or steps.raised_in(bad.failed_chain))

    if not good_traces:
        fault.amend(details=(*fault.finding.details, *steps.lines_of(bad)))
        return
    pairs.add_sizes_of_files(fault, bad, good_traces)

    as_read = _as_read(source, bad, good_traces)
    if not is_odd(as_read.ours, as_read.usual, "raised"):
        return
    already = f"already {as_read.ours} when read from the file{_about_the_others(as_read.usual)}"
    if fault.finding.origin is None:
        fault.amend(origin=already)
    elif last_call is None or as_read.ours != last_call.before:
        fault.add_detail(already)
    if unfinished and _differs_only_in_channels(unfinished[-1], good_traces):
        images.advise_on_the_mode(fault, as_read.ours, as_read.usual)


def _differs_only_in_channels(call: TransformCall, good_traces: Sequence[Trace]) -> bool:
    """Return True if the good samples gave this transform three channels, and this one another number of that size."""
    if call.before is None:
        return False
    shape = call.before.field_types[0].shape
    if shape is None or len(shape) != 3 or shape[0] == 3:
        return False
    usual = {outline.field_types[0].shape for outline in _usual_inputs(call, good_traces) if outline is not None}
    return usual == {(3, *shape[1:])}


def _raised_in(call: TransformCall, good_traces: Sequence[Trace]) -> str:
    text = steps.raised_in(call)
    if call.before is None:
        return text
    others = _about_the_others(_usual_inputs(call, good_traces))
    if others.endswith(str(call.before)):
        return text
    return text + others


def _calls_behind(fault: Fault, bad: Trace, good_traces: Sequence[Trace]) -> list[TransformCall]:
    """Return the calls that made the field at fault. There are none if no chain ends in something like it."""
    by_chain = collections.defaultdict(list)
    for call in bad.calls:
        by_chain[call.chain].append(call)

    for chain, calls in reversed(by_chain.items()):
        if not _ends_in_the_fault(fault, calls[-1], good_traces):
            continue
        # One chain may feed the next, as with a transform of its own that follows a Compose.
        earlier = [call for call in bad.calls if call.chain < chain]
        while earlier and earlier[-1].after is not None and earlier[-1].after == calls[0].before:
            calls.insert(0, earlier.pop())
        return calls
    return []


def _ends_in_the_fault(fault: Fault, last: TransformCall, good_traces: Sequence[Trace]) -> bool:
    """Return True if the result of a chain is odd or, with no good one to compare, is like the field at fault."""
    usual_results = []
    for good in good_traces:
        calls = [call for call in good.calls if call.chain == last.chain]
        if calls:
            usual_results.append(calls[-1].after)
    if usual_results:
        return is_odd(last.after, usual_results, fault.aspect)

    if last.after is None or fault.got not in last.after.field_types:
        return False
    return fault.aspect != "values" or any(last.after.violating)


def feeds_the_odd_chain(fault: Fault, source: Source, bad: Trace, good_traces: Sequence[Trace]) -> bool:
    """Return True if the transforms that made the field at fault began with what was read from this file."""
    as_read = _as_read(source, bad, good_traces).ours
    calls = _calls_behind(fault, bad, good_traces)
    if as_read is None or not calls:
        return False
    return calls[0].before == as_read


def add_origin_of_odd_sample(fault: Fault, source: Source | None, bad: Trace, good_traces: Sequence[Trace]) -> None:
    """Say where a sample that has loaded became odd. The transforms are walked backwards, as far as its file."""
    calls = _calls_behind(fault, bad, good_traces)
    colourless = _call_that_drops_the_colours(fault, calls, good_traces)
    if colourless is not None:
        _name_the_transform(fault, colourless)
        return

    usual_inputs: _Outlines = []
    for call in reversed(calls):
        # A transform under RandomApply may have no counterpart, and then the good samples were as at the next one.
        usual_inputs = _usual_inputs(call, good_traces) or usual_inputs
        if _had_a_fine_input(call, fault, usual_inputs):
            _name_the_transform(fault, call)
            return

    first_input = None
    if calls:
        first_input = calls[0].before
    as_read = _as_read(source, bad, good_traces)

    if _is_odd_as_reported(fault, as_read.ours, as_read.usual):
        fault.amend(origin=_odd_in_the_file(fault, as_read))
    elif not good_traces:
        return  # every sample is like this one, so its file is no more the cause than any other
    elif _is_odd_as_reported(fault, first_input, usual_inputs):
        fault.amend(origin=_odd_before_the_transforms(first_input, as_read.ours))
    elif as_read.ours is not None and fault.got is not None and fault.got.shape:  # no label comes out of an image
        fault.amend(origin=_as_it_was_read(fault, as_read.ours, as_read.usual))


def _call_that_drops_the_colours(
    fault: Fault, calls: Sequence[TransformCall], good_traces: Sequence[Trace]
) -> TransformCall | None:
    """Return the call that took the three channels which the field lacks, unless good samples lose theirs too."""
    if images.channels_instead_of_three(fault) in (None, 3):
        return None
    if any(_drops_the_colours(call) for good in good_traces for call in good.calls):
        return None
    return next(filter(_drops_the_colours, reversed(calls)), None)


def _drops_the_colours(call: TransformCall) -> bool:
    if call.before is None or call.after is None:
        return False
    return _has_three_channels(call.before) and not _has_three_channels(call.after)


def _has_three_channels(outline: Outline) -> bool:
    shape = outline.field_types[0].shape or ()
    return len(shape) == 3 and 3 in (shape[0], shape[-1])


def _as_it_was_read(fault: Fault, ours: Outline, usual: _Outlines) -> str:
    """Return the origin where comparing files shows nothing. They may vary in the very respect that is at fault."""
    text = f"read from the file as {ours}"
    theirs = [properties(other, fault.aspect) for other in usual if other is not None]
    if not theirs or fault.got in ours.field_types:
        return text
    is_like_a_good_one = properties(ours, fault.aspect) in theirs
    if fault.aspect == "shape" and not is_like_a_good_one:
        if _has_the_sizes_of_the_field(fault, ours):
            return f"already {ours} when read from the file"
        return text
    return f"{text}; it became odd after that, in __getitem__"


def _has_the_sizes_of_the_field(fault: Fault, as_read: Outline) -> bool:
    """Return True if a file's array has the field's wrong shape. If the rank is right, axes of size 1 do not count."""
    assert fault.got is not None
    got = fault.got.shape or ()
    shapes = [field_type.shape or () for field_type in as_read.field_types]
    if len(got) != len(fault.wanted_shape or ()):
        return got in shapes
    return _squeezed(got) in map(_squeezed, shapes)


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _had_a_fine_input(call: TransformCall, fault: Fault, usual_inputs: _Outlines) -> bool:
    if call.before is None or call.after is None:
        return False
    if any(usual_inputs):
        return not is_odd(call.before, usual_inputs, fault.aspect)
    # With no good sample to compare, the last transform that changed this property is the one to look at.
    return properties(call.before, fault.aspect) != properties(call.after, fault.aspect)


def _name_the_transform(fault: Fault, call: TransformCall) -> None:
    origin = f"became {call.after} in {transforms.describe(call.entries)}, from {call.before}"
    fault.amend(origin=origin, transform=transforms.name_of(call.transform))
    if fault.aspect == "shape":
        advice = transforms.advice_on(call.transform)
        if advice is not None:
            fault.advise(advice)


def _odd_in_the_file(fault: Fault, as_read: _AsRead) -> str:
    text = f"already {as_read.ours} when read from the file"
    if fault.aspect == "values":
        return text
    return text + _about_the_others(as_read.usual)


def _odd_before_the_transforms(first_input: Outline | None, as_read: Outline | None) -> str:
    if as_read == first_input:
        return f"already {first_input} when read from the file"
    if as_read is None:
        return f"already {first_input} before the first transform"
    return f"already {first_input} before the first transform; the file was read as {as_read}"
