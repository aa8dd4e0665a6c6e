"""Which sample of a step stands out from the others, by its gradient or by its values."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._core.history import Batch, Field
from ..step.naming import name_of_field
from ..step.rows import find_samples, has_samples_first, own_rows
from .scored import Floats, ScoredStep

_GAP = 10  # times the next row
_FEWEST_ROWS = 3  # one of two rows is often ten times the other


class Standout(NamedTuple):
    """A sample that stands out, and the fact that shows it."""

    entry: int | None  # None if its row is not proven
    fact: str
    field: str | None = None


def find_standout(step: ScoredStep, batch: Batch) -> Standout | None:
    """Return the one sample that stands out in the step, if there is one."""
    if step.norms is None:
        return None
    row = _row_far_above(step.norms)
    if row is not None:
        second, first = np.sort(step.norms)[-2:]
        fact = f"its row of the gradient has the norm {first:.3g}, and no other row has more than {second:.3g}"
        return Standout(step.entries[row], fact)

    # Cross-entropy and Huber bound each row's gradient. Then the sample must be at that bound, and hold a huge value.
    rows_at_the_bound = np.flatnonzero(step.norms >= step.norms.max() / 2).tolist()
    suspects = {step.entries[row] for row in rows_at_the_bound}
    outliers = [_outlier_in(batch, field) for field in batch.fields]
    found = [outlier for outlier in outliers if outlier is not None]
    if len({outlier.entry for outlier in found}) == 1 and found[0].entry in suspects:
        return found[0]
    return None


def _outlier_in(batch: Batch, field: Field) -> Standout | None:
    """Return the sample whose values in this field are far greater than those of any other."""
    values = field.sketched_values
    if values is None or not values.is_floating_point() or not values.numel():
        return None
    if field.single is not None or not has_samples_first(batch, field.shape) or len(values) != batch.size:
        return None
    magnitudes = values.cpu().double().abs().reshape(len(values), -1).amax(1).numpy()
    row = _row_far_above(magnitudes)
    if row is None:
        return None
    second, first = np.sort(magnitudes)[-2:]
    entries = find_samples(own_rows(batch), [row])
    if not entries or second == 0:  # a field that is mostly 0, such as a rare label, has no usual size
        return None
    fact = f"it has a value of magnitude {first:.3g}, where the other samples have about {second:.3g} at most"
    return Standout(entries[0], fact, name_of_field(batch, field))


def _row_far_above(values: Floats) -> int | None:
    """Return the row whose value is far above every other."""
    if len(values) < _FEWEST_ROWS or not np.isfinite(values).all():
        return None
    second, first = np.sort(values)[-2:]
    if first <= _GAP * second:
        return None
    return int(values.argmax())
