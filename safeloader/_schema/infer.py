"""From a census to the schema that most samples fit."""

from __future__ import annotations

from collections.abc import Collection

from .._core.census import ANY, Census, FieldCensus
from .._core.fields import ARRAY_KINDS, FieldPath, FieldType
from .specs import REST, Array, Dimension, Instance, Keyed, Positional, Spec, family_of

_FreeAxes = tuple[int, ...] | None
_DTYPES_WITHOUT_A_WORD = ("float8", "float128", "complex32")  # in the schema language
_RARE = 0.1  # of the samples


def spec_of(census: Census, path: FieldPath = (), free: _FreeAxes = ()) -> Spec:
    """Return the spec that most samples fit in the field at `path`, or None if they agree on nothing.

    An axis is fixed where it has a usual size, unless it is one of the `free` axes. With `free=None` the spec leaves
    open the size of an axis or a sequence that varies at all, and a key unless nearly all samples have it.
    """
    field = census.fields.get(path)
    if field is None:
        return None
    usual = field.usual()
    if usual is None:
        return None
    if usual.kind == "str":
        return Instance(str)
    if usual.kind == "bytes":
        return Instance(bytes)
    if usual.kind in ARRAY_KINDS:
        return Array(_dimensions(field, usual, free), _dtype(field, usual))
    if usual.kind == "sequence":
        return _positional(census, path, usual, free)
    if field.keys:
        return _keyed(census, path, free)
    return None


def _paths_below(census: Census, path: FieldPath) -> list[FieldPath]:
    return [child for child in census.fields if child and child[:-1] == path]


def _positional(census: Census, path: FieldPath, usual: FieldType, free: _FreeAxes) -> Positional | None:
    """Return the spec of a sequence, or None if it has no fixed length or nothing is known of its items."""
    if not usual.shape or usual.shape[0] in (0, ANY):
        return None
    lengths = census.fields[path].axis(1, 0)
    if free is None and len(lengths) > 1:
        return None
    size = usual.shape[0]
    paths = [child for child in _paths_below(census, path) if isinstance(child[-1], str)]  # those of a named tuple
    if not paths:
        paths = [(*path, index) for index in range(size)]
    specs = tuple(spec_of(census, child, free) for child in paths[:size])
    if not any(specs):
        return None
    return Positional(specs)


def _keyed(census: Census, path: FieldPath, free: _FreeAxes) -> Keyed:
    """Return the spec of a mapping or a dataclass, with the keys that enough samples have."""
    field = census.fields[path]
    enough = field.count * 2 // 3 + 1
    if free is None:
        may_lack_it = max(1, int(_RARE * field.count))
        enough = max(enough, field.count - may_lack_it)
    specs = []
    for child in _paths_below(census, path):
        key = child[-1]
        if isinstance(key, str):
            key = str(key)  # It may be an `Attribute`.
        elif type(key) is not int:
            continue  # The schema could not be written as a literal.
        if census.fields[child].count >= enough:
            specs.append((key, spec_of(census, (*path, key), free)))
    return Keyed(tuple(specs))


def _dtype(field: FieldCensus, usual: FieldType) -> str | None:
    """Return the dtype to declare. Numbers that are not in an array get only a family, such as "int"."""
    if "number" in field.kinds or "numbers" in field.kinds:
        families = {family_of(name) for name in field.dtypes}
        if len(families) == 1:
            return families.pop()
        return None
    if usual.dtype is None or family_of(usual.dtype) is None or usual.dtype.startswith(_DTYPES_WITHOUT_A_WORD):
        return None
    return usual.dtype


def _dimensions(field: FieldCensus, usual: FieldType, free: Collection[int] | None) -> tuple[Dimension, ...]:
    if usual.shape is None:
        return (REST,)
    rank = len(usual.shape)
    if free is None:
        free = [axis for axis in range(rank) if len(field.axis(rank, axis)) > 1]
    dimensions = []
    for axis, size in enumerate(usual.shape):
        if size == ANY or axis in free:
            dimensions.append(Dimension())
        else:
            dimensions.append(Dimension(None, size, size))
    return tuple(dimensions)
