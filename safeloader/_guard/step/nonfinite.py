"""`non-finite-step`: which sample made a loss or gradient NaN or infinite, and where it began."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..._core import history
from ..._core.findings import Finding, amend
from ..._core.text import brief
from .. import compat
from ..where import current_line, frames
from . import graph
from .matching import Place, locate, rows_of
from .naming import about, are_few, entries_in, entries_of, name_of, name_of_field, owner_of
from .record import Mark, Step

CHECK = "non-finite-step"
OUTPUT, LOSS, AT_OUTPUT, IN_AN_OP, AT_INPUT = "output", "loss", "at the output", "in an op", "at the input"
_HUGE, _OUTLIER = 1e5, 1e3
_STOP = f'to stop the run before the optimizer steps, pass enforce="{CHECK}" to guard'
_DIVERGED = "lower the learning rate, warm it up, or clip the gradients"
_ADVICE = {
    "ctc_loss": "leave out clips that are too short after subsampling, or pass zero_infinity=True",
    "nll_loss": "leave out samples that have no label to learn from, and never mask a sample's own label",
    "softmax": "a row in which every key is masked, as for an empty text, gives NaN: keep one key unmasked",
    "sqrt": "sqrt has no finite gradient at 0: add a small number inside it",
    "pow": "a power below 1 has no finite gradient at 0, nor a value below it: add a small number to the base",
    "log": "log is not finite at 0 or below: clamp its input, or use a loss that takes logits",
    "div": "look for a division by zero, as by the length of an empty sample or the spread of a constant one",
    "acos": "acos has no finite gradient at 1 or -1: clamp its input to just inside them",
}

_scalers: weakref.WeakSet[Any] = weakref.WeakSet()


def is_scaled(step: Step, forward_too: bool = False) -> bool:
    """True if gradients are scaled up until they overflow, by design. `forward_too` asks that the output is finite."""
    if not step.is_half and not _scalers:
        _scalers.update(each for each in gc.get_objects() if compat.is_active_scaler(each))
    output = step.live_output()
    return (step.is_half or bool(_scalers)) and not (forward_too and output is not None and output.isnan().any())


def _note_output(step: Step, outputs: Iterable[torch.Tensor | None]) -> None:
    for output in outputs:
        is_readable = output is not None and output.dim() and output.is_floating_point() and compat.is_readable(output)
        if output is not None and is_readable and (bad := graph.is_spoiled(compat.plain(output))).any():
            step.marks.append(Mark(OUTPUT, "", graph.leading(bad).cpu()))


def note_loss(step: Step, loss: torch.Tensor, arguments: Sequence[torch.Tensor]) -> None:
    _note_output(step, [*(each.live_output() for each in step.chain), *arguments])
    step.marks.append(Mark(LOSS, "NaN" if loss.isnan() else "infinite", torch.tensor(True, device="cpu")))
    _note_graph(step, loss.grad_fn)


def note_gradient(step: Step, mark: Mark) -> None:
    """It is called in the backward pass, which has not yet freed what the nodes ahead of it saved."""
    if not step.marks:
        _note_output(step, [step.live_output()])
        node = compat.current_node()
        if mark.kind == AT_OUTPUT:
            _note_graph(step, node)
            mark = mark._replace(op=_in_the_loss(node))
        elif mark.kind == IN_AN_OP and node is not None:
            step.trace = graph.Trace(mark.op, graph.nearest_weight(node), "after", [])
    step.marks.append(mark)


def _note_graph(step: Step, node: Any) -> None:
    if node is not None:
        step.weights = [weakref.ref(weight) for weight in graph.weights_of(node)]
        step.trace = graph.trace(node)


def _in_the_loss(output: Any) -> str:
    """The ops that can make a NaN between the model's output and the tensor that `backward` was called on."""
    roots = [
        frame.f_locals["self"].grad_fn
        for frame in frames()
        if frame.f_code.co_name == "backward" and isinstance(frame.f_locals.get("self"), torch.Tensor)
    ]
    if not roots or roots[0] is None or output is None:
        return ""
    later = [node for node, _ in graph.walk(roots[0]) if compat.sequence_number(node) > compat.sequence_number(output)]
    losses = [node for node in later if "Loss" in node.name()]
    return " or ".join(list(dict.fromkeys(map(graph.op_of, losses or filter(graph.is_risky, later))))[:3])


