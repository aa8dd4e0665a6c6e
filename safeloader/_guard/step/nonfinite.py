"""`non-finite-step`: which sample made a loss or gradient NaN or infinite, and where it began."""

from __future__ import annotations

import collections
import math
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..._core import history
from ..._core.findings import Finding, amend
from ..._core.history import Batch, Field
from ..._core.text import brief
from .. import compat
from ..weights import weights_of
from ..where import current_line, frames
from . import graph
from .matching import Place, find_batch, place_of, rows_of
from .naming import about, are_few, entries_in, entries_of, name_of, name_of_field, owner_of
from .record import AT_INPUT, AT_OUTPUT, IN_AN_OP, LOSS, OUTPUT, Mark, Step

CHECK = "non-finite-step"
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


def has_evidence(step: Step) -> bool:
    """Return True if the step has a mark of the loss, or one that shows rows."""
    return any(mark.kind == LOSS or mark.bad is not None for mark in step.marks)


def _note_outputs(step: Step, outputs: Iterable[Tensor | None]) -> None:
    for output in outputs:
        if output is None or not output.dim() or not output.is_floating_point() or not compat.has_values(output):
            continue
        bad = graph.is_spoiled(compat.plain(output))
        if bad.any():
            step.is_forward_nan = True
            step.marks.append(Mark(OUTPUT, "", graph.leading(bad).cpu()))


def note_loss(step: Step, value: float, arguments: Sequence[Tensor]) -> None:
    """Note a loss that is not finite, while the model's output is still alive."""
    _note_outputs(step, [each.live_output() for each in step.chain])
    if step.earlier is None:
        _note_outputs(step, arguments)
    step.marks.append(Mark(LOSS, "NaN" if math.isnan(value) else "infinite"))


def note_use_of_loss(step: Step, gradient: Tensor) -> None:
    """Note whether the program trains on the step's loss, which is not finite. A discarded loss is no evidence."""
    step.is_loss_used = bool((gradient.isfinite() & (gradient != 0)).any())
    if not step.is_loss_used and not any(each.is_forward_nan for each in step.chain):
        step.marks.clear()


def note_forward_pass(step: Step, node: graph.Node) -> None:
    """Note whether the forward pass, which ends in `node`, had made a NaN already."""
    if step.is_forward_nan:
        return
    if step.may_overflow and _is_loss_finite():  # the loss leaves out whatever NaN the output has
        return
    output = step.live_output()
    if output is None:
        step.is_forward_nan = graph.ends_in_nan(node)
    else:
        _note_outputs(step, [output])


def _is_loss_finite() -> bool:
    loss = _differentiated()
    return loss is not None and compat.has_values(loss) and bool(loss.isfinite().all())


def is_loss_nan() -> bool:
    loss = _differentiated()
    return loss is not None and compat.has_values(loss) and bool(loss.isnan().any())


def note_gradient(step: Step, mark: Mark, node: graph.Node) -> None:
    """Note a gradient that is not finite. The nodes ahead of `node` still hold what they have saved."""
    is_first = all(each.kind == OUTPUT or each.bad is None for each in step.marks)
    if is_first and step.trace is None:
        if mark.kind == AT_OUTPUT:
            note_graph(step, node)
            mark = mark._replace(suspected_ops=_in_the_loss(node))
        elif mark.kind == IN_AN_OP:
            step.trace = graph.Trace(mark.op, graph.nearest_weight(node), "after", [])
    step.marks.append(mark)


def note_graph(step: Step, node: graph.Node) -> None:
    step.weights = [weakref.ref(weight) for weight in graph.weights_of(node)]
    step.trace = graph.trace(node)


def _differentiated() -> Tensor | None:
    """Return the tensor that `backward` was called on. A GPU's pass runs in a thread that cannot tell."""
    for frame in frames():
        if frame.f_code is Tensor.backward.__code__:
            tensor: Tensor = frame.f_locals["self"]
            return tensor
    return None


def root_of_backward() -> graph.Node | None:
    tensor = _differentiated()
    return None if tensor is None else tensor.grad_fn


