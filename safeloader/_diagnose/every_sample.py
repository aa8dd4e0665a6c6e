"""Finding out that every sample fails to load, so that the fault is in what they share and none is to be blamed."""

from __future__ import annotations

import dataclasses
import functools
import multiprocessing
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._core.datasets import length, plain_key
from .._core.evidence import MOST_FILES
from .._core.faults import Fault, load_fault
from .._core.findings import Finding
from .._core.randomness import random_state_kept
from .._core.text import brief
from .._core.unwrap import innermost
from . import child, files, missing_paths, patterns, sources, steps, transforms
from .hints import FaultContext, external_cause, hint_for
from .module_globals import Globals, globals_used
from .trace import Trace, trace_keeping

_OF_THE_BATCH = 4
_FROM_ALL_OVER = 16
_FEWEST_IF_SLOW = 8
_SECONDS = 3.0


class CommonFailure(NamedTuple):
    """The finding for a dataset of which no sample loads, and what it takes to try one in another process."""

    finding: Finding
    key: Any  # of the sample that the finding shows as an example
    used_globals: Globals
    is_in_a_fork: bool  # if it was found in a worker: that was forked, and has not imported the program afresh


def common_failure(fault: Fault, dataset: Any, key: Any, batch_keys: Sequence[Any]) -> CommonFailure | None:
    """Return the failure that all samples share, if others fail just as the one with `key` has.

    They are loaded in a child. A process that cannot fork loads them itself, as its next batches would, and stops at
    the first that does not fail alike.
    """
    assert fault.error is not None
    key = plain_key(key)
    if external_cause(FaultContext(fault, *innermost(dataset, key))) is not None:
        return None
    others = _keys_to_try(dataset, key, batch_keys)
    if not others:
        return None

    job = functools.partial(_finding_if_all_fail, fault, dataset, key, others)
    if child.why_no_fork() is None:
        finding = child.run_in_child(job)
    else:
        with random_state_kept(dataset):
            finding = job()
    if finding is None:
        return None
    # In a worker this is the method by which the worker itself was started.
    is_in_a_fork = multiprocessing.get_start_method(allow_none=True) in (None, "fork")
    return CommonFailure(finding, key, globals_used(fault.error), is_in_a_fork)


def _keys_to_try(dataset: Any, key: Any, batch_keys: Sequence[Any]) -> list[Any]:
    """Return a few of the batch's other keys, and then some from all over the dataset, of which the last come first.

    There are none where the dataset has keys of its own, and the batch holds too few to speak for the rest.
    """
    from_all_over = patterns.keys_across(dataset, key, _FROM_ALL_OVER)
    of_the_batch = plain_key(list(batch_keys))
    if from_all_over:
        candidates = of_the_batch[:_OF_THE_BATCH] + from_all_over[::-2] + from_all_over
    elif len(of_the_batch) >= _OF_THE_BATCH:
        candidates = of_the_batch[:_FROM_ALL_OVER]
    else:
        return []

    keys = []
    for candidate in candidates:
        if candidate != key and candidate not in keys:
            keys.append(candidate)
    return keys


def _finding_if_all_fail(fault: Fault, dataset: Any, key: Any, others: Sequence[Any]) -> Finding | None:
    deadline = time.monotonic() + _SECONDS
    tried = 1
    for other in others:
        if tried >= _FEWEST_IF_SLOW and time.monotonic() > deadline:
            break
        if not _fails_alike(fault, dataset, other):
            return None
        tried += 1

    trace: Trace[str] = Trace(error=fault.error)
    if sys.getprofile() is None:  # a trace would displace the user's profiler
        again = trace_keeping(steps.summary_text, dataset, key)
        if again.error is not None and _is_alike(fault, again.error):
            trace = again
    return _finding_for_all(dataclasses.replace(fault), dataset, key, trace, tried)


def _fails_alike(fault: Fault, dataset: Any, key: Any) -> bool:
    try:
        child.load_again(dataset, key)
    except Exception as error:
        return _is_alike(fault, error)
    return False


def _is_alike(fault: Fault, error: BaseException) -> bool:
    """Return True for an exception of the same class and error number as the fault's, from the same line."""
    if getattr(error, "errno", None) != getattr(fault.error, "errno", None):
        return False
    finding = load_fault(error).finding
    return (finding.cause, finding.at) == (fault.finding.cause, fault.finding.at)


def _finding_for_all(fault: Fault, dataset: Any, key: Any, trace: Trace[str], tried: int) -> Finding:
    """Return the finding that names no sample and no file. The load in `trace` serves as an example."""
    size = length(dataset)
    subject = f"every sample that was tried ({tried:,})"
    if size == tried:
        subject = "every sample"
    elif size is not None:
        subject = f"every sample that was tried ({tried:,} of {size:,})"

    fault.amend(problem=f"{subject} {fault.finding.problem}", blame="nothing")
    fault.amend(details=(_example_text(key, trace), *steps.lines_of(trace)))
    _add_origin(fault, trace)
    fault.amend(help=(_advice(fault, dataset, key, trace),))
    return fault.finding


def _example_text(key: Any, trace: Trace[str]) -> str:
    text = f"this example is loader.dataset[{brief(key)}]"
    paths = list(dict.fromkeys(source.path for source in trace.distinct_sources()))
    if not paths:
        return text
    return f"{text}, which reads {', '.join(paths[-MOST_FILES:])}"


def _add_origin(fault: Fault, trace: Trace[str]) -> None:
    """Name the transform that has raised, with its input where the trace has it."""
    assert trace.error is not None
    unfinished = [call for call in trace.calls if not call.finished]
    entries = transforms.running_entries(sources.frames_of(trace.error))
    if unfinished:
        fault.amend(origin=steps.raised_in(unfinished[-1]), transform=transforms.name_of(unfinished[-1].transform))
    elif entries:
        name = transforms.name_of(entries[-1].transform)
        fault.amend(origin=f"raised in {transforms.describe(entries)}", transform=name)
    elif trace.failed_chain is not None:
        fault.amend(origin=steps.raised_in(trace.failed_chain))


def _advice(fault: Fault, dataset: Any, key: Any, trace: Trace[str]) -> str:
    """Return the one help line, which never advises leaving samples out."""
    hint = hint_for(FaultContext(fault, *innermost(dataset, key)))
    if hint is not None:
        return hint

    missing = [read.source.path for read in trace.distinct_reads() if not read.exists]
    named = files.from_exception(trace.error)
    if named is not None:
        missing = [named.path]
    if missing:
        advice = missing_paths.backslash_advice(missing) or missing_paths.advice_if_all_are_missing(missing[-1])
        if advice is not None:
            return advice

    if files.failed_in_a_decoder(trace.error):
        return "no one file is at fault: check that this reader, with these settings, is the one for their format"
    if fault.finding.transform is not None:
        return f"no one sample is at fault: mend {fault.finding.transform}, or the step that made its input what it is"
    return "no one sample is at fault: mend the code, or the settings and paths that all samples share"
