"""The kinds that a field's own class makes certain, with no schema.

The class says what the field is, but not how it goes with the rest of the sample. So these kinds ask less of that.
"""

from __future__ import annotations

import sys
from typing import Any

from ..._core.fields import FieldPath, leaves
from .base import Field, Kind
from .boxes import NUMBERS_OF_A_BOX, Boxes
from .image import Image
from .mask import Mask
from .reading import Shape

_SMALLEST_STRIDE = 4


class UndeclaredMask(Mask):
    """A `tv_tensors.Mask`. It may be made for a model's output, whose size is a whole fraction of the input's."""

    def _has_size_of(self, mask: Shape, image: Shape) -> bool:
        if super()._has_size_of(mask, image):
            return True
        small, large = sorted([mask[-2:], image[-2:]])
        stride = large[0] // max(small[0], 1)
        return stride >= _SMALLEST_STRIDE and large == (stride * small[0], stride * small[1])


class UndeclaredBoxes(Boxes):
    """A `tv_tensors.BoundingBoxes`. The next item of a tuple may be anything, such as the image's id or its caption."""

    def _must_match_its_labels(self, field: Field) -> bool:
        has_a_name = isinstance(field.path[-1], str)
        return has_a_name and super()._must_match_its_labels(field)


def certain_kinds(sample: Any) -> dict[FieldPath, Kind]:
    """Return the kinds of the sample's torchvision `tv_tensors`. No sample has one unless that module is imported."""
    tv_tensors = sys.modules.get("torchvision.tv_tensors")
    if tv_tensors is None:
        return {}
    kinds: dict[FieldPath, Kind] = {}
    for path, value in leaves(sample, bounded=True):
        if isinstance(value, tv_tensors.Image) and value.ndim > 3:  # torchvision allows any leading axes.
            kinds[path] = Image("[...]")
        elif isinstance(value, tv_tensors.Image):
            kinds[path] = Image()
        elif isinstance(value, tv_tensors.Mask):
            kinds[path] = UndeclaredMask()
        elif isinstance(value, tv_tensors.BoundingBoxes) and value.format.name.lower() in NUMBERS_OF_A_BOX:
            kinds[path] = UndeclaredBoxes(value.format)
    return kinds
