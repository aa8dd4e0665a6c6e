"""What a loader's own collate changes in the meaning of a schema."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from .specs import Array, Keyed, Patches, Spec

_MONAI_COLLATES = ("list_data_collate", "pad_list_data_collate", "PadListDataCollate")


def under_collate(spec: Spec, collate: Any) -> Spec:
    """Return the spec that samples must fit on their way to `collate`, which is None for torch's own."""
    if spec is None or collate is None:
        return spec
    if isinstance(spec, Keyed):
        spec = dataclasses.replace(spec, optional=tuple(key for key, field in spec.fields if _may_be_made(field)))
    if _takes_patches(collate):
        return Patches(spec)
    return spec


def _may_be_made(spec: Spec) -> bool:
    return isinstance(spec, Array) and spec.kind is not None and spec.kind.may_be_made_by_the_collate


def _takes_patches(collate: Any) -> bool:
    """Return True for MONAI's collates, which take each item of a sample that is a list for a sample of its own."""
    while isinstance(collate, functools.partial):
        collate = collate.func
    if not hasattr(collate, "__qualname__"):
        collate = type(collate)
    package = str(getattr(collate, "__module__", "")).partition(".")[0]
    return package == "monai" and collate.__qualname__ in _MONAI_COLLATES
