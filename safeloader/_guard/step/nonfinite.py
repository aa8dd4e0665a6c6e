"""`non-finite-step`: which sample made a loss or gradient NaN or infinite, and where it began."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._checks.bad_rows import bad_rows
from ..._core import history
from ..._core.findings import Finding, amend
from ..._core.history import Batch, Field
from ..._core.text import brief
from .. import compat
from ..modules import weights_of
from ..stack import current_line
from .graph import NanOrigin
from .growth import Growth
from .matching import find_batch, map_rows
from .naming import THE_MODEL, LayerName, about, name_of_field, name_of_module, name_of_owner
from .record import AT_INPUT, AT_OUTPUT, IN_AN_OP, LOSS, OUTPUT, Mark, Step
from .rows import RowMap, find_samples, has_samples_first, own_rows, stand_out

CHECK = "non-finite-step"

_HUGE_WEIGHT = 1e5
_OUTLIER = 1e3  # times the greatest value of any other row
_STOP = f'to stop the run before the optimizer steps, pass enforce="{CHECK}" to guard'
_DIVERGED = "lower the learning rate, warm it up, or clip the gradients"
_IN_THE_INPUT = (
    "look for it in the data, where safeloader.scan(loader) lists the samples that hold it, "
    "and in what the loop does to the batch"
)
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


def non_finite_step(step: Step, is_late: bool, may_have_stepped: bool, reached_weight: Tensor | None) -> Finding:
    """Return the finding of a step that has made its loss or a gradient NaN or infinite.

    `is_late` means that the loop has gone on since, and `may_have_stepped` that the weights may have changed.
    `reached_weight` is a weight whose gradient is not finite.
    """
    marks = [mark for each in step.chain for mark in each.marks]
    effect = _effect(marks)
    batch = find_batch(step.all_sketches, step.yielded, step.newest)
    beginning = _beginning(step, marks, reached_weight)

    finding = Finding(CHECK, level="warning", layer=beginning.layer)
    if not is_late:
        finding = amend(finding, at=current_line())
    if CHECK not in step.reporter.options.enforce:
        finding = amend(finding, help=(_STOP,))

    of_the_run = _fault_of_the_run(finding, step, may_have_stepped, effect)
    if of_the_run is not None:
        of_an_outlier = _fault_of_an_outlier(finding, step, effect)
        if of_an_outlier is not None:
            return of_an_outlier
        return about(amend(of_the_run, blame="nothing"), batch)

    finding = amend(finding, origin=beginning.text)
    row_map = None
    if batch is not None:
        row_map = map_rows(batch, step.chain[0].sketches)
    return _fault_of_the_batch(finding, step, marks, row_map, beginning.op)


def _effect(marks: list[Mark]) -> str:
    """Return the words that follow "makes", such as "the loss NaN"."""
    for mark in marks:
        if mark.kind == LOSS:
            return f"the loss {mark.op or 'NaN or infinite'}"
    if any(mark.kind == OUTPUT for mark in marks):
        return "the model's output NaN or infinite"
    return "the gradient NaN or infinite"


def _with_advice(finding: Finding, advice: str) -> Finding:
    """Return the finding with `advice` as its first help line."""
    return amend(finding, help=(advice, *finding.help))


# A fault of this batch


def _fault_of_the_batch(
    finding: Finding, step: Step, marks: list[Mark], row_map: RowMap | None, op: str | None
) -> Finding:
    """Return the finding with the samples at fault, or else with why none can be named. It began in `op`."""
    if op in _ADVICE:
        finding = _with_advice(finding, _ADVICE[op])
    reason = None
    if step.nan_origin is not None:
        reason = step.nan_origin.reason

    batch = None
    entries = None
    if row_map is not None:
        batch = row_map.batch
        entries = find_samples(row_map, _marked_rows(step, marks, len(row_map.rows)))
        if not entries and marks and not reason:
            entries = _samples_not_finite_on_record(batch) or _samples_that_the_loader_found(batch)
        if entries and stand_out(batch, entries):
            problem = f"makes {_effect(marks)}"
            if reason:
                problem = f"{reason}: it {problem}"
            return about(amend(finding, problem=problem), batch, entries)

    if reason:
        detail = f"a sample {reason}"
    elif entries:
        detail = f"{len(entries)} of its samples are affected"
    elif row_map is not None and None in row_map.rows:
        detail = "the model's input does not show which sample each of its rows is"
    else:
        detail = "no one sample stands out"
    if step.nan_origin is not None and step.nan_origin.relation == "in the input of":
        finding = _with_advice(finding, _IN_THE_INPUT)
    elif op not in _ADVICE:
        finding = _with_advice(finding, f"if the loss had been rising, {_DIVERGED}")
    return about(amend(finding, problem=f"this batch makes {_effect(marks)}", details=(detail,)), batch)


def _marked_rows(step: Step, marks: list[Mark], size: int) -> list[int]:
    """Return rows of the call, from the best evidence that has not spread over them all, as it does in batch norm."""
    choices = [bad_rows(mask, size, "model") for mask in _masks_best_first(step.nan_origin, marks)]
    for rows in choices:
        if rows and len(rows) < size:
            return rows
    has_spread = any(choices)
    is_alone = size == 1 and bool(marks)
    if has_spread or is_alone:
        return list(range(size))
    return []


def _masks_best_first(origin: NanOrigin | None, marks: list[Mark]) -> list[Tensor]:
    """Return where the step's tensors were not finite, the most telling first."""
    inside = []
    if origin is not None:
        inside = origin.bad
        if origin.reason:
            return inside
    # The output has its rows in the caller's order, whatever the model does inside.
    outputs = [mark.bad for mark in marks if mark.kind == OUTPUT]
    gradients = [mark.bad for mark in marks if mark.kind != OUTPUT]
    return [mask for mask in (*outputs, *inside, *gradients) if mask is not None]