def has_an_infinite_scale(gradient: Tensor) -> bool:
    """Return True if the loss was multiplied to infinity, which spoils every value of the gradient alike."""
    loss = _differentiated()
    if loss is None or loss.grad_fn is None or graph.op_of(loss.grad_fn) != "mul" or not compat.has_values(loss):
        return False
    return bool(loss.isinf().all()) and gradient.numel() > 1 and not gradient.isfinite().any()


def _in_the_loss(output: graph.Node) -> str:
    """Return the ops that can make a NaN between the model's output and the tensor that `backward` was called on."""
    root = root_of_backward()
    if root is None:
        return ""
    later = [node for node, _ in graph.walk(root) if compat.sequence_number(node) > compat.sequence_number(output)]
    suspects = [node for node in later if "Loss" in node.name()]
    if not suspects:
        suspects = [node for node in later if graph.is_risky(node)]
    names = dict.fromkeys(map(graph.op_of, suspects))
    return " or ".join(list(names)[:3])


def readable(pairs: Iterable[tuple[Tensor, Tensor | None]]) -> list[tuple[Tensor, Tensor]]:
    """Return the weights whose paired tensor can be read on this rank, each with that tensor's values."""
    found = []
    for weight, tensor in pairs:
        if tensor is None:
            continue
        if type(tensor) is not Tensor or tensor.layout is not torch.strided:
            tensor = compat.stored_values(tensor)
            if not compat.has_values(tensor):
                continue
        # On a GPU this runs for each weight at each step, so a plain tensor is asked only whether its memory is there.
        if tensor.untyped_storage().nbytes() and tensor.numel():
            found.append((weight, tensor))
    return found


def norms_by_device(tensors: Iterable[Tensor]) -> dict[torch.device, list[Tensor]]:
    """Return the norms of the tensors, as a few float32 vectors on each device. It waits for nothing."""
    groups = collections.defaultdict(list)
    for tensor in tensors:
        groups[tensor.device, tensor.dtype].append(tensor)
    norms = collections.defaultdict(list)
    for (device, _), group in groups.items():
        norms[device].append(torch.stack(compat.norms(group)).detach().float())
    return norms


def first_spoiled(pairs: Sequence[tuple[Tensor, Tensor]]) -> Tensor | None:
    """Return the first weight whose paired values are not finite. If there is none, it waits once for each dtype."""
    norms = norms_by_device(values for _, values in pairs)
    if all(math.isfinite(vector.sum().item()) for vectors in norms.values() for vector in vectors):
        return None
    return next((weight for weight, values in pairs if not values.isfinite().all()), None)


def finding_for(step: Step, is_late: bool, may_have_stepped: bool, spoiled: Tensor | None) -> Finding:
    """Return the finding of a step that is at fault.

    `is_late` means that the loop has gone on since, and `may_have_stepped` that the weights may have changed.
    `spoiled` is a weight whose gradient is not finite.
    """
    marks = [mark for each in step.chain for mark in each.marks]
    what = _what_is_spoiled(marks)
    batch = find_batch(step.all_sketches, step.yielded, step.newest)
    place = None if batch is None else place_of(batch, step.chain[0].sketches)
    layer, op, origin = _origin(step, marks, spoiled)
    base = Finding(CHECK, level="warning", layer=layer, origin=origin, at=None if is_late else current_line())
    if CHECK not in step.reporter.options.enforce:
        base = amend(base, help=(_STOP,))
    general = _no_samples_fault(step, may_have_stepped, what)
    if general is not None:
        return _of_the_run(amend(base, origin=None), step, place, what, general)
    if op in _ADVICE:
        base = amend(base, help=(_ADVICE[op], *base.help))
    reason = step.trace.reason if step.trace else None
    entries = None if place is None else _entries(step, marks, place)
    if place is not None and entries and are_few(place.batch, entries):
        problem = f"{reason}: it makes {what}" if reason else f"makes {what}"
        return about(amend(base, problem=problem), place, entries)
    if reason:
        detail = f"a sample {reason}"
    elif entries:
        detail = f"{len(entries)} of its samples are affected"
    elif place is not None and None in place.rows:
        detail = "the model's input does not show which sample each of its rows is"
    else:
        detail = "no one sample stands out"
    if op not in _ADVICE:
        base = amend(base, help=(f"if the loss had been rising, {_DIVERGED}", *base.help))
    return about(amend(base, problem=f"this batch makes {what}", details=(detail,)), place)


