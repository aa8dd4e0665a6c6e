"""The kind `Boxes`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..._core.errors import SchemaError
from ..._core.fields import FieldPath, field_name
from ..._core.options import suggestion
from ..._core.text import brief, shape_text
from .base import Field, Kind, Problem
from .boxes_inside import MOST_BOXES, BoxesInside
from .image import declared_images
from .reading import Numbers, height_and_width, numbers_in, shape_of, undeclared_images

NUMBERS_OF_A_BOX = {"xyxy": 4, "xywh": 4, "cxcywh": 4, "xywhr": 5, "cxcywhr": 5, "xyxyxyxy": 8}
LABEL_NAMES = ("labels", "label", "class_labels", "classes", "category_id", "category_ids", "category", "cls")

_UPRIGHT = ("xyxy", "xywh", "cxcywh")
_NAMES_IN_ALBUMENTATIONS = {
    "pascal_voc": ("xyxy", False),
    "coco": ("xywh", False),
    "yolo": ("cxcywh", True),
    "albumentations": ("xyxy", True),
}
_MOST_OUTSIDE = 0.1  # of the image's side
_ROUNDING = 0.02  # of the image's side
_GREATEST_FRACTION = 1 + _MOST_OUTSIDE
_MANY_BOXES = 6
_SMALLEST_SIDE = 16

Size = tuple[float, float]  # height and width


class Boxes(Kind):
    """The bounding boxes of one image, a row for each.

    `normalized` says that they are fractions of the image. By default they are pixels, but "cxcywh" may be either, as
    YOLO and DETR take fractions. `labels=False` says that no field beside the boxes holds a label for each.
    """

    def __init__(
        self, format: Any = "xyxy", *, normalized: bool | None = None, labels: bool = True, shape: Any = None
    ) -> None:
        super().__init__(shape)
        name = _name_of(format)
        if name in _NAMES_IN_ALBUMENTATIONS:
            name, is_normalized = _NAMES_IN_ALBUMENTATIONS[name]
            if normalized is None and is_normalized:
                normalized = True
        if name not in NUMBERS_OF_A_BOX:
            known = (*NUMBERS_OF_A_BOX, *_NAMES_IN_ALBUMENTATIONS)
            hint = suggestion(name, known)
            raise SchemaError(f"{brief(format)} is not a format of boxes{hint} (the formats are {', '.join(known)})")
        if normalized is not None and not isinstance(normalized, bool):
            raise SchemaError(f"normalized must be True or False, and is {brief(normalized)}")
        if not isinstance(labels, bool):
            raise SchemaError(f"labels must be True or False, and is {brief(labels)}")
        self.format = name
        self.normalized = normalized
        self.labels = labels

    def shape_errors(self, field: Field) -> Iterator[Problem]:
        shape = shape_of(field.value)
        width = NUMBERS_OF_A_BOX[self.format]
        if shape is None or shape[:1] == (0,):
            return
        has_too_many_axes = len(shape) > 2 and self.shape is None
        if shape[-1:] != (width,) or has_too_many_axes:
            yield Problem(
                f"has shape {shape_text(shape)}, expected [N, {width}] for boxes as {self.format}", topic="shape"
            )

    def errors(self, field: Field) -> Iterator[Problem]:
        own_format = getattr(field.value, "format", None)
        if own_format is not None and _name_of(own_format) != self.format:
            text = f"has boxes that carry the format {brief(_name_of(own_format))}, expected {self.format}"
            yield Problem(
                text, "convert them with ConvertBoundingBoxFormat, or declare the format that they have", "own format"
            )
            return
        boxes = self._rows_of(field)
        if boxes is None:
            return
        labels = self._labels_of(field)
        if labels and len(boxes) not in labels.values() and self._must_match_its_labels(field):
            path, number = next(iter(labels.items()))
            yield Problem(
                f"has another count of boxes than of labels: {len(boxes):,}, and {number:,} in {field_name(path)}",
                "where a crop or a filter drops a box, drop its label too. If these are no labels, pass labels=False",
                topic="another count than the labels",
            )
        if len(boxes):
            yield from self._misplaced(field, boxes, labels)

    def quick_test(self, example: Field) -> Callable[[Any], bool] | None:
        boxes = self._rows_of(example)
        if boxes is None or len(boxes) > MOST_BOXES or self.format not in _UPRIGHT:
            return None
        if not _is_a_list_of_boxes(example.value) or any(self.errors(example)):
            return None
        # The values of each sample decide what its boxes' unit is, and whether two numbers beside them are labels.
        has_an_open_unit = self._may_be_fractions and not self.normalized
        has_an_unclear_neighbour = bool(example.path) and isinstance(example.path[-1], int) and len(boxes) != 2
        if has_an_unclear_neighbour:
            has_an_unclear_neighbour = shape_of(example.fields.get((*example.path[:-1], example.path[-1] + 1))) == (2,)
        if has_an_open_unit or has_an_unclear_neighbour:
            return None
        size = self._size_for(example, boxes)
        if size is None:
            return None
        return BoxesInside(example.value, self.format, *size, _MOST_OUTSIDE)

    def _misplaced(self, field: Field, boxes: Numbers, labels: dict[FieldPath, int]) -> Iterator[Problem]:
        size = self._size_for(field, boxes)
        if _all_fit(boxes, self.format, size, _MOST_OUTSIDE):
            return
        is_real = ~_is_padding(field, boxes, labels)
        has_no_area = is_real & ~_have_area(boxes, self.format)
        is_outside = is_real & (_shares_outside(boxes, self.format, size) > _MOST_OUTSIDE)
        is_not_finite = np.asarray(~np.isfinite(boxes).all(axis=1))
        if is_not_finite.any():
            yield Problem(f"has a box with NaN or infinity: {_rows_text(is_not_finite)}", topic="not finite")
        elif has_no_area.any():
            text = f"has a box with no area as {self.format}: {_rows_text(has_no_area)}"
            usual = "drop such boxes and their labels after a crop, as SanitizeBoundingBoxes does"
            yield Problem(text, self._help(boxes[is_real], size, usual), "no area")
        elif size is not None and is_outside.any():
            image = f"the image, which is {size[1]:g} wide and {size[0]:g} high"
            usual = "resize and crop the boxes with the image, and clip them to it"
            if self.normalized:
                image = "the image, which is from 0 to 1"
                usual = "divide pixels by the image's width and height, or leave out normalized=True"
            text = f"has a box, as {self.format}, more than a tenth of a side outside {image}: {_rows_text(is_outside)}"
            yield Problem(text, self._help(boxes[is_real], size, usual), "outside the image")

    def warnings(self, field: Field) -> Iterator[Problem]:
        boxes = self._rows_of(field)
        if boxes is None or not len(boxes):
            return
        boxes = boxes[~_is_padding(field, boxes, self._labels_of(field))]
        if not boxes.any():
            return
        size = self._size_for(field, boxes)
        if not self._may_be_fractions and _are_fractions(boxes):
            yield Problem(
                "has boxes whose numbers are all fractions up to 1, where pixels are meant",
                f"multiply them by the image's width and height, or declare Boxes({self.format!r}, normalized=True)",
                topic="fractions for pixels",
                needs_most=bool((boxes == boxes.round()).all()),  # [0, 0, 1, 1] stands in for "no box".
            )
            return
        others = self._other_formats(boxes, size)
        if not others:
            return
        # Of many real boxes, some are narrower than their distance from the left or the top.
        have_corners = self.format != "xyxy" and "xyxy" in others and len(boxes) >= _MANY_BOXES
        if have_corners or not _all_fit(boxes, self.format, size, _ROUNDING):
            text = f"has boxes that fit the format {' or '.join(others)} better than {self.format}"
            yield Problem(text, self._conversion_from(others[0]), "another format", needs_most=True)

    def are_fractions(self, boxes: Numbers) -> bool:
        """Return True if these rows are to be read as fractions of the image."""
        if self.normalized:
            return True
        return self._may_be_fractions and _are_fractions(boxes)

    @property
    def _may_be_fractions(self) -> bool:
        if self.normalized is None:
            return self.format == "cxcywh"
        return self.normalized

    def _rows_of(self, field: Field) -> Numbers | None:
        numbers = numbers_in(field.value)
        width = NUMBERS_OF_A_BOX[self.format]
        if numbers is None or numbers.dtype.kind == "c" or (numbers.size and numbers.shape[-1:] != (width,)):
            return None
        return numbers.reshape(-1, width).astype(np.float64)

    def _size_for(self, field: Field, boxes: Numbers) -> Size | None:
        """Return the image's size in the unit of the boxes, or None if it is unknown."""
        if self.are_fractions(boxes):
            return 1, 1
        images = declared_images(field)
        if not images:
            canvas_size = getattr(field.value, "canvas_size", None)
            if canvas_size is not None:
                return canvas_size[0], canvas_size[1]
            images = undeclared_images(field)
        sizes = [size for size in map(height_and_width, images.values()) if size is not None]
        if not sizes or len(sizes) < len(images):
            return None
        heights, widths = zip(*sizes)
        return max(heights), max(widths)

    def _labels_of(self, field: Field) -> dict[FieldPath, int]:
        """Return the length of each field beside the boxes that may hold their labels."""
        if not self.labels or not field.path:
            return {}
        *parent, key = field.path
        paths = [(*parent, name) for name in LABEL_NAMES]
        if isinstance(key, int):
            paths = [(*parent, key + 1)]
        lengths = {path: _length_of_labels(field, path) for path in paths}
        labels = {path: length for path, length in lengths.items() if length is not None}
        if labels and not _is_a_list_of_boxes(field.value):
            return {}
        return labels

    def _must_match_its_labels(self, field: Field) -> bool:
        """Return True if the labels beside the boxes are surely theirs. Those beside `input_ids` are a text's."""
        return (*field.path[:-1], "input_ids") not in field.fields

    def _other_formats(self, boxes: Numbers, size: Size | None) -> list[str]:
        if self.format not in _UPRIGHT:
            return []
        return [name for name in _UPRIGHT if name != self.format and _all_fit(boxes, name, size, _ROUNDING)]

    def _conversion_from(self, name: str) -> str:
        return f"if they are {name}, convert them with torchvision.ops.box_convert(boxes, {name!r}, {self.format!r})"

    def _help(self, boxes: Numbers, size: Size | None, usual: str) -> str:
        others = self._other_formats(boxes, size)
        if not others:
            return usual
        return f"all of its boxes fit {' or '.join(others)}; {self._conversion_from(others[0])}. If not, {usual}"


