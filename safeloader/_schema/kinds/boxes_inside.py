"""The quick test of upright boxes. For the few boxes of one image, plain Python is several times as fast as NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

MOST_BOXES = 64


class BoxesInside:
    """Tells if all of a field's boxes have an area and lie inside an image of this size, give or take a `margin`."""

    def __init__(self, example: Any, box_format: str, height: float, width: float, margin: float) -> None:
        self._format = box_format
        self._attributes = _attributes_of(example)
        self._bounds = -margin * width, -margin * height, (1 + margin) * width, (1 + margin) * height

    def __call__(self, boxes: Any) -> bool:
        if _attributes_of(boxes) != self._attributes:
            return False
        if isinstance(boxes, (torch.Tensor, np.ndarray)):
            boxes = boxes.tolist()
        least_x, least_y, most_x, most_y = self._bounds
        for left, top, right, bottom in boxes:
            if self._format == "cxcywh":
                left, top = left - right / 2, top - bottom / 2
            if self._format != "xyxy":
                right, bottom = left + right, top + bottom
            if not (least_x < left < right < most_x and least_y < top < bottom < most_y):
                return False
        return True


def _attributes_of(boxes: Any) -> tuple[Any, Any]:
    """Return what torchvision's `BoundingBoxes` carry besides their numbers."""
    return getattr(boxes, "format", None), getattr(boxes, "canvas_size", None)
