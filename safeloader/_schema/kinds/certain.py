"""The kinds that a field's own class makes certain, with no schema."""

from __future__ import annotations

import sys
from typing import Any

from ..._core.fields import FieldPath, leaves
from .base import Kind
from .boxes import NUMBERS_OF_A_BOX, Boxes
from .image import Image
from .mask import Mask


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
            kinds[path] = Mask()
        elif isinstance(value, tv_tensors.BoundingBoxes) and value.format.name.lower() in NUMBERS_OF_A_BOX:
            kinds[path] = Boxes(value.format)
    return kinds