def first_spoiled(pairs: Sequence[tuple[torch.Tensor, torch.Tensor | None]]) -> torch.Tensor | None:
    """The first weight whose paired values are not finite. It waits for the device once."""
    held = [
        (weight, values.coalesce().values() if values.is_sparse else values)
        for weight, values in pairs
        if values is not None
    ]
    held = [(weight, values) for weight, values in held if compat.is_readable(values) and values.numel()]
    if not held:
        return None
    flags = torch.stack([values.isfinite().all().to(held[0][1].device) for _, values in held]).tolist()
    return next((weight for (weight, _), is_finite in zip(held, flags) if not is_finite), None)


def finding_for(step: Step, is_late: bool, spoiled: torch.Tensor | None) -> Finding | None:
    """`is_late` means that the optimizer may have stepped since. `spoiled` is a weight whose gradient is not finite."""
    marks = [mark for each in step.chain for mark in each.marks]
    loss = next((mark for mark in marks if mark.kind == LOSS), None)
    is_forward = any(mark.kind in (OUTPUT, LOSS) for mark in marks)
    if not is_forward and is_scaled(step):
        return None
    what = f"the loss {loss.op or 'NaN or infinite'}" if loss else "the gradient NaN or infinite"
    what = "the model's output NaN or infinite" if is_forward and not loss else what
    place = locate(step.all_sketches, step.yielded, step.newest)
    layer, op, origin = _origin(step, marks, spoiled)
    base = Finding(CHECK, level="warning", layer=layer, origin=origin, at=None if is_late else current_line())
    advice: tuple[str, ...] = () if CHECK in step.reporter.options.enforce else (_STOP,)
    if general := _no_samples_fault(step, is_late, what):
        problem, details, first = general
        if outlier := _recent_outlier(step):
            earlier, entry, field, size = outlier
            problem = f"has a value of magnitude {size:.3g}, an outlier; the run then diverged, which makes {what}"
            first = "look for a fill value or a wrong unit, and mask or scale it"
            return about(
                amend(base, problem=problem, origin=None, field=field, help=(first, *advice)), earlier, [entry]
            )
        return about(
            amend(base, problem=problem, origin=None, details=details, help=(first, *advice), blame="nothing"), place
        )
    advice = (*([_ADVICE[op]] if op in _ADVICE else []), *advice)
    reason = step.trace.reason if step.trace else None
    entries = _entries(step, marks, place)
    if place is not None and entries and are_few(place.batch, entries):
        problem = f"{reason}: it makes {what}" if reason else f"makes {what}"
        return about(amend(base, problem=problem, help=advice), place, entries)
    many = f"{len(entries)} of its samples are affected" if entries else "no one sample stands out"
    details = (f"a sample {reason}" if reason else many,)
    advice = advice if op in _ADVICE else (f"if the loss had been rising, {_DIVERGED}", *advice)
    return about(amend(base, problem=f"this batch makes {what}", details=details, help=advice), place)


def _entries(step: Step, marks: list[Mark], place: Place | None) -> list[int] | None:
    """From the best evidence that has not spread over the whole batch, as it does in batch norm."""
    if place is None:
        return None
    inner = step.trace.bad if step.trace else []
    outputs = [mark.bad for mark in marks if mark.kind == OUTPUT]
    gradients = [mark.bad for mark in marks if mark.kind not in (OUTPUT, LOSS)]
    # The output has its rows in the caller's order, whatever the model does inside.
    masks = inner if step.trace and step.trace.reason else [*outputs, *inner, *gradients]
    size = len(place.rows)
    choices = [rows for mask in masks if (rows := rows_of(mask, size))] or ([[0]] if size == 1 else [])
    return entries_in(place, next((rows for rows in choices if len(rows) < size), choices[0] if choices else None))


