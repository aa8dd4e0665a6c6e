"""Advice about images that keeps their values. It goes by what the file says about itself, where that is known."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._core.faults import Fault
from .._core.foreign import may_fail
from . import contents
from .hints import fits

_DEPTHS = {"I;16": "16-bit", "I;16B": "16-bit", "I;16L": "16-bit", "I": "16-bit or 32-bit", "F": "32-bit float"}
_KINDS = {1: "grayscale", 2: "grayscale with alpha", 4: "RGBA or CMYK"}
_CONVERT = 'open it with Image.open(path).convert("RGB")'
_AS_STORED = "read it with np.array(Image.open(path)), which gives the values as they are stored"


def advise_on_the_image(fault: Fault) -> None:
    """Add the help line for an image with other channels than the rest, or one that its reader has changed."""
    if fault.got is None or fault.aspect not in ("shape", "dtype", "values"):
        return
    path, mode = fault.finding.file, None
    if path is not None and contents.is_image(path):
        with may_fail(), contents.open_image(path) as image:  # Pillow may be missing, and the file damaged
            mode = image.mode
            if what := _what_the_reader_changed(fault, image):
                fault.amend(blame="nothing", help=(f"the file is sound: {what}; {_AS_STORED}",))
                return
    channels = _channels_instead_of_three(fault)
    if channels in _KINDS and mode != "RGB":
        fault.amend(help=(_colour_advice(channels, mode, fault.got.dtype or ""), *fault.finding.help))


def _what_the_reader_changed(fault: Fault, image: Any) -> str | None:
    """Words for a file whose stored values are right, and are wrong once they are turned into 8-bit colours."""
    if image.mode in _DEPTHS:
        what = f"it is a {_DEPTHS[image.mode]} image, and was read with 8 bits"
    elif image.mode == "P":
        what = "it is a palette image, and its colours were read in place of its indices"
    elif image.mode == "1":
        what = "it is a 1-bit image, and its ones were read as 255"
    else:
        return None
    if fault.aspect == "shape":
        return what if image.mode == "P" and _has_colours_instead_of_one_channel(fault) else None
    if fault.violates is None:
        return None
    stored = np.asarray(image)
    if fault.violates(stored):
        return None
    as_read = stored // 256 if image.mode in _DEPTHS else np.asarray(image.convert("RGB"))
    return what if fault.violates(as_read) else None


def _has_colours_instead_of_one_channel(fault: Fault) -> bool:
    got, wanted = _shapes(fault)
    if len(got) != 3:
        return False
    for shape, usual in ((got, wanted), (got[::-1], wanted[::-1])):  # channels first, then last
        if shape[0] in (3, 4) and (fits(shape[1:], usual) or (usual[:1] == (1,) and fits(shape[1:], usual[1:]))):
            return True
    return False


def _channels_instead_of_three(fault: Fault) -> int | None:
    got, wanted = _shapes(fault)
    if fault.aspect != "shape" or len(wanted) != 3 or "..." in wanted:
        return None
    for shape, usual in ((got, wanted), (got[::-1], wanted[::-1])):  # channels first, then last
        if usual[0] != 3:
            continue
        if fits(shape, usual[1:]):
            return 1
        if shape and fits(shape[1:], usual[1:]):
            return shape[0]
    return None


def _shapes(fault: Fault) -> tuple[tuple[int, ...], tuple[int | str, ...]]:
    got = fault.got.shape if fault.got is not None else None
    return got or (), fault.wanted_shape or ()


def _colour_advice(channels: int, mode: str | None, dtype: str) -> str:
    """`mode` is Pillow's for the file, or None if there is no image file to go by."""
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
    advice = f"this image is {'RGBA' if mode == 'RGBA' else _KINDS[channels]}, not RGB: {_CONVERT}"
    if channels != 1:
        return f"{advice}. That drops any alpha channel, so first paste a transparent image on a background"
    if mode is None:
        return f"{advice} if it has 8 bits. That would clip a 16-bit or float image: rescale it, and repeat its channel"
    return advice
