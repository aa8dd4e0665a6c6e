"""Watching one sample being loaded: which files it reads, what each transform does, and what draws random numbers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import mmap
import numbers
import os
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, Generic, NamedTuple

import numpy as np
import torch
from typing_extensions import TypeVar

from .._core.datasets import holdings
from .._core.evidence import Source
from .._core.frames import is_ours, is_standard, is_users
from .._core.randomness import is_seeded_generator
from .._core.user_code import may_fail
from . import child, sources, transforms
from .outlines import Outline, Violates, arrays_by_path, outline_of
from .sources import GETTERS
from .transforms import ChainEntry

_DECODING_FUNCTIONS = ("open", "load", "imread", "decode_image", "decode_jpeg", "decode_png")
_WINDOW_PARAMETERS = (
    *("start", "stop", "frames", "offset", "duration", "frame_offset", "num_frames"),
    *("count", "max_rows", "nrows"),
)
_MOST_READS = 200

Kept = TypeVar("Kept", default=Outline)  # what a trace holds of each value, which may be changed in place later on


@dataclasses.dataclass
class Read(Generic[Kept]):
    """One attempt to read a file or a member of one."""

    source: Source
    exists: bool
    windowed: bool = False  # only a part of it was asked for
    output: Kept | None = None  # of the array that came out of it


@dataclasses.dataclass
class TransformCall(Generic[Kept]):
    """One call of a transform, with what is kept of what went in and what came out."""

    entries: tuple[ChainEntry, ...]  # the chains around it, outermost first, and then the transform itself
    chain: int  # the number of its outermost chain: an image and its mask each pass through one of their own
    before: Kept | None
    after: Kept | None = None
    finished: bool = False

    @property
    def transform(self) -> Any:
        return self.entries[-1].transform

    @property
    def position(self) -> tuple[int, ...]:
        """Numbers that are equal for the corresponding call in another sample's load."""
        return (self.chain, *(entry.number for entry in self.entries))


@dataclasses.dataclass
class Trace(Generic[Kept]):
    """What happened in one load of one sample."""

    reads: list[Read[Kept]] = dataclasses.field(default_factory=list)
    seen: list[Source] = dataclasses.field(default_factory=list)  # the files that the user's variables named
    calls: list[TransformCall[Kept]] = dataclasses.field(default_factory=list)
    steps: list[Read[Kept] | TransformCall[Kept]] = dataclasses.field(default_factory=list)  # both, as they began
    failed_chain: TransformCall[Kept] | None = None  # a chain that has raised by itself, outside its transforms
    key: Any = None
    lists_a_folder: bool = False  # so that its variables may name the files of other samples
    sample: Any = None
    error: BaseException | None = None
    in_threads: list[Source] = dataclasses.field(default_factory=list)  # what other threads opened meanwhile
    is_random: bool = False  # random numbers were seen to be drawn
    random_transforms: list[Any] = dataclasses.field(default_factory=list)  # those that drew some

    @property
    def sources(self) -> set[Source]:
        return {read.source for read in self.reads}

    @property
    def paths(self) -> set[str]:
        return {read.source.path for read in self.reads}

    def distinct_reads(self) -> list[Read[Kept]]:
        """Return one read of each source, without the extensions that were tried in vain before the right one."""
        found = {_stem(read) for read in self.reads if read.exists}
        reads = [read for read in self.reads if read.exists or _stem(read) not in found]

        distinct = []
        for source in sources.narrowest(read.source for read in reads):
            repeats = [read for read in reads if read.source == source]
            with_an_array = (read for read in repeats if read.output is not None)
            distinct.append(next(with_an_array, repeats[0]))
        return distinct

    def distinct_sources(self) -> list[Source]:
        """Return the sources of `distinct_reads`."""
        return [read.source for read in self.distinct_reads()]


def _stem(read: Read[Any]) -> str:
    return os.path.splitext(read.source.path)[0]


def trace_of(dataset: Any, key: Any, violates: Violates = None) -> Trace:
    """Load one sample again, and return what happened, with the outlines by which loads are compared."""
    return trace_keeping(functools.partial(outline_of, violates=violates), dataset, key)


