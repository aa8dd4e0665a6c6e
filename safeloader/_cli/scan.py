"""`safeloader scan` scans a dataset, prints the summary, and writes the reports that were asked for."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from .._checks import table
from .._core.checks import read_check_ids
from .._core.text import clean
from .._report import html, stored
from .._report.report import Report
from .._scan.api import run_scan
from .._scan.inputs import read_input
from .._scan.ranks import LONGEST_WAIT, joined_ranks
from .._scan.results import INTERRUPTED, MACHINE_FAULT
from .inputs import UsersCodeFailed, check_writable, find_data, read_schema

_CLEAN = 0
_HAS_FINDINGS = 1
_COULD_NOT_RUN = 2


def main(options: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    # What can be wrong with the options shows now, and not after hours of scanning.
    schema = read_schema(options.schema)
    ignore = read_check_ids("ignore", options.ignore, table.scan_checks())
    if os.environ.get("RANK", "0") == "0":
        for path in _report_paths(options):
            check_writable(path, "the report")

    with _data_on_every_rank(options.target) as data, joined_ranks() as ranks:
        scan_input = read_input(data, {"schema": schema, "retries": options.retries}, ignore, ranks)
        against = None
        if options.against is not None:
            against = find_data(options.against)
        report = run_scan(
            scan_input,
            ranks,
            workers=options.workers,
            limit=options.limit,
            timeout=options.timeout,
            progress=None,
            against=against,
            duplicates=options.duplicates,
        )
        try:
            if ranks.rank == 0:
                _write_and_print(report, options)
        finally:
            ranks.gather(None)  # All wait for the report, as torchrun ends every rank once one exits with a status.
    return _exit_status(report)


def _report_paths(options: argparse.Namespace) -> list[str]:
    return [path for path in (options.json, options.html) if path]


@contextlib.contextmanager
def _data_on_every_rank(target: str) -> Iterator[Any]:
    """Yield the data that `target` names. Under torchrun, there is a process group for as long as it is used."""
    is_under_torchrun = os.environ.get("WORLD_SIZE", "1") not in ("", "1") and "RANK" in os.environ
    if not is_under_torchrun:
        yield find_data(target)
        return

    # The user's code may make its own process group, or may need one to exist, as DistributedSampler does.
    try:
        data = find_data(target)
    except UsersCodeFailed as error:
        if dist.is_initialized() or "init_process_group" not in str(error.__cause__):
            raise
        dist.init_process_group("gloo", timeout=LONGEST_WAIT)
        data = find_data(target)
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=LONGEST_WAIT)
    try:
        yield data
    finally:
        dist.destroy_process_group()


def _write_and_print(report: Report, options: argparse.Namespace) -> None:
    """Write the files, whatever their extensions. The summary is printed even if that fails."""
    try:
        if options.json:
            stored.write_atomically(options.json, stored.to_json(report))
            report.path = options.json
        if options.html:
            stored.write_atomically(options.html, html.page(report))
    finally:
        print(report, flush=True)
    for path in _report_paths(options):
        print(f"Wrote {clean(path)}", flush=True)


def _exit_status(report: Report) -> int:
    if report.stopped is not None and report.stopped.startswith(MACHINE_FAULT):
        return _COULD_NOT_RUN
    if report.findings:
        return _HAS_FINDINGS
    if report.stopped == INTERRUPTED or not report.scanned:
        return _COULD_NOT_RUN
    return _CLEAN
