"""The structure of a sample: its fields, and what each is apart from its values."""

from __future__ import annotations

import array
import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .text import brief, count, shape_text

MAX_DEPTH = 32
NUMBERS = (int, float, bool, complex, np.number, np.bool_)
ARRAYS = (torch.Tensor, np.ndarray)
ARRAY_KINDS = ("tensor", "ndarray", "number", "numbers")
LONGEST_RECORD = 4  # more numbers than this are an array, and not fields such as those of a box
WIDEST = 512  # a container with more items is rather a table that the sample refers to, such as a vocabulary

_MOST_PER_SAMPLE = 512  # containers and leaves
_COMMON_LEAVES = frozenset({torch.Tensor, np.ndarray, int, float, str})
_EAGER_PACKAGES = ("builtins", "collections", "transformers", "tensordict", "torch_geometric")

FieldPath = tuple[Any, ...]
Children = dict[Any, Any] | None  # None for a leaf
ChildrenOf = Callable[[FieldPath, Any], Children]


class TooDeep(Exception):
    def __init__(self) -> None:
        super().__init__(f"is nested more than {MAX_DEPTH} levels deep, or contains itself")


class Attribute(str):
    """The name of a field that is reached with a dot."""


class FieldType(NamedTuple):
    """One field, values aside. Fields with equal field_types stack."""

    kind: str  # tensor, ndarray, number, numbers (a flat list of them), sequence, mapping, or a class name
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    keys: frozenset[Any] | None = None
    flipped: bool = False  # a negative stride

    def __str__(self) -> str:
        if self.kind in ("tensor", "ndarray"):
            return f"{self.dtype}{shape_text(self.shape or ())}" + (" with a negative stride" if self.flipped else "")
        if self.kind == "image" and self.shape:
            return f"a PIL image (mode {self.dtype}, {self.shape[1]} wide, {self.shape[0]} high)"
        if self.kind in ("numbers", "sequence") and self.shape:
            size, noun = self.shape[0], "number" if self.kind == "numbers" else "item"
            return f"a sequence of {count(size, noun) if isinstance(size, int) else noun + 's'}"  # or of any length
        if self.keys is not None:
            return f"a mapping with keys {brief(sorted(self.keys, key=str))}"
        if self.kind == "number":
            return f"a number ({self.dtype})"
        if self.kind == "None":
            return "None"
        return f"{'an' if self.kind[0] in 'aeiouAEIO' else 'a'} {self.kind}" + (
            f" of shape {shape_text(self.shape)}" if self.shape else ""
        )

    @property
    def with_type(self) -> str:
        return {"tensor": f"a tensor ({self})", "ndarray": f"a NumPy array ({self})"}.get(self.kind) or str(self)


Layout = dict[FieldPath, FieldType]


def field_name(path: FieldPath, root: str = "sample") -> str:
    return root + "".join(f".{key}" if isinstance(key, Attribute) else f"[{brief(key)}]" for key in path)


@functools.lru_cache(maxsize=256)
def dtype_name(dtype: torch.dtype | np.dtype[Any]) -> str:
    return str(dtype).removeprefix("torch.")


def number_dtype(value: Any) -> str:
    """The dtype that the default collate gives a number."""
    if isinstance(value, np.generic):
        return dtype_name(value.dtype)
    if isinstance(value, int):
        return "bool" if isinstance(value, bool) else "int64"
    return "float64" if isinstance(value, float) else "complex128"


def _reads_on_demand(cls: type) -> bool:
    """True for a container whose items may be made or read from disk when asked for, as an `.npz` file's are."""
    owners = (next((base for base in cls.__mro__ if name in vars(base)), object) for name in ("__getitem__", "items"))
    made = issubclass(cls, (memoryview, range, array.array))
    return made or any(owner.__module__.partition(".")[0] not in _EAGER_PACKAGES for owner in owners)


