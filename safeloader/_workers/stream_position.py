"""Where a stream is, as the process that reads it can tell, and how a new reader gets back there."""

from __future__ import annotations

import math
import pickle
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from .._core.errors import warn
from .._core.findings import Finding
from .._core.text import count, error_text
from . import hugging_face
from .status import WorkerStatus
from .stream import StreamReader, is_stateful

# A run that never resumes must not pay for it, so a stream is asked for its state only as often as this allows.
_SHARE_OF_THE_TIME = 0.01
_BURST_SECONDS = 0.01  # Asking may be this far ahead of its share, so that one pause does not count against it.
_LONG_READ_SECONDS = 30.0  # A resume that has read for this long says what it is doing.


class StreamPosition(NamedTuple):
    """The place of one worker in its stream: a state of the stream's own, and the samples that were read after it."""

    samples: int = 0  # how many the epoch has had from this worker, bad ones included
    state: bytes | None = None  # the pickled states of the dataset and of its iterator
    samples_at_state: int = 0
    problem: str | None = None  # why the stream cannot be asked for a state


class StreamStart(NamedTuple):
    """Where the workers of a resumed epoch begin."""

    positions: list[StreamPosition]  # by worker
    first_worker: int  # whose turn it is
    is_distributed: bool  # A rank must then skip as many samples as the others, or the run would hang.


class PositionTracker:
    """Asks a stream for its state between batches, as often as that is cheap."""

    def __init__(self, dataset: Any, iterator: Any) -> None:
        self._owners = {}
        if is_stateful(dataset):
            self._owners["dataset"] = dataset
        if iterator is not dataset and is_stateful(iterator):
            self._owners["iterator"] = iterator
        self._problem: str | None = None
        self._due = 0.0
        if hugging_face.has_a_shuffle_buffer(dataset):  # With no state, a resume reads past all the samples so far.
            self._due = math.inf

    def position(self, samples: int, may_ask: bool) -> StreamPosition | None:
        """Return the position after so many samples, with a `state` only if there is a new one.

        It is None for a stream that has no `state_dict`.
        """
        if not self._owners:
            return None
        now = time.perf_counter()
        if now < self._due or not may_ask or self._problem is not None:
            return StreamPosition(samples, problem=self._problem)
        try:
            states = {name: owner.state_dict() for name, owner in self._owners.items()}
            state = pickle.dumps(states, pickle.HIGHEST_PROTOCOL)  # The stream may go on to change what it has given.
        except Exception as error:
            self._problem = why_not_saved(error)
            return StreamPosition(samples, problem=self._problem)
        seconds = time.perf_counter() - now
        earliest = now - _BURST_SECONDS / _SHARE_OF_THE_TIME
        self._due = max(self._due, earliest) + seconds / _SHARE_OF_THE_TIME
        return StreamPosition(samples, state, samples)


def why_not_saved(error: Exception) -> str:
    """Return the `problem` of a stream whose state could not be taken or stored."""
    return f"the stream's state could not be saved ({error_text(error)})"


def resume_warning(problem: str, *advice: str) -> Finding:
    """Return the warning that a stream does not go on from its saved state."""
    return Finding("resume", problem, "warning", action="delivered", help=advice)


def reader_at(
    dataset: Any, status: WorkerStatus, start: StreamStart, worker: int, say: Callable[[Finding], None]
) -> tuple[StreamReader, int]:
    """Return a reader at a worker's saved state, and the position up to which `read_past` is to take it."""
    position = start.positions[worker]
    if position.state is None:
        return StreamReader(dataset, status), position.samples
    try:
        states = pickle.loads(position.state)
        if "dataset" in states:
            hugging_face.note_loaded_state(dataset)
            dataset.load_state_dict(states["dataset"])
        reader = StreamReader(dataset, status)
        if "iterator" in states:
            reader.iterator.load_state_dict(states["iterator"])
    except Exception as error:
        reason = f"it has refused its saved state ({error_text(error)})"
        hugging_face.forget_loaded_state(dataset)
        if not start.is_distributed:
            say(resume_warning(f"the stream begins anew: {reason}"))
            return StreamReader(dataset, status), 0
        say(resume_warning(f"the stream is read from its start up to the saved batch: {reason}"))
        return StreamReader(dataset, status), position.samples
    reader.position = position.samples_at_state
    return reader, position.samples


def _still_reading(done: int, position: int) -> Finding:
    return resume_warning(
        f"the stream is being read again up to its saved place: {done:,} of {count(position, 'sample')} so far",
        "a shuffle buffer, a costly state_dict and a state from another rank each make a resume read the stream again",
    )


def read_past(reader: StreamReader, position: int) -> None:
    """Read and discard the samples up to this position. The bad ones among them were reported before the resume."""
    error = None
    notice_due = time.monotonic() + _LONG_READ_SECONDS
    while reader.position < position:
        if time.monotonic() >= notice_due:
            notice_due = math.inf
            warn(_still_reading(reader.position, position))
        batch = reader.read(1)
        if reader.ended:
            break
        error = batch.faults[0].error if batch.faults else None
    if not reader.ended:
        return
    reader.ended = False
    if isinstance(error, Exception):  # This one is new, since it has ended the stream sooner than before.
        reader.position -= 1
        reader.ahead.append(error)
    else:
        warn(
            resume_warning(f"the stream has ended {count(position - reader.position, 'sample')} before its saved place")
        )
    reader.ahead.append(StopIteration())  # Asked again, some streams would begin another pass.
