"""What each field of a sample is, such as an image or its mask.

A kind is certain if the schema declares it, or if it follows from the field's type or from Hugging Face's names.
Otherwise it is guessed from the field's shape, dtype and name, and then serves only to draw it.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from .._core.arrays import as_numpy
from .._core.fields import FieldPath, family, type_of
from .._core.user_code import may_fail
from .axes import declared_axes, guessed_axes, spec_at
from .kinds.audio import Audio
from .kinds.base import Kind
from .kinds.boxes import Boxes
from .kinds.columns import Columns
from .kinds.image import Image
from .kinds.mask import Mask
from .kinds.tokens import Tokens
from .specs import Array, Spec, family_of

KindName = Literal["image", "mask", "boxes", "tokens", "audio", "spectrogram", "volume", "video", "columns"]


class FieldKind(NamedTuple):
    """What one field is."""

    name: KindName
    is_certain: bool = False
    box_format: str | None = None  # such as "xyxy"; None if the boxes do not declare one
    axes: str | None = None  # of an image, mask, volume or video, such as "CHW": see `axes.py`
    declared: Kind | None = None  # what the schema says that it is


_WORDS: dict[KindName, set[str]] = {  # The first kind that has a word of the field's name is taken.
    "boxes": {"box", "boxes", "bbox", "bboxes"},
    "mask": {"mask", "masks", "seg", "segmentation", "matte", "trimap", "label", "labels"},
    "spectrogram": {"spectrogram", "spec", "mel", "melspec", "logmel", "mfcc", "fbank", "stft"},
    "audio": {"audio", "waveform", "wave", "wav", "speech"},
    "video": {"video", "videos", "clip", "frames"},
    "volume": {"volume", "vol", "ct", "mri", "voxels"},
    "image": {"image", "images", "img", "photo", "picture", "pixels", "depth"},
    "tokens": {"tokens", "token", "ids", "text"},
}
# Fields whose names end so only say which places of another field count, and have no kind.
_COMPANIONS = ("attention_mask", "attn_mask", "padding_mask", "tokens_mask", "pixel_mask", "type_ids", "position_ids")
_MODEL_INPUTS = ("input_ids", "input_values", "input_features")

_FEWEST_TOKENS = 8
_SHORTEST_WAVEFORM = 2000
_MOST_LINES = 16
_MOST_VALUES_OF_A_MASK = 32
_SMALLEST_LONE_MASK = 16  # Tiny images, such as scikit-learn's digits, have few levels of grey too.
_IGNORED_CLASS = 255
_SIDE_LOOKED_AT = 64


class _Field(NamedTuple):
    """A field that holds an array, a list of numbers or a PIL image."""

    path: FieldPath
    value: Any
    shape: tuple[int, ...]
    dtype: str
    declared_axes: str | None = None
    declared_kind: Kind | None = None

    @property
    def name(self) -> str:
        """The last key of its path that is a text. Hugging Face keeps a recording in `["audio"]["array"]`."""
        return next((key for key in reversed(self.path) if isinstance(key, str) and key != "array"), "")

    @property
    def named_as(self) -> KindName | None:
        """The kind that its name speaks of."""
        words = {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", self.name)}
        return next((kind for kind, known in _WORDS.items() if words & known), None)

    @property
    def holds_integers(self) -> bool:
        return family_of(self.dtype) == "int"


def kinds_of(fields: Mapping[FieldPath, Any], spec: Spec = None) -> dict[FieldPath, FieldKind]:
    """Return the kind of each of one sample's leaves that has one. Axes that `spec` names settle a layout."""
    kinds: dict[FieldPath, FieldKind] = {}
    has_a_picture = False
    for field in _array_fields(fields, spec):
        kind = _from_schema(field)
        if kind is None and field.name.endswith(_COMPANIONS):
            continue
        if kind is None:
            kind = _from_type(field)
        if kind is None:
            kind = _from_hugging_face_name(field, fields)
        if kind is None:
            kind = _guess(field, has_a_picture)
        if kind is None:
            continue
        kinds[field.path] = kind._replace(declared=field.declared_kind)
        if kind.name in ("image", "volume", "video"):
            has_a_picture = True
    return kinds


