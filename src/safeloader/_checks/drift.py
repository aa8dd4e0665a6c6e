"""`drift`: at batch size 1 nothing is stacked, so an odd shape shows only against earlier samples."""

from __future__ import annotations

from collections.abc import Collection

from .._fields import Layout, Path
from .._findings import Fault
from .mismatch import difference

STEADY = 32

Shapes = dict[Path, tuple[int, ...] | None]


def shapes_of(layout: Layout, declared: Collection[Path]) -> Shapes:
    """The shapes of the fields on which the schema is silent."""
    return {path: trait.shape for path, trait in layout.items() if trait.shape is not None and path not in declared}


def drifted(steady: Layout, layout: Layout, declared: Collection[Path]) -> Fault | None:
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

    def confirms(self, shapes: Shapes | None) -> bool:
        """Count one sample, whose `shapes` are None if they are those of its worker's last. True if it drifts."""
        self._samples += 1
        if shapes is None or self._varied:
            return False
        if self._shapes is None:
            self._shapes = shapes
        self._varied = any(self._shapes.get(path, shape) != shape for path, shape in shapes.items())
        return self._varied and self._samples > STEADY
