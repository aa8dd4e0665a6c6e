"""From an exception of the training step to a finding, which the exception then carries."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._core import history
from ..._core.errors import SafeLoaderError
from ..._core.findings import Finding, amend
from ..._core.history import Batch, sketch_among, tensors_in
from ..._core.sketch import Sketch, sketch_of
from ..._core.text import count, error_text
from ..axis import compiled
from ..reporter import Reporter
from ..where import line_among
from . import device, listed, rerun
from .causes import CAUSES, Failure, refused
from .limits import broken_use, frames_of
from .matching import Place, find_batch, place_of
from .naming import about, are_few, entries_in, name_of
from .ranges import out_of_range
from .record import Step

CHECKS = ("out-of-range", "step")
_NOTE = "safeloader: "
_THE_STEP = "the training step"
_RERUN = "safeloader.explain(error) runs the model on each sample alone, to see which one fails"
_NO_BATCH = "the batch is not known: it must come from a SafeDataLoader, whose iteration began after guard()"
_MOST_INPUTS = 4
# torch's ops leave no frame in a traceback, so their errors are known by their words.
_OF_AN_OP = re.compile(r"tensor|shape|dimension|\bsize|dtype|scalar type|\bgrad|class values|in self", re.IGNORECASE)


class _ModuleCall(NamedTuple):
    module: nn.Module
    arguments: tuple[Any, ...]
    options: dict[str, Any]


def is_a_fault(error: BaseException) -> bool:
    """False for running out of memory, and for what a program raises in order to catch it."""
    cls = type(error)
    is_error = cls is Exception or (cls.__name__.endswith("Error") and not re.search("Stop|Exit|Skip", cls.__name__))
    is_memory = "Memory" in cls.__name__ or re.search("out of memory|allocate memory", error_text(error), re.IGNORECASE)
    is_ours = isinstance(error, SafeLoaderError)
    return isinstance(error, Exception) and is_error and not (is_memory or is_ours or isinstance(error, OSError))


def _calls(error: BaseException) -> list[_ModuleCall]:
    """The modules that the exception has left, innermost first."""
    frames = [frame for frame, _ in frames_of(error) if frame.f_code.co_name == "_call_impl"]
    scopes = [frame.f_locals for frame in frames if isinstance(frame.f_locals.get("self"), nn.Module)]
    return [_ModuleCall(scope["self"], scope.get("args", ()), scope.get("kwargs", {})) for scope in scopes]


def belongs_to(step: Step | None, error: BaseException) -> bool:
    """True for an exception from outside the guarded modules that is still one of the training step."""
    packages = [frame.f_globals.get("__name__", "") for frame, _ in frames_of(error)]
    if any(name.startswith("torch.utils.data") for name in packages):
        return False
    if device.is_poisoned(error) or _calls(error):
        return True
    if step is not None and step.ended != history.ended and step.yielded == history.yielded:
        return False  # the epoch is over
    in_torch = any(name.startswith(("torch.nn", "torch.autograd", "torch.distributions")) for name in packages)
    is_an_ops = isinstance(error, (RuntimeError, IndexError)) and bool(_OF_AN_OP.search(str(error)))
    return in_torch or is_an_ops


def diagnose(error: BaseException, step: Step | None, may_rerun: bool) -> Finding:
    """`step` is the latest guarded call, which need not be the one that has failed."""
    calls = _calls(error)
    layer, subject = _where(error, calls, step)
    base = Finding("step", layer=layer, action="raised", cause=type(error).__name__, at=line_among(frames_of(error)))
    if device.is_poisoned(error):
        tables = [(entry.module(), entry.precheck) for entry in list(compiled.entries.values()) if entry.precheck]
        return device.after_an_assert(base, step, [table for table in tables if table[0] is not None])
    use = broken_use(error)
    arguments = (*calls[-1].arguments, *calls[-1].options.values()) if calls else ()
    place = _place(step, arguments, use.values if use else None)
    limited = "the tensor that it indexes" if subject == _THE_STEP else subject
    if use is not None and (finding := out_of_range(use, place, layer, limited)):
        return amend(about(finding, None), cause=base.cause, at=base.at)
    base = amend(base, details=(error_text(error),))
    if place is None:
        return about(amend(base, problem=f"{subject} fails", help=(_NO_BATCH,)), None)
    for cause in CAUSES:
        if finding := cause(Failure(error, place, base, subject, arguments)):
            return finding
    finding = amend(base, problem=f"{subject} fails on this batch of {count(place.batch.size or 1, 'sample')}")
    if not calls or not may_rerun:
        return about(amend(finding, help=(_RERUN,) if calls and len(place.rows) > 1 else ()), place)
    rows = rerun.failing_rows(*calls[-1], len(place.rows), error)
    if (entries := entries_in(place, rows)) and are_few(place.batch, entries):
        return refused(amend(base, details=(*base.details, "it fails alone, and others pass")), place, subject, entries)
    if rows is not None:
        outcome = f"{len(rows)} of its {len(place.rows)} samples fail alone" if rows else "no sample fails alone"
        finding = amend(finding, details=(*base.details, outcome))
    return about(finding, place)


def _where(error: BaseException, calls: list[_ModuleCall], step: Step | None) -> tuple[str, str]:
    """The layer, and the subject of a sentence."""
    frames = [frame for frame, _ in frames_of(error)]
    packages = [frame.f_globals.get("__name__", "") for frame in frames]
    function = next((f.f_code.co_name for f, name in zip(frames, packages) if name == "torch.nn.functional"), None)
    if calls:
        layer, subject = name_of(calls[0].module)
        is_own = type(calls[0].module).__module__.startswith("torch.nn.")
        return layer, f"{function} in {subject}" if function and not is_own else subject
    if function:
        return function, function
    model = step and step.chain[0].module()
    name = type(model).__name__ if model is not None else "the model"
    if any(package.startswith("torch.autograd") for package in packages):
        return name, f"the backward pass of {name}"
    return name, _THE_STEP


def _place(step: Step | None, arguments: tuple[Any, ...], refused: torch.Tensor | None) -> Place | None:
    """Return the batch, and the rows of the outermost call that has failed. `arguments` are that call's."""
    tensors = tensors_in(arguments)[:_MOST_INPUTS]
    batch = _batch(step, [sketch_of(tensor) for tensor in tensors], refused)
    if batch is None:
        return None
    rows = listed.rows_in(batch, arguments)
    if rows:
        return Place(batch, rows)
    inputs: list[Sketch] = []
    model = None if step is None else step.chain[0]
    for tensor in tensors:
        if model is not None and tensor is model.live_output():  # a loss's rows are those of the model's inputs
            inputs += model.sketches
        else:
            inputs.append(sketch_among(tensor, batch.fields))
    return place_of(batch, inputs)


