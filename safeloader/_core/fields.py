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
    """A sample cannot be walked to its end. The text is the end of a sentence about that sample."""

    def __init__(self) -> None:
        super().__init__(f"is nested more than {MAX_DEPTH} levels deep, or contains itself")


class Attribute(str):
    """The name of a field that is reached with a dot."""


class FieldType(NamedTuple):
    """What a field is, apart from its values. Fields of equal type can be stacked."""

    kind: str  # tensor, ndarray, number, numbers (a flat list of them), sequence, mapping, or a class name
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    keys: frozenset[Any] | None = None
    flipped: bool = False  # a negative stride

    def __str__(self) -> str:
        if self.kind in ("tensor", "ndarray"):
            text = f"{self.dtype}{shape_text(self.shape or ())}"
            if self.flipped:
                text += " with a negative stride"
            return text
        if self.kind == "image" and self.shape:
            return f"a PIL image (mode {self.dtype}, {self.shape[1]} wide, {self.shape[0]} high)"
        if self.kind == "numbers" and self.shape:
            return _sequence_text(self.shape[0], "number")
        if self.kind == "sequence" and self.shape:
            return _sequence_text(self.shape[0], "item")
        if self.keys is not None:
            return f"a mapping with keys {brief(sorted(self.keys, key=str))}"
        if self.kind == "number":
            return f"a number ({self.dtype})"
        if self.kind == "None":
            return "None"
        article = "an" if self.kind[0] in "aeiouAEIO" else "a"
        if self.shape:
            return f"{article} {self.kind} of shape {shape_text(self.shape)}"
        return f"{article} {self.kind}"

    @property
    def with_type(self) -> str:
        """The same words as `str` gives, but which also tell a tensor from a NumPy array."""
        if self.kind == "tensor":
            return f"a tensor ({self})"
        if self.kind == "ndarray":
            return f"a NumPy array ({self})"
        return str(self)


def _sequence_text(size: int | str, noun: str) -> str:
    if isinstance(size, int):
        return f"a sequence of {count(size, noun)}"
    return f"a sequence of {noun}s"  # The samples have no usual length.


Layout = dict[FieldPath, FieldType]  # the type of every container and leaf of one sample


def field_name(path: FieldPath, root: str = "sample") -> str:
    """Return the expression that leads to a field, such as `sample['boxes'][0]`."""
    name = root
    for key in path:
        if isinstance(key, Attribute):
            name += f".{key}"
        else:
            name += f"[{brief(key)}]"
    return name


@functools.lru_cache(maxsize=256)
def dtype_name(dtype: torch.dtype | np.dtype[Any]) -> str:
    """Return a dtype's name, which is the same for torch and NumPy."""
    return str(dtype).removeprefix("torch.")


def number_dtype(value: Any) -> str:
    """Return the dtype that the default collate gives a number."""
    if isinstance(value, np.generic):
        return dtype_name(value.dtype)
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        return "int64"
    if isinstance(value, float):
        return "float64"
    return "complex128"


def _reads_on_demand(cls: type) -> bool:
    """Return True for a container whose items may be made or read when asked for, as an `.npz` file's are."""
    if issubclass(cls, (memoryview, range, array.array)):
        return True
    for method in ("__getitem__", "items"):
        owner = next((base for base in cls.__mro__ if method in vars(base)), object)
        package = owner.__module__.partition(".")[0]
        if package not in _EAGER_PACKAGES:
            return True
    return False


@functools.lru_cache(maxsize=1024)
def _family(cls: type) -> str:
    if issubclass(cls, torch.Tensor):
        return "tensor"
    if issubclass(cls, np.ndarray):
        return "ndarray"
    if issubclass(cls, NUMBERS):
        return "number"
    if issubclass(cls, str):
        return "str"
    if issubclass(cls, (bytes, bytearray)):
        return "bytes"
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
    """Return the kind of a value. The checks do not look inside a "lazy" container: see `read_out`."""
    cls: Any = type(value)
    if isinstance(value, Mapping):
        cls = value.__class__  # A proxy gives the class that it stands for.
    return _family(cls)


def is_a_graph(value: Any) -> bool:
    """Return True for a PyG sample. Read it with `to_dict`: asking a `HeteroData` for a key adds a type of node."""
    return family(value) == "mapping" and not isinstance(value, Mapping)


