"""The way into this package: from a fault to a finding that names its culprit."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import functools
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, IterableDataset

from .._core.boundary import Boundary
from .._core.datasets import innermost, is_plain_subset, listed_file, plain_key
from .._core.exceptions import machine_advice
from .._core.faults import Fault
from .._core.findings import Finding, names_a_sample
from .._core.randomness import random_state_kept
from .._core.text import brief
from .._workers.batch import MISSING, LoadedBatch
from .._workers.opened import BatchFiles
from . import chains, child, fields, files, generators, patterns, proof, replay, sources
from .excuses import excuse_for
from .hints import Case, hint_for
from .replay import Replayed, Rewind
from .sources import Source
from .tables import excerpt

_FIRST_FEW = 5
_SHARE_OF_TIME = 0.02


def identify(fault: Fault, dataset: Any, key: Any) -> None:
    """Add what is known of a sample without loading it again."""
    inner, place = innermost(dataset, key)
    fault.amend(index=plain_key(key))
    if inner is not dataset:
        fault.amend(inner=f"index {brief(place)} of {type(inner).__name__}{_which_part(dataset, key, inner)}")
    fault.listed = listed_file(dataset, key) or fault.listed


def _which_part(dataset: Any, key: Any, inner: Any) -> str:
    """The words that say where `inner` is in a `ConcatDataset`, if it is one of its parts."""
    key = plain_key(key)
    while is_plain_subset(dataset) and dataset is not inner:
        dataset, key = dataset.dataset, plain_key(dataset.indices[key])
    if not isinstance(dataset, ConcatDataset) or type(key) is not int:
        return ""
    number = bisect.bisect_right(dataset.cumulative_sizes, key % len(dataset))
    if dataset.datasets[number] is not inner:
        return ""
    return f" (datasets[{number}] of the ConcatDataset)"


def _name_the_failing_step(fault: Fault, error: BaseException) -> None:
    places = chains.failing_places(sources.frames_of(error))
    if places and proof.decoding_frames(error):
        fault.amend(origin=f"a file does not decode, and {chains.label(places)} is merely the step that reads it")
    elif places:
        fault.amend(origin=f"raised in {chains.label(places)}", transform=chains.step_name(places[-1].step))


def _sample_or_peer(batch: LoadedBatch, entry: int) -> Any:
    """The sample at `entry`, or if it has not loaded, one that has."""
    loaded = (sample for sample in (batch.samples[entry], *batch.samples) if sample is not MISSING)
    return next(loaded, None)


def _name_a_streams_file(fault: Fault, error: BaseException) -> None:
    found, certain = generators.failing_file(error)
    decoded = proof.undecodable(error, found)
    if certain is not None:
        files.name_files(fault, found, certain, "frames")
    elif decoded is not None:
        files.name_files(fault, found, decoded, "decoding")
    else:
        files.list_files(fault, found)


class Suspect(NamedTuple):
    """A fault of one sample of a map-style dataset."""

    fault: Fault
    key: Any
    opened: BatchFiles | None = None
    rewind: Rewind | None = None
    sample: Any = None  # for a load that has raised, a good sample of the same batch
    blame_only: bool = False  # its replay is to prove the fault, and not to look for its file

    @property
    def cause(self) -> tuple[Any, ...]:
        return replay.cause_of(self.fault)


def _name_from_the_first_load(dataset: Any, suspect: Suspect) -> None:
    """Go by the files that the sample's one real load has opened, and those that its failing frames hold."""
    fault, opened = suspect.fault, suspect.opened
    error = fault.error if fault.aspect == "raised" else None
    own = []
    if opened is not None and fault.entry is not None:
        own = list(filter(sources.existing, opened.own(fault.entry)))
    found, given = files.from_frames(error) if error is not None else ([], None)
    held = [source for source in found if source.member or not (opened and opened.is_common(source.path))]
    candidates = sources.narrowest([*map(Source, own), *held])
    if not candidates:
        return
    decodes = bool(proof.decoding_frames(fault.error))
    if decodes and (chosen := given if given in held else proof.undecodable(fault.error, candidates)):
        files.name_files(fault, candidates, chosen, "decoding")
        return
    is_firm = files.is_one_file(candidates)
    if opened is not None:
        # A load that has failed before its other files were opened does not show which of them is at fault.
        is_whole = decodes or len(own) >= opened.usual_count
        is_firm = is_firm and is_whole and all(map(opened.is_usual_kind, own))
    if is_firm and fields.came_from(fault, candidates[0], fields.Load(dataset, suspect.key, suspect.sample, error)):
        files.name_files(fault, candidates, None, "opened" if own else "frames")
    else:
        files.list_files(fault, candidates)


