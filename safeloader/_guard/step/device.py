"""On a GPU, a bad index ends the process's use of the device, and the error surfaces anywhere.

So the loader's fields are held to each table's limit on the CPU. Only a batch that breaks one costs a wait.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..._core import history
from ..._core.fields import FieldPath
from ..._core.findings import Finding, amend
from ..._core.history import Batch, Field
from ..._core.sketch import INDICES, sketch_of
from .. import compat
from .holders import values_of
from .limits import Limit, Use, use_by
from .matching import Place, find_batch
from .naming import about, name_of
from .ranges import out_of_range
from .record import Step

_MOST_REMAPPED = 4  # a field with more kinds of harmless breach is not this table's
_MOST_TRIES = 66
_RECENT = 4  # the CPU runs ahead of the device
_REFUSALS: dict[str, Callable[[Any], Exception]] = {
    "rows": lambda value: IndexError("index out of range in self"),
    "classes": lambda value: IndexError(f"Target {value} is out of bounds."),
    "probability": lambda value: RuntimeError("all elements of target should be between 0 and 1"),
}


class Precheck:
    """Raises what the CPU would, before a table or a loss runs its kernel on a value that is out of range."""

    def __init__(self) -> None:
        self.limit: Limit | None = None
        self._seen = 0
        self._suspects: dict[int, tuple[Batch, int]] = {}  # by serial, with how many more calls may be on it
        self._harmless: dict[FieldPath, set[float] | None] = {}  # None: any value of that field is
        self._longest = 0.0

    def check(self, module: Any, values: Any, step: Step | None) -> None:
        """Raise if `values`, the arguments that the module's `forward` is about to get, are out of range."""
        use = use_by(module, values)
        if use is None or compat.is_mapped() or compat.is_capturing():
            return
        if type(use.values) is not torch.Tensor:  # it may be fake, or spread over ranks
            return
        is_first = self.limit is None
        self.limit, size = use.limit, use.limit.size or 0
        for batch in history.since(self._seen):
            if self.breaches(batch):
                self._suspects[batch.serial] = batch, _MOST_TRIES
        self._seen = history.yielded
        # Positions are in no field, and there are as many as the input is long. Some models begin at 2.
        length = max(use.values.shape[-2:]) if use.limit.kind == "rows" else 0
        is_long = length + 2 > size and length > self._longest
        if not (is_first or is_long or self._suspects):
            return
        given = use.values.detach().cpu()
        bad = use.limit.breaches(given)
        if bad.any():
            raise _REFUSALS[use.limit.kind](given[bad][0].item())
        self._longest = max(self._longest, length if length <= size else torch.inf)
        if self._suspects:
            sketches = step.all_sketches if step else []
            self._learn(find_batch([sketch_of(given), *sketches], self._seen, None))

    def breaches(self, batch: Batch) -> dict[FieldPath, set[float]]:
        """The values of each field that are out of range, unless they have proved harmless."""
        assert self.limit is not None
        found = {}
        for field in batch.fields:
            harmless, values = self._harmless.get(field.path, set()), values_of(field)
            if harmless is None or values is None or not self._may_feed(values):
                continue
            if news := set(values[self.limit.breaches(values)].unique().tolist()) - harmless:
                found[field.path] = news
        return found

    def _may_feed(self, values: torch.Tensor) -> bool:
        assert self.limit is not None
        return self.limit.kind == "probability" or values.dtype in (*INDICES, torch.uint8)

    def _learn(self, current: Batch | None) -> None:
        """The real argument was in range, so the loop remaps these values, or their field goes elsewhere."""
        done = current.serial if current else 0
        spent = [batch for batch, tries in self._suspects.values() if batch.serial == done or tries <= 1]
        for path, values in (item for batch in spent for item in self.breaches(batch).items()):
            values |= self._harmless.get(path) or set()
            self._harmless[path] = values if len(values) <= _MOST_REMAPPED else None
        self._suspects = {
            serial: (batch, tries - 1)
            for serial, (batch, tries) in self._suspects.items()
            if serial > done and tries > 1 and self.breaches(batch)
        }


def is_poisoned(error: BaseException) -> bool:
    return "device-side assert" in str(error)


def after_an_assert(base: Finding, step: Step | None, prechecks: list[tuple[Any, Precheck]]) -> Finding:
    """From what was kept on the CPU alone."""
    batches = list(history.traced)[::-1]
    ahead = bool(batches) and batches[0].samples is not None and batches[0].samples.loader.is_ahead
    doubt = "the device can no longer be read, so this rests on the batch as the loader yielded it"
    for batch in batches[:_RECENT][::-1]:
        place = Place(batch, range(batch.size or 1))
        for use, names in _suspects(batch, step, prechecks):
            if finding := out_of_range(use, place, *names):
                return amend(finding, details=(*finding.details, doubt))
    finding = amend(
        base,
        problem="a kernel has failed an assertion, in this batch or shortly before; no label or index is out of range",
        help=("run again with CUDA_LAUNCH_BLOCKING=1, or on the CPU, to see the op that fails",),
    )
    return about(finding, Place(batches[0], ()) if batches and not ahead else None)


def _suspects(batch: Batch, step: Step | None, prechecks: list[tuple[Any, Precheck]]) -> list[tuple[Use, Any]]:
    fields = {field.path: values for field in batch.fields if (values := values_of(field)) is not None}
    uses = [
        (Use(precheck.limit, fields[path]), name_of(module))
        for module, precheck in prechecks
        if precheck.limit is not None
        for path in precheck.breaches(batch)
        if precheck.limit.kind != "probability"
    ]
    module, shape = (step.chain[0].module(), step.chain[0].output_shape) if step else (None, None)
    if module is not None and shape is not None and len(shape) > 1:  # a loss that is no guarded module
        limit = Limit("classes", shape[1] if len(shape) > 3 else shape[-1], -100)
        names = type(module).__name__, f"the output of {type(module).__name__}"
        uses += [
            (Use(limit, fields[each.path]), names) for each in batch.fields if _are_labels(each, batch, limit, shape)
        ]
    return uses


def _are_labels(field: Field, batch: Batch, limit: Limit, output: torch.Size) -> bool:
    """One for each of the output's rows, and in range in every earlier batch."""
    values = values_of(field)
    if values is None or values.dtype not in (*INDICES, torch.uint8):
        return False
    earlier = [values_of(each) for other in batch.earlier() for each in other.fields if each.path == field.path]
    fits = len(field.shape) == len(output) - 1 and bool(earlier or "label" in str(field.path) or len(batch.fields) == 2)
    return fits and not any(each is not None and limit.breaches(each).any() for each in earlier)