def _what_is_spoiled(marks: list[Mark]) -> str:
    for mark in marks:
        if mark.kind == LOSS:
            return f"the loss {mark.op or 'NaN or infinite'}"
    if any(mark.kind == OUTPUT for mark in marks):
        return "the model's output NaN or infinite"
    return "the gradient NaN or infinite"


def _of_the_run(
    base: Finding, step: Step, place: Place | None, what: str, general: tuple[str, tuple[str, ...], str]
) -> Finding:
    """Return the finding of a fault that began before this batch."""
    outlier = _recent_outlier(step)
    if outlier is None:
        problem, details, advice = general
        return about(amend(base, problem=problem, details=details, help=(advice, *base.help), blame="nothing"), place)
    earlier, entry, field, size = outlier
    problem = f"has a value of magnitude {size:.3g}, an outlier; the run then diverged, which makes {what}"
    advice = "look for a fill value or a wrong unit, and mask or scale it"
    return about(amend(base, problem=problem, field=field, help=(advice, *base.help)), earlier, [entry])


def _entries(step: Step, marks: list[Mark], place: Place) -> list[int] | None:
    """Return the samples behind the marks: by the rows of the model's input, or else by the batch's own record."""
    entries = entries_in(place, _bad_rows(step, marks, len(place.rows)))
    has_a_reason = step.trace is not None and step.trace.reason is not None
    if entries is None and marks and not has_a_reason:
        return _not_finite_on_record(place.batch)
    return entries


def _bad_rows(step: Step, marks: list[Mark], size: int) -> list[int] | None:
    """Return rows of the call, from the best evidence that has not spread over them all, as it does in batch norm."""
    inner = step.trace.bad if step.trace else []
    outputs = [mark.bad for mark in marks if mark.kind == OUTPUT]
    gradients = [mark.bad for mark in marks if mark.kind != OUTPUT]
    # The output has its rows in the caller's order, whatever the model does inside.
    masks = inner if step.trace and step.trace.reason else [*outputs, *inner, *gradients]
    choices = [rows_of(mask, size) for mask in masks if mask is not None]
    telling = [rows for rows in choices if rows]
    for rows in telling:
        if len(rows) < size:
            return rows
    if telling:
        return telling[0]
    return [0] if size == 1 and marks else None


def _not_finite_on_record(batch: Batch) -> list[int] | None:
    """Return the samples that hold NaN or infinity in a field that was finite in the batches before."""
    earlier = [field for each in batch.earlier() for field in each.fields]
    rows: set[int] = set()
    for field in batch.fields:
        bad = _not_finite_in(field)
        before = [each for each in earlier if each.path == field.path]
        if bad is None or not before or any(_not_finite_in(each) is not None for each in before):
            continue
        if field.single is not None:
            rows.add(field.path[field.single])
        elif field.shape[:1] == (batch.size,) and (batch.stacked or field.shape[1:2] != (batch.size,)):
            rows.update(bad.reshape(len(bad), -1).any(1).nonzero().flatten().tolist())
    return entries_of(batch, sorted(rows)) if rows else None


def _not_finite_in(field: Field) -> Tensor | None:
    """Return where the field's sketch is not finite, or None if that is nowhere."""
    if field.sketch is None or field.sketch.values is None or not field.sketch.dtype.is_floating_point:
        return None
    bad = ~field.sketch.values.cpu().isfinite()
    return bad if bad.any() else None


