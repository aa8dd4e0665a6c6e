"""`drift`: a sample that is alone in its batch shows an odd shape only against earlier samples.

A fetcher sees only its own batches, so its `DriftWatch` merely proposes the fault. The main process sees those of all
workers, and its `Steadiness` confirms it.
"""

from __future__ import annotations

from collections.abc import Collection

from .._core.faults import Fault
from .._core.fields import FieldPath, FieldType, Layout
from .mismatch import mismatch_fault

_STEADY_SAMPLES = 32  # So many samples of one shape make another shape odd.

Shapes = dict[FieldPath, tuple[int, ...] | None]


def drift_fault(path: FieldPath, got: FieldType, steady: FieldType) -> Fault:
    """Return the fault of the only sample of a batch, whose field is `got` where all before it had `steady`."""
    fault = mismatch_fault(path, got, steady, "all samples before it")
    fault.amend(check="drift")
    fault.advise('if this axis may vary, name it in a schema, as in "T, 80"')
    fault.entry = 0
    return fault


class DriftWatch:
    """Follows the shapes of one fetcher's batches, until they first change."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._samples = 0
        self._first_layout: Layout | None = None
        self._has_varied = False

    def see(self, size: int, layout: Layout, declared: Collection[FieldPath]) -> tuple[Shapes | None, list[Fault]]:
        """Count a batch of `size` samples that all have this layout. The schema speaks for the `declared` fields.

        Return the shapes to tell the main process, or None if they are no news, and the fault that it may confirm.
        """
        if self._has_varied:
            return None, []
        self._samples += size
        first_layout = self._first_layout
        if layout is first_layout:
            return None, []
        shapes = _undeclared_shapes(layout, declared)
        if first_layout is None:
            self._first_layout = layout
            return shapes, []
        path = _first_changed(_undeclared_shapes(first_layout, declared), shapes)
        if path is None:
            return None, []
        self._has_varied = True
        # Data that varies from the start is not worth a diagnosis, as the main process would not confirm it.
        was_steady = self._samples > _STEADY_SAMPLES // self._workers
        if size == 1 and was_steady:
            return shapes, [drift_fault(path, layout[path], first_layout[path])]
        return shapes, []


class Steadiness:
    """Knows, in the main process, whether the samples of all workers have had just one shape so far."""

    def __init__(self) -> None:
        self._first_shapes: Shapes | None = None
        self._samples = 0
        self._has_varied = False

    @property
    def shapes(self) -> Shapes:
        """The shapes that all batches so far have had. It is empty if there has been none, or they have varied."""
        if self._first_shapes is None or self._has_varied:
            return {}
        return self._first_shapes

    def confirms(self, shapes: Shapes | None, size: int) -> bool:
        """Count a batch of `size` samples, and return True if it is the first to differ after a long steady run.

        `shapes` is None if they are those of the same worker's last batch.
        """
        self._samples += size
        if shapes is None or self._has_varied:
            return False
        if self._first_shapes is None:
            self._first_shapes = shapes
        self._has_varied = _first_changed(self._first_shapes, shapes) is not None
        return self._has_varied and self._samples > _STEADY_SAMPLES


def _undeclared_shapes(layout: Layout, declared: Collection[FieldPath]) -> Shapes:
    """Return the shapes of the fields on which the schema is silent."""
    return {
        path: field_type.shape
        for path, field_type in layout.items()
        if field_type.shape is not None and path not in declared
    }


def _first_changed(before: Shapes, now: Shapes) -> FieldPath | None:
    """Return the first field that has another shape than before, or None if there is none."""
    for path, shape in now.items():
        if path in before and before[path] != shape:
            return path
    return None