@functools.lru_cache(maxsize=1024)
def _family(cls: type) -> str:
    if issubclass(cls, torch.Tensor):
        return "tensor"
    if issubclass(cls, np.ndarray):
        return "ndarray"
    if issubclass(cls, NUMBERS):
        return "number"
    if issubclass(cls, (str, bytes, bytearray)):
        return "str" if issubclass(cls, str) else "bytes"
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return "namedtuple"
    if issubclass(cls, (Sequence, Mapping)) and _reads_on_demand(cls):
        return "lazy"
    if issubclass(cls, Sequence):
        return "sequence"
    # Graph samples (PyG) behave like mappings without being one.
    if issubclass(cls, Mapping) or all(hasattr(cls, name) for name in ("keys", "to_dict", "__getitem__", "stores")):
        return "mapping"
    if dataclasses.is_dataclass(cls):
        return "dataclass"
    if any(base.__module__ == "PIL.Image" and base.__name__ == "Image" for base in cls.__mro__):
        return "image"
    return "other"


def family(value: Any) -> str:
    """The kind of a value. The checks do not look inside a "lazy" container: see `read_out`."""
    cls: Any = value.__class__ if isinstance(value, Mapping) else type(value)
    return _family(cls)


def is_a_graph(value: Any) -> bool:
    """Its fields are read with `to_dict`: asking a `HeteroData` for a key would add a type of node."""
    return family(value) == "mapping" and not isinstance(value, Mapping)