def trace_keeping(keep: Callable[[Any], Kept | None], dataset: Any, key: Any) -> Trace[Kept]:
    """Load one sample again, and return what happened. An exception of the load is part of the trace.

    `keep` is called at once with what each read gives, and with what each transform is given and returns. The trace
    holds its results. Several arguments of one transform come as a tuple.
    """
    tracer = Tracer(keep)
    tracer.draws.watch(value for _, _, value in holdings(dataset))
    trace = tracer.run(functools.partial(child.load_again, dataset, key))
    trace.key = key
    return trace


class DrawWatch:
    """Notices draws from the global generators, and from those of the user's that it is shown."""

    def __init__(self) -> None:
        global_generators = (random, np.random, torch.default_generator)
        self._generators: dict[int, Any] = {id(generator): generator for generator in global_generators}
        self._states = self._present_states()
        self._searched: set[int] = set()  # the namespaces in which generators have been looked for
        self._has_read_entropy = False
        self.on_new_generator: Callable[[Any], None] | None = None  # is told of each as soon as it is watched

    def watch(self, values: Iterable[Any]) -> None:
        """Watch the generators among these values too."""
        for value in values:
            if is_seeded_generator(value) and id(value) not in self._generators:
                self._states[id(value)] = _state_of(value)
                self._generators[id(value)] = value
                if self.on_new_generator is not None:
                    self.on_new_generator(value)

    def watch_namespace(self, namespace: Any) -> None:
        """Watch the generators in the `__dict__` of a module or object. Each is searched once."""
        if type(namespace) is dict and id(namespace) not in self._searched:
            self._searched.add(id(namespace))
            self.watch(list(namespace.values()))

    def note_entropy(self) -> None:
        """Count as a draw that the load has asked the system for random bytes, as a generator with no seed does."""
        self._has_read_entropy = True

    def has_drawn(self) -> bool:
        """Return True if there has been a draw since the last call."""
        states = self._present_states()
        has_drawn = self._has_read_entropy or states != self._states
        self._states = states
        self._has_read_entropy = False
        return has_drawn

    def _present_states(self) -> dict[int, Any]:
        return {key: _state_of(generator) for key, generator in self._generators.items()}


