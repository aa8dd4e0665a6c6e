"""Finding the file and line behind a worker's crash, by a replay in a child that reports as it goes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from .._core.evidence import Evidence, Source, same_file
from .._core.findings import Blame
from .._core.frames import is_users
from . import child, sources
from .outlines import outline_of
from .replay_files import own_files
from .trace import Read, Trace, Tracer, trace_of

_SECONDS = 2.5
_GOOD_SAMPLES = 2

_Line = tuple[str, int, str]  # a file's name, a line's number and a function's name


@dataclasses.dataclass
class CrashReplay:
    """What a child has reported of loading the sample that a worker died on."""

    bad: Trace = dataclasses.field(default_factory=Trace)
    good_traces: list[Trace] = dataclasses.field(default_factory=list)
    given: list[Source] = dataclasses.field(
        default_factory=list
    )  # to the calls that have not returned, outermost first
    last_line: _Line | None = None  # of the user's
    has_begun: bool = False
    has_loaded: bool = False

    def receive(self, kind: str, content: Any) -> None:
        """Take in one of the child's messages."""
        if kind == "good":
            self.good_traces.append(content)
        elif kind == "began":
            self.has_begun = True
        elif kind == "read":
            self.bad.reads.append(Read(content, exists=True))
        elif kind == "seen":
            self.bad.seen.append(content)
        elif kind == "given":
            self.given.append(content)
        elif kind == "returned":
            self.given.pop()
        elif kind == "line":
            self.last_line = content
        elif kind == "lists a folder":
            self.bad.lists_a_folder = content
        elif kind == "loaded":
            self.has_loaded = content

    def evidence(self) -> Evidence | None:
        """Return the evidence against the file that the crashing call was given, or else for the sample's own file."""
        candidates = own_files(self.bad, self.good_traces)
        if not candidates.may_be_named:
            return None
        if self.given:
            being_read = sources.within(candidates.files, self.given[-1].path)
            if being_read:
                return Evidence("decoding", being_read[-1], candidates.files)
        return Evidence("replay", read=candidates.files)

    def blame(self, file: str | None) -> Blame:
        """Return the blame. It is the `file`'s if the crash came in reading it, and no good sample reads it."""
        if self.has_loaded:
            return "nothing"
        if file is None or not self.given or not same_file(file, self.given[-1].path):
            return "sample"
        if any(file in good.paths for good in self.good_traces):
            return "sample"
        return "file"


def replay_crash(dataset: Any, key: Any, known_good: Sequence[Any], prepare: Callable[[], None]) -> CrashReplay | None:
    """Load a sample in a child that `prepare` makes look like a worker. Return None unless it loads or crashes."""

    def job(send: child.Send) -> None:
        prepare()
        for good_key in known_good[:_GOOD_SAMPLES]:
            good = trace_of(dataset, good_key)
            send(("good", Trace(good.reads, good.seen)))

        send(("began", None))
        trace = _ReportingTracer(send).run(lambda: child.load_again(dataset, key))
        send(("lists a folder", trace.lists_a_folder))
        send(("loaded", trace.error is None))

    sent = child.stream_from_child(job, _SECONDS)
    replay = CrashReplay()
    for kind, content in sent.messages:
        replay.receive(kind, content)

    has_crashed = replay.has_begun and sent.stopped == child.DIED
    if replay.has_loaded or has_crashed:
        return replay
    return None


class _ReportingTracer(Tracer):
    """Sends each thing that it sees at once, since the process may not live to return a trace."""

    def __init__(self, send: child.Send) -> None:
        super().__init__(outline_of)
        self._send = send
        self._frames_given_a_file: list[FrameType] = []
        self._seen: set[Source] = set()
        self._line: _Line | None = None

    def on_read(self, source: Source, frame: FrameType | None) -> None:
        super().on_read(source, frame)
        self._send(("read", source))

    def on_call(self, frame: FrameType) -> None:
        super().on_call(frame)
        if is_users(frame.f_code.co_filename):
            self._send_line(frame)
        else:
            self._send_line(frame.f_back)

        if sources.lists_files(frame):
            return
        given = sources.only(sources.sources_in(sources.arguments(frame)))
        if given is not None:
            self._frames_given_a_file.append(frame)
            self._send(("given", given))

    def on_return(self, frame: FrameType, value: Any) -> None:
        super().on_return(frame, value)
        self._send_line(frame.f_back)
        if self._frames_given_a_file and frame is self._frames_given_a_file[-1]:
            self._frames_given_a_file.pop()
            self._send(("returned", None))

    def on_c_call(self, frame: FrameType, function: Any) -> None:
        super().on_c_call(frame, function)
        self._send_line(frame)
        if not is_users(frame.f_code.co_filename):
            return
        for source in set(sources.sources_in(frame.f_locals.values())) - self._seen:
            self._seen.add(source)
            self._send(("seen", Source(source.path)))

    def _send_line(self, frame: FrameType | None) -> None:
        """Send the user's line. A worker leaves no stack of its crash where the program has its own faulthandler."""
        if frame is None or not is_users(frame.f_code.co_filename):
            return
        line = frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
        if line != self._line:
            self._line = line
            self._send(("line", line))