def named_fields(value: Any) -> dict[Any, Any] | None:
    """The fields of a mapping, named tuple or dataclass."""
    kind = family(value)
    if kind == "mapping":
        return dict(value) if isinstance(value, Mapping) else value.to_dict()
    if kind == "namedtuple":
        return {Attribute(name): item for name, item in zip(value._fields, value)}
    if kind == "dataclass":
        return {Attribute(field.name): getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def is_numbers(value: Any) -> bool:
    """True for a list of numbers. A short tuple of them is rather a sample's fields."""
    if not (isinstance(value, list) or (type(value) is tuple and len(value) > LONGEST_RECORD)) or not value:
        return False
    return isinstance(value[0], NUMBERS) and all(issubclass(cls, NUMBERS) for cls in set(map(type, value)))


def children(value: Any) -> Children:
    """Return what a container holds, by key, or None for a leaf. A list of numbers is one leaf."""
    if type(value) in _COMMON_LEAVES:
        return None
    if family(value) != "sequence":
        return named_fields(value)
    if is_numbers(value):
        return None
    return dict(enumerate(value))


def is_wide(value: Any, widest: int = WIDEST) -> bool:
    """Return True for a mapping or sequence that has too many items to look at, unless something else reads them."""
    return family(value) in ("mapping", "sequence") and len(value) > widest


def is_referred_to(value: Any, widest: int = WIDEST) -> bool:
    """Return True for a wide container that is no array: a vocabulary is one, and a long list of tokens is not."""
    if not is_wide(value, widest):
        return False
    is_an_array = isinstance(value, (list, tuple)) and isinstance(value[0], NUMBERS)
    return not is_an_array


def _all_children(path: FieldPath, value: Any) -> Children:
    return children(value)


def walk(
    value: Any, *, bounded: bool = False, samples: int = 1, children_of: ChildrenOf = _all_children
) -> Iterator[tuple[FieldPath, Any, Children]]:
    """Yield the path, the value and the children of every container and leaf, each container before what it holds.

    The whole walk goes depth first, and raises `TooDeep` for a value that contains itself.

    A `bounded` walk takes a time that does not grow with what a sample only refers to. A wide container counts as
    empty, and the walk ends after a fixed number of items for each of the `samples` that the value holds. So that
    those are the ones that matter, shallow fields come first.

    `children_of` is given the path and value of all but the common leaves, and may prune the walk.
    """
    waiting: collections.deque[tuple[FieldPath, Any]] = collections.deque([((), value)])
    widest = max(WIDEST, samples)
    items_left = _MOST_PER_SAMPLE * samples
    while waiting:
        path, item = waiting.popleft()
        if len(path) > MAX_DEPTH:
            raise TooDeep
        if type(item) in _COMMON_LEAVES:
            yield path, item, None
            continue
        if bounded and items_left <= 0:
            continue
        if bounded and is_wide(item, widest):
            yield path, item, {} if is_referred_to(item, widest) else None
            continue
        inside = children_of(path, item)
        yield path, item, inside
        if not inside:
            continue
        below = [((*path, key), child) for key, child in inside.items()]
        if not bounded:
            waiting.extendleft(reversed(below))
        elif len(path) < MAX_DEPTH:
            waiting.extend(below)
            items_left -= len(below)


def leaves(
    value: Any, *, bounded: bool = False, samples: int = 1, children_of: ChildrenOf = _all_children
) -> Iterator[tuple[FieldPath, Any]]:
    """Yield the path and the value of each leaf that `walk` comes to."""
    for path, item, inside in walk(value, bounded=bounded, samples=samples, children_of=children_of):
        if inside is None:
            yield path, item


def bounded_walk(value: Any, samples: int = 1) -> Iterator[tuple[FieldPath, Any, Children]]:
    return walk(value, bounded=True, samples=samples)


def bounded_leaves(value: Any, samples: int = 1) -> Iterator[tuple[FieldPath, Any]]:
    return leaves(value, bounded=True, samples=samples)


def read_out(value: Any, depth: int = 0) -> Any:
    """A sample with its lazy containers read into plain ones. It is for samples whose collate reads them whole."""
    if depth > MAX_DEPTH or not any(family(leaf) == "lazy" for _, leaf in leaves(value)):
        return value
    if isinstance(value, Mapping):
        return {key: read_out(value[key], depth + 1) for key in value}
    if isinstance(value, Sequence) and not isinstance(value, memoryview):
        items = [read_out(item, depth + 1) for item in value]
        return type(value)(*items) if family(value) == "namedtuple" else tuple(items) if type(value) is tuple else items
    return value


def value_at(sample: Any, path: FieldPath) -> Any:
    for key in path:
        holder = sample.to_dict() if is_a_graph(sample) else sample
        sample = getattr(holder, key) if isinstance(key, Attribute) else holder[key]
    return sample


def type_of(value: Any, inside: dict[Any, Any] | None = None) -> FieldType:
    kind = family(value)
    if kind == "tensor":
        return FieldType(kind, None if value.is_nested else tuple(value.shape), dtype_name(value.dtype))
    if kind == "ndarray":
        return FieldType(kind, value.shape, dtype_name(value.dtype), flipped=min(value.strides, default=0) < 0)
    if kind == "number":
        return FieldType(kind, (), number_dtype(value))
    if kind == "image":
        bands = len(value.getbands())
        return FieldType(
            kind, (value.height, value.width, bands) if bands > 1 else (value.height, value.width), value.mode
        )
    if inside is None and (inside := children(value)) is None:
        if kind == "sequence":
            dtypes = {number_dtype(item) for item in {type(item): item for item in value}.values()}
            return FieldType("numbers", (len(value),), dtypes.pop() if len(dtypes) == 1 else "float64")
        return FieldType("None" if value is None else type(value).__name__ if kind in ("other", "lazy") else kind)
    if kind in ("sequence", "namedtuple"):
        return FieldType("sequence", (len(inside),))
    return FieldType("mapping" if kind == "mapping" else type(value).__name__, keys=frozenset(inside))


def layout_of(sample: Any, *, bounded: bool = False) -> Layout:
    """Return the type of each field. It is `bounded` for a sample of which a custom collate may read only a part."""
    layout = {}
    for path, value, inside in walk(sample, bounded=bounded):
        if bounded and inside is not None and is_wide(value):
            continue
        layout[path] = type_of(value, inside)
    return layout


def bounded_layout_of(sample: Any) -> Layout:
    return layout_of(sample, bounded=True)