def _origin(step: Step, marks: list[Mark], spoiled: torch.Tensor | None) -> tuple[str | None, str | None, str | None]:
    """The layer, the op, and both in words."""
    model, own = step.chain[0].module(), step.module()
    whole = name_of(model) if model is not None else ("the model", "the model")
    first = marks[0] if marks else None
    if (trace := step.trace) is not None:
        owner = owner_of(trace.weight) if trace.weight is not None else None
        layer, spoken = name_of(owner if owner is not None else own) if (owner or own) is not None else whole  # type: ignore[arg-type]
        op = f"{'the gradient of ' * (first is not None and first.kind == IN_AN_OP)}{trace.op}" if trace.op else None
        if trace.relation == "in the input of":
            return layer, None, f"it is already in the input of {op or spoken}"
        near = f"{trace.relation} {spoken}" if owner is not None else f"in {spoken}"
        return layer, trace.op, f"it begins in {op}, {near}" if op else f"it begins {near}"
    if first is None:
        owner = owner_of(spoiled)
        layer, spoken = name_of(owner) if owner is not None else whole
        return layer, None, f"it shows in the gradient of {spoken}"
    if first.kind == IN_AN_OP:
        return whole[0], first.op, f"it begins in the gradient of {first.op}, in {whole[1]}"
    if first.kind == AT_OUTPUT or (first.kind == LOSS and len(step.chain) > 1):
        op = first.op if first.kind == AT_OUTPUT else ""
        return (
            whole[0],
            op,
            f"it begins in the loss{f', probably in {op}' if op else ''}; the output of {whole[1]} is finite",
        )
    return whole[0], None, f"it begins in the {'backward' if first.kind == AT_INPUT else 'forward'} pass of {whole[1]}"


def _recent_outlier(step: Step) -> tuple[Place, int, str, float] | None:
    """One huge value spoils the weights, and the loss only turns NaN some steps later."""
    for batch in [each for each in history.traced.copy() if each.serial <= step.yielded][::-1]:
        for field in batch.fields:
            values = field.sketch.values if field.sketch else None
            if values is None or not values.is_floating_point() or not values.numel():
                continue
            if values.shape[:1] == (batch.size,) and len(values) >= 4 and values.isfinite().all():
                sizes, rows = values.cpu().double().abs().reshape(len(values), -1).amax(1).topk(2)
                if sizes[0] > _OUTLIER * max(sizes[1].item(), 1) and (entries := entries_of(batch, rows[:1].tolist())):
                    return Place(batch, ()), entries[0], name_of_field(batch, field), sizes[0].item()
    return None


def _no_samples_fault(step: Step, is_late: bool, what: str) -> tuple[str, tuple[str, ...], str] | None:
    """The problem, its details and the advice."""
    model = step.chain[0].module()
    weights = [each for reference in step.weights if (each := reference()) is not None]
    weights = [] if is_late else weights or (list(model.parameters()) if model is not None else [])
    weights = [each for each in weights if isinstance(each, torch.nn.Parameter) and compat.is_readable(each.data)]
    growing = [each.reporter.growth for each in step.chain if each.reporter.growth.was_growing(each.number)]
    spoiled = first_spoiled([(each, each.detach()) for each in weights if not each.isneginf().any()])
    if growing or (spoiled is None and any(each.numel() and _HUGE < each.abs().max() < torch.inf for each in weights)):
        problem = f"the run has diverged, which makes {what}; no sample of this batch is at fault"
        jump = next((each.jump for each in growing if each.jump is not None), None)
        if (place := jump and locate(jump.all_sketches, jump.yielded, jump.newest)) and place.batch.samples:
            samples = place.batch.samples
            detail = (
                f"it grew at once in epoch {samples.epoch}, batch {samples.number}, of samples {brief(samples.keys)}"
            )
            return problem, (detail,), f"look for a huge value in that batch, as scan shows; or {_DIVERGED}"
        return problem, (), _DIVERGED
    if spoiled is not None:
        owner = owner_of(spoiled)
        name = name_of(owner)[1] if owner is not None else "the model"
        problem = f"the weights of {name} are not finite, which makes {what}; no sample of this batch is at fault"
        return problem, (), f"an earlier step, another rank or the checkpoint has spoiled them; if a step, {_DIVERGED}"
    return None