def named_fields(value: Any) -> dict[Any, Any] | None:
    """Return the fields of a mapping, named tuple or dataclass, or None for anything else."""
    kind = family(value)
    if kind == "mapping":
        if isinstance(value, Mapping):
            return dict(value)
        return value.to_dict()  # type: ignore[no-any-return]
    if kind == "namedtuple":
        return {Attribute(name): item for name, item in zip(value._fields, value)}
    if kind == "dataclass":
        return {Attribute(field.name): getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def is_numbers(value: Any) -> bool:
    """Return True for a list of numbers. A short tuple of them is rather a sample's fields."""
    if not isinstance(value, list):
        if type(value) is not tuple or len(value) <= LONGEST_RECORD:
            return False
    if not value or not isinstance(value[0], NUMBERS):
        return False
    return all(issubclass(cls, NUMBERS) for cls in set(map(type, value)))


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


def walk(
    value: Any, *, bounded: bool = False, samples: int = 1, children_of: ChildrenOf | None = None
) -> Iterator[tuple[FieldPath, Any, Children]]:
    """Yield the path, the value and the children of every container and leaf, each container before what it holds.

    The whole walk goes depth first, and raises `TooDeep` for a value that contains itself.

    A `bounded` walk takes a time that does not grow with what a sample only refers to. A wide container counts as
    empty, and the walk ends after a fixed number of items for each of the `samples` that the value holds. So that
    those are the ones that matter, shallow fields come first.

    `children_of` takes the place of `children`, to prune the walk. It is given a path and the value there.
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
        if children_of is None:
            inside = children(item)
        else:
            inside = children_of(path, item)
        yield path, item, inside
        if not inside:
            continue
        if not bounded:
            for key, child in reversed(inside.items()):
                waiting.appendleft(((*path, key), child))
        elif len(path) < MAX_DEPTH:
            items_left -= len(inside)
            for key, child in inside.items():
                waiting.append(((*path, key), child))


def leaves(
    value: Any, *, bounded: bool = False, samples: int = 1, children_of: ChildrenOf | None = None
) -> Iterator[tuple[FieldPath, Any]]:
    """Yield the path and the value of each leaf that `walk` comes to.

    A list of numbers is one leaf, and so is a tuple of more than four.
    """
    for path, item, inside in walk(value, bounded=bounded, samples=samples, children_of=children_of):
        if inside is None:
            yield path, item


def read_out(value: Any, depth: int = 0) -> Any:
    """Return a sample with its lazy containers read into plain ones. It is for a collate that reads them whole."""
    if depth > MAX_DEPTH or not any(family(leaf) == "lazy" for _, leaf in leaves(value)):
        return value
    if isinstance(value, Mapping):
        return {key: read_out(value[key], depth + 1) for key in value}
    if not isinstance(value, Sequence) or isinstance(value, memoryview):
        return value
    items = [read_out(item, depth + 1) for item in value]
    if family(value) == "namedtuple":
        return type(value)(*items)
    if type(value) is tuple:
        return tuple(items)
    return items


def value_at(sample: Any, path: FieldPath) -> Any:
    """Return the field that `walk` gave this path."""
    value = sample
    for key in path:
        if is_a_graph(value):
            value = value.to_dict()
        if isinstance(key, Attribute):
            value = getattr(value, key)
        else:
            value = value[key]
    return value


def type_of(value: Any, inside: Children = None) -> FieldType:
    """Return the type of a field. A caller that has its children already passes them as `inside`."""
    kind = family(value)
    if kind == "tensor":
        if value.is_nested:
            return FieldType(kind, None, dtype_name(value.dtype))
        return FieldType(kind, tuple(value.shape), dtype_name(value.dtype))
    if kind == "ndarray":
        return FieldType(kind, value.shape, dtype_name(value.dtype), flipped=min(value.strides, default=0) < 0)
    if kind == "number":
        return FieldType(kind, (), number_dtype(value))
    if kind == "image":
        return FieldType(kind, _shape_of_image(value), value.mode)
    if kind in ("str", "bytes"):
        return FieldType(kind)
    if value is None:
        return FieldType("None")
    if kind in ("other", "lazy"):
        return FieldType(type(value).__name__)

    if inside is None:
        inside = children(value)
    if inside is None:  # The one container that is a leaf is a list of numbers.
        return FieldType("numbers", (len(value),), _dtype_of_numbers(value))
    if kind in ("sequence", "namedtuple"):
        return FieldType("sequence", (len(inside),))
    if kind == "mapping":
        return FieldType(kind, keys=frozenset(inside))
    return FieldType(type(value).__name__, keys=frozenset(inside))


def _shape_of_image(image: Any) -> tuple[int, ...]:
    """Return the shape that a PIL image has as a NumPy array, without decoding it."""
    bands = len(image.getbands())
    if bands > 1:
        return image.height, image.width, bands
    return image.height, image.width


def _dtype_of_numbers(numbers: Sequence[Any]) -> str:
    """Return the dtype of a list of numbers. One that mixes several counts as float64."""
    one_of_each_class = {type(number): number for number in numbers}
    dtypes = set(map(number_dtype, one_of_each_class.values()))
    if len(dtypes) == 1:
        return dtypes.pop()
    return "float64"


def layout_of(sample: Any, *, bounded: bool = False) -> Layout:
    """Return the type of each field. It is `bounded` for a sample of which a custom collate may read only a part."""
    layout = {}
    for path, value, inside in walk(sample, bounded=bounded):
        if bounded and inside is not None and is_wide(value):
            continue
        layout[path] = type_of(value, inside)
    return layout
