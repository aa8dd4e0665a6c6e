"""A scan's work on its samples, in a worker or in the caller's process: read, inspect, count and diagnose."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from torch.utils.data import default_collate

from .._checks.finite import Collated
from .._checks.inspector import Inspector
from .._checks.workers import WorkerProbe
from .._core.boundary import Boundary
from .._core.exceptions import CUDA_IN_A_FORK, machine_advice
from .._core.faults import Fault
from .._core.findings import Finding
from .._core.text import error_text
from .._diagnose.advice import conclude
from .._diagnose.culprit import Diagnoser, Suspect
from .._workers.attempts import Attempts
from .._workers.batch import MISSING, LoadedBatch
from .._workers.readers import BulkReader, MapReader
from .._workers.status import COLLATING, DIAGNOSING, OFFSET, SERIAL, WorkerStatus
from .._workers.stream import StreamReader
from .collating import Collator
from .examples import Examples
from .folders import Folder
from .forms import Form
from .overlap import Fingerprinter
from .screen import Screen
from .tally import INTERRUPTED, MACHINE_FAULT, NOWHERE, STREAM, Tally
from .target import Job

_HELD_SAMPLES = 128
_HELD_BYTES = 8 << 20
_UNTOLD = "__getitems__ returns batches whose samples cannot be told apart: only loading was checked."


class Scanner:
    """Each method does one task and returns its tally. `status` tells the main process which sample is loading."""

    def __init__(self, job: Job, status: WorkerStatus, number: int, probe: WorkerProbe | None = None) -> None:
        self._job, self._status, self._number, self._probe = job, status, number, probe
        self._caught = (Exception,) if status.watched else (Exception, SystemExit)  # only a worker is watched
        self._boundary = Boundary()
        is_stacked = job.batched and job.collate in (None, default_collate)
        self._inspector = Inspector(job.options, job.dataset, self._boundary, is_stacked)
        self._diagnoser = Diagnoser(job.dataset, self._boundary, thorough=True, disposable=status.watched)
        self._screen, self._examples = Screen(job), Examples(job.stream)
        self._collator = Collator(job) if job.collate is not None else None
        self._held = job.batch_size if job.keeps_batches else 2  # it grows once the samples' weight is known
        self._aliased, self._is_warm = False, False
        self._fingerprinter = Fingerprinter(job.dataset) if job.fingerprints else None

    @functools.cached_property
    def _reader(self) -> MapReader | BulkReader:
        job, attempts = self._job, Attempts(self._status, self._job.options.retries)
        if job.bulk:
            return BulkReader(job.dataset, self._status, job.has_loader and job.collate is None, attempts=attempts)
        return MapReader(job.dataset, self._status, self._caught, attempts=attempts, timed=True)

    @functools.cached_property
    def _stream(self) -> StreamReader:
        return StreamReader(self._job.dataset, self._status, self._caught)

    def read(self, positions: Sequence[int], keys: Sequence[Any], singly: bool, replays: bool) -> Tally:
        """Loading `singly` finishes with each sample before the next, so that any crash is that sample's."""
        tally, keys, done = Tally(), list(keys), 0
        try:
            while done < len(keys) and not tally.stopped:
                part = keys[done : done + (1 if singly else self._held)]
                self._status.words[OFFSET], places = done, positions[done : done + len(part)]
                self._check(self._load(part), places, tally, replays, self._job.is_a_real_batch(places))
                done += len(part)
        except KeyboardInterrupt:
            tally.stopped = INTERRUPTED
        return self._finished(tally)

    def _load(self, keys: list[Any]) -> LoadedBatch:
        batch = self._reader.read(keys, go_on=True)
        if batch.keys is None:  # `__getitems__` filters, so only single keys show which sample is which
            singles = [self._reader.read([key], go_on=True) for key in keys] if len(keys) > 1 else [batch]
            batch = LoadedBatch([single.samples[0] if single.keys else MISSING for single in singles], keys)
        batch.samples = list(batch.samples)
        return batch

    def read_stream(self, most: int) -> Tally:
        tally, job = Tally(), self._job
        try:
            while tally.scanned < most and not (tally.ended or tally.stopped):
                batch = self._stream.read(min(self._held, most - tally.scanned))
                tally.ended = self._stream.ended or bool(batch.faults)
                if batch.faults:
                    tally.cut_short = "a stream cannot go on after an exception, so the rest of it was not read"
                start = self._number * STREAM + (batch.start or 0)
                real = len(batch.samples) == job.batch_size or (self._stream.ended and not job.drop_last)
                self._check(batch, range(start, start + len(batch.samples)), tally, False, real)
        except KeyboardInterrupt:
            tally.stopped = INTERRUPTED
        return self._finished(tally)

    def _finished(self, tally: Tally) -> Tally:
        self._screen.hand_over(tally)
        tally.findings += [(NOWHERE, finding) for finding in self._boundary.take()]
        return tally

    def _check(self, batch: LoadedBatch, positions: Sequence[int], tally: Tally, replays: bool, real: bool) -> None:
        """`real` means that the loader itself would make a batch of this size."""
        self._status.set_stage(COLLATING)
        tally.scanned += len(batch.samples)
        tally.retried += len(batch.retried)
        tally.first_retried = tally.first_retried or next(iter(batch.retried), None)
        first, self._is_warm = int(not self._is_warm), True  # a worker's first load also imports and opens things
        tally.outliers.see_times(batch.seconds[first:], positions[first:])
        if self._fingerprinter is not None:
            with self._boundary.around("the search for samples that are in both splits"):
                tally.fingerprints += self._fingerprinter.of_batch(batch, positions)
        if self._probe is not None and not self._probe.done and batch.samples:
            with self._boundary.around("the checks between workers"):
                tally.snapshots.append((self._number, self._probe.snapshot(batch.samples)))
        forms: list[Form | None] = []
        refused: list[Fault] = []
        with self._boundary.around("the checks of a batch"):
            forms = list(map(self._screen.form, batch.samples))
            refused = self._inspect(batch, forms, positions, tally, real) if forms else []
        self._status.set_stage(DIAGNOSING)
        plain, batch.faults = batch.faults, batch.faults + refused
        faulty = {fault.entry for fault in batch.faults}
        good = list(itertools.islice((e for e, form in enumerate(forms) if form and e not in faulty), 8))
        tally.good += [positions[entry] for entry in good[: 64 - len(tally.good)]]
        self._diagnoser.saw_good(batch.keys and [batch.keys[entry] for entry in good])
        self._examples.keep_unusual(batch, forms, positions, tally)
        tally.findings += self._findings(batch, plain, positions, tally, replays)
        if refused:  # within one batch, the odd samples may be the majority
            tally.unsure.append((positions, self._findings(batch, refused, positions, tally, replays)))

    def _inspect(
        self, batch: LoadedBatch, forms: list[Form | None], positions: Sequence[int], tally: Tally, real: bool
    ) -> list[Fault]:
        """Adds the samples' own faults to the batch, and returns those that the collate meets."""
        inspector, weight = self._inspector, max((form.weight for form in set(forms) if form), default=0)
        if not self._job.keeps_batches:
            self._held = max(2, min(_HELD_SAMPLES, _HELD_BYTES // max(weight, 1)))
        if not batch.faults and batch.samples[0] is MISSING and batch.whole is not None:
            tally.notes = [_UNTOLD]
        for fault in inspector.of_batch(batch):
            if fault.finding.check != "same-object" or not self._aliased:
                self._aliased |= fault.finding.check == "same-object"
                batch.faults.append(fault)
        # Reading the whole array again for each index would never end.
        values = not (self._aliased and weight > _HELD_BYTES // 64)
        too_deep, doubtful = self._screen.sift(batch.samples, forms, positions, tally, values)
        entries = sorted(doubtful) if inspector.can_screen else [entry for entry, form in enumerate(forms) if form]
        samples = {entry: batch.samples[entry] for entry in entries}
        batch.faults += too_deep + inspector.of_samples(samples)
        collated, refused = None, list[Fault]()
        if self._collator is not None and values:
            collated, refused = self._collator.collate(batch, forms, positions, real)
            if refused and all(fault.entry is not None for fault in refused):  # the loader would collate the rest
                rest = dataclasses.replace(batch, faults=[*batch.faults, *refused])
                collated = self._collator.collate(rest, forms, positions, real=False)[0]
        if collated is None and samples and values:
            collated = Collated(samples)
        if collated is not None:
            batch.faults += inspector.of_collated(collated, batch.faults)
        if self._collator is not None and collated is not None:
            tally.collate_nans.add(self._collator.nans.finish_batch(), batch.faults)
        return refused

    def _findings(
        self, batch: LoadedBatch, faults: list[Fault], positions: Sequence[int], tally: Tally, replays: bool
    ) -> list[tuple[int, Finding]]:
        faults = [fault for fault in faults if fault.finding.check not in self._job.options.ignore]
        for fault in faults:
            error, entry = fault.error, fault.entry
            # One sample may be too large for memory, while the others are not.
            ends_the_scan = fault.fatal and not isinstance(error, MemoryError)
            if ends_the_scan and error is not None and (advice := machine_advice(error)):
                tally.needs_main |= advice == CUDA_IN_A_FORK
                tally.stopped, fault.entry = f"{MACHINE_FAULT}: {error_text(error)}", None
            elif entry is not None and batch.samples[entry] is not MISSING:
                self._examples.picture((fault.finding.check, fault.path), batch.samples[entry], positions[entry], tally)
        self._status.words[SERIAL] += bool(faults)  # a replay has the whole time limit
        self._diagnoser.diagnose(batch, faults, self._job.batch_size, replays and self._job.replays)
        return [self._concluded(NOWHERE if fault.entry is None else positions[fault.entry], fault) for fault in faults]

    def _concluded(self, position: int, fault: Fault) -> tuple[int, Finding]:
        if isinstance(self._job.dataset, Folder):
            fault.amend(at=None)
            if fault.finding.blame is None and fault.finding.index is not None:
                fails_again = fault.aspect == "raised" and self._reader.read([fault.finding.index], go_on=True).faults
                fault.amend(blame="file" if fails_again else "nothing" if fault.aspect == "raised" else "sample")
        elif fault.aspect == "shape" and fault.finding.check == "mismatch" and not self._job.has_loader:
            fault.advise("if your loader has a collate_fn that pads or resizes, scan the loader instead")
        conclude(fault, scan_advice=None)
        fault.error = None
        return position, fault.finding

    def try_collating(self, faults: Sequence[tuple[int, Any, Fault]], known_good: list[Any]) -> Tally:
        """Findings for those of the odd samples that the custom collate cannot take."""
        assert self._collator is not None
        tally = Tally()
        for position, key, fault in faults:
            if self._collator.refuses(fault, key, known_good, self._reader):
                tally.findings.append((position, fault.finding))
        return tally

    def explain(self, faults: Sequence[tuple[int, Any, Fault]], known_good: list[Any]) -> Tally:
        """Find the file and the origin of samples that turned out to be odd."""
        self._status.begin(None, DIAGNOSING)
        suspects = [Suspect(fault, key) for _, key, fault in faults]
        self._diagnoser.investigate(suspects, known_good if self._job.replays else None)
        return self._finished(Tally(findings=[self._concluded(position, fault) for position, _, fault in faults]))
