"""From an exception of the training step to a finding, which the exception then carries.

This file gathers the facts: what has failed, and on which batch. The checks of the scope "step" judge them.
"""

from __future__ import annotations

import re
from typing import Any

from torch import nn

from ..._core import history
from ..._core.errors import SafeLoaderError
from ..._core.findings import Finding, amend
from ..._core.history import Batch, sketch_among, tensors_in
from ..._core.sketch import Sketch, sketch_of
from ..._core.text import error_text
from ..axis import compiled
from ..reporter import Reporter, guards
from ..stack import line_among
from . import device
from .causes import THE_STEP, Failure
from .facts import gather
from .fixes import fixes_for
from .limits import LimitedInput, frames_of, module_name_of, refused_input
from .lines import with_facts
from .matching import find_batch, map_listed_rows, map_rows
from .naming import THE_MODEL, LayerName, name_of_module
from .record import MOST_INPUTS, Step
from .rerun import ModuleCall
from .rows import RowMap

_NOTE = "safeloader: "
_FACTS = "the description of a failing step"
# torch's ops leave no frame in a traceback, so their errors are known by their words.
_OF_AN_OP = re.compile(r"tensor|shape|dimension|\bsize|dtype|scalar type|\bgrad|class values|in self", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile("out of memory|allocate memory", re.IGNORECASE)


def is_a_fault(error: BaseException) -> bool:
    """Return False for running out of memory, for I/O, and for what a program raises in order to catch it."""
    if not isinstance(error, Exception) or isinstance(error, (SafeLoaderError, OSError)):
        return False
    name = type(error).__name__
    if "Memory" in name or _OUT_OF_MEMORY.search(error_text(error)):
        return False
    if type(error) is Exception:
        return True
    return name.endswith("Error") and not re.search("Stop|Exit|Skip", name)


def belongs_to(step: Step | None, error: BaseException) -> bool:
    """Return True for an exception from outside the guarded modules that is still one of the training step."""
    if _has_left(error, "torch.utils.data"):
        return False
    if device.is_device_assert(error) or _module_calls(error):
        return True
    is_epoch_over = step is not None and step.ended != history.ended and step.yielded == history.yielded
    if is_epoch_over:
        return False
    if _has_left(error, "torch.nn", "torch.autograd", "torch.distributions"):
        return True
    return isinstance(error, (RuntimeError, IndexError)) and bool(_OF_AN_OP.search(str(error)))


def reporter_of(step: Step | None) -> Reporter | None:
    """Return the guard that speaks for this step, or any guard if there has been no step."""
    if step is None:
        return next(iter(guards), None)
    return step.reporter


def diagnose(error: BaseException, step: Step | None, may_rerun: bool) -> Finding:
    """Return the exception's finding. `step` is the latest guarded call, which need not be the one that has failed."""
    calls = _module_calls(error)
    name = _name_of_what_failed(error, calls, step)
    line = line_among(frames_of(error))
    base = Finding("step", layer=name.layer, action="raised", cause=type(error).__name__, at=line)
    reporter = reporter_of(step)
    assert reporter is not None
    if device.is_device_assert(error):
        finding = device.after_an_assert(base, step, _prechecks())
        with reporter.boundary.around(_FACTS):
            finding = with_facts(finding, gather(error, calls, name, _batch_named_by(finding), can_read=False))
        return finding

    outermost = calls[-1] if calls else None
    failure = Failure(error, base, name, outermost, None, refused_input(error), may_rerun)
    failure = failure._replace(row_map=_row_map(step, failure.arguments, failure.refused))
    with reporter.boundary.around(_FACTS):
        facts = gather(error, calls, name, failure.batch, can_read=True)
        failure = failure._replace(facts=facts)
        failure = failure._replace(fixes=fixes_for(facts))

    finding = _first_finding(failure, reporter)
    if failure.facts is not None:
        with reporter.boundary.around(_FACTS):
            finding = with_facts(finding, failure.facts)
    return finding


def _first_finding(failure: Failure, reporter: Reporter) -> Finding:
    for check in reporter.checks_of("step"):
        finding = check.function(failure)
        if finding is not None:
            return amend(finding, check=check.id, level=check.level)
    raise AssertionError("the last check of a step has a finding for any exception")


def _batch_named_by(finding: Finding) -> Batch | None:
    """Return the newest batch on record that has the finding's epoch, number and samples."""
    for batch in reversed(history.traced.copy()):
        samples = batch.known_samples
        is_at_its_place = (samples.epoch, samples.number) == (finding.epoch, finding.batch)
        if is_at_its_place and tuple(samples.keys or ()) == finding.batch_indices:
            return batch
    return None


def attach(error: BaseException, finding: Finding, reporter: Reporter) -> Finding | None:
    """Give the exception the finding and a note, unless its check is ignored. It keeps its class and its arguments."""
    if finding.check in reporter.options.ignore:
        return None
    attributes = vars(error)
    earlier = attributes.get("finding")
    if earlier is None or isinstance(earlier, Finding):  # the program may have a use of its own for the name
        attributes["finding"] = finding
    notes = [note for note in attributes.get("__notes__", ()) if note != f"{_NOTE}{earlier}"]
    attributes["__notes__"] = [*notes, f"{_NOTE}{finding}"]
    if reporter.journal.add_if_absent((finding.check, finding.layer, finding.problem, repr(finding.index))):
        reporter.journal.record([finding], reporter.options)
    return finding


def _has_left(error: BaseException, *packages: str) -> bool:
    """Return True if the exception has come through code of any of these packages."""
    return any(module_name_of(frame).startswith(packages) for frame, _ in frames_of(error))


def _module_calls(error: BaseException) -> list[ModuleCall]:
    """Return the calls of modules that the exception has left, innermost first."""
    calls = []
    for frame, _ in frames_of(error):
        if frame.f_code.co_name != "_call_impl":
            continue
        variables = frame.f_locals
        if isinstance(variables.get("self"), nn.Module):
            calls.append(ModuleCall(variables["self"], variables.get("args", ()), variables.get("kwargs", {})))
    return calls


def _prechecks() -> list[tuple[nn.Module, device.Precheck]]:
    """Return every guarded table and loss, each with its check."""
    prechecks = []
    for entry in list(compiled.entries.values()):
        module = entry.module()
        if module is not None and entry.precheck is not None:
            prechecks.append((module, entry.precheck))
    return prechecks


def _name_of_what_failed(error: BaseException, calls: list[ModuleCall], step: Step | None) -> LayerName:
    """Return the name of the innermost module or function of torch's that has failed, or else of the whole step."""
    functions = (
        frame.f_code.co_name for frame, _ in frames_of(error) if module_name_of(frame) == "torch.nn.functional"
    )
    function = next(functions, None)
    if calls:
        module = calls[0].module
        name = name_of_module(module)
        if function is None or type(module).__module__.startswith("torch.nn."):
            return name
        return name._replace(spoken=f"{function} in {name.spoken}")
    if function is not None:
        return LayerName(function, function)

    model = None if step is None else step.chain[0].module()
    layer = THE_MODEL.layer if model is None else type(model).__name__
    if _has_left(error, "torch.autograd"):
        return LayerName(layer, f"the backward pass of {layer}")
    return LayerName(layer, THE_STEP)


def _row_map(step: Step | None, arguments: tuple[Any, ...], refused: LimitedInput | None) -> RowMap | None:
    """Return the batch, and the rows of the outermost call that has failed. `arguments` are that call's."""
    tensors = tensors_in(arguments)[:MOST_INPUTS]
    batch = _batch(step, [sketch_of(tensor) for tensor in tensors], refused)
    if batch is None:
        batch = _batch_without_a_record(step)
    if batch is None:
        return None
    listed = map_listed_rows(batch, arguments)
    if listed is not None:
        return listed
    inputs: list[Sketch] = []
    for tensor in tensors:
        if step is not None and tensor is step.chain[0].live_output():  # a loss's rows are those of the model's inputs
            inputs += step.chain[0].sketches
        else:
            inputs.append(sketch_among(tensor, batch.fields))
    return map_rows(batch, inputs)


def _batch_without_a_record(step: Step | None) -> Batch | None:
    """Return the newest batch if no tensor of it is on record, as of a graph, and the loop has never been behind."""
    if step is None or step.yielded != history.yielded:
        return None
    newest = step.newest
    if newest is None or newest.fields or newest.may_be_prefetched:
        return None
    return newest


def _batch(step: Step | None, sketches: list[Sketch], refused: LimitedInput | None) -> Batch | None:
    """Return the batch of the call that has failed, whose inputs have these sketches."""
    decisive = None if refused is None else sketch_of(refused.values)
    if step is not None and step.yielded == history.yielded:
        return find_batch(sketches + step.all_sketches, step.yielded, step.newest, decisive)
    # The loop has gone on to a batch that no guarded module has seen, or another thread is fetching ahead.
    newest = history.newest()
    batch = find_batch(sketches, history.yielded, newest, decisive)
    if batch is None and step is not None and newest is not None and newest.may_be_prefetched:
        return find_batch(step.all_sketches, step.yielded, None)
    return batch
