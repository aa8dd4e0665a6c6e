"""`drift`: a sample that is alone in its batch shows an odd shape only against earlier samples."""

from __future__ import annotations

from collections.abc import Collection

from .._core.faults import Fault
from .._core.fields import FieldPath, Layout
from .mismatch import difference

STEADY = 32

Shapes = dict[FieldPath, tuple[int, ...] | None]


def shapes_of(layout: Layout, declared: Collection[FieldPath]) -> Shapes:
    """The shapes of the fields on which the schema is silent."""
    return {
        path: field_type.shape
        for path, field_type in layout.items()
        if field_type.shape is not None and path not in declared
    }


def drifted(steady: Layout, layout: Layout, declared: Collection[FieldPath]) -> Fault | None:
    before = shapes_of(steady, declared)
    for path, shape in shapes_of(layout, declared).items():
        if before.get(path, shape) != shape:
            fault = difference(path, layout[path], steady[path], "all samples before it")
            fault.amend(check="drift")
            fault.advise('if this axis may vary, name it in a schema, as in "T, 80"')
            fault.entry = 0
            return fault
    return None


class Steadiness:
    """In the main process, which alone sees every worker's samples: has there been just one shape so far?"""

    def __init__(self) -> None:
        self._shapes: Shapes | None = None
        self._samples = 0
        self._varied = False

    @property
    def shapes(self) -> Shapes:
        """The shapes that all batches so far have had. It is empty if there has been none, or they have varied."""
        if self._shapes is None or self._varied:
            return {}
        return self._shapes

    def confirms(self, shapes: Shapes | None, size: int) -> bool:
        """Count one batch, whose `shapes` are None if they are those of its worker's last. True if it drifts."""
        self._samples += size
        if shapes is None or self._varied:
            return False
        if self._shapes is None:
            self._shapes = shapes
        self._varied = any(self._shapes.get(path, shape) != shape for path, shape in shapes.items())
        return self._varied and self._samples > STEADY


class DriftWatch:
    """In a fetcher: the shapes to tell the main process, if they are news, and the fault that it may confirm."""

    def __init__(self, workers: int) -> None:
        self._workers, self._steady_for, self._watching = workers, 0, True
        self._steady: Layout | None = None

    def see(self, size: int, layout: Layout, declared: Collection[FieldPath]) -> tuple[Shapes | None, list[Fault]]:
        if not self._watching:
            return None, []
        self._steady_for += size
        if self._steady is None:
            self._steady = layout
            return shapes_of(layout, declared), []
        if (fault := None if layout is self._steady else drifted(self._steady, layout, declared)) is None:
            return None, []
        self._watching = False
        # Data that varies from the start is not worth a diagnosis, as the main process would not confirm it.
        return shapes_of(layout, declared), [fault] if size == 1 and self._steady_for > STEADY // self._workers else []