class Diagnoser:
    """Diagnoses the faults of one dataset in one process. Nothing that goes wrong in here hides the fault itself.

    A `thorough` one, which is a scan's, loads every bad sample again to prove its fault, in its own process if a child
    will not do. There it looks for files too only if the process is `disposable`, so that nobody trains on its dataset.
    """

    def __init__(self, dataset: Any, boundary: Boundary, *, thorough: bool = False, disposable: bool = False) -> None:
        self._dataset, self._boundary, self._thorough, self._disposable = dataset, boundary, thorough, disposable
        self._stream = isinstance(dataset, IterableDataset)
        self._first_good: list[Any] = []
        self._last_good: list[Any] = []
        self._replays: collections.Counter[Any] = collections.Counter()
        self._contradicted: set[Any] = set()  # the causes for which a replay has not borne out the first load
        self._fruitful: set[Any] = set()  # the causes for which a replay has found files
        self._harmless: set[Any] = set()  # the causes that a replay has reproduced with no write or connection
        self._random_steps: dict[Any, str] = {}  # the transform that is behind a cause
        self._passing: set[Any] = set()  # the causes for which a sample has loaded on a retry
        self._hangs = False
        self._needs_a_whole_process = False
        self._began, self._spent = time.monotonic(), 0.0

    def saw_good(self, keys: list[Any] | None) -> None:
        if keys:
            self._first_good, self._last_good = self._first_good or keys, keys

    def _known_good(self, batch: LoadedBatch) -> list[Any]:
        """Keys that are likely to load, from places far apart where there are any."""
        faulty = {fault.entry for fault in batch.faults}
        here = [key for entry, key in enumerate(batch.keys or ()) if entry not in faulty]
        keys = (*self._first_good[:1], *self._last_good[:1], *here[:8], *self._last_good[1:8])
        return [plain_key(key) for key in keys]

    def survey(self, batch: LoadedBatch) -> patterns.Survey:
        """The layouts of samples from all over the dataset, loaded in a child."""
        like = plain_key(batch.keys[0]) if batch.keys else None
        job = functools.partial(patterns.survey, self._dataset, like, self._known_good(batch))
        return child.stream_from_child(job).messages

    def diagnose(self, batch: LoadedBatch, faults: Sequence[Fault], batch_size: int, replays: bool) -> None:
        """Name the sample, file and origin of some of the faults of a batch."""
        batch.faulty = {fault.entry for fault in batch.faults}
        if batch.opened is not None:
            batch.opened.settle(batch.faulty)
        suspects = []
        for fault in faults:
            if (entry := fault.entry) is None:
                self.note(fault)
                continue
            key = batch.keys[entry] if batch.keys is not None else None
            if key is None:
                fault.amend(**({"entry": entry} if batch.start is None else {"position": batch.start + entry}))
            self.note(fault, key, batch.samples[entry], batch_size)
            if batch.keys is not None:
                rewind = Rewind(batch.state, [*batch.since, *batch.keys[:entry]]) if batch.state and replays else None
                suspects.append(Suspect(fault, key, batch.opened, rewind, _sample_or_peer(batch, entry)))
        self.investigate(suspects, self._known_good(batch) if replays and suspects else None)

    def note(self, fault: Fault, key: Any = None, sample: Any = None, batch_size: int | None = None) -> None:
        """The cheap part, which every fault gets."""
        fault.amend(index=plain_key(key))
        with self._boundary.around("the search for a sample's file"):
            if source := files.from_exception(fault.error if fault.finding.check == "load" else None):
                files.name_files(fault, [], source, "exception")
            elif not self._stream and fault.aspect == "raised" and (source := proof.undecodable(fault.error)):
                files.name_files(fault, [], source, "decoding")
            elif source := sources.keyed_source(sample):
                files.name_files(fault, [], source, "sample")
            if key is not None:
                identify(fault, self._dataset, key)
            if fault.error is not None and fault.aspect == "raised":
                _name_the_failing_step(fault, fault.error)
                if self._stream and fault.finding.file is None:
                    _name_a_streams_file(fault, fault.error)
        with self._boundary.around("the choice of a help line"):
            part, place = innermost(self._dataset, key)
            if names_a_sample(fault.finding) and (row := excerpt(part, place, sample)):
                fault.add_detail(row)
            if excuse := excuse_for(fault, part, place):
                fault.amend(help=(excuse,), blame="nothing")
            elif hint := hint_for(Case(fault, part, place, sample, batch_size)):
                fault.amend(help=(hint, *fault.finding.help))

    def investigate(self, suspects: Sequence[Suspect], known_good: list[Any] | None) -> None:
        """Find each one's file, and by a replay its origin. If `known_good` is None, nothing is loaded again.

        The first few faults of each cause are replayed, and others as time allows.
        """
        suspects = [s for s in suspects if s.fault.error is None or not machine_advice(s.fault.error)]
        first, rest = list[Suspect](), list[Suspect]()
        spare_time = self._spent < _SHARE_OF_TIME * (time.monotonic() - self._began)
        for suspect in suspects:
            if known_good is not None and (self._replays[suspect.cause] < _FIRST_FEW or (spare_time and not first)):
                self._replays[suspect.cause] += 1
                first.append(suspect)
            else:
                rest.append(suspect)
        if known_good is not None and first:
            self._replay(first, known_good)
        if known_good is not None and self._thorough:
            self._prove(rest, known_good)
            return
        for suspect in rest:
            self._from_the_first_load(suspect)

    def _prove(self, suspects: Sequence[Suspect], known: list[Any]) -> None:
        """A fork costs more than many loads, so there is none for a cause whose loads have proved harmless in one."""
        for_a_child = []
        for suspect in suspects:
            suspect = suspect._replace(blame_only=not self._may_find_a_file(suspect))
            needs_no_child = suspect.blame_only and suspect.cause in self._harmless
            if not (needs_no_child and self._replay_here(suspect, known)):
                for_a_child.append(suspect)
        if for_a_child:
            self._replay(for_a_child, known)

    def _may_find_a_file(self, suspect: Suspect) -> bool:
        """True where replays have found the files of samples like this one, and its first load shows none."""
        if suspect.fault.listed or suspect.cause not in self._fruitful:
            return False
        return self._by_the_first_load(suspect).file is None

    def _by_the_first_load(self, suspect: Suspect) -> Finding:
        """What the suspect's finding would be with no replay."""
        copy = suspect._replace(fault=dataclasses.replace(suspect.fault))
        self._from_the_first_load(copy)
        return copy.fault.finding

    def _from_the_first_load(self, suspect: Suspect) -> None:
        fault = suspect.fault
        if fault.finding.file is not None or suspect.cause in self._contradicted:
            return
        with self._boundary.around("the search for a sample's file"):
            _name_from_the_first_load(self._dataset, suspect)

    def _replay(self, suspects: Sequence[Suspect], known: list[Any]) -> None:
        began = time.monotonic()
        results, stopped = self._replay_in_children(suspects, known)
        for suspect, result in zip(suspects, results):
            self._accept(suspect, result)
        left = suspects[len(results) :]
        if self._thorough and (self._needs_a_whole_process or child.why_no_fork()):
            left = [suspect for suspect in left if not self._replay_here(suspect, known)]
        for suspect in left:
            if stopped and suspect.fault.aspect != "other":
                suspect.fault.add_detail(f"it was not loaded again: {stopped}")
            self._from_the_first_load(suspect)
        self._spent += time.monotonic() - began

    def _replay_in_children(self, suspects: Sequence[Suspect], known: list[Any]) -> tuple[list[Replayed], str | None]:
        """The results for the first so many suspects, and why there are no more."""
        results: list[Replayed] = []
        stopped = None
        while len(results) < len(suspects) and not self._hangs and not self._needs_a_whole_process:
            outcome = child.stream_from_child(functools.partial(self._job, suspects[len(results) :], known))
            results += outcome.messages
            stopped, self._hangs = outcome.stopped, outcome.hangs
            self._needs_a_whole_process = self._thorough and outcome.needs_a_whole_process
            if not (outcome.messages and self._thorough):
                break
        return results, stopped

    def _replay_here(self, suspect: Suspect, known: list[Any]) -> bool:
        """Replay one suspect in this process. Return False if that cannot be done."""
        if sys.getprofile() is not None or isinstance(suspect.fault.error, SystemExit):
            return False
        if not self._disposable or self._needs_a_whole_process:
            suspect = suspect._replace(blame_only=True)
        results: list[Replayed] = []
        with self._boundary.around("a replay"), random_state_kept():
            self._job([suspect], known, results.append)
        for result in results:
            self._accept(suspect, result)
        return bool(results)

    def _accept(self, suspect: Suspect, result: Replayed) -> None:
        """Take a replay's finding, and remember what it shows about other faults of the same cause."""
        if result.random_step is not None:
            self._random_steps[suspect.cause] = result.random_step
        if result.comes_and_goes:
            self._passing.add(suspect.cause)
        if result.has_files:
            self._harmless.add(suspect.cause)
            if self._by_the_first_load(suspect).file not in (None, result.finding.file):
                self._contradicted.add(suspect.cause)
            if result.finding.files:
                self._fruitful.add(suspect.cause)
        suspect.fault.finding = result.finding
        if not result.has_files:
            self._from_the_first_load(suspect)

    def _job(self, suspects: Sequence[Suspect], known: list[Any], send: child.Send) -> None:
        replayer = replay.Replayer(self._dataset, known, self._random_steps, self._passing)
        for suspect in suspects:
            send(replayer.replay(suspect.fault, suspect.key, suspect.rewind, suspect.blame_only))
