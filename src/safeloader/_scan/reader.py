"""Loading and checking a scan's samples, in a worker or in the caller's process."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._checks.workers import Witness
from .._datasets import loads_in_bulk
from .._diagnose import sources, streams
from .._diagnose.culprit import Diagnoser, Suspect, conclude, load_fault
from .._diagnose.opened import BatchFiles, OpenedFiles
from .._findings import Fault
from .._loader.bulk import Bulk
from .._loader.context import Context
from .._loader.parcel import MISSING, Draft
from .._loader.slots import COLLATING, DIAGNOSING, ENTRY, LOADING, LOADING_BULK, SERIAL, Slot
from .._messages import error_text
from . import pictures
from .collating import Collator
from .examine import Examiner
from .folders import Folder
from .forms import Form
from .tally import INTERRUPTED, MACHINE_FAULT, NOWHERE, STREAM, Tally
from .target import Job

_HELD_SAMPLES = 128
_HELD_BYTES = 8 << 20
_PICTURES_OF_A_KIND = 4
_PICTURES_OF_SHAPES = 24
_RARE = 200
_MOST_SOURCES = 20_000


class Reader:
    """Each method does one task and returns its tally. `slot` tells the main process which sample is loading."""

    def __init__(self, job: Job, slot: Slot, number: int, witness: Witness | None, in_process: bool) -> None:
        self._job, self._slot, self._number, self._witness = job, slot, number, witness
        self._caught = (Exception, SystemExit) if in_process else Exception
        self._examiner = Examiner(job)
        self._collator = Collator(job) if job.collate is not None else None
        self._context = Context(job.dataset, 1)
        self._diagnoser = Diagnoser(job.dataset, stream=job.stream, thorough=True, disposable=not in_process)
        self._opened = OpenedFiles(slot.note_opened)
        bulk = job.batched and not job.stream and loads_in_bulk(job.dataset)
        self._bulk = Bulk(job.dataset, job.has_loader and job.collate is None) if bulk else None
        self._held = _HELD_SAMPLES if self._collator is None and not bulk else job.batch_size
        self._weighs = self._collator is None  # a collate needs its whole batch, however large
        self._pictured: collections.Counter[Any] = collections.Counter()
        self._aliased = False
        self._iterator: Iterator[Any] | None = None
        self._provenance: streams.Provenance | None = None
        self._place = self._sources = 0

    def read(self, positions: Sequence[int], keys: Sequence[Any], singly: bool, replays: bool) -> Tally:
        """Loading `singly` finishes with each sample before the next, so that any crash is that sample's."""
        tally, keys, done = Tally(), list(keys), 0
        self._slot.begin(keys, LOADING)
        while done < len(keys) and not tally.stopped:
            part = keys[done : done + (1 if singly else self._held)]
            draft, forms = self._load_in_bulk(part, done, tally) if self._bulk else self._load(part, done, tally)
            self._check(draft, forms, positions[done : done + len(forms)], tally, replays)
            done += len(forms)
        self._examiner.hand_over(tally)
        return tally

    def _load(self, keys: list[Any], first: int, tally: Tally) -> tuple[Draft, list[Form | None]]:
        draft, weight = Draft([]), 0
        forms: list[Form | None] = []
        dataset, words, form_of = self._job.dataset, self._slot.words, self._examiner.form
        self._slot.set_stage(LOADING)
        draft.opened = BatchFiles(self._opened, draft.samples)
        with draft.opened:
            for words[ENTRY], key in enumerate(keys, first):
                try:
                    sample = dataset[key]
                    form = form_of(sample)
                except self._caught as error:
                    sample, form = MISSING, None
                    draft.faults.append(load_fault(error))
                    draft.faults[-1].entry = len(forms)
                except KeyboardInterrupt:
                    tally.stopped = INTERRUPTED
                    break
                draft.samples.append(sample)
                forms.append(form)
                if form is not None and (weight := weight + form.weight) > _HELD_BYTES and self._weighs:
                    break
        draft.keys = keys[: len(forms)]
        return draft, forms

    def _load_in_bulk(self, keys: list[Any], first: int, tally: Tally) -> tuple[Draft, list[Form | None]]:
        assert self._bulk is not None
        self._slot.words[ENTRY] = first
        self._slot.set_stage(LOADING_BULK if len(keys) > 1 else LOADING)
        try:
            draft = self._bulk.draft(self._job.dataset.__getitems__(keys), keys)
        except Exception as error:
            draft = self._bulk.after_failure(keys, error, stop_at_first=False)
        if len(draft.samples) != len(keys):  # it filters, so only single keys show which sample is which
            singles = [self._job.dataset.__getitems__([key]) for key in keys] if len(keys) > 1 else [draft.samples]
            draft = Draft([single[0] if len(single) == 1 else MISSING for single in singles], keys)
        draft.samples = list(draft.samples)
        if not draft.faults and draft.samples[0] is MISSING and draft.whole is not None:
            tally.notes = ["__getitems__ returns batches whose samples cannot be told apart: only loading was checked."]
        return draft, [self._examiner.form(sample) for sample in draft.samples]

    def read_stream(self, most: int) -> Tally:
        tally = Tally()
        self._slot.begin(None, LOADING)
        while tally.scanned < most and not (tally.ended or tally.stopped):
            draft, forms = self._draw(min(self._held, most - tally.scanned), tally)
            start = self._number * STREAM + self._place
            self._place += len(forms)
            self._check(draft, forms, range(start, start + len(forms)), tally, replays=False)
        self._examiner.hand_over(tally)
        return tally

    def _draw(self, size: int, tally: Tally) -> tuple[Draft, list[Form | None]]:
        variables: list[Any] = []
        forms: list[Form | None] = []
        draft, weight = Draft([], start=self._place, variables=variables), 0
        words = self._slot.words
        self._slot.set_stage(LOADING)
        try:
            for words[ENTRY] in range(self._place, self._place + size):
                if self._iterator is None:
                    self._iterator = iter(self._job.dataset)
                sample = next(self._iterator)
                if self._provenance is None:
                    self._provenance = streams.Provenance(self._iterator)
                forms.append(form := self._examiner.form(sample))
                draft.samples.append(sample)
                variables.append(self._provenance.snapshot())
                if form is not None and (weight := weight + form.weight) > _HELD_BYTES and self._weighs:
                    break
        except StopIteration:
            tally.ended = True
        except KeyboardInterrupt:
            tally.stopped = INTERRUPTED
        except self._caught as error:
            draft.faults.append(load_fault(error, stream=True))
            draft.faults[0].entry, tally.ended = len(forms), True
            draft.samples.append(MISSING)
            forms.append(None)
        return draft, forms

    def _check(
        self, draft: Draft, forms: list[Form | None], positions: Sequence[int], tally: Tally, replays: bool
    ) -> None:
        if not forms:
            return
        self._slot.set_stage(COLLATING)
        tally.scanned += len(forms)
        if self._witness is not None and not self._witness.done:
            with contextlib.suppress(Exception):
                tally.signs.append((self._number, self._witness.signs(draft.samples)))
        if "same-object" not in self._job.ignore and not self._aliased:
            with contextlib.suppress(Exception):
                if alias := self._context.same_object(draft, self._job.batch_size):
                    self._aliased = True
                    draft.faults.append(alias)
        # Reading the whole array again for each index would never end.
        whole_array = self._aliased and any(form and form.weight > _HELD_BYTES // 64 for form in forms)
        draft.faults += self._examiner.check(draft.samples, forms, positions, tally, values=not whole_array)
        refused = self._collator.check(draft, forms) if self._collator is not None and not whole_array else []
        plain, draft.faults = draft.faults, draft.faults + refused
        self._slot.set_stage(DIAGNOSING)
        faulty = {fault.entry for fault in draft.faults}
        good = list(itertools.islice((e for e, form in enumerate(forms) if form and e not in faulty), 8))
        tally.good += [positions[entry] for entry in good[: 64 - len(tally.good)]]
        self._context.delivered(draft.keys and [draft.keys[entry] for entry in good])
        self._keep_unusual(draft, forms, positions, tally)
        if draft.opened is not None:
            draft.opened.settle(faulty)
        self._report_all(plain, draft, positions, tally, replays)
        if refused:  # within one batch, the odd samples may be the majority
            before = len(tally.findings)
            self._report_all(refused, draft, positions, tally, replays)
            tally.unsure.append((positions, tally.findings[before:]))
            del tally.findings[before:]

    def _report_all(
        self, faults: list[Fault], draft: Draft, positions: Sequence[int], tally: Tally, replays: bool
    ) -> None:
        wanted = [fault for fault in faults if fault.finding.check not in self._job.ignore]
        named = [
            (fault, entry) for fault in wanted if (entry := self._note(fault, draft, positions, tally)) is not None
        ]
        if draft.keys:
            suspects = [Suspect(fault, draft.keys[entry], draft.opened) for fault, entry in named]
            self._investigate(suspects, (lambda: self._context.known_keys(draft)) if replays else None)
        for fault, entry in named:
            self._finish(fault, positions[entry], tally)
        for fault in faults:
            fault.error = None

    def _keep_unusual(self, draft: Draft, forms: list[Form | None], positions: Sequence[int], tally: Tally) -> None:
        """Any sample of a form that is rare so far may turn out to be odd, and will be gone by then."""
        for form in dict.fromkeys(forms):
            if form is None or form.seen >= (_RARE if self._job.stream else _PICTURES_OF_A_KIND):
                continue
            for entry in (entry for entry, other in enumerate(forms) if other is form):
                form.seen += 1
                if form.seen <= _PICTURES_OF_A_KIND:
                    spare = self._pictured.total() < _PICTURES_OF_SHAPES
                    self._picture(form if spare else form.outline, draft.samples[entry], positions[entry], tally)
                if self._job.stream and self._sources < _MOST_SOURCES:
                    keyed = sources.keyed_source(draft.samples[entry])
                    if len(found := [keyed] if keyed else streams.sources_of(draft.variables[entry])) == 1:
                        tally.sources[positions[entry]] = found[0]
                        self._sources += 1

    def _picture(self, kind: Any, sample: Any, position: int, tally: Tally) -> None:
        if self._pictured[kind] < _PICTURES_OF_A_KIND and self._pictured.total() < 4 * _PICTURES_OF_SHAPES:
            self._pictured[kind] += 1
            try:
                if png := pictures.picture(sample):
                    tally.pictures[position] = png
            except ImportError:
                tally.notes = [pictures.NEEDS_PILLOW]

    def _note(self, fault: Fault, draft: Draft, positions: Sequence[int], tally: Tally) -> int | None:
        """Returns the entry of the sample at fault. A fault of no one sample is finished here."""
        entry, error = fault.entry, fault.error
        if error is not None and fault.finding.check == "load" and fault.fatal:
            if fault.aspect == "other" and not isinstance(error, MemoryError):  # a damaged header can ask for any size
                tally.stopped = f"{MACHINE_FAULT}: {error_text(error)}"
                entry = None
            elif self._job.stream:
                tally.notes.append("A stream cannot go on after an exception, so the rest of it was not read.")
        if entry is None:
            tally.findings.append((NOWHERE, fault.finding))
            return None
        sample, key = draft.samples[entry], draft.keys[entry] if draft.keys else None
        if sample is not MISSING:
            self._picture((fault.finding.check, fault.path), sample, positions[entry], tally)
        self._diagnoser.note(fault, key, sample, self._job.batch_size)
        if self._job.stream:
            variables = draft.variables[entry] if entry < len(draft.variables) else None
            self._diagnoser.note_sources(fault, streams.sources_of(variables))
        return entry

    def _investigate(self, suspects: list[Suspect], known_good: Callable[[], list[Any]] | None) -> None:
        # In a folder, the file is known and nothing else can be the cause.
        if suspects and not isinstance(self._job.dataset, Folder):
            self._slot.set_stage(DIAGNOSING)
            self._slot.words[SERIAL] += 1  # each replay has the whole time limit
            self._diagnoser.investigate(suspects, known_good if self._job.replay else None)

    def _finish(self, fault: Fault, position: int, tally: Tally) -> None:
        if isinstance(self._job.dataset, Folder):
            fault.amend(at=None)
        conclude(fault)
        tally.findings.append((position, fault.finding))

    def try_collating(self, faults: Sequence[tuple[int, Any, Fault]], known_good: list[Any]) -> Tally:
        """Findings for those of the odd samples that the custom collate cannot take."""
        assert self._collator is not None
        tally = Tally()
        for position, key, fault in faults:
            self._slot.begin(None, DIAGNOSING)
            if error := self._collator.failure_beside(key, known_good):
                self._collator.blame(fault, error)
                tally.findings.append((position, fault.finding))
        return tally

    def explain(self, faults: Sequence[tuple[int, Any, Fault]], known_good: list[Any]) -> Tally:
        """Find the file and the origin of samples that turned out to be odd."""
        tally = Tally()
        self._investigate([Suspect(fault, key) for _, key, fault in faults], lambda: known_good)
        for position, _, fault in faults:
            self._finish(fault, position, tally)
        return tally