def _batch(step: Step | None, sketches: list[Sketch], refused: torch.Tensor | None) -> Batch | None:
    decisive = None if refused is None else sketch_of(refused)
    if step is not None and step.yielded == history.yielded:
        return find_batch(sketches + step.all_sketches, step.yielded, step.newest, decisive)
    # The loop has gone on to a batch that no guarded module has seen, or another thread is fetching ahead.
    newest = history.newest()
    batch = find_batch(sketches, history.yielded, newest, decisive)
    is_ahead = newest is not None and newest.samples is not None and newest.samples.loader.is_ahead
    if batch is None and step is not None and is_ahead:
        return find_batch(step.all_sketches, step.yielded, None)
    return batch


def attach(error: BaseException, finding: Finding, reporter: Reporter) -> Finding | None:
    """The exception keeps its class and its arguments."""
    if finding.check in reporter.options.ignore:
        return None
    earlier = vars(error).get("finding")
    if earlier is None or isinstance(earlier, Finding):  # the program may have a use of its own for the name
        vars(error)["finding"] = finding
    notes = [note for note in vars(error).get("__notes__", ()) if note != f"{_NOTE}{earlier}"]
    vars(error)["__notes__"] = [*notes, f"{_NOTE}{finding}"]
    if reporter.journal.is_news((finding.check, finding.layer, finding.problem, repr(finding.index))):
        reporter.journal.record([finding], reporter.options)
    return finding
