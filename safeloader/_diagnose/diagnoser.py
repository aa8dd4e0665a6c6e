"""The way into this package: the `Diagnoser`, which adds to a fault its sample, file, origin and blame."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from .._core.boundary import Boundary
from .._core.datasets import plain_key
from .._core.evidence import Evidence, choose_file
from .._core.faults import Fault
from .._core.findings import names_a_sample
from .._core.listing import listed_file
from .._core.outside_causes import machine_advice
from .._core.randomness import random_state_kept
from .._core.streams import blame_the_stream
from .._core.text import brief
from .._core.unwrap import innermost, part_number
from .._workers.batch import MISSING, LoadedBatch
from .._workers.opened import BatchFiles
from . import child, files, first_load, patterns, sources, streams, transforms
from .hints import FaultContext, external_cause, hint_for, row_excerpt
from .replay import Histories, Replayed, Replayer, Rewind

_FIRST_FEW = 5
_SHARE_OF_TIME = 0.02
_FILE_SEARCH = "the search for a sample's file"


def identify(fault: Fault, dataset: Any, key: Any) -> None:
    """Add the sample's index, its place behind any `Subset` or `ConcatDataset`, and the file that is listed for it."""
    fault.amend(index=plain_key(key))

    inner, inner_key = innermost(dataset, key)
    if inner is not dataset:
        place = f"index {brief(inner_key)} of {type(inner).__name__}"
        number = part_number(dataset, key)
        if number is not None:
            place += f" (datasets[{number}] of the ConcatDataset)"
        fault.amend(inner=place)

    listed = listed_file(dataset, key)
    if listed:
        fault.listed = listed


class BadSample(NamedTuple):
    """A sample of a map-style dataset, with its fault and what is known of its one real load."""

    fault: Fault
    key: Any
    opened: BatchFiles | None = None
    rewind: Rewind | None = None
    sample: Any = None  # for a load that has raised, a good sample of the same batch
    blame_only: bool = False  # its replay is to prove the fault, and not to look for its file


