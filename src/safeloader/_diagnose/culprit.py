"""The way into this room: from a fault to a finding that names its culprit."""

from __future__ import annotations

import collections
import contextlib
import time
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from torch.utils.data import ConcatDataset

from .._datasets import innermost, is_plain_subset, plain_key
from .._errors import is_machine_fault
from .._fields import value_at
from .._findings import Fault, Finding, names_a_sample
from .._frames import users_line
from .._messages import brief, error_text
from . import apart, chains, files, replay, sources
from .hints import Case, hint_for
from .replay import Rewind
from .sources import Source

_FIRST_FEW = 5
_SHARE_OF_TIME = 0.02
SCAN_ADVICE = "safeloader.scan(dataset) lists every bad sample and groups them by cause"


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


class Diagnoser:
    """Diagnoses the faults of one dataset in one process. Nothing that goes wrong in here hides the fault itself.

    In a `disposable` process, whose dataset nobody trains on, replays run in place, and for as long as they find files.
    """

    def __init__(self, dataset: Any, *, stream: bool = False, disposable: bool = False) -> None:
        self._dataset, self._stream, self._disposable = dataset, stream, disposable
        self._replays: collections.Counter[Any] = collections.Counter()
        self._frames_agree: dict[Any, bool] = {}
        self._fruitful: set[Any] = set()
        self._hangs = False
        self._goods: dict[Any, list[Any]] = {}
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
            if hint := hint_for(Case(fault, innermost(self._dataset, key)[0], value, batch_size)):
                fault.amend(help=(hint, *fault.finding.help))

    def note_sources(self, fault: Fault, found: Sequence[Source]) -> None:
        if found and fault.finding.file is None:
            files.name_files(fault, found, None, "frames")

    def investigate(
        self, fault: Fault, key: Any, known_good: Callable[[], list[Any]], rewind: Rewind | None, delivered: bool
    ) -> None:
        """The costly part: a replay, for the first few faults of each cause and then as time allows."""
        if self._hangs or (fault.error is not None and is_machine_fault(fault.error)):
            return
        cause = (fault.finding.check, fault.finding.field, fault.finding.cause)
        began = time.monotonic()
        affordable = self._replays[cause] < _FIRST_FEW or self._spent < _SHARE_OF_TIME * (began - self._began)
        with contextlib.suppress(Exception):
            if affordable or (self._disposable and fault.finding.file is None and cause in self._fruitful):
                self._replays[cause] += 1
                fault.finding = self._replay(fault, key, cause, known_good(), rewind, delivered) or fault.finding
                self._spent += time.monotonic() - began
                # A dataset that waits for a thread of its own never answers in a forked child.
                self._hangs = not self._disposable and time.monotonic() - began >= apart.SECONDS
                self._fruitful |= {cause} if fault.finding.files else set()
                self._learn(fault, cause)
            elif fault.error is not None and fault.finding.file is None and self._frames_agree.get(cause):
                files.name_files(fault, *files.from_frames(fault.error, stream=False), "frames")

    def _replay(
        self, fault: Fault, key: Any, cause: Any, known: list[Any], rewind: Rewind | None, delivered: bool
    ) -> Finding | None:
        kind = (*cause, id(innermost(self._dataset, key)[0]))

        def goods() -> list[Any]:
            if kind not in self._goods:
                self._goods[kind] = replay.good_traces(self._dataset, key, known, fault)
            return self._goods[kind]

        def job() -> Finding:
            return replay.replay(self._dataset, key, fault, goods, rewind, retry=self._replays[cause] <= _FIRST_FEW)

        return apart.here(job) if self._disposable else apart.apart(job, self._dataset, or_here=not delivered)

    def _learn(self, fault: Fault, cause: Any) -> None:
        """The failing frames alone may show a label table. They are trusted for as long as replays bear them out."""
        if fault.error is not None and fault.aspect == "raised":
            found, given = files.from_frames(fault.error, stream=False)
            paths = {source.path for source in ([given] if given else found)}
            self._frames_agree[cause] = self._frames_agree.get(cause, True) and paths == {fault.finding.file}


def conclude(fault: Fault) -> None:
    """Give a finding about one sample a next step, if no better one was found."""
    finding = fault.finding
    if finding.help or not names_a_sample(finding):
        return
    in_the_file = "when read from the file" in (finding.origin or "") or finding.check in ("load", "worker-died")
    in_the_code = finding.cause in ("KeyError", "AttributeError", "NameError", "TypeError") and not finding.origin
    if finding.file is not None and in_the_file and finding.transform is None and not in_the_code:
        missing = finding.cause == "FileNotFoundError"
        what = "this part of the file" if finding.member else "the file"
        fault.advise("restore the file, or take it off the dataset's list" if missing else f"repair or remove {what}")
    fault.advise(SCAN_ADVICE)
    if finding.action == "raised" and not fault.fatal and finding.check != "worker-died":
        fault.advise('to train on past bad samples, pass on_error="replace"')
