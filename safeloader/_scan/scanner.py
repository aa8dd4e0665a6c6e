"""A scan's work on its samples, in a worker or in the caller's process: read, check, count and diagnose."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from torch.utils.data import default_collate

from .._checks.checker import Checker
from .._checks.finite import Collated
from .._checks.kind_warnings import Look, faults_to_name, look_at
from .._checks.nan_places import SharedNan
from .._checks.workers import WorkerProbe
from .._core.boundary import Boundary
from .._core.census import MOST_FIELDS
from .._core.faults import Fault
from .._core.fields import TooDeep
from .._core.findings import Blame, Finding
from .._core.outside_causes import CUDA_IN_A_FORK, machine_advice
from .._core.streams import blame_the_stream
from .._core.text import error_text
from .._diagnose.advice import conclude
from .._diagnose.diagnoser import BadSample, Diagnoser
from .._workers.attempts import Attempts
from .._workers.batch import MISSING, LoadedBatch
from .._workers.readers import BulkReader, MapReader
from .._workers.status import COLLATING, DIAGNOSING, OFFSET, SERIAL, WorkerStatus
from .._workers.stream import StreamReader
from .collating import Collator
from .examples import Examples
from .fingerprints import Fingerprinter
from .folders import Folder
from .forms import FormCounter, ScannedForm
from .inputs import ScanSettings
from .results import INTERRUPTED, MACHINE_FAULT, NOWHERE, STREAM, ScanResults

_FEWEST_HELD = 2  # These three bound the samples that are in memory together, unless the loader's batches matter.
_MOST_HELD = 128
_MOST_HELD_BYTES = 8 << 20
_GOOD_OF_A_BATCH = 8
_GOOD_OF_A_TASK = 64
_UNTOLD = "__getitems__ returns batches whose samples cannot be told apart: only loading was checked."


class Scanner:
    """Each public method does one task and returns its results. `status` tells the main process what is loading."""

    def __init__(
        self, settings: ScanSettings, status: WorkerStatus, number: int, probe: WorkerProbe | None = None
    ) -> None:
        self._settings = settings
        self._status = status
        self._number = number
        self._probe = probe
        # A sample that exits ends a worker, which is watched. In the caller's process it must not end the program.
        self._caught = (Exception,) if status.watched else (Exception, SystemExit)
        self._boundary = Boundary()
        is_stacked = settings.batched and settings.collate in (None, default_collate)
        # A scan does not make the loader's own batches, so the user's rules for those are left to the loader.
        options = dataclasses.replace(settings.options, validate_batch=())
        collate = None if is_stacked else settings.collate
        self._checker = Checker(options, settings.dataset, self._boundary, is_stacked, None, collate, math.inf)
        self._diagnoser = Diagnoser(settings.dataset, self._boundary, thorough=True, disposable=status.watched)
        self._counter = FormCounter(settings, self._checker.schema)
        self._examples = Examples(settings)
        self._collator = Collator(settings) if settings.collate is not None else None
        self._fingerprinter = Fingerprinter(settings) if settings.fingerprints else None
        self._held = (
            settings.batch_size if settings.keeps_batches else _FEWEST_HELD
        )  # It grows once samples have been weighed.
        self._has_seen_the_same_object = False
        self._has_loaded = False

    @functools.cached_property
    def _reader(self) -> MapReader | BulkReader:
        settings = self._settings
        attempts = Attempts(self._status, settings.options.retries)
        if not settings.bulk:
            return MapReader(settings.dataset, self._status, self._caught, attempts=attempts, timed=True)
        has_the_default_collate = settings.has_loader and settings.collate is None
        return BulkReader(settings.dataset, self._status, has_the_default_collate, attempts=attempts)

    @functools.cached_property
    def _stream(self) -> StreamReader:
        return StreamReader(self._settings.dataset, self._status, self._caught)

    def read(self, positions: Sequence[int], keys: Sequence[Any], singly: bool, replays: bool) -> ScanResults:
        """Scan these keys. Going `singly` finishes each sample before the next, so that any crash is that sample's."""
        results = ScanResults()
        keys = list(keys)
        start = 0
        try:
            while start < len(keys) and not results.stopped:
                end = start + (1 if singly else self._held)
                self._status.words[OFFSET] = start
                batch = self._load(keys[start:end])
                has_loaders_size = self._settings.is_a_real_batch(positions[start:end])
                self._scan_batch(batch, positions[start:end], results, replays, has_loaders_size)
                start = end
        except KeyboardInterrupt:
            results.stopped = INTERRUPTED
        return self._finished(results)

    def _load(self, keys: list[Any]) -> LoadedBatch:
        """Return a batch that has a sample, or `MISSING`, for each key."""
        batch = self._reader.read(keys, go_on=True)
        if batch.keys is not None:
            batch.samples = list(batch.samples)
            return batch
        # `__getitems__` filters, so only single keys show which sample is which.
        singles = [batch]
        if len(keys) > 1:
            singles = [self._reader.read([key], go_on=True) for key in keys]
        return LoadedBatch([single.samples[0] if single.keys else MISSING for single in singles], keys)

    def read_stream(self, most: int) -> ScanResults:
        """Scan the next samples of this worker's stream, up to `most` of them."""
        results = ScanResults()
        try:
            while results.scanned < most and not results.ended and not results.stopped:
                self._scan_from_the_stream(min(self._held, most - results.scanned), results)
        except KeyboardInterrupt:
            results.stopped = INTERRUPTED
        return self._finished(results)

    def _scan_from_the_stream(self, size: int, results: ScanResults) -> None:
        """Scan the stream's next batch, and note whether the stream has ended."""
        batch = self._stream.read(size)
        results.ended = self._stream.ended
        if batch.faults:
            results.ended = True
            results.cut_short = "a stream cannot go on after an exception, so the rest of it was not read"
        start = self._number * STREAM + (batch.start or 0)
        is_a_short_last_batch = self._stream.ended and not self._settings.drop_last
        has_loaders_size = len(batch.samples) == self._settings.batch_size or is_a_short_last_batch
        self._scan_batch(batch, range(start, start + len(batch.samples)), results, False, has_loaders_size)

    def _finished(self, results: ScanResults) -> ScanResults:
        """Return a task's results, with what has been counted for it and any check that could not run."""
        self._counter.hand_over(results)
        results.findings += [(NOWHERE, finding) for finding in self._boundary.take()]
        return results

    def _scan_batch(
        self, batch: LoadedBatch, positions: Sequence[int], results: ScanResults, replays: bool, has_loaders_size: bool
    ) -> None:
        """Add a loaded batch to the results. It `has_loaders_size` if the loader would make one as large."""
        self._status.set_stage(COLLATING)
        self._count_loads(batch, positions, results)

        forms: list[ScannedForm | None] = []
        collate_faults: list[Fault] = []
        with self._boundary.around("the checks of a batch"):
            forms = list(map(self._counter.form_of, batch.samples))
            if forms:
                collate_faults = self._check(batch, forms, positions, results, has_loaders_size)
                _note_places_of_nan(batch, positions, results)

        looks = self._looks_by_kinds(batch, forms)
        kind_faults = [fault for look in looks.values() for fault in faults_to_name(look)]

        self._status.set_stage(DIAGNOSING)
        own_faults = batch.faults
        batch.faults = own_faults + collate_faults
        self._note_good_samples(batch, forms, positions, results)
        self._examples.keep_unusual(batch, forms, positions, results)
        batch.faults += kind_faults  # The files that a sample has opened are kept only if it has a fault.
        results.findings += self._findings(batch, own_faults, positions, results, replays)
        if collate_faults:  # Within one batch the odd samples may be the majority, so the whole census decides.
            results.failed_batches.append(
                (positions, self._findings(batch, collate_faults, positions, results, replays))
            )
        if kind_faults:
            self._findings(batch, kind_faults, positions, results, replays=False)
        for entry, look in looks.items():  # Whether a warning is its sample's fault shows once all are counted.
            results.kind_tally.add(look, positions[entry])

    def _looks_by_kinds(self, batch: LoadedBatch, forms: list[ScannedForm | None]) -> dict[int, Look]:
        """Return what only looks wrong in each sample that has a field of a kind, by its entry."""
        looks: dict[int, Look] = {}
        if "kind" in self._settings.options.ignore:
            return looks
        with self._boundary.around("the kind check"):
            for entry, form in enumerate(forms):
                if form and form.has_kinds:
                    looks[entry] = look_at(batch.samples[entry], entry, self._checker.schema, self._boundary)
        return looks

    def _count_loads(self, batch: LoadedBatch, positions: Sequence[int], results: ScanResults) -> None:
        """Note how a batch has loaded, and what is needed to compare it with another split or worker."""
        results.scanned += len(batch.samples)
        results.retried += len(batch.retried)
        if batch.retried and results.first_retried is None:
            results.first_retried = batch.retried[0]
        first_timed = 0 if self._has_loaded else 1  # A worker's first load also imports and opens things.
        self._has_loaded = True
        results.outliers.see_times(batch.seconds[first_timed:], positions[first_timed:])
        dataset = self._settings.dataset
        if isinstance(dataset, Folder):
            results.outliers.sample_rates.see(dataset.path_of_sample_rates, batch.samples, positions)
        if self._fingerprinter is not None:
            with self._boundary.around("the search for samples that are in both splits"):
                results.fingerprints += self._fingerprinter.of_batch(batch, positions)
        if self._probe is not None and not self._probe.done and batch.samples:
            with self._boundary.around("the checks between workers"):
                results.snapshots.append((self._number, self._probe.snapshot(batch.samples)))

    def _check(
        self,
        batch: LoadedBatch,
        forms: list[ScannedForm | None],
        positions: Sequence[int],
        results: ScanResults,
        has_loaders_size: bool,
    ) -> list[Fault]:
        """Add the samples' own faults to the batch, and return those that the collate meets."""
        weight = max((form.weight for form in set(forms) if form), default=0)
        if not self._settings.keeps_batches:
            self._held = max(_FEWEST_HELD, min(_MOST_HELD, _MOST_HELD_BYTES // max(weight, 1)))
        if not batch.faults and batch.samples[0] is MISSING and batch.whole is not None:
            results.notes = [_UNTOLD]
        self._check_batch(batch)

        # Reading the whole array again for each index would never end.
        returns_a_large_array = self._has_seen_the_same_object and weight > _MOST_HELD_BYTES // 64
        doubtful = self._counter.count(batch.samples, forms, positions, results, reads_values=not returns_a_large_array)
        samples = self._check_samples(batch, forms, doubtful)
        if returns_a_large_array:
            return []

        collated = None
        collate_faults: list[Fault] = []
        if self._collator is not None:
            collated, collate_faults = self._collator.collate(batch, forms, positions, has_loaders_size)
        if collated is None and samples:
            collated = Collated(samples)
        if collated is not None:
            self._check_collated(collated, batch, results)
        return collate_faults

    def _check_batch(self, batch: LoadedBatch) -> None:
        """Add the faults of the batch as a whole. One `same-object` is enough for a scan."""
        for fault in self._checker.check_batch(batch):
            if fault.finding.check == "same-object":
                if self._has_seen_the_same_object:
                    continue
                self._has_seen_the_same_object = True
            batch.faults.append(fault)

    def _check_samples(self, batch: LoadedBatch, forms: list[ScannedForm | None], doubtful: set[int]) -> dict[int, Any]:
        """Add the faults of single samples. Return the samples that the checks have had to look at, by entry."""
        if None in forms:
            batch.faults += _too_deep(batch.samples, forms)
        suspects = {entry: batch.samples[entry] for entry in sorted(doubtful)}
        samples = suspects
        if self._checker.has_sample_checks or self._checker.has_collated_checks or self._checker.has_finished_checks:
            samples = {entry: batch.samples[entry] for entry, form in enumerate(forms) if form}
        batch.faults += self._checker.check_samples(samples, suspects)
        return samples

    def _check_collated(self, collated: Collated, batch: LoadedBatch, results: ScanResults) -> None:
        """Add the faults of the collated batch, and count the fields in which the loader's collate has made NaN."""
        batch.faults += self._checker.check_collated(collated, batch.faults)
        if self._checker.has_finished_checks:
            batch.faults += self._checker.check_finished(collated)
        if self._collator is not None:
            results.collate_nans.add(self._collator.nans.finish_batch(), batch.faults)

    def _note_good_samples(
        self, batch: LoadedBatch, forms: list[ScannedForm | None], positions: Sequence[int], results: ScanResults
    ) -> None:
        """Remember a few samples that have no fault, for a diagnosis to compare bad ones with."""
        faulty = {fault.entry for fault in batch.faults}
        all_good = (entry for entry, form in enumerate(forms) if form and entry not in faulty)
        good = list(itertools.islice(all_good, _GOOD_OF_A_BATCH))
        results.good += [positions[entry] for entry in good[: _GOOD_OF_A_TASK - len(results.good)]]
        if batch.keys:
            self._diagnoser.saw_good([batch.keys[entry] for entry in good])

    def _findings(
        self, batch: LoadedBatch, faults: list[Fault], positions: Sequence[int], results: ScanResults, replays: bool
    ) -> list[tuple[int, Finding]]:
        """Diagnose some faults of a batch, and return each one's finding with its sample's position."""
        faults = [fault for fault in faults if fault.finding.check not in self._settings.options.ignore]
        for fault in faults:
            if _stop_for_the_machine(fault, results):
                fault.entry = None
            elif fault.entry is not None and batch.samples[fault.entry] is not MISSING:
                kind = fault.finding.check, fault.path
                self._examples.picture(kind, batch.samples[fault.entry], positions[fault.entry], results)
        if faults:
            self._status.words[SERIAL] += 1  # A replay has the whole time limit.
        self._diagnoser.diagnose(batch, faults, self._settings.batch_size, replays and self._settings.replays)
        findings = []
        for fault in faults:
            position = NOWHERE if fault.entry is None else positions[fault.entry]
            if self._settings.stream and position != NOWHERE and blame_the_stream(fault, position % STREAM):
                position = NOWHERE
                results.scanned -= 1  # It was counted as the sample that was due.
            findings.append((position, self._concluded(fault)))
        return findings

    def _concluded(self, fault: Fault) -> Finding:
        """Return the finding of a diagnosed fault, with its advice."""
        if isinstance(self._settings.dataset, Folder):
            fault.amend(at=None)  # The line would be one of ours.
            if fault.finding.blame is None and fault.finding.index is not None:
                fault.amend(blame=self._blame_in_a_folder(fault))
        elif fault.aspect == "shape" and fault.finding.check == "mismatch" and not self._settings.has_loader:
            fault.advise("if your loader has a collate_fn that pads or resizes, scan the loader instead")
        conclude(fault, scan_advice=None)
        fault.error = None
        return fault.finding

    def _blame_in_a_folder(self, fault: Fault) -> Blame:
        """Return what is to blame where none of the user's code runs. A file that fails to load twice is."""
        if fault.aspect != "raised":
            return "sample"
        if self._reader.read([fault.finding.index], go_on=True).faults:
            return "file"
        return "nothing"

    def try_collating(self, faults: Sequence[tuple[int, Any, Fault]], known_good: list[Any]) -> ScanResults:
        """Return findings for those of the odd samples that the custom collate cannot take."""
        assert self._collator is not None
        results = ScanResults()
        for position, key, fault in faults:
            if self._collator.refuses(fault, key, known_good, self._reader):
                results.findings.append((position, fault.finding))
        return results

    def diagnose(self, faults: Sequence[tuple[int, Any, Fault]], known_good: list[Any]) -> ScanResults:
        """Find the file and the origin of samples that turned out to be odd."""
        self._status.begin(None, DIAGNOSING)
        suspects = [BadSample(fault, key) for _, key, fault in faults]
        self._diagnoser.investigate(suspects, known_good if self._settings.replays else None)
        findings = [(position, self._concluded(fault)) for position, _, fault in faults]
        return self._finished(ScanResults(findings=findings))


def _too_deep(samples: list[Any], forms: list[ScannedForm | None]) -> list[Fault]:
    """Return a fault for each sample that has loaded and yet has no form."""
    faults = []
    for entry, form in enumerate(forms):
        if form is None and samples[entry] is not MISSING:
            faults.append(Fault(Finding("collate", f"{TooDeep()}, so it cannot be checked"), entry=entry))
    return faults


def _note_places_of_nan(batch: LoadedBatch, positions: Sequence[int], results: ScanResults) -> None:
    """Note where the batch's samples hold NaN or infinity, to tell at the end if all have it in the same place."""
    for fault in batch.faults:
        if fault.nan_holder is None or fault.entry is None:
            continue
        if fault.path in results.shared_nans or len(results.shared_nans) < MOST_FIELDS:
            shared = results.shared_nans.setdefault(fault.path, SharedNan())
            shared.add(positions[fault.entry], fault.nan_holder, fault.column_names)


def _stop_for_the_machine(fault: Fault, results: ScanResults) -> bool:
    """Stop the scan, and return True, if the fault is the machine's and would come back with every sample."""
    error = fault.error
    if not fault.fatal or error is None:
        return False
    if isinstance(error, MemoryError):  # One sample may be too large for memory, while the others are not.
        return False
    advice = machine_advice(error)
    if not advice:
        return False
    results.stopped = f"{MACHINE_FAULT}: {error_text(error)}"
    if advice == CUDA_IN_A_FORK:
        results.needs_main = True
    return True
