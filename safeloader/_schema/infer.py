"""From a census to the schema that most samples fit."""

from __future__ import annotations

from .._core.census import ANY, Census, FieldCensus
from .._core.fields import ARRAY_KINDS, FieldPath, FieldType
from .specs import REST, Array, Dimension, Instance, Keyed, Positional, Spec, family_of


def spec_of(census: Census, path: FieldPath = (), free: tuple[int, ...] | None = ()) -> Spec:
    """An axis is fixed where it has a usual size. The `free` axes never are; None frees all that vary at all."""
    fields = census.fields
    field = fields.get(path)
    usual = field.usual() if field else None
    if field is None or usual is None:
        return None
    if usual.kind in ("str", "bytes"):
        return Instance(str if usual.kind == "str" else bytes)
    if usual.kind in ARRAY_KINDS:
        return _array(field, usual, free)
    children = [child for child in fields if child and child[:-1] == path]
    if usual.kind == "sequence":
        size = (usual.shape or (ANY,))[0]
        if size in (0, ANY) or (free is None and len(field.axis(1, 0)) > 1):
            return None
        named = [child for child in children if isinstance(child[-1], str)][:size]
        specs = tuple(spec_of(census, child, free) for child in named or [(*path, place) for place in range(size)])
        return Positional(specs) if any(specs) else None
    if not field.keys:
        return None
    enough = field.keys.total() if free is None else field.count * 2 // 3 + 1
    keys = [child[-1] for child in children if fields[child].count >= enough]
    plain = [str(key) if isinstance(key, str) else key for key in keys if isinstance(key, str) or type(key) is int]
    return Keyed(tuple((key, spec_of(census, (*path, key), free)) for key in plain))


def _array(field: FieldCensus, usual: FieldType, free: tuple[int, ...] | None) -> Array:
    dtype, shape = usual.dtype, usual.shape
    if dtype is not None and (family_of(dtype) is None or dtype.startswith(("float8", "float128", "complex32"))):
        dtype = None
    if "number" in field.kinds or "numbers" in field.kinds:
        families = {family_of(name) for name in field.dtypes}
        dtype = families.pop() if len(families) == 1 else None
    if shape is None:
        return Array((REST,), dtype)
    loose = free if free is not None else [axis for axis in range(len(shape)) if len(field.axis(len(shape), axis)) > 1]
    dimensions = (Dimension() if n == ANY or axis in loose else Dimension(None, n, n) for axis, n in enumerate(shape))
    return Array(tuple(dimensions), dtype)
