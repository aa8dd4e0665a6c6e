"""Watching one sample being loaded: which files it reads, and what goes into and out of each transform."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import mmap
import numbers
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np

from .._core.datasets import holdings
from .._core.foreign import may_fail
from .._core.frames import is_ours, is_standard, is_users
from . import chains, child, sources
from .draws import DrawWatch
from .sources import Source
from .summaries import ValueSummary, summarize

_DECODERS = ("open", "load", "imread", "decode_image", "decode_jpeg", "decode_png")
_WINDOW = ("start", "stop", "frames", "offset", "duration", "frame_offset", "num_frames", "count", "max_rows", "nrows")
_GETTERS = ("__getitem__", "__getitems__")
_MOST_READS = 200


@dataclasses.dataclass
class Read:
    source: Source
    exists: bool
    windowed: bool = False  # only a part of it was asked for
    look: ValueSummary | None = None  # the array that came out of it


@dataclasses.dataclass
class Step:
    places: tuple[chains.Place, ...]
    chain: int  # an image and its mask each pass through a chain of their own
    before: ValueSummary | None
    after: ValueSummary | None = None
    finished: bool = False

    @property
    def key(self) -> tuple[int, ...]:
        return (self.chain, *(place.number for place in self.places))


@dataclasses.dataclass
class Trace:
    reads: list[Read] = dataclasses.field(default_factory=list)
    seen: list[Source] = dataclasses.field(default_factory=list)  # in a variable, but not seen to be read
    steps: list[Step] = dataclasses.field(default_factory=list)
    key: Any = None
    listed: bool = False
    sample: Any = None
    error: BaseException | None = None
    in_threads: list[Source] = dataclasses.field(default_factory=list)  # what other threads opened meanwhile
    is_random: bool = False  # random numbers were drawn
    random_steps: list[Any] = dataclasses.field(default_factory=list)  # the transforms that drew some

    @property
    def sources(self) -> set[Source]:
        return {read.source for read in self.reads}

    @property
    def paths(self) -> set[str]:
        return {read.source.path for read in self.reads}


_active = threading.local()
_running_traces: list[Trace] = []


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _running_traces:
        return
    tracer = getattr(_active, "tracer", None)
    if event in ("os.listdir", "os.scandir", "glob.glob") and tracer is not None:
        tracer.trace.listed = True
    if event != "open" or arguments[2] & (os.O_WRONLY | os.O_CREAT):
        return
    path = sources.as_path(arguments[0])
    if path is None or os.path.isdir(path):
        return
    if tracer is not None:
        tracer.read(Source(path), sys._getframe(1))
    elif not hasattr(_active, "tracer"):  # a thread that has never traced
        for trace in _running_traces[-1:]:
            trace.in_threads.append(Source(path))


@functools.cache
def _install_audit_hook() -> None:
    sys.addaudithook(_audit)  # it can never be removed, which is one reason to replay in a child


class Tracer:
    """A profile function. It must never raise into the code that it watches."""

    def __init__(self, violates: Callable[[Any], bool] | None = None) -> None:
        self.trace = Trace()
        self._violates = violates
        self._readers: list[FrameType] = []
        self._chains: list[tuple[FrameType, list[Any]]] = []
        self._running: list[tuple[FrameType | None, chains.Place, Step | None]] = []
        self._sought: set[int] = set()
        self._started = 0
        self._draws = DrawWatch()
        self._searched: set[int] = set()  # the namespaces in which generators have been looked for

    def run(self, load: Callable[[], Any]) -> Trace:
        _install_audit_hook()
        with self._watching_opencv():
            _active.tracer = self
            _running_traces.append(self.trace)
            sys.setprofile(self._event)
            try:
                self.trace.sample = load()
            except Exception as error:
                self.trace.error = error
            finally:
                sys.setprofile(None)
                _running_traces.pop()
                _active.tracer = None
        self._note_draws()
        return self.trace

    def watch_generators_of(self, dataset: Any) -> None:
        """Watch every generator that the dataset holds, however deep."""
        self._draws.watch(value for _, _, value in holdings(dataset))

    def _note_draws(self) -> None:
        """Put any draws since the last call down to the innermost transform that is running."""
        if not self._draws.has_drawn():
            return
        self.trace.is_random = True
        if self._running:
            self.trace.random_steps.append(self._running[-1][1].step)
        elif self._chains:
            self.trace.random_steps.append(self._chains[-1][0].f_locals.get("self"))

    def _watch_generators(self, frame: FrameType, is_the_users: bool) -> None:
        """Watch the generators that this call can reach by a name or as an attribute."""
        values = frame.f_locals
        namespaces = [getattr(values.get("self"), "__dict__", None)]
        if is_the_users:
            self._draws.watch(values.values())
            namespaces.append(frame.f_globals)
        for names in namespaces:
            if type(names) is dict and id(names) not in self._searched:
                self._searched.add(id(names))
                self._draws.watch(list(names.values()))

    @contextlib.contextmanager
    def _watching_opencv(self) -> Iterator[None]:
        # It opens files in C, and a profile function is not shown the arguments of a C call.
        cv2: Any = sys.modules.get("cv2")
        original = getattr(cv2, "imread", None)
        if original is None:
            yield
            return

        def imread(filename: Any, *rest: Any, **options: Any) -> Any:
            if path := sources.as_path(filename):
                self.read(Source(path), None)
            image = original(filename, *rest, **options)
            if path:
                self.trace.reads[-1].look = summarize(image, self._violates)
            return image

        cv2.imread = imread
        try:
            yield
        finally:
            cv2.imread = original

    def read(self, source: Source, frame: FrameType | None) -> None:
        reads = self.trace.reads
        if len(reads) < _MOST_READS and not (reads and reads[-1].source == source):
            reads.append(Read(source, os.path.exists(source.path)))
        self._readers = []
        while frame is not None and not is_ours(frame.f_code.co_filename):
            self._readers.append(frame)
            frame = frame.f_back

    def _event(self, frame: FrameType, event: str, argument: Any) -> None:
        if is_ours(frame.f_code.co_filename):
            return
        _active.tracer = None
        with may_fail():  # it looks at whatever the user's frames hold
            if event == "call":
                self._call(frame)
            elif event == "return":
                self._return(frame, argument)
            elif event == "c_call":
                self._c_call(frame, argument)
        _active.tracer = self

    def _call(self, frame: FrameType) -> None:
        code, caller = frame.f_code, frame.f_back
        assert caller is not None
        is_package = not is_users(code.co_filename) and not is_standard(code.co_filename)
        if is_users(code.co_filename) or code.co_name in (*chains.CALLS, *_GETTERS):
            self._watch_generators(frame, is_users(code.co_filename))
        if code.co_name in ("__getitem__", "open", "extractfile") and (source := _container_read(frame)):
            self.read(source, frame)
        elif is_package and is_users(caller.f_code.co_filename):
            # A package that is handed the name of a file reads it, though perhaps in C.
            for value in sources.arguments(frame):
                if path := sources.existing(value):
                    self.read(Source(path), frame)
                    window = [frame.f_locals.get(name) for name in _WINDOW]
                    self.trace.reads[-1].windowed |= any(isinstance(n, numbers.Real) and float(n) > 0 for n in window)
        if self._chains and caller is self._chains[-1][0]:
            place = chains.current_place(*self._chains[-1])
            if place is not None and chains.runs(frame, place.step):
                self._begin(frame, place)
        elif caller.f_code.co_name in _GETTERS and not self._running and code.co_name in chains.CALLS:
            step = frame.f_locals.get("self")
            if not chains.is_chain(step):
                self._started += 1
                self._begin(frame, chains.Place(step, 0, 0))
        if steps := chains.steps_of(frame):
            self._note_draws()
            self._started += not self._chains
            self._chains.append((frame, steps))

    def _begin(self, frame: FrameType | None, place: chains.Place) -> None:
        given = [value for value in sources.arguments(frame) if value is not place.step] if frame else []
        look = summarize(given, self._violates, arrays_only=True) or next(
            (summarize(value, None) for value in given if not isinstance(value, bool)), None
        )
        self._end_c_step(look)
        self._note_draws()
        step = None
        if not chains.is_chain(place.step):
            previous = self.trace.steps[-1] if self.trace.steps else None
            if frame is None and previous is not None and previous.chain == self._started:
                look = previous.after
            elif frame is None:
                look = summarize(sources.arguments(self._chains[-1][0])[1:], self._violates, arrays_only=True)
            step = Step((*(running[1] for running in self._running), place), self._started, look)
            self.trace.steps.append(step)
        self._running.append((frame, place, step))

    def _end_c_step(self, result: ValueSummary | None) -> None:
        """What a step written in C returned shows only in what comes next."""
        if self._running and self._running[-1][0] is None and (step := self._running.pop()[2]):
            step.after, step.finished = result, True

    def _return(self, frame: FrameType, value: Any) -> None:
        code = frame.f_code
        if self._chains and frame is self._chains[-1][0]:
            self._note_draws()
            self._chains.pop()
            self._end_c_step(summarize(value, self._violates))
        if self._running and frame is self._running[-1][0]:
            self._note_draws()
            if step := self._running.pop()[2]:
                step.after, step.finished = summarize(value, self._violates), value is not None
        users = is_users(code.co_filename)
        if users and len(self.trace.seen) < _MOST_READS:
            self.trace.seen += [Source(path) for held in frame.f_locals.values() if (path := sources.existing(held))]
        if self.trace.reads and value is not None:
            self._came_out(frame, value, users)

    def _came_out(self, frame: FrameType, value: Any, users: bool) -> None:
        """The array "as read" is the one that the reading library, or else the user's reading function, returns."""
        read, name = self.trace.reads[-1], frame.f_code.co_name
        if frame in self._readers:
            fits = (name not in _GETTERS or (frame is self._readers[0] and not users)) and not (users and read.look)
            fits = fits and not chains.steps_of(frame) and not any(frame is running[0] for running in self._running)
        else:
            fits = read.look is None and name in _DECODERS and not users
        if fits and (look := summarize(value, self._violates, arrays_only=True)):
            read.look = look

    def _c_call(self, frame: FrameType, function: Any) -> None:
        if self._chains and frame is self._chains[-1][0]:
            place = chains.current_place(*self._chains[-1])
            if place is not None and place.step is function:
                self._begin(None, place)
        name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
        if name == "urandom":
            self._draws.note_entropy()
        if name.startswith(("read", "seek")) and is_users(frame.f_code.co_filename):
            if (source := sources.source_of(owner)) is None:
                return
            if name == "seek":
                self._sought.add(id(owner))
            elif id(owner) in self._sought:
                self._sought.discard(id(owner))
                self.read(Source(source.path, f"byte {owner.tell()}"), frame)  # type: ignore[union-attr]
            elif source.path not in self.trace.paths:
                self.read(source, frame)


def trace_of(dataset: Any, key: Any, violates: Callable[[Any], bool] | None = None) -> Trace:
    tracer = Tracer(violates)
    tracer.watch_generators_of(dataset)
    trace = tracer.run(functools.partial(child.load_again, dataset, key))
    trace.key = key
    return trace


def _container_read(frame: FrameType) -> Source | None:
    """The member that a call on a zip, tar, HDF5 or memory-mapped file asks for."""
    container, *rest = sources.arguments(frame) or [None]
    key = rest[0] if rest else None
    if path := sources.archive_path(container):
        return Source(path, sources.member_name(key))
    if isinstance(container, np.memmap) and (path := sources.existing(container.filename)):
        is_row = isinstance(key, (int, np.integer)) and isinstance(container.base, mmap.mmap)
        return Source(path, f"row {key}" if is_row else None)
    source = sources.hdf5_source(container, key) if frame.f_code.co_name == "__getitem__" else None
    # Opening a group on the way to a dataset reads nothing yet.
    return source if source and (hasattr(container, "dtype") or key not in container) else None