class Diagnoser:
    """Diagnoses the faults of one dataset in one process. Nothing that goes wrong in here hides the fault itself.

    A `thorough` one, which is a scan's, loads every bad sample again to prove its fault, in its own process if a child
    will not do. There it looks for files too only if the process is `disposable`, so that nobody trains on its dataset.
    """

    def __init__(self, dataset: Any, boundary: Boundary, *, thorough: bool = False, disposable: bool = False) -> None:
        self._dataset = dataset
        self._boundary = boundary
        self._thorough = thorough
        self._disposable = disposable
        self._is_stream = isinstance(dataset, IterableDataset)
        self._first_good: list[Any] = []
        self._last_good: list[Any] = []
        self._histories = Histories()
        self._children_hang = False
        self._needs_a_whole_process = False
        self._began = time.monotonic()
        self._seconds_in_replays = 0.0

    def saw_good(self, keys: list[Any] | None) -> None:
        """Remember the keys of a good batch, whose samples a replay can compare a bad one with."""
        if not keys:
            return
        if not self._first_good:
            self._first_good = keys
        self._last_good = keys

    def _known_good(self, batch: LoadedBatch) -> list[Any]:
        """Return keys that are likely to load, from places far apart where there are any."""
        faulty = {fault.entry for fault in batch.faults}
        here = [key for entry, key in enumerate(batch.keys or ()) if entry not in faulty]
        keys = (*self._first_good[:1], *self._last_good[:1], *here[:8], *self._last_good[1:8])
        return [plain_key(key) for key in keys]

    def survey(self, batch: LoadedBatch) -> patterns.Survey:
        """Return the layouts of samples from all over the dataset, which are loaded in a child."""
        example_key = None
        if batch.keys:
            example_key = plain_key(batch.keys[0])
        job = functools.partial(patterns.survey, self._dataset, example_key, self._known_good(batch))
        return child.stream_from_child(job).messages

    @property
    def has_seen_a_good_sample(self) -> bool:
        return bool(self._first_good)

    def diagnose(self, batch: LoadedBatch, faults: Sequence[Fault], batch_size: int, replays: bool) -> None:
        """Name the sample, file and origin of some of the faults of a batch."""
        batch.faulty = {fault.entry for fault in batch.faults}
        if batch.opened is not None:
            batch.opened.settle(batch.faulty)

        bad_samples = []
        for fault in faults:
            entry = fault.entry
            if entry is None:
                self.note(fault)
                continue
            key = None
            if batch.keys is not None:
                key = batch.keys[entry]
                bad_samples.append(_bad_sample(fault, batch, entry, replays))
            if key is None:
                _name_by_position(fault, batch, entry)
            self.note(fault, key, batch.samples[entry], batch_size)

        known_good = None
        if replays and bad_samples:
            known_good = self._known_good(batch)
        self.investigate(bad_samples, known_good)

        if self._is_stream and batch.start is not None and not self._thorough:  # a scan does this by itself
            for fault in faults:
                if fault.entry is not None:
                    blame_the_stream(fault, batch.start + fault.entry)

    def note(self, fault: Fault, key: Any = None, sample: Any = None, batch_size: int | None = None) -> None:
        """Add what is known without another load, and a help line. This is cheap, and every fault gets it."""
        fault.amend(index=plain_key(key))

        with self._boundary.around(_FILE_SEARCH):
            files.add_evidence(fault, files.evidence_at_hand(fault, sample, self._is_stream))
            if key is not None:
                identify(fault, self._dataset, key)
            if fault.error is not None and fault.aspect == "raised":
                _name_the_failing_transform(fault, fault.error)
                if self._is_stream and fault.finding.file is None:
                    files.add_evidence(fault, streams.find_evidence(fault.error))

        with self._boundary.around("the choice of a help line"):
            inner, inner_key = innermost(self._dataset, key)
            _add_help(FaultContext(fault, inner, inner_key, sample, batch_size))

    def investigate(self, bad_samples: Sequence[BadSample], known_good: list[Any] | None) -> None:
        """Find each one's file, and by a replay its origin. If `known_good` is None, nothing is loaded again."""
        bad_samples = [bad for bad in bad_samples if not _is_the_machines(bad.fault)]

        if known_good is not None:
            due, bad_samples = self._due_for_a_replay(bad_samples)
            if due:
                self._replay(due, known_good)
            if self._thorough:
                self._prove(bad_samples, known_good)
                return

        for bad in bad_samples:
            self._go_by_the_first_load(bad)

    def _due_for_a_replay(self, bad_samples: Sequence[BadSample]) -> tuple[list[BadSample], list[BadSample]]:
        """Return those to replay, and the rest. The first few of each cause are due, and one more as time allows."""
        due: list[BadSample] = []
        rest: list[BadSample] = []
        has_spare_time = self._seconds_in_replays < _SHARE_OF_TIME * (time.monotonic() - self._began)
        for bad in bad_samples:
            history = self._histories.of(bad.fault)
            if history.replays < _FIRST_FEW or (has_spare_time and not due):
                history.replays += 1
                due.append(bad)
            else:
                rest.append(bad)
        return due, rest

    def _prove(self, bad_samples: Sequence[BadSample], known_good: list[Any]) -> None:
        """Settle the blame of each. A fork costs more than many loads, so a cause that proved harmless gets none."""
        for_a_child = []
        for bad in bad_samples:
            bad = bad._replace(blame_only=not self._replay_may_find_a_file(bad))
            needs_no_child = bad.blame_only and self._histories.of(bad.fault).is_harmless
            if needs_no_child and self._replay_here(bad, known_good):
                continue
            for_a_child.append(bad)
        if for_a_child:
            self._replay(for_a_child, known_good)

    def _replay_may_find_a_file(self, bad: BadSample) -> bool:
        """Return True where replays have found the files of samples like this one, and its first load shows none."""
        if bad.fault.listed or not self._histories.of(bad.fault).has_files:
            return False
        return self._file_by_the_first_load(bad) is None

    def _first_load_evidence(self, bad: BadSample) -> Evidence | None:
        """Return the evidence of the sample's one real load, unless it has a file or replays have discredited that."""
        if bad.fault.finding.file is not None or self._histories.of(bad.fault).first_load_misleads:
            return None
        with self._boundary.around(_FILE_SEARCH):
            return first_load.find_evidence(bad.fault, self._dataset, bad.key, bad.sample, bad.opened)
        return None

    def _go_by_the_first_load(self, bad: BadSample) -> None:
        files.add_evidence(bad.fault, self._first_load_evidence(bad))

    def _file_by_the_first_load(self, bad: BadSample) -> str | None:
        """Return the file that the sample's finding would name with no replay."""
        evidence = self._first_load_evidence(bad)
        if evidence is None:
            return bad.fault.finding.file
        return choose_file(bad.fault.finding, evidence).file

    def _replay(self, bad_samples: Sequence[BadSample], known_good: list[Any]) -> None:
        """Replay these in a child. Any that it does not get to are replayed here, or go by their first load."""
        began = time.monotonic()
        results, why_stopped = self._replay_in_children(bad_samples, known_good)
        for bad, result in zip(bad_samples, results):
            self._accept(bad, result)

        left = bad_samples[len(results) :]
        no_child_will_do = self._needs_a_whole_process or child.why_no_fork() is not None
        if self._thorough and no_child_will_do:
            left = [bad for bad in left if not self._replay_here(bad, known_good)]

        for bad in left:
            if why_stopped and bad.fault.aspect != "other":
                bad.fault.add_detail(f"it was not loaded again: {why_stopped}")
            self._go_by_the_first_load(bad)
        self._seconds_in_replays += time.monotonic() - began

    def _replay_in_children(
        self, bad_samples: Sequence[BadSample], known_good: list[Any]
    ) -> tuple[list[Replayed], str | None]:
        """Return the results for the first so many samples, and why there are no more.

        A scan starts another child for the rest as long as each child gets any further.
        """
        results: list[Replayed] = []
        why_stopped = None
        while len(results) < len(bad_samples):
            if self._children_hang or self._needs_a_whole_process:
                break
            job = functools.partial(self._replay_each, bad_samples[len(results) :], known_good)
            sent = child.stream_from_child(job)
            results += sent.messages
            why_stopped = sent.stopped
            self._children_hang = sent.hangs
            if not self._thorough:
                break
            self._needs_a_whole_process = sent.needs_a_whole_process
            if not sent.messages:
                break
        return results, why_stopped

    def _replay_here(self, bad: BadSample, known_good: list[Any]) -> bool:
        """Replay one sample in this process. Return False if that cannot be done."""
        if sys.getprofile() is not None:
            return False  # a trace would displace the user's profiler
        if isinstance(bad.fault.error, SystemExit):
            return False
        if not self._disposable or self._needs_a_whole_process:
            bad = bad._replace(blame_only=True)

        results: list[Replayed] = []
        with self._boundary.around("a replay"), random_state_kept():
            self._replay_each([bad], known_good, results.append)
        if not results:
            return False
        self._accept(bad, results[0])
        return True

    def _replay_each(self, bad_samples: Sequence[BadSample], known_good: list[Any], send: child.Send) -> None:
        replayer = Replayer(self._dataset, known_good, self._histories)
        for bad in bad_samples:
            send(replayer.replay(bad.fault, bad.key, bad.rewind, bad.blame_only))

    def _accept(self, bad: BadSample, result: Replayed) -> None:
        """Take a replay's finding, and remember what it shows about other faults of the same cause."""
        history = self._histories.of(bad.fault)
        if result.comes_and_goes:
            history.comes_and_goes = True
        if result.random_transform is not None:
            history.random_transform = result.random_transform

        if not result.searched_for_files:
            bad.fault.finding = result.finding
            self._go_by_the_first_load(bad)
            return

        history.is_harmless = True
        if result.finding.files:
            history.has_files = True
        if self._file_by_the_first_load(bad) not in (None, result.finding.file):
            history.first_load_misleads = True
        bad.fault.finding = result.finding


