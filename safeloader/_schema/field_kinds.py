"""What each field of a sample is, such as an image or its mask.

A kind is certain if it follows from the field's type, or from Hugging Face's names. Otherwise it is guessed from the
field's shape, dtype and name, and then serves only to draw it.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

KindName = Literal["image", "mask", "boxes", "tokens", "audio", "spectrogram", "volume", "video", "columns"]


class FieldKind(NamedTuple):
    """What one field is."""

    name: KindName
    is_certain: bool = False
    box_format: str | None = None  # such as "xyxy"
