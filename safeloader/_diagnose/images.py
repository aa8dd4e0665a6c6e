"""Advice about images that keeps their values. It goes by what the file says about itself, where that is known."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.faults import Fault
from .._core.user_code import may_fail
from . import contents
from .hints import Shape, WantedShape, fits
from .outlines import Outline

# By Pillow's mode.
_DEPTHS = {"I;16": "16-bit", "I;16B": "16-bit", "I;16L": "16-bit", "I": "16-bit or 32-bit", "F": "32-bit float"}
_CHANNELS = {"1": 1, "L": 1, "P": 1, "LA": 2, "RGBA": 4, "CMYK": 4} | dict.fromkeys(_DEPTHS, 1)
# By the number of channels.
_KINDS = {1: "grayscale", 2: "grayscale with alpha", 4: "RGBA or CMYK"}

# These move the channels to the front, and keep as many as the image has.
_CONVERTERS = ("ToTensor", "ToTensorV2", "PILToTensor", "ToImage", "to_tensor", "pil_to_tensor", "to_image")

_CONVERT = 'open it with Image.open(path).convert("RGB")'
_AS_STORED = "read it with np.array(Image.open(path)), which gives the values as they are stored"
_EXIF_ORIENTATION = 0x0112
_LAST_UPRIGHT_ORIENTATION = 4  # the higher ones turn a photo by a quarter


def advise_on_the_image(fault: Fault) -> None:
    """Add the help line for an image with other channels than the rest, or one that its reader has changed."""
    if fault.got is None or fault.aspect not in ("shape", "dtype", "values"):
        return

    path = fault.finding.file
    mode = None
    change = None
    if path is not None and contents.is_image(path):
        with may_fail(), contents.open_image(path) as image:  # Pillow may be missing, and the file damaged
            mode = image.mode
            change = _what_the_reader_changed(fault, image)
    if change is not None:
        fault.amend(blame="nothing", help=(f"the file is sound: {change}; {_AS_STORED}",))
        return

    channels = channels_instead_of_three(fault)
    if channels not in _KINDS:
        return
    transform = fault.finding.transform
    if transform is not None and transform not in _CONVERTERS:
        advice = f"{transform} does not give three channels here: mend that step, or give every sample the same steps"
    elif mode != "RGB":
        advice = _colour_advice(channels, mode, fault.got.dtype)
    else:
        return
    fault.amend(help=(advice, *fault.finding.help))


def advise_on_the_mode(fault: Fault, as_read: Outline | None, usual: Sequence[Outline | None]) -> None:
    """Add the help line for an image that Pillow has read in another mode than the others, which are all RGB."""
    mode = _mode_of(as_read)
    if mode in _CHANNELS and set(map(_mode_of, usual)) == {"RGB"}:
        fault.advise(_colour_advice(_CHANNELS[mode], mode, None))


def _mode_of(outline: Outline | None) -> str | None:
    if outline is None or outline.field_types[0].kind != "image":
        return None
    return outline.field_types[0].dtype


def _what_the_reader_changed(fault: Fault, image: Any) -> str | None:
    """Return words for a file whose stored values are right, and are wrong once they are turned into 8-bit colours."""
    if image.mode in _DEPTHS:
        change = f"it is a {_DEPTHS[image.mode]} image, and was read with 8 bits"
    elif image.mode == "P":
        change = "it is a palette image, and its colours were read in place of its indices"
    elif image.mode == "1":
        change = "it is a 1-bit image, and its ones were read as 255"
    else:
        return None

    if _is_caused_by_conversion(fault, image):
        return change
    return None


def _is_caused_by_conversion(fault: Fault, image: Any) -> bool:
    """Return True if the image has the fault as 8-bit colours, and not as it is stored."""
    if fault.aspect == "shape":
        return image.mode == "P" and _has_colours_instead_of_one_channel(fault)
    if fault.violates is None:
        return False

    stored = np.asarray(image)
    if fault.violates(stored):
        return False
    if image.mode in _DEPTHS:
        return fault.violates(stored // 256)
    return fault.violates(np.asarray(image.convert("RGB")))


def _shapes(fault: Fault) -> tuple[Shape, WantedShape]:
    """Return the shape that the field has and the one that it should have. One that is unknown is empty."""
    wanted = fault.wanted_shape or ()
    if fault.got is None or fault.got.shape is None:
        return (), wanted
    return fault.got.shape, wanted


def _with_channels_first(got: Shape, wanted: WantedShape) -> list[tuple[Shape, WantedShape]]:
    """Return both shapes as they are, and reversed for the case that the channels are last."""
    return [(got, wanted), (got[::-1], wanted[::-1])]


def _has_colours_instead_of_one_channel(fault: Fault) -> bool:
    got, wanted = _shapes(fault)
    if len(got) != 3:
        return False
    for shape, usual in _with_channels_first(got, wanted):
        if shape[0] not in (3, 4):
            continue
        sides = shape[1:]
        if fits(sides, usual):
            return True
        if usual[:1] == (1,) and fits(sides, usual[1:]):
            return True
    return False


def channels_instead_of_three(fault: Fault) -> int | None:
    """Return the number of the image's channels, if three are wanted and its sides are right."""
    got, wanted = _shapes(fault)
    if fault.aspect != "shape" or len(wanted) != 3 or "..." in wanted:
        return None
    for shape, usual in _with_channels_first(got, wanted):
        if usual[0] != 3:
            continue
        if fits(shape, usual[1:]):
            return 1
        if fits(shape[1:], usual[1:]):
            return shape[0]
    return None


