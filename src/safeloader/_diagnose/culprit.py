"""The way into this room: from a fault to a finding that names its culprit."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
import os
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset

from .._datasets import innermost, is_plain_subset, plain_key
from .._errors import is_machine_fault
from .._fields import value_at
from .._findings import Fault, Finding, names_a_sample
from .._frames import users_line
from .._messages import brief, error_text
from .._randomness import random_state_kept
from . import apart, chains, files, replay, sources
from .hints import Case, hint_for
from .opened import BatchFiles
from .replay import Replayed, Rewind
from .sources import Source
from .trace import Trace

_FIRST_FEW = 5
_SHARE_OF_TIME = 0.02
SCAN_ADVICE = "safeloader.scan(dataset) lists every bad sample and groups them by cause"
REPLAY_ADVICE = "to trace it to its file or transform by loading it again, pass replay=True or set SAFELOADER_REPLAY=1"


def load_fault(error: BaseException, stream: bool = False) -> Fault:
    finding = Finding("load", f"failed to load: {error_text(error)}", cause=type(error).__name__, at=line_of(error))
    fault = Fault(finding, "raised", error=error, deliverable=False, fatal=stream)
    if is_machine_fault(error):
        fault.aspect, fault.fatal = "other", True
        fault.advise("this is a fault of the machine or the installation, not of the sample, so it is never skipped")
    return fault


def _is_decoding(frame: FrameType) -> bool:
    return frame.f_code.co_name == "load" and frame.f_globals.get("__name__", "").startswith("PIL.")


def line_of(error: BaseException) -> str | None:
    lines = [(f.f_code.co_filename, number, f.f_code.co_name) for f, number in traceback.walk_tb(error.__traceback__)]
    return users_line(reversed(lines))


def identify(fault: Fault, dataset: Any, key: Any) -> None:
    """Add what is known of a sample without loading it again."""
    inner, place = innermost(dataset, key)
    fault.amend(index=plain_key(key))
    if inner is not dataset:
        outer = dataset
        while is_plain_subset(outer):
            outer = outer.dataset
        parts = [id(part) for part in outer.datasets] if isinstance(outer, ConcatDataset) else []
        part = f" (datasets[{parts.index(id(inner))}] of the ConcatDataset)" if id(inner) in parts else ""
        fault.amend(inner=f"index {brief(place)} of {type(inner).__name__}{part}")
    if fault.finding.file is None and (source := files.from_folder(dataset, key)):
        files.name_files(fault, [], source, "folder")


class Suspect(NamedTuple):
    """A fault of one sample of a map-style dataset."""

    fault: Fault
    key: Any
    opened: BatchFiles | None = None
    rewind: Rewind | None = None

    @property
    def cause(self) -> tuple[Any, ...]:
        return self.fault.finding.check, self.fault.finding.field, self.fault.finding.cause


class Diagnoser:
    """Diagnoses the faults of one dataset in one process. Nothing that goes wrong in here hides the fault itself.

    A `thorough` one, which is a scan's, goes on replaying for as long as that finds files. In a `disposable` process,
    whose dataset nobody trains on, it replays in place where it cannot fork.
    """

    def __init__(self, dataset: Any, *, stream: bool = False, thorough: bool = False, disposable: bool = False) -> None:
        self._dataset, self._stream, self._thorough, self._disposable = dataset, stream, thorough, disposable
        self._replays: collections.Counter[Any] = collections.Counter()
        self._contradicted: set[Any] = set()  # the causes for which a replay has not borne out the first load
        self._fruitful: set[Any] = set()
        self._hangs = False
        self._began, self._spent = time.monotonic(), 0.0

    def note(self, fault: Fault, key: Any = None, sample: Any = None, batch_size: int | None = None) -> None:
        """The cheap part, which every fault gets."""
        with contextlib.suppress(Exception):
            if source := files.from_exception(fault.error if fault.finding.check == "load" else None):
                files.name_files(fault, [], source, "exception")
            elif source := sources.keyed_source(sample):
                files.name_files(fault, [], source, "sample")
        with contextlib.suppress(Exception):
            if key is not None:
                identify(fault, self._dataset, key)
            if fault.error is not None and fault.aspect == "raised":
                frames = sources.frames_of(fault.error)
                if (places := chains.failing_places(frames)) and any(map(_is_decoding, frames)):
                    fault.amend(origin="the file does not decode; the transform is merely the first to need its pixels")
                elif places:
                    fault.amend(origin=f"raised in {chains.label(places)}", transform=chains.step_name(places[-1].step))
                if self._stream and fault.finding.file is None:
                    files.name_files(fault, *files.from_frames(fault.error, stream=True), "frames")
        with contextlib.suppress(Exception):
            value = None if sample is None or fault.aspect != "values" else value_at(sample, fault.path)
            if hint := hint_for(Case(fault, *innermost(self._dataset, key), value, batch_size)):
                fault.amend(help=(hint, *fault.finding.help))

    def note_sources(self, fault: Fault, found: Sequence[Source]) -> None:
        if found and fault.finding.file is None:
            files.name_files(fault, found, None, "frames")

    def investigate(self, suspects: Sequence[Suspect], known_good: Callable[[], list[Any]] | None) -> None:
        """Find each one's file, and by a replay its origin. Without `known_good`, nothing is loaded again.

        The first few faults of each cause are replayed, and others as time allows.
        """
        suspects = [s for s in suspects if s.fault.error is None or not is_machine_fault(s.fault.error)]
        first, rest = list[Suspect](), list[Suspect]()
        spare_time = self._spent < _SHARE_OF_TIME * (time.monotonic() - self._began)
        for suspect in suspects:
            if known_good and (self._replays[suspect.cause] < _FIRST_FEW or (spare_time and not first)):
                self._replays[suspect.cause] += 1
                first.append(suspect)
            else:
                rest.append(suspect)
        if known_good and first:
            self._replay(first, known_good())
        for suspect in rest:
            self._from_the_first_load(suspect)
        unnamed = [s for s in rest if self._thorough and s.fault.finding.file is None and s.cause in self._fruitful]
        if known_good and unnamed:
            self._replay(unnamed, known_good())

    def _from_the_first_load(self, suspect: Suspect) -> None:
        fault = suspect.fault
        if fault.finding.file is not None or suspect.cause in self._contradicted:
            return
        with contextlib.suppress(Exception):
            opened = suspect.opened
            own, firm = opened.own(fault.entry) if opened and fault.entry is not None else ([], True)
            found, given = files.from_frames(fault.error, stream=False) if fault.aspect == "raised" else ([], None)  # type: ignore[arg-type]
            held = [source for source in found if source.member or not (opened and opened.is_common(source.path))]
            candidates = sources.narrowest([*map(Source, own), *held])
            if given in held:
                files.name_files(fault, candidates, given, "frames")
            elif firm and not any(_is_too_small(source, fault) for source in candidates[:1] if not candidates[1:]):
                files.name_files(fault, candidates, None, "opened" if own else "frames")
            elif candidates:
                fault.amend(files=tuple(source.path for source in candidates[:3]))

    def _replay(self, suspects: Sequence[Suspect], known: list[Any]) -> None:
        began, results, stopped = time.monotonic(), list[Replayed](), None
        while len(results) < len(suspects) and not self._hangs:
            left = suspects[len(results) :]
            done, stopped, self._hangs = self._run(lambda send, left=left: self._job(left, known, send))
            results += done
            if not (done and self._thorough):
                break
        self._spent += time.monotonic() - began
        for suspect, result in zip(suspects, [*results, *[None] * len(suspects)]):
            if result is not None and result.reproduced:
                guess = suspect._replace(fault=dataclasses.replace(suspect.fault))
                self._from_the_first_load(guess)
                if guess.fault.finding.file not in (None, result.finding.file):
                    self._contradicted.add(suspect.cause)
                self._fruitful |= {suspect.cause} if result.finding.files else set()
                suspect.fault.finding = result.finding
                continue
            if result is not None:
                suspect.fault.finding = result.finding
            elif stopped and suspect.fault.aspect != "other":
                suspect.fault.amend(details=(*suspect.fault.finding.details, f"it was not loaded again: {stopped}"))
            self._from_the_first_load(suspect)

    def _run(self, job: Callable[..., None]) -> apart.Outcome:
        if not (self._disposable and apart.why_no_fork()):
            return apart.in_child(job)
        messages: list[Any] = []
        with contextlib.suppress(Exception), random_state_kept():
            if sys.getprofile() is None:
                job(messages.append)
        return apart.Outcome(messages, None)

    def _job(self, suspects: Sequence[Suspect], known: list[Any], send: apart.Send) -> None:
        goods: dict[Any, list[Trace]] = {}
        for suspect in suspects:
            fault, key = suspect.fault, suspect.key
            kind = (*suspect.cause, id(innermost(self._dataset, key)[0]))

            def good_traces(kind: Any = kind, fault: Fault = fault, key: Any = key) -> list[Trace]:
                if kind not in goods:
                    goods[kind] = replay.good_traces(self._dataset, key, known, fault)
                return goods[kind]

            send(replay.replay(self._dataset, key, fault, good_traces, suspect.rewind))


def _is_too_small(source: Source, fault: Fault) -> bool:
    """A text file with fewer bytes than the field has values is the sample's label, and the field is from elsewhere."""
    shape = fault.got.shape if fault.got is not None else None
    return files.is_label(source) and shape is not None and os.path.getsize(source.path) < math.prod(shape)


def conclude(fault: Fault, offer_replay: bool = False) -> None:
    """Give a finding about one sample a next step, if no better one was found."""
    finding = fault.finding
    if names_a_sample(finding) and not finding.help:
        in_the_file = "when read from the file" in (finding.origin or "") or finding.check in ("load", "worker-died")
        in_the_code = finding.cause in ("KeyError", "AttributeError", "NameError", "TypeError") and not finding.origin
        if finding.file is not None and in_the_file and finding.transform is None and not in_the_code:
            missing = finding.cause == "FileNotFoundError"
            what = "this part of the file" if finding.member else "the file"
            advice = "restore the file, or take it off the dataset's list" if missing else f"repair or remove {what}"
            fault.advise(advice)
        fault.advise(SCAN_ADVICE)
        if finding.action == "raised" and not fault.fatal and finding.check != "worker-died":
            fault.advise('to train on past bad samples, pass on_error="replace"')
    if offer_replay and fault.aspect != "other" and (finding.file is None or fault.aspect != "raised"):
        fault.advise(REPLAY_ADVICE)