def _state_of(generator: Any) -> Any:
    """Return a generator's state in a form that `==` can compare."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
    else:
        return generator.getstate()
    parts = [part.tobytes() if isinstance(part, np.ndarray) else part for part in state["state"].values()]
    return parts, state.get("has_uint32")


_this_thread = threading.local()  # its `tracer` is None while the tracer's own code runs, and after a trace
_running_traces: list[Trace[Any]] = []


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    """Tell the running tracer of each file that Python opens to read, and of each folder that it lists."""
    if not _running_traces:
        return
    tracer = getattr(_this_thread, "tracer", None)
    if event in ("os.listdir", "os.scandir", "glob.glob") and tracer is not None:
        tracer.trace.lists_a_folder = True
    if event != "open":
        return

    file, _, flags = arguments
    if flags & (os.O_WRONLY | os.O_CREAT):
        return
    path = sources.as_path(file)
    if path is None or os.path.isdir(path):
        return

    if tracer is not None:
        tracer.on_read(Source(path), sys._getframe(1))
    elif not hasattr(_this_thread, "tracer"):  # a thread that has never traced
        for trace in _running_traces[-1:]:  # the trace may have ended by now
            trace.in_threads.append(Source(path))


@functools.cache
def _install_audit_hook() -> None:
    sys.addaudithook(_audit)  # it can never be removed, which is one reason to replay in a child


class _RunningChain(NamedTuple):
    frame: FrameType
    transforms: list[Any]


class _RunningTransform(NamedTuple):
    frame: FrameType | None  # None for a function that is written in C
    entry: ChainEntry
    call: TransformCall[Any] | None  # None for a chain, of which only the parts are recorded


class Tracer(Generic[Kept]):
    """Makes the trace of one load, as a profile function. It must never raise into the code that it watches."""

    def __init__(self, keep: Callable[[Any], Kept | None]) -> None:
        self.trace: Trace[Kept] = Trace()
        self.draws = DrawWatch()
        self._keep = keep
        self._reading_frames: list[FrameType] = []  # the stack of the last read, innermost first
        self._chains: list[_RunningChain] = []
        self._running: list[_RunningTransform] = []
        self._chain_number = 0
        self._chain_calls: dict[FrameType, TransformCall[Kept]] = {}  # of those that have not returned a value
        self._after_a_seek: set[int] = set()  # the ids of the open files whose next read has a position of its own

    def run(self, load: Callable[[], Any]) -> Trace[Kept]:
        """Call `load`, and return its trace."""
        _install_audit_hook()
        with self._watching_opencv():
            _this_thread.tracer = self
            _running_traces.append(self.trace)
            profiler = sys.getprofile()
            sys.setprofile(self._on_event)
            try:
                self.trace.sample = load()
            except Exception as error:
                self.trace.error = error
            finally:
                sys.setprofile(None)
                _resume(profiler)
                _running_traces.pop()
                _this_thread.tracer = None
        self._note_draws()
        self.trace.failed_chain = self._chain_that_raised()
        return self.trace

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if is_ours(frame.f_code.co_filename):
            return
        _this_thread.tracer = None
        with may_fail():  # it looks at whatever the user's frames hold
            if event == "call":
                self.on_call(frame)
            elif event == "return":
                self.on_return(frame, argument)
            elif event == "c_call":
                self.on_c_call(frame, argument)
        _this_thread.tracer = self

    def on_call(self, frame: FrameType) -> None:
        """Handle the start of a Python function."""
        caller = frame.f_back
        assert caller is not None
        self._watch_generators_of(frame)
        self._note_reads_by_call(frame, caller)
        self._note_transform(frame, caller)

        chain = transforms.chain_run_by(frame)
        if chain:
            self._begin_chain(frame, chain)

    def on_return(self, frame: FrameType, value: Any) -> None:
        """Handle the end of a Python function. `value` is None if it has raised."""
        if self._is_innermost_chain(frame):
            self._note_draws()
            self._chains.pop()
            self._end_c_transform(self._keep(value))
            if value is not None:
                del self._chain_calls[frame]

        if self._running and frame is self._running[-1].frame:
            self._note_draws()
            call = self._running.pop().call
            if call is not None:
                call.after = self._keep(value)
                call.finished = value is not None

        if is_users(frame.f_code.co_filename) and len(self.trace.seen) < _MOST_READS:
            paths = filter(None, map(sources.existing, frame.f_locals.values()))
            self.trace.seen += [Source(path) for path in paths]

        if self.trace.reads and value is not None and self._returns_the_last_read(frame):
            if arrays_by_path(value):
                self.trace.reads[-1].output = self._keep(value)

    def on_c_call(self, frame: FrameType, function: Any) -> None:
        """Handle a call from `frame` of a function that is written in C, whose arguments are not shown."""
        if self._is_innermost_chain(frame):
            entry = transforms.current_entry(*self._chains[-1])
            if entry is not None and entry.transform is function:
                self._begin_transform(None, entry)

        name = getattr(function, "__name__", "")
        if name == "urandom":
            self.draws.note_entropy()
        if name.startswith(("read", "seek")) and is_users(frame.f_code.co_filename):
            self._note_use_of_open_file(getattr(function, "__self__", None), name, frame)

    # Reads

    def on_read(self, source: Source, frame: FrameType | None) -> None:
        """Record that the load reads `source`, in the call that `frame` runs."""
        reads = self.trace.reads
        is_a_repeat = bool(reads) and reads[-1].source == source
        if len(reads) < _MOST_READS and not is_a_repeat:
            reads.append(Read(source, os.path.exists(source.path)))
            self.trace.steps.append(reads[-1])

        self._reading_frames = []
        while frame is not None and not is_ours(frame.f_code.co_filename):
            self._reading_frames.append(frame)
            frame = frame.f_back

    def _note_reads_by_call(self, frame: FrameType, caller: FrameType) -> None:
        """Record the reads that a call implies, and that no audit event may show."""
        member = _member_read_by(frame)
        if member is not None:
            self.on_read(member, frame)
            return

        # A package that is handed the name of a file reads it, though perhaps in C.
        filename = frame.f_code.co_filename
        if is_users(filename) or is_standard(filename) or not is_users(caller.f_code.co_filename):
            return
        for path in filter(None, map(sources.existing, sources.arguments(frame))):
            self.on_read(Source(path), frame)
            if _asks_for_a_window(frame):
                self.trace.reads[-1].windowed = True

    def _note_use_of_open_file(self, file: Any, method: str, frame: FrameType) -> None:
        """Record a read from a file that may have been opened before this load. After a seek, its offset counts."""
        source = sources.source_of(file)
        if source is None:
            return
        if method == "seek":
            self._after_a_seek.add(id(file))
        elif id(file) in self._after_a_seek:
            self._after_a_seek.discard(id(file))
            self.on_read(Source(source.path, f"byte {file.tell()}"), frame)
        elif source.path not in self.trace.paths:
            self.on_read(source, frame)

    def _returns_the_last_read(self, frame: FrameType) -> bool:
        """Return True if what this frame returns is the last file's array as it was read.

        That is what the reading library returns, or else the user's reading function.
        """
        name = frame.f_code.co_name
        is_the_users = is_users(frame.f_code.co_filename)
        has_an_array = self.trace.reads[-1].output is not None
        if frame not in self._reading_frames:
            # The bytes may be decoded after the call that read them has returned.
            return name in _DECODING_FUNCTIONS and not is_the_users and not has_an_array

        if is_the_users and has_an_array:
            return False
        if name in GETTERS and (is_the_users or frame is not self._reading_frames[0]):
            return False  # a dataset's, which returns the whole sample
        is_a_transform = any(frame is running.frame for running in self._running)
        return not is_a_transform and not transforms.chain_run_by(frame)

    @contextlib.contextmanager
    def _watching_opencv(self) -> Iterator[None]:
        """Wrap `cv2.imread`, which opens files in C. A profile function is not shown the arguments of a C call."""
        cv2: Any = sys.modules.get("cv2")
        original = getattr(cv2, "imread", None)
        if original is None:
            yield
            return

        def imread(filename: Any, *rest: Any, **options: Any) -> Any:
            path = sources.as_path(filename)
            if path is None:
                return original(filename, *rest, **options)
            self.on_read(Source(path), None)
            image = original(filename, *rest, **options)
            self.trace.reads[-1].output = self._keep(image)
            return image

        cv2.imread = imread
        try:
            yield
        finally:
            cv2.imread = original

    # Transforms

    def _is_innermost_chain(self, frame: FrameType) -> bool:
        return bool(self._chains) and frame is self._chains[-1].frame

    def _begin_chain(self, frame: FrameType, chain: list[Any]) -> None:
        self._note_draws()
        if not self._chains:
            self._chain_number += 1
        owner = frame.f_locals.get("self")
        given = self._input_of(frame, owner)
        self._chain_calls[frame] = TransformCall((ChainEntry(owner, 0, 0),), self._chain_number, given)
        self._chains.append(_RunningChain(frame, chain))

    def _chain_that_raised(self) -> TransformCall[Kept] | None:
        """Return the call of the innermost chain that the load's exception has left, unless a transform raised it."""
        if self.trace.error is None or not all(call.finished for call in self.trace.calls):
            return None
        for frame in sources.frames_of(self.trace.error):
            if frame in self._chain_calls:
                return self._chain_calls[frame]
        return None

    def _is_between_transforms(self) -> bool:
        """Return True if a chain is running, and none of its transforms is. MONAI's calls them through helpers."""
        if not self._chains:
            return False
        if not self._running:
            return True
        return self._running[-1].entry.transform is self._chains[-1].frame.f_locals.get("self")

    def _note_transform(self, frame: FrameType, caller: FrameType) -> None:
        """Begin a transform's call, if this is the next of a chain, or an object that the dataset calls itself."""
        if self._is_innermost_chain(caller):
            entry = transforms.current_entry(*self._chains[-1])
            if entry is not None and transforms.is_call_of(frame, entry.transform):
                self._begin_transform(frame, entry)
            return

        if self._is_between_transforms():
            entry = transforms.entry_called_by(frame, self._chains[-1].transforms)
            if entry is not None:
                self._begin_transform(frame, entry)
                return

        dataset_calls_an_object = caller.f_code.co_name in GETTERS and frame.f_code.co_name in transforms.CALLS
        if dataset_calls_an_object and not self._running:
            transform = frame.f_locals.get("self")
            if not transforms.is_chain(transform):
                self._chain_number += 1
                self._begin_transform(frame, ChainEntry(transform, 0, 0))

    def _begin_transform(self, frame: FrameType | None, entry: ChainEntry) -> None:
        """Record that a transform is called. `frame` is None if it is written in C."""
        given = None
        if frame is not None:
            given = self._input_of(frame, entry.transform)
        self._end_c_transform(given)
        self._note_draws()

        call = None
        if not transforms.is_chain(entry.transform):
            if frame is None:
                given = self._input_of_c_transform()
            outer_entries = [running.entry for running in self._running]
            call = TransformCall((*outer_entries, entry), self._chain_number, given)
            self.trace.calls.append(call)
            self.trace.steps.append(call)
        self._running.append(_RunningTransform(frame, entry, call))

    def _input_of(self, frame: FrameType, transform: Any) -> Kept | None:
        """Return what is kept of a transform's arguments that hold arrays, or else of its first that is no flag."""
        given = [value for value in sources.arguments(frame) if value is not transform]
        with_arrays = [value for value in given if arrays_by_path(value)]
        if len(with_arrays) > 1:
            return self._keep(tuple(with_arrays))
        for value in (*with_arrays, *given):
            if not isinstance(value, bool):
                return self._keep(value)
        return None

    def _input_of_c_transform(self) -> Kept | None:
        """Return what the transform before it has made, or for the first one what its chain was given."""
        calls = self.trace.calls
        if calls and calls[-1].chain == self._chain_number:
            return calls[-1].after
        return self._chain_calls[self._chains[-1].frame].before

    def _end_c_transform(self, result: Kept | None) -> None:
        """End a running transform that is written in C. What it has returned shows only in what comes next."""
        if not self._running or self._running[-1].frame is not None:
            return
        call = self._running.pop().call
        if call is not None:
            call.after = result
            call.finished = True

    # Random numbers

    def _watch_generators_of(self, frame: FrameType) -> None:
        """Watch the generators that a call can reach by a name or as an attribute, which the dataset need not hold."""
        is_the_users = is_users(frame.f_code.co_filename)
        if is_the_users:
            self.draws.watch(frame.f_locals.values())
            self.draws.watch_namespace(frame.f_globals)
        if is_the_users or frame.f_code.co_name in (*transforms.CALLS, *GETTERS):
            self.draws.watch_namespace(getattr(frame.f_locals.get("self"), "__dict__", None))

    def _note_draws(self) -> None:
        """Put any draws since the last call down to the innermost transform or chain that is running."""
        if not self.draws.has_drawn():
            return
        self.trace.is_random = True
        if self._running:
            self.trace.random_transforms.append(self._running[-1].entry.transform)
        elif self._chains:
            self.trace.random_transforms.append(self._chains[-1].frame.f_locals.get("self"))


