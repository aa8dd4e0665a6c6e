"""The table of checks. A new check is one function and one row here."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

from .._core.findings import Level
from .._core.options import suggestion
from .._core.text import brief
from .aliasing import SameObject
from .finite import non_finite_faults
from .samples import schema_faults, transposed_lists, validate_faults

Scope = Literal["sample", "layout", "batch", "collated", "loading", "workers", "scan", "model"]


class Check(NamedTuple):
    """The inspector calls `function` according to `scope`, and it returns a list of `Fault`s.

    sample:    `function(sample, options)`, for each sample, before the collate
    layout:    `function(layout)`, for each new layout that all the samples of a stacked batch share
    batch:     `function(dataset, is_stacked)` once, and what that returns with each `LoadedBatch`, until it is `.done`
    collated:  `function(collated)`, after the collate

    A check of another scope has no function, since it is raised where the event happens.
    """

    id: str
    level: Level
    scope: Scope
    function: Callable[..., Any] | None = None
    once: bool = False  # it is about the dataset or the loader, so a second report would add nothing
    screened: bool = False  # the quick tests of a whole column rule it out, so a batch that passes them is spared it


TABLE = (
    Check("load", "error", "loading"),
    Check("schema", "error", "sample", schema_faults, screened=True),
    Check("validate", "error", "sample", validate_faults),
    Check("mismatch", "error", "loading"),
    Check("collate", "error", "loading"),
    Check("transfer", "error", "loading"),
    Check("worker-died", "error", "workers"),
    Check("worker-stalled", "error", "workers"),
    Check("non-finite", "warning", "collated", non_finite_faults, screened=True),
    Check("retried", "warning", "loading"),
    Check("same-object", "warning", "batch", SameObject, once=True, screened=True),
    Check("drift", "warning", "loading", once=True),
    Check("transposed-list", "warning", "layout", transposed_lists, once=True),
    Check("duplicate-stream", "warning", "workers", once=True),
    Check("shared-rng", "warning", "workers", once=True),
    Check("shared-handle", "warning", "workers", once=True),
    Check("in-place", "warning", "scan"),
    Check("batch-as-channels", "error", "model"),
    Check("batch-as-time", "error", "model"),
    Check("batch-as-features", "error", "model"),
    Check("loss-broadcast", "error", "model"),
    Check("mispaired-rows", "warning", "model"),
    Check("softmax-over-batch", "warning", "model"),
    Check("one-sample-output", "warning", "model"),
    Check("out-of-range", "error", "model"),
    Check("step", "error", "model"),
    Check("non-finite-step", "warning", "model"),
    Check("split-overlap", "warning", "model"),
    Check("class-mismatch", "warning", "model"),
    Check("input-scale", "warning", "model"),
    Check("same-order", "warning", "model"),
    Check("sorted-labels", "warning", "model"),
    Check("duplicate-ranks", "warning", "model"),
    Check("uneven-ranks", "warning", "model"),
    Check("not-checked", "warning", "loading", once=True),
)
CHECKS = tuple(check.id for check in TABLE)
ONCE = frozenset(check.id for check in TABLE if check.once)


def read_ignore(ignore: str | Iterable[str] | None, option: str = "ignore") -> frozenset[str]:
    if ignore is None:
        return frozenset()
    checks = list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
    for check in checks:
        if check not in CHECKS:
            hint = suggestion(check, CHECKS) or "."
            raise ValueError(f"{option}: there is no check {brief(check)}{hint} The checks are {', '.join(CHECKS)}")
    return frozenset(checks)
