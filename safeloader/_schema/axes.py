"""What the axes of a picture-like array stand for, written as one letter for each.

H and W are height and width, C is channels, D is the depth of a volume, and T is time.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from .._core.fields import FieldPath
from .specs import Array, Keyed, Patches, Positional, Spec

SMALLEST_SIDE = 4
_MOST_COLOURS = 4
_MOST_BANDS = 16  # An array with more planes than this is rather a volume.

_LETTERS = {
    "h": "H",
    "height": "H",
    "w": "W",
    "width": "W",
    "c": "C",
    "channels": "C",
    "d": "D",
    "depth": "D",
    "t": "T",
    "time": "T",
    "frames": "T",
}


def guessed_axes(shape: tuple[int, ...]) -> str | None:
    """Return the usual meaning of the axes of an image, volume or video of this shape, or None if it is none."""
    if len(shape) == 2:
        axes = "HW"
    elif len(shape) == 3:
        axes = _three_axes(shape)
    elif len(shape) == 4:
        axes = _four_axes(shape)
    else:
        return None
    if min(shape[axes.index("H")], shape[axes.index("W")]) < SMALLEST_SIDE:
        return None
    return axes


def _three_axes(shape: tuple[int, ...]) -> str:
    first, middle, last = shape
    if first <= _MOST_COLOURS:
        return "CHW"
    if last <= _MOST_COLOURS:
        return "HWC"
    if first <= _MOST_BANDS and first < min(middle, last):
        return "CHW"
    if last <= _MOST_BANDS and last < min(first, middle):
        return "HWC"
    return "DHW"


def _four_axes(shape: tuple[int, ...]) -> str:
    if shape[1] in (1, 3):
        return "TCHW"
    if shape[3] == 3:
        return "THWC"
    if shape[0] == 3:
        return "CTHW"
    if shape[3] <= _MOST_COLOURS < shape[0]:
        return "DHWC"
    return "CDHW"


def declared_axes(spec: Array, rank: int) -> str | None:
    """Return the axes of a schema that names height and width. One axis without a known name is the channels."""
    letters = [_LETTERS.get(str(each.name).lower(), "?") for each in spec.spelled_out(rank)]
    spare = "D" if "C" in letters else "C"
    axes = "".join(letters).replace("?", spare)
    is_complete = len(set(axes)) == len(axes) == rank and {"H", "W"} <= set(axes)
    if not is_complete or {"D", "T"} <= set(axes):
        return None
    return axes


def arrays_in(spec: Spec) -> Iterator[Array]:
    """Yield every shape in a schema."""
    if isinstance(spec, Array):
        yield spec
    elif isinstance(spec, Patches):
        yield from arrays_in(spec.each)
    elif isinstance(spec, Positional):
        for field in spec.fields:
            yield from arrays_in(field)
    elif isinstance(spec, Keyed):
        for _, field in spec.fields:
            yield from arrays_in(field)


def spec_at(spec: Spec, path: FieldPath, all_paths: Iterable[FieldPath]) -> Array | None:
    """Return the shape that a schema declares for one of a sample's fields, if any.

    Each row of nested lists is a field, and gets the shape of the whole.
    """
    paths = list(all_paths)
    if isinstance(spec, Patches):
        spec = spec.each
        if path and isinstance(path[0], int) and not isinstance(spec, Positional):
            path = path[1:]
    for depth, key in enumerate(path):
        if isinstance(spec, Array) and depth and isinstance(key, int):
            break
        if isinstance(spec, Keyed):
            spec = dict(spec.fields).get(key)
        elif isinstance(spec, Positional):
            keys: Iterable[object] = range(len(spec.fields))
            if isinstance(key, str):  # The fields of a named tuple are declared in their order.
                keys = dict.fromkeys(each[depth] for each in paths if each[:depth] == path[:depth])
            spec = dict(zip(keys, spec.fields)).get(key)
        else:
            return None
    if isinstance(spec, Array):
        return spec
    return None