def _bad_sample(fault: Fault, batch: LoadedBatch, entry: int, replays: bool) -> BadSample:
    """Return the sample at `entry` of a map-style dataset's batch, with all that its diagnosis needs."""
    assert batch.keys is not None
    rewind = None
    if replays and batch.state is not None:
        rewind = Rewind(batch.state, [*batch.since, *batch.keys[:entry]])

    loaded = (sample for sample in (batch.samples[entry], *batch.samples) if sample is not MISSING)
    return BadSample(fault, batch.keys[entry], batch.opened, rewind, sample=next(loaded, None))


def _name_by_position(fault: Fault, batch: LoadedBatch, entry: int) -> None:
    """Name a sample that has no key: by its position in its stream, or else in its batch."""
    if batch.start is None:
        fault.amend(entry=entry)
    else:
        fault.amend(position=batch.start + entry)


def _is_the_machines(fault: Fault) -> bool:
    return fault.error is not None and machine_advice(fault.error) is not None


def _name_the_failing_transform(fault: Fault, error: BaseException) -> None:
    entries = transforms.running_entries(sources.frames_of(error))
    if not entries:
        return
    description = transforms.describe(entries)
    if files.failed_in_a_decoder(error):
        fault.amend(origin=f"a file does not decode, and {description} is merely the step that reads it")
    else:
        fault.amend(origin=f"raised in {description}", transform=transforms.name_of(entries[-1].transform))


def _add_help(context: FaultContext) -> None:
    """Quote a table's row, and add the help line for a cause outside the sample or for a common mistake."""
    fault = context.fault
    if names_a_sample(fault.finding):
        excerpt = row_excerpt(context)
        if excerpt is not None:
            fault.add_detail(excerpt)

    cause = external_cause(context)
    if cause is not None:
        fault.amend(help=(cause,), blame="nothing")
        return
    hint = hint_for(context)
    if hint is not None:
        fault.amend(help=(hint, *fault.finding.help))
