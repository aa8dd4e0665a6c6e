"""Turns the samples that are odd beside the rest into findings, once every sample has been counted."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Hashable
from typing import Any

from .._core.boundary import Boundary
from .._core.evidence import Evidence, choose_file
from .._core.faults import Fault
from .._core.findings import Finding
from .._diagnose.advice import conclude
from .._diagnose.diagnoser import Diagnoser
from . import probes
from .inputs import ScanInput
from .oddities import Oddities, shape_of
from .pool import CannotStart, Pool
from .progress import Progress
from .ranks import Ranks
from .results import INTERRUPTED, NOWHERE, ScanResults
from .tasks import OddSampleTasks, ScannerMethod

_GOOD_SAMPLES_TO_COMPARE = 8


class OddSampleReview:
    """Has the workers load the odd samples again, to try the loader's collate on them and to find their files."""

    def __init__(
        self,
        scan_input: ScanInput,
        results: ScanResults,
        oddities: Oddities,
        pool: Pool,
        ranks: Ranks,
        progress: Progress,
    ) -> None:
        self._input = scan_input
        self._settings = scan_input.settings
        self._results = results
        self._oddities = oddities
        self._pool = pool
        self._ranks = ranks
        self._progress = progress
        self._good_keys: list[Any] = []
        if not self._settings.stream:
            self._good_keys = [scan_input.keys[position] for position in sorted(set(results.good) - set(oddities.odd))]

    def run(self) -> None:
        """Add the findings to the results. The ranks share the work, and each gets all the findings."""
        faults = self._oddities.odd
        if self._settings.collate is not None:  # A custom collate is there to handle samples that differ.
            faults = self._lacking_usual_keys() | self._refused_by_the_collate()
        self._settle_failed_batches(faults)
        of_the_pipeline, of_samples = self._results.kind_tally.verdicts()
        self._results.findings += [(NOWHERE, finding) for finding in of_the_pipeline]
        self._results.findings += of_samples

        share = sorted(faults)[self._ranks.rank :: self._ranks.size]
        findings = self._diagnose({position: faults[position] for position in share})
        short_windows = self._look_for_short_windows()
        if short_windows is not None:
            findings.append((NOWHERE, short_windows))
        for findings_of_a_rank in self._ranks.gather(findings):
            self._results.findings += findings_of_a_rank

    def _lacking_usual_keys(self) -> dict[int, Fault]:
        """Return a warning for each sample that lacks a key. A collate that takes it may pass that on to the model."""
        if "mismatch" in self._settings.options.ignore:
            return {}
        advice = "if the model needs these keys, add them, or name them in a schema to make this an error"
        warnings = {}
        for position, fault in self._oddities.odd.items():
            if self._lacks_a_usual_key(fault):
                warnings[position] = dataclasses.replace(fault)
                warnings[position].amend(level="warning", help=(advice,), blame="nothing")
        return warnings

    def _lacks_a_usual_key(self, fault: Fault) -> bool:
        if fault.got is None or fault.got.keys is None:
            return False
        usual = self._results.census.fields[fault.path].usual()
        if usual is None or usual.keys is None:
            return False
        return not usual.keys <= fault.got.keys

    def _refused_by_the_collate(self) -> dict[int, Fault]:
        """Return the faults of the odd samples that the custom collate cannot take.

        Of the samples that are odd in one way, the smallest, a middling one and the largest are tried. If the collate
        refuses all three, they speak for the rest.
        """
        odd = self._oddities.odd
        groups = _group_by_way_of_being_odd(odd)
        tried = {}
        if self._ranks.rank == 0:
            tried = {position: odd[position] for group in groups for position in _representatives(group)}
        tasks = self._give_to_workers("try_collating", tried, self._good_keys)
        refusals = dict(self._ranks.gather(tasks.findings)[0])

        refused = {}
        for group in groups:
            all_were_refused = _representatives(group) <= refusals.keys()
            for position in group:
                if position in refusals:
                    refused[position] = _as_refused(odd[position], refusals[position])
                elif all_were_refused:
                    refused[position] = _as_refused(odd[position], refusals[group[0]])
        return refused

    def _settle_failed_batches(self, faults: dict[int, Fault]) -> None:
        """Add the findings of the batches on which the collate raised, as far as these `faults` do not explain them."""
        for positions, findings in self._results.failed_batches:
            is_explained = not faults.keys().isdisjoint(positions)
            for position, finding in findings:
                # Within one batch the odd samples may have been the majority, so that a usual one was blamed.
                is_odd_in_another_way = position in self._oddities.odd and position not in faults
                if not is_explained or is_odd_in_another_way:
                    self._results.findings.append((position, finding))

    def _diagnose(self, faults: dict[int, Fault]) -> list[tuple[int, Finding]]:
        """Return the findings for these faults, with each sample's file and origin where they can be found."""
        boundary = Boundary()
        diagnoser = Diagnoser(self._settings.dataset, boundary)
        for position, fault in faults.items():
            diagnoser.note(fault, self._input.key_at(position), None, self._settings.batch_size)
            if position in self._results.sources:
                fault.finding = choose_file(fault.finding, Evidence("sample", self._results.sources[position]))

        step = max(1, len(self._good_keys) // _GOOD_SAMPLES_TO_COMPARE)
        tasks = self._give_to_workers("diagnose", faults, self._good_keys[::step])
        findings = tasks.findings
        for position, fault in tasks.unseen.items():
            conclude(fault, scan_advice=None)
            findings.append((position, fault.finding))
        findings += [(NOWHERE, finding) for finding in boundary.take()]
        return findings

    def _give_to_workers(self, method: ScannerMethod, faults: dict[int, Fault], good_keys: list[Any]) -> OddSampleTasks:
        """Run a method of the workers' `Scanner` on these faults, as far as their samples can be loaded again."""
        tasks = OddSampleTasks(self._input, self._progress, method, faults, good_keys)
        if not self._settings.stream and self._results.stopped != INTERRUPTED:
            with contextlib.suppress(KeyboardInterrupt, CannotStart):  # The findings are then only less detailed.
                self._pool.run(tasks)
        return tasks

    def _look_for_short_windows(self) -> Finding | None:
        """Return a finding if a field varies because sliding windows run off the end of the data."""
        if self._ranks.rank != 0 or self._settings.options.replay is False:
            return None
        if self._settings.stream or self._results.stopped:
            return None
        return probes.windows_off_the_end(self._settings.dataset, self._oddities.varying_fields)


def _group_by_way_of_being_odd(odd: dict[int, Fault]) -> list[list[int]]:
    """Return the positions of the samples that are odd in the same way, in groups.

    A custom collate is tried on only three of each group: the smallest, the middle one and the largest. So each group
    is sorted by the sum of its samples' axis lengths.
    """
    groups = collections.defaultdict(list)
    for position in sorted(odd, key=lambda position: (_size(odd[position]), position)):
        groups[_way_of_being_odd(odd[position])].append(position)
    return list(groups.values())


def _representatives(group: list[int]) -> set[int]:
    return {group[0], group[len(group) // 2], group[-1]}


def _size(fault: Fault) -> int:
    return sum(size for size in shape_of(fault.got) if type(size) is int)


def _way_of_being_odd(fault: Fault) -> Hashable:
    """Return a key that is equal for faults of one field and type, with the same axes too long or too short."""
    assert fault.got is not None
    shape = shape_of(fault.got)
    directions = []
    for size, wanted in zip(shape, fault.wanted_shape or ()):
        if type(size) is int and type(wanted) is int:
            directions.append((size > wanted, size < wanted))
    return fault.path, fault.got._replace(shape=None), len(shape), *directions


def _as_refused(fault: Fault, refusal: Finding) -> Fault:
    """Make an odd sample's fault say what the collate has raised for it, or for one like it."""
    fault.amend(check=refusal.check, level=refusal.level, cause=refusal.cause, details=refusal.details, at=refusal.at)
    return fault
