"""The file and line behind a crash, from a replay in a child that reports as it goes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from .._core.faults import Fault
from .._core.frames import is_users, line_text
from . import child, files, sources
from .sources import Source
from .trace import Read, Trace, Tracer, trace_of

_SECONDS = 2.5


class _Reporter(Tracer):
    """Sends each piece of evidence at once, since the process may not live to return it."""

    def __init__(self, send: child.Send) -> None:
        super().__init__()
        self._send = send
        self._holding: list[FrameType] = []
        self._sent: set[Source] = set()
        self._line: tuple[str, int, str] | None = None

    def _note_the_line(self, frame: FrameType | None) -> None:
        """A worker leaves no stack of its crash where the program has a faulthandler of its own."""
        if frame is None or not is_users(frame.f_code.co_filename):
            return
        line = frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
        if line != self._line:
            self._line = line
            self._send(("line", line))

    def read(self, source: Source, frame: FrameType | None) -> None:
        super().read(source, frame)
        self._send(("read", source))

    def _call(self, frame: FrameType) -> None:
        super()._call(frame)
        self._note_the_line(frame if is_users(frame.f_code.co_filename) else frame.f_back)
        if not sources.is_listing(frame) and len(given := sources.sources_in(sources.arguments(frame))) == 1:
            self._holding.append(frame)
            self._send(("given", given[0]))

    def _return(self, frame: FrameType, value: Any) -> None:
        super()._return(frame, value)
        self._note_the_line(frame.f_back)
        if self._holding and frame is self._holding[-1]:
            self._holding.pop()
            self._send(("returned", None))

    def _c_call(self, frame: FrameType, function: Any) -> None:
        super()._c_call(frame, function)
        self._note_the_line(frame)
        if is_users(frame.f_code.co_filename):
            for source in set(sources.sources_in(frame.f_locals.values())) - self._sent:
                self._sent.add(source)
                self._send(("seen", Source(source.path)))


def examine(fault: Fault, dataset: Any, key: Any, known_good: Sequence[Any], prepare: Callable[[], None]) -> bool:
    """True if the replay has judged the file. `prepare` makes the child look like a worker, and `known_good` load."""

    def job(send: child.Send) -> None:
        prepare()
        for other in known_good[:2]:
            trace = trace_of(dataset, other)
            send(("good", Trace(trace.reads, trace.seen)))
        send(("began", None))
        trace = _Reporter(send).run(lambda: child.load_again(dataset, key))
        send(("listed", trace.listed))
        send(("loaded", trace.error is None))

    outcome = child.stream_from_child(job, _SECONDS)
    loaded = ("loaded", True) in outcome.messages
    if not (loaded or (outcome.stopped == child.DIED and ("began", None) in outcome.messages)):
        return False
    _conclude(fault, outcome.messages, loaded)
    return True


def _conclude(fault: Fault, messages: Sequence[tuple[str, Any]], finished: bool) -> None:
    bad, goods, given = Trace(), [], []
    line = None
    for kind, content in messages:
        if kind == "good":
            goods.append(content)
        elif kind == "read":
            bad.reads.append(Read(content, exists=True))
        elif kind == "seen":
            bad.seen.append(content)
        elif kind == "given":
            given.append(content)
        elif kind == "returned":
            given.pop()
        elif kind == "listed":
            bad.listed = content
        elif kind == "line":
            line = content
    if line is not None and not finished and fault.finding.at is None:
        fault.amend(at=line_text(*line))
    candidates, firm = files.particular(bad, goods)
    if fault.finding.file is None and firm:
        last = [source for source in candidates if given and sources.same_file(source.path, given[-1].path)]
        files.name_files(fault, candidates, last[-1] if last else None, "decoding" if last else "replay")
    if finished:
        fault.amend(origin="not reproduced when loaded again, so the sample may be innocent", blame="nothing")
    else:
        reading = given and fault.finding.file is not None and sources.same_file(fault.finding.file, given[-1].path)
        shared = any(fault.finding.file in good.paths for good in goods)
        fault.amend(blame="file" if reading and not shared else "sample")
