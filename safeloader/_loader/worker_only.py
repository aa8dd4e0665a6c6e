"""Telling, when no sample loads in a worker, whether the fault is the worker's: does one load in the main process?"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from .._core.findings import amend
from .._core.randomness import random_state_kept
from .._core.text import brief
from .._core.unwrap import innermost
from .._core.user_code import may_fail
from .._diagnose import child, module_globals
from .result import BatchResult

_MOST_GLOBALS = 3
_SPAWNED = (
    "a worker that is not forked imports your script afresh, so it has no global or class attribute that main() or the "
    "`if __name__` block has set: keep such values on the dataset (self.x = ...), or set them in worker_init_fn"
)
_FORKED = (
    "look at what differs in a worker: worker_init_fn, get_worker_info(), and connections or threads from before the "
    "fork, which must be opened in the worker. num_workers=0 avoids it"
)


def try_in_the_main_process(result: BatchResult, dataset: Any) -> None:
    """Load the sample that a worker's finding shows as its example. If it loads here, say so in that finding.

    Where the workers are forks it is loaded only in a child, since later workers would inherit what a load opens.
    """
    failure = result.common_failure
    assert failure is not None
    is_forked = failure.is_in_a_fork
    job = functools.partial(_loads, dataset, failure.key)
    if is_forked:
        has_loaded = child.run_in_child(job)
    else:
        inner, _ = innermost(dataset, failure.key)
        with random_state_kept(dataset), _attributes_kept(inner):
            has_loaded = job()
    if not has_loaded:
        return

    [finding] = result.findings
    problem = f"in a worker, though not in the main process, {finding.problem}"
    differing = module_globals.differences(failure.used_globals)[:_MOST_GLOBALS]
    loads_here = f"sample {brief(failure.key)} loads in the main process"
    details = (loads_here, *differing, *finding.details)
    advice = _SPAWNED
    if is_forked:
        advice = _FORKED
    result.findings = [amend(finding, problem=problem, details=details, help=(advice,))]


@contextlib.contextmanager
def _attributes_kept(dataset: Any) -> Iterator[None]:
    """Put a dataset's attributes back after the block. With a file that a load has opened, it would not pickle."""
    attributes = getattr(dataset, "__dict__", {})
    before = dict(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - before.keys():
            del attributes[name]
        attributes.update(before)


def _loads(dataset: Any, key: Any) -> bool:
    with may_fail():  # Whether the user's dataset raises is the answer.
        child.load_again(dataset, key)
        return True
    return False