def _samples_not_finite_on_record(batch: Batch) -> list[int] | None:
    """Return the samples that hold NaN or infinity in a field that was finite in the batches before."""
    rows: set[int] = set()
    for field in batch.fields:
        bad = _not_finite_in(field)
        if bad is None or not _was_finite_before(batch, field):
            continue
        if field.own_row is not None:
            rows.add(field.own_row)
        elif has_samples_first(batch, field.shape):
            rows.update(bad_rows(bad, batch.sample_count, "default collate") or ())
    return find_samples(own_rows(batch), sorted(rows))


def _samples_that_the_loader_found(batch: Batch) -> list[int]:
    """Return the samples in which the loader has found NaN or infinity, in a field that was finite before.

    The loader has looked at whole samples. So this holds under any collate, as when one sample gives several rows.
    """
    samples = batch.known_samples
    entries = []
    for finding in samples.with_new_nan:
        if samples.keys and finding.index in samples.keys:
            entries.append(samples.keys.index(finding.index))
        elif samples.notes.start is not None and finding.position is not None:
            entries.append(finding.position - samples.notes.start)
    return entries


def _was_finite_before(batch: Batch, field: Field) -> bool:
    earlier = batch.earlier_fields(field.path)
    return bool(earlier) and all(_not_finite_in(each) is None for each in earlier)


def _not_finite_in(field: Field) -> Tensor | None:
    """Return where the field's sketch is not finite, or None if that is nowhere."""
    values = field.sketched_values
    if values is None or not values.is_floating_point():
        return None
    bad = ~values.cpu().isfinite()
    if not bad.any():
        return None
    return bad


# Where it began


class _Beginning(NamedTuple):
    """Where a step stopped being finite, as a finding says it."""

    layer: str
    op: str | None
    text: str


def _beginning(step: Step, marks: list[Mark], reached_weight: Tensor | None) -> _Beginning:
    """Return where it began: by the autograd graph, or else by the first mark, or else by the weight it reached."""
    model = _name_of_called(step.chain[0], THE_MODEL)
    if step.nan_origin is not None:
        return _beginning_in_the_graph(step.nan_origin, marks, _name_of_called(step, model))
    if not marks:
        owner = name_of_owner(reached_weight) or model
        return _Beginning(owner.layer, None, f"it shows in the gradient of {owner.spoken}")

    first = marks[0]
    if first.kind == IN_AN_OP:
        return _Beginning(model.layer, first.op, f"it begins in the gradient of {first.op}, in {model.spoken}")
    has_a_bad_loss_module = step.earlier is not None and any(mark.kind == LOSS for mark in marks)
    is_loss_bad_first = has_a_bad_loss_module and first.kind != OUTPUT
    is_gradient_bad_first = first.kind == AT_OUTPUT and not step.is_forward_nan
    if is_loss_bad_first or is_gradient_bad_first:
        text = "it begins in the loss"
        if first.suspected_ops:
            text += f", probably in {first.suspected_ops}"
        return _Beginning(model.layer, first.suspected_ops, f"{text}; the output of {model.spoken} is finite")
    direction = "backward" if first.kind == AT_INPUT else "forward"
    return _Beginning(model.layer, None, f"it begins in the {direction} pass of {model.spoken}")


def _name_of_called(step: Step, default: LayerName) -> LayerName:
    """Return the name of the step's module, or `default` if that module is gone."""
    module = step.module()
    if module is None:
        return default
    return name_of_module(module)


def _beginning_in_the_graph(origin: NanOrigin, marks: list[Mark], called: LayerName) -> _Beginning:
    """Put the origin into words. `called` names the guarded module, for an op that has no layer near it."""
    owner = name_of_owner(origin.weight)
    name = owner or called
    op = origin.op
    if marks and marks[0].kind == IN_AN_OP and marks[0].op == op:
        op = f"the gradient of {op}"
    if origin.relation == "in the input of":
        return _Beginning(name.layer, None, f"it is already in the input of {op or name.spoken}")
    relation = "in" if owner is None else origin.relation
    if op is None:
        return _Beginning(name.layer, None, f"it begins {relation} {name.spoken}")
    return _Beginning(name.layer, origin.op, f"it begins in {op}, {relation} {name.spoken}")