def _name_of(box_format: Any) -> str:
    """Return the name of a format, which may be a member of torchvision's `BoundingBoxFormat`."""
    return str(getattr(box_format, "name", box_format)).lower()


def _is_a_list_of_boxes(value: Any) -> bool:
    shape = shape_of(value)
    return shape is not None and (len(shape) == 2 or shape == (0,))


def _length_of_labels(field: Field, path: FieldPath) -> int | None:
    """Return how many labels a field holds, or None if it is absent or seems to hold something else."""
    if path not in field.fields:
        names = 0
        while isinstance(field.fields.get((*path, names)), str):
            names += 1
        if not names:
            return None
        return names
    labels = numbers_in(field.fields[path])
    if labels is None or labels.ndim == 0 or path in field.kinds:
        return None
    if path[-1] in ("labels", "class_labels") and labels.ndim <= 2:
        return len(labels)
    if labels.ndim > 1 or (labels.size and labels.dtype.kind not in "iu"):
        return None
    may_be_the_images_size = isinstance(path[-1], int) and len(labels) == 2 and labels.min() >= _SMALLEST_SIDE
    if may_be_the_images_size:
        return None
    return len(labels)


def _is_padding(field: Field, boxes: Numbers, labels: dict[FieldPath, int]) -> Numbers:
    """Return which rows only fill the array up to a fixed length: those of -1 or 0, and those with a negative label.

    A crop makes a row of zeros too, from a box above and left of it. That row keeps its label.
    """
    is_padding = (boxes == -1).all(axis=1)
    is_unused = (boxes == 0).all(axis=1) & (len(boxes) > 1)
    for path in labels:
        numbers = numbers_in(field.fields.get(path))
        if numbers is not None and numbers.shape == is_padding.shape:
            is_padding |= numbers < 0
            is_unused &= numbers == 0
    return np.asarray(is_padding | is_unused)