def _array_fields(fields: Mapping[FieldPath, Any], spec: Spec) -> list[_Field]:
    arrays: list[_Field] = []
    for path, value in fields.items():
        if family(value) not in ("tensor", "ndarray", "sequence", "image"):
            continue
        with may_fail():  # An array of the user's may refuse to tell its shape.
            field_type = type_of(value)
            if not field_type.shape or field_type.dtype is None:
                continue
            if field_type.kind == "image":
                arrays.append(_Field(path, value, field_type.shape, "uint8", "HWC"[: len(field_type.shape)]))
            elif family_of(field_type.dtype) is not None:
                arrays.append(_Field(path, value, field_type.shape, field_type.dtype))
    if spec is None:
        return arrays

    for number, field in enumerate(arrays):
        declared = spec_at(spec, field.path, fields)
        if number == 0 and isinstance(spec, Array):  # A lone shape describes the first array.
            declared = spec
        if declared is None:
            continue
        axes = field.declared_axes
        if axes is None:
            axes = declared_axes(declared, len(field.shape))
        arrays[number] = field._replace(declared_axes=axes, declared_kind=declared.kind)
    return arrays


def _from_schema(field: _Field) -> FieldKind | None:
    """Return what a field is declared as. A kind of the user's own is drawn as the one that it derives from."""
    declared = field.declared_kind
    if isinstance(declared, Tokens):
        return FieldKind("tokens", True)
    if isinstance(declared, Audio) and len(field.shape) <= 2:
        return FieldKind("audio", True)
    if isinstance(declared, Columns) and len(field.shape) <= 2:
        return FieldKind("columns", True)
    if isinstance(declared, Boxes) and not hasattr(field.value, "format"):  # A tv_tensor knows better.
        return FieldKind("boxes", True, declared.format)
    axes = _axes_of(field)
    if isinstance(declared, Mask) and axes is not None:
        return FieldKind("mask", True, axes=axes)
    if isinstance(declared, Image) and axes is not None:
        return _picture_kind(field, axes)._replace(is_certain=True)
    return None


def _class_in(package: str, value: Any) -> str | None:
    """Return the name of the value's nearest class that is defined in this package."""
    for cls in type(value).__mro__:
        if cls.__module__.startswith(package):
            return cls.__name__
    return None


def _axes_of(field: _Field) -> str | None:
    if field.declared_axes is not None:
        return field.declared_axes
    return guessed_axes(field.shape)


def _from_type(field: _Field) -> FieldKind | None:
    """Return the kind of one of torchvision's tv_tensors, whose last axes are always height and width."""
    name = _class_in("torchvision.tv_tensors", field.value)
    rank = len(field.shape)
    if name == "BoundingBoxes":
        box_format = getattr(getattr(field.value, "format", None), "name", "").lower()
        return FieldKind("boxes", True, box_format or None)
    if name == "KeyPoints":
        return FieldKind("columns")
    if not 2 <= rank <= 4:
        return None
    axes = "TCHW"[-rank:]
    if name == "Mask":
        return FieldKind("mask", True, axes=axes)
    if name in ("Image", "Video") and rank == 4:
        return FieldKind("video", name == "Video", axes=axes)
    if name == "Image":
        return FieldKind("image", True, axes=axes)
    return None


def _from_hugging_face_name(field: _Field, fields: Mapping[FieldPath, Any]) -> FieldKind | None:
    rank = len(field.shape)
    if field.name.endswith("input_ids") and field.holds_integers:
        return FieldKind("tokens", True)
    if field.name == "labels" and field.holds_integers and field.shape != (1,):
        if any((*field.path[:-1], name) in fields for name in _MODEL_INPUTS):
            return FieldKind("tokens", True)
    if field.name == "input_values" and (rank == 1 or min(field.shape) <= 2):
        return FieldKind("audio", True)
    if field.name in ("input_values", "input_features") and rank == 2:
        return FieldKind("spectrogram", True)
    if field.name.startswith("pixel_values"):
        axes = _axes_of(field)
        if axes in ("CHW", "HWC"):
            return FieldKind("image", True, axes=axes)
        if axes is not None and "T" in axes:
            return FieldKind("video", True, axes=axes)
    return None


