"""The table of the checks on the data. The guard's checks are in `_guard/table.py`.

A new check is one function and one row here. The loader and `scan` then run it, `ignore=` and the loader's
`enforce=` take its id, and `make docs` adds it to docs/reference/checks.md.

The row's scope says when the function is called, and with what. It returns a list of faults, each from `new_fault`, and
the runner fills in the row's id and level.

    sample    `function(sample, options)`, for each sample, before the collate
    layout    `function(layout)`, for each new layout that all the samples of a stacked batch share
    batch     `function(dataset, is_stacked)` once, and what that returns with each `LoadedBatch`, until it is `.done`
    collated  `function(collated)`, after the collate
    finished  `function(options, collate_fn, most_samples)` once. Unless that gives None, what it returns is called just
              once with the `Collated` of each batch that is to be delivered, until it is `.done`. Its faults name no
              sample. A check that nobody has asked for is done after `most_samples`.
    workers   `function(evidence)`, in the main process, whenever a worker has added to the `WorkerEvidence`
    setup     `function(setup)`, in the main process of a loader, with its `LoaderSetup` at the start of each epoch

The scope "event" has no runner. The code that meets the event calls the function, which makes the fault or finding.
"""

from __future__ import annotations

from .._core.checks import NOT_CHECKED, Check
from .._core.faults import load_fault
from .._workers.attempts import retried_finding
from .aliasing import SameObject
from .collating import collate_raised
from .drift import drift_fault
from .empty import no_batches
from .events import changed_in_place, copy_in_one_split, in_both_splits, transfer_failed, worker_died, worker_stalled
from .finite import non_finite_faults
from .generators import shared_generators
from .handles import shared_handles
from .kind_warnings import kind_fault
from .mismatch import mismatch_fault
from .resume import cannot_resume
from .rules import batch_rules, validate_faults
from .samplers import sharded_twice, too_few_weights
from .samples import schema_faults, transposed_lists
from .stale import stale_workers
from .streams import duplicate_streams
from .tokens import watch_tokens

TABLE = (
    Check("load", "error", "event", load_fault, "Loading a sample raised."),
    Check("schema", "error", "sample", schema_faults, "A sample does not fit the schema."),
    Check("validate", "error", "sample", validate_faults, "Your own rule refuses a sample."),
    Check("validate-batch", "error", "finished", batch_rules, "Your own rule refuses a collated batch."),
    Check("mismatch", "error", "event", mismatch_fault, "The samples of a batch differ in shape, dtype, keys or type."),
    Check("collate", "error", "event", collate_raised, "A value cannot be collated, or a custom collate raised."),
    Check("transfer", "error", "event", transfer_failed, "A batch cannot leave its worker."),
    Check("worker-died", "error", "event", worker_died, "A worker crashed, exited or was killed."),
    Check("worker-stalled", "error", "event", worker_stalled, "A worker does not answer."),
    Check("non-finite", "warning", "collated", non_finite_faults, "A field holds NaN or infinity."),
    Check("kind", "warning", "event", kind_fault, "A field looks wrong for its kind, such as a mask or boxes."),
    Check("tokens", "warning", "finished", watch_tokens, "The tokens or labels of a batch look wrong.", once=True),
    Check("retried", "warning", "event", retried_finding, "A load failed, and succeeded when it was tried again."),
    Check("same-object", "warning", "batch", SameObject, "Different samples are one memory.", once=True),
    Check("drift", "warning", "event", drift_fault, "A sample that is alone in its batch has a new shape.", once=True),
    Check("transposed-list", "warning", "layout", transposed_lists, "A field is a long list of numbers.", once=True),
    Check("duplicate-stream", "warning", "workers", duplicate_streams, "Workers yield the same samples.", once=True),
    Check("shared-rng", "warning", "workers", shared_generators, "Workers draw the same random numbers.", once=True),
    Check("shared-handle", "warning", "workers", shared_handles, "Workers share a position in a file.", once=True),
    Check("no-batches", "warning", "event", no_batches, "The dataset is empty, or an epoch has no batch.", once=True),
    Check("few-weights", "warning", "setup", too_few_weights, "A sampler has fewer weights than samples.", once=True),
    Check("sharded-twice", "warning", "setup", sharded_twice, "Accelerate shards what is sharded already.", once=True),
    Check("stale-workers", "warning", "event", stale_workers, "Persistent workers miss a dataset's change.", once=True),
    Check("resume", "warning", "event", cannot_resume, "A saved state does not fit the loader that loads it."),
    Check("in-place", "warning", "event", changed_in_place, "`scan` finds that a load changes the stored data."),
    NOT_CHECKED,
)

# The guard has a check of the same id, and the loader has none.
_SPLIT_OVERLAP = Check(
    "split-overlap", "warning", "event", in_both_splits, "`scan(against=)` finds a sample in both splits."
)
_DUPLICATE = Check(
    "duplicate", "warning", "event", copy_in_one_split, "`scan(duplicates=True)` finds a copy of a sample."
)

# `scan` does not run these. It takes their ids, so that one `ignore=` can serve both it and a loader.
LOADER_ONLY = frozenset({"no-batches", "few-weights", "sharded-twice", "stale-workers", "resume"})


def scan_checks() -> tuple[Check, ...]:
    """Return the rows whose ids `scan` takes."""
    return (*TABLE, _SPLIT_OVERLAP, _DUPLICATE)


def reported_once() -> frozenset[str]:
    """Return the ids of the checks that a loader reports only once."""
    return frozenset(check.id for check in TABLE if check.once)