def _resume(profiler: Any) -> None:
    """Put back the profiler that a trace has taken the place of, if there was one."""
    if callable(profiler):
        sys.setprofile(profiler)
    elif hasattr(profiler, "enable"):  # `cProfile`, before Python 3.12
        profiler.enable()


def _asks_for_a_window(frame: FrameType) -> bool:
    """Return True if a reading function is given an offset or a length, and so reads only a part of its file."""
    values = [frame.f_locals.get(name) for name in _WINDOW_PARAMETERS]
    return any(float(value) > 0 for value in values if isinstance(value, numbers.Real))


def _member_read_by(frame: FrameType) -> Source | None:
    """Return the member that a call on a zip, tar, HDF5 or memory-mapped file asks for."""
    method = frame.f_code.co_name
    if method not in ("__getitem__", "open", "extractfile"):
        return None
    container, key, *_ = *sources.arguments(frame), None, None

    path = sources.archive_path(container)
    if path is not None:
        return Source(path, sources.member_name(key))
    if isinstance(container, np.memmap):
        return _row_of_memory_map(container, key)
    if method != "__getitem__":
        return None

    source = sources.hdf5_source(container, key)
    if source is None:
        return None
    # Opening a group on the way to a dataset reads nothing yet.
    is_a_group = not hasattr(container, "dtype")
    if is_a_group and key in container:
        return None
    return source


def _row_of_memory_map(mapped: np.memmap[Any, Any], key: Any) -> Source | None:
    path = sources.existing(mapped.filename)
    if path is None:
        return None
    is_the_whole_file = isinstance(mapped.base, mmap.mmap)  # and no view, whose rows have other numbers
    if is_the_whole_file and isinstance(key, (int, np.integer)):
        return Source(path, f"row {key}")
    return Source(path)
