"""The kind `Mask`."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._core.errors import SchemaError
from ..._core.fields import field_name
from ..._core.text import brief, shape_text
from ..axes import guessed_axes
from ..specs import Array
from .base import Field, Kind, Problem
from .borders import interpolation_in
from .image import declared_images
from .reading import Numbers, Shape, numbers_in, shape_of, undeclared_images

_EXAMPLE = "Mask(classes=21, ignore=255)"
_WHITE = 255
_USUAL_CLASSES = 64  # If the classes are unknown, a higher level is taken for that of a soft mask.
_SMALLEST_REGION = 0.002  # of the mask
_NEAREST = (
    "resize and rotate a mask with nearest: interpolation=InterpolationMode.NEAREST in torchvision, "
    'Image.NEAREST in Pillow, cv2.INTER_NEAREST in OpenCV, mode="nearest" in MONAI'
)


class Mask(Kind):
    """A class for each pixel or voxel, from 0 to `classes - 1` or `ignore`. It may also be one-hot, binary or soft."""

    def __init__(self, classes: int | None = None, ignore: int | None = None, *, shape: Any = None) -> None:
        super().__init__(shape)
        if isinstance(classes, str):
            raise SchemaError('the first argument of Mask is the number of classes: write Mask(21, shape="H×W")')
        if classes is not None:
            classes = _whole_number(classes, "classes")
            if classes < 1:
                raise SchemaError(f"classes must be at least 1, as in {_EXAMPLE}, and is {classes}")
        if ignore is not None:
            ignore = _whole_number(ignore, "ignore")
        self.classes = classes
        self.ignore = ignore

    def limits(self, declared: Array) -> Array:
        if self.classes is None:
            return declared
        last = max(self.classes - 1, 1)  # One class is a binary mask.
        ranges: list[tuple[float, float]] = [(0, last)]
        if self.ignore is not None and not 0 <= self.ignore <= last:
            ranges.append((self.ignore, self.ignore))
        if declared.ranges:
            shared = [(max(lo, start), min(hi, end)) for lo, hi in ranges for start, end in declared.ranges]
            ranges = [(lo, hi) for lo, hi in shared if lo <= hi]
        if not ranges:
            raise SchemaError(f"none of the classes of {self!r} is in {declared.ranges_text}")
        return dataclasses.replace(declared, ranges=tuple(ranges))

    def help_with_range(self, refused: Numbers) -> str:
        values = np.unique(refused)
        if self.classes is None or not np.isfinite(values).all():
            return ""
        if len(values) > 2 and (self.ignore is not None or values[-1] == _WHITE):
            return f"interpolation makes values between two classes, and beside an ignored border; {_NEAREST}"
        if values.tolist() == [self.classes]:
            return f"classes count from 0, so the last of {self.classes} is {self.classes - 1}; the background is one"
        if values.tolist() == [_WHITE] and self.classes <= 2:
            return "for a binary mask that is saved as 0 and 255, use mask > 0; if 255 is ignored, pass ignore=255"
        if len(values) == 1 and self.ignore is None and (values[0] == _WHITE or values[0] < 0):
            return f"if the loss ignores these pixels, pass ignore={values[0]:g} to Mask"
        return ""

    def shape_errors(self, field: Field) -> Iterator[Problem]:
        shape = shape_of(field.value)
        if shape is None or shape[:1] == (0,):  # It holds the masks of no instances.
            return
        if len(shape) < 2:
            yield Problem(
                f"has shape {shape_text(shape)}, which is no mask's shape", "a mask has a height and a width", "shape"
            )
            return
        images = declared_images(field)
        if not images:
            images = undeclared_images(field)
        if not images or any(self._has_size_of(shape, image) for image in images.values()):
            return
        path, image = next(iter(images.items()))
        yield Problem(
            f"has a mask of shape {shape_text(shape)}, another size than its image {field_name(path)}, "
            f"which is {shape_text(image)}",
            "Resize, crop and pad both alike. Pillow and OpenCV take (width, height), and torch (height, width)",
            topic="another size than its image",
        )

    def _has_size_of(self, mask: Shape, image: Shape) -> bool:
        """Return True if the sizes agree, whichever end of each shape holds the channels."""
        axes = guessed_axes(image)
        if mask == image or axes is None:
            return True
        if axes == guessed_axes(mask) == "DHW" and self.classes not in (mask[0], mask[-1]):
            return False
        plane = (image[axes.index("H")], image[axes.index("W")])
        sizes = {tuple(size for size, axis in zip(image, axes) if axis != "C")}
        if axes == "DHW":  # It may be an image with many bands.
            sizes |= {image[1:], image[:2]}
        if len(image) == 4:  # A volume with three channels or slices has the shape of a video.
            sizes.add(image[1:])
        if "T" in axes or len(mask) == 2:
            sizes.add(plane)
        if "T" in axes and mask[-2:] == plane:
            return True
        return not sizes.isdisjoint({mask, mask[1:], mask[:-1]})

    def warnings(self, field: Field) -> Iterator[Problem]:
        mask = numbers_in(field.value)
        if mask is None or mask.ndim < 2 or not mask.size or mask.dtype.kind not in "iuf":
            return
        if not np.isfinite(mask).all():
            return
        if self.classes is None and not self._may_hold_classes(mask):
            return
        if mask.dtype.kind == "f":
            mask = mask.astype(np.float32, copy=False)
            if self._greatest_class(mask) < 1.5:  # Cubic interpolation takes a soft mask a little past 1.
                yield from self._divided_classes(mask)
                return
            is_whole = np.abs(mask - mask.round()) < 1e-3
            if not is_whole.all():
                yield from self._fractions(mask, is_whole)
                return
        if mask.max() <= 1:
            return
        signs = interpolation_in(mask)
        if signs is not None:
            text = (
                f"has a mask in which {signs.classes} classes occur in thin lines along the borders between "
                "lower and higher ones, as after interpolation"
            )
            yield Problem(text, _NEAREST, "interpolated", needs_most=not signs.is_beyond_chance)

    def _may_hold_classes(self, mask: Numbers) -> bool:
        """Return False for a map of depths or of segments, and for a soft mask from 0 to 255."""
        greatest = self._greatest_class(mask)
        if greatest != _WHITE:
            return greatest < _WHITE
        return _is_solid(mask, (mask > 0) & (mask < _WHITE), share=0.1)

    def _greatest_class(self, mask: Numbers) -> float:
        if self.ignore is None:
            return float(mask.max())
        return float(mask.max(where=mask != self.ignore, initial=0))

    def _fractions(self, mask: Numbers, is_whole: Numbers) -> Iterator[Problem]:
        fractions = mask.size - int(is_whole.sum())
        if self.classes is None:
            # Depths and weights are often wrapped as a mask, to be transformed as one. They have no regions of classes,
            # or only that of the value at which they are cut off.
            _, areas = np.unique(mask[is_whole].round(), return_counts=True)
            if (areas >= _SMALLEST_REGION * mask.size).sum() < 2:
                return
            is_in_a_class = is_whole & (mask > 0.5)
            if fractions > 2 * is_in_a_class.sum() or not _is_solid(mask.round(3), is_in_a_class):
                return
        text = f"has a mask in which {fractions:,} values lie between class numbers, as after interpolation"
        yield Problem(text, _NEAREST, "interpolated")

    def _divided_classes(self, mask: Numbers) -> Iterator[Problem]:
        is_a_fraction = (mask > 0) & (mask < 1)  # A 1 may have been 255, which marks pixels that are ignored.
        levels = mask[is_a_fraction] * 255
        if not levels.size:
            return
        greatest = round(float(levels.max()))
        classes = _USUAL_CLASSES
        if self.classes is not None:
            classes = max(self.classes, 2)
        is_a_class = (np.abs(levels - levels.round()) < 0.05) & (levels > 0.5)
        if greatest >= classes or is_a_class.mean() < 0.5:
            return
        is_solid = _is_solid(mask, is_a_fraction)
        if not is_solid and (mask == 1).any():  # It is the soft edge of a binary mask.
            return
        yield Problem(
            f"has a mask whose values look like class numbers divided by 255, up to {greatest}/255",
            "ToTensor divides a mask by 255 too. Use PILToTensor, tv_tensors.Mask or torch.as_tensor(np.array(mask))",
            topic="divided by 255",
            needs_most=not is_solid,
        )


def _whole_number(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise SchemaError(f"{name} must be a whole number, as in {_EXAMPLE}, and is {brief(value)}")
    return operator.index(value)


def _is_solid(mask: Numbers, is_chosen: Numbers, share: float = 0.4) -> bool:
    """Return True if this `share` of the chosen pixels forms regions of one value, rather than lines or slopes."""
    is_inside = is_chosen
    for axis in np.argsort(mask.shape, kind="stable")[-2:]:
        is_inside = is_inside & (mask == np.roll(mask, 1, axis))
    return bool(is_inside.sum() >= max(share * is_chosen.sum(), 4))
