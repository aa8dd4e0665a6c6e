"""Drawing boxes, with their labels, on a picture."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._core.fields import FieldPath
from .._core.text import clean
from .._schema.kinds.boxes import LABEL_NAMES, NUMBERS_OF_A_BOX, Boxes
from .content import Colour, Context, Fields
from .palette import BLACK, WHITE, Legend, class_text, colour_of
from .planes import Array, Size, read

_MOST_BOXES = 300
_MOST_LABELS = 24  # More would hide the picture.


class _Box(NamedTuple):
    """One box, in the pixels of its image."""

    corners: Array  # four rows of x and y
    label: int | str | None
    has_area: bool


def draw_boxes(
    tile: Array, image_size: Size, paths: list[FieldPath], fields: Fields, context: Context
) -> tuple[Array, str, Legend]:
    """Return the tile with the boxes of these fields on it, and a caption and a legend."""
    boxes: list[_Box] = []
    remarks = []
    for path in paths:
        array = read(fields[path])
        box_format, remark = _format_of(path, fields, context)
        if array is None or array.shape[-1] != NUMBERS_OF_A_BOX.get(box_format):
            remarks.append("some boxes cannot be read")
            continue
        rows = array.real.reshape(-1, array.shape[-1]).astype(np.float64)
        scale = np.ones(2)
        if rows.size and _are_fractions(rows, path, context):
            scale = np.array(image_size[::-1], float)
            remark += ", in fractions of the image"
        remarks.append(remark)
        canvas_size = getattr(fields[path], "canvas_size", image_size)
        if tuple(canvas_size) != image_size:
            remarks.append(f"their canvas_size is {tuple(canvas_size)}, and the image's size is {image_size}")
        if len(rows) > _MOST_BOXES:
            remarks.append(f"the first {_MOST_BOXES} of {len(rows):,} are drawn")
        for row, label in zip(rows[:_MOST_BOXES], _labels_of(path, len(rows), fields)):
            corners, has_area = _corners(row, box_format)
            boxes.append(_Box(corners * scale, label, has_area))

    caption = ", ".join([_count_text(len(boxes)), *dict.fromkeys(remarks), *_oddities(boxes, image_size)])
    legend = [_entry(box.label, context.class_names) for box in boxes if box.label is not None]
    return _draw(tile, image_size, boxes, context.class_names), caption, list(dict.fromkeys(legend))[:_MOST_LABELS]


def _are_fractions(rows: Array, path: FieldPath, context: Context) -> bool:
    """Return True if boxes are to be drawn as fractions. Those that are meant as pixels are drawn as pixels."""
    declared = context.declared(path)
    if isinstance(declared, Boxes):
        return declared.are_fractions(rows)
    return context.kinds[path].box_format is None and bool(0 < np.abs(rows).max() <= 1)


def _count_text(number: int) -> str:
    if number == 1:
        return "1 box"
    return f"{number} boxes"


def _format_of(path: FieldPath, fields: Fields, context: Context) -> tuple[str, str]:
    """Return the format in which boxes are drawn, and the words for it."""
    declared = context.kinds[path].box_format
    if declared is not None:
        return declared, f"as {declared}"
    assumed = "xyxy"
    if path[-1:] == ("bbox",) and (*path[:-1], "category_id") in fields:  # as in COCO's annotations
        assumed = "xywh"
    elif (*path[:-1], "class_labels") in fields:  # as from the image processors of transformers
        assumed = "cxcywh"
    return assumed, f"assumed to be {assumed}"


def _corners(row: Array, box_format: str) -> tuple[Array, bool]:
    """Return a box's corners, and whether its width and height are above zero."""
    if box_format == "xyxyxyxy":
        return row.reshape(4, 2), True
    origin, size = row[:2], row[2:4]
    if box_format == "xyxy":
        size = size - origin
    offsets = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * size
    if box_format.startswith("c"):
        offsets = offsets - size / 2
    if box_format.endswith("r"):  # torchvision's angles are in degrees, anticlockwise
        cos, sin = np.cos(math.radians(row[4])), np.sin(math.radians(row[4]))
        offsets = offsets @ np.array([[cos, -sin], [sin, cos]])
    return origin + offsets, bool((size > 0).all())


