"""The public `scan`, and `run_scan`, which the command line shares with it."""

from __future__ import annotations

import dataclasses
import math
import numbers
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .._checks import table
from .._core.journal import publish
from .._core.options import Rule
from .._core.randomness import random_state_kept
from .._core.text import brief, count, printable
from .._report.report import Report
from .against import compare_splits
from .compose import compose_report
from .duplicates import find_duplicates
from .inputs import ScanInput, read_input
from .ranks import Ranks, joined_ranks
from .results import INTERRUPTED
from .scan_pass import ScanPass


def scan(
    dataset_or_loader: Any,
    *,
    schema: Any = None,
    num_workers: int | None = None,
    limit: int | None = None,
    timeout: float | None = 60,
    source: Callable[[Any], Any] | None = None,
    ignore: str | Iterable[str] = (),
    progress: bool | None = None,
    replay: bool | None = None,
    validate: Rule | Sequence[Rule] | None = None,
    retries: int | None = None,
    against: Any = None,
    key: Callable[[Any], Any] | None = None,
    duplicates: bool = False,
) -> Report:
    """Load every sample of a dataset, a loader or a folder, and report all that are bad.

    Under `torch.distributed` every rank must call it. They share the work, and each gets the whole report.

    Args:
        dataset_or_loader: A dataset, a loader, or the path of a folder.
        schema: What one sample should look like. By default the loader's, if it has one.
        num_workers: By default the loader's, else one for each core, up to 8. With 0, a crash or hang ends the scan.
        limit: Scan only the first so many samples.
        timeout: The seconds that one sample may take.
        source: A function from index to file path, where the file is not found without it.
        ignore: The id of a check to switch off, or several.
        progress: False prints nothing, neither progress nor the summary at the end.
        replay: False never loads a sample again. By default the loader's, or `SAFELOADER_REPLAY`, or True.
        validate: Your own rule for a sample. Returning False or a reason, or raising, makes the sample bad.
        retries: How many more times a load is tried after a transient error. By default the loader's, or 0.
        against: Another dataset, loader or folder. The samples that are also in it are reported as `split-overlap`.
        key: A function from a sample to its patient, speaker or document. A sample whose key is also in the split
            `against` is reported too.
        duplicates: True reports each sample that is an exact copy of an earlier one, as `duplicate`.
    """
    options = {"schema": schema, "source": source, "replay": replay, "validate": validate, "retries": retries}
    with joined_ranks() as ranks:
        scan_input = read_input(dataset_or_loader, options, ignore, ranks)
        report = run_scan(
            scan_input,
            ranks,
            workers=num_workers,
            limit=limit,
            timeout=timeout,
            progress=progress,
            against=against,
            key=key,
            duplicates=duplicates,
        )
    if progress is not False and ranks.rank == 0:
        print(printable(str(report), sys.stdout))
    return report


def run_scan(
    scan_input: ScanInput,
    ranks: Ranks,
    *,
    workers: int | None,
    limit: int | None,
    timeout: float | None,
    progress: bool | None,
    against: Any,
    duplicates: bool,
    key: Callable[[Any], Any] | None = None,
) -> Report:
    """Scan the input, and then the split that it is compared `against`, if any. The options are those of `scan`."""
    _check_count("num_workers", workers, least=0)
    _check_count("limit", limit, least=1)
    seconds_per_sample = _read_timeout(timeout)
    _check_comparisons(against, key, duplicates)
    began = time.monotonic()
    scan_input.settings.key = key
    scan_input.settings.duplicates = duplicates
    scan_input.settings.fingerprints = duplicates or against is not None
    other_split = None
    if against is not None:
        other_split = _read_other_split(against, scan_input, ranks)

    with random_state_kept():
        results, oddities = ScanPass(scan_input, ranks, limit, progress).run(workers, seconds_per_sample)
        unseen = results.fingerprints.with_unseen_files
        if other_split is not None and results.stopped != INTERRUPTED:
            other_results, _ = ScanPass(other_split, ranks, None, progress).run(workers, seconds_per_sample)
            compare_splits(scan_input, results, other_split, other_results)
            unseen += other_results.fingerprints.with_unseen_files
    if duplicates:
        find_duplicates(scan_input, results)
    if unseen:
        results.notes.append(
            f"No file was found for {count(unseen, 'sample')}, so only values were compared, and random augmentation "
            "would hide a copy. Files that a library reads in C are known only from a list or table of their paths."
        )

    report = compose_report(scan_input, results, oddities, time.monotonic() - began)
    publish(report.findings)
    return report


def _check_comparisons(against: Any, key: Any, duplicates: Any) -> None:
    if not isinstance(duplicates, bool):
        raise TypeError(f"duplicates must be True or False; got {brief(duplicates)}")
    if key is None:
        return
    if not callable(key):
        example = 'key=lambda sample: sample["patient"]'
        raise TypeError(f"key must be a function of one sample, as in {example}; got {brief(key)}")
    if against is None:
        raise ValueError("key= compares the keys of two splits: pass the other split as against=")


def _check_count(name: str, value: Any, least: int) -> None:
    if value is None:
        return
    is_an_int = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_an_int or value < least:
        raise ValueError(f"{name} must be an int of at least {least}, or None; got {brief(value)}")


def _read_timeout(timeout: float | None) -> float:
    """Return the seconds that one sample may take. Both None and 0 mean that there is no limit."""
    if timeout is None:
        return math.inf
    if not (isinstance(timeout, numbers.Real) and timeout >= 0):
        raise ValueError(f"timeout must be a number of seconds, or None for no limit; got {brief(timeout)}")
    return timeout or math.inf


def _read_other_split(against: Any, scan_input: ScanInput, ranks: Ranks) -> ScanInput:
    """Return the input for a pass that takes the fingerprints of the other split, and checks nothing."""
    options = {"replay": False, "retries": scan_input.settings.options.retries}
    every_check = [check.id for check in table.scan_checks()]
    other = read_input(against, options, every_check, ranks)
    other.settings.options = dataclasses.replace(other.settings.options, spec=None, validate=())
    other.settings.fingerprints = True
    other.settings.key = scan_input.settings.key
    return other
