"""Tracing the very load that is shown: its files, its steps, and the normalizations and tokenizers that it runs."""

from __future__ import annotations

import contextlib
import functools
import os
from types import FrameType
from typing import Any

from .._core.randomness import restore_at_exit
from .._core.text import clean, error_text
from .._core.tokenizers import is_tokenizer
from .._diagnose import transforms
from .._diagnose.trace import Read, Tracer, TransformCall
from .content import Context, Fields, LoadStep, Normalization
from .copies import copy_of, fields_of
from .dataset_facts import normalization_by
from .row_kinds import kinds_in

_MOST_STEPS = 60


class LoadWatch(Tracer[Fields]):
    """The tracer of one load, or of one call of a collate. With `steps` it keeps a copy of each step's output."""

    def __init__(self, restorers: contextlib.ExitStack, steps: bool = False) -> None:
        super().__init__(self._copy_fields)
        self.draws.on_new_generator = functools.partial(restore_at_exit, restorers)
        self.tokenizers: dict[int, Any] = {}  # those that were called, by their id
        self._keeps_steps = steps
        self._applied: list[tuple[Normalization, TransformCall[Fields] | None]] = []  # each with the step that did it
        self._normalizing: FrameType | None = None

    def _copy_fields(self, value: Any) -> Fields | None:
        if not self._keeps_steps or value is None:
            return None
        return fields_of(copy_of(value))

    def on_call(self, frame: FrameType) -> None:
        super().on_call(frame)
        if frame.f_code.co_name in ("__call__", "encode", "pad") and is_tokenizer(frame.f_locals.get("self")):
            self.tokenizers[id(frame.f_locals["self"])] = frame.f_locals["self"]

        if self._normalizing is not None:  # An image processor calls torchvision with its numbers on another scale.
            return
        normalization = normalization_by(frame)
        if normalization is not None:
            running = (call for call in reversed(self.trace.calls) if not call.finished)
            self._applied.append((normalization, next(running, None)))
            self._normalizing = frame

    def on_return(self, frame: FrameType, value: Any) -> None:
        if frame is self._normalizing:
            self._normalizing = None
        super().on_return(frame, value)

    @property
    def normalizations(self) -> tuple[Normalization, ...]:
        """The normalizations that have run, each once."""
        return tuple(dict.fromkeys(normalization for normalization, _ in self._applied))

    @property
    def files(self) -> tuple[str, ...]:
        """The files that were read, in order."""
        return tuple(dict.fromkeys(source.path for source in self.trace.distinct_sources()))

    def steps(self, context: Context) -> tuple[LoadStep, ...]:
        """Return the reads and transforms in order. `context` is that of the finished sample."""
        if not self._keeps_steps:
            return ()
        reads = self.trace.distinct_reads()
        failed = self._failed_step()
        applied: dict[int, list[Normalization]] = {}  # by chain, since a mask or a second view has one of its own
        steps = []
        for step in self.trace.steps:
            normalizations: list[Normalization] = []
            if isinstance(step, Read):
                if step.output is None and not any(step is read for read in reads):
                    continue
                name, fields = _name_of_read(step), step.output
            else:
                name, fields = transforms.describe(step.entries), step.after
                normalizations = applied.setdefault(step.chain, [])
                normalizations += [normalization for normalization, call in self._applied if call is step]

            error = None
            if step is failed and self.trace.error is not None:
                error = error_text(self.trace.error)
            fields = fields or {}
            by_then = Context(kinds_in(fields), tuple(normalizations), context.class_names, context.tokenizer)
            steps.append(LoadStep(name, fields, by_then, error))
        return tuple(steps[:_MOST_STEPS])

    def _failed_step(self) -> Read[Fields] | TransformCall[Fields] | None:
        """Return the step that has raised, if the load failed in one."""
        unfinished = [call for call in self.trace.calls if not call.finished]
        if unfinished:
            return unfinished[-1]
        for last in self.trace.steps[-1:]:
            if isinstance(last, Read) and not last.exists:
                return last
        return None


def _name_of_read(read: Read[Fields]) -> str:
    name = os.path.basename(read.source.path)
    if read.source.member is not None:
        name += f", {read.source.member}"
    return clean(f"reading {name}", 200)
