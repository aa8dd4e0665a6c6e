"""On a GPU, a bad index ends the process's use of the device, and the error surfaces anywhere.

So the loader's fields are held to each table's limit on the CPU. Only a batch that breaks one costs a wait.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import history
from ..._core.fields import FieldPath
from ..._core.findings import Finding, amend, with_detail
from ..._core.history import Batch, Field
from ..._core.sketch import INDICES, sketch_of
from .. import compat
from .limits import Limit, LimitedInput, limited_input_of
from .matching import find_batch
from .naming import LayerName, about, name_of_module
from .ranges import earlier_values, kept_values, range_finding
from .record import Step

_MOST_REMAPPED = 4  # a field with more kinds of harmless breach is not this table's
_MOST_TRIES = 66
_RECENT = 4  # batches by which the CPU may run ahead of the device
_LABEL_DTYPES = (*INDICES, torch.uint8)
_USUAL_IGNORE_INDEX = -100


class Precheck:
    """Raises what the CPU would, before one table or loss runs its kernel on a value that is out of range."""

    def __init__(self) -> None:
        self.limit: Limit | None = None  # as of the last call
        self._seen = 0  # the serial number of the last batch that was held to it
        self._suspects: dict[Batch, int] = {}  # those that breach it, each with how many more calls may be on it
        self._harmless: dict[FieldPath, set[float] | None] = {}  # None: any value of that field is
        self._longest = 0.0  # of the inputs that have been read and found in range

    def check(self, module: nn.Module, arguments: Sequence[Any], step: Step | None) -> None:
        """Raise if the `arguments` that the module's `forward` is about to get are out of range."""
        limited = limited_input_of(module, arguments)  # `limits.refused_input` reads this variable in the traceback
        if limited is None or compat.is_mapped() or compat.is_capturing():
            return
        if type(limited.values) is not Tensor:  # it may be fake, or spread over ranks
            return
        limit = limited.limit
        assert limit.size is not None
        is_first_call = self.limit is None
        self.limit = limit
        for batch in history.since(self._seen):
            if self.breaches(batch):
                self._suspects[batch] = _MOST_TRIES
        self._seen = history.yielded

        # Positions are in no field, and there are as many as the input is long. Some models begin at 2.
        length = max(limited.values.shape[-2:]) if limit.kind == "rows" else 0
        may_be_too_long = length + 2 > limit.size and length > self._longest
        if not (is_first_call or may_be_too_long or self._suspects):
            return

        given = limited.values.detach().cpu()
        bad = limit.breaches(given)
        if bad.any():
            raise _error_of_the_cpu(limit, given[bad][0].item())
        if length > limit.size:  # then its values are no positions, and no length matters
            self._longest = math.inf
        else:
            self._longest = max(self._longest, length)
        if self._suspects:
            self._clear_suspects(given, step)

    def breaches(self, batch: Batch) -> dict[FieldPath, set[float]]:
        """Return the values of each field that are out of range, unless they have proved harmless."""
        assert self.limit is not None
        found = {}
        for field in batch.fields:
            harmless = self._harmless.get(field.path, set())
            values = kept_values(field)
            if harmless is None or values is None:
                continue
            if self.limit.kind != "probability" and values.dtype not in _LABEL_DTYPES:
                continue
            outside = set(values[self.limit.breaches(values)].unique().tolist()) - harmless
            if outside:
                found[field.path] = outside
        return found

    def _clear_suspects(self, given: Tensor, step: Step | None) -> None:
        """Learn from an argument that was in range: the loop remaps its batch's breaches, or they go elsewhere."""
        sketches = [sketch_of(given)]
        if step is not None:
            sketches += step.all_sketches
        current = find_batch(sketches, self._seen, None)
        for batch, tries in self._suspects.items():
            if batch is current or tries <= 1:
                self._note_harmless(batch)

        remaining = {}
        for batch, tries in self._suspects.items():
            is_still_to_come = current is None or batch.serial > current.serial
            if is_still_to_come and tries > 1 and self.breaches(batch):
                remaining[batch] = tries - 1
        self._suspects = remaining

    def _note_harmless(self, batch: Batch) -> None:
        for path, values in self.breaches(batch).items():
            values.update(self._harmless.get(path) or ())
            self._harmless[path] = values if len(values) <= _MOST_REMAPPED else None


def _error_of_the_cpu(limit: Limit, value: float) -> Exception:
    """Return the exception that torch's CPU kernel raises for this value."""
    if limit.kind == "rows":
        return IndexError("index out of range in self")
    if limit.kind == "classes":
        return IndexError(f"Target {value} is out of bounds.")
    return RuntimeError("all elements of target should be between 0 and 1")


def is_device_assert(error: BaseException) -> bool:
    """Return True if a kernel has failed an assertion, after which no tensor on its device can be read."""
    return "device-side assert" in str(error)


def after_an_assert(finding: Finding, step: Step | None, prechecks: list[tuple[nn.Module, Precheck]]) -> Finding:
    """Return the finding of a kernel's failed assertion, from what was kept on the CPU alone."""
    recent = list(history.traced)[-_RECENT:]
    for batch in recent:
        for limited, name in _inputs_that_may_breach(batch, step, prechecks):
            of_a_range = range_finding(limited, batch, name)
            if of_a_range is not None:
                doubt = "the device can no longer be read, so this rests on the batch as the loader yielded it"
                return with_detail(of_a_range, doubt)
    finding = amend(
        finding,
        problem="a kernel has failed an assertion, in this batch or shortly before; no label or index is out of range",
        help=("run again with CUDA_LAUNCH_BLOCKING=1, or on the CPU, to see the op that fails",),
    )
    if not recent or recent[-1].may_be_prefetched:
        return about(finding, None)
    return about(finding, recent[-1])


def _inputs_that_may_breach(
    batch: Batch, step: Step | None, prechecks: list[tuple[nn.Module, Precheck]]
) -> Iterator[tuple[LimitedInput, LayerName]]:
    """Yield the fields of a batch that a table or a loss may have been given, each with the name of that layer."""
    for module, precheck in prechecks:
        if precheck.limit is None or precheck.limit.kind == "probability":
            continue
        breaches = precheck.breaches(batch)
        for field in batch.fields:
            values = kept_values(field)
            if values is not None and field.path in breaches:
                yield LimitedInput(precheck.limit, values), name_of_module(module)
    if step is not None:
        yield from _labels_for_the_output(batch, step.chain[0])


def _labels_for_the_output(batch: Batch, step: Step) -> Iterator[tuple[LimitedInput, LayerName]]:
    """Yield the fields that may be labels for the model's output. This serves for a loss that is no guarded module."""
    model = step.module()
    shape = step.output_shape
    if model is None or shape is None or len(shape) < 2:
        return
    is_an_image = len(shape) > 3
    limit = Limit("classes", shape[1] if is_an_image else shape[-1], _USUAL_IGNORE_INDEX)
    name = LayerName(type(model).__name__, f"the output of {type(model).__name__}")
    for field in batch.fields:
        values = kept_values(field)
        if values is None or values.dtype not in _LABEL_DTYPES or len(field.shape) != len(shape) - 1:
            continue
        if _has_held_labels(batch, field, limit):
            yield LimitedInput(limit, values), name


def _has_held_labels(batch: Batch, field: Field, limit: Limit) -> bool:
    """Return True if the field was in range in all earlier batches, or, in the first, is plainly that of the labels."""
    if batch.earlier_fields(field.path):
        return not any(limit.breaches(values).any() for values in earlier_values(batch, field))
    return "label" in str(field.path) or len(batch.fields) == 2