# A fault that began before this batch


def _fault_of_the_run(finding: Finding, step: Step, may_have_stepped: bool, effect: str) -> Finding | None:
    """Return the finding if the run has diverged, or its weights were not finite before this step. Otherwise None."""
    weights = []
    if not may_have_stepped:
        weights = readable((weight, weight.detach()) for weight in _weights_of(step))
    unmasked = [(weight, values) for weight, values in weights if not values.isneginf().any()]
    bad_weight = first_not_finite(unmasked)
    has_huge_weights = bad_weight is None and any(_HUGE_WEIGHT < each.abs().max() < torch.inf for _, each in weights)
    growing = [each.reporter.growth for each in step.chain if each.reporter.growth.was_growing(each.number)]
    if growing or has_huge_weights:
        return _divergence(finding, growing, effect)
    if bad_weight is None:
        return None
    owner = name_of_owner(bad_weight) or THE_MODEL
    problem = f"the weights of {owner.spoken} are not finite, which makes {effect}; no sample of this batch is at fault"
    advice = f"an earlier step, another rank or the checkpoint has spoiled them; if a step, {_DIVERGED}"
    return _with_advice(amend(finding, problem=problem), advice)


def _divergence(finding: Finding, growing: list[Growth], effect: str) -> Finding:
    """Return the finding of a run that has diverged, with the batch in which it did so at once, if there is one."""
    problem = f"the run has diverged, which makes {effect}; no sample of this batch is at fault"
    finding = amend(finding, problem=problem)
    jump = next((growth.jump for growth in growing if growth.jump is not None), None)
    batch = None
    if jump is not None:
        batch = find_batch(jump.all_sketches, jump.yielded, jump.newest)
    if batch is None or batch.samples is None:
        return _with_advice(finding, _DIVERGED)
    samples = batch.samples
    detail = f"it grew at once in epoch {samples.epoch}, batch {samples.number}, of samples {brief(samples.keys)}"
    advice = f"look for a huge value in that batch, as scan shows; or {_DIVERGED}"
    return _with_advice(amend(finding, details=(detail,)), advice)


def _fault_of_an_outlier(finding: Finding, step: Step, effect: str) -> Finding | None:
    """Return the finding of a recent sample with one huge value. That makes the loss NaN only some steps later."""
    recent = [batch for batch in history.traced.copy() if batch.serial <= step.yielded]
    for batch in reversed(recent):
        for field in batch.fields:
            outlier = _outlier_in(batch, field)
            if outlier is None:
                continue
            row, size = outlier
            entries = find_samples(own_rows(batch), [row])
            if not entries:
                continue
            problem = f"has a value of magnitude {size:.3g}, an outlier; the run then diverged, which makes {effect}"
            finding = amend(finding, problem=problem, field=name_of_field(batch, field))
            advice = "look for a fill value or a wrong unit, and mask or scale it"
            return about(_with_advice(finding, advice), batch, entries)
    return None


def _outlier_in(batch: Batch, field: Field) -> tuple[int, float] | None:
    """Return the row of a field that has a far greater value than any other row, and that value's magnitude."""
    values = field.sketched_values
    if values is None or not values.is_floating_point() or not values.numel():
        return None
    if values.shape[:1] != (batch.size,) or len(values) < 4 or not values.isfinite().all():
        return None
    magnitudes = values.cpu().double().abs().reshape(len(values), -1).amax(1)
    top_two, rows = magnitudes.topk(2)
    greatest, second = top_two.tolist()
    if greatest <= _OUTLIER * max(second, 1):
        return None
    return int(rows[0]), greatest


# Reading weights and their gradients


def _weights_of(step: Step) -> list[Tensor]:
    """Return the weights of the step's graph, or else those of its model."""
    weights = [reference() for reference in step.weights]
    usable = [weight for weight in weights if weight is not None and compat.has_values(weight)]
    model = step.chain[0].module()
    if not usable and model is not None:
        usable = [weight for weight in weights_of(model) if not torch.nn.parameter.is_lazy(weight)]
    return [weight for weight in usable if weight.is_floating_point() and not weight.is_meta]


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


def first_not_finite(pairs: Sequence[tuple[Tensor, Tensor]]) -> Tensor | None:
    """Return the first weight whose paired values are not finite. If there is none, it waits once for each dtype."""
    norms = norms_by_device(values for _, values in pairs)
    if all(math.isfinite(vector.sum().item()) for vectors in norms.values() for vector in vectors):
        return None
    return next((weight for weight, values in pairs if not values.isfinite().all()), None)