def _origin(step: Step, marks: list[Mark], spoiled: Tensor | None) -> tuple[str | None, str | None, str]:
    """Return the layer where it began, the op, and both in words."""
    model = step.chain[0].module()
    layer, spoken = ("the model", "the model") if model is None else name_of(model)
    first = marks[0] if marks else None
    if step.trace is not None:
        own = step.module()
        is_a_gradient = any(mark.kind == IN_AN_OP and mark.op == step.trace.op for mark in marks[:1])
        return _traced_origin(step.trace, is_a_gradient, (layer, spoken) if own is None else name_of(own))
    if first is None:
        owner = owner_of(spoiled)
        if owner is not None:
            layer, spoken = name_of(owner)
        return layer, None, f"it shows in the gradient of {spoken}"
    if first.kind == IN_AN_OP:
        return layer, first.op, f"it begins in the gradient of {first.op}, in {spoken}"
    in_the_loss = any(mark.kind == LOSS for mark in marks) and len(step.chain) > 1 and first.kind != OUTPUT
    if in_the_loss or (first.kind == AT_OUTPUT and not step.is_forward_nan):
        probably = f", probably in {first.suspected_ops}" if first.suspected_ops else ""
        return layer, first.suspected_ops, f"it begins in the loss{probably}; the output of {spoken} is finite"
    direction = "backward" if first.kind == AT_INPUT else "forward"
    return layer, None, f"it begins in the {direction} pass of {spoken}"


def _traced_origin(trace: graph.Trace, is_a_gradient: bool, called: tuple[str, str]) -> tuple[str, str | None, str]:
    """The same from a trace. `called` names the guarded module, for an op that has no layer near it."""
    owner = None if trace.weight is None else owner_of(trace.weight)
    layer, spoken = called if owner is None else name_of(owner)
    op = f"the gradient of {trace.op}" if is_a_gradient else trace.op
    if trace.relation == "in the input of":
        return layer, None, f"it is already in the input of {op or spoken}"
    near = f"in {spoken}" if owner is None else f"{trace.relation} {spoken}"
    if op is None:
        return layer, None, f"it begins {near}"
    return layer, trace.op, f"it begins in {op}, {near}"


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


def _no_samples_fault(step: Step, may_have_stepped: bool, what: str) -> tuple[str, tuple[str, ...], str] | None:
    """Return the problem, its details and the advice, if the run has diverged or its weights were spoiled before."""
    weights = [] if may_have_stepped else readable((weight, weight.detach()) for weight in _weights_of(step))
    growing = [each.reporter.growth for each in step.chain if each.reporter.growth.was_growing(each.number)]
    spoiled = first_spoiled([(weight, values) for weight, values in weights if not values.isneginf().any()])
    is_huge = spoiled is None and any(_HUGE < values.abs().max() < torch.inf for _, values in weights)
    if growing or is_huge:
        problem = f"the run has diverged, which makes {what}; no sample of this batch is at fault"
        jump = next((each.jump for each in growing if each.jump is not None), None)
        batch = None if jump is None else find_batch(jump.all_sketches, jump.yielded, jump.newest)
        if batch is None or batch.samples is None:
            return problem, (), _DIVERGED
        samples = batch.samples
        detail = f"it grew at once in epoch {samples.epoch}, batch {samples.number}, of samples {brief(samples.keys)}"
        return problem, (detail,), f"look for a huge value in that batch, as scan shows; or {_DIVERGED}"
    if spoiled is None:
        return None
    owner = owner_of(spoiled)
    name = name_of(owner)[1] if owner is not None else "the model"
    problem = f"the weights of {name} are not finite, which makes {what}; no sample of this batch is at fault"
    return problem, (), f"an earlier step, another rank or the checkpoint has spoiled them; if a step, {_DIVERGED}"


def _weights_of(step: Step) -> list[Tensor]:
    """Return the weights of the step's graph, or else those of its model."""
    weights = [reference() for reference in step.weights]
    usable = [weight for weight in weights if weight is not None and compat.has_values(weight)]
    model = step.chain[0].module()
    if not usable and model is not None:
        usable = [weight for weight in weights_of(model) if not torch.nn.parameter.is_lazy(weight)]
    return [weight for weight in usable if weight.is_floating_point() and not weight.is_meta]