def _labels_of(path: FieldPath, number: int, fields: Fields) -> list[Any]:
    """Return the label of each box, or None for each if no field beside the boxes has one for each."""
    places = [(*path[:-1], name) for name in LABEL_NAMES]
    is_an_item = bool(path) and isinstance(path[-1], int)
    if is_an_item:
        places.append((*path[:-1], path[-1] + 1))
    for place in places:
        labels = _labels_at(place, fields)
        if len(labels) == number:
            return labels
    if is_an_item and number == 1:  # In a list of lists, each box is a field of its own.
        for name in LABEL_NAMES:
            labels = _labels_at((*path[:-2], name), fields)
            if path[-1] < len(labels):
                return [labels[path[-1]]]
    return [None] * number


def _labels_at(path: FieldPath, fields: Fields) -> list[Any]:
    if isinstance(fields.get(path), str):
        return [fields[path]]
    if path in fields:
        array = read(fields[path])
        if array is None or array.dtype.kind not in "iu" or array.ndim > 1:
            return []
        return list(array.reshape(-1).tolist())
    texts: list[str] = []
    while isinstance(fields.get((*path, len(texts))), str):
        texts.append(fields[(*path, len(texts))])
    return texts


def _oddities(boxes: list[_Box], image_size: Size) -> list[str]:
    """Return words for the boxes that the picture cannot show as they are."""
    finite = [box for box in boxes if np.isfinite(box.corners).all()]
    limits = np.array(image_size[::-1])
    numbers = {
        "with NaN or infinity": len(boxes) - len(finite),
        "with no area": sum(not box.has_area for box in finite),
        "past the image's edge": sum(
            bool((box.corners < -1).any() | (box.corners > limits + 1).any()) for box in finite
        ),
    }
    return [f"{number} {words}" for words, number in numbers.items() if number]


def _entry(label: int | str | None, class_names: Mapping[int, str]) -> tuple[Colour, str]:
    if label is None:
        return colour_of(1), ""
    if isinstance(label, str):
        return colour_of(sum(map(ord, label))), clean(label, 40)
    return colour_of(label), class_text(label, class_names)


def _draw(tile: Array, image_size: Size, boxes: list[_Box], class_names: Mapping[int, str]) -> Array:
    from PIL import Image, ImageDraw

    image = Image.fromarray(tile)
    pen = ImageDraw.Draw(image)
    size = np.array(image.size)
    for box in boxes:
        if not np.isfinite(box.corners).all():
            continue
        corners = (box.corners * size / image_size[::-1]).clip(-4 * size, 4 * size)
        corners = np.where(corners == size, size - 1, corners)  # A side on the image's edge stays in sight.
        points = [(int(x), int(y)) for x, y in corners]
        colour, text = _entry(box.label, class_names)
        pen.line([*points, points[0]], colour, width=2)
        if not text or len(boxes) > _MOST_LABELS:
            continue
        text = text[:16].encode("ascii", "replace").decode()  # Pillow's own font has few other letters.
        _, _, width, height = pen.textbbox((0, 0), text)
        left, top = corners.min(axis=0)
        left = max(0, min(left, image.width - width - 2))
        top = max(0, min(top, image.height) - height - 1)
        pen.rectangle((left, top, left + width + 2, top + height), colour)
        pen.text((left + 1, top - 1), text, _ink_on(colour))
    return np.array(image)


def _ink_on(colour: Colour) -> Colour:
    if np.dot(colour, (0.3, 0.6, 0.1)) > 120:
        return BLACK
    return WHITE
