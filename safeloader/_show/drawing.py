"""The drawing stage: which fields of a sample get a picture, and which are drawn over another."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .._core.boundary import Boundary
from .._core.fields import FieldPath
from .._schema.axes import guessed_axes
from .._schema.kinds.mask import Mask
from .boxes import draw_boxes
from .content import Context, Fields, Figure
from .images import Tiles, draw_image
from .masks import OVER_AN_IMAGE, draw_mask
from .palette import NOT_FINITE
from .planes import Array, extent, planes_of, read, side_by_side, size_for
from .plots import LONGEST_TABLE, Plot, draw_lines, draw_spectrogram, draw_waveform

_PICTURES = ("image", "volume", "video")
_PLOTS: dict[str, Callable[[Array, int], Plot]] = {
    "audio": draw_waveform,
    "spectrogram": draw_spectrogram,
    "columns": draw_lines,
}
_MOST_FIGURES = 16  # A sample may be a list of hundreds of frames.


class _Field(NamedTuple):
    """A field whose numbers have been read."""

    path: FieldPath
    kind: str
    array: Array
    axes: str  # empty for a plot


class _Scene(NamedTuple):
    """What one figure holds."""

    field: _Field
    mask: _Field | None = None
    boxes: tuple[FieldPath, ...] = ()
    remark: str = ""


def figures_of(fields: Fields, context: Context, side: int = 192) -> list[Figure]:
    """Return the pictures of one sample. `side` is the longer side of an image, slice or frame, in pixels.

    A field that cannot be drawn gets none. Raises `ImportError` if Pillow is not installed.
    """
    import PIL.Image  # noqa: F401

    return list(_figures(fields, context, side, is_a_thumbnail=False))


def thumbnail_of(fields: Fields, context: Context, side: int) -> bytes | None:
    """Return the sample's first picture as a PNG that fits a square, or None if it has none.

    Raises `ImportError` if Pillow is not installed.
    """
    import PIL.Image  # noqa: F401

    for figure in _figures(fields, context, side, is_a_thumbnail=True):
        return figure.png
    return None


def _figures(fields: Fields, context: Context, side: int, is_a_thumbnail: bool) -> Iterator[Figure]:
    boundary = Boundary()
    scenes = []
    with boundary.around("the choice of pictures"):
        scenes = _scenes(fields, context)
    for scene in scenes[:_MOST_FIGURES]:
        figure = None
        with boundary.around("a picture"), np.errstate(all="ignore"):
            figure = _figure(scene, fields, context, side, is_a_thumbnail)
        if figure is not None:
            yield figure


# What goes together


def _readable_fields(fields: Fields, context: Context) -> list[_Field]:
    readable = []
    for path, value in fields.items():
        kind = context.kinds.get(path)
        if kind is None or kind.name in ("tokens", "boxes"):
            continue
        array = read(value, as_colours=kind.name != "mask")
        if array is None or not array.ndim:
            continue
        if kind.name in _PLOTS:
            if array.size and (kind.name != "columns" or array.size > LONGEST_TABLE):
                readable.append(_Field(path, kind.name, array, ""))
            continue
        axes = kind.axes
        if axes is None or len(axes) != array.ndim:  # An image with a palette has gained its channels.
            axes = guessed_axes(array.shape)
        if axes is None or 0 in extent(array, axes).values():
            continue
        if array.size or kind.name == "mask":  # A mask of instances may have none.
            readable.append(_Field(path, kind.name, array, axes))
    return readable


def _scenes(fields: Fields, context: Context) -> list[_Scene]:
    """Return the pictures with what is drawn over them, then the masks that fit none, and then the plots."""
    readable = _readable_fields(fields, context)
    pictures = [field for field in readable if field.kind in _PICTURES]
    masks: dict[FieldPath, list[_Field]] = {picture.path: [] for picture in pictures}
    lone_masks = []
    for mask in (field for field in readable if field.kind == "mask"):
        for picture in _nearest_first(pictures, mask.path):
            axes = _axes_to_fit(mask, picture)
            if axes is not None:
                masks[picture.path].append(mask._replace(axes=axes))
                break
        else:
            lone_masks.append(_Scene(mask, remark=_misfit(mask, pictures)))

    images = [picture for picture in pictures if picture.kind == "image"]
    boxes: dict[FieldPath, list[FieldPath]] = {picture.path: [] for picture in pictures}
    for path, kind in context.kinds.items():
        if kind.name == "boxes" and path in fields and images:
            boxes[_nearest_first(images, path)[0].path].append(path)

    scenes = []
    for picture in pictures:
        its_boxes = tuple(boxes[picture.path])
        scenes += [_Scene(picture, mask, its_boxes) for mask in masks[picture.path]]
        if not masks[picture.path]:
            scenes.append(_Scene(picture, None, its_boxes))
    return [*scenes, *lone_masks, *(_Scene(field) for field in readable if field.kind in _PLOTS)]


def _nearest_first(pictures: list[_Field], path: FieldPath) -> list[_Field]:
    """Return the pictures in their order, but with those in the same container as a field before the others."""
    return sorted(pictures, key=lambda picture: picture.path[:-1] != path[:-1])


def _axes_to_fit(mask: _Field, picture: _Field) -> str | None:
    """Return the axes with which a mask has the size of a picture, or None if there are none."""
    wanted = extent(picture.array, picture.axes)
    letters = "".join(wanted)
    for axes in (mask.axes, letters, "C" + letters, letters + "C", picture.axes):
        if len(axes) == mask.array.ndim and extent(mask.array, axes) == wanted:
            return axes
    return None


def _misfit(mask: _Field, pictures: list[_Field]) -> str:
    if not pictures:
        return ""
    its_size, other_size = (
        "×".join(map(str, extent(field.array, field.axes).values())) for field in (mask, pictures[0])
    )
    return f"drawn by itself, since it is {its_size} and the {pictures[0].kind} is {other_size}"


# One figure


def _figure(scene: _Scene, fields: Fields, context: Context, side: int, is_a_thumbnail: bool) -> Figure:
    field = scene.field
    paths = [field.path]
    is_bare = field.kind in _PICTURES and scene.mask is None and not scene.boxes
    if is_a_thumbnail and is_bare:  # The page enlarges a small one, which keeps the file small.
        side = min(side, max(extent(field.array, field.axes).values()))
    names = context.column_names(field.path)
    if field.kind == "columns" and field.array.shape[1:] == (len(names),):
        pixels, caption, legend = draw_lines(field.array, side, names)
        tiles = Tiles([pixels], [], [caption], legend)
    elif field.kind in _PLOTS:
        pixels, caption, legend = _PLOTS[field.kind](field.array, side)
        tiles = Tiles([pixels], [], [caption], legend)
    elif field.kind == "mask":
        tiles = _lone_mask(field, context, side)
    else:
        tiles = draw_image(field.array, field.axes, context.normalizations, side)

    plain = tiles.pixels
    if scene.mask is not None:
        tiles = _with_mask(tiles, scene.mask, context)
        paths.append(scene.mask.path)
    if scene.boxes:
        tiles = _with_boxes(tiles, scene, fields, context)
        paths += scene.boxes
    for pixels, flags in zip(tiles.pixels, tiles.not_finite):
        pixels[flags] = NOT_FINITE

    if is_a_thumbnail:
        image = side_by_side(tiles.pixels[:1])
        image.thumbnail((side, side))
    elif scene.mask is not None and len(plain) == 1:  # A mask tints the colours, so the image is also shown bare.
        image = side_by_side(plain + tiles.pixels)
    else:
        image = side_by_side(tiles.pixels)
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=3)
    caption = "; ".join(filter(None, [*tiles.captions, scene.remark]))
    return Figure(tuple(paths), file.getvalue(), caption, tuple(dict.fromkeys(tiles.legend)))


def _ignored(mask: _Field, context: Context) -> int | None:
    declared = context.declared(mask.path)
    if isinstance(declared, Mask):
        return declared.ignore
    return None


def _lone_mask(mask: _Field, context: Context, side: int) -> Tiles:
    planes = planes_of(mask.array, mask.axes)
    black = [np.zeros((*size_for(plane, side), 3), np.uint8) for plane in planes.arrays]
    pixels, caption, legend = draw_mask(black, planes.arrays, context.class_names, 1, _ignored(mask, context))
    return Tiles(pixels, [], [planes.caption, caption], legend)


def _with_mask(tiles: Tiles, mask: _Field, context: Context) -> Tiles:
    planes = planes_of(mask.array, mask.axes).arrays
    if len(planes) == 1:  # The tiles of one plane are its channels.
        planes = planes * len(tiles.pixels)
    pixels, caption, legend = draw_mask(
        tiles.pixels, planes, context.class_names, OVER_AN_IMAGE, _ignored(mask, context)
    )
    return Tiles(pixels, tiles.not_finite, [*tiles.captions, caption], tiles.legend + legend)


def _with_boxes(tiles: Tiles, scene: _Scene, fields: Fields, context: Context) -> Tiles:
    sizes = extent(scene.field.array, scene.field.axes)
    first, caption, legend = draw_boxes(tiles.pixels[0], (sizes["H"], sizes["W"]), list(scene.boxes), fields, context)
    return Tiles([first, *tiles.pixels[1:]], tiles.not_finite, [*tiles.captions, caption], tiles.legend + legend)