def _colour_advice(channels: int, mode: str | None, dtype: str | None) -> str:
    """Return how to make an image RGB without loss. `mode` is Pillow's, or None if there is no image file to go by."""
    if mode is None and channels == 1 and dtype in ("uint16", "int16", "int32"):
        mode = "I"
    if mode in _DEPTHS:
        return (
            f"this is a {_DEPTHS[mode]} grayscale image, whose values a conversion to RGB would clip at 255: "
            "read it with np.array(Image.open(path)), rescale it to the range of the others, and repeat its channel"
        )
    if mode == "P":
        return (
            "this is a palette image, whose values are indices: if it is a mask, keep them, and load it as a mask; "
            f"if it is a picture, {_CONVERT}"
        )
    if mode == "CMYK":
        return f"this image is CMYK, not RGB: {_CONVERT}"

    kind = _KINDS[channels]
    if mode == "RGBA":
        kind = "RGBA"
    advice = f"this image is {kind}, not RGB: {_CONVERT}"
    if channels != 1:
        return f"{advice}. That drops any alpha channel, so first paste a transparent image on a background"
    if mode is None:
        return f"{advice} if it has 8 bits. That would clip a 16-bit or float image: rescale it, and repeat its channel"
    return advice


def rotated_photo(fault: Fault) -> str | None:
    """Return the one of the sample's files whose EXIF orientation explains why its sides are swapped."""
    pillow = sys.modules.get("PIL.Image")
    if pillow is None or fault.aspect not in ("shape", "raised", "other"):
        return None

    sizes = {}
    rotated = None
    for path in filter(os.path.isfile, fault.finding.files):
        with may_fail(), pillow.open(path) as photo:  # it need not be an image
            sizes[path] = photo.size
            if _is_turned_by_exif(photo):
                rotated = path
    if rotated is None:
        return None

    # A mask that was drawn on the upright photo has the sides the other way round.
    width, height = sizes[rotated]
    if _has_swapped_sides(fault) or (height, width) in sizes.values():
        return rotated
    return None


def _is_turned_by_exif(photo: Any) -> bool:
    if photo.format not in ("JPEG", "MPO") or photo.width == photo.height:
        return False
    orientation: int = photo.getexif().get(_EXIF_ORIENTATION, 1)
    return orientation > _LAST_UPRIGHT_ORIENTATION


def _has_swapped_sides(fault: Fault) -> bool:
    """Return True if the field has the wanted sizes in another order."""
    got, wanted = _shapes(fault)
    return got != wanted and sorted(map(str, got)) == sorted(map(str, wanted))