def _guess(field: _Field, has_a_picture: bool) -> FieldKind | None:
    """Return the likeliest kind. `has_a_picture` tells whether an earlier field is one."""
    shape, named_as = field.shape, field.named_as
    if named_as == "boxes" and shape[-1] == 4 and len(shape) <= 2:
        return FieldKind("boxes")
    if 0 in shape:
        return None
    if len(shape) == 1:
        return _guess_for_a_row(field)
    if field.declared_axes is None:
        if has_a_picture and named_as is None and shape[1:] == (4,):
            return FieldKind("boxes")
        if named_as == "spectrogram" and len(shape) <= 3:
            return FieldKind("spectrogram")
        if len(shape) == 2 and _has_few_rows(field):
            return _guess_for_a_few_rows(field)

    axes = _axes_of(field)
    if axes is None:
        return None
    if _is_a_mask(field, axes, has_a_picture):
        return FieldKind("mask", axes=axes)
    return _picture_kind(field, axes)


def _guess_for_a_row(field: _Field) -> FieldKind:
    length = field.shape[0]
    if field.named_as == "audio":
        return FieldKind("audio")
    if field.dtype == "int16" or family_of(field.dtype) == "float":
        if length >= _SHORTEST_WAVEFORM and field.named_as is None:
            return FieldKind("audio")
    if field.holds_integers and length >= _FEWEST_TOKENS and field.named_as in ("tokens", None):
        return FieldKind("tokens")
    return FieldKind("columns")


def _has_few_rows(field: _Field) -> bool:
    """Return True for a matrix that is a few long rows or columns, rather than a picture."""
    short, long = sorted(field.shape)
    if guessed_axes(field.shape) is None:
        return True
    if field.named_as in ("image", "mask") or field.dtype == "uint8":
        return False
    return short <= _MOST_LINES and long > 3 * short


def _guess_for_a_few_rows(field: _Field) -> FieldKind:
    short, long = sorted(field.shape)
    if field.named_as == "audio":
        return FieldKind("audio")
    if short <= 2 and long >= _SHORTEST_WAVEFORM and field.dtype != "int64":
        return FieldKind("audio")
    return FieldKind("columns")


def _is_a_mask(field: _Field, axes: str, has_a_picture: bool) -> bool:
    if field.named_as is not None and field.named_as != "mask":
        return False
    if "label" not in field.name.lower() and field.named_as == "mask":
        return True
    with may_fail():  # An array of the user's may refuse to be sliced or read.
        if not has_a_picture and field.named_as is None:
            return _holds_class_numbers(field, axes)
        if field.dtype in ("bool", "int64"):
            return True
        return _looks_like_a_mask(field, axes)
    return False


def _values_and_counts(field: _Field) -> tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]:
    """Return the values in a thinned copy of a field, and how often each occurs."""
    value = field.value
    if family(value) == "image":
        value = np.asarray(value)
    steps = tuple(slice(None, None, max(1, size // _SIDE_LOOKED_AT)) for size in field.shape)
    return np.unique(np.asarray(as_numpy(value[steps])), return_counts=True)


def _holds_class_numbers(field: _Field, axes: str) -> bool:
    """Return True for a plane of small integers, which as an image would be all but black."""
    sizes = dict(zip(axes, field.shape))
    if not field.holds_integers or sizes.get("C", 1) > 1 or min(sizes["H"], sizes["W"]) < _SMALLEST_LONE_MASK:
        return False
    values, _ = _values_and_counts(field)
    classes = values[values != _IGNORED_CLASS]
    return len(classes) > 1 and bool(0 <= classes.min() <= classes.max() < _MOST_VALUES_OF_A_MASK)


def _looks_like_a_mask(field: _Field, axes: str) -> bool:
    """Return True if a few values cover nearly all of it. This tells a mask from a second image, or a depth map."""
    values, counts = _values_and_counts(field)
    if "C" in axes and field.shape[axes.index("C")] > 1:
        return set(values.tolist()) == {0, 1}
    if len(values) <= min(_MOST_VALUES_OF_A_MASK, counts.sum() // 4):
        return True
    return bool(np.sort(counts)[-8:].sum() >= 0.85 * counts.sum())


def _picture_kind(field: _Field, axes: str) -> FieldKind:
    """Return whether it is an image, a volume or a video."""
    is_from_monai = _class_in("monai", field.value) == "MetaTensor"
    if field.declared_axes is None:
        if is_from_monai and len(axes) == 4:
            return FieldKind("volume", True, axes="CDHW")
        if field.named_as == "video":
            axes = axes.replace("D", "T")
        if field.named_as == "volume":
            axes = axes.replace("T", "D")
    if "D" in axes:
        return FieldKind("volume", axes=axes)
    if "T" in axes:
        return FieldKind("video", axes=axes)
    return FieldKind("image", family(field.value) == "image", axes=axes)