def _are_fractions(boxes: Numbers) -> bool:
    return bool(np.abs(boxes[:, :4]).max() <= _GREATEST_FRACTION)


def _have_area(boxes: Numbers, box_format: str) -> Numbers:
    if box_format == "xyxyxyxy":
        first, second = boxes[:, 4:6] - boxes[:, 0:2], boxes[:, 6:8] - boxes[:, 2:4]  # the diagonals
        return np.asarray(first[:, 0] * second[:, 1] != first[:, 1] * second[:, 0])
    if box_format == "xyxy":
        return np.asarray((boxes[:, 2:] > boxes[:, :2]).all(axis=1))
    return np.asarray((boxes[:, 2:4] > 0).all(axis=1))


@np.errstate(invalid="ignore")
def _shares_outside(boxes: Numbers, box_format: str, size: Size | None) -> Numbers:
    """Return how far each box is outside the image, as a share of its side.

    The corners of a rotated box rightly stick out, so it is not measured.
    """
    if size is None or box_format not in _UPRIGHT or 0 in size:
        return np.zeros(len(boxes))
    start, end = boxes[:, :2], boxes[:, 2:]
    if box_format == "cxcywh":
        start = start - end / 2
    if box_format != "xyxy":
        end = start + end
    sides = np.array(size[::-1])
    return np.asarray((np.maximum(-start, end - sides) / sides).max(axis=1))


def _all_fit(boxes: Numbers, box_format: str, size: Size | None, share: float) -> bool:
    return bool(_have_area(boxes, box_format).all() and _shares_outside(boxes, box_format, size).max() <= share)


def _rows_text(is_marked: Numbers) -> str:
    rows = np.flatnonzero(is_marked)
    text = f"row {rows[0]} of {len(is_marked):,}"
    if len(rows) > 1:
        text += f", and {len(rows) - 1:,} more"
    return text
